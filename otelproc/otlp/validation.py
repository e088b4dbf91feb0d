"""Validates a received OTLP request and counts its points, without allocating an object per point."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from google.protobuf.message import DecodeError
from opentelemetry.proto.metrics.v1 import metrics_pb2

from otelproc.pdata.batch import METRIC_DATA_TYPES, Batch
from otelproc.pdata.protobuf import MAX_POINTS, MalformedError, TooLargeError, build_message_classes

_DATA_FIELD_NAMES = [data_type.name.lower() for data_type in METRIC_DATA_TYPES]
_PACKABLE_TYPES = frozenset(range(1, 19)) - {
    FieldDescriptor.TYPE_STRING,
    FieldDescriptor.TYPE_BYTES,
    FieldDescriptor.TYPE_MESSAGE,
}


def _add_merging_declarations(
    descriptor: Descriptor, timestamp_names: Container[str], messages: dict[str, list[str]]
) -> None:
    """Add `descriptor` and its nested types to `messages`, with repeated message fields declared singular.

    Protobuf then merges each item into the previous one. It validates every byte, as a normal parse does,
    but allocates almost no memory for any number of items. Timestamps are declared repeated to collect them.
    """
    declarations: list[str] = []
    messages[descriptor.name] = declarations
    for field in descriptor.fields:
        if field.message_type is not None:
            field_type = field.message_type.name
            if field_type not in messages:
                _add_merging_declarations(field.message_type, timestamp_names, messages)
        else:
            scalar_type = FieldDescriptorProto.Type.Name(field.type)  # type: ignore[arg-type]
            field_type = scalar_type.removeprefix("TYPE_").lower().replace("enum", "int32")
            if field.name in timestamp_names or (field.is_repeated and field.type in _PACKABLE_TYPES):
                field_type = f"repeated {field_type}"
        declarations.append(f"{field_type} {field.name} {field.number}")


def build_validating_parser(request_class: Any, timestamp_names: Container[str]) -> Callable[[bytes], Any]:
    """Return a function that parses a request into one merged message, or raises MalformedError.

    Each field in `timestamp_names` is a list with the values of all merged items.
    """
    message_name = request_class.DESCRIPTOR.name
    messages: dict[str, list[str]] = {}
    _add_merging_declarations(request_class.DESCRIPTOR, timestamp_names, messages)
    merging_class = build_message_classes("merging", messages)[message_name]

    def parse_request(request: bytes) -> Any:
        try:
            return merging_class.FromString(request)
        except DecodeError as error:
            reason = str(error).rpartition("': ")[2]
            raise MalformedError(f"the body is not OTLP {message_name} in protobuf: {reason}") from None

    return parse_request


_parse_metrics_request = build_validating_parser(metrics_pb2.MetricsData, ["time_unix_nano"])


def enforce_point_limit(point_count: int) -> int:
    """Return `point_count`, or raise TooLargeError if it exceeds MAX_POINTS."""
    if point_count > MAX_POINTS:
        raise TooLargeError(f"the request has more than {MAX_POINTS:,} points; send smaller batches")
    return point_count


def _parse_timestamp_columns(request: bytes) -> list[Any]:
    """Return the timestamps of all points, in one sequence per data type."""
    metrics = _parse_metrics_request(request).resource_metrics.scope_metrics.metrics
    return [getattr(metrics, name).data_points.time_unix_nano for name in _DATA_FIELD_NAMES]


class RequestSummary(NamedTuple):
    point_count: int
    """For metrics, this counts only the points that have a timestamp."""
    timestamp_count: int
    """The number of distinct timestamps. It is 0 for logs and traces."""
    max_resource_point_count: int | None = None
    """The number of points in the largest resource, if it is known."""

    @classmethod
    def from_batches(cls, batches: Sequence[Batch]) -> RequestSummary:
        point_counts = list(map(len, batches))
        metric_batches = [batch for batch in batches if batch.series_set.metrics[0].data_type.data_field]
        timestamps_ns = {time_ns for batch in metric_batches for time_ns in batch.distinct_timestamps_ns}
        return cls(sum(point_counts), len(timestamps_ns), max(point_counts, default=0))


def validate_metrics_request(request: bytes) -> RequestSummary:
    """Raise MalformedError or TooLargeError if `request` is invalid."""
    columns = _parse_timestamp_columns(request)
    point_count = enforce_point_limit(sum(map(len, columns)))
    timestamps_ns = set[int]().union(*(column[:] for column in columns))
    return RequestSummary(point_count, len(timestamps_ns))


def get_newest_time_ns(request: bytes, limit_ns: int) -> int:
    """Return the newest timestamp that is at most `limit_ns`, or 0 if there is none."""
    columns = _parse_timestamp_columns(request)
    return max(
        (time_ns for column in columns for time_ns in set(column[:]) if time_ns <= limit_ns), default=0
    )
