"""Translates batches to Prometheus samples, for both remote write and /metrics.

The names and labels of a series set are computed once, as a `SeriesTable`. Each batch adds only its values.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, Protocol

import msgspec
import numpy as np
from cachetools import LRUCache
from pydantic import Field

from otelproc.pdata.batch import (
    NO_RECORDED_VALUE,
    SELF_RESOURCE,
    AttributeSet,
    Batch,
    Metric,
    Resource,
    SeriesSet,
)
from otelproc.pdata.cache import CacheKey
from otelproc.prometheus import naming
from otelproc.prometheus.deltas import DeltaAccumulator
from otelproc.prometheus.points import ExpandedSample, convert_exemplars, expand_point
from otelproc.prometheus.table_shape import (
    IDENTITY_BYTES,
    NAME_LABEL,
    Expansion,
    SeriesRun,
    TableShape,
    build_shape,
    is_plain,
    split_identities,
)
from otelproc.runtime.arrays import FloatArray
from otelproc.runtime.units import NS_PER_MILLISECOND, NS_PER_SECOND
from otelproc.settings.model import ConfigModel

_MAX_AHEAD_NS = 600 * NS_PER_SECOND
_MAX_PLAIN_POINT_BYTES = 29
"""The size of a point body with two timestamps, a value and flags. A longer body has exemplars."""
_TARGET_INFO = Metric.create_gauge("target_info", "Attributes of the resource")
_TARGET_INFO_INTERVAL_MS = 30_000
_MAX_RATE_LIMITED_RESOURCES = 100_000
"""Above this number, the least recently seen resource is evicted and its next `target_info` may be early."""
_EXPANDED_ROWS_KEY = CacheKey[Sequence[int]]()
"""The rows of a series set whose metrics are not plain."""
_MAX_SHAPE_SERIES = 100_000
"""The total size of the cached shapes."""
_MIN_SHAPE_SERIES = 20


class ResourceConversionConfig(ConfigModel):
    enabled: bool = False
    """If true, copy every resource attribute to a label on each series."""


class TargetInfoConfig(ConfigModel):
    enabled: bool = True
    """If true, export each resource's attributes as labels of a `target_info` series, at most every 30
    seconds."""


class TranslationConfig(ConfigModel):
    namespace: str = ""
    """This prefix and an underscore are prepended to every metric name. If empty, no prefix is added."""
    translation_strategy: (
        Literal["UnderscoreEscapingWithSuffixes", "UnderscoreEscapingWithoutSuffixes"] | None
    ) = None
    """Selects whether unit and type suffixes, such as `_seconds_total`, are appended to OTLP metric names.
    Metrics that were scraped from a Prometheus target keep their names."""
    add_metric_suffixes: bool = True
    """If true, append unit and type suffixes to OTLP metric names. This older option is ignored if
    `translation_strategy` is set."""
    target_info: TargetInfoConfig = Field(default_factory=TargetInfoConfig)
    """Configures the `target_info` series, which carries the resource attributes."""
    resource_to_telemetry_conversion: ResourceConversionConfig = Field(
        default_factory=ResourceConversionConfig
    )
    """Configures the conversion of resource attributes to labels."""
    max_label_sets: int = Field(2_000_000, ge=1)
    """The exporter tracks at most this many label sets, and at most this many totals of delta series."""


class PointCountRecorder(Protocol):
    def record_added_points(self, point_count: int) -> None: ...

    def record_dropped_points(self, point_count: int, reason: str, series_set: SeriesSet) -> None: ...


class SeriesTable[Template](msgspec.Struct, eq=False, gc=False):
    """The Prometheus series of one series set."""

    shape: TableShape
    identity_digests: bytes
    """The concatenated digests of the label sets. They are stable when a GPU's job changes."""
    is_superseded: bool
    template: Template
    """The labels in the exporter's output format."""

    def list_identities(self) -> list[bytes]:
        return split_identities(self.identity_digests)


@dataclass(slots=True)
class SampleBatch[Template]:
    """One sample for each series of `table`, all with the timestamp `time_ms`."""

    table: SeriesTable[Template]
    series_set: SeriesSet
    time_ms: int
    values: FloatArray
    extended_samples: Mapping[int, ExpandedSample]
    """The samples that have exemplars or a native histogram, by their index in `values`."""


type TemplateBuilder[Template] = Callable[
    [TableShape, Iterable[Mapping[str, str]], Sequence[bytes]], Template
]
"""Receives a shape, the constant labels of each of its runs, and the identity digest of each label set."""


class _LabelSet(NamedTuple):
    labels: dict[str, str]
    identity_digest: bytes
    required_labels: Mapping[str, str]
    """The labels that are never dropped."""


class _ResourceLabels(NamedTuple):
    overrides: dict[str, str]
    """These labels take precedence over point attributes."""
    defaults: dict[str, str]
    """Point attributes take precedence over these labels."""


class _TargetInfo(NamedTuple):
    resource_digest: bytes
    series_set: SeriesSet | None
    """None if the resource has no `target_info` series."""


class PrometheusTranslator[Template]:
    def __init__(
        self,
        config: TranslationConfig,
        constant_labels: Mapping[str, str],
        build_template: TemplateBuilder[Template],
        delta_accumulator: DeltaAccumulator,
        recorder: PointCountRecorder,
        max_labels: int = 1 << 30,
    ) -> None:
        self.uses_native_histograms = False
        self._config = config
        self._constant_labels = naming.translate_attributes(constant_labels)
        self._build_template = build_template
        self._delta_accumulator = delta_accumulator
        self._recorder = recorder
        self._max_labels = max_labels
        if config.translation_strategy is None:
            self._adds_suffixes = config.add_metric_suffixes
        else:
            self._adds_suffixes = config.translation_strategy == "UnderscoreEscapingWithSuffixes"
        self._last_target_info_ms: LRUCache[bytes, int] = LRUCache(_MAX_RATE_LIMITED_RESOURCES)
        """The timestamp of the last `target_info` sample, by resource digest."""

        self._shapes: LRUCache[object, TableShape] = LRUCache(
            _MAX_SHAPE_SERIES,
            lambda shape: min(_MIN_SHAPE_SERIES + len(shape.value_indices), _MAX_SHAPE_SERIES),
        )

        self._table_key = CacheKey[SeriesTable[Template]]()
        self._metric_name_key = CacheKey[str]()
        self._delta_identities_key = CacheKey[dict[AttributeSet, bytes]]()
        self._resource_labels_key = CacheKey[_ResourceLabels]()
        self._target_info_key = CacheKey[_TargetInfo]()

    def translate_batch(self, batch: Batch, arrival_ns: int) -> list[SampleBatch[Template]]:
        """Return a sample batch for each distinct millisecond in `batch`, oldest first, then
        `target_info`."""
        timestamps_ns = batch.distinct_timestamps_ns
        oldest_ms = timestamps_ns[0] // NS_PER_MILLISECOND
        batches_by_time: Iterable[tuple[int, Batch]]
        if batch.timestamp_column is None or oldest_ms == timestamps_ns[-1] // NS_PER_MILLISECOND:
            batches_by_time = [(oldest_ms, batch)]
        else:
            batches_by_time = batch.split_by_key((batch.timestamp_column // NS_PER_MILLISECOND).tolist())
        sample_batches = []
        for time_ms, points in batches_by_time:
            if time_ms == 0:
                self._recorder.record_dropped_points(len(points), "no_timestamp", points.series_set)
            elif time_ms * NS_PER_MILLISECOND > arrival_ns + _MAX_AHEAD_NS:
                self._recorder.record_dropped_points(len(points), "in_future", points.series_set)
            else:
                sample_batches.append(self._build_samples(points, time_ms))
        resource = batch.series_set.resource
        if sample_batches and resource is not SELF_RESOURCE and self._config.target_info.enabled:
            sample_batches += self._build_target_info_samples(resource, sample_batches[-1].time_ms)
        return sample_batches

    def _build_target_info_samples(self, resource: Resource, time_ms: int) -> Sequence[SampleBatch[Template]]:
        """Return the `target_info` sample of `resource`, unless its last one is too recent."""
        target_info = resource.cache.get(self._target_info_key)
        if target_info is None:
            target_info = _build_target_info(resource)
            resource.cache[self._target_info_key] = target_info
        resource_digest, series_set = target_info
        if series_set is None:
            return ()
        if time_ms < self._last_target_info_ms.get(resource_digest, 0) + _TARGET_INFO_INTERVAL_MS:
            return ()
        self._last_target_info_ms[resource_digest] = time_ms
        self._recorder.record_added_points(1)
        return [
            self._build_samples(Batch.from_values(series_set, time_ms * NS_PER_MILLISECOND, [1]), time_ms)
        ]

    def _build_samples(self, batch: Batch, time_ms: int) -> SampleBatch[Template]:
        series_set = batch.series_set
        expanded_rows = series_set.cache.get(_EXPANDED_ROWS_KEY)
        if expanded_rows is None:
            expanded_rows = series_set.cache[_EXPANDED_ROWS_KEY] = _find_expanded_rows(series_set.metrics)
        values = batch.value_column
        expansions: tuple[Expansion, ...] = ()
        extended_samples = _find_plain_exemplars(batch)
        if expanded_rows:
            expanded_samples = list(self._expand_rows(batch, expanded_rows))
            expansions = tuple([(row, sample.suffix, sample.label) for row, sample in expanded_samples])
            values = np.concatenate(
                [values, np.array([sample.value for _, sample in expanded_samples], np.float64)]
            )
            for value_index, (_, sample) in enumerate(expanded_samples, len(batch)):
                if sample.exemplars or sample.histogram:
                    extended_samples[value_index] = sample

        table = series_set.cache.get(self._table_key)
        if table is None or table.shape.expansions != expansions:
            table = series_set.cache[self._table_key] = self._build_table(series_set, expansions)
        shape = table.shape
        for reason, dropped_count in shape.dropped_counts_by_reason.items():
            self._recorder.record_dropped_points(dropped_count, reason, series_set)
        if extended_samples:
            extended_samples = {
                series_index: extended_samples[value_index]
                for series_index, value_index in enumerate(shape.value_indices.tolist())
                if value_index in extended_samples
            }
        return SampleBatch(table, series_set, time_ms, values.take(shape.value_indices), extended_samples)

    def _expand_rows(self, batch: Batch, rows: Sequence[int]) -> Iterator[tuple[int, ExpandedSample]]:
        bodies = batch.get_bodies().to_bytes()
        values = batch.values
        for row in rows:
            for sample in self._expand_row(
                batch.series_set, row, bodies[row], values[row] is not NO_RECORDED_VALUE
            ):
                yield row, sample

    def _expand_row(
        self, series_set: SeriesSet, row: int, body: bytes, has_recorded_value: bool
    ) -> list[ExpandedSample]:
        """Return the samples of a histogram, summary or delta point, or [] if the point is dropped."""
        metric = series_set.metrics[row]
        point = metric.data_type.point_class.FromString(body)
        drop_reason = None
        try:
            if metric.is_delta and has_recorded_value:
                series_key = self._get_delta_identity(series_set, row) + metric.name[:256].encode()
                drop_reason = self._delta_accumulator.accumulate_point(series_key, metric.data_type, point)
            if not drop_reason:
                samples = expand_point(
                    metric.data_type,
                    point,
                    has_recorded_value=has_recorded_value,
                    use_native_histograms=self.uses_native_histograms,
                )
                self._recorder.record_added_points(len(samples) - 1)
                return samples
        except ValueError:
            drop_reason = "untranslatable"
        self._recorder.record_dropped_points(1, drop_reason, series_set)
        return []

    def _get_delta_identity(self, series_set: SeriesSet, row: int) -> bytes:
        identities = series_set.cache.get(self._delta_identities_key)
        if identities is None:
            identities = series_set.cache[self._delta_identities_key] = {}
        attribute_set = series_set.attribute_sets[row]
        if attribute_set not in identities:
            identities[attribute_set] = self._build_label_set(
                series_set.resource, attribute_set
            ).identity_digest
        return identities[attribute_set]

    def _build_table(self, series_set: SeriesSet, expansions: tuple[Expansion, ...]) -> SeriesTable[Template]:
        indices_by_set = {
            attribute_set: index
            for index, attribute_set in enumerate(dict.fromkeys(series_set.attribute_sets))
        }
        label_sets = [
            self._build_label_set(series_set.resource, attribute_set) for attribute_set in indices_by_set
        ]
        identities = [label_set.identity_digest for label_set in label_sets]
        first_indices: dict[bytes, int] = {}
        identity_indices = tuple(
            [first_indices.setdefault(identity, index) for index, identity in enumerate(identities)]
        )
        label_set_indices = tuple(map(indices_by_set.__getitem__, series_set.attribute_sets))
        shape_key = (series_set.metrics, label_set_indices, identity_indices, expansions)
        shape = self._shapes.get(shape_key)
        if shape is None:
            metric_names = {metric: self.get_metric_name(metric) for metric in set(series_set.metrics)}
            shape = build_shape(
                series_set.metrics, metric_names, label_set_indices, identity_indices, expansions
            )
            self._shapes[shape_key] = shape
        run_labels = (self._build_run_labels(run, label_sets[run.label_set_index]) for run in shape.runs)
        template = self._build_template(shape, run_labels, identities)
        return SeriesTable(shape, b"".join(identities), series_set.attribute_sets[0].is_superseded, template)

    def _build_run_labels(self, run: SeriesRun, label_set: _LabelSet) -> dict[str, str]:
        """Return the labels that all series of `run` have."""
        if not run.metric_name and len(label_set.labels) < self._max_labels:
            return label_set.labels
        labels = label_set.labels.copy()
        if run.metric_name:
            # An attribute named `le` or `quantile` is renamed as in a scrape, so its series stay distinct.
            free_name = run.label_name
            while free_name in labels:
                free_name = f"exported_{free_name}"
            if run.label_name in labels:
                labels[free_name] = labels.pop(run.label_name)
            labels[NAME_LABEL] = run.metric_name
        naming.drop_optional_labels(labels, label_set.required_labels, self._max_labels)
        return labels

    def get_metric_name(self, metric: Metric) -> str:
        """Return the Prometheus name of `metric`, or "" if it has no valid name."""
        name = metric.cache.get(self._metric_name_key)
        if name is None:
            name = naming.translate_metric_name(metric, self._config.namespace, self._adds_suffixes) or ""
            metric.cache[self._metric_name_key] = name
        return name

    def _build_label_set(self, resource: Resource, attribute_set: AttributeSet) -> _LabelSet:
        overrides, defaults = self._get_resource_labels(resource)
        field_number = attribute_set.field_number
        parts = (attribute_set.own_attributes, *attribute_set.shared_attributes)
        labels = {**defaults, **naming.translate_encoded_attributes(parts, field_number), **overrides}
        identity_labels = labels
        required_labels: dict[str, str] = {}
        if attribute_set.identity_attributes is not None:
            point_labels = naming.translate_encoded_attributes(
                (attribute_set.identity_attributes,), field_number
            )
            identity_labels = required_labels = {**defaults, **point_labels, **overrides}
        encoded_identity = msgspec.msgpack.encode(sorted(identity_labels.items()))
        identity_digest = hashlib.blake2b(encoded_identity, digest_size=IDENTITY_BYTES).digest()
        return _LabelSet(labels, identity_digest, required_labels)

    def _get_resource_labels(self, resource: Resource) -> _ResourceLabels:
        resource_labels = resource.cache.get(self._resource_labels_key)
        if resource_labels is None:
            promote_all = self._config.resource_to_telemetry_conversion.enabled
            promoted_labels = naming.build_promoted_labels(resource.attributes, promote_all)
            resource_labels = _ResourceLabels(
                overrides=naming.build_target_labels(resource.attributes),
                defaults=self._constant_labels | promoted_labels,
            )
            resource.cache[self._resource_labels_key] = resource_labels
        return resource_labels


def _build_target_info(resource: Resource) -> _TargetInfo:
    resource_digest = hashlib.blake2b(resource.encoded, digest_size=12).digest()
    attributes = naming.select_target_info_attributes(resource.attributes)
    if not attributes:
        return _TargetInfo(resource_digest, None)
    # The result is cached on `resource`, so it must not refer to that object.
    resource_copy = Resource(resource.encoded, resource.attributes)
    attribute_set = AttributeSet.from_pairs(attributes.items())
    return _TargetInfo(resource_digest, SeriesSet(resource_copy, (_TARGET_INFO,), (attribute_set,)))


@lru_cache(maxsize=64)
def _find_expanded_rows(metrics: tuple[Metric, ...]) -> Sequence[int]:
    return tuple([row for row, metric in enumerate(metrics) if not is_plain(metric)])


def _find_plain_exemplars(batch: Batch) -> dict[int, ExpandedSample]:
    """Return, by row, the samples of the gauge and cumulative sum points that may have exemplars."""
    bodies = batch.decoded_bodies
    if bodies is None or bodies.format.max_body_bytes <= _MAX_PLAIN_POINT_BYTES:
        return {}
    return {
        row: ExpandedSample("", None, 0, convert_exemplars(metric.data_type.point_class.FromString(body)))
        for row, (metric, body) in enumerate(zip(batch.series_set.metrics, bodies.to_bytes(), strict=True))
        if len(body) > _MAX_PLAIN_POINT_BYTES and is_plain(metric)
    }
