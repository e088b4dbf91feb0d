"""The list of jobs."""

import asyncio
from collections.abc import Mapping
from typing import Any

from otelproc.accounting.query_keys import RUN_SORT_EXPRESSIONS
from otelproc.reports import time_ranges
from otelproc.reports.jobs import format_limit_note
from otelproc.reports.model import Report
from otelproc.web.pages import filters
from otelproc.web.pages.context import Links, PageContext
from otelproc.web.pages.environment import render_template
from otelproc.web.pages.job_pagination import parse_choice

_ROW_LIMITS = ("50", "200", "1000")


async def render_jobs_page(context: PageContext) -> str:
    parameters = filters.parse_filters(context.query, time_ranges.get_jobs_since)
    limit = parse_choice(context.links, "limit", _ROW_LIMITS)
    parameters |= {"limit": limit, "state": context.query.get("state"), "sort": context.query.get("sort")}
    report = await context.fetch_report("jobs", **parameters)
    selection = int(limit), bool(parameters["sort"])
    page_note = format_limit_note(*selection, "Narrow the filters, or select more rows.")
    report.notes = [page_note if note == format_limit_note(*selection) else note for note in report.notes]
    return await asyncio.to_thread(render_jobs_report, report, parameters, context.links)


def _list_omitted_keys(report: Report) -> list[str]:
    """With all its columns, the table would be wider than a laptop's screen."""
    has_one_coverage = all(
        abs((row["coverage"] or 0) - (row["energy_coverage"] or 0)) < 0.01 for row in report.rows
    )
    return ["co2_kg", "energy_coverage"] if has_one_coverage else ["co2_kg"]


def render_jobs_report(report: Report, parameters: Mapping[str, Any], links: Links | None = None) -> str:
    report = report.load_rows()
    omitted_keys = _list_omitted_keys(report)
    report.columns = [column for column in report.columns if column.key not in omitted_keys]
    if not parameters["sort"]:
        report.rows.reverse()  # A terminal shows the latest run last, but a page is read from the top.
    return render_template(
        "jobs.html",
        links or Links(),
        report=report,
        sort=parameters["sort"] or "",
        sortable_keys=RUN_SORT_EXPRESSIONS,
        row_limits={limit: limit for limit in _ROW_LIMITS},
        filters=filters.RUN_FILTERS,
        filter_facts=list(filters.iter_filter_facts(parameters)),
    )
