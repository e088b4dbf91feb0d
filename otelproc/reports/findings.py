"""The reports of stored findings. The report commands load this module, so it must not import the rules."""

from collections.abc import Iterable
from typing import Any

from otelproc.accounting.finding_history import StoredFinding
from otelproc.health.results import LEVEL_NAMES
from otelproc.reports.model import Caller, Column, Report

COLUMNS = [
    Column("level", "Level"),
    Column("node", "Node"),
    Column("gpu", "GPU"),
    Column("check", "Check"),
    Column("jobs", "Affected jobs"),
    Column("since", "Since", "time", minor=True),
    Column("finding", "Finding"),
]
_HISTORY_COLUMNS = [
    *COLUMNS[:4],
    Column("jobs", "Jobs"),
    Column("since", "Since", "time"),
    Column("until", "Until", "time"),
    Column("finding", "Finding"),
]


def format_jobs(jobs: Iterable[tuple[str, str]], caller: Caller) -> str:
    return ", ".join(
        f"{job_id} ({username})" if username else job_id
        for job_id, username in jobs
        if caller.can_view_job(job_id, username)
    )


def _build_history_row(finding: StoredFinding) -> dict[str, Any]:
    return {
        "level": LEVEL_NAMES[finding.level],
        "node": finding.node,
        "gpu": finding.gpu,
        "check": finding.check,
        "since": finding.start_seconds,
        "until": None if finding.is_open else finding.end_seconds,
        "finding": finding.message,
    }


def build_history_report(
    entries: Iterable[tuple[StoredFinding, Iterable[tuple[str, str]]]], caller: Caller
) -> Report:
    """Each of `entries` is a finding, with the id and the username of each job that ran during it."""
    rows = [_build_history_row(finding) | {"jobs": format_jobs(jobs, caller)} for finding, jobs in entries]
    notes = [] if rows else ["No finding was active in this period."]
    return Report(_HISTORY_COLUMNS, rows, notes, "Findings")


def build_job_findings_report(findings: Iterable[StoredFinding]) -> Report:
    sorted_findings = sorted(set(findings), key=lambda finding: (finding.start_seconds, finding))
    columns = [column for column in _HISTORY_COLUMNS if column.key != "jobs"]
    rows = [_build_history_row(finding) for finding in sorted_findings]
    return Report(columns, rows, [], "Findings on the job's GPUs and nodes")
