"""The route for administrators' commands, POST /api/v1/NAME."""

import asyncio
import socket
import threading
from types import SimpleNamespace

import pytest
import requests

from otelproc.reports import client
from otelproc.reports.model import QueryError, Report
from otelproc.service.config import StatusConfig
from otelproc.transport.http_server import HttpServer
from otelproc.web.report_api import build_routes
from support.environment import find_free_port
from support.sack import FakeSackDaemon, fetch_challenge, send_request_as_uid

MAX_BODY_BYTES = 64 << 20
REGULAR_UID = 54321


class EchoProvider:
    def __init__(self):
        self.calls = []

    def get_command_handlers(self):
        return {"echo": self._handle_echo}

    async def _handle_echo(self, query, body):
        if "fail" in query:
            raise QueryError("the parameter `fail` is set")
        self.calls.append((dict(query), body))
        return Report([], [{"size": len(body)}])


@pytest.fixture
def server(tmp_path, register_cleanup):
    daemon = register_cleanup(FakeSackDaemon(tmp_path / "sack"))
    provider = EchoProvider()
    port = find_free_port()
    status = StatusConfig(endpoint=f"127.0.0.1:{port}", sack_socket=daemon.path)
    config = SimpleNamespace(service=SimpleNamespace(status=status, state_dir=tmp_path), processors={})
    graph = SimpleNamespace(components=[provider], sending_queues=[], iter_diagnostics=list)
    http_server = HttpServer(status, build_routes(config, graph))
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    loop.run_until_complete(http_server.start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield SimpleNamespace(
        status_url=f"http://127.0.0.1:{port}", port=port, calls=provider.calls, daemon=daemon
    )
    asyncio.run_coroutine_threadsafe(http_server.stop(), loop).result(30)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    runner.close()


def run_echo(server, query, body):
    return client.fetch_report(server.status_url, client.ClientSettings(), "echo", query, body=body)


@pytest.mark.parametrize("size_bytes", [0, MAX_BODY_BYTES])
def test_handler_receives_the_query_and_the_body(server, size_bytes):
    body = b"\xff" * size_bytes
    assert run_echo(server, {"cluster": "a&b"}, body).rows == [{"size": size_bytes}]
    assert server.calls == [({"cluster": "a&b"}, body)]


def test_errors_reach_the_client(server):
    with pytest.raises(QueryError, match="exceeds the limit of 64 MiB"):
        run_echo(server, {}, bytes(MAX_BODY_BYTES + 1))
    response = requests.post(f"{server.status_url}/api/v1/echo?fail=1", timeout=10)
    assert (response.status_code, response.text) == (400, "the parameter `fail` is set\n")
    assert not server.calls


def test_only_an_administrator_outside_a_browser_may_run_a_command(server):
    url = f"{server.status_url}/api/v1/echo"
    assert requests.get(url, timeout=10).status_code == 405
    assert requests.post(url, headers={"Origin": "http://example.org"}, timeout=10).status_code == 403
    assert requests.post(url, headers={"Forwarded": "for=login"}, timeout=10).status_code == 401
    assert send_request_as_uid(server, server.daemon, REGULAR_UID, "echo", "POST").status_code == 403
    assert not server.calls
    assert send_request_as_uid(server, server.daemon, 0, "echo", "POST").status_code == 200


def test_request_is_refused_before_its_body_is_sent(server):
    token = server.daemon.create_token(REGULAR_UID, *fetch_challenge(server))
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as connection:
        headers = f"Host: localhost\r\nAuthorization: Slurm {token}\r\nContent-Length: 1000"
        connection.sendall(f"POST /api/v1/echo HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 403")


def test_remote_administrator_can_send_a_large_body(server, monkeypatch):
    monkeypatch.setattr(requests.sessions, "default_headers", lambda: {"Forwarded": "for=login"})
    settings = client.ClientSettings(
        sack_socket=server.daemon.path, munge_socket=f"{server.daemon.path}.none"
    )
    body = bytes(32 << 20)
    assert client.fetch_report(server.status_url, settings, "echo", {}, body=body).rows == [
        {"size": len(body)}
    ]
    assert server.calls == [({}, body)]
