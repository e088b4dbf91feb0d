"""Tracks the timestamp with which remote write last sent each series.

The series of a scrape almost always arrive together, so they are tracked as one group, with one row in a
table. A group is split when some of its series arrive without the others.
"""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import lru_cache
from itertools import batched
from typing import NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from otelproc.pdata.interning import create_interner
from otelproc.prometheus.identity_index import IdentityIndex
from otelproc.prometheus.table_shape import split_identities
from otelproc.runtime.column_table import ColumnTable

GROUP_TIMES_DTYPE = np.dtype([("time_ms", "<i8"), ("sequence_number", "<i8")])
"""`sequence_number` is the arrival time of the last samples in microseconds, incremented to be unique."""
_IDLE_TIMEOUT_MICROSECONDS = 10 * 60 * 1_000_000
_MAX_GROUP_LABEL_SETS = 32
"""Bounds the cost of splitting a group."""
_MAX_UNFILTERED_GROUPS = 8
_MAX_EVICTIONS_PER_CALL = 1000
_FREE_SEQUENCE_NUMBER = np.iinfo(np.int64).max
_intern_value = create_interner()

type SeriesNames = dict[bytes, frozenset[str]]
"""A set of series: for the identity digest of each label set, the names of its series."""
_NO_SERIES: SeriesNames = {}


class SeriesGroup(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A set of series, in a compact form."""

    identities: bytes
    """The concatenated identity digests."""
    names_ids: tuple[int, ...]

    def iter_identities(self) -> Iterator[bytes]:
        return iter(split_identities(self.identities))


class OrderCheckResult(NamedTuple):
    out_of_order: SeriesNames
    """The series whose new sample is older than their previous sample."""
    duplicates: SeriesNames
    """The series whose new sample has the timestamp of their previous sample."""
    previous_sequence_number: int
    """The highest sequence number among the previous samples of the other series, or -1 if they are new."""
    is_complete: bool = True
    """False if some series are not tracked."""


class TrackedSeries(NamedTuple):
    """Up to _MAX_GROUP_LABEL_SETS label sets of a series table."""

    group: SeriesGroup
    name_sets: Sequence[frozenset[str]]

    def to_dict(self) -> SeriesNames:
        return dict(zip(self.group.iter_identities(), self.name_sets, strict=True))


@lru_cache(maxsize=4096)
def _compute_names_id(names: frozenset[str]) -> int:
    return xxh3_64_intdigest("\n".join(sorted(names)).encode())


def _build_group(identities: Iterable[bytes], name_sets: Iterable[frozenset[str]]) -> SeriesGroup:
    return SeriesGroup(b"".join(identities), _intern_value(tuple(map(_compute_names_id, name_sets))))


def split_into_groups(
    identities: Sequence[bytes], name_sets: Sequence[frozenset[str]]
) -> list[TrackedSeries]:
    """`identities` and `name_sets` have one element for each label set."""
    series: SeriesNames = {}
    for identity, names in zip(identities, name_sets, strict=True):
        if names:
            series[identity] = series[identity] | names if identity in series else names
    columns = (
        zip(*chunk, strict=True) for chunk in batched(series.items(), _MAX_GROUP_LABEL_SETS, strict=False)
    )
    return [TrackedSeries(_build_group(digests, names), _intern_value(names)) for digests, names in columns]


class SeriesTracker:
    def __init__(
        self,
        groups_by_row: MutableMapping[int, SeriesGroup],
        group_times: ColumnTable,
        names_by_id: MutableMapping[int, frozenset[str]],
        max_label_sets: int,
    ) -> None:
        """Each series is in at most one of `groups_by_row`. `group_times` has GROUP_TIMES_DTYPE."""
        self._groups_by_row = groups_by_row
        self._group_times = group_times
        self._names_by_id = names_by_id
        self._max_label_sets = max_label_sets
        self.untracked_count = 0
        self._rows_by_group: dict[SeriesGroup, int] = {}
        self._identity_index = IdentityIndex()
        group_times.retain_rows(groups_by_row)
        for row, group in groups_by_row.items():
            self._index_group(row, group)
        self._update_views()

    def _update_views(self) -> None:
        # An element of a memoryview is read and written ten times faster than one of a NumPy array.
        self._times_ms = self._group_times.rows["time_ms"].data
        self._sequence_numbers = self._group_times.rows["sequence_number"].data
        self._is_changed = self._group_times.is_changed.data

    def _index_group(self, row: int, group: SeriesGroup) -> None:
        self._rows_by_group[group] = row
        self._identity_index.add_row(group.iter_identities(), row)

    def _add_group(
        self, series: SeriesNames, time_ms: int, sequence_number: int, equal_group: SeriesGroup | None = None
    ) -> None:
        """If `equal_group` is the group of `series`, that instance is stored instead of a copy."""
        for names in set(series.values()):
            if (names_id := _compute_names_id(names)) not in self._names_by_id:
                self._names_by_id[names_id] = names
        group = _build_group(series, series.values())
        if group == equal_group:
            group = equal_group
        row = self._group_times.allocate_row()
        self._update_views()
        self._times_ms[row] = time_ms
        self._sequence_numbers[row] = sequence_number
        self._groups_by_row[row] = group
        self._index_group(row, group)

    def _remove_group(self, row: int) -> None:
        group = self._groups_by_row.pop(row)
        self._rows_by_group.pop(group, None)
        self._identity_index.remove_row(group.iter_identities(), row)
        self._group_times.free_row(row)

    def _get_series(self, row: int) -> SeriesNames:
        group = self._groups_by_row[row]
        name_sets = (self._names_by_id.get(names_id, frozenset()) for names_id in group.names_ids)
        return dict(zip(group.iter_identities(), name_sets, strict=True))

    def record_samples(self, series: TrackedSeries, time_ms: int, sequence_number: int) -> OrderCheckResult:
        """Record samples that are about to be sent."""
        row = self._rows_by_group.get(series.group)
        if row is None or time_ms <= self._times_ms[row]:
            return self._regroup_series(series, time_ms, sequence_number)
        result = OrderCheckResult(_NO_SERIES, _NO_SERIES, self._sequence_numbers[row])
        self._times_ms[row] = time_ms
        self._sequence_numbers[row] = sequence_number
        self._is_changed[row] = True
        return result

    def _regroup_series(
        self, tracked_series: TrackedSeries, time_ms: int, sequence_number: int
    ) -> OrderCheckResult:
        """Move the series whose sample is their newest from their previous groups to a new one."""
        series = self._admit_label_sets(tracked_series.to_dict())
        out_of_order: SeriesNames = {}
        duplicates: SeriesNames = {}
        is_complete = len(series) == len(tracked_series.name_sets)
        max_sequence_number = -1
        for row in self._find_candidate_rows(series):
            previous_series = self._get_series(row)
            previous_ms = self._times_ms[row]
            previous_sequence_number = self._sequence_numbers[row]
            common_series = _intersect_series(series, previous_series)
            if time_ms <= previous_ms:
                merge_series(out_of_order if time_ms < previous_ms else duplicates, common_series)
                series = _subtract_series(series, common_series)
            elif common_series:
                max_sequence_number = max(max_sequence_number, previous_sequence_number)
                self._remove_group(row)
                if remaining_series := _subtract_series(previous_series, common_series):
                    self._add_group(remaining_series, previous_ms, previous_sequence_number)
        if series:
            self._add_group(series, time_ms, sequence_number, tracked_series.group)
        return OrderCheckResult(out_of_order, duplicates, max_sequence_number, is_complete)

    def _find_candidate_rows(self, series: SeriesNames) -> list[int]:
        """Return the rows of the groups that can contain some of `series`, in ascending order."""
        rows = set[int]().union(*map(self._identity_index.find_rows, series))
        if len(rows) <= _MAX_UNFILTERED_GROUPS:
            return sorted(rows)
        # A label set has a group for each metric if its metrics have different timestamps.
        names = frozenset[str]().union(*set(series.values()))
        groups_by_row, names_by_id = self._groups_by_row, self._names_by_id
        return sorted(
            {
                row
                for row in rows
                for names_id in groups_by_row[row].names_ids
                if not names.isdisjoint(names_by_id.get(names_id, ()))
            }
        )

    def _admit_label_sets(self, series: SeriesNames) -> SeriesNames:
        """Return `series` without the new label sets that exceed the limit."""
        free_count = max(0, self._max_label_sets - self._identity_index.identity_count)
        if len(series) <= free_count:
            return series
        new_identities = [identity for identity in series if not self._identity_index.find_rows(identity)]
        for identity in new_identities[free_count:]:
            del series[identity]
            self.untracked_count += 1
        return series

    def evict_idle(self, now_ns: int) -> None:
        """Delete some groups of idle series, which Prometheus no longer returns."""
        sequence_numbers = self._group_times.rows["sequence_number"]
        idle_rows = np.flatnonzero(sequence_numbers <= now_ns // 1000 - _IDLE_TIMEOUT_MICROSECONDS)
        for row in idle_rows[:_MAX_EVICTIONS_PER_CALL].tolist():
            if row in self._groups_by_row:
                self._remove_group(row)
            sequence_numbers[row] = _FREE_SEQUENCE_NUMBER

    def evict_unused_names(self) -> None:
        distinct_ids = {group.names_ids for group in self._rows_by_group}
        for names_id in self._names_by_id.keys() - set().union(*distinct_ids):
            del self._names_by_id[names_id]


def merge_series(target: SeriesNames, added_series: Mapping[bytes, frozenset[str]]) -> None:
    for identity, names in added_series.items():
        target[identity] = target[identity] | names if identity in target else names


def _intersect_series(series: SeriesNames, other_series: SeriesNames) -> SeriesNames:
    pairs = (
        (identity, series[identity] & other_series[identity]) for identity in series.keys() & other_series
    )
    return {identity: names for identity, names in pairs if names}


def _subtract_series(series: SeriesNames, removed_series: SeriesNames) -> SeriesNames:
    pairs = (
        (identity, names - removed_series[identity] if identity in removed_series else names)
        for identity, names in series.items()
    )
    return {identity: names for identity, names in pairs if names}
