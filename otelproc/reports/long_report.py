"""A report whose rows are kept compressed, so that hundreds of thousands of rows use little memory."""

from collections.abc import Iterable, Iterator
from compression import zstd
from itertools import batched
from typing import Any

import msgspec

from otelproc.reports.model import Report

_ROWS_PER_CHUNK = 1000
_ROWS_PREFIX = b',"rows":['
_ROWS_SUFFIX = b"]}"


class LongReport(Report):
    chunks: list[bytes] = []
    """Each chunk is a zstd frame that contains one JSON row per line."""

    def add_rows(self, rows: Iterable[dict[str, Any]]) -> None:
        self._add_lines(map(msgspec.json.encode, rows))

    def _add_lines(self, lines: Iterable[bytes]) -> None:
        self.chunks += (
            zstd.compress(b"\n".join(chunk), 1) for chunk in batched(lines, _ROWS_PER_CHUNK, strict=False)
        )

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        decode_lines = msgspec.json.Decoder().decode_lines
        return (row for chunk in self.chunks for row in decode_lines(zstd.decompress(chunk)))

    def encode_json(self) -> Iterator[bytes]:
        """Yield the JSON encoding of a `Report` in chunks. The rows come last, one per line."""
        fields = {name: getattr(self, name) for name in Report.__struct_fields__ if name != "rows"}
        yield msgspec.json.encode(fields)[:-1] + _ROWS_PREFIX
        for index, chunk in enumerate(self.chunks):
            yield (b",\n" if index else b"\n") + zstd.decompress(chunk).replace(b"\n", b",\n")
        yield b"\n" + _ROWS_SUFFIX


def decode_report(lines: Iterator[bytes]) -> Report:
    """Decode a JSON report from `lines`. Raise msgspec.DecodeError if it is invalid or truncated."""
    first_line = next(lines, b"")
    if not first_line.endswith(_ROWS_PREFIX):
        return msgspec.json.decode(first_line, type=Report)
    report = msgspec.json.decode(first_line + _ROWS_SUFFIX, type=LongReport)

    def iter_row_lines() -> Iterator[bytes]:
        for line in lines:
            if line == _ROWS_SUFFIX:
                return
            yield line.removesuffix(b",")
        raise msgspec.DecodeError("the report is truncated")

    report._add_lines(iter_row_lines())
    return report
