"""Run Slurm's client commands as subprocesses."""

import asyncio
import os
import re
from contextlib import suppress

from otelproc.slurm.json_parser import MAX_REPLY_BYTES
from otelproc.slurm.model import JobSourceError

# These variables change the output of the commands, and an expired SLURM_JWT makes them fail.
_EXCLUDED_VARIABLE_PREFIXES = (
    "SQUEUE_",
    "SINFO_",
    "SCONTROL_",
    "SCANCEL_",
    "SACCT_",
    "SLURM_JWT",
    "SLURM_JSON",
    "SLURM_CLUSTERS",
)
_MAX_STDERR_BYTES = 16 << 20


async def _read_stream(stream: asyncio.StreamReader | None, max_bytes: int) -> bytes:
    assert stream is not None
    try:
        await stream.readexactly(max_bytes + 1)
    except asyncio.IncompleteReadError as end_of_stream:
        return end_of_stream.partial
    raise JobSourceError(f"the output of a Slurm command exceeds the limit of {max_bytes >> 20} MiB")


def build_command_environment() -> dict[str, str]:
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(_EXCLUDED_VARIABLE_PREFIXES)
    }
    return environment | {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}


async def run_slurm_command(*command: str, timeout_seconds: float, ignored_error: str | None = None) -> bytes:
    """Return the command's stdout, or raise JobSourceError.

    A non-zero exit status is accepted if stderr contains `ignored_error`, a message that only
    reports an empty result.
    """
    command_line = " ".join(command)[:60]
    try:
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=build_command_environment(),
        )
    except OSError as error:
        advice = "install Slurm's client commands, or set `endpoint` to use slurmrestd"
        raise JobSourceError(f"cannot run {command[0]}: {error.strerror}; {advice}") from None
    try:
        async with asyncio.timeout(timeout_seconds):
            stdout, stderr = await asyncio.gather(
                _read_stream(process.stdout, MAX_REPLY_BYTES), _read_stream(process.stderr, _MAX_STDERR_BYTES)
            )
            exit_status = await process.wait()
    except TimeoutError:
        raise JobSourceError(f"`{command_line}` timed out after {timeout_seconds:g} s") from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
    if exit_status != 0 and not (ignored_error and ignored_error.encode() in stderr):
        detail = stderr.decode(errors="replace").strip()[-300:] or f"exit status {exit_status}"
        raise JobSourceError(f"`{command_line}` failed: {detail}")
    return stdout


async def fetch_major_version(timeout_seconds: float) -> int:
    output = await run_slurm_command("scontrol", "--version", timeout_seconds=timeout_seconds)
    if match := re.search(rb"(\d+)\.\d+", output):
        return int(match[1])
    raise JobSourceError("the output of `scontrol --version` contains no version number")
