"""Compares the codec of log records and spans with the protobuf library's parser."""

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord, LogsData
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from otelproc.otlp import splitter
from otelproc.otlp.encoder import OtlpEncoder
from otelproc.otlp.packed_request import unpack_record
from otelproc.otlp.signals import get_signal_codec
from otelproc.pdata.protobuf import MalformedError, encode_delimited
from support import otlp

TEXT = st.text(max_size=4)
VALUES = st.fixed_dictionaries({"string_value": TEXT})
ATTRIBUTES = st.lists(st.fixed_dictionaries({"key": TEXT, "value": VALUES}), max_size=2)
TIMESTAMPS_NS = st.integers(0, 2**64 - 1)
LOG_FIELDS = {"time_unix_nano": TIMESTAMPS_NS, "observed_time_unix_nano": TIMESTAMPS_NS, "body": VALUES}
SPAN_FIELDS = {
    "start_time_unix_nano": TIMESTAMPS_NS,
    "name": TEXT,
    "events": st.lists(st.fixed_dictionaries({"name": TEXT, "time_unix_nano": TIMESTAMPS_NS}), max_size=2),
}
FIELD_NAMES = {
    "logs": ("resource_logs", "scope_logs", "log_records"),
    "traces": ("resource_spans", "scope_spans", "spans"),
}
REQUEST_CLASSES = {"logs": LogsData, "traces": TracesData}


def build_request_strategy(signal, record_fields, min_size):
    resources_field, scopes_field, records_field = FIELD_NAMES[signal]
    records = st.fixed_dictionaries({}, optional={"attributes": ATTRIBUTES, **record_fields})
    scopes = st.fixed_dictionaries(
        {records_field: st.lists(records, min_size=min_size, max_size=4)},
        optional={"scope": st.fixed_dictionaries({"name": TEXT}), "schema_url": TEXT},
    )
    resources = st.fixed_dictionaries(
        {scopes_field: st.lists(scopes, min_size=min_size, max_size=3)},
        optional={"resource": st.fixed_dictionaries({"attributes": ATTRIBUTES}), "schema_url": TEXT},
    )
    return st.lists(resources, min_size=1, max_size=2).map(
        lambda items: (signal, REQUEST_CLASSES[signal](**{resources_field: items}).SerializeToString())
    )


REQUESTS = st.one_of(
    build_request_strategy(signal, fields, min_size)
    for signal, fields in (("logs", LOG_FIELDS), ("traces", SPAN_FIELDS))
    for min_size in (0, 1)
)


def flatten_records(signal, request):
    resources_field, scopes_field, records_field = FIELD_NAMES[signal]
    message = REQUEST_CLASSES[signal].FromString(request)
    message.DiscardUnknownFields()
    return [
        (resource.resource, resource.schema_url, scope.scope, scope.schema_url, record)
        for resource in getattr(message, resources_field)
        for scope in getattr(resource, scopes_field)
        for record in getattr(scope, records_field)
    ]


def encode_batches(batches, max_bytes=1 << 20):
    encoder = OtlpEncoder(max_bytes, is_packed=True)
    payloads = [payload for batch in batches for payload in encoder.add_batch(batch)]
    return b"".join(unpack_record(payload.body) for payload in (*payloads, *encoder.flush()))


def encode_logs(encoded_records):
    scope = b"".join(encode_delimited(2, record) for record in encoded_records)
    return encode_delimited(1, encode_delimited(2, scope))


@given(REQUESTS, st.sampled_from([1, 1 << 20]))
def test_round_trip_preserves_every_record_and_its_timestamp(signal_and_request, max_bytes):
    signal, request = signal_and_request
    codec = get_signal_codec(signal)
    decoder = codec.create_decoder()
    expected_records = flatten_records(signal, request)
    expected_times_ns = [
        record.time_unix_nano or record.observed_time_unix_nano
        if signal == "logs"
        else record.start_time_unix_nano
        for *_, record in expected_records
    ]
    for _ in range(2):
        batches = list(decoder.decode(request))
        assert flatten_records(signal, encode_batches(batches, max_bytes)) == expected_records
        assert [time_ns for batch in batches for time_ns in batch.timestamps_ns] == expected_times_ns
    assert codec.get_newest_time_ns(request, 2**64) >= max(expected_times_ns, default=0)


@given(REQUESTS, st.randoms(use_true_random=False))
def test_changed_request_is_accepted_only_if_its_output_is_valid(signal_and_request, rng):
    signal, request = signal_and_request
    decoder = get_signal_codec(signal).create_decoder()
    for _ in range(20):
        changed_request = bytearray(request)
        changed_request[rng.randrange(len(request))] = rng.randrange(256)
        batches = decoder.decode_known(bytes(changed_request))
        if batches is None:
            continue
        output_records = flatten_records(signal, encode_batches(batches))
        try:
            expected_records = flatten_records(signal, bytes(changed_request))
        except DecodeError:
            continue
        assert output_records == expected_records


@pytest.mark.parametrize("invalid_text", [b"host", b"scope", b"body", b"second"])
def test_request_with_invalid_utf8_is_refused(harness, invalid_text):
    records = [
        {"body": {"string_value": "body"}, "attributes": otlp.build_key_values({"key": value})}
        for value in ("first", "second")
    ]
    resource = {
        "resource": {"attributes": otlp.build_key_values({"key": "host"})},
        "scope_logs": [{"scope": {"name": "scope"}, "log_records": records}],
    }
    request = LogsData(resource_logs=[resource]).SerializeToString()
    queue = harness.build_pipeline("logs", []).ingest_queue
    assert queue.validate_request(request).point_count == 2
    for _ in range(2):
        with pytest.raises(MalformedError, match="UTF-8"):
            queue.validate_request(request.replace(invalid_text, b"\xff" * len(invalid_text)))


def test_invalid_resource_without_records_is_refused(harness):
    request = encode_logs([b""]) + encode_delimited(1, encode_delimited(3, b"\xff"))
    with pytest.raises(MalformedError, match="UTF-8"):
        harness.build_pipeline("logs", []).ingest_queue.validate_request(request)


def test_request_with_many_distinct_timestamps_is_not_split(harness):
    request = encode_logs(LogRecord(time_unix_nano=index).SerializeToString() for index in range(1000))
    summary = harness.build_pipeline("logs", []).ingest_queue.validate_request(request)
    assert summary.point_count == 1000
    assert not splitter.is_too_large(request, summary)


def test_timestamp_with_the_wire_type_of_a_string_is_ignored(harness):
    request = encode_logs([LogRecord(time_unix_nano=5).SerializeToString() + encode_delimited(11, b"abc")])
    queue = harness.build_pipeline("logs", []).ingest_queue
    queue.append(request, 1, 1)
    assert queue.get_newest_time_ns(queue.get_next_request()) == 5


def test_records_beyond_the_memory_limit_are_read_from_disk(harness, monkeypatch):
    monkeypatch.setattr("otelproc.service.ingest_queue._MAX_DECODED_POINTS", 1000)
    pipeline = harness.build_pipeline("logs", [])
    queue = pipeline.ingest_queue
    for index in range(4):
        record = LogRecord(attributes=otlp.build_key_values({"key": str(index) * 20_000}))
        request = encode_logs([record.SerializeToString()])
        queue.append(request, queue.validate_request(request).point_count, 1)
    are_decoded = []
    while queued_request := queue.get_next_request():
        are_decoded.append(queued_request.batches is not None)
        queue.finish_request(queued_request)
    assert are_decoded == [True, True, False, False]
