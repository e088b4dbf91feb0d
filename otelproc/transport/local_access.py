"""Access control, by local user, for servers that require no credentials."""

import asyncio
import os
import re
import socket
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from cachetools import LRUCache, TTLCache

from otelproc.transport.address import parse_host_and_port, parse_socket_path
from otelproc.transport.config import DataServerConfig
from otelproc.transport.peer_identity import find_tcp_owner, parse_address, resolve_user_and_groups
from otelproc.transport.socket_cookie import build_socket_query, find_socket_cookie

_DYNAMIC_USER_UIDS = range(61184, 65520)
"""The uids that systemd assigns to services with `DynamicUser=`."""
_PROXY_ACCOUNTS = frozenset(
    (
        "www-data",
        "nginx",
        "apache",
        "http",
        "wwwrun",
        "haproxy",
        "caddy",
        "traefik",
        "envoy",
        "squid",
        "proxy",
        "nobody",
    )
)
"""These system accounts forward other users' requests, so they are allowed only if they are listed."""
_CACHE_TTL_SECONDS = 2
"""The TTL is short because a user's groups can change, and another user can reuse a client's port."""
_MAX_CACHE_ENTRIES = 4096
_ALLOW_ALL_ADVICE = 'set `auth`, or `allowed_users: ["*"]`'

type _LookupCache[Result] = MutableMapping[Hashable, asyncio.Future[Result]]


@cache
def _read_min_regular_uid() -> int:
    with suppress(OSError):
        login_defs = Path("/etc/login.defs").read_text(errors="replace")
        if match := re.search(r"^\s*UID_MIN\s+(\d+)", login_defs, re.MULTILINE):
            return int(match[1])
    return 1000


@lru_cache(maxsize=65536)
def _is_local_address(host: str) -> bool:
    """Return True if `host` is an address of this host.

    The route to a local address has that same address as its source. Connecting a UDP socket looks up
    the route and sends no packet.
    """
    address = parse_address(host)
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((str(address), 9))
        return address.is_loopback or parse_address(probe.getsockname()[0]) == address
    return address.is_loopback or address.is_link_local


@lru_cache(maxsize=_MAX_CACHE_ENTRIES)
def _build_client_query(
    client_host: str, client_port: int, server_host: str, server_port: int
) -> bytes | None:
    """Return a query for the client's socket, or None if the address that it is connected to is ambiguous.

    If a server has several addresses, two users can connect to it from the same address and port.
    """
    source = parse_address(client_host)
    if server_host == "localhost":
        server_host = "127.0.0.1" if source.version == 4 else "::1"
    try:
        destination = parse_address(server_host)
    except ValueError:
        return None
    if destination.is_unspecified or destination.version != source.version:
        return None
    return build_socket_query((source, client_port), (destination, server_port))


async def _run_cached_lookup[Result](
    lookups: _LookupCache[Result], key: Hashable, function: Callable[..., Result], *arguments: object
) -> Result:
    """Call `function` in a thread, unless `lookups` has a pending or finished call for `key`."""
    lookup = lookups.get(key)
    if lookup is None:
        lookup = lookups[key] = asyncio.ensure_future(asyncio.to_thread(function, *arguments))
    return lookup.result() if lookup.done() else await asyncio.shield(lookup)


class LocalAccessPolicy:
    def __init__(self, config: DataServerConfig, admins: Sequence[str]) -> None:
        requires_credentials = config.auth or (config.tls and config.tls.client_ca_file)
        self._allows_all_users = bool(
            requires_credentials or parse_socket_path(config.endpoint) or "*" in config.allowed_users
        )
        self._server_host, self._server_port = (
            ("", 0) if self._allows_all_users else parse_host_and_port(config.endpoint)
        )
        self._allowed_names = frozenset((*config.allowed_users, *admins))
        self._owners_by_cookie: _LookupCache[int | None] = LRUCache(_MAX_CACHE_ENTRIES)
        self._owners_by_peer: _LookupCache[int | None] = TTLCache(_MAX_CACHE_ENTRIES, _CACHE_TTL_SECONDS)
        self._denials_by_uid: _LookupCache[str | None] = TTLCache(_MAX_CACHE_ENTRIES, _CACHE_TTL_SECONDS)

    async def find_denial_reason(self, host: str, port: int, *, is_forwarded: bool = False) -> str | None:
        """Return why the peer at `host` and `port` is denied access, or None if it is allowed."""
        if self._allows_all_users or not _is_local_address(host):
            return None
        if is_forwarded:
            return f"a proxy on this host forwarded the request; {_ALLOW_ALL_ADVICE}"
        uid = await self._find_owner(host, port)
        if uid is None:
            return f"the owner of the local connection cannot be determined; {_ALLOW_ALL_ADVICE}"
        if uid in (0, os.geteuid()):
            return None
        return await _run_cached_lookup(self._denials_by_uid, uid, self._check_user, uid)

    async def _find_owner(self, host: str, port: int) -> int | None:
        """Reading the socket tables takes milliseconds, so it is done once for a socket with a cookie."""
        query = _build_client_query(host, port, self._server_host, self._server_port)
        cookie = find_socket_cookie(query) if query else None
        if cookie is None:
            return await _run_cached_lookup(self._owners_by_peer, (host, port), self._read_owner, host, port)
        uid = await _run_cached_lookup(self._owners_by_cookie, cookie, self._read_owner, host, port)
        if uid is None:  # The failure may be transient.
            self._owners_by_cookie.pop(cookie, None)
        return uid

    def _read_owner(self, host: str, port: int) -> int | None:
        try:
            return find_tcp_owner((host, port), self._server_port)
        except OSError:
            return None

    def _check_user(self, uid: int) -> str | None:
        user_and_groups = resolve_user_and_groups(uid)
        username = user_and_groups[0]
        is_system_account = uid < _read_min_regular_uid() or uid in _DYNAMIC_USER_UIDS
        if is_system_account and username not in _PROXY_ACCOUNTS:
            return None
        if not self._allowed_names.isdisjoint(user_and_groups):
            return None
        return f"the local user {username!r} is not allowed; add it to `allowed_users`, or set `auth`"
