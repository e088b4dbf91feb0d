"""The array types of the data path, and operations on arrays that are concatenations of many segments."""

import io
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.integer]
type BoolArray = NDArray[np.bool_]
type WordArray = NDArray[np.uint64]
"""Timestamps in nanoseconds, or the bits of any 64-bit protobuf fields."""
type RecordArray = NDArray[np.void]
"""A structured array. `records["name"]` is a writable view of one column."""

# NaN represents an absent value, and a stale marker is a signaling NaN, so arithmetic on them is expected.
np.seterr(all="ignore")


@lru_cache(maxsize=512)
def _get_shared_indices(encoded: bytes) -> IndexArray:
    return np.frombuffer(encoded, np.int32)


def intern_indices(elements: Sequence[int]) -> IndexArray:
    """Return `elements` as a read-only array, which is usually shared with equal ones."""
    return _get_shared_indices(np.array(elements, np.int32).tobytes())


def is_in_sorted(values: NDArray[Any], sorted_values: NDArray[Any]) -> BoolArray:
    """Return `np.isin(values, sorted_values)`, without its setup cost. `sorted_values` must not be empty."""
    is_found: BoolArray = sorted_values.take(sorted_values.searchsorted(values), mode="clip") == values
    return is_found


def get_start_offsets(sizes: Sequence[int] | IndexArray) -> IndexArray:
    """Return the offset of each segment in a concatenation of segments with `sizes`."""
    size_column = np.asarray(sizes, np.intp)
    return size_column.cumsum() - size_column


def concatenate_indices(index_arrays: Sequence[IndexArray], base_offsets: IndexArray) -> IndexArray:
    """Concatenate `index_arrays`, and add to each the corresponding element of `base_offsets`."""
    indices: IndexArray = base_offsets.repeat(list(map(len, index_arrays)))
    indices += np.concatenate(index_arrays)
    return indices


def create_unaligned_view(buffer: bytearray | memoryview, dtype: DTypeLike) -> NDArray[Any]:
    """Return a writable view whose element `offset` is the value that starts at byte `offset` of `buffer`."""
    element_count = max(0, len(buffer) - np.dtype(dtype).itemsize + 1)
    return np.ndarray((element_count,), dtype, buffer, strides=(1,))


def join_and_scatter(fragments: Iterable[bytes], columns: Iterable[tuple[IndexArray, NDArray[Any]]]) -> bytes:
    """Concatenate `fragments`. For each (offsets, values) of `columns`, write the values at those offsets."""
    # BytesIO modifies an object that nothing else refers to in place, where a bytearray would need a copy.
    stream = io.BytesIO(b"".join(fragments))
    with stream.getbuffer() as buffer:
        for offsets, values in columns:
            create_unaligned_view(buffer, values.dtype)[offsets] = values
    return stream.getvalue()
