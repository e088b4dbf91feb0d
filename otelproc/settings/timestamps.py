"""Parse the times that people type: a local date and time, a month, an age, or a Unix time."""

import time
from contextlib import suppress
from datetime import datetime

from otelproc.settings.durations import parse_duration


def parse_timestamp(text: str) -> float:
    """Return seconds since the epoch. Raise ValueError if `text` is in none of the formats."""
    text = text.strip()
    if text == "now":
        return time.time()
    with suppress(ValueError, OverflowError, OSError):
        if text.endswith(("s", "m", "h", "d")):
            age_seconds = float(parse_duration(text.removeprefix("now-")))  # type: ignore[arg-type]
            return max(0, time.time() - age_seconds)
        if text.startswith("@"):
            return datetime.fromtimestamp(float(text[1:])).timestamp()
        is_month = len(text) == len("2027-01")
        return datetime.fromisoformat(f"{text}-01" if is_month else text).timestamp()
    raise ValueError(
        f"expected a time such as 2027-01, 2027-01-31, 2027-01-31T22:00, 7d or @SECONDS, got {text!r}"
    )
