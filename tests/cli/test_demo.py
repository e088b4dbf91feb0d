import csv
import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import pytest
import requests

from otelproc.demo.schedule import DemoSchedule
from support.environment import wait_until
from support.process import OTELPROC_EXECUTABLE, fetch_samples, run_cli

pytestmark = pytest.mark.xdist_group("demo")

NODES = {*(f"nv0{number}" for number in range(1, 9)), "amd01", "amd02"}


@contextmanager
def start_demo(temp_directory, *arguments):
    """Yield the process, and the URLs of its metrics and its pages."""
    with subprocess.Popen(
        [OTELPROC_EXECUTABLE, "demo", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"TMPDIR": str(temp_directory)},
    ) as demo:
        try:
            metrics_line, pages_line = demo.stdout.readline(), demo.stdout.readline()
            assert "simulated" in metrics_line
            assert "pages" in pages_line
            assert not re.search(":946[45]/", metrics_line + pages_line)
            yield demo, metrics_line.split()[-1], pages_line.split()[-1]
        finally:
            demo.kill()


@pytest.fixture(scope="module")
def served_urls():
    # The directory contains Unix sockets, and pytest's own paths can exceed their length limit.
    with TemporaryDirectory() as directory, start_demo(directory, "--serve") as (demo, *urls):
        yield urls
        demo.send_signal(signal.SIGINT)
        assert demo.communicate(timeout=40)[0] == ""
        assert demo.returncode == 0
        assert os.listdir(directory) == []


@pytest.fixture(scope="module")
def pages_url(served_urls):
    return served_urls[1]


def fetch_report(pages_url, *arguments, expected_exit_status=0):
    result = run_cli(*arguments, "--endpoint", urlsplit(pages_url).netloc, "--format", "json")
    assert result.returncode == expected_exit_status, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def runs(pages_url):
    return fetch_report(pages_url, "jobs", "--since", "7d", "--limit", "0")["rows"]


def list_runs(runs, **fields):
    return [run for run in runs if fields.items() <= run.items()]


def fetch_page(pages_url, path):
    response = requests.get(pages_url + path, timeout=30)
    assert response.status_code == 200, response.text
    return response.text


def list_nodes(metrics_url, metric_name):
    return {
        sample.labels["slurm_node"] for sample in fetch_samples(metrics_url) if sample.name == metric_name
    }


def test_demo_serves_metrics(served_urls):
    metrics_url, _ = served_urls
    wait_until(lambda: list_nodes(metrics_url, "slurm_gpu_power_watts") == NODES)
    # A timer emits the allocations, so they can follow the readings. nv05 has had no job since its fault.
    wait_until(lambda: list_nodes(metrics_url, "slurm_gpu_allocation") == NODES - {"nv05"})


def test_demo_prints_gpu_and_job_reports():
    with TemporaryDirectory() as directory, start_demo(directory, "--duration", "5s") as (demo, *_):
        output = demo.stdout.read()
        assert demo.wait(40) == 0
    for model in ("H100", "MI300X"):
        assert re.search(rf"{model}.* allocated +\d+ +[a-z]+ .*\d+%", output)
    assert re.search(r"\$ otelproc job (\d+)\nJob \1: .*Timeline.*[▁-█].*slowest", output, re.DOTALL)
    assert "otelproc demo --serve" in output.splitlines()[-1]


def test_serve_rejects_duration():
    result = run_cli("demo", "--serve", "--duration", "5s")
    assert result.returncode == 2
    assert "--duration cannot be combined with --serve" in result.stderr


def test_serve_has_every_page(pages_url, runs):
    (run,) = list_runs(runs, name="pretrain-vit")
    expected_texts_by_path = {
        "": "amd02",
        "jobs": "pretrain-vit",
        f"jobs/{run['job']}": "pretrain-vit",
        "nodes/nv01": "pretrain-vit",
        "usage?since=7d": "carol",
    }
    for path, expected_text in expected_texts_by_path.items():
        page = fetch_page(pages_url, path)
        assert expected_text in page, path
        assert re.search(r"<style>.*prefers-color-scheme|<style>.*light-dark", page, re.DOTALL), path
    rows = csv.DictReader(fetch_page(pages_url, "usage.csv?since=7d&by=account").splitlines())
    assert {row["account"] for row in rows} == {"biology", "climate", "physics", "speech", "vision"}


def test_history_spans_days_and_is_fully_attributed(runs):
    assert len(runs) > 100
    assert max(run["start"] for run in runs) - min(run["start"] for run in runs) > 47 * 3600
    assert {run["slurm_state"] for run in runs} >= {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"}
    assert len({run["job_id"] for run in runs if "_" in run["job"]}) == 16
    # A slow start of the service leaves a gap, which is significant in a short run.
    incomplete_runs = [run for run in runs if run["elapsed"] > 3 * 3600 and run["coverage"] < 0.99]
    assert [run["name"] for run in incomplete_runs] == ["pretrain-vit"]


def test_history_has_the_scripted_totals(runs):
    (large_run,) = list_runs(runs, name="climate-ensemble")
    assert (large_run["nodes"], large_run["gpu_hours"]) == ("nv[01-04]", pytest.approx(32 * 14))
    # Half of this job's GPUs have no readings for 1.2 of its 13.2 hours, plus up to two sample intervals.
    (running_run,) = list_runs(runs, name="pretrain-vit", state="running")
    assert 1 - 1.6 / 2 / 13.2 < running_run["coverage"] < 1 - 1.15 / 2 / 13.2
    (idle_run,) = list_runs(runs, name="jupyter", state="running")
    assert idle_run["idle_gpu_hours"] == pytest.approx(4 * (11.4 - 40 / 60), abs=1)


def test_gpu_fault_is_the_only_active_finding(pages_url):
    (finding,) = fetch_report(pages_url, "check", expected_exit_status=2)["rows"]
    assert (finding["node"], finding["gpu"], finding["check"]) == ("nv05", "3", "xid")


def test_schedule_continues_and_never_shares_a_gpu():
    schedule = DemoSchedule(1_800_000_000)
    for relative_hours in range(-50, 24 * 30):
        time_seconds = schedule.get_time_seconds(relative_hours)
        gpus = [
            (node.name, gpu_index)
            for node in schedule.nodes
            for job in schedule.iter_running_jobs(node, time_seconds)
            for gpu_index in job.gpu_indices
        ]
        assert len(gpus) == len(set(gpus))
        assert gpus or relative_hours < -47
        assert len(list(schedule.iter_listed_jobs(time_seconds))) < 100
