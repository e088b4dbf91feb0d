"""The batch: the data points of one resource, stored in columns.

A node reports the same series in every scrape, so consecutive batches share one `SeriesSet` and only their
timestamps and values are new. A component that derives data from a series set stores it in that
object's `cache` under its own `CacheKey`, and thus computes it once.
"""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from opentelemetry.proto.metrics.v1 import metrics_pb2

from otelproc.pdata.attributes import decode_attributes, encode_attributes
from otelproc.pdata.bodies import PointBodies
from otelproc.pdata.cache import CacheKey, DerivedCache, create_cache
from otelproc.pdata.interning import create_interner
from otelproc.pdata.protobuf import encode_delimited
from otelproc.runtime.arrays import BoolArray, FloatArray, WordArray

NO_RECORDED_VALUE_BITS = np.uint64(0x7FF0_0000_0000_0002)
"""The NaN that Prometheus uses as its stale marker."""
NO_RECORDED_VALUE: float = struct.unpack("<d", struct.pack("<Q", NO_RECORDED_VALUE_BITS))[0]
"""Marks a point without a recorded value. Compare with `is` in a list, or use `is_no_recorded_value`."""


def is_no_recorded_value(values: FloatArray) -> BoolArray:
    return np.equal(values.view(np.uint64), NO_RECORDED_VALUE_BITS)


def convert_to_list(values: FloatArray) -> list[float]:
    """Return `values` as a list, in which each stale marker is the object NO_RECORDED_VALUE."""
    value_list: list[float] = values.tolist()
    for row in is_no_recorded_value(values).nonzero()[0].tolist():
        value_list[row] = NO_RECORDED_VALUE
    return value_list


class DataType(Enum):
    """The type of a point, with its protobuf field numbers and message class.

    `data_field` is a field of Metric. `attributes_field` and `flags_field` are fields of the point.
    """

    GAUGE = (5, 7, 8, metrics_pb2.NumberDataPoint)
    SUM = (7, 7, 8, metrics_pb2.NumberDataPoint)
    HISTOGRAM = (9, 9, 10, metrics_pb2.HistogramDataPoint)
    EXPONENTIAL_HISTOGRAM = (10, 1, 10, metrics_pb2.ExponentialHistogramDataPoint)
    SUMMARY = (11, 7, 8, metrics_pb2.SummaryDataPoint)
    # Log records and spans are also treated as points. No Metric encloses them, so `data_field` is 0.
    LOG = (0, 6, 0, None)
    SPAN = (0, 9, 0, None)

    def __init__(self, data_field: int, attributes_field: int, flags_field: int, point_class: Any) -> None:
        self.data_field = data_field
        self.attributes_field = attributes_field
        self.flags_field = flags_field
        self.point_class = point_class
        self.is_number = point_class is metrics_pb2.NumberDataPoint


METRIC_DATA_TYPES = tuple(data_type for data_type in DataType if data_type.data_field)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Resource:
    encoded: bytes
    """The encoded fields of ResourceMetrics, except for its scopes."""
    attributes: Mapping[str, str]
    cache: DerivedCache = field(default_factory=create_cache)

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, str]) -> Self:
        return cls(encode_delimited(1, encode_attributes(attributes.items(), 1)), attributes)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Metric:
    name: str
    data_type: DataType
    scope: bytes
    """The encoded fields of ScopeMetrics, except for its metrics."""
    header: bytes
    """The encoded fields of Metric, except for its data."""
    data_header: bytes = b""
    """The encoded fields of the data message, such as Sum, except for its points."""
    description: str = ""
    unit: str = ""
    is_monotonic: bool = False
    is_delta: bool = False
    has_prometheus_name: bool = False
    """If true, `name` is already a Prometheus name and is not translated."""
    retains_final_value: bool = False
    """If true, /metrics keeps serving a series' last value after its stale marker, so that it is scraped."""
    extra_attribute: tuple[str, str] | None = None
    """An additional attribute of all points. Series that differ only in it can share an attribute set."""
    cache: DerivedCache = field(default_factory=create_cache)

    @classmethod
    def create_gauge(cls, name: str, description: str) -> Self:
        """Return a gauge in otelproc's own instrumentation scope."""
        header = metrics_pb2.Metric(name=name, description=description).SerializeToString()
        return cls(
            name, DataType.GAUGE, SELF_SCOPE, header, description=description, has_prometheus_name=True
        )

    @classmethod
    def create_counter(cls, name: str, description: str) -> Self:
        """Return a cumulative monotonic sum in otelproc's own instrumentation scope."""
        return replace(
            cls.create_gauge(name, description),
            data_type=DataType.SUM,
            data_header=CUMULATIVE_MONOTONIC_HEADER,
            is_monotonic=True,
        )


CUMULATIVE_MONOTONIC_HEADER = b"\x10\x02\x18\x01"
SELF_SCOPE = encode_delimited(1, encode_delimited(1, b"otelproc"))
SELF_RESOURCE = Resource.from_attributes({"service.name": "otelproc"})


type AttributePairs = tuple[tuple[str, str], ...]

encode_shared_attributes = lru_cache(maxsize=256)(encode_attributes)
"""Encodes AttributePairs. A job's series are built together, so a small cache lets them share the result."""
_intern_value = create_interner(256)


@dataclass(eq=False, slots=True, weakref_slot=True)
class AttributeSet:
    """The attributes of a point. All points of a resource with equal attributes share one instance."""

    own_attributes: bytes
    """The encoded attributes, except for `shared_attributes`, which follow them."""
    field_number: int
    """The protobuf field number of the encoded KeyValue fields."""
    identity_attributes: bytes | None = None
    """The encoded attributes before otelproc added its own. If None, all attributes identify the series."""
    attribution: object = None
    """The result of the slurm processor: the device and the jobs to which it is allocated."""
    shared_attributes: tuple[bytes, ...] = ()
    """Encoded attributes that many sets have, such as those of a job, and that are therefore not copied."""
    is_superseded: bool = False
    """If true, `identity_attributes` now has other added attributes, and the points are stale markers."""
    classification: object = None
    """The slurm processor's cache for an attribute set of its input."""

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[str, str]], *shared_pairs: AttributePairs) -> Self:
        """Return an attribute set for the points of a gauge or a sum."""
        field_number = DataType.GAUGE.attributes_field
        shared_attributes = tuple([encode_shared_attributes(group, field_number) for group in shared_pairs])
        return cls(
            encode_attributes(pairs, field_number),
            field_number,
            shared_attributes=_intern_value(shared_attributes),
        )

    @classmethod
    def from_identity(cls, identity_pairs: Iterable[tuple[str, str]], *shared_pairs: AttributePairs) -> Self:
        """Return an attribute set whose series gets a stale marker when `shared_pairs` change."""
        attribute_set = cls.from_pairs(identity_pairs, *shared_pairs)
        attribute_set.identity_attributes = attribute_set.own_attributes = _intern_value(
            attribute_set.own_attributes
        )
        return attribute_set

    @property
    def encoded(self) -> bytes:
        return b"".join((self.own_attributes, *self.shared_attributes))

    def to_dict(self) -> dict[str, str]:
        return decode_attributes(self.encoded, self.field_number)


@dataclass(eq=False, slots=True, weakref_slot=True)
class SeriesSet:
    """The series of a batch: one metric and one attribute set per row."""

    resource: Resource
    metrics: tuple[Metric, ...]
    attribute_sets: tuple[AttributeSet, ...]
    job_independent_cache: DerivedCache = field(default_factory=create_cache)
    """A cache that is shared with the series sets that differ from this one only in their job attributes."""
    cache: DerivedCache = field(default_factory=create_cache)

    def select_rows(self, rows: Sequence[int]) -> SeriesSet:
        return SeriesSet(
            self.resource, _select_items(self.metrics, rows), _select_items(self.attribute_sets, rows)
        )


def _select_items[Item](column: Sequence[Item], rows: Sequence[int]) -> tuple[Item, ...]:
    return tuple(map(column.__getitem__, rows))


_SUBSETS_KEY = CacheKey[dict[tuple[int, ...], SeriesSet]]()
"""The series sets that the latest `Batch.split_by_key` produced, by their rows."""


@dataclass(slots=True, eq=False)
class Batch:
    """A batch has at least one row and is never modified, because several exporters share an instance."""

    series_set: SeriesSet
    value_column: FloatArray
    """NO_RECORDED_VALUE for a point without a value. Other histogram and summary points have 0."""
    distinct_timestamps_ns: Sequence[int]
    """The distinct timestamps in ascending order. A scrape usually has only one."""
    timestamp_column: WordArray | None = None
    """The timestamp of each row, or None if all rows have the same one."""
    decoded_bodies: PointBodies | None = None
    """None for gauge or sum points that have only a timestamp and a value."""
    unedited_batch: Batch | None = None
    """The attributed batch before a processor changed its attributes. Deriving processors read that one."""

    @classmethod
    def from_values(cls, series_set: SeriesSet, time_ns: int, values: ArrayLike) -> Self:
        """Return a batch of gauge or sum points that all have the timestamp `time_ns`."""
        return cls(series_set, np.asarray(values, np.float64), (time_ns,))

    @classmethod
    def from_columns(
        cls, series_set: SeriesSet, timestamps_ns: WordArray, values: FloatArray, bodies: PointBodies | None
    ) -> Self:
        # Comparing bytes takes a fraction of the time of an array reduction.
        timestamp_bytes = timestamps_ns.tobytes()
        if timestamp_bytes.startswith(timestamp_bytes[timestamps_ns.itemsize :]):
            return cls(series_set, values, timestamps_ns[:1].tolist(), None, bodies)
        return cls(series_set, values, sorted(set(timestamps_ns.tolist())), timestamps_ns, bodies)

    def __len__(self) -> int:
        return len(self.value_column)

    @property
    def timestamps_ns(self) -> list[int]:
        """A new list with the timestamp of each row."""
        if self.timestamp_column is None:
            return [*self.distinct_timestamps_ns] * len(self)
        timestamps_ns: list[int] = self.timestamp_column.tolist()
        return timestamps_ns

    @property
    def values(self) -> list[float]:
        """A new list with the elements of `value_column`."""
        return convert_to_list(self.value_column)

    def get_bodies(self) -> PointBodies:
        """Return the encoded OTLP fields of each point, except for its attributes."""
        if self.decoded_bodies is not None:
            return self.decoded_bodies
        timestamps_ns = (
            self.distinct_timestamps_ns[0] if self.timestamp_column is None else self.timestamp_column
        )
        return PointBodies.from_doubles(
            timestamps_ns, self.value_column, ~is_no_recorded_value(self.value_column)
        )

    def replace_series_set(self, series_set: SeriesSet) -> Batch:
        return Batch(
            series_set,
            self.value_column,
            self.distinct_timestamps_ns,
            self.timestamp_column,
            self.decoded_bodies,
        )

    def select_rows(self, rows: Sequence[int], series_set: SeriesSet | None = None) -> Batch:
        """Return a batch of `rows`. `series_set` is a cached result of `SeriesSet.select_rows(rows)`."""
        series_set = series_set or self.series_set.select_rows(rows)
        row_indices = np.asarray(rows, np.intp)
        values = self.value_column[row_indices]
        bodies = self.decoded_bodies and self.decoded_bodies.select_rows(rows)
        if self.timestamp_column is None:
            return Batch(series_set, values, self.distinct_timestamps_ns, None, bodies)
        return Batch.from_columns(series_set, self.timestamp_column[row_indices], values, bodies)

    def split_by_key(self, keys: Sequence[int]) -> Iterator[tuple[int, Batch]]:
        """Yield each distinct key with a batch of its rows, in ascending order. `keys` has one per row."""
        rows_by_key: dict[int, list[int]] = {}
        for row, key in enumerate(keys):
            rows_by_key.setdefault(key, []).append(row)
        cached_subsets = self.series_set.cache.get(_SUBSETS_KEY) or {}
        subsets = {}
        for key, rows in sorted(rows_by_key.items()):
            subset_key = tuple(rows)
            subset = cached_subsets.get(subset_key) or self.series_set.select_rows(rows)
            subsets[subset_key] = subset
            yield key, self.select_rows(rows, subset)
        self.series_set.cache[_SUBSETS_KEY] = subsets


type TimedBatch = tuple[Batch, int]
"""A batch, and the time in nanoseconds at which its request arrived or its timer ran."""
