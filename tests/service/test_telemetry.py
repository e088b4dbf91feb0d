"""The text format of the service's own metrics."""

from prometheus_client.parser import text_string_to_metric_families

from otelproc.telemetry.metrics import SELF_METRIC_DESCRIPTIONS, Telemetry


def test_metrics_have_their_type_description_labels_and_value():
    telemetry = Telemetry()
    telemetry.increment_counter("dropped_points_total", 2, component='a"\n', reason="loop")
    telemetry.increment_counter("dropped_points_total", 3, reason="loop", component='a"\n')
    telemetry.register_callback("queue_bytes", lambda: [({"queue": "a"}, 1)])
    telemetry.register_callback("queue_bytes", lambda: [({"queue": "a"}, 7), ({"queue": "b"}, 0.5)])
    telemetry.register_callback("queued_points", list)
    counter, gauge = text_string_to_metric_families(telemetry.render_metrics())
    assert (counter.type, gauge.type) == ("counter", "gauge")
    assert gauge.documentation == SELF_METRIC_DESCRIPTIONS["queue_bytes"]
    assert [sample[:3] for sample in (*counter.samples, *gauge.samples)] == [
        ("otelproc_dropped_points_total", {"component": 'a"\n', "reason": "loop"}, 5),
        ("otelproc_queue_bytes", {"queue": "a"}, 7),
        ("otelproc_queue_bytes", {"queue": "b"}, 0.5),
    ]
