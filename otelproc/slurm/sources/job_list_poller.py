"""Poll the cluster's jobs incrementally, because each job is 6 to 8 kB of JSON.

The full list is fetched at least once a minute, and whenever an incremental update is inconclusive.
"""

import asyncio
import io
import re
from collections.abc import Iterable, Mapping, Set
from itertools import batched
from typing import Protocol

import msgspec

from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm import gres, json_parser
from otelproc.slurm.clients.slurmrestd import SlurmrestdClient
from otelproc.slurm.gres import get_gres_by_host
from otelproc.slurm.json_chunks import run_steps_cooperatively
from otelproc.slurm.json_parser import JobList, JobListParser
from otelproc.slurm.model import JobPhase, JobRecord, JobSourceError, expand_nodes
from otelproc.slurm.rate_limit import RateLimit, TokenBucket
from otelproc.slurm.user_names import resolve_user_names
from otelproc.transport.http_client import BufferFactory

_FULL_LIST_PERIOD_NS = 60 * NS_PER_SECOND
_MIN_INCREMENTAL_JOB_COUNT = 1000
"""A shorter list is cheap enough to fetch in full, which reveals a shrunk job immediately."""
_MAX_LOOKUPS_PER_POLL = 500
_RECORDS_PER_LOOKUP = 10
"""Looking up one job costs about as much as this many records of a list."""
_RESERVED_REQUESTS = 8
"""The number of rate limit tokens that are reserved for the job and node lists."""
_JOBS_PER_YIELD = 2000
_MAX_CLOCK_SKEW_SECONDS = 10
_APIS_WITH_NOT_MODIFIED = range(36, 39)
_FIRST_API_WITH_JOB_STATES = 40

type _StatesById = Mapping[str, tuple[str, ...]]


class SlurmTransport(Protocol):
    @property
    def api_version(self) -> int:
        """slurmrestd's API version, or 0 for the other transports."""

    async def fetch_json(self, path: str, /) -> bytes:
        """Return Slurm's JSON for `path`, or b"" if it is not modified. Raise JobSourceError on failure."""

    async def close(self) -> None: ...


class _JobState(msgspec.Struct, gc=False):
    job_id: str
    """The raw job id, optionally followed by an array task id or a heterogeneous job offset."""
    state: tuple[str, ...]


class _JobStatesReply(msgspec.Struct):
    jobs: list[_JobState]
    errors: list[msgspec.Raw] = []


async def _parse_job_list(parser: JobListParser, body: bytes) -> JobList:
    job_list = await run_steps_cooperatively(parser.parse_in_steps(body))
    await resolve_user_names(job_list.jobs)
    return job_list


def _get_whole_gpus(job: JobRecord) -> set[tuple[str, int]]:
    """Return the host and GRES index of each GPU that is allocated to `job` without sharing."""
    if job.phase is not JobPhase.ALLOCATED:
        return set()
    gres_by_host = get_gres_by_host(job, expand_nodes(job.nodes)) or {}
    return {
        (host, gres_index)
        for host, entry in gres_by_host.items()
        if "shard" not in entry and "mps" not in entry
        for gres_index in gres.parse_gpu_shares(entry, gres.NodeGres()) or ()
    }


class JobListPoller:
    def __init__(self, transport: SlurmTransport, rate_limit: RateLimit | None = None) -> None:
        self._transport = transport
        self._token_bucket = TokenBucket(rate_limit) if rate_limit else None
        self.is_full_list = False
        """Whether the last result was a full list from Slurm, or was confirmed to be unmodified."""
        self._parser = JobListParser()
        self._full_list_ns = 0
        self._job_list = JobList([], [], "")
        self._states: _StatesById = {}
        # These two indexes are built when the first incremental update after a full list needs them.
        self._jobs_by_id: dict[int, JobRecord] = {}
        self._job_ids_by_host: dict[str, list[int]] = {}
        """The jobs that have had an allocation on each host since the last full list."""

    def enable_resource_requests(self) -> None:
        self._parser = JobListParser(include_resource_requests=True)

    async def fetch_json(self, path: str, create_buffer: BufferFactory = io.BytesIO) -> bytes:
        """Only slurmrestd's client uses `create_buffer`, because the others receive a reply at once."""
        if self._token_bucket:  # slurmrestd also loads the partitions for a node list.
            self._token_bucket.record_requests(2 if path == "nodes" else 1)
        if isinstance(self._transport, SlurmrestdClient):
            return await self._transport.fetch_json(path, create_buffer)
        return await self._transport.fetch_json(path)

    def _get_lookup_limit(self, now_ns: int) -> float:
        limit = min(_MAX_LOOKUPS_PER_POLL, len(self._job_list.jobs) / _RECORDS_PER_LOOKUP)
        if not self._token_bucket:
            return limit
        available_tokens = self._token_bucket.get_available_tokens(now_ns / NS_PER_SECOND)
        return min(limit, available_tokens - _RESERVED_REQUESTS)

    async def fetch_jobs(self, now_ns: int, force_full: bool = False) -> JobList:
        api_version = self._transport.api_version
        is_long = len(self._job_list.jobs) >= _MIN_INCREMENTAL_JOB_COUNT
        is_recent = 0 <= now_ns - self._full_list_ns < _FULL_LIST_PERIOD_NS
        can_reuse_list = is_long and is_recent and not self._job_list.parse_errors and not force_full
        previous_states = self._states
        self._states = {}  # If this poll fails, the next one must fetch the full list.
        # The states are fetched first, so that the next poll detects changes made during this one.
        states: _StatesById = {}
        if is_long and api_version >= _FIRST_API_WITH_JOB_STATES:
            states = await self._fetch_states()
        lookup_limit = self._get_lookup_limit(now_ns)
        is_updated = False
        if can_reuse_list and previous_states and states:
            is_updated = await self._update_changed_jobs(previous_states, states, lookup_limit)
        self.is_full_list = not is_updated
        if self.is_full_list:
            is_conditional = can_reuse_list and api_version in _APIS_WITH_NOT_MODIFIED
            await self._fetch_full_list(now_ns, is_conditional)
        self._states = states
        return self._job_list

    async def _fetch_full_list(self, now_ns: int, is_conditional: bool) -> None:
        """If `is_conditional`, keep the current list when Slurm reports that it is not modified."""
        path = "jobs"
        if is_conditional:
            path += f"?update_time={self._full_list_ns // NS_PER_SECOND - _MAX_CLOCK_SKEW_SECONDS}"
        body = await self.fetch_json(path, self._parser.create_buffer)
        if is_conditional and not body:
            return
        self._job_list = await _parse_job_list(self._parser, body)
        self._full_list_ns = now_ns
        self._jobs_by_id = {}
        self._job_ids_by_host = {}

    async def _fetch_states(self) -> _StatesById:
        """Return an empty mapping if the request fails."""
        try:
            reply = msgspec.json.decode(await self.fetch_json("jobs/state/"), type=_JobStatesReply)
        except JobSourceError, msgspec.DecodeError:
            return {}
        if reply.errors:
            return {}
        # Equal states share one tuple, because the result is retained until the next poll.
        intern_state = dict[tuple[str, ...], tuple[str, ...]]().setdefault
        return {job.job_id: intern_state(job.state, job.state) for job in reply.jobs}

    async def _update_changed_jobs(
        self, previous_states: _StatesById, states: _StatesById, lookup_limit: float
    ) -> bool:
        """Update the list with the jobs whose state changed. Return False if a full list is required."""
        changed_names = [name for name, state in states.items() if previous_states.get(name) != state]
        purged_names = [name for name in previous_states if name not in states]
        if not (changed_names or purged_names):
            return True
        if len(changed_names) > max(0, lookup_limit):
            return False
        try:
            if not self._jobs_by_id:
                await self._build_indexes()
            if not self._remove_purged_jobs(map(_parse_job_id, purged_names)):
                return False
            changed_ids = set(map(_parse_job_id, changed_names))
            changed_jobs = await self._fetch_jobs_by_id(changed_ids)
            if changed_jobs is None:
                return False
            self._jobs_by_id |= changed_jobs
            self._index_hosts(changed_jobs.values())
            if self._has_gpu_conflict(changed_jobs.values()):
                return False
        except JobSourceError, ValueError:
            return False
        self._job_list = self._job_list._replace(jobs=list(self._jobs_by_id.values()))
        return True

    def _remove_purged_jobs(self, job_ids: Iterable[int]) -> bool:
        """Remove jobs that Slurm no longer lists. Return False if one of them still had an allocation."""
        for job_id in job_ids:
            job = self._jobs_by_id.pop(job_id, None)
            if job and job.phase in (JobPhase.ALLOCATED, JobPhase.COMPLETING):
                return False
        return True

    async def _fetch_jobs_by_id(self, job_ids: Set[int]) -> dict[int, JobRecord] | None:
        """Return None if one of `job_ids` cannot be looked up. One response can contain several jobs."""
        if max(job_ids, default=0) > json_parser.MAX_LOOKUP_JOB_ID:
            return None
        jobs: dict[int, JobRecord] = {}
        parser = JobListParser(self._parser.includes_resource_requests)
        for job_id in sorted(job_ids, reverse=True):
            if job_id in jobs:
                continue
            body = await self.fetch_json(f"job/{job_id}")
            job_list = await _parse_job_list(parser, body)
            jobs |= {job.run.job_id: job for job in job_list.jobs}
            if job_list.parse_errors or job_id not in jobs:
                return None
        return jobs

    async def _build_indexes(self) -> None:
        self._jobs_by_id = {job.run.job_id: job for job in self._job_list.jobs}
        for jobs in batched(self._job_list.jobs, _JOBS_PER_YIELD, strict=False):
            self._index_hosts(jobs)
            await asyncio.sleep(0)

    def _index_hosts(self, jobs: Iterable[JobRecord]) -> None:
        for job in jobs:
            if job.phase is JobPhase.ALLOCATED:
                for host in expand_nodes(job.nodes):
                    self._job_ids_by_host.setdefault(host, []).append(job.run.job_id)

    def _has_gpu_conflict(self, changed_jobs: Iterable[JobRecord]) -> bool:
        """Return whether another running job is listed with a GPU of one of `changed_jobs`.

        Such a conflict means that the other job has shrunk or moved, which does not change its state.
        """
        owner_ids_by_gpu = {gpu: job.run.job_id for job in changed_jobs for gpu in _get_whole_gpus(job)}
        colocated_ids = {job_id for host, _ in owner_ids_by_gpu for job_id in self._job_ids_by_host[host]}
        return any(
            owner_ids_by_gpu.get(gpu, job_id) != job_id
            for job_id in colocated_ids
            if (job := self._jobs_by_id.get(job_id))
            for gpu in _get_whole_gpus(job)
        )


def _parse_job_id(name: str) -> int:
    """Return the raw job id at the start of an id in the list of job states."""
    return int(re.split(r"\D", name)[0])
