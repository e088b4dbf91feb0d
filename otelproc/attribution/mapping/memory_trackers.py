"""Detect the start and end of each GPU's memory use, in the samples of many nodes at once."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from otelproc.pdata.batch import Batch
from otelproc.runtime.arrays import FloatArray, IndexArray, RecordArray
from otelproc.runtime.column_table import ColumnTable
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.settings.model import MIB

_MIN_USE_BYTES = 256 * MIB
_MAX_IDLE_BYTES = 1024 * MIB
_MAX_MEMORY_BYTES = 2**42
_MAX_REFRESH_NS = 60 * NS_PER_SECOND
"""Twice dcgm-exporter's default refresh interval."""
_MAX_GAP_NS = 300 * NS_PER_SECOND

_TRACKER_DTYPE = np.dtype(
    [
        ("sample_ns", np.int64),
        ("transition_ns", np.int64),
        ("measured_after_ns", np.int64),
        ("memory_bytes", np.float64),
        ("power", np.float64),
        ("idle_bytes", np.float64),
        ("profile_number", np.int32),
        ("is_in_use", np.bool_),
    ],
    align=True,
)
_PLAN_DTYPE = np.dtype(
    [
        ("tracker_row", np.int32),
        ("memory_row", np.int32),
        ("power_row", np.int32),
        ("bytes_per_unit", np.float64),
        ("profile_number", np.int32),
        # The number of earlier samples of the same tracker in the batch.
        ("pass_number", np.int32),
    ]
)


class PlannedSample(NamedTuple):
    tracker_row: int
    memory_row: int
    power_row: int
    """The unit of this row's value is irrelevant."""
    bytes_per_unit: float
    profile_name: str


class Transition(NamedTuple):
    """A sample at which a GPU's memory use started or ended, or that follows a gap."""

    sample_index: int
    batch_index: int
    tracker_row: int
    earliest_ns: int
    """The transition occurred between this time and `time_ns`."""
    time_ns: int
    is_in_use: bool
    is_continuous: bool
    """False if this is the first sample, or the first after a gap."""


class TrackerState(NamedTuple):
    sample_ns: int
    """The timestamp of the newest sample."""
    transition_ns: int
    """The time since which `is_in_use` is known to have its value."""
    is_in_use: bool


class _Samples(NamedTuple):
    """Columns with one element for each sample."""

    plan: RecordArray
    batch_indices: IndexArray
    times_ns: IndexArray
    memory_bytes: FloatArray
    power: FloatArray


class MemoryTrackers:
    """A table with a row for each GPU. A row follows the samples of one exporter, until they have a gap."""

    def __init__(self) -> None:
        self._table = ColumnTable(_TRACKER_DTYPE)
        self._profile_numbers: dict[str, int] = {}

    def allocate_rows(self, row_count: int) -> IndexArray:
        rows = np.array([self._table.allocate_row() for _ in range(row_count)], np.int32)
        self._table.rows["idle_bytes"][rows] = _MAX_IDLE_BYTES
        return rows

    def free_rows(self, rows: IndexArray) -> None:
        for row in rows.tolist():
            self._table.free_row(row)

    def get_state(self, row: int) -> TrackerState:
        tracker = self._table.rows[row]
        return TrackerState(
            int(tracker["sample_ns"]), int(tracker["transition_ns"]), bool(tracker["is_in_use"])
        )

    def encode_plan(self, samples: Iterable[PlannedSample]) -> bytes:
        """Return records of `_PLAN_DTYPE`. Joining bytes is much faster than concatenating records."""
        sample_counts: Counter[int] = Counter()
        records = []
        for sample in samples:
            profile_number = self._profile_numbers.setdefault(sample.profile_name, len(self._profile_numbers))
            records.append((*sample[:-1], profile_number, sample_counts[sample.tracker_row]))
            sample_counts[sample.tracker_row] += 1
        return np.array(records, _PLAN_DTYPE).tobytes()

    def add_samples(
        self, plans: Sequence[bytes], batches: Sequence[Batch], limits_ns: Sequence[int]
    ) -> list[Transition]:
        """Apply each plan to its batch, and return the transitions in the order of the planned samples.

        No two plans may have the same tracker. `limits_ns` has the newest timestamp of each plan's node,
        which is at most the arrival time.
        """
        samples = _gather_samples(plans, batches, limits_ns)
        pass_numbers = samples.plan["pass_number"]
        is_valid = (samples.memory_bytes >= 0) & (samples.memory_bytes < _MAX_MEMORY_BYTES)
        transitions = []
        for pass_number in range(pass_numbers.max(initial=-1) + 1):
            transitions += self._update_trackers(
                samples, (is_valid & (pass_numbers == pass_number)).nonzero()[0]
            )
        return sorted(transitions)

    def _update_trackers(self, samples: _Samples, indices: IndexArray) -> list[Transition]:
        """Apply the samples `indices`, which belong to distinct trackers."""
        rows = samples.plan["tracker_row"][indices]
        profile_numbers = samples.plan["profile_number"][indices]
        times_ns = samples.times_ns[indices]
        memory_bytes = samples.memory_bytes[indices]
        power = samples.power[indices]
        previous = self._table.read_rows(rows)
        previous_ns = previous["sample_ns"]
        is_continuous = times_ns - previous_ns <= _MAX_GAP_NS
        is_other_exporter = is_continuous & (profile_numbers != previous["profile_number"])
        is_accepted = (times_ns > previous_ns) & ~is_other_exporter

        current = np.zeros(len(rows), _TRACKER_DTYPE)
        # An exporter serves its last measurement until it refreshes, which shows as a changed value.
        is_refreshed = (memory_bytes != previous["memory_bytes"]) | (power != previous["power"])
        current["measured_after_ns"] = np.where(is_refreshed, previous_ns, previous["measured_after_ns"])
        current["idle_bytes"] = idle_bytes = np.minimum(previous["idle_bytes"], memory_bytes)
        current["is_in_use"] = is_in_use = memory_bytes > idle_bytes + _MIN_USE_BYTES
        is_transition = is_accepted & ((is_in_use != previous["is_in_use"]) | ~is_continuous)
        current["transition_ns"] = np.where(is_transition, times_ns, previous["transition_ns"])
        current["profile_number"] = profile_numbers
        current["sample_ns"] = times_ns
        current["memory_bytes"] = memory_bytes
        current["power"] = power
        self._table.write_rows(rows[is_accepted], current.compress(is_accepted))

        if not is_transition.any():
            return []
        earliest_ns = np.maximum(previous["measured_after_ns"], previous_ns - _MAX_REFRESH_NS)
        columns = (
            indices,
            samples.batch_indices[indices],
            rows,
            earliest_ns,
            times_ns,
            is_in_use,
            is_continuous,
        )
        return list(map(Transition, *(column[is_transition].tolist() for column in columns), strict=True))


def _gather_samples(plans: Sequence[bytes], batches: Sequence[Batch], limits_ns: Sequence[int]) -> _Samples:
    plan = np.frombuffer(b"".join(plans), _PLAN_DTYPE)
    sample_counts = [len(batch_plan) // _PLAN_DTYPE.itemsize for batch_plan in plans]
    batch_indices = np.arange(len(plans)).repeat(sample_counts)
    times_ns = np.array(limits_ns, np.int64)[batch_indices]
    # One batch can have many nodes, and its values are copied only once.
    value_offsets: dict[Batch, int] = {}
    value_count = start = 0
    for batch, sample_count, limit_ns in zip(batches, sample_counts, limits_ns, strict=True):
        if batch not in value_offsets:
            value_offsets[batch] = value_count
            value_count += len(batch.value_column)
        if batch.timestamp_column is not None:
            segment = slice(start, start + sample_count)
            segment_times_ns = np.minimum(batch.timestamp_column[plan["memory_row"][segment]], limit_ns)
            times_ns[segment] = segment_times_ns
        start += sample_count
    values = np.concatenate([batch.value_column for batch in value_offsets])
    offsets = np.array(list(map(value_offsets.__getitem__, batches)))[batch_indices]
    memory_bytes = values[offsets + plan["memory_row"]] * plan["bytes_per_unit"]
    return _Samples(plan, batch_indices, times_ns, memory_bytes, values[offsets + plan["power_row"]])
