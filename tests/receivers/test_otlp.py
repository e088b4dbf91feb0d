import gzip
import json
import time
import zlib
from compression import zstd

import grpc
import pytest
import requests
from google.protobuf import json_format
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
from opentelemetry.proto.metrics.v1 import metrics_pb2 as pb
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

from otelproc.pdata.protobuf import encode_delimited
from support import otlp
from support.process import make_otlp_http_config

JSON_CONTENT_TYPE = "application/json"


@pytest.fixture
def service(make_service, backend):
    return make_service(make_otlp_http_config(backend)).start()


def make_request(value):
    return otlp.encode_request([otlp.make_gauge(time.time(), value, gpu=0)])


def convert_to_json(body):
    return json_format.MessageToJson(pb.MetricsData.FromString(body)).encode()


def test_all_protocols_and_encodings_are_accepted(service, backend):
    assert service.call_grpc(make_request(0)) == b""
    service.call_grpc(make_request(1), compression=grpc.Compression.Gzip)
    assert service.post_http(make_request(2)).content == b""
    service.post_http(gzip.compress(make_request(3)), Content_Encoding="gzip")
    service.post_http(zstd.compress(make_request(4)), Content_Encoding="zstd")
    response = service.post_http(convert_to_json(make_request(5)), f"{JSON_CONTENT_TYPE}; charset=utf-8")
    assert response.headers["Content-Type"] == JSON_CONTENT_TYPE
    assert response.json() == {}
    service.post_http(
        gzip.compress(convert_to_json(make_request(6))), JSON_CONTENT_TYPE, Content_Encoding="gzip"
    )
    assert service.post_http(b"").ok
    assert service.post_http(b"{}", JSON_CONTENT_TYPE).ok
    assert service.call_grpc(b"") == b""
    service.wait_until_drained()
    assert [point.value for point in backend.points] == list(range(7))


def test_metrics_from_the_opentelemetry_sdk_are_exported(service, backend):
    exporter = OTLPMetricExporter(f"127.0.0.1:{service.grpc_port}", insecure=True)
    provider = MeterProvider([PeriodicExportingMetricReader(exporter)])
    meter = provider.get_meter("test")
    meter.create_counter("steps").add(2.5, {"rank": "0"})
    meter.create_histogram("step.time").record(0.3)
    provider.shutdown()
    service.wait_until_drained()
    assert [(point.name, point.labels, point.value) for point in backend.points] == [
        ("steps", {"rank": "0"}, 2.5),
        ("step.time", {}, None),
    ]


def make_nested_request(depth):
    value = b""
    for _ in range(depth):
        value = encode_delimited(5, encode_delimited(1, value))
    return encode_delimited(1, encode_delimited(1, encode_delimited(1, encode_delimited(2, value))))


MALFORMED_PROTOBUF_BODIES = [
    b"garbage\xff",
    make_request(1)[:-3],
    make_request(1).replace(b"gpu", b"\xffpu"),
    make_nested_request(500),
]
MALFORMED_JSON_BODIES = [
    b"{",
    b"[]",
    b"\xff",
    b'{"resourceMetrics": 5}',
    b'{"resourceMetrics": [5]}',
    b"[" * 100_000,
    b'{"a":' * 100_000,
    convert_to_json(make_request(1)).replace(b'"asDouble"', b'"exemplars": [{"traceId": "xyz"}], "asDouble"'),
    convert_to_json(make_request(1)).replace(b'"gpu"', rb'"\ud800"'),
]


def test_malformed_requests_are_rejected_without_affecting_later_requests(service, backend):
    for body in MALFORMED_PROTOBUF_BODIES:
        with pytest.raises(grpc.RpcError) as error_info:
            service.call_grpc(body)
        assert error_info.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert service.post_http(body).status_code == 400
    for body in MALFORMED_JSON_BODIES:
        response = service.post_http(body, JSON_CONTENT_TYPE)
        assert response.status_code == 400, body[:40]
        assert json.loads(response.content)["message"], body[:40]
    for encoding, body in [("gzip", b"plain"), ("gzip", gzip.compress(make_request(1))[:-9]), ("br", b"x")]:
        assert service.post_http(body, Content_Encoding=encoding).status_code == 400
    assert service.post_http(b"x", "text/plain").status_code == 415
    assert service.post_http(b"", path="/v1/logs").status_code == 404
    assert requests.get(f"http://127.0.0.1:{service.http_port}/v1/metrics", timeout=10).status_code == 405
    service.send(make_request(7))
    service.wait_until_drained()
    assert [point.value for point in backend.points] == [7]
    # Each protobuf body is sent over both protocols. Three encodings and one content type are invalid too.
    expected_count = 2 * len(MALFORMED_PROTOBUF_BODIES) + len(MALFORMED_JSON_BODIES) + 4
    assert service.fetch_metric("refused_requests_total", reason="malformed") == expected_count
    assert "Traceback" not in service.read_log()
    assert service.read_log().count("refused a request") == 1


def test_oversized_requests_are_rejected_with_bounded_memory(service, backend):
    compressor = zlib.compressobj(1, wbits=31)
    gzip_600_mib = b"".join(compressor.compress(bytes(1 << 20)) for _ in range(600)) + compressor.flush()
    assert service.post_http(gzip_600_mib, Content_Encoding="gzip").status_code == 413
    assert service.post_http(zstd.compress(bytes(100 << 20)), Content_Encoding="zstd").status_code == 413
    assert service.post_http(bytes(21 << 20)).status_code == 413
    assert service.post_http(b"[" + b"[]," * 6_000_000 + b"[]]", JSON_CONTENT_TYPE).status_code == 413
    data_point = encode_delimited(1, b"\x19" + bytes([1] * 8))
    metric = encode_delimited(5, data_point * 600_000)
    too_many_points = encode_delimited(1, encode_delimited(2, encode_delimited(2, metric)))
    assert service.post_http(too_many_points).status_code == 413
    for compression in (grpc.Compression.Gzip, None):
        with pytest.raises(grpc.RpcError) as error_info:
            service.call_grpc(bytes(100 << 20 if compression else 21 << 20), compression=compression)
        assert error_info.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    service.send(make_request(7))
    service.wait_until_drained()
    assert len(backend.points) == 1
    assert service.read_peak_rss_mib() < 250
