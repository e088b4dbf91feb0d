"""A table of numeric state, with one row for each GPU or other entity."""

from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from otelproc.runtime.arrays import BoolArray, IndexArray, RecordArray

_MIN_CAPACITY = 16


class ColumnTable:
    """A growing structured array. The owner of a row stores its index, and frees it when it is done.

    `rows` is replaced when the table grows, so a view of it must not be kept across `allocate_row`.
    """

    def __init__(self, dtype: DTypeLike) -> None:
        self.rows: RecordArray = np.zeros(0, dtype)
        self.is_changed: BoolArray = np.zeros(0, np.bool_)
        """The rows for the next checkpoint. Code that writes to `rows` directly must set this."""
        self._free_indices = array("q")
        # NumPy copies a row with named fields one field at a time, and an opaque row with one memcpy.
        self._opaque_dtype = np.dtype((np.void, self.rows.itemsize))

    def _ensure_capacity(self, capacity: int) -> None:
        old_capacity = len(self.rows)
        if capacity > old_capacity:
            self.rows = np.concatenate([self.rows, np.zeros(capacity - old_capacity, self.rows.dtype)])
            self.is_changed = np.concatenate([self.is_changed, np.zeros(capacity - old_capacity, np.bool_)])
            self._free_indices.extend(reversed(range(old_capacity, capacity)))

    def allocate_row(self) -> int:
        """Return the index of a row in which all columns are 0."""
        if not self._free_indices:
            self._ensure_capacity(len(self.rows) + max(_MIN_CAPACITY, len(self.rows) // 8))
        index = self._free_indices.pop()
        self.rows.view(self._opaque_dtype)[index] = bytes(self.rows.itemsize)
        self.is_changed[index] = True
        return index

    def free_row(self, index: int) -> None:
        self._free_indices.append(index)

    def retain_rows(self, indices: Iterable[int]) -> None:
        """Free all rows except `indices`. The owner of a checkpointed table calls this at startup."""
        used_indices = set(indices)
        self._ensure_capacity(max(used_indices, default=-1) + 1)
        self._free_indices = array("q", sorted(set(range(len(self.rows))) - used_indices, reverse=True))

    def read_rows(self, indices: IndexArray) -> RecordArray:
        """Return a copy of the rows `indices`."""
        records: RecordArray = self.rows.view(self._opaque_dtype).take(indices).view(self.rows.dtype)
        return records

    def write_rows(self, indices: IndexArray, records: RecordArray) -> None:
        self.rows.view(self._opaque_dtype)[indices] = records.view(self._opaque_dtype)
        self.is_changed[indices] = True
