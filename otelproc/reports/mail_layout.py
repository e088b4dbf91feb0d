"""Render a job report as the text and HTML parts of a mail, with a size that does not grow with the job."""

import heapq
import io
import math
from collections.abc import Iterator
from html import escape

from msgspec.structs import replace
from rich.console import Console
from rich.table import Table

from otelproc.reports import job_layout, render
from otelproc.reports.job_resources import get_facts, list_latest_gpu_rows, update_facts
from otelproc.reports.model import Report

MAX_ROW_COUNT = 32
_MAX_NODE_LIST_LENGTH = 300
_WIDTH = 100
_HTML_FACTS_WIDTH = 70
"""Gives at most two facts to a line, which fit on a phone."""


def _limit_rows(section: Report, job_id: str) -> Report:
    rows, notes = section.rows, section.notes
    if len(rows) > MAX_ROW_COUNT:
        selection = f"{MAX_ROW_COUNT} of {len(rows):,} rows"
        if any(column.key == "plot" for column in section.columns):
            selection += ", those of the latest run with the lowest utilization"
            rows = heapq.nsmallest(
                MAX_ROW_COUNT,
                list_latest_gpu_rows(section),
                key=lambda row: math.inf if row["utilization"] is None else row["utilization"],
            )
        notes = [f"This table has {selection}. `otelproc job {job_id}` lists all.", *notes]
    appendix = {key: _limit_rows(subsection, job_id) for key, subsection in section.appendix.items()}
    return replace(section, rows=rows[:MAX_ROW_COUNT], notes=notes, appendix=appendix)


def _format_text(report: Report) -> str:
    output = io.StringIO()
    Console(file=output, width=_WIDTH, force_terminal=False).print(render.build_table(report, _WIDTH))
    return "".join(f"{line.rstrip()}\n" for line in output.getvalue().splitlines())


def _iter_html_table(table: Table) -> Iterator[str]:
    """Mail clients drop style sheets, so the layout is in attributes. It sets no color, for dark themes."""
    yield '<table cellpadding="4" cellspacing="0" style="margin-bottom:12px;font-size:14px">'
    if table.show_header:
        headings = (
            f'<th scope="col" align="{column.justify}" style="border-bottom:1px solid #888">'
            f"{escape(str(column.header))}</th>"
            for column in table.columns
        )
        yield f"<tr>{''.join(headings)}</tr>"
    for cells in zip(*(column.cells for column in table.columns), strict=True):
        yield "<tr>"
        for index, (column, cell) in enumerate(zip(table.columns, cells, strict=True)):
            tag = "td" if table.show_header or index % 2 else "th"
            # A space in a sparkline is an interval without readings, so it must not collapse.
            text = escape(str(cell)).replace(" ", "\N{NO-BREAK SPACE}" if column.no_wrap else " ")
            yield f'<{tag} align="{column.justify}" valign="top">{text}</{tag}>'
        yield "</tr>"
    yield "</table>"


def _iter_html_section(section: Report, heading_tag: str) -> Iterator[str]:
    if section.title:
        yield f"<{heading_tag}>{escape(render.escape_control_characters(section.title))}</{heading_tag}>"
    if section.facts:
        yield from _iter_html_table(render.build_facts_grid(section, _HTML_FACTS_WIDTH))
    if section.rows:
        yield from _iter_html_table(render.build_rows_table(section, _WIDTH))
    for note in filter(None, section.notes):
        yield f'<p style="margin:6px 0">{escape(render.escape_control_characters(note))}</p>'
    for subsection in section.appendix.values():
        yield from _iter_html_section(subsection, "h3")


def format_mail_parts(report: Report) -> tuple[str, str]:
    """Return the text and the HTML of `report`, which is a job report."""
    facts = get_facts(report)
    # The summary is computed from all rows, before they are limited.
    table_report = _limit_rows(job_layout.build_table_report(report), facts["job"])
    if len(facts["nodes"] or "") > _MAX_NODE_LIST_LENGTH:
        update_facts(table_report, {"nodes": f"{facts['nodes'][:_MAX_NODE_LIST_LENGTH]}..."})
    html_lines = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width"></head>',
        '<body><div style="font-family:Arial,sans-serif;font-size:14px">',
        *_iter_html_section(table_report, "h2"),
        "</div></body></html>\n",
    ]
    return _format_text(table_report), "\n".join(html_lines)
