"""The series of one node's `slurm_job_gpu_*` batch, and the computation of many such batches' values."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from otelproc.accounting import names
from otelproc.accounting.columns import MAXIMUM, join_records, join_rows, pack_rows
from otelproc.accounting.idle import IdleEvidence, IdleLimit
from otelproc.accounting.idle_evidence import measure_idle_times
from otelproc.accounting.records import STATS_QUANTITY_NAMES
from otelproc.accounting.store import GpuUsage, UsageStore
from otelproc.pdata.batch import SELF_RESOURCE, AttributeSet, Metric, SeriesSet
from otelproc.runtime.arrays import BoolArray, FloatArray, IndexArray, RecordArray, get_start_offsets

GPU_USAGE_METRICS = (
    *(Metric.create_counter(name, description) for name, description in names.COUNTER_METRICS.values()),
    Metric.create_gauge(*names.MEMORY_PEAK_METRIC),
)
RUN_TIME_METRICS = (
    Metric.create_gauge(*names.START_TIME_METRIC),
    Metric.create_gauge(*names.END_TIME_METRIC),
)
IDLE_METRICS = tuple(
    Metric.create_gauge(name, description) for name, description in names.IDLE_EVIDENCE_METRICS
)
for _metric in (*GPU_USAGE_METRICS, *RUN_TIME_METRICS):
    _metric.retains_final_value = True

_RUN_METRICS = (*RUN_TIME_METRICS, *IDLE_METRICS)
_ENDED_RUN_EVIDENCE = np.array(IdleEvidence(limit=IdleLimit.ACTIVITY), np.float64)
_MEMORY_STATS_INDEX = STATS_QUANTITY_NAMES.index("memory")
_POSITION_COLUMNS = [("value_index", "<i4"), ("value_stride", "<i4")]
"""The index in the batch of an entity's first value, and the distance between its values."""
_GPU_DTYPE = np.dtype([*_POSITION_COLUMNS, ("row", "<i4"), ("interval_count", "<i4")])
_RUN_DTYPE = np.dtype(
    [*_POSITION_COLUMNS, ("start_seconds", "<f8"), ("end_seconds", "<f8"), ("allocated_count", "<i8")]
)


class BatchLayout(NamedTuple):
    series_set: SeriesSet
    packed_gpus: bytes
    packed_intervals: bytes
    """The start, the end and the share of each allocation interval of each GPU."""
    packed_runs: bytes
    packed_allocated_rows: bytes
    """The usage rows of the GPUs that are still allocated to each run."""


@lru_cache(maxsize=128)
def _list_metrics(gpu_count: int, run_count: int) -> tuple[Metric, ...]:
    return (
        *(metric for metric in GPU_USAGE_METRICS for _ in range(gpu_count)),
        *(metric for metric in _RUN_METRICS for _ in range(run_count)),
    )


def build_series_set(
    gpu_attributes: tuple[AttributeSet, ...], run_attributes: tuple[AttributeSet, ...] = ()
) -> SeriesSet:
    attribute_sets = gpu_attributes * len(GPU_USAGE_METRICS) + run_attributes * len(_RUN_METRICS)
    return SeriesSet(SELF_RESOURCE, _list_metrics(len(gpu_attributes), len(run_attributes)), attribute_sets)


def build_layout(
    series_set: SeriesSet, usages: Sequence[GpuUsage], usages_by_run: Sequence[Sequence[GpuUsage]]
) -> BatchLayout:
    """`usages` and `usages_by_run` must correspond to the attributes from which `series_set` was built."""
    gpus = [
        (index, len(usages), usage.row, len(usage.allocation_intervals)) for index, usage in enumerate(usages)
    ]
    intervals = [interval for usage in usages for interval in usage.allocation_intervals.values()]
    runs = []
    allocated_rows = []
    for index, run_usages in enumerate(usages_by_run, start=len(usages) * len(GPU_USAGE_METRICS)):
        _, _, start_seconds = run_usages[0].run_key
        end_times = {usage.row: usage.end_seconds for usage in run_usages}
        rows = [row for row, end_seconds in end_times.items() if end_seconds == math.inf]
        runs.append((index, len(usages_by_run), start_seconds, max(end_times.values()), len(rows)))
        allocated_rows += rows
    return BatchLayout(
        series_set,
        np.array(gpus, _GPU_DTYPE).tobytes(),
        np.array(intervals, np.float64).tobytes(),
        np.array(runs, _RUN_DTYPE).tobytes(),
        pack_rows(allocated_rows),
    )


def compute_values(
    store: UsageStore,
    layouts: Sequence[BatchLayout],
    time_ns: IndexArray,
    time_seconds: FloatArray,
    allocated_until_seconds: FloatArray,
    is_order_assumed: BoolArray,
) -> list[FloatArray]:
    """Return the value column of each layout, and record `time_ns` as the last emission of its GPUs."""
    series_sets, packed_gpus, packed_intervals, packed_runs, packed_allocated_rows = zip(
        *layouts, strict=True
    )
    sizes = [len(series_set.metrics) for series_set in series_sets]
    offsets = get_start_offsets(sizes)
    values = np.empty(sum(sizes))

    gpus, layout_indices = join_records(packed_gpus, _GPU_DTYPE)
    store.usages["last_emitted_ns"][gpus["row"]] = time_ns[layout_indices]
    intervals = np.frombuffer(b"".join(packed_intervals)).reshape(-1, 3)
    gpu_values = _compute_gpu_values(store.usages, gpus, intervals, allocated_until_seconds[layout_indices])
    _scatter_values(values, offsets[layout_indices], gpus, gpu_values)

    runs, layout_indices = join_records(packed_runs, _RUN_DTYPE)
    run_values = np.empty((len(runs), len(_RUN_METRICS)))
    run_values[:, 0] = runs["start_seconds"]
    until_seconds = np.maximum(allocated_until_seconds[layout_indices], runs["start_seconds"])
    run_values[:, 1] = np.minimum(runs["end_seconds"], until_seconds)
    evidence = run_values[:, len(RUN_TIME_METRICS) :]
    evidence[:] = _ENDED_RUN_EVIDENCE
    (running,) = runs["allocated_count"].nonzero()
    evidence[running] = measure_idle_times(
        store,
        join_rows(packed_allocated_rows),
        runs["allocated_count"][running],
        time_seconds[layout_indices[running]],
        is_order_assumed[layout_indices[running]],
    )
    _scatter_values(values, offsets[layout_indices], runs, run_values)
    return [values[offset : offset + size] for offset, size in zip(offsets.tolist(), sizes, strict=True)]


def _compute_gpu_values(
    usages: RecordArray, gpus: RecordArray, intervals: FloatArray, until_seconds: FloatArray
) -> FloatArray:
    """Return a matrix with the values of GPU_USAGE_METRICS for each of `gpus`."""
    rows = gpus["row"].astype(np.intp)
    gpu_indices = np.arange(len(rows)).repeat(gpus["interval_count"])
    start_seconds, end_seconds, shares = intervals.T
    duration_seconds = np.maximum(0, np.minimum(end_seconds, until_seconds[gpu_indices]) - start_seconds)
    values = np.empty((len(rows), len(GPU_USAGE_METRICS)))
    values[:, 0] = np.bincount(gpu_indices, shares * duration_seconds, len(rows))
    values[:, 1:-1] = usages["totals"][rows]
    peak_bytes = np.fmax(usages["stats"][:, MAXIMUM, _MEMORY_STATS_INDEX][rows], 0)
    values[:, -1] = peak_bytes
    return values


def _scatter_values(
    values: FloatArray, offsets: IndexArray, entities: RecordArray, matrix: FloatArray
) -> None:
    """Write the rows of `matrix` to the positions of `entities`, whose batches start at `offsets`."""
    strides = entities["value_stride"][:, None] * np.arange(matrix.shape[1])
    values[(offsets + entities["value_index"])[:, None] + strides] = matrix
