"""Compares the OTLP codec with the protobuf library's parser."""

import json
import random
from collections import Counter

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.metrics.v1 import metrics_pb2

from otelproc.otlp import splitter
from otelproc.otlp.decoder import MetricsDecoder
from otelproc.otlp.encoder import OtlpEncoder, Payload, split_payload
from otelproc.otlp.json_codec import convert_json_to_protobuf
from otelproc.otlp.validation import get_newest_time_ns, validate_metrics_request
from otelproc.pdata.batch import NO_RECORDED_VALUE
from otelproc.pdata.protobuf import MalformedError, encode_delimited, iter_fields
from support import otlp
from support.environment import require_external_data

TEXT = st.text(max_size=6)
VALUES = st.recursive(
    st.one_of(
        st.fixed_dictionaries({"string_value": TEXT}),
        st.fixed_dictionaries({"int_value": st.integers(-(2**63), 2**63 - 1)}),
        st.fixed_dictionaries({"double_value": st.floats()}),
        st.fixed_dictionaries({"bytes_value": st.binary(max_size=4)}),
    ),
    lambda element: st.lists(element, max_size=2).map(lambda values: {"array_value": {"values": values}}),
    max_leaves=3,
)
ATTRIBUTES = st.lists(st.fixed_dictionaries({"key": TEXT, "value": VALUES}), max_size=3)
TIMESTAMPS_NS = st.integers(1, 2**64 - 1)
COUNTS = st.lists(st.integers(0, 99), max_size=3)
EXEMPLARS = st.lists(
    st.fixed_dictionaries({"as_double": st.floats(), "time_unix_nano": TIMESTAMPS_NS}), max_size=1
)


def build_metric_strategy(data_field, data_header, **point_fields):
    common_fields = {
        "attributes": ATTRIBUTES,
        "start_time_unix_nano": TIMESTAMPS_NS,
        "flags": st.integers(0, 1),
    }
    point = st.fixed_dictionaries({"time_unix_nano": TIMESTAMPS_NS}, optional=common_fields | point_fields)
    data = st.fixed_dictionaries({"data_points": st.lists(point, max_size=3)}, optional=data_header)
    return st.fixed_dictionaries(
        {"name": TEXT, data_field: data}, optional={"unit": TEXT, "metadata": ATTRIBUTES}
    )


TEMPORALITY = {"aggregation_temporality": st.integers(0, 2)}
METRICS = st.one_of(
    build_metric_strategy("gauge", {}, as_double=st.floats(), exemplars=EXEMPLARS),
    build_metric_strategy(
        "sum", TEMPORALITY | {"is_monotonic": st.booleans()}, as_int=st.integers(-(2**63), 2**63 - 1)
    ),
    build_metric_strategy(
        "histogram", TEMPORALITY, bucket_counts=COUNTS, sum=st.floats(), exemplars=EXEMPLARS
    ),
    build_metric_strategy(
        "exponential_histogram", TEMPORALITY, positive=st.fixed_dictionaries({"bucket_counts": COUNTS})
    ),
    build_metric_strategy(
        "summary", {}, count=st.integers(0, 9), quantile_values=st.just([{"quantile": 0.5, "value": 2}])
    ),
)
SCOPES = st.fixed_dictionaries(
    {"metrics": st.lists(METRICS, max_size=3)},
    optional={"scope": st.fixed_dictionaries({"name": TEXT}), "schema_url": TEXT},
)
RESOURCES = st.fixed_dictionaries(
    {"scope_metrics": st.lists(SCOPES, max_size=2)},
    optional={"resource": st.fixed_dictionaries({"attributes": ATTRIBUTES}), "schema_url": TEXT},
)
REQUESTS = st.lists(RESOURCES, max_size=2).map(
    lambda resources: metrics_pb2.MetricsData(resource_metrics=resources).SerializeToString()
)


def flatten_points(body):
    """Return a sorted list with each point of `body` and its resource, scope and metric, serialized."""
    points = []
    for resource in metrics_pb2.MetricsData.FromString(body).resource_metrics:
        for scope in resource.scope_metrics:
            for metric in scope.metrics:
                data_field = metric.WhichOneof("data")
                if not data_field:
                    continue
                metric_header = metrics_pb2.Metric.FromString(metric.SerializeToString())
                del getattr(metric_header, data_field).data_points[:]
                for point in getattr(metric, data_field).data_points:
                    messages = (resource.resource, scope.scope, metric_header, point)
                    serialized = [message.SerializeToString() for message in messages]
                    points.append((resource.schema_url, scope.schema_url, *serialized))
    return sorted(points)


def decode_and_encode(body, decoder, max_bytes=1 << 20):
    encoder = OtlpEncoder(max_bytes)
    payloads = [payload for batch in decoder.decode(body) for payload in encoder.add_batch(batch)]
    return [*payloads, *encoder.flush()]


SHARED_DECODER = MetricsDecoder()
"""All examples use this decoder, so that they exercise cache entries from other requests."""


@given(REQUESTS, st.sampled_from([1, 200, 1 << 20]))
def test_round_trip_preserves_every_point(body, max_bytes):
    for _ in range(2):
        payloads = decode_and_encode(body, SHARED_DECODER, max_bytes)
        assert flatten_points(b"".join(payload.body for payload in payloads)) == flatten_points(body)
        assert sum(payload.point_count for payload in payloads) == len(flatten_points(body))
        assert validate_metrics_request(body).point_count == len(flatten_points(body))
        assert all(len(payload.body) <= max_bytes or payload.point_count == 1 for payload in payloads)


@given(REQUESTS)
def test_split_payload_preserves_every_point_once(body):
    point_count = validate_metrics_request(body).point_count
    if point_count > 1:
        halves = split_payload(Payload(body, point_count), MetricsDecoder())
        assert all(half.point_count for half in halves)
        assert Counter(map(repr, flatten_points(halves[0].body + halves[1].body))) == Counter(
            map(repr, flatten_points(body))
        )


@pytest.mark.parametrize(("max_points", "max_timestamps"), [(1, 1), (3, 2), (100, 1)])
@given(body=REQUESTS)
def test_split_request_preserves_every_point_once_within_the_limits(
    monkeypatch, max_points, max_timestamps, body
):
    monkeypatch.setattr(splitter, "MAX_PART_POINTS", max_points)
    monkeypatch.setattr(splitter, "MAX_PART_TIMESTAMPS", max_timestamps)
    payloads = splitter.split_request(body, "metrics")
    assert Counter(repr(point) for payload in payloads for point in flatten_points(payload.body)) == Counter(
        map(repr, flatten_points(body))
    )
    for payload in payloads:
        assert 0 < payload.point_count <= max_points
        assert payload.point_count == len(flatten_points(payload.body))
        assert validate_metrics_request(payload.body).timestamp_count <= max_timestamps


@given(REQUESTS, st.randoms(use_true_random=False))
def test_corrupt_request_is_rejected_exactly_when_protobuf_rejects_it(body, rng):
    corrupt_body = bytearray(body + b"\x0a\x00")
    corrupt_body[rng.randrange(len(corrupt_body))] = rng.randrange(256)
    try:
        expected = flatten_points(bytes(corrupt_body))
    except DecodeError:
        with pytest.raises(MalformedError):
            validate_metrics_request(bytes(corrupt_body))
    else:
        validate_metrics_request(bytes(corrupt_body))
        assert sum(
            payload.point_count for payload in decode_and_encode(bytes(corrupt_body), SHARED_DECODER)
        ) == len(expected)


@given(REQUESTS, st.randoms(use_true_random=False))
def test_changed_request_skips_validation_only_if_it_is_valid_and_is_then_decoded_exactly(body, rng):
    decoder = MetricsDecoder()
    list(decoder.decode(body))
    for _ in range(20 if body else 0):
        changed_body = bytearray(body)
        changed_body[rng.randrange(len(body))] = rng.randrange(256)
        if batches := decoder.decode_known(bytes(changed_body)):
            encoder = OtlpEncoder(1 << 20)
            payloads = [payload for batch in batches for payload in encoder.add_batch(batch)]
            encoded_body = b"".join(payload.body for payload in (*payloads, *encoder.flush()))
            assert flatten_points(encoded_body) == flatten_points(bytes(changed_body))


def test_scrape_is_known_whatever_its_values_and_the_label_lengths_of_other_nodes():
    def encode_scrape(host, pods, value):
        metrics = [otlp.make_gauge(1000 + value, value, pod=pod) for pod in pods]
        points = [metric.gauge.data_points[0] for metric in metrics]
        return otlp.encode_request(
            [metrics_pb2.Metric(name="m", gauge={"data_points": points})], {"host.name": host}
        )

    decoder = MetricsDecoder()
    pods_by_host = {"n1": ("a", "bbb"), "n2": ("aaa", "b")}
    for host, pods in pods_by_host.items():
        assert decoder.decode_known(encode_scrape(host, pods, 1)) is None
        list(decoder.decode(encode_scrape(host, pods, 1)))
    for host, pods in pods_by_host.items():
        (batch,) = decoder.decode_known(encode_scrape(host, pods, 2.5))
        assert batch.values == [2.5, 2.5]
        assert tuple(attributes.to_dict()["pod"] for attributes in batch.series_set.attribute_sets) == pods


def test_integer_value_keeps_all_its_bits():
    point = {"time_unix_nano": 5, "as_int": 2**62 + 1}
    body = otlp.encode_request([metrics_pb2.Metric(name="m", gauge={"data_points": [point]})])
    (payload,) = decode_and_encode(body, MetricsDecoder())
    assert flatten_points(payload.body) == flatten_points(body)


@pytest.mark.parametrize("seed", range(12))
def test_point_is_decoded_in_any_field_order(seed):
    point = otlp.make_gauge(1000, 42.5, gpu=3, Hostname="n1").gauge.data_points[0].SerializeToString()
    fields = [point[start:end] for _, start, _, end in iter_fields(point)]
    random.Random(seed).shuffle(fields)
    metric = encode_delimited(1, b"m") + encode_delimited(5, encode_delimited(1, b"".join(fields)))
    (batch,) = MetricsDecoder().decode(encode_delimited(1, encode_delimited(2, encode_delimited(2, metric))))
    assert list(batch.timestamps_ns) == [1000 * 10**9]
    assert list(batch.values) == [42.5]
    assert batch.series_set.attribute_sets[0].to_dict() == {"gpu": "3", "Hostname": "n1"}


def test_scrapes_share_a_series_set_in_any_metric_order():
    decoder = MetricsDecoder()
    series_sets = set()
    for iteration in range(5):
        metrics = [
            otlp.make_gauge(1000 + iteration, iteration + index, f"m{index}", gpu=0) for index in range(6)
        ]
        random.Random(iteration).shuffle(metrics)
        (batch,) = decoder.decode(otlp.encode_request(metrics))
        assert {
            metric.name: value for metric, value in zip(batch.series_set.metrics, batch.values, strict=True)
        } == {f"m{index}": iteration + index for index in range(6)}
        series_sets.add(batch.series_set)
    assert len(series_sets) == 1


def test_requests_of_equal_size_do_not_share_cache_entries():
    decoder = MetricsDecoder()
    for name, host in [("aa", "n1"), ("bb", "n1"), ("aa", "n2"), ("aa", "n1")]:
        (batch,) = decoder.decode(otlp.encode_request([otlp.make_gauge(1, 1, name, Hostname=host)]))
        assert batch.series_set.metrics[0].name == name
        assert batch.series_set.attribute_sets[0].to_dict() == {"Hostname": host}


def test_no_recorded_value_is_distinct_from_zero():
    body = otlp.encode_request([otlp.make_gauge(5, otlp.STALE), otlp.make_gauge(7, 0.0, "other")])
    (batch,) = MetricsDecoder().decode(body)
    assert batch.values[0] is NO_RECORDED_VALUE
    assert batch.values[1] == 0


def test_newest_timestamp_is_found_across_metrics():
    body = otlp.encode_request([otlp.make_gauge(5, otlp.STALE), otlp.make_gauge(7, 0.0, "other")])
    assert get_newest_time_ns(body, 2**64) == 7 * 10**9


def test_json_trace_and_span_ids_are_decoded_as_hex():
    point = {
        "timeUnixNano": "5",
        "asInt": 7,
        "exemplars": [{"traceId": "AB" * 16, "spanId": "cd" * 8}],
        "unknownField": 1,
    }
    body = {
        "resourceMetrics": [
            {"scopeMetrics": [{"metrics": [{"name": "m", "gauge": {"dataPoints": [point]}}]}]}
        ]
    }
    parsed = metrics_pb2.MetricsData.FromString(convert_json_to_protobuf(json.dumps(body).encode()))
    (exemplar,) = parsed.resource_metrics[0].scope_metrics[0].metrics[0].gauge.data_points[0].exemplars
    assert exemplar.trace_id == b"\xab" * 16
    assert exemplar.span_id == b"\xcd" * 8


def test_json_example_of_the_specification_is_decoded():
    body = convert_json_to_protobuf(require_external_data("protocol/otlp-json/metrics.json").read_bytes())
    (batch,) = MetricsDecoder().decode(body)
    assert [metric.data_type.name for metric in batch.series_set.metrics] == [
        "SUM",
        "GAUGE",
        "HISTOGRAM",
        "EXPONENTIAL_HISTOGRAM",
    ]


@pytest.mark.parametrize("pods", [("aa", "bb"), ("a", "bbb")])
def test_nodes_that_can_share_a_template_layout_keep_their_own_attributes(pods):
    decoder = MetricsDecoder()
    body = b""
    for host, host_pods in {"n1": ("cc", "dd"), "node2": pods}.items():
        points = [otlp.make_gauge(1000, 7, pod=pod).gauge.data_points[0] for pod in host_pods]
        metrics = [metrics_pb2.Metric(name=name, gauge={"data_points": points}) for name in ("m1", "m2")]
        metrics.append(metrics_pb2.Metric(name="m3", gauge={"data_points": points[::-1]}))
        body += otlp.encode_request(metrics, {"host.name": host})
    (payload,) = decode_and_encode(body, decoder)
    assert flatten_points(payload.body) == flatten_points(body)
