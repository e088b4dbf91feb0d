"""Record each open run's CPU time and peak host memory on each node, from the per-job cgroup series."""

import math
from collections.abc import Sequence
from itertools import compress, count
from typing import NamedTuple

from otelproc.accounting.history import RunKey, get_run_key
from otelproc.accounting.records import NodeHostUsage, RunRecord
from otelproc.attribution.allocation_index import AllocationIndex
from otelproc.attribution.attributes import PointAttribution
from otelproc.pdata.batch import Batch, SeriesSet, TimedBatch
from otelproc.pdata.cache import CacheKey
from otelproc.runtime.tracked_map import TrackedMap
from otelproc.slurm.cgroup_metrics import CPU_SECONDS_METRIC, MEMORY_USED_METRIC

_METRIC_NAMES = frozenset((CPU_SECONDS_METRIC, CPU_SECONDS_METRIC.removesuffix("_total"), MEMORY_USED_METRIC))
"""A Collector that scrapes the counter can remove its suffix."""
_MIN_PRUNED_COUNTERS = 64


class _CgroupSeries(NamedTuple):
    row: int
    node: str
    job_id: str
    is_memory: bool


class _CounterState(NamedTuple):
    time_ns: int = 0
    value_seconds: float = 0
    offset_seconds: float = 0
    """The sum of the counter's values before each of its resets."""


def _find_cgroup_series(series_set: SeriesSet) -> tuple[_CgroupSeries, ...]:
    metrics = {
        metric
        for metric in set(series_set.metrics)
        if metric.name in _METRIC_NAMES and metric.data_type.is_number and not metric.is_delta
    }
    if not metrics:
        return ()
    all_series = []
    for row in compress(count(), map(metrics.__contains__, series_set.metrics)):
        attribute_set = series_set.attribute_sets[row]
        attribution = attribute_set.attribution
        # If the slurm processor added the job ID, the series is not that of a job's cgroup.
        if not isinstance(attribution, PointAttribution) or attribution.added_attributes:
            continue
        if attribution.node and (job_id := attribute_set.to_dict().get("job_id")):
            is_memory = series_set.metrics[row].name == MEMORY_USED_METRIC
            all_series.append(_CgroupSeries(row, attribution.node, job_id, is_memory))
    return tuple(all_series)


class HostUsageRecorder:
    """A recorded value never decreases, so a sample that is repeated or replayed adds nothing."""

    def __init__(self, allocation_index: AllocationIndex, open_runs: TrackedMap[RunKey, RunRecord]) -> None:
        self._allocation_index = allocation_index
        self._open_runs = open_runs
        self._series_key = CacheKey[tuple[_CgroupSeries, ...]]()
        self._counters: dict[tuple[RunKey, str], _CounterState] = {}
        self._max_counter_count = _MIN_PRUNED_COUNTERS

    def add_batches(self, batches: Sequence[TimedBatch]) -> None:
        for batch, arrival_ns in batches:
            cache = batch.series_set.job_independent_cache
            all_series = cache.get(self._series_key)
            if all_series is None:
                all_series = cache[self._series_key] = _find_cgroup_series(batch.series_set)
            if all_series:
                self._add_batch(batch, arrival_ns, all_series)

    def _add_batch(self, batch: Batch, arrival_ns: int, all_series: Sequence[_CgroupSeries]) -> None:
        timestamps_ns = batch.timestamps_ns
        keys_by_node_and_time: dict[tuple[str, int], dict[str, RunKey]] = {}
        for row, node, job_id, is_memory in all_series:
            value = batch.value_column.item(row)
            if not 0 <= value < math.inf:  # This includes stale markers.
                continue
            time_ns = min(timestamps_ns[row], arrival_ns)
            if (node, time_ns) not in keys_by_node_and_time:
                keys_by_node_and_time[node, time_ns] = self._find_run_keys(node, time_ns)
            key = keys_by_node_and_time[node, time_ns].get(job_id)
            if not key or not (record := self._open_runs.get(key)):
                continue
            usage = record.host_usage_by_node.setdefault(node, NodeHostUsage())
            if is_memory:
                usage.memory_peak_bytes = max(value, usage.memory_peak_bytes or 0)
            else:
                cpu_seconds = self._accumulate_counter(key, node, timestamps_ns[row], value)
                usage.cpu_seconds = max(cpu_seconds, usage.cpu_seconds or 0)
            self._open_runs.mark_changed(key)

    def _find_run_keys(self, node: str, time_ns: int) -> dict[str, RunKey]:
        """Return the runs that held `node` at `time_ns`, by job ID."""
        return {
            interval.run.attributes.job_id: get_run_key(interval.run)
            for interval in self._allocation_index.find_intervals(node, time_ns, time_ns)
            if interval.run and not interval.unknown_reason
        }

    def _accumulate_counter(self, key: RunKey, node: str, time_ns: int, value_seconds: float) -> float:
        """Without PrologFlags=Contain, Slurm can remove a job's cgroup between steps, which resets it."""
        previous = self._counters.get((key, node), _CounterState())
        if time_ns <= previous.time_ns:
            return value_seconds
        offset_seconds = previous.offset_seconds
        if value_seconds < previous.value_seconds:
            offset_seconds += previous.value_seconds
        self._counters[key, node] = _CounterState(time_ns, value_seconds, offset_seconds)
        if len(self._counters) > self._max_counter_count:
            self._counters = {
                (run_key, node_name): state
                for (run_key, node_name), state in self._counters.items()
                if run_key in self._open_runs
            }
            self._max_counter_count = 2 * len(self._counters) + _MIN_PRUNED_COUNTERS
        return offset_seconds + value_seconds
