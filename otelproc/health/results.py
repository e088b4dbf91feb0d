"""The result of one evaluation of a health check."""

from typing import NamedTuple

OK, WARNING, CRITICAL, UNKNOWN = range(4)
"""The levels. They are Nagios's exit statuses and the values of `slurm_gpu_health`."""
LEVEL_NAMES = ("ok", "warning", "critical", "unknown")
_MAX_MERGED_MESSAGES = 5


class CheckResult(NamedTuple):
    level: int
    message: str = ""
    pending_seconds: float = 0
    """The condition must hold for this long before it becomes a finding, like Prometheus's `for`."""
    keep_firing_seconds: float = 0
    """If not 0, the result is an event. Its finding stays active for this long, or until the node boots."""


RESULT_OK = CheckResult(OK)
RESULT_NO_INPUT = CheckResult(UNKNOWN)


def merge_results(results: list[CheckResult]) -> CheckResult:
    """Return the first result with the highest level, with the messages of that level joined."""
    if not results:
        return RESULT_OK
    level = max(result.level for result in results)
    worst_results = [result for result in results if result.level == level]
    message = " ".join(result.message for result in worst_results[:_MAX_MERGED_MESSAGES])
    return worst_results[0]._replace(message=message)
