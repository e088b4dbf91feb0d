"""One row of the output of `otelproc doctor`."""

from typing import Literal, NamedTuple


class Diagnostic(NamedTuple):
    level: Literal["problem", "warning", "ok"]
    topic: str
    """The component or subsystem that the diagnostic applies to."""
    message: str
    detail: str = ""
    """Text that is appended to `message` only for callers who are authorized to see all jobs."""
