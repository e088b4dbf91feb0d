"""Query the controller through Slurm's commands, in JSON only: a job name can forge text output."""

from collections.abc import Mapping

from otelproc.slurm.clients.commands import fetch_major_version, run_slurm_command
from otelproc.slurm.clients.controller_time import fetch_sdiag_as_json
from otelproc.slurm.model import JobSourceError

# --local overrides FederationParameters=fed_display, which adds other clusters' jobs and nodes.
_COMMANDS_UNTIL_22_05 = {
    "jobs": ("squeue", "--local", "--all", "--json"),
    "nodes": ("sinfo", "--local", "--all", "--json"),
}
_COMMANDS_FROM_23_02 = {
    "jobs": ("scontrol", "--local", "--all", "--details", "--json", "show", "job"),
    "nodes": ("scontrol", "--local", "--all", "--details", "--json", "show", "node"),
}


class SlurmctldClient:
    api_version = 0

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._commands: Mapping[str, tuple[str, ...]] = {}

    async def close(self) -> None:
        pass

    async def fetch_json(self, path: str) -> bytes:
        if path == "diag":
            return await fetch_sdiag_as_json(self._timeout_seconds)
        # The version is checked again with each node list and after a failure, to detect an upgrade.
        if not self._commands or path == "nodes":
            major_version = await fetch_major_version(self._timeout_seconds)
            self._commands = _COMMANDS_FROM_23_02 if major_version >= 23 else _COMMANDS_UNTIL_22_05
        try:
            return await run_slurm_command(*self._commands[path], timeout_seconds=self._timeout_seconds)
        except JobSourceError:
            self._commands = {}
            raise
