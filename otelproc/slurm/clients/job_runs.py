"""Ask `sacct` and `squeue` about one job ID, with the permissions of the calling user."""

import asyncio
import re
import secrets
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from otelproc.slurm.clients.commands import run_slurm_command
from otelproc.slurm.clients.sacct_runs import SacctRun, fetch_runs, parse_integer
from otelproc.slurm.model import (
    ACTIVE_STATES,
    MAX_NAME_BYTES,
    JobAttributes,
    JobDetails,
    JobSourceError,
    truncate_utf8,
)

_TIMEOUT_SECONDS = 5
_CLUSTER_NAME_PATTERN = re.compile(r"(?!all$)\w[\w.-]{0,63}", re.ASCII | re.IGNORECASE)
"""For Slurm's commands, `all`, `-1` and a comma select several clusters."""
_TIME_LIMIT_PATTERN = re.compile(r"(?:([0-9]+)-)?(?:([0-9]+):)?([0-9]+):([0-9]+)")
_QUEUED_STATES = frozenset(("PENDING", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT"))


class _SqueueRow(NamedTuple):
    """The field names are squeue's column names, with an underscore for the hyphen in `tres-alloc`."""

    State: str
    JobID: str
    Name: str
    UserName: str
    Account: str
    Partition: str
    QOS: str
    NumNodes: str
    ArrayJobID: str
    ArrayTaskID: str
    NodeList: str
    tres_alloc: str
    TimeLimit: str
    exit_code: str
    SubmitTime: str
    StartTime: str
    EndTime: str
    RestartCnt: str
    Reason: str


class QueueEntry(NamedTuple):
    """A job as the controller has it. If it is pending, `run.details.tres` is its request."""

    run: SacctRun
    restart_count: int
    pending_reason: str


def _parse_time_limit_seconds(text: str) -> int:
    match = _TIME_LIMIT_PATTERN.fullmatch(text)
    days, hours, minutes, seconds = map(int, match.groups("0")) if match else (0, 0, 0, 0)
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _format_exit_code(text: str) -> str:
    """Depending on its release, squeue prints either STATUS:SIGNAL or the status of wait(2)."""
    if not text.isdecimal():
        return text
    exit_status, signal_number = divmod(int(text), 256)
    return f"{exit_status}:{signal_number & 0x7F}" if exit_status < 256 else ""


def _parse_queue_entry(row: _SqueueRow) -> QueueEntry:
    state = row.State.strip()
    is_array = row.ArrayTaskID != "N/A"
    has_run = bool(row.NodeList) and state not in _QUEUED_STATES
    has_ended = state not in ACTIVE_STATES and state not in _QUEUED_STATES
    attributes = JobAttributes(
        row.JobID,
        truncate_utf8(row.Name, MAX_NAME_BYTES),
        row.UserName,
        row.Account,
        row.Partition,
        row.QOS,
        row.NumNodes,
        *((row.ArrayJobID, row.ArrayTaskID) if is_array else ()),
    )
    exit_code = _format_exit_code(row.exit_code) if has_ended else ""
    run = SacctRun(
        attributes,
        JobDetails(state, exit_code, _parse_time_limit_seconds(row.TimeLimit), row.tres_alloc),
        row.NodeList if has_run else "",
        parse_integer(row.SubmitTime),
        # For an unfinished job, these times are the scheduler's estimates.
        parse_integer(row.StartTime) if has_run else 0,
        parse_integer(row.EndTime) if has_ended else 0,
    )
    pending_reason = row.Reason if state in _QUEUED_STATES and row.Reason != "None" else ""
    return QueueEntry(run, parse_integer(row.RestartCnt), pending_reason)


async def _fetch_queue_entries(job_id: str, cluster: str) -> list[QueueEntry]:
    # The delimiter is random, so that a job name cannot contain it and shift the columns.
    delimiter = f"@{secrets.token_hex(8)}"
    columns = [column.replace("tres_", "tres-") for column in _SqueueRow._fields]
    output = await run_slurm_command(
        "squeue",
        f"--jobs={job_id}",
        f"--clusters={cluster}" if cluster else "--local",
        "--all",
        "--noheader",
        "--states=all",
        f"--Format={','.join(f'{column}:0{delimiter}' for column in columns)}",
        timeout_seconds=_TIMEOUT_SECONDS,
        ignored_error="Invalid job id",
    )
    text = output.decode(errors="replace").removeprefix(f"CLUSTER: {cluster}\n")
    values = ["" if value == "(null)" else value for value in text.split(delimiter)]
    return [
        _parse_queue_entry(_SqueueRow._make(values[offset : offset + len(columns)]))
        for offset in range(0, len(values) - len(columns), len(columns))
    ]


class JobRunsClient:
    """A failed query returns nothing, and adds its cause to `errors`.

    `job_id` must be a job ID or an array task. An empty `cluster` is the local cluster.
    """

    def __init__(self) -> None:
        self.errors: list[str] = []
        self._timeouts_by_command: dict[str, str] = {}
        """A command that has timed out is not run again, so that many job IDs cost only one timeout."""

    def _run_query[Item](
        self, command: str, cluster: str, start_query: Callable[[], Awaitable[Iterable[Item]]]
    ) -> list[Item]:
        if cluster and not _CLUSTER_NAME_PATTERN.fullmatch(cluster):
            return []
        if command in self._timeouts_by_command:
            self.errors.append(self._timeouts_by_command[command])
            return []
        try:
            return list(asyncio.run(start_query()))
        except JobSourceError as error:
            message = str(error)
        if "timed out after" in message:
            message = self._timeouts_by_command[command] = f"{command} timed out after {_TIMEOUT_SECONDS} s"
        # A site need not have slurmdbd, and this host need not have Slurm's commands.
        if "storage is disabled" not in message and not message.startswith("cannot run"):
            self.errors.append(message)
        return []

    def fetch_recorded_runs(self, job_id: str, cluster: str) -> list[SacctRun]:
        return self._run_query(
            "sacct",
            cluster,
            lambda: fetch_runs(cluster, f"--jobs={job_id}", timeout_seconds=_TIMEOUT_SECONDS),
        )

    def fetch_queue_entries(self, job_id: str, cluster: str) -> list[QueueEntry]:
        return self._run_query("squeue", cluster, lambda: _fetch_queue_entries(job_id, cluster))
