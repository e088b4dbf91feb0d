"""Deliver a synthetic workload out of order and compare the reports of the service and of a real Prometheus.

Every offset is a number of seconds since the start of the workload.
"""

import json
import math
import random
import time
from functools import partial

import pytest

from otelproc.accounting.query import ReportQuery
from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.health.processor import HealthProcessor
from otelproc.processors.usage import UsageProcessor
from otelproc.reports import catalog, client, render
from otelproc.reports.prometheus import gpus
from otelproc.reports.prometheus import runs as prometheus_runs
from otelproc.reports.prometheus.client import PrometheusClient
from support.fakes import make_job
from support.scenario import JobScenario, make_readings

DURATION_SECONDS = 1500
# After DURATION_SECONDS, samples arrive in order until this offset.
END_OFFSET = DURATION_SECONDS + 140
INTERVAL_SECONDS = 10
GPU_COUNT = 6


class Workload:
    """Runs one job per GPU. GPU 0 is always idle, GPU 1 is always active, and each other GPU has one burst."""

    def __init__(self, rng, start_seconds):
        self.start_seconds = start_seconds
        self.has_energy_counter = rng.random() < 0.5
        burst_starts = [
            rng.randrange(0, DURATION_SECONDS - 100, INTERVAL_SECONDS) for _ in range(GPU_COUNT - 2)
        ]
        self.bursts = [(0, 0), (0, 2 * DURATION_SECONDS)]
        self.bursts += [(start, start + rng.choice([INTERVAL_SECONDS, 60, 300])) for start in burst_starts]

    def make_scrape(self, offset):
        metrics = []
        for gpu, (burst_start, burst_end) in enumerate(self.bursts):
            is_active = burst_start <= offset < burst_end
            values = {"util": 80 * is_active, "watts": 100 + 200 * is_active}
            if self.has_energy_counter:
                active_seconds = max(0, min(offset, burst_end) - burst_start)
                values["joules"] = 1000 + 100 * offset + 200 * active_seconds
            metrics += make_readings(self.start_seconds + offset, gpu, **values)
        return metrics


def align_to_next_step(offset):
    return math.ceil(offset / INTERVAL_SECONDS) * INTERVAL_SECONDS


def build_ordered_deliveries(offsets):
    deliveries = {}
    for offset in offsets:
        deliveries.setdefault(align_to_next_step(offset), []).append(offset)
    return deliveries


def build_shuffled_deliveries(rng, offsets):
    """Group `offsets` by arrival offset, with shuffling, duplicates and one outage that delays them by minutes."""
    outage_start = rng.randrange(100, DURATION_SECONDS - 400)
    deliveries = {}
    for offset in offsets:
        for _ in range(rng.choice([1, 1, 1, 2])):
            delay_seconds = 250 if outage_start <= offset < outage_start + 200 else rng.uniform(0, 45)
            arrival_offset = min(DURATION_SECONDS, align_to_next_step(offset + delay_seconds))
            deliveries.setdefault(arrival_offset, []).append(offset)
    for sample_offsets in deliveries.values():
        rng.shuffle(sample_offsets)
    return deliveries


def run_workload(harness, workload, deliveries, restart_offsets=(), prometheus=None):
    harness.add_processor(UsageProcessor, "usage")
    runs = [
        (make_job(100 + gpu, workload.start_seconds, gres=[f"gpu:1(IDX:{gpu})"]), None)
        for gpu in range(GPU_COUNT)
    ]
    scenario = JobScenario(harness, *runs, prometheus=prometheus)
    for offset in range(0, END_OFFSET + 1, INTERVAL_SECONDS):
        if offset in restart_offsets:
            harness.restart()
            scenario = JobScenario(harness, *runs, prometheus=prometheus)
        sample_offsets = deliveries.get(offset, ()) if offset <= DURATION_SECONDS else [offset]
        scenario.run_step(workload.start_seconds + offset, *map(workload.make_scrape, sample_offsets))


def fetch_prometheus_report(prometheus, now_seconds, name, **parameters):
    prometheus_client = PrometheusClient(prometheus.url, client.load_client_settings())
    query = ReportQuery.from_parameters(parameters)
    if name == "gpus":
        report = gpus.fetch_gpu_report(prometheus_client, query, now_seconds)
    else:
        repository = prometheus_runs.fetch_runs(prometheus_client, query, now_seconds, is_clipped=False)
        report = catalog.USAGE_REPORTS[name](repository)
    return json.loads(render.format_json(report))


def get_column_by_job(report, key):
    return {row["job"]: row[key] for row in report["rows"]}


@pytest.mark.parametrize("seed", range(8))
def test_idle_jobs_and_energy_do_not_depend_on_delivery_order(make_harness, prometheus, seed):
    rng = random.Random(seed)
    end_seconds = int(time.time())
    workload = Workload(rng, end_seconds - END_OFFSET)
    gap_start = rng.randrange(100, DURATION_SECONDS - 100)
    gap = range(gap_start, gap_start + rng.choice([15, 90]))
    offsets = [offset for offset in range(0, DURATION_SECONDS + 1, INTERVAL_SECONDS) if offset not in gap]
    if seed % 2:
        second_sender_offsets = [offset + 3 for offset in offsets[:-1] if offset % 30 == 0]
        offsets = sorted(offsets + second_sender_offsets)
    ordered_harness = make_harness()
    shuffled_harness = make_harness()
    run_workload(ordered_harness, workload, build_ordered_deliveries(offsets))
    restart_offsets = rng.sample(range(INTERVAL_SECONDS, DURATION_SECONDS, INTERVAL_SECONDS), 3)
    deliveries = build_shuffled_deliveries(rng, offsets)
    run_workload(shuffled_harness, workload, deliveries, restart_offsets, prometheus)
    fetch_report = partial(fetch_prometheus_report, prometheus, end_seconds + 0.01)

    for window_seconds in (60, 600, DURATION_SECONDS):
        service_report = shuffled_harness.get_report("jobs", idle_for=window_seconds)
        idle_seconds = get_column_by_job(service_report, "idle_seconds")
        window_start = END_OFFSET - window_seconds
        active_jobs = {
            str(100 + gpu)
            for gpu, (burst_start, burst_end) in enumerate(workload.bursts)
            if burst_end > max(burst_start, window_start)
        }
        assert not active_jobs & idle_seconds.keys()
        has_long_gap_in_window = len(gap) > 15 and gap.stop + INTERVAL_SECONDS > window_start
        assert "100" in idle_seconds or has_long_gap_in_window
        prometheus_report = fetch_report("jobs", idle_for=window_seconds)
        assert get_column_by_job(prometheus_report, "idle_seconds") == idle_seconds
        assert prometheus_report.get("omitted") == service_report.get("omitted")
    ordered_energy = get_column_by_job(ordered_harness.get_report("jobs"), "energy_kwh")
    expected_energy = pytest.approx(ordered_energy, rel=0.01)
    assert get_column_by_job(shuffled_harness.get_report("jobs"), "energy_kwh") == expected_energy
    assert get_column_by_job(fetch_report("jobs"), "energy_kwh") == expected_energy


def test_both_readers_report_idle_time_and_findings_after_a_sample_gap(make_harness, prometheus):
    start_seconds = int(time.time()) - 360
    overheating_seconds = start_seconds + 200
    harness = (
        make_harness()
        .add_processor(GpuProcessor, "gpu")
        .add_processor(UsageProcessor, "usage")
        .add_processor(HealthProcessor, "health", skip=["gpu_count"])
    )

    def make_scrape(time_seconds):
        return make_readings(time_seconds, util=0, celsius=40 if time_seconds < overheating_seconds else 99)

    offsets = [*range(0, 61, 10), *range(180, 361, 10)]
    scenario = JobScenario(harness, (make_job(101, start_seconds), None), prometheus=prometheus)
    scenario.run_steps([start_seconds + offset for offset in offsets], make_scrape)
    harness.commit_checkpoint()
    for get_report in (harness.get_report, partial(fetch_prometheus_report, prometheus, start_seconds + 361)):
        idle_rows = get_report("jobs", idle_for=30)["rows"]
        assert [(row["job"], row["idle_seconds"]) for row in idle_rows] == [("101", 180)]
        assert [row["finding"] for row in get_report("gpus")["rows"]] == ["temperature (critical)"]
        (finding,) = get_report("job", job="101")["findings"]
        assert finding["check"] == "temperature"
        assert finding["level"] == "critical"
        assert finding["since"] == overheating_seconds
