"""Both readers split a run at the start of the caller's month."""

import time

import pytest

from otelproc.accounting.query import ReportQuery
from otelproc.processors.usage import UsageProcessor
from otelproc.reports import usage
from otelproc.reports.client import ClientSettings
from otelproc.reports.prometheus.client import PrometheusClient
from otelproc.reports.prometheus.runs import fetch_runs
from support.fakes import make_job
from support.scenario import JobScenario, make_readings


@pytest.fixture
def rows_by_reader(make_harness, prometheus):
    """Two jobs run from 600 s before a month's start to 900 s after it. Return both readers' rows."""
    now_seconds = int(time.time())
    # Prometheus accepts only recent samples, so the month starts at a recent half hour.
    month_start = (now_seconds - 1000) // 1800 * 1800
    start_seconds = month_start - 600
    harness = make_harness().add_processor(UsageProcessor, "usage", price_per_gpu_hour=6, currency="EUR")
    runs = [
        (make_job(101 + index, start_seconds, gres=[f"gpu:1(IDX:{index})"], qos=qos), month_start + 900)
        for index, qos in enumerate(("high", "normal"))
    ]

    def make_scrape(time_seconds):
        return make_readings(time_seconds, 0, util=20 if time_seconds < month_start else 80, watts=300)

    JobScenario(harness, *runs, prometheus=prometheus).run_steps(
        range(start_seconds, month_start + 1000, 10), make_scrape
    )
    harness.commit_checkpoint()
    parameters = {
        "by": "month,qos",
        "qos": "high",
        "since": start_seconds - 7200,
        "month_starts": ",".join(str(month_start + offset * 31 * 86400) for offset in (-1, 0, 1)),
    }
    client = PrometheusClient(prometheus.url, ClientSettings())
    repository = fetch_runs(client, ReportQuery.from_parameters(parameters), now_seconds, is_clipped=True)
    return harness.get_report("usage", **parameters)["rows"], usage.build_usage_report(repository).rows


def test_run_is_split_at_the_start_of_a_month(rows_by_reader):
    for rows in rows_by_reader:
        assert [(row["qos"], row["currency"]) for row in rows] == [("high", "EUR")] * 2
        assert [row["gpu_hours"] * 3600 for row in rows] == pytest.approx([600, 900])
        assert [row["cost"] for row in rows] == pytest.approx([1, 1.5])
        assert [row["utilization"] for row in rows] == pytest.approx([0.2, 0.8], abs=0.03)
