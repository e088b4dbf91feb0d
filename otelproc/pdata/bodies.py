"""The bodies of points: their encoded OTLP fields, except for the attributes.

The bodies of consecutive scrapes differ only in their words, which are 64-bit fields such as timestamps and
values. A batch therefore has an array of words, and shares everything else as a `BodyFormat`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from otelproc.runtime.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    WordArray,
    create_unaligned_view,
    get_start_offsets,
)

NO_RECORDED_VALUE_FLAG = 1
WORD_BYTES = 8
_MAX_CACHED_SUBSETS = 16
_NUMBER_BODY_BYTES = 32
"""An upper bound on the size of a gauge or sum point's body without exemplars."""
_NO_INDICES = np.zeros(0, np.int32)
_NO_WORDS = np.zeros(0, np.uint64)

# The fields `time_unix_nano`, `as_double` and `flags` of NumberDataPoint.
_TIMESTAMP_FIELD = b"\x19" + bytes(WORD_BYTES)
_DOUBLE_TEMPLATE = _TIMESTAMP_FIELD + b"\x21" + bytes(WORD_BYTES)
_NO_VALUE_TEMPLATE = _TIMESTAMP_FIELD + bytes([0x40, NO_RECORDED_VALUE_FLAG])
_DOUBLE_WORD_OFFSETS = (1, len(_TIMESTAMP_FIELD) + 1)


@dataclass(eq=False, slots=True)
class BodyFormat:
    templates: Sequence[bytes]
    """The body of each row, with zeros in place of its words."""
    word_rows: IndexArray
    word_offsets: IndexArray
    """The offset of each word in the body of its row."""
    max_body_bytes: int = field(init=False)
    weighted_point_count: int = field(init=False)
    """The number of gauge points that need as much memory and work. A histogram point counts as many."""
    _subsets: dict[tuple[int, ...], tuple[BodyFormat, IndexArray]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        sizes = list(map(len, self.templates))
        self.max_body_bytes = max(sizes, default=0)
        self.weighted_point_count = max(len(sizes), sum(sizes) // _NUMBER_BODY_BYTES)

    def select_rows(self, rows: Sequence[int]) -> tuple[BodyFormat, IndexArray]:
        """Return the format of the distinct `rows`, and the indices of their words."""
        key = tuple(rows)
        subset = self._subsets.get(key)
        if subset is None:
            new_rows = np.full(len(self.templates), -1, np.int32)
            new_rows[list(rows)] = np.arange(len(rows))
            word_rows = new_rows[self.word_rows]
            word_indices = np.flatnonzero(word_rows >= 0)
            templates = [self.templates[row] for row in rows]
            subset = (
                BodyFormat(templates, word_rows[word_indices], self.word_offsets[word_indices]),
                word_indices,
            )
            if len(self._subsets) >= _MAX_CACHED_SUBSETS:
                self._subsets.clear()
            self._subsets[key] = subset
        return subset


class PointBodies(NamedTuple):
    format: BodyFormat
    words: WordArray

    @classmethod
    def from_bytes(cls, bodies: Sequence[bytes]) -> PointBodies:
        return cls(BodyFormat(bodies, _NO_INDICES, _NO_INDICES), _NO_WORDS)

    @classmethod
    def from_doubles(
        cls, timestamps_ns: WordArray | int, values: FloatArray, has_value: BoolArray
    ) -> PointBodies:
        """Return the bodies of gauge or sum points."""
        body_format, word_indices = _build_double_format(has_value.tobytes())
        words = np.empty((len(values), 2), np.uint64)
        words[:, 0] = timestamps_ns
        words[:, 1] = values.view(np.uint64)
        return cls(body_format, words.take(word_indices))

    def select_rows(self, rows: Sequence[int]) -> PointBodies:
        body_format, word_indices = self.format.select_rows(rows)
        return PointBodies(body_format, self.words[word_indices])

    def to_bytes(self) -> list[bytes]:
        """Return the body of each row."""
        body_format = self.format
        sizes = list(map(len, body_format.templates))
        buffer = bytearray().join(body_format.templates)
        word_offsets = get_start_offsets(sizes)[body_format.word_rows] + body_format.word_offsets
        create_unaligned_view(buffer, "<u8")[word_offsets] = self.words
        data = bytes(buffer)
        return [data[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


@lru_cache(maxsize=256)
def _build_double_format(value_mask: bytes) -> tuple[BodyFormat, IndexArray]:
    """Return the format, and the indices of its words among the timestamp and the value of every row."""
    has_word = np.ones((len(value_mask), 2), np.bool_)
    has_word[:, 1] = np.frombuffer(value_mask, np.bool_)
    word_rows, word_columns = np.nonzero(has_word)
    templates = [_DOUBLE_TEMPLATE if has_value else _NO_VALUE_TEMPLATE for has_value in value_mask]
    body_format = BodyFormat(templates, word_rows, np.take(_DOUBLE_WORD_OFFSETS, word_columns))
    return body_format, np.flatnonzero(has_word)
