"""The timelines of utilization, power and memory: the mean reading of each step, in percent of a scale.

The steps are counted from the start of the run, and double in length when a timeline is full. The samples
of the current step are only in the running sums of the column `stats`, so most samples need no work here.
Each `rows` argument has distinct rows of the usage table. A two-dimensional array has one column for each
of TIMELINE_QUANTITY_NAMES.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from otelproc.accounting.columns import LAST_SAMPLE_TIME, MAX_TIMELINE_STEPS, SAMPLE_COUNT, SUM
from otelproc.accounting.records import (
    STATS_QUANTITY_NAMES,
    TIMELINE_NO_DATA,
    TIMELINE_QUANTITY_NAMES,
    GpuRecord,
)
from otelproc.runtime.arrays import BoolArray, FloatArray, IndexArray, RecordArray

STATS_INDICES = np.array([STATS_QUANTITY_NAMES.index(name) for name in TIMELINE_QUANTITY_NAMES])
TIME_RESOLUTION_SECONDS = 0.001
_QUANTITY_INDICES = np.arange(len(TIMELINE_QUANTITY_NAMES))
_MAX_SCALES = np.array([1 if name == "utilization" else np.inf for name in TIMELINE_QUANTITY_NAMES])
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class TimelineSamples(NamedTuple):
    time_seconds: FloatArray
    """One column."""
    values: FloatArray
    """NaN for a reading that is absent or a duplicate."""
    previous_seconds: FloatArray
    """The time of the preceding reading, or the time at which the allocation started or resumed."""
    next_seconds: FloatArray
    """The time of the following reading, or infinity."""
    max_gap_seconds: FloatArray
    """One column. The steps between two readings that are further apart remain empty."""
    period_seconds: FloatArray
    """One column."""


def compute_scales(max_values: FloatArray) -> FloatArray:
    """Return the smallest powers of two that are at least `max_values`, and 1 for utilization."""
    scales: FloatArray = np.minimum(np.exp2(np.ceil(np.log2(np.fmax(max_values, 1)))), _MAX_SCALES)
    return scales


def compute_step_seconds(duration_seconds: float) -> int:
    """Return the step length that the timelines of a run have after `duration_seconds`."""
    return 1 << (max(1, int(np.ceil(duration_seconds / MAX_TIMELINE_STEPS))) - 1).bit_length()


def _get_step_indices(usages: RecordArray, rows: IndexArray, time_seconds: FloatArray) -> IndexArray:
    elapsed_seconds = np.maximum(0, time_seconds - usages["timeline_start_seconds"][rows][:, None])
    indices: IndexArray = (elapsed_seconds / usages["timeline_step_seconds"][rows][:, None]).astype(np.intp)
    return indices


def _get_running_sums(usages: RecordArray, rows: IndexArray) -> FloatArray:
    """Return the sums and the counts of the readings, in the shape of the column `timeline_sums`."""
    sums: FloatArray = usages["stats"][rows, SUM : SAMPLE_COUNT + 1].take(STATS_INDICES, axis=2)
    return sums


def _convert_to_percents(usages: RecordArray, rows: IndexArray, values: FloatArray) -> FloatArray:
    """Return `values` in percent of their scales, after raising each scale that is too small."""
    scales = usages["timeline_scales"][rows]
    if np.count_nonzero(is_too_small := values > scales):
        old_scales, scales = scales, np.maximum(scales, compute_scales(values))
        indices, quantities = is_too_small.nonzero()
        timelines = usages["timeline"][rows[indices], quantities]
        rescaled = np.rint(timelines * (old_scales / scales)[is_too_small][:, None])
        usages["timeline"][rows[indices], quantities] = np.where(
            timelines == TIMELINE_NO_DATA, timelines, rescaled
        )
        usages["timeline_scales"][rows] = scales
    percents: FloatArray = 100 * values / scales
    return percents


def _write_current_steps(usages: RecordArray, rows: IndexArray) -> IndexArray:
    """Move the running sums to the current steps. Return the indices of those `rows` that had readings."""
    running_sums = _get_running_sums(usages, rows)
    sums, counts = (running_sums - usages["timeline_sums"][rows]).swapaxes(0, 1)
    usages["timeline_sums"][rows] = running_sums
    has_readings: BoolArray = counts > 0
    percents = _convert_to_percents(usages, rows, np.where(has_readings, sums / counts, 0))
    indices, quantities = has_readings.nonzero()
    cell_rows = rows[indices]
    steps = usages["timeline_length"][cell_rows]
    usages["timeline"][cell_rows, quantities, steps] = np.rint(percents[has_readings])
    return indices


def _merge_step_pairs(usages: RecordArray, rows: IndexArray) -> None:
    timelines = usages["timeline"][rows]
    first, second = timelines[..., 0::2], timelines[..., 1::2]
    lacks_data = np.maximum(first, second) == TIMELINE_NO_DATA
    length = MAX_TIMELINE_STEPS // 2
    timelines[..., :length] = np.where(lacks_data, np.minimum(first, second), np.rint(first / 2 + second / 2))
    timelines[..., length:] = TIMELINE_NO_DATA
    usages["timeline"][rows] = timelines
    usages["timeline_step_seconds"][rows] *= 2


def _advance_steps(usages: RecordArray, rows: IndexArray, time_seconds: FloatArray) -> None:
    """End the current step of each row in which `time_seconds` is later."""
    steps = _get_step_indices(usages, rows, time_seconds)[:, 0]
    # A full timeline that was reopened has no current step.
    is_later = steps > np.minimum(usages["timeline_length"][rows], MAX_TIMELINE_STEPS - 1)
    if not len(later := is_later.nonzero()[0]):
        return
    rows, steps = rows[later], steps[later]
    _write_current_steps(usages, rows)
    while len(full := (steps >= MAX_TIMELINE_STEPS).nonzero()[0]):
        _merge_step_pairs(usages, rows[full])
        steps[full] //= 2
    usages["timeline_length"][rows] = steps


def _fill_steps(
    usages: RecordArray,
    rows: IndexArray,
    first_steps: IndexArray,
    end_steps: IndexArray,
    percents: FloatArray,
) -> None:
    """Write `percents` to the steps from `first_steps` up to, but not including, `end_steps`."""
    counts = np.maximum(0, np.minimum(end_steps, MAX_TIMELINE_STEPS) - first_steps).ravel()
    cells = np.arange(len(counts)).repeat(counts)
    steps = np.arange(len(cells)) + (first_steps.ravel() + counts - counts.cumsum())[cells]
    indices, quantities = np.divmod(cells, len(TIMELINE_QUANTITY_NAMES))
    usages["timeline"][rows[indices], quantities, steps] = np.rint(percents).ravel()[cells]


def _add_to_past_steps(
    usages: RecordArray, rows: IndexArray, steps: IndexArray, samples: TimelineSamples
) -> None:
    """Add late readings to the means of their `steps`, and exclude them from the current steps."""
    is_present = ~np.isnan(samples.values)
    usages["timeline_sums"][rows] += np.stack([np.where(is_present, samples.values, 0), is_present], axis=1)
    percents = _convert_to_percents(usages, rows, samples.values)
    # A step has no count of its readings, so it is estimated from the time outside the sample's gap.
    step_seconds = usages["timeline_step_seconds"][rows][:, None]
    start_seconds = usages["timeline_start_seconds"][rows][:, None] + steps * step_seconds
    end_seconds = np.minimum(start_seconds + step_seconds, usages["end_seconds"][rows][:, None])
    period_seconds = samples.period_seconds
    counts = np.maximum(0, np.floor((samples.previous_seconds - start_seconds) / period_seconds) + 1)
    counts += np.maximum(0, np.ceil((end_seconds - samples.next_seconds) / period_seconds))
    cells = (rows[:, None], _QUANTITY_INDICES, steps)
    old_percents = usages["timeline"][cells]
    counts[old_percents == TIMELINE_NO_DATA] = 0
    means = (old_percents * counts + percents) / (counts + 1)
    # Rounding to the nearest integer would discard each of the small changes that a long backlog makes.
    dithered_means = np.minimum(100, np.floor(means + (0.5 + counts * _GOLDEN_RATIO) % 1))
    usages["timeline"][cells] = np.where(is_present, dithered_means, old_percents)


def find_step_changes(
    usages: RecordArray, rows: IndexArray, since_seconds: FloatArray, until_seconds: FloatArray
) -> IndexArray:
    """Return the indices of those `rows` whose current step does not contain the whole time range."""
    step_seconds, lengths = usages["timeline_step_seconds"][rows], usages["timeline_length"][rows]
    start_seconds = usages["timeline_start_seconds"][rows] + lengths * step_seconds
    is_outside = (since_seconds < start_seconds) | (until_seconds >= start_seconds + step_seconds)
    indices: IndexArray = (is_outside | (lengths == MAX_TIMELINE_STEPS)).nonzero()[0]
    return indices


def add_timeline_samples(usages: RecordArray, rows: IndexArray, samples: TimelineSamples) -> None:
    """The caller must add `samples.values` to the column `stats` afterwards."""
    time_seconds, values, previous_seconds, next_seconds, max_gap_seconds, _ = samples
    _advance_steps(usages, rows, time_seconds)
    since_seconds = np.where(
        time_seconds - previous_seconds <= max_gap_seconds, previous_seconds, time_seconds
    )
    until_seconds = np.where(next_seconds - time_seconds <= max_gap_seconds, next_seconds, time_seconds)
    first_steps = _get_step_indices(usages, rows, since_seconds)
    end_steps = _get_step_indices(usages, rows, until_seconds)
    # The step of the preceding reading keeps its mean. At the start of a run, there is none.
    first_steps += usages["timeline"][rows[:, None], _QUANTITY_INDICES, first_steps] != TIMELINE_NO_DATA
    end_steps[np.isnan(values)] = 0
    if np.count_nonzero(is_filled := first_steps < end_steps):
        percents = _convert_to_percents(usages, rows, np.where(is_filled, values, 0))
        _fill_steps(usages, rows, first_steps, end_steps, percents)
    steps = _get_step_indices(usages, rows, time_seconds)
    if len(past := (steps[:, 0] < usages["timeline_length"][rows]).nonzero()[0]):
        _add_to_past_steps(
            usages, rows[past], steps[past], TimelineSamples._make(array[past] for array in samples)
        )


def _complete_timelines(records: RecordArray, max_gap_seconds: FloatArray) -> None:
    """Add the current step to `records`, which are copies of rows, and extend those that have ended."""
    rows = np.arange(len(records))
    if len(ended := np.isfinite(records["end_seconds"]).nonzero()[0]):
        end_seconds = records["end_seconds"][ended][:, None] - TIME_RESOLUTION_SECONDS
        _advance_steps(records, ended, end_seconds)
    records["timeline_length"][_write_current_steps(records, rows)] += 1
    if len(ended):
        end_steps = _get_step_indices(records, ended, end_seconds) + 1
        lengths = np.maximum(records["timeline_length"][ended], end_steps[:, 0])
        records["timeline_length"][ended] = lengths
        last_seconds = records["stats"][ended, LAST_SAMPLE_TIME].take(STATS_INDICES, axis=1)
        last_steps = np.minimum(_get_step_indices(records, ended, last_seconds), MAX_TIMELINE_STEPS - 1)
        last_percents = records["timeline"][ended[:, None], _QUANTITY_INDICES, last_steps]
        is_recent = end_seconds - last_seconds <= max_gap_seconds[ended][:, None]
        end_steps = np.where(is_recent, end_steps, 0)
        _fill_steps(records, ended, last_steps + 1, end_steps, last_percents.astype(np.float64))


def export_timelines(records: RecordArray, max_gap_seconds: FloatArray, gpus: Sequence[GpuRecord]) -> None:
    """Set the timelines of `gpus` from `records`, which must be copies of their rows."""
    _complete_timelines(records, max_gap_seconds)
    percents = records["timeline"].tobytes()
    size = len(TIMELINE_QUANTITY_NAMES) * MAX_TIMELINE_STEPS
    for index, (gpu, length, step_seconds, scales) in enumerate(
        zip(
            gpus,
            records["timeline_length"].tolist(),
            records["timeline_step_seconds"].tolist(),
            records["timeline_scales"].tolist(),
            strict=True,
        )
    ):
        offsets = range(index * size, (index + 1) * size, MAX_TIMELINE_STEPS)
        gpu.set_timelines([percents[offset : offset + length] for offset in offsets], scales)
        gpu.timeline_step_seconds = step_seconds


def load_timelines(record: np.void, gpu: GpuRecord, run_start_seconds: int) -> None:
    """Copy the timelines of `gpu` to a row whose column `stats` is already set."""
    timelines = gpu.get_timelines()
    padded_timelines = (
        timeline.ljust(MAX_TIMELINE_STEPS, bytes([TIMELINE_NO_DATA])) for timeline in timelines
    )
    record["timeline"].flat = np.frombuffer(b"".join(padded_timelines), np.uint8)
    record["timeline_length"] = max(map(len, timelines))
    record["timeline_start_seconds"] = run_start_seconds
    record["timeline_step_seconds"] = gpu.compute_timeline_step_seconds(run_start_seconds)
    record["timeline_scales"] = (1, gpu.power_scale_watts or 1, gpu.memory_scale_bytes or 1)
    record["timeline_sums"] = record["stats"][SUM : SAMPLE_COUNT + 1].take(STATS_INDICES, axis=1)
