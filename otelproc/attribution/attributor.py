"""Add to each point the jobs that held its GPU, or its node, at the point's timestamp.

A batch costs one lookup for each node, and for each allocation change between its timestamps. While the
results are unchanged, the output reuses one SeriesSet, which keeps all that later components cached on it.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

from otelproc.attribution.allocation_index import AllocationIndex
from otelproc.attribution.attributes import PointAttribution, build_gpu_attributes, build_job_attributes
from otelproc.attribution.classifier import (
    Classification,
    ClassifiedSeries,
    SeriesClassifier,
    SeriesRole,
    SeriesSource,
)
from otelproc.attribution.intervals import (
    FREE_ALLOCATION,
    GpuAllocation,
    NodeAllocation,
    build_unknown_node_allocation,
)
from otelproc.attribution.mapping.inputs import MappingInputs, MappingInputsBuilder
from otelproc.attribution.mapping.mapper import GpuIndexMapper, NodeSamples
from otelproc.attribution.mapping.node_mapping import GpuAttribution
from otelproc.gpu.extractors import MetricMatcher
from otelproc.pdata.batch import (
    AttributeSet,
    Batch,
    SeriesSet,
    TimedBatch,
    encode_shared_attributes,
)
from otelproc.pdata.cache import CacheKey, DerivedCache, create_cache
from otelproc.pdata.duplicates import drop_superseded_markers
from otelproc.pdata.interning import create_interner
from otelproc.runtime.logs import log
from otelproc.slurm.node_registry import NodeRegistry

NodeMetricsMode = Literal["sole_job", "all_jobs", "none"]

UNKNOWN_REASON_DESCRIPTIONS = {
    "host_not_found": "the sample's host is not a Slurm node; see node_aliases and node_from",
    "slurm_not_answering": "Slurm did not respond within max_wait",
    "outside_history": "the sample is older than the job history",
    "gap_between_polls": "the interval between two successful Slurm polls exceeded min_job_age",
    "job_not_seen": "a job started and ended between two polls",
    "job_end_unknown": "a job disappeared from Slurm's job list without an end time",
    "job_not_placed": "Slurm does not report which GPUs are allocated to a job",
    "job_unreadable": "a job record could not be parsed",
    "jobs_hidden": "Slurm hides jobs from otelproc's user; see PrivateData",
    "slices_not_placed": "the node has MIG slices or partitions, which shift Slurm's indices",
    "more_gpus_than_slurm": "the exporter reports more GPUs than Slurm manages, so indices may be shifted",
    "fewer_gpus_than_slurm": (
        "a GPU is missing, and the exporter reports no UUIDs to show how the others were renumbered"
    ),
    "device_order_contradicted": "GPU memory usage shows that the exporter's order differs from Slurm's",
    "node_not_exclusive": "the node has no GPU GRES, and is not allocated exclusively to one job",
    "device_not_placed": (
        "the GPU is not in the node's device order, or the node has no device order and the GPU has no index"
    ),
    "device_order_unusable": (
        "the node's device order cannot be determined, or its length differs from Slurm's GPU count"
    ),
    "not_confirmed_free": (
        "no job on the node uses the GPU, but the controller has not confirmed that the GPU is free"
    ),
}
_UNRESOLVED_NODE_ALLOCATION = build_unknown_node_allocation("host_not_found")

_intern_value = create_interner(1024)
_RECENT_ALLOCATION_COUNT = 16
"""The GPUs of a node are attributed together, so a small cache lets those of a job share attributes."""

type _TimestampsByNode = Mapping[str | None, Sequence[int]]
"""The distinct timestamps of each node in a batch, in ascending order. Unresolved hosts are under None."""

type _NodeTimeline = tuple[int, tuple[NodeAllocation, ...], tuple[int, ...]]
"""A node's mapping version, its allocations within a batch, and the times at which one follows another."""


class _AttributedSeriesSet(NamedTuple):
    timelines: Sequence[_NodeTimeline]
    """The timeline of each node for which `series_set` is valid."""
    series_set: SeriesSet
    point_counts: Sequence[tuple[tuple[str, str], int]]


@dataclass(slots=True)
class _CacheEntry:
    """The data that is derived from one input SeriesSet."""

    registry_version: int
    classification: Classification
    nodes: Sequence[str | None]
    gpu_nodes: Sequence[str]
    """The nodes that have points from a GPU exporter."""
    mapping_inputs: Sequence[MappingInputs]
    job_independent_cache: DerivedCache = field(default_factory=create_cache)
    """The cache that all outputs share."""
    output: _AttributedSeriesSet | None = None


type _ClassifiedBatch = tuple[_CacheEntry, _TimestampsByNode]


class AttributionResult(NamedTuple):
    batch: Batch
    timestamps_ns_by_node: Mapping[str, Sequence[int]]
    """The timestamps of each node in the batch, in ascending order. Empty for a node with no GPU points."""


class JobAttributor:
    def __init__(
        self,
        allocation_index: AllocationIndex,
        node_registry: NodeRegistry,
        classifier: SeriesClassifier,
        mapper: GpuIndexMapper,
        match_metric: MetricMatcher,
        attribute_names: Sequence[str],
        node_metrics: NodeMetricsMode,
        on_attribution: Callable[[PointAttribution], None],
    ) -> None:
        """`on_attribution` is called when the attribution of a series is computed or changes."""
        self._allocation_index = allocation_index
        self._node_registry = node_registry
        self._classifier = classifier
        self._mapper = mapper
        self._inputs_builder = MappingInputsBuilder(match_metric)
        self._attribute_names = attribute_names
        self._node_metrics = node_metrics
        self._on_attribution = on_attribution
        self._cache_key = CacheKey[_CacheEntry]()
        self._observed_batches: dict[Batch, _ClassifiedBatch] = {}
        """The batches that the mapper has observed, and that are not attributed yet."""
        self._get_added_attributes = lru_cache(maxsize=_RECENT_ALLOCATION_COUNT)(self._build_added_attributes)
        self.point_counts: Counter[tuple[str, str]] = Counter()
        """Number of GPU points by (state, reason)."""

    def prepare_batches(self, batches: Sequence[TimedBatch]) -> Iterator[TimedBatch]:
        """Yield `batches` for `attribute_batch`, after the mapper has observed many of them at once.

        A batch is attributed with the mapping that results from it, so a round ends where a node repeats.
        """
        round_batches: list[TimedBatch] = []
        round_nodes: set[str | None] = set()
        for timed_batch in batches:
            nodes: Sequence[str | None] = ()
            # After an error, `attribute_batch` repeats the work for each batch alone, and raises for its own.
            with suppress(Exception):
                nodes = self._get_cache_entry(timed_batch[0].series_set).nodes
            if not round_nodes.isdisjoint(nodes):
                yield from self._prepare_round(round_batches)
                round_batches = []
                round_nodes.clear()
            round_batches.append(timed_batch)
            round_nodes.update(filter(None, nodes))
        yield from self._prepare_round(round_batches)

    def _prepare_round(self, batches: list[TimedBatch]) -> list[TimedBatch]:
        self._observed_batches = {}
        with suppress(Exception):
            self._observed_batches = self._observe_batches(batches)
        return batches

    def _observe_batches(self, batches: Sequence[TimedBatch]) -> dict[Batch, _ClassifiedBatch]:
        """Update the mappings from `batches`, of which no two have the same node. This is idempotent."""
        classified_batches: dict[Batch, _ClassifiedBatch] = {}
        node_samples: list[NodeSamples] = []
        for batch, arrival_ns in batches:
            entry = self._get_cache_entry(batch.series_set)
            timestamps_by_node = _group_timestamps_by_node(entry, batch)
            classified_batches[batch] = (entry, timestamps_by_node)
            for inputs in entry.mapping_inputs:
                time_ns = min(timestamps_by_node[inputs.node][-1], arrival_ns)
                if time_ns > self._node_registry.move_times_ns.get(inputs.node, -1):
                    node_samples.append((inputs, batch, time_ns))
        self._mapper.observe_samples(node_samples)
        return classified_batches

    def attribute_batch(self, batch: Batch, arrival_ns: int) -> AttributionResult:
        if batch not in self._observed_batches:
            self._observed_batches |= self._observe_batches([(batch, arrival_ns)])
        entry, timestamps_by_node = self._observed_batches.pop(batch)
        timelines = []
        gpu_timestamps_by_node: dict[str, Sequence[int]] = {}
        for node, timestamps_ns in timestamps_by_node.items():
            timelines.append(self._find_timeline(node, timestamps_ns, arrival_ns))
            if node:
                gpu_timestamps_by_node[node] = ()
        for node in entry.gpu_nodes:
            gpu_timestamps_by_node[node] = timestamps_by_node[node]

        output = entry.output
        if output is None or output.timelines != timelines:
            output = self._attribute_series_set(batch, entry, timelines)
            # If the allocation of a node changes within the batch, the output fits only these timestamps.
            entry.output = None if _has_allocation_change(timelines) else output
        for state_and_reason, point_count in output.point_counts:
            self.point_counts[state_and_reason] += point_count
        output_batch = batch.replace_series_set(output.series_set)
        if duplicate_rows := entry.classification.duplicate_rows:
            output_batch = drop_superseded_markers(output_batch, duplicate_rows)
        return AttributionResult(output_batch, gpu_timestamps_by_node)

    def _get_cache_entry(self, series_set: SeriesSet) -> _CacheEntry:
        entry = series_set.cache.get(self._cache_key)
        if entry is None or entry.registry_version != self._node_registry.version:
            entry = series_set.cache[self._cache_key] = self._build_cache_entry(series_set)
        return entry

    def _build_cache_entry(self, series_set: SeriesSet) -> _CacheEntry:
        classification = self._classifier.classify_series(series_set, self._node_registry.version)
        mapping_inputs = self._inputs_builder.build_inputs(series_set, classification)
        return _CacheEntry(
            self._node_registry.version,
            classification,
            tuple({source.node: None for source in classification.sources}),
            tuple(
                inputs.node
                for inputs in mapping_inputs
                if any(device.has_readings for device in inputs.devices)
            ),
            mapping_inputs,
        )

    def _find_timeline(
        self, node: str | None, timestamps_ns: Sequence[int], arrival_ns: int
    ) -> _NodeTimeline:
        if node is None:
            return 0, (_UNRESOLVED_NODE_ALLOCATION,), ()
        allocations = [self._get_node_allocation(node, min(timestamps_ns[0], arrival_ns))]
        change_times_ns = []
        for time_ns in self._find_possible_changes(node, timestamps_ns, arrival_ns):
            allocation = self._get_node_allocation(node, min(time_ns, arrival_ns))
            if allocation is not allocations[-1]:
                allocations.append(allocation)
                change_times_ns.append(time_ns)
        return self._mapper.get_version(node), tuple(allocations), tuple(change_times_ns)

    def _find_possible_changes(
        self, node: str, timestamps_ns: Sequence[int], arrival_ns: int
    ) -> Sequence[int]:
        """Return the timestamps whose allocation may differ from that of the preceding timestamp."""
        if len(timestamps_ns) == 1:
            return ()
        intervals = self._allocation_index.get_recent_intervals(node, min(timestamps_ns[0], arrival_ns))
        if intervals is None:
            return timestamps_ns[1:]
        move_ns = self._node_registry.move_times_ns.get(node, -1)
        boundaries_ns = [self._allocation_index.watermark_ns + 1, move_ns + 1]
        for interval in intervals:
            boundaries_ns += (interval.start_ns, interval.end_ns)
        return [
            timestamps_ns[bisect_left(timestamps_ns, boundary_ns)]
            for boundary_ns in sorted(boundaries_ns)
            if timestamps_ns[0] < boundary_ns <= timestamps_ns[-1]
        ]

    def _get_node_allocation(self, node: str, time_ns: int) -> NodeAllocation:
        # Before a node moved, the name of its current machine referred to another node or to none.
        if time_ns <= self._node_registry.move_times_ns.get(node, -1):
            return _UNRESOLVED_NODE_ALLOCATION
        return self._allocation_index.get_node_allocation(node, time_ns)

    def _attribute_series_set(
        self, batch: Batch, entry: _CacheEntry, timelines: Sequence[_NodeTimeline]
    ) -> _AttributedSeriesSet:
        timelines_by_node = dict(zip(entry.nodes, timelines, strict=True))
        groups = _group_rows_by_allocation(batch, entry.classification, timelines_by_node)
        attribute_sets = []
        point_counts: dict[tuple[str, str], int] = {}
        for series, allocation_number, row_count in zip(
            groups.series, groups.allocation_numbers, groups.row_counts, strict=True
        ):
            source = series.source
            mapping_version, allocations, _ = timelines_by_node[source.node]
            allocation = allocations[allocation_number]
            if source.node_allocation is not allocation or source.mapping_version != mapping_version:
                self._update_attribution(source, allocation, mapping_version)
            attribute_sets.append(_get_output_attributes(series))
            if source.device and source.attribution:
                state, _, reason = source.attribution.allocation
                point_counts[state, reason] = point_counts.get((state, reason), 0) + row_count
        series_set = SeriesSet(
            batch.series_set.resource,
            batch.series_set.metrics,
            tuple(map(attribute_sets.__getitem__, groups.group_indices)),
            entry.job_independent_cache,
        )
        return _AttributedSeriesSet(timelines, series_set, _intern_value(tuple(point_counts.items())))

    def _update_attribution(
        self, source: SeriesSource, node_allocation: NodeAllocation, mapping_version: int
    ) -> None:
        """Set `source.attribution`. The previous object is kept if the result is equal."""
        if source.role is SeriesRole.PASSTHROUGH:
            return
        if source.device and source.node:
            result = self._mapper.attribute_device(source.node, source.device, node_allocation)
        else:
            result = GpuAttribution(self._select_node_level_allocation(source, node_allocation))
        previous = source.attribution
        if previous is None or (previous.allocation, previous.gres_indices) != result:
            source.attribution = self._build_attribution(source, result)
        source.node_allocation = node_allocation
        source.mapping_version = mapping_version

    def _build_attribution(self, source: SeriesSource, result: GpuAttribution) -> PointAttribution:
        allocation = result.allocation
        attribution = PointAttribution(
            source.node,
            source.host,
            source.device,
            allocation,
            self._node_registry.cluster,
            self._get_added_attributes(allocation, source.device is not None),
            _intern_value(result.gres_indices),
        )
        self._on_attribution(attribution)
        if allocation.reason:
            description = UNKNOWN_REASON_DESCRIPTIONS.get(allocation.reason, allocation.reason)
            log.warning(f"a GPU's job is unknown: {description}", node=source.node or source.host[:100])
        return attribution

    def _build_added_attributes(
        self, allocation: GpuAllocation, has_device: bool
    ) -> tuple[tuple[str, str], ...]:
        build_attributes = build_gpu_attributes if has_device else build_job_attributes
        return tuple(map(_intern_value, build_attributes(allocation, self._attribute_names)))

    def _select_node_level_allocation(
        self, source: SeriesSource, node_allocation: NodeAllocation
    ) -> GpuAllocation:
        """Return the allocation for a source that has no device or no node."""
        if source.device:
            return node_allocation.default_gpu_allocation
        if source.role is not SeriesRole.NODE or self._node_metrics == "none":
            return FREE_ALLOCATION
        allocation = node_allocation.whole_node_allocation
        if self._node_metrics == "all_jobs" or allocation.state == "allocated":
            return allocation
        return FREE_ALLOCATION


def _get_output_attributes(series: ClassifiedSeries) -> AttributeSet:
    """Return the attributes of `series` with its source's attribution, reused while that is unchanged."""
    source = series.source
    attribution = source.attribution
    if series.output is None or series.output.attribution is not attribution:
        added_pairs = attribution.added_attributes if attribution else ()
        series.output = AttributeSet(
            series.retained_attributes,
            source.field_number,
            series.identity_attributes,
            attribution,
            (encode_shared_attributes(added_pairs, source.field_number), source.constant_attributes),
        )
    return series.output


def _has_allocation_change(timelines: Iterable[_NodeTimeline]) -> bool:
    return any(change_times_ns for _, _, change_times_ns in timelines)


class _RowGroups(NamedTuple):
    """The groups of rows that have the same series and node allocation."""

    series: Sequence[ClassifiedSeries]
    allocation_numbers: Sequence[int]
    """For each group, an index into the allocations of its node's timeline."""
    row_counts: Sequence[int]
    group_indices: Sequence[int]
    """For each row, the index of its group."""


def _group_rows_by_allocation(
    batch: Batch, classification: Classification, timelines_by_node: Mapping[str | None, _NodeTimeline]
) -> _RowGroups:
    all_series = classification.series
    if not _has_allocation_change(timelines_by_node.values()):
        return _RowGroups(
            all_series, [0] * len(all_series), classification.row_counts, classification.series_indices
        )
    change_times_ns = [timelines_by_node[series.source.node][2] for series in all_series]
    row_keys = [
        (bisect_right(change_times_ns[series_index], time_ns), series_index)
        for series_index, time_ns in zip(classification.series_indices, batch.timestamps_ns, strict=True)
    ]
    row_counts = Counter(row_keys)
    # In this order, each source is attributed once for each allocation, and last for the newest one.
    index_by_key = {key: index for index, key in enumerate(sorted(row_counts))}
    return _RowGroups(
        [all_series[series_index] for _, series_index in index_by_key],
        [allocation_number for allocation_number, _ in index_by_key],
        [row_counts[key] for key in index_by_key],
        [index_by_key[key] for key in row_keys],
    )


def _group_timestamps_by_node(entry: _CacheEntry, batch: Batch) -> _TimestampsByNode:
    distinct_timestamps_ns = batch.distinct_timestamps_ns
    if len(distinct_timestamps_ns) == 1 or len(entry.nodes) == 1:
        return dict.fromkeys(entry.nodes, distinct_timestamps_ns)
    classification = entry.classification
    timestamps_by_node: dict[str | None, set[int]] = {node: set() for node in entry.nodes}
    for series_index, time_ns in set(zip(classification.series_indices, batch.timestamps_ns, strict=True)):
        timestamps_by_node[classification.series[series_index].source.node].add(time_ns)
    return {node: sorted(timestamps_ns) for node, timestamps_ns in timestamps_by_node.items()}
