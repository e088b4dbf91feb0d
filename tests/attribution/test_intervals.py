"""The allocation of a node that follows from its intervals."""

import math

import pytest

from otelproc.attribution.intervals import ALL_NODES, AllocationInterval, compute_node_allocation
from otelproc.slurm.model import JOB_ATTRIBUTES, JobAttributes, JobRun


@pytest.mark.parametrize(
    ("share", "expected_state"),
    [(1.0, "allocated"), (0.5, "unknown"), (math.nan, "unknown")],
    ids=["whole GPU", "half of the GPU", "share of unknown size"],
)
def test_unobserved_job_makes_gpu_unknown_unless_it_is_fully_allocated(share, expected_state):
    run = JobRun("cluster", 1, 0, 0, JobAttributes(*[""] * len(JOB_ATTRIBUTES)))
    intervals = [
        AllocationInterval(1, "node1", run, {0: share}, 0, 100),
        AllocationInterval(2, ALL_NODES, None, None, 0, 100, "job_not_seen"),
    ]

    _, _, allocation = compute_node_allocation(intervals, 50)

    assert allocation.gpu_allocations[0].state == expected_state
