"""The disk queue that stores the records of each ingest queue and sending queue.

Three positions advance: `end`, where records are appended; `head`, the next record to read; and
`released_position`, before which segment files are deleted. Corruption loses only the affected records.
"""

import errno
import os
from bisect import bisect_right
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from otelproc.runtime.logs import log
from otelproc.settings.model import MIB
from otelproc.storage import segment
from otelproc.storage.segment import QueuePosition, SegmentReader

_MAX_SEGMENT_BYTES = 8 * MIB
_MAX_DRAINED_SEGMENT_BYTES = MIB // 4
"""When the queue becomes empty, its last segment is deleted if it exceeds this size, or else reused."""
_MAX_QUARANTINED_SEGMENTS = 4
_CORRUPTION_ERRNOS = (errno.ENOENT, errno.EISDIR, errno.EIO)
"""Other errors, such as a wrong owner or too many open files, can be fixed without data loss."""


class QueueRecord(NamedTuple):
    body: bytes
    point_count: int
    arrival_ns: int
    end: QueuePosition


def has_backlog(directory: Path) -> bool:
    """Return whether the closed queue in `directory` has records after its cursor."""
    if not directory.is_dir():
        return False
    segment_starts = segment.list_segment_positions(directory)
    if not segment_starts:
        return False
    last_segment_path = directory / segment.format_segment_name(segment_starts[-1])
    end_offset = segment_starts[-1].offset + last_segment_path.stat().st_size
    try:
        cursor = segment.decode_cursor((directory / "cursor").read_bytes()) or QueuePosition()
    except FileNotFoundError:
        return True
    return end_offset > cursor.offset


class DiskQueue:
    def __init__(self, directory: Path, max_bytes: int, on_corruption: Callable[[int], None]) -> None:
        """Open the queue. Call `recover_positions` before any other method.

        `on_corruption` is called for each corrupt range, with the number of points lost.
        """
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.directory = directory
        self.max_bytes = max_bytes
        self._on_corruption = on_corruption
        self._max_segment_bytes = min(_MAX_SEGMENT_BYTES, max_bytes // 8)
        self._segment_starts = segment.list_segment_positions(directory)
        self._writer_descriptor: int | None = None
        self._reader: SegmentReader | None = None
        self._unsynced_paths: set[Path] = {directory.parent}
        self._cursor_path = directory / "cursor"
        self._cursor_descriptor = os.open(self._cursor_path, os.O_RDWR | os.O_CREAT, 0o600)
        cursor = segment.decode_cursor(os.pread(self._cursor_descriptor, segment.CURSOR_BYTES, 0))
        self.has_cursor = cursor is not None
        first_position = self._segment_starts[0] if self._segment_starts else QueuePosition()
        self.released_position = cursor or first_position
        self.head = self.released_position
        self.end = self.released_position

    def recover_positions(self, head: QueuePosition, end: QueuePosition, *, discard_after_end: bool) -> None:
        """Resume from the checkpointed `head` and `end`, and keep or discard the records after `end`."""
        self.head = max(head, self.released_position)
        self.end = max(end, self.head)
        if discard_after_end:
            self._truncate_to_end()
        elif self._segment_starts:
            self._scan_last_segment()
        self._write_cursor()

    def _truncate_to_end(self) -> None:
        while self._segment_starts and self._segment_starts[-1] >= self.end:
            self._get_segment_path(self._segment_starts.pop()).unlink()
        if self._segment_starts:
            last_start = self._segment_starts[-1]
            path = self._get_segment_path(last_start)
            os.truncate(path, min(self.end.offset - last_start.offset, path.stat().st_size))

    def _scan_last_segment(self) -> None:
        """Advance `end` past the last record that has a valid header."""
        segment_start = self._segment_starts[-1]
        scanned_end = segment_start
        with closing(SegmentReader(self._get_segment_path(segment_start), segment_start)) as reader:
            while header := reader.find_next_header(scanned_end.offset):
                scanned_end = header.end
            self.end = max(self.end, scanned_end)
            if reader.read_end_offset() > self.end.offset:
                self._report_corruption(segment_start, 0)
        if self.end == segment_start:
            self._get_segment_path(self._segment_starts.pop()).unlink()

    def close(self) -> None:
        self._close_writer()
        self._close_reader()
        os.close(self._cursor_descriptor)

    @property
    def size_bytes(self) -> int:
        return self.end.offset - self.released_position.offset

    @property
    def point_count(self) -> int:
        return self.end.point_count - self.head.point_count

    @property
    def is_full(self) -> bool:
        return self.size_bytes >= self.max_bytes

    def append(self, body: bytes, point_count: int, arrival_ns: int) -> None:
        """Write a complete record, or raise OSError and leave the queue unchanged."""
        record = segment.encode_record(self.end, body, point_count, arrival_ns)
        if (
            self._writer_descriptor is None
            or self.end.offset - self._segment_starts[-1].offset >= self._max_segment_bytes
        ):
            self._start_segment()
        assert self._writer_descriptor is not None
        file_offset = self.end.offset - self._segment_starts[-1].offset
        try:
            if os.pwrite(self._writer_descriptor, record, file_offset) < len(record):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError:
            os.ftruncate(self._writer_descriptor, file_offset)
            raise
        self._unsynced_paths.add(self._writer_path)
        self.end = QueuePosition(self.end.offset + len(record), self.end.point_count + point_count)

    def _start_segment(self) -> None:
        self._close_writer()
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._writer_path = self._get_segment_path(self.end)
        self._writer_descriptor = os.open(self._writer_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        if not self._segment_starts or self._segment_starts[-1] != self.end:
            self._segment_starts.append(self.end)
        self._unsynced_paths.add(self.directory)

    def peek_record(self, limit: QueuePosition) -> QueueRecord | None:
        """Return the record at `head` if it starts before `limit`. Advance `head` only to skip corruption."""
        while self.head.offset < limit.offset:
            next_index = bisect_right(self._segment_starts, self.head.offset, key=lambda start: start.offset)
            is_last_segment = next_index == len(self._segment_starts)
            segment_start = self._segment_starts[next_index - 1] if next_index else None
            segment_end = self.end if is_last_segment else self._segment_starts[next_index]
            result = self._read_head(segment_start, segment_end) if segment_start else segment_end
            if isinstance(result, QueueRecord):
                return result
            self._report_corruption(segment_start, max(0, result.point_count - self.head.point_count))
            self.head = result
            if is_last_segment:
                self._close_writer()
        return None

    def _read_head(
        self, segment_start: QueuePosition, segment_end: QueuePosition
    ) -> QueueRecord | QueuePosition:
        """Return the record at `head` or, if it is corrupt, the position at which reading resumes."""
        try:
            reader = self._open_reader(segment_start)
            header = reader.find_next_header(self.head.offset)
            if header is None or header.end > segment_end:
                return segment_end
            if header.start != self.head:
                return header.start if header.start.offset > self.head.offset else header.end
            body = reader.read_body(header)
        except OSError as error:
            if error.errno not in _CORRUPTION_ERRNOS:
                raise
            return segment_end
        if body is None:
            return header.end
        point_count = header.end.point_count - self.head.point_count
        return QueueRecord(body, point_count, header.arrival_ns, header.end)

    def release_records(self, position: QueuePosition) -> None:
        """Release the records before `position`, and delete unused segments. This works on a full disk."""
        if position <= self.released_position:
            return
        self.released_position = position
        self._write_cursor()
        starts = self._segment_starts
        if (
            position == self.end
            and starts
            and position.offset - starts[-1].offset > _MAX_DRAINED_SEGMENT_BYTES
        ):
            self._close_writer()
        closed_segment_ends = starts[1:]
        if self._writer_descriptor is None:
            closed_segment_ends.append(self.end)
        released_segment_count = min(bisect_right(closed_segment_ends, position), len(starts))
        for _ in range(released_segment_count):
            self._close_reader()
            self._get_segment_path(starts.pop(0)).unlink(missing_ok=True)

    def pop_unsynced_paths(self) -> set[Path]:
        """Return the files and directories that were modified since the last call."""
        paths = self._unsynced_paths
        self._unsynced_paths = set()
        return paths

    def _write_cursor(self) -> None:
        with suppress(OSError):  # A stale cursor only causes some records to be read again.
            os.pwrite(self._cursor_descriptor, segment.encode_cursor(self.released_position), 0)
            self._unsynced_paths.add(self._cursor_path)

    def _report_corruption(self, segment_start: QueuePosition | None, lost_point_count: int) -> None:
        if segment_start:
            self._quarantine_segment(segment_start)
        log.error(
            "skipped corrupt or missing records in a queue",
            queue=str(self.directory),
            points_lost=lost_point_count,
        )
        self._on_corruption(lost_point_count)

    def _quarantine_segment(self, start: QueuePosition) -> None:
        """Hard-link a corrupt segment into `damaged/`, so that it can be inspected later."""
        quarantine_directory = self.directory / "damaged"
        with suppress(OSError):  # The segment may be missing or already linked.
            quarantine_directory.mkdir(mode=0o700, exist_ok=True)
            os.link(self._get_segment_path(start), quarantine_directory / segment.format_segment_name(start))
            for old_path in sorted(quarantine_directory.iterdir())[:-_MAX_QUARANTINED_SEGMENTS]:
                old_path.unlink()

    def _get_segment_path(self, start: QueuePosition) -> Path:
        return self.directory / segment.format_segment_name(start)

    def _open_reader(self, start: QueuePosition) -> SegmentReader:
        if self._reader is None or self._reader.start != start:
            self._close_reader()
            self._reader = SegmentReader(self._get_segment_path(start), start)
        return self._reader

    def _close_reader(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None

    def _close_writer(self) -> None:
        if self._writer_descriptor is not None:
            os.close(self._writer_descriptor)
            self._writer_descriptor = None
