"""Find the node and device of each series in a SeriesSet. The result does not depend on the jobs."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

import msgspec
from cachetools import LRUCache
from msgspec.structs import astuple, replace

from otelproc.attribution.attributes import PointAttribution
from otelproc.attribution.intervals import NodeAllocation
from otelproc.attribution.node_resolver import NodeResolver
from otelproc.gpu.device import GpuDevice, collect_device_labels, find_exporter_profiles, identify_device
from otelproc.gpu.profiles import DECLARED_METRIC_PROFILES, DEVICE_INDEX_LABELS, HOST_LABELS, ExporterProfile
from otelproc.otlp.loops import LOOP_MARKER_PREFIX
from otelproc.pdata.attributes import create_attribute_selector, encode_attributes, remove_attributes
from otelproc.pdata.batch import SELF_RESOURCE, SELF_SCOPE, AttributeSet, DataType, Metric, SeriesSet
from otelproc.pdata.cache import CacheKey
from otelproc.pdata.duplicates import find_duplicate_rows
from otelproc.pdata.interning import create_interner
from otelproc.slurm.model import JOB_ATTRIBUTES

_GENERATED_METRIC_PREFIXES = tuple(
    f"slurm_{stem}_"
    for stem in ("gpu", "job_gpu", "job_start", "job_end", "cluster", "partition", "queue", "scheduler")
)
_MAX_JOINED_GPUS = 200_000


class SeriesRole(Enum):
    GPU = auto()
    """A series of one GPU."""
    NODE = auto()
    """A node-level series, which may get the attributes of the node's jobs."""
    NODE_NAME_ONLY = auto()
    """A series that gets only `slurm_node`."""
    PASSTHROUGH = auto()
    """A series that otelproc generated upstream, and that must not be modified."""


class _MetricCategory(msgspec.Struct, eq=False, gc=False):
    """The metrics whose attributes are classified alike. Instances are compared by identity."""

    role: SeriesRole | None
    """The role, if the metric name determines it."""
    profile_names: tuple[str, ...] = ()
    """The exporter profiles that may apply."""


class SeriesSource(msgspec.Struct, eq=False, gc=False):
    """The origin of a series. Attribute sets that differ only in unrelated labels can share an instance."""

    role: SeriesRole
    field_number: int
    node: str | None = None
    host: str = ""
    device: GpuDevice | None = None
    constant_attributes: bytes = b""
    """The encoded added attributes that do not depend on the job."""
    host_attributes: bytes = b""
    """The encoded resource attributes from `node_from`. Hosts that differ in them are distinct series."""
    removed_names: Collection[str] = ()
    """The names of the input attributes that otelproc replaces. Empty if the input has none of them."""
    unrecognized_label: str = ""
    """The label that looks like a device index, if no exporter profile recognizes the series."""
    attribution: PointAttribution | None = None
    """The attributor's latest result, which is valid for `node_allocation` and `mapping_version`."""
    node_allocation: NodeAllocation | None = None
    mapping_version: int = 0


class ClassifiedSeries(msgspec.Struct, eq=False, gc=False):
    """The classification of one attribute set of the input."""

    source: SeriesSource
    retained_attributes: bytes
    """The encoded input attributes, without those that otelproc replaces."""
    identity_attributes: bytes | None
    output: AttributeSet | None = None
    """The attributor's latest result."""


class _CacheLink(msgspec.Struct, gc=False):
    """The linked list in `AttributeSet.classification`, with an element for each category of its metrics."""

    category: _MetricCategory
    registry_version: int
    series: ClassifiedSeries
    next_link: _CacheLink | None


class Classification(NamedTuple):
    series: Sequence[ClassifiedSeries]
    series_indices: Sequence[int]
    """For each row, its index in `series`."""
    row_counts: Sequence[int]
    """The number of rows of each element of `series`."""
    sources: Sequence[SeriesSource]
    """The distinct sources of `series`."""
    duplicate_rows: Sequence[Sequence[int]]
    """Groups of rows that become the same series once the replaced attributes are removed."""


_PASSTHROUGH_CATEGORY = _MetricCategory(SeriesRole.PASSTHROUGH)
_intern_value = create_interner(1024)


class SeriesClassifier:
    def __init__(
        self,
        node_resolver: NodeResolver,
        profiles: Mapping[str, ExporterProfile],
        attribute_names: Sequence[str],
        declared_metrics: Collection[str],
        on_unrecognized: Callable[[str, str], None],
    ) -> None:
        """`on_unrecognized` receives the name and index label of each metric that no profile recognizes."""
        self._node_resolver = node_resolver
        self._profiles = profiles
        self._declared_metrics = declared_metrics
        self._on_unrecognized = on_unrecognized
        self._joined_profile_names = {
            name.partition("/")[0] for name, profile in profiles.items() if profile.joined
        }
        self._gpus_by_node_and_uuid: LRUCache[tuple[str | None, str], GpuDevice] = LRUCache(_MAX_JOINED_GPUS)
        state_attribute_names = ["gpu_state"] if attribute_names else []
        self._replaced_names = frozenset((*attribute_names, "slurm_node", *state_attribute_names))
        self._replaced_names_with_uuid = self._replaced_names | {"uuid"}
        self._selector = create_attribute_selector(
            collect_device_labels(profiles.values()).union(
                DEVICE_INDEX_LABELS,
                HOST_LABELS,
                JOB_ATTRIBUTES,
                node_resolver.node_from,
                self._replaced_names,
            )
        )
        self._category_cache_key = CacheKey[_MetricCategory]()
        self._node_name_category = _MetricCategory(SeriesRole.NODE_NAME_ONLY)
        self._categories_by_profiles: dict[tuple[str, ...], _MetricCategory] = {}

    def classify_series(self, series_set: SeriesSet, registry_version: int) -> Classification:
        is_internal_log = _is_internal_log(series_set)
        categories = {
            metric: _PASSTHROUGH_CATEGORY if is_internal_log else self._get_metric_category(metric)
            for metric in set(series_set.metrics)
        }
        row_categories = map(categories.__getitem__, series_set.metrics)
        row_keys = list(zip(series_set.attribute_sets, row_categories, strict=True))
        row_counts = Counter(row_keys)
        all_series = self._classify_keys(row_counts, series_set.resource.attributes, registry_version)
        index_by_key = dict(zip(row_counts, range(len(row_counts)), strict=True))
        series_indices = _intern_value(tuple(map(index_by_key.__getitem__, row_keys)))
        sources = tuple({series.source: None for series in all_series})
        self._join_info_series(sources)

        if any(source.unrecognized_label for source in sources):
            for metric, series_index in set(zip(series_set.metrics, series_indices, strict=True)):
                if label := all_series[series_index].source.unrecognized_label:
                    self._on_unrecognized(metric.name, label)

        input_set_count = len({attribute_set for attribute_set, _ in row_counts})
        retained_set_count = len({series.retained_attributes for series in all_series})
        duplicate_rows: Sequence[Sequence[int]] = ()
        if retained_set_count < input_set_count:
            duplicate_rows = find_duplicate_rows(
                (metric.name, all_series[series_index].retained_attributes)
                for metric, series_index in zip(series_set.metrics, series_indices, strict=True)
            )
        return Classification(
            all_series, series_indices, _intern_value(tuple(row_counts.values())), sources, duplicate_rows
        )

    def _join_info_series(self, sources: Sequence[SeriesSource]) -> None:
        """Complete each device that has only a UUID with the labels of the exporter's info series."""
        sources_and_devices = [
            (source, source.device)
            for source in sources
            if source.device and source.device.profile_name in self._joined_profile_names
        ]
        mig_profiles = {}
        for source, device in sources_and_devices:
            if device.index is not None and not device.slice:
                self._gpus_by_node_and_uuid[source.node, device.uuid] = device
            if device.mig_profile:
                mig_profiles[device.uuid, device.slice] = device.mig_profile
        for source, device in sources_and_devices:
            if physical_gpu := self._gpus_by_node_and_uuid.get((source.node, device.uuid)):
                mig_profile = mig_profiles.get((device.uuid, device.slice), "")
                joined_device = replace(physical_gpu, slice=device.slice, mig_profile=mig_profile)
                if joined_device != device:
                    source.device = joined_device
                    source.attribution = source.node_allocation = None

    def _get_metric_category(self, metric: Metric) -> _MetricCategory:
        category = metric.cache.get(self._category_cache_key)
        if category is None:
            category = self._classify_metric(metric.name)
            metric.cache[self._category_cache_key] = category
        return category

    def _classify_metric(self, metric_name: str) -> _MetricCategory:
        if metric_name.startswith(_GENERATED_METRIC_PREFIXES):
            return _PASSTHROUGH_CATEGORY
        if metric_name in ("up", "target_info") or metric_name.startswith("scrape_"):
            return self._node_name_category
        profile_names = find_exporter_profiles(self._profiles, metric_name)
        if any(f"_{metric_name}".endswith(f"_{name}") for name in self._declared_metrics):
            profile_names += DECLARED_METRIC_PROFILES
        return self._categories_by_profiles.setdefault(profile_names, _MetricCategory(None, profile_names))

    def _classify_keys(
        self,
        keys: Iterable[tuple[AttributeSet, _MetricCategory]],
        resource_attributes: Mapping[str, str],
        registry_version: int,
    ) -> list[ClassifiedSeries]:
        """Return the series of each key. A source is identified once for all keys with the same labels."""
        sources_by_labels: dict[object, SeriesSource] = {}
        sources_by_fields: dict[object, SeriesSource] = {}
        all_series = []
        for attribute_set, category in keys:
            link = first_link = _get_first_link(attribute_set, registry_version)
            while link and link.category is not category:
                link = link.next_link
            if link is None:
                field_number = attribute_set.field_number
                labels = self._selector.decode_pairs(attribute_set.encoded, field_number)
                source = sources_by_labels.get((category, field_number, labels))
                if source is None:
                    source = self._identify_source(resource_attributes, dict(labels), category, field_number)
                    source = sources_by_fields.setdefault(astuple(source), source)
                    sources_by_labels[category, field_number, labels] = source
                series = _get_or_create_series(attribute_set, source, first_link)
                link = attribute_set.classification = _CacheLink(
                    category, registry_version, series, first_link
                )
            all_series.append(link.series)
        return all_series

    def _identify_source(
        self,
        resource_attributes: Mapping[str, str],
        point_attributes: Mapping[str, str],
        category: _MetricCategory,
        field_number: int,
    ) -> SeriesSource:
        """`point_attributes` has only the attributes that `_selector` selects."""
        if category.role is SeriesRole.PASSTHROUGH:
            return SeriesSource(SeriesRole.PASSTHROUGH, field_number)

        device = None
        unrecognized_label = ""
        if category.role is None:
            all_attributes = {**resource_attributes, **point_attributes}
            profiles = ((name, self._profiles[name]) for name in category.profile_names)
            device = identify_device(all_attributes, profiles)
            if device is None:
                unrecognized_label = next(filter(all_attributes.__contains__, DEVICE_INDEX_LABELS), "")
        profile = self._profiles.get(device.profile_name) if device else None
        host_labels = profile.host if profile else ()
        node, host = self._node_resolver.resolve_node(point_attributes, resource_attributes, host_labels)

        constant_attributes = [("slurm_node", node or "")]
        replaced_names: frozenset[str] = frozenset()
        if device:
            role = SeriesRole.GPU
            uuid = point_attributes.get("UUID", "")
            replaced_names = self._replaced_names_with_uuid if uuid else self._replaced_names
            constant_attributes.append(("uuid", uuid))
        elif category.role or unrecognized_label or _has_job_attributes(point_attributes):
            role = SeriesRole.NODE_NAME_ONLY
            if "slurm_node" in point_attributes:
                constant_attributes = []
        else:
            role = SeriesRole.NODE
            if node:
                replaced_names = self._replaced_names
        host_attributes = [
            (f"otelproc.{key}", resource_attributes.get(key, "")) for key in self._node_resolver.node_from
        ]
        return SeriesSource(
            role=role,
            field_number=field_number,
            node=node,
            host=host,
            device=device,
            constant_attributes=encode_attributes(constant_attributes, field_number),
            host_attributes=encode_attributes(host_attributes, field_number),
            removed_names=() if replaced_names.isdisjoint(point_attributes) else replaced_names,
            unrecognized_label=unrecognized_label,
        )


def _get_first_link(attribute_set: AttributeSet, registry_version: int) -> _CacheLink | None:
    link = attribute_set.classification
    return link if isinstance(link, _CacheLink) and link.registry_version == registry_version else None


def _get_or_create_series(
    attribute_set: AttributeSet, source: SeriesSource, link: _CacheLink | None
) -> ClassifiedSeries:
    """Categories with the same source share a series, so that a GPU has one output attribute set."""
    while link:
        if link.series.source is source:
            return link.series
        link = link.next_link
    retained_attributes = attribute_set.encoded
    if source.role is SeriesRole.PASSTHROUGH:
        return ClassifiedSeries(source, retained_attributes, attribute_set.identity_attributes)
    if source.removed_names:
        retained_attributes = remove_attributes(retained_attributes, source.removed_names)
    return ClassifiedSeries(source, retained_attributes, retained_attributes + source.host_attributes)


def _has_job_attributes(attributes: Mapping[str, str]) -> bool:
    return any(map(attributes.get, JOB_ATTRIBUTES))


def _is_internal_log(series_set: SeriesSet) -> bool:
    """Return True if `series_set` holds log records that otelproc generated."""
    if series_set.metrics[0].data_type is not DataType.LOG:
        return False
    if all(metric.scope == SELF_SCOPE for metric in series_set.metrics):
        return True  # A `resource` processor may have changed the resource.
    resource_attributes = {
        key: value
        for key, value in series_set.resource.attributes.items()
        if not key.startswith(LOOP_MARKER_PREFIX)
    }
    return resource_attributes == SELF_RESOURCE.attributes
