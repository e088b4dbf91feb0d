"""Compare the service's clock with the controller's."""

import asyncio
from collections.abc import Awaitable, Callable

from otelproc.runtime.clock import Clock, ReferenceTime
from otelproc.runtime.logs import log
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.model import JobSourceError

_RETRY_PERIOD_NS = 60 * NS_PER_SECOND
_CONFIRMATION_DELAY_SECONDS = 1.1
"""The controller reports whole seconds, so a second reading must be this much later to differ."""
_STEP_THRESHOLD_SECONDS = 0.5
_WARNING_THRESHOLD_SECONDS = 1.0


class ClockSynchronizer:
    def __init__(self, clock: Clock, fetch_time: Callable[[], Awaitable[int]], period_ns: int) -> None:
        """`fetch_time` returns the controller's time in seconds, or raises JobSourceError."""
        self._clock = clock
        self._fetch_time = fetch_time
        self._period_ns = period_ns
        self._due_uptime_ns = 0
        self._checked_error_seconds = 0.0

    async def synchronize_if_due(self) -> bool:
        """Return True if the clock was corrected, which invalidates the times that were read before."""
        clock = self._clock
        error_change_seconds = abs(clock.system_error_seconds - self._checked_error_seconds)
        has_system_clock_stepped = error_change_seconds > _STEP_THRESHOLD_SECONDS
        if clock.read_uptime_ns() < self._due_uptime_ns and not has_system_clock_stepped:
            return False
        previous_offset_ns = clock.read_ns() - clock.read_uptime_ns()
        delay_ns = self._period_ns
        try:
            if not await self._compare_clocks():
                await asyncio.sleep(_CONFIRMATION_DELAY_SECONDS)
                await self._compare_clocks()
        except JobSourceError as error:
            log.warning("cannot read the controller's clock; using this host's clock", error=str(error))
            delay_ns = min(delay_ns, _RETRY_PERIOD_NS)
        self._due_uptime_ns = clock.read_uptime_ns() + delay_ns
        self._checked_error_seconds = clock.system_error_seconds
        if abs(self._checked_error_seconds) > _WARNING_THRESHOLD_SECONDS:
            log.warning(
                "this host's clock differs from the controller's; using the controller's clock",
                seconds=round(self._checked_error_seconds),
            )
        offset_ns = clock.read_ns() - clock.read_uptime_ns()
        return abs(offset_ns - previous_offset_ns) > _STEP_THRESHOLD_SECONDS * NS_PER_SECOND

    async def _compare_clocks(self) -> bool:
        requested_ns = self._clock.read_uptime_ns()
        controller_seconds = await self._fetch_time()
        received_ns = self._clock.read_uptime_ns()
        return self._clock.sync_to_reference(ReferenceTime(controller_seconds, requested_ns, received_ns))
