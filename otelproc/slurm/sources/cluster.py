"""Poll a whole cluster through any transport, and verify that Slurm hides none of its jobs."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import chain

from otelproc.runtime.logs import log
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm import json_parser
from otelproc.slurm.clients.controller_time import fetch_controller_time
from otelproc.slurm.json_chunks import run_steps_cooperatively
from otelproc.slurm.json_parser import JobList
from otelproc.slurm.model import JobSourceError, NodeStatus, PollResult, SlurmNode, UncertainAllocation
from otelproc.slurm.rate_limit import RateLimit
from otelproc.slurm.sources.job_list_poller import JobListPoller, SlurmTransport
from otelproc.slurm.sources.node_usage import GresUsageComparison, compare_gres_usage

_MAX_NODE_LIST_AGE_NS = 60 * NS_PER_SECOND
_HIDDEN_JOBS_TTL_NS = 3600 * NS_PER_SECOND
_HIDDEN_JOBS_MESSAGE = (
    "Slurm reports allocated GPUs but not the jobs that hold them; "
    "with PrivateData=jobs, otelproc's user must be a Slurm operator"
)


def _find_uncertain_allocations(job_list: JobList, hidden_nodes: Sequence[str]) -> list[UncertainAllocation]:
    """`hidden_nodes` have allocated GRES that `job_list` does not account for."""
    if job_list.parse_errors:
        _, first_error = job_list.parse_errors[0]
        log.warning("skipped a job whose record cannot be parsed", error=first_error)
        hostlists = {nodes for nodes, _ in job_list.parse_errors}
        return [UncertainAllocation(nodes, None, "job_unreadable") for nodes in hostlists]
    if not hidden_nodes:
        return []
    if not job_list.jobs:
        raise JobSourceError(_HIDDEN_JOBS_MESSAGE)
    log.warning(_HIDDEN_JOBS_MESSAGE, node=hidden_nodes[0])
    return [UncertainAllocation(",".join(hidden_nodes), None, "jobs_hidden")]


async def _compare_lists(
    statuses: Mapping[SlurmNode, NodeStatus], job_list: JobList, start_ns: int
) -> GresUsageComparison:
    """The comparison is the longest step of a poll, so the event loop runs before and after it."""
    await asyncio.sleep(0)
    comparison = compare_gres_usage(statuses, job_list.jobs, start_ns // NS_PER_SECOND)
    await asyncio.sleep(0)
    return comparison


class ClusterJobSource:
    local_node = None
    failure = None
    clock_check_period_ns = 60 * NS_PER_SECOND

    def __init__(
        self,
        transport: SlurmTransport,
        clock: Callable[[], int] = time.time_ns,
        rate_limit: RateLimit | None = None,
    ) -> None:
        self._transport = transport
        self._clock = clock
        self._job_poller = JobListPoller(transport, rate_limit)
        self._nodes_listed_ns = 0
        self._max_node_list_age_ns = _MAX_NODE_LIST_AGE_NS
        self._needs_nodes = True
        """The nodes are listed at every second poll, and at every poll while jobs may be hidden."""
        self._user_count = 0
        self._hidden_jobs_detected_ns = 0
        self._accepted_differences: set[str] = set()
        """The nodes whose GRES usage differed even from a full job list. They do not force another."""

    def enable_cluster_metrics(self, interval_seconds: float) -> None:
        """Also parse the jobs' resource requests, and list the nodes at least every `interval_seconds`."""
        self._max_node_list_age_ns = min(self._max_node_list_age_ns, int(interval_seconds * NS_PER_SECOND))
        self._job_poller.enable_resource_requests()

    async def close(self) -> None:
        await self._transport.close()

    async def fetch_time(self) -> int:
        """Return the controller's time in seconds since the epoch."""
        return await fetch_controller_time(self._transport.fetch_json, "nodes")

    async def _fetch_nodes(self) -> dict[SlurmNode, NodeStatus]:
        body = await self._job_poller.fetch_json("nodes")
        return await run_steps_cooperatively(json_parser.parse_nodes_in_steps(body))

    async def poll_jobs(self) -> PollResult:
        start_ns = self._clock()
        is_node_list_old = abs(start_ns - self._nodes_listed_ns) >= self._max_node_list_age_ns
        should_list_nodes = self._needs_nodes or is_node_list_old
        statuses = None
        node_list_error = None
        if should_list_nodes:
            try:
                statuses = await self._fetch_nodes()
                self._nodes_listed_ns = start_ns
            except JobSourceError as error:
                node_list_error = error
        job_list = await self._job_poller.fetch_jobs(start_ns)
        hidden_nodes: list[str] = []
        if statuses:
            job_list, hidden_nodes = await self._check_job_list(job_list, statuses, start_ns)

        previous_user_count = self._user_count
        self._user_count = len({job.run.attributes.username for job in job_list.jobs})
        had_hidden_jobs = start_ns - self._hidden_jobs_detected_ns < _HIDDEN_JOBS_TTL_NS
        self._needs_nodes = not should_list_nodes or self._user_count < 2 or had_hidden_jobs
        if not should_list_nodes and self._user_count < 2 <= previous_user_count:
            # otelproc's user may have lost its operator role, so poll again with a node list.
            return await self.poll_jobs()

        if node_list_error:
            if not (job_list.jobs or job_list.parse_errors):
                raise JobSourceError(
                    f"the job list is empty, and no node list confirms it: {node_list_error}"
                )
            log.warning(
                "cannot list Slurm's nodes; hosts match by node name only", error=str(node_list_error)
            )
        uncertain_allocations = _find_uncertain_allocations(job_list, hidden_nodes)
        return PollResult(
            start_ns=start_ns,
            end_ns=self._clock(),
            jobs=job_list.jobs,
            node_statuses=statuses,
            uncertain_allocations=uncertain_allocations,
            unreadable_job_count=len(job_list.parse_errors),
            cluster=job_list.cluster,
        )

    async def _check_job_list(
        self, job_list: JobList, statuses: Mapping[SlurmNode, NodeStatus], start_ns: int
    ) -> tuple[JobList, list[str]]:
        """Return an up-to-date job list, and the nodes that have jobs which it does not include."""
        comparison = await _compare_lists(statuses, job_list, start_ns)
        # A shrink or an expedited requeue changes no job's state, so only the node list reveals it.
        has_new_differences = not self._accepted_differences.issuperset(chain(*comparison))
        if has_new_differences and not self._job_poller.is_full_list:
            job_list = await self._job_poller.fetch_jobs(start_ns, force_full=True)
            comparison = await _compare_lists(statuses, job_list, start_ns)
        self._accepted_differences = set(chain(*comparison))
        if comparison.undercounted_nodes:
            self._hidden_jobs_detected_ns = start_ns
        return job_list, comparison.undercounted_nodes
