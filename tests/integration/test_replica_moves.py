"""Read reports from a real Prometheus to which two replicas wrote the totals of one run."""

import json
import random
import time
from datetime import datetime

import cramjam
import pytest
import requests
from opentelemetry.proto.metrics.v1.metrics_pb2 import Metric

from otelproc.accounting.query import ReportQuery
from otelproc.exporters.prometheus.remote_write_exporter import RemoteWriteExporter
from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.usage import UsageProcessor
from otelproc.prometheus.queued_request import OUT_OF_ORDER_PREFIX
from otelproc.reports.client import ClientSettings
from otelproc.reports.model import QueryError
from otelproc.reports.prometheus.client import PrometheusClient
from otelproc.reports.prometheus.replica_merge import merge_replica_totals
from otelproc.reports.prometheus.runs import fetch_runs
from support.fakes import make_job
from support.otlp import decompress_record, encode_request, make_gauge
from support.process import run_cli
from support.scenario import JobScenario, make_readings

SCRAPE_SECONDS = 20
RUN_SECONDS = 2400
WATTS = 300


class Replica(JobScenario):
    def __init__(self, harness, run, prometheus, external_labels, **usage_options):
        harness.add_processor(GpuProcessor, "gpu").add_processor(UsageProcessor, "usage", **usage_options)
        super().__init__(harness, run)
        self._write_url = f"{prometheus.url}/api/v1/write"
        self._exporter = harness.create_component(
            RemoteWriteExporter, "write", endpoint=prometheus.url, external_labels=external_labels
        )

    def _write_to_prometheus(self, batches, arrival_ns):
        """Prometheus refuses a sample that is not newer than the other replica's in the same series."""
        payloads = [payload for batch in batches for payload in self._exporter.encode(batch, arrival_ns)]
        for payload in [*payloads, *self._exporter.flush()]:
            record = payload.body.removeprefix(OUT_OF_ORDER_PREFIX)
            body = bytes(cramjam.snappy.compress_raw(decompress_record(record)))
            assert requests.post(self._write_url, body, timeout=30).status_code in (204, 400)


def get_start_seconds():
    """Return a time 1200 s before a bucket edge, such that a run from then on has ended."""
    return (int(time.time()) - 1600) // 1800 * 1800 - 1200


def run_replicas(replicas, start_seconds, list_receivers, *, is_first_replica_stopped=False):
    """The GPU is idle in the first quarter of the run, at 80% in the second, and then at 40%."""
    for offset_seconds in range(10, RUN_SECONDS + 800, SCRAPE_SECONDS):
        time_seconds = start_seconds + offset_seconds
        percent = (0, 80, 40)[min(2, offset_seconds // 600)]
        metrics = make_readings(time_seconds, util=percent, watts=WATTS, joules=1e6 + WATTS * offset_seconds)
        receivers = list_receivers(offset_seconds)
        if offset_seconds > RUN_SECONDS + 40 and offset_seconds % 200 != 10:
            continue
        for index in receivers:
            replicas[index].run_step(time_seconds, metrics)
        for index in {0, 1} - set(receivers) - ({0} if is_first_replica_stopped else set()):
            replicas[index].run_step(time_seconds + 7)


def fetch_report(prometheus, *arguments):
    result = run_cli(*arguments, "--prometheus", prometheus.url, "--format", "json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def fetch_totals(prometheus, is_clipped=True, **parameters):
    client = PrometheusClient(prometheus.url, ClientSettings())
    runs = fetch_runs(client, ReportQuery(**parameters), time.time(), is_clipped=is_clipped)
    ((_, totals),) = runs.compute_group_totals(["username"]).values()
    return totals


ROUTES = {
    "move": lambda seconds: [int(seconds > 900)],
    "move after a crash": lambda seconds: [int(seconds > 1500)],
    "move back": lambda seconds: [int(500 < seconds < 1500)],
    "overlapping move": lambda seconds: [0] * (seconds < 1500) + [1] * (seconds > 900),
    "both": lambda seconds: [0, 1],
}


@pytest.mark.parametrize("has_distinct_labels", [False, True])
@pytest.mark.parametrize("route_name", ROUTES)
def test_report_has_the_whole_run(make_harness, prometheus, route_name, has_distinct_labels):
    start_seconds = get_start_seconds()
    run = (make_job(101, start_seconds), start_seconds + RUN_SECONDS)
    replicas = [
        Replica(make_harness(), run, prometheus, {"replica": name} if has_distinct_labels else {})
        for name in "ab"
    ]
    run_replicas(replicas, start_seconds, ROUTES[route_name], is_first_replica_stopped="crash" in route_name)

    # No replica has the two samples around a move. The last replica may have extended its last sample.
    tolerance_seconds = 0.001 if route_name == "both" else 2 * SCRAPE_SECONDS + 0.001
    for since_offset, until_offset, busy_seconds, idle_seconds in [
        (-100, 9000, 960, 600),
        (-100, 1200, 480, 600),
        (1200, 9000, 480, 0),
    ]:
        totals = fetch_totals(
            prometheus, since=start_seconds + since_offset, until=start_seconds + until_offset
        )
        duration_seconds = min(RUN_SECONDS, until_offset) - max(0, since_offset)
        assert totals.allocated_seconds == pytest.approx(duration_seconds)
        actual = [*totals[1:5], totals.energy_joules / WATTS]
        expected = [duration_seconds, busy_seconds, idle_seconds, duration_seconds, duration_seconds]
        # A total is assigned to the bucket of the sample that ends its interval.
        edge_seconds = 0 if duration_seconds == RUN_SECONDS else SCRAPE_SECONDS / 2
        assert actual == pytest.approx(expected, abs=tolerance_seconds + edge_seconds)
        if not edge_seconds:
            assert max(totals.observed_seconds, totals.metered_seconds) <= RUN_SECONDS + 0.001

    if route_name == "move back":
        job_report = fetch_report(prometheus, "job", "101")
        (jobs_row,) = fetch_report(prometheus, "jobs", "--since", f"@{start_seconds + 2390}")["rows"]
        (usage_row,) = fetch_report(prometheus, "usage", "--since", f"@{start_seconds}")["rows"]
        for fields in (job_report, jobs_row, usage_row):
            assert fields["gpu_hours"] == pytest.approx(RUN_SECONDS / 3600, abs=1e-3)
            assert fields["coverage"] == pytest.approx(1, abs=0.02)
            assert fields["utilization"] == pytest.approx(0.4, abs=0.01)
            assert fields["energy_kwh"] == pytest.approx(0.2, rel=0.01)
        plot = job_report["rows"][0]["plot"]
        assert plot == plot[0] * 4 + plot[4] * 4 + plot[8] * 8
        assert " " < plot[0] < plot[8] < plot[4]


def simulate_replica_samples(generator, percents):
    """Return each replica's samples, and the observed and busy seconds that at least one of them measured."""
    samples_by_replica = [[], [], []]
    totals_by_replica = [[0.0] * 5 for _ in samples_by_replica]
    expected_totals = [0.0, 0.0]
    receivers = {0}
    for step, percent in enumerate(percents, 1):
        if generator.random() < 0.03:
            receivers = set(generator.sample(range(3), generator.choice([0, 1, 1, 2])))
        increases = [30, 0.3 * percent, 0, 30, 30 * (100 + percent)]
        if receivers:
            expected_totals = [expected_totals[0] + 30, expected_totals[1] + 0.3 * percent]
        for index, samples in enumerate(samples_by_replica):
            if index in receivers:
                totals_by_replica[index] = list(
                    map(sum, zip(totals_by_replica[index], increases, strict=True))
                )
            samples.append((30 * step + index / 1000, tuple(totals_by_replica[index])))
    return samples_by_replica, expected_totals


@pytest.mark.parametrize("seed", range(40))
def test_merged_totals_count_each_measured_interval_once(seed):
    generator = random.Random(seed)
    percents = [generator.uniform(1, 100) for _ in range(300)]
    samples_by_replica, expected_totals = simulate_replica_samples(generator, percents)
    single_series = sorted(sample for samples in samples_by_replica for sample in samples)
    for label_sets, tolerance in ((samples_by_replica, 1e-4), ([single_series], 0.01)):
        totals = merge_replica_totals(label_sets, (0, 9000, 1), [9001])[9001]
        assert list(totals[:2]) == pytest.approx(expected_totals, rel=tolerance)


@pytest.mark.parametrize("is_first_replica_stopped", [False, True])
@pytest.mark.parametrize("move_step", [10, 50, 90])
def test_replicas_that_reach_equal_totals_under_a_constant_load_are_merged(
    move_step, is_first_replica_stopped
):
    def make_sample(time_seconds, step_count):
        return time_seconds, (30.0 * step_count, 30.0 * step_count, 0, 0, 0)

    samples = [make_sample(30 * step, step) for step in range(move_step + 1)]
    for step in range(move_step + 1, 101):
        samples.append(make_sample(30 * step, step - move_step - 1))
        if not is_first_replica_stopped:
            samples.append(make_sample(30 * step + 7, move_step))
    totals = merge_replica_totals([samples], (0, 3000, 1), [3010])[3010]
    assert totals == pytest.approx((2970, 2970, 0, 0, 0), abs=30)


def write_short_run(harness, prometheus, start_seconds, end_offset, external_labels, **usage_options):
    run = (make_job(101, start_seconds), start_seconds + 360)
    Replica(harness, run, prometheus, external_labels, **usage_options).run_steps(
        range(start_seconds + 10, start_seconds + end_offset, 20),
        lambda seconds: make_readings(seconds, util=seconds % 7, watts=1000),
    )


def test_rates_are_read_from_labels(make_harness, prometheus):
    options = {"price_per_gpu_hour": 2, "price_per_kwh": 0.5, "pue": 1.5, "currency": "EUR"}
    write_short_run(make_harness(), prometheus, int(time.time()) - 500, 400, {}, **options)
    (row,) = fetch_report(prometheus, "jobs")["rows"]
    assert (row["cost"], row["currency"]) == (pytest.approx(0.1 * 2 + 0.1 * 1.5 * 0.5), "EUR")


@pytest.mark.parametrize(("prices", "expected_unpriced_seconds"), [(0, 0), ({"other": 1}, 360)])
def test_free_usage_differs_from_unpriced_usage(make_harness, prometheus, prices, expected_unpriced_seconds):
    write_short_run(make_harness(), prometheus, int(time.time()) - 500, 400, {}, price_per_gpu_hour=prices)
    totals = fetch_totals(prometheus)
    assert (totals.cost, totals.unpriced_seconds) == (0, expected_unpriced_seconds)


@pytest.mark.parametrize(("old_price", "new_price"), [(1, 5), (5, 1)])
def test_newest_rates_apply_to_the_whole_run(make_harness, prometheus, old_price, new_price):
    start_seconds = int(time.time()) - 500
    write_short_run(make_harness(), prometheus, start_seconds, 200, {"a": "1"}, price_per_gpu_hour=old_price)
    write_short_run(make_harness(), prometheus, start_seconds, 400, {"a": "2"}, price_per_gpu_hour=new_price)
    totals = fetch_totals(prometheus)
    assert (totals.cost, totals.observed_seconds) == pytest.approx((0.1 * new_price, 360))


@pytest.mark.parametrize(("old_price", "new_price"), [(1, 5), (5, 1)])
def test_newest_rates_apply_if_final_totals_are_written_again(make_harness, prometheus, old_price, new_price):
    start_seconds = int(time.time()) - 500
    write_short_run(make_harness(), prometheus, start_seconds, 400, {}, price_per_gpu_hour=old_price)
    (series,) = prometheus.run_query("last_over_time(slurm_job_gpu_allocated_seconds_total[1h])")
    labels = series["metric"] | {"price_per_gpu_hour": str(new_price)}
    harness = make_harness()
    gauge = make_gauge(start_seconds + 450, 360, labels.pop("__name__"), **labels)
    counter = Metric(
        name=gauge.name,
        sum={"data_points": gauge.gauge.data_points, "is_monotonic": True, "aggregation_temporality": 2},
    )
    Replica(harness, (), prometheus, {})._record_batches(
        harness.decode(encode_request([counter])), time.time()
    )
    assert fetch_totals(prometheus).cost == pytest.approx(0.1 * new_price)


def test_usage_by_month_splits_a_run_at_the_start_of_the_month(make_harness, prometheus):
    month_seconds = int(datetime(2026, 3, 1).timestamp())
    run = (make_job(101, month_seconds - 600), month_seconds + 600)
    Replica(make_harness(), run, prometheus, {}).run_steps(
        range(month_seconds - 590, month_seconds + 640, 20),
        lambda seconds: make_readings(seconds, util=20 if seconds < month_seconds else 90),
    )
    report = fetch_report(prometheus, "usage", "--by", "month", "--since", "2026-02", "--until", "2026-04")
    assert {row["month"]: row["utilization"] for row in report["rows"]} == pytest.approx(
        {"2026-02": 0.2, "2026-03": 0.9}, abs=0.03
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pue", "high"),
        ("pue", "0.5"),
        ("price_per_kwh", "nan"),
        ("price_per_kwh", "-1"),
        ("price_status", "x"),
    ],
)
def test_invalid_rate_label_is_an_error(make_harness, prometheus, name, text):
    write_short_run(make_harness(), prometheus, int(time.time()) - 500, 60, {name: text})
    with pytest.raises(QueryError, match=f"label {name} of job 101's series .* got '{text}'"):
        fetch_totals(prometheus)
