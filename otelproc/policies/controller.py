"""Read the running jobs from Slurm's controller, and cancel one."""

import asyncio
import secrets
from itertools import batched
from typing import NamedTuple

from otelproc.policies.jobs import format_job_id
from otelproc.slurm.clients.commands import run_slurm_command
from otelproc.slurm.model import JobSourceError

_TIMEOUT_SECONDS = 60


class ControllerJob(NamedTuple):
    """The field names are squeue's column names. A value that the job does not have is empty."""

    JobID: str
    ArrayJobID: str
    ArrayTaskID: str
    HetJobID: str
    State: str
    StartTime: str
    RestartCnt: str
    Cluster: str
    UserName: str
    Account: str
    QOS: str
    Partition: str
    Reservation: str


def _parse_job(values: tuple[str, ...]) -> ControllerJob:
    job = ControllerJob._make("" if value == "(null)" else value.strip() for value in values)
    return job._replace(
        ArrayTaskID=job.ArrayTaskID.replace("N/A", ""), HetJobID=job.HetJobID.replace("N/A", "")
    )


def fetch_jobs(job_id: str = "") -> dict[str, list[ControllerJob]]:
    """Return the components of each job that holds nodes, or only of `job_id`, by `PolicyJob.job_id`."""
    # The delimiter is random, so that no value can contain it and shift the columns.
    delimiter = f"@{secrets.token_hex(8)}"
    command = run_slurm_command(
        "squeue",
        "--local",
        "--all",
        "--noheader",
        "--states=RUNNING,SUSPENDED,STOPPED,CONFIGURING",
        f"--Format={','.join(f'{column}:0{delimiter}' for column in ControllerJob._fields)}",
        *([f"--jobs={job_id}"] if job_id else []),
        timeout_seconds=_TIMEOUT_SECONDS,
        ignored_error="Invalid job id" if job_id else None,
    )
    values = asyncio.run(command).decode(errors="replace").split(delimiter)[:-1]
    if len(values) % len(ControllerJob._fields):
        raise JobSourceError("the output of `squeue` ends with an incomplete row")
    jobs: dict[str, list[ControllerJob]] = {}
    for job in map(_parse_job, batched(values, len(ControllerJob._fields), strict=True)):
        key = format_job_id(job.ArrayJobID, job.ArrayTaskID, job.HetJobID, job.JobID)
        jobs.setdefault(key, []).append(job)
    return jobs


def cancel_job(job_id: str) -> None:
    """Raise JobSourceError unless the job has stopped running, which scancel's exit status does not prove."""
    asyncio.run(run_slurm_command("scancel", job_id, timeout_seconds=_TIMEOUT_SECONDS))
    if job_id in fetch_jobs(job_id):
        raise JobSourceError(f"job {job_id} is still running after scancel; is this user a Slurm operator?")
