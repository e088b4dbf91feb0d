"""The page of one job, and the file of several jobs."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from otelproc.accounting.records import UsageTotals
from otelproc.reports import job, job_layout, render
from otelproc.reports.job_advice import iter_advice
from otelproc.reports.job_resources import NODE_USAGE_KEY, get_facts
from otelproc.reports.model import QueryError, Report
from otelproc.reports.sbatch_options import suggest_options
from otelproc.web.pages.context import Links, PageContext, PageNotFoundError
from otelproc.web.pages.environment import render_template
from otelproc.web.pages.filters import parse_time
from otelproc.web.pages.job_pagination import parse_choice, parse_pagination
from otelproc.web.pages.job_runs import group_rows_by_run, iter_run_sections

_TASKS_PER_PAGE = 100
_TASKS_PER_FILE = 1000
_MAX_APPENDIX_ROWS = 100
_MAX_FACT_LENGTH = 160
_TILE_TITLES_BY_KEY = {
    "state_text": "State",
    "utilization": "GPU utilization",
    "gpu_hours": "GPU-hours",
    "idle_gpu_hours": "Idle GPU-hours",
    "energy_kwh": "Energy (kWh)",
    "cost": "Cost",
    "cost_text": "Cost",
}


async def render_job_page(context: PageContext) -> str:
    job_id = context.path_parameters["job_id"]
    selection = {"cluster": context.query.get("cluster"), "until": parse_time(context.query, "until")}
    try:
        report = await context.fetch_report("job", job=job_id, timelines="true", **selection)
    except QueryError as error:
        if any(
            job.format_missing_job(job_id, is_restricted) in str(error) for is_restricted in (True, False)
        ):
            raise PageNotFoundError(str(error)) from None
        raise
    return await asyncio.to_thread(render_job_reports, [report], context.links)


def _iter_facts(layout: Report, are_tiles: bool) -> Iterator[tuple[str, str]]:
    """Yield the main facts if `are_tiles` is true, and otherwise the rest."""
    facts = [
        (
            replace(
                column,
                title=_TILE_TITLES_BY_KEY.get(column.key, column.title),
                hidden=column.hidden or (column.key in _TILE_TITLES_BY_KEY) != are_tiles,
            ),
            value,
        )
        for column, value in layout.facts
    ]
    if are_tiles:
        ranks = {key: rank for rank, key in enumerate(_TILE_TITLES_BY_KEY)}
        facts.sort(key=lambda fact: ranks.get(fact[0].key, 0))
    for title, text in render.list_visible_facts(replace(layout, facts=facts)):
        yield title, text if len(text) <= _MAX_FACT_LENGTH else f"{text[:_MAX_FACT_LENGTH]}…"


def _limit_rows(section: Report) -> Report:
    if len(section.rows) <= _MAX_APPENDIX_ROWS:
        return section
    note = (
        f"The table has the first {_MAX_APPENDIX_ROWS} of {len(section.rows):,} rows. "
        "The command otelproc job lists all of them."
    )
    return replace(section, rows=section.rows[:_MAX_APPENDIX_ROWS], notes=[note, *section.notes])


def _build_array_values(report: Report, links: Links) -> dict[str, Any]:
    rows = report.rows
    order = parse_choice(links, "order", ("start", "utilization"))
    if order == "utilization":
        rows = sorted(rows, key=lambda row: (row["utilization"] is None, row["utilization"]))
    pagination = parse_pagination(links, len(rows), _TASKS_PER_PAGE, _TASKS_PER_FILE)
    columns = [column for column in report.columns if column.key not in ("username", "account")]
    return {
        "tasks": Report(columns, pagination.select_rows(rows)),
        "order": order,
        "pagination": pagination,
        "notes": report.notes,
        "sections": dict(report.appendix),
    }


def _build_single_job_values(report: Report, layout: Report, links: Links) -> dict[str, Any]:
    sections = dict(layout.appendix)
    notes = sections.pop("gpus").notes
    has_options = sections.pop("options", None) is not None
    # The report's notes contain both the advice and the remarks on its figures.
    advice = set(iter_advice(report.rows, UsageTotals()) if report.notes else ())
    runs = list(iter_run_sections(report, links))
    if (
        (nodes := sections.get(NODE_USAGE_KEY))
        and runs
        and runs[0].pagination.row_count > len(runs[0].entries)
    ):
        shown_nodes = {entry.row["node"] for entry in runs[0].entries}
        rows = [row for row in nodes.rows if row["node"] in shown_nodes]
        note = "The table has only the nodes of the GPUs above."
        sections[NODE_USAGE_KEY] = replace(nodes, rows=rows, notes=[note, *nodes.notes])
    return {
        "tasks": None,
        "resources": layout.rows,
        "advice": [note for note in notes if note in advice],
        "notes": [note for note in notes if note not in advice],
        "suggestion": suggest_options(report) if has_options else None,
        "runs": runs,
        "restarts": list(group_rows_by_run(report)),
        "sections": sections,
    }


def _build_job_values(report: Report, links: Links) -> dict[str, Any]:
    layout = job_layout.build_table_report(report)
    if job.is_array_report(report):
        values = _build_array_values(report, links)
    else:
        values = _build_single_job_values(report, layout, links)
    findings = report.appendix.get("findings")
    return values | {
        "title": report.title,
        "is_running": get_facts(report)["state"] == "running",
        "tiles": list(_iter_facts(layout, are_tiles=True)),
        "facts": list(_iter_facts(layout, are_tiles=False)),
        "finding_count": len(findings.rows) if findings else 0,
        "sections": {key: _limit_rows(section) for key, section in values["sections"].items()},
    }


def render_job_reports(reports: Sequence[Report], links: Links | None = None) -> str:
    """Without `links`, the result is a self-contained file."""
    links = links or Links()
    return render_template("job.html", links, jobs=[_build_job_values(report, links) for report in reports])
