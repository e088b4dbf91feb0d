"""The `sbatch` options for the next run of a job, derived from the facts and rows of its report.

A request is reduced only after a complete run, and is raised only after Slurm has enforced it.
"""

import math
import shlex
from collections import Counter
from typing import Any, NamedTuple

from otelproc.reports.job_resources import (
    SACCT_SOURCE,
    JobResources,
    get_facts,
    get_node_rows,
    get_resources,
    list_latest_gpu_rows,
    list_node_values,
    update_facts,
)
from otelproc.reports.model import Report

_TIME_MARGIN = 0.25
_HOST_MARGIN = 0.5
"""Sampled memory peaks are lower bounds, and a mean CPU count hides bursts."""
_TIME_STEP_MINUTES = 5
_MAX_REDUCED_RATIO = 0.9
"""A smaller reduction is not worth a change to the job script."""
_MIN_SAMPLED_SECONDS = 300
"""This is ten samples at Slurm's default JobAcctGatherFrequency."""
_MIN_COVERAGE = 0.9
_MIN_IDLE_RATIO = 0.99
_MIB = 2**20
_GIB = 2**30


class SbatchOption(NamedTuple):
    text: str
    reason: str


class SbatchAdvice(NamedTuple):
    options: list[SbatchOption]
    remark: str = ""
    """Why some or all options are absent."""


def _format_time_option(limit_seconds: float) -> str:
    hours, minutes = divmod(math.ceil(limit_seconds / 60), 60)
    days, hours = divmod(hours, 24)
    return f"--time={f'{days}-' if days else ''}{hours:02}:{minutes:02}:00"


def _round_up_to_multiple(value: float, step: int) -> int:
    return max(1, math.ceil(value / step)) * step


def _format_memory_option(size_bytes: float) -> str:
    size_mib = math.ceil(size_bytes / _MIB)
    return f"--mem={size_mib}M" if size_mib % 1024 else f"--mem={size_mib // 1024}G"


def _suggest_time(resources: JobResources) -> SbatchOption | None:
    if resources.elapsed is None:
        return None
    margin_seconds = max(_TIME_MARGIN * resources.elapsed, 60 * _TIME_STEP_MINUTES)
    limit_seconds = _round_up_to_multiple(resources.elapsed + margin_seconds, 60 * _TIME_STEP_MINUTES)
    if resources.time_limit and limit_seconds > _MAX_REDUCED_RATIO * resources.time_limit:
        return None
    reason = f"The run time plus {_TIME_MARGIN:.0%}, and at least {_TIME_STEP_MINUTES} minutes."
    return SbatchOption(_format_time_option(limit_seconds), reason)


def _estimate_node_peak_bytes(resources: JobResources, node_peaks: list[float]) -> float | None:
    """sacct has only the sum over all nodes, so without `node_peaks` one node may have used all of it."""
    if node_peaks:
        return max(*node_peaks, (resources.host_memory_bound or 0) / len(node_peaks))
    return resources.host_memory_bound


def _suggest_memory(resources: JobResources, node_peaks: list[float]) -> SbatchOption | None:
    peak_bytes = _estimate_node_peak_bytes(resources, node_peaks)
    if not (peak_bytes and resources.host_memory_requested and resources.node_count):
        return None
    size_bytes = _round_up_to_multiple((1 + _HOST_MARGIN) * peak_bytes, _GIB)
    if size_bytes * resources.node_count > _MAX_REDUCED_RATIO * resources.host_memory_requested:
        return None
    basis = "highest peak of a node" if node_peaks or resources.node_count == 1 else "peak of all nodes"
    return SbatchOption(_format_memory_option(size_bytes), f"The {basis} plus {_HOST_MARGIN:.0%}.")


def _suggest_cpus(
    resources: JobResources, cpus_used: float | None, gpu_count: int | None
) -> SbatchOption | None:
    """The task count is unknown, and `--cpus-per-gpu` does not depend on it."""
    unit_count = gpu_count or resources.node_count
    if not (cpus_used and resources.cpus_requested and unit_count):
        return None
    cpu_count = math.ceil((1 + _HOST_MARGIN) * cpus_used / unit_count)
    if cpu_count * unit_count > _MAX_REDUCED_RATIO * resources.cpus_requested:
        return None
    reason = f"Mean use plus {_HOST_MARGIN:.0%}"
    if gpu_count:
        return SbatchOption(f"--cpus-per-gpu={cpu_count}", f"{reason}. It replaces --cpus-per-task.")
    return SbatchOption(f"--cpus-per-task={cpu_count}", f"{reason}, for one task on each node.")


def _is_unused(row: dict[str, Any]) -> bool:
    """The mark considers only utilization. Idle time also considers the encoder and the decoder."""
    observed_hours = row["coverage"] * row["gpu_hours"]
    return bool(row["mark"] == "unused" and row["idle_gpu_hours"] >= _MIN_IDLE_RATIO * observed_hours)


def _count_required_gpus(resources: JobResources, gpu_rows: list[dict[str, Any]]) -> int | None:
    """Return the GPU count for each node, if it is lower than the request. `gpu_rows` have readings."""
    if len(gpu_rows) != resources.gpus_requested or not resources.node_count:
        return None
    used_counts = Counter(row["node"] for row in gpu_rows if not _is_unused(row))
    required_count = max(used_counts.values(), default=0)
    return required_count if 0 < required_count * resources.node_count < len(gpu_rows) else None


def _format_gres_option(gpu_rows: list[dict[str, Any]], gpu_count: int) -> str:
    gpu_types = {row["gpu_type"] for row in gpu_rows}
    gpu_type = gpu_types.pop() if len(gpu_types) == 1 else ""
    return f"--gres={shlex.quote(':'.join(filter(None, ('gpu', gpu_type, str(gpu_count)))))}"


def _suggest_reductions(report: Report, resources: JobResources) -> SbatchAdvice:
    # A requeued job may have resumed from a checkpoint, so its latest run can lack whole phases.
    if resources.is_requeued or resources.is_resized:
        return SbatchAdvice([], "The job was requeued or resized, so no run shows what it needs.")
    options = [_suggest_time(resources)]
    if (resources.elapsed or 0) < _MIN_SAMPLED_SECONDS:
        remark = "The run was too short for its samples to support other options."
        return SbatchAdvice(list(filter(None, options)), remark)

    gpu_rows = list_latest_gpu_rows(report)
    # The cgroup series have no coverage of their own. They come from the same sidecar as the GPU readings.
    is_covered = all((row["coverage"] or 0) >= _MIN_COVERAGE for row in gpu_rows)
    node_rows = get_node_rows(report) if is_covered else []
    node_count = resources.node_count or 0
    node_cpus = list_node_values(node_rows, "cpus_used", node_count)
    node_peaks = list_node_values(node_rows, "host_memory_peak", node_count)
    cpu_counts = [max(node_cpus) * node_count] if node_cpus else []
    if resources.host_usage_source == SACCT_SOURCE and resources.cpus_used is not None:
        cpu_counts.append(resources.cpus_used)
    gpus_per_node = _count_required_gpus(resources, gpu_rows) if is_covered else None
    gpu_count = gpus_per_node * node_count if gpus_per_node else resources.gpus_requested
    options += (
        _suggest_cpus(resources, max(cpu_counts, default=None), gpu_count),
        _suggest_memory(resources, node_peaks),
    )
    if gpus_per_node:
        reason = "The GPUs that were used, on each node."
        options.append(SbatchOption(_format_gres_option(gpu_rows, gpus_per_node), reason))

    unmeasured_names = [
        name
        for name, is_measured in (
            ("CPUs", cpu_counts and resources.cpus_requested),
            ("host memory", (node_peaks or resources.host_memory_bound) and resources.host_memory_requested),
            (
                "GPUs",
                not resources.gpus_requested or (is_covered and len(gpu_rows) == resources.gpus_requested),
            ),
        )
        if not is_measured
    ]
    if unmeasured_names:
        remark = f"There is too little data for advice on: {', '.join(unmeasured_names)}."
    else:
        remark = "" if any(options) else "The measurements support no smaller request."
    return SbatchAdvice(list(filter(None, options)), remark)


def suggest_options(report: Report) -> SbatchAdvice:
    resources = get_resources(report)
    facts = get_facts(report)
    state = resources.slurm_state
    if facts["state"] == "running":
        return SbatchAdvice([], "Options are suggested when the job has ended.")
    if state == "TIMEOUT" and resources.time_limit:
        reason = "Twice the limit that the job reached."
        return SbatchAdvice([SbatchOption(_format_time_option(2 * resources.time_limit), reason)])
    if state == "OUT_OF_MEMORY" and resources.host_memory_requested and resources.node_count:
        size_bytes = 2 * resources.host_memory_requested / resources.node_count
        return SbatchAdvice(
            [SbatchOption(_format_memory_option(size_bytes), "Twice the memory that ran out.")]
        )
    if not state or facts.get("is_end_unknown"):
        return SbatchAdvice([], "No options are suggested, because the job's final state is unknown.")
    if state != "COMPLETED":
        return SbatchAdvice([], f"No options are suggested, because the job's state is {state}.")
    return _suggest_reductions(report, resources)


def set_resources(report: Report, resources: JobResources) -> None:
    """Add `resources` to the facts of a single job's `report`, with the options that follow from them."""
    update_facts(report, resources.to_facts())
    options = suggest_options(report).options
    update_facts(report, {"sbatch_options": " ".join(option.text for option in options) or None})
