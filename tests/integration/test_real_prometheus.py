"""Tests of metric conversion and error handling in remote write, against a real Prometheus."""

import time

import pytest
from opentelemetry.proto.metrics.v1 import metrics_pb2

from support import otlp, servers
from support.process import make_remote_write_config


def encode_delta_request(time_seconds):
    timestamp = {"time_unix_nano": otlp.to_nanoseconds(time_seconds)}
    temporality = {"aggregation_temporality": metrics_pb2.AGGREGATION_TEMPORALITY_DELTA}
    buckets = {"offset": 1536, "bucket_counts": [4]}
    histogram_point = {"count": 4, "sum": 14, "scale": 10, "positive": buckets, **timestamp}
    histogram = metrics_pb2.Metric(
        name="step.time", unit="s", exponential_histogram={"data_points": [histogram_point], **temporality}
    )
    counter = metrics_pb2.Metric(
        name="steps", sum={"data_points": [{"as_int": 4, **timestamp}], "is_monotonic": True, **temporality}
    )
    return otlp.encode_request([histogram, counter])


@pytest.mark.parametrize("has_native_histograms", [True, False], ids=["native", "classic"])
def test_delta_sums_and_exponential_histograms_are_stored(
    make_service, register_cleanup, make_directory, has_native_histograms
):
    flags = ["--enable-feature=native-histograms"] if has_native_histograms else []
    prometheus = register_cleanup(servers.Prometheus(make_directory(), *flags)).start()
    service = make_service(make_remote_write_config(prometheus)).start()
    now_seconds = time.time()
    count_query = "histogram_count(step_time_seconds)" if has_native_histograms else "step_time_seconds_count"
    for request_count in (1, 2):
        service.send(encode_delta_request(now_seconds - 10 + request_count))
        service.wait_until_drained()
        assert prometheus.query_values(count_query) == [4 * request_count]
        assert prometheus.query_values("steps_total") == [4 * request_count]
    # Bucket 1536 of scale 10 starts at 2 ** 1.5.
    if has_native_histograms:
        median = prometheus.query_values("histogram_quantile(0.5, step_time_seconds)")[0]
        assert 2**1.5 < median < 2 ** (1.5 + 1 / 256)
    else:
        assert prometheus.query_values('step_time_seconds_bucket{le=~"3.36.*"}') == [8]
    assert service.fetch_metric("dropped_points_total") == 0


def test_only_the_samples_that_prometheus_refuses_are_dropped(make_service, prometheus):
    now_seconds = time.time()
    other_service = make_service(make_remote_write_config(prometheus)).start()
    other_service.send(otlp.encode_request(otlp.make_gpu_gauges(now_seconds, indices=[3])))
    other_service.wait_until_drained()
    service = make_service(make_remote_write_config(prometheus)).start()
    recent_gauges = otlp.make_gpu_gauges(now_seconds - 5, indices=range(100))
    old_gauges = otlp.make_gpu_gauges(now_seconds - 7200, "slow")
    service.send(otlp.encode_request(recent_gauges + old_gauges))
    service.wait_until_drained()
    assert prometheus.query_values(f"count({otlp.POWER_METRIC})") == [100]
    assert service.fetch_metric("sent_points_total") == 99
    assert service.fetch_metric("dropped_points_total") == 9
    assert "out_of_order_time_window" in service.read_log()


def test_points_stay_queued_until_the_remote_write_receiver_is_enabled(
    make_service, register_cleanup, make_directory
):
    prometheus = register_cleanup(servers.Prometheus(make_directory(), receiver=False)).start()
    service = make_service(make_remote_write_config(prometheus)).start()
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time())))
    service.wait_until(lambda: "returned status 404" in service.read_log())
    prometheus.stop()
    prometheus.flags.append("--web.enable-remote-write-receiver")
    prometheus.start()
    service.wait_until_drained()
    assert prometheus.query_values(f"count({otlp.POWER_METRIC})") == [8]
