"""The usage tables give the same results for any grouping of nodes, and survive restarts and corruption."""

import random
import sqlite3
from contextlib import closing

import pytest
from pytest import approx

from otelproc.processors.usage import UsageProcessor
from otelproc.storage.map_names import MapName
from support import fakes, otlp
from support.fakes import make_job
from support.harness import BASE_TIME, ProcessorHarness, convert_to_points
from support.scenario import JobScenario, list_visible_jobs, make_readings

NODE_NAMES = ("n1", "n2", "n3")
RUNS = (
    (make_job(101, BASE_TIME, "n[1-2]", ["gpu:1(IDX:0)"] * 2), BASE_TIME + 400),
    (make_job(102, BASE_TIME + 50, "n1", ["gpu:1(IDX:1)"]), BASE_TIME + 700),
    (make_job(103, BASE_TIME, "n3", ["gpu:2(IDX:0-1)"]), BASE_TIME + 310),
    (make_job(104, BASE_TIME + 310, "n3", ["gpu:1(IDX:1)"]), None),
)


def make_node_request(rng, node, time_seconds):
    """GPU 0 has an energy counter that is refreshed every 30 s, and GPU 1 has none."""
    metrics = [
        *make_readings(time_seconds, 0, node, util=rng.randrange(100), joules=9000 * (time_seconds // 30)),
        *make_readings(time_seconds, 1, node, util=rng.choice([0, 0, 80]), watts=rng.uniform(60, 400)),
    ]
    return otlp.encode_request(metrics, {"host.name": node})


def simulate_cluster(directory, *, shares_requests=False, restart_steps=()):
    """Send scrapes of which some are lost, late or repeated. Return the job series and the job reports."""
    rng = random.Random(1)
    requests_by_step = {}
    batches = []
    with closing(ProcessorHarness(directory)) as harness:
        harness.add_processor(UsageProcessor, "usage")
        harness.nodes = [fakes.make_node(node, "gpu:2") for node in NODE_NAMES]
        for step, time_seconds in enumerate(range(BASE_TIME, BASE_TIME + 1000, 15)):
            harness.poll_slurm(time_seconds, *list_visible_jobs(RUNS, time_seconds))
            for node in NODE_NAMES:
                request = make_node_request(rng, node, time_seconds)
                for delay_steps in rng.choice([[0]] * 12 + [[], [3], [0, 1]]):
                    requests_by_step.setdefault(step + delay_steps, []).append(request)
            requests = requests_by_step.pop(step, [])
            for request in [b"".join(requests)] if shares_requests else requests:
                batches += harness.process_metrics(request)
            if step in restart_steps:
                harness.restart()
        reports = [harness.get_report("job", job=str(job["job_id"]))["rows"] for job, _ in RUNS]
    points = sorted(
        (point.name, sorted(point.labels.items()), point.time_seconds, repr(point.value))
        for point in convert_to_points(batches)
        if point.name.startswith("slurm_job_")
    )
    assert points
    assert all(row["coverage"] > 0.8 for rows in reports for row in rows)
    return points, reports


def test_results_do_not_depend_on_how_many_nodes_share_a_request(tmp_path):
    assert simulate_cluster(tmp_path / "shared", shares_requests=True) == simulate_cluster(
        tmp_path / "separate"
    )


def test_results_do_not_depend_on_restarts(tmp_path):
    restarted_results = simulate_cluster(tmp_path / "restarted", restart_steps=range(2, 66, 4))
    assert restarted_results == simulate_cluster(tmp_path / "continuous")


def make_sample(time_seconds):
    return make_readings(time_seconds, util=50, watts=300, joules=300 * (time_seconds - BASE_TIME + 1000))


def start_job(harness):
    scenario = JobScenario(
        harness.add_processor(UsageProcessor, "usage"), (make_job(101, BASE_TIME), BASE_TIME + 600)
    )
    return scenario.run_steps(range(BASE_TIME, BASE_TIME + 301, 15), make_sample)


def test_ordinary_scrape_rewrites_no_map_and_reuses_the_series_set(harness):
    start_job(harness)
    harness.commit_checkpoint()
    database = harness.resources.checkpoint_store.database
    query = "SELECT data FROM pages WHERE map IN (?, ?)"
    map_names = [f" slurm {name}" for name in (MapName.NODE_USAGE, MapName.OPEN_RUNS)]
    assert len(database.execute(query, map_names).fetchall()) == 2
    database.execute("DELETE FROM pages WHERE map IN (?, ?)", map_names)
    series_sets = set()
    for time_seconds in (BASE_TIME + 315, BASE_TIME + 330):
        harness.poll_slurm(time_seconds, make_job(101, BASE_TIME))
        series_sets.add(harness.process_metrics(make_sample(time_seconds))[-1].series_set)
    harness.commit_checkpoint()
    assert database.execute(query, map_names).fetchall() == []
    assert [series_set.metrics[0].name for series_set in series_sets] == [
        "slurm_job_gpu_allocated_seconds_total"
    ]


@pytest.mark.parametrize(
    ("map_name", "expected_coverage"),
    [
        (MapName.USAGE_GPU_TABLE, 0.5),
        (MapName.USAGE_NODE_TABLE, 1),
        (MapName.USAGE_DEVICE_TABLE, 1),
        (MapName.NODE_USAGE, 0.475),
        (MapName.OPEN_RUNS, 0.475),
    ],
)
def test_corrupt_map_or_table_loses_at_most_the_earlier_totals(tmp_path, map_name, expected_coverage):
    with closing(ProcessorHarness(tmp_path)) as harness:
        runs = start_job(harness).runs
        harness.commit_checkpoint()
    with closing(sqlite3.connect(tmp_path / "state.db")) as database, database:
        assert database.execute(
            "UPDATE pages SET data = x'c1' WHERE map = ?", [f" slurm {map_name}"]
        ).rowcount
    with closing(ProcessorHarness(tmp_path)) as harness:
        scenario = JobScenario(harness.add_processor(UsageProcessor, "usage"), *runs)
        assert harness.resources.checkpoint_store.was_corrupt
        scenario.run_steps(range(BASE_TIME + 315, BASE_TIME + 450, 15), make_sample)
        harness.restart()
        scenario.run_steps(range(BASE_TIME + 450, BASE_TIME + 800, 15), make_sample)
        report = harness.get_report("job", job="101")
    assert (report["gpu_hours"] * 3600, report["coverage"], report["utilization"]) == approx(
        (600, expected_coverage, 0.5)
    )
    assert report["energy_kwh"] * 3.6e6 == approx(180_000 * expected_coverage)
