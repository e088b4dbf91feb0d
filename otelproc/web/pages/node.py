"""The page of one node: its GPUs, its findings and its recent jobs."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from otelproc.attribution.attributor import UNKNOWN_REASON_DESCRIPTIONS
from otelproc.health.results import OK
from otelproc.reports.gpus import get_natural_sort_key
from otelproc.reports.model import Report
from otelproc.reports.nodes import STALE_STATE, GpuSummary
from otelproc.slurm import hostlist
from otelproc.web.pages import heatmap
from otelproc.web.pages.context import PageContext, PageNotFoundError
from otelproc.web.pages.environment import render_template
from otelproc.web.pages.overview_sections import build_findings_section, fetch_jobs_section

_JOB_HISTORY_SECONDS = 30 * 86400
"""Without this bound, the page of a node with few jobs would read the whole history."""
_MAX_JOB_ROWS = 20
_MAX_FINDING_ROWS = 200
_FINDING_KEYS = ("level", "gpu", "check", "since", "finding", "jobs")
_JOB_KEYS = ("job", "username", "name", "state", "start", "elapsed", "gpus", "utilization", "idle_gpu_hours")
_MAPPING_DESCRIPTIONS = {
    "configured": "The config states which GPU has each of Slurm's indices.",
    "discovered": "gres.conf and the node's devices state which GPU has each of Slurm's indices.",
    "inferred": "Observed memory use has shown which GPU has each of Slurm's indices.",
    "assumed": "The exporter's GPU indices are assumed to equal Slurm's, which is not yet verified.",
    "contradicted": "The exporter's GPU indices cannot be matched with Slurm's, so jobs may be unknown.",
}


class _GpuCard(NamedTuple):
    cell: heatmap.Cell
    row: Mapping[str, Any] | None
    """The row of the GPU report, or None if the GPU has no recent sample."""
    job_ids: list[str]
    unknown_reason: str


def _build_cards(node_row: heatmap.NodeRow, gpu_report: Report) -> list[_GpuCard]:
    """A job may end between the two reports, so a card's job and readings both come from `gpu_report`."""
    levels_by_gpu = {device.gpu: device.level for device in node_row["devices"]}
    rows_by_gpu = {row["gpu"]: row for row in gpu_report.rows}
    cards = []
    for gpu in sorted(levels_by_gpu | rows_by_gpu, key=get_natural_sort_key):
        level = levels_by_gpu.get(gpu, OK)
        if row := rows_by_gpu.get(gpu):
            cell = heatmap.build_cell(GpuSummary(gpu, row["state"], row["utilization"], level, ()))
            job_ids = row["job_id"].split(",") if row["job_id"] else []
            reason = UNKNOWN_REASON_DESCRIPTIONS.get(row["reason"], row["reason"])
            cards.append(_GpuCard(cell, row, job_ids, reason))
        else:
            cell = heatmap.build_cell(GpuSummary(gpu, STALE_STATE, None, level, ()))
            cards.append(_GpuCard(cell, None, [], ""))
    return cards


def _is_single_host(text: str) -> bool:
    """The reports take a hostlist, so a name such as n[1-2] would select other nodes."""
    try:
        return hostlist.expand_hosts(text) == [text]
    except hostlist.HostlistError:
        return False


async def render_node_page(context: PageContext) -> str:
    node = context.path_parameters["node"]
    report = Report([], [])
    if _is_single_host(node):
        cluster = context.query.get("cluster")
        report = await context.fetch_report("gpus", by="node", nodes=node, cluster=cluster)
    if not report.rows:
        raise PageNotFoundError(f"This service monitors no GPU node named {node[:100]!r}.")
    if len(report.rows) > 1:
        clusters = [row["cluster"] for row in report.rows]
        return render_template("node_clusters.html", context.links, node=node, clusters=clusters)
    (node_row,) = report.rows
    filters = {"nodes": node, "cluster": node_row["cluster"]}
    cards = _build_cards(node_row, await context.fetch_report("gpus", **filters))
    jobs = await fetch_jobs_section(
        context, _JOB_KEYS, **filters, since=time.time() - _JOB_HISTORY_SECONDS, limit=_MAX_JOB_ROWS
    )
    jobs.rows.reverse()
    return await asyncio.to_thread(
        render_template,
        "node.html",
        context.links,
        node=node_row,
        totals=heatmap.compute_totals(report.rows),
        mapping_description=_MAPPING_DESCRIPTIONS.get(node_row["mapping"]),
        models=sorted({card.row["model"] for card in cards if card.row and card.row["model"]}),
        cards=cards,
        findings=build_findings_section(report, report.rows, _FINDING_KEYS, _MAX_FINDING_ROWS),
        jobs=jobs,
        is_restricted=any(column.key == "restricted_to_user" for column, _ in report.facts),
        notes=[note for note in report.notes if note.startswith("Restricted:")],
    )
