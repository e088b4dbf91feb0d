"""State directories in earlier formats remain readable. The directories in tests/data are never regenerated.

Release 0.1.0 wrote state-1. It was stopped with SIGKILL while its backends and Slurm were unavailable.
"""

import shutil
import sqlite3
from contextlib import closing

import pytest

from otelproc.accounting import history
from otelproc.storage import backup
from support import fakes
from support.environment import DATA_DIRECTORY
from support.process import make_otlp_http_config, make_remote_write_config, make_slurm_config


def test_format_1_is_loaded_without_data_loss(make_service, slurm, backend, register_cleanup):
    remote_write_backend = register_cleanup(fakes.FakeBackend())
    exporters = make_otlp_http_config(backend) | make_remote_write_config(remote_write_backend)
    processors = make_slurm_config(slurm) | {"gpu": {}, "usage": {"retention": "9000d"}, "health": {}}
    service = make_service(exporters, processors)
    shutil.copytree(DATA_DIRECTORY / "state-1", service.state_directory)

    def has_delivered_all_points():
        remote_write_times = {point.time_seconds for point in remote_write_backend.get_points_by_name()}
        return len(backend.get_points_by_name()) == 8 and len(remote_write_times) == 8

    service.start().wait_until(has_delivered_all_points)
    assert [(point.labels.get("job_id"), point.value) for point in backend.get_points_by_name()] == [
        *[("101", 300)] * 6,
        (None, 70),
        (None, 71),
    ]
    finished_job = service.fetch_report("job", 101)
    assert finished_job["gpu_hours"] * 3600 == pytest.approx(60)
    assert finished_job["energy_kwh"] * 3.6e6 == pytest.approx(18_000)
    assert service.fetch_report("job", 102)["gpu_hours"] * 3600 >= 100
    assert service.fetch_metric("damaged_files_total") == 0
    assert "corrupt" not in service.read_log()


@pytest.fixture
def format_2_service(make_service, slurm, backend):
    """Start a service from state-2.

    In that state, job 101 ran for 100 s at 300 W, and job 102 is running on a GPU at 97°C. One point was
    refused, and one is queued.
    """
    health = {"retention": "9000d", "skip": ["gpu_count"]}
    processors = make_slurm_config(slurm) | {"gpu": {}, "usage": {"retention": "9000d"}, "health": health}
    service = make_service(make_remote_write_config(backend), processors)
    shutil.copytree(DATA_DIRECTORY / "state-2", service.state_directory)
    return service.start()


def test_format_2_keeps_its_queued_and_refused_points(format_2_service, backend):
    format_2_service.fetch_report("resend")
    format_2_service.wait_until_drained()
    assert [point.value for point in backend.get_points_by_name("refused_metric")] == [1]
    assert [point.value for point in backend.get_points_by_name("queued_metric")] == [2]


def test_format_2_keeps_its_queued_otlp_request(make_service, backend):
    service = make_service(make_otlp_http_config(backend))
    shutil.copytree(DATA_DIRECTORY / "state-2", service.state_directory)
    service.start().wait_until_drained()
    assert [point.value for point in backend.get_points_by_name("queued_metric")] == [2]


def test_format_2_keeps_its_finished_run(format_2_service):
    finished_job = format_2_service.fetch_report("job", 101)
    assert finished_job["gpu_hours"] * 3600 == pytest.approx(100)
    assert finished_job["energy_kwh"] * 3.6e6 == pytest.approx(30_000)


def test_format_2_keeps_its_running_job_and_its_finding(format_2_service):
    assert "97°C" in str(format_2_service.fetch_report("job", 102))


def test_format_2_has_no_map_that_is_reset_as_corrupt(format_2_service):
    format_2_service.wait_until_drained()
    assert "corrupt" not in format_2_service.read_log()


def test_history_of_format_1_is_migrated_and_survives_a_restore_from_its_old_backup(tmp_path):
    shutil.copy(DATA_DIRECTORY / "state-1/state.db", tmp_path)
    backup.write_backup(tmp_path, history.TABLE_NAMES, 0)
    with closing(sqlite3.connect(tmp_path / "state.db", isolation_level=None)) as database:
        history.create_tables(database)
        database.execute("UPDATE runs SET slurm_state = 'FAILED'")
    backup.restore_backup(tmp_path, (tmp_path / "state.db").rename(tmp_path / "damaged.db"))
    with closing(sqlite3.connect(tmp_path / "state.db", isolation_level=None)) as database:
        history.create_tables(database)
        rows = database.execute(
            "SELECT job_id, allocated, energy, unpriced, slurm_state FROM runs"
        ).fetchall()
    assert rows == [("101", 60, 18_000, 60, "FAILED")]
