"""The `oauth2client` extension, against a token server on loopback."""

import asyncio
import base64
import json
import os
import ssl
import time
from urllib.parse import parse_qs

import pytest
import trustme

from otelproc.service.config import parse_config
from otelproc.settings.model import SetupError
from otelproc.transport.http_client import TransportError
from otelproc.transport.oauth2 import OAuth2Authenticator
from otelproc.transport.oauth2_config import OAuth2ClientConfig
from support import fakes, otlp
from support.forward_proxy import FakeProxy
from support.process import FAST_RETRY_CONFIG, make_otlp_http_config

CREDENTIALS = {"client_id": "gpu:1", "client_secret": "SECRET +/"}


class TokenServer(fakes.FakeHttpServer):
    def __init__(self, tls_context=None):
        self.requests = []
        self.token_count = 0
        self.fields = {"token_type": "bearer", "expires_in": 3600}
        self.response_override = lambda headers, body: None
        super().__init__(tls_context)

    def handle_request(self, path, headers, body):
        self.requests.append((headers["Authorization"], parse_qs(body.decode())))
        if response := self.response_override(headers, body):
            return response
        self.token_count += 1
        return 200, json.dumps({"access_token": f"TOKEN-{self.token_count}", **self.fields}).encode()


class TokenClient:
    """An authenticator whose clock reads `now_seconds`."""

    def __init__(self, server, **options):
        self.now_seconds = 0
        config = OAuth2ClientConfig.model_validate({"token_url": server.url, **CREDENTIALS, **options})
        self.authenticator = OAuth2Authenticator("oauth2client", config, lambda: self.now_seconds)

    def fetch_authorization(self, time_seconds=0):
        self.now_seconds = time_seconds
        return asyncio.run(self.authenticator.fetch_headers())["authorization"]


@pytest.fixture
def server(register_cleanup):
    return register_cleanup(TokenServer())


def test_request_follows_rfc_6749(server):
    parameters = {"audience": "a&b", "resource": ["x", "y"]}
    client = TokenClient(
        server, scopes=["read", "write"], endpoint_params=parameters, grant_type="client_credentials"
    )
    assert client.fetch_authorization() == "Bearer TOKEN-1"
    [(authorization, form)] = server.requests
    assert base64.b64decode(authorization.removeprefix("Basic ")) == b"gpu%3A1:SECRET+%2B%2F"
    assert form == {
        "grant_type": ["client_credentials"],
        "scope": ["read write"],
        "audience": ["a&b"],
        "resource": ["x", "y"],
    }


def test_credentials_move_to_the_body_and_are_reread_from_files(server, tmp_path):
    server.response_override = lambda headers, body: headers["Authorization"] and (401, b"")
    (tmp_path / "id").write_text("id\n")
    (tmp_path / "secret").write_text("first\n")
    client = TokenClient(server, client_id_file=tmp_path / "id", client_secret_file=tmp_path / "secret")
    client.fetch_authorization()
    (tmp_path / "secret").write_text("second\n")
    assert client.fetch_authorization(3600) == "Bearer TOKEN-2"
    sent_credentials = [(form.get("client_id"), form.get("client_secret")) for _, form in server.requests]
    assert sent_credentials == [(None, None), (["id"], ["first"]), (["id"], ["second"])]


@pytest.mark.parametrize(
    ("expires_in", "options", "refresh_seconds"),
    [(3600, {}, 3300), ("3600", {"expiry_buffer": "10s"}, 3590), (300, {}, 150)],
)
def test_token_is_replaced_before_it_expires(server, expires_in, options, refresh_seconds):
    server.fields = {"expires_in": expires_in}
    client = TokenClient(server, **options)
    tokens = [client.fetch_authorization(seconds) for seconds in (0, refresh_seconds - 1, refresh_seconds)]
    assert tokens == ["Bearer TOKEN-1", "Bearer TOKEN-1", "Bearer TOKEN-2"]


def test_token_without_an_expiry_is_replaced_once_after_it_is_rejected(server):
    server.fields = {}
    client = TokenClient(server)
    rejected_headers = asyncio.run(client.authenticator.fetch_headers())
    assert client.fetch_authorization(1e9) == "Bearer TOKEN-1"
    for _ in range(2):
        client.authenticator.invalidate_headers(rejected_headers)
        assert client.fetch_authorization(1e9) == "Bearer TOKEN-2"


def test_token_is_used_until_it_expires_while_the_server_fails(server):
    client = TokenClient(server)
    client.fetch_authorization()
    server.response_override = lambda headers, body: (503, b"")
    assert {client.fetch_authorization(seconds) for seconds in (3400, 3401, 3599)} == {"Bearer TOKEN-1"}
    assert len(server.requests) == 3
    with pytest.raises(TransportError, match=r"oauth2client cannot get an access token: .* status 503"):
        client.fetch_authorization(3600)


@pytest.mark.parametrize("response", [None, (503, b"")])
def test_concurrent_requests_share_one_refresh(server, response):
    server.response_override = lambda headers, body: response
    authenticator = TokenClient(server).authenticator

    async def fetch_concurrently():
        return await asyncio.gather(
            *(authenticator.fetch_headers() for _ in range(20)), return_exceptions=True
        )

    results = asyncio.run(fetch_concurrently())
    assert len(server.requests) == 1
    assert {type(result) for result in results} == {TransportError if response else dict}


@pytest.mark.parametrize(
    ("build_response", "expected"),
    [
        (lambda headers, body: (401, b"invalid_client SECRET +/ " + body), "status 401 invalid_client"),
        (lambda headers, body: (302, b"", {"Location": "/login"}), "status 302"),
        (lambda headers, body: (200, b"<html>SECRET"), "invalid token response"),
        (lambda headers, body: (200, b'{"error": "SECRET"}'), "missing required field `access_token`"),
        (lambda headers, body: (200, b'{"access_token": "SECRET\\n"}'), r"at `\$.access_token`"),
        (lambda headers, body: time.sleep(3), "timed out after 1 s"),
    ],
)
def test_failure_is_described_without_secrets(server, build_response, expected):
    server.response_override = build_response
    with pytest.raises(TransportError, match=expected) as error_info:
        TokenClient(server, timeout="1s" if "timed out" in expected else "30s").fetch_authorization()
    assert "SECRET" not in str(error_info.value)


def test_tls_and_proxy_url_apply_to_the_token_request(register_cleanup, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("login.test").configure_cert(context)
    server = register_cleanup(TokenServer(context))
    proxy = register_cleanup(FakeProxy({"login.test": server.port}))
    options = {"token_url": "https://login.test/token", "proxy_url": proxy.url}
    with pytest.raises(TransportError, match="certificate verification failed"):
        TokenClient(server, **options).fetch_authorization()
    client = TokenClient(server, **options, tls={"ca_file": tmp_path / "ca"})
    assert client.fetch_authorization() == "Bearer TOKEN-1"


def test_exporters_lose_no_data_in_an_outage_or_after_a_revocation(
    make_service, server, backend, register_cleanup, tmp_path
):
    token_file = tmp_path / "token"
    token_file.write_text("TOKEN-1")
    gateway = make_service(
        make_otlp_http_config(backend), extensions={"bearertokenauth": {"filename": str(token_file)}}
    )
    for protocol in gateway.protocols.values():
        protocol["auth"] = {"authenticator": "bearertokenauth"}
    gateway.start()
    proxy = register_cleanup(FakeProxy({"login.test": server.port}))
    options = {"auth": {"authenticator": "oauth2client"}, **FAST_RETRY_CONFIG}
    server.response_override = lambda headers, body: (503, b"")

    def start_sender(exporters):
        return make_service(
            {name: {"endpoint": f"http://127.0.0.1:{port}", **options} for name, port in exporters.items()},
            extensions={"oauth2client": {"token_url": "http://login.test/token", **CREDENTIALS}},
            env=os.environ | {"HTTP_PROXY": proxy.url},
        ).start()

    def send_point(service):
        service.send(otlp.encode_request([otlp.make_gauge(time.time())]))

    service = start_sender({"otlp": gateway.grpc_port, "otlphttp": gateway.http_port})
    send_point(service)
    service.wait_until(lambda: service.read_log().count("oauth2client cannot get an access token") >= 2)
    server.response_override = lambda headers, body: None
    service.wait_until(lambda: service.fetch_metric("sent_points_total") == 2)
    assert server.token_count == 1

    # Each protocol must detect a rejection by itself.
    for exporters in ({"otlp": gateway.grpc_port}, {"otlphttp": gateway.http_port}):
        token_file.write_text(f"TOKEN-{server.token_count + 2}")
        service = start_sender(exporters)
        send_point(service)
        service.wait_until_drained()
        assert service.fetch_metric("failed_sends_total") == 1
        assert "TOKEN-" not in service.read_log()
    gateway.wait_until_drained()
    assert len(backend.list_samples()) == 4


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"client_id": ""}, "set client_id or client_id_file"),
        ({"client_secret": ""}, "set client_secret or client_secret_file"),
        ({"client_secret_file": os.devnull}, "is empty"),
        ({"scopes": ["a"], "endpoint_params": {"scope": "b"}}, "only one of scopes and"),
        ({"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer"}, "grant_type: .*client_credentials"),
        ({}, "'oauth2client' is only for clients"),
    ],
)
def test_invalid_config_is_reported(options, expected):
    document = {
        "extensions": {"oauth2client": {"token_url": "https://login.test", **CREDENTIALS, **options}},
        "receivers": {"otlp": {"protocols": {"http": {"auth": {"authenticator": "oauth2client"}}}}},
        "exporters": {"debug": {}},
        "service": {"pipelines": {"metrics": {"receivers": ["otlp"], "exporters": ["debug"]}}},
    }
    with pytest.raises(SetupError, match=expected):
        parse_config(json.dumps(document), "config.yaml")
