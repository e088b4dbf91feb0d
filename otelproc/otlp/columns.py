"""Reads the timestamps and values of an encoded scrape into arrays, by gathering its words."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from otelproc.pdata.batch import NO_RECORDED_VALUE, Batch, SeriesSet
from otelproc.pdata.bodies import BodyFormat, PointBodies
from otelproc.runtime.arrays import IndexArray, WordArray, create_unaligned_view

_MAX_SHARED_POINTS = 4000


class PointFormat(NamedTuple):
    """The encoding of one point's body. Each `_index` is an index into `word_offsets`, or None."""

    template: bytes
    word_offsets: tuple[int, ...]
    timestamp_index: int | None
    double_index: int | None
    integer_index: int | None
    is_value_zero: bool
    """If a point has neither a double nor an integer, its value is 0 or else NO_RECORDED_VALUE."""


class _ColumnSource(NamedTuple):
    rows: IndexArray | None
    """The rows that have a word for the column, or None if all do."""
    word_indices: IndexArray

    def gather_column(self, words: NDArray[Any], defaults: NDArray[Any]) -> NDArray[Any]:
        """Return a new array like `defaults`, in which each of `rows` has its element of `words`."""
        selected_words: NDArray[Any] = words[self.word_indices]
        if self.rows is None:
            return selected_words.astype(defaults.dtype, copy=False)
        column = defaults.copy()
        column[self.rows] = selected_words
        return column


def _build_source(first_word_indices: Sequence[int], point_indices: Sequence[int | None]) -> _ColumnSource:
    word_indices_by_row = {
        row: first_word_indices[row] + index for row, index in enumerate(point_indices) if index is not None
    }
    has_all_rows = len(word_indices_by_row) == len(point_indices)
    return _ColumnSource(
        None if has_all_rows else np.array(list(word_indices_by_row), np.intp),
        np.array(list(word_indices_by_row.values()), np.intp),
    )


class _ColumnFormat:
    """Converts the words of points to columns. It does not depend on the sizes of their attributes."""

    def __init__(self, points: Sequence[PointFormat]) -> None:
        word_counts = [len(point.word_offsets) for point in points]
        first_word_indices = list(accumulate(word_counts, initial=0))
        distinct_templates: dict[bytes, bytes] = {}
        self.body_format = BodyFormat(
            [distinct_templates.setdefault(point.template, point.template) for point in points],
            np.arange(len(points), dtype=np.int32).repeat(word_counts),
            np.array([offset for point in points for offset in point.word_offsets], np.int32),
        )
        self.timestamps = _build_source(first_word_indices, [point.timestamp_index for point in points])
        self.doubles = _build_source(first_word_indices, [point.double_index for point in points])
        self.integers = _build_source(first_word_indices, [point.integer_index for point in points])
        self.default_timestamps_ns = np.zeros(len(points), np.uint64)
        self.default_values = np.array(
            [0.0 if point.is_value_zero else NO_RECORDED_VALUE for point in points]
        )


_get_shared_format = lru_cache(maxsize=32)(_ColumnFormat)


@dataclass(eq=False, slots=True, weakref_slot=True)
class WordLayout:
    offsets: IndexArray
    """The offset of each word in the encoded metrics."""
    column_format: _ColumnFormat

    def extract_words(self, data: bytearray) -> WordArray:
        """Return the words in `data`, and replace them there with zeros."""
        view = create_unaligned_view(data, np.uint64)
        words: WordArray = view[self.offsets]
        view[self.offsets] = 0
        return words

    def build_batch(self, series_set: SeriesSet, words: WordArray) -> Batch:
        column_format = self.column_format
        values = column_format.doubles.gather_column(words.view(np.float64), column_format.default_values)
        if len(column_format.integers.word_indices):
            values = column_format.integers.gather_column(words.view(np.int64), values)
        timestamps_ns = column_format.timestamps.gather_column(words, column_format.default_timestamps_ns)
        return Batch.from_columns(
            series_set, timestamps_ns, values, PointBodies(column_format.body_format, words)
        )


_layouts: WeakValueDictionary[tuple[bytes, _ColumnFormat], WordLayout] = WeakValueDictionary()


def get_word_layout(word_offsets: Sequence[int], points: tuple[PointFormat, ...]) -> WordLayout:
    """Return the layout with these offsets and formats. Equal layouts are usually one instance."""
    column_format = _get_shared_format(points) if len(points) <= _MAX_SHARED_POINTS else _ColumnFormat(points)
    offset_bytes = np.array(word_offsets, np.intp).tobytes()
    return _layouts.setdefault(
        (offset_bytes, column_format), WordLayout(np.frombuffer(offset_bytes, np.intp), column_format)
    )
