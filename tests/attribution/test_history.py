"""The allocation history of GPUs as jobs start, end, shrink and are requeued between polls."""

import random

import pytest

from support import fakes
from support.fakes import make_ended_job, make_job
from support.harness import BASE_TIME

FREE = "free"
UNKNOWN = "unknown"


def get_gpu_job(harness, time, gpu=0, host="n1"):
    """Return the ID of the job that held `gpu` at `time`, or the GPU's state if there is none."""
    return harness.get_gpu_jobs(time, host, [gpu])[0]


def get_jobs_at_offsets(harness, offsets_seconds, host="n1"):
    """Return the job ID or state of GPU 0 at each offset from BASE_TIME."""
    return [get_gpu_job(harness, BASE_TIME + offset_seconds, host=host) for offset_seconds in offsets_seconds]


def test_each_host_has_its_own_gres_entry(harness):
    harness.nodes = [fakes.make_node("h100-01"), fakes.make_node("h100-02")]
    harness.poll_slurm(
        BASE_TIME + 5, make_job(101, BASE_TIME, "h100-[01-02]", ["gpu:1(IDX:7)", "gpu:2(IDX:0,3)"])
    )
    assert harness.get_gpu_jobs(BASE_TIME + 1, "h100-01") == [FREE] * 7 + ["101"]
    assert harness.get_gpu_jobs(BASE_TIME + 1, "h100-02") == ["101", FREE, FREE, "101"] + [FREE] * 4


def test_late_sample_is_attributed_by_its_timestamp(harness):
    harness.poll_slurm(BASE_TIME + 5, make_job(101, BASE_TIME))
    harness.poll_slurm(
        BASE_TIME + 20,
        make_ended_job(make_job(101, BASE_TIME), BASE_TIME + 10),
        make_job(102, BASE_TIME + 12),
    )
    jobs = get_jobs_at_offsets(harness, (15, -0.001, 0, 9.999, 10, 12, 20))
    assert jobs == ["102", FREE, "101", "101", FREE, "102", "102"]


def test_sample_after_the_last_poll_is_unknown(harness):
    harness.poll_slurm(BASE_TIME + 5, make_job(101, BASE_TIME))
    assert get_gpu_job(harness, BASE_TIME + 5) == "101"
    (point,) = harness.send(
        fakes.otlp.make_gpu_gauges(BASE_TIME + 6, indices=[0]), arrival_seconds=BASE_TIME + 7
    )[:1]
    assert point.labels["gpu_state"] == UNKNOWN
    assert "job_id" not in point.labels


def test_sample_with_a_future_timestamp_is_attributed_by_its_arrival_time(harness):
    harness.poll_slurm(BASE_TIME + 5, make_job(101, BASE_TIME))
    assert get_gpu_job(harness, BASE_TIME + 7200) == "101"


def test_a_requeue_ends_a_run_at_the_new_submit_time(harness):
    harness.poll_slurm(BASE_TIME + 55, make_job(101, BASE_TIME))
    pending_job = make_job(
        101,
        BASE_TIME + 180,
        "",
        [],
        job_state="PENDING",
        restart_cnt=1,
        submit_time=BASE_TIME + 60,
        end_time=0,
    )
    harness.poll_slurm(BASE_TIME + 75, pending_job, make_job(102, BASE_TIME + 62))
    assert get_jobs_at_offsets(harness, (50, 59, 61, 70)) == ["101", "101", FREE, "102"]


def test_a_requeued_run_never_overlaps_its_successor(harness):
    harness.poll_slurm(BASE_TIME + 55, make_job(101, BASE_TIME))
    pending_job = make_job(
        101, 0, "", [], job_state="PENDING", restart_cnt=1, submit_time=BASE_TIME + 64, end_time=0
    )
    harness.poll_slurm(BASE_TIME + 75, pending_job, make_job(102, BASE_TIME + 62))
    assert get_jobs_at_offsets(harness, (61, 63)) == ["101", "102"]


def test_unobserved_requeued_run_makes_free_gpus_unknown(harness):
    harness.poll_slurm(BASE_TIME, make_job(100, BASE_TIME - 5))
    pending_job = make_job(
        101, 0, "", [], job_state="PENDING", restart_cnt=1, submit_time=BASE_TIME + 3, end_time=0
    )
    for time in (BASE_TIME + 5, BASE_TIME + 10):
        harness.poll_slurm(time, make_job(100, BASE_TIME - 5), pending_job)
    assert harness.get_gpu_jobs(BASE_TIME + 2, indices=[0, 1]) == ["100", UNKNOWN]
    assert get_gpu_job(harness, BASE_TIME + 7, 1) == FREE


def test_a_job_between_two_polls_makes_the_other_gpus_unknown(harness):
    harness.poll_slurm(BASE_TIME, make_job(100, BASE_TIME - 50))
    harness.poll_slurm(
        BASE_TIME + 5,
        make_job(100, BASE_TIME - 50),
        make_ended_job(make_job(101, BASE_TIME + 1), BASE_TIME + 3),
    )
    assert harness.get_gpu_jobs(BASE_TIME + 2) == ["100"] + [UNKNOWN] * 7
    assert harness.get_gpu_jobs(BASE_TIME + 4) == ["100"] + [FREE] * 7
    assert set(harness.get_gpu_jobs(BASE_TIME + 2, "n2")) == {FREE}
    assert harness.get_counts_by_label("gpu_points_total", "reason") == {"job_not_seen": 7}


def test_partly_allocated_gpu_is_unknown_during_an_unobserved_job(harness):
    shard = make_job(100, BASE_TIME - 50, gres=["shard:1(1/4,0/4)"])
    harness.poll_slurm(BASE_TIME, shard)
    harness.poll_slurm(BASE_TIME + 5, shard, make_ended_job(make_job(101, BASE_TIME + 1), BASE_TIME + 3))
    assert get_jobs_at_offsets(harness, (2, 4)) == [UNKNOWN, "100"]


def test_gpu_of_a_job_that_disappears_is_unknown_after_its_last_observation(harness):
    harness.poll_slurm(BASE_TIME + 5, make_job(101, BASE_TIME))
    harness.poll_slurm(BASE_TIME + 10)
    harness.poll_slurm(BASE_TIME + 15)
    assert get_jobs_at_offsets(harness, (5, 6, 11)) == ["101", UNKNOWN, FREE]


def test_finished_job_that_remains_listed_holds_no_gpu(harness):
    harness.poll_slurm(BASE_TIME + 5, make_job(101, BASE_TIME))
    for time in range(BASE_TIME + 65, BASE_TIME + 1200, 60):
        harness.poll_slurm(time, make_ended_job(make_job(101, BASE_TIME), BASE_TIME + 60))
        harness.commit_checkpoint()
        assert get_gpu_job(harness, time) == FREE
    assert not harness.poller.allocation_index.get_intervals("n1")
    assert get_gpu_job(harness, BASE_TIME + 30) == "101"


def test_a_shrink_ends_only_the_released_gpus(harness):
    harness.poll_slurm(BASE_TIME + 5, make_job(101, BASE_TIME, "n[1-2]", ["gpu:1(IDX:0)", "gpu:1(IDX:0)"]))
    harness.poll_slurm(BASE_TIME + 15, make_job(101, BASE_TIME, resize_time=BASE_TIME + 8, name="renamed"))
    assert get_jobs_at_offsets(harness, (7, 9), host="n2") == ["101", FREE]
    labels = harness.get_output_labels(fakes.otlp.make_gauge(BASE_TIME + 12, Hostname="n1", gpu=0))
    assert labels["job_name"] == "job-101"
    assert labels["num_nodes"] == "2"


def test_no_gpu_is_free_during_a_poll_gap_longer_than_min_job_age(harness):
    harness.poll_slurm(BASE_TIME, make_job(100, BASE_TIME - 5))
    harness.poll_slurm(
        BASE_TIME + 400, make_job(100, BASE_TIME - 5), make_job(102, BASE_TIME + 350, gres=["gpu:1(IDX:2)"])
    )
    assert harness.get_gpu_jobs(BASE_TIME + 360, indices=range(3)) == ["100", UNKNOWN, "102"]


def test_before_the_first_poll_only_running_jobs_are_known(harness):
    harness.poll_slurm(BASE_TIME, make_job(100, BASE_TIME - 5000))
    assert harness.get_gpu_jobs(BASE_TIME - 1000, indices=[0, 1]) == ["100", UNKNOWN]


def test_history_is_retained_for_one_day_across_restarts(harness):
    harness.poll_slurm(BASE_TIME + 5, make_job(101, BASE_TIME))
    harness.restart()
    harness.poll_slurm(
        BASE_TIME + 20,
        make_ended_job(make_job(101, BASE_TIME), BASE_TIME + 10),
        make_job(102, BASE_TIME + 12),
    )
    for time in (BASE_TIME + 3600, BASE_TIME + 86000):
        harness.restart()
        harness.poll_slurm(time, make_job(102, BASE_TIME + 12))
    harness.restart()
    assert get_jobs_at_offsets(harness, (7, 11, 80000)) == ["101", FREE, "102"]
    harness.poll_slurm(BASE_TIME + 87000, make_job(102, BASE_TIME + 12))
    harness.commit_checkpoint()
    assert get_gpu_job(harness, BASE_TIME + 7) == UNKNOWN
    database = harness.resources.checkpoint_store.database
    assert database.execute("SELECT count(*) FROM claims WHERE doubt = ''").fetchone() == (1,)


def test_a_reused_job_id_is_another_run(harness):
    harness.poll_slurm(BASE_TIME + 5, make_job(1, BASE_TIME))
    harness.poll_slurm(BASE_TIME + 10, make_job(1, BASE_TIME + 8, user_name="carol"))
    label_sets = [
        harness.get_output_labels(fakes.otlp.make_gauge(time, Hostname="n1", gpu=0))
        for time in (BASE_TIME + 4, BASE_TIME + 6, BASE_TIME + 9)
    ]
    assert [labels.get("username") for labels in label_sets] == ["alice", None, "carol"]


def test_plain_and_wrapped_api_numbers_give_the_same_labels(make_harness):
    plain_job = make_job(101, BASE_TIME, array_job_id=99, array_task_id=0)
    numeric_fields = ("start_time", "end_time", "submit_time", "node_count", "array_job_id", "array_task_id")
    wrapped_fields = {
        key: {"set": True, "infinite": False, "number": plain_job[key]} for key in numeric_fields
    }
    label_sets = []
    for record in (plain_job, plain_job | wrapped_fields | {"job_state": ["RUNNING"]}):
        harness = make_harness()
        harness.poll_slurm(BASE_TIME + 5, record, {"job_id": "odd", "nodes": "n2"})
        label_sets.append(
            harness.get_output_labels(fakes.otlp.make_gauge(BASE_TIME + 1, Hostname="n1", gpu=0))
        )
        assert harness.poller.unreadable_job_count == 1
        assert get_gpu_job(harness, BASE_TIME + 1, 1) == FREE
        assert get_gpu_job(harness, BASE_TIME + 1, host="n2") == UNKNOWN
    assert label_sets[0] == label_sets[1]
    assert label_sets[0]["array_task_id"] == "0"


def test_no_gpu_is_free_on_a_node_with_hidden_jobs(harness):
    harness.nodes = [
        fakes.make_node("n1", gres_used="gpu:2(IDX:0-1)"),
        fakes.make_node("n2", gres_used="gpu:0(IDX:N/A)"),
    ]
    harness.poll_slurm(BASE_TIME + 5, make_job(101, BASE_TIME))
    assert harness.get_gpu_jobs(BASE_TIME + 1, indices=[0, 1]) == ["101", UNKNOWN]
    assert get_gpu_job(harness, BASE_TIME + 1, host="n2") == FREE


@pytest.mark.parametrize("seed", range(8))
def test_random_schedules_never_attribute_a_sample_to_the_wrong_job(harness, seed):
    rng = random.Random(seed)
    runs = []
    for gpu in range(3):
        end_time = BASE_TIME
        while end_time < BASE_TIME + 900:
            start_time = end_time + rng.choice((0, 0, 3, 20))
            end_time = start_time + rng.choice((1, 4, 30, 200))
            job = make_job(100 + len(runs), start_time, gres=[f"gpu:1(IDX:{gpu})"])
            runs.append((job, gpu, start_time, end_time))

    poll_time = BASE_TIME + 0.5
    observed_job_ids = set()
    while poll_time < BASE_TIME + 900:
        listed_jobs = [
            job if poll_time < end_time else make_ended_job(job, end_time)
            for job, _, start_time, end_time in runs
            if start_time <= poll_time < end_time + 300
        ]
        observed_job_ids |= {job["job_id"] for job in listed_jobs if job["job_state"] == "RUNNING"}
        harness.poll_slurm(poll_time, *listed_jobs)
        last_poll_time = poll_time
        if rng.random() < 0.05:
            harness.restart()
        poll_time += rng.choice((5, 5, 5, 40))

    for _ in range(150):
        sample_time = BASE_TIME + rng.random() * (last_poll_time - BASE_TIME)
        job_id_by_gpu = {
            gpu: job["job_id"]
            for job, gpu, start_time, end_time in runs
            if start_time <= round(sample_time, 3) < end_time
        }
        default_state = UNKNOWN if set(job_id_by_gpu.values()) - observed_job_ids else FREE
        expected_jobs = [
            str(job_id_by_gpu[gpu]) if job_id_by_gpu.get(gpu) in observed_job_ids else default_state
            for gpu in range(3)
        ]
        assert harness.get_gpu_jobs(sample_time, indices=range(3)) == expected_jobs


def test_job_canceled_while_suspended_holds_its_gpu_until_its_last_observation(harness):
    harness.poll_slurm(
        BASE_TIME + 50, make_job(101, BASE_TIME, job_state="SUSPENDED", suspend_time=BASE_TIME + 10)
    )
    for time in (BASE_TIME + 55, BASE_TIME + 60):
        harness.poll_slurm(
            time,
            make_ended_job(
                make_job(101, BASE_TIME), BASE_TIME + 10, job_state="CANCELLED", suspend_time=BASE_TIME + 10
            ),
        )
    assert get_jobs_at_offsets(harness, (30, 52, 57)) == ["101", UNKNOWN, FREE]


@pytest.mark.parametrize("was_observed", [True, False])
def test_times_of_a_requeued_job_in_its_epilog_are_ignored(harness, was_observed):
    harness.poll_slurm(BASE_TIME + 5, *([make_job(101, BASE_TIME)] if was_observed else []))
    for time in (BASE_TIME + 10, BASE_TIME + 15):
        harness.poll_slurm(
            time, make_job(101, time, gres=[], job_state="COMPLETING", restart_cnt=1, submit_time=BASE_TIME)
        )
    assert get_jobs_at_offsets(harness, (3, 7, 12)) == ["101" if was_observed else FREE, UNKNOWN, FREE]
