"""Allocation intervals, and the allocation of a node that follows from them at one time.

Intervals are half-open: [start_ns, end_ns).
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from otelproc.slurm.gres import GpuShares
from otelproc.slurm.model import OPEN_ENDED, JobRun

ALL_NODES = ""
_FULL_SHARE_THRESHOLD = 0.999


class AllocationInterval(msgspec.Struct, gc=False):
    """A run's allocation on a node or, with `unknown_reason`, a period in which GPUs may not be free."""

    id: int
    node: str
    run: JobRun | None
    gpus: GpuShares | None
    """None means that the interval may apply to any GPU of the node."""
    start_ns: int
    end_ns: int
    unknown_reason: str = ""


class JobShare(NamedTuple):
    run: JobRun
    share: float


class GpuAllocation(NamedTuple):
    state: str
    """One of allocated, shared, free and unknown."""
    job_shares: tuple[JobShare, ...] = ()
    reason: str = ""
    """The reason why `state` is unknown."""


FREE_ALLOCATION = GpuAllocation("free")


def build_unknown_gpu_allocation(reason: str) -> GpuAllocation:
    return GpuAllocation("unknown", (), reason)


def build_gpu_allocation(job_shares: Iterable[JobShare]) -> GpuAllocation:
    sorted_shares = tuple(sorted(job_shares, key=lambda job_share: job_share.run.job_id))
    if not sorted_shares:
        return FREE_ALLOCATION
    return GpuAllocation("allocated" if len(sorted_shares) == 1 else "shared", sorted_shares)


@dataclass(eq=False, slots=True)
class NodeAllocation:
    """The allocation of a node. One object is reused until it changes, so it can serve as a cache key."""

    default_gpu_allocation: GpuAllocation = FREE_ALLOCATION
    """The allocation of the GPUs that are not in `gpu_allocations`."""
    whole_node_allocation: GpuAllocation = FREE_ALLOCATION
    """Every job on the node, with or without GPUs."""
    gpu_allocations: dict[int, GpuAllocation] = field(default_factory=dict)
    job_shares_by_index: dict[int, list[JobShare]] = field(default_factory=dict)
    """The jobs that are known to hold each GPU, even if unobserved jobs may share it."""

    def has_same_values(self, other: NodeAllocation) -> bool:
        return all(getattr(self, name) == getattr(other, name) for name in self.__slots__)


def build_unknown_node_allocation(reason: str) -> NodeAllocation:
    return NodeAllocation(build_unknown_gpu_allocation(reason), build_unknown_gpu_allocation(reason))


def compute_node_allocation(
    intervals: Iterable[AllocationInterval], time_ns: int
) -> tuple[int, int, NodeAllocation]:
    """Return the range around `time_ns` in which no interval starts or ends, and the allocation in it."""
    start_ns = 0
    end_ns = OPEN_ENDED
    shares_by_index: dict[int, dict[JobRun, float]] = {}
    unknown_reasons: dict[int | None, str] = {}
    node_shares: dict[JobRun, float] = {}
    node_unknown_reason = ""
    for interval in intervals:
        if time_ns < interval.start_ns:
            end_ns = min(end_ns, interval.start_ns)
            continue
        if interval.end_ns <= time_ns:
            start_ns = max(start_ns, interval.end_ns)
            continue
        start_ns = max(start_ns, interval.start_ns)
        end_ns = min(end_ns, interval.end_ns)
        if interval.unknown_reason:
            indices = [None] if interval.gpus is None else interval.gpus
            unknown_reasons |= dict.fromkeys(indices, interval.unknown_reason)
        # With job_not_placed, the job is certainly on the node; only its GPUs are unknown.
        if interval.run is None or not interval.node or interval.unknown_reason not in ("", "job_not_placed"):
            node_unknown_reason = interval.unknown_reason
            continue
        node_shares[interval.run] = 1.0
        for index, share in (interval.gpus or {}).items():
            shares_by_index.setdefault(index, {})[interval.run] = share

    allocation = NodeAllocation()
    if None in unknown_reasons:
        allocation.default_gpu_allocation = build_unknown_gpu_allocation(unknown_reasons[None])
    if node_unknown_reason:
        allocation.whole_node_allocation = build_unknown_gpu_allocation(node_unknown_reason)
    else:
        allocation.whole_node_allocation = build_gpu_allocation(map(JobShare._make, node_shares.items()))
    # GPUs with equal jobs share their objects, which is most of the memory of a node's allocation.
    derived_values: dict[tuple[object, ...], tuple[list[JobShare], GpuAllocation]] = {}
    for index in sorted(shares_by_index.keys() | {index for index in unknown_reasons if index is not None}):
        shares = shares_by_index.get(index, {})
        reason = unknown_reasons.get(index) or unknown_reasons.get(None)
        key = (reason, *shares.items())
        if not (values := derived_values.get(key)):
            job_shares = list(map(JobShare._make, shares.items()))
            values = derived_values[key] = (job_shares, _resolve_gpu_allocation(job_shares, reason))
        if shares:
            allocation.job_shares_by_index[index] = values[0]
        allocation.gpu_allocations[index] = values[1]
    return start_ns, end_ns, allocation


def _resolve_gpu_allocation(job_shares: list[JobShare], unknown_reason: str | None) -> GpuAllocation:
    # A GPU that is only partly allocated has capacity left for an unobserved job.
    # A share of unknown size is NaN, which must not count as fully allocated.
    if unknown_reason and not sum(job_share.share for job_share in job_shares) > _FULL_SHARE_THRESHOLD:
        return build_unknown_gpu_allocation(unknown_reason)
    return build_gpu_allocation(job_shares)
