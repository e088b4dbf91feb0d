"""The GPUs and nodes in an attributed series set, with the plan by which their readings are extracted."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress, count
from operator import attrgetter
from typing import NamedTuple

from cachetools import LRUCache

from otelproc.attribution.attributes import PointAttribution
from otelproc.gpu.device import GpuDevice
from otelproc.gpu.extractors import GpuPoint, MetricMatcher, build_extractors, describe_topology
from otelproc.gpu.readings import ExtractionPlan, build_extraction_plan
from otelproc.pdata.batch import Batch, SeriesSet
from otelproc.pdata.cache import CacheKey, DerivedCache, create_cache
from otelproc.pdata.interning import create_interner

_MAX_CACHED_ROWS = 100_000
_intern_value = create_interner(256)
_get_attribution = attrgetter("attribution")


@dataclass(slots=True, eq=False)
class DeviceIndex:
    """The sequences `attributions` and `is_shared` have one element for each device that has readings."""

    nodes: Sequence[str]
    """All known nodes in the series set, including those with only node-level points."""
    attributions: Sequence[PointAttribution]
    is_shared: Sequence[bool]
    """See `DeviceExtractor.is_shared`."""
    indices_by_node: Mapping[str, Sequence[int]]
    """The indices of each node's devices."""
    plan: ExtractionPlan
    job_independent_cache: DerivedCache
    """A cache that is shared with the device indices that differ from this one only in their jobs."""
    cache: DerivedCache = field(default_factory=create_cache)


class Scrape(NamedTuple):
    batch: Batch
    time_ns: int
    """The newest timestamp in `batch`."""
    arrival_ns: int
    devices: DeviceIndex


class _Extraction(NamedTuple):
    """The result of `build_extractors`, which nodes with the same metrics and topology share."""

    rows: Sequence[int]
    """One row of each device that has readings."""
    is_shared: Sequence[bool]
    plan: ExtractionPlan
    row_count: int


class _Template(NamedTuple):
    """The part of a DeviceIndex that stays valid when the jobs change."""

    all_devices: Sequence[GpuDevice | None]
    """The device of each distinct attribution. A later info series can add to a device's fields."""
    nodes: Sequence[str]
    indices_by_node: Mapping[str, Sequence[int]]
    extraction: _Extraction
    job_independent_cache: DerivedCache


class _RowLayout(NamedTuple):
    """All that the extractors of a series set depend on. It has no identifier of a node or device."""

    topology: Hashable
    device_numbers: tuple[int | None, ...]
    """The number of each row's device, or None if it has no readings."""
    metrics: tuple[tuple[str, bool] | None, ...]
    """The name and `is_monotonic` of each row's metric, or None if its points cannot be readings."""
    labels: tuple[tuple[int, tuple[tuple[str, str], ...]], ...]
    """The rows that a metric mapping selects by labels, with those labels."""


_EMPTY_INDEX = DeviceIndex((), (), (), {}, build_extraction_plan(()), create_cache())


class DeviceIndexBuilder:
    def __init__(self, match_metric: MetricMatcher) -> None:
        self._match_metric = match_metric
        self._index_key = CacheKey[DeviceIndex]()
        self._template_key = CacheKey[_Template]()
        self._extractions: LRUCache[_RowLayout, _Extraction] = LRUCache(
            _MAX_CACHED_ROWS, getsizeof=attrgetter("row_count")
        )
        self._get_label_names = lru_cache(maxsize=4096)(self._find_label_names)

    def get_device_index(self, series_set: SeriesSet) -> DeviceIndex:
        index = series_set.cache.get(self._index_key)
        if index is None:
            index = series_set.cache[self._index_key] = self._build_device_index(series_set)
        return index

    def _build_device_index(self, series_set: SeriesSet) -> DeviceIndex:
        row_attributions = list(map(_get_attribution, series_set.attribute_sets))
        devices_by_attribution = {
            attribution: (attribution.node, attribution.device)
            for attribution in dict.fromkeys(row_attributions)
            if isinstance(attribution, PointAttribution) and attribution.node
        }
        if not devices_by_attribution:
            return _EMPTY_INDEX
        template = series_set.job_independent_cache.get(self._template_key)
        all_devices = tuple(device for _, device in devices_by_attribution.values())
        if template is None or template.all_devices != all_devices:
            extraction = self._get_extraction(series_set, row_attributions, devices_by_attribution)
            indices_by_node: dict[str, list[int]] = {}
            for index, row in enumerate(extraction.rows):
                indices_by_node.setdefault(row_attributions[row].node, []).append(index)
            template = _Template(
                all_devices,
                tuple({node: None for node, _ in devices_by_attribution.values()}),
                {node: _intern_value(tuple(indices)) for node, indices in indices_by_node.items()},
                extraction,
                create_cache(),
            )
            series_set.job_independent_cache[self._template_key] = template
        return DeviceIndex(
            template.nodes,
            tuple(map(row_attributions.__getitem__, template.extraction.rows)),
            template.extraction.is_shared,
            template.indices_by_node,
            template.extraction.plan,
            template.job_independent_cache,
        )

    def _get_extraction(
        self,
        series_set: SeriesSet,
        row_attributions: Sequence[PointAttribution],
        devices_by_attribution: Mapping[PointAttribution, tuple[str, GpuDevice | None]],
    ) -> _Extraction:
        numbers_by_device: dict[tuple[str, GpuDevice], int] = {}
        numbers_by_attribution = {
            attribution: numbers_by_device.setdefault((node, device), len(numbers_by_device))
            for attribution, (node, device) in devices_by_attribution.items()
            if device and device.has_readings
        }
        devices = list(numbers_by_device)
        device_numbers = tuple(map(numbers_by_attribution.get, row_attributions))
        layout = self._describe_rows(series_set, devices, device_numbers)
        extraction = self._extractions.get(layout)
        if extraction is None:
            extraction = self._build_extraction(layout, devices)
            if extraction.row_count <= _MAX_CACHED_ROWS:
                self._extractions[layout] = extraction
        return extraction

    def _find_label_names(self, profile_names: frozenset[str], metric_name: str) -> set[str]:
        """Return the labels by which the mappings of a metric select its points."""
        return {
            label
            for profile_name in profile_names
            for _, _, mapping in self._match_metric(profile_name, metric_name)
            for label in mapping.where
        }

    def _describe_rows(
        self,
        series_set: SeriesSet,
        devices: Sequence[tuple[str, GpuDevice]],
        device_numbers: tuple[int | None, ...],
    ) -> _RowLayout:
        profile_names = frozenset(device.profile_name for _, device in devices)
        descriptions = {
            metric: (metric.name, metric.is_monotonic)
            for metric in set(series_set.metrics)
            if metric.data_type.is_number and not metric.is_delta
        }
        label_names = {metric: self._get_label_names(profile_names, metric.name) for metric in descriptions}
        labels = []
        for row in compress(count(), map(label_names.get, series_set.metrics)):
            attributes = series_set.attribute_sets[row].to_dict()
            names = label_names[series_set.metrics[row]]
            labels.append((row, tuple((name, attributes.get(name, "")) for name in names)))
        metrics = tuple(map(descriptions.get, series_set.metrics))
        return _RowLayout(describe_topology(devices), device_numbers, metrics, tuple(labels))

    def _build_extraction(self, layout: _RowLayout, devices: Sequence[tuple[str, GpuDevice]]) -> _Extraction:
        labels_by_row = dict(layout.labels)
        points = [
            GpuPoint(row, metric[0], *devices[number], dict(labels_by_row.get(row, ())), metric[1])
            for row, (number, metric) in enumerate(zip(layout.device_numbers, layout.metrics, strict=True))
            if metric and number is not None
        ]
        extractors = build_extractors(points, self._match_metric)
        return _Extraction(
            tuple(extractor.row for extractor in extractors),
            tuple(extractor.is_shared for extractor in extractors),
            build_extraction_plan(extractors),
            len(layout.metrics),
        )
