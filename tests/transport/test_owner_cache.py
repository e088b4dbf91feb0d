"""The cache of the owners of local connections."""

import asyncio
import os
import socket
import struct
from ipaddress import ip_address

import pytest

from otelproc.transport import local_access
from otelproc.transport.config import DataServerConfig
from otelproc.transport.socket_cookie import build_socket_query, find_socket_cookie

REGULAR_UID = 54321
SO_COOKIE = 57


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def owner_uids(monkeypatch):
    """The results of successive reads of the socket tables. A further read raises IndexError."""
    uids = []
    monkeypatch.setattr(local_access, "find_tcp_owner", lambda peer, server_port: uids.pop(0))
    return uids


def connect_client(listener, client_port=0):
    client = socket.create_connection(listener.getsockname(), source_address=("127.0.0.1", client_port))
    # Closing then resets the connection, so that its port is free at once.
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return client


def create_policy(listener, host):
    return local_access.LocalAccessPolicy(
        DataServerConfig(endpoint=f"{host}:{listener.getsockname()[1]}"), []
    )


def test_cookie_is_found_only_for_an_established_socket(listener):
    loopback = ip_address("127.0.0.1")
    server = (loopback, listener.getsockname()[1])
    with connect_client(listener) as client:
        source = (loopback, client.getsockname()[1])
        (expected,) = struct.unpack("Q", client.getsockopt(socket.SOL_SOCKET, SO_COOKIE, 8))
        assert find_socket_cookie(build_socket_query(source, server)) == expected
    assert find_socket_cookie(build_socket_query(source, server)) is None
    assert find_socket_cookie(build_socket_query(server, source)) is None


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_owner_is_read_once_for_each_socket_that_uses_a_port(listener, owner_uids, host):
    async def check_connections():
        policy = create_policy(listener, host)
        with connect_client(listener) as client:
            peer = client.getsockname()
            assert await policy.find_denial_reason(*peer) is None
            assert await policy.find_denial_reason(*peer) is None
        with connect_client(listener, peer[1]):
            assert "is not allowed" in await policy.find_denial_reason(*peer)

    owner_uids += [os.geteuid(), REGULAR_UID]
    asyncio.run(check_connections())


@pytest.mark.parametrize(("host", "first_uid"), [("0.0.0.0", 0), ("127.0.0.1", None)])
def test_owner_is_read_again_for_a_wildcard_address_or_after_a_failure(
    listener, owner_uids, monkeypatch, host, first_uid
):
    async def check_connection():
        policy = create_policy(listener, host)
        with connect_client(listener) as client:
            await policy.find_denial_reason(*client.getsockname())
            assert "is not allowed" in await policy.find_denial_reason(*client.getsockname())

    monkeypatch.setattr(local_access, "_CACHE_TTL_SECONDS", 0)
    owner_uids += [first_uid, REGULAR_UID]
    asyncio.run(check_connection())
