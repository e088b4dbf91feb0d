import contextlib

import structlog

from otelproc.runtime.logs import LogRateLimiter


def test_repeated_message_is_logged_once_per_minute_for_each_node():
    now_seconds = 0
    logged_events = []
    rate_limiter = LogRateLimiter(lambda: now_seconds)
    while now_seconds < 100:
        for node in ("n1", "n2"):
            with contextlib.suppress(structlog.DropEvent):
                logged_events.append(rate_limiter(None, "warning", {"event": "clock", "node": node}))
        now_seconds += 1
    assert [(event["node"], event.get("suppressed_count")) for event in logged_events] == [
        ("n1", None),
        ("n2", None),
        ("n1", 118),
        ("n2", None),
    ]
