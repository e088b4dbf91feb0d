"""The segment and cursor files of a disk queue, in format 1.

A segment is named after the position of its first record. A record is a header with a CRC-32, followed by
one zstd frame with zstd's checksum. Each header stores its own queue position, so the first valid header
after a corrupt range gives the exact number of lost points.
"""

import mmap
import os
import re
import struct
import zlib
from compression import zstd
from pathlib import Path
from typing import NamedTuple

_MAGIC = b"OPQ\x01"
_CHECKSUM_BYTES = 4
_HEADER_STRUCT = struct.Struct("<4sQQQIII")
"""The magic number, start offset, start point count, arrival_ns, point count, body size and frame size."""
HEADER_BYTES = _HEADER_STRUCT.size + _CHECKSUM_BYTES
_CURSOR_STRUCT = struct.Struct("<4sQQ")
"""The magic number, offset and point count."""
CURSOR_BYTES = _CURSOR_STRUCT.size + _CHECKSUM_BYTES
_SEGMENT_NAME_PATTERN = re.compile(r"(\d{20})-(\d{20})\.q1")

_compressor = zstd.ZstdCompressor(
    options={zstd.CompressionParameter.compression_level: 1, zstd.CompressionParameter.checksum_flag: True}
)


class QueuePosition(NamedTuple):
    """The cumulative number of bytes and of points that were appended before this position."""

    offset: int = 0
    point_count: int = 0


class RecordHeader(NamedTuple):
    start: QueuePosition
    end: QueuePosition
    arrival_ns: int
    body_bytes: int
    """The size of the body before compression."""


def _append_checksum(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "little")


def _is_valid_block(data: bytes, expected_bytes: int) -> bool:
    """Return whether `data` has the expected size, the magic number and a matching checksum."""
    return (
        len(data) == expected_bytes
        and data.startswith(_MAGIC)
        and _append_checksum(data[:-_CHECKSUM_BYTES]) == data
    )


def format_segment_name(start: QueuePosition) -> str:
    return f"{start.offset:020}-{start.point_count:020}.q1"


def list_segment_positions(directory: Path) -> list[QueuePosition]:
    """Return the start position of each segment in `directory`, in ascending order."""
    matches = (_SEGMENT_NAME_PATTERN.fullmatch(path.name) for path in directory.iterdir() if path.is_file())
    return sorted(QueuePosition(int(match[1]), int(match[2])) for match in matches if match)


def encode_record(start: QueuePosition, body: bytes, point_count: int, arrival_ns: int) -> bytes:
    frame = _compressor.compress(body, _compressor.FLUSH_FRAME)
    header = _HEADER_STRUCT.pack(_MAGIC, *start, arrival_ns, point_count, len(body), len(frame))
    return _append_checksum(header) + frame


def encode_cursor(position: QueuePosition) -> bytes:
    return _append_checksum(_CURSOR_STRUCT.pack(_MAGIC, *position))


def decode_cursor(data: bytes) -> QueuePosition | None:
    """Return the position in `data`, or None if `data` is empty or corrupt."""
    if not _is_valid_block(data, CURSOR_BYTES):
        return None
    _, offset, point_count = _CURSOR_STRUCT.unpack_from(data)
    return QueuePosition(offset, point_count)


class SegmentReader:
    """Reads one segment. The offsets in its interface are queue offsets, not file offsets."""

    def __init__(self, path: Path, start: QueuePosition) -> None:
        self.start = start
        self._descriptor = os.open(path, os.O_RDONLY)

    def close(self) -> None:
        os.close(self._descriptor)

    def read_end_offset(self) -> int:
        return self.start.offset + os.fstat(self._descriptor).st_size

    def read_header(self, offset: int) -> RecordHeader | None:
        """Return the header at `offset`, or None if there is no valid header at that offset."""
        data = os.pread(self._descriptor, HEADER_BYTES, offset - self.start.offset)
        if not _is_valid_block(data, HEADER_BYTES):
            return None
        fields = _HEADER_STRUCT.unpack_from(data)
        _, stored_offset, start_point_count, arrival_ns, point_count, body_bytes, frame_bytes = fields
        if stored_offset != offset:
            return None
        start = QueuePosition(offset, start_point_count)
        end = QueuePosition(offset + HEADER_BYTES + frame_bytes, start_point_count + point_count)
        return RecordHeader(start, end, arrival_ns, body_bytes)

    def find_next_header(self, offset: int) -> RecordHeader | None:
        """Return the first valid header at or after `offset`."""
        header = self.read_header(offset)
        if header or offset >= self.read_end_offset():
            return header
        with mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) as content:
            file_offset = offset - self.start.offset
            while (file_offset := content.find(_MAGIC, file_offset + 1)) >= 0:
                if header := self.read_header(self.start.offset + file_offset):
                    return header
        return None

    def read_body(self, header: RecordHeader) -> bytes | None:
        """Return the decompressed body of the record, or None if it is corrupt."""
        frame_offset = header.start.offset + HEADER_BYTES
        frame = os.pread(self._descriptor, header.end.offset - frame_offset, frame_offset - self.start.offset)
        try:
            if zstd.get_frame_info(frame).decompressed_size != header.body_bytes:
                return None
            # With a known size, the output is allocated once instead of being joined from blocks.
            decompressor = zstd.ZstdDecompressor()
            body = decompressor.decompress(frame, header.body_bytes)
        except zstd.ZstdError:
            return None
        # `eof` is set only after the checksum at the end of the frame has been verified.
        return body if decompressor.eof else None
