"""Large inputs, slow clients, exceptions and corruption use bounded resources and do not affect other data."""

import asyncio
import random
import socket
import sqlite3
import sys
import time
from contextlib import closing

import pytest
import requests

from support import fakes, large_inputs, otlp
from support.process import make_otlp_http_config, make_remote_write_config, make_slurm_config, run_cli

GPU_PROCESSORS = {"gpu": {}, "usage": {}, "health": {}}
MEMORY_LIMIT_PREFIX = ["prlimit", f"--data={600 << 20}"]


@pytest.fixture
def discarding_backend(backend):
    """A backend that does not decode requests, because decoding would dominate the duration of the test."""
    backend.handle_request = lambda *_: (200, b"")
    return backend


@pytest.mark.parametrize(
    ("build_request", "point_count"),
    [
        (large_inputs.build_distinct_times, 100_000),
        (large_inputs.build_distinct_series, 200_000),
        (large_inputs.build_distinct_resources, 20_000),
    ],
)
def test_large_request_is_delivered_in_bounded_memory(
    make_service, slurm, discarding_backend, build_request, point_count
):
    service = make_service(
        make_remote_write_config(discarding_backend),
        make_slurm_config(slurm) | GPU_PROCESSORS,
        prefix=MEMORY_LIMIT_PREFIX,
    ).start()
    service.send(build_request(point_count))
    service.wait_until_drained(300)
    assert service.fetch_metric("accepted_points_total") == point_count
    assert service.fetch_metric("dropped_points_total") == 0


@pytest.mark.parametrize(
    ("build_request", "point_count"),
    [(large_inputs.build_distinct_series, 500_000), (large_inputs.build_distinct_resources, 20_001)],
)
def test_request_over_the_limits_is_refused(make_service, backend, build_request, point_count):
    service = make_service(make_remote_write_config(backend), prefix=MEMORY_LIMIT_PREFIX).start()
    assert service.post_http(build_request(point_count)).status_code == 413
    assert service.fetch_metric("accepted_points_total") == 0


@pytest.mark.parametrize(("size_mib", "is_accepted"), [(16, True), (24, False)])
def test_large_scrape_uses_bounded_memory(
    make_service, discarding_backend, register_cleanup, size_mib, is_accepted
):
    text = large_inputs.build_scrape(size_mib << 20)
    exporter = register_cleanup(fakes.FakeExporter(lambda: text))
    scrape_config = {
        "job_name": "large",
        "scrape_interval": "1h",
        "static_configs": [{"targets": [exporter.target]}],
    }
    receivers = {"prometheus": {"config": {"scrape_configs": [scrape_config]}}}
    service = make_service(
        make_remote_write_config(discarding_backend), receivers=receivers, prefix=MEMORY_LIMIT_PREFIX
    ).start()
    if is_accepted:
        service.wait_until(lambda: service.fetch_metric("sent_points_total") >= text.count("\n"), 300)
    else:
        service.wait_until(lambda: "is over 16 MiB" in service.read_log())


def test_long_report_is_streamed_and_history_is_restored_from_backup(make_service, slurm):
    service = make_service({"debug": {}}, make_slurm_config(slurm) | {"usage": {}})
    asyncio.run(large_inputs.fill_history(service.state_directory, 60_000, 30))
    service.start().wait_until((service.state_directory / "history-backup.db").exists)

    def fetch_jobs_csv():
        endpoint = f"127.0.0.1:{service.status_port}"
        return run_cli("jobs", "--since", "31d", "--format", "csv", "--endpoint", endpoint).stdout

    initial_peak_rss_mib = service.read_peak_rss_mib()
    jobs_csv = fetch_jobs_csv()
    assert jobs_csv.count("\n") == 60_001
    assert service.read_peak_rss_mib() - initial_peak_rss_mib < 40
    response = requests.get(f"{service.status_url}/api/v1/jobs?limit=2500", timeout=60)
    assert len(response.json()["rows"]) == 2500
    assert service.stop() == 0
    with (service.state_directory / "state.db").open("r+b") as file:
        file.write(bytes(8192))
    service.start()
    assert fetch_jobs_csv() == jobs_csv
    assert "restored the job history" in service.read_log()


def test_runs_since_the_backup_are_kept_if_their_tables_are_intact(make_service, slurm):
    service = make_service({"debug": {}}, make_slurm_config(slurm) | {"usage": {}}).start()
    service.wait_until((service.state_directory / "history-backup.db").exists)
    service.stop()
    asyncio.run(large_inputs.fill_history(service.state_directory, 100, 1))
    with closing(sqlite3.connect(service.state_directory / "state.db")) as database:
        (root_page_number,) = database.execute(
            "SELECT rootpage FROM sqlite_schema WHERE name = 'pages'"
        ).fetchone()
    with (service.state_directory / "state.db").open("r+b") as file:
        file.seek((root_page_number - 1) * 4096)
        file.write(bytes(4096))
    service.start()
    assert len(service.fetch_report("jobs", "--since", "2d")["rows"]) == 100
    assert "state.db is corrupt and was renamed" in service.read_log()


def test_queued_requests_are_processed_in_timestamp_order_across_a_crash(make_service, slurm, backend):
    slurm.failure_response = (500, b"")
    start_seconds = int(time.time()) - 300
    service = make_service(make_remote_write_config(backend), make_slurm_config(slurm)).start()
    rng = random.Random(1)
    for offset_seconds in sorted(range(199), key=lambda offset_seconds: offset_seconds + rng.uniform(0, 10)):
        service.send(otlp.encode_request(otlp.make_gpu_gauges(start_seconds + offset_seconds)))
    slurm.failure_response = None
    service.wait_until(lambda: backend.points)
    service.kill_process()
    service.start().wait_until_drained()
    points = [point for point in backend.get_points_by_name() if point.labels["gpu"] == "0"]
    delivered_offsets_seconds = [point.time_seconds - start_seconds for point in points]
    assert list(dict.fromkeys(delivered_offsets_seconds)) == list(range(199))
    assert service.fetch_metric("dropped_points_total") == 0


def test_stalled_uploads_do_not_delay_other_requests(make_service, backend, register_cleanup):
    service = make_service(make_otlp_http_config(backend)).start()
    request_headers = b"POST /v1/metrics HTTP/1.1\r\nHost: x\r\nContent-Type: application/x-protobuf\r\nContent-Length: 20000000\r\n\r\n"
    stalled_connections = [
        register_cleanup(socket.create_connection(("127.0.0.1", service.http_port))) for _ in range(12)
    ]
    for connection in stalled_connections:
        connection.sendall(request_headers + bytes(10_000_000))
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time())))
    stalled_connections[-1].setblocking(False)
    with pytest.raises(BlockingIOError):  # The last stalled upload has not timed out yet.
        stalled_connections[-1].recv(1)
    assert stalled_connections[0].recv(100).startswith(b"HTTP/1.1 503")


def test_idle_connections_over_the_open_file_limit_do_not_block_requests(
    make_service, backend, register_cleanup
):
    service = make_service(make_otlp_http_config(backend), prefix=["prlimit", "--nofile=256:256"]).start()
    for port in (service.status_port, service.http_port, service.grpc_port):
        for _ in range(270):
            register_cleanup(socket.create_connection(("127.0.0.1", port)))
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time())))
    service.wait_until_drained()
    assert len(backend.points) == 8
    assert len(service.read_log()) < 2000


FAULT_INJECTION_SCRIPT = """
import runpy, sys
from otelproc.processors.gpu import GpuProcessor
assert {"derive_batches", "run_timers"} <= set(dir(GpuProcessor))
GpuProcessor.derive_batches = GpuProcessor.run_timers = lambda *_: 1 / 0
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_processor_exception_drops_no_input_points(make_service, slurm, backend):
    slurm.jobs = [fakes.make_job(101, time.time() - 9)]
    service = make_service(
        make_otlp_http_config(backend),
        make_slurm_config(slurm) | {"gpu": {}},
        prefix=[sys.executable, "-P", "-c", FAULT_INJECTION_SCRIPT],
    ).start()
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time())))
    service.wait_until_drained()
    points = backend.get_points_by_name()
    assert len(points) == 8
    assert points[0].labels["job_id"] == "101"
    assert "internal_error" in str(service.fetch_report("doctor", expected_exit_status=1))
    assert service.stop() == 0
