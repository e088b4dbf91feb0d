"""SQLite storage for allocation indexes.

The table `claims` holds the intervals, and `ledgers` holds the watermark (`horizon`) of each index. The
column `ledger` is the name of the index; `since`, `until` and `doubt` are start_ns, end_ns, unknown_reason.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from sys import intern
from typing import Any

import msgspec

from otelproc.attribution.allocation_index import (
    ALLOCATION_RETENTION_NS,
    IN_MEMORY_RETENTION_NS,
    AllocationIndex,
)
from otelproc.attribution.intervals import ALL_NODES, AllocationInterval
from otelproc.slurm.model import JobRun

SCHEMA = """
CREATE TABLE IF NOT EXISTS claims (
    ledger TEXT, id INTEGER, node TEXT, since INTEGER, until INTEGER, doubt TEXT, run BLOB, gpus BLOB,
    PRIMARY KEY (ledger, id)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS claims_by_node ON claims (ledger, node, until);
CREATE INDEX IF NOT EXISTS claims_by_end ON claims (ledger, until);
CREATE TABLE IF NOT EXISTS ledgers (ledger TEXT PRIMARY KEY, horizon INTEGER);
"""

_encode = msgspec.msgpack.Encoder().encode
_run_decoder = msgspec.msgpack.Decoder(JobRun | None)
_decode_gpus = msgspec.msgpack.Decoder(dict[int, float] | None).decode


def _decode_run(encoded: bytes) -> JobRun | None:
    run: JobRun | None = _run_decoder.decode(encoded)
    return run and JobRun(
        intern(run.cluster), run.job_id, run.start, run.restart, run.attributes.intern_strings()
    )


def rename_allocation_index(database: sqlite3.Connection, old_name: str, new_name: str) -> None:
    """Replace the rows of `new_name` with those of `old_name`. A repeated call has no effect."""
    for table in ("claims", "ledgers"):
        if database.execute(f"SELECT 1 FROM {table} WHERE ledger = ?", (old_name,)).fetchone():
            database.execute(f"DELETE FROM {table} WHERE ledger = ?", (new_name,))
            database.execute(f"UPDATE {table} SET ledger = ? WHERE ledger = ?", (new_name, old_name))


class AllocationStore:
    def __init__(self, database: sqlite3.Connection, name: str) -> None:
        self._database = database
        self._name = name
        watermark_row = database.execute("SELECT horizon FROM ledgers WHERE ledger = ?", (name,)).fetchone()
        self._stored_watermark_ns = watermark_row[0] if watermark_row else 0
        (last_id,) = database.execute("SELECT max(id) FROM claims WHERE ledger = ?", (name,)).fetchone()
        recent_intervals = self._select_intervals(
            "claims_by_end", "until > ?", self._stored_watermark_ns - IN_MEMORY_RETENTION_NS
        )
        self.allocation_index = AllocationIndex(
            self._load_intervals, recent_intervals, self._stored_watermark_ns, last_id or 0
        )

    def _select_intervals(
        self, sql_index: str, condition: str, *parameters: object
    ) -> list[AllocationInterval]:
        rows = self._database.execute(
            f"SELECT id, node, run, gpus, since, until, doubt FROM claims INDEXED BY {sql_index} "
            f"WHERE ledger = ? AND {condition}",
            (self._name, *parameters),
        ).fetchall()
        # Each distinct value is decoded once, so that the intervals of a multi-node job share one object.
        runs = {encoded: _decode_run(encoded) for encoded in {row[2] for row in rows}}
        gpu_shares = {encoded: _decode_gpus(encoded) for encoded in {row[3] for row in rows}}
        return [
            AllocationInterval(
                interval_id, intern(node), runs[run], gpu_shares[gpus], start_ns, end_ns, reason
            )
            for interval_id, node, run, gpus, start_ns, end_ns, reason in rows
        ]

    def _load_intervals(self, node: str, start_ns: int, end_ns: int) -> list[AllocationInterval]:
        condition = "node IN (?, ?) AND until > ? AND since < ?"
        return self._select_intervals("claims_by_node", condition, node, ALL_NODES, start_ns, end_ns)

    def iter_pending_statements(self) -> Iterator[tuple[str, Sequence[Sequence[Any]]]]:
        """Yield the SQL statements, each with its parameter rows, that bring the database up to date."""
        allocation_index = self.allocation_index
        if allocation_index.changed_intervals:
            rows = [
                (
                    self._name,
                    interval.id,
                    interval.node,
                    interval.start_ns,
                    interval.end_ns,
                    interval.unknown_reason,
                    _encode(interval.run),
                    _encode(interval.gpus),
                )
                for interval in allocation_index.changed_intervals.values()
            ]
            allocation_index.changed_intervals = {}
            yield "INSERT OR REPLACE INTO claims VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows
        watermark_ns = allocation_index.watermark_ns
        if watermark_ns != self._stored_watermark_ns:
            self._stored_watermark_ns = watermark_ns
            expiry_ns = watermark_ns - ALLOCATION_RETENTION_NS
            yield "INSERT OR REPLACE INTO ledgers VALUES (?, ?)", [(self._name, watermark_ns)]
            yield "DELETE FROM claims WHERE ledger = ? AND until < ?", [(self._name, expiry_ns)]
