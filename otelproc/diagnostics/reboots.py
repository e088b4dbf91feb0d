"""`reboots.json`, the record of the reboots that `otelproc check` has requested."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec

from otelproc.settings.model import SetupError


class RebootRecord(msgspec.Struct):
    """The field names are the keys in the file."""

    time: float
    """The time of the request, in seconds since the epoch."""
    cause: str
    """The names of the critical checks, joined by ", "."""
    by_power: bool = False
    """True if the node was power-cycled with `power_command`."""
    is_resumed: bool = False


class _RebootsFile(msgspec.Struct):
    format: Literal[1] = 1
    nodes: dict[str, RebootRecord] = {}


def read_reboots(path: Path) -> dict[str, RebootRecord]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_RebootsFile).nodes
    except FileNotFoundError:
        return {}
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(
            f"cannot read the reboot records in {path}: {error}; `otelproc check --clear` resets the file"
        ) from None


def write_reboots(path: Path, records_by_node: dict[str, RebootRecord]) -> None:
    """Replace the file atomically."""
    temporary_path = path.with_suffix(".new")
    with temporary_path.open("wb") as file:
        file.write(msgspec.json.encode(_RebootsFile(1, records_by_node)))
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


@contextmanager
def lock_reboots_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock, because two concurrent runs would both reboot the same node."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise SetupError(f"cannot write the reboot records in {path}: {error.strerror}") from None
