"""Splits a large OTLP request into parts that a pipeline can each process in a fraction of a second."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from otelproc.otlp.decoder import (
    MAX_DECODED_BYTES,
    MAX_PART_POINTS,
    MAX_UNSPLIT_POINTS,
    encode_header_fields,
    enforce_item_limit,
)
from otelproc.otlp.encoder import Payload
from otelproc.otlp.validation import RequestSummary, enforce_point_limit
from otelproc.pdata.batch import METRIC_DATA_TYPES
from otelproc.pdata.protobuf import TooLargeError, build_message_classes, encode_delimited

MAX_PART_TIMESTAMPS = 250
"""Each distinct timestamp of a resource costs as much to process as a scrape, even if it has one point."""
MAX_RESOURCES = 20_000

_MESSAGE_CLASSES = build_message_classes(
    "split",
    {
        "Request": ["repeated bytes resources 1"],
        # The resource and scope messages of all signals have these field numbers.
        "Parent": ["repeated bytes header 1", "repeated bytes children 2", "bytes schema_url 3"],
        "Metric": [f"Data {data_type.name} {data_type.data_field}" for data_type in METRIC_DATA_TYPES],
        "Data": ["repeated bytes points 1"],
        "Point": ["fixed64 time_ns 3"],
    },
)


class _Envelope(NamedTuple):
    """The fields that enclose the points of one metric, or the log records or spans of one scope."""

    scope_header: bytes
    metric_header: bytes = b""
    data_field: int = 0
    data_header: bytes = b""

    def encode_points(self, points: Sequence[bytes]) -> bytes:
        """Return `points` as fields of the scope message."""
        if not self.data_field:
            return b"".join([encode_delimited(2, record) for record in points])
        data = self.data_header + b"".join([encode_delimited(1, point) for point in points])
        return encode_delimited(2, self.metric_header + encode_delimited(self.data_field, data))


class _ResourcePart(NamedTuple):
    encoded: bytes
    point_count: int
    timestamp_count: int


def is_too_large(request: bytes, summary: RequestSummary) -> bool:
    """Return True if `request` must be split before a pipeline processes it."""
    if summary.point_count > MAX_UNSPLIT_POINTS or summary.timestamp_count > MAX_PART_TIMESTAMPS:
        return True
    # `summary` omits points without a timestamp, so they are detected by the size of the request.
    if len(request) > min(65536 + 2000 * summary.point_count, MAX_DECODED_BYTES):
        return True
    if summary.point_count <= MAX_PART_POINTS:
        return False
    if summary.max_resource_point_count is not None:
        return summary.max_resource_point_count > MAX_PART_POINTS
    # The point count of the largest resource is estimated from its share of the bytes.
    largest_resource_bytes = max(map(len, _MESSAGE_CLASSES["Request"].FromString(request).resources))
    return summary.point_count * largest_resource_bytes > MAX_PART_POINTS * len(request)


def _iter_envelopes(
    scopes: Sequence[bytes], has_metrics: bool
) -> Iterator[tuple[_Envelope, Sequence[bytes]]]:
    """Yield each envelope in `scopes` with its encoded points."""
    for scope in map(_MESSAGE_CLASSES["Parent"].FromString, enforce_item_limit(scopes)):
        scope_header = encode_header_fields(scope.header, scope.schema_url)
        if not has_metrics:
            yield _Envelope(scope_header), scope.children
            continue
        for metric in map(_MESSAGE_CLASSES["Metric"].FromString, enforce_item_limit(scope.children)):
            data_fields = metric.ListFields()
            if not data_fields:
                continue
            for field, _ in data_fields:
                metric.ClearField(field.name)
            field, data = data_fields[-1]
            points = enforce_item_limit(data.points)[:]
            data.ClearField("points")
            envelope = _Envelope(
                scope_header, metric.SerializeToString(), field.number, data.SerializeToString()
            )
            yield envelope, points


def _split_rows(timestamps_ns: Sequence[int]) -> Iterator[list[int]]:
    """Yield the rows of each part, oldest first. Rows with one timestamp stay together if they fit a part."""
    get_timestamp = timestamps_ns.__getitem__
    part_rows: list[int] = []
    timestamp_count = 0
    for _, scrape_rows in groupby(sorted(range(len(timestamps_ns)), key=get_timestamp), get_timestamp):
        while rows := list(islice(scrape_rows, MAX_PART_POINTS)):
            if len(part_rows) + len(rows) > MAX_PART_POINTS or timestamp_count == MAX_PART_TIMESTAMPS:
                yield part_rows
                part_rows = []
                timestamp_count = 0
            part_rows += rows
            timestamp_count += 1
    if part_rows:
        yield part_rows


def _split_resource(encoded: bytes, has_metrics: bool) -> Iterator[_ResourcePart]:
    resource = _MESSAGE_CLASSES["Parent"].FromString(encoded)
    envelopes: list[_Envelope] = []
    points: list[bytes] = []
    envelope_indices: list[int] = []
    for envelope, envelope_points in _iter_envelopes(resource.children, has_metrics):
        if envelope_points:
            enforce_point_limit(len(points) + len(envelope_points))
            points += envelope_points
            envelope_indices += [len(envelopes)] * len(envelope_points)
            envelopes.append(envelope)
    point_class = _MESSAGE_CLASSES["Point"]
    timestamps_ns = [point_class.FromString(point).time_ns if has_metrics else 0 for point in points]

    def encode_rows(rows: list[int]) -> bytes:
        entries = [
            (envelopes[index], [points[row] for row in envelope_rows])
            for index, envelope_rows in groupby(sorted(rows), envelope_indices.__getitem__)
        ]
        fields = [encode_header_fields(resource.header, resource.schema_url)]
        for scope_header, scope_entries in groupby(entries, lambda entry: entry[0].scope_header):
            children = [
                envelope.encode_points(selected_points) for envelope, selected_points in scope_entries
            ]
            fields.append(encode_delimited(2, scope_header + b"".join(children)))
        return b"".join(fields)

    for rows in _split_rows(timestamps_ns):
        timestamp_count = len({timestamps_ns[row] for row in rows})
        yield _ResourcePart(encode_delimited(1, encode_rows(rows)), len(rows), timestamp_count)


def split_request(request: bytes, signal_name: str) -> list[Payload]:
    """Split a validated `request`. The largest requests take seconds, so call this in a thread."""
    resources = _MESSAGE_CLASSES["Request"].FromString(request).resources
    if len(resources) > MAX_RESOURCES:
        raise TooLargeError(f"the request has more than {MAX_RESOURCES:,} resources; send smaller batches")
    # Every part repeats the resource attributes and metric descriptions, which can multiply the size.
    max_total_bytes = 2 * len(request) + (16 << 20)
    total_bytes = 0
    payloads: list[Payload] = []
    fragments: list[bytes] = []
    point_count = 0
    timestamp_count = 0
    for encoded in resources:
        for resource_part in _split_resource(encoded, signal_name == "metrics"):
            if (
                point_count + resource_part.point_count > MAX_PART_POINTS
                or timestamp_count + resource_part.timestamp_count > MAX_PART_TIMESTAMPS
            ):
                payloads.append(Payload(b"".join(fragments), point_count))
                fragments = []
                point_count = 0
                timestamp_count = 0
            fragments.append(resource_part.encoded)
            point_count += resource_part.point_count
            timestamp_count += resource_part.timestamp_count
            total_bytes += len(resource_part.encoded)
            if total_bytes > max_total_bytes:
                raise TooLargeError(
                    "the request's resource attributes and metric descriptions are too large for its "
                    f"number of points: the parts exceed {max_total_bytes:,} bytes; send smaller batches"
                )
    if fragments:
        payloads.append(Payload(b"".join(fragments), point_count))
    enforce_point_limit(sum(payload.point_count for payload in payloads))
    return payloads
