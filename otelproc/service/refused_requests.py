"""A dead-letter queue: requests that a backend refused are stored on disk until `otelproc resend`."""

import asyncio
from pathlib import Path

from otelproc.component import Context
from otelproc.otlp.encoder import Payload
from otelproc.storage.checkpoint_store import sync_paths
from otelproc.storage.disk_queue import DiskQueue
from otelproc.storage.segment import QueuePosition


class RefusedRequestStore:
    def __init__(self, directory: Path, max_bytes: int, context: Context) -> None:
        self._context = context
        self._queue = DiskQueue(
            directory, max_bytes, lambda _: context.increment_counter("damaged_files_total")
        )
        self._queue.recover_positions(QueuePosition(), QueuePosition(), discard_after_end=False)
        self._requeued_end = QueuePosition()
        """The requests before this position are scheduled to be resent."""
        self._in_flight_point_count = 0
        self._has_unsynced_records = False

    def close(self) -> None:
        self._queue.close()

    @property
    def requeued_point_count(self) -> int:
        """The number of points that are scheduled to be resent, including those in flight."""
        unread_point_count = max(0, self._requeued_end.point_count - self._queue.head.point_count)
        return unread_point_count + self._in_flight_point_count

    @property
    def point_count(self) -> int:
        """The number of stored points that are not scheduled to be resent."""
        return self._queue.end.point_count - max(self._queue.head, self._requeued_end).point_count

    def append(self, payload: Payload) -> None:
        try:
            if self._context.checkpoint_store.is_disk_full:
                raise OSError("the disk is full")
            self._queue.append(payload.body, payload.point_count, self._context.clock.read_ns())
            self._has_unsynced_records = True
            self._evict_oldest_requests()
        except OSError as error:
            self._record_deleted_request(payload.point_count, error.strerror or str(error))

    def _evict_oldest_requests(self) -> None:
        """Enforce `max_bytes`. The oldest requests are evicted, being the least likely to be resent."""
        queue = self._queue
        while queue.end.offset - queue.head.offset > queue.max_bytes and queue.head >= self._requeued_end:
            oldest_record = queue.peek_record(queue.end)
            if oldest_record is None:
                return
            queue.head = oldest_record.end
            reason = f"max_refused_bytes ({queue.max_bytes}) is exceeded"
            self._record_deleted_request(oldest_record.point_count, reason)

    def _record_deleted_request(self, point_count: int, reason: str) -> None:
        self._context.increment_counter("deleted_refused_points_total", point_count)
        self._context.log.error("deleted a refused request", points=point_count, error=reason)

    async def sync_to_disk(self) -> None:
        """Make the appended requests durable. Call this before the sending queue releases its copies."""
        if self._has_unsynced_records:
            self._has_unsynced_records = False
            try:
                await asyncio.to_thread(sync_paths, self._queue.pop_unsynced_paths())
            except OSError as error:
                self._context.log.error("cannot write refused requests to disk", error=str(error))
        if not self._in_flight_point_count:
            self._queue.release_records(self._queue.head)

    def requeue_requests(self) -> int:
        """Schedule all stored requests to be resent, and return the number of newly scheduled points."""
        point_count = self.point_count
        self._requeued_end = self._queue.end
        queue_name = f"{self._context.id} {self._context.storage_scope}"
        self._context.telemetry.increment_counter("recovered_points_total", point_count, queue=queue_name)
        return point_count

    def discard_requests(self) -> int:
        """Delete all stored requests unless a resend is in progress. Return the number of deleted points."""
        previous_point_count = self.point_count
        if not self.requeued_point_count:
            self._queue.head = self._queue.end
            self._queue.release_records(self._queue.end)
        return previous_point_count - self.point_count

    def read_next_requeued(self) -> Payload | None:
        """Return the next request to resend. It stays on disk until `finish_requeued` is called."""
        try:
            record = self._queue.peek_record(self._requeued_end)
        except OSError as error:
            self._context.log.error("cannot read refused requests", error=str(error))
            return None
        if record is None:
            return None
        self._queue.head = record.end
        self._in_flight_point_count = record.point_count
        return Payload(record.body, record.point_count)

    async def finish_requeued(self) -> None:
        self._in_flight_point_count = 0
        await self.sync_to_disk()
