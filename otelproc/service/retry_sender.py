"""The retry loop of all queued exporters: send a request until it succeeds or fails permanently.

A request with invalid points is split repeatedly, so that its valid points are delivered. An error is called
ambiguous if it can mean either a backend failure or invalid data (`RetryableError.may_be_data_error`).
"""

import asyncio
import random
import time
from collections import deque
from collections.abc import Callable, Sequence

from otelproc.component import (
    Context,
    PermanentError,
    QueuedExporter,
    RetryableError,
    RetryConfig,
    SplittableError,
)
from otelproc.otlp.encoder import Payload

MAX_EXTRA_REQUESTS = 512
"""The maximum number of requests that splitting one payload may create."""
_MAX_EXTRA_REQUESTS_WITHOUT_SUCCESS = 32
"""This limit replaces MAX_EXTRA_REQUESTS while the backend appears to refuse every request."""
_MAX_RETRY_AFTER_SECONDS = 3600
_MAX_AMBIGUOUS_ATTEMPTS = 10
"""A request is split after this many ambiguous errors, which takes about a minute with default intervals."""


class _AmbiguousError(Exception):
    """The attempts that are allowed for an ambiguous error are exhausted."""


class RetrySender:
    def __init__(
        self,
        exporter: QueuedExporter,
        config: RetryConfig,
        context: Context,
        store_refused_request: Callable[[Payload], None],
    ) -> None:
        self._exporter = exporter
        self._config = config
        self._context = context
        self._store_refused_request = store_refused_request
        self.resolved_point_count = 0
        """The number of points in the current payload that are already counted as sent or dropped."""
        self.retry_reason: str | None = None
        """The error for which the current request is being retried."""
        self.last_drop_reason: str | None = None
        """The last error that caused points to be dropped."""
        self.has_sent = False
        self.is_backing_off = False
        """True during the delay between two attempts."""
        self._first_attempt: asyncio.Future[None] | None = None
        self._was_last_payload_fully_refused = False

    async def send_payload(self, payload: Payload, first_attempt: asyncio.Future[None] | None = None) -> None:
        """Return when every point of `payload` has been counted as sent or dropped.

        `first_attempt` is a call of the exporter's `send` for `payload` that has already been started.
        """
        self._first_attempt = first_attempt
        start_seconds = time.monotonic()
        while not await self._send_with_splitting(payload, start_seconds):
            pass
        self.resolved_point_count = 0

    async def _send_with_splitting(self, payload: Payload, start_seconds: float) -> bool:
        """Return False, with no points resolved, if every fragment failed with an ambiguous error."""
        # Splitting is breadth-first, so that the refused fragments are as small as the request limit allows.
        pending_fragments = deque([payload])
        ambiguous_failures: list[tuple[Payload, Exception]] = []
        extra_request_count = 0
        has_success = False
        has_ambiguous_error = False
        has_retried_ambiguous = False
        while pending_fragments:
            fragment = pending_fragments.popleft()
            max_ambiguous_attempts = 1 if has_ambiguous_error else _MAX_AMBIGUOUS_ATTEMPTS
            try:
                await self._send_with_retries(fragment, start_seconds, max_ambiguous_attempts)
                self._record_result(fragment.point_count)
                has_success = True
                self.has_sent = True
            except (SplittableError, _AmbiguousError) as error:
                is_ambiguous = isinstance(error, _AmbiguousError)
                has_ambiguous_error |= is_ambiguous
                request_limit = MAX_EXTRA_REQUESTS
                if not has_success and (self._was_last_payload_fully_refused or has_ambiguous_error):
                    request_limit = _MAX_EXTRA_REQUESTS_WITHOUT_SUCCESS
                if extra_request_count < request_limit and (halves := self._split_fragment(fragment)):
                    pending_fragments += halves
                    extra_request_count += len(halves)
                elif is_ambiguous:
                    ambiguous_failures.append((fragment, error))
                else:
                    self._record_refusal(fragment, fragment.point_count, "refused", error)
            except PermanentError as error:
                self._record_permanent_error(fragment, error)
            except RetryableError as error:
                self._record_result(fragment.point_count, fragment.point_count, "retries_ended", error)
            if not pending_fragments and has_success and not has_retried_ambiguous:
                # The backend may have recovered after these fragments failed, so they are retried once.
                pending_fragments += (failed_fragment for failed_fragment, _ in ambiguous_failures)
                ambiguous_failures = []
                has_retried_ambiguous = True
        if ambiguous_failures and not self.resolved_point_count:
            return False
        # Other points of the payload were resolved, so the data of these fragments caused their errors.
        for fragment, last_error in ambiguous_failures:
            self._record_refusal(fragment, fragment.point_count, "refused", last_error)
        self._was_last_payload_fully_refused = (
            not has_success and extra_request_count >= _MAX_EXTRA_REQUESTS_WITHOUT_SUCCESS
        )
        self.retry_reason = None
        return True

    def _split_fragment(self, fragment: Payload) -> Sequence[Payload]:
        """Return the halves of `fragment`, or an empty sequence if it cannot be split."""
        if fragment.point_count <= 1:
            return ()
        halves = self._exporter.split_payload(fragment)
        return halves if len(halves) > 1 else ()

    def _record_permanent_error(self, payload: Payload, error: PermanentError) -> None:
        refused_count = payload.point_count
        if error.refused_point_count is not None:
            refused_count = min(max(error.refused_point_count, 0), payload.point_count)
        self._record_refusal(payload, refused_count, "rejected", error, may_resend=error.may_resend)

    def _record_refusal(
        self, payload: Payload, refused_count: int, reason: str, error: Exception, *, may_resend: bool = True
    ) -> None:
        if refused_count and may_resend:
            self._store_refused_request(payload)
        else:
            self._context.resources.losses.record_loss(
                self._context.id, "points were dropped", "partial_success", refused_count
            )
        self._record_result(payload.point_count, refused_count, reason, error)

    def _record_result(
        self, point_count: int, dropped_count: int = 0, reason: str = "", error: Exception | None = None
    ) -> None:
        self.resolved_point_count += point_count
        self._context.increment_counter("sent_points_total", point_count - dropped_count)
        if dropped_count:
            self.last_drop_reason = str(error)
            self._context.record_dropped_points(dropped_count, reason)
            self._context.log.error("the backend refused points", points=dropped_count, error=str(error))
        elif error:
            self._context.log.warning("the backend accepted a request with a warning", error=str(error))

    async def _send_with_retries(
        self, payload: Payload, start_seconds: float, max_ambiguous_attempts: int
    ) -> None:
        """Send `payload` with exponential backoff. Raise RetryableError when retries are exhausted."""
        config = self._config
        backoff_seconds = min(config.initial_interval, config.max_interval)
        ambiguous_error_count = 0
        while True:
            has_failed_earlier = self._first_attempt is not None and self._first_attempt.done()
            attempt = self._first_attempt or self._exporter.send(payload)
            self._first_attempt = None
            try:
                await attempt
            except RetryableError as error:
                self._context.increment_counter("failed_sends_total")
                elapsed_seconds = time.monotonic() - start_seconds
                if not config.enabled or 0 < config.max_elapsed_time < elapsed_seconds:
                    raise
                if has_failed_earlier and not error.retry_after_seconds:
                    continue  # The backend has since answered an earlier request, so no backoff is needed.
                self.retry_reason = str(error)
                self._context.log.warning("cannot send; the data stays queued", error=self.retry_reason)
                if error.may_be_data_error:
                    ambiguous_error_count += 1
                if ambiguous_error_count >= max_ambiguous_attempts:
                    raise _AmbiguousError(self.retry_reason) from None
                jitter_factor = 1 + config.randomization_factor * random.uniform(-1, 1)
                retry_after_seconds = min(error.retry_after_seconds or 0, _MAX_RETRY_AFTER_SECONDS)
                self.is_backing_off = True
                await asyncio.sleep(max(backoff_seconds * jitter_factor, retry_after_seconds))
                self.is_backing_off = False
                backoff_seconds = min(backoff_seconds * config.multiplier, config.max_interval)
            else:
                if self.retry_reason:
                    self._context.log.info("the backend accepts requests again")
                self.retry_reason = None
                return
