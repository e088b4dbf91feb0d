"""Index of allocation intervals by node and time.

Samples arrive late, so lookups use the sample's timestamp, never the current time. Memory holds the open
intervals and those of the last IN_MEMORY_RETENTION_NS; older ones are read through `load_intervals`.
"""

from collections.abc import Callable, Iterable, Mapping

from otelproc.attribution.intervals import (
    ALL_NODES,
    AllocationInterval,
    NodeAllocation,
    build_unknown_node_allocation,
    compute_node_allocation,
)
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.gres import GpuShares
from otelproc.slurm.model import OPEN_ENDED, JobRun

ALLOCATION_RETENTION_NS = 24 * 3600 * NS_PER_SECOND
IN_MEMORY_RETENTION_NS = 600 * NS_PER_SECOND
_EVICTION_PERIOD_NS = 60 * NS_PER_SECOND

type IntervalLoader = Callable[[str, int, int], Iterable[AllocationInterval]]
"""Given (node, start_ns, end_ns), returns the overlapping stored intervals of that node and of ALL_NODES."""

_AFTER_WATERMARK_ALLOCATION = build_unknown_node_allocation("slurm_not_answering")
_EXPIRED_ALLOCATION = build_unknown_node_allocation("outside_history")


class AllocationIndex:
    def __init__(
        self,
        load_intervals: IntervalLoader = lambda *_: (),
        intervals: Iterable[AllocationInterval] = (),
        watermark_ns: int = 0,
        last_id: int = 0,
    ) -> None:
        self.watermark_ns = watermark_ns
        """Start time of the last successful poll. Allocations after this time are unknown."""
        self._expiry_ns = watermark_ns - ALLOCATION_RETENTION_NS
        self.changed_intervals: dict[int, AllocationInterval] = {}
        """Intervals that are not yet stored, by ID. The code that stores them clears this dictionary."""
        self.listeners: list[Callable[[AllocationInterval], None]] = []
        """Callbacks that receive every interval that is added or modified."""
        self._load_intervals = load_intervals
        self._last_id = last_id
        self._in_memory_since_ns = watermark_ns - IN_MEMORY_RETENTION_NS
        self._intervals_by_node: dict[str, list[AllocationInterval]] = {}
        self._cached_allocations: dict[str, tuple[int, int, NodeAllocation]] = {}
        """For each node, (start_ns, end_ns, allocation): the last lookup result and its valid range."""
        for interval in intervals:
            self._intervals_by_node.setdefault(interval.node, []).append(interval)

    def get_node_allocation(self, node: str, time_ns: int) -> NodeAllocation:
        if not self._expiry_ns <= time_ns <= self.watermark_ns:
            return _AFTER_WATERMARK_ALLOCATION if time_ns > self.watermark_ns else _EXPIRED_ALLOCATION
        cached = self._cached_allocations.get(node)
        if cached and cached[0] <= time_ns < cached[1]:
            return cached[2]
        return self._compute_allocation(node, time_ns, cached[2] if cached else None)

    def _compute_allocation(self, node: str, time_ns: int, previous: NodeAllocation | None) -> NodeAllocation:
        intervals: Iterable[AllocationInterval] = (*self.get_intervals(node), *self.get_intervals(ALL_NODES))
        window_start_ns = self._in_memory_since_ns
        window_end_ns = OPEN_ENDED
        if time_ns < window_start_ns:
            window_start_ns = time_ns - IN_MEMORY_RETENTION_NS
            window_end_ns = time_ns + IN_MEMORY_RETENTION_NS
            stored_intervals = self._load_intervals(node, window_start_ns, window_end_ns)
            intervals = {interval.id: interval for interval in (*stored_intervals, *intervals)}.values()
        start_ns, end_ns, allocation = compute_node_allocation(intervals, time_ns)
        # Callers compare allocations by identity, so an equal result reuses the previous object.
        if previous and allocation.has_same_values(previous):
            allocation = previous
        self._cached_allocations[node] = (
            max(start_ns, window_start_ns),
            min(end_ns, window_end_ns),
            allocation,
        )
        return allocation

    def get_intervals(self, node: str) -> list[AllocationInterval]:
        return self._intervals_by_node.get(node, [])

    def get_recent_intervals(self, node: str, since_ns: int) -> list[AllocationInterval] | None:
        """Return the intervals that apply to `node`, or None if memory does not reach back to `since_ns`."""
        if since_ns < self._in_memory_since_ns:
            return None
        return [*self.get_intervals(node), *self.get_intervals(ALL_NODES)]

    def find_intervals(self, node: str, since_ns: int, until_ns: int) -> list[AllocationInterval]:
        """Return the non-empty intervals of `node` that overlap the closed range [since_ns, until_ns]."""
        stored_intervals: Iterable[AllocationInterval] = ()
        if since_ns < self._in_memory_since_ns:
            stored_intervals = self._load_intervals(node, since_ns, until_ns + 1)
        intervals = {interval.id: interval for interval in (*stored_intervals, *self.get_intervals(node))}
        return [
            interval
            for interval in intervals.values()
            if interval.start_ns <= until_ns and interval.end_ns > max(since_ns, interval.start_ns)
        ]

    def list_running_jobs(self, node: str) -> list[tuple[JobRun, Mapping[int, float]]]:
        """Return each run that has an open interval on `node`, with its share of each GRES index."""
        return [
            (interval.run, interval.gpus)
            for interval in self.get_intervals(node)
            if interval.run and interval.end_ns == OPEN_ENDED and interval.gpus is not None
        ]

    def iter_intervals(self) -> Iterable[AllocationInterval]:
        return (interval for intervals in self._intervals_by_node.values() for interval in intervals)

    def add_interval(
        self,
        node: str,
        run: JobRun | None,
        gpus: GpuShares | None,
        start_ns: int,
        end_ns: int,
        unknown_reason: str = "",
    ) -> AllocationInterval:
        self._last_id += 1
        interval = AllocationInterval(self._last_id, node, run, gpus, start_ns, end_ns, unknown_reason)
        self._intervals_by_node.setdefault(node, []).append(interval)
        self._record_change(interval)
        return interval

    def end_interval(self, interval: AllocationInterval, end_ns: int) -> None:
        interval.end_ns = max(end_ns, interval.start_ns)
        self._record_change(interval)

    def set_gpus(self, interval: AllocationInterval, gpus: GpuShares) -> None:
        interval.gpus = gpus
        self._record_change(interval)

    def rewind_watermark(self, watermark_ns: int) -> None:
        """Truncate uncertain intervals at `watermark_ns`, after polls that used a clock that was ahead."""
        for interval in list(self.iter_intervals()):
            if interval.unknown_reason and watermark_ns < interval.end_ns < OPEN_ENDED:
                self.end_interval(interval, watermark_ns)
        self._set_watermark(watermark_ns)
        self._in_memory_since_ns = min(self._in_memory_since_ns, watermark_ns)
        self._cached_allocations.clear()

    def add_uncertain_interval(
        self, node: str, gpus: GpuShares | None, start_ns: int, end_ns: int, reason: str
    ) -> None:
        """Record that `gpus` may have been allocated. Extend a matching interval that reaches `start_ns`."""
        if start_ns >= end_ns:
            return
        for interval in reversed(self.get_intervals(node)):
            is_match = interval.run is None and interval.unknown_reason == reason and interval.gpus == gpus
            if is_match and interval.start_ns <= start_ns <= interval.end_ns:
                if end_ns > interval.end_ns:
                    self.end_interval(interval, end_ns)
                return
        self.add_interval(node, None, gpus, start_ns, end_ns, reason)

    def _record_change(self, interval: AllocationInterval) -> None:
        self.changed_intervals[interval.id] = interval
        for listener in self.listeners:
            listener(interval)
        affected_nodes = self._cached_allocations if interval.node == ALL_NODES else (interval.node,)
        for node in affected_nodes:
            if cached := self._cached_allocations.get(node):
                # An empty range invalidates the entry, but keeps its object for reuse.
                self._cached_allocations[node] = (0, 0, cached[2])

    def _set_watermark(self, watermark_ns: int) -> None:
        self.watermark_ns = watermark_ns
        self._expiry_ns = watermark_ns - ALLOCATION_RETENTION_NS

    def advance_watermark(self, watermark_ns: int) -> None:
        self._set_watermark(watermark_ns)
        if watermark_ns - self._in_memory_since_ns > IN_MEMORY_RETENTION_NS + _EVICTION_PERIOD_NS:
            self._evict_intervals(watermark_ns - IN_MEMORY_RETENTION_NS)

    def _evict_intervals(self, cutoff_ns: int) -> None:
        """Remove from memory the intervals that ended by `cutoff_ns` and are already stored."""
        self._in_memory_since_ns = cutoff_ns
        retained_by_node = {
            node: [
                interval
                for interval in intervals
                if interval.end_ns > cutoff_ns or interval.id in self.changed_intervals
            ]
            for node, intervals in self._intervals_by_node.items()
        }
        self._intervals_by_node = {
            node: intervals for node, intervals in retained_by_node.items() if intervals
        }
