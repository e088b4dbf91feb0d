"""The exporters that have no queue: `prometheus` and `debug`."""

import time

from support import fakes, otlp
from support.environment import find_free_port
from support.process import fetch_samples, make_slurm_config

JOB_NAME_WITH_ESCAPES = 'a "b"\\\n\x1b[31m} 1'


def test_metrics_endpoint_serves_each_series_once_with_its_current_job(make_service, slurm):
    port = find_free_port()
    now_seconds = int(time.time())
    slurm.jobs = [fakes.make_job(101, now_seconds - 60, name=JOB_NAME_WITH_ESCAPES)]
    exporters = {"prometheus": {"endpoint": f"127.0.0.1:{port}"}, "debug": {"verbosity": "normal"}}
    service = make_service(exporters, make_slurm_config(slurm)).start()

    def fetch_served_samples():
        return {
            (sample.name, sample.labels.get("job_name"), sample.value)
            for sample in fetch_samples(f"http://127.0.0.1:{port}/metrics")
        }

    def send_and_wait_for_samples(metrics, expected_samples):
        service.send(otlp.encode_request(metrics))
        service.wait_until(lambda: fetch_served_samples() == expected_samples)

    send_and_wait_for_samples(
        otlp.make_gpu_gauges(now_seconds - 30, indices=[0]),
        {(otlp.POWER_METRIC, JOB_NAME_WITH_ESCAPES, 300), ("slurm_gpu_allocation", JOB_NAME_WITH_ESCAPES, 1)},
    )
    slurm.jobs = [fakes.make_ended_job(slurm.jobs[0], now_seconds), fakes.make_job(102, now_seconds)]
    send_and_wait_for_samples(
        otlp.make_gpu_gauges(time.time() + 0.001, indices=[0], value=5),
        {(otlp.POWER_METRIC, "job-102", 5), ("slurm_gpu_allocation", "job-102", 1)},
    )
    send_and_wait_for_samples(
        otlp.make_gpu_gauges(time.time(), indices=[0], value=otlp.STALE),
        {("slurm_gpu_allocation", "job-102", 1)},
    )
    assert repr(JOB_NAME_WITH_ESCAPES) in service.read_log()
    assert "\x1b" not in service.read_log()


def test_series_are_removed_after_metric_expiration(make_service):
    port = find_free_port()
    service = make_service(
        {"prometheus": {"endpoint": f"127.0.0.1:{port}", "metric_expiration": "2s"}}
    ).start()

    def send_and_count_series():
        """Send new samples, because the previous ones can expire between two scrapes."""
        service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time())))
        return len(fetch_samples(f"http://127.0.0.1:{port}/metrics"))

    service.wait_until(lambda: send_and_count_series() == 8)
    service.wait_until(lambda: not fetch_samples(f"http://127.0.0.1:{port}/metrics"))
