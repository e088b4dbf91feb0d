"""SIGHUP applies a changed config in the same process, and loses or duplicates no acknowledged point."""

import json
import os
import pty
import signal
import socket
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otelproc.service.reload import format_expanded_config
from otelproc.settings.yaml_document import YamlDocument
from support import fakes, otlp, servers
from support.environment import find_free_port, is_listening, wait_until
from support.process import (
    FAST_RETRY_CONFIG,
    OTELPROC_EXECUTABLE,
    make_otlp_http_config,
    make_remote_write_config,
    make_slurm_config,
)
from support.reload import reload_config, run_grpc_sender, run_http_sender, write_config


class SlowBackend(fakes.FakeBackend):
    """Stores the points before a delayed response, so that an interrupted request would be duplicated."""

    delay_seconds = 0.5

    def handle_request(self, path, headers, body):
        response = super().handle_request(path, headers, body)
        time.sleep(self.delay_seconds)
        return response


def assert_delivered_once(backend, senders):
    expected_samples = Counter(
        (sender.host, str(gpu), time_seconds)
        for sender in senders
        for time_seconds in sender.acknowledged_times_seconds
        for gpu in range(8)
    )
    samples = Counter(
        (point.labels["Hostname"], point.labels["gpu"], point.time_seconds)
        for point in backend.list_samples()
    )
    assert (expected_samples - samples, samples - expected_samples) == (Counter(), Counter())


def list_config_problems(service, expected_exit_status):
    rows = service.fetch_report("doctor", expected_exit_status=expected_exit_status)["rows"]
    return [row["finding"] for row in rows if (row["level"], row["topic"]) == ("problem", "config")]


def fetch_ended_job(service):
    return service.wait_until(
        lambda: (report := service.fetch_report("job", 101))["state"] == "ended" and report
    )


def send_points(service):
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time())))


def test_reloads_under_load_deliver_and_account_each_point_once(make_service, slurm, register_cleanup):
    backends = [register_cleanup(SlowBackend()) for _ in range(2)]
    slurm.jobs = [fakes.make_job(101, time.time() - 5, "n[1-2]", ["gpu:8(IDX:0-7)"] * 2)]
    exporters = make_otlp_http_config(backends[0]) | make_remote_write_config(backends[1])
    service = make_service(exporters, make_slurm_config(slurm) | {"usage": {"sacct": False}}).start()
    pipelines = service.config["service"]["pipelines"]
    with ExitStack() as stack:
        senders = [
            stack.enter_context(run_grpc_sender("n1", service.grpc_port)),
            stack.enter_context(run_http_sender("n2", service.http_port)),
        ]

        def reload_under_load():
            for sender in senders:
                sender.wait_for_acknowledgements(service)
            for backend in backends:
                backend.delay_seconds = 0.5
            start_seconds = time.monotonic()
            service.wait_until(
                lambda: all(
                    backend.attempts and backend.attempts[-1][0] > start_seconds for backend in backends
                )
            )
            for backend in backends:  # The requests in flight keep their delay.
                backend.delay_seconds = 0
            return reload_config(service)

        exporters["otlphttp"]["headers"] = {"x-version": "2"}
        assert "reloaded the config" in reload_under_load()

        # The receivers of this config accept requests before its status server fails to bind.
        status_config = service.config["service"]["status"]
        service.config["service"]["status"] = {"endpoint": f"127.0.0.1:{slurm.port}"}
        exporters["otlphttp"]["headers"] = {"x-version": "3"}
        assert f"cannot listen on 127.0.0.1:{slurm.port}" in reload_under_load()
        assert service.fetch_metric("config_last_reload_successful") == 0
        assert backends[0].last_headers["x-version"] == "2"

        service.config["service"]["status"] = status_config
        pipelines["metrics/renamed"] = pipelines.pop("metrics")
        assert "reloaded the config" in reload_under_load()
        for sender in senders:
            sender.wait_for_acknowledgements(service)
    # This service receives the same samples without a reload.
    control_service = make_service({"debug": {}}, service.config["processors"]).start()
    for sender in senders:
        scrapes = (
            otlp.make_gpu_gauges(seconds, sender.host) for seconds in sender.acknowledged_times_seconds
        )
        control_service.send(b"".join(map(otlp.encode_request, scrapes)))
    control_service.wait_until_drained()
    end_seconds = int(time.time()) + 1
    service.wait_until(lambda: time.time() > end_seconds)
    slurm.jobs = [fakes.make_ended_job(slurm.jobs[0], end_seconds)]
    report, control_report = map(fetch_ended_job, (service, control_service))
    service.wait_until(lambda: service.fetch_metric("queued_points") == 0)
    assert service.fetch_metric("config_last_reload_successful") == 1
    assert backends[0].last_headers["x-version"] == "3"
    assert all(sender.retry_count for sender in senders)
    for backend in backends:
        assert_delivered_once(backend, senders)
        assert {point.labels["job_id"] for point in backend.list_samples()} == {"101"}
    gpu_seconds = 16 * (end_seconds - slurm.jobs[0]["start_time"])
    assert report["gpu_hours"] * 3600 == pytest.approx(gpu_seconds)
    assert 0 < report["energy_kwh"] == pytest.approx(control_report["energy_kwh"], rel=1e-4)
    assert report["energy_kwh"] * 3.6e6 == pytest.approx(
        300 * gpu_seconds * report["energy_coverage"], rel=1e-2
    )
    assert "Traceback" not in service.read_log()


def test_reloads_lose_and_duplicate_nothing_from_a_real_collector(
    make_service, register_cleanup, make_directory
):
    backend = register_cleanup(SlowBackend())
    backend.delay_seconds = 0.2
    service = make_service(make_otlp_http_config(backend)).start()
    ports = {"otlp": find_free_port(), "otlphttp": find_free_port()}
    endpoints = {
        "otlp": f"127.0.0.1:{service.grpc_port}",
        "otlphttp": f"http://127.0.0.1:{service.http_port}",
    }
    collector_config = {
        "receivers": {
            f"otlp/{name}": {"protocols": {"http": {"endpoint": f"127.0.0.1:{port}"}}}
            for name, port in ports.items()
        },
        "exporters": {
            name: {"endpoint": endpoint, "tls": {"insecure": True}, **FAST_RETRY_CONFIG}
            for name, endpoint in endpoints.items()
        },
        "service": {
            "telemetry": {"metrics": {"level": "none"}},
            "pipelines": {
                f"metrics/{name}": {"receivers": [f"otlp/{name}"], "exporters": [name]} for name in ports
            },
        },
    }
    collector = register_cleanup(servers.Collector(make_directory(), collector_config, ports["otlp"])).start()
    with ExitStack() as stack:
        senders = [stack.enter_context(run_http_sender(name, port)) for name, port in ports.items()]
        for version in ("2", "3"):
            reload_seconds = time.time()
            service.wait_until(
                lambda reload_seconds=reload_seconds: (
                    ports.keys()
                    == {
                        point.labels["Hostname"]
                        for point in backend.points
                        if point.time_seconds > reload_seconds
                    }
                )
            )
            service.config["exporters"]["otlphttp"]["headers"] = {"x-version": version}
            assert "reloaded the config" in reload_config(service)
    expected_count = 8 * sum(len(sender.acknowledged_times_seconds) for sender in senders)
    service.wait_until(lambda: len(backend.points) >= expected_count, 60)
    collector.stop()
    service.wait_until_drained()
    assert_delivered_once(backend, senders)
    assert "Will retry" in collector.read_log()


def test_unchanged_or_invalid_config_does_not_interrupt_the_service(make_service, backend, tmp_path):
    service = make_service(make_otlp_http_config(backend)).start()
    send_points(service)
    valid_text = json.dumps(service.config)
    assert "the config is unchanged" in reload_config(service, f"# A comment\n{valid_text}")
    errors_by_text = {
        "receivers: [": "not valid YAML",
        valid_text.replace("retry_on_failure", "retry_on_error"): "retry_on_error",
        valid_text.replace(str(service.state_directory), str(tmp_path / "other")): "state_dir cannot change",
    }
    for text, expected_error in errors_by_text.items():
        assert expected_error in reload_config(service, text)
        assert service.fetch_metric("config_last_reload_successful") == 0
    (problem,) = list_config_problems(service, 1)
    assert "state_dir cannot change" in problem
    assert "the config is unchanged" in reload_config(service, valid_text)
    assert list_config_problems(service, 0) == []
    assert service.fetch_metric("config_last_reload_successful") == 1
    assert service.fetch_metric("accepted_points_total") == 8
    assert service.read_log().count("] ready") == 1


def test_backlog_survives_a_rollback_a_removal_and_a_rename(make_service, backend, tmp_path):
    backend.response_override = lambda points: (503, b"")
    (tmp_path / "header").write_text("old")
    exporters = make_otlp_http_config(backend, headers={"x-secret": f"${{file:{tmp_path}/header}}"})
    service = make_service(exporters).start()
    pipeline = service.config["service"]["pipelines"]["metrics"]
    send_points(service)
    service.wait_until(lambda: backend.attempts)

    # The second exporter's queue cannot be created, after the first exporter's has been renamed.
    (tmp_path / "header").write_text("new")
    (service.state_directory / "queues/file%20metrics").touch()
    exporters["otlphttp/new"] = exporters["otlphttp"]
    exporters["file"] = {"path": str(tmp_path / "output")}
    pipeline["exporters"] = ["otlphttp/new", "file"]
    log_text = reload_config(service)
    assert "migrating" in log_text
    assert "cannot use the state directory" in log_text
    assert service.fetch_metric("queued_points", queue="otlphttp metrics") == 8
    attempt_count = len(backend.attempts)
    service.wait_until(lambda: len(backend.attempts) > attempt_count)
    assert backend.last_headers["x-secret"] == "old"

    exporters["debug"] = {}
    pipeline["exporters"] = ["debug"]
    assert "orphaned queue" in reload_config(service)
    pipeline["exporters"] = ["otlphttp"]
    assert "reloaded the config" in reload_config(service)
    pipeline["exporters"] = ["otlphttp/new"]
    assert "migrating" in reload_config(service)
    backend.response_override = lambda points: None
    service.wait_until_drained()
    assert len(backend.points) == 8
    assert backend.last_headers["x-secret"] == "new"


def test_rollback_keeps_the_allocations_of_a_renamed_slurm_processor(make_service, backend, slurm):
    start_seconds = int(time.time()) - 5
    slurm.jobs = [fakes.make_job(101, start_seconds)]
    processors = make_slurm_config(slurm)
    service = make_service(make_otlp_http_config(backend), processors).start()

    def fetch_job_id(time_seconds):
        point_count = len(backend.list_samples())
        service.send(otlp.encode_request(otlp.make_gpu_gauges(time_seconds, "n1", [0])))
        return service.wait_until(lambda: backend.list_samples()[point_count:])[0].labels.get("job_id")

    assert fetch_job_id(start_seconds + 1) == "101"
    slurm.jobs = [fakes.make_job(102, time.time(), "n2")]
    # The second pipeline's queue cannot be created, after the first pipeline's processor has been renamed.
    (service.state_directory / "queues/otlphttp%20logs").touch()
    processors["slurm/new"] = processors.pop("slurm")
    pipelines = service.config["service"]["pipelines"]
    pipelines["metrics"]["processors"] = ["slurm/new"]
    pipelines["logs"] = {"receivers": ["otlp"], "exporters": ["otlphttp"]}
    assert "cannot use the state directory" in reload_config(service)
    assert fetch_job_id(start_seconds + 2) == "101"


def test_rollback_reverts_a_rename_that_is_ambiguous_in_reverse(make_service, backend):
    backend.response_override = lambda points: (503, b"")
    exporters = make_otlp_http_config(backend)
    exporters |= dict.fromkeys(("otlphttp/orphaned", "otlphttp/new"), exporters["otlphttp"])
    service = make_service(exporters)
    pipeline = service.config["service"]["pipelines"]["metrics"]
    pipeline["exporters"] = ["otlphttp", "otlphttp/orphaned"]
    send_points(service.start())
    pipeline["exporters"] = ["otlphttp"]
    assert "orphaned queue" in reload_config(service)
    pipeline["exporters"] = ["otlphttp/new", "otlphttp/orphaned"]
    service.config["service"]["status"]["endpoint"] = f"127.0.0.1:{backend.port}"
    log_text = reload_config(service)
    assert "cannot listen" in log_text
    assert log_text.count("migrating") == 2
    backend.response_override = lambda points: None
    service.wait_until_drained()
    assert len(backend.points) == 8


def test_removed_exporter_receives_the_points_acknowledged_before_the_reload(make_service, slurm, backend):
    # The points wait in the ingest queue for a poll, which only the shutdown causes.
    service = make_service(make_otlp_http_config(backend), make_slurm_config(slurm, cache_duration="1h"))
    service.start().wait_until(lambda: service.fetch_metric("slurm_polls_total", result="ok"))
    send_points(service)
    service.config["exporters"] = {"debug": {}}
    service.config["service"]["pipelines"]["metrics"]["exporters"] = ["debug"]
    assert "orphaned queue" not in reload_config(service)
    assert len(backend.points) == 8


def test_repeated_signals_apply_the_last_config_and_leak_nothing(make_service, backend):
    service = make_service(make_otlp_http_config(backend)).spawn_process()
    process_directory = Path(f"/proc/{service.process.pid}")

    def read_status(field):
        return (process_directory / "status").read_text().partition(f"{field}:")[2].split()[0]

    def send_hangups_until(condition):
        service.wait_until(lambda: service.process.send_signal(signal.SIGHUP) or condition(), 60)

    def count_descriptors():
        return len(os.listdir(process_directory / "fd"))

    hangup_mask = 1 << (signal.SIGHUP - 1)
    service.wait_until(
        lambda: (int(read_status("SigBlk"), 16) | int(read_status("SigCgt"), 16)) & hangup_mask
    )
    send_hangups_until(lambda: "the config is unchanged" in service.read_log())
    descriptor_count, process_name = count_descriptors(), read_status("Name")
    service.config["service"]["inbox_size"] = 5000
    write_config(service)
    send_hangups_until(lambda: "reloading the config" in service.read_log())
    service.config["service"]["telemetry"] = {"logs": {"encoding": "json"}}
    write_config(service)
    send_hangups_until(lambda: '"event": "the config is unchanged"' in service.read_log())
    service.wait_until(lambda: count_descriptors() <= descriptor_count)
    assert read_status("Name") == process_name
    service.process.terminate()
    send_hangups_until(lambda: service.process.poll() is not None)
    assert service.process.returncode == 0
    assert "Traceback" not in service.read_log()


def test_stop_signal_ends_a_reload_that_waits_for_a_backend(make_service, backend, request):
    backend_released = threading.Event()
    request.addfinalizer(backend_released.set)
    backend.response_override = lambda points: backend_released.wait(60) and None
    service = make_service(make_otlp_http_config(backend)).start()
    send_points(service)
    service.wait_until(lambda: backend.attempts)
    service.config["service"]["inbox_size"] = 5000
    write_config(service)
    service.process.send_signal(signal.SIGHUP)
    service.wait_until(lambda: "reloading the config" in service.read_log())
    send_points(service)  # The receivers stay open during the wait.
    service.process.terminate()
    service.wait_until(lambda: not is_listening(service.http_port))
    backend_released.set()
    assert service.process.wait(40) == 0
    assert "reloaded the config" not in service.read_log()
    service.start().wait_until_drained()
    assert len(backend.points) == 16


def test_systemd_is_notified_of_a_reload_but_not_of_a_stop(make_service, backend):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(f"\0otelproc-reload-test-{os.getpid()}")
        notify_socket.settimeout(30)

        def receive_until_ready():
            messages = iter(lambda: notify_socket.recv(99).decode(), "READY=1")
            return [message for message in messages if message != "WATCHDOG=1"]

        environment = {"NOTIFY_SOCKET": f"@otelproc-reload-test-{os.getpid()}", "WATCHDOG_USEC": "9000000"}
        service = make_service(make_otlp_http_config(backend), env=environment).spawn_process()
        receive_until_ready()
        service.config["service"]["inbox_size"] = 5000
        for text in ("invalid", None):
            write_config(service, text)
            signal_time_us = time.monotonic_ns() // 1000
            service.process.send_signal(signal.SIGHUP)
            reloading_message, *other_messages = receive_until_ready()
            assert int(reloading_message.removeprefix("RELOADING=1\nMONOTONIC_USEC=")) >= signal_time_us
            assert other_messages == ["WATCHDOG_USEC=300000000", "WATCHDOG_USEC=9000000"]
        assert service.fetch_metric("queue_capacity_bytes", queue="inbox metrics") == 5000


def test_previous_config_runs_again_if_the_program_cannot_be_executed(
    make_service, backend, tmp_path, monkeypatch
):
    executable = tmp_path / "otelproc"
    executable.symlink_to(OTELPROC_EXECUTABLE)
    monkeypatch.setattr("support.process.OTELPROC_EXECUTABLE", str(executable))
    service = make_service(make_otlp_http_config(backend)).start()
    executable.unlink()
    service.config["service"]["inbox_size"] = 5000
    assert f"cannot execute {executable}" in reload_config(service)
    send_points(service)
    assert service.stop() == 0
    assert len(backend.points) == 8


def test_closing_the_terminal_stops_the_service(make_service, backend):
    service = make_service(make_otlp_http_config(backend))
    write_config(service)
    terminal, terminal_device = pty.openpty()
    service.process = subprocess.Popen(
        ["setsid", "--ctty", OTELPROC_EXECUTABLE, "run", "--config", service.directory / "config.yaml"],
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal_device),
    )
    os.close(terminal_device)
    wait_until(lambda: is_listening(service.status_port))
    send_points(service)
    os.close(terminal)
    assert service.process.wait(40) == 0
    assert len(backend.points) == 8


def test_hangup_stops_the_demo_and_removes_its_files():
    with (
        TemporaryDirectory() as directory,
        subprocess.Popen(
            ["env", "--default-signal=HUP", f"TMPDIR={directory}", OTELPROC_EXECUTABLE, "demo", "--serve"]
        ) as demo,
    ):
        try:
            wait_until(lambda: list(Path(directory).glob("*/state")))
            demo.send_signal(signal.SIGHUP)
            assert demo.wait(40) == 0
        finally:
            demo.kill()
        assert os.listdir(directory) == []


@given(st.text() | st.text("${}env:file \n\\\"'#\x85\u2028\U0001f600"))
def test_expanded_config_has_the_same_values(value):
    quoted_value = "".join(f"\\U{ord(character):08x}" for character in value.replace("$", "$$"))
    text = f'$key: ["{quoted_value}", null, 010, "${{env:OTELPROC_UNSET:-default}}"]'
    expanded_text = format_expanded_config(text, "config")
    assert YamlDocument(expanded_text, "config").data == {"$key": [value, None, "010", "default"]}
