"""The correction of the job history with sacct's records, and what the history shows without them."""

import random

import pytest
from pytest import approx

from otelproc.accounting.history_gaps import HistoryGaps
from otelproc.accounting.imported_run import ImportedRun
from otelproc.processors.usage import UsageProcessor
from otelproc.slurm.clients.sacct_runs import SacctRun
from otelproc.slurm.model import JobAttributes, JobDetails
from support import fakes
from support.fakes import make_ended_job, make_job
from support.harness import BASE_TIME
from support.scenario import JobScenario, make_readings

TWO_GPUS = ("gpu:2(IDX:0-1)",)


@pytest.fixture
def harness(make_harness):
    harness = make_harness(cluster="lab").add_processor(
        UsageProcessor,
        "usage",
        price_per_gpu_hour={"a100": 3600, "h100": 7200},
        prices=[{"account": "speech", "price_per_gpu_hour": 36}],
    )
    harness.nodes = [
        fakes.make_node("n1", "gpu:A100:8"),
        fakes.make_node("n2", "gpu:A100:8,shard:32"),
        fakes.make_node("n3", "gpu:A100:4,gpu:h100:4"),
    ]
    harness.poll_slurm(BASE_TIME)
    return harness


def make_sacct_run(
    job_id, start, end, tres="gres/gpu=2", nodes="n1", state="COMPLETED", submit=None, account="vision"
):
    """The times are seconds after BASE_TIME."""
    attributes = JobAttributes(str(job_id), "train", "alice", account, "batch", "normal", "1")
    times = (BASE_TIME + offset for offset in (start if submit is None else submit, start, end))
    return SacctRun(attributes, JobDetails(state, "0:0", 0, tres), nodes, *times)


def apply_runs(harness, *runs):
    corrector = harness.processors[-1]._accounting.corrector
    harness.run(corrector.apply_runs(list(map(ImportedRun, runs)), emits_new_runs=True))
    harness.commit_checkpoint()


def finish_runs(harness, offset_seconds):
    JobScenario(harness).run_steps(range(BASE_TIME + offset_seconds, BASE_TIME + offset_seconds + 800, 100))
    harness.commit_checkpoint()


def get_totals(harness, **query):
    """Return the GPU-seconds and the cost."""
    report = harness.get_report("usage", **query)
    return approx(report["gpu_hours"] * 3600), report["cost"] and approx(report["cost"])


def list_gaps(harness):
    gaps = harness.processors[-1]._accounting.corrector.list_gaps(BASE_TIME, BASE_TIME + 10**6)
    return [(round(start) - BASE_TIME, round(end) - BASE_TIME) for start, end in gaps]


@pytest.mark.parametrize("is_stored", [False, True])
def test_outage_is_marked_and_sacct_restores_the_end_and_the_missed_run(harness, is_stored):
    JobScenario(harness, (make_job(101, BASE_TIME + 10, gres=TWO_GPUS), None)).run_steps(
        range(BASE_TIME + 10, BASE_TIME + 111, 10), lambda time_seconds: make_readings(time_seconds, util=80)
    )
    harness.poll_slurm(BASE_TIME + 1000)
    if is_stored:
        finish_runs(harness, 1000)
    (row,) = harness.get_report("jobs")["rows"]
    assert (row["is_end_unknown"], row["slurm_state"] or None) == (True, None)
    assert list_gaps(harness) == [(110, 1000)]

    runs = [make_sacct_run(101, 10, 410, state="TIMEOUT"), make_sacct_run(103, 500, 600, "gres/gpu=3")]
    for _ in range(2):
        apply_runs(harness, *runs)
        assert get_totals(harness) == (1100, 1100)
        harness.restart()
    assert get_totals(harness, since=BASE_TIME + 400, until=BASE_TIME + 550) == (170, 170)
    finish_runs(harness, 1800)
    assert get_totals(harness) == (1100, 1100)
    rows = harness.get_report("jobs")["rows"]
    assert [(row["slurm_state"], row["end"] - BASE_TIME, row["gpus"]) for row in rows] == [
        ("TIMEOUT", 410, 2),
        ("COMPLETED", 600, 3),
    ]
    assert (rows[0]["utilization"], rows[1]["utilization"], rows[1]["coverage"]) == (approx(0.8), None, 0)


def test_a_correction_is_logged_once_and_only_if_it_changes_the_totals(harness):
    runs = [(make_job(job_id, BASE_TIME + 10, gres=TWO_GPUS), BASE_TIME + 110) for job_id in (101, 103)]
    JobScenario(harness, *runs).run_steps(range(BASE_TIME + 10, BASE_TIME + 900, 50))
    harness.events.clear()
    for _ in range(2):
        apply_runs(
            harness, make_sacct_run(101, 10, 110), make_sacct_run(103, 10, 150), make_sacct_run(105, 10, 20)
        )
        harness.run_timers(BASE_TIME + 900)
    assert [(name, labels["job_id"], body["cost"]) for name, labels, _, body in harness.events] == [
        ("slurm.job.usage.corrected", "103", approx(280)),
        ("slurm.job.usage", "105", approx(20)),
    ]


@pytest.mark.parametrize(
    ("state", "exit_code", "expected_code"),
    [
        ("FAILED", 768, "3:0"),
        ("CANCELLED", {"set": True, "infinite": False, "number": 15}, "0:15"),
        ("COMPLETED", {"return_code": {"number": 0}, "signal": {"id": {"set": False}}}, "0:0"),
        ("OUT_OF_MEMORY", {"return_code": {"set": False}, "signal": {"id": {"number": 9}}}, "0:9"),
        ("NODE_FAIL", 0xFFFF_FFFE, ""),
        ("TIMEOUT", "an encoding of a later release", ""),
    ],
)
def test_polls_give_the_final_state_and_the_exit_code(harness, state, exit_code, expected_code):
    job = make_job(101, BASE_TIME + 1, exit_code=0)
    harness.poll_slurm(BASE_TIME + 5, job)
    assert harness.get_report("jobs")["rows"][0]["slurm_state"] == "RUNNING"
    harness.poll_slurm(BASE_TIME + 10, make_ended_job(job, BASE_TIME + 9, job_state="COMPLETING"))
    harness.poll_slurm(
        BASE_TIME + 15, make_ended_job(job, BASE_TIME + 9, job_state=state, exit_code=exit_code)
    )
    finish_runs(harness, 20)
    (row,) = harness.get_report("jobs")["rows"]
    assert (row["state"], row["slurm_state"], row["exit_code"] or "") == ("ended", state, expected_code)


@pytest.mark.parametrize(
    ("tres", "nodes", "expected_totals"),
    [
        ("cpu=4,mem=1G", "n1", (0, None)),
        ("gres/gpu=4", "n[1-2]", (400, 400)),
        ("gres/shard=3", "n2", (75, 75)),
        ("gres/gpu:a100=1,gres/gpu:h100=2,gres/gpu=3", "n3", (300, 500)),
        ("gres/gpu:a100=1,gres/gpu=3", "n3", (300, 500)),
        ("gres/gpu=3", "n3", (300, None)),
        ("gres/gpu=1", "retired1", (100, None)),
        ("gres/gpu:h100=1,gres/gpu=1", "retired1", (100, 200)),
    ],
)
def test_a_missed_run_has_a_gpu_type_only_if_it_is_certain(harness, tres, nodes, expected_totals):
    apply_runs(harness, make_sacct_run(101, 10, 110, tres, nodes))
    assert get_totals(harness) == expected_totals


def test_shards_of_an_unknown_size_leave_a_gap(harness):
    apply_runs(harness, make_sacct_run(101, 10, 110, "gres/shard=3", "retired1"))
    assert (get_totals(harness), list_gaps(harness)) == ((0, None), [(10, 110)])


def test_a_changed_account_moves_the_run_and_its_price(harness):
    JobScenario(harness, (make_job(101, BASE_TIME + 10, gres=TWO_GPUS), BASE_TIME + 110)).run_steps(
        range(BASE_TIME + 10, BASE_TIME + 200, 50)
    )
    apply_runs(harness, make_sacct_run(101, 10, 110, account="speech"))
    finish_runs(harness, 200)
    assert get_totals(harness, account="speech") == (200, 2)


def test_requeued_runs_are_one_job_and_a_reused_id_is_another(harness):
    apply_runs(harness, make_sacct_run(101, 10, 20, state="REQUEUED"))
    apply_runs(harness, make_sacct_run(101, 200, 300, submit=21), make_sacct_run(101, 90_000, 90_010))
    assert [row["restart"] for row in harness.get_report("jobs")["rows"]] == [0, 1, 0]


@pytest.mark.parametrize("second_start", [10, 60])
@pytest.mark.parametrize("is_observed", [False, True])
def test_the_segments_of_a_resized_job_are_one_run(harness, is_observed, second_start):
    if is_observed:  # The polls miss the resize and the end.
        harness.poll_slurm(BASE_TIME + 20, make_job(101, BASE_TIME + 10, "n[1-2]", TWO_GPUS * 2))
        finish_runs(harness, 1000)
    apply_runs(harness, make_sacct_run(101, 10, 60, "gres/gpu=4", "n[1-2]", "RESIZING"))
    apply_runs(harness, make_sacct_run(101, second_start, 160, submit=60))
    assert get_totals(harness) == (400, 400)
    assert [(row["gpus"], row["slurm_state"]) for row in harness.get_report("jobs")["rows"]] == [
        (4, "COMPLETED")
    ]


@pytest.mark.parametrize(("gpu_type", "node", "price"), [("a100", "n1", 1), ("h100", "n3", 2)])
@pytest.mark.parametrize("nodes", ["n1,n3", "n3,n1"])
def test_a_missed_job_that_shrinks_keeps_the_gpus_of_the_remaining_type(
    harness, gpu_type, node, price, nodes
):
    apply_runs(
        harness,
        make_sacct_run(101, 10, 60, "gres/gpu=4,gres/gpu:a100=2,gres/gpu:h100=2", nodes, "RESIZING"),
        make_sacct_run(101, 60, 160, f"gres/gpu=2,gres/gpu:{gpu_type}=2", node, submit=60),
    )
    assert get_totals(harness) == (400, 50 * (2 + 2 * 2) + 100 * 2 * price)
    assert [row["gpus"] for row in harness.get_report("jobs")["rows"]] == [4]


def test_the_time_before_a_start_that_slurm_reset_is_not_billed(harness):
    job = make_job(101, BASE_TIME + 10, gres=TWO_GPUS)
    harness.poll_slurm(BASE_TIME + 20, job)
    harness.poll_slurm(BASE_TIME + 70, job | {"start_time": BASE_TIME + 60})
    finish_runs(harness, 160)
    apply_runs(harness, make_sacct_run(101, 60, 160, submit=10))
    assert get_totals(harness) == (200, 200)


@pytest.mark.parametrize("seed", range(5))
def test_totals_equal_sacct_after_random_outages(harness, seed):
    rng = random.Random(seed)
    runs = []
    sacct_runs = []
    for index in range(8):
        start = rng.randrange(1, 300)
        while start < 3000:
            end = start + rng.choice([0, 2, 40, 700])
            job_id = 2 * len(runs) + 1
            runs.append((make_job(job_id, BASE_TIME + start, gres=(f"gpu:1(IDX:{index})",)), BASE_TIME + end))
            sacct_runs.append(make_sacct_run(job_id, start, end, "gres/gpu=1"))
            start = end + rng.randrange(1, 300)
    scenario = JobScenario(harness, *runs)
    offset_seconds = 0
    while offset_seconds < 5000:
        offset_seconds += rng.choice([20] * 10 + [500])
        scenario.run_step(BASE_TIME + offset_seconds, make_readings(BASE_TIME + offset_seconds, util=50))
        if rng.random() < 0.1:
            harness.restart()
        if rng.random() < 0.2 or offset_seconds >= 5000:
            # slurmdbd can also be ahead of the polls.
            apply_runs(
                harness, *(run for run in sacct_runs if run.end_seconds < BASE_TIME + offset_seconds + 10)
            )
    expected_seconds = sum(run.end_seconds - run.start_seconds for run in sacct_runs)
    assert get_totals(harness) == (expected_seconds, expected_seconds)
    assert len(harness.get_report("jobs")["rows"]) == len(runs)


def test_near_gaps_are_merged_and_a_correction_removes_only_its_range():
    gaps = HistoryGaps({}, "gaps")
    for gap in [(0, 100), (200, 300), (1000, 1100), (9000, 9100)]:
        gaps.add_gap(*gap)
    assert gaps.list_gaps(0, 10_000) == [(0, 100), (200, 1100), (9000, 9100)]
    gaps.remove_range(50, 9050)
    assert gaps.list_gaps(0, 10_000) == [(0, 50), (9050, 9100)]
