"""Health findings in SQLite, each with the jobs that ran on its GPU or node while it was active."""

import sqlite3
from collections.abc import Iterable, Sequence
from typing import NamedTuple

SCHEMA = """
CREATE TABLE IF NOT EXISTS findings (
    cluster, node, gpu, check_name, since, level, text, until, is_open,
    PRIMARY KEY (cluster, node, gpu, check_name, since, level)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS findings_by_end ON findings (until);
CREATE TABLE IF NOT EXISTS finding_jobs (
    cluster, node, gpu, check_name, since, level, job_id, username,
    PRIMARY KEY (cluster, node, gpu, check_name, since, level, job_id)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS finding_jobs_by_job ON finding_jobs (job_id);
"""
TABLE_NAMES = ("findings", "finding_jobs")
_KEY_COLUMNS = "cluster, node, gpu, check_name, since, level"
INSERT_FINDING_SQL = "INSERT OR REPLACE INTO findings VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
INSERT_JOB_SQL = "INSERT OR IGNORE INTO finding_jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
DELETE_EXPIRED_SQL = (
    f"DELETE FROM finding_jobs WHERE ({_KEY_COLUMNS}) "
    f"IN (SELECT {_KEY_COLUMNS} FROM findings WHERE until < ?)",
    "DELETE FROM findings WHERE until < ?",
)
KEY_FIELD_COUNT = 6
_DETECTION_DELAY_SECONDS = 3600
"""A finding can start this long after the end of a job that it affected."""


class StoredFinding(NamedTuple):
    """A row of the table `findings`. Its first KEY_FIELD_COUNT fields are the primary key."""

    cluster: str
    node: str
    gpu: str
    """Empty for a finding about the whole node."""
    check: str
    start_seconds: float
    level: int
    message: str
    end_seconds: float
    """The time at which the finding ended or, if it is open, at which it was last confirmed."""
    is_open: bool = False


class FindingHistory:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def list_findings_since(
        self, cluster: str, since_seconds: float
    ) -> Iterable[tuple[StoredFinding, Sequence[tuple[str, str]]]]:
        """Return the findings that were active since `since_seconds`, with their job ids and usernames."""
        jobs_by_finding: dict[StoredFinding, list[tuple[str, str]]] = {}
        query = (
            f"SELECT {_KEY_COLUMNS}, text, until, is_open, job_id, username FROM findings "
            f"LEFT JOIN finding_jobs USING ({_KEY_COLUMNS}) "
            "WHERE cluster = ? AND until + is_open * 300 >= ? "
            "ORDER BY since, node, gpu, length(job_id), job_id"
        )
        for *fields, job_id, username in self._database.execute(query, (cluster, since_seconds)):
            jobs = jobs_by_finding.setdefault(StoredFinding(*fields), [])
            if job_id:
                jobs.append((job_id, username))
        return jobs_by_finding.items()

    def list_run_findings(
        self, cluster: str, job_id: str, start_seconds: float, end_seconds: float
    ) -> list[StoredFinding]:
        query = (
            f"SELECT {_KEY_COLUMNS}, text, until, is_open "
            f"FROM finding_jobs JOIN findings USING ({_KEY_COLUMNS}) "
            "WHERE cluster = ? AND job_id = ? AND until >= ? AND since <= ?"
        )
        latest_start_seconds = end_seconds + _DETECTION_DELAY_SECONDS
        rows = self._database.execute(query, (cluster, job_id, start_seconds, latest_start_seconds))
        return [StoredFinding(*row) for row in rows]
