"""Usage accounting computes the expected totals from synthetic GPU readings."""

import math
import random

import pytest
from pytest import approx

from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.health.processor import HealthProcessor
from otelproc.processors.usage import UsageProcessor
from otelproc.reports.model import QueryError
from support import fakes
from support.fakes import make_job
from support.harness import BASE_TIME
from support.otlp import STALE
from support.scenario import JobScenario, make_readings

JOULES_PER_KWH = 3.6e6
MIB = 2**20
TWO_GPUS = ("gpu:2(IDX:0-1)",)


@pytest.fixture
def make_scenario(harness):
    harness.add_processor(UsageProcessor, "usage")
    return lambda *runs: JobScenario(harness, *runs)


def make_constant_sampler(**values):
    return lambda time_seconds: make_readings(time_seconds, **values)


def make_timestamps(first_seconds, last_seconds, step_seconds=10):
    """Return the timestamps between two inclusive offsets from BASE_TIME."""
    return range(BASE_TIME + first_seconds, BASE_TIME + last_seconds + 1, step_seconds)


def test_series_start_at_zero_reach_the_total_and_end_with_a_stale_marker(harness, make_scenario):
    scenario = make_scenario((make_job(101, BASE_TIME), BASE_TIME + 600)).run_steps(
        make_timestamps(5, 625), make_constant_sampler(util=50, watts=300, mib=1000)
    )
    expected = {
        "allocated_seconds": 600,
        "observed_seconds": 600,
        "busy_seconds": 300,
        "idle_seconds": 0,
        "energy_joules": 180_000,
    }
    for name, value in expected.items():
        series = scenario.get_series(
            f"slurm_job_gpu_{name}_total", job_id="101", gpu="0", restart="0", username="alice"
        )
        assert series[0] == (BASE_TIME, 0)
        assert series[-2:] == [(BASE_TIME + 600, approx(value)), (BASE_TIME + 600.001, STALE)]
        assert series[:-1] == sorted(series[:-1], key=lambda point: point[::-1])
    assert scenario.get_series("slurm_job_gpu_memory_peak_bytes")[-2][1] == 1000 * MIB


def test_finished_run_is_logged_once_with_its_statistics_and_cost(make_harness):
    rates = {"price_per_gpu_hour": {"a100": 3, "h100": 9}, "price_per_kwh": 0.5, "co2_grams_per_kwh": 400}
    harness = make_harness().add_processor(UsageProcessor, "usage", **rates)
    harness.nodes = [fakes.make_node("n1", "gpu:a100:8")]
    scenario = JobScenario(harness, (make_job(101, BASE_TIME, gres=TWO_GPUS), BASE_TIME + 3600))
    scenario.run_steps(
        make_timestamps(0, 4400, 20),
        lambda time_seconds: [
            point
            for gpu in (0, 1)
            for point in make_readings(time_seconds, gpu, util=20 + 60 * gpu, watts=400 + 200 * gpu, mhz=1000)
        ],
    )
    ((name, labels, time_seconds, body),) = harness.events
    assert (name, labels["job_id"], time_seconds, body["start"]) == (
        "slurm.job.usage",
        "101",
        BASE_TIME + 3600,
        BASE_TIME,
    )
    expected = {
        "gpu_hours": 2,
        "energy_kwh": 1,
        "co2_kg": 0.4,
        "cost": 6.5,
        "power_min": 400,
        "power_mean": 500,
        "power_max": 600,
        "clock_mean": 1e9,
    }
    assert {key: body[key] for key in expected} == approx(expected)
    assert [gpu["utilization"] for gpu in body["gpus"]] == approx([0.2, 0.8])


def test_job_with_no_activity_is_reported_as_idle(harness, make_scenario):
    scenario = make_scenario(
        (make_job(101, BASE_TIME, gres=TWO_GPUS), None),
        (make_job(102, BASE_TIME, gres=["gpu:2(IDX:2-3)"]), None),
    )
    scenario.run_steps(
        make_timestamps(0, 1800),
        lambda time_seconds: [
            point for gpu in range(4) for point in make_readings(time_seconds, gpu, util=90 * (gpu == 3))
        ],
    )
    (idle,) = harness.get_report("jobs", idle_for=900)["rows"]
    assert (idle["job"], idle["idle_gpu_hours"], idle["coverage"]) == ("101", approx(1), 1)
    assert "GPU 2 was never used. Request fewer GPUs." in harness.get_report("job", job="102")["notes"]
    assert any(
        note.startswith("GPUs 0 and 1 were never used")
        for note in harness.get_report("job", job="101")["notes"]
    )


NOT_IDLE_CASES = {
    "no data": ({}, lambda time_seconds: []),
    "data stopped": (
        {},
        lambda time_seconds: make_readings(time_seconds, util=0) if time_seconds < BASE_TIME + 1500 else [],
    ),
    "long gap": (
        {},
        lambda time_seconds: (
            [] if BASE_TIME + 600 < time_seconds < BASE_TIME + 1700 else make_readings(time_seconds, util=0)
        ),
    ),
    "one burst": (
        {},
        lambda time_seconds: make_readings(time_seconds, util=5 * (time_seconds == BASE_TIME + 1200)),
    ),
    "suspended": ({"job_state": "SUSPENDED"}, make_constant_sampler(util=0)),
    "a node without samples": (
        {"nodes": "n[1-2]", "gres": ["gpu:1(IDX:0)"] * 2},
        make_constant_sampler(util=0),
    ),
    "a node missing from the allocation": ({"node_count": 2}, make_constant_sampler(util=0)),
    "no utilization": ({}, make_constant_sampler(watts=70)),
}


@pytest.mark.parametrize(("fields", "make_sample"), NOT_IDLE_CASES.values(), ids=list(NOT_IDLE_CASES))
def test_job_is_not_listed_as_idle_without_complete_evidence(harness, make_scenario, fields, make_sample):
    make_scenario((make_job(101, BASE_TIME, **fields), None)).run_steps(
        make_timestamps(0, 1800, 20), make_sample
    )
    assert harness.get_report("jobs", idle_for=900)["rows"] == []
    assert len(harness.get_report("jobs")["rows"]) == 1


def test_requeue_starts_a_new_run(harness, make_scenario):
    first = make_job(101, BASE_TIME)
    second = make_job(101, BASE_TIME + 900, "n2", restart_cnt=1, submit_time=BASE_TIME + 600)
    pending = make_job(101, BASE_TIME + 600, "", [], job_state="PENDING", restart_cnt=1)
    scenario = make_scenario((first, None), (pending, None), (second, BASE_TIME + 1500))
    scenario.run_steps(
        make_timestamps(5, 1600),
        lambda time_seconds: [
            *make_readings(time_seconds, util=time_seconds % 7),
            *make_readings(time_seconds, host="n2", util=time_seconds % 7),
        ],
    )
    report = harness.get_report("job", job="101")
    assert [(row["restart"], row["node"], row["gpu_hours"] * 3600) for row in report["rows"]] == [
        (0, "n1", 600),
        (1, "n2", 600),
    ]
    assert (report["gpu_hours"] * 3600, report["coverage"]) == approx((1200, 1))


@pytest.mark.parametrize(
    "get_energy_values",
    [
        lambda time_seconds: {"watts": 280},
        lambda time_seconds: {"joules": 280 * (time_seconds - BASE_TIME + 9)},
    ],
)
def test_slices_split_the_energy_of_their_gpu(make_harness, get_energy_values):
    harness = make_harness(device_order={"n1": ["0/1", "0/2"]}).add_processor(UsageProcessor, "usage")
    harness.nodes = [fakes.make_node("n1", "gpu:3g.40gb:1,gpu:4g.40gb:1")]
    slices = [{"GPU_I_ID": 1, "GPU_I_PROFILE": "3g.40gb"}, {"GPU_I_ID": 2, "GPU_I_PROFILE": "4g.40gb"}]
    scenario = JobScenario(
        harness,
        (make_job(101, BASE_TIME), BASE_TIME + 3600),
        (make_job(102, BASE_TIME, gres=["gpu:1(IDX:1)"]), BASE_TIME + 3600),
    )
    scenario.run_steps(
        make_timestamps(7, 3660, 30),
        lambda time_seconds: [
            point
            for labels in slices
            for point in make_readings(time_seconds, labels=labels, **get_energy_values(time_seconds))
        ],
    )
    report = harness.get_report("jobs")
    assert [row["energy_kwh"] for row in report["rows"]] == approx([0.12, 0.16])
    assert all(row["energy_is_estimate"] for row in report["rows"])
    assert any("estimate" in note for note in report["notes"])
    assert {
        row["gpu_type"]: row["gpu_hours"] for row in harness.get_report("usage", by="gpu_type")["rows"]
    } == {
        "3g.40gb": 1,
        "4g.40gb": 1,
    }


def test_shards_get_their_share_of_the_time_and_energy(harness, make_scenario):
    harness.nodes = [fakes.make_node("n1", "gpu:1,shard:4")]
    scenario = make_scenario(
        (make_job(101, BASE_TIME, gres=["shard:1(1/4)"]), BASE_TIME + 3600),
        (make_job(102, BASE_TIME, gres=["shard:3(3/4)"]), BASE_TIME + 3600),
    )
    scenario.run_steps(make_timestamps(0, 3660, 30), make_constant_sampler(watts=400, util=50))
    assert [
        row[key]
        for row in harness.get_report("jobs")["rows"]
        for key in ("gpu_hours", "energy_kwh", "coverage")
    ] == approx([0.25, 0.1, 1, 0.75, 0.3, 1])


def test_counter_reset_or_decrease_never_reduces_the_energy(harness, make_scenario):
    counter_values = iter([50000, 51000, 50990, 53000, 200, 1200])
    scenario = make_scenario((make_job(101, BASE_TIME), None)).run_steps(
        make_timestamps(0, 50), lambda time_seconds: make_readings(time_seconds, joules=next(counter_values))
    )
    energy = [value for _, value in scenario.get_series("slurm_job_gpu_energy_joules_total")]
    assert energy == sorted(energy)
    assert 4000 <= energy[-1] <= 5100


ENERGY_COUNTERS = {
    "true": lambda elapsed_seconds: (
        1e6 + 300 * elapsed_seconds + 100 * 50 * (1 - math.cos(elapsed_seconds / 50))
    ),
    "refreshed every 30 s": lambda elapsed_seconds: ENERGY_COUNTERS["true"](elapsed_seconds // 30 * 30),
    "reset": lambda elapsed_seconds: (
        ENERGY_COUNTERS["true"](elapsed_seconds)
        - (ENERGY_COUNTERS["true"](302) if elapsed_seconds > 302 else 0)
    ),
    "jumps": lambda elapsed_seconds: ENERGY_COUNTERS["true"](elapsed_seconds) + 1e9 * (elapsed_seconds > 300),
    "stuck": lambda elapsed_seconds: 1e6,
    "absent": lambda elapsed_seconds: 0,
}


@pytest.mark.parametrize("counter", ENERGY_COUNTERS)
def test_energy_is_within_tolerance_for_each_counter_fault(harness, make_scenario, counter):
    def make_sample(time_seconds):
        return make_readings(
            time_seconds,
            watts=300 + 100 * math.sin((time_seconds - BASE_TIME) / 50),
            joules=ENERGY_COUNTERS[counter](time_seconds - BASE_TIME),
            util=time_seconds % 97,
        )

    make_scenario((make_job(101, BASE_TIME), BASE_TIME + 600)).run_steps(make_timestamps(5, 625), make_sample)
    report = harness.get_report("job", job="101")
    tolerance = 0.06 if counter == "stuck" else 0.01
    assert report["energy_kwh"] * JOULES_PER_KWH == approx(ENERGY_COUNTERS["true"](600) - 1e6, rel=tolerance)
    assert report["energy_coverage"] == approx(1)


def test_stale_readings_of_the_previous_job_are_not_counted(harness, make_scenario):
    def make_sample(time_seconds):
        if time_seconds <= BASE_TIME + 25:
            return make_readings(
                time_seconds, util=100, mib=80_000, joules=1e6 + 500 * min(time_seconds - BASE_TIME, -5)
            )
        return make_readings(time_seconds, util=40, mib=2000, joules=1e6 + 100 * (time_seconds - BASE_TIME))

    make_scenario(
        (make_job(101, BASE_TIME - 100), BASE_TIME), (make_job(102, BASE_TIME), BASE_TIME + 100)
    ).run_steps(make_timestamps(-95, 125), make_sample)
    report = harness.get_report("job", job="102")
    assert (report["coverage"], report["utilization"], report["memory_peak"]) == approx(
        (0.75, 0.4, 2000 * MIB)
    )
    assert report["energy_kwh"] * JOULES_PER_KWH == approx(7500)


def test_missing_data_is_neither_idle_nor_busy(harness, make_scenario):
    make_scenario(
        (make_job(101, BASE_TIME), BASE_TIME + 1000), (make_job(102, BASE_TIME, "n2"), BASE_TIME + 1000)
    ).run_steps(
        make_timestamps(0, 1700),
        lambda time_seconds: (
            []
            if BASE_TIME + 200 < time_seconds < BASE_TIME + 600
            else make_readings(time_seconds, util=100, watts=100)
        ),
    )
    sampled_row, unsampled_row = harness.get_report("jobs")["rows"]
    assert (
        sampled_row["coverage"],
        sampled_row["utilization"],
        sampled_row["idle_gpu_hours"],
        sampled_row["energy_coverage"],
    ) == approx((0.6, 1, 0, 0.6))
    assert [unsampled_row[key] for key in ("gpu_hours", "coverage", "utilization", "energy_kwh")] == [
        approx(1000 / 3600),
        0,
        None,
        None,
    ]


def test_allocated_time_increases_after_samples_stop(make_scenario):
    scenario = make_scenario(
        (make_job(101, BASE_TIME), BASE_TIME + 300), (make_job(102, BASE_TIME, "n2"), None)
    )
    scenario.run_steps(
        make_timestamps(0, 1000),
        lambda time_seconds: make_readings(time_seconds, util=9) if time_seconds < BASE_TIME + 50 else [],
    )
    series = scenario.get_series("slurm_job_gpu_allocated_seconds_total")
    assert len(series) > 12
    assert [value for _, value in series[-2:]] == [300, STALE]
    assert not scenario.get_series("slurm_job_gpu_allocated_seconds_total", job_id="102")


@pytest.mark.parametrize("seed", range(4))
def test_late_and_repeated_samples_and_restarts_count_nothing_twice(harness, make_scenario, seed):
    rng = random.Random(seed)
    scenario = make_scenario((make_job(101, BASE_TIME), BASE_TIME + 600))
    for time_seconds in make_timestamps(5, 700):
        scenario.run_step(
            time_seconds,
            make_readings(time_seconds, util=50, watts=300, joules=300 * (time_seconds - BASE_TIME)),
        )
        late_time_seconds = BASE_TIME + 5 + 10 * rng.randrange((time_seconds - BASE_TIME) // 10 + 1)
        harness.send(
            make_readings(late_time_seconds, util=50, watts=300, joules=300 * (late_time_seconds - BASE_TIME))
        )
        if rng.random() < 0.1:
            harness.restart()
    report = harness.get_report("job", job="101")
    assert (report["gpu_hours"] * 3600, report["coverage"], report["energy_kwh"] * JOULES_PER_KWH) == approx(
        (600, 1, 180_000)
    )
    assert len(harness.events) == 1
    assert [value for _, value in scenario.get_series("slurm_job_gpu_busy_seconds_total")].count(0) == 1


def test_run_that_is_missing_from_one_poll_remains_one_run(harness, make_scenario):
    scenario = make_scenario((make_job(101, BASE_TIME), BASE_TIME + 200)).run_steps(
        make_timestamps(0, 90), make_constant_sampler(util=50)
    )
    runs = scenario.runs
    scenario.runs = [(make_job(103, BASE_TIME, "n2", []), None)]
    scenario.run_step(BASE_TIME + 100, make_readings(BASE_TIME + 100, util=50))
    harness.commit_checkpoint()
    scenario.runs += runs
    scenario.run_steps(make_timestamps(110, 220), make_constant_sampler(util=50))
    harness.commit_checkpoint()
    assert [row["gpu_hours"] * 3600 for row in harness.get_report("jobs")["rows"]] == approx([200])
    assert scenario.get_series("slurm_job_gpu_allocated_seconds_total")[-2][1] == approx(200)


def test_usage_is_clipped_at_the_month_boundary(harness, make_scenario):
    midnight = 1_801_436_400  # 1 February 2027 in Berlin.
    scenario = make_scenario((make_job(101, midnight - 7200), midnight + 10800))
    scenario.run_steps(
        range(midnight - 7200, midnight + 10900, 60),
        lambda time_seconds: make_readings(
            time_seconds, watts=100 if time_seconds < midnight else 500, util=50
        ),
    )
    for _ in range(3):
        harness.commit_checkpoint()
    (january,) = harness.get_report("usage", until=midnight)["rows"]
    (february,) = harness.get_report("usage", since=midnight)["rows"]
    assert (january["gpu_hours"], february["gpu_hours"]) == (2, 3)
    assert (january["energy_kwh"], february["energy_kwh"]) == approx((0.2, 1.5), rel=0.02)


def test_large_array_has_one_series_per_task_and_one_report(make_harness):
    harness = (
        make_harness(attributes=["username", "account"])
        .add_processor(GpuProcessor, "gpu")
        .add_processor(UsageProcessor, "usage", series=False)
        .add_processor(HealthProcessor, "health")
    )
    harness.nodes = [fakes.make_node("n1", "gpu:500")]
    scenario = JobScenario(harness)
    job_series = set()
    for iteration in range(10):
        start_seconds = BASE_TIME + 40 * iteration
        fields = {"array_job_id": 7, "user_name": "alice"}
        tasks = [
            make_job(
                1000 + 500 * iteration + index,
                start_seconds,
                gres=[f"gpu:1(IDX:{index})"],
                array_task_id=500 * iteration + index,
                **fields,
            )
            for index in range(500)
        ]
        scenario.runs = [*scenario.runs[-500:], *((task, start_seconds + 40) for task in tasks)]
        scenario.run_step(
            start_seconds + 20,
            [
                point
                for gpu in range(500)
                for point in make_readings(start_seconds + 20, gpu, util=50 + iteration)
            ],
        )
        job_series |= {
            (point.name, *point.labels.items()) for point in scenario.points if "job_id" in point.labels
        }
        scenario.points.clear()
        harness.commit_checkpoint()
    scenario.run_step(BASE_TIME + 401)
    report = harness.get_report("job", job="7")
    assert len(job_series) == 5000
    assert (report["runs"], report["gpu_hours"] * 3600) == (5000, approx(200000))
    assert harness.get_report("job", job="7_4")["runs"] == 1


@pytest.fixture
def history_scenario(make_harness):
    """Jobs 101 (alice) and 102 (bob) have finished and are stored. Job 103 (alice) is running."""
    harness = make_harness().add_processor(UsageProcessor, "usage", retention="1d")
    two_node_job = make_job(
        102, BASE_TIME, "n[1-2]", ["gpu:1(IDX:1)", "gpu:2(IDX:0-1)"], account="speech", partition="debug"
    )
    scenario = JobScenario(
        harness,
        (make_job(101, BASE_TIME), BASE_TIME + 3600),
        (two_node_job, BASE_TIME + 3600),
        (make_job(103, BASE_TIME + 3600), None),
    ).run_steps(make_timestamps(0, 4400, 200))
    for _ in range(3):
        harness.commit_checkpoint()
    return scenario


def get_gpu_hours_by_user(harness, **query):
    rows = harness.get_report("usage", until=BASE_TIME + 3600, **query)["rows"]
    return {row["username"]: row["gpu_hours"] for row in rows}


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({}, {"alice": 1, "bob": 3}),
        ({"username": "alice,bob"}, {"alice": 1, "bob": 3}),
        ({"nodes": "n[2-9]"}, {"bob": 2}),
        ({"account": "speech"}, {"bob": 3}),
        ({"partition": "batch"}, {"alice": 1}),
        ({"cluster": "x"}, {}),
    ],
)
def test_usage_report_applies_its_filters(history_scenario, query, expected):
    assert get_gpu_hours_by_user(history_scenario.harness, **query) == expected


def test_restricted_user_sees_only_their_own_jobs(history_scenario):
    harness = history_scenario.harness
    assert get_gpu_hours_by_user(harness, restricted_to_user="alice") == {"alice": 1}
    assert get_gpu_hours_by_user(harness, restricted_to_user="alice", username="bob") == {}
    rows = harness.get_report("jobs", restricted_to_user="alice")["rows"]
    assert [row["job"] for row in rows] == ["101", "103"]
    with pytest.raises(QueryError):
        harness.get_report("job", job="102", restricted_to_user="alice")


@pytest.mark.parametrize(
    "query", [{"job": "' OR 1 --"}, {"job": "101", "since": "x"}, {"job": "101", "nodes": "n["}]
)
def test_invalid_job_query_is_rejected(history_scenario, query):
    with pytest.raises(QueryError):
        history_scenario.harness.get_report("job", **query)


def test_finished_runs_expire_after_the_retention_period(history_scenario):
    harness = history_scenario.harness
    history_scenario.run_step(BASE_TIME + 2 * 86400)
    harness.commit_checkpoint()
    assert [row["job"] for row in harness.get_report("jobs")["rows"]] == ["103"]


def test_time_before_the_first_sample_is_not_observed(harness, make_scenario):
    make_scenario((make_job(101, BASE_TIME), None)).run_steps(
        make_timestamps(100, 200), make_constant_sampler(util=0, watts=70)
    )
    report = harness.get_report("job", job="101")
    assert (report["coverage"], report["energy_coverage"]) == approx((0.5, 0.5))
