"""Remote write 2.0 against real Prometheus servers."""

import time
from functools import partial

import pytest
import requests
from opentelemetry.proto.metrics.v1 import metrics_pb2

from support import fakes, otlp, servers
from support.process import make_remote_write_config, make_slurm_config

VERSION_2 = {"protobuf_message": "io.prometheus.write.v2.Request"}
FEATURES = "--enable-feature=exemplar-storage,metadata-wal-records,type-and-unit-labels"


@pytest.fixture
def start_prometheus3(register_cleanup, make_directory):
    return lambda *flags: register_cleanup(servers.Prometheus3(make_directory(), *flags)).start()


def build_mixed_metrics(time_seconds):
    """Return a gauge for each GPU, and one point of every other kind."""
    point = {"time_unix_nano": otlp.to_nanoseconds(time_seconds)}
    point["attributes"] = otlp.build_key_values({"Zone": "é", "size": "x" * 300})
    exemplar = {"as_double": 0.5, "trace_id": b"\xab" * 16}
    fields_by_name = {
        "counter": ("sum", {"as_int": 7, "exemplars": [exemplar]}, {"is_monotonic": True}),
        "classic": ("histogram", {"count": 3, "sum": 4, "explicit_bounds": [1], "bucket_counts": [1, 2]}, {}),
        "native": ("exponential_histogram", {"count": 2, "sum": 5, "positive": {"bucket_counts": [2]}}, {}),
    }
    metrics = otlp.make_gpu_gauges(time_seconds)
    for name, (data_field, point_fields, data_fields) in fields_by_name.items():
        data = {"data_points": [point | point_fields], "aggregation_temporality": 2, **data_fields}
        metrics.append(metrics_pb2.Metric(name=name, description="Text.", **{data_field: data}))
    return metrics


def fetch_all_series(prometheus, time_seconds):
    results = prometheus.run_query(
        '{__name__=~"DCGM.*|slurm_gpu_power_watts|counter.*|classic.*|native"}', time_seconds
    )
    return sorted(results, key=lambda series: sorted(series["metric"].items()))


def fetch_exemplar_labels(prometheus):
    response = requests.get(f"{prometheus.url}/api/v1/query_exemplars?query=counter_total", timeout=30)
    return [exemplar["labels"] for series in response.json()["data"] for exemplar in series["exemplars"]]


def test_both_versions_store_the_same_series(make_service, slurm, start_prometheus3):
    first, second = (start_prometheus3("--enable-feature=exemplar-storage") for _ in range(2))
    exporters = make_remote_write_config(first)
    exporters["prometheusremotewrite/2"] = make_remote_write_config(second, **VERSION_2)[
        "prometheusremotewrite"
    ]
    time_seconds = int(time.time())
    slurm.jobs = [fakes.make_job(101, time_seconds - 10)]
    service = make_service(exporters, make_slurm_config(slurm) | {"gpu": {}}).start()
    service.send(otlp.encode_request(build_mixed_metrics(time_seconds)))
    for exporter_id in exporters:
        service.wait_until(partial(service.fetch_metric, "sent_points_total", component=exporter_id))
    service.wait_until(lambda: service.fetch_metric("queued_points") == 0)
    stored_series = fetch_all_series(second, time_seconds)
    assert len(stored_series) == 8 + 8 + 1 + 4 + 1
    assert stored_series == fetch_all_series(first, time_seconds)
    assert second.query_values('slurm_gpu_power_watts{job_id="101"}', time_seconds) == [300]
    assert second.query_values("histogram_sum(native)", time_seconds) == [5]
    assert fetch_exemplar_labels(second) == [{"trace_id": "ab" * 16}]


def test_version_2_carries_the_metric_type(make_service, start_prometheus3):
    prometheus = start_prometheus3(FEATURES)
    service = make_service(make_remote_write_config(prometheus, **VERSION_2)).start()
    service.send(otlp.encode_request(build_mixed_metrics(time.time())))
    service.wait_until_drained()
    names = ("counter_total", "classic_count", "native", otlp.POWER_METRIC)
    types = [prometheus.run_query(name)[0]["metric"].get("__type__") for name in names]
    assert types == ["counter", "histogram", "histogram", "gauge"]


def test_partial_write_counts_only_the_refused_samples(make_service, start_prometheus3):
    prometheus = start_prometheus3()
    config = make_remote_write_config(prometheus, **VERSION_2)
    now_seconds = time.time()
    first_service = make_service(config).start()
    first_service.send(otlp.encode_request([otlp.make_gauge(now_seconds, name="a")]))
    first_service.wait_until_drained()
    # A second instance does not know that its sample of `a` is out of order.
    service = make_service(config).start()
    service.send(otlp.encode_request([otlp.make_gauge(now_seconds - 5, name=name) for name in "abc"]))
    service.wait_until(lambda: service.fetch_metric("dropped_points_total") == 1)
    assert service.fetch_metric("sent_points_total") == 2
    assert prometheus.query_values("b + c") == [600]


def test_backend_without_version_2_loses_nothing(make_service, prometheus):
    service = make_service(make_remote_write_config(prometheus, **VERSION_2)).start()
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time())))
    service.wait_until(lambda: service.fetch_metric("failed_sends_total"))
    assert "remove `protobuf_message`" in str(service.fetch_report("doctor", expected_exit_status=1))
    service.stop()
    service.config["exporters"] = make_remote_write_config(prometheus)
    service.start().wait_until_drained()
    assert prometheus.query_values(otlp.POWER_METRIC) == [300] * 8
