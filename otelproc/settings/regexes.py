"""Compile the regular expressions of a config with RE2, as the Collector and Prometheus do.

Python's `re` has another syntax, and can take exponential time.
"""

from typing import Any


def compile_regex(pattern: str) -> Any:
    """Raise ValueError if `pattern` is invalid."""
    import re2  # A config without expressions does not need it.

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").partition(":")[0]  # The rest quotes the pattern.
        raise ValueError(f"not a valid RE2 regular expression: {cause}") from None
