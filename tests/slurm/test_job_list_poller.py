"""Incremental polls of a long job list return the same jobs as a full list."""

import asyncio
import json
import random

import pytest

from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm import json_parser
from otelproc.slurm.model import JobSourceError
from otelproc.slurm.sources.job_list_poller import JobListPoller
from support.fakes import make_ended_job, make_job
from support.harness import BASE_TIME


class FakeTransport:
    """The ids in the list of job states have the format that Slurm's data_parser writes."""

    def __init__(self, api_version):
        self.api_version = api_version
        self.requested_paths = []
        self.has_states = True
        self.is_modified = True
        self.errors = []
        self.jobs = {
            job_id: make_job(
                job_id, BASE_TIME, f"n{job_id}", array_job_id=job_id % 2 * 7, array_task_id=job_id
            )
            for job_id in range(1, 1201)
        }

    def encode_jobs(self, jobs):
        return json.dumps({"jobs": list(jobs), "errors": self.errors}).encode()

    async def fetch_json(self, path):
        self.requested_paths.append(path)
        if path == "jobs/state/" and not self.has_states:
            raise JobSourceError("404")
        if path == "jobs/state/":
            return self.encode_jobs(
                {
                    "job_id": f"{job_id}_{job_id}" if job_id % 2 else str(job_id),
                    "state": [record["job_state"]],
                }
                for job_id, record in self.jobs.items()
            )
        if path.startswith("job/"):
            return self.encode_jobs([self.jobs[int(path.removeprefix("job/"))]])
        return self.encode_jobs(self.jobs.values()) if self.is_modified or path == "jobs" else b""


def poll_and_verify(poller, transport, elapsed_seconds):
    """Assert that a poll returns the current jobs. Return whether it requested the full list."""
    transport.requested_paths.clear()
    jobs = asyncio.run(poller.fetch_jobs((BASE_TIME + elapsed_seconds) * NS_PER_SECOND)).jobs
    expected_jobs = json_parser.parse_jobs(transport.encode_jobs(transport.jobs.values())).jobs
    assert {job.run.job_id: job for job in jobs} == {job.run.job_id: job for job in expected_jobs}
    return "jobs" in transport.requested_paths


def test_only_changed_jobs_are_fetched_between_full_lists():
    transport = FakeTransport(42)
    poller = JobListPoller(transport)
    rng = random.Random(1)
    jobs = transport.jobs
    full_list_times = []
    for elapsed_seconds in range(0, 130, 5):
        now_seconds = BASE_TIME + elapsed_seconds
        for job_id in rng.sample(sorted(jobs), 6):
            if jobs[job_id]["job_state"] == "RUNNING":
                jobs[job_id] = make_ended_job(jobs[job_id], now_seconds)
                new_id = max(jobs) + 1
                jobs[new_id] = make_job(new_id, now_seconds, jobs[job_id]["nodes"])
            else:
                del jobs[job_id]
        if poll_and_verify(poller, transport, elapsed_seconds):
            full_list_times.append(elapsed_seconds)
    assert full_list_times == [0, 5, 65, 125]


INCONCLUSIVE_CHANGES = {
    "a running job is no longer listed": lambda transport: transport.jobs.pop(5),
    "a GPU is reallocated with no state change": lambda transport: transport.jobs.update(
        {5: make_job(5, BASE_TIME, "n9999"), 2000: make_job(2000, BASE_TIME + 9, "n5")}
    ),
    "the job states are unavailable": lambda transport: setattr(transport, "has_states", False),
}


@pytest.mark.parametrize("apply_change", INCONCLUSIVE_CHANGES.values(), ids=list(INCONCLUSIVE_CHANGES))
def test_inconsistent_job_states_trigger_full_job_list(apply_change):
    transport = FakeTransport(42)
    poller = JobListPoller(transport)
    assert [poll_and_verify(poller, transport, seconds) for seconds in (0, 5, 10)] == [True, True, False]
    apply_change(transport)
    assert poll_and_verify(poller, transport, 15)


def test_slurm_22_05_is_polled_with_conditional_requests():
    transport = FakeTransport(38)
    poller = JobListPoller(transport)
    transport.is_modified = False
    assert [poll_and_verify(poller, transport, seconds) for seconds in (0, 5, 60)] == [True, False, True]
    transport.is_modified = True
    transport.jobs[5] = make_ended_job(transport.jobs[5], BASE_TIME + 61)
    assert not poll_and_verify(poller, transport, 65)
    assert transport.requested_paths == [f"jobs?update_time={BASE_TIME + 50}"]


@pytest.fixture
def large_list_transport():
    """The job list exceeds 32 MiB, so it is parsed in a subprocess."""
    transport = FakeTransport(0)
    transport.jobs = {
        job_id: make_job(job_id, BASE_TIME, comment="x" * 8000, name="é\n") for job_id in range(1, 4500)
    }
    return transport


def test_subprocess_parses_the_same_jobs(large_list_transport):
    assert poll_and_verify(JobListPoller(large_list_transport), large_list_transport, 0)


def test_subprocess_propagates_slurm_errors(large_list_transport):
    large_list_transport.errors = ["down"]
    with pytest.raises(JobSourceError, match="down"):
        asyncio.run(JobListPoller(large_list_transport).fetch_jobs(BASE_TIME * NS_PER_SECOND))
