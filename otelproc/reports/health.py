"""The health report: the active findings, most severe first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from otelproc.health import gpu_rules, node_rules
from otelproc.health.results import LEVEL_NAMES, OK
from otelproc.health.state import EntityHealth, NodeHealth
from otelproc.reports.findings import COLUMNS, format_jobs
from otelproc.reports.gpus import get_natural_sort_key
from otelproc.reports.model import Caller, Column, Report
from otelproc.slurm import hostlist


def iter_finding_rows(
    node: str, entities: Iterable[EntityHealth], caller: Caller
) -> Iterator[dict[str, Any]]:
    for entity in entities:
        for check_name, finding in entity.active_findings.items():
            yield {
                "level": LEVEL_NAMES[finding.level],
                "node": node,
                "gpu": entity.label,
                "check": check_name,
                "jobs": format_jobs(finding.affected_jobs.jobs, caller),
                "since": finding.start_time_seconds,
                "finding": finding.message,
            }


def _find_unknown_checks(health_by_node: Mapping[str, NodeHealth]) -> dict[str, list[str]]:
    """Return, for each check, the nodes on which neither the node nor any GPU has a result."""
    nodes_by_check: dict[str, list[str]] = defaultdict(list)
    for node, node_health in health_by_node.items():
        entities = node_health.list_entities()
        evaluated_checks = {check_name for entity in entities for check_name in entity.levels}
        for check_name in {*gpu_rules.CHECKS, *node_rules.CHECKS} - evaluated_checks:
            nodes_by_check[check_name].append(node)
    return nodes_by_check


def build_health_report(health_by_node: Mapping[str, NodeHealth], caller: Caller) -> Report:
    rows = [
        row
        for node, node_health in health_by_node.items()
        for row in iter_finding_rows(node, node_health.list_entities(), caller)
    ]
    rows.sort(
        key=lambda row: (
            row["level"] != "critical",
            get_natural_sort_key(row["node"]),
            get_natural_sort_key(row["gpu"]),
        )
    )
    reporting_nodes = {
        node: node_health
        for node, node_health in health_by_node.items()
        if node_health.node_entity.levels.get("silent") == OK
    }
    unknown_checks = _find_unknown_checks(reporting_nodes)
    unknown_list = ", ".join(
        name if len(nodes) == len(reporting_nodes) else f"{name} (on {len(nodes)})"
        for name, nodes in sorted(unknown_checks.items())
    )
    notes = (
        [f"These checks have no input, so their level is unknown: {unknown_list}."] if unknown_list else []
    )
    # This is the time of the next-to-last sample, because detecting a missing GPU takes two samples.
    checked_times_seconds = {
        node: max((gpu.previous_sample_time_seconds for gpu in node_health.gpus.values()), default=0)
        for node, node_health in reporting_nodes.items()
    }
    unknown_counts = {name: len(nodes) for name, nodes in unknown_checks.items()}
    unknown_hostlists = {name: hostlist.compress_hosts(nodes) for name, nodes in unknown_checks.items()}
    facts = [
        (Column("nodes", "Reporting nodes", "number"), len(reporting_nodes)),
        (Column("heard", "", hidden=True), sorted(reporting_nodes)),
        (Column("checked", "", hidden=True), checked_times_seconds),
        (Column("unknown", "", hidden=True), unknown_counts),
        (Column("unknown_nodes", "", hidden=True), unknown_hostlists),
    ]
    return Report(COLUMNS, rows, notes, facts=facts)
