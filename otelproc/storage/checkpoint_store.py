"""The state directory, and the SQLite database that stores the checkpoint.

Components modify their state in memory. `commit_checkpoint` first syncs the queue files that this state
refers to, and then writes all changes in one transaction.
"""

import asyncio
import fcntl
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from otelproc.runtime.logs import log
from otelproc.runtime.threads import run_in_daemon_thread
from otelproc.settings.model import MIB, SetupError
from otelproc.storage import backup
from otelproc.storage.persistent_map import PersistentMap
from otelproc.storage.persistent_table import PersistentTable
from otelproc.telemetry.diagnostic import Diagnostic

FORMAT_VERSION = 2
_SCHEMA = "CREATE TABLE IF NOT EXISTS pages (map TEXT, page INTEGER, data BLOB, PRIMARY KEY (map, page))"
_CORRUPTION_ERROR_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_BACKUP_CHECK_INTERVAL_SECONDS = 600

type ParameterRows = Sequence[Sequence[Any]]


def sync_paths(paths: Iterable[Path]) -> None:
    """Call fsync on each file or directory in `paths` that still exists."""
    for path in paths:
        with suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


class CheckpointStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.was_corrupt = False
        self.commit_count = 0
        self.is_committing = False
        self.history_tables: set[str] = set()
        """The tables to back up. The other tables are snapshots, which would be stale when restored."""
        self._backup_error = ""
        self._maps: dict[str, Any] = {}
        """The open PersistentMap and PersistentTable objects."""
        self._staged_statements: list[tuple[str, ParameterRows]] = []
        self._unsynced_paths: set[Path] = set()
        self.rename_rollbacks: list[Callable[[], object]] = []
        """`close` calls these to revert the renames that no checkpoint has recorded. Otherwise the previous
        config would not find its data after a failed start."""
        self._reserve_path = directory / "reserve"
        """A preallocated file that is deleted at startup, so that the service can start on a full disk."""
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock_descriptor = os.open(directory / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._reserve_path.unlink(missing_ok=True)
            self._min_free_bytes = min(64 * MIB, shutil.disk_usage(directory).total // 8)
            self._open_database()
        except BlockingIOError:
            os.close(self._lock_descriptor)
            raise SetupError(
                f"another otelproc is using {directory}; give each process its own service.state_dir"
            ) from None
        except (OSError, sqlite3.Error) as error:
            reason = getattr(error, "strerror", None) or error
            raise SetupError(
                f"cannot use the state directory {directory}: {reason}; check service.state_dir"
            ) from None
        self.is_disk_full = False
        self.check_free_space()

    def _open_database(self) -> None:
        path = self.directory / "state.db"
        if not path.exists() or path.stat().st_size == 0:
            backup.restore_backup(self.directory, None)
        try:
            self._connect_writer(path)
        except sqlite3.DatabaseError as error:
            primary_error_code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            if primary_error_code not in _CORRUPTION_ERROR_CODES:
                raise
            self._writer.close()
            prefix = f"damaged-{int(time.time())}-"
            for database_file in self.directory.glob("state.db*"):
                database_file.rename(self.directory / f"{prefix}{database_file.name}")
            self.was_corrupt = True
            log.error("state.db is corrupt and was renamed; the queues are kept", error=str(error))
            backup.restore_backup(self.directory, self.directory / f"{prefix}state.db")
            self._connect_writer(path)
        self.database = sqlite3.connect(path, isolation_level=None)
        """The connection for reads and for creating tables at startup. Write with `stage_statement`."""

    def _connect_writer(self, path: Path) -> None:
        path.touch(0o600)
        self._writer = sqlite3.connect(path, check_same_thread=False)
        (stored_version,) = self._writer.execute("PRAGMA user_version").fetchone()
        if stored_version > FORMAT_VERSION:
            raise SetupError(
                f"{path} has format {stored_version}, from a newer otelproc; this version supports formats "
                f"up to {FORMAT_VERSION}, so upgrade otelproc or change service.state_dir"
            )
        backup.check_integrity(self._writer)
        for pragma in ("journal_mode = WAL", "synchronous = FULL", f"journal_size_limit = {8 * MIB}"):
            self._writer.execute(f"PRAGMA {pragma}")
        self._writer.execute(_SCHEMA)
        if stored_version < FORMAT_VERSION:
            self._writer.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def close(self) -> None:
        for revert_rename in reversed(self.rename_rollbacks):
            revert_rename()
        self.database.close()
        self._writer.close()
        os.close(self._lock_descriptor)

    def open_persistent_map(
        self, name: str, key_type: Any, value_type: Any, entries_per_page: int = 16
    ) -> PersistentMap[Any, Any]:
        """Load the map `name` from the last checkpoint. msgspec must support `key_type` and `value_type`."""
        return self._load_pages(
            name, lambda pages: PersistentMap(pages, key_type, value_type, entries_per_page)
        )

    def open_persistent_table(self, name: str, dtype: DTypeLike) -> PersistentTable:
        """Load the table `name`, whose rows have the structured type `dtype`, from the last checkpoint."""
        return self._load_pages(name, lambda pages: PersistentTable(pages, dtype))

    def _load_pages[Container](
        self, name: str, build_container: Callable[[Iterable[tuple[int, bytes]]], Container]
    ) -> Container:
        if name not in self._maps:
            pages = self.database.execute("SELECT page, data FROM pages WHERE map = ? ORDER BY page", (name,))
            try:
                self._maps[name] = build_container(pages)
            except (ValueError, TypeError) as error:
                log.error("a map in state.db is corrupt and was reset to empty", map=name, error=str(error))
                self.was_corrupt = True
                self.stage_statement("DELETE FROM pages WHERE map = ?", [(name,)])
                self._maps[name] = build_container(())
        container: Container = self._maps[name]
        return container

    def has_maps(self, prefix: str) -> bool:
        """Return whether the database contains a map whose name starts with `prefix`."""
        query = "SELECT 1 FROM pages WHERE substr(map, 1, ?) = ?"
        return bool(self.database.execute(query, (len(prefix), prefix)).fetchone())

    def rename_map(self, old_name: str, new_name: str) -> None:
        """Rename a map before it is opened. The rename is idempotent, and is committed immediately."""
        if self.database.execute("SELECT 1 FROM pages WHERE map = ?", (old_name,)).fetchone():
            self.database.execute("DELETE FROM pages WHERE map = ?", (new_name,))
            update_name = partial(self.database.execute, "UPDATE pages SET map = ? WHERE map = ?")
            update_name((new_name, old_name))
            self.rename_rollbacks.append(partial(update_name, (old_name, new_name)))

    def stage_statement(self, statement: str, rows: ParameterRows) -> None:
        """Execute `statement` once for each row of parameters in the next checkpoint's transaction."""
        if rows:
            self._staged_statements.append((statement, rows))

    def stage_changes(self) -> None:
        """Add the changed pages of all maps to the next checkpoint."""
        updated_pages = []
        deleted_pages = []
        for map_name, persistent_map in self._maps.items():
            for page_number, encoded_page in persistent_map.pop_changed_pages():
                if encoded_page:
                    updated_pages.append((map_name, page_number, encoded_page))
                else:
                    deleted_pages.append((map_name, page_number))
        self.stage_statement("INSERT OR REPLACE INTO pages VALUES (?, ?, ?)", updated_pages)
        self.stage_statement("DELETE FROM pages WHERE map = ? AND page = ?", deleted_pages)

    async def commit_checkpoint(self, paths: Iterable[Path]) -> None:
        """Sync `paths`, then commit the staged statements.

        After an OSError or sqlite3.Error, the next call retries the same paths and statements.
        """
        self._unsynced_paths.update(paths)
        if self._unsynced_paths or self._staged_statements:
            # Statements that are staged while the thread runs belong to the next checkpoint.
            statements = self._staged_statements.copy()
            self.is_committing = True  # It stays set until a retry after an error succeeds.
            await asyncio.to_thread(self._write_checkpoint, self._unsynced_paths, statements)
            self.is_committing = False
            self._unsynced_paths = set()
            del self._staged_statements[: len(statements)]
        self.rename_rollbacks.clear()
        self.commit_count += 1

    def _write_checkpoint(
        self, paths: Iterable[Path], statements: Iterable[tuple[str, ParameterRows]]
    ) -> None:
        sync_paths(paths)
        with self._writer:
            for statement, rows in statements:
                self._writer.executemany(statement, rows)

    async def run_daily_backups(self) -> None:
        while self.history_tables:
            try:
                if backup.is_backup_due(self.directory):
                    await run_in_daemon_thread(
                        partial(
                            backup.write_backup, self.directory, self.history_tables, self._min_free_bytes
                        )
                    )
                self._backup_error = ""
            except (OSError, sqlite3.Error) as error:
                self._backup_error = str(error)
                log.error("cannot back up the job history", error=str(error))
            await asyncio.sleep(_BACKUP_CHECK_INTERVAL_SECONDS)

    def iter_diagnostics(self) -> Iterator[Diagnostic]:
        if self._backup_error:
            yield Diagnostic("problem", "backup", f"The job history backup failed: {self._backup_error}.")
        if self.was_corrupt:
            yield Diagnostic(
                "warning", "state", "state.db was corrupt at startup. See the log for what was restored."
            )

    def check_free_space(self) -> None:
        """Update `is_disk_full`, and create the reserve file if there is space for it.

        Ingest queues must refuse requests before the disk is completely full, because moving data from
        them to the sending queues requires free space.
        """
        with suppress(OSError):
            self.is_disk_full = shutil.disk_usage(self.directory).free < self._min_free_bytes
            if not self.is_disk_full and not self._reserve_path.exists():
                with self._reserve_path.open("wb") as file:
                    os.posix_fallocate(file.fileno(), 0, self._min_free_bytes // 8)
