"""The usage page and its CSV file."""

import asyncio
import time
from typing import Any

from otelproc.accounting.query_keys import parse_group_fields
from otelproc.reports import render, time_ranges
from otelproc.reports.completeness import IS_COMPLETE_COLUMN
from otelproc.reports.model import QueryError, Report
from otelproc.web.pages import filters
from otelproc.web.pages.context import Links, PageContext
from otelproc.web.pages.environment import render_template

_MAX_PAGE_ROWS = 200
_CHART_ROW_COUNT = 12


async def _fetch_usage_report(context: PageContext) -> tuple[Report, dict[str, Any]]:
    parameters = filters.parse_filters(context.query, time_ranges.get_usage_since)
    parameters["until"] = parameters["until"] or time_ranges.get_file_until(parameters["since"])
    parameters["by"] = context.query.get("by", "user")
    try:
        parse_group_fields(parameters["by"])  # The API also accepts `run`, whose report has no columns.
    except ValueError as error:
        raise QueryError(str(error)) from None
    return await context.fetch_report("usage", **parameters), parameters


async def render_usage_page(context: PageContext) -> str:
    report, parameters = await _fetch_usage_report(context)
    # The links to a group's jobs inherit the query's time range, and their own default is another one.
    month = time.strftime("%Y-%m", time.localtime(parameters["since"]))
    links = Links(context.links.root, {"since": month, **context.query})
    return await asyncio.to_thread(render_usage_report, report, parameters, links)


async def render_usage_csv(context: PageContext) -> str:
    report, _ = await _fetch_usage_report(context)
    return await asyncio.to_thread("".join, render.iter_csv(report))


def _list_bars(report: Report, by: str) -> list[dict[str, Any]]:
    """Return the largest rows, with their GPU-hours and idle GPU-hours in percent of the largest one."""
    rows = [row for row in report.rows if row["gpu_hours"]]
    rows = rows[-_CHART_ROW_COUNT:] if by == "month" else sorted(rows, key=lambda row: -row["gpu_hours"])
    rows = rows[:_CHART_ROW_COUNT]
    max_hours = max((row["gpu_hours"] for row in rows), default=0)
    return [
        {
            "label": " / ".join(row[field] or "-" for field in parse_group_fields(by)),
            "gpu_hours": row["gpu_hours"],
            "idle_gpu_hours": row["idle_gpu_hours"],
            "percent": 100 * row["gpu_hours"] / max_hours,
            "idle_percent": 100 * (row["idle_gpu_hours"] or 0) / max_hours,
        }
        for row in rows
    ]


def render_usage_report(report: Report, parameters: dict[str, Any], links: Links | None = None) -> str:
    report = report.load_rows()
    bars = _list_bars(report, parameters["by"])
    if links and len(report.rows) > _MAX_PAGE_ROWS:
        note = f"The table shows {_MAX_PAGE_ROWS} of {len(report.rows):,} rows. The CSV file has all of them."
        report.notes = [note, *report.notes]
        report.rows = report.rows[:_MAX_PAGE_ROWS]
    return render_template(
        "usage.html",
        links or Links(),
        report=report,
        parameters=parameters,
        download_parameters=parameters | {key: f"@{parameters[key]:.0f}" for key in ("since", "until")},
        bars=bars,
        is_incomplete=(IS_COMPLETE_COLUMN, False) in report.facts,
        filters=filters.RUN_FILTERS,
        filter_facts=list(filters.iter_filter_facts(parameters)),
    )
