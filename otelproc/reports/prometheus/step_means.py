"""Build the timelines of a GPU from the mean reading of each step. A step with no reading is NaN."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from otelproc.accounting.records import TIMELINE_NO_DATA, GpuRecord
from otelproc.accounting.sample_interval import compute_max_gaps
from otelproc.accounting.timeline import TIME_RESOLUTION_SECONDS, compute_scales
from otelproc.reports.prometheus.client import PrometheusClient, SeriesLabels
from otelproc.runtime.arrays import FloatArray

_GPU_LABELS = ("slurm_node", "gpu", "slice")
_GROUPING = f"by ({', '.join(_GPU_LABELS)})"

type GpuLabels = tuple[str, ...]
"""The values of _GPU_LABELS."""


def fill_short_gaps(means: FloatArray, max_gap_steps: float) -> None:
    """Give each empty step the next reading, or else the last, unless the gap exceeds `max_gap_steps`."""
    (known_steps,) = (~np.isnan(means)).nonzero()
    if not len(known_steps):
        return
    (empty_steps,) = np.isnan(means).nonzero()
    edges = np.concatenate([[-0.5], known_steps, [len(means) - 0.5]])
    gap_indices = known_steps.searchsorted(empty_steps)
    is_short = np.diff(edges)[gap_indices] <= max_gap_steps
    means[empty_steps[is_short]] = means[known_steps.take(gap_indices[is_short], mode="clip")]


def set_step_means(gpu: GpuRecord, step_means: FloatArray, step_seconds: float) -> None:
    """`step_means` has a row for each step, and a column for each of TIMELINE_QUANTITY_NAMES."""
    scales = compute_scales(np.fmax.reduce(step_means))
    percents = np.nan_to_num(np.rint(100 * step_means / scales).clip(0, 100), nan=TIMELINE_NO_DATA)
    gpu.set_timelines([timeline.tobytes() for timeline in percents.astype(np.uint8).T], scales.tolist())
    gpu.timeline_step_seconds = step_seconds


def _estimate_period_steps(counts_by_step: dict[int, float]) -> float:
    """Return the sampling interval in steps, or 0 if fewer than two steps have samples."""
    if len(counts_by_step) < 2:
        return 0
    distances = np.diff(list(counts_by_step))
    counts = np.array(list(counts_by_step.values()))[:-1]
    is_regular = distances <= np.median(distances) + 1
    return float(distances[is_regular].sum() / counts[is_regular].sum())


def _get_gpu_labels(labels: SeriesLabels) -> GpuLabels:
    return tuple(labels.get(name, "") for name in _GPU_LABELS)


def fetch_step_means(
    prometheus: PrometheusClient,
    selectors: Sequence[str],
    start_seconds: int,
    end_seconds: float,
    step_seconds: int,
) -> dict[GpuLabels, FloatArray]:
    """Return for each GPU a row for each step, and a column for each of `selectors`."""
    last_step = math.ceil((end_seconds - start_seconds) / step_seconds) - 1
    means_by_gpu: dict[GpuLabels, FloatArray] = defaultdict(
        lambda: np.full((last_step + 1, len(selectors)), np.nan)
    )
    # A step includes its start and not its end, and a range selector does the opposite.
    first_end_seconds = start_seconds + step_seconds - TIME_RESOLUTION_SECONDS
    last_step_ms = max(1, round((end_seconds - start_seconds - last_step * step_seconds) * 1000))

    def fetch_whole_steps(expression: str) -> dict[GpuLabels, dict[int, float]]:
        if not last_step:
            return {}
        result = prometheus.query_range(expression, first_end_seconds, step_seconds, last_step - 1)
        return {_get_gpu_labels(labels): values_by_step for labels, values_by_step in result}

    for column, selector in enumerate(selectors):
        samples = f"{selector}[{step_seconds}s]"
        for key, means in fetch_whole_steps(f"avg {_GROUPING} (avg_over_time({samples}))").items():
            means_by_gpu[key][list(means), column] = list(means.values())
        # The last step stops at the end of the run, because the later samples are another job's.
        expression = f"avg {_GROUPING} (avg_over_time({selector}[{last_step_ms}ms]))"
        for labels, mean in prometheus.query_instant(expression, end_seconds - TIME_RESOLUTION_SECONDS):
            means_by_gpu[_get_gpu_labels(labels)][last_step, column] = mean
        counts_by_gpu = fetch_whole_steps(f"max {_GROUPING} (count_over_time({samples}))")
        for key, step_means in means_by_gpu.items():
            period_seconds = _estimate_period_steps(counts_by_gpu.get(key, {})) * step_seconds
            max_gap_seconds = compute_max_gaps(np.array([period_seconds])).item()
            fill_short_gaps(step_means[:, column], max_gap_seconds / step_seconds)
    return means_by_gpu
