"""Functions that the receivers share: periodic scheduling, and submission to the ingest queues."""

import asyncio
import time
from collections.abc import AsyncIterator

from otelproc.component import Context, OverloadedError, Payload
from otelproc.otlp import splitter
from otelproc.pdata.protobuf import TooLargeError
from otelproc.runtime.clock import Clock


async def iter_ticks(
    clock: Clock, interval_seconds: float, initial_delay_seconds: float = 0
) -> AsyncIterator[int]:
    """Yield the time in nanoseconds, rounded down to a millisecond, once per `interval_seconds`.

    Ticks that are missed because the caller was busy are skipped.
    """
    await clock.wait_until_verified()
    next_tick_seconds = time.monotonic() + initial_delay_seconds
    while True:
        await asyncio.sleep(next_tick_seconds - time.monotonic())
        yield clock.read_ns() // 1_000_000 * 1_000_000
        missed_tick_count = max(0, time.monotonic() - next_tick_seconds) // interval_seconds
        next_tick_seconds += interval_seconds * (1 + missed_tick_count)


async def store_request(context: Context, signal_name: str, request: bytes) -> None:
    """Validate `request` and enqueue it. A large request is split, so that each part is quick to process."""
    consumer = context.consumers[signal_name]
    summary = consumer.validate_request(request)
    if not splitter.is_too_large(request, summary):
        consumer.enqueue_request(request, summary.point_count)
        return
    async with context.resources.large_input_lock:
        subrequests = await asyncio.to_thread(splitter.split_request, request, signal_name)
    consumer.check_capacity()
    for subrequest in subrequests:
        consumer.enqueue_request(*subrequest, is_continuation=True)


def _record_dropped_collection(context: Context, reason: str, error: Exception) -> None:
    context.increment_counter("refused_requests_total", reason=reason)
    # An OTLP sender retries after "overloaded", so `doctor` treats that as harmless. Here the data is lost.
    loss_reason = "inbox_full" if reason == "overloaded" else reason
    context.resources.losses.record_loss(context.id, "collections were lost", loss_reason, 1)
    context.log.warning("dropped a collection that could not be enqueued", error=str(error))


async def submit_payload(context: Context, payload: Payload) -> None:
    """Enqueue metrics that a receiver has collected. If they are refused, count and log the loss."""
    try:
        if payload.point_count > splitter.MAX_PART_TIMESTAMPS:
            await store_request(context, "metrics", payload.body)
        elif payload.point_count:
            context.consumers["metrics"].enqueue_request(*payload)
    except OverloadedError as error:
        _record_dropped_collection(context, "overloaded", error)
    except TooLargeError as error:
        _record_dropped_collection(context, "too_large", error)
