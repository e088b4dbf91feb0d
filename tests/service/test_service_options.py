"""The options under `service` have the effects that docs/configuration.md describes."""

import json
import time

import pytest
import requests

from support import otlp
from support.process import make_otlp_http_config


@pytest.mark.parametrize(("show_all_jobs", "expected_status"), [(False, 401), (True, 200)])
def test_show_all_jobs_serves_reports_to_an_unidentified_client(
    make_service, backend, show_all_jobs, expected_status
):
    service = make_service(make_otlp_http_config(backend))
    service.config["service"]["status"]["show_all_jobs"] = show_all_jobs
    service.start()
    # The user of a forwarded request cannot be identified.
    response = requests.get(f"{service.status_url}/api/v1/doctor", headers={"Forwarded": "x"}, timeout=10)
    assert response.status_code == expected_status


def collect_log_lines(make_service, backend, **log_options):
    """Return the log of a service that starts, logs a refused request as an error, and stops."""
    backend.response_override = lambda points: (400, b"invalid")
    service = make_service(
        make_otlp_http_config(backend), service={"telemetry": {"logs": log_options}}
    ).start()
    service.send(otlp.encode_request([otlp.make_gauge(time.time())]))
    service.wait_until_drained()
    service.stop()
    return service.read_log().splitlines()


def test_json_encoding_logs_one_object_per_line(make_service, backend):
    lines = collect_log_lines(make_service, backend, encoding="json")
    assert {type(json.loads(line)) for line in lines} == {dict}


def test_messages_below_the_level_are_not_logged(make_service, backend):
    lines = collect_log_lines(make_service, backend, encoding="json", level="error")
    assert {json.loads(line)["level"] for line in lines} == {"error"}


def test_an_authenticator_is_active_even_if_extensions_omits_it(make_service, backend):
    service = make_service(
        make_otlp_http_config(backend, auth={"authenticator": "bearertokenauth/unlisted"}),
        extensions={"bearertokenauth/listed": {"token": "a"}, "bearertokenauth/unlisted": {"token": "b"}},
        service={"extensions": ["bearertokenauth/listed"]},
    ).start()
    service.send(otlp.encode_request([otlp.make_gauge(time.time())]))
    service.wait_until_drained()
    assert backend.last_headers["Authorization"] == "Bearer b"
