"""Handling of the error responses of Mimir and Thanos, as their source code formats them, and `otelproc resend`."""

import time

import pytest
import requests

from support import fakes, otlp
from support.process import make_remote_write_config

MIMIR_SERIES_LIMIT = (
    b"the request has been rejected because the tenant exceeded the active series limit, set to 3800. "
    b"200 series were rejected from this request of a total of 4000 (err-mimir-max-active-series)."
)


def build_request(point_count, time_seconds=None):
    return otlp.encode_request(otlp.make_gpu_gauges(time_seconds or time.time(), indices=range(point_count)))


@pytest.mark.parametrize(
    ("status", "body", "refused_count"),
    [
        (429, MIMIR_SERIES_LIMIT, 200),
        (529, MIMIR_SERIES_LIMIT, 200),
        (
            400,
            b"received a series whose number of labels exceeds the limit (err-mimir-max-label-names-per-series)",
            1,
        ),
        (409, b"store locally for endpoint : add 200 samples: out of order sample", 200),
    ],
    ids=[
        "Mimir series limit as 429",
        "Mimir series limit as 529",
        "Mimir validation error",
        "Thanos conflict",
    ],
)
def test_partial_write_is_neither_split_nor_retried(make_service, backend, status, body, refused_count):
    backend.response_override = lambda points: (status, body) if len(points) > 1 else None
    service = make_service(make_remote_write_config(backend)).start()
    service.send(build_request(4000))
    service.wait_until_drained()
    service.send(build_request(1))
    service.wait_until_drained()
    assert len(backend.attempts) == 2
    assert len(backend.points) == 1
    assert service.fetch_metric("dropped_points_total") == refused_count
    assert service.fetch_metric("refused_points") == 4000


def test_mimir_rate_limit_is_retried_and_burst_limit_splits_the_request(make_service, backend):
    def build_response(points):
        if len(backend.attempts) < 3:
            return 429, b"the tenant exceeded the ingestion rate limit (err-mimir-tenant-max-ingestion-rate)"
        if len(points) > 4:
            return (
                429,
                b"the tenant exceeded the ingestion burst size limit (err-mimir-tenant-max-ingestion-rate)",
            )
        return None

    backend.response_override = build_response
    service = make_service(make_remote_write_config(backend)).start()
    service.send(build_request(8))
    service.wait_until_drained()
    assert len(backend.points) == 8
    assert len(backend.attempts) == 5


MINIMAL_BACKOFF_CONFIG = {"retry_on_failure": {"initial_interval": "10ms", "max_interval": "10ms"}}


def test_sample_that_always_causes_500_does_not_block_the_queue(make_service, backend):
    backend.response_override = lambda points: (
        (500, b"invalid sample") if any(point.labels["gpu"] == "7" for point in points) else None
    )
    service = make_service(make_remote_write_config(backend, **MINIMAL_BACKOFF_CONFIG)).start()
    service.send(build_request(100))
    service.wait_until_drained()
    assert len(backend.points) == 99
    assert service.fetch_metric("refused_points") == 1


def test_no_points_are_lost_while_every_request_fails_with_500(make_service, backend):
    backend.response_override = lambda points: (500, b"disk full")
    service = make_service(make_remote_write_config(backend, **MINIMAL_BACKOFF_CONFIG)).start()
    service.send(build_request(100))
    service.wait_until(lambda: len(backend.attempts) > 150)
    assert service.fetch_metric("queued_points") == 100
    backend.response_override = lambda points: None
    service.wait_until_drained()
    assert len(backend.points) == 100
    assert service.fetch_metric("dropped_points_total") == 0


def test_refused_requests_persist_across_a_kill_until_they_are_resent(make_service, backend):
    backend.response_override = lambda points: (418, b'{job_name="secret"} is invalid')
    service = make_service(make_remote_write_config(backend)).start()
    service.send(build_request(8))
    service.wait_until_drained()
    assert "otelproc resend" in str(service.fetch_report("doctor", expected_exit_status=1))
    service.kill_process()
    service.start()
    for response_override, expected_refused_count in (
        (backend.response_override, 8),
        (lambda points: None, 0),
    ):
        backend.response_override = response_override
        assert [row["points"] for row in service.fetch_report("resend")["rows"]] == [8]
        service.wait_until_drained()
        assert service.fetch_metric("refused_points") == expected_refused_count
    assert len(backend.points) == 8
    assert service.fetch_report("doctor")
    response = requests.post(
        f"{service.status_url}/api/v1/resend", headers={"Origin": "http://example.org"}, timeout=10
    )
    assert response.status_code == 403


def test_oldest_refused_requests_are_evicted_and_the_rest_can_be_discarded(make_service, backend):
    backend.response_override = lambda points: (418, b"")
    service = make_service(make_remote_write_config(backend, max_refused_bytes=4096)).start()
    for offset_seconds in range(30):
        service.send(build_request(50, time.time() - 100 + offset_seconds))
    service.wait_until_drained()
    retained_count = service.fetch_metric("refused_points")
    assert 0 < retained_count < 1500
    assert retained_count == 1500 - service.fetch_metric("deleted_refused_points_total")
    assert service.fetch_report("resend", "--discard")["rows"][0]["points"] == retained_count
    assert service.fetch_metric("refused_points") == 0
    assert not backend.points


def test_version_2_success_with_too_few_written_samples_is_a_partial_write(make_service, register_cleanup):
    class ShortWriteBackend(fakes.FakeHttpServer):
        def handle_request(self, path, headers, body):
            return 200, b"", {"X-Prometheus-Remote-Write-Samples-Written": "5"}

    backend = register_cleanup(ShortWriteBackend())
    service = make_service(
        make_remote_write_config(backend, protobuf_message="io.prometheus.write.v2.Request")
    )
    service.start().send(build_request(8))
    service.wait_until_drained()
    assert service.fetch_metric("dropped_points_total") == 3
