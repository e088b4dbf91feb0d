"""Finished runs in SQLite. Rows are clustered by end time, so a time range is read with one range scan."""

import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import msgspec

from otelproc.accounting.correction import apply_segments
from otelproc.accounting.query import Period, ReportQuery
from otelproc.accounting.query_keys import RUN_SORT_EXPRESSIONS
from otelproc.accounting.records import RunRecord, UsageTotals
from otelproc.accounting.summary import RunSummary, summarize_run
from otelproc.slurm.model import JobRun

# The stored column names, in the order of the fields of RunSummary and UsageTotals. They must not change.
_SUMMARY_COLUMNS = (
    "job_id",
    "job_name",
    "username",
    "account",
    "partition",
    "qos",
    "num_nodes",
    "array_job_id",
    "array_task_id",
    "cluster",
    "restart",
    "start",
    "end",
    "is_running",
    "nodes",
    "gpu_type",
    "gpus",
    "memory_peak",
    "slurm_state",
    "exit_code",
    "is_end_unknown",
    "currency",
)
_TOTALS_COLUMNS = (
    "allocated",
    "observed",
    "busy",
    "idle",
    "metered",
    "energy",
    "co2",
    "cost",
    "estimated",
    "unpriced",
    "unmetered_priced",
)
_DEFAULTS_BY_ADDED_COLUMN = {
    "slurm_state": "''",
    "exit_code": "''",
    "is_end_unknown": "0",
    "currency": "''",
    "unpriced": "0",
    "unmetered_priced": "0",
}
"""The columns that format 1 lacks."""
_COLUMNS = ", ".join(f'"{name}"' for name in (*_SUMMARY_COLUMNS, *_TOTALS_COLUMNS))
_RUNS_PER_WINDOW = 12_000
_KEY_CONDITION = "job_id = ? AND cluster = ? AND start = ?"
_DEFAULT_ORDER = "start, length(job_id), job_id"
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS runs ({_COLUMNS}, PRIMARY KEY ("end", job_id, cluster, start)) WITHOUT ROWID;
CREATE UNIQUE INDEX IF NOT EXISTS runs_by_id ON runs (job_id, cluster, start);
CREATE INDEX IF NOT EXISTS runs_by_array ON runs (array_job_id) WHERE array_job_id != '';
CREATE TABLE IF NOT EXISTS run_records (job_id, cluster, start, record BLOB, UNIQUE (job_id, cluster, start));
"""
TABLE_NAMES = ("runs", "run_records")
_decode_record = msgspec.msgpack.Decoder(RunRecord).decode

type SqlStatement = tuple[str, Sequence[Sequence[Any]]]
type RunKey = tuple[str, str, int]
"""A run's cluster, job id and start time in seconds since the epoch."""


def get_run_key(run: JobRun) -> RunKey:
    return run.cluster, run.attributes.job_id, run.start


def create_tables(database: sqlite3.Connection) -> None:
    """Create the tables, or migrate those of format 1 in one transaction."""
    database.executescript(_SCHEMA)
    if not database.execute("SELECT 1 FROM pragma_table_info('runs') WHERE name = 'unpriced'").fetchone():
        additions = "".join(
            f"ALTER TABLE runs ADD COLUMN {name} DEFAULT {default};"
            for name, default in _DEFAULTS_BY_ADDED_COLUMN.items()
        )
        with database:
            database.executescript(f"BEGIN; {additions} UPDATE runs SET unpriced = allocated WHERE cost = 0;")
            # A run with several GPU types can have a price for only some of them.
            keys = database.execute(
                "SELECT cluster, job_id, start FROM runs WHERE gpu_type IS NULL AND cost > 0"
            )
            for record in filter(None, map(RunHistory(database).find_record, keys.fetchall())):
                for statement, rows in build_insert_statements([record]):
                    database.executemany(statement, rows)


def _build_summary_insert(table: str, summaries: Iterable[RunSummary]) -> SqlStatement:
    placeholders = _format_placeholders(len(_SUMMARY_COLUMNS) + len(_TOTALS_COLUMNS))
    rows = [(*summary[:-1], *summary.totals) for summary in summaries]
    return f"INSERT OR REPLACE INTO {table} ({_COLUMNS}) VALUES ({placeholders})", rows


def build_insert_statements(records: Sequence[RunRecord]) -> Iterator[SqlStatement]:
    summaries = [summarize_run(apply_segments(record)) for record in records]
    yield _build_summary_insert("runs", summaries)
    record_rows = [
        (summary.job_id, summary.cluster, summary.start, msgspec.msgpack.encode(record))
        for summary, record in zip(summaries, records, strict=True)
    ]
    yield "INSERT OR REPLACE INTO run_records VALUES (?, ?, ?, ?)", record_rows


def build_delete_statements(keys: Sequence[RunKey]) -> Iterator[SqlStatement]:
    rows = [(job_id, cluster, start_seconds) for cluster, job_id, start_seconds in keys]
    for table in TABLE_NAMES:
        yield f"DELETE FROM {table} WHERE {_KEY_CONDITION}", rows


def build_expiry_statements(cutoff_seconds: float) -> Iterator[SqlStatement]:
    """Yield the statements that delete the runs that ended before `cutoff_seconds`."""
    expired_keys = 'SELECT job_id, cluster, start FROM runs WHERE "end" < ?'
    yield f"DELETE FROM run_records WHERE (job_id, cluster, start) IN ({expired_keys})", [(cutoff_seconds,)]
    yield 'DELETE FROM runs WHERE "end" < ?', [(cutoff_seconds,)]


def _format_placeholders(count: int) -> str:
    return ", ".join("?" * count)


def _build_containment_condition(
    query: ReportQuery, period: Period, group_by: Sequence[str]
) -> tuple[str, list[object]]:
    """Return the SQL condition, and its parameters, for the runs that need neither clipping nor splitting."""
    conditions = ['start >= ? AND +"end" <= ?']
    if "gpu_type" in group_by:
        conditions.append("gpu_type NOT NULL")
    if query.nodes:
        conditions.append("all_selected(nodes)")
    return " AND ".join(conditions), [period.since, period.until]


class RunHistory:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    @classmethod
    def create_empty(cls) -> RunHistory:
        return cls(sqlite3.connect(":memory:").executescript(_SCHEMA).connection)

    def find_record(self, key: RunKey) -> RunRecord | None:
        """Return the record as it is stored, without `apply_segments`."""
        cluster, job_id, start_seconds = key
        sql = f"SELECT record FROM run_records WHERE {_KEY_CONDITION}"
        row = self._database.execute(sql, (job_id, cluster, start_seconds)).fetchone()
        return _decode_record(row[0]) if row else None

    def select_stored_keys(self, keys: Sequence[RunKey]) -> set[RunKey]:
        sql = (
            "SELECT cluster, job_id, start FROM json_each(?) CROSS JOIN run_records "
            "ON (cluster, job_id, start) = "
            "(json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'))"
        )
        return set(self._database.execute(sql, (msgspec.json.encode(keys).decode(),)))

    def _prepare_from_clause(
        self, query: ReportQuery, min_end_seconds: float = 0, max_end_seconds: float = math.inf
    ) -> tuple[str, list[object]]:
        """Return the FROM and WHERE clauses with their parameters, and register their SQL functions.

        They select only runs that end after `min_end_seconds` and no later than `max_end_seconds`.
        """
        # With a job id, the unary plus makes SQLite use the id indexes instead of scanning the time range.
        end_column = '+"end"' if query.job else '"end"'
        conditions = [f"{end_column} > ? AND {end_column} <= ? AND start < ?"]
        parameters: list[object] = [max(query.since, min_end_seconds), max_end_seconds, query.until]
        for column, allowed_values in query.run_conditions:
            conditions.append(f'"{column}" IN ({_format_placeholders(len(allowed_values))})')
            parameters += allowed_values
        if query.states == {"running"}:  # Only finished runs are stored, so no row needs to be read.
            conditions.append("FALSE")
        elif query.states:
            placeholders = _format_placeholders(len(query.states))
            run_state = "iif(is_running, 'running', 'ended')"
            conditions.append(f"({run_state} IN ({placeholders}) OR slurm_state IN ({placeholders}))")
            parameters += (*query.states, *query.states)
        if query.only is not None:
            conditions.append(
                f"(username = ? OR account IN ({_format_placeholders(len(query.only_accounts))}))"
            )
            parameters += (query.only, *query.only_accounts)
        if query.nodes:
            hosts = query.hosts
            self._database.create_function(
                "any_selected", 1, lambda nodes: not hosts.isdisjoint(nodes.split(","))
            )
            self._database.create_function(
                "all_selected", 1, lambda nodes: hosts.issuperset(nodes.split(","))
            )
            if len(hosts) == 1:  # This spares most rows the call to Python.
                conditions.append("instr(nodes, ?)")
                parameters += hosts
            conditions.append("any_selected(nodes)")
        if query.job:
            job_conditions = []
            for attributes in query.job_alternatives:
                job_conditions.append(
                    " AND ".join(f"{column} = ? AND {column} != ''" for column in attributes)
                )
                parameters += attributes.values()
            conditions.append(f"({' OR '.join(job_conditions)})")
        return f"FROM runs WHERE {' AND '.join(conditions)}", parameters

    def iter_summaries(self, query: ReportQuery, limit: int) -> Iterator[RunSummary]:
        """Yield the `limit` runs that ended last, ordered by start time. A negative `limit` yields all."""
        from_clause, parameters = self._prepare_from_clause(query)
        subquery = f"SELECT {_COLUMNS} {from_clause}"
        if limit >= 0:
            subquery += f' ORDER BY "end" DESC LIMIT {limit}'
        return self._select_summaries(f"SELECT * FROM ({subquery}) ORDER BY {_DEFAULT_ORDER}", parameters)

    def iter_sorted_summaries(
        self, query: ReportQuery, unstored_summaries: Iterable[RunSummary], *, include_stored: bool
    ) -> Iterator[RunSummary]:
        """Yield the first `query.limit` runs in the order of `query.sort_keys`. Unknown values come last."""
        self._database.execute(f"CREATE TEMP TABLE IF NOT EXISTS unstored_runs ({_COLUMNS})")
        self._database.execute("DELETE FROM unstored_runs")
        self._database.executemany(*_build_summary_insert("unstored_runs", unstored_summaries))
        subquery = "SELECT * FROM unstored_runs"
        parameters: list[object] = []
        if include_stored:
            from_clause, parameters = self._prepare_from_clause(query)
            subquery += f" UNION ALL SELECT {_COLUMNS} {from_clause}"
        order = "".join(
            f"{expression} {'DESC' if key.is_descending else 'ASC'} NULLS LAST, "
            for key in query.sort_keys
            for expression in RUN_SORT_EXPRESSIONS[key.field]
        )
        sql = f"SELECT * FROM ({subquery}) ORDER BY {order}{_DEFAULT_ORDER} LIMIT {query.limit or -1}"
        return self._select_summaries(sql, parameters)

    def _select_summaries(self, sql: str, parameters: Sequence[object]) -> Iterator[RunSummary]:
        rows = self._database.execute(sql, parameters)
        totals_index = len(_SUMMARY_COLUMNS)
        return (
            RunSummary._make((*row[:totals_index], UsageTotals._make(row[totals_index:]))) for row in rows
        )

    def count_runs_without_state(self, query: ReportQuery) -> int:
        from_clause, parameters = self._prepare_from_clause(query)
        sql = f"SELECT count(*) {from_clause} AND slurm_state = ''"
        return int(self._database.execute(sql, parameters).fetchone()[0])

    def iter_group_totals(
        self, query: ReportQuery, group_by: Sequence[str]
    ) -> Iterator[tuple[tuple[Any, ...], int, UsageTotals]]:
        """Yield group keys, run counts and subtotals, for the runs that lie entirely within one period."""
        key_columns = ", ".join("?" if column == "month" else f'"{column}"' for column in group_by)
        group_columns = ", ".join(f'"{column}"' for column in group_by if column != "month") or "NULL"
        sums = ", ".join(f"total({column})" for column in _TOTALS_COLUMNS)
        count_index = len(group_by)
        for period in query.periods:
            condition, condition_parameters = _build_containment_condition(query, period, group_by)
            key_parameters = [period.month] * group_by.count("month")
            for window in pairwise(self._iter_window_boundaries(period)):
                from_clause, parameters = self._prepare_from_clause(query, *window)
                sql = (
                    f"SELECT {key_columns}, count(*), {sums} {from_clause} AND {condition} "
                    f"GROUP BY {group_columns}"
                )
                for row in self._database.execute(sql, [*key_parameters, *parameters, *condition_parameters]):
                    yield row[:count_index], row[count_index], UsageTotals._make(row[count_index + 1 :])

    def _iter_window_boundaries(self, period: Period) -> Iterator[float]:
        """Split `period` by the runs' ends, because SQLite groups rows faster if it sorts them in memory."""
        sql = 'SELECT "end" FROM runs WHERE "end" > ? AND "end" < ? ORDER BY "end" LIMIT 1 OFFSET ?'
        row = (period.since,)
        while row:
            yield row[0]
            row = self._database.execute(sql, (row[0], period.until, _RUNS_PER_WINDOW)).fetchone()
        yield period.until

    def iter_clipped_records(self, query: ReportQuery, group_by: Sequence[str]) -> Iterator[RunRecord]:
        """Yield the runs that match `query` but that `iter_group_totals` omits."""
        for period in query.periods:
            # The last period also selects the runs that end after the query's time range.
            max_end_seconds = period.until if period.until < query.until else math.inf
            from_clause, parameters = self._prepare_from_clause(query, period.since, max_end_seconds)
            condition, condition_parameters = _build_containment_condition(query, period, group_by)
            sql = f"SELECT cluster, job_id, start {from_clause} AND NOT ({condition})"
            keys = self._database.execute(sql, parameters + condition_parameters)
            yield from map(apply_segments, filter(None, map(self.find_record, keys)))
