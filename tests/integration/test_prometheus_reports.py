"""Verify that reports read from a real Prometheus equal the reports of the service."""

import json
import time
from functools import partial

import pytest

from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.usage import UsageProcessor
from support import fakes
from support.fakes import make_job
from support.process import run_cli
from support.scenario import JobScenario, make_readings

# This name contains CSV formula, PromQL, terminal and markup syntax, all of which must be escaped.
UNSAFE_NAME = '=cmd|"x"} or up{\n\x1b[2J[bold]'
FIELDS_ABSENT_FROM_PROMETHEUS = {"slurm_state", "exit_code", "is_complete", "sbatch_options"}


def assert_reports_equal(actual, expected):
    """Compare recursively, with a tolerance for floats and without the values of `plot` and `notes`."""
    if isinstance(actual, dict):
        assert actual.keys() == expected.keys()
        assert all(actual[key] is None for key in actual.keys() & FIELDS_ABSENT_FROM_PROMETHEUS)
        for key in actual.keys() - {"plot", "notes"} - FIELDS_ABSENT_FROM_PROMETHEUS:
            assert_reports_equal(actual[key], expected[key])
    elif isinstance(actual, list):
        assert len(actual) == len(expected)
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_reports_equal(actual_item, expected_item)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-6)
    else:
        assert actual == expected


def fetch_prometheus_report(prometheus, *arguments, output_format="json"):
    result = run_cli(*arguments, "--prometheus", prometheus.url, "--format", output_format)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) if output_format == "json" else result.stdout


def list_jobs(report):
    return [row["job"] for row in report["rows"]]


def make_runs(start_seconds):
    multi_node_job = make_job(
        101, start_seconds, "n[1-2]", ["gpu:2(IDX:0-1)", "gpu:1(IDX:0)"], name=UNSAFE_NAME
    )
    runs = [(multi_node_job, start_seconds + 2500)]
    for task_id in range(3):
        task_start_seconds = start_seconds + 400 * task_id
        fields = {"array_job_id": 112, "array_task_id": task_id, "user_name": "a.b"}
        task = make_job(110 + task_id, task_start_seconds, gres=["gpu:1(IDX:2)"], **fields)
        runs.append((task, task_start_seconds + 390))
    runs.append((make_job(120, start_seconds + 100, gres=["gpu:1(IDX:3)"]), None))
    runs.append((make_job(121, start_seconds + 100, "n2", ["gpu:1(IDX:1)"], user_name="axb"), None))
    return runs


def make_scrape(time_seconds):
    """Return readings of four GPUs per node. Only GPU 3 of n1 is idle."""
    metrics = []
    for host in ("n1", "n2"):
        for gpu in range(4):
            utilization = 0 if (host, gpu) == ("n1", 3) else (time_seconds * (gpu + 3)) % 89 + 5
            watts = 100 + 5 * utilization + time_seconds % 3
            values = {"util": utilization, "watts": watts, "mib": 1 + utilization, "mhz": 900}
            metrics += make_readings(time_seconds, gpu, host, amd=host == "n2", **values)
    return metrics


def test_prometheus_and_service_reports_are_equal(make_harness, prometheus):
    now_seconds = int(time.time())
    start_seconds = now_seconds - 2900
    harness = (
        make_harness(attributes=[], device_order={"n[1-2]": list("01234567")})
        .add_processor(GpuProcessor, "gpu")
        .add_processor(
            UsageProcessor, "usage", price_per_gpu_hour=2, price_per_kwh=0.3, co2_grams_per_kwh=250
        )
    )
    harness.nodes = [fakes.make_node("n1", "gpu:a100:8"), fakes.make_node("n2", "gpu:mi300:8")]
    scenario = JobScenario(harness, *make_runs(start_seconds), prometheus=prometheus)
    scenario.run_steps(range(start_seconds + 20, now_seconds + 1, 20), make_scrape)
    harness.commit_checkpoint()
    fetch_report = partial(fetch_prometheus_report, prometheus)

    for job_id in ("101", "112", "112_1", "120"):
        assert_reports_equal(fetch_report("job", job_id), harness.get_report("job", job=job_id))
    assert_reports_equal(fetch_report("jobs"), harness.get_report("jobs"))
    for group_by, since_seconds, until_seconds in [
        ("user", start_seconds - 50, now_seconds + 50),
        ("gpu_type", start_seconds + 333, now_seconds - 444),
        ("account", start_seconds + 1999, now_seconds + 9),
    ]:
        range_flags = ["--since", f"@{since_seconds}", "--until", f"@{until_seconds}"]
        report = fetch_report("usage", "--by", group_by, *range_flags)
        assert report["rows"]
        expected = harness.get_report("usage", by=group_by, since=since_seconds, until=until_seconds)
        assert_reports_equal(report, expected)

    assert fetch_report("jobs", "--idle", "--ids", output_format="table") == "120\n"
    assert_reports_equal(fetch_report("jobs", "--idle"), harness.get_report("jobs", idle_for=900))
    assert list_jobs(harness.get_report("jobs", idle_for=900)) == ["120"]
    assert list_jobs(fetch_report("jobs", "--user", "a.b")) == ["112_0", "112_1", "112_2"]
    assert fetch_report("jobs", "--user", UNSAFE_NAME)["rows"] == []

    fields = ["node", "gpu", "job_id", "username", "utilization", "power"]
    top_rows = fetch_report("top", "--fields", ",".join(fields), "--nodes", "n2", "--user", "axb")["rows"]
    service_rows = harness.get_report("gpus", username="axb")["rows"]
    assert top_rows
    assert top_rows == [{field: row[field] for field in fields} for row in service_rows]

    assert "\x1b" not in fetch_report("job", "101", output_format="table")
    assert ",\"'=cmd|" in fetch_report("jobs", output_format="csv")
    assert len(fetch_report("job", "101")["rows"][0]["plot"].strip()) == 16


def test_jobs_with_the_same_id_in_two_clusters_are_not_merged(make_harness, prometheus):
    start_seconds = int(time.time()) - 200
    for cluster, duration_seconds in (("east", 60), ("west", 120)):
        harness = make_harness().add_processor(UsageProcessor, "usage")
        run = (make_job(101, start_seconds, cluster=cluster), start_seconds + duration_seconds)
        JobScenario(harness, run, prometheus=prometheus).run_steps(
            range(start_seconds, start_seconds + 150, 10),
            partial(make_readings, util=50, labels={"site": cluster}),
        )
    ambiguous_result = run_cli("job", "101", "--prometheus", prometheus.url)
    assert ambiguous_result.returncode == 1
    assert "east, west" in ambiguous_result.stderr
    assert "--cluster" in ambiguous_result.stderr
    report = fetch_prometheus_report(prometheus, "job", "101", "--cluster", "west")
    assert report["gpu_hours"] * 3600 == pytest.approx(120)
