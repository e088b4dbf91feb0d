"""Inject faults and verify that every acknowledged point reaches a real backend with the correct job."""

import contextlib
import os
import random
import subprocess
import threading
import time

import pytest
import requests

from support import fakes, otlp, servers
from support.corruption import LOSSLESS_CORRUPTIONS, LOSSY_CORRUPTIONS
from support.environment import skip_or_fail
from support.process import make_remote_write_config, make_slurm_config

JOB_DURATION_SECONDS = 6
HOSTS = ("n1", "n2")


def get_power_watts(time_seconds):
    return time_seconds % 1000 // 1


class FaultInjectingProxy(fakes.FakeHttpServer):
    """Forwards requests to `backend`. `fault` is None, an HTTP status, "timeout", "down" or "response lost"."""

    def __init__(self, backend):
        self.backend = backend
        self.fault = None
        super().__init__()

    def handle_request(self, path, headers, body):
        fault = self.fault
        if isinstance(fault, int):
            return fault, b"injected"
        if fault == "timeout":
            time.sleep(3)
        if fault in ("timeout", "down"):
            raise ConnectionError
        response = requests.post(self.backend.url + path, body, headers=dict(headers), timeout=30)
        if fault == "response lost":
            raise ConnectionError
        return response.status_code, response.content


class FaultTestEnvironment:
    """Simulates nodes that run consecutive jobs on GPUs 0 to 5 and retry each scrape until it is acknowledged."""

    def __init__(self, backend, slurm, make_service, register_cleanup, directory, **service_options):
        self.backend = backend
        self.slurm = slurm
        self.start_seconds = int(time.time())
        self.proxy = register_cleanup(FaultInjectingProxy(backend))
        self.token_file = directory / "token"
        self.token_file.write_text("first")
        slurm.token = "first"
        slurm.jobs = self._list_jobs
        exporters = make_remote_write_config(
            self.proxy, timeout="1s", sending_queue={"sizer": "bytes", "queue_size": 1 << 30}
        )
        processors = make_slurm_config(slurm, token_file=str(self.token_file))
        self.service = make_service(exporters, processors, service=service_options)
        self.acknowledged_points = set()
        self.refused_request_count = 0
        self.unknown_point_count = None
        self._sender_thread = None
        self._stop_event = threading.Event()
        register_cleanup(self)

    def _get_job_id(self, host, time_seconds):
        job_index = int(time_seconds - self.start_seconds) // JOB_DURATION_SECONDS
        return 1000 * (1 + HOSTS.index(host)) + job_index

    def _list_jobs(self):
        now_seconds = time.time()
        jobs = []
        for host in HOSTS:
            for start_seconds in range(self.start_seconds, int(now_seconds) + 1, JOB_DURATION_SECONDS):
                end_seconds = start_seconds + JOB_DURATION_SECONDS
                job_id = self._get_job_id(host, start_seconds)
                job = fakes.make_job(job_id, start_seconds, host, ["gpu:6(IDX:0-5)"])
                jobs.append(job if now_seconds < end_seconds else fakes.make_ended_job(job, end_seconds))
        return jobs

    def send_scrape(self):
        time_seconds = round(time.time(), 3)
        watts = get_power_watts(time_seconds)
        body = otlp.encode_request(
            [gauge for host in HOSTS for gauge in otlp.make_gpu_gauges(time_seconds, host, value=watts)]
        )
        while not self._stop_event.is_set():
            with contextlib.suppress(requests.RequestException):
                if self.service.post_http(body).ok:
                    self.acknowledged_points |= {
                        (host, gpu, time_seconds) for host in HOSTS for gpu in range(8)
                    }
                    return
                self.refused_request_count += 1
            time.sleep(0.05)

    def _send_scrapes(self):
        while not self._stop_event.wait(0.02):
            self.send_scrape()

    def start(self):
        self.service.start()
        self._sender_thread = threading.Thread(target=self._send_scrapes, daemon=True)
        self._sender_thread.start()

    def close(self):
        self._stop_event.set()

    def find_missing_points(self, *, allows_unknown_duplicates=False):
        """Stop sending, verify every stored point, and return the acknowledged points that were not stored."""
        self.close()
        if self._sender_thread:
            self._sender_thread.join()
        self.service.wait_until_drained(90)
        self.backend.flush_storage()
        stored_owners = {}
        for labels, time_seconds, value in self.backend.fetch_stored_samples(otlp.POWER_METRIC):
            host = labels["Hostname"]
            gpu = int(labels["gpu"])
            owner = labels.get("job_id", labels["gpu_state"])
            expected_owner = str(self._get_job_id(host, time_seconds)) if gpu < 6 else "free"
            assert owner in (expected_owner, "unknown"), (labels, time_seconds)
            first_owner = stored_owners.setdefault((host, gpu, round(time_seconds, 3)), owner)
            assert first_owner == owner or allows_unknown_duplicates
            assert value == get_power_watts(time_seconds)
        assert self.acknowledged_points
        self.unknown_point_count = sum(owner == "unknown" for owner in stored_owners.values())
        return self.acknowledged_points - stored_owners.keys()


@pytest.fixture(
    params=[servers.Prometheus, servers.VictoriaMetrics], ids=lambda server_class: server_class.__name__
)
def make_environment(request, slurm, make_service, register_cleanup, make_directory):
    backend = register_cleanup(request.param(make_directory())).start()
    return lambda **service_options: FaultTestEnvironment(
        backend, slurm, make_service, register_cleanup, make_directory(), **service_options
    )


def test_sigkill_at_random_times_loses_no_points(make_environment):
    environment = make_environment()
    service = environment.service
    rng = random.Random(4)
    environment.start()
    for _ in range(14):
        time.sleep(rng.uniform(0.05, 2.2))
        environment.proxy.fault = rng.choice([None, None, 500, "response lost"])
        service.kill_process()
        service.spawn_process()
    environment.proxy.fault = None
    service.kill_process()
    service.start()
    assert not environment.find_missing_points()
    assert "the backend refused points" not in service.read_log()
    assert "Traceback" not in service.read_log()
    assert environment.unknown_point_count < len(environment.acknowledged_points) / 4
    if type(environment.backend) is servers.Prometheus:
        first_query_seconds = environment.start_seconds + 3
        series_counts = set()
        for step in range(int(time.time() - first_query_seconds) * 2):
            query_seconds = first_query_seconds + step / 2
            series_counts.update(
                environment.backend.query_values(f"count({otlp.POWER_METRIC})", query_seconds)
            )
        assert series_counts == {16}


def test_backend_and_slurm_outages_lose_no_points(make_environment):
    environment = make_environment()
    environment.start()
    for fault in ("down", "timeout", 429, 500, "response lost", 401, None):
        environment.proxy.fault = fault
        time.sleep(1.5)
    environment.slurm.failure_response = (502, b"")
    time.sleep(3)
    environment.slurm.token = "second"
    environment.slurm.failure_response = None
    time.sleep(2)
    environment.token_file.write_text("second")
    environment.proxy.fault = "down"
    environment.backend.flush_storage()
    environment.backend.stop()
    environment.backend.start()
    environment.proxy.fault = None
    assert not environment.find_missing_points()
    assert environment.service.fetch_metric("dropped_points_total") == 0
    assert environment.service.fetch_metric("failed_sends_total") > 5
    assert environment.unknown_point_count == 0


def test_points_refused_with_status_400_are_counted_as_dropped(make_environment):
    environment = make_environment()
    service = environment.service
    environment.start()
    environment.proxy.fault = 400
    service.wait_until(lambda: service.fetch_metric("dropped_points_total", reason="refused"))
    environment.proxy.fault = None
    missing_count = len(environment.find_missing_points())
    assert 0 < missing_count <= service.fetch_metric("dropped_points_total", reason="refused")


def test_full_disk_loses_no_acknowledged_points(make_environment, make_directory, request):
    mount_point = make_directory()
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", mount_point]
    if os.geteuid() or subprocess.run(mount_command).returncode:
        skip_or_fail("permission to mount a tmpfs")
    request.addfinalizer(lambda: subprocess.run(["umount", "--lazy", mount_point], check=True))
    filler_path = mount_point / "filler"

    def fill_disk():
        with filler_path.open("ab", buffering=0) as file, pytest.raises(OSError, match="No space"):
            while True:
                file.write(bytes(4096))

    environment = make_environment(state_dir=str(mount_point / "state"))
    service = environment.service
    environment.start()
    time.sleep(2)
    fill_disk()
    service.wait_until(lambda: environment.refused_request_count > 20)
    assert requests.get(f"{service.status_url}/readyz", timeout=10).status_code == 503
    service.kill_process()
    service.start()
    fill_disk()
    time.sleep(1.5)
    previous_count = len(environment.acknowledged_points)
    filler_path.unlink()
    service.wait_until(lambda: len(environment.acknowledged_points) > previous_count + 500)
    assert not environment.find_missing_points()
    assert "Traceback" not in service.read_log()


@pytest.mark.parametrize("queue", ["inbox", "prometheusremotewrite"])
def test_points_lost_to_queue_corruption_are_counted(make_environment, queue):
    environment = make_environment(inbox_size=40_000)
    service = environment.service
    service.config["exporters"]["prometheusremotewrite"]["sending_queue"]["queue_size"] = 40_000
    service.start()
    total_dropped_count = 0
    for name, corrupt_segments in (LOSSY_CORRUPTIONS | LOSSLESS_CORRUPTIONS).items():
        # Block the consumer of the queue so that its segments contain unprocessed records.
        if queue == "inbox":
            environment.slurm.failure_response = (502, b"")
        else:
            environment.proxy.fault = 500
        time.sleep(0.3)
        for _ in range(40):
            environment.send_scrape()
            time.sleep(0.002)
        assert service.stop() == 0
        (queue_directory,) = (service.state_directory / "queues").glob(f"{queue}*")
        segments = [path for path in sorted(queue_directory.glob("*.q1")) if path.is_file()]
        corrupt_segments(segments[-3:])
        environment.proxy.fault = None
        environment.slurm.failure_response = None
        service.start().wait_until_drained()
        dropped_count = service.fetch_metric("dropped_points_total", reason="damaged")
        assert (dropped_count > 0) == (name in LOSSY_CORRUPTIONS), name
        total_dropped_count += dropped_count
    missing_count = len(environment.find_missing_points())
    if queue == "inbox":
        assert missing_count == total_dropped_count
    else:
        # A sending queue also contains allocation series and stale markers.
        assert 0.8 * total_dropped_count < missing_count <= total_dropped_count


@pytest.mark.parametrize("content", [None, b"not a database" * 400], ids=["missing", "corrupt"])
def test_unusable_state_database_loses_no_queued_points(make_environment, content):
    environment = make_environment()
    service = environment.service
    environment.proxy.fault = 500
    environment.start()
    time.sleep(2.5)
    service.kill_process()
    for path in service.state_directory.glob("state.db*"):
        path.unlink()
    if content:
        (service.state_directory / "state.db").write_bytes(content)
    environment.proxy.fault = None
    service.start()
    # If the kill interrupts a checkpoint, its requests are in both queues, which only state.db records.
    assert not environment.find_missing_points(allows_unknown_duplicates=True)
    assert service.fetch_metric("damaged_files_total", component="state") == bool(content)
