"""The external commands that `otelproc check` and `otelproc bundle` run. The service runs none of them."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from otelproc.settings.model import MIB, ConfigModel, PositiveDuration

_MAX_OUTPUT_BYTES = 64 * MIB
_ABORT_POLL_SECONDS = 1

Argv = Annotated[tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...], Field(min_length=1)]


class ExternalCommandConfig(ConfigModel):
    command: Argv
    """This list is the program and its arguments. It is run directly, without a shell."""
    timeout: PositiveDuration = 300
    """After this duration, the command and its child processes are killed."""


class ActiveTestConfig(ExternalCommandConfig):
    kind: Literal["nagios", "dcgmi", "rdci", "deviceQuery", "nccl"] = "nagios"
    """This selects the parser for the command's output and exit status."""
    uses_gpus: bool = True
    """If true, the test runs only when all GPUs are free. If the command contains `{gpus}`, which is replaced
    by their indices, the test runs on whichever GPUs are free."""
    min_bandwidth: float = 0
    """An `nccl` test is critical if its average bus bandwidth is below this value, in GB/s."""


class CommandResult(NamedTuple):
    exit_status: int | None
    """None if the command could not be started, timed out or was aborted."""
    output: str
    """Standard output and standard error, interleaved."""
    error_message: str = ""
    has_timed_out: bool = False
    was_aborted: bool = False


def _wait_for_exit(
    process: subprocess.Popen[bytes], timeout_seconds: float, get_abort_reason: Callable[[], str]
) -> CommandResult:
    """Return a result with empty `output`. The process is still running after a timeout or an abort."""
    deadline_seconds = time.monotonic() + timeout_seconds
    while True:
        wait_seconds = max(0, min(_ABORT_POLL_SECONDS, deadline_seconds - time.monotonic()))
        with suppress(subprocess.TimeoutExpired):
            return CommandResult(process.wait(wait_seconds), "")
        if abort_reason := get_abort_reason():
            return CommandResult(None, "", abort_reason, was_aborted=True)
        if time.monotonic() >= deadline_seconds:
            message = f"The command timed out after {timeout_seconds:g} s."
            return CommandResult(None, "", message, has_timed_out=True)


def run_command(
    command: Sequence[str],
    timeout_seconds: float,
    environment: Mapping[str, str | None] | None = None,
    working_directory: Path | None = None,
    get_abort_reason: Callable[[], str] = str,
) -> CommandResult:
    """Run `command` in a new process group, and kill that group afterwards.

    `environment` overrides this process's variables; a value of None unsets one. `get_abort_reason` is called
    every second, and a non-empty result aborts the command.
    """
    variables = {**os.environ, **(environment or {})}
    with tempfile.TemporaryFile() as output_file:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output_file,
                stderr=output_file,
                env={name: value for name, value in variables.items() if value is not None},
                cwd=working_directory,
                start_new_session=True,
            )
        except OSError as error:
            return CommandResult(None, "", f"Cannot run {command[0]}: {error.strerror}.")
        try:
            result = _wait_for_exit(process, timeout_seconds, get_abort_reason)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output_file.seek(0)
        return result._replace(output=output_file.read(_MAX_OUTPUT_BYTES).decode(errors="replace"))
