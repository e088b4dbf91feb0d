"""The service's log. A repeated warning or error is written once per minute, with a count of repetitions."""

import logging
import sys
import time
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from otelproc.runtime.imports import hide_module

# structlog imports rich if it is installed. That costs 4 MiB, for a traceback format that is not used here.
with hide_module("rich"):
    import structlog

RATE_LIMIT_WINDOW_SECONDS = 60
_MAX_NODES_PER_WINDOW = 20
"""The number of distinct `node` values for which one message is written in one window."""
_MAX_TRACKED_MESSAGES = 1000

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()


@dataclass(slots=True)
class _RateLimitWindow:
    start_seconds: float
    logged_nodes: set[object]
    suppressed_count: int = 0


class LogRateLimiter:
    """A structlog processor that drops repetitions with the same message, `component` and `node`.

    An event with `is_rate_limited=False` is never dropped.
    """

    def __init__(self, read_time_seconds: Callable[[], float] = time.monotonic) -> None:
        self._read_time_seconds = read_time_seconds
        self._windows: LRUCache[object, _RateLimitWindow] = LRUCache(_MAX_TRACKED_MESSAGES)

    def __call__(self, _: object, level: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
        if not event.pop("is_rate_limited", True) or level not in ("warning", "error"):
            return event
        message_key = (event["event"], event.get("component"))
        node = event.get("node")
        now_seconds = self._read_time_seconds()
        window = self._windows.get(message_key)
        if window is None or now_seconds - window.start_seconds >= RATE_LIMIT_WINDOW_SECONDS:
            self._windows[message_key] = _RateLimitWindow(now_seconds, {node})
            if window and window.suppressed_count:
                return {**event, "suppressed_count": window.suppressed_count}
            return event
        if node in window.logged_nodes or len(window.logged_nodes) >= _MAX_NODES_PER_WINDOW:
            window.suppressed_count += 1
            raise structlog.DropEvent
        window.logged_nodes.add(node)
        return event


def _build_renderers(encoding: str) -> list[Any]:
    if encoding == "json":
        return [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    # Values are quoted, so that a host name or job name cannot inject a line or a terminal escape sequence.
    console_renderer = structlog.dev.ConsoleRenderer(
        colors=False, repr_native_str=True, exception_formatter=structlog.dev.plain_traceback, pad_event_to=0
    )
    return [console_renderer]


def configure_logging(level: str, encoding: str) -> None:
    structlog.configure(
        processors=[
            LogRateLimiter(),
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="%Y-%m-%dT%H:%M:%SZ"),
            *_build_renderers(encoding),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    # aiohttp logs a traceback, including the received bytes, for every client that sends invalid HTTP.
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)
