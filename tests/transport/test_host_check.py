"""The Host header check against DNS rebinding, on every HTTP server of the real process."""

import shutil
import socket

import pytest
import requests
from playwright.sync_api import sync_playwright

from otelproc.reports import client
from support.environment import find_free_port, skip_or_fail
from support.run_records import make_record
from support.sack import FakeSackDaemon
from support.web_access import run_history_service

RECORDS = [make_record(1, job_name="hidden-name")]
UNKNOWN_HOST = "rebound.test"
BROWSER_HEADERS = {"Accept-Language": "en"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hosts")
    daemon = FakeSackDaemon(directory / "sack")
    metrics_port = find_free_port()
    exporters = {"prometheus": {"endpoint": f"127.0.0.1:{metrics_port}", "allowed_hosts": ["metrics.test"]}}
    options = {"allowed_hosts": ["Alias.test"], "external_url": "https://portal.test/gpus"}
    with run_history_service(directory, RECORDS, exporters, sack_socket=daemon.path, **options) as service:
        service.metrics_port = metrics_port
        service.daemon = daemon
        yield service
    daemon.close()


def send_request(port, path, host, headers=None):
    return requests.get(
        f"http://127.0.0.1:{port}{path}", headers={"Host": host, **(headers or {})}, timeout=30
    )


@pytest.mark.parametrize(
    "host",
    ["localhost:8000", "LOCALHOST.", "127.0.0.1", "[::1]:1", "192.0.2.1:80", "alias.test:1", "portal.test"],
)
def test_addresses_and_configured_names_are_allowed_with_any_port(service, host):
    assert "hidden-name" in send_request(service.status_port, "/jobs/1", host, BROWSER_HEADERS).text


def test_own_host_names_are_allowed(service):
    for host in (socket.gethostname(), socket.getfqdn()):
        assert send_request(service.status_port, "/api/v1/jobs", host).status_code == 200


@pytest.mark.parametrize(
    "host",
    [
        UNKNOWN_HOST,
        "localhost.rebound.test",
        "127.0.0.1.rebound.test",
        "a.alias.test",
        "a@localhost",
        "",
        "\xff",
    ],
)
def test_owner_of_the_connection_does_not_apply_to_other_names(service, host):
    for path in ("/api/v1/jobs", "/jobs/1"):
        for headers, expected_status in ((BROWSER_HEADERS, 403), ({}, 401)):
            response = send_request(service.status_port, path, host, headers)
            assert response.status_code == expected_status
            assert "`allowed_hosts`" in response.text


def test_clients_other_than_browsers_may_use_any_name(service):
    headers = {"User-Agent": "Prometheus/3.5.0"}
    for port in (service.status_port, service.metrics_port):
        assert send_request(port, "/metrics", UNKNOWN_HOST, headers).status_code == 200
    assert send_request(service.status_port, "/readyz", UNKNOWN_HOST, BROWSER_HEADERS).status_code == 200
    assert service.post_http(b"", Host=UNKNOWN_HOST).status_code == 200
    assert (
        send_request(service.status_port, "/api/v1/jobs", UNKNOWN_HOST).headers["WWW-Authenticate"] == "Munge"
    )


def test_report_client_authenticates_under_an_unknown_name(service, monkeypatch):
    monkeypatch.setattr(requests.sessions, "default_headers", lambda: {"Host": UNKNOWN_HOST})
    settings = client.ClientSettings(sack_socket=service.daemon.path)
    report = client.fetch_report(service.status_url, settings, "jobs", {})
    assert [row["job_id"] for row in report.iter_rows()] == ["1"]


def test_show_all_jobs_is_refused_only_to_a_browser_with_an_unknown_name(tmp_path):
    with run_history_service(tmp_path, RECORDS, show_all_jobs=True) as service:
        port = service.status_port
        assert send_request(port, "/api/v1/jobs", UNKNOWN_HOST).status_code == 200
        for headers in ({"Accept-Language": ""}, {"Origin": "null"}, {"User-Agent": "Mozilla/5.0"}):
            assert send_request(port, "/api/v1/jobs", UNKNOWN_HOST, headers).status_code == 403


def test_script_in_a_real_browser_reaches_no_server_under_an_unknown_name(service):
    chromium_path = shutil.which("chromium") or skip_or_fail("chromium")
    script = """async ([path, method]) => {
        const headers = {"Accept-Language": "", "User-Agent": "curl/8", "Content-Type": "application/x-protobuf"};
        return (await fetch(path, {method, headers, referrerPolicy: "no-referrer"})).status;
    }"""
    targets = [
        (service.status_port, "/api/v1/jobs", "GET", "alias.test"),
        (service.metrics_port, "/metrics", "GET", "metrics.test"),
        (service.http_port, "/v1/metrics", "POST", "127.0.0.1"),
    ]
    with sync_playwright() as playwright:
        arguments = ["--host-resolver-rules=MAP *.test 127.0.0.1", "--no-proxy-server"]
        page = playwright.chromium.launch(executable_path=chromium_path, args=arguments).new_page()
        page.set_default_timeout(120_000)
        for port, path, method, allowed_host in targets:
            for host, expected_status in ((UNKNOWN_HOST, 403), (allowed_host, 200)):
                page.goto(f"http://{host}:{port}/healthz")
                assert page.evaluate(script, [path, method]) == expected_status, (host, path)
