"""The warnings and cancellations of `otelproc enforce` in SQLite, by run."""

import sqlite3
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from otelproc.accounting.history import RunKey

TABLE_NAME = "policy_actions"
# The rowid gives the order of a run's actions, which the times do not after a step of the clock.
SCHEMA = """
CREATE TABLE IF NOT EXISTS policy_actions (
    cluster, job_id, start, rule, action, result, finding, evidence_time, idle_seconds, grace_seconds, time
);
CREATE INDEX IF NOT EXISTS policy_actions_by_run ON policy_actions (cluster, job_id, start);
CREATE INDEX IF NOT EXISTS policy_actions_by_time ON policy_actions (time);
"""
DELETE_EXPIRED_SQL = "DELETE FROM policy_actions WHERE time < ?"
_RUN_CONDITION = "cluster = ? AND job_id = ? AND start = ?"

type ActionType = Literal["warn", "cancel"]
type ActionResult = Literal["done", "failed", "skipped", "unconfirmed"]
"""`unconfirmed` is recorded before a cancellation, and remains if the command is killed during it."""


class PolicyAction(NamedTuple):
    """A row of the table `policy_actions`. All times are those of the service's clock."""

    cluster: str
    job_id: str
    run_start: int
    rule: str
    action_type: ActionType
    result: ActionResult
    finding: str
    evidence_time_seconds: float
    """The time of the evidence on which the action was based."""
    idle_seconds: float = 0
    """The verified idle time at `evidence_time_seconds`."""
    grace_seconds: float | None = None
    """The grace period that a warning announced, or None if it announced no cancellation."""
    time_seconds: float = 0
    """The time at which the service recorded the action."""


def build_insert_statements(actions: Sequence[PolicyAction]) -> list[tuple[str, Sequence[Sequence[Any]]]]:
    """Only the latest of repeated failures is kept, so that retries do not grow the table."""
    delete_sql = (
        f"DELETE FROM policy_actions WHERE {_RUN_CONDITION} AND rule = ? AND action = ? "
        "AND result IN (?, 'unconfirmed') AND result != 'done'"
    )
    insert_sql = f"INSERT INTO policy_actions VALUES ({', '.join('?' * len(PolicyAction._fields))})"
    return [(delete_sql, [action[:6] for action in actions]), (insert_sql, actions)]


def list_actions(database: sqlite3.Connection, run_keys: Iterable[RunKey]) -> list[PolicyAction]:
    """Return the actions of each run, in the order in which they were recorded."""
    query = f"SELECT * FROM policy_actions WHERE {_RUN_CONDITION} ORDER BY rowid"
    return [PolicyAction(*row) for key in run_keys for row in database.execute(query, key)]
