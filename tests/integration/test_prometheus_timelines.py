"""The timelines from a real Prometheus equal the means of the readings, as those of the service do."""

import time

import pytest

from otelproc.accounting.query import ReportQuery
from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.usage import UsageProcessor
from otelproc.reports.client import ClientSettings
from otelproc.reports.job import build_job_report
from otelproc.reports.prometheus.client import PrometheusClient
from otelproc.reports.prometheus.runs import fetch_runs
from support.fakes import make_job
from support.html_documents import parse_html
from support.process import run_cli
from support.scenario import JobScenario, make_readings
from support.timelines import assert_matches_samples, decode_timelines

PERIOD_SECONDS = 16
OFFSETS_BY_JOB = {101: (0, 2410), 102: (2410, 2710)}


def make_values(offset_seconds):
    """Job 102 follows job 101 on the same GPU, with much higher readings of memory and power."""
    if offset_seconds >= 2410:
        return {"util": offset_seconds % 7 + 90, "mib": 70_000, "watts": 650}
    return {"util": offset_seconds % 89, "mib": offset_seconds / 4, "watts": 100 + offset_seconds % 97}


def fetch_timelines(prometheus, job_id):
    query = ReportQuery(job=str(job_id), timelines=True)
    runs = fetch_runs(
        PrometheusClient(prometheus.url, ClientSettings()), query, time.time(), is_clipped=False
    )
    (row,) = build_job_report(runs).rows
    return decode_timelines(row)


def test_both_readers_give_the_means_and_the_gaps_of_the_readings(harness, prometheus):
    origin_seconds = int(time.time()) - 3000
    harness.add_processor(GpuProcessor, "gpu").add_processor(UsageProcessor, "usage")
    runs = [
        (make_job(job_id, origin_seconds + start), origin_seconds + end)
        for job_id, (start, end) in OFFSETS_BY_JOB.items()
    ]
    scenario = JobScenario(harness, *runs, prometheus=prometheus)
    # Every second sample of job 101 is on the edge of a step. One sample and one long interval are missing.
    offsets = [
        offset for offset in range(0, 2980, PERIOD_SECONDS) if not 1000 < offset < 1400 and offset != 2560
    ]
    for offset in offsets:
        scenario.run_step(
            origin_seconds + offset, make_readings(origin_seconds + offset, **make_values(offset))
        )
    for job_id, (start, end) in OFFSETS_BY_JOB.items():
        samples = {offset - start: make_values(offset) for offset in offsets if start <= offset < end}
        timelines = fetch_timelines(prometheus, job_id)
        assert_matches_samples(timelines, samples, end - start, 3.5 * PERIOD_SECONDS, is_exact=True)
        stored = decode_timelines(harness.build_report("job", job=str(job_id), timelines=True).rows[0])
        assert_matches_samples(stored, samples, end - start, 3.5 * PERIOD_SECONDS)
        assert timelines[:2] == stored[:2] == (origin_seconds + start, 32 if job_id == 101 else 4)
        assert timelines.scales == stored.scales
    expected_texts_by_command = {"job 102": "650 W", "jobs": "102", "usage --since 1d": f"{2410 / 3600:.2f}"}
    for command, expected_text in expected_texts_by_command.items():
        result = run_cli(*command.split(), "--format", "html", "--prometheus", prometheus.url)
        assert result.returncode == 0, result.stderr
        assert expected_text in {cell.text for cell in parse_html(result.stdout).iter("td")}, command


def test_per_job_series_alone_give_a_coarse_utilization_timeline(harness, prometheus):
    start_seconds = int(time.time()) - 400
    run = (make_job(101, start_seconds), start_seconds + 320)
    JobScenario(harness.add_processor(UsageProcessor, "usage"), run, prometheus=prometheus).run_steps(
        range(start_seconds, start_seconds + 350, 10),
        lambda time_seconds: make_readings(time_seconds, util=40, watts=300),
    )
    timelines = fetch_timelines(prometheus, 101)
    assert timelines.step_seconds == 20
    assert timelines.values == {"util": pytest.approx([40] * 16), "mib": [], "watts": []}
