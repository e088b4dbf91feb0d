"""A daily backup of the history tables of state.db, which is restored if state.db is corrupt or missing."""

import shutil
import sqlite3
import time
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from pathlib import Path

from otelproc.runtime.logs import log

BACKUP_FILE_NAME = "history-backup.db"
BACKUP_INTERVAL_SECONDS = 86400


def is_backup_due(directory: Path) -> bool:
    try:
        modified_seconds = (directory / BACKUP_FILE_NAME).stat().st_mtime
    except FileNotFoundError:
        return True
    return abs(time.time() - modified_seconds) >= BACKUP_INTERVAL_SECONDS


def write_backup(directory: Path, table_names: Collection[str], reserved_bytes: int) -> None:
    """Replace the backup atomically. On OSError or sqlite3.Error, the previous backup is kept."""
    source_path = directory / "state.db"
    temporary_path = directory / f"{BACKUP_FILE_NAME}.new"
    temporary_path.unlink(missing_ok=True)
    required_bytes = source_path.stat().st_size + 2 * reserved_bytes
    if shutil.disk_usage(directory).free < required_bytes:
        raise OSError(f"{directory} has less than the required {required_bytes:,} bytes of free space")
    try:
        with closing(sqlite3.connect(temporary_path, isolation_level=None)) as database:
            database.execute("ATTACH ? AS source", (str(source_path),))
            database.execute("BEGIN")
            tables = database.execute("SELECT name, sql FROM source.sqlite_schema WHERE type = 'table'")
            for table_name, create_statement in tables.fetchall():
                if table_name in table_names:
                    database.execute(create_statement)
                    database.execute(f'INSERT INTO main."{table_name}" SELECT * FROM source."{table_name}"')
            (format_version,) = database.execute("PRAGMA source.user_version").fetchone()
            database.execute(f"PRAGMA main.user_version = {format_version}")
            database.execute("COMMIT")
        temporary_path.replace(directory / BACKUP_FILE_NAME)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_integrity(database: sqlite3.Connection, pragma: str = "quick_check(1)") -> None:
    """Raise sqlite3.DatabaseError if the integrity check `pragma` reports a problem."""
    result = database.execute(f"PRAGMA {pragma}").fetchone()[0]
    if result != "ok":
        raise sqlite3.DatabaseError(result)


def _copy_intact_tables(database: sqlite3.Connection, corrupt_path: Path, table_names: Iterable[str]) -> None:
    """Replace the rows of `table_names` with those in `corrupt_path`, unless one of its tables is corrupt."""
    # The tables refer to each other, so they are copied in one transaction. After an error, closing the
    # connection rolls it back.
    with suppress(sqlite3.DatabaseError):
        database.execute("ATTACH ? AS corrupt", (str(corrupt_path),))
        database.execute("BEGIN")
        for table_name in table_names:
            check_integrity(database, f'corrupt.quick_check("{table_name}")')
            # The backup can predate a migration that added columns.
            schema_query = "SELECT sql FROM corrupt.sqlite_schema WHERE type = 'table' AND name = ?"
            database.execute(f'DROP TABLE main."{table_name}"')
            database.execute(database.execute(schema_query, (table_name,)).fetchone()[0])
            database.execute(f'INSERT INTO main."{table_name}" SELECT * FROM corrupt."{table_name}"')
        database.execute("COMMIT")


def restore_backup(directory: Path, corrupt_path: Path | None) -> None:
    """Create state.db from the backup, if a backup exists.

    If the history tables in the database at `corrupt_path` are intact, their newer rows are used instead.
    """
    backup_path = directory / BACKUP_FILE_NAME
    temporary_path = directory / "restored.db"
    if not backup_path.exists():
        return
    shutil.copyfile(backup_path, temporary_path)
    try:
        with closing(sqlite3.connect(temporary_path, isolation_level=None)) as database:
            check_integrity(database)
            rows = database.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall()
            if corrupt_path:
                _copy_intact_tables(database, corrupt_path, [table_name for (table_name,) in rows])
    except sqlite3.DatabaseError as error:
        log.error("cannot restore the job history because its backup is corrupt", error=str(error))
        temporary_path.unlink()
        backup_path.rename(directory / f"damaged-{int(time.time())}-{BACKUP_FILE_NAME}")
        return
    temporary_path.replace(directory / "state.db")
    backup_time = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(backup_path.stat().st_mtime))
    log.warning("restored the job history", backup_time=backup_time)
