"""The appendix `actions` of the job report: what `otelproc enforce` did about the job."""

from collections.abc import Iterable, Mapping

from otelproc.accounting.action_history import PolicyAction
from otelproc.reports.model import Column, Report

OUTCOME_COLUMNS = [
    Column("rule", "Rule"),
    Column("action", "Action"),
    Column("result", "Result"),
    Column("finding", "Finding"),
]


def build_actions_report(actions: Iterable[PolicyAction], jobs_by_id: Mapping[str, str]) -> Report:
    """`jobs_by_id` maps each raw job ID to the ID that squeue shows."""
    rows = [
        {
            "time": action.time_seconds,
            "job": jobs_by_id[action.job_id],
            "rule": action.rule,
            "action": action.action_type,
            "result": action.result,
            "finding": action.finding,
        }
        for action in sorted(actions, key=lambda action: action.time_seconds)
    ]
    columns = [Column("time", "Time", "time"), Column("job", "Job", hidden=len(jobs_by_id) == 1)]
    return Report([*columns, *OUTCOME_COLUMNS], rows, [], "Policy actions")
