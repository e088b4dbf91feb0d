"""Calendar months as Unix times. The caller of a report computes them, because its time zone applies."""

import time
from datetime import UTC, datetime
from itertools import pairwise

_DAY_SECONDS = 86400


def list_month_starts(since_seconds: float, until_seconds: float) -> list[int]:
    """Return the starts of the local months from that of `since_seconds` to the first after the range.

    No usage lies in the future, so the range ends at most a day from now, which allows for clock skew.
    """
    end_seconds = max(since_seconds, min(until_seconds, time.time() + _DAY_SECONDS))
    first_time = datetime.fromtimestamp(since_seconds)
    month_starts: list[int] = []
    while not month_starts or month_starts[-1] <= end_seconds:
        year_offset, month_index = divmod(first_time.month - 1 + len(month_starts), 12)
        month_starts.append(int(datetime(first_time.year + year_offset, month_index + 1, 1).timestamp()))
    return month_starts


def parse_month_starts(text: str, since_seconds: float, until_seconds: float) -> list[int]:
    """Raise ValueError unless `text` has the starts of consecutive months that cover the time range."""
    values = text.split(",")
    if all(len(value) <= 11 and value.removeprefix("-").isdecimal() for value in values):
        starts = list(map(int, values))
        is_consecutive = all(26 < (end - start) / _DAY_SECONDS < 33 for start, end in pairwise(starts))
        if is_consecutive and starts[0] <= since_seconds and starts[-1] >= min(until_seconds, time.time()):
            return starts
    raise ValueError(
        "`month_starts` must list the Unix times at which consecutive months start, "
        "from `since` or earlier to `until` or later"
    )


def format_month(start_seconds: int) -> str:
    """Return YYYY-MM. The middle of a month lies in that month in every time zone."""
    return datetime.fromtimestamp(start_seconds + 14 * _DAY_SECONDS, UTC).strftime("%Y-%m")
