"""The overview: a heatmap of the GPUs, allocation against utilization, the largest waste and the findings."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from otelproc.reports.gpus import NO_MATCH_NOTE, get_natural_sort_key
from otelproc.reports.model import QueryError, Report
from otelproc.slurm import hostlist
from otelproc.web.pages import heatmap
from otelproc.web.pages.context import Links, PageContext
from otelproc.web.pages.environment import render_template
from otelproc.web.pages.heatmap import NodeRow, Totals
from otelproc.web.pages.overview_sections import build_findings_section, fetch_jobs_section

_FILTER_KEYS = ("cluster", "partition", "nodes")
_MAX_TABLE_ROWS = 10
_MAX_BARS = 12
_MAX_LARGE_CELLS = 128
"""Up to this many GPUs, each cell has room for its index and its utilization."""
_FINDING_KEYS = ("node", "gpu", "level", "check", "since", "finding")
_WASTE_KEYS = ("job", "cluster", "username", "name", "gpus", "elapsed", "utilization", "idle_gpu_hours")


class _Bar(NamedTuple):
    label: str
    url: str | None
    totals: Totals


def _select_range(rows: Sequence[NodeRow], query: Mapping[str, str]) -> Sequence[NodeRow]:
    """A group's link has its first and last node, because a hostlist can exceed the limit of a URL."""
    if "first" not in query and "last" not in query:
        return rows
    first_key = get_natural_sort_key(query.get("first", ""))
    last_key = get_natural_sort_key(query["last"]) if "last" in query else None
    return [
        row for row in rows if first_key <= (key := get_natural_sort_key(row["node"])) <= (last_key or key)
    ]


def _build_bars(rows: Sequence[NodeRow], links: Links) -> list[_Bar]:
    """Return a bar for each cluster or, within one cluster, for each partition, the largest first."""
    is_by_cluster = len({row["cluster"] for row in rows}) > 1
    rows_by_name = defaultdict(list)
    for row in rows:
        for name in (row["cluster"],) if is_by_cluster else row["partitions"]:
            rows_by_name[name].append(row)
    key = "cluster" if is_by_cluster else "partition"
    bars = [
        _Bar(name, links.build_own_url(**{key: name}), heatmap.compute_totals(named_rows))
        for name, named_rows in rows_by_name.items()
    ]
    return sorted(bars, key=lambda bar: (-bar.totals.gpus, bar.label)) if len(bars) > 1 else []


async def _fetch_waste_section(context: PageContext, filters: Mapping[str, Any]) -> Report:
    report = await fetch_jobs_section(
        context, _WASTE_KEYS, **filters, state="running", sort="-idle_gpu_hours", limit=_MAX_TABLE_ROWS
    )
    rows = [row for row in report.rows if row["idle_gpu_hours"]]
    notes = report.notes or ([] if rows else ["No running job that you may see has idle GPU time."])
    return Report(report.columns, rows, notes)


def _render_overview(links: Links, report: Report, rows: Sequence[NodeRow], waste: Report) -> str:
    facts = {column.key: value for column, value in report.facts}
    totals = heatmap.compute_totals(rows)
    groups = heatmap.build_node_groups(rows)
    bars = _build_bars(rows, links)
    return render_template(
        "overview.html",
        links,
        notes=[NO_MATCH_NOTE, *report.notes] if report.rows and not rows else report.notes,
        clusters=facts.get("clusters", ()),
        is_restricted="restricted_to_user" in facts,
        has_health_checks="findings" in report.appendix,
        node_count=len(rows),
        totals=totals,
        bars=bars[:_MAX_BARS],
        omitted_bar_count=max(0, len(bars) - _MAX_BARS),
        groups=groups,
        heatmap_rows=[] if groups else list(map(heatmap.build_heatmap_row, rows)),
        has_large_cells=totals.gpus <= _MAX_LARGE_CELLS,
        band_styles=heatmap.BAND_STYLES,
        state_styles=heatmap.STATE_STYLES,
        waste=waste,
        findings=build_findings_section(report, rows, _FINDING_KEYS, _MAX_TABLE_ROWS),
    )


async def render_overview_page(context: PageContext) -> str:
    filters = {key: context.query.get(key) for key in _FILTER_KEYS}
    try:
        report = await context.fetch_report("gpus", by="node", **filters)
    except QueryError as error:
        if any(filters.values()):
            raise
        report = Report([], [], [f"The overview needs the slurm processor in a metrics pipeline: {error}."])
    rows = await asyncio.to_thread(_select_range, report.rows, context.query)
    if len(rows) < len(report.rows):
        filters["nodes"] = await asyncio.to_thread(hostlist.compress_hosts, (row["node"] for row in rows))
    waste = await _fetch_waste_section(context, filters) if rows else Report([], [])
    return await asyncio.to_thread(_render_overview, context.links, report, rows, waste)
