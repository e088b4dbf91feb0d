"""Decodes OTLP metrics requests into batches. Scrapes with the same series share one series set.

A scrape is recognized by a digest of all its bytes except its words. Any content of a word is valid, so a
scrape with a known digest needs neither validation nor parsing.
"""

import secrets
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from cachetools import LRUCache
from google.protobuf.message import DecodeError
from opentelemetry.proto.metrics.v1 import metrics_pb2
from xxhash import xxh3_128_intdigest

from otelproc.otlp.columns import WordLayout
from otelproc.otlp.layout import MetricsLayout, NonCanonicalEncodingError
from otelproc.pdata.attributes import decode_attributes, has_only_attributes
from otelproc.pdata.batch import AttributeSet, Batch, Metric, Resource, SeriesSet
from otelproc.pdata.protobuf import (
    MAX_POINTS,
    MalformedError,
    TooLargeError,
    build_message_classes,
    encode_delimited,
)
from otelproc.pdata.segmented_cache import SegmentedCache
from otelproc.runtime.arrays import WordArray

_MESSAGE_CLASSES = build_message_classes(
    "shallow",
    {
        "Request": ["repeated Resource resources 1"],
        "Resource": ["repeated bytes resource 1", "repeated Scope scopes 2", "bytes schema_url 3"],
        "Scope": ["repeated bytes scope 1", "repeated bytes metrics 2", "bytes schema_url 3"],
        # Protobuf merges the items of a list that is declared singular, which collects all metric names.
        "MergedRequest": ["MergedResource resources 1"],
        "MergedResource": ["MergedScope scopes 2"],
        "MergedScope": ["MergedMetric metrics 2"],
        "MergedMetric": ["repeated bytes names 1"],
    },
)

_MIB = 1 << 20
MAX_DECODED_BYTES = 8 * _MIB
"""A larger request is split first, because parsing can take 32 times its size in memory."""
MAX_PART_POINTS = 4000
"""A request with a larger resource is split first, into parts of this size."""
MAX_UNSPLIT_POINTS = 16_384
"""A pipeline yields between resources, so a Collector's batch of many small resources is not split."""
MAX_KNOWN_RESOURCES = 2000
_MAX_LAYOUT_BYTES = 16 * _MIB
# Estimates of memory use, including the derived data that processors and exporters cache.
_SERIES_SET_BYTES_PER_POINT = 80
_BYTES_PER_ATTRIBUTE_SET = 1500
DIGEST_SEED = secrets.randbits(63)


class _EncodedScrape(NamedTuple):
    """The fields of one ResourceMetrics message."""

    resource_header: bytes
    scopes: tuple[tuple[bytes, tuple[int, ...]], ...]
    """The header of each scope, and the sizes of its metrics."""
    metrics: list[bytes]


@dataclass(slots=True, eq=False, weakref_slot=True)
class _KnownScrape:
    """The latest encoding in which a series set was received."""

    key: object
    series_set: SeriesSet
    words: WordLayout
    shape: int = 0
    digest: int = 0


def encode_header_fields(message_fragments: Sequence[bytes], schema_url: bytes) -> bytes:
    """Encode the fields of a ResourceMetrics or a ScopeMetrics, except for its children.

    `message_fragments` has each occurrence of field 1, which is the resource or the scope.
    """
    encoded = encode_delimited(1, b"".join(message_fragments)) if message_fragments else b""
    return encoded + encode_delimited(3, schema_url) if schema_url else encoded


def get_resource(resources: MutableMapping[Any, Any], header: bytes) -> Resource:
    """Return the resource whose encoding is `header`. It is added to the cache `resources` if it is new."""
    resource: Resource | None = resources.get(header)
    if resource is None:
        fields = b"".join(_MESSAGE_CLASSES["Resource"].FromString(header).resource)
        resource = resources[header] = Resource(header, decode_attributes(fields, 1))
    return resource


def enforce_item_limit(items: Any) -> Any:
    """Return `items`, or raise TooLargeError if it has more than MAX_POINTS elements."""
    if len(items) > MAX_POINTS:
        raise TooLargeError(
            f"the request has more than {MAX_POINTS:,} resources, scopes or metrics; send smaller batches"
        )
    return items


def _estimate_size_bytes(series_set: SeriesSet, layout: WordLayout) -> int:
    attribute_bytes = sum(
        _BYTES_PER_ATTRIBUTE_SET + 4 * len(attribute_set.encoded)
        for attribute_set in set(series_set.attribute_sets)
    )
    point_bytes = layout.column_format.body_format.weighted_point_count * _SERIES_SET_BYTES_PER_POINT
    return point_bytes + attribute_bytes + 3 * len(series_set.resource.encoded)


def _extract_words(scrape: _EncodedScrape, shape: int, layout: WordLayout) -> tuple[WordArray, int]:
    """Return the words of `scrape`, and a digest of its other bytes."""
    data = bytearray().join(
        [*scrape.metrics, scrape.resource_header, *[header for header, _ in scrape.scopes]]
    )
    words = layout.extract_words(data)
    return words, xxh3_128_intdigest(data, abs(shape) ^ DIGEST_SEED)


class MetricsDecoder:
    def __init__(self) -> None:
        self._is_starting = True
        self._metric_orders: LRUCache[frozenset[bytes], list[bytes]] = LRUCache(100_000, getsizeof=len)
        self._last_order: list[bytes] = []
        self._layouts: LRUCache[object, MetricsLayout] = LRUCache(
            _MAX_LAYOUT_BYTES, lambda layout: min(layout.size_bytes, _MAX_LAYOUT_BYTES)
        )
        self._known_scrapes: SegmentedCache[_KnownScrape] = SegmentedCache(64 * _MIB, 768 * _MIB)
        self._scrapes_by_shape: WeakValueDictionary[int, _KnownScrape] = WeakValueDictionary()
        """By the hash of a resource header and metric sizes, a scrape whose word offsets are likely
        to fit."""
        self._scrapes_by_digest: WeakValueDictionary[int, _KnownScrape] = WeakValueDictionary()
        self._resources: WeakValueDictionary[bytes, Resource] = WeakValueDictionary()
        self._attribute_sets: WeakValueDictionary[tuple[Resource, int, bytes], AttributeSet] = (
            WeakValueDictionary()
        )

    def evict_idle(self) -> None:
        """Evict the series sets that were not used since the previous call."""
        self._is_starting = False
        self._known_scrapes.evict_idle()

    def decode_known(self, request: bytes) -> list[Batch] | None:
        """Return the batches of an unvalidated `request` if all its scrapes are known, or else None."""
        if len(request) > MAX_DECODED_BYTES:
            return None
        batches: list[Batch] = []
        try:
            for _, scrape in self._iter_scrapes(request):
                batch = self._decode_known_scrape(scrape)
                if batch is None or len(batches) == MAX_KNOWN_RESOURCES:
                    return None
                batches.append(batch)
        except DecodeError, TooLargeError:
            return None
        return batches

    def decode(self, request: bytes) -> Iterator[Batch]:
        """Yield a batch for each resource that has points. `request` must have been validated."""
        for message, scrape in self._iter_scrapes(request):
            try:
                batch = self._decode_known_scrape(scrape) or self._decode_new_scrape(scrape)
            except MalformedError:
                # Serializing the message again makes its encoding canonical.
                resource = metrics_pb2.ResourceMetrics.FromString(message.SerializeToString())
                resource.DiscardUnknownFields()
                ((_, scrape),) = self._iter_scrapes(encode_delimited(1, resource.SerializeToString()))
                batch = self._decode_new_scrape(scrape)
            if batch is not None:
                yield batch

    def _iter_scrapes(self, request: bytes) -> Iterator[tuple[Any, _EncodedScrape]]:
        """Yield each resource as a shallow message and as a scrape."""
        # A metric without a name shifts these names, which only affects the order of the metrics.
        all_names = _MESSAGE_CLASSES["MergedRequest"].FromString(request).resources.scopes.metrics.names
        name_index = 0
        for message in enforce_item_limit(_MESSAGE_CLASSES["Request"].FromString(request).resources):
            scopes = []
            all_metrics = []
            for scope in enforce_item_limit(message.scopes):
                metrics = enforce_item_limit(scope.metrics)[:]
                metrics = self._order_metrics(metrics, all_names[name_index : name_index + len(metrics)])
                name_index += len(metrics)
                scopes.append((encode_header_fields(scope.scope, scope.schema_url), tuple(map(len, metrics))))
                all_metrics += metrics
            resource_header = encode_header_fields(message.resource, message.schema_url)
            yield message, _EncodedScrape(resource_header, tuple(scopes), all_metrics)

    def _order_metrics(self, metrics: list[bytes], names: list[bytes]) -> list[bytes]:
        """Return `metrics` in the order of their first request.

        The Collector randomizes the order of a scrape's metrics, which would defeat the caches.
        """
        metrics_by_name = dict(zip(names, metrics, strict=False))
        if not 1 < len(metrics_by_name) == len(metrics) <= self._metric_orders.maxsize:
            return metrics
        # Consecutive resources usually have the same names, so the previous order is tried first.
        if len(self._last_order) == len(metrics):
            with suppress(KeyError):
                return list(map(metrics_by_name.__getitem__, self._last_order))
        self._last_order = self._metric_orders.setdefault(frozenset(metrics_by_name), names)
        return list(map(metrics_by_name.__getitem__, self._last_order))

    def _decode_known_scrape(self, scrape: _EncodedScrape) -> Batch | None:
        shape = hash(scrape[:2])
        similar_scrape = self._scrapes_by_shape.get(shape)
        if similar_scrape is None:
            return None
        layout = similar_scrape.words
        words, digest = _extract_words(scrape, shape, layout)
        known_scrape = (
            similar_scrape if similar_scrape.digest == digest else self._scrapes_by_digest.get(digest)
        )
        if known_scrape is None or known_scrape.words is not layout:
            return None
        self._known_scrapes.get(known_scrape.key)  # This marks the entry as used.
        return layout.build_batch(known_scrape.series_set, words)

    def _decode_new_scrape(self, scrape: _EncodedScrape) -> Batch | None:
        data = b"".join(scrape.metrics)
        layout = self._layouts.get(scrape.scopes)
        if layout is not None and layout.matches_data(data):
            try:
                return self._register_scrape(scrape, layout, data)
            except MalformedError:
                pass  # `data` has other fields at offsets where the cached layout has attributes.
        layout = self._layouts[scrape.scopes] = MetricsLayout(data, scrape.scopes)
        return self._register_scrape(scrape, layout, data)

    def _register_scrape(self, scrape: _EncodedScrape, layout: MetricsLayout, data: bytes) -> Batch | None:
        if not layout.metrics:
            return None
        attributes = layout.unpack_attributes(data)
        # No encoded attribute list contains the separator at a field boundary, because 0 is not a valid tag.
        key = (
            scrape.resource_header,
            layout.metrics,
            xxh3_128_intdigest(b"\0".join(attributes), DIGEST_SEED),
        )
        known_scrape = self._known_scrapes.get(key)
        if known_scrape is None:
            # At startup, the first scrapes of a large cluster would evict each other from probation.
            is_first_scrape = self._is_starting and scrape.resource_header not in self._resources
            resource = get_resource(self._resources, scrape.resource_header)
            series_set = self._build_series_set(resource, layout.metrics, attributes)
            known_scrape = _KnownScrape(key, series_set, layout.words)
            self._known_scrapes.put(
                key, known_scrape, _estimate_size_bytes(series_set, layout.words), will_repeat=is_first_scrape
            )
        self._scrapes_by_digest.pop(known_scrape.digest, None)
        if self._scrapes_by_shape.get(known_scrape.shape) is known_scrape:
            del self._scrapes_by_shape[known_scrape.shape]
        shape = known_scrape.shape = hash(scrape[:2])
        known_scrape.words = layout.words
        words, known_scrape.digest = _extract_words(scrape, shape, layout.words)
        self._scrapes_by_digest[known_scrape.digest] = known_scrape
        self._scrapes_by_shape[shape] = known_scrape
        return layout.words.build_batch(known_scrape.series_set, words)

    def _build_series_set(
        self, resource: Resource, metrics: tuple[Metric, ...], attributes: Sequence[bytes]
    ) -> SeriesSet:
        field_numbers = [metric.data_type.attributes_field for metric in metrics]
        keys = list(zip(field_numbers, attributes, strict=True))
        attribute_sets = {key: self._get_attribute_set(resource, *key) for key in set(keys)}
        return SeriesSet(resource, metrics, tuple(map(attribute_sets.__getitem__, keys)))

    def _get_attribute_set(self, resource: Resource, field_number: int, encoded: bytes) -> AttributeSet:
        key = (resource, field_number, encoded)
        attribute_set = self._attribute_sets.get(key)
        if attribute_set is None:
            if not has_only_attributes(encoded, field_number):
                raise NonCanonicalEncodingError(f"an attribute list has a field other than {field_number}")
            attribute_set = AttributeSet(encoded, field_number)
            self._attribute_sets[key] = attribute_set
        return attribute_set
