"""Reference codecs for OTLP and remote write. They use the protobuf library, not otelproc's code."""

import struct
from typing import NamedTuple

import cramjam
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
from opentelemetry.proto.metrics.v1 import metrics_pb2

POWER_METRIC = "DCGM_FI_DEV_POWER_USAGE"
STALE = "stale"
_STALE_MARKER_BITS = 0x7FF0000000000002


def build_key_values(attributes):
    return [KeyValue(key=key, value=AnyValue(string_value=str(value))) for key, value in attributes.items()]


def to_nanoseconds(seconds):
    return round(seconds * 1000) * 1_000_000


def make_gauge(time_seconds, value=300.0, name=POWER_METRIC, **attributes):
    point = metrics_pb2.NumberDataPoint(
        time_unix_nano=to_nanoseconds(time_seconds), attributes=build_key_values(attributes)
    )
    if value is STALE:
        point.flags = 1
    else:
        point.as_double = value
    return metrics_pb2.Metric(
        name=name, gauge={"data_points": [point]}, metadata=build_key_values({"prometheus.type": "gauge"})
    )


def make_gpu_gauges(time_seconds, host="n1", indices=range(8), value=300.0, name=POWER_METRIC, **attributes):
    return [
        make_gauge(time_seconds, value, name, Hostname=host, gpu=index, **attributes) for index in indices
    ]


def encode_request(metrics, resource=None):
    scopes = [{"scope": {"name": "test"}, "metrics": metrics}]
    resources = [{"resource": {"attributes": build_key_values(resource or {})}, "scope_metrics": scopes}]
    return metrics_pb2.MetricsData(resource_metrics=resources).SerializeToString()


class DecodedPoint(NamedTuple):
    name: str
    labels: dict
    time_seconds: float
    value: object


def decode_points(body):
    points = []
    for resource in metrics_pb2.MetricsData.FromString(body).resource_metrics:
        for metric in (metric for scope in resource.scope_metrics for metric in scope.metrics):
            for point in getattr(metric, metric.WhichOneof("data")).data_points:
                labels = {pair.key: pair.value.string_value for pair in point.attributes}
                assert len(labels) == len(point.attributes)
                value = STALE if point.flags & 1 else getattr(point, "as_double", None)
                points.append(
                    DecodedPoint(metric.name, labels, point.time_unix_nano // 1_000_000 / 1000, value)
                )
    return points


def _convert_any_value(value):
    field_name = value.WhichOneof("value")
    if field_name == "kvlist_value":
        return {pair.key: _convert_any_value(pair.value) for pair in value.kvlist_value.values}
    if field_name == "array_value":
        return [_convert_any_value(element) for element in value.array_value.values]
    return getattr(value, field_name)


def decode_events(body):
    """Return each log record as a `DecodedPoint` whose value is the record's body."""
    scopes = (scope for resource in LogsData.FromString(body).resource_logs for scope in resource.scope_logs)
    return [
        DecodedPoint(
            record.event_name,
            {pair.key: _convert_any_value(pair.value) for pair in record.attributes},
            record.time_unix_nano / 1e9,
            _convert_any_value(record.body),
        )
        for scope in scopes
        for record in scope.log_records
    ]


def _format_message_descriptor(name, *fields):
    """Return a message descriptor in text format. Each of `fields` is "name number label type"."""
    declarations = []
    for field_name, field_number, label, field_type in map(str.split, fields):
        if field_type.startswith("."):
            type_text = f'type: TYPE_MESSAGE type_name: "{field_type}"'
        else:
            type_text = f"type: TYPE_{field_type}"
        declarations.append(
            f'field {{name: "{field_name}" number: {field_number} label: LABEL_{label} {type_text}}}'
        )
    return f'message_type {{name: "{name}" {" ".join(declarations)}}}'


_REMOTE_WRITE_DESCRIPTOR = 'name: "write.proto" syntax: "proto3" ' + " ".join(
    [
        _format_message_descriptor("Write", "series 1 REPEATED .Series"),
        _format_message_descriptor(
            "Series",
            "labels 1 REPEATED .Label",
            "samples 2 REPEATED .Sample",
            "exemplars 3 REPEATED .Exemplar",
            "histograms 4 REPEATED BYTES",
        ),
        _format_message_descriptor("Label", "name 1 OPTIONAL STRING", "value 2 OPTIONAL STRING"),
        _format_message_descriptor("Sample", "bits 1 OPTIONAL FIXED64", "time 2 OPTIONAL INT64"),
        _format_message_descriptor(
            "Exemplar", "labels 1 REPEATED .Label", "value 2 OPTIONAL DOUBLE", "time 3 OPTIONAL INT64"
        ),
    ]
)
_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_REMOTE_WRITE_DESCRIPTOR, descriptor_pb2.FileDescriptorProto()))
ReferenceWriteRequest = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Write"))


def decompress_record(record):
    """Return the body of a queued remote write 1.0 request, after the prefix that marks it as out of order."""
    order_prefix, _, compressed_body = record.partition(b"\x70\x01")
    return order_prefix.removeprefix(b"\x68\x01") + bytes(cramjam.snappy.decompress_raw(compressed_body))


def decode_remote_write(body):
    """Decode a remote-write request, and assert the invariants that every request must satisfy."""
    points = []
    label_sets = set()
    for series in ReferenceWriteRequest.FromString(body).series:
        names = [label.name for label in series.labels]
        labels = {label.name: label.value for label in series.labels}
        assert names == sorted(set(names))
        assert all(labels.values())
        key = tuple(labels.items())
        assert key not in label_sets, f"duplicate series in one request: {labels}"
        label_sets.add(key)
        assert len(series.samples) + len(series.histograms) == 1
        name = labels.pop("__name__")
        for sample in series.samples:
            (value,) = struct.unpack("<d", struct.pack("<Q", sample.bits))
            points.append(
                DecodedPoint(
                    name,
                    labels,
                    sample.time / 1000,
                    STALE if sample.bits == _STALE_MARKER_BITS else value,
                )
            )
    return points
