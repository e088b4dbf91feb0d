"""A pipeline's ingest queue, which stores received requests unmodified until they are processed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from otelproc.component import Context, OverloadedError
from otelproc.otlp.signals import get_signal_codec
from otelproc.otlp.validation import RequestSummary
from otelproc.pdata.batch import Batch
from otelproc.pdata.protobuf import MalformedError
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.service.checkpointed_queue import CheckpointedQueue
from otelproc.service.config import get_pipeline_signal
from otelproc.service.renames import INGEST_QUEUE_ID
from otelproc.settings.model import MIB
from otelproc.storage.disk_queue import QueueRecord
from otelproc.storage.map_names import MapName
from otelproc.storage.segment import QueuePosition
from otelproc.telemetry.diagnostic import Diagnostic

_MAX_WINDOW_RECORDS = 64
_MAX_WINDOW_BYTES = 32 * MIB
_MAX_OUT_OF_ORDER_RECORDS = 256
"""After this many later records have been processed, the oldest record is next whatever its timestamps."""
_MAX_DECODED_POINTS = 1_500_000
"""Requests stay decoded in memory up to this many points, which covers the wait for a Slurm poll."""
_MIN_POINTS_PER_BATCH = 40
"""A batch's own objects take as much memory as this many points."""
_BYTES_PER_DECODED_POINT = 32
_POINTS_PER_RECORD = 4
"""The objects of a decoded log record or span take as much memory as this many points."""
_CLOCK_TOLERANCE_NS = 2 * NS_PER_SECOND


@dataclass(slots=True, eq=False)
class QueuedRequest:
    record: QueueRecord
    start: QueuePosition
    batches: Sequence[Batch] | None = None
    """The result of `decode_known`, if it has one. `record.body` is then empty."""
    decoded_point_count: int = 0
    """The estimated memory of `batches`, in gauge points."""
    newest_time_ns: int = 0
    """The newest timestamp in the request, or 0 if it has not been computed yet."""
    sort_time_ns: int | None = None

    @property
    def size_bytes(self) -> int:
        return len(self.record.body) + _BYTES_PER_DECODED_POINT * self.decoded_point_count


def _estimate_point_count(record: QueueRecord, batches: Sequence[Batch], *, is_metrics: bool) -> int:
    if is_metrics:
        point_count = sum([batch.get_bodies().format.weighted_point_count for batch in batches])
    else:
        # The attributes of log records and spans need not repeat, so the whole request counts.
        point_count = len(record.body) // _BYTES_PER_DECODED_POINT + _POINTS_PER_RECORD * record.point_count
    return point_count + _MIN_POINTS_PER_BATCH * len(batches)


class IngestQueue(CheckpointedQueue):
    """A queue that returns the metrics requests in its reorder window in timestamp order.

    The window is needed because requests from concurrent senders arrive out of order.
    """

    def __init__(self, pipeline_id: str, max_bytes: int, context: Context) -> None:
        super().__init__(f"{INGEST_QUEUE_ID} {pipeline_id}", max_bytes, context)
        head, end = self.checkpointed_positions or (QueuePosition(), QueuePosition())
        self.is_ahead_of_checkpoint = self.queue.has_cursor and self.queue.released_position > head
        """True if records after the checkpointed head were released, so the checkpoint is out of date."""
        storage_context = Context(context.resources, INGEST_QUEUE_ID, pipeline_id)
        self._finished_records = storage_context.open_persistent_map(MapName.FINISHED_REQUESTS, int, int)
        """The point count, by offset, of each processed record that follows an unprocessed record."""
        self._recover_queue(head, end, discard_after_end=False)
        self._records_to_skip = {
            offset: point_count
            for offset, point_count in self._finished_records.items()
            if offset >= self.queue.head.offset
        }
        """The subset of `_finished_records` from before the restart that has not been read again yet."""
        context.telemetry.increment_counter(
            "recovered_points_total", -sum(self._records_to_skip.values()), queue=self.name
        )
        signal = get_pipeline_signal(pipeline_id)
        self._codec = get_signal_codec(signal)
        self.decoder = self._codec.create_decoder()
        self._is_metrics = signal == "metrics"
        self._reorder_window: list[QueuedRequest] = []
        self._window_bytes = 0
        self._decoded_requests: dict[int, QueuedRequest] = {}
        """By offset, the requests after the window that need not be read from disk."""
        self._decoded_point_count = 0
        self._last_decoding: tuple[bytes, Sequence[Batch] | None] = (b"", None)
        """The result for the request that was validated last, which is usually appended next."""

    def validate_request(self, request: bytes) -> RequestSummary:
        # Log records and spans cost more to decode than to validate, so they are decoded only to be retained.
        should_decode = self._is_metrics or self._decoded_point_count < _MAX_DECODED_POINTS
        batches = self.decoder.decode_known(request) if should_decode else None
        summary = RequestSummary.from_batches(batches) if batches else self._codec.validate_request(request)
        self._last_decoding = (request, batches)
        return summary

    def append(self, request: bytes, point_count: int, arrival_ns: int) -> None:
        validated_request, batches = self._last_decoding
        self._last_decoding = (b"", None)
        start = self.queue.end
        self.queue.append(request, point_count, arrival_ns)
        if self._decoded_point_count >= _MAX_DECODED_POINTS:
            return
        if validated_request is not request:
            batches = self._decode_known(request, point_count)
        if batches:
            record = QueueRecord(request, point_count, arrival_ns, self.queue.end)
            self._decoded_requests[start.offset] = self._build_request(record, start, batches)

    def _decode_known(self, request: bytes, point_count: int) -> Sequence[Batch] | None:
        """Decode a validated `request` ahead of the pipeline, which is quick only for known metrics."""
        batches = self.decoder.decode_known(request) if self._is_metrics else None
        # If `point_count` omits points without a timestamp, the pipeline must decode them to count them.
        return batches if batches and sum(map(len, batches)) <= point_count else None

    def _build_request(
        self, record: QueueRecord, start: QueuePosition, batches: Sequence[Batch] | None
    ) -> QueuedRequest:
        if not batches:
            return QueuedRequest(record, start)
        point_count = _estimate_point_count(record, batches, is_metrics=self._is_metrics)
        self._decoded_point_count += point_count
        return QueuedRequest(record._replace(body=b""), start, batches, point_count)

    def get_queued_point_count(self) -> int:
        window_point_count = sum(request.record.point_count for request in self._reorder_window)
        return self.queue.point_count + window_point_count - sum(self._records_to_skip.values())

    def find_overload_reason(self) -> str | None:
        """Return why new requests must be refused, or None if the queue has capacity."""
        if self._context.checkpoint_store.is_disk_full:
            return "the disk that contains the state directory is full"
        if self.queue.is_full:
            return "the ingest queue is full, because a backend or Slurm is slow or unavailable"
        return None

    def get_diagnostics(self) -> Iterator[Diagnostic]:
        if overload_reason := self.find_overload_reason():
            yield Diagnostic("problem", self.name, f"New requests are refused: {overload_reason}.")

    def _read_next_request(self) -> QueuedRequest | None:
        if decoded_request := self._decoded_requests.pop(self.queue.head.offset, None):
            return decoded_request
        record = self._peek_record(self.queue.end)
        # Corruption can make the head skip decoded requests, whose points are then counted as lost.
        for offset in list(takewhile(self.queue.head.offset.__ge__, self._decoded_requests)):
            self._decoded_point_count -= self._decoded_requests.pop(offset).decoded_point_count
        if record is None:
            return None
        is_skipped = self.queue.head.offset in self._records_to_skip
        batches = None if is_skipped else self._decode_known(record.body, record.point_count)
        return self._build_request(record, self.queue.head, batches)

    def _fill_window(self) -> None:
        window = self._reorder_window
        while (
            len(window) < _MAX_WINDOW_RECORDS
            and self._window_bytes < _MAX_WINDOW_BYTES
            and self.queue.head < self.queue.end
            and (request := self._read_next_request())
        ):
            self.queue.head = request.record.end
            if self._records_to_skip.pop(request.start.offset, None) is None:
                window.append(request)
                self._window_bytes += request.size_bytes
        self._oldest_arrival_ns = window[0].record.arrival_ns if window else 0

    def get_oldest_arrival_ns(self) -> int:
        """Return the arrival time of the oldest unprocessed request, or 0 if the queue is empty."""
        self._fill_window()
        return self._oldest_arrival_ns

    def _find_newest_time_ns(self, request: QueuedRequest, limit_ns: int) -> int:
        """Return the newest timestamp that is at most `limit_ns`, or 0 if there is none."""
        batches = request.batches
        if batches is None:
            try:
                return self._codec.get_newest_time_ns(request.record.body, limit_ns)
            except MalformedError:
                # `decode_known` does not validate a field that decoding discards.
                batches = list(self.decoder.decode(request.record.body))
        timestamps_ns = (time_ns for batch in batches for time_ns in batch.distinct_timestamps_ns)
        return max(filter(limit_ns.__ge__, timestamps_ns), default=0)

    def get_newest_time_ns(self, request: QueuedRequest) -> int:
        if not request.newest_time_ns:
            request.newest_time_ns = self._find_newest_time_ns(request, 2**64)
        return request.newest_time_ns

    def _get_sort_time_ns(self, request: QueuedRequest) -> int:
        if request.sort_time_ns is None:
            limit_ns = self._context.clock.correct_timestamp(request.record.arrival_ns) + _CLOCK_TOLERANCE_NS
            sort_time_ns = self.get_newest_time_ns(request)
            if sort_time_ns > limit_ns:
                # A sample with a future timestamp must not delay the other samples in its request.
                sort_time_ns = self._find_newest_time_ns(request, limit_ns) or limit_ns
            request.sort_time_ns = sort_time_ns
        return request.sort_time_ns

    def get_next_request(self) -> QueuedRequest | None:
        """Return the request to process next. It stays in the queue until `finish_request` is called."""
        self._fill_window()
        window = self._reorder_window
        if len(window) > 1 and self._is_metrics and len(self._finished_records) < _MAX_OUT_OF_ORDER_RECORDS:
            return min(window, key=self._get_sort_time_ns)
        return window[0] if window else None

    def finish_request(self, request: QueuedRequest) -> None:
        if request is not self._reorder_window[0]:
            self._finished_records[request.start.offset] = request.record.point_count
        self._reorder_window.remove(request)
        self._window_bytes -= request.size_bytes
        self._decoded_point_count -= request.decoded_point_count
        head_offset = self._get_unprocessed_head().offset
        obsolete_offsets = [offset for offset in self._finished_records if offset < head_offset]
        for offset in obsolete_offsets:
            del self._finished_records[offset]

    def _get_unprocessed_head(self) -> QueuePosition:
        return self._reorder_window[0].start if self._reorder_window else self.queue.head

    def prepare_checkpoint(self) -> None:
        self._stage_positions(self._get_unprocessed_head())

    def on_checkpoint_committed(self) -> None:
        assert self.checkpointed_positions
        head, _ = self.checkpointed_positions
        self.queue.release_records(head)


class FanoutConsumer:
    """A RequestConsumer that appends each request to the ingest queues of several pipelines of one signal."""

    def __init__(self, ingest_queues: Sequence[IngestQueue], context: Context) -> None:
        self._ingest_queues = ingest_queues
        self._context = context

    def check_capacity(self) -> None:
        for queue in self._ingest_queues:
            if overload_reason := queue.find_overload_reason():
                raise OverloadedError(overload_reason)

    def validate_request(self, request: bytes) -> RequestSummary:
        return self._ingest_queues[0].validate_request(request)

    def enqueue_request(self, request: bytes, point_count: int, *, is_continuation: bool = False) -> None:
        if not is_continuation:
            self.check_capacity()
        arrival_ns = self._context.clock.read_ns()
        for queue in self._ingest_queues:
            try:
                queue.append(request, point_count, arrival_ns)
            except OSError as error:
                raise OverloadedError(f"cannot write to the state directory: {error.strerror}") from None
            self._context.increment_counter("accepted_points_total", point_count)
