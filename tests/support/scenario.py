"""Runs simulated jobs and their GPU readings through a `ProcessorHarness`, and records the output."""

import cramjam
import requests

from otelproc.exporters.prometheus.remote_write_exporter import RemoteWriteExporter
from otelproc.prometheus.queued_request import OUT_OF_ORDER_PREFIX
from support import fakes
from support.harness import convert_to_points
from support.otlp import decompress_record, make_gauge, to_nanoseconds

# Each keyword of `make_readings` maps to a metric name and a scale factor.
_NVIDIA_METRICS = {
    "util": ("DCGM_FI_DEV_GPU_UTIL", 1),
    "watts": ("DCGM_FI_DEV_POWER_USAGE", 1),
    "joules": ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", 1000),
    "mib": ("DCGM_FI_DEV_FB_USED", 1),
    "celsius": ("DCGM_FI_DEV_GPU_TEMP", 1),
    "mhz": ("DCGM_FI_DEV_SM_CLOCK", 1),
    "sm": ("DCGM_FI_PROF_SM_ACTIVE", 1),
    "tensor": ("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", 1),
}
_AMD_METRICS = {
    "util": ("gpu_gfx_activity", 1),
    "watts": ("gpu_package_power", 1),
    "mib": ("gpu_used_vram", 1),
    "celsius": ("gpu_junction_temperature", 1),
    "mhz": ("gpu_clock", 1),
    "sm": ("gpu_prof_sm_active", 100),
    "tensor": ("gpu_prof_tensor_active_percent", 100),
}


def make_readings(time_seconds, gpu=0, host="n1", labels=None, amd=False, **values):
    if amd:
        gpu_labels = {"hostname": host, "gpu_id": gpu, "card_model": "MI300X", "clock_type": "system"}
        metrics = _AMD_METRICS
    else:
        gpu_labels = {"Hostname": host, "gpu": gpu}
        metrics = _NVIDIA_METRICS
    gauges = []
    for key, value in values.items():
        name, scale = metrics[key]
        gauges.append(make_gauge(time_seconds, value * scale, name, **gpu_labels, **(labels or {})))
    return gauges


def list_visible_jobs(runs, time_seconds):
    """Return the job records that Slurm lists at `time_seconds`; an ended job remains for 300 s.

    Each of `runs` is a pair of a job record and its end time in seconds, which may be None.
    """
    latest_runs = {
        record["job_id"]: (record, end_seconds)
        for record, end_seconds in runs
        if record["start_time"] <= time_seconds
    }
    return [
        fakes.make_ended_job(record, end_seconds) if end_seconds and end_seconds <= time_seconds else record
        for record, end_seconds in latest_runs.values()
        if not end_seconds or time_seconds < end_seconds + 300
    ]


class JobScenario:
    def __init__(self, harness, *runs, prometheus=None):
        self.harness = harness
        self.runs = list(runs)
        self.points = []
        self._prometheus = prometheus
        self._exporter = prometheus and harness.create_component(
            RemoteWriteExporter, "write", endpoint=prometheus.url
        )

    def _record_batches(self, batches, time_seconds):
        self.points += convert_to_points(
            batch for batch in batches if not batch.series_set.attribute_sets[0].is_superseded
        )
        if self._exporter:
            self._write_to_prometheus(batches, to_nanoseconds(time_seconds))

    def _write_to_prometheus(self, batches, arrival_ns):
        payloads = [payload for batch in batches for payload in self._exporter.encode(batch, arrival_ns)]
        payloads += self._exporter.flush()
        for payload in payloads:
            # By default, Prometheus rejects out-of-order samples.
            if payload.body.startswith(OUT_OF_ORDER_PREFIX):
                continue
            body = bytes(cramjam.snappy.compress_raw(decompress_record(payload.body)))
            response = requests.post(f"{self._prometheus.url}/api/v1/write", body, timeout=30)
            assert response.ok, response.text

    def run_step(self, time_seconds, *metric_lists):
        """Poll Slurm, process each of `metric_lists` as one request, and run the timers."""
        self.harness.poll_slurm(time_seconds, *list_visible_jobs(self.runs, time_seconds))
        batches = [
            batch
            for metrics in metric_lists
            if metrics
            for batch in self.harness.process_metrics(list(metrics), with_markers=True)
        ]
        self._record_batches(
            [*batches, *self.harness.collect_timer_batches(time_seconds, with_markers=True)], time_seconds
        )

    def run_steps(self, times_seconds, build_metrics=lambda time_seconds: ()):
        for time_seconds in times_seconds:
            self.run_step(time_seconds, build_metrics(time_seconds))
        return self

    def get_series(self, name, **labels):
        return [
            (point.time_seconds, point.value)
            for point in self.points
            if point.name == name and labels.items() <= point.labels.items()
        ]
