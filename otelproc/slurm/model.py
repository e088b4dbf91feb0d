"""The jobs, nodes and poll results that job sources report."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from sys import intern
from typing import NamedTuple

import msgspec

from otelproc.slurm import hostlist


class JobAttributes(NamedTuple):
    """The attributes that a job adds to a data point.

    The field names are label names, and the field order is part of the stored format.
    """

    job_id: str = ""
    job_name: str = ""
    username: str = ""
    account: str = ""
    partition: str = ""
    qos: str = ""
    num_nodes: str = ""
    array_job_id: str = ""
    array_task_id: str = ""

    def intern_strings(self) -> JobAttributes:
        """Return an equal value that shares its strings with other jobs. `job_id` is unique to a job."""
        return JobAttributes(self.job_id, *map(intern, self[1:]))


JOB_ATTRIBUTES = JobAttributes._fields
MAX_NAME_BYTES = 128
ACTIVE_STATES = frozenset(
    ("RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "RESIZING", "SIGNALING", "COMPLETING")
)
"""The states of a run that holds its nodes."""
OPEN_ENDED = 2**63 - 1
"""The end, in nanoseconds, of an interval that has not ended."""


def truncate_utf8(text: str, max_bytes: int) -> str:
    """Truncate `text` to at most `max_bytes` bytes of UTF-8, at a character boundary."""
    return text if len(text) <= max_bytes // 4 else text.encode()[:max_bytes].decode(errors="ignore")


_is_plain_node_name = re.compile(r"[\w.-]{1,255}").fullmatch


def expand_nodes(nodes: str) -> list[str]:
    """Expand the hostlist `nodes`. Most jobs have one node, whose name needs no parsing and no copy."""
    return [nodes] if _is_plain_node_name(nodes) else hostlist.expand_hosts(nodes)


class JobPhase(Enum):
    PENDING = "waiting"
    ALLOCATED = "holding"
    """The job is running or suspended."""
    COMPLETING = "completing"
    """The job ended or was requeued, and its epilog is running. After a requeue its times are invalid."""
    ENDED = "ended"


class JobRun(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    """One execution of a job. A requeue starts another. The field names are part of the stored format."""

    cluster: str
    job_id: int
    start: int
    """The start time in seconds since the epoch, the unit of all times that Slurm reports."""
    restart: int
    attributes: JobAttributes


class ResourceRequest(msgspec.Struct, gc=False):
    """The fields of a job that the queue metrics need."""

    state: str
    reason: str
    eligible_seconds: int
    task_count: int
    gpus_per_task: int
    """The number of GPUs that each array task requests."""


class JobDetails(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What Slurm reports about a run beyond its attributes. It is stored, so fields may only be appended."""

    state: str = ""
    """Slurm's state, such as RUNNING or TIMEOUT. Empty if it is unknown."""
    exit_code: str = ""
    """STATUS:SIGNAL, as in sacct. Empty until the run has ended."""
    time_limit_seconds: int = 0
    """0 if the limit is unknown or infinite."""
    tres: str = ""
    """The allocated resources, such as `cpu=8,mem=64G,node=1,gres/gpu=2`."""


class StepUsage(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The use of CPUs and host memory that slurmdbd recorded for a run's steps. None is unmeasured."""

    cpu_seconds: float | None = None
    memory_peak_bytes: float | None = None
    """The peak of the largest step, summed over its tasks on all nodes, as seff reports it."""
    memory_bound_bytes: float | None = None
    """The highest sum of the peaks of steps that ran at the same time."""


class JobRecord(msgspec.Struct, gc=False):
    """A job as reported by one poll."""

    run: JobRun
    phase: JobPhase
    nodes: str
    gres_detail: tuple[str, ...]
    """One entry for each node, or empty."""
    end_seconds: int = 0
    submit_seconds: int = 0
    resize_seconds: int = 0
    has_gpus: bool = False
    """The job is known to have GPUs, even if `gres_detail` is empty."""
    suspend_seconds: int = 0
    is_paused: bool = False
    """The job's GPUs are allocated, but the job cannot use them."""
    gpu_shares: Mapping[int, float] | None = None
    """Set instead of `gres_detail` by a local source, for which `nodes` is a single node."""
    observed_start_ns: int = 0
    observed_end_ns: int = 0
    """`observed_start_ns` and `observed_end_ns` come from a prolog and an epilog. 0 is unknown."""
    resource_request: ResourceRequest | None = None
    cpus_per_node: float = 0
    """0 if the CPU count is unknown."""
    is_exclusive: bool = False
    is_cpu_only: bool = False
    """The job requests no GPU, and no exclusive node that would include GPUs."""
    het_job_id: int = 0
    unresolved_user_id: int | None = None
    """The uid, if Slurm reported no user name. It serves as the name until `resolve_user_names` runs."""
    details: JobDetails | None = None


class HetJob(NamedTuple):
    """The heterogeneous job of which a job is a component."""

    leader_id: str
    gpu_part_count: int
    """The number of components that have GPUs. 0 is unknown, which is always the case on a sidecar."""


class SlurmNode(NamedTuple):
    name: str
    hostname: str = ""
    address: str = ""
    gres: str = ""
    machine_name: str = ""
    """The Kubernetes node or the cloud instance on which the Slurm node runs."""
    cpu_count: int = 0
    slurmd_version: str = ""
    is_described: bool = False
    """Whether the fields come from the controller. Otherwise only `name` is known."""


class NodeStatus(NamedTuple):
    gres_used: str = ""
    """The node's allocated GRES."""
    states: frozenset[str] = frozenset()
    reason: str = ""
    partitions: tuple[str, ...] = ()
    boot_seconds: int = 0


class UncertainAllocation(NamedTuple):
    """Nodes or GPUs that may have had unlisted jobs since the previous poll."""

    nodes: str
    """A hostlist. "" means all nodes."""
    gpu_shares: Mapping[int, float] | None
    reason: str


@dataclass
class PollResult:
    """Slurm's state at some time between `start_ns` and `end_ns`."""

    start_ns: int
    end_ns: int
    jobs: Sequence[JobRecord]
    node_statuses: Mapping[SlurmNode, NodeStatus] | None = None
    """None if this poll did not list the nodes."""
    uncertain_allocations: Sequence[UncertainAllocation] = ()
    unreadable_job_count: int = 0
    cluster: str = ""


class JobSourceError(Exception):
    """A poll failed. The message contains no secrets, and says what to check."""


_GPU_TOTAL_PATTERN = re.compile(r"(?:^|,)gres/gpu=([0-9]{1,9})")
_GPU_REQUEST_PATTERN = re.compile(
    r"(?:^|,)(?:gres[:/])?gpu(?::[^,:=]*[^,:=0-9][^,:=]*)?(?:[:=]([0-9]{1,9}))?(?=,|$)"
)
_TASK_RANGE_PATTERN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?")


@lru_cache(maxsize=1024)
def count_requested_gpus(total_tres: str, *requests: tuple[str, int]) -> int:
    """Return the GPU count in `total_tres`, or else the largest count among `requests`.

    `total_tres` has a count only if AccountingStorageTRES includes gres/gpu. Each of `requests` is a
    TRES string, such as `tres_per_node`, and its multiplier.
    """
    if match := _GPU_TOTAL_PATTERN.search(total_tres):
        return int(match[1])
    gpu_count = 0
    for text, multiplier in requests:
        unit_count = sum(int(count or 1) for count in _GPU_REQUEST_PATTERN.findall(text))
        gpu_count = max(gpu_count, unit_count * multiplier)
    return gpu_count


def count_array_tasks(text: str) -> int:
    """Return the number of tasks in `text`, the `array_task_string` of a pending job. The minimum is 1."""
    ranges = _TASK_RANGE_PATTERN.findall(text.partition("%")[0])
    return sum(len(range(int(low), int(high or low) + 1, int(step or 1))) for low, high, step in ranges) or 1
