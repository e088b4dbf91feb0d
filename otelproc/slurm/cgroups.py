"""Read the cgroups of the jobs on this node, in cgroup v1 and v2.

The functions in this module block on the file system, so callers run them in a thread.
"""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from otelproc.hardware.sysfs import read_number, read_text_or_empty
from otelproc.slurm.cgroup_metrics import CPU_SECONDS_METRIC, MEMORY_LIMIT_METRIC, MEMORY_USED_METRIC
from otelproc.slurm.conf_files import get_setting, read_optional_conf

_JOB_DIRECTORY_PATTERN = re.compile(r"job_(\d+)|(s[0-9A-Z]{13})")
"""Matches a job id or a SLUID."""
_V1_CONTROLLERS = ("freezer", "devices", "cpuset", "cpuacct", "memory")
_SCOPE_NAME = "slurmstepd.scope"
_MAX_POD_DEPTH = 7
_SEARCH_PERIOD_SECONDS = 60
_MEMORY_FILES = (
    ("memory.current", "inactive_file", "memory.max"),
    ("memory.usage_in_bytes", "total_inactive_file", "memory.limit_in_bytes"),
)
"""The usage file, the page cache's key in memory.stat and the limit file, for v2 and for v1."""
_UNLIMITED_MEMORY_BYTES = 2**62


class JobCgroupFinder:
    def __init__(self, node: str, root: Path) -> None:
        mount_point = get_setting(read_optional_conf(root, "cgroup.conf"), "cgroupmountpoint")
        self._mount_point = root / (mount_point or "sys/fs/cgroup").lstrip("/")
        self._node = node
        self._scopes: list[Path] = []
        self._search_due_seconds = 0.0

    def _find_scopes(self) -> Iterator[Path]:
        """Find cgroup v2 scopes in any CgroupSlice, and in pods, whose paths change when they restart."""
        for directory in _list_subdirectories(self._mount_point):
            if directory.name.startswith("kubepods") or directory.name == "kubelet.slice":
                yield from _find_pod_scopes(directory, _MAX_POD_DEPTH)
                continue
            for name in (_SCOPE_NAME, f"{self._node}_{_SCOPE_NAME}"):
                if os.path.isdir(directory / name):
                    yield directory / name

    def list_hierarchies(self) -> list[Path]:
        """Return the directories under which Slurm creates job cgroups.

        Builds that allow several slurmds on a host, such as Debian's, put the node's name in the path.
        """
        v1_paths = [f"{name}/slurm{suffix}" for name in _V1_CONTROLLERS for suffix in ("", f"_{self._node}")]
        v1_hierarchies = [
            self._mount_point / path for path in v1_paths if os.path.isdir(f"{self._mount_point}/{path}")
        ]
        has_valid_hierarchies = bool(v1_hierarchies or self._scopes) and all(map(os.path.isdir, self._scopes))
        if not has_valid_hierarchies or time.monotonic() >= self._search_due_seconds:
            self._scopes = sorted(self._find_scopes())
            self._search_due_seconds = time.monotonic() + _SEARCH_PERIOD_SECONDS
        return [*self._scopes, *v1_hierarchies]

    def list_job_directories(self) -> dict[str, list[Path]]:
        """Map each job's id or SLUID to its directory in every hierarchy."""
        directories_by_job: dict[str, list[Path]] = {}
        for hierarchy in self.list_hierarchies():
            for child in _list_subdirectories(hierarchy):
                candidates = _list_subdirectories(child) if child.name.startswith("uid_") else [child]
                for directory in candidates:
                    if match := _JOB_DIRECTORY_PATTERN.fullmatch(directory.name):
                        directories_by_job.setdefault(match[1] or match[2], []).append(directory)
        return directories_by_job


def _list_subdirectories(parent: Path) -> list[Path]:
    try:
        with os.scandir(parent) as entries:
            return [Path(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:  # A job can end during the scan.
        return []


def _find_pod_scopes(directory: Path, max_depth: int) -> Iterator[Path]:
    if max_depth == 0:
        return
    for child in _list_subdirectories(directory):
        if child.name.endswith(_SCOPE_NAME):
            yield child
        else:
            yield from _find_pod_scopes(child, max_depth - 1)


def has_extern_step(job_directory: Path) -> bool:
    """Slurm starts the extern step on every node of every job if PrologFlags includes Contain."""
    return os.path.isdir(job_directory / "step_extern")


def is_frozen(job_directory: Path) -> bool:
    """Return whether the job is suspended.

    Slurm freezes each step's directory in cgroup v1, and each step's `user` directory in v2.
    """
    return any(
        read_text_or_empty(step / "freezer.state").startswith("FR")
        or read_text_or_empty(step / "user/cgroup.freeze").startswith("1")
        for step in _list_subdirectories(job_directory)
    )


def has_processes(directory: Path) -> bool:
    """Check the cgroup and its descendants. Slurm sometimes fails to remove a finished job's cgroup."""
    if read_text_or_empty(directory / "cgroup.procs").strip():
        return True
    return any(map(has_processes, _list_subdirectories(directory)))


def _read_statistic(path: Path, key: str) -> float | None:
    match = re.search(rf"^{key} (\d+)$", read_text_or_empty(path), re.MULTILINE)
    return float(match[1]) if match else None


def read_cgroup_usage(directories: list[Path]) -> Iterator[tuple[str, float]]:
    """Yield a job's CPU time, its memory use excluding reclaimable page cache, and its memory limit."""
    for directory in directories:
        if (cpu_microseconds := _read_statistic(directory / "cpu.stat", "usage_usec")) is not None:
            yield CPU_SECONDS_METRIC, cpu_microseconds / 1e6
        elif (cpu_ns := read_number(directory / "cpuacct.usage")) is not None:
            yield CPU_SECONDS_METRIC, cpu_ns / 1e9
        for usage_file, cache_key, limit_file in _MEMORY_FILES:
            used_bytes = read_number(directory / usage_file)
            if used_bytes is None:
                continue
            cache_bytes = _read_statistic(directory / "memory.stat", cache_key) or 0
            yield MEMORY_USED_METRIC, max(0, used_bytes - cache_bytes)
            limit_bytes = read_number(directory / limit_file)
            if limit_bytes and limit_bytes < _UNLIMITED_MEMORY_BYTES:
                yield MEMORY_LIMIT_METRIC, limit_bytes
