"""Writes to the job history, and serves the records that no checkpoint has committed yet."""

from collections.abc import Sequence

import msgspec

from otelproc.accounting import finding_history, history
from otelproc.accounting.history import RunHistory, RunKey, get_run_key
from otelproc.accounting.records import RunRecord
from otelproc.storage.checkpoint_store import CheckpointStore

_decode_record = msgspec.msgpack.Decoder(RunRecord).decode


def copy_record(record: RunRecord) -> RunRecord:
    """Return a deep copy, in a tenth of the time that `copy.deepcopy` takes."""
    return _decode_record(msgspec.msgpack.encode(record))


class HistoryWriter:
    def __init__(self, checkpoint_store: CheckpointStore) -> None:
        history.create_tables(checkpoint_store.database)
        checkpoint_store.database.executescript(finding_history.SCHEMA)
        checkpoint_store.history_tables.update(history.TABLE_NAMES)
        self._checkpoint_store = checkpoint_store
        self._history = RunHistory(checkpoint_store.database)
        self._recent_records: dict[RunKey, tuple[int, RunRecord]] = {}
        """Each record is stored with the commit count at the time when it was written."""

    def get_recent_records(self) -> dict[RunKey, RunRecord]:
        """Return the records that may not have been committed yet. The caller must not modify them."""
        return {key: record for key, (_, record) in self._recent_records.items()}

    def find_record(self, key: RunKey) -> RunRecord | None:
        """Return a copy that the caller may modify while a report's thread reads the recent records."""
        if key in self._recent_records:
            return copy_record(self._recent_records[key][1])
        return self._history.find_record(key)

    def write_changes(self, reopened_keys: Sequence[RunKey], finished_records: Sequence[RunRecord]) -> None:
        statements = (
            *history.build_delete_statements(reopened_keys),
            *history.build_insert_statements(finished_records),
        )
        for sql, rows in statements:
            self._checkpoint_store.stage_statement(sql, rows)
        for key in reopened_keys:
            self._recent_records.pop(key, None)
        for record in finished_records:
            self._recent_records[get_run_key(record.run)] = (self._checkpoint_store.commit_count, record)

    def evict_committed_records(self) -> None:
        self._recent_records = {
            key: (commit_count, record)
            for key, (commit_count, record) in self._recent_records.items()
            if self._checkpoint_store.commit_count - commit_count < 2
        }
