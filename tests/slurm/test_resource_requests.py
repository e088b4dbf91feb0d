"""What a pending job requests."""

import pytest

from otelproc.slurm.model import count_array_tasks, count_requested_gpus


@pytest.mark.parametrize(
    ("expression", "expected_count"), [("", 1), ("3-5%3", 3), ("1,4-10:2,20", 6), ("0-4999", 5000)]
)
def test_the_tasks_of_a_pending_array_job_are_counted(expression, expected_count):
    assert count_array_tasks(expression) == expected_count


@pytest.mark.parametrize(
    ("tres", "gres_request", "expected_count"),
    [
        ("", ("gres:gpu:2", 3), 6),
        ("", ("gres/gpu:a100:2,gres/gpu:h100", 1), 3),
        ("", ("gres/gpu=4", 2), 8),
        ("", ("gres/gpu:1g.5gb:2", 1), 2),
        ("", ("gres/gpumem:8", 1), 0),
        ("cpu=1,gres/gpu=5", ("gres:gpu:2", 3), 5),
    ],
)
def test_the_requested_gpus_of_a_pending_job_are_counted(tres, gres_request, expected_count):
    assert count_requested_gpus(tres, gres_request) == expected_count
