"""Advice in the job report: unused GPUs, stragglers, low occupancy and missing readings."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from otelproc.accounting.records import IDLE_UTILIZATION_THRESHOLD, UsageTotals

type GpuRow = dict[str, Any]

_MIN_GPU_COVERAGE = 0.8
"""A GPU with less coverage gets no advice, because it may have been active while readings were missing."""
_MIN_JOB_COVERAGE = 0.9
_STRAGGLER_MAX_RATIO = 0.8
"""A straggler's utilization is below this fraction of the median of the others."""
_STRAGGLER_MIN_DIFFERENCE = 0.1
"""A straggler's utilization is also more than this amount below that median."""
_HIGH_UTILIZATION = 0.9
_LOW_UTILIZATION = 0.3
_LOW_SM_ACTIVITY = 0.2
_MAX_LISTED_GPUS = 8


def _format_subject(rows: Sequence[GpuRow], is_multi_node: bool) -> str:
    """Return the subject and verb of a sentence about `rows`, such as "GPUs 0 and 1 were"."""
    names = list(
        dict.fromkeys(f"{row['node']}:{row['gpu']}" if is_multi_node else row["gpu"] for row in rows)
    )
    if len(names) == 1:
        return f"GPU {names[0]} was"
    if len(names) > _MAX_LISTED_GPUS:
        listed_count = _MAX_LISTED_GPUS - 1
        names = [*names[:listed_count], f"{len(names) - listed_count} more"]
    return f"GPUs {', '.join(names[:-1])} and {names[-1]} were"


def _find_straggler[Key](utilizations: Mapping[Key, float]) -> tuple[Key, float] | None:
    """Return the key of the lowest utilization and the median of the others, if it is a straggler."""
    if len(utilizations) < 2:
        return None
    lowest_key, *other_keys = sorted(utilizations, key=utilizations.__getitem__)
    median = statistics.median(utilizations[key] for key in other_keys)
    threshold = min(_STRAGGLER_MAX_RATIO * median, median - _STRAGGLER_MIN_DIFFERENCE)
    return (lowest_key, median) if utilizations[lowest_key] < threshold else None


def _describe_stragglers(rows: Sequence[GpuRow], is_multi_node: bool) -> Iterator[str]:
    """Describe the straggler among `rows`, if any, and set `mark` in its rows.

    A whole node is the straggler if even its highest utilization is far below that of the other nodes.
    """
    max_utilization_by_node: dict[str, float] = {}
    for row in rows:
        node = row["node"]
        max_utilization_by_node[node] = max(row["utilization"], max_utilization_by_node.get(node, 0))
    if node_straggler := _find_straggler(max_utilization_by_node):
        node, median = node_straggler
        node_rows = [row for row in rows if row["node"] == node]
        for row in node_rows:
            row["mark"] = "slowest"
        utilization = statistics.mean(row["utilization"] for row in node_rows)
        yield (
            f"The GPUs of node {node} were active {utilization:.0%} of the time, "
            f"and those of the other nodes {median:.0%}. Check that node's CPUs, network and data loading."
        )
    elif gpu_straggler := _find_straggler({index: row["utilization"] for index, row in enumerate(rows)}):
        index, median = gpu_straggler
        row = rows[index]
        row["mark"] = "slowest"
        yield (
            f"{_format_subject([row], is_multi_node)} active {row['utilization']:.0%} of the time, "
            f"and the others {median:.0%}. The load is not balanced across the GPUs."
        )


def _is_unused(row: GpuRow) -> bool:
    peak_utilization: float = max(row["utilization"], row["utilization_max"] or 0)
    return peak_utilization < IDLE_UTILIZATION_THRESHOLD


def _has_low_occupancy(row: GpuRow) -> bool:
    sm_activity = row["sm_activity_mean"]
    return bool(row["utilization"] >= _HIGH_UTILIZATION and sm_activity and sm_activity < _LOW_SM_ACTIVITY)


def iter_advice(rows: Sequence[GpuRow], totals: UsageTotals) -> Iterator[str]:
    """Yield advice on a job's GPU `rows` and `totals`. Set `mark` in the rows of unused and slow GPUs."""
    is_multi_node = len({row["node"] for row in rows}) > 1
    observed_rows = [
        row for row in rows if row["utilization"] is not None and (row["coverage"] or 0) >= _MIN_GPU_COVERAGE
    ]
    if unused_rows := [row for row in observed_rows if _is_unused(row)]:
        for row in unused_rows:
            row["mark"] = "unused"
        are_all_unused = len(unused_rows) == len(rows)
        suggestion = "Check that the program runs on the GPU." if are_all_unused else "Request fewer GPUs."
        yield f"{_format_subject(unused_rows, is_multi_node)} never used. {suggestion}"
    used_rows = [row for row in observed_rows if not _is_unused(row)]
    used_rows.sort(key=lambda row: row["utilization"])
    yield from _describe_stragglers(used_rows, is_multi_node)
    if low_occupancy_rows := [row for row in used_rows if _has_low_occupancy(row)]:
        sm_activity = statistics.mean(row["sm_activity_mean"] for row in low_occupancy_rows)
        yield (
            f"{_format_subject(low_occupancy_rows, is_multi_node)} almost fully utilized, but with "
            f"{sm_activity:.0%} of the multiprocessors active. "
            "Use larger kernels or batches, or a smaller GPU."
        )
    if used_rows and used_rows[-1]["utilization"] < _LOW_UTILIZATION:
        yield (
            f"Mean utilization was below {_LOW_UTILIZATION:.0%} on every GPU. "
            "Check for slow data loading, or use larger batches."
        )
    if totals.observed_seconds < _MIN_JOB_COVERAGE * totals.allocated_seconds:
        missing_ratio = 1 - totals.observed_seconds / totals.allocated_seconds
        yield (
            f"Readings are missing for {missing_ratio:.0%} of the allocated time, "
            "which is excluded from utilization and idle time."
        )
