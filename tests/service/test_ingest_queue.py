"""Requests whose series are known skip validation, and wait in memory as batches."""

import math
import tracemalloc

from opentelemetry.proto.metrics.v1 import metrics_pb2

from otelproc.pdata.protobuf import encode_delimited
from otelproc.service import ingest_queue
from support import otlp
from support.harness import BASE_TIME

BASE_TIME_NS = otlp.to_nanoseconds(BASE_TIME)


def enqueue_request(queue, request):
    queue.append(request, queue.validate_request(request).point_count, BASE_TIME_NS)


def encode_histogram(bucket_count, resource=None):
    point = {
        "time_unix_nano": BASE_TIME_NS,
        "explicit_bounds": range(bucket_count - 1),
        "bucket_counts": [1] * bucket_count,
    }
    return otlp.encode_request([metrics_pb2.Metric(name="h", histogram={"data_points": [point]})], resource)


def test_request_that_skipped_validation_has_its_timestamp_after_a_restart(harness):
    request = otlp.encode_request([otlp.make_gauge(BASE_TIME)])
    resource = metrics_pb2.MetricsData.FromString(request).resource_metrics[0]
    resource.schema_url = "url"
    harness.pipeline.consume_request(encode_delimited(1, resource.SerializeToString()), 1, BASE_TIME_NS)
    # The second `schema_url` replaces the first, which is not UTF-8, so the digest is known.
    invalid_request = encode_delimited(1, encode_delimited(3, b"\xff") + resource.SerializeToString())
    enqueue_request(harness.pipeline.ingest_queue, invalid_request)
    harness.restart()
    queue = harness.pipeline.ingest_queue
    assert queue.get_newest_time_ns(queue.get_next_request()) == BASE_TIME_NS


def test_point_without_a_timestamp_is_counted_if_its_series_becomes_known_while_it_is_queued(harness):
    pipeline = harness.build_pipeline("metrics/plain", [])
    request = otlp.encode_request([metrics_pb2.Metric(name="m", gauge={"data_points": [{"as_int": 1}]})])
    enqueue_request(pipeline.ingest_queue, request)
    list(pipeline.ingest_queue.decoder.decode(request))
    harness.run(pipeline.process_requests(math.inf))
    assert sum(harness.get_counts_by_label("accepted_points_total", "component").values()) == 1


def test_decoded_requests_with_large_points_have_bounded_memory(harness, monkeypatch):
    monkeypatch.setattr(ingest_queue, "_MAX_DECODED_POINTS", 30_000)
    monkeypatch.setattr(ingest_queue, "_MAX_WINDOW_BYTES", 1 << 20)
    queue = harness.pipeline.ingest_queue
    request = encode_histogram(10_000)
    list(queue.decoder.decode(request))
    tracemalloc.start()
    try:
        for _ in range(100):
            enqueue_request(queue, request)
        queue.get_next_request()
        allocated_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert allocated_bytes < 4 << 20


def test_deadline_is_checked_between_requests_with_few_but_large_points(harness):
    pipeline = harness.build_pipeline("metrics/plain", [])
    request = encode_histogram(10_000)
    pipeline.consume_request(request, 1, BASE_TIME_NS)
    for _ in range(50):
        enqueue_request(pipeline.ingest_queue, request)
    harness.run(pipeline.process_requests(0))
    assert pipeline.ingest_queue.get_queued_point_count() >= 45


def test_deadline_is_checked_between_requests_without_points(harness, monkeypatch):
    monkeypatch.setattr("otelproc.service.pipeline._YIELD_INTERVAL_SECONDS", 0)
    pipeline = harness.build_pipeline("metrics/plain", [])
    for _ in range(2):
        enqueue_request(pipeline.ingest_queue, encode_delimited(1, b"") * 30_000)
    harness.run(pipeline.process_requests(0))
    assert pipeline.ingest_queue.get_next_request() is not None


def test_known_scrapes_with_large_points_are_evicted_by_their_size(harness):
    decoder = harness.pipeline.ingest_queue.decoder
    decoder.evict_idle()
    for index in range(200):
        list(decoder.decode(encode_histogram(10_000 + index, {"host.name": f"n{index}"})))
    assert decoder.decode_known(encode_histogram(10_000, {"host.name": "n0"})) is None
