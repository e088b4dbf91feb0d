"""Read the directory that prologs write: dcgm-exporter's job mapping, and the records of otelproc's hooks.

A mapping file is named after a GPU and lists one job per line. otelproc's prolog writes `jobs/ID.RESTART`,
and its epilog appends the end time and renames the file to `jobs/ID.RESTART.done`.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from otelproc.settings.model import SetupError

_JOB_ID_PATTERN = re.compile(r"[\w.\[\]@+-]{1,128}", re.ASCII)
_RECORD_NAME_PATTERN = re.compile(r"(\d+)\.\d+(\.done)?")


class JobObservation(NamedTuple):
    """Local evidence that a job is, or was, on this node."""

    run_marker: object = None
    """A value that differs between two runs of one job, or None if there is no such value."""
    has_processes: bool = False
    """Processes prove that the job is on the node, whereas a file can be stale."""
    gpu_indices: tuple[int, ...] | None = None
    """The GRES indices of the job's GPUs, or None if they are unknown."""
    start_ns: int = 0
    end_ns: int = 0
    prolog_fields: Mapping[str, str] = {}
    """The keys and values in the record that otelproc's prolog wrote."""
    has_extern_step: bool = False
    is_stopped: bool = False
    """The job's processes are frozen or stopped, as those of a suspended job are."""


class HookRecords(NamedTuple):
    observations: dict[str, JobObservation]
    """The observations by job id."""
    invalid_paths: list[Path]


def merge_observations(record: JobObservation, cgroup: JobObservation | None) -> JobObservation:
    """Combine the prolog's record of a job with the job's cgroup, if it has one."""
    if not cgroup:
        return record
    return record._replace(
        has_processes=True, has_extern_step=cgroup.has_extern_step, is_stopped=cgroup.is_stopped
    )


def _read_lines_and_mtime(path: Path) -> tuple[list[str], int]:
    """Return the non-empty lines and the modification time in nanoseconds. A missing file has no lines."""
    try:
        modified_ns = path.stat().st_mtime_ns
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except FileNotFoundError:
        return [], 0
    return [line.strip() for line in text.split("\n") if line.strip()], modified_ns


def _read_hook_record(path: Path) -> JobObservation | None:
    """Return None if the record is invalid."""
    lines, _ = _read_lines_and_mtime(path)
    if not lines:  # The epilog may have renamed the file after it was listed.
        lines, _ = _read_lines_and_mtime(path.with_name(f"{path.name}.done"))
    fields: dict[str, str] = {}
    for line in lines:
        key, _, value = line.partition("=")
        fields.setdefault(key, value)
    try:
        gpu_indices = tuple(int(index) for index in fields["gpus"].split(",") if index)
        start_ns = int(fields["start"])
        end_ns = int(fields.get("end", 0))
    except KeyError, ValueError:
        return None
    if not all(0 <= number < 2**62 for number in (start_ns, end_ns, *gpu_indices)):
        return None
    return JobObservation(
        run_marker=start_ns, gpu_indices=gpu_indices, start_ns=start_ns, end_ns=end_ns, prolog_fields=fields
    )


class JobFileReader:
    """The methods block on the file system, so callers run them in a thread."""

    def __init__(self, directory: Path, watermark_ns: int) -> None:
        """Jobs that ended at or before `watermark_ns` are already recorded, and are not reported again."""
        self.directory = directory
        self._watermark_ns = watermark_ns
        self._reported_names: set[str] = set()

    def read_mapping_files(self, find_gres_indices: Callable[[Path], list[int]]) -> dict[str, JobObservation]:
        """`find_gres_indices` returns the indices that a file describes, or none for an unrelated file."""
        observations: dict[str, JobObservation] = {}
        for path in sorted(self.directory.iterdir()):
            if not path.is_file() or not (gres_indices := find_gres_indices(path)):
                continue
            lines, modified_ns = _read_lines_and_mtime(path)
            for line in lines:
                # The jobstats prolog writes the uid after the job id.
                job_id, *other_words = line.partition("#")[0].split() or [""]
                if not job_id:
                    continue
                if not _JOB_ID_PATTERN.fullmatch(job_id) or not all(word.isdecimal() for word in other_words):
                    raise SetupError(f"{path} has a line that is not a job id: {line[:60]!r}")
                previous = observations.get(job_id, JobObservation(gpu_indices=(), start_ns=modified_ns))
                observations[job_id] = JobObservation(
                    gpu_indices=tuple(sorted({*(previous.gpu_indices or ()), *gres_indices})),
                    start_ns=max(previous.start_ns, modified_ns),
                )
        return observations

    def read_hook_records(self) -> HookRecords:
        """Return at most one run of each job. A finished run takes precedence, and is reported once."""
        names = {path.name for path in self.directory.glob("jobs/*")}
        self._reported_names &= names
        records = HookRecords({}, [])
        for name in sorted(names - self._reported_names, key=lambda name: (".done" not in name, name)):
            if not (match := _RECORD_NAME_PATTERN.fullmatch(name)):
                continue
            job_id = match[1]
            path = self.directory / "jobs" / name
            observation = _read_hook_record(path)
            if observation is None:
                records.invalid_paths.append(path)
            elif job_id not in records.observations:
                if observation.end_ns:
                    self._reported_names.add(f"{name.removesuffix('.done')}.done")
                if not 0 < observation.end_ns <= self._watermark_ns:
                    records.observations[job_id] = observation
        return records
