"""The queries with which the job history is corrected and priced again."""

import sqlite3

from otelproc.accounting.history import RunKey

type PageCursor = tuple[float, str, int]
"""The end, the job id and the start of the last run of a page."""


def list_job_keys(database: sqlite3.Connection, cluster: str, job_id: str) -> list[RunKey]:
    sql = "SELECT cluster, job_id, start FROM run_records WHERE job_id = ? AND cluster = ?"
    return database.execute(sql, (job_id, cluster)).fetchall()


def find_end_range(database: sqlite3.Connection) -> tuple[float, float] | None:
    """Return the earliest and the latest end of a stored run, or None if there is none."""
    sql = 'SELECT (SELECT min("end") FROM runs), (SELECT max("end") FROM runs)'
    earliest_seconds, latest_seconds = database.execute(sql).fetchone()
    return None if earliest_seconds is None else (earliest_seconds, latest_seconds)


def list_run_page(
    database: sqlite3.Connection, cluster: str, cursor: PageCursor, until_seconds: float, limit: int
) -> list[PageCursor]:
    """Return the runs after `cursor` that started before `until_seconds`, in the order of their ends."""
    sql = (
        'SELECT "end", job_id, start FROM runs WHERE ("end", job_id, cluster, start) > (?, ?, ?, ?) '
        'AND +cluster = ? AND +start < ? ORDER BY "end", job_id, cluster, start LIMIT ?'
    )
    end_seconds, job_id, start_seconds = cursor
    parameters = (end_seconds, job_id, cluster, start_seconds, cluster, until_seconds, limit)
    return database.execute(sql, parameters).fetchall()


def sum_unpriced_seconds(
    database: sqlite3.Connection, cluster: str, since_seconds: float
) -> dict[str | None, float]:
    """Return the GPU time without a price by GPU type, unless missing energy readings are the cause."""
    sql = (
        'SELECT gpu_type, total(unpriced) FROM runs WHERE "end" > ? AND +cluster = ? '
        "AND unpriced > unmetered_priced GROUP BY gpu_type"
    )
    return dict(database.execute(sql, (since_seconds, cluster)).fetchall())
