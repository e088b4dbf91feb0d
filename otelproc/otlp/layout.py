"""The byte offsets of the words and attributes in the encoded metrics of a resource.

The values differ between scrapes and between nodes, but their offsets do not. A `MetricsLayout` is built
by scanning the fields once, and applies to any input that differs only in its words and attributes.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from struct import Struct
from weakref import WeakValueDictionary

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from opentelemetry.proto.metrics.v1 import metrics_pb2

from otelproc.otlp.columns import PointFormat, WordLayout, get_word_layout
from otelproc.pdata.batch import METRIC_DATA_TYPES, DataType, Metric
from otelproc.pdata.bodies import NO_RECORDED_VALUE_FLAG, WORD_BYTES
from otelproc.pdata.interning import create_interner
from otelproc.pdata.protobuf import (
    DELIMITED,
    FIXED64,
    MAX_POINTS,
    VARINT,
    MalformedError,
    TooLargeError,
    iter_fields,
)

_DATA_TYPES_BY_TAG = {data_type.data_field << 3 | DELIMITED: data_type for data_type in METRIC_DATA_TYPES}
_POINT_TAG = 1 << 3 | DELIMITED
_TIMESTAMP_TAG = 3 << 3 | FIXED64
_AS_DOUBLE_TAG = 4 << 3 | FIXED64
_AS_INT_TAG = 6 << 3 | FIXED64
_OTHER_VALUE_TAGS = {_AS_DOUBLE_TAG: _AS_INT_TAG, _AS_INT_TAG: _AS_DOUBLE_TAG}
_WORD_FIELD_TYPES = (FieldDescriptor.TYPE_DOUBLE, FieldDescriptor.TYPE_FIXED64, FieldDescriptor.TYPE_BYTES)
_ZERO_WORD = bytes(WORD_BYTES)
_BYTES_PER_POINT = 150
_intern_value = create_interner(256)

_interned_metrics: WeakValueDictionary[tuple[bytes, bytes, DataType, bytes], Metric] = WeakValueDictionary()


class NonCanonicalEncodingError(MalformedError):
    """The input is valid protobuf that no known sender produces. Serializing it again makes it canonical."""


def _get_metric(scope: bytes, header: bytes, data_type: DataType, data_header: bytes) -> Metric:
    """Return the one Metric instance that has these encoded fields."""
    key = (scope, header, data_type, data_header)
    metric = _interned_metrics.get(key)
    if metric is not None:
        return metric
    header_message = metrics_pb2.Metric.FromString(header)
    # Both histogram types have their temporality in the same field number as Sum.
    has_temporality = data_type not in (DataType.GAUGE, DataType.SUMMARY)
    data_message = metrics_pb2.Sum.FromString(data_header if has_temporality else b"")
    scope_name = metrics_pb2.ScopeMetrics.FromString(scope).scope.name
    has_prometheus_type = any(pair.key == "prometheus.type" for pair in header_message.metadata)
    metric = Metric(
        header_message.name,
        data_type,
        scope,
        header,
        data_header,
        header_message.description,
        header_message.unit,
        is_monotonic=data_type is DataType.SUM and data_message.is_monotonic,
        is_delta=data_message.aggregation_temporality == metrics_pb2.AGGREGATION_TEMPORALITY_DELTA,
        has_prometheus_name=has_prometheus_type or scope_name.endswith("prometheusreceiver"),
    )
    _interned_metrics[key] = metric
    return metric


def _compile_struct(byte_ranges: Iterable[tuple[int, int]]) -> Struct:
    """Return a Struct that unpacks each (start, end) of `byte_ranges`, which must be in ascending order."""
    formats = ["<"]
    previous_end = 0
    for start, end in byte_ranges:
        formats.append(f"{start - previous_end}x{end - start}s")
        previous_end = end
    return Struct("".join(formats))


@cache
def _get_word_containers(descriptor: Descriptor) -> dict[int, Descriptor | None]:
    """Map the tag of each delimited field that can have words to its message type, or to None if it has none.

    Any content of a word is valid, so words exclude strings and varints.
    """
    return {
        field.number << 3 | DELIMITED: field.message_type
        for field in descriptor.fields
        if field.type in _WORD_FIELD_TYPES or (field.message_type and field.message_type.name != "KeyValue")
    }


def _iter_word_offsets(data: bytes, descriptor: Descriptor, tag: int, start: int, end: int) -> Iterator[int]:
    """Yield the offsets of the words in the field of `descriptor` whose payload is `data[start:end]`."""
    if tag & 7 == FIXED64:
        yield start
        return
    containers = _get_word_containers(descriptor)
    if child_descriptor := containers.get(tag):
        for child_tag, _, child_start, child_end in iter_fields(data, start, end):
            yield from _iter_word_offsets(data, child_descriptor, child_tag, child_start, child_end)
    elif tag in containers:
        yield from range(start, end - WORD_BYTES + 1, WORD_BYTES)


class _LayoutBuilder:
    """Scans `data` once and records the format and the offsets of each point."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.metrics: list[Metric] = []
        self.point_formats: list[PointFormat] = []
        self.word_offsets: list[int] = []
        self.attribute_ranges: list[tuple[int, int]] = []

    def scan_metric(self, scope: bytes, start: int, end: int) -> None:
        data = self.data
        header_fields = []
        data_header_fields = []
        data_type = None
        for tag, field_start, payload_start, field_end in iter_fields(data, start, end):
            if tag not in _DATA_TYPES_BY_TAG:
                header_fields.append(data[field_start:field_end])
                continue
            if data_type is not None:
                raise NonCanonicalEncodingError("a metric has more than one data field")
            data_type = _DATA_TYPES_BY_TAG[tag]
            for inner_tag, inner_start, point_start, inner_end in iter_fields(data, payload_start, field_end):
                if inner_tag == _POINT_TAG:
                    self._scan_point(data_type, point_start, inner_end)
                else:
                    data_header_fields.append(data[inner_start:inner_end])
        if data_type is not None:
            metric = _get_metric(scope, b"".join(header_fields), data_type, b"".join(data_header_fields))
            self.metrics += [metric] * (len(self.point_formats) - len(self.metrics))

    def _scan_point(self, data_type: DataType, start: int, end: int) -> None:
        data = self.data
        attribute_tag = data_type.attributes_field << 3 | DELIMITED
        flags_tag = data_type.flags_field << 3 | VARINT
        attributes_start = attributes_end = 0
        flags = 0
        word_offsets: list[int] = []
        word_indices_by_tag: dict[int, int] = {}
        for tag, field_start, payload_start, field_end in iter_fields(data, start, end):
            if tag == attribute_tag:
                if attributes_end and attributes_end != field_start:
                    raise NonCanonicalEncodingError("the attributes of a point are not contiguous")
                attributes_start = attributes_start or field_start
                attributes_end = field_end
            elif tag == flags_tag:
                flags = data[payload_start]
            else:
                # Of the two value fields, the later one applies.
                word_indices_by_tag.pop(_OTHER_VALUE_TAGS.get(tag, 0), None)
                word_indices_by_tag[tag] = len(word_offsets)
                descriptor = data_type.point_class.DESCRIPTOR
                word_offsets += _iter_word_offsets(data, descriptor, tag, payload_start, field_end)
        if not attributes_end:
            attributes_start = attributes_end = end

        template = bytearray(data[start:attributes_start] + data[attributes_end:end])
        attribute_bytes = attributes_end - attributes_start
        body_offsets = [
            offset - start - (attribute_bytes if offset > attributes_start else 0) for offset in word_offsets
        ]
        for offset in body_offsets:
            template[offset : offset + WORD_BYTES] = _ZERO_WORD
        has_no_value_flag = bool(flags & NO_RECORDED_VALUE_FLAG)
        value_indices_by_tag = word_indices_by_tag if data_type.is_number and not has_no_value_flag else {}
        point_format = PointFormat(
            template=bytes(template),
            word_offsets=tuple(body_offsets),
            timestamp_index=word_indices_by_tag.get(_TIMESTAMP_TAG),
            double_index=value_indices_by_tag.get(_AS_DOUBLE_TAG),
            integer_index=value_indices_by_tag.get(_AS_INT_TAG),
            is_value_zero=not (data_type.is_number or has_no_value_flag),
        )
        self.point_formats.append(point_format)
        self.word_offsets += word_offsets
        self.attribute_ranges.append((attributes_start, attributes_end))
        if len(self.point_formats) > MAX_POINTS:
            raise TooLargeError(f"a resource has more than {MAX_POINTS:,} points; send smaller batches")


class MetricsLayout:
    def __init__(self, data: bytes, scopes: Iterable[tuple[bytes, Sequence[int]]]) -> None:
        """`data` is the concatenated metrics. `scopes` has each scope's header and its metrics' sizes."""
        builder = _LayoutBuilder(data)
        offset = 0
        for scope, metric_sizes in scopes:
            for size in metric_sizes:
                builder.scan_metric(scope, offset, offset + size)
                offset += size
        self.metrics = _intern_value(tuple(builder.metrics))
        self.words: WordLayout = get_word_layout(builder.word_offsets, tuple(builder.point_formats))
        self.unpack_attributes = _compile_struct(builder.attribute_ranges).unpack_from
        starts, ends = zip(*builder.attribute_ranges, (len(data), 0), strict=True)
        self._unpack_other_fields = _compile_struct(zip((0, *ends), starts, strict=False)).unpack_from
        self._invariant_bytes = self._extract_invariant_bytes(data)
        self.size_bytes = _BYTES_PER_POINT * len(self.metrics) + 3 * len(self._invariant_bytes)

    def _extract_invariant_bytes(self, data: bytes) -> bytes:
        masked_data = bytearray(data)
        self.words.extract_words(masked_data)
        return b"".join(self._unpack_other_fields(masked_data))

    def matches_data(self, data: bytes) -> bool:
        return self._extract_invariant_bytes(data) == self._invariant_bytes
