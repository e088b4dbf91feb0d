"""A scheduler that runs the demo's workload. The schedule is the same in every run, and has no end."""

import math
import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from otelproc.demo import workload
from otelproc.demo.cluster import GPUS_PER_NODE, SimulatedJob, SimulatedNode
from otelproc.demo.profiles import LoadProfile
from otelproc.demo.slurmrestd import wrap_number
from otelproc.demo.workload import JobTemplate, ScriptedJob

MIN_JOB_AGE_SECONDS = 900
"""Slurm's MinJobAge. It exceeds the interval at which the history is polled."""
CPUS_PER_GPU = 8
HOST_GIB_PER_GPU = 96
_CYCLE_SECONDS = 60
_SUBMISSIONS_PER_CYCLE = 0.068
_FIRST_JOB_DELAY_HOURS = 1.2
"""The accounting needs several samples to estimate their interval."""
_TIME_LIMITS_HOURS = (4, 8, 12, 24, 48)


@dataclass(kw_only=True)
class ScheduledJob(SimulatedJob):
    profile: LoadProfile
    array_job_id: int = 0
    array_task_id: int | None = None

    def build_record_fields(self, now_seconds: float) -> dict[str, Any]:
        run_minutes = (self.end_seconds - self.start_seconds) // 60
        limit_minutes = next(60 * hours for hours in _TIME_LIMITS_HOURS if 60 * hours >= run_minutes)
        has_failed = self.final_state == "FAILED" and now_seconds >= self.end_seconds
        gpu_count = len(self.gpu_indices) * len(self.nodes)
        return {
            "tres_alloc_str": f"cpu={CPUS_PER_GPU * gpu_count},mem={HOST_GIB_PER_GPU * gpu_count}G,"
            f"node={len(self.nodes)},gres/gpu={gpu_count}",
            "array_job_id": wrap_number(self.array_job_id),
            "array_task_id": wrap_number(self.array_task_id),
            "time_limit": wrap_number(run_minutes if self.final_state == "TIMEOUT" else limit_minutes),
            "exit_code": {"return_code": wrap_number(int(has_failed))},
        }


class DemoSchedule:
    """The times that its methods receive must not decrease by more than MIN_JOB_AGE_SECONDS."""

    def __init__(self, start_seconds: int) -> None:
        """`start_seconds` is the start of the demo, which is the end of its history."""
        self.start_seconds = start_seconds
        names = (*workload.NVIDIA_NODES, *workload.AMD_NODES)
        self.nodes = [
            SimulatedNode(name, index, "amd" if name in workload.AMD_NODES else "nvidia")
            for index, name in enumerate(names)
        ]
        self._rng = random.Random(1)
        self._next_cycle_seconds = self.get_time_seconds(_FIRST_JOB_DELAY_HOURS - workload.HISTORY_HOURS)
        self._pending_jobs = deque(sorted(workload.SCRIPTED_JOBS, key=lambda job: job.start_hours))
        self._jobs: list[ScheduledJob] = []
        self._last_job_id = 1000
        self._array_job_id = 0

    def get_time_seconds(self, relative_hours: float) -> int:
        return self.start_seconds + round(3600 * relative_hours)

    def iter_listed_jobs(self, time_seconds: float) -> Iterator[ScheduledJob]:
        while self._next_cycle_seconds <= time_seconds:
            self._run_cycle(self._next_cycle_seconds)
            self._next_cycle_seconds += _CYCLE_SECONDS
        return (
            job
            for job in self._jobs
            if job.start_seconds <= time_seconds < job.end_seconds + MIN_JOB_AGE_SECONDS
        )

    def iter_running_jobs(self, node: SimulatedNode, time_seconds: float) -> Iterator[ScheduledJob]:
        jobs = self.iter_listed_jobs(time_seconds)
        return (job for job in jobs if time_seconds < job.end_seconds and node in job.nodes)

    def _run_cycle(self, now_seconds: int) -> None:
        while self._pending_jobs and self.get_time_seconds(self._pending_jobs[0].start_hours) <= now_seconds:
            self._start_scripted_job(self._pending_jobs.popleft(), now_seconds)
        if self._rng.random() < _SUBMISSIONS_PER_CYCLE:
            self._jobs = [
                job for job in self._jobs if now_seconds < job.end_seconds + 2 * MIN_JOB_AGE_SECONDS
            ]
            self._start_random_job(now_seconds)

    def _start_job(
        self,
        template: JobTemplate,
        nodes: Sequence[SimulatedNode],
        first_gpu_index: int,
        period_seconds: range,
    ) -> ScheduledJob:
        self._last_job_id += 1
        job = ScheduledJob(
            job_id=self._last_job_id,
            name=template.name,
            user=template.user,
            account=workload.ACCOUNTS_BY_USER[template.user],
            node=nodes[0],
            other_nodes=tuple(nodes[1:]),
            gpu_indices=range(first_gpu_index, first_gpu_index + template.gpus_per_node),
            start_seconds=period_seconds.start,
            end_seconds=period_seconds.stop,
            utilization=self._rng.uniform(0.78, 0.97),
            final_state=template.final_state,
            profile=template.profile,
        )
        self._jobs.append(job)
        return job

    def _start_scripted_job(self, script: ScriptedJob, now_seconds: int) -> None:
        nodes = [node for node in self.nodes if node.name in script.nodes]
        period_seconds = range(now_seconds, now_seconds + round(3600 * script.template.mean_hours))
        job = self._start_job(script.template, nodes, script.first_gpu_index, period_seconds)
        if script.array_task_id is not None:
            self._array_job_id = self._array_job_id or job.job_id
            job.array_job_id, job.array_task_id = self._array_job_id, script.array_task_id

    def _start_random_job(self, now_seconds: int) -> None:
        """Start a job on the fullest node on which it fits, or drop it."""
        template = self._rng.choice(workload.RANDOM_TEMPLATES)
        scale = 1 if template.final_state == "TIMEOUT" else self._rng.uniform(0.4, 1.6)
        period_seconds = range(now_seconds, now_seconds + math.ceil(3600 * template.mean_hours * scale))
        candidates = []
        for node in self.nodes:
            unavailable_indices = self._find_unavailable_gpus(node, period_seconds)
            candidates += [
                (-len(unavailable_indices), node.index, first_index)
                for first_index in range(0, GPUS_PER_NODE, template.gpus_per_node)
                if unavailable_indices.isdisjoint(range(first_index, first_index + template.gpus_per_node))
            ]
        if candidates:
            _, node_index, first_gpu_index = min(candidates)
            self._start_job(template, [self.nodes[node_index]], first_gpu_index, period_seconds)

    def _find_unavailable_gpus(self, node: SimulatedNode, period_seconds: range) -> set[int]:
        """Return the GPUs that are allocated, reserved for a scripted job or faulty in `period_seconds`."""
        indices: set[int] = set()
        for job in self._jobs:
            if job.end_seconds >= period_seconds.start and node in job.nodes:
                indices.update(job.gpu_indices)
        for script in self._pending_jobs:
            if node.name in script.nodes and self.get_time_seconds(script.start_hours) <= period_seconds.stop:
                first_index = script.first_gpu_index
                indices.update(range(first_index, first_index + script.template.gpus_per_node))
        fault = workload.FAULT
        if node.name == fault.node and self.get_time_seconds(fault.start_hours) <= period_seconds.stop:
            indices.add(fault.gpu_index)
        return indices
