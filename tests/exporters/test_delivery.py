"""How the queued exporters handle each response of their backend."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse

from otelproc.prometheus.queued_request import OUT_OF_ORDER_PREFIX
from support import fakes, otlp
from support.environment import find_free_port
from support.process import FAST_RETRY_CONFIG, make_otlp_http_config, make_remote_write_config


def make_response_sequence(responses):
    """Return a `response_override` that returns `responses` in order, and then accepts every request."""
    remaining_responses = list(responses)
    return lambda points: remaining_responses.pop(0) if remaining_responses else None


def build_request(point_count, time_seconds=None):
    return otlp.encode_request(otlp.make_gpu_gauges(time_seconds or time.time(), indices=range(point_count)))


@pytest.mark.parametrize(
    ("make_config", "statuses"),
    [
        (make_remote_write_config, (500, 503, 429, 401, 403, 404, 307)),
        (make_otlp_http_config, (502, 503, 504, 429, 401, 403, 404)),
    ],
)
def test_points_are_retained_during_outages_and_configuration_errors(
    make_service, backend, make_config, statuses
):
    backend.response_override = make_response_sequence(
        [*((status, b"no") for status in statuses), (400, b"Client sent an HTTP request to an HTTPS server.")]
    )
    service = make_service(make_config(backend)).start()
    service.send(build_request(8))
    service.wait_until_drained()
    assert len(backend.points) == 8
    assert service.fetch_metric("failed_sends_total") == len(statuses) + 1


@pytest.mark.parametrize(
    ("make_config", "status"), [(make_remote_write_config, 418), (make_otlp_http_config, 500)]
)
def test_permanent_error_is_counted_and_not_retried(make_service, backend, make_config, status):
    backend.response_override = make_response_sequence([(status, b"")])
    service = make_service(make_config(backend)).start()
    service.send(build_request(8))
    service.wait_until_drained()
    assert len(backend.attempts) == 1
    assert service.fetch_metric("dropped_points_total", reason="rejected") == 8


@pytest.mark.parametrize(
    "format_retry_after",
    [lambda: "2", lambda: formatdate(time.time() + 3, usegmt=True)],
    ids=["seconds", "date"],
)
def test_retry_after_header_delays_the_retry(make_service, backend, format_retry_after):
    backend.response_override = lambda points: (
        None if backend.attempts[1:] else (429, b"", {"Retry-After": format_retry_after()})
    )
    service = make_service(make_remote_write_config(backend)).start()
    service.send(build_request(1))
    service.wait_until_drained()
    assert backend.attempts[1][0] - backend.attempts[0][0] >= 1.9


def test_retry_preserves_sample_order_and_an_out_of_order_sample_is_still_sent(make_service, backend):
    backend.response_override = make_response_sequence([(503, b"")])
    start_seconds = int(time.time()) - 60
    service = make_service(make_remote_write_config(backend)).start()
    for offsets_seconds in ((0, 10, 20), (5,)):
        for offset_seconds in offsets_seconds:
            service.send(build_request(1, start_seconds + offset_seconds))
        service.wait_until_drained()
    assert [point.time_seconds - start_seconds for point in backend.points] == [0, 10, 20, 5]
    assert service.fetch_metric("dropped_points_total") == 0
    assert OUT_OF_ORDER_PREFIX not in backend.attempts[-1][1][:4]


@pytest.mark.parametrize("make_config", [make_remote_write_config, make_otlp_http_config])
def test_only_invalid_samples_are_dropped_from_a_refused_request(make_service, backend, make_config):
    backend.response_override = lambda points: (
        (400, b"bad") if any(point.labels["gpu"] in ("7", "900") for point in points) else None
    )
    service = make_service(make_config(backend)).start()
    service.send(build_request(1000))
    service.wait_until_drained()
    assert sorted(int(point.labels["gpu"]) for point in backend.points) == sorted(set(range(1000)) - {7, 900})
    assert service.fetch_metric("dropped_points_total", reason="refused") == 2
    assert len({body for _, body in backend.attempts}) == len(backend.attempts)
    assert len(backend.attempts) <= 41


def test_request_count_is_bounded_if_the_backend_refuses_every_request(make_service, backend):
    backend.response_override = lambda points: (400, b"bad")
    service = make_service(make_remote_write_config(backend)).start()
    for expected_attempt_count in (513, 513 + 33):
        service.send(build_request(2000))
        service.wait_until_drained()
        assert len(backend.attempts) == expected_attempt_count
    assert service.fetch_metric("dropped_points_total", reason="refused") == 4000


def test_status_404_is_retried_with_backoff_and_logged_with_the_url_and_flag(make_service, backend):
    backend.response_override = lambda points: (404, b"not found")
    service = make_service({"prometheusremotewrite": {"endpoint": f"{backend.url}/api/v1/write"}}).start()
    service.send(build_request(8))
    service.wait_until(lambda: service.fetch_metric("failed_sends_total") >= 3)
    assert backend.attempts[2][0] - backend.attempts[0][0] > 1.5
    (line,) = [line for line in service.read_log().splitlines() if "404;" in line]
    assert f"{backend.url}/api/v1/write" in line
    assert "--web.enable-remote-write-receiver" in line
    assert service.fetch_metric("queued_points") == 8
    assert service.fetch_metric("queue_age_seconds") > 1.5


def test_partial_success_is_counted_and_not_retried(make_service, backend):
    partial_success = {"rejected_data_points": 3, "error_message": "three points were invalid"}
    backend.response_override = make_response_sequence(
        [(200, ExportMetricsServiceResponse(partial_success=partial_success).SerializeToString())]
    )
    service = make_service(make_otlp_http_config(backend)).start()
    service.send(build_request(8))
    service.wait_until_drained()
    assert len(backend.attempts) == 1
    assert service.fetch_metric("sent_points_total") == 5
    assert "three points were invalid" in service.read_log()


def test_unresponsive_backend_does_not_delay_another_exporter(make_service, backend, register_cleanup):
    unresponsive_backend = register_cleanup(fakes.FakeBackend())
    never_set_event = threading.Event()
    unresponsive_backend.response_override = lambda points: never_set_event.wait(60)
    service = make_service(
        make_remote_write_config(unresponsive_backend) | make_otlp_http_config(backend)
    ).start()
    for request_count in range(1, 4):
        service.send(build_request(8))
        service.wait_until(lambda request_count=request_count: len(backend.points) == 8 * request_count)
    assert not unresponsive_backend.points


class GrpcBackend(grpc.GenericRpcHandler):
    def __init__(self, failures):
        """`failures` has the status code and the retry delay in seconds of each initial request."""
        self.points = []
        self.request_times_seconds = []
        self.port = find_free_port()
        self._failures = list(failures)
        self._server = grpc.server(ThreadPoolExecutor(2), [self])
        self._server.add_insecure_port(f"127.0.0.1:{self.port}")
        self._server.start()

    def service(self, details):
        return grpc.unary_unary_rpc_method_handler(self._handle_export)

    def _handle_export(self, body, context):
        self.request_times_seconds.append(time.monotonic())
        if self._failures:
            code, delay_seconds = self._failures.pop(0)
            if delay_seconds:
                status = status_pb2.Status(code=grpc.StatusCode[code].value[0], message="no")
                status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": delay_seconds}))
                context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            context.abort(grpc.StatusCode[code], "no")
        self.points += otlp.decode_points(body)
        return b""

    def close(self):
        self._server.stop(0)


def test_grpc_retries_by_status_code_and_honors_retry_info(make_service, register_cleanup):
    codes = ("UNAVAILABLE", "ABORTED", "UNAUTHENTICATED", "UNIMPLEMENTED", "RESOURCE_EXHAUSTED", "INTERNAL")
    backend = register_cleanup(GrpcBackend([("RESOURCE_EXHAUSTED", 2), *((code, 0) for code in codes)]))
    service = make_service(
        {"otlp": {"endpoint": f"127.0.0.1:{backend.port}", "tls": {"insecure": True}, **FAST_RETRY_CONFIG}}
    ).start()
    service.send(build_request(8))
    service.wait_until_drained()
    assert backend.request_times_seconds[1] - backend.request_times_seconds[0] >= 2
    # RESOURCE_EXHAUSTED without RetryInfo splits the request. The first half then fails with INTERNAL.
    assert [point.labels["gpu"] for point in backend.points] == ["4", "5", "6", "7"]
    assert service.fetch_metric("dropped_points_total", reason="rejected") == 4


def test_grpc_requests_fit_the_default_server_size_limit(make_service, register_cleanup):
    backend = register_cleanup(GrpcBackend([]))
    service = make_service({"otlp": {"endpoint": f"http://127.0.0.1:{backend.port}"}}).start()
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time(), indices=range(5000), note="x" * 2000)))
    service.wait_until_drained()
    assert len(backend.points) == 5000
    assert len(backend.request_times_seconds) >= 4


def test_requests_are_concurrent_but_each_series_arrives_in_order(make_service, backend):
    rng = random.Random(1)
    active_requests = []
    concurrency_levels = []

    def delay_response(points):
        active_requests.append(points)
        concurrency_levels.append(len(active_requests))
        time.sleep(rng.uniform(0.01, 0.05))
        active_requests.remove(points)
        return (503, b"") if rng.random() < 0.1 else None

    backend.response_override = delay_response
    service = make_service(make_remote_write_config(backend, max_batch_size_bytes=1024)).start()
    times_seconds = [int(time.time()) - age_seconds for age_seconds in (30, 20, 10)]
    for time_seconds in times_seconds:
        for host in range(12):
            service.send(otlp.encode_request(otlp.make_gpu_gauges(time_seconds, f"n{host}")))
    service.wait_until_drained()
    times_by_series = {}
    for point in backend.points:
        times_by_series.setdefault((point.labels["Hostname"], point.labels["gpu"]), []).append(
            point.time_seconds
        )
    assert list(times_by_series.values()) == [times_seconds] * 96
    assert 1 < max(concurrency_levels) <= 4
