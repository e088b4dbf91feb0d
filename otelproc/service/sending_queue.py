"""An exporter's sending queue.

Only checkpointed records are sent. Records after the checkpoint may be regenerated with different content
after a crash, and the backend must never receive two versions of a point.
"""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from otelproc.component import Context, QueueConfig, QueuedExporter
from otelproc.otlp.encoder import MAX_CONCURRENT_REQUESTS, Payload
from otelproc.pdata.batch import Batch
from otelproc.service.checkpointed_queue import CheckpointedQueue
from otelproc.service.refused_requests import RefusedRequestStore
from otelproc.service.retry_sender import RetrySender
from otelproc.storage.segment import QueuePosition
from otelproc.telemetry.diagnostic import Diagnostic


@dataclass(slots=True)
class _PendingRecord:
    payload: Payload
    arrival_ns: int
    end: QueuePosition
    attempt: asyncio.Task[None] | None = None
    """The first attempt to send `payload`, or None while it waits for the records before it."""


class SendingQueue(CheckpointedQueue):
    def __init__(
        self, exporter: QueuedExporter, config: QueueConfig, context: Context, *, will_replay: bool
    ) -> None:
        """If `will_replay` is true, the ingest queues regenerate the records after the last checkpoint."""
        super().__init__(f"{context.id} {context.storage_scope}", config.sending_queue.queue_size, context)
        self.exporter = exporter
        self.exporter_id = context.id
        self.refused_requests = RefusedRequestStore(
            self.queue.directory / "refused", config.max_refused_bytes, context
        )
        self._register_gauge("refused_points", lambda: self.refused_requests.point_count)
        self.retry_sender = RetrySender(
            exporter, config.retry_on_failure, context, self.refused_requests.append
        )
        _, end = self.checkpointed_positions or (QueuePosition(), QueuePosition())
        is_checkpoint_current = (
            self.checkpointed_positions is not None and self.queue.released_position <= end
        )
        self._recover_queue(QueuePosition(), end, discard_after_end=will_replay and is_checkpoint_current)
        self._committed_end = QueuePosition()
        """The records before this position are checkpointed and may be sent."""
        self._unwritten_payloads: deque[Payload] = deque()
        self._pending_records: deque[_PendingRecord] = deque()
        """The records before the queue's head that are not finished. Their results are handled in order."""
        self._records_available = asyncio.Event()
        self._is_stopping = False
        self._has_stopped = False
        context.increment_counter("sent_points_total", 0)

    def get_queued_point_count(self) -> int:
        unwritten_point_count = sum(payload.point_count for payload in self._unwritten_payloads)
        return (
            self.queue.point_count
            + sum(record.payload.point_count for record in self._pending_records)
            + self.refused_requests.requeued_point_count
            - self.retry_sender.resolved_point_count
            + unwritten_point_count
        )

    def close(self) -> None:
        super().close()
        self.refused_requests.close()

    def resend_refused_requests(self) -> int:
        """Schedule the refused requests to be resent, and return the number of points in them."""
        point_count = self.refused_requests.requeue_requests()
        self.retry_sender.last_drop_reason = None
        self._records_available.set()
        return point_count

    @property
    def has_capacity(self) -> bool:
        return not self._unwritten_payloads and not self.queue.is_full

    @property
    def is_sending(self) -> bool:
        """True if committed records remain and the backend is not failing."""
        has_records = bool(self._pending_records) or self.queue.head < self._committed_end
        return has_records and not self.retry_sender.retry_reason and not self._has_stopped

    @property
    def is_safe_to_cancel(self) -> bool:
        """True if `run` waits to retry, and the backend has accepted no part of the unreleased records."""
        attempts = (record.attempt for record in self._pending_records if record.attempt)
        return (
            self.retry_sender.is_backing_off
            and not self.retry_sender.resolved_point_count
            and all(attempt.done() and (attempt.cancelled() or attempt.exception()) for attempt in attempts)
        )

    def request_stop(self) -> None:
        """Make `run` return when the requests that it has already started are finished."""
        self._is_stopping = True
        self._records_available.set()

    def get_diagnostics(self) -> Iterator[Diagnostic]:
        # A backend's error can quote any user's series, so it goes in `detail`, which only admins see.
        sender = self.retry_sender
        if sender.retry_reason:
            message = f"{self.get_queued_point_count():,} points are queued because sending fails."
            yield Diagnostic("problem", self.exporter_id, message, f"{sender.retry_reason}.")
        if refused_count := self.refused_requests.point_count:
            message = (
                f"Refused requests with {refused_count:,} points are kept on disk. "
                "Fix the cause and run `otelproc resend`."
            )
            detail = f"{sender.last_drop_reason}." if sender.last_drop_reason else ""
            yield Diagnostic("problem", self.exporter_id, message, detail)
        elif not sender.retry_reason:
            message = "The backend accepts requests." if sender.has_sent else "No request has been sent yet."
            yield Diagnostic("ok", self.exporter_id, message)

    def export_batch(self, batch: Batch, arrival_ns: int) -> None:
        for payload in self.exporter.encode(batch, arrival_ns):
            with suppress(OSError):  # The payload stays in memory, and the next checkpoint reports the error.
                self._write_payloads([payload])

    def _write_payloads(self, payloads: Iterable[Payload]) -> None:
        self._unwritten_payloads += payloads
        while self._unwritten_payloads:
            payload = self._unwritten_payloads[0]
            self.queue.append(payload.body, payload.point_count, self._context.clock.read_ns())
            self._unwritten_payloads.popleft()

    def flush(self) -> None:
        self._write_payloads(self.exporter.flush())

    def prepare_checkpoint(self) -> None:
        # The head advances between checkpoints, so it is stored in the cursor file instead.
        self._stage_positions(head=QueuePosition())

    def on_checkpoint_committed(self) -> None:
        assert self.checkpointed_positions
        _, self._committed_end = self.checkpointed_positions
        if self.queue.head < self._committed_end:
            self._records_available.set()

    async def run(self) -> None:
        try:
            while not self._is_stopping:
                await self._records_available.wait()
                self._records_available.clear()
                await self._send_available_records()
        finally:
            self._has_stopped = True
            attempts = [record.attempt for record in self._pending_records if record.attempt]
            for attempt in attempts:
                attempt.cancel()
            await asyncio.gather(*attempts, return_exceptions=True)

    async def _send_available_records(self) -> None:
        # New and requeued requests alternate, so that neither delays the other indefinitely.
        while True:
            has_sent_record = await self._send_next_record()
            has_resent_request = await self._send_next_requeued()
            if not has_sent_record and not has_resent_request:
                break
            await asyncio.sleep(0)
        if not self._pending_records:
            self.queue.release_records(self.queue.head)

    def _start_attempts(self) -> None:
        """Read the next committed records, and start to send those that need not wait for earlier ones."""
        pending_records = self._pending_records
        while len(pending_records) < MAX_CONCURRENT_REQUESTS and not self._is_stopping:
            if pending_records and not pending_records[-1].attempt:
                pending_record = pending_records[-1]
            elif record := self._peek_record(self._committed_end):
                self.queue.head = record.end
                pending_record = _PendingRecord(
                    Payload(record.body, record.point_count), record.arrival_ns, record.end
                )
                pending_records.append(pending_record)
            else:
                break
            if len(pending_records) > 1 and not self.exporter.is_independent(pending_record.payload):
                break
            pending_record.attempt = asyncio.create_task(self.exporter.send(pending_record.payload))
        self._oldest_arrival_ns = pending_records[0].arrival_ns if pending_records else 0

    async def _send_next_record(self) -> bool:
        """Finish sending the oldest committed record. Return False if there is none."""
        self._start_attempts()
        if not self._pending_records or (self._is_stopping and not self._pending_records[0].attempt):
            return False
        record = self._pending_records[0]
        await self.retry_sender.send_payload(record.payload, record.attempt)
        self._pending_records.popleft()
        await self.refused_requests.sync_to_disk()
        self.queue.release_records(record.end)
        return True

    async def _send_next_requeued(self) -> bool:
        """Send the next request that `resend_refused_requests` scheduled. Return False if there is none."""
        payload = None if self._is_stopping else self.refused_requests.read_next_requeued()
        if payload is None:
            return False
        await self.retry_sender.send_payload(payload)
        await self.refused_requests.finish_requeued()
        return True
