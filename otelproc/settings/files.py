"""Read small text files, such as credentials, and reload them when they change."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from otelproc.runtime.logs import log
from otelproc.settings.model import MIB, SetupError

_MAX_FILE_BYTES = 4 * MIB


def read_text(path: Path) -> str:
    """Read a UTF-8 text file of at most 4 MiB. Remove a BOM, and convert all line endings to LF."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise SetupError(f"cannot read {path}: the file is larger than {_MAX_FILE_BYTES // MIB} MiB")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}:{line_number}: the text is not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> list[str]:
    """Return the non-blank lines of `path`, stripped of whitespace. Raise SetupError if there are none."""
    lines = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    if not lines:
        raise SetupError(f"{path} is empty")
    return lines


def _validate_readable(path: Path) -> Path:
    try:
        read_text(path)
    except SetupError as error:
        raise ValueError(str(error)) from None
    return path


ReadableFile = Annotated[Path, AfterValidator(_validate_readable)]


class FileBackedValue[Value]:
    """The result of `load_value`, which is called again when a file in `paths` changes."""

    def __init__(self, load_value: Callable[[], Value], *paths: Path | None) -> None:
        self._load_value = load_value
        self._paths = [path for path in paths if path]
        self._file_versions = self._read_file_versions()
        self._value = load_value()

    def _read_file_versions(self) -> list[tuple[int, int, int]] | None:
        try:
            return [(stat.st_ino, stat.st_ctime_ns, stat.st_size) for stat in map(os.stat, self._paths)]
        except OSError:
            return None

    def get(self) -> Value:
        if self._paths and (file_versions := self._read_file_versions()) != self._file_versions:
            self._file_versions = file_versions
            try:
                self._value = self._load_value()
            except SetupError as error:
                # This is expected during rotation: a certificate and its key are not replaced atomically.
                log.warning("cannot reload a changed file; using its last valid content", error=str(error))
        return self._value
