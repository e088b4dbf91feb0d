"""Look up the cookie of a local TCP socket with sock_diag(7). The kernel never reuses a cookie."""

import itertools
import socket
import struct
from functools import cache
from ipaddress import IPv4Address, IPv6Address

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_ESTABLISHED = 1
_ANY_COOKIE = 2**64 - 1
_HEADER = struct.Struct("=IHHII")
"""A nlmsghdr."""
_QUERY = struct.Struct("=BB2xI2s2s16s16sIQ")
"""An inet_diag_req_v2."""
_RESPONSE = struct.Struct("=4xH2xI4xxB2x40xQ")
"""The type and sequence number of a nlmsghdr, then the state and cookie of an inet_diag_msg."""

_sequence_numbers = itertools.count()

type IpAddress = IPv4Address | IPv6Address


@cache
def _open_netlink_socket() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, _NETLINK_SOCK_DIAG)


def build_socket_query(source: tuple[IpAddress, int], destination: tuple[IpAddress, int]) -> bytes:
    """Return a query for the socket at `source` that is connected to `destination`."""
    family = socket.AF_INET if source[0].version == 4 else socket.AF_INET6
    socket_id = (source[1].to_bytes(2), destination[1].to_bytes(2), source[0].packed, destination[0].packed)
    return _QUERY.pack(family, socket.IPPROTO_TCP, 1 << _TCP_ESTABLISHED, *socket_id, 0, _ANY_COOKIE)


def find_socket_cookie(query: bytes) -> int | None:
    """Return None if no socket matches `query`, or if sock_diag is unavailable. This call does not block."""
    sequence_number = next(_sequence_numbers) % 2**32
    header = _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, sequence_number, 0)
    try:
        netlink_socket = _open_netlink_socket()
        netlink_socket.send(header + query)
        *fields, cookie = _RESPONSE.unpack_from(netlink_socket.recv(_RESPONSE.size))
    except OSError, struct.error:
        return None
    return int(cookie) if fields == [_SOCK_DIAG_BY_FAMILY, sequence_number, _TCP_ESTABLISHED] else None
