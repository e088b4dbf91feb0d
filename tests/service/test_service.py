"""The service's lifecycle: startup, shutdown and backpressure."""

import os
import random
import signal
import socket
import sqlite3
import threading
import time
from contextlib import closing

import grpc
import pytest
import requests
from google.rpc import error_details_pb2, status_pb2

from support import fakes, otlp
from support.process import make_otlp_http_config, make_remote_write_config, make_slurm_config


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_stop_signal_drains_queues_and_exits_with_status_0(make_service, slurm, backend, signal_number):
    slurm.jobs = [fakes.make_job(101, time.time() - 9)]
    service = make_service(
        make_otlp_http_config(backend), make_slurm_config(slurm, cache_duration="1h")
    ).start()
    service.wait_until(lambda: service.fetch_metric("slurm_polls_total", result="ok"))
    assert requests.get(f"{service.status_url}/healthz", timeout=10).ok
    assert requests.get(f"{service.status_url}/readyz", timeout=10).ok
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time(), indices=[0])))
    assert service.stop(signal_number) == 0
    assert [point.labels["job_id"] for point in backend.get_points_by_name()] == ["101"]


def test_systemd_receives_ready_watchdog_and_stopping_notifications(make_service, backend):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(f"\0otelproc-test-{os.getpid()}")
        notify_socket.settimeout(20)
        environment = {"NOTIFY_SOCKET": f"@otelproc-test-{os.getpid()}", "WATCHDOG_USEC": "900000"}
        service = make_service(make_otlp_http_config(backend), env=environment).spawn_process()
        while notify_socket.recv(99) != b"READY=1":
            pass
        service.send(b"")
        assert notify_socket.recv(99) == b"WATCHDOG=1"
        service.stop()
        while (message := notify_socket.recv(99)) == b"WATCHDOG=1":
            pass
        assert message == b"STOPPING=1"


def run_until_startup_failure(service):
    """Assert that `service` exits with status 1 and without a traceback, and return its log."""
    assert service.spawn_process().process.wait(30) == 1
    assert "Traceback" not in service.read_log()
    return service.read_log()


def test_two_processes_cannot_share_a_state_directory(make_service, backend):
    state_directory = make_service(make_otlp_http_config(backend)).start().state_directory
    second_service = make_service(make_otlp_http_config(backend), service={"state_dir": str(state_directory)})
    assert f"another otelproc is using {state_directory}" in run_until_startup_failure(second_service)


@pytest.mark.parametrize("port_attribute", ["grpc_port", "http_port", "status_port"])
def test_port_in_use_fails_startup_with_its_address(make_service, backend, port_attribute):
    service = make_service(make_otlp_http_config(backend))
    port = getattr(service, port_attribute)
    with socket.create_server(("127.0.0.1", port), reuse_port=True):
        assert f"cannot listen on 127.0.0.1:{port}: another process" in run_until_startup_failure(service)


def test_state_from_a_newer_release_fails_startup(make_service, backend):
    service = make_service(make_otlp_http_config(backend))
    service.state_directory.mkdir()
    with closing(sqlite3.connect(service.state_directory / "state.db")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "from a newer otelproc" in run_until_startup_failure(service)


def test_state_files_are_accessible_only_to_their_owner(make_service, slurm, backend):
    service = make_service(make_remote_write_config(backend), make_slurm_config(slurm), umask=0).start()
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time())))
    service.wait_until_drained()
    paths = [service.state_directory, *service.state_directory.rglob("*")]
    assert len(paths) > 8
    assert not [path for path in paths if path.stat().st_mode & 0o077]


def test_queue_of_a_removed_exporter_is_kept_and_reported(make_service, backend):
    backend.response_override = lambda points: (503, b"")
    service = make_service(make_otlp_http_config(backend)).start()
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time())))
    service.stop()
    reconfigured_service = make_service(
        make_remote_write_config(backend), directory=service.directory
    ).start()
    assert "orphaned queue" in reconfigured_service.read_log()
    assert reconfigured_service.stop() == 0
    backend.response_override = lambda points: None
    service.start().wait_until_drained()
    assert len(backend.points) == 8


def test_backend_outage_applies_backpressure_without_data_loss(make_service, slurm, backend):
    start_seconds = int(time.time()) - 500
    second_job_start_seconds = start_seconds + 10
    backend_recovered = threading.Event()

    def block_until_recovered(points):
        if backend_recovered.is_set():
            return None
        backend_recovered.wait(60)
        return 503, b""

    slurm.jobs = [fakes.make_job(101, start_seconds)]
    backend.response_override = block_until_recovered
    exporters = make_remote_write_config(backend, sending_queue={"sizer": "bytes", "queue_size": 20_000})
    service = make_service(exporters, make_slurm_config(slurm), service={"inbox_size": 20_000}).start()
    service.wait_until(lambda: service.fetch_metric("slurm_polls_total", result="ok"))
    slurm.jobs = [
        fakes.make_ended_job(slurm.jobs[0], second_job_start_seconds),
        fakes.make_job(102, second_job_start_seconds),
    ]
    # The next poll to finish may have read the previous job list.
    poll_count = service.fetch_metric("slurm_polls_total", result="ok")
    service.wait_until(lambda: service.fetch_metric("slurm_polls_total", result="ok") > poll_count + 2)
    accepted_times_seconds = []
    padding = random.Random(0).randbytes(800).hex()

    def post_next_sample():
        time_seconds = start_seconds + len(accepted_times_seconds)
        body = otlp.encode_request(otlp.make_gpu_gauges(time_seconds, indices=[0], note=padding))
        response = service.post_http(body)
        if response.ok:
            accepted_times_seconds.append(time_seconds)
        return response

    def fill_queues():
        """Post one sample, and return whether the ingest queue and the sending queue are both full."""
        return not post_next_sample().ok and service.fetch_metric("queue_bytes") >= 40_000

    service.wait_until(fill_queues)
    service.kill_process()
    service.start()
    service.wait_until(fill_queues)

    response = post_next_sample()
    assert response.status_code == 503
    assert response.headers["Retry-After"] == "5"
    assert requests.get(f"{service.status_url}/readyz", timeout=10).status_code == 503
    with pytest.raises(grpc.RpcError) as error_info:
        service.call_grpc(otlp.encode_request(otlp.make_gpu_gauges(start_seconds)))
    assert error_info.value.code() == grpc.StatusCode.UNAVAILABLE
    trailers = dict(error_info.value.trailing_metadata())
    status = status_pb2.Status.FromString(trailers["grpc-status-details-bin"])
    assert status.details[0].Is(error_details_pb2.RetryInfo.DESCRIPTOR)

    backend_recovered.set()
    service.wait_until_drained()
    delivered_samples = [
        (point.time_seconds, point.labels["job_id"])
        for point in backend.get_points_by_name()
        if point.value is not otlp.STALE
    ]
    expected_samples = [
        (time_seconds, "101" if time_seconds < second_job_start_seconds else "102")
        for time_seconds in accepted_times_seconds
    ]
    assert len(accepted_times_seconds) > 20
    assert delivered_samples == expected_samples
