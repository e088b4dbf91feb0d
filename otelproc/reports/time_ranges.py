"""The default time ranges of the reports, for the commands and the pages."""

import math
import time
from datetime import datetime

_JOBS_RANGE_SECONDS = 86400


def get_jobs_since(until_seconds: float | None) -> float:
    return max(0, (until_seconds or time.time()) - _JOBS_RANGE_SECONDS)


def get_usage_since(until_seconds: float | None) -> float:
    """Return the start of the month. `until_seconds` is exclusive: a month's start selects the last one."""
    last_instant = datetime.fromtimestamp(max(0, (until_seconds or time.time()) - 0.001))
    return max(0, datetime(last_instant.year, last_instant.month, 1).timestamp())


def get_file_until(since_seconds: float) -> float:
    """A file is read later, so it must state the end of its period."""
    return max(math.ceil(time.time()), since_seconds + 1)
