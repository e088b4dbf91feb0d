"""A pipeline reads requests from its ingest queue, and passes them through processors to exporters."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from otelproc.component import Context, DerivingProcessor, DirectExporter, Exporter, Processor
from otelproc.otlp.loops import LoopFilter
from otelproc.pdata.batch import Batch, TimedBatch
from otelproc.pdata.protobuf import TooLargeError
from otelproc.pdata.stale_markers import LabelVersion, StaleMarkerTracker
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.service.ingest_queue import IngestQueue, QueuedRequest
from otelproc.service.renames import INGEST_QUEUE_ID
from otelproc.service.sending_queue import SendingQueue
from otelproc.storage.map_names import MapName

_EVICTION_INTERVAL_NS = 300 * NS_PER_SECOND
_YIELD_INTERVAL_SECONDS = 0.1
"""How long a large request is processed before the pipeline yields the event loop."""
_YIELD_DURATION_SECONDS = 0.002
"""An HTTP exchange needs several iterations of the event loop, and a sleep of 0 would allow only one."""
_MAX_GROUP_COST = 20_000
"""The work of one group, in points of known series. It amortizes array operations, and takes under 0.1 s."""
_COST_PER_TIMESTAMP = 200
_NEW_SERIES_COST_FACTOR = 10


def _estimate_cost(batch: Batch) -> int:
    point_count = batch.get_bodies().format.weighted_point_count
    cost = max(point_count, _COST_PER_TIMESTAMP * len(batch.distinct_timestamps_ns))
    return cost if batch.series_set.cache else cost * _NEW_SERIES_COST_FACTOR


class DirectExporterAdapter:
    """Gives an exporter without a queue the interface of SendingQueue that a pipeline uses."""

    has_capacity = True

    def __init__(self, exporter: DirectExporter, context: Context) -> None:
        self.exporter: Exporter = exporter
        self._export_batch = exporter.export_batch
        self._context = context

    def export_batch(self, batch: Batch, arrival_ns: int) -> None:
        sent_point_count = self._export_batch(batch, arrival_ns)
        self._context.increment_counter("sent_points_total", sent_point_count)


class Pipeline:
    def __init__(
        self,
        ingest_queue: IngestQueue,
        processors: Sequence[Processor],
        sinks: Sequence[SendingQueue | DirectExporterAdapter],
        context: Context,
    ) -> None:
        self.ingest_queue = ingest_queue
        self._processors = processors
        self._sinks = sinks
        self._context = context
        self._decoder = ingest_queue.decoder
        self._clock = context.clock
        self._last_eviction_ns = self._clock.read_ns()
        self.log_pipelines: list[Pipeline] = []
        """The pipelines to which this pipeline's processors emit log records."""
        storage_context = Context(context.resources, INGEST_QUEUE_ID, context.storage_scope)
        label_versions = storage_context.open_persistent_map(
            MapName.LABEL_VERSIONS, bytes, list[LabelVersion]
        )
        self._stale_marker_tracker = (
            StaleMarkerTracker(label_versions) if context.signal == "metrics" else None
        )
        self._group: list[TimedBatch] = []
        """The decoded batches that the processors receive next. It is empty at every checkpoint."""
        self._group_cost = 0
        self._loop_filter = LoopFilter({sink.exporter.loop_marker for sink in sinks} - {""})

    def _has_capacity(self) -> bool:
        if not all(sink.has_capacity for sink in self._sinks):
            return False
        return all(pipeline._has_capacity() for pipeline in self.log_pipelines)

    async def process_requests(self, deadline_seconds: float) -> bool:
        """Process complete requests until the monotonic clock reaches `deadline_seconds`.

        Return True if the deadline was reached, in which case more requests may be ready.
        """
        next_yield_seconds = time.monotonic() + _YIELD_INTERVAL_SECONDS
        has_reached_deadline = False
        while not has_reached_deadline and (request := self._get_ready_request()):
            record = request.record
            arrival_ns = self._clock.correct_timestamp(record.arrival_ns)
            for batch in request.batches or self._decode_request(record.body, record.point_count):
                if not self._add_to_group(batch, arrival_ns):
                    continue
                now_seconds = time.monotonic()
                has_reached_deadline = now_seconds >= deadline_seconds
                if now_seconds >= next_yield_seconds:
                    await asyncio.sleep(_YIELD_DURATION_SECONDS)
                    next_yield_seconds = time.monotonic() + _YIELD_INTERVAL_SECONDS
            self.ingest_queue.finish_request(request)
            # Decoding can be slow without filling a group, for example if the resources have no points.
            if not request.batches and time.monotonic() >= max(deadline_seconds, next_yield_seconds):
                has_reached_deadline = True
        self._process_group()
        return has_reached_deadline

    def _get_ready_request(self) -> QueuedRequest | None:
        request = self.ingest_queue.get_next_request()
        if request is None or not self._has_capacity():
            return None
        get_newest_time_ns = partial(self.ingest_queue.get_newest_time_ns, request)
        arrival_ns = self._clock.correct_timestamp(request.record.arrival_ns)
        is_ready = all(processor.is_ready(arrival_ns, get_newest_time_ns) for processor in self._processors)
        return request if is_ready else None

    def consume_request(self, request: bytes, point_count: int, arrival_ns: int) -> None:
        """Process a request that bypasses the ingest queue, without yielding the event loop."""
        for batch in self._decode_request(request, point_count):
            self._add_to_group(batch, arrival_ns)
        self._process_group()

    def consume_internal_logs(self) -> None:
        """Process emitted log records, so that they are checkpointed with the state that produced them."""
        emitted_requests = self._context.resources.internal_logs.get(self._context.storage_scope, [])
        pending_requests = emitted_requests.copy()
        emitted_requests.clear()
        for request in pending_requests:
            self.consume_request(request.body, request.point_count, self._clock.read_ns())

    def _decode_request(self, request: bytes, point_count: int) -> Iterator[Batch]:
        """Yield the batches of `request`. If decoding fails, count the remaining points as dropped."""
        decoded_count = 0
        try:
            for batch in self._decoder.decode(request):
                decoded_count += len(batch)
                yield batch
        except TooLargeError as error:
            self._context.log.error("dropped the remainder of a request over a limit", error=str(error))
            self._context.record_dropped_points(max(0, point_count - decoded_count), "over_limit")
        except Exception:
            self._report_internal_error(max(0, point_count - decoded_count))
        # The receiver counts timestamps, so `point_count` excludes the points that have none.
        if decoded_count > point_count:
            self._context.increment_counter("accepted_points_total", decoded_count - point_count)

    def _add_to_group(self, batch: Batch, arrival_ns: int) -> bool:
        """Append `batch` to the group, and process the group if it is full. Return True if it was."""
        self._group_cost += _estimate_cost(batch)
        filtered_batch = self._loop_filter.remove_marked(batch)
        if filtered_batch:
            self._group.append((filtered_batch, arrival_ns))
        if filtered_batch is not batch:
            self._context.log.error(
                "dropped points that this pipeline had already exported; run `otelproc doctor`"
            )
            self._context.record_dropped_points(len(batch) - len(filtered_batch), "loop")
        if self._group_cost < _MAX_GROUP_COST:
            return False
        self._process_group()
        return True

    def _process_group(self) -> None:
        group = self._group
        self._group = []
        self._group_cost = 0
        self._forward_batches(group, 0)

    def _forward_batches(self, batches: list[TimedBatch], first_index: int) -> None:
        """Pass `batches` through the processors from `first_index` onward, and export the result."""
        if not batches:
            return
        for processor in self._processors[first_index:]:
            if isinstance(processor, DerivingProcessor):
                inputs = [(batch.unedited_batch or batch, arrival_ns) for batch, arrival_ns in batches]
                batches = batches + self._derive_batches(processor, inputs)
            else:
                batches = self._transform_batches(processor, batches)
        for batch, arrival_ns in batches:
            self._export_batch(batch, arrival_ns)

    def _derive_batches(self, processor: DerivingProcessor, batches: list[TimedBatch]) -> list[TimedBatch]:
        try:
            return list(processor.derive_batches(batches))
        except Exception:
            self._report_internal_error(0)
        if len(batches) == 1:
            return []
        return [output for entry in batches for output in self._derive_batches(processor, [entry])]

    def _transform_batches(self, processor: Processor, batches: list[TimedBatch]) -> list[TimedBatch]:
        outputs: list[TimedBatch] = []
        for batch, arrival_ns in processor.prepare_batches(batches):
            try:
                outputs += [(output, arrival_ns) for output in processor.process_batch(batch, arrival_ns)]
            except Exception:
                # If the exception propagated, a request that always raises would block the pipeline forever.
                if processor.forwards_on_error:
                    outputs.append((batch, arrival_ns))
                self._report_internal_error(0 if processor.forwards_on_error else len(batch))
        return outputs

    def _export_batch(self, batch: Batch, arrival_ns: int) -> None:
        marker_batches = []
        try:
            if self._stale_marker_tracker:
                marker_batches = self._stale_marker_tracker.find_ended_series(batch, arrival_ns)
            if marker_batches:
                self._context.record_added_points(sum(map(len, marker_batches)))
        except Exception:
            self._report_internal_error(0)
        for sink in self._sinks:
            for output_batch in (batch, *marker_batches):
                try:
                    sink.export_batch(output_batch, arrival_ns)
                except Exception:
                    self._report_internal_error(len(output_batch))

    def _report_internal_error(self, dropped_count: int) -> None:
        self._context.log.exception(
            "internal error while processing points; please report this bug", dropped_points=dropped_count
        )
        self._context.increment_counter("internal_errors_total")
        self._context.resources.losses.record_loss(
            self._context.id, "processing steps failed", "internal_error", 1
        )
        if dropped_count:
            self._context.record_dropped_points(dropped_count, "internal_error")

    @contextmanager
    def _handle_internal_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._report_internal_error(0)

    def run_due_timers(self) -> None:
        """Run timers up to the arrival time of the oldest unprocessed request, or else the current time."""
        # An unverified clock may be ahead. Its timestamps would make all later points out of order.
        if not self._clock.is_verified:
            return
        if oldest_arrival_ns := self.ingest_queue.get_oldest_arrival_ns():
            self.run_timers(self._clock.correct_timestamp(oldest_arrival_ns))
        else:
            self.run_timers(self._clock.read_ns())

    def run_timers(self, now_ns: int) -> None:
        """Run the components' timers. Every request received before `now_ns` must have been processed."""
        if self._has_capacity():
            for index, processor in enumerate(self._processors):
                with self._handle_internal_errors():
                    self._forward_batches(
                        [(batch, now_ns) for batch in processor.run_timers(now_ns)], index + 1
                    )
        for sink in self._sinks:
            with self._handle_internal_errors():
                sink.exporter.run_timers(now_ns)
        if abs(now_ns - self._last_eviction_ns) > _EVICTION_INTERVAL_NS:
            self._last_eviction_ns = now_ns
            self._decoder.evict_idle()
            if self._stale_marker_tracker:
                self._stale_marker_tracker.evict_idle(now_ns)
