"""The slurm processor in logs and traces pipelines."""

import json
import time

import pytest
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from otelproc.otlp.signals import GRPC_METHODS
from support import fakes, otlp
from support.environment import require_external_data
from support.process import make_otlp_http_config, make_slurm_config


class RecordingServer(fakes.FakeHttpServer):
    def __init__(self):
        self.bodies = {"/v1/logs": b"", "/v1/traces": b""}
        super().__init__()

    def handle_request(self, path, headers, body):
        self.bodies[path] += body
        return 200, b""


@pytest.fixture
def recorder(register_cleanup):
    return register_cleanup(RecordingServer())


@pytest.fixture
def service(make_service, slurm, recorder):
    pipeline = {"receivers": ["otlp"], "processors": ["slurm"], "exporters": ["otlphttp"]}
    service_config = {"pipelines": {"logs": pipeline, "traces": pipeline}}
    return make_service(
        make_otlp_http_config(recorder, compression="none"),
        make_slurm_config(slurm, dialects={"mine": {"index": ["gpu"]}}),
        service=service_config,
    )


def test_log_records_and_spans_get_the_job_at_their_timestamp_and_are_otherwise_unchanged(
    service, slurm, recorder
):
    now_seconds = int(time.time())
    resource = {"attributes": otlp.build_key_values({"host.name": "n1"})}
    slurm.jobs = [
        fakes.make_job(101, now_seconds - 50),
        fakes.make_job(102, now_seconds - 20, gres=["gpu:1(IDX:1)"]),
    ]
    early_ns = otlp.to_nanoseconds(now_seconds - 30)
    late_ns = otlp.to_nanoseconds(now_seconds - 10)
    records = [
        {"time_unix_nano": early_ns, "body": {"string_value": "alone"}, "severity_number": 9},
        {"observed_time_unix_nano": late_ns, "attributes": otlp.build_key_values({"gpu": 1})},
        {"time_unix_nano": late_ns, "trace_id": bytes(range(16))},
    ]
    logs = LogsData(
        resource_logs=[
            {"resource": resource, "scope_logs": [{"scope": {"name": "s"}, "log_records": records}]}
        ]
    )
    span = {
        "name": "step",
        "start_time_unix_nano": early_ns,
        "end_time_unix_nano": late_ns,
        "events": [{"name": "e"}],
    }
    traces = TracesData(resource_spans=[{"resource": resource, "scope_spans": [{"spans": [span]}]}])
    service.start().call_grpc(logs.SerializeToString(), GRPC_METHODS["logs"])
    assert service.post_http(traces.SerializeToString(), path="/v1/traces").ok
    assert service.post_http(b"\x0a\x03\x12\x01\xff", path="/v1/logs").status_code == 400
    service.wait_until_drained()

    exported_logs = LogsData.FromString(recorder.bodies["/v1/logs"])
    exported_traces = TracesData.FromString(recorder.bodies["/v1/traces"])
    job_ids = []
    for item in (
        *exported_logs.resource_logs[0].scope_logs[0].log_records,
        *exported_traces.resource_spans[0].scope_spans[0].spans,
    ):
        job_ids.append({pair.key: pair.value.string_value for pair in item.attributes}.get("job_id"))
        # Remove the added attributes, which follow the original ones.
        del item.attributes[sum(pair.key == "gpu" for pair in item.attributes) :]
    assert job_ids == ["101", "102", None, "101"]
    for exported_resource in (
        exported_logs.resource_logs[0].resource,
        exported_traces.resource_spans[0].resource,
    ):
        assert exported_resource.attributes.pop().key.startswith("otelproc.exporter.")
    assert exported_logs == logs
    assert exported_traces == traces


def test_json_examples_of_the_otlp_specification_are_forwarded(service, recorder):
    example_paths = {
        "logs": require_external_data("protocol/otlp-json/logs.json"),
        "traces": require_external_data("protocol/otlp-json/trace.json"),
    }
    service.start()
    for signal, path in example_paths.items():
        assert service.post_http(path.read_bytes(), "application/json", f"/v1/{signal}").ok
    service.wait_until_drained()
    (span,) = TracesData.FromString(recorder.bodies["/v1/traces"]).resource_spans[0].scope_spans[0].spans
    input_span = json.loads(example_paths["traces"].read_text())["resourceSpans"][0]["scopeSpans"][0][
        "spans"
    ][0]
    assert span.trace_id.hex() == input_span["traceId"].lower()
    assert service.fetch_metric("sent_points_total") == 2
