"""The section of the job page for one run: which GPUs it shows, in which order, and with which labels."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from otelproc.reports.job_resources import get_facts
from otelproc.reports.model import Column, Report
from otelproc.web.pages.context import Links
from otelproc.web.pages.job_charts import Chart, Row, RunCharts, format_gpu, get_start_seconds
from otelproc.web.pages.job_pagination import Pagination, get_query_value, parse_choice, parse_pagination

_GPUS_PER_PAGE = 16
_GPUS_PER_FILE = 32
_RUNS_PER_FILE = 3
_MIN_COVERAGE = 0.9
_CRITICAL_LABEL = "critical finding"
_GAP_LABEL = "missing readings"
_LABEL_PRIORITIES = {_CRITICAL_LABEL: 4, "slowest": 3, "finding": 2, "unused": 1, _GAP_LABEL: 0}


class GpuEntry(NamedTuple):
    name: str
    row: Row
    labels: list[str]
    findings: list[Row]
    charts: list[Chart]


class RunSection(NamedTuple):
    restart: int
    gpu_count: int
    charts: RunCharts | None
    """None if the rows have no timelines, as from a service of an earlier release."""
    label_counts: list[tuple[str, int]]
    order: str
    pagination: Pagination
    entries: list[GpuEntry]
    table: Report


class _FindingIndex:
    def __init__(self, findings: Sequence[Row]) -> None:
        self._findings_by_node: dict[str, list[Row]] = {}
        for finding in findings:
            self._findings_by_node.setdefault(finding["node"], []).append(finding)

    def list_findings(self, row: Row) -> list[Row]:
        """Return the findings on the node of `row`, on its physical GPU, and on its slice."""
        return [
            finding
            for finding in self._findings_by_node.get(row["node"], ())
            if finding["gpu"] in ("", row["gpu"].partition("/")[0], row["gpu"])
        ]


def _list_labels(row: Row, findings: Sequence[Row]) -> list[str]:
    labels = [row["mark"]] if row["mark"] else []
    if findings:
        is_critical = any(finding["level"] == "critical" for finding in findings)
        labels.append(_CRITICAL_LABEL if is_critical else "finding")
    if (row["coverage"] or 0) < _MIN_COVERAGE:
        labels.append(_GAP_LABEL)
    return labels


def _sort_outliers_first(labeled_rows: list[tuple[Row, list[str]]]) -> None:
    utilizations = [row["utilization"] for row, _ in labeled_rows if row["utilization"] is not None]
    median = statistics.median(utilizations or [0])

    def get_sort_key(labeled_row: tuple[Row, list[str]]) -> tuple[int, float]:
        row, labels = labeled_row
        if labels:
            return max(_LABEL_PRIORITIES.get(label, 0) for label in labels), 0
        return -1, abs((row["utilization"] or 0) - median)

    labeled_rows.sort(key=get_sort_key, reverse=True)


def _build_table(report: Report, entries: Sequence[GpuEntry]) -> Report:
    """The charts replace the sparkline, which a screen reader cannot convey."""
    columns = [column for column in report.columns if column.key not in ("restart", "plot", "mark")]
    columns = [replace(column, minor=False) for column in columns]
    cluster = get_facts(report)["cluster"]
    rows = [{**entry.row, "cluster": cluster, "labels": ", ".join(entry.labels)} for entry in entries]
    return Report([*columns, Column("labels", "Remarks", optional=True)], rows)


def _build_run_section(
    report: Report, rows: Sequence[Row], findings: Sequence[Row], charts: RunCharts | None, links: Links
) -> RunSection:
    index = _FindingIndex(findings)
    labeled_rows = [(row, _list_labels(row, index.list_findings(row))) for row in rows]
    label_counts = Counter(label for _, labels in labeled_rows for label in labels)
    node = get_query_value(links, "node")
    labeled_rows = [labeled_row for labeled_row in labeled_rows if node in labeled_row[0]["node"]]
    pagination = parse_pagination(links, len(labeled_rows), _GPUS_PER_PAGE, _GPUS_PER_FILE)
    order = parse_choice(links, "order", ("outliers", "node"))
    if order == "outliers" and pagination.page_count > 1:
        _sort_outliers_first(labeled_rows)
    entries = []
    for row, labels in pagination.select_rows(labeled_rows):
        gpu_findings = index.list_findings(row)
        gpu_charts = charts.list_gpu_charts(row, gpu_findings) if charts else []
        entries.append(GpuEntry(format_gpu(row), row, labels, gpu_findings, gpu_charts))
    return RunSection(
        rows[0]["restart"],
        len(rows),
        charts,
        [(label, label_counts[label]) for label in _LABEL_PRIORITIES if label_counts[label]],
        order,
        pagination,
        entries,
        _build_table(report, entries),
    )


def group_rows_by_run(report: Report) -> dict[int, list[dict[str, Any]]]:
    """Return the GPU rows by restart count, with the latest run first."""
    rows_by_restart = defaultdict(list)
    for row in report.rows:
        rows_by_restart[row["restart"]].append(row)
    return dict(sorted(rows_by_restart.items(), reverse=True))


def iter_run_sections(report: Report, links: Links) -> Iterator[RunSection]:
    """Yield the run that the query selects or, for a file, the latest runs."""
    rows_by_restart = group_rows_by_run(report)
    if not rows_by_restart:
        return
    restarts = list(rows_by_restart)
    selected_restarts = restarts[:_RUNS_PER_FILE]
    if links.query is not None:
        selected_restarts = [int(parse_choice(links, "run", list(map(str, restarts))))]
    facts = get_facts(report)
    all_findings = report.appendix["findings"].rows if "findings" in report.appendix else []
    next_start_seconds = math.inf
    for restart, rows in rows_by_restart.items():
        start_seconds = get_start_seconds(rows[0])
        if restart in selected_restarts:
            # A finding can be detected after the end of the run that it affected.
            findings = [
                finding
                for finding in all_findings
                if finding["since"] < next_start_seconds and (finding["until"] or math.inf) >= start_seconds
            ]
            # The facts describe only the latest run.
            duration_seconds = facts.get("elapsed") if restart == restarts[0] else None
            charts = RunCharts(rows, findings, duration_seconds) if start_seconds else None
            yield _build_run_section(report, rows, findings, charts, links)
        next_start_seconds = start_seconds or math.inf
