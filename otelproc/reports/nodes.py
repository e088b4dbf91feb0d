"""The GPU report by node: the state of each node's GPUs, with the active findings as an appendix."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from otelproc.reports import findings, gpus
from otelproc.reports.model import Column, Report

STALE_STATE = "stale"
"""The state of a GPU that Slurm lists, and that has no recent sample."""
SUMMED_COLUMNS = [
    Column("gpus", "GPUs", "number"),
    Column("allocated", "Allocated", "number"),
    Column("free", "Free", "number"),
    Column("unknown", "Unknown", "number"),
    Column("stale", "Stale", "number"),
    # These three cover only the allocated GPUs whose utilization is known and visible to the caller.
    Column("measured", "Measured", "number"),
    Column("idle", "Idle", "number"),
    Column("utilization_sum", "Utilization sum", "number"),
    Column("findings", "Findings", "number"),
    Column("critical_findings", "Critical findings", "number"),
]
COLUMNS = [
    Column("cluster", "Cluster"),
    Column("node", "Node"),
    *SUMMED_COLUMNS,
    Column("mapping", "Mapping"),
    Column("last_sample", "Last sample", "time"),
    Column("partitions", "", hidden=True),
    Column("devices", "", hidden=True),
]


class GpuSummary(msgspec.Struct, gc=False):
    gpu: str
    state: str
    utilization: float | None
    level: int
    """The highest level of the GPU's own findings, or 0."""
    jobs: tuple[tuple[str, str], ...]
    """The id and the user name of each job that the caller may view."""


def build_node_row(
    node_fields: Mapping[str, Any], devices: Sequence[GpuSummary], finding_rows: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    states = [device.state for device in devices]
    utilizations = [
        device.utilization
        for device in devices
        if device.utilization is not None and device.state in gpus.ALLOCATED_STATES
    ]
    return {
        **node_fields,
        "gpus": len(devices),
        "allocated": sum(map(states.count, gpus.ALLOCATED_STATES)),
        "free": states.count("free"),
        "unknown": states.count("unknown"),
        "stale": states.count(STALE_STATE),
        "measured": len(utilizations),
        "idle": sum([gpus.is_idle(device.state, device.utilization) for device in devices]),
        "utilization_sum": sum(utilizations),
        "findings": len(finding_rows),
        "critical_findings": [row["level"] for row in finding_rows].count("critical"),
        "devices": devices,
    }


def build_node_report(
    node_rows: list[dict[str, Any]],
    finding_rows: Sequence[dict[str, Any]],
    *,
    clusters: Sequence[str],
    has_samples: bool,
    has_health_checks: bool,
) -> Report:
    """`clusters` and `has_samples` describe the whole service, regardless of the query's filters."""
    report = Report(COLUMNS, node_rows, [], facts=[(Column("clusters", "", hidden=True), clusters)])
    if not has_samples:
        report.notes.append(gpus.NO_SAMPLES_NOTE)
    elif not node_rows:
        report.notes.append(gpus.NO_MATCH_NOTE)
    if has_health_checks:
        columns = [*findings.COLUMNS, Column("cluster", "Cluster", hidden=True)]
        sorted_rows = sorted(finding_rows, key=lambda row: row["level"] != "critical")
        report.appendix["findings"] = Report(columns, sorted_rows, [], "Findings")
    return report
