"""The state of one Slurm cluster, updated by polling. Samples never trigger a request to Slurm."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Protocol

from msgspec.structs import replace

from otelproc.attribution.allocation_index import AllocationIndex
from otelproc.attribution.clock_sync import ClockSynchronizer
from otelproc.attribution.tracker import AllocationTracker
from otelproc.runtime.clock import Clock
from otelproc.runtime.logs import log
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.model import (
    HetJob,
    JobPhase,
    JobRecord,
    JobSourceError,
    NodeStatus,
    PollResult,
    SlurmNode,
)
from otelproc.slurm.node_registry import NodeRegistry

_OVERDUE_SECONDS = 5


class JobSource(Protocol):
    @property
    def local_node(self) -> str | None:
        """The node name of this host, for a source that observes only this host; otherwise None."""

    @property
    def failure(self) -> str | None:
        """A description of a problem that does not make polls fail, or None."""

    @property
    def clock_check_period_ns(self) -> int: ...

    async def poll_jobs(self) -> PollResult: ...

    async def fetch_time(self) -> int:
        """Return the controller's time in seconds."""

    async def close(self) -> None: ...


def _describe_failure(message: str) -> str:
    """Add a remedy to `message`. Slurm 22.05 reports an unreachable controller as an unspecified error."""
    if re.search("Unspecified error|Unable to contact slurm controller", message):
        return f"slurmctld does not respond; check it with `scontrol ping` ({message})"
    return message


class ClusterPoller:
    def __init__(
        self,
        source: JobSource,
        allocation_index: AllocationIndex,
        node_registry: NodeRegistry,
        min_job_age_seconds: float,
        clock: Clock | None = None,
    ) -> None:
        """If `clock` is given, it is synchronized with this cluster's controller."""
        self.source = source
        self.allocation_index = allocation_index
        self.node_registry = node_registry
        self.poll_counts: Counter[str] = Counter(ok=0, failed=0)
        self.unreadable_job_count = 0
        self.failure: str | None = "Slurm has not been polled yet"
        self.poll_period_seconds = 0.0
        """Time from the start of the last successful poll to the start of the next."""
        self.jobs_with_requests: Sequence[JobRecord] = ()
        """The jobs of the last poll that have a `resource_request`."""
        self.node_statuses: dict[str, NodeStatus] = {}
        self.removed_node_retention_ns = 0
        """The minimum time for which a node that Slurm no longer lists stays in `node_registry`."""
        self._removal_times_ns: dict[str, int] = {}
        self.suspended_runs: set[tuple[str, int]] = set()
        """The job ID and start time of each run that was suspended at the last poll."""
        self.het_jobs: dict[str, HetJob] = {}
        """The heterogeneous jobs, by the job ID of each running component."""
        self.reported_cluster = ""
        """Slurm's name for the cluster, which can differ from the configured one."""
        self.listeners: list[Callable[[PollResult], None]] = []
        """Callbacks that receive each poll after it has been applied."""
        self._synchronizer = clock and ClockSynchronizer(
            clock, source.fetch_time, source.clock_check_period_ns
        )
        min_job_age_ns = int(min_job_age_seconds * NS_PER_SECOND)
        self.tracker = AllocationTracker(allocation_index, node_registry, min_job_age_ns)
        self._poll_lock = asyncio.Lock()
        self._poll_start_seconds: float | None = None

    def get_outage_reason(self) -> str | None:
        """Slurm's clients retry for a long time, so an overdue poll is an outage even before it fails."""
        if self.failure:
            return self.failure
        if self._poll_start_seconds is not None:
            elapsed_seconds = time.monotonic() - self._poll_start_seconds
            if elapsed_seconds > max(_OVERDUE_SECONDS, self.poll_period_seconds):
                return f"Slurm has not responded for {elapsed_seconds:.0f} s"
        return None

    def apply_poll(self, poll: PollResult) -> None:
        if poll.node_statuses is not None:
            self._update_nodes(poll.node_statuses, poll.start_ns)
        self._update_cluster_name(poll)
        self.tracker.apply_poll(poll)
        self.jobs_with_requests = [job for job in poll.jobs if job.resource_request]
        self.suspended_runs = {
            (job.run.attributes.job_id, job.run.start) for job in poll.jobs if job.is_paused
        }
        self.het_jobs = self._build_het_jobs(poll.jobs)
        self.unreadable_job_count += poll.unreadable_job_count
        for listener in self.listeners:
            listener(poll)

    def _update_nodes(self, statuses: Mapping[SlurmNode, NodeStatus], poll_start_ns: int) -> None:
        self.node_statuses = {node.name: status for node, status in statuses.items()}
        # Slurm stops listing a terminated cloud node, but its last samples may still be in transit.
        self._removal_times_ns = {
            name: self._removal_times_ns.get(name, poll_start_ns)
            for name in self.node_registry.nodes
            if name not in self.node_statuses
        }
        recently_removed_nodes = [
            self.node_registry.nodes[name]._replace(hostname="", address="", machine_name="")
            for name, removal_ns in self._removal_times_ns.items()
            if 0 <= poll_start_ns - removal_ns < self.removed_node_retention_ns
            or self.allocation_index.get_intervals(name)
        ]
        self.node_registry.record_moves(statuses, poll_start_ns)
        self.node_registry.replace_nodes([*statuses, *recently_removed_nodes])

    def _update_cluster_name(self, poll: PollResult) -> None:
        """Record the name that Slurm reports. A configured name replaces it in the jobs of `poll`."""
        reported_name = poll.cluster or next((job.run.cluster for job in poll.jobs), "")
        # A record that the parser has reused from an earlier poll already has the configured name.
        if reported_name and not (self.reported_cluster and reported_name == self.node_registry.cluster):
            self.reported_cluster = reported_name
        self.node_registry.set_default_cluster(reported_name)
        if self.node_registry.has_configured_cluster:
            for job in poll.jobs:
                if job.run.cluster != self.node_registry.cluster:
                    job.run = replace(job.run, cluster=self.node_registry.cluster)

    def _build_het_jobs(self, jobs: Sequence[JobRecord]) -> dict[str, HetJob]:
        components = [job for job in jobs if job.het_job_id and job.phase is JobPhase.ALLOCATED]
        gpu_component_counts = Counter(
            job.het_job_id for job in components if job.gres_detail or job.has_gpus
        )
        return {
            job.run.attributes.job_id: HetJob(
                str(job.het_job_id), 0 if self.source.local_node else gpu_component_counts[job.het_job_id]
            )
            for job in components
        }

    async def run_poll(self) -> None:
        async with self._poll_lock:
            try:
                poll = await self.source.poll_jobs()
                if self._synchronizer and await self._synchronizer.synchronize_if_due():
                    poll = await self.source.poll_jobs()
                self.apply_poll(poll)
            except JobSourceError as error:
                self.poll_counts["failed"] += 1
                self.failure = _describe_failure(str(error))
                log.warning(
                    "cannot get jobs from Slurm; samples are held until max_wait, then exported as unknown",
                    error=self.failure,
                )
            else:
                if self.failure and self.poll_counts["failed"]:
                    log.info("polling Slurm has recovered")
                self.poll_counts["ok"] += 1
                self.failure = None

    async def run_poll_loop(self, interval_seconds: float, on_poll: Callable[[], Awaitable[None]]) -> None:
        """Poll until canceled. `on_poll` is awaited after every poll, including a failed one."""
        while True:
            start_seconds = time.monotonic()
            self._poll_start_seconds = start_seconds
            await self.run_poll()
            self._poll_start_seconds = None
            duration_seconds = 0 if self.source.local_node else time.monotonic() - start_seconds
            await on_poll()
            if self.failure:
                await asyncio.sleep(interval_seconds)
            else:
                # To limit the load on a slow controller, the pause is at least twice the poll's duration.
                self.poll_period_seconds = max(interval_seconds, 3 * duration_seconds)
                await asyncio.sleep(self.poll_period_seconds - duration_seconds)
