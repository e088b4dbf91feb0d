"""Clients reach a backend whose name only a forward proxy resolves."""

import base64
import os
import ssl
import tarfile
import time

import pytest
import trustme

from otelproc.component import Payload, RetryableError, SetupError
from otelproc.exporters.otlp.http_exporter import OtlpHttpExporter
from otelproc.notifications.webhook import WebhookSettings, post_webhook
from otelproc.service.config import parse_config
from support import fakes, otlp
from support.forward_proxy import FakeProxy
from support.process import FAST_RETRY_CONFIG, make_otlp_http_config, run_cli

USER_INFO = "site-user:SECRET%40%2F%C3%BC"
ENCODED_CREDENTIALS = base64.b64encode("site-user:SECRET@/ü".encode()).decode()


class RecordingServer(fakes.FakeHttpServer):
    def handle_request(self, path, headers, body):
        self.last_headers = headers
        return 200, b""


@pytest.fixture
def proxy(register_cleanup):
    return register_cleanup(FakeProxy())


@pytest.fixture
def authority(tmp_path):
    certificate_authority = trustme.CA()
    certificate_authority.cert_pem.write_to_path(tmp_path / "ca")
    return certificate_authority


def make_server_context(authority, name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    return context


def send_request(harness, **options):
    harness.run(harness.create_component(OtlpHttpExporter, "otlphttp", **options).send(Payload(b"", 0)))


def assert_no_credentials(text):
    for secret in ("SECRET", "site-user", ENCODED_CREDENTIALS):
        assert secret not in text


def test_proxy_failures_lose_no_data_and_reveal_no_credentials(
    make_service, backend, proxy, authority, register_cleanup, tmp_path
):
    tls_backend = register_cleanup(fakes.FakeBackend(make_server_context(authority, "tls.test")))
    authority.issue_cert("grpc.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    grpc_backend = register_cleanup(fakes.FakeBackend())
    gateway = make_service(make_otlp_http_config(grpc_backend))
    gateway.protocols["grpc"]["tls"] = dict.fromkeys(("cert_file", "key_file"), str(tmp_path / "pem"))
    proxy.ports_by_host = {
        "plain.test": backend.port,
        "tls.test": tls_backend.port,
        **dict.fromkeys(("grpc.test", "alias.test"), gateway.start().grpc_port),
    }
    proxy_url = f"http://{USER_INFO}@{proxy.address}"
    tls = {"ca_file": str(tmp_path / "ca")}
    exporters = {
        "otlphttp/plain": {"endpoint": "http://plain.test"},
        "otlphttp/tls": {"endpoint": "https://tls.test", "tls": tls},
        "prometheusremotewrite": {"endpoint": "http://plain.test/api/v1/write"},
        "otlp/variable": {"endpoint": "grpc.test:4317", "tls": tls},
        "otlp/key": {
            "endpoint": "dns:///alias.test:4317",
            "tls": tls | {"server_name_override": "grpc.test"},
            "proxy_url": proxy_url,
        },
    }
    service = make_service(
        {name: options | FAST_RETRY_CONFIG for name, options in exporters.items()},
        service={"telemetry": {"logs": {"level": "debug"}}},
        env=os.environ | {"http_proxy": proxy_url, "HTTPS_PROXY": proxy_url, "no_proxy": "alias.test"},
    )
    proxy.failure_status = 407
    service.start().send(otlp.encode_request([otlp.make_gauge(time.time())]))

    def is_status_502_diagnosed():
        output = run_cli(
            "doctor", "--endpoint", f"127.0.0.1:{service.status_port}", "--format", "json"
        ).stdout
        assert_no_credentials(output)
        return "status 502; Proxy-Authorization: Basic [redacted]" in output

    service.wait_until(lambda: service.read_log().count("cannot send") >= len(exporters))
    assert f"through the proxy {proxy.url} from $http_proxy" in service.read_log()
    assert "check the user and the password in the proxy's URL" in service.read_log()
    proxy.failure_status = 502
    service.wait_until(is_status_502_diagnosed)
    proxy.failure_status = None
    service.wait_until(lambda: service.fetch_metric("sent_points_total") == len(exporters))
    gateway.wait_until_drained()
    assert service.fetch_metric("dropped_points_total") == 0
    assert [len(server.list_samples()) for server in (backend, tls_backend, grpc_backend)] == [2, 1, 2]
    assert {request.authorization for request in proxy.requests} == {f"Basic {ENCODED_CREDENTIALS}"}
    assert "Proxy-Authorization" not in tls_backend.last_headers
    assert_no_credentials(service.read_log())


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("status", [403, 407, 500, 502, 503, 511])
def test_error_status_of_the_proxy_is_retryable(harness, proxy, scheme, status):
    proxy.failure_status = status
    with pytest.raises(RetryableError, match=f"through the proxy .*status {status}") as error_info:
        send_request(harness, endpoint=f"{scheme}://a.test", proxy_url=f"http://{USER_INFO}@{proxy.address}")
    assert_no_credentials(str(error_info.value))


def test_unreachable_proxy_is_retryable(harness, proxy):
    proxy.close()
    with pytest.raises(RetryableError, match="from proxy_url failed: Connection refused"):
        send_request(harness, endpoint="http://a.test", proxy_url=proxy.url)


def test_https_proxy_is_verified(harness, authority, register_cleanup, tmp_path):
    server = register_cleanup(RecordingServer())
    proxy = register_cleanup(FakeProxy({"a.test": server.port}, make_server_context(authority, "127.0.0.1")))
    with pytest.raises(RetryableError, match="certificate verification failed"):
        send_request(harness, endpoint="http://a.test", proxy_url=proxy.url)
    send_request(
        harness, endpoint="http://a.test", proxy_url=proxy.url, tls={"ca_file": str(tmp_path / "ca")}
    )
    assert server.last_headers["Host"] == "a.test"


def test_unix_socket_is_never_proxied(harness, proxy, tmp_path):
    with pytest.raises(RetryableError, match="No such file"):
        send_request(harness, endpoint=f"unix:{tmp_path}/s", proxy_url=proxy.url)
    assert not proxy.requests


def test_exporter_and_webhook_ignore_netrc(harness, proxy, register_cleanup, monkeypatch, tmp_path):
    server = register_cleanup(RecordingServer())
    proxy.ports_by_host = {"a.test": server.port}
    (tmp_path / "netrc").write_text("default login netrc password netrc\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("HTTP_PROXY", f"user:p%40ss@{proxy.address}")
    send_request(harness, endpoint="http://a.test")
    assert "Authorization" not in server.last_headers
    post_webhook(WebhookSettings(url="http://a.test/hook", headers={"Authorization": "Bearer t"}), {})
    assert server.last_headers["Authorization"] == "Bearer t"
    assert proxy.requests == [("POST", "a.test", f"Basic {base64.b64encode(b'user:p@ss').decode()}")] * 2


@pytest.mark.parametrize(
    ("proxy_url", "expected"),
    [
        ("site-user:SECRET@proxy.test:3128", r"otlp\.proxy_url: expected http://HOST:PORT"),
        ("socks5://site-user:SECRET@proxy.test", r"otlp\.proxy_url: expected http://HOST:PORT"),
        ("https://site-user:SECRET@proxy.test", "gRPC cannot use the proxy https://proxy.test"),
    ],
)
def test_unusable_proxy_url_is_a_config_error(proxy_url, expected):
    text = f"""
receivers: {{otlp: }}
exporters: {{otlp: {{endpoint: "a.test:4317", proxy_url: "{proxy_url}"}}}}
service: {{pipelines: {{metrics: {{receivers: [otlp], exporters: [otlp]}}}}}}
"""
    with pytest.raises(SetupError, match=expected) as error_info:
        parse_config(text, "config.yaml")
    assert_no_credentials(str(error_info.value))


def test_bundle_contains_no_proxy_credentials(tmp_path):
    (tmp_path / "config.yaml").write_text(f"""
extensions: {{oauth2client: {{client_secret: SECRET, client_certificate_key: SECRET}}}}
exporters: {{otlphttp: {{proxy_url: "{USER_INFO}@proxy.test"}}}}
processors: {{health: {{bundle: {{environment: {{command: [printenv, HTTPS_PROXY]}}}}}}}}
""")
    environment = os.environ | {"HTTPS_PROXY": f"http://{USER_INFO}@proxy.test"}
    arguments = ["--config", tmp_path / "config.yaml", "--endpoint", f"unix:{tmp_path}/s"]
    result = run_cli("bundle", *arguments, "--output", tmp_path / "b.tar.gz", env=environment)
    assert (tmp_path / "b.tar.gz").exists(), result.stderr
    with tarfile.open(tmp_path / "b.tar.gz") as archive:
        files = {
            member.name: archive.extractfile(member).read().decode() for member in archive if member.isfile()
        }
    assert files["b/commands/environment/output.txt"].strip() == "http://[redacted]@proxy.test"
    assert "proxy_url" in files["b/config.json"]
    assert_no_credentials("".join(files.values()))
