"""Encodes the events that otelproc generates as OTLP log records."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData

_SEVERITY_NUMBERS = {"INFO": 9, "WARN": 13, "ERROR": 17}
_SCALAR_FIELDS = {bool: "bool_value", int: "int_value", float: "double_value", str: "string_value"}


class Event(NamedTuple):
    name: str
    time_ns: int
    attributes: Mapping[str, str]
    body: object
    """A string, number or boolean, or a list or mapping of such values."""
    severity: str = "INFO"


def _set_value(message: AnyValue, value: object) -> None:
    """Fill `message` in place, because constructing nested messages copies each one into its parent."""
    if scalar_field := _SCALAR_FIELDS.get(type(value)):
        setattr(message, scalar_field, value)
    elif isinstance(value, Mapping):
        message.kvlist_value.SetInParent()
        _add_pairs(message.kvlist_value.values, value)
    else:
        assert isinstance(value, list)
        message.array_value.SetInParent()
        for item in value:
            _set_value(message.array_value.values.add(), item)


def _add_pairs(pairs: Any, mapping: Mapping[str, object]) -> None:
    for key, value in mapping.items():
        if value not in (None, ""):
            _set_value(pairs.add(key=key).value, value)


def encode_logs_request(events: Iterable[Event]) -> tuple[bytes, int]:
    """Return an OTLP logs request that contains `events`, and its number of records."""
    request = LogsData()
    resource_logs = request.resource_logs.add()
    _add_pairs(resource_logs.resource.attributes, {"service.name": "otelproc"})
    records = resource_logs.scope_logs.add(scope={"name": "otelproc"}).log_records
    for event in events:
        record = records.add(
            time_unix_nano=event.time_ns,
            event_name=event.name,
            severity_text=event.severity,
            severity_number=_SEVERITY_NUMBERS[event.severity],
        )
        _add_pairs(record.attributes, event.attributes)
        _set_value(record.body, event.body)
    return request.SerializeToString(), len(records)
