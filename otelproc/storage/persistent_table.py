"""A column table that is saved in each checkpoint."""

from collections.abc import Iterable
from itertools import compress
from typing import Any

import cramjam
import msgspec
import numpy as np
from numpy.typing import DTypeLike

from otelproc.runtime.column_table import ColumnTable

_MAX_PAGE_COUNT = 128
_MAX_COPIES_PER_ROW = 2
_INDEX_DTYPE = "<u4"


class _Page(msgspec.Struct, array_like=True):
    columns: dict[str, tuple[tuple[str, tuple[int, ...]], int]]
    """The NumPy type, shape and offset of each column, so that a later version can add or remove columns."""
    row_bytes: int
    indices: memoryview
    compressed_rows: bytes
    """In LZ4's block format. SQLite writes each byte twice, which costs more than compressing it."""


_encode_page = msgspec.msgpack.Encoder().encode
_decode_page = msgspec.msgpack.Decoder(_Page).decode


def _decompress_rows(page: _Page) -> bytes:
    size_bytes = len(page.indices) // np.dtype(_INDEX_DTYPE).itemsize * page.row_bytes
    try:
        return bytes(cramjam.lz4.decompress_block(page.compressed_rows, size_bytes))
    except cramjam.DecompressionError as error:
        raise ValueError(str(error)) from None


class PersistentTable(ColumnTable):
    """Each checkpoint appends one page with the changed rows. The newest page that has a row is valid.

    The rows that change in one second are scattered, so pages of adjacent rows would mostly be rewritten
    unchanged. A page is deleted once all of its rows are in newer pages.
    """

    def __init__(self, pages: Iterable[tuple[int, bytes]], dtype: DTypeLike) -> None:
        """`pages` must be in ascending order of their numbers."""
        super().__init__(dtype)
        self._columns = {
            name: ((field[0].base.str, field[0].shape), field[1])
            for name, field in (self.rows.dtype.fields or {}).items()
        }
        self._page_numbers = np.zeros(0, np.int64)
        """The page that has the newest version of each row, or 0."""
        self._row_counts_by_page: dict[int, int] = {}
        for page_number, encoded_page in pages:
            self._load_page(page_number, _decode_page(encoded_page))

    def _ensure_capacity(self, capacity: int) -> None:
        super()._ensure_capacity(capacity)
        added_count = len(self.rows) - len(self._page_numbers)
        self._page_numbers = np.concatenate([self._page_numbers, np.zeros(added_count, np.int64)])

    def _load_page(self, page_number: int, page: _Page) -> None:
        indices = np.frombuffer(page.indices, _INDEX_DTYPE)
        formats, offsets = zip(*page.columns.values(), strict=True)
        fields: Any = {
            "names": list(page.columns),
            "formats": formats,
            "offsets": offsets,
            "itemsize": page.row_bytes,
        }
        stored_rows = np.frombuffer(_decompress_rows(page), fields)
        self._ensure_capacity(int(indices.max()) + 1)
        for name in page.columns.keys() & set(self.rows.dtype.names or ()):
            # An array column may have grown at its end since the page was written.
            stored_values = stored_rows[name].reshape(len(indices), -1)
            values = self.rows[name].reshape(len(self.rows), -1, copy=False)
            values[indices, : stored_values.shape[1]] = stored_values
        self._page_numbers[indices] = page_number
        self._row_counts_by_page[page_number] = len(indices)

    def pop_changed_pages(self) -> list[tuple[int, bytes | None]]:
        """Return the number and encoded content of each changed page. A deleted page has the content None."""
        if not self.is_changed.any():
            return []
        row_counts = self._row_counts_by_page
        if len(row_counts) >= _MAX_PAGE_COUNT or sum(row_counts.values()) > _MAX_COPIES_PER_ROW * len(
            self.rows
        ):
            # The rows that still keep the two oldest pages move to the new page, so the page count falls.
            self.is_changed |= np.isin(self._page_numbers, list(row_counts)[:2])
        indices = np.flatnonzero(self.is_changed)
        self.is_changed[indices] = False
        page_number = max(row_counts, default=0) + 1
        self._page_numbers[indices] = page_number
        is_used = np.isin(np.fromiter(row_counts, np.int64), self._page_numbers, kind="table")
        obsolete_numbers = list(compress(row_counts, ~is_used))
        for number in obsolete_numbers:
            del row_counts[number]
        row_counts[page_number] = len(indices)
        page = _Page(
            self._columns,
            self.rows.itemsize,
            indices.astype(_INDEX_DTYPE).data,
            bytes(cramjam.lz4.compress_block(self.read_rows(indices).tobytes(), store_size=False)),
        )
        return [(page_number, _encode_page(page)), *((number, None) for number in obsolete_numbers)]
