"""The job source of a sidecar: a local scan finds the jobs, and the controller is queried once for each.

A poll waits for the controller for at most one second, so cached jobs stay attributed while it is down.
A GPU is reported as free only after the controller confirms that it is not allocated, unless the scan
is known to find every job.
"""

import asyncio
import time
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass

import msgspec
from cachetools import LRUCache

from otelproc.runtime.logs import log
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm import hostlist
from otelproc.slurm.clients.job_lookup import JobLookupClient
from otelproc.slurm.gres import GpuShares, get_gres_by_host
from otelproc.slurm.model import (
    JOB_ATTRIBUTES,
    OPEN_ENDED,
    JobAttributes,
    JobPhase,
    JobRecord,
    JobRun,
    JobSourceError,
    PollResult,
    UncertainAllocation,
)
from otelproc.slurm.sources.job_files import JobObservation, merge_observations
from otelproc.slurm.sources.local_node import LocalNode

_CONTROLLER_TIMEOUT_SECONDS = 1.0
_REQUERY_PERIOD_NS = 30 * NS_PER_SECOND
_RESIZE_TOLERANCE_NS = 2 * NS_PER_SECOND
_MAX_POLL_GAP_NS = 30 * NS_PER_SECOND
_NEVER_NS = -(2**62)
_MAX_TRACKED_JOBS = 4096
_MAX_ATTRIBUTE_LENGTH = 128
_NODE_QUERY_KEY = ""
"""The key of the node status query among the pending queries, whose other keys are job names."""


@dataclass
class _TrackedJob:
    run_marker: object = None
    record: JobRecord | None = None
    """The controller's record, restricted to this node."""
    run: JobRun | None = None
    queried_ns: int = _NEVER_NS
    last_seen_ns: int = 0
    is_outdated: bool = False

    def is_other_run(self, observation: JobObservation) -> bool:
        return bool(self.run_marker and observation.run_marker and self.run_marker != observation.run_marker)

    def build_ended_record(self) -> JobRecord | None:
        """Return the controller's record if it shows that the job's allocation has ended."""
        record = self.record
        if record is None or record.phase is JobPhase.ALLOCATED:
            return None
        is_same_run = (
            self.run and record.run.start <= self.run.start and record.run.restart <= self.run.restart
        )
        return msgspec.structs.replace(record, run=self.run) if is_same_run else record

    def update_run(self, name: str, observation: JobObservation) -> None:
        """Take the run from the controller's record or, failing that, from the job's files."""
        record = self.record
        if (
            record
            and record.phase is not JobPhase.PENDING
            and record.run.start * NS_PER_SECOND <= (observation.start_ns or OPEN_ENDED)
        ):
            if self.run is None or record.run.start > self.run.start:
                self.run = record.run
        elif self.run is None and observation.gpu_indices is not None:
            self.run = _build_run_from_files(name, observation)


class LocalJobSource:
    """A job's `name` in this class is its id or its SLUID, as the scan reports it."""

    clock_check_period_ns = 6 * 3600 * NS_PER_SECOND

    def __init__(
        self,
        node: LocalNode,
        scan_jobs: Callable[[], Awaitable[Mapping[str, JobObservation]]],
        controller: JobLookupClient | None,
        running_jobs: Iterable[tuple[JobRun, Mapping[int, float]]],
        job_ids: MutableMapping[str, str],
        clock: Callable[[], int] = time.time_ns,
    ) -> None:
        """`job_ids` maps the SLUIDs in cgroup names to job ids. It must persist across restarts."""
        self._node = node
        self._scan_jobs = scan_jobs
        self._controller = controller
        self._job_ids = job_ids
        self._clock = clock
        self._last_scan_ns = _NEVER_NS
        self._pending_queries: dict[str, asyncio.Task[None]] = {}
        self._tracked_jobs: LRUCache[str, _TrackedJob] = LRUCache(_MAX_TRACKED_JOBS)
        self.failure: str | None = None
        """The error message of the last controller query, or None if it succeeded."""
        for run, gpu_shares in running_jobs:
            record = JobRecord(
                run=run, phase=JobPhase.ALLOCATED, nodes=node.name, gres_detail=(), gpu_shares=gpu_shares
            )
            self._tracked_jobs[run.attributes.job_id] = _TrackedJob(record=record, run=run)

    @property
    def local_node(self) -> str:
        return self._node.name

    def get_job_ids(self) -> dict[str, str]:
        """Return the job id for each SLUID that names a cgroup."""
        return dict(self._job_ids)

    def request_job_refresh(self) -> None:
        """Query each job again at the next poll that is at least 30 s after its last query."""
        for tracked_job in self._tracked_jobs.values():
            tracked_job.is_outdated = True

    async def close(self) -> None:
        for query in self._pending_queries.values():
            query.cancel()
        if self._controller:
            await self._controller.close()

    async def fetch_time(self) -> int:
        """Return the controller's time in seconds since the epoch, or this host's without a controller."""
        if not self._controller:
            return time.time_ns() // NS_PER_SECOND  # The prolog's timestamps come from this host's clock.
        timeout_seconds = 2 * _CONTROLLER_TIMEOUT_SECONDS
        try:
            return await asyncio.wait_for(self._controller.fetch_time(self._node.name), timeout_seconds)
        except TimeoutError:
            raise JobSourceError(
                f"the request for the controller's time timed out after {timeout_seconds:g} s"
            ) from None

    async def poll_jobs(self) -> PollResult:
        start_ns = self._clock()
        scanned_jobs = await self._scan_jobs()
        observations = self._resolve_sluids(scanned_jobs)
        removed_jobs = {
            name: self._tracked_jobs.pop(name) for name in self._tracked_jobs.keys() - observations.keys()
        }
        has_new_jobs = bool(observations.keys() - self._tracked_jobs.keys())
        self._track_jobs(observations, start_ns)
        due_jobs = {
            name: self._tracked_jobs[name]
            for name, observation in observations.items()
            if self._is_query_due(name, observation, start_ns, has_new_jobs)
        }
        await self._query_controller(due_jobs | removed_jobs, start_ns)
        observations = self._resolve_sluids(scanned_jobs)  # The queries may have resolved more SLUIDs.

        jobs = [
            record
            for name, tracked_job in removed_jobs.items()
            if name not in observations and (record := tracked_job.build_ended_record())
        ]
        job_counts_by_gpu = Counter(
            gres_index
            for observation in observations.values()
            if not observation.end_ns
            for gres_index in observation.gpu_indices or ()
        )
        records = [
            self._build_record(name, observation, job_counts_by_gpu)
            for name, observation in observations.items()
        ]
        jobs += _remove_superseded_jobs([record for record in records if record])

        uncertain_allocations = []
        if None in records:
            uncertain_allocations.append(UncertainAllocation(self.local_node, None, "job_not_placed"))
        if start_ns - self._last_scan_ns > _MAX_POLL_GAP_NS:
            uncertain_allocations.append(UncertainAllocation(self.local_node, None, "gap_between_polls"))
        self._last_scan_ns = start_ns
        uncertain_allocations += self._node.find_unconfirmed_gpus(jobs, start_ns)
        return PollResult(
            start_ns=start_ns,
            end_ns=self._clock(),
            jobs=jobs,
            node_statuses=self._node.get_statuses(),
            uncertain_allocations=uncertain_allocations,
        )

    def _resolve_sluids(self, scanned_jobs: Mapping[str, JobObservation]) -> dict[str, JobObservation]:
        """Replace each SLUID whose job id is known by that id, in the result and in the tracked jobs.

        From 26.05 a job's cgroup is named after its SLUID, while the prolog's record has its id.
        """
        for sluid in self._job_ids.keys() - scanned_jobs.keys():
            del self._job_ids[sluid]
        observations = {
            name: observation for name, observation in scanned_jobs.items() if name not in self._job_ids
        }
        for sluid, job_id in self._job_ids.items():
            hook_record = observations.get(job_id)
            cgroup = scanned_jobs[sluid]
            observations[job_id] = merge_observations(hook_record, cgroup) if hook_record else cgroup
            if tracked_job := self._tracked_jobs.pop(sluid, None):
                # If there is a prolog record, the job's state continues under that record's run marker.
                existing_job = self._tracked_jobs.get(job_id)
                self._tracked_jobs[job_id] = existing_job if existing_job and hook_record else tracked_job
        return observations

    def _track_jobs(self, observations: Mapping[str, JobObservation], now_ns: int) -> None:
        for name, observation in observations.items():
            tracked_job = self._tracked_jobs.get(name)
            if tracked_job is None or tracked_job.is_other_run(observation):
                tracked_job = self._tracked_jobs[name] = _TrackedJob()
            tracked_job.run_marker = observation.run_marker
            tracked_job.last_seen_ns = now_ns
            self._node.has_full_job_visibility |= observation.has_extern_step

    def _is_query_due(self, name: str, observation: JobObservation, now_ns: int, has_new_jobs: bool) -> bool:
        tracked_job = self._tracked_jobs[name]
        record = tracked_job.record
        has_period_elapsed = now_ns - tracked_job.queried_ns >= _REQUERY_PERIOD_NS
        if tracked_job.queried_ns == _NEVER_NS or record is None:
            return has_period_elapsed
        if record.phase is not JobPhase.ALLOCATED:
            return False
        if record.is_paused or tracked_job.is_outdated:
            return has_period_elapsed
        if not (observation.has_processes or observation.prolog_fields):
            # Only a query can reveal that a mapping file is stale.
            return has_period_elapsed or has_new_jobs
        allocated_gpus = self._node.parse_gpus(self._node.status.gres_used)
        is_status_newer = self._node.status_ns > tracked_job.queried_ns
        if is_status_newer and allocated_gpus is not None:
            released_gpus = (record.gpu_shares or {}).keys() - allocated_gpus.keys()
            if released_gpus:
                return True
        return has_new_jobs and not observation.has_processes and not observation.end_ns

    async def _query_controller(self, jobs: Mapping[str, _TrackedJob], now_ns: int) -> None:
        """Start the queries that are not pending yet. Those that time out continue in the background."""
        controller = self._controller
        if not controller:
            return
        self._pending_queries = {key: task for key, task in self._pending_queries.items() if not task.done()}
        new_queries = {}
        if self._node.is_status_due(now_ns) and _NODE_QUERY_KEY not in self._pending_queries:
            query = self._node.fetch_status(controller, now_ns)
            new_queries[_NODE_QUERY_KEY] = asyncio.create_task(self._run_query(query))
        for name, tracked_job in jobs.items():
            if name not in self._pending_queries and name.isalnum():
                query = self._query_job(controller, name, tracked_job, now_ns)
                new_queries[name] = asyncio.create_task(self._run_query(query))
        self._pending_queries |= new_queries
        if new_queries:
            await asyncio.wait(new_queries.values(), timeout=_CONTROLLER_TIMEOUT_SECONDS)

    async def _query_job(
        self, controller: JobLookupClient, name: str, tracked_job: _TrackedJob, now_ns: int
    ) -> None:
        tracked_job.queried_ns = now_ns
        tracked_job.is_outdated = False
        job = await controller.fetch_job(name)
        if not name.isdecimal():
            self._job_ids[name] = job.run.attributes.job_id
        await self._node.confirm_name(controller, job, now_ns)
        tracked_job.record = self._restrict_to_node(job, tracked_job)

    async def _run_query(self, query: Awaitable[None]) -> None:
        try:
            await query
            self.failure = None
        except JobSourceError as error:
            self.failure = str(error)
            log.warning("a controller query failed; cached jobs stay attributed", error=self.failure)

    def _restrict_to_node(self, job: JobRecord, tracked_job: _TrackedJob) -> JobRecord:
        try:
            hosts = hostlist.expand_hosts(job.nodes)
        except hostlist.HostlistError as error:
            raise JobSourceError(str(error)) from None
        if self.local_node not in hosts:
            return _build_released_record(job, tracked_job.last_seen_ns)
        gres_by_host = get_gres_by_host(job, hosts)
        previous = tracked_job.record
        gpu_shares = None
        # A shrink does not change the GPUs on the remaining nodes.
        if gres_by_host is None and job.gres_detail and previous and previous.run.start == job.run.start:
            gpu_shares = previous.gpu_shares
        return msgspec.structs.replace(
            job,
            nodes=self.local_node,
            gres_detail=(gres_by_host[self.local_node],) if gres_by_host else (),
            has_gpus=job.has_gpus or bool(job.gres_detail),
            gpu_shares=gpu_shares,
        )

    def _build_record(
        self, name: str, observation: JobObservation, job_counts_by_gpu: Mapping[int, int]
    ) -> JobRecord | None:
        """Combine `observation` with the controller's record. Return None if the two are insufficient."""
        tracked_job = self._tracked_jobs[name]
        record = tracked_job.record
        if record and record.phase is not JobPhase.ALLOCATED and not observation.end_ns:
            return tracked_job.build_ended_record()
        tracked_job.update_run(name, observation)
        run = tracked_job.run
        if run is None:
            return None
        if record and record.gres_detail:
            record = msgspec.structs.replace(record, gpu_shares=self._node.parse_gpus(record.gres_detail[0]))
            tracked_job.record = record
        if observation.gpu_indices is None:
            if record is None:
                return None
            return msgspec.structs.replace(
                record,
                run=run,
                has_gpus=record.has_gpus and not record.gres_detail,
                is_paused=record.is_paused or observation.is_stopped,
            )
        gpu_shares: GpuShares | None = record.gpu_shares if record else None
        if not gpu_shares or gpu_shares.keys() != set(observation.gpu_indices):
            gpu_shares = {index: 1 / max(1, job_counts_by_gpu[index]) for index in observation.gpu_indices}
        job = JobRecord(
            run=run,
            phase=JobPhase.ENDED if observation.end_ns else JobPhase.ALLOCATED,
            nodes=self.local_node,
            gres_detail=(),
            is_paused=observation.is_stopped or bool(record and record.is_paused),
            gpu_shares=gpu_shares,
            # The prolog runs shortly after the start, and always after the previous job's epilog.
            observed_start_ns=min(observation.start_ns, (run.start + 1) * NS_PER_SECOND),
            observed_end_ns=observation.end_ns,
        )
        if record:
            job.cpus_per_node = record.cpus_per_node
            job.is_exclusive = record.is_exclusive
            job.het_job_id = record.het_job_id
        return job


def _build_released_record(job: JobRecord, last_seen_ns: int) -> JobRecord:
    """Convert the record of a job that no longer lists this node, because it shrank, moved or is ending."""
    was_seen_since_resize = last_seen_ns > job.resize_seconds * NS_PER_SECOND + _RESIZE_TOLERANCE_NS
    # While a job is completing, `nodes` lists only the nodes whose epilog is still running.
    has_finished_here = job.phase is JobPhase.COMPLETING and (was_seen_since_resize or not last_seen_ns)
    end_seconds = job.end_seconds if has_finished_here else (job.resize_seconds or job.end_seconds)
    phase = JobPhase.PENDING if job.phase is JobPhase.ALLOCATED else job.phase
    return msgspec.structs.replace(job, phase=phase, nodes="", gres_detail=(), end_seconds=end_seconds)


def _build_run_from_files(name: str, observation: JobObservation) -> JobRun:
    """Build a run without the controller. The job ids of PBS and LSF are not always numeric."""
    fields = {**observation.prolog_fields, "job_id": name}
    is_slurm_id = name.isdigit() and len(name) < 10
    restart = fields.get("restart", "")
    return JobRun(
        cluster=fields.get("cluster", ""),
        job_id=int(name) if is_slurm_id else 2**32 + zlib.crc32(name.encode()),
        start=observation.start_ns // NS_PER_SECOND,
        restart=int(restart[:6]) if restart.isdigit() else 0,
        attributes=JobAttributes(
            **{key: fields.get(key, "")[:_MAX_ATTRIBUTE_LENGTH] for key in JOB_ATTRIBUTES}
        ),
    )


def _get_whole_gpus(job: JobRecord) -> set[int]:
    if job.phase is not JobPhase.ALLOCATED:
        return set()
    return {gres_index for gres_index, share in (job.gpu_shares or {}).items() if share == 1}


def _remove_superseded_jobs(jobs: list[JobRecord]) -> list[JobRecord]:
    """Slurm allocates a whole GPU to one job at a time, so the older of two jobs that have it has ended."""

    def is_superseded(job: JobRecord) -> bool:
        gpus = _get_whole_gpus(job)
        return any(other.run.start > job.run.start and gpus & _get_whole_gpus(other) for other in jobs)

    return [job for job in jobs if not is_superseded(job)]
