"""Compare the GRES that nodes report as allocated with the GRES of the listed jobs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from otelproc.slurm import gres, hostlist
from otelproc.slurm.gres import get_gres_by_host
from otelproc.slurm.model import JobPhase, JobRecord, NodeStatus, SlurmNode

_RACE_SECONDS = 2
"""A job that started or ended this shortly before the node list may appear in only one of the two lists."""


class GresUsageComparison(NamedTuple):
    undercounted_nodes: list[str]
    """Nodes with more allocated GRES than their listed jobs hold: jobs are hidden, or the list is stale."""
    overcounted_nodes: list[str]
    """Nodes with fewer allocated GPUs than their listed jobs hold: a job has shrunk or moved."""


@lru_cache(maxsize=1 << 16)
def _expand_hosts(nodes: str) -> Sequence[str]:
    try:
        return hostlist.expand_hosts(nodes)
    except hostlist.HostlistError:
        return ()


def compare_gres_usage(
    statuses: Mapping[SlurmNode, NodeStatus], jobs: Sequence[JobRecord], listed_seconds: int
) -> GresUsageComparison:
    """`listed_seconds` is the time of the node list, which was fetched just before the job list."""
    unit_counts: Counter[str] = Counter()
    gpu_counts: Counter[str] = Counter()
    uncertain_hosts: set[str] = set()
    for job in jobs:
        if job.phase is not JobPhase.ALLOCATED:
            if job.nodes and job.end_seconds + _RACE_SECONDS >= listed_seconds:
                uncertain_hosts.update(_expand_hosts(job.nodes))
            continue
        hosts = _expand_hosts(job.nodes)
        gres_by_host = get_gres_by_host(job, hosts)
        if gres_by_host is not None:
            started_before_node_list = job.run.start + _RACE_SECONDS < listed_seconds
            for host, entry in gres_by_host.items():
                unit_counts[host] += gres.count_gres_units(entry)
                if started_before_node_list:
                    gpu_counts[host] += gres.count_gpus_by_type(entry).total()
        elif job.gres_detail or job.has_gpus:
            # The entries cannot be matched with the hosts, but each host has at least the smallest.
            min_gpu_count = min(
                (gres.count_gpus_by_type(entry).total() for entry in job.gres_detail), default=0
            )
            uncertain_hosts.update(hosts)
            gpu_counts.update(dict.fromkeys(hosts, min_gpu_count))
    comparison = GresUsageComparison([], [])
    for node, status in statuses.items():
        has_unlisted_units = gres.count_gres_units(status.gres_used) > unit_counts[node.name]
        if has_unlisted_units and node.name not in uncertain_hosts:
            comparison.undercounted_nodes.append(node.name)
        elif status.gres_used and gres.count_gpus_by_type(status.gres_used).total() < gpu_counts[node.name]:
            comparison.overcounted_nodes.append(node.name)
    return comparison
