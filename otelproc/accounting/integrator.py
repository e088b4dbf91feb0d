"""Integrate the GPUs' samples into their runs' totals. Timestamps are seconds since the epoch.

The interval between consecutive samples is integrated with the trapezoidal rule. An interval that may lack
samples is recorded as a gap, which late samples can fill. The totals therefore never decrease and do not
depend on the order of delivery.
"""

import numpy as np

from otelproc.accounting import columns
from otelproc.accounting.columns import SampleArray, build_boundary_samples, build_samples
from otelproc.accounting.gaps import REORDER_WINDOW_SECONDS, GapTracker, interpolate_expired_gaps
from otelproc.accounting.interval_totals import (
    STALE_READING_SECONDS,
    get_first_positive,
    get_max_increase_joules,
    integrate_energy,
    integrate_utilization,
    is_counter_reset,
)
from otelproc.accounting.records import IDLE_UTILIZATION_THRESHOLD
from otelproc.accounting.sample_interval import compute_max_gaps, replace_unknown_periods
from otelproc.accounting.store import UsageStore
from otelproc.accounting.timeline import (
    STATS_INDICES,
    TimelineSamples,
    add_timeline_samples,
    find_step_changes,
)
from otelproc.gpu.quantities import STUCK_COUNTER_SECONDS, Quantity
from otelproc.gpu.readings import COLUMNS
from otelproc.runtime.arrays import BoolArray, FloatArray, IndexArray
from otelproc.runtime.units import NS_PER_SECOND

_UTILIZATION = COLUMNS[Quantity.UTILIZATION]
_POWER = COLUMNS[Quantity.POWER]
_ENERGY = COLUMNS[Quantity.ENERGY]
_MEMORY_LIMIT = COLUMNS[Quantity.MEMORY_LIMIT]
_MEDIA_ACTIVITY = COLUMNS[Quantity.MEDIA_ACTIVITY]
_STATS_COLUMNS = np.array(
    [
        _UTILIZATION,
        _POWER,
        COLUMNS[Quantity.CLOCK],
        COLUMNS[Quantity.MEMORY_USED],
        COLUMNS[Quantity.SM_ACTIVITY],
        COLUMNS[Quantity.TENSOR_ACTIVITY],
    ]
)
"""In the order of STATS_QUANTITY_NAMES."""


class UsageIntegrator:
    """Each `rows` argument has distinct rows of the usage table. Other arrays have one element for each."""

    def __init__(self, store: UsageStore) -> None:
        self._store = store
        self._utilization_gaps = GapTracker(store, "utilization_gaps")
        self._energy_gaps = GapTracker(store, "energy_gaps")

    def add_samples(
        self,
        rows: IndexArray,
        time_seconds: FloatArray,
        readings: FloatArray,
        device_rows: IndexArray,
        power_fractions: FloatArray,
    ) -> None:
        """Add `readings` to the totals. The caller must set the column `arrival_seconds` first.

        `device_rows` hold the previous readings. `power_fractions` are the devices' shares of the energy
        counters of their physical GPUs. `readings` must have no stale markers, which `fmax` would propagate.
        """
        max_seconds = self._store.get_node_values("max_consecutive_gap_seconds", rows)
        (first,) = (~self._store.usages["has_fresh_sample"][rows]).nonzero()
        if len(first):
            is_stale, is_constant = self._handle_repeated_readings(
                rows[first], time_seconds[first], readings[first], device_rows[first]
            )
            readings = readings.copy()
            readings[first[is_stale]] = np.nan
            constant = first[is_constant]
            max_seconds[constant] = (
                time_seconds[constant] - self._store.usages["start_seconds"][rows[constant]]
            )

        utilization = readings[:, _UTILIZATION]
        is_idle = np.fmax(utilization, readings[:, _MEDIA_ACTIVITY]) < IDLE_UTILIZATION_THRESHOLD
        samples = build_samples(time_seconds, utilization, is_idle.astype(np.float64))
        is_new, gap_seconds = self._add_utilization_samples(rows, samples, max_seconds)
        samples = build_samples(time_seconds, readings[:, _POWER], readings[:, _ENERGY] * power_fractions)
        self._add_energy_samples(rows, samples, max_seconds)
        values = readings.take(_STATS_COLUMNS, axis=1)
        self._update_stats(rows, time_seconds, values, is_new, gap_seconds, max_seconds)
        memory_limits = self._store.usages["memory_limit_bytes"]
        new_limits = np.fmax(memory_limits[rows], readings[:, _MEMORY_LIMIT])
        memory_limits[rows] = new_limits

    def _handle_repeated_readings(
        self, rows: IndexArray, time_seconds: FloatArray, readings: FloatArray, device_rows: IndexArray
    ) -> tuple[BoolArray, BoolArray]:
        """Find the readings that the exporter may have measured before the run, and move the boundaries.

        Return which are stale and must be discarded, and which are constant and count from the run's start.
        """
        usages = self._store.usages
        previous = self._store.device_table.read_rows(device_rows)
        has_same_values = (np.isnan(readings) | (readings == previous["readings"])).all(axis=1)
        is_repeated = has_same_values & (time_seconds >= previous["time_seconds"])
        start_seconds = usages["start_seconds"][rows]
        boundary_seconds = usages["utilization_sample"][rows, 0]
        # An energy counter would have increased if the exporter had refreshed it.
        has_counter = ~np.isnan(readings[:, _ENERGY])
        is_stale = is_repeated & ((time_seconds - start_seconds <= STALE_READING_SECONDS) | has_counter)
        is_contiguous = boundary_seconds >= time_seconds - self._store.get_node_values(
            "max_gap_seconds", rows
        )
        is_constant = is_repeated & ~is_stale & (boundary_seconds > start_seconds) & is_contiguous
        self._set_boundaries(rows[is_stale], np.maximum(time_seconds, boundary_seconds)[is_stale])
        self._set_boundaries(rows[is_constant], start_seconds[is_constant])
        usages["has_fresh_sample"][rows] = ~is_stale
        return is_stale, is_constant

    def _set_boundaries(self, rows: IndexArray, time_seconds: FloatArray) -> None:
        usages = self._store.usages
        usages["utilization_sample"][rows] = usages["energy_sample"][rows] = build_boundary_samples(
            time_seconds
        )

    def _update_stats(
        self,
        rows: IndexArray,
        time_seconds: FloatArray,
        values: FloatArray,
        is_new: BoolArray,
        gap_seconds: FloatArray,
        max_seconds: FloatArray,
    ) -> None:
        """`is_new` is true for a late sample that filled a gap, which tells it from a duplicate.

        `gap_seconds` has the start and the end of that gap.
        """
        stats = self._store.usages["stats"][rows]
        is_present = np.isfinite(values)
        last_times = stats[:, columns.LAST_SAMPLE_TIME]
        is_newest = is_present & (time_seconds[:, None] > last_times)
        is_counted = is_newest | (is_present & is_new[:, None])
        since_seconds = np.fmin(time_seconds, gap_seconds[:, 0])
        for index in STATS_INDICES:
            np.minimum(since_seconds, last_times[:, index], out=since_seconds, where=is_newest[:, index])
        if len(changed := find_step_changes(self._store.usages, rows, since_seconds, time_seconds)):
            self._update_timelines(
                rows[changed],
                time_seconds[changed],
                np.where(is_counted, values, np.nan)[changed],
                gap_seconds[changed],
                max_seconds[changed],
            )
        np.copyto(last_times, time_seconds[:, None], where=is_newest)
        stats[:, columns.MINIMUM] = np.fmin(stats[:, columns.MINIMUM], values)
        stats[:, columns.MAXIMUM] = np.fmax(stats[:, columns.MAXIMUM], values)
        stats[:, columns.SUM] += np.where(is_counted, values, 0.0)
        stats[:, columns.SAMPLE_COUNT] += is_counted
        self._store.usages["stats"][rows] = stats

    def _update_timelines(
        self,
        rows: IndexArray,
        time_seconds: FloatArray,
        values: FloatArray,
        gap_seconds: FloatArray,
        max_seconds: FloatArray,
    ) -> None:
        """`values` has a column for each of STATS_QUANTITY_NAMES, and must not be in the statistics yet."""
        usages = self._store.usages
        time_seconds = time_seconds[:, None]
        last_seconds = usages["stats"][rows, columns.LAST_SAMPLE_TIME].take(STATS_INDICES, axis=1)
        resumed_seconds = np.maximum(usages["start_seconds"][rows], usages["last_suspended_seconds"][rows])
        previous_seconds = np.fmin(np.maximum(last_seconds, resumed_seconds[:, None]), time_seconds)
        is_newest = time_seconds > last_seconds
        period_seconds = replace_unknown_periods(self._store.get_node_values("period_seconds", rows))
        samples = TimelineSamples(
            time_seconds,
            values.take(STATS_INDICES, axis=1),
            np.fmin(previous_seconds, gap_seconds[:, :1]),
            np.where(is_newest, np.inf, np.fmax(time_seconds, gap_seconds[:, 1:])),
            np.maximum(max_seconds, compute_max_gaps(period_seconds))[:, None],
            period_seconds[:, None],
        )
        add_timeline_samples(usages, rows, samples)

    def _add_utilization_samples(
        self, rows: IndexArray, samples: SampleArray, max_seconds: FloatArray
    ) -> tuple[BoolArray, FloatArray]:
        """Return whether each sample lies in an interval that was not yet covered.

        Also return the start and the end of the gap that each late sample has split, or NaN.
        """
        usages = self._store.usages
        last_samples = usages["utilization_sample"][rows]
        duration_seconds = samples[:, 0] - last_samples[:, 0]
        is_present = np.isfinite(samples[:, 1])
        is_after_last = np.where(np.isnan(last_samples[:, 1]), duration_seconds >= 0, duration_seconds > 0)
        is_new: BoolArray = is_present & is_after_last
        (newest,) = is_new.nonzero()
        (late,) = (is_present & ~is_after_last).nonzero()
        if len(newest):
            self._utilization_gaps.add_intervals(
                integrate_utilization,
                rows[newest],
                last_samples[newest],
                samples[newest],
                max_seconds[newest],
            )
            usages["utilization_sample"][rows[newest]] = samples[newest]
        gap_seconds = np.full((len(rows), 2), np.nan)
        if len(late):
            gap_seconds[late] = self._utilization_gaps.insert_late_samples(
                integrate_utilization, rows[late], samples[late], max_seconds[late]
            )
            is_new |= ~np.isnan(gap_seconds[:, 0])
        return is_new, gap_seconds

    def _add_energy_samples(self, rows: IndexArray, samples: SampleArray, max_seconds: FloatArray) -> None:
        usages = self._store.usages
        last_samples = usages["energy_sample"][rows]
        is_present = np.isfinite(samples[:, 1]) | np.isfinite(samples[:, 2])
        duration_seconds = np.where(is_present, samples[:, 0] - last_samples[:, 0], np.nan)
        if len(newest := (duration_seconds > 0).nonzero()[0]):
            self._append_energy_samples(
                rows[newest], last_samples[newest], samples[newest], max_seconds[newest]
            )
        if len(late := (duration_seconds < 0).nonzero()[0]):
            self._energy_gaps.insert_late_samples(
                integrate_energy, rows[late], samples[late], max_seconds[late]
            )
        if len(same := (duration_seconds == 0).nonzero()[0]):
            # One scrape can be split across several batches.
            usages["energy_sample"][rows[same], 1] = get_first_positive(
                samples[same, 1], last_samples[same, 1]
            )
            usages["energy_sample"][rows[same], 2] = get_first_positive(
                last_samples[same, 2], samples[same, 2]
            )

    def _append_energy_samples(
        self, rows: IndexArray, last_samples: SampleArray, samples: SampleArray, max_seconds: FloatArray
    ) -> None:
        """This modifies `samples` and `max_seconds`."""
        differences = samples - last_samples
        duration_seconds, increase_joules = differences[:, 0], differences[:, 2]
        max_increase_joules = get_max_increase_joules(duration_seconds)
        lacks_power = (
            np.isnan(samples[:, 1]) & (increase_joules > 0) & (increase_joules <= max_increase_joules)
        )
        if np.count_nonzero(lacks_power):
            np.copyto(samples[:, 1], increase_joules / duration_seconds, where=lacks_power)
            # The derived power also applies to the gap before the first counter value.
            is_first = lacks_power & np.isnan(last_samples[:, 1])
            self._energy_gaps.apply_power_to_last_gaps(
                rows[is_first], last_samples[is_first], samples[is_first, 1]
            )
        is_repeated = increase_joules <= 0
        if np.count_nonzero(is_repeated):
            is_repeated &= increase_joules > -max_increase_joules
            is_repeated &= ~is_counter_reset(last_samples[:, 2], samples[:, 2], duration_seconds)
            is_stuck = is_repeated & (duration_seconds > STUCK_COUNTER_SECONDS)
            samples[is_stuck, 2] = np.nan
            max_seconds[is_stuck] = (
                self._store.get_node_values("max_gap_seconds", rows[is_stuck]) + STUCK_COUNTER_SECONDS
            )
            # After a small decrease or a repeated value, the next increase covers this interval.
            (used,) = (is_stuck | ~is_repeated).nonzero()
            rows, last_samples, samples, max_seconds = (
                rows[used],
                last_samples[used],
                samples[used],
                max_seconds[used],
            )
        self._energy_gaps.add_intervals(integrate_energy, rows, last_samples, samples, max_seconds)
        self._store.usages["energy_sample"][rows] = samples

    def skip_suspended_time(self, rows: IndexArray, time_seconds: FloatArray) -> None:
        usages = self._store.usages
        is_newest = time_seconds >= usages["utilization_sample"][rows, 0]
        self._set_boundaries(rows[is_newest], time_seconds[is_newest])
        usages["last_suspended_seconds"][rows[is_newest]] = time_seconds[is_newest]

    def finalize_usages(self, rows: IndexArray, now_seconds: FloatArray) -> BoolArray:
        """Integrate each row up to its end. Return False for those that are waiting for late samples."""
        usages = self._store.usages
        last_received_seconds = self._store.get_node_values("last_received_ns", rows) / NS_PER_SECOND
        expects_late_samples = (usages["reorder_deadline_seconds"][rows] != 0) | (
            last_received_seconds > now_seconds - REORDER_WINDOW_SECONDS
        )
        usages["arrival_seconds"][rows] = now_seconds
        end_seconds = usages["end_seconds"][rows]
        # The energy comes first, because it depends on the time of the last utilization sample.
        self._extrapolate_energy(rows[end_seconds > usages["energy_sample"][rows, 0]])
        self._extrapolate_utilization(rows[end_seconds > usages["utilization_sample"][rows, 0]])
        interpolate_expired_gaps(self._store, rows, np.where(expects_late_samples, now_seconds, np.inf))
        is_final: BoolArray = usages["reorder_deadline_seconds"][rows] == 0
        is_final &= now_seconds >= usages["reopened_until_seconds"][rows]
        return is_final

    def _extrapolate_utilization(self, rows: IndexArray) -> None:
        """Extend the last sample to the end of the run, or record a gap if it is too old."""
        usages = self._store.usages
        last_samples = usages["utilization_sample"][rows]
        end_seconds = usages["end_seconds"][rows]
        boundaries = build_boundary_samples(end_seconds)
        max_seconds = self._store.get_node_values("max_consecutive_gap_seconds", rows)
        self._utilization_gaps.add_intervals(
            integrate_utilization, rows, last_samples, boundaries, max_seconds
        )
        usages["utilization_sample"][rows] = boundaries

    def _extrapolate_energy(self, rows: IndexArray) -> None:
        usages = self._store.usages
        last_samples = usages["energy_sample"][rows]
        # Samples that repeated the counter value were skipped, so the last one can be older.
        skipped_seconds = np.maximum(0, usages["utilization_sample"][rows, 0] - last_samples[:, 0])
        max_seconds = self._store.get_node_values("max_consecutive_gap_seconds", rows)
        max_seconds += np.where(last_samples[:, 2] > 0, np.minimum(STUCK_COUNTER_SECONDS, skipped_seconds), 0)
        boundaries = build_boundary_samples(usages["end_seconds"][rows])
        self._energy_gaps.add_intervals(integrate_energy, rows, last_samples, boundaries, max_seconds)
        usages["energy_sample"][rows] = boundaries
