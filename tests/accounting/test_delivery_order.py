"""Totals do not depend on how samples are delivered, and reports name underutilized GPUs and nodes."""

import random

import pytest
from pytest import approx

from otelproc.processors.slurm import SlurmProcessor
from otelproc.processors.usage import UsageProcessor
from support import fakes
from support.fakes import make_job
from support.harness import BASE_TIME
from support.scenario import JobScenario, make_readings


@pytest.fixture
def scenario(harness):
    return JobScenario(
        harness.add_processor(UsageProcessor, "usage"), (make_job(101, BASE_TIME), BASE_TIME + 3600)
    )


def make_gpu_readings(time_seconds, **options):
    return make_readings(time_seconds, util=50, watts=300 + time_seconds % 3 - 1, **options)


def get_coverage_and_energy(harness, job_id="101"):
    report = harness.get_report("job", job=job_id)
    return report["coverage"], report["energy_kwh"]


def test_two_senders_five_seconds_apart_cover_the_run(harness, scenario):
    scenario.run_steps(
        sorted([*range(BASE_TIME + 20, BASE_TIME + 3900, 60), *range(BASE_TIME + 25, BASE_TIME + 3900, 60)]),
        make_gpu_readings,
    )
    assert get_coverage_and_energy(harness) == approx((1, 0.3), rel=0.015)


@pytest.mark.parametrize("delay_seconds", [900, 20 * 3600])
def test_backlog_that_arrives_after_the_run_is_stored_is_counted_once(harness, scenario, delay_seconds):
    scenario.run_steps([*range(BASE_TIME, BASE_TIME + 4500, 60), BASE_TIME + 3600 + delay_seconds])
    harness.restart()
    for _ in range(2):
        scenario.run_step(harness.now_seconds + 1)
        for time_seconds in range(BASE_TIME, BASE_TIME + 3700, 20):
            harness.send(make_gpu_readings(time_seconds))
        scenario.run_steps(range(harness.now_seconds + 60, harness.now_seconds + 900, 60))
        harness.commit_checkpoint()
        assert get_coverage_and_energy(harness) == approx((1, 0.3), rel=0.005)
    assert [event.name for event in harness.events] == ["slurm.job.usage", "slurm.job.usage.corrected"]
    usage_report = harness.get_report("usage", since=BASE_TIME - 3600, until=BASE_TIME + 7200)
    assert usage_report["rows"][0]["energy_kwh"] == approx(0.3, rel=0.005)


def test_backlog_from_ten_concurrent_senders_covers_the_run(harness, scenario):
    scenario.run_steps(range(BASE_TIME, BASE_TIME + 3700, 60))
    timestamps = range(BASE_TIME, BASE_TIME + 3700, 10)
    rng = random.Random(1)
    for time_seconds in sorted(timestamps, key=lambda time_seconds: time_seconds + rng.uniform(0, 100)):
        harness.send(make_gpu_readings(time_seconds))
    scenario.run_steps(range(BASE_TIME + 3720, BASE_TIME + 4500, 60))
    assert get_coverage_and_energy(harness) == approx((1, 0.3), rel=0.002)


def test_two_pipelines_that_receive_different_nodes_share_the_totals(harness, scenario):
    processors = [
        harness.create_component(SlurmProcessor, "slurm", "metrics/b", metadata_source="slurmctld"),
        harness.create_component(UsageProcessor, "usage", "metrics/b"),
    ]
    second_pipeline = harness.build_pipeline("metrics/b", processors)
    scenario.runs = [
        (make_job(101, BASE_TIME, "n[1-2]", ["gpu:1(IDX:0)"] * 2), BASE_TIME + 3600),
        (make_job(102, BASE_TIME, "n2", ["gpu:1(IDX:1)"]), BASE_TIME + 3600),
    ]
    for time_seconds in range(BASE_TIME, BASE_TIME + 5400, 30):
        scenario.run_step(time_seconds, make_gpu_readings(time_seconds))
        harness.process_metrics(
            [*make_gpu_readings(time_seconds, host="n2"), *make_gpu_readings(time_seconds, host="n2", gpu=1)],
            pipeline=second_pipeline,
        )
        harness.collect_timer_batches(time_seconds, pipeline=second_pipeline)
    harness.commit_checkpoint()
    assert [*get_coverage_and_energy(harness), *get_coverage_and_energy(harness, "102")] == approx(
        [1, 0.6, 1, 0.3], rel=0.005
    )
    assert len(harness.events) == 2


@pytest.mark.parametrize(
    "get_labels",
    [
        lambda gpu: {"serial_number": "692251001124"},
        lambda gpu: {"gpu_partition_id": gpu, "gpu_compute_partition_type": "dpx"},
    ],
    ids=["MI250", "partitions without a serial number"],
)
def test_two_jobs_on_one_board_split_its_energy(make_harness, get_labels):
    harness = make_harness(device_order={"n1": ["0", "1"]}).add_processor(UsageProcessor, "usage")
    scenario = JobScenario(harness)
    harness.nodes = [fakes.make_node("n1", "gpu:2")]
    scenario.runs = [
        (make_job(101 + gpu, BASE_TIME, gres=[f"gpu:1(IDX:{gpu})"]), BASE_TIME + 3600) for gpu in (0, 1)
    ]
    scenario.run_steps(
        range(BASE_TIME, BASE_TIME + 3900, 30),
        lambda time_seconds: [
            point
            for gpu in (0, 1)
            for point in make_readings(
                time_seconds, gpu, labels=get_labels(gpu), amd=True, util=90, watts=500 * (gpu == 0)
            )
        ],
    )
    for job_id in ("101", "102"):
        report = harness.get_report("job", job=job_id)
        assert report["energy_kwh"] == approx(0.25)
        assert report["energy_is_estimate"]


@pytest.mark.parametrize(
    ("utilizations", "expected_indices", "expected_note"),
    [
        (
            [42] * 4 + [90] * 4,
            [0, 1, 2, 3],
            "The GPUs of node n1 were active 42% of the time, and those of the other nodes 90%",
        ),
        ([90] * 5 + [42, 90, 90], [5], "GPU n2:1 was active 42% of the time, and the others 90%"),
        ([89] + [90] * 7, [], None),
    ],
)
def test_underutilized_gpus_are_marked_only_if_the_difference_is_significant(
    harness, scenario, utilizations, expected_indices, expected_note
):
    scenario.runs = [(make_job(101, BASE_TIME, "n[1-2]", ["gpu:4(IDX:0-3)"] * 2), None)]
    scenario.run_steps(
        range(BASE_TIME, BASE_TIME + 300, 30),
        lambda time_seconds: [
            point
            for index, utilization in enumerate(utilizations)
            for point in make_readings(time_seconds, index % 4, f"n{index // 4 + 1}", util=utilization)
        ],
    )
    report = harness.get_report("job", job="101")
    assert [index for index, row in enumerate(report["rows"]) if row["mark"]] == expected_indices
    assert [note.partition(".")[0] for note in report["notes"]] == ([expected_note] if expected_note else [])


def test_report_notes_a_fully_utilized_gpu_with_low_sm_activity(harness, scenario):
    scenario.run_steps(
        range(BASE_TIME, BASE_TIME + 300, 30),
        lambda time_seconds: make_readings(time_seconds, util=100, sm=0.01, tensor=0.004),
    )
    report = harness.get_report("job", job="101")
    assert (report["sm_activity_mean"], report["tensor_activity_mean"]) == approx((0.01, 0.004))
    assert "with 1% of the multiprocessors active" in report["notes"][0]
