"""Build `slurm_gpu_allocation`: one series for each job and GPU, on the nodes that send samples."""

from collections import deque
from collections.abc import Iterator, MutableMapping, Sequence
from typing import NamedTuple

import numpy as np

from otelproc.attribution.allocation_index import ALLOCATION_RETENTION_NS, AllocationIndex
from otelproc.attribution.attributes import build_run_attributes
from otelproc.attribution.intervals import NodeAllocation
from otelproc.attribution.mapping.mapper import GpuIndexMapper
from otelproc.pdata.batch import (
    NO_RECORDED_VALUE,
    SELF_RESOURCE,
    AttributeSet,
    Batch,
    DataType,
    Metric,
    SeriesSet,
)
from otelproc.pdata.interning import create_interner
from otelproc.runtime.arrays import FloatArray
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.node_registry import NodeRegistry

ALLOCATION_METRIC = Metric.create_gauge(
    "slurm_gpu_allocation", "Fraction of the GPU that is allocated to the job; 1 means the whole GPU."
)
_EMISSION_PERIOD_NS = 30 * NS_PER_SECOND
_TIMER_CHECK_PERIOD_NS = 5 * NS_PER_SECOND
_MAX_NODES_PER_TIMER = 500
"""Bounds the work of one timer run. At one run per second, it covers 15,000 nodes per emission period."""
_MAX_WATERMARK_AGE_NS = 180 * NS_PER_SECOND
_MIN_POINT_SPACING_NS = NS_PER_SECOND // 2
"""Limits the output for senders that give every point of a scrape a different timestamp."""
_intern_value = create_interner(64)


class NodeEmissionState(NamedTuple):
    last_point_ns: int
    """Timestamp of the last allocation points of the node."""
    last_emitted_ns: int
    """Time at which those points were built."""
    last_received_ns: int
    """Arrival time of a recent sample from the node."""


class _NodeSeries(NamedTuple):
    """The series of one node, which are valid while `allocation` and the two versions are unchanged."""

    allocation: NodeAllocation
    mapping_version: int
    registry_version: int
    series_set: SeriesSet
    shares: FloatArray


def _is_due(state: NodeEmissionState, now_ns: int) -> bool:
    return now_ns - state.last_emitted_ns >= _EMISSION_PERIOD_NS


def _build_series_set(encoded_sets: Sequence[bytes]) -> SeriesSet:
    attribute_sets = tuple(AttributeSet(encoded, DataType.GAUGE.attributes_field) for encoded in encoded_sets)
    return SeriesSet(SELF_RESOURCE, _intern_value((ALLOCATION_METRIC,) * len(encoded_sets)), attribute_sets)


class AllocationMetricsBuilder:
    def __init__(
        self,
        allocation_index: AllocationIndex,
        node_registry: NodeRegistry,
        mapper: GpuIndexMapper,
        emission_states: MutableMapping[str, NodeEmissionState],
        open_series: MutableMapping[str, list[bytes]],
    ) -> None:
        """`open_series` holds, by node, the encoded attributes of the series with no stale marker yet."""
        self._allocation_index = allocation_index
        self._node_registry = node_registry
        self._mapper = mapper
        self._emission_states = emission_states
        self._open_series = open_series
        self._series_by_node: dict[str, _NodeSeries] = {}
        self._last_timer_check_ns = 0
        self._due_nodes: deque[str] = deque()

    def build_sample_batches(self, node: str, timestamps_ns: Sequence[int], arrival_ns: int) -> list[Batch]:
        """Return allocation points at the timestamps of the GPU samples of `node`."""
        batches = []
        state = self._emission_states.get(node) or (0, arrival_ns, 0)
        last_point_ns, last_emitted_ns, last_received_ns = state
        for timestamp_ns in timestamps_ns:
            time_ns = min(timestamp_ns, arrival_ns)
            if time_ns - last_point_ns >= _MIN_POINT_SPACING_NS:
                last_point_ns = time_ns
                last_emitted_ns = arrival_ns
                batches += self._build_node_batches(node, time_ns)
        if last_emitted_ns == arrival_ns or arrival_ns - last_received_ns > _EMISSION_PERIOD_NS:
            self._emission_states[node] = NodeEmissionState(last_point_ns, last_emitted_ns, arrival_ns)
        return batches

    def build_timer_batches(self, now_ns: int) -> Iterator[Batch]:
        """Continue the series of the nodes that have stopped sending GPU samples."""
        if not self._due_nodes and abs(now_ns - self._last_timer_check_ns) >= _TIMER_CHECK_PERIOD_NS:
            self._last_timer_check_ns = now_ns
            self._due_nodes += [
                node for node, state in self._emission_states.items() if _is_due(state, now_ns)
            ]
        # While polls succeed, the watermark is the latest time with a known allocation. During an outage,
        # the unknown allocation at `now_ns` ends the series.
        watermark_ns = self._allocation_index.watermark_ns
        time_ns = min(now_ns, watermark_ns) if now_ns - watermark_ns < _MAX_WATERMARK_AGE_NS else now_ns
        for _ in range(min(len(self._due_nodes), _MAX_NODES_PER_TIMER)):
            node = self._due_nodes.popleft()
            state = self._emission_states[node]
            if not _is_due(state, now_ns):
                continue
            if now_ns - state.last_received_ns > ALLOCATION_RETENTION_NS:
                del self._emission_states[node]
                self._series_by_node.pop(node, None)
                yield from self._replace_open_series(node, [], now_ns)
            elif time_ns - state.last_point_ns >= _MIN_POINT_SPACING_NS:
                self._emission_states[node] = NodeEmissionState(time_ns, now_ns, state.last_received_ns)
                yield from self._build_node_batches(node, time_ns)

    def _build_node_batches(self, node: str, time_ns: int) -> list[Batch]:
        allocation = self._allocation_index.get_node_allocation(node, time_ns)
        dependencies = (allocation, self._mapper.get_version(node), self._node_registry.version)
        series = self._series_by_node.get(node)
        batches: list[Batch] = []
        if series is None or series[:3] != dependencies:
            encoded_sets, shares = self._list_node_series(node, allocation)
            batches += self._replace_open_series(node, encoded_sets, time_ns)
            # An unchanged series set is reused, because exporters have cached its encoding.
            if series and encoded_sets == [entry.encoded for entry in series.series_set.attribute_sets]:
                series_set = series.series_set
            else:
                series_set = _build_series_set(encoded_sets)
            series = _NodeSeries(*dependencies, series_set, np.array(shares, np.float64))
            self._series_by_node[node] = series
        if series.shares.size:
            batches.append(Batch(series.series_set, series.shares, (time_ns,)))
        return batches

    def _list_node_series(self, node: str, allocation: NodeAllocation) -> tuple[list[bytes], list[float]]:
        """Return the encoded attributes and the value of each series."""
        encoded_sets = []
        shares = []
        for gres_index, job_shares in allocation.job_shares_by_index.items():
            exporter_name = self._mapper.get_exporter_name(node, gres_index)
            for run, share in job_shares:
                encoded_sets.append(build_run_attributes(run, node, exporter_name, gres_index).encoded)
                shares.append(share)
        return encoded_sets, shares

    def _replace_open_series(self, node: str, current_series: list[bytes], time_ns: int) -> Iterator[Batch]:
        """Yield stale markers for the open series of `node` that are not in `current_series`."""
        previous_series = self._open_series.get(node, [])
        ended_sets = [encoded for encoded in previous_series if encoded not in current_series]
        if ended_sets:
            stale_markers = [NO_RECORDED_VALUE] * len(ended_sets)
            yield Batch.from_values(_build_series_set(ended_sets), time_ns, stale_markers)
        if not current_series:
            self._open_series.pop(node, None)
        elif current_series != previous_series:
            self._open_series[node] = current_series
        else:
            previous_series[:] = current_series  # This frees the copies that were loaded from a checkpoint.
