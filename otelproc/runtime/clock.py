"""The service's clock, which is synchronized to the clock of the Slurm controller.

Job times come from the controller, so arrival times, poll times and the timestamps of generated series must
use its clock too. The time is CLOCK_BOOTTIME plus an offset. The offset tracks the system clock while the
controller agrees with it, and ignores a step of the system clock that the controller does not confirm.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from otelproc.runtime.units import NS_PER_SECOND

_TOLERANCE_NS = NS_PER_SECOND // 10
_MAX_SLEW_NS = NS_PER_SECOND // 2
"""A larger change of the system clock's offset between two reads is treated as a step."""
_UNCONFIRMED_STEP_DELAY_NS = 60 * NS_PER_SECOND
"""Without a reference clock, a step of the system clock is accepted after this delay."""
_VERIFICATION_TIMEOUT_SECONDS = 5


def read_uptime_ns() -> int:
    """Read CLOCK_BOOTTIME, which unlike CLOCK_MONOTONIC advances while the machine is suspended."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


class ReferenceTime(NamedTuple):
    """The controller's clock read `seconds` at some uptime between `requested_ns` and `received_ns`."""

    seconds: int
    requested_ns: int
    received_ns: int

    @property
    def offset_range_ns(self) -> tuple[int, int]:
        """The minimum and maximum possible offset of the controller's clock from the uptime."""
        min_offset_ns = self.seconds * NS_PER_SECOND - self.received_ns
        max_offset_ns = (self.seconds + 1) * NS_PER_SECOND - self.requested_ns
        return min_offset_ns, max_offset_ns

    def is_offset_in_range(self, offset_ns: int) -> bool:
        min_offset_ns, max_offset_ns = self.offset_range_ns
        return min_offset_ns - _TOLERANCE_NS <= offset_ns <= max_offset_ns + _TOLERANCE_NS

    def is_consistent_with(self, previous: ReferenceTime) -> bool:
        """Return whether both readings come from one running clock, and not from a cached response."""
        min_offsets_ns, max_offsets_ns = zip(self.offset_range_ns, previous.offset_range_ns, strict=True)
        ranges_overlap = max(min_offsets_ns) <= min(max_offsets_ns) + _TOLERANCE_NS
        return self.seconds > previous.seconds and ranges_overlap


class Clock:
    def __init__(
        self,
        read_system_ns: Callable[[], int] = time.time_ns,
        read_uptime_ns: Callable[[], int] = read_uptime_ns,
    ) -> None:
        self._read_system_ns = read_system_ns
        self.read_uptime_ns = read_uptime_ns
        self._offset_ns = self._read_system_offset_ns()
        self._tracks_system_clock = True
        self._step_uptime_ns: int | None = None
        """The uptime at which a pending step of the system clock was first detected."""
        self._previous_reference: ReferenceTime | None = None
        self._is_synchronized = False
        self._forward_correction_ns = 0
        self._forward_correction_cutoff_ns = 0
        """Timestamps up to this value were read before the last forward correction, and need it added."""
        self._last_correction_time_ns = self.read_ns()
        self._verified = asyncio.Event()
        self._verified.set()
        self.has_reference = False
        """True if a component synchronizes this clock to a Slurm controller."""

    def _read_system_offset_ns(self) -> int:
        return self._read_system_ns() - self.read_uptime_ns()

    def read_ns(self) -> int:
        """Return the current time in nanoseconds since the Unix epoch."""
        system_ns = self._read_system_ns()
        uptime_ns = self.read_uptime_ns()
        system_offset_ns = system_ns - uptime_ns
        is_step = abs(system_offset_ns - self._offset_ns) > _MAX_SLEW_NS
        if self._tracks_system_clock and (not is_step or self._should_accept_step(uptime_ns)):
            self._offset_ns = system_offset_ns
            self._step_uptime_ns = None
        return uptime_ns + self._offset_ns

    def _should_accept_step(self, uptime_ns: int) -> bool:
        if self._step_uptime_ns is None:
            self._step_uptime_ns = uptime_ns
        return not self._is_synchronized and uptime_ns - self._step_uptime_ns >= _UNCONFIRMED_STEP_DELAY_NS

    @property
    def system_error_seconds(self) -> float:
        """The amount by which the system clock is ahead of this clock."""
        return (self._read_system_offset_ns() - self._offset_ns) / NS_PER_SECOND

    def sync_to_reference(self, reference: ReferenceTime) -> bool:
        """Adjust the offset to `reference`.

        Return False if this clock disagreed with `reference`, which invalidates the times read before.
        """
        previous_reference = self._previous_reference
        self._previous_reference = reference
        old_offset_ns = self._offset_ns
        system_offset_ns = self._read_system_offset_ns()
        if reference.is_offset_in_range(system_offset_ns):
            self._offset_ns = system_offset_ns
            self._tracks_system_clock = True
        elif reference.is_offset_in_range(old_offset_ns):
            self._tracks_system_clock = False
        elif previous_reference and reference.is_consistent_with(previous_reference):
            # The controller reports whole seconds. The midpoint of the range halves the worst-case error.
            self._offset_ns = sum(reference.offset_range_ns) // 2
            self._tracks_system_clock = False
        else:
            return False
        self._is_synchronized = True
        correction_ns = self._offset_ns - old_offset_ns
        if abs(correction_ns) <= _MAX_SLEW_NS:
            return True
        if correction_ns > 0:
            self._forward_correction_cutoff_ns = self.read_uptime_ns() + old_offset_ns
            self._forward_correction_ns = correction_ns
        self._last_correction_time_ns = self.read_ns()
        return False

    def correct_timestamp(self, timestamp_ns: int) -> int:
        """Adjust `timestamp_ns`, which was read from this clock, for a correction made since then.

        A timestamp that is now in the future is replaced by the time of the last correction.
        """
        if timestamp_ns <= self._forward_correction_cutoff_ns:
            timestamp_ns += self._forward_correction_ns
        now_ns = self.read_ns()
        if timestamp_ns <= now_ns + _MAX_SLEW_NS:
            return timestamp_ns
        return min(self._last_correction_time_ns, now_ns)

    def require_verification(self) -> None:
        """Make `is_verified` false until `mark_verified` is called."""
        self.has_reference = True
        self._verified.clear()

    def mark_verified(self) -> None:
        self._verified.set()

    @property
    def is_verified(self) -> bool:
        return self._verified.is_set()

    async def wait_until_verified(self) -> None:
        """Wait until `is_verified` is true. The timeout is short because a skipped collection is lost."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._verified.wait(), _VERIFICATION_TIMEOUT_SECONDS)
