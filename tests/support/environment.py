"""Paths, external dependencies, free ports and polling for tests."""

import itertools
import os
import random
import shutil
import socket
import time
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = REPOSITORY_ROOT / "tests/data"
EXTERNAL_DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared/data"
# Each pytest-xdist worker has its own ports, so that it cannot bind one that another has just selected.
_WORKER_INDEX = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 4
_candidate_ports = itertools.cycle(
    random.Random(os.getpid()).sample(range(10000 + _WORKER_INDEX, 20000, 4), 2500)
)


def require_external_data(path):
    if not (EXTERNAL_DATA_DIRECTORY / path).exists():
        pytest.skip("needs other projects' files, which are not part of this repository")
    return EXTERNAL_DATA_DIRECTORY / path


def skip_or_fail(requirement):
    """Skip the test because `requirement` is missing. In CI, which must run every test, fail it."""
    if os.environ.get("OTELPROC_REAL_COMPONENTS"):
        pytest.fail(f"needs {requirement}")
    pytest.skip(f"needs {requirement}")


def require_executable(*names):
    """Return the path of the first of `names` that is installed."""
    search_path = f"{os.environ['PATH']}:/usr/sbin"
    for name in names:
        if executable := shutil.which(name, path=search_path):
            return executable
    return skip_or_fail(names[0])


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def find_free_port():
    """Return a port below the ephemeral range, so that no client takes it while a server restarts."""
    for port in itertools.islice(_candidate_ports, 2500):
        try:
            socket.create_server(("127.0.0.1", port)).close()
            return port
        except OSError:
            continue
    raise AssertionError("no free port between 10000 and 20000")


def wait_until(condition, timeout_seconds=30, describe_state=lambda: ""):
    """Poll `condition` until its result is true, and return that result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s; {describe_state()}"
        time.sleep(0.05)
    return result
