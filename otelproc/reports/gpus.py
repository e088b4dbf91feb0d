"""The GPU report: one row per GPU, with the jobs that it is allocated to and its latest readings."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from otelproc.accounting.query import ReportQuery
from otelproc.accounting.records import IDLE_UTILIZATION_THRESHOLD
from otelproc.health.results import LEVEL_NAMES
from otelproc.reports.model import Caller, Column, Report

COLUMNS = [
    Column("node", "Node"),
    Column("gpu", "GPU"),
    Column("model", "Model", minor=True),
    Column("state", "State"),
    Column("job_id", "Job"),
    Column("username", "User"),
    Column("account", "Account", minor=True),
    Column("name", "Name", minor=True),
    Column("utilization", "Utilization", "ratio"),
    Column("memory_used", "Memory", "bytes"),
    Column("power", "Power", "watts"),
    Column("temperature", "Temp", "celsius", minor=True),
    Column("finding", "Finding", optional=True),
    Column("mapping", "Mapping", minor=True, optional=True),
    Column("cluster", "Cluster", hidden=True),
    Column("partition", "Partition", hidden=True),
    Column("sm_activity", "SM", "ratio", hidden=True),
    Column("tensor_activity", "Tensor", "ratio", hidden=True),
    Column("memory_limit", "Memory limit", "bytes", hidden=True),
    Column("clock", "Clock", "hertz", hidden=True),
]
READING_NAMES = (
    "utilization",
    "sm_activity",
    "tensor_activity",
    "memory_used",
    "memory_limit",
    "power",
    "temperature",
    "clock",
)
ALLOCATED_STATES = ("allocated", "shared")
NO_SAMPLES_NOTE = "No GPU samples have been received. Run `otelproc doctor` to find the cause."
NO_MATCH_NOTE = "No GPU matches the filters."
_JOB_ATTRIBUTES_BY_COLUMN = {
    "job_id": "job_id",
    "username": "username",
    "account": "account",
    "partition": "partition",
    "name": "job_name",
}


def get_natural_sort_key(text: str) -> list[Any]:
    """Return a key that compares digits numerically, so that gpu2 sorts before gpu10."""
    tokens = re.split(r"([0-9]{1,9})", text)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def format_findings(levels_by_check: Mapping[str, int]) -> str | None:
    """List the checks that have a finding, highest level first. Return None if there are none."""
    checks = sorted(levels_by_check, key=lambda check: (-levels_by_check[check], check))
    return ", ".join(f"{check} ({LEVEL_NAMES[levels_by_check[check]]})" for check in checks) or None


def select_visible_jobs(jobs: Iterable[Mapping[str, str]], caller: Caller) -> list[Mapping[str, str]]:
    return [
        job
        for job in jobs
        if caller.can_view_job(job.get("job_id", ""), job.get("username", ""), job.get("account"))
    ]


def is_idle(state: str, utilization: float | None) -> bool:
    return state in ALLOCATED_STATES and utilization is not None and utilization < IDLE_UTILIZATION_THRESHOLD


def build_gpu_status_row(
    gpu_fields: Mapping[str, str | None],
    jobs: Iterable[Mapping[str, str]],
    readings: Mapping[str, float],
    caller: Caller,
) -> dict[str, Any]:
    """Build one GPU's row. If `caller` may view none of its `jobs`, their fields and `readings` are empty."""
    jobs = list(jobs)
    visible_jobs = select_visible_jobs(jobs, caller)
    row: dict[str, Any] = dict(gpu_fields)
    for key, attribute in _JOB_ATTRIBUTES_BY_COLUMN.items():
        row[key] = ",".join(dict.fromkeys(job.get(attribute, "") for job in visible_jobs))
    visible_readings = readings if visible_jobs or not jobs else {}
    for key in READING_NAMES:
        value = visible_readings.get(key)
        row[key] = None if value is None or math.isnan(value) else value
    return row


def _matches_query(row: Mapping[str, Any], query: ReportQuery) -> bool:
    return query.matches_node(row["node"]) and all(
        not set(row[key].split(",")).isdisjoint(allowed_values) for key, allowed_values in query.conditions
    )


def _get_row_sort_key(row: Mapping[str, Any]) -> tuple[str, list[Any], list[Any]]:
    return row["cluster"], get_natural_sort_key(row["node"]), get_natural_sort_key(row["gpu"])


def build_gpu_report(
    rows: Collection[dict[str, Any]], query: ReportQuery, has_other_samples: bool = False
) -> Report:
    """`has_other_samples` is True if GPUs that `query` does not select were left out of `rows`."""
    selected_rows = sorted((row for row in rows if _matches_query(row, query)), key=_get_row_sort_key)
    allocated_rows = [row for row in selected_rows if row["state"] in ALLOCATED_STATES]
    idle_count = sum(is_idle(row["state"], row["utilization"]) for row in allocated_rows)
    facts = [
        (Column("gpus", "GPUs", "number"), len(selected_rows)),
        (Column("allocated", "Allocated", "number"), len(allocated_rows)),
        (Column("idle", "Allocated but idle", "number"), idle_count),
    ]
    notes = [] if selected_rows else [NO_MATCH_NOTE if rows or has_other_samples else NO_SAMPLES_NOTE]
    columns = COLUMNS
    if len({row["cluster"] for row in selected_rows}) > 1:
        columns = [replace(column, hidden=False) if column.key == "cluster" else column for column in COLUMNS]
    return Report(columns, selected_rows, notes, facts=facts)
