"""The options `min_job_age` and `readings.NAME.where` have the effects that docs/configuration.md describes."""

import pytest

from otelproc.processors.gpu import GpuProcessor
from support.harness import BASE_TIME
from support.otlp import make_gauge


@pytest.mark.parametrize(("poll_gap_seconds", "expected_state"), [(50, "free"), (70, "unknown")])
def test_a_poll_gap_above_min_job_age_makes_the_state_unknown(make_harness, poll_gap_seconds, expected_state):
    harness = make_harness(min_job_age="1m")
    harness.poll_slurm(BASE_TIME)
    harness.poll_slurm(BASE_TIME + poll_gap_seconds)
    assert harness.get_gpu_jobs(BASE_TIME + 5, indices=[0]) == [expected_state]


@pytest.mark.parametrize(
    ("labels", "expected_watts"), [({"rail": "total"}, [300]), ({}, [300]), ({"rail": "memory"}, [])]
)
def test_where_selects_the_points_of_a_reading(harness, labels, expected_watts):
    readings = {"my_watts": {"quantity": "power", "where": {"rail": ["total", ""]}}}
    harness.add_processor(GpuProcessor, "gpu", readings=readings).poll_slurm(BASE_TIME + 10)
    points = harness.send([make_gauge(BASE_TIME, 300, "my_watts", Hostname="n1", gpu=0, **labels)])
    assert [point.value for point in points if point.name == "slurm_gpu_power_watts"] == expected_watts
