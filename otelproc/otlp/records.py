"""Decodes log records and spans into batches. Only attributes and timestamps are interpreted."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
from cachetools import LRUCache
from google.protobuf.message import DecodeError
from xxhash import xxh3_128_intdigest

from otelproc.otlp.decoder import (
    DIGEST_SEED,
    MAX_DECODED_BYTES,
    MAX_KNOWN_RESOURCES,
    MAX_PART_POINTS,
    MAX_UNSPLIT_POINTS,
    encode_header_fields,
    enforce_item_limit,
    get_resource,
)
from otelproc.otlp.record_parser import RecordParser
from otelproc.pdata.batch import AttributeSet, Batch, Metric, Resource, SeriesSet
from otelproc.pdata.bodies import PointBodies
from otelproc.pdata.protobuf import (
    MAX_POINTS,
    MalformedError,
    TooLargeError,
)

_CACHE_BYTES = 32 << 20
_get_encoded = attrgetter("encoded")


def _estimate_size_bytes(value: Resource | AttributeSet) -> int:
    return min(2000 + 4 * len(value.encoded), _CACHE_BYTES)


def _estimate_size_points(entry: tuple[int, SeriesSet]) -> int:
    _, series_set = entry
    return min(50 + len(series_set.attribute_sets), MAX_POINTS)


def _can_decode_unvalidated(record_counts: Sequence[Sequence[int]]) -> bool:
    """`record_counts` has, for each resource, the number of records in each of its scopes."""
    resource_record_counts = list(map(sum, record_counts))
    return (
        len(record_counts) <= MAX_KNOWN_RESOURCES
        and sum(resource_record_counts) <= MAX_UNSPLIT_POINTS
        and max(resource_record_counts, default=0) <= MAX_PART_POINTS
        # Decoding skips an empty resource or scope, and thus does not validate it.
        and all(scope_counts and all(scope_counts) for scope_counts in record_counts)
    )


class RecordDecoder:
    def __init__(self, parser: RecordParser) -> None:
        self._parser = parser
        self._interned_objects: LRUCache[object, Any] = LRUCache(_CACHE_BYTES, _estimate_size_bytes)
        """Resources and attribute sets, which share one size limit."""
        self._series_sets: LRUCache[Resource, tuple[int, SeriesSet]] = LRUCache(
            MAX_POINTS, _estimate_size_points
        )
        """The latest series set of each resource, after the digest of its attributes."""
        self._get_scope_metric = lru_cache(maxsize=256)(
            lambda scope: Metric("", parser.data_type, scope, b"")
        )
        """Returns the unnamed Metric that holds the scope header of a record."""

    def evict_idle(self) -> None:
        self._series_sets.clear()

    def decode_known(self, request: bytes) -> list[Batch] | None:
        """Return the batches of an unvalidated `request`, or None if it needs full validation.

        Decoding validates each distinct attribute list once, instead of once for each record.
        """
        if len(request) > MAX_DECODED_BYTES:
            return None
        with suppress(DecodeError, MalformedError, TooLargeError):
            if _can_decode_unvalidated(self._parser.count_scope_records(request)):
                return list(self.decode(request))
        return None

    def decode(self, request: bytes) -> Iterator[Batch]:
        """Yield a batch for each resource that has records."""
        return filter(None, map(self._decode_resource, self._parser.split_resources(request)))

    def _decode_resource(self, encoded: bytes) -> Batch | None:
        message = self._parser.extract_bodies(encoded)
        metrics: list[Metric] = []
        bodies: list[bytes] = []
        scope_headers = set()
        for scope in enforce_item_limit(message.scopes):
            if records := enforce_item_limit(scope.records)[:]:
                scope_header = encode_header_fields(scope.header, scope.schema_url)
                scope_headers.add(scope_header)
                metrics += [self._get_scope_metric(scope_header)] * len(records)
                bodies += records
        if not bodies:
            return None
        resource_header = encode_header_fields(message.header, message.schema_url)
        resource = get_resource(self._interned_objects, resource_header)
        series_set = self._get_series_set(resource, tuple(metrics), self._parser.extract_attributes(encoded))
        attributes = map(_get_encoded, set(series_set.attribute_sets))
        timestamps_ns = self._parser.parse_timestamps(resource_header, scope_headers, attributes, bodies)
        return Batch.from_columns(
            series_set, timestamps_ns, np.zeros(len(bodies)), PointBodies.from_bytes(bodies)
        )

    def _get_series_set(
        self, resource: Resource, metrics: tuple[Metric, ...], extracted_attributes: bytes
    ) -> SeriesSet:
        # Reusing the previous series set of the resource preserves the data that is cached on it.
        digest = xxh3_128_intdigest(extracted_attributes, DIGEST_SEED)
        previous_digest, series_set = self._series_sets.get(resource, (0, None))
        if series_set is None or previous_digest != digest or series_set.metrics != metrics:
            attributes = self._parser.split_attributes(extracted_attributes)
            sets = {encoded: self._get_attribute_set(resource, encoded) for encoded in set(attributes)}
            series_set = SeriesSet(resource, metrics, tuple(map(sets.__getitem__, attributes)))
            self._series_sets[resource] = (digest, series_set)
        return series_set

    def _get_attribute_set(self, resource: Resource, encoded: bytes) -> AttributeSet:
        attribute_set: AttributeSet | None = self._interned_objects.get((resource, encoded))
        if attribute_set is None:
            attribute_set = AttributeSet(encoded, self._parser.data_type.attributes_field)
            self._interned_objects[resource, encoded] = attribute_set
        return attribute_set
