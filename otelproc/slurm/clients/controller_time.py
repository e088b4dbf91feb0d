"""Read the controller's clock."""

import re
from collections.abc import Awaitable, Callable

import msgspec

from otelproc.slurm import json_parser
from otelproc.slurm.clients.commands import run_slurm_command
from otelproc.slurm.model import JobSourceError


async def fetch_sdiag_as_json(timeout_seconds: float) -> bytes:
    """Return the timestamp in the output of `sdiag`, in the format of slurmrestd's `diag` response."""
    output = await run_slurm_command("sdiag", timeout_seconds=timeout_seconds)
    if match := re.search(rb"sdiag output at .*\((\d+)\)", output):
        return msgspec.json.encode({"statistics": {"req_time": int(match[1])}})
    raise JobSourceError("the output of `sdiag` contains no timestamp")


async def fetch_controller_time(fetch_json: Callable[[str], Awaitable[bytes]], node_path: str) -> int:
    """Return the controller's time in seconds since the epoch.

    The `diag` response has a timestamp in every release. If a proxy blocks `diag`, the response
    for `node_path` is used, which has one from 23.11.
    """
    try:
        return json_parser.parse_reply_time_seconds(await fetch_json("diag"))
    except JobSourceError:
        return json_parser.parse_reply_time_seconds(await fetch_json(node_path))
