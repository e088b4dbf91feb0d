"""The notes that say why a figure of an accounting report is missing or too low."""

import time
from collections.abc import Sequence

from otelproc.accounting.history_gaps import Gap
from otelproc.accounting.records import UsageTotals
from otelproc.reports.model import Column

IS_COMPLETE_COLUMN = Column("is_complete", "", hidden=True)
_MAX_UNMETERED_FRACTION = 0.01


def _format_time(time_seconds: float) -> str:
    """The zone is included because the service's can differ from the caller's."""
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(time_seconds))


def _format_gpu_hours(gpu_seconds: float) -> str:
    gpu_hours = gpu_seconds / 3600
    return f"{gpu_hours:,.2f} GPU-hours" if gpu_hours >= 0.01 else "less than 0.01 GPU-hours"


def select_gaps(gaps: Sequence[Gap] | None, since_seconds: float, until_seconds: float) -> list[Gap]:
    return [gap for gap in gaps or () if gap[0] < until_seconds and gap[1] > since_seconds]


def is_complete(gaps: Sequence[Gap] | None, since_seconds: float, until_seconds: float) -> bool | None:
    return None if gaps is None else not select_gaps(gaps, since_seconds, until_seconds)


def list_gap_notes(gaps: Sequence[Gap]) -> list[str]:
    notes = [
        f"Incomplete: the history begins at {_format_time(end_seconds)}. "
        "Run `otelproc import` to load the earlier runs from slurmdbd."
        for start_seconds, end_seconds in gaps
        if not start_seconds
    ]
    if outages := sorted(gap for gap in gaps if gap[0]):
        subject = "an outage" if len(outages) == 1 else f"{len(outages):,} outages"
        notes.append(
            f"Incomplete: runs may be missing because of {subject} between {_format_time(outages[0][0])} "
            f"and {_format_time(outages[-1][1])}. With slurmdbd, otelproc corrects this automatically."
        )
    return notes


def has_priced_usage(totals: UsageTotals) -> bool:
    return totals.unpriced_seconds < totals.allocated_seconds


def has_unmetered_cost(totals: UsageTotals) -> bool:
    """Return True if `totals` has a cost figure that omits a significant part of the energy."""
    max_unmetered_seconds = _MAX_UNMETERED_FRACTION * totals.allocated_seconds
    return not totals.unpriced_seconds and totals.unmetered_priced_seconds > max_unmetered_seconds


def list_cost_notes(totals: UsageTotals, is_any_cost_unmetered: bool) -> list[str]:
    """Return the notes for a site that has prices. `totals` is the sum of the report's rows."""
    notes = []
    if totals.unpriced_seconds:
        notes.append(
            f"There is no price for {_format_gpu_hours(totals.unpriced_seconds)}. "
            "A row or total that includes them has no cost figure."
        )
    if is_any_cost_unmetered:
        notes.append(
            f"The cost omits the energy of {_format_gpu_hours(totals.unmetered_priced_seconds)} "
            "that have no energy readings."
        )
    return notes
