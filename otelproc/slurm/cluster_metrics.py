"""Count the cluster's nodes, GPUs and jobs as sinfo and squeue would."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from otelproc.otlp.metrics_builder import ScrapedSample
from otelproc.slurm import gres
from otelproc.slurm.model import JobPhase, JobRecord, NodeStatus, ResourceRequest, SlurmNode, truncate_utf8

_UNAVAILABLE_STATES = frozenset(
    ("DOWN", "DRAIN", "FAIL", "FUTURE", "NOT_RESPONDING", "MAINT", "MAINTENANCE", "REBOOT_ISSUED")
)
_BUSY_STATES = frozenset(("ALLOCATED", "MIXED", "COMPLETING"))
_STATES_BY_PRECEDENCE = (
    "DOWN",
    "FUTURE",
    "POWERED_DOWN",
    "POWERING_DOWN",
    "POWERING_UP",
    "COMPLETING",
    "ALLOCATED",
    "MIXED",
    "IDLE",
)
_MAX_REASON_BYTES = 128

METRIC_DESCRIPTIONS = {
    "slurm_cluster_up": "1 if the last poll of Slurm succeeded. Otherwise the series below become stale.",
    "slurm_cluster_nodes": "Number of nodes, by `state` and `reason`.",
    "slurm_cluster_configured_gpus": "Number of configured GPUs, by `gpu_type`.",
    "slurm_cluster_gpus": (
        "Number of GPUs, by `gpu_type` and `state` (allocated, free or down). Shards are not counted."
    ),
    # Slurm's own exporter already uses the names slurm_partition_nodes and slurm_partition_gpus.
    "slurm_cluster_partition_nodes": "Number of nodes, by `partition`, `state` and `reason`.",
    "slurm_partition_configured_gpus": "Number of configured GPUs, by `partition` and `gpu_type`.",
    "slurm_cluster_partition_gpus": "Number of GPUs, by `partition`, `gpu_type` and `state`.",
    "slurm_queue_jobs": (
        "Number of jobs, by `state`, `partition`, `account` and `reason`. Each array task counts as one job."
    ),
    "slurm_queue_gpus": "Number of GPUs that the jobs in `slurm_queue_jobs` hold or request.",
    "slurm_queue_longest_wait_seconds": "Time that the oldest eligible job has been pending, by `partition`.",
    "slurm_queue_mean_wait_seconds": "Mean time that the running jobs were pending, by `partition`.",
}

type _LabelValues = tuple[str, ...]


def get_node_state(status: NodeStatus) -> str:
    if "DRAIN" in status.states:
        return "draining" if status.states & _BUSY_STATES else "drained"
    return next((state.lower() for state in _STATES_BY_PRECEDENCE if state in status.states), "unknown")


def _iter_samples(
    name: str, label_names: Sequence[str], values: Mapping[Any, float]
) -> Iterator[ScrapedSample]:
    """The keys of `values` are tuples of label values."""
    for label_values, value in sorted(values.items()):
        yield ScrapedSample(name, dict(zip(label_names, label_values, strict=True)), value)


@dataclass
class _NodeCounts:
    nodes: Counter[_LabelValues] = field(default_factory=Counter)
    configured_gpus: Counter[_LabelValues] = field(default_factory=Counter)
    gpus: Counter[_LabelValues] = field(default_factory=Counter)

    def add_node(self, prefix: _LabelValues, node_gres: str, status: NodeStatus) -> None:
        """`prefix` is the leading label values: a partition, or none for the whole cluster."""
        self.nodes[*prefix, get_node_state(status), truncate_utf8(status.reason, _MAX_REASON_BYTES)] += 1
        allocated_counts = gres.count_gpus_by_type(status.gres_used)
        is_available = status.states.isdisjoint(_UNAVAILABLE_STATES)
        for gpu_type, count in gres.count_gpus_by_type(node_gres).items():
            unallocated_count = count - allocated_counts[gpu_type]
            self.configured_gpus[*prefix, gpu_type] += count
            self.gpus[*prefix, gpu_type, "allocated"] += allocated_counts[gpu_type]
            self.gpus[*prefix, gpu_type, "free"] += unallocated_count if is_available else 0
            self.gpus[*prefix, gpu_type, "down"] += 0 if is_available else unallocated_count


def iter_node_samples(
    nodes: Mapping[str, SlurmNode], statuses: Mapping[str, NodeStatus]
) -> Iterator[ScrapedSample]:
    """Count each node once in the cluster, and once in each of its partitions."""
    cluster = _NodeCounts()
    partitions = _NodeCounts()
    for name, status in statuses.items():
        node_gres = nodes[name].gres if name in nodes else ""
        cluster.add_node((), node_gres, status)
        for partition in status.partitions:
            partitions.add_node((partition,), node_gres, status)
    for name, label_names, counts in (
        ("slurm_cluster_nodes", ("state", "reason"), cluster.nodes),
        ("slurm_cluster_configured_gpus", ("gpu_type",), cluster.configured_gpus),
        ("slurm_cluster_gpus", ("gpu_type", "state"), cluster.gpus),
        ("slurm_cluster_partition_nodes", ("partition", "state", "reason"), partitions.nodes),
        ("slurm_partition_configured_gpus", ("partition", "gpu_type"), partitions.configured_gpus),
        ("slurm_cluster_partition_gpus", ("partition", "gpu_type", "state"), partitions.gpus),
    ):
        yield from _iter_samples(name, label_names, counts)


def _count_gpus_per_task(job: JobRecord, request: ResourceRequest) -> int:
    if job.gres_detail:
        return sum(gres.count_gpus_by_type(entry).total() for entry in job.gres_detail)
    return request.gpus_per_task


def iter_queue_samples(
    jobs: Iterable[JobRecord], partitions: Iterable[str], now_seconds: float
) -> Iterator[ScrapedSample]:
    # Every partition starts at zero, so that an empty queue is distinguishable from missing data.
    job_counts = Counter(
        {(state, partition, "", ""): 0 for partition in partitions for state in ("pending", "running")}
    )
    gpu_counts = Counter(job_counts)
    longest_wait_seconds = {(partition,): 0.0 for partition in partitions}
    waits_seconds: dict[_LabelValues, list[float]] = defaultdict(list)
    for job in jobs:
        request = job.resource_request
        if job.phase is JobPhase.ENDED or not request:
            continue
        partition = job.run.attributes.partition
        is_pending = job.phase is JobPhase.PENDING
        reason = request.reason if is_pending else ""
        key = (request.state.lower(), partition, job.run.attributes.account, reason)
        job_counts[key] += request.task_count
        gpu_counts[key] += request.task_count * _count_gpus_per_task(job, request)
        if job.phase is JobPhase.ALLOCATED:
            eligible_seconds = request.eligible_seconds or job.submit_seconds
            waits_seconds[partition,].append(max(0, job.run.start - eligible_seconds))
        elif is_pending and 0 < request.eligible_seconds <= now_seconds and not reason.startswith("JobHeld"):
            wait_seconds = now_seconds - request.eligible_seconds
            longest_wait_seconds[partition,] = max(longest_wait_seconds.get((partition,), 0), wait_seconds)
    mean_wait_seconds = {key: sum(waits) / len(waits) for key, waits in waits_seconds.items()}
    label_names = ("state", "partition", "account", "reason")
    yield from _iter_samples("slurm_queue_jobs", label_names, job_counts)
    yield from _iter_samples("slurm_queue_gpus", label_names, gpu_counts)
    yield from _iter_samples("slurm_queue_longest_wait_seconds", ["partition"], longest_wait_seconds)
    yield from _iter_samples("slurm_queue_mean_wait_seconds", ["partition"], mean_wait_seconds)
