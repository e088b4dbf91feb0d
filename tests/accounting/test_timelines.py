"""The stored timelines equal the means of the readings, for any delivery order and across restarts."""

import random
import shutil
from contextlib import closing

import pytest
from pytest import approx

from otelproc.accounting.imported_run import ImportedRun
from otelproc.processors.usage import UsageProcessor
from otelproc.slurm.clients.sacct_runs import SacctRun
from otelproc.slurm.model import JobAttributes, JobDetails
from support import fakes
from support.environment import DATA_DIRECTORY
from support.fakes import make_job
from support.harness import BASE_TIME, ProcessorHarness
from support.scenario import JobScenario, make_readings
from support.timelines import assert_matches_samples, decode_timelines

CONSTANT_VALUES = {"util": 50, "mib": 1024, "watts": 256}


@pytest.fixture
def harness(harness):
    return harness.add_processor(UsageProcessor, "usage")


def get_timelines(harness, job_id="101", row_index=0):
    harness.commit_checkpoint()
    return decode_timelines(harness.build_report("job", job=job_id, timelines=True).rows[row_index])


def make_timestamps(first_seconds, last_seconds, step_seconds):
    return range(BASE_TIME + first_seconds, BASE_TIME + last_seconds + 1, step_seconds)


def make_constant_readings(time_seconds, **options):
    return make_readings(time_seconds, **CONSTANT_VALUES, **options)


def generate_samples(rng, duration_seconds, period_seconds):
    """Return readings that drift and jump, and that lack single samples and up to three long intervals."""
    samples = {}
    level = rng.random()
    max_mib = rng.choice([50, 80_000])
    for index, time_seconds in enumerate(range(rng.randrange(1, 9), duration_seconds, period_seconds)):
        level = rng.random() if rng.random() < 0.03 else min(1, max(0, level + rng.uniform(-0.03, 0.03)))
        if index < 20 or index % 5 or rng.random() < 0.8:
            mib = max_mib * time_seconds / duration_seconds
            samples[time_seconds] = {
                "util": 100 * level,
                "mib": mib,
                "watts": 60 + 640 * level + rng.random(),
            }
    for _ in range(rng.randrange(4)):
        start_seconds = rng.uniform(20 * period_seconds, duration_seconds)
        end_seconds = start_seconds + period_seconds * rng.uniform(5, 20)
        if end_seconds < duration_seconds - 5 * period_seconds:
            samples = {
                time: values for time, values in samples.items() if not start_seconds < time < end_seconds
            }
    return samples


@pytest.mark.parametrize("seed", range(8))
def test_timelines_match_the_samples_in_any_delivery_order(harness, seed):
    rng = random.Random(seed)
    period_seconds = rng.choice([10, 30, 60])
    duration_seconds = rng.randrange(30, 130 if seed % 4 else 700) * period_seconds + rng.randrange(10)
    samples = generate_samples(rng, duration_seconds, period_seconds)
    # One interval arrives as a backlog, which can be after the run is stored. Others are late or repeated.
    backlog_start = rng.uniform(20 * period_seconds, duration_seconds)
    backlog_end = backlog_start + duration_seconds / 4
    backlog_arrival = backlog_end + rng.choice([0, duration_seconds + 1000])
    times_by_tick = {}
    for time_seconds in samples:
        delays = [0] if time_seconds < 20 * period_seconds else rng.choice([[0]] * 12 + [[1], [0, 2]])
        if backlog_start < time_seconds < backlog_end:
            delays = [int(backlog_arrival - time_seconds) // period_seconds + 1]
        for delay in delays:
            times_by_tick.setdefault(time_seconds // period_seconds + 1 + delay, []).append(time_seconds)
    scenario = JobScenario(harness, (make_job(101, BASE_TIME), BASE_TIME + duration_seconds))
    end_tick = duration_seconds // period_seconds
    last_tick = max(end_tick, *times_by_tick)
    ticks = sorted({0, *times_by_tick, *range(end_tick + 1, last_tick + 900 // period_seconds, 5)})
    restart_ticks = rng.sample(ticks, 3)
    for tick in ticks:
        requests = [make_readings(BASE_TIME + time, **samples[time]) for time in times_by_tick.get(tick, ())]
        scenario.run_step(BASE_TIME + tick * period_seconds, *requests)
        if tick in restart_ticks:
            harness.restart()
    timelines = get_timelines(harness)
    assert timelines.start_seconds == BASE_TIME
    assert_matches_samples(timelines, samples, duration_seconds, 3.5 * period_seconds)


def test_running_job_includes_its_current_step_and_a_report_changes_nothing(tmp_path):
    def make_ramp(time_seconds):
        elapsed_seconds = time_seconds - BASE_TIME
        return make_readings(time_seconds, util=elapsed_seconds / 4, mib=elapsed_seconds**2, watts=300)

    results = []
    for reads_reports in (False, True):
        with closing(ProcessorHarness(tmp_path / str(reads_reports))) as harness:
            scenario = JobScenario(
                harness.add_processor(UsageProcessor, "usage"), (make_job(101, BASE_TIME), None)
            )
            for time_seconds in make_timestamps(0, 400, 10):
                scenario.run_step(time_seconds, make_ramp(time_seconds))
                if reads_reports:
                    last_value = get_timelines(harness).values["util"][-1]
                    assert last_value == approx((time_seconds - BASE_TIME) / 4, abs=0.51)
            results.append(get_timelines(harness))
    assert results[0] == results[1]
    assert (results[0].step_seconds, len(results[0].values["mib"])) == (4, 101)
    assert results[0].scales == {"util": 100, "mib": 262_144, "watts": 512}


def test_long_backlog_gives_the_mean_of_a_step_with_many_samples(harness):
    """The steps are 1,024 s long. The backlog is the third, in which the utilization rises by 20 points."""
    scenario = JobScenario(harness, (make_job(101, BASE_TIME), None))
    scenario.run_steps(
        [*make_timestamps(0, 200, 10), *make_timestamps(69_990, 70_000, 10)], make_constant_readings
    )
    for time_seconds in make_timestamps(2050, 3070, 10):
        harness.send(make_readings(time_seconds, util=40 if time_seconds < BASE_TIME + 2560 else 60))
    assert get_timelines(harness).values["util"][:4] == [50, None, approx(50, abs=2), None]


def test_each_quantity_has_its_own_gaps(harness):
    def make_split_requests(offset_seconds):
        values = {"util": 50, "watts": 256} | ({} if 300 < offset_seconds < 600 else {"mib": 1024})
        samples[offset_seconds] = values
        return [make_readings(BASE_TIME + offset_seconds, **{name: value}) for name, value in values.items()]

    samples = {}
    scenario = JobScenario(harness, (make_job(101, BASE_TIME), BASE_TIME + 900))
    for offset_seconds in range(5, 900, 20):
        scenario.run_step(BASE_TIME + offset_seconds, *make_split_requests(offset_seconds))
    scenario.run_steps(make_timestamps(905, 1500, 100))
    assert_matches_samples(get_timelines(harness), samples, 900, 70, is_exact=True)


def test_suspension_is_a_gap(harness):
    scenario = JobScenario(harness)
    for time_seconds in make_timestamps(0, 470, 10):
        is_suspended = 200 < time_seconds - BASE_TIME <= 300
        scenario.runs = [
            (make_job(101, BASE_TIME, job_state="SUSPENDED" if is_suspended else "RUNNING"), None)
        ]
        scenario.run_step(time_seconds, make_constant_readings(time_seconds))
    assert get_timelines(harness).values == {
        name: [value] * 51 + [None] * 24 + [value] * 43 for name, value in CONSTANT_VALUES.items()
    }


def test_gpu_that_is_added_later_has_the_steps_of_its_run(harness):
    scenario = JobScenario(harness)
    for time_seconds in make_timestamps(0, 400, 10):
        gres = ["gpu:1(IDX:0)"] * (1 if time_seconds < BASE_TIME + 200 else 2)
        scenario.runs = [(make_job(101, BASE_TIME, "n1" if len(gres) == 1 else "n[1-2]", gres), None)]
        readings = make_readings(time_seconds, host="n2", util=(time_seconds - BASE_TIME) / 10, watts=100)
        scenario.run_step(time_seconds, make_constant_readings(time_seconds), readings)
    timelines = get_timelines(harness, row_index=1)
    assert timelines[:2] == (BASE_TIME, 4)
    assert set(timelines.values["util"][:47]) == {None}
    assert timelines.values["util"][60::10] == [24, 28, 32, 36, 40]


def test_jobs_that_share_a_gpu_both_have_its_readings(harness):
    harness.nodes = [fakes.make_node("n1", "gpu:1,shard:4")]
    runs = [
        (make_job(100 + count, BASE_TIME, gres=[f"shard:{count}({count}/4)"]), BASE_TIME + 120)
        for count in (1, 3)
    ]
    JobScenario(harness, *runs).run_steps(make_timestamps(0, 300, 10), make_constant_readings)
    for job_id in ("101", "103"):
        assert get_timelines(harness, job_id).values == {
            name: [value] * 120 for name, value in CONSTANT_VALUES.items()
        }


def test_slices_have_their_own_memory_and_their_share_of_the_power(make_harness):
    harness = make_harness(device_order={"n1": ["0/1", "0/2"]}).add_processor(UsageProcessor, "usage")
    harness.nodes = [fakes.make_node("n1", "gpu:3g.40gb:1,gpu:4g.40gb:1")]
    scenario = JobScenario(harness, (make_job(101, BASE_TIME, gres=["gpu:2(IDX:0-1)"]), BASE_TIME + 100))
    slices = {
        512: {"GPU_I_ID": 1, "GPU_I_PROFILE": "3g.40gb"},
        32_768: {"GPU_I_ID": 2, "GPU_I_PROFILE": "4g.40gb"},
    }
    scenario.run_steps(
        make_timestamps(0, 300, 10),
        lambda time_seconds: [
            point
            for mib, labels in slices.items()
            for point in make_readings(time_seconds, labels=labels, mib=mib, watts=280)
        ],
    )
    for row_index, (mib, watts) in enumerate([(512, 120), (32_768, 160)]):
        values = get_timelines(harness, row_index=row_index).values
        assert values == {"util": [], "mib": [mib] * 100, "watts": approx([watts] * 100, rel=0.01)}


def test_run_that_reappears_continues_its_full_timeline(harness):
    scenario = JobScenario(harness, (make_job(101, BASE_TIME), None))
    scenario.run_steps(make_timestamps(0, 230, 10), make_constant_readings)
    scenario.run_steps([BASE_TIME + 239])
    scenario.runs = [(make_job(103, BASE_TIME, "n2", []), None)]
    scenario.run_steps([BASE_TIME + 240], make_constant_readings)
    harness.commit_checkpoint()
    assert len(get_timelines(harness).values["mib"]) == 120
    scenario.runs = [(make_job(101, BASE_TIME), None)]
    scenario.run_steps(
        make_timestamps(260, 400, 10), lambda time_seconds: make_readings(time_seconds, util=9, mib=4096)
    )
    timelines = get_timelines(harness)
    assert timelines.values["mib"][:58] == [1024] * 58
    assert timelines.values["mib"][58:] == [4096] * 43
    assert timelines.values["watts"] == [256] * 60 + [None] * 41


@pytest.mark.parametrize(("sacct_seconds", "expected_step_count"), [(160, 80), (300, 100)])
def test_timelines_stop_at_the_end_that_sacct_reports(make_harness, sacct_seconds, expected_step_count):
    harness = make_harness(cluster="lab").add_processor(UsageProcessor, "usage")
    scenario = JobScenario(harness, (make_job(101, BASE_TIME), BASE_TIME + 200))
    scenario.run_steps(make_timestamps(0, 300, 10), make_constant_readings)
    scenario.run_steps(make_timestamps(400, 1200, 100))
    attributes = JobAttributes("101", "train", "alice", "vision", "batch", "normal", "1")
    details = JobDetails("COMPLETED", "0:0", 0, "gres/gpu=1")
    run = SacctRun(attributes, details, "n1", BASE_TIME, BASE_TIME, BASE_TIME + sacct_seconds)
    harness.run(
        harness.processors[-1]._accounting.corrector.apply_runs([ImportedRun(run)], emits_new_runs=True)
    )
    harness.commit_checkpoint()
    assert harness.get_report("job", job="101")["end"] == BASE_TIME + sacct_seconds
    assert get_timelines(harness).values["watts"] == [256] * expected_step_count


def open_stored_state(directory, state_name):
    shutil.copytree(DATA_DIRECTORY / state_name, directory)
    return closing(ProcessorHarness(directory).add_processor(UsageProcessor, "usage", retention="9000d"))


def test_finished_run_of_format_1_has_a_utilization_timeline_that_spans_the_run(tmp_path):
    with open_stored_state(tmp_path / "state", "state-1") as harness:
        timelines = get_timelines(harness)
    assert timelines.values == {"util": list(b"32445466767"), "mib": [], "watts": []}
    assert timelines.step_seconds * 11 == approx(60)


def test_running_job_that_was_stored_with_only_utilization_keeps_it(tmp_path):
    with open_stored_state(tmp_path / "state", "state-2") as harness:
        timelines = get_timelines(harness, "102")
    assert timelines.values == {"util": [60, 60, 60, 62], "mib": [], "watts": []}
    assert timelines.step_seconds == approx(1.396)


def test_snapshot_without_timelines_has_the_same_totals(harness):
    JobScenario(harness, (make_job(101, BASE_TIME), None)).run_steps(
        make_timestamps(0, 50, 10), make_constant_readings
    )
    aggregator = harness.processors[-1]._accounting.aggregator
    (key,) = aggregator.open_runs
    (gpu,) = aggregator.build_run_snapshots([key], BASE_TIME + 50, has_details=False)[key].gpus
    assert (gpu.busy_seconds, gpu.get_timelines()) == (25, (b"", b"", b""))
