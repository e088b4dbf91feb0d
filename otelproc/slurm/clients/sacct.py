"""Read slurmdbd's records through `sacct` and `sacctmgr`."""

import secrets
import time
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from otelproc.slurm.clients.commands import run_slurm_command
from otelproc.slurm.tres import count_gpus_by_type, count_shared_units

_COLUMNS = (
    "JobIDRaw,JobName,Cluster,User,Account,Partition,QOS,State,ExitCode,NodeList,AllocTRES,Submit,Start,End"
)
"""The columns that correspond to the fields of SacctAllocation, in the same order."""
FINISHED_STATES = "BF,CA,CD,DL,F,NF,OOM,PR,RQ,RS,RV,TO"
"""With these states, sacct selects the records that ended in the time range. Without any, it omits those that
have no eligible time, which a requeued run can lack."""
_TIME_COLUMN_COUNT = 3
_RANGE_MARGIN_SECONDS = 2


class SacctAllocation(NamedTuple):
    """One run of a job or, if the job was resized, one interval of a run.

    The field names are used as keys of the `slurm.job.finished` log record.
    Times are in seconds since the epoch.
    """

    job_id: str
    job_name: str
    cluster: str
    username: str
    account: str
    partition: str
    qos: str
    state: str
    exit_code: str
    nodes: str
    tres: str
    submit: int
    start: int
    end: int
    """0 while the job is running."""

    @property
    def gpu_counts_by_type(self) -> Mapping[str, int]:
        return count_gpus_by_type(self.tres)

    @property
    def has_shards(self) -> bool:
        return bool(count_shared_units(self.tres))


async def fetch_rows(*command: str, column_count: int, timeout_seconds: float) -> list[list[str]]:
    # The delimiter is random, so that a job name cannot contain it and shift the columns.
    delimiter = f"@{secrets.token_hex(8)}"
    output = await run_slurm_command(
        *command, "--noheader", "--parsable", f"--delimiter={delimiter}", timeout_seconds=timeout_seconds
    )
    values = output.decode(errors="replace").split(delimiter)
    rows = []
    for offset in range(0, len(values) - column_count, column_count):
        row = values[offset : offset + column_count]
        row[0] = row[0].lstrip("\n")
        rows.append(row)
    return rows


def format_relative_time(time_seconds: float) -> str:
    """Use a time relative to now, because a local time is ambiguous when daylight saving time ends."""
    return f"now-{max(0, int(time.time() - time_seconds))}"


def _parse_allocation(row: Sequence[str]) -> SacctAllocation:
    times_seconds = [int(value) if value.isdigit() else 0 for value in row[-_TIME_COLUMN_COUNT:]]
    return SacctAllocation._make((*row[:-_TIME_COLUMN_COUNT], *times_seconds))


async def fetch_allocations(
    start_seconds: float, end_seconds: float, cluster: str = "", timeout_seconds: float = 600
) -> list[SacctAllocation]:
    """Return the allocations that may overlap the time range. An empty `cluster` is the local cluster."""
    rows = await fetch_rows(
        "sacct",
        "--allusers",
        "--allocations",
        "--duplicates",
        f"--state=R,S,{FINISHED_STATES}",
        f"--format={_COLUMNS}",
        f"--starttime={format_relative_time(start_seconds - _RANGE_MARGIN_SECONDS)}",
        f"--endtime={format_relative_time(end_seconds + _RANGE_MARGIN_SECONDS)}",
        f"--clusters={cluster}" if cluster else "--local",
        column_count=len(SacctAllocation._fields),
        timeout_seconds=timeout_seconds,
    )
    return [allocation for allocation in map(_parse_allocation, rows) if allocation.start]


async def fetch_cluster_allocations(
    start_seconds: float, end_seconds: float, clusters: Set[str]
) -> list[SacctAllocation]:
    """Return the allocations of `clusters` that may overlap the time range.

    If slurmdbd knows all names but one, that one is treated as an alias of the local cluster,
    set by the `cluster` option.
    """
    registered_clusters = {row["Cluster"] for row in await fetch_sacctmgr_table("cluster", ["Cluster"])}
    aliases = clusters - registered_clusters
    if len(aliases) != 1:
        return await fetch_allocations(start_seconds, end_seconds, ",".join(sorted(clusters)))
    (alias,) = aliases
    local_allocations = [
        allocation._replace(cluster=alias)
        for allocation in await fetch_allocations(start_seconds, end_seconds)
    ]
    other_clusters = ",".join(sorted(clusters - aliases))
    if not other_clusters:
        return local_allocations
    other_allocations = await fetch_allocations(start_seconds, end_seconds, other_clusters)
    # Runs from before the option was set have slurmdbd's cluster name, so both queries can return them.
    duplicates = {allocation._replace(cluster=alias) for allocation in other_allocations}
    return other_allocations + [
        allocation for allocation in local_allocations if allocation not in duplicates
    ]


async def fetch_sacctmgr_table(
    name: str, fields: Sequence[str], timeout_seconds: float = 600
) -> list[dict[str, str]]:
    """Return the rows of table `name`. A fixed delimiter is safe, as only administrators write to it."""
    output = await run_slurm_command(
        "sacctmgr",
        "--noheader",
        "--parsable2",
        "show",
        name,
        f"format={','.join(fields)}",
        timeout_seconds=timeout_seconds,
    )
    return [
        dict(zip(fields, line.split("|"), strict=False))
        for line in output.decode(errors="replace").splitlines()
    ]
