"""Endpoint and URL types for the config, and the binding of listening sockets."""

import errno
import re
import socket
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator
from yarl import URL

from otelproc.settings.model import SetupError

_LISTEN_BACKLOG = 1024


def parse_socket_path(endpoint: str) -> str | None:
    """Return the path in `unix:PATH` or `unix://PATH`, or None for any other `endpoint`."""
    return endpoint.removeprefix("unix:").removeprefix("//") if endpoint.startswith("unix:") else None


def parse_host_and_port(endpoint: str) -> tuple[str, int]:
    """Parse `HOST:PORT` or `[IPV6]:PORT`. An empty host means all IPv4 interfaces."""
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]*)):(\d{1,5})", endpoint, re.ASCII)
    if not match or not 0 < int(match[3]) < 65536:
        # The message omits the value, which may be a URL that contains a password.
        raise ValueError("expected HOST:PORT, such as localhost:4317, or unix:PATH")
    return match[1] or match[2] or "0.0.0.0", int(match[3])


def remove_scheme(grpc_endpoint: str) -> str:
    return grpc_endpoint.removeprefix("http://").removeprefix("https://").removeprefix("dns:///")


def _validate_endpoint(endpoint: str) -> str:
    if not parse_socket_path(endpoint):
        parse_host_and_port(endpoint)
    return endpoint


def _validate_http_url(url: str) -> str:
    try:
        parsed_url = URL(url)
        is_valid = parsed_url.scheme in ("http", "https") and parsed_url.host and parsed_url.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid or parse_socket_path(url)):
        raise ValueError("expected a URL that starts with http:// or https://, or unix:PATH")
    return url


Endpoint = Annotated[str, AfterValidator(_validate_endpoint)]
Url = Annotated[str, AfterValidator(_validate_http_url)]


def bind_listening_sockets(endpoint: str) -> list[socket.socket]:
    """Bind every address that `endpoint` resolves to, so that no other process can bind one of them."""
    try:
        if path := parse_socket_path(endpoint):
            return [_bind_unix_socket(Path(path))]
        return _bind_tcp_sockets(*parse_host_and_port(endpoint))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            reason = "another process is listening there; stop it or choose another endpoint"
        else:
            reason = error.strerror or str(error)
        raise SetupError(f"cannot listen on {endpoint}: {reason}") from None


def _bind_tcp_sockets(host: str, port: int) -> list[socket.socket]:
    address_infos = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    listeners = []
    last_error = OSError()
    for family, address in dict.fromkeys((family, address) for family, _, _, _, address in address_infos):
        try:
            listeners.append(socket.create_server(address, family=family, backlog=_LISTEN_BACKLOG))
        except OSError as error:
            # localhost resolves to an IPv6 address even on a host where IPv6 is disabled.
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
            last_error = error
    if not listeners:
        raise last_error
    return listeners


def _bind_unix_socket(path: Path) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as probe:
        if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink()  # A process that was killed leaves its socket file behind.
    listener = socket.create_server(str(path), family=socket.AF_UNIX, backlog=_LISTEN_BACKLOG)
    set_socket_permissions(str(path))
    return listener


def set_socket_permissions(path: str) -> None:
    """Restrict the Unix socket at `path` to its owner and group."""
    Path(path).chmod(0o660)
