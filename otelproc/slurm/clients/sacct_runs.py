"""Read runs from `sacct`, each with its final state and the resource usage of its steps."""

import asyncio
import os
import pwd
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import msgspec

from otelproc.slurm.clients.commands import run_slurm_command
from otelproc.slurm.clients.sacct import (
    FINISHED_STATES,
    fetch_rows,
    fetch_sacctmgr_table,
    format_relative_time,
)
from otelproc.slurm.model import (
    MAX_NAME_BYTES,
    JobAttributes,
    JobDetails,
    JobSourceError,
    StepUsage,
    truncate_utf8,
)
from otelproc.slurm.tres import count_gpus_by_type, count_shared_units, parse_tres

_RANGE_MARGIN_SECONDS = 2
_MIN_WINDOW_SECONDS = 300
_INITIAL_WINDOW_SECONDS = 3600
_MAX_WINDOW_SECONDS = 86400
_TARGET_RUNS_PER_WINDOW = 5000
_WINDOW_TIMEOUT_SECONDS = 600
_ARRAY_TASK_PATTERN = re.compile(r"([0-9]+)_([0-9]+)")
_CPU_TIME_PATTERN = re.compile(r"(?:([0-9]+)-)?(?:([0-9]+):)?([0-9]+):([0-9]+(?:\.[0-9]+)?)")


class _Row(NamedTuple):
    """The field names are sacct's column names."""

    JobIDRaw: str
    JobID: str
    JobName: str
    User: str
    Account: str
    Partition: str
    QOS: str
    NNodes: str
    State: str
    ExitCode: str
    TimelimitRaw: str
    NodeList: str
    AllocTRES: str
    Submit: str
    Start: str
    End: str
    TotalCPU: str
    TRESUsageInTot: str


class SacctRun(msgspec.Struct, array_like=True, gc=False):
    """One run of a job or, if the job was resized, one segment of a run. Times are 0 if they are unset."""

    attributes: JobAttributes
    details: JobDetails
    nodes: str
    submit_seconds: int
    """A requeue and a resize set this time again."""
    start_seconds: int
    end_seconds: int
    step_usage: StepUsage | None = None

    @property
    def has_gpus(self) -> bool:
        return bool(count_gpus_by_type(self.details.tres) or count_shared_units(self.details.tres))


def parse_integer(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def _parse_cpu_seconds(text: str) -> float | None:
    match = _CPU_TIME_PATTERN.fullmatch(text)
    if not match:
        return None
    days, hours, minutes, seconds = map(float, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _compute_step_usage(job: _Row, steps: Sequence[_Row]) -> StepUsage | None:
    """Without a JobAcctGatherType, and for a step that is running, sacct has no usage."""
    peaks = [(step, parse_tres(step.TRESUsageInTot).get("mem")) for step in steps]
    measured_peaks = [(step, peak_bytes) for step, peak_bytes in peaks if peak_bytes]
    if not measured_peaks:
        return None
    # Steps with the same end and start second may have overlapped, so starts are sorted before ends.
    changes = sorted(
        change
        for step, peak_bytes in measured_peaks
        for change in ((parse_integer(step.Start), -peak_bytes), (parse_integer(step.End), peak_bytes))
    )
    return StepUsage(
        _parse_cpu_seconds(job.TotalCPU),
        max(peak_bytes for _, peak_bytes in measured_peaks),
        max(accumulate(-released_bytes for _, released_bytes in changes)),
    )


def _parse_run(job: _Row, steps: Sequence[_Row]) -> SacctRun:
    array_task = _ARRAY_TASK_PATTERN.fullmatch(job.JobID)
    attributes = JobAttributes(
        job.JobIDRaw,
        truncate_utf8(job.JobName, MAX_NAME_BYTES),
        job.User,
        job.Account,
        job.Partition,
        job.QOS,
        job.NNodes,
        *(array_task.groups() if array_task else ()),
    )
    end_seconds = parse_integer(job.End)
    state, _, _ = job.State.partition(" ")  # For example, "CANCELLED by 1000".
    details = JobDetails(
        state, job.ExitCode if end_seconds else "", 60 * parse_integer(job.TimelimitRaw), job.AllocTRES
    )
    return SacctRun(
        attributes.intern_strings(),
        details,
        "" if job.NodeList.startswith("None assigned") else job.NodeList,
        parse_integer(job.Submit),
        parse_integer(job.Start),
        end_seconds,
        _compute_step_usage(job, steps),
    )


def _iter_runs(rows: Sequence[Sequence[str]]) -> Iterator[SacctRun]:
    """The rows of a job's steps follow its own."""
    job = None
    steps: list[_Row] = []
    for row in map(_Row._make, rows):
        if "." in row.JobIDRaw:
            steps.append(row)
            continue
        if job:
            yield _parse_run(job, steps)
        job, steps = row, []
    if job:
        yield _parse_run(job, steps)


async def fetch_runs(cluster: str, *options: str, timeout_seconds: float) -> Iterator[SacctRun]:
    """Return the runs that the sacct `options` select. An empty `cluster` is the local cluster."""
    rows = await fetch_rows(
        "sacct",
        "--allusers",
        "--duplicates",
        "--noconvert",
        f"--format={','.join(_Row._fields)}",
        f"--clusters={cluster}" if cluster else "--local",
        *options,
        column_count=len(_Row._fields),
        timeout_seconds=timeout_seconds,
    )
    return _iter_runs(rows)


async def iter_finished_runs(
    cluster: str, since_seconds: float, until_seconds: float
) -> AsyncIterator[tuple[float, list[SacctRun]]]:
    """Yield the end of each of consecutive time windows, with the runs that ended in it, oldest first.

    A run near an edge can be in two windows. Their length adapts to the rate of jobs, which bounds memory.
    """
    window_seconds = _INITIAL_WINDOW_SECONDS
    while since_seconds < until_seconds:
        window_end_seconds = min(until_seconds, since_seconds + window_seconds)
        unparsed_runs = await fetch_runs(
            cluster,
            f"--state={FINISHED_STATES}",
            f"--starttime={format_relative_time(since_seconds - _RANGE_MARGIN_SECONDS)}",
            f"--endtime={format_relative_time(window_end_seconds + _RANGE_MARGIN_SECONDS)}",
            timeout_seconds=_WINDOW_TIMEOUT_SECONDS,
        )
        all_runs = await asyncio.to_thread(sorted, unparsed_runs, key=attrgetter("end_seconds"))
        yield (
            window_end_seconds,
            [run for run in all_runs if run.nodes and 0 < run.start_seconds <= run.end_seconds],
        )
        since_seconds = window_end_seconds
        growth_factor = min(4, _TARGET_RUNS_PER_WINDOW / max(1, len(all_runs)))
        window_seconds = min(
            _MAX_WINDOW_SECONDS, max(_MIN_WINDOW_SECONDS, round(window_seconds * growth_factor))
        )


def _get_username(user_id: int) -> str:
    try:
        return pwd.getpwuid(user_id).pw_name
    except KeyError:
        return str(user_id)


async def check_slurmdbd(cluster: str, timeout_seconds: float = 30) -> bool:
    """Return whether slurmdbd records GPUs. Raise JobSourceError unless it shows us all jobs of `cluster`."""
    clusters = await fetch_sacctmgr_table("cluster", ["Cluster"], timeout_seconds)
    if cluster.lower() not in {row["Cluster"].lower() for row in clusters}:
        raise JobSourceError(f"the slurmdbd of this host has no cluster {cluster!r}")
    output = await run_slurm_command("sacctmgr", "show", "configuration", timeout_seconds=timeout_seconds)
    configuration = output.decode(errors="replace")
    user_id = os.geteuid()
    is_slurm_user = user_id == 0 or re.search(
        rf"^SlurmUser(Id)? += .*\({user_id}\)", configuration, re.MULTILINE
    )
    if re.search(r"^PrivateData += .*jobs", configuration, re.MULTILINE) and not is_slurm_user:
        username = await asyncio.to_thread(_get_username, user_id)
        users = await fetch_sacctmgr_table("user", ["User", "AdminLevel"], timeout_seconds)
        if not any(
            row["User"] == username.lower() and row.get("AdminLevel", "").startswith(("Op", "Adm"))
            for row in users
        ):
            raise JobSourceError(
                f"slurmdbd has PrivateData=jobs, so the user {username} must be a Slurm operator"
            )
    resources = await fetch_sacctmgr_table("tres", ["Type", "Name"], timeout_seconds)
    return {"Type": "gres", "Name": "gpu"} in resources
