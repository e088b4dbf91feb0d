"""Find and parse Slurm's configuration files."""

import os
import re
from pathlib import Path

from otelproc.settings.model import SetupError

_SEARCH_DIRECTORIES = ("etc/slurm", "run/slurm/conf", "etc/slurm-llnl", "usr/local/etc")
_MAX_INCLUDE_DEPTH = 8

type ConfLine = dict[str, str]
"""The KEY=VALUE pairs of one logical line, with lower-case keys."""


def find_conf_file(root: Path, name: str) -> Path | None:
    """Search the directory of $SLURM_CONF first, then the standard directories under `root`."""
    directories = [root / directory for directory in _SEARCH_DIRECTORIES]
    if slurm_conf := os.environ.get("SLURM_CONF"):
        directories.insert(0, Path(slurm_conf).parent)
    return next(filter(os.path.isfile, (directory / name for directory in directories)), None)


def read_conf_lines(path: Path, depth: int = 0) -> list[ConfLine]:
    """Parse `path` and the files that it includes. `depth` is the current nesting of includes."""
    try:
        # Slurm reads bytes, so a comment may be in any encoding.
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    uncommented_text = re.sub(r"#.*", "", text)
    logical_lines = re.sub(r"\\[ \t]*\n", "", uncommented_text).split("\n")
    lines = []
    for line in logical_lines:
        if include := re.fullmatch(r"\s*include\s+(\S+)\s*", line, re.IGNORECASE):
            if depth >= _MAX_INCLUDE_DEPTH:
                raise SetupError(f"{path}: includes are nested more than {_MAX_INCLUDE_DEPTH} levels deep")
            lines += read_conf_lines(path.parent / include[1], depth + 1)
        elif pairs := re.findall(r"\b(\w++)\s*=\s*(\S+)", line):
            lines.append({key.lower(): value.strip('"') for key, value in pairs})
    return lines


def read_optional_conf(root: Path, name: str) -> list[ConfLine] | None:
    """Return None if the file does not exist or cannot be read."""
    path = find_conf_file(root, name)
    try:
        return read_conf_lines(path) if path else None
    except SetupError:
        return None


def get_setting(lines: list[ConfLine] | None, key: str) -> str:
    """Return the last value of the lower-case `key`, or "" if it is not set."""
    return next((line[key] for line in reversed(lines or ()) if key in line), "")
