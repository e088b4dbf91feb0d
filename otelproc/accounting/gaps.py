"""The intervals that are not yet in the totals. Late samples split them, and the short ones expire."""

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Literal

import numpy as np

from otelproc.accounting.columns import SampleArray
from otelproc.accounting.interval_totals import (
    IntegrateFunction,
    integrate_energy,
    integrate_expired_energy,
    integrate_utilization,
)
from otelproc.accounting.records import SampleGap, UsageSample
from otelproc.accounting.store import GpuUsage, UsageStore
from otelproc.runtime.arrays import FloatArray, IndexArray

REORDER_WINDOW_SECONDS = 120
"""How long a gap waits for late samples. It is then interpolated if it is short enough."""
_MAX_GAPS = 256

type GapField = Literal["utilization_gaps", "energy_gaps"]


def _convert_to_tuples(samples: SampleArray) -> list[UsageSample]:
    return [
        (time_seconds, None if math.isnan(first) else first, None if math.isnan(second) else second)
        for time_seconds, first, second in samples.tolist()
    ]


def _convert_to_arrays(gaps: Sequence[SampleGap]) -> tuple[SampleArray, SampleArray]:
    """Return the start samples and the end samples."""
    samples = np.array([gap[:2] for gap in gaps], np.float64)
    return samples[:, 0], samples[:, 1]


class GapTracker:
    """Maintains the gaps of one quantity. Each `rows` argument has distinct rows of the usage table."""

    def __init__(self, store: UsageStore, field: GapField) -> None:
        self._store = store
        self._field = field

    def _get_gaps(self, row: int) -> tuple[SampleGap, ...]:
        gaps: tuple[SampleGap, ...] = getattr(self._store.usages_by_row[row], self._field)
        return gaps

    def _set_gaps(self, row: int, gaps: Iterable[SampleGap]) -> None:
        usage = self._store.usages_by_row[row]
        setattr(usage, self._field, tuple(gaps))
        self._store.node_usages.mark_changed(usage.node)
        self._store.usages["outage_threshold_range"][row] = 0

    def _remove_gap(self, row: int, gap: SampleGap) -> None:
        self._set_gaps(row, [other for other in self._get_gaps(row) if other is not gap])

    def add_intervals(
        self,
        integrate: IntegrateFunction,
        rows: IndexArray,
        earlier: SampleArray,
        later: SampleArray,
        max_seconds: FloatArray,
    ) -> None:
        """Integrate the interval between the two samples of each row, or else record it as a gap."""
        is_covered = integrate(self._store.usages, rows, earlier, later, max_seconds)
        if np.count_nonzero(is_covered) < len(rows):
            self._add_gaps(rows[~is_covered], earlier[~is_covered], later[~is_covered])

    def _add_gaps(self, rows: IndexArray, earlier: SampleArray, later: SampleArray) -> None:
        usages = self._store.usages
        deadlines_seconds = usages["arrival_seconds"][rows] + REORDER_WINDOW_SECONDS
        is_first = usages["reorder_deadline_seconds"][rows] == 0
        usages["reorder_deadline_seconds"][rows[is_first]] = deadlines_seconds[is_first]
        last_end_seconds = np.maximum(usages["last_gap_end_seconds"][rows], later[:, 0])
        usages["last_gap_end_seconds"][rows] = last_end_seconds
        new_gaps = map(
            SampleGap,
            _convert_to_tuples(earlier),
            _convert_to_tuples(later),
            deadlines_seconds.tolist(),
            strict=True,
        )
        for row, new_gap in zip(rows.tolist(), new_gaps, strict=True):
            gaps = [*self._get_gaps(row), new_gap]
            if len(gaps) > _MAX_GAPS:
                gaps.remove(min(gaps, key=lambda gap: gap.duration_seconds))
            self._set_gaps(row, gaps)

    def _find_candidates(
        self, rows: IndexArray, samples: SampleArray
    ) -> Iterable[tuple[int, int, UsageSample]]:
        """Return the index, the row and the sample of each of `samples` that is not after all gaps."""
        (indices,) = (samples[:, 0] <= self._store.usages["last_gap_end_seconds"][rows]).nonzero()
        return zip(
            indices.tolist(), rows[indices].tolist(), _convert_to_tuples(samples[indices]), strict=True
        )

    def insert_late_samples(
        self, integrate: IntegrateFunction, rows: IndexArray, samples: SampleArray, max_seconds: FloatArray
    ) -> FloatArray:
        """Split the gaps that contain `samples`. Return the start and end of each sample's gap, or NaN."""
        gap_seconds = np.full((len(rows), 2), np.nan)
        indices = []
        gaps = []
        for index, row, (time_seconds, _, _) in self._find_candidates(rows, samples):
            if gap := next((gap for gap in self._get_gaps(row) if gap.contains_time(time_seconds)), None):
                self._remove_gap(row, gap)
                indices.append(index)
                gaps.append(gap)
        if gaps:
            rows, samples, max_seconds = rows[indices], samples[indices], max_seconds[indices]
            start_samples, end_samples = _convert_to_arrays(gaps)
            self.add_intervals(integrate, rows, start_samples, samples, max_seconds)
            self.add_intervals(integrate, rows, samples, end_samples, max_seconds)
            gap_seconds[indices] = np.column_stack([start_samples[:, 0], end_samples[:, 0]])
        return gap_seconds

    def apply_power_to_last_gaps(self, rows: IndexArray, end_samples: SampleArray, watts: FloatArray) -> None:
        """Integrate each row's last energy gap with `watts`, if it ends with the row's `end_samples`."""
        indices = []
        gaps = []
        for index, row, sample in self._find_candidates(rows, end_samples):
            for gap in self._get_gaps(row)[-1:]:
                if gap.end_sample == sample:
                    self._remove_gap(row, gap)
                    indices.append(index)
                    gaps.append(gap._replace(end_sample=(sample[0], watts.item(index), None)))
        if gaps:
            max_seconds = self._store.get_node_values("max_gap_seconds", rows[indices])
            self.add_intervals(integrate_energy, rows[indices], *_convert_to_arrays(gaps), max_seconds)

    def expire_gaps(self, integrate: IntegrateFunction, rows: IndexArray, now_seconds: FloatArray) -> None:
        """Remove the expired gaps that `integrate` accepts, and clear the deadline of the other ones."""
        expired_by_row = [
            [(row, gap) for gap in self._get_gaps(row) if 0 < gap.reorder_deadline_seconds <= expiry_seconds]
            for row, expiry_seconds in zip(rows.tolist(), now_seconds.tolist(), strict=True)
        ]
        # `integrate` needs distinct rows, so each iteration takes one gap from each row.
        for padded_entries in zip_longest(*filter(None, expired_by_row)):
            entries = list(filter(None, padded_entries))
            gap_rows = np.array([row for row, _ in entries])
            earlier, later = _convert_to_arrays([gap for _, gap in entries])
            max_seconds = self._store.get_node_values("max_gap_seconds", gap_rows)
            is_covered = integrate(self._store.usages, gap_rows, earlier, later, max_seconds)
            for (row, gap), is_gap_covered in zip(entries, is_covered.tolist(), strict=True):
                if is_gap_covered:
                    self._remove_gap(row, gap)
                else:
                    expired_gap = gap._replace(reorder_deadline_seconds=0)
                    self._set_gaps(
                        row, [expired_gap if other is gap else other for other in self._get_gaps(row)]
                    )


def interpolate_expired_gaps(store: UsageStore, rows: IndexArray, now_seconds: FloatArray) -> None:
    """Interpolate the short gaps whose deadline has passed. Longer gaps still accept late samples."""
    GapTracker(store, "utilization_gaps").expire_gaps(integrate_utilization, rows, now_seconds)
    GapTracker(store, "energy_gaps").expire_gaps(integrate_expired_energy, rows, now_seconds)
    deadlines_seconds = [_get_next_deadline(store.usages_by_row[row]) for row in rows.tolist()]
    store.usages["reorder_deadline_seconds"][rows] = deadlines_seconds


def _get_next_deadline(usage: GpuUsage) -> float:
    gaps = (*usage.utilization_gaps, *usage.energy_gaps)
    return min(filter(None, (gap.reorder_deadline_seconds for gap in gaps)), default=0)


def get_outage_ends(store: UsageStore, rows: IndexArray, threshold_seconds: FloatArray) -> FloatArray:
    """Return the end of each row's last utilization gap that is longer than `threshold_seconds`, or 0.

    The threshold changes slightly with each sample, so a result is stored with the range in which it holds.
    """
    usages = store.usages
    ranges = usages["outage_threshold_range"][rows]
    for index in (
        ((threshold_seconds < ranges[:, 0]) | (threshold_seconds >= ranges[:, 1])).nonzero()[0].tolist()
    ):
        row = rows.item(index)
        end_seconds, min_seconds, max_seconds = 0.0, 0.0, math.inf
        for gap in sorted(store.usages_by_row[row].utilization_gaps, key=lambda gap: -gap.end_sample[0]):
            if gap.duration_seconds > threshold_seconds.item(index):
                end_seconds, max_seconds = gap.end_sample[0], gap.duration_seconds
                break
            min_seconds = max(min_seconds, gap.duration_seconds)
        usages["outage_end_seconds"][row] = end_seconds
        usages["outage_threshold_range"][row] = (min_seconds, max_seconds)
    outage_end_seconds: FloatArray = usages["outage_end_seconds"][rows]
    return outage_end_seconds
