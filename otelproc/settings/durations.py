"""Parse durations in Go's syntax, extended with the unit `d` for days."""

import re

_SECONDS_PER_UNIT = {
    "ns": 1e-9,
    "us": 1e-6,
    "µs": 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "m": 60.0,
    "h": 3600.0,
    "d": 86400.0,
}
_NUMBER_PATTERN = r"\d+\.?\d*|\.\d+"
_TERM_PATTERN = re.compile(rf"({_NUMBER_PATTERN})(ns|us|µs|ms|s|m|h|d)")


def parse_duration(value: object) -> object:
    """Convert a duration string, or a number of seconds without a unit, to seconds.

    A `value` that is not a string is returned unchanged, for pydantic to validate.
    """
    if not isinstance(value, str):
        return value
    text = value.strip()
    if re.fullmatch(_NUMBER_PATTERN, text):
        return float(text)
    if not text or _TERM_PATTERN.sub("", text):
        raise ValueError("expected a duration such as 500ms, 15s, 1m30s or 24h")
    return sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in _TERM_PATTERN.findall(text))
