"""A job is listed as idle only on positive evidence."""

import pytest

from otelproc.processors.health.processor import HealthProcessor
from otelproc.processors.usage import UsageProcessor
from support import fakes
from support.fakes import make_job
from support.harness import BASE_TIME
from support.otlp import make_gauge
from support.process import run_cli
from support.scenario import JobScenario, make_readings


@pytest.fixture
def scenario(harness):
    return JobScenario(harness.add_processor(UsageProcessor, "usage"), (make_job(101, BASE_TIME), None))


def make_gpu_readings(time_seconds, gpu=0, util=0, **options):
    return make_readings(
        time_seconds, gpu, util=util, joules=1000 + 60 * (time_seconds - BASE_TIME), **options
    )


def get_idle_jobs(harness, window_seconds, **query):
    return {
        row["job"]: row["idle_seconds"]
        for row in harness.get_report("jobs", idle_for=window_seconds, **query)["rows"]
    }


def get_omission_reasons(harness, window_seconds, **query):
    return {
        row["job"]: row["reason"]
        for row in harness.get_report("jobs", idle_for=window_seconds, **query).get("omitted", ())
    }


def test_late_active_sample_ends_the_idle_time(harness, scenario):
    scenario.run_steps(
        range(BASE_TIME, BASE_TIME + 3601, 30),
        lambda time_seconds: make_gpu_readings(time_seconds) if time_seconds != BASE_TIME + 3540 else (),
    )
    assert get_idle_jobs(harness, 900) == {"101": 3600}
    harness.send(make_gpu_readings(BASE_TIME + 3540, util=100))
    assert get_idle_jobs(harness, 900) == get_omission_reasons(harness, 900) == {}


def test_earlier_idle_hours_do_not_cover_a_window_without_samples(harness, scenario):
    scenario.run_steps(range(BASE_TIME, BASE_TIME + 6 * 3600, 60), make_gpu_readings).run_steps(
        [BASE_TIME + 6 * 3600 + 1800], make_gpu_readings
    )
    assert get_idle_jobs(harness, 1800) == {}
    assert "do not cover" in get_omission_reasons(harness, 1800)["101"]


def test_gap_before_the_window_does_not_hide_an_idle_job(harness, scenario):
    scenario.run_steps(range(BASE_TIME, BASE_TIME + 61, 10), make_gpu_readings).run_steps(
        range(BASE_TIME + 180, BASE_TIME + 361, 10), make_gpu_readings
    )
    assert get_idle_jobs(harness, 30) == {"101": 180}


def test_activity_on_a_free_gpu_omits_the_job_if_the_order_is_assumed(harness, scenario):
    scenario.run_steps(
        range(BASE_TIME, BASE_TIME + 1200, 10),
        lambda time_seconds: [*make_gpu_readings(time_seconds), *make_gpu_readings(time_seconds, 5, util=95)],
    )
    assert get_idle_jobs(harness, 900) == {}
    assert "device order" in get_omission_reasons(harness, 900)["101"]


@pytest.mark.parametrize(
    ("options", "expected"), [({}, []), ({"device_order": {"n1": list("01234567")}}, ["101"])]
)
def test_cancelling_on_a_node_with_an_active_job_requires_a_verified_order(make_harness, options, expected):
    harness = make_harness(**options).add_processor(UsageProcessor, "usage")
    scenario = JobScenario(
        harness, (make_job(101, BASE_TIME), None), (make_job(102, BASE_TIME, gres=["gpu:1(IDX:1)"]), None)
    )
    scenario.run_steps(
        range(BASE_TIME, BASE_TIME + 1200, 10),
        lambda time_seconds: [*make_gpu_readings(time_seconds), *make_gpu_readings(time_seconds, 1, util=95)],
    )
    assert list(get_idle_jobs(harness, 900)) == ["101"]
    assert list(get_idle_jobs(harness, 900, for_action=True)) == expected
    if not expected:
        assert "only assumed" in get_omission_reasons(harness, 900, for_action=True)["101"]


def test_frozen_exporter_is_reported_and_its_samples_are_not_counted(harness, scenario):
    harness.add_processor(HealthProcessor, "health", skip=["gpu_count"])
    scenario.run_steps(
        range(BASE_TIME - 30, BASE_TIME + 1200, 10),
        lambda time_seconds: make_readings(time_seconds, util=0, watts=60, joules=5000),
    )
    assert get_idle_jobs(harness, 60) == {}
    assert "exporter is frozen" in get_omission_reasons(harness, 60)["101"]
    assert harness.get_report("job", job="101")["coverage"] == 0
    (row,) = harness.get_report("check")["rows"]
    assert (row["check"], row["level"], len(harness.events)) == ("frozen_exporter", "warning", 1)
    assert row["finding"].startswith("dcgm-exporter repeats one scrape of GPU 0")
    scenario.run_steps(range(BASE_TIME + 1200, BASE_TIME + 1400, 10), make_gpu_readings)
    assert harness.get_report("check")["rows"] == []
    assert list(get_idle_jobs(harness, 60)) == ["101"]


@pytest.mark.parametrize(
    ("metric", "value"),
    [
        ("DEV_DEC_UTIL", 80),
        ("DEV_ENC_UTIL", 3),
        ("PROF_GR_ENGINE_ACTIVE", 0.95),
        ("PROF_PIPE_TENSOR_ACTIVE", 0.005),
    ],
)
def test_job_with_any_active_engine_is_not_idle(harness, scenario, metric, value):
    scenario.run_steps(
        range(BASE_TIME, BASE_TIME + 1200, 10),
        lambda time_seconds: [
            *make_gpu_readings(time_seconds),
            make_gauge(time_seconds, value, f"DCGM_FI_{metric}", Hostname="n1", gpu=0),
        ],
    )
    assert get_idle_jobs(harness, 900) == get_omission_reasons(harness, 900) == {}


def test_active_mig_slice_with_zero_utilization_is_not_idle(make_harness):
    harness = make_harness().add_processor(UsageProcessor, "usage")
    harness.nodes = [fakes.make_node("n1", "gpu:1g.10gb:1")]
    labels = {"GPU_I_ID": 7, "GPU_I_PROFILE": "1g.10gb"}
    JobScenario(harness, (make_job(101, BASE_TIME, gres=["gpu:1g.10gb:1(IDX:0)"]), None)).run_steps(
        range(BASE_TIME, BASE_TIME + 1200, 10),
        lambda time_seconds: [
            *make_gpu_readings(time_seconds, labels=labels),
            make_gauge(time_seconds, 0.95, "DCGM_FI_PROF_GR_ENGINE_ACTIVE", Hostname="n1", gpu=0, **labels),
        ],
    )
    assert get_idle_jobs(harness, 900) == {}
    assert harness.get_report("job", job="101")["utilization"] == pytest.approx(0.95)


@pytest.mark.parametrize(("second_utilization", "expected"), [(90, []), (0, ["101", "102"])])
def test_components_of_a_heterogeneous_job_are_evaluated_together(
    harness, scenario, second_utilization, expected
):
    scenario.runs = [
        (make_job(101, BASE_TIME, het_job_id=101), None),
        (make_job(102, BASE_TIME, "n2", het_job_id=101), None),
    ]
    scenario.run_steps(
        range(BASE_TIME, BASE_TIME + 1200, 10),
        lambda time_seconds: [
            *make_gpu_readings(time_seconds),
            *make_gpu_readings(time_seconds, util=second_utilization, host="n2"),
        ],
    )
    assert list(get_idle_jobs(harness, 900)) == expected
    if not expected:
        assert "heterogeneous" in get_omission_reasons(harness, 900)["101"]
    assert get_idle_jobs(harness, 900, nodes="n1").keys() <= set(expected)


def test_idle_for_option_requires_a_unit():
    result = run_cli("jobs", "--idle-for", "30")
    assert result.returncode == 2
    assert "unit" in result.stderr
    assert "30m" in result.stderr
