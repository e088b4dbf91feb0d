"""The unit on which a rule acts: a job, an array task, or all GPU components of a heterogeneous job."""

from collections.abc import Iterable
from typing import NamedTuple

from otelproc.accounting.policy_evidence import RunEvidence


class PolicyJob(NamedTuple):
    job_id: str
    """The ID for squeue and scancel. That of an array task is ARRAY_TASK, which selects no other task."""
    runs: list[RunEvidence]

    @property
    def username(self) -> str:
        return self.runs[0].run.attributes.username

    @property
    def is_heterogeneous(self) -> bool:
        return bool(self.runs[0].idle_candidate.het_job_id)

    @property
    def idle_seconds(self) -> float:
        return min(node.verified_idle_seconds for run in self.runs for node in run.idle_candidate.evidence)


def format_job_id(array_job_id: str, array_task_id: str, het_job_id: str, job_id: str) -> str:
    return f"{array_job_id}_{array_task_id}" if array_task_id else het_job_id or job_id


def group_runs(runs: Iterable[RunEvidence]) -> dict[str, PolicyJob]:
    """Return the jobs by ID, in order of start time."""
    jobs: dict[str, PolicyJob] = {}
    for evidence in sorted(runs, key=lambda evidence: (evidence.run.start, evidence.run.job_id)):
        attributes = evidence.run.attributes
        het_job_id = evidence.idle_candidate.het_job_id
        job_id = format_job_id(
            attributes.array_job_id, attributes.array_task_id, het_job_id, attributes.job_id
        )
        jobs.setdefault(job_id, PolicyJob(job_id, [])).runs.append(evidence)
    return jobs
