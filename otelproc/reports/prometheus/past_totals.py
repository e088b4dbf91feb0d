"""Integrate the stored readings of one GPU over one run, by the rules of the `usage` processor."""

import math
from typing import NamedTuple

import numpy as np

from otelproc.accounting.columns import BUSY, ENERGY, IDLE, MAX_TIMELINE_STEPS, METERED, OBSERVED
from otelproc.accounting.interval_totals import (
    STALE_READING_SECONDS,
    IntegrateFunction,
    get_max_increase_joules,
    integrate_energy,
    integrate_utilization,
    is_counter_reset,
)
from otelproc.accounting.records import (
    BUCKET_SECONDS,
    IDLE_UTILIZATION_THRESHOLD,
    MEASURED_TOTAL_NAMES,
    TIMELINE_QUANTITY_NAMES,
    GpuRecord,
    SummaryStats,
    UsageRates,
    get_bucket_end,
)
from otelproc.gpu.quantities import STUCK_COUNTER_SECONDS, Quantity
from otelproc.gpu.readings import COLUMNS
from otelproc.reports.prometheus.past_readings import GpuReadings
from otelproc.reports.prometheus.step_means import fill_short_gaps, set_step_means
from otelproc.runtime.arrays import BoolArray, FloatArray

_TOTAL_COUNT = len(MEASURED_TOTAL_NAMES)
_INTERVAL_DTYPE = np.dtype(
    [("gpu_share", "<f8"), ("energy_fraction", "<f8"), ("totals", "<f8", _TOTAL_COUNT)]
)
"""The columns of the usage table that an IntegrateFunction uses. Here each row is one interval."""
_STATS_QUANTITIES = {
    "utilization": Quantity.UTILIZATION,
    "power": Quantity.POWER,
    "memory": Quantity.MEMORY_USED,
}
_TIMELINE_COLUMNS = [COLUMNS[_STATS_QUANTITIES[name]] for name in TIMELINE_QUANTITY_NAMES]


class GpuSamples(NamedTuple):
    """The samples of one GPU, in the format of an IntegrateFunction. They do not depend on the run."""

    source: GpuReadings
    utilization_samples: FloatArray
    energy_samples: FloatArray
    has_energy_sample: BoolArray
    has_counter: BoolArray
    constant_since_seconds: FloatArray
    """The time of the first of the consecutive scrapes that have the same readings."""
    constant_until_seconds: FloatArray


def _find_constant_ranges(time_seconds: FloatArray, is_repeated: BoolArray) -> tuple[FloatArray, FloatArray]:
    """Return, for each sample, the first and the last time of the consecutive samples that equal it."""
    (first_indices,) = (~is_repeated).nonzero()
    lengths = np.diff(first_indices, append=len(time_seconds))
    last_indices = first_indices + lengths - 1
    return time_seconds[first_indices].repeat(lengths), time_seconds[last_indices].repeat(lengths)


def build_gpu_samples(source: GpuReadings) -> GpuSamples:
    time_seconds, readings = source.time_seconds, source.readings
    utilization = readings[:, COLUMNS[Quantity.UTILIZATION]]
    is_idle = np.fmax(utilization, readings[:, COLUMNS[Quantity.MEDIA_ACTIVITY]]) < IDLE_UTILIZATION_THRESHOLD
    watts, joules = readings[:, COLUMNS[Quantity.POWER]], readings[:, COLUMNS[Quantity.ENERGY]]

    # After a repeated value or a small decrease, the counter's next increase covers the interval.
    duration_seconds = np.diff(time_seconds, prepend=np.nan)
    increase_joules = np.diff(joules, prepend=np.nan)
    is_counter_repeated = (
        (increase_joules <= 0)
        & (increase_joules > -get_max_increase_joules(duration_seconds))
        & ~is_counter_reset(joules - increase_joules, joules, duration_seconds)
    )
    since_seconds, until_seconds = _find_constant_ranges(time_seconds, is_counter_repeated)
    is_stuck = is_counter_repeated & (until_seconds - since_seconds > STUCK_COUNTER_SECONDS)
    usable_joules = np.where(is_counter_repeated, np.nan, joules)

    is_changed = np.diff(np.nan_to_num(readings, nan=-1), axis=0, prepend=np.nan).any(axis=1)
    return GpuSamples(
        source,
        np.column_stack([time_seconds, utilization, is_idle]),
        np.column_stack([time_seconds, watts, usable_joules]),
        (is_stuck | ~is_counter_repeated) & ~np.isnan(np.fmax(watts, usable_joules)),
        ~np.isnan(joules),
        *_find_constant_ranges(time_seconds, ~is_changed),
    )


def list_bucket_edges(start_seconds: int, end_seconds: int) -> range:
    """Return the start of the run's first bucket, and the end of each bucket."""
    first_seconds = start_seconds // BUCKET_SECONDS * BUCKET_SECONDS
    return range(first_seconds, get_bucket_end(end_seconds) + 1, BUCKET_SECONDS)


def _add_to_steps(
    step_totals: FloatArray,
    origin_seconds: float,
    step_seconds: float,
    time_seconds: FloatArray,
    cumulative_totals: FloatArray,
) -> None:
    """Prorate `cumulative_totals`, which has a row for each of `time_seconds`, over steps of equal length."""
    first_step = int((time_seconds[0] - origin_seconds) / step_seconds)
    end_step = min(len(step_totals), math.ceil((time_seconds[-1] - origin_seconds) / step_seconds))
    edges_seconds = origin_seconds + step_seconds * np.arange(first_step, end_step + 1)
    for column in range(step_totals.shape[1]):
        if cumulative_totals[-1, column]:
            edge_totals = np.interp(edges_seconds, time_seconds, cumulative_totals[:, column])
            step_totals[first_step:end_step, column] += edge_totals[1:] - edge_totals[:-1]


class GpuTotals:
    """Samples must be added in ascending order of time. A sample without values is a boundary."""

    def __init__(self, start_seconds: int, end_seconds: int) -> None:
        self._start_seconds = start_seconds
        self._end_seconds = end_seconds
        bucket_edges = list_bucket_edges(start_seconds, end_seconds)
        self._bucket_origin_seconds = bucket_edges[0]
        self.bucket_totals = np.zeros((len(bucket_edges) - 1, _TOTAL_COUNT))
        self._timeline_step_seconds = (end_seconds - start_seconds) / MAX_TIMELINE_STEPS
        self._timeline_totals = np.zeros((MAX_TIMELINE_STEPS, BUSY + 1))
        self._step_sums, self._step_counts = np.zeros((2, MAX_TIMELINE_STEPS, len(_TIMELINE_COLUMNS)))
        self._last_samples: dict[IntegrateFunction, FloatArray] = dict.fromkeys(
            (integrate_utilization, integrate_energy), np.array([[start_seconds, np.nan, np.nan]])
        )
        self._stats_by_quantity: dict[str, SummaryStats] = {}
        self._max_gap_seconds = 0.0
        self._is_estimate = False

    def add_samples(self, samples: GpuSamples, rows: slice, is_attributed: BoolArray) -> None:
        """Add the `rows` of `samples`. Those for which `is_attributed` is false become boundaries."""
        source = samples.source
        self._max_gap_seconds = source.max_gap_seconds
        self._is_estimate |= source.is_estimate
        since_seconds = samples.constant_since_seconds[rows]
        has_counter = samples.has_counter[rows]
        # An exporter repeats the previous job's readings until its next refresh, which a counter shows.
        is_stale = (since_seconds < self._start_seconds) & (
            has_counter
            | (samples.constant_until_seconds[rows] - self._start_seconds <= STALE_READING_SECONDS)
        )
        is_frozen = has_counter & (source.time_seconds[rows] - since_seconds > STUCK_COUNTER_SECONDS)
        is_valid = is_attributed & ~(is_stale | is_frozen)
        utilization_samples = samples.utilization_samples[rows]
        for integrate, new_samples, is_present in (
            (integrate_utilization, utilization_samples.copy(), ~np.isnan(utilization_samples[:, 1])),
            (integrate_energy, samples.energy_samples[rows].copy(), samples.has_energy_sample[rows]),
        ):
            new_samples[~is_valid, 1:] = np.nan
            self._integrate_samples(integrate, new_samples[is_present | ~is_valid], source.max_gap_seconds)
        readings = source.readings[rows][is_valid]
        self._update_stats(readings)
        self._update_step_sums(source.time_seconds[rows][is_valid], readings[:, _TIMELINE_COLUMNS])

    def _integrate_samples(
        self, integrate: IntegrateFunction, new_samples: FloatArray, max_gap_seconds: float
    ) -> None:
        samples = np.concatenate([self._last_samples[integrate], new_samples])
        self._last_samples[integrate] = samples[-1:].copy()
        intervals = np.zeros(len(samples), _INTERVAL_DTYPE)
        intervals["gpu_share"] = intervals["energy_fraction"] = 1
        max_seconds = np.full(len(new_samples), max_gap_seconds)
        integrate(intervals, np.arange(1, len(samples)), samples[:-1], samples[1:], max_seconds)
        time_seconds, totals = samples[:, 0], intervals["totals"].cumsum(axis=0)
        _add_to_steps(self.bucket_totals, self._bucket_origin_seconds, BUCKET_SECONDS, time_seconds, totals)
        _add_to_steps(
            self._timeline_totals, self._start_seconds, self._timeline_step_seconds, time_seconds, totals
        )

    def _update_step_sums(self, time_seconds: FloatArray, values: FloatArray) -> None:
        steps = ((time_seconds - self._start_seconds) / self._timeline_step_seconds).astype(np.intp)
        steps = steps.clip(0, MAX_TIMELINE_STEPS - 1)
        np.add.at(self._step_sums, steps, np.nan_to_num(values))
        np.add.at(self._step_counts, steps, ~np.isnan(values))

    def _update_stats(self, readings: FloatArray) -> None:
        for name, quantity in _STATS_QUANTITIES.items():
            values = readings[:, COLUMNS[quantity]]
            if len(values := values[~np.isnan(values)]):
                stats = self._stats_by_quantity.setdefault(name, SummaryStats(math.inf, -math.inf, 0, 0))
                stats.minimum = min(stats.minimum, float(values.min()))
                stats.maximum = max(stats.maximum, float(values.max()))
                stats.sum += float(values.sum())
                stats.sample_count += len(values)

    def finalize_record(self, node: str, gres_index: int, gpu_name: str) -> GpuRecord:
        """Extend the last samples to the end of the run, and return the totals."""
        boundary = np.array([[self._end_seconds, np.nan, np.nan]])
        # Samples that repeated the counter's value were skipped, so the last energy sample can be older.
        last_seconds, _, last_joules = self._last_samples[integrate_energy][0]
        skipped_seconds = self._last_samples[integrate_utilization][0, 0] - last_seconds
        extra_seconds = min(max(0, skipped_seconds), STUCK_COUNTER_SECONDS) if last_joules > 0 else 0
        self._integrate_samples(integrate_energy, boundary, self._max_gap_seconds + extra_seconds)
        self._integrate_samples(integrate_utilization, boundary, self._max_gap_seconds)
        step_means = self._step_sums / self._step_counts
        for means in step_means.T:
            fill_short_gaps(means, self._max_gap_seconds / self._timeline_step_seconds)
        # The totals give the utilization exactly, also in a step that is shorter than the sampling interval.
        observed_seconds, busy_seconds = self._timeline_totals[:, OBSERVED], self._timeline_totals[:, BUSY]
        step_means[:, TIMELINE_QUANTITY_NAMES.index("utilization")] = np.where(
            observed_seconds > 1e-6, busy_seconds / observed_seconds, np.nan
        )
        totals = self.bucket_totals.sum(axis=0).tolist()
        gpu = GpuRecord(
            node,
            gres_index,
            "",
            UsageRates(),
            {0: (self._start_seconds, self._end_seconds, 1)},
            gpu_name,
            observed_seconds=totals[OBSERVED],
            busy_seconds=totals[BUSY],
            idle_seconds=totals[IDLE],
            metered_seconds=totals[METERED],
            energy_joules=totals[ENERGY],
            stats_by_quantity=self._stats_by_quantity,
            is_estimate=self._is_estimate,
        )
        set_step_means(gpu, step_means, self._timeline_step_seconds)
        return gpu
