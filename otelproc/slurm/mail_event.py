"""What slurmctld tells its MailProg about a job. See `mail_job_info` in Slurm's src/slurmctld/agent.c."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from otelproc.slurm.model import JobSourceError

# The job's name follows this prefix, so it cannot affect the match.
_SUBJECT_PATTERN = re.compile(r"Slurm (?:Array Task |(Array Summary ))?Job_id=([0-9]+(?:_[0-9]+)?)")
_END_MAIL_TYPES = ("Ended", "Failed", "Requeued", "Reached time limit")
_PROGRESS_MAIL_TYPES = tuple(f"Reached {percent}% of time limit" for percent in (50, 80, 90))


class MailEvent(NamedTuple):
    job_id: str
    """A job ID, ARRAY_TASK, or the ID of a whole array."""
    is_array: bool
    is_heterogeneous: bool
    cluster: str
    username: str
    restart_count: int
    has_ended: bool
    start_seconds: int | None
    """Slurm 22.05 passes neither time. Both are None for an array, because they describe only one task."""
    end_seconds: int | None


def parse_mail_event(subject: str, environment: Mapping[str, str]) -> MailEvent | None:
    """Return None if the mail's type has no report. Raise JobSourceError if the job is not identified."""
    mail_type = environment.get("SLURM_JOB_MAIL_TYPE")
    if mail_type not in (*_END_MAIL_TYPES, *_PROGRESS_MAIL_TYPES):
        return None
    # Only the subject distinguishes an array's summary from the task that has the array's ID.
    if not (match := _SUBJECT_PATTERN.match(subject)):
        raise JobSourceError("the subject does not start with Slurm's Job_id")
    for name in ("SLURM_CLUSTER_NAME", "SLURM_JOB_USER", "SLURM_JOB_RESTART_COUNT"):
        if not environment.get(name):
            raise JobSourceError(f"${name} is not set")

    def parse_time(name: str) -> int | None:
        return None if match[1] else int(environment.get(name, 0)) or None

    has_ended = mail_type in _END_MAIL_TYPES
    return MailEvent(
        job_id=match[2],
        is_array=bool(match[1]),
        is_heterogeneous="SLURM_HET_JOB_ID" in environment,
        cluster=environment["SLURM_CLUSTER_NAME"],
        username=environment["SLURM_JOB_USER"],
        restart_count=int(environment["SLURM_JOB_RESTART_COUNT"]),
        has_ended=has_ended,
        start_seconds=parse_time("SLURM_JOB_START_TIME"),
        end_seconds=parse_time("SLURM_JOB_END_TIME") if has_ended else None,
    )
