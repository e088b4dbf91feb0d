"""What the latest run of a job requested and used, as facts of the job report."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from otelproc.accounting.records import RunRecord
from otelproc.accounting.summary import RunSummary
from otelproc.reports.gpus import get_natural_sort_key
from otelproc.reports.model import Column, Report
from otelproc.slurm.model import JobDetails, StepUsage
from otelproc.slurm.tres import count_gpus_by_type, parse_tres

SACCT_SOURCE = "sacct"
CGROUP_SOURCE = "cgroup"
NODE_USAGE_KEY = "node_usage"
_NODE_COLUMNS = [
    Column("node", "Node"),
    Column("cpus_used", "CPUs used", "hours"),
    Column("host_memory_peak", "Peak host memory", "bytes"),
    Column("cpu_seconds", "", "seconds", hidden=True),
]


class JobResources(msgspec.Struct, kw_only=True):
    """The field names are keys of the report's facts. Sizes are bytes, times seconds, and None is unknown."""

    slurm_state: str | None = None
    exit_code: str | None = None
    is_requeued: bool = False
    is_resized: bool = False
    elapsed: float | None = None
    time_limit: int | None = None
    node_count: int | None = None
    cpus_requested: int | None = None
    host_memory_requested: float | None = None
    gpus_requested: int | None = None
    """The number of whole GPUs or slices. None for shards and MPS."""
    cpu_seconds: float | None = None
    host_memory_peak: float | None = None
    """Summed over all nodes."""
    host_memory_bound: float | None = None
    """See `StepUsage.memory_bound_bytes`."""
    host_usage_source: str | None = None

    @property
    def cpus_used(self) -> float | None:
        return divide_values(self.cpu_seconds, self.elapsed)

    @property
    def cpu_efficiency(self) -> float | None:
        return divide_values(self.cpus_used, self.cpus_requested)

    @property
    def host_memory_efficiency(self) -> float | None:
        return divide_values(self.host_memory_peak, self.host_memory_requested)

    def add_request(self, details: JobDetails) -> None:
        """A resized run has had several allocations, so none of them is comparable with its usage."""
        self.time_limit = details.time_limit_seconds or self.time_limit
        if self.is_resized:
            self.cpus_requested = self.host_memory_requested = self.gpus_requested = None
            return
        entries = parse_tres(details.tres)
        self.cpus_requested = round(entries.get("cpu", 0)) or self.cpus_requested
        self.host_memory_requested = entries.get("mem") or self.host_memory_requested
        self.gpus_requested = sum(count_gpus_by_type(details.tres).values()) or self.gpus_requested

    def add_step_usage(self, usage: StepUsage | None) -> None:
        """This replaces cgroup totals, which lack the time after their last sample."""
        if usage and not self.is_resized:
            self.cpu_seconds = usage.cpu_seconds
            self.host_memory_peak = usage.memory_peak_bytes
            self.host_memory_bound = usage.memory_bound_bytes
            self.host_usage_source = SACCT_SOURCE

    def to_facts(self) -> dict[str, Any]:
        return {
            **msgspec.structs.asdict(self),
            "cpu_efficiency": self.cpu_efficiency,
            "host_memory_efficiency": self.host_memory_efficiency,
        }


def divide_values(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def get_facts(report: Report) -> dict[str, Any]:
    return {column.key: value for column, value in report.facts}


def update_facts(report: Report, values: Mapping[str, Any]) -> None:
    """Set the facts in `values`. Those that `report` does not have yet are hidden."""
    columns = {column.key: column for column, _ in report.facts}
    report.facts = [
        (columns.get(key) or Column(key, "", hidden=True), value)
        for key, value in {**get_facts(report), **values}.items()
    ]


def get_resources(report: Report) -> JobResources:
    return msgspec.convert(get_facts(report), JobResources)


def get_node_rows(report: Report) -> list[dict[str, Any]]:
    return report.appendix[NODE_USAGE_KEY].rows if NODE_USAGE_KEY in report.appendix else []


def list_latest_gpu_rows(report: Report) -> list[dict[str, Any]]:
    latest_restart = max((row["restart"] for row in report.rows), default=0)
    return [row for row in report.rows if row["restart"] == latest_restart]


def build_node_report(record: RunRecord) -> Report:
    elapsed_seconds = record.end_seconds - record.run.start
    # The event loop can add a node to a running job's dictionary, and `copy` is atomic.
    rows: list[dict[str, Any]] = [
        {
            "node": node,
            "cpus_used": divide_values(usage.cpu_seconds, elapsed_seconds),
            "host_memory_peak": usage.memory_peak_bytes,
            "cpu_seconds": usage.cpu_seconds,
        }
        for node, usage in record.host_usage_by_node.copy().items()
    ]
    rows.sort(key=lambda row: get_natural_sort_key(row["node"]))
    return Report(_NODE_COLUMNS, rows)


def list_node_values(node_rows: Sequence[Mapping[str, Any]], key: str, node_count: int | None) -> list[float]:
    """Return the value of `key` on each node, or nothing unless all `node_count` nodes have one."""
    values = [row[key] for row in node_rows if row[key] is not None]
    return values if len(values) == node_count else []


def _count_whole_gpus(record: RunRecord, node_count: int | None) -> int | None:
    """Slurm's TRES have no GPU count unless AccountingStorageTRES includes gres/gpu."""
    shares = {share for gpu in record.gpus for _, _, share in gpu.allocation_intervals.values()}
    has_all_gpus = len({gpu.node for gpu in record.gpus}) == node_count
    return len(record.gpus) if has_all_gpus and shares == {1} else None


def build_resources(
    summary: RunSummary, record: RunRecord, node_rows: Sequence[Mapping[str, Any]]
) -> JobResources:
    segments = record.sacct_segments
    node_count = int(summary.num_nodes) if summary.num_nodes.isdecimal() else None
    resources = JobResources(
        slurm_state=summary.slurm_state or None,
        exit_code=summary.exit_code or None,
        is_requeued=summary.restart > 0,
        is_resized=any(segment.is_continuation or not segment.is_final for segment in segments),
        elapsed=summary.end - summary.start,
        node_count=node_count,
        gpus_requested=_count_whole_gpus(record, node_count),
    )
    resources.add_request(record.details or JobDetails())
    cpu_seconds = list_node_values(node_rows, "cpu_seconds", node_count)
    memory_peaks = list_node_values(node_rows, "host_memory_peak", node_count)
    if cpu_seconds or memory_peaks:
        resources.cpu_seconds = sum(cpu_seconds) if cpu_seconds else None
        resources.host_memory_peak = sum(memory_peaks) if memory_peaks else None
        resources.host_usage_source = CGROUP_SOURCE
    if segments:
        resources.add_step_usage(segments[-1].step_usage)
    return resources
