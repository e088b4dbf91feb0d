"""Summarize a run as one row, and convert its totals to the fields of reports and log records."""

from typing import Any, NamedTuple

from otelproc.accounting.records import (
    JOULES_PER_KWH,
    STATS_QUANTITY_NAMES,
    UNKNOWN_GRES_INDEX,
    GpuRecord,
    RunRecord,
    UsageTotals,
    sum_totals,
)
from otelproc.slurm.model import ACTIVE_STATES


class RunSummary(NamedTuple):
    """A row of the table `runs`. The first nine fields are the job attributes."""

    job_id: str
    job_name: str
    username: str
    account: str
    partition: str
    qos: str
    num_nodes: str
    array_job_id: str
    array_task_id: str
    cluster: str
    restart: int
    start: int
    end: float
    is_running: bool
    nodes: str
    """A comma-separated list."""
    gpu_type: str | None
    """None if the run has several GPU types."""
    gpus: int
    memory_peak: float | None
    slurm_state: str
    exit_code: str
    is_end_unknown: bool
    currency: str
    totals: UsageTotals

    @property
    def run_key(self) -> tuple[str, str, int]:
        return self.cluster, self.job_id, self.start


def get_slurm_state(record: RunRecord) -> str:
    """A run that disappeared from Slurm's job list has an unknown state, not the last one that was polled."""
    state = record.details.state if record.details else ""
    return state if record.is_running or state not in ACTIVE_STATES else ""


def summarize_run(record: RunRecord) -> RunSummary:
    """`record` must be a result of `apply_segments`."""
    return build_summary(record, sum_totals([totals for _, totals in record.iter_gpu_totals()]))


def build_summary(record: RunRecord, totals: UsageTotals) -> RunSummary:
    run = record.run
    gpu_types = {gpu.gpu_type for gpu in record.gpus}
    memory_peaks = [
        gpu.stats_by_quantity["memory"].maximum for gpu in record.gpus if "memory" in gpu.stats_by_quantity
    ]
    return RunSummary(
        *run.attributes,
        cluster=run.cluster,
        restart=run.restart,
        start=run.start,
        end=record.end_seconds,
        is_running=record.is_running,
        nodes=",".join(sorted({gpu.node for gpu in record.gpus})),
        gpu_type=gpu_types.pop() if len(gpu_types) == 1 else None,
        gpus=len(record.gpus),
        memory_peak=max(memory_peaks, default=None),
        slurm_state=get_slurm_state(record),
        exit_code=record.details.exit_code if record.details else "",
        is_end_unknown=record.is_end_unknown,
        currency=max((gpu.rates.currency for gpu in record.gpus), default=""),
        totals=totals,
    )


def has_all_nodes(record: RunRecord) -> bool:
    """Return True if `record` covers every node of the job. Otherwise the job may be active elsewhere."""
    return str(len({gpu.node for gpu in record.gpus})) == record.run.attributes.num_nodes


def compute_usage_fields(totals: UsageTotals) -> dict[str, Any]:
    """Return the report fields for `totals`. A field that was not measured is None."""
    allocated_seconds = totals.allocated_seconds
    observed_seconds = totals.observed_seconds
    metered_seconds = totals.metered_seconds
    return {
        "gpu_hours": allocated_seconds / 3600,
        "utilization": totals.busy_seconds / observed_seconds if observed_seconds else None,
        "idle_gpu_hours": totals.idle_seconds / 3600 if observed_seconds else None,
        "coverage": min(1, observed_seconds / allocated_seconds) if allocated_seconds else None,
        "energy_kwh": totals.energy_joules / JOULES_PER_KWH if metered_seconds else None,
        "energy_coverage": min(1, metered_seconds / allocated_seconds) if allocated_seconds else None,
        "energy_is_estimate": totals.estimated_energy_joules > 0,
        "co2_kg": totals.co2_kg or None,
        "cost": totals.cost if (totals.cost or allocated_seconds) and not totals.unpriced_seconds else None,
        "unpriced_gpu_hours": totals.unpriced_seconds / 3600,
    }


def compute_stats_fields(gpus: list[GpuRecord]) -> dict[str, float | None]:
    """Return the minimum, mean and maximum per-GPU reading of each quantity, across `gpus`."""
    fields: dict[str, float | None] = {}
    for name in STATS_QUANTITY_NAMES:
        gpu_stats = [gpu.stats_by_quantity[name] for gpu in gpus if name in gpu.stats_by_quantity]
        sample_count = sum(stats.sample_count for stats in gpu_stats)
        fields[f"{name}_min"] = min((stats.minimum for stats in gpu_stats), default=None)
        fields[f"{name}_mean"] = (
            sum(stats.sum for stats in gpu_stats) / sample_count if sample_count else None
        )
        fields[f"{name}_max"] = max((stats.maximum for stats in gpu_stats), default=None)
    # The mean utilization is weighted by time, not by the number of samples.
    observed_seconds = sum(gpu.observed_seconds for gpu in gpus)
    busy_seconds = sum(gpu.busy_seconds for gpu in gpus)
    fields["utilization_mean"] = busy_seconds / observed_seconds if observed_seconds else None
    return fields


def build_gpu_usage_row(gpu: GpuRecord, totals: UsageTotals) -> dict[str, Any]:
    index_name = "unknown" if gpu.gres_index == UNKNOWN_GRES_INDEX else f"IDX {gpu.gres_index}"
    name = "/".join(filter(None, (gpu.gpu_name, gpu.slice_name))) or index_name
    return {
        "node": gpu.node,
        "gpu": name,
        "gpu_type": gpu.gpu_type,
        **compute_usage_fields(totals),
        **compute_stats_fields([gpu]),
    }
