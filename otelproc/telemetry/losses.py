"""Track recent data loss, so that `otelproc doctor` can report it."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from otelproc.telemetry.diagnostic import Diagnostic

_WINDOW_SECONDS = 3600
_IGNORED_REASONS = ("filtered", "superseded_marker", "refused", "rejected")
"""The first two are intentional. The sending queue reports the last two while it stores the requests."""
_WARNING_REASONS = ("not_newer", "overloaded")
"""These usually involve a retry by the sender, which loses no data."""
_ADVICE_BY_REASON = {
    "loop": (
        "A Collector sends this pipeline's output back to it. Receive otelproc's output "
        "in another pipeline of that Collector."
    ),
    "forbidden": "Add the sender's user to `allowed_users`, or set `auth`.",
    "in_future": "Check the sender's clock.",
    "unreadable": "If the sender uses zstd or snappy over gRPC, set `compression: gzip` in the sender.",
}
_DEFAULT_ADVICE = "See the log for the cause."


class _LossTotal(NamedTuple):
    loss_count: int
    """The total since the last interval of `_WINDOW_SECONDS` without a loss."""
    last_loss_seconds: float
    """The time of the last loss, from the monotonic clock."""


class RecentLosses:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, str, str], _LossTotal] = {}

    def record_loss(self, component_id: str, description: str, reason: str, count: int) -> None:
        """Record a loss. `description` follows `count` in the message, as in "8 points were dropped"."""
        if not count or reason in _IGNORED_REASONS:
            return
        now_seconds = time.monotonic()
        key = (component_id, description, reason)
        previous_total = self._totals.get(key)
        if previous_total and now_seconds - previous_total.last_loss_seconds < _WINDOW_SECONDS:
            count += previous_total.loss_count
        self._totals[key] = _LossTotal(count, now_seconds)

    def iter_diagnostics(self) -> Iterator[Diagnostic]:
        for (component_id, description, reason), total in self._totals.items():
            age_seconds = time.monotonic() - total.last_loss_seconds
            if age_seconds >= _WINDOW_SECONDS:
                continue
            advice = _ADVICE_BY_REASON.get(reason, _DEFAULT_ADVICE)
            summary = f"{total.loss_count:,} {description} ({reason}), most recently {age_seconds:.0f} s ago."
            yield Diagnostic(
                "warning" if reason in _WARNING_REASONS else "problem", component_id, f"{summary} {advice}"
            )
