"""The conversion of OTLP/JSON to protobuf, compared with protobuf's json_format."""

import base64
import json
import math
import random

import pytest
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
from opentelemetry.proto.metrics.v1.metrics_pb2 import MetricsData
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from otelproc.otlp import json_codec
from otelproc.otlp.json_codec import convert_json_to_protobuf
from otelproc.pdata.protobuf import MalformedError, TooLargeError

ID_NAMES = ("trace_id", "span_id", "parent_span_id")
INTEGERS = [0, "0", 1, "7", 300, 2.0, "1e3", "5.0", 2**31 - 1]
VALUES_BY_CPP_TYPE = {
    FieldDescriptor.CPPTYPE_INT32: [*INTEGERS, -1, "-5"],
    FieldDescriptor.CPPTYPE_UINT32: [*INTEGERS, 2**32 - 1],
    FieldDescriptor.CPPTYPE_INT64: [*INTEGERS, -(2**63), str(2**63 - 1)],
    FieldDescriptor.CPPTYPE_UINT64: [*INTEGERS, 2**64 - 1, str(2**64 - 1)],
    FieldDescriptor.CPPTYPE_DOUBLE: [0, 0.0, -0.0, 3, math.pi, 1e300, "2.5", "NaN", "Infinity", "-Infinity"],
    FieldDescriptor.CPPTYPE_BOOL: [True, False],
    FieldDescriptor.CPPTYPE_STRING: ["", "YQ==", "YWJj" * 50],
}
MISMATCHED_VALUES = [
    1.5,
    "1.5",
    " 1",
    "nan",
    "x",
    "",
    -1,
    2**64,
    10**400,
    "1e999",
    [1],
    [None],
    [[1]],
    'é"\n',
]
"""Each of these is invalid for most field types."""


def generate_value(rng, field, depth):
    """Return one value of `field` in OTLP/JSON and in protobuf's JSON mapping."""
    if field.message_type:
        return (5, 5) if rng.random() < 0.002 else generate_message(rng, field.message_type, depth + 1)
    if field.name in ID_NAMES:
        id_bytes = rng.randbytes(rng.choice((0, 8, 16)))
        return id_bytes.hex(), base64.b64encode(id_bytes).decode()
    if rng.random() < 0.01:
        value = rng.choice(MISMATCHED_VALUES)
    elif field.enum_type:
        value = rng.choice([*field.enum_type.values_by_name, 0, 1, "2", 99, "UNKNOWN_NAME"])
    else:
        value = rng.choice(VALUES_BY_CPP_TYPE[field.cpp_type])
    return value, value


def generate_message(rng, descriptor, depth=0):
    """Return one message in OTLP/JSON and in protobuf's JSON mapping."""
    fields = [field for field in descriptor.fields if not field.containing_oneof]
    fields += [rng.choice(list(oneof.fields)) for oneof in descriptor.oneofs]
    rng.shuffle(fields)
    otlp_message, reference_message = {}, {}
    for field in fields:
        name = rng.choice((field.name, field.json_name))
        if rng.random() > (0.9 if depth < 6 else 0.4):
            continue
        if rng.random() < 0.05:
            values = None, None
        elif field.is_repeated:
            items = [generate_value(rng, field, depth) for _ in range(rng.choice((0, 1, 1, 1, 2, 3)))]
            values = [item[0] for item in items], [item[1] for item in items]
        else:
            values = generate_value(rng, field, depth)
        otlp_message[name], reference_message[name] = values
    if rng.random() < 0.1:
        otlp_message["unknownField"] = reference_message["unknownField"] = {"a": [1, None]}
    return otlp_message, reference_message


def encode_points(points):
    metric = {"gauge": {"dataPoints": points}}
    return json.dumps({"resourceMetrics": [{"scopeMetrics": [{"metrics": [metric]}]}]}).encode()


@pytest.mark.parametrize("request_class", [MetricsData, LogsData, TracesData])
def test_random_requests_are_converted_or_rejected_as_by_json_format(request_class):
    rejected_count = 0
    for seed in range(300):
        request, reference_request = generate_message(random.Random(seed), request_class.DESCRIPTOR)
        body = json.dumps(request).encode()
        try:
            expected = json_format.ParseDict(reference_request, request_class(), ignore_unknown_fields=True)
        except json_format.ParseError, OverflowError:
            rejected_count += 1
            with pytest.raises(MalformedError):
                convert_json_to_protobuf(body, request_class)
        else:
            assert convert_json_to_protobuf(body, request_class) == expected.SerializeToString(), seed
    assert 20 < rejected_count < 200


@pytest.mark.parametrize("name", ["timeUnixNano", "asInt", "asDouble", "flags", "attributes", "exemplars"])
@pytest.mark.parametrize("value", MISMATCHED_VALUES, ids=lambda value: repr(value)[:12])
def test_mismatched_value_is_converted_or_rejected_as_by_json_format(name, value):
    body = encode_points([{name: value}])
    try:
        expected = json_format.Parse(body, MetricsData(), ignore_unknown_fields=True)
    except json_format.ParseError:
        with pytest.raises(MalformedError):
            convert_json_to_protobuf(body)
    else:
        assert convert_json_to_protobuf(body) == expected.SerializeToString()


def test_output_is_correct_when_the_attributes_exceed_the_cache(monkeypatch):
    monkeypatch.setattr(json_codec, "_MAX_CACHE_BYTES", 10_000)
    attribute_lists = [[{"key": "a"}, {"key": str(index % 700)}] for index in range(1500)]
    body = encode_points([{"attributes": attributes} for attributes in attribute_lists])
    assert convert_json_to_protobuf(body) == json_format.Parse(body, MetricsData()).SerializeToString()
    assert sum(map(len, json_codec._field_cache._entries_by_field.values())) < 100


@pytest.mark.parametrize("items", [b"{}," * 400_000, b"[]," * 400_000, b"1," * 800_001], ids=len)
def test_body_with_too_many_values_is_rejected(items):
    with pytest.raises(TooLargeError):
        convert_json_to_protobuf(b'{"unknownField":[%b1]}' % items)
