"""The TLS, authentication and endpoint options of clients have the effects in docs/configuration.md."""

import base64
import contextlib
import socket
import ssl
import time

import pytest
import trustme

from otelproc.component import Context, Payload, RetryableError
from otelproc.exporters.otlp.http_exporter import OtlpHttpExporter
from otelproc.transport.auth import BasicAuthConfig, BearerTokenConfig
from otelproc.transport.config import ClientConfig
from otelproc.transport.http_client import HttpClient
from support import fakes
from support.environment import wait_until


class RecordingServer(fakes.FakeHttpServer):
    def __init__(self, tls_context=None):
        self.paths = []
        self.last_headers = None
        super().__init__(tls_context)

    def handle_request(self, path, headers, body):
        self.paths.append(path)
        self.last_headers = headers
        return 200, b""


@pytest.fixture
def server(register_cleanup):
    return register_cleanup(RecordingServer())


@pytest.fixture
def authority():
    return trustme.CA()


@pytest.fixture
def tls_server(authority, register_cleanup):
    """Return a server on 127.0.0.1 whose certificate is valid only for the name backend.test."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("backend.test").configure_cert(context)
    return register_cleanup(RecordingServer(context))


def send_request(harness, signal="metrics", extensions=None, **options):
    """Send one empty request through an `otlphttp` exporter that has `options`."""
    validation_context = {"extensions": extensions or {}}
    config = OtlpHttpExporter.Config.model_validate(options, context=validation_context)

    async def export_payload():
        exporter = OtlpHttpExporter(config, Context(harness.resources, "otlphttp", signal))
        try:
            await exporter.send(Payload(b"", 0))
        finally:
            await exporter.stop()

    harness.run(export_payload())


@pytest.mark.parametrize("signal", ["metrics", "traces"])
def test_the_endpoint_of_a_signal_replaces_the_base_url(harness, server, signal):
    send_request(
        harness,
        signal,
        endpoint=server.url,
        metrics_endpoint=f"{server.url}/custom/metrics",
        traces_endpoint=f"{server.url}/custom/traces",
    )
    assert server.paths == [f"/custom/{signal}"]


def test_insecure_skip_verify_accepts_an_untrusted_certificate(harness, tls_server):
    with pytest.raises(RetryableError):
        send_request(harness, endpoint=tls_server.url)
    send_request(harness, endpoint=tls_server.url, tls={"insecure_skip_verify": True})
    assert tls_server.paths == ["/v1/metrics"]


def test_the_certificate_is_matched_against_server_name_override(harness, tls_server, authority, tmp_path):
    authority.cert_pem.write_to_path(tmp_path / "ca")
    tls = {"ca_file": str(tmp_path / "ca")}
    with pytest.raises(RetryableError):
        send_request(harness, endpoint=tls_server.url, tls=tls)
    send_request(harness, endpoint=tls_server.url, tls=tls | {"server_name_override": "backend.test"})
    assert tls_server.paths == ["/v1/metrics"]


def test_a_replaced_ca_file_is_reloaded_regardless_of_reload_interval(
    harness, tls_server, authority, tmp_path
):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca")
    tls = {"ca_file": str(tmp_path / "ca"), "server_name_override": "backend.test", "reload_interval": "1d"}
    exporter = harness.create_component(OtlpHttpExporter, "otlphttp", endpoint=tls_server.url, tls=tls)

    def try_request():
        with contextlib.suppress(RetryableError):
            harness.run(exporter.send(Payload(b"", 0)))
        return bool(tls_server.paths)

    assert not try_request()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    wait_until(try_request)


def send_authenticated_request(harness, server, extension):
    send_request(harness, extensions={"a": extension}, endpoint=server.url, auth={"authenticator": "a"})


@pytest.mark.parametrize(
    ("options", "header_name", "expected_value"),
    [
        ({"tokens": ["first", "second"]}, "Authorization", "Bearer first"),
        ({"token": "t", "scheme": "Token"}, "Authorization", "Token t"),
        ({"token": "t", "header": "X-Api-Key"}, "X-Api-Key", "Bearer t"),
    ],
    ids=["tokens", "scheme", "header"],
)
def test_the_token_options_determine_the_header(harness, server, options, header_name, expected_value):
    send_authenticated_request(harness, server, BearerTokenConfig.model_validate(options))
    assert server.last_headers[header_name] == expected_value


def test_username_file_takes_precedence_over_username(harness, server, tmp_path):
    (tmp_path / "username").write_text("alice\n")
    credentials = {"username": "bob", "username_file": str(tmp_path / "username"), "password": "p"}
    send_authenticated_request(harness, server, BasicAuthConfig.model_validate({"client_auth": credentials}))
    assert server.last_headers["Authorization"] == f"Basic {base64.b64encode(b'alice:p').decode()}"


def test_headers_are_sent_with_a_request(harness, server):
    send_request(harness, endpoint=server.url, headers={"X-Scope-OrgID": "lab"})
    assert server.last_headers["X-Scope-OrgID"] == "lab"


def test_an_attempt_without_a_response_fails_after_timeout(harness):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        start_seconds = time.monotonic()
        with pytest.raises(RetryableError):
            send_request(harness, endpoint=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout="200ms")
        assert 0.19 <= time.monotonic() - start_seconds < 15


def test_a_server_below_min_version_is_rejected(harness, authority, register_cleanup):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    authority.issue_cert("127.0.0.1").configure_cert(context)
    server = register_cleanup(RecordingServer(context))
    tls = {"insecure_skip_verify": True}
    send_request(harness, endpoint=server.url, tls=tls)
    with pytest.raises(RetryableError):
        send_request(harness, endpoint=server.url, tls=tls | {"min_version": "1.3"})


def test_tls_options_apply_to_an_uppercase_scheme(harness, tls_server):
    send_request(harness, endpoint=tls_server.url.upper(), tls={"insecure_skip_verify": True})
    assert tls_server.paths == ["/v1/metrics"]


@pytest.mark.parametrize(
    ("url_suffix", "path", "expected_target"),
    [
        ("", "/jobs?update_time=5", "/jobs?update_time=5"),
        ("/proxy/?site=a", "/jobs?update_time=5", "/proxy/jobs?site=a&update_time=5"),
        ("/proxy?site=a", "/jobs/state/", "/proxy/jobs/state/?site=a"),
    ],
)
def test_path_and_query_string_are_appended_to_the_url(harness, server, url_suffix, path, expected_target):
    async def send_get_request():
        client = HttpClient(server.url + url_suffix, ClientConfig())
        try:
            await client.send_request(path, headers={})
        finally:
            await client.close()

    harness.run(send_get_request())
    assert server.paths == [expected_target]
