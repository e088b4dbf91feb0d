"""Check the Host header, against DNS rebinding.

A web page can make its own DNS name resolve to this server, and then read the responses with the rights of
the browser's connection. The Host header of those requests has the page's name, which a script cannot change.
"""

import asyncio
import re
import socket
from contextlib import suppress
from functools import cache

from aiohttp import web

from otelproc.transport.config import ServerConfig
from otelproc.transport.peer_identity import parse_address

_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]{1,254}))(?::[0-9]{0,5})?")
_MAX_QUOTED_LENGTH = 100


@cache
def resolve_full_host_name() -> str:
    """The first call can block on DNS."""
    return socket.getfqdn()


def is_from_browser(request: web.BaseRequest) -> bool:
    """Browsers add Accept-Language to every request. A script can change its value, but not remove it."""
    headers = request.headers
    return "Accept-Language" in headers or "Origin" in headers or "Mozilla/" in headers.get("User-Agent", "")


def _normalize_name(name: str) -> str:
    return name.lower().removesuffix(".")


class HostPolicy:
    def __init__(self, config: ServerConfig) -> None:
        # A browser sends no credentials to the page's name, and the certificate is not valid for that name.
        self._allows_all_hosts = bool(config.auth or config.tls or "*" in config.allowed_hosts)
        host_name = socket.gethostname()
        names = ("localhost", host_name, host_name.partition(".")[0], *config.list_host_names())
        self._allowed_names = frozenset(map(_normalize_name, names))

    async def find_denial_reason(self, request: web.BaseRequest) -> str | None:
        """Return None if the Host header denotes this server. Its port is ignored: a tunnel changes it."""
        header_value = request.headers.get("Host", "localhost")
        if self._allows_all_hosts or await self._is_allowed(header_value):
            return None
        return (
            f"the Host header {header_value[:_MAX_QUOTED_LENGTH]!a} is not a known name of this server; "
            "use its IP address, or add the name to its `allowed_hosts`"
        )

    async def _is_allowed(self, header_value: str) -> bool:
        match = _HOST_HEADER.fullmatch(header_value.lower())
        if not match:
            return False
        name = _normalize_name(match[1] or match[2])
        if name in self._allowed_names:
            return True
        with suppress(ValueError):
            parse_address(name)
            return True
        return name == _normalize_name(await asyncio.to_thread(resolve_full_host_name))
