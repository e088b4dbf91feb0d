"""The short tables that the overview and the node page share."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from otelproc.reports.model import Column, QueryError, Report
from otelproc.web.pages.context import PageContext
from otelproc.web.pages.heatmap import NodeRow

_MINOR_KEYS = ("name", "state", "start", "elapsed", "gpus", "since")
"""A phone omits these columns, so that it shows the utilization and the waste without scrolling."""


def _select_columns(report: Report, keys: Sequence[str]) -> list[Column]:
    columns_by_key = {column.key: column for column in report.columns}
    return [replace(columns_by_key[key], minor=key in _MINOR_KEYS) for key in keys]


async def fetch_jobs_section(context: PageContext, keys: Sequence[str], **parameters: object) -> Report:
    """Return the columns `keys` of the jobs report. It has a note only if that report is unavailable."""
    try:
        report = (await context.fetch_report("jobs", **parameters)).load_rows()
    except QueryError as error:
        return Report([], [], [f"Jobs are listed only if a pipeline has the usage processor: {error}."])
    return Report(_select_columns(report, keys), report.rows)


def build_findings_section(
    report: Report, rows: Sequence[NodeRow], keys: Sequence[str], max_row_count: int
) -> Report:
    """Return the columns `keys` of the findings in `report` that concern the nodes in `rows`."""
    findings = report.appendix.get("findings")
    if findings is None:
        return Report([], [], ["Health checks are off, because no pipeline has the health processor."])
    nodes = {(row["cluster"], row["node"]) for row in rows if row["findings"]}
    finding_rows = [row for row in findings.rows if (row["cluster"], row["node"]) in nodes]
    notes = [] if finding_rows else ["No finding is active."]
    if len(finding_rows) > max_row_count:
        check_counts = Counter(row["check"] for row in finding_rows)
        notes.append(
            f"These are the first {max_row_count} of {len(finding_rows):,} findings "
            f"({', '.join(f'{check}: {count:,}' for check, count in check_counts.most_common())})."
        )
    return Report(_select_columns(findings, keys), finding_rows[:max_row_count], notes)
