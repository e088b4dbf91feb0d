"""An error in this host's clock changes no attribution and has no lasting effect."""

import sys
import time

import pytest

from otelproc.runtime.clock import Clock, ReferenceTime
from support import otlp
from support.fakes import make_ended_job, make_job
from support.harness import BASE_TIME
from support.process import make_otlp_http_config, make_remote_write_config, make_slurm_config
from support.scenario import make_readings

# This script wraps otelproc and shifts the system clock of its process by the seconds that a file contains.
SHIFT_CLOCK_SCRIPT = """
import runpy, sys, time
from pathlib import Path
path, read_true_ns = Path(sys.argv.pop(1)), time.time_ns
time.time_ns = lambda: read_true_ns() + int(path.read_text()) * 10**9
time.time = lambda: time.time_ns() / 1e9
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def shift_clock(tmp_path):
    def set_shift(seconds):
        (tmp_path / "new-shift").write_text(str(seconds))
        (tmp_path / "new-shift").rename(tmp_path / "shift")
        return {"prefix": [sys.executable, "-P", "-c", SHIFT_CLOCK_SCRIPT, tmp_path / "shift"]}

    return set_shift


@pytest.mark.parametrize("api_version", [38, 45])
@pytest.mark.parametrize("shift_seconds", [-30, 7200])
def test_clock_error_does_not_attribute_samples_to_the_previous_job(
    make_service, slurm, backend, shift_clock, shift_seconds, api_version
):
    now_seconds = int(time.time())
    slurm.api_version = api_version
    slurm.jobs = [
        make_ended_job(make_job(101, now_seconds - 100), now_seconds - 2),
        make_job(102, now_seconds - 2),
    ]
    service = make_service(
        make_otlp_http_config(backend), make_slurm_config(slurm), **shift_clock(shift_seconds)
    ).start()
    for _ in range(10):
        service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time(), indices=[0])))
    service.wait_until_drained()
    assert [point.labels.get("job_id") for point in backend.get_points_by_name()] == ["102"] * 10
    doctor_rows = service.fetch_report("doctor", expected_exit_status=1)["rows"]
    assert any("This host's clock" in row["finding"] for row in doctor_rows)


def test_temporary_forward_clock_step_has_no_lasting_effect(make_service, slurm, prometheus, shift_clock):
    slurm.jobs = [make_job(101, time.time() - 9)]
    processors = make_slurm_config(slurm) | {"gpu": {}, "usage": {}, "health": {}}
    service = make_service(make_remote_write_config(prometheus), processors, **shift_clock(0)).start()

    def send_scrapes(count):
        for iteration in range(count):
            metrics = [
                metric
                for gpu in range(8)
                for metric in make_readings(time.time(), gpu, util=iteration if gpu == 0 else 0)
            ]
            service.send(otlp.encode_request(metrics))
            service.wait_until_drained()

    for shift_seconds in (0, 7200, 0):
        shift_clock(shift_seconds)
        send_scrapes(2)
    assert service.fetch_metric("dropped_points_total") == 0
    service.stop()
    restarted_seconds = time.time()
    service.start()
    send_scrapes(2)
    assert prometheus.query_values('count(slurm_gpu_utilization_ratio{gpu_state="free"})') == [7]
    assert prometheus.query_values("timestamp(slurm_job_gpu_allocated_seconds_total)")[0] > restarted_seconds
    assert prometheus.run_query('{__name__=~"slurm_.+"}', time.time() + 7200) == []
    assert service.fetch_metric("dropped_points_total") == 0


def test_allocation_index_recovers_from_a_stored_future_watermark(harness):
    for now_seconds in (BASE_TIME, BASE_TIME + 7205, BASE_TIME + 7210):
        harness.poll_slurm(now_seconds, make_job(101, BASE_TIME - 5))
    harness.restart()
    for now_seconds in (BASE_TIME + 15, BASE_TIME + 20):
        harness.poll_slurm(now_seconds, make_job(101, BASE_TIME - 5))
    assert harness.get_gpu_jobs(BASE_TIME + 18, indices=[0, 1]) == ["101", "free"]


def test_cached_controller_response_does_not_set_the_clock():
    uptime_ns = 0
    clock = Clock(lambda: BASE_TIME * 10**9 + uptime_ns, lambda: uptime_ns)
    for _ in range(3):
        uptime_ns += 10**9
        clock.sync_to_reference(ReferenceTime(BASE_TIME - 500, uptime_ns, uptime_ns))
    assert clock.read_ns() == (BASE_TIME + 3) * 10**9
