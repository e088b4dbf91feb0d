"""The default value of `service.state_dir`."""

import os
from pathlib import Path


def get_default_state_directory() -> Path:
    # systemd sets STATE_DIRECTORY to a colon-separated list of paths.
    if systemd_directories := os.environ.get("STATE_DIRECTORY"):
        return Path(systemd_directories.partition(":")[0])
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state_home) / "otelproc"
