"""Simulated nodes, and jobs that start and end on a seeded pseudorandom schedule."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

GPUS_PER_NODE = 8
_GPUS_PER_GROUP = GPUS_PER_NODE // 2
_USERS_AND_ACCOUNTS = (("alice", "vision"), ("bob", "speech"), ("carol", "climate"), ("dave", "vision"))
_JOB_NAMES = ("train-resnet", "finetune llm", "md-run", "eval", "notebook", "sweep")
_UTILIZATION_LEVELS = (0.0, 0.35, 0.8, 0.92, 0.97)
_STRAGGLER_FACTOR = 0.6
_MIN_JOB_AGE_SECONDS = 300
"""Slurm's MinJobAge: how long a finished job remains in the job list."""


def has_straggler(job_id: int) -> bool:
    """Return True if the job's last GPU has a lower utilization than its other GPUs."""
    return job_id % 3 == 0


def compute_nvidia_watts(utilization: float) -> float:
    return 70 + 600 * utilization


@dataclass(frozen=True)
class SimulatedNode:
    name: str
    index: int
    vendor: str


@dataclass
class SimulatedJob:
    job_id: int
    name: str
    user: str
    account: str
    node: SimulatedNode
    gpu_indices: range
    start_seconds: int
    end_seconds: int
    utilization: float
    """Peak utilization of the job's GPUs, from 0 to 1."""
    other_nodes: tuple[SimulatedNode, ...] = ()
    """The job has the same `gpu_indices` on these nodes as on `node`."""
    final_state: str = "COMPLETED"

    @property
    def nodes(self) -> tuple[SimulatedNode, ...]:
        return (self.node, *self.other_nodes)

    def build_record_fields(self, now_seconds: float) -> dict[str, Any]:
        """Return the fields that are added to the job's slurmrestd record, or replace its defaults."""
        return {}


@dataclass
class SimulatedCluster:
    """Each node has two groups of GPUs, and each group runs one job after another.

    `run_seconds` is the range of job durations, and `pause_seconds` the range of gaps between jobs.
    """

    nodes: list[SimulatedNode]
    start_seconds: int
    run_seconds: tuple[int, int]
    pause_seconds: tuple[int, int] = (0, 0)
    seed: int = 0
    _schedules: dict[tuple[int, int], list[SimulatedJob]] = field(default_factory=dict)
    """Jobs in order of start time, keyed by node index and group index."""
    _last_job_id: int = 1000
    _energy_counters: dict[int, tuple[float, list[float]]] = field(default_factory=dict)
    """The time of the last reading and the joules of each GPU, keyed by node index."""

    @classmethod
    def from_node_counts(
        cls,
        nvidia_count: int,
        amd_count: int,
        start_seconds: int,
        run_seconds: tuple[int, int],
        pause_seconds: tuple[int, int] = (0, 0),
    ) -> SimulatedCluster:
        digit_count = len(str(nvidia_count + amd_count)) + 1
        nodes = [
            SimulatedNode(f"nv{index + 1:0{digit_count}}", index, "nvidia") for index in range(nvidia_count)
        ]
        nodes += [
            SimulatedNode(f"amd{index + 1:0{digit_count}}", nvidia_count + index, "amd")
            for index in range(amd_count)
        ]
        return cls(nodes, start_seconds, run_seconds, pause_seconds)

    def _create_job(
        self, node: SimulatedNode, group_index: int, previous_job: SimulatedJob | None
    ) -> SimulatedJob:
        if previous_job:
            offset_seconds = previous_job.end_seconds - self.start_seconds
            rng = random.Random(f"{self.seed} {node.index} {group_index} {offset_seconds}")
            start_seconds = previous_job.end_seconds + rng.randint(*self.pause_seconds)
        else:
            rng = random.Random(f"{self.seed} {node.index} {group_index} ")
            start_seconds = self.start_seconds - 1
        # A cluster without gaps between jobs keeps every GPU allocated.
        has_gaps = self.pause_seconds[1] > 0
        gpu_count = rng.choice((2, _GPUS_PER_GROUP, _GPUS_PER_GROUP)) if has_gaps else _GPUS_PER_GROUP
        first_gpu_index = group_index * _GPUS_PER_GROUP
        end_seconds = start_seconds + rng.randint(*self.run_seconds)
        utilization = rng.choice(_UTILIZATION_LEVELS)
        user, account = rng.choice(_USERS_AND_ACCOUNTS)
        self._last_job_id += 1
        return SimulatedJob(
            job_id=self._last_job_id,
            name=rng.choice(_JOB_NAMES),
            user=user,
            account=account,
            node=node,
            gpu_indices=range(first_gpu_index, first_gpu_index + gpu_count),
            start_seconds=start_seconds,
            end_seconds=end_seconds,
            utilization=utilization,
        )

    def _advance_schedule(
        self, node: SimulatedNode, group_index: int, time_seconds: float
    ) -> list[SimulatedJob]:
        """Extend a group's schedule beyond `time_seconds`, remove its expired jobs, and return it."""
        schedule = self._schedules.setdefault((node.index, group_index), [])
        while not schedule or schedule[-1].end_seconds <= time_seconds:
            schedule.append(self._create_job(node, group_index, schedule[-1] if schedule else None))
        while schedule[0].end_seconds < time_seconds - 2 * _MIN_JOB_AGE_SECONDS:
            del schedule[0]
        return schedule

    def iter_listed_jobs(self, time_seconds: float) -> Iterator[SimulatedJob]:
        """Yield the jobs that Slurm would list at `time_seconds`: running and recently finished jobs."""
        for node in self.nodes:
            for group_index in (0, 1):
                for job in self._advance_schedule(node, group_index, time_seconds):
                    if job.start_seconds <= time_seconds < job.end_seconds + _MIN_JOB_AGE_SECONDS:
                        yield job

    def iter_running_jobs(self, node: SimulatedNode, time_seconds: float) -> Iterator[SimulatedJob]:
        for first_gpu_index in (0, _GPUS_PER_GROUP):
            if job := self.find_job_on_gpu(node, first_gpu_index, time_seconds):
                yield job

    def find_job_on_gpu(
        self, node: SimulatedNode, gpu_index: int, time_seconds: float
    ) -> SimulatedJob | None:
        schedule = self._advance_schedule(node, gpu_index // _GPUS_PER_GROUP, time_seconds)
        for job in reversed(schedule):
            if job.start_seconds <= time_seconds < job.end_seconds and gpu_index in job.gpu_indices:
                return job
        return None

    def get_gpu_utilization(self, node: SimulatedNode, gpu_index: int, time_seconds: float) -> float:
        job = self.find_job_on_gpu(node, gpu_index, time_seconds)
        if job is None:
            return 0.0
        is_straggler = gpu_index == job.gpu_indices[-1] and has_straggler(job.job_id)
        straggler_factor = _STRAGGLER_FACTOR if is_straggler else 1
        oscillation = 0.85 + 0.15 * math.sin(time_seconds / 2 + gpu_index + job.job_id)
        return job.utilization * straggler_factor * oscillation

    def read_energy_joules(self, node: SimulatedNode, time_seconds: float) -> list[float]:
        """Advance the energy counter of each GPU to `time_seconds` at its current power, and return them."""
        previous_seconds, previous_joules = self._energy_counters.get(
            node.index, (self.start_seconds, [0.0] * GPUS_PER_NODE)
        )
        elapsed_seconds = max(0, time_seconds - previous_seconds)
        counters = [
            joules
            + elapsed_seconds * compute_nvidia_watts(self.get_gpu_utilization(node, gpu_index, time_seconds))
            for gpu_index, joules in enumerate(previous_joules)
        ]
        self._energy_counters[node.index] = (previous_seconds + elapsed_seconds, counters)
        return counters
