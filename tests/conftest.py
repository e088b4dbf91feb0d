import os

import pytest
import structlog
from hypothesis import HealthCheck, settings

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Reports must not query a Slurm cluster that the host happens to have.
os.environ["SLURM_CONF"] = os.devnull
pytest.register_assert_rewrite("support")
pytest_plugins = ["support.fixtures"]

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def captured_logs():
    with structlog.testing.capture_logs() as log_entries:
        yield log_entries


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign all tests that need Slurm to one xdist worker, which starts with them."""
    for item in items:
        if "running_lab" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("lab"))
