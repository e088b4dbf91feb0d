"""A forward proxy on loopback, which resolves only the host names that a test gives it."""

import select
import socket
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import urlsplit

from support.fakes import BackgroundHttpServer

PROXY_VARIABLES = [
    name for base in ("http_proxy", "https_proxy", "no_proxy", "all_proxy") for name in (base, base.upper())
]


class ProxyRequest(NamedTuple):
    method: str
    authority: str
    authorization: str | None


def _relay_bytes(client, upstream):
    while True:
        source, *_ = select.select([client, upstream], [], [])[0]
        if not (data := source.recv(1 << 16)):
            return
        (upstream if source is client else client).sendall(data)


class _ProxyHandler(BaseHTTPRequestHandler):
    def handle_proxy_request(self):
        proxy = self.server.proxy
        url = urlsplit(f"//{self.path}" if self.command == "CONNECT" else self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append(ProxyRequest(self.command, url.netloc, self.headers["Proxy-Authorization"]))
        port = proxy.ports_by_host.get(url.hostname)
        if status := proxy.failure_status or (None if port else 502):
            # Like Squid's, this error page quotes the request.
            page = f"Proxy-Authorization: {self.headers['Proxy-Authorization']}".encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            self.wfile.write(page)
            return
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            if self.command == "CONNECT":
                self.send_response(200)
                self.end_headers()
            else:
                del self.headers["Proxy-Authorization"]
                target = url._replace(scheme="", netloc="").geturl()
                header_lines = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
                upstream.sendall(f"{self.command} {target} HTTP/1.0\r\n{header_lines}\r\n".encode() + body)
            _relay_bytes(self.connection, upstream)

    do_CONNECT = do_GET = do_POST = handle_proxy_request  # noqa: N815

    def log_message(self, *_):
        pass


class FakeProxy(BackgroundHttpServer):
    """Connects a host in `ports_by_host` to that loopback port. Any other host gets status 502."""

    def __init__(self, ports_by_host=None, tls_context=None):
        self.ports_by_host = ports_by_host or {}
        self.failure_status = None
        self.requests = []
        super().__init__(_ProxyHandler, tls_context)
        self.address = f"127.0.0.1:{self.port}"
        self._server.socket.listen(128)
        self._server.proxy = self
