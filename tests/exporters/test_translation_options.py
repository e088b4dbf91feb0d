"""The options for metric names and labels have the effects that docs/configuration.md describes."""

import time

import pytest
from opentelemetry.proto.metrics.v1 import metrics_pb2

from otelproc.exporters.prometheus.remote_write_exporter import RemoteWriteExporter
from support import otlp
from support.environment import find_free_port
from support.harness import BASE_TIME
from support.process import fetch_samples

RESOURCE = {"service.name": "trainer", "service.instance.id": "a", "zone": "west"}


def make_counter(**attributes):
    point = {
        "time_unix_nano": otlp.to_nanoseconds(BASE_TIME),
        "as_double": 1,
        "attributes": otlp.build_key_values(attributes),
    }
    data = {"is_monotonic": True, "aggregation_temporality": "AGGREGATION_TEMPORALITY_CUMULATIVE"}
    return metrics_pb2.Metric(name="busy", unit="s", sum={**data, "data_points": [point]})


def export_labels(harness, metric, resource=None, **options):
    """Encode `metric` for remote write without sending it, and return the labels by metric name."""
    harness.processors.clear()
    exporter = harness.create_component(
        RemoteWriteExporter, "write", endpoint="http://127.0.0.1:1", **options
    )
    batches = harness.process_metrics([metric], resource, BASE_TIME)
    payloads = [payload for batch in batches for payload in exporter.encode(batch, harness.arrival_ns)]
    payloads += exporter.flush()
    return {
        sample.name: sample.labels
        for payload in payloads
        for sample in otlp.decode_remote_write(otlp.decompress_record(payload.body))
    }


@pytest.mark.parametrize(
    ("options", "expected_name"),
    [
        ({"namespace": "site"}, "site_busy_seconds_total"),
        ({"add_metric_suffixes": False}, "busy"),
        ({"translation_strategy": "UnderscoreEscapingWithoutSuffixes"}, "busy"),
        (
            {"translation_strategy": "UnderscoreEscapingWithSuffixes", "add_metric_suffixes": False},
            "busy_seconds_total",
        ),
    ],
)
def test_the_options_determine_the_metric_name(harness, options, expected_name):
    assert list(export_labels(harness, make_counter(), **options)) == [expected_name]


@pytest.mark.parametrize("is_enabled", [True, False])
def test_target_info_is_exported_only_if_enabled(harness, is_enabled):
    labels_by_name = export_labels(harness, make_counter(), RESOURCE, target_info={"enabled": is_enabled})
    assert ("target_info" in labels_by_name) == is_enabled


def test_resource_to_telemetry_conversion_copies_resource_attributes(harness):
    labels_by_name = export_labels(
        harness, make_counter(), RESOURCE, resource_to_telemetry_conversion={"enabled": True}
    )
    assert labels_by_name["busy_seconds_total"]["zone"] == "west"


@pytest.mark.parametrize(
    ("max_labels", "expected_labels"),
    [
        (5, {"gpu", "job_name", "qos", "num_nodes"}),
        (4, {"gpu", "job_name", "qos"}),
        (3, {"gpu", "job_name"}),
        (2, {"gpu"}),
    ],
)
def test_labels_above_max_labels_are_dropped_in_the_documented_order(harness, max_labels, expected_labels):
    counter = make_counter(gpu=0, job_name="train", qos="normal", num_nodes=1, uuid="GPU-a")
    labels_by_name = export_labels(harness, counter, max_labels=max_labels)
    assert set(labels_by_name["busy_seconds_total"]) == expected_labels


def fetch_served_sample(make_service, gauge, **options):
    address = f"127.0.0.1:{find_free_port()}"
    service = make_service({"prometheus": {"endpoint": address, **options}}).start()
    service.send(otlp.encode_request([gauge]))
    service.wait_until(lambda: fetch_samples(f"http://{address}/metrics"))
    (sample,) = fetch_samples(f"http://{address}/metrics")
    return sample


def test_const_labels_are_added_unless_the_series_has_them(make_service):
    gauge = otlp.make_gauge(time.time(), rack="9")
    sample = fetch_served_sample(make_service, gauge, const_labels={"rack": "1", "site": "west"})
    assert sample.labels == {"rack": "9", "site": "west"}


def test_send_timestamps_serves_the_timestamp_of_the_sample(make_service):
    time_seconds = int(time.time()) - 20
    sample = fetch_served_sample(make_service, otlp.make_gauge(time_seconds), send_timestamps=True)
    assert sample.timestamp == time_seconds
