"""Determine the name of the Slurm node on this host."""

import os
import socket
import subprocess

from otelproc.slurm.clients.commands import build_command_environment


def find_configured_node_name() -> str | None:
    """Return this host's node name in slurm.conf, if it has one. No request is sent to the controller."""
    if name := os.environ.get("SLURMD_NODENAME"):
        return name
    try:
        process = subprocess.run(
            ["scontrol", "show", "aliases"],
            capture_output=True,
            timeout=10,
            env=build_command_environment(),
        )
    except OSError, subprocess.TimeoutExpired:
        return None
    names = process.stdout.decode(errors="replace").split()
    return names[0] if process.returncode == 0 and names else None


def get_local_node_name() -> str:
    return find_configured_node_name() or socket.gethostname().partition(".")[0]
