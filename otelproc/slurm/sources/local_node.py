"""The controller's description and status of a sidecar's own node, and the schedule of their refresh."""

import random
from collections.abc import Iterable, Mapping
from contextlib import suppress

from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm import gres, hostlist
from otelproc.slurm.clients.job_lookup import JobLookupClient
from otelproc.slurm.model import (
    JobPhase,
    JobRecord,
    JobSourceError,
    NodeStatus,
    SlurmNode,
    UncertainAllocation,
)
from otelproc.slurm.node_registry import NodeRegistry
from otelproc.slurm.rate_limit import RateLimit

_STATUS_PERIOD_NS = 60 * NS_PER_SECOND
_STATUS_TTL_NS = 120 * NS_PER_SECOND
_REQUESTS_PER_STATUS = 2
"""A status query loads the node and the partitions."""
_RATE_LIMIT_SHARE = 0.5
"""The fraction of the rate limit that status queries may use. Job lookups use the remainder."""
_BUSY_STATES = frozenset(("ALLOCATED", "MIXED"))
_NEVER_NS = -(2**62)


def _get_status_period_ns(rate_limit: RateLimit | None) -> int:
    if rate_limit is None:
        return _STATUS_PERIOD_NS
    request_count = _REQUESTS_PER_STATUS * rate_limit.node_count
    period_seconds = request_count / (_RATE_LIMIT_SHARE * rate_limit.requests_per_second)
    return max(_STATUS_PERIOD_NS, int(period_seconds * NS_PER_SECOND))


class LocalNode:
    def __init__(
        self, host: str, node: SlurmNode, rate_limit: RateLimit | None, *, has_full_job_visibility: bool
    ) -> None:
        """`host` is this machine's name.

        In Kubernetes, the name of the Slurm node on it differs and can change.
        """
        self._host = host
        self._description = node
        self._period_ns = _get_status_period_ns(rate_limit)
        self._due_ns = _NEVER_NS
        self._searched_ns = _NEVER_NS
        self.status_ns = _NEVER_NS
        self.status = NodeStatus()
        self.has_full_job_visibility = has_full_job_visibility
        """Whether the local scan finds every job, so that a free GPU needs no confirmation."""

    @property
    def name(self) -> str:
        return self._description.name

    def get_statuses(self) -> Mapping[SlurmNode, NodeStatus] | None:
        return {self._description: self.status} if self.status_ns > _NEVER_NS else None

    def parse_gpus(self, detail: str) -> gres.GpuShares | None:
        return gres.parse_gpu_shares(detail, gres.parse_node_gres(self._description.gres))

    def is_status_due(self, now_ns: int) -> bool:
        return not 0 < self._due_ns - now_ns <= 2 * self._period_ns

    async def fetch_status(self, controller: JobLookupClient, now_ns: int) -> None:
        # Jitter spreads the queries of sidecars that started at the same time.
        jitter = 1 if self._period_ns == _STATUS_PERIOD_NS else random.uniform(0.5, 1.5)
        self._due_ns = now_ns + _STATUS_PERIOD_NS  # This is the retry time if the query fails.
        try:
            description, status = await controller.fetch_node(self.name)
        except JobSourceError:
            if not await self._find_node_on_host(controller, now_ns):
                raise
        else:
            if self.name == self._host or self._is_on_host(description):
                self._description = description
                self.status = status
                self.status_ns = now_ns
            elif not await self._find_node_on_host(controller, now_ns):
                raise JobSourceError(
                    f"node {self.name} no longer runs on host {self._host}, and no other node does"
                )
        self._due_ns = now_ns + int(jitter * self._period_ns)

    async def confirm_name(self, controller: JobLookupClient, job: JobRecord, now_ns: int) -> None:
        """Search for this host's node again if the running `job` does not list the current node.

        The job was found on this host, so a mismatch means that another pod runs here now.
        """
        may_be_renamed = self.name != self._host or self.status_ns == _NEVER_NS
        if may_be_renamed and job.phase is JobPhase.ALLOCATED:
            with suppress(hostlist.HostlistError):
                if self.name not in hostlist.expand_hosts(job.nodes):
                    await self._find_node_on_host(controller, now_ns)

    def _is_on_host(self, node: SlurmNode) -> bool:
        registry = NodeRegistry({})
        registry.add_node(node)
        return registry.find_node_name(self._host) is not None

    async def _find_node_on_host(self, controller: JobLookupClient, now_ns: int) -> bool:
        """Find the node on this host in the list of all nodes. Return whether there is exactly one."""
        if abs(now_ns - self._searched_ns) < self._period_ns and self.status_ns < self._searched_ns:
            return False
        statuses = await controller.fetch_nodes()
        self._searched_ns = now_ns
        registry = NodeRegistry({})
        registry.replace_nodes(statuses)
        name = registry.find_node_name(self._host)
        if name is None:
            return False
        self._description = registry.nodes[name]
        self.status = statuses[self._description]
        self.status_ns = now_ns
        return True

    def find_unconfirmed_gpus(self, jobs: Iterable[JobRecord], now_ns: int) -> list[UncertainAllocation]:
        """Return the GPUs outside `jobs` that the controller has not confirmed to be free.

        Without PrologFlags=Contain, the local scan cannot find an allocation that has no step.
        """
        if self.has_full_job_visibility:
            return []
        running_jobs = [job for job in jobs if job.phase is JobPhase.ALLOCATED]
        gpus_in_use = self.parse_gpus(self.status.gres_used)
        has_gres = bool(gres.parse_node_gres(self._description.gres).gpu_types)
        has_invisible_job = not (has_gres or running_jobs) and bool(self.status.states & _BUSY_STATES)
        if now_ns - self.status_ns > _STATUS_TTL_NS or gpus_in_use is None or has_invisible_job:
            return [UncertainAllocation(self.name, None, "not_confirmed_free")]
        other_gpus = gpus_in_use.keys() - {gpu for job in running_jobs for gpu in job.gpu_shares or ()}
        if not other_gpus:
            return []
        return [UncertainAllocation(self.name, dict.fromkeys(sorted(other_gpus), 1.0), "not_confirmed_free")]
