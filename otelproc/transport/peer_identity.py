"""Identify the user behind a request, from the owner of a local connection or a MUNGE credential."""

import asyncio
import grp
import ipaddress
import os
import pwd
import re
import socket
import struct
from contextlib import suppress
from pathlib import Path

from aiohttp import web

_TCP_ESTABLISHED = "01"
_FORWARDING_HEADER = re.compile(
    r"forwarded|via|x-forwarded-.*|x-real-ip|x-original-.*|x-envoy-.*", re.IGNORECASE
)
_UNMUNGE_SEMAPHORE = asyncio.Semaphore(4)


def _format_proc_addresses(host: str, port: int) -> set[str]:
    """Return the forms of an address in /proc/net/tcp and tcp6.

    An IPv4 address appears as an IPv4-mapped IPv6 address if the client uses an IPv6 socket.
    """
    address = parse_address(host)
    packed_addresses = [address.packed]
    if address.version == 4:
        packed_addresses.append(bytes(10) + b"\xff\xff" + address.packed)
    hex_addresses = (
        "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", packed)) for packed in packed_addresses
    )
    return {f"{hex_address}:{port:04X}" for hex_address in hex_addresses}


def parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(host.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def find_tcp_owner(peer: tuple[str, int], server_port: int) -> int | None:
    """Return the uid that owns the local socket at `peer` that is connected to `server_port`.

    Return None if there is no such socket, or if several users own one.
    """
    peer_addresses = _format_proc_addresses(*peer)
    row_pattern = rf"^ *\d+: (\w+:{peer[1]:04X} \w+:{server_port:04X} .*)"
    uids = set()
    for table_path in Path("/proc/net").glob("tcp*"):
        for row in re.findall(row_pattern, table_path.read_text(), re.MULTILINE):
            local_address, _, state, _, _, _, uid, _, inode, *_ = row.split()
            # A socket that its process has closed is listed with uid 0 and inode 0.
            if local_address in peer_addresses and state == _TCP_ESTABLISHED and inode != "0":
                uids.add(int(uid))
    return uids.pop() if len(uids) == 1 else None


def is_forwarded(request: web.BaseRequest) -> bool:
    """Return True if `request` appears to come through a proxy.

    By default nginx adds no forwarding header, but it uses HTTP/1.0 for upstream requests.
    """
    return request.version < (1, 1) or any(map(_FORWARDING_HEADER.fullmatch, request.headers))


async def find_peer_uid(request: web.BaseRequest) -> int | None:
    """Return the uid of the local process that sent `request`.

    Return None for a remote peer, and for a proxy, whose uid does not identify its client.
    """
    return None if is_forwarded(request) else await find_connection_owner(request)


async def find_connection_owner(request: web.BaseRequest) -> int | None:
    """Return the uid that owns the client's socket, or None if that socket is not on this host."""
    connection = request.transport and request.transport.get_extra_info("socket")
    if not connection:
        return None
    try:
        if connection.family == socket.AF_UNIX:
            peer_credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            _pid, uid, _gid = struct.unpack("iIi", peer_credentials)
            return int(uid)
        return await asyncio.to_thread(
            find_tcp_owner, connection.getpeername()[:2], connection.getsockname()[1]
        )
    except OSError:
        return None


def resolve_user_and_groups(uid: int) -> list[str]:
    """Return the user name of `uid`, then each group as @NAME. This can block on a directory service."""
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        return [f"uid {uid}"]
    return _list_user_and_groups(user)


def resolve_name_and_groups(username: str) -> list[str]:
    """Like `resolve_user_and_groups`. A name that is not exactly that of a local user has no groups."""
    with suppress(KeyError):
        if (user := pwd.getpwnam(username)).pw_name == username:
            return _list_user_and_groups(user)
    return [username]


def _list_user_and_groups(user: pwd.struct_passwd) -> list[str]:
    names = [user.pw_name]
    for group_id in os.getgrouplist(user.pw_name, user.pw_gid):
        with suppress(KeyError):
            names.append(f"@{grp.getgrgid(group_id).gr_name}")
    return names


async def decode_munge_uid(credential: str, expected_payload: str, munge_socket: Path | None) -> int | None:
    """Return the uid in a MUNGE `credential`, or None if the credential is invalid.

    munged rejects expired and replayed credentials. Requiring `expected_payload` rejects the credentials
    that were created for Slurm.
    """
    command = ["unmunge", "--keys", "UID"]
    if munge_socket:
        command += ["--socket", str(munge_socket)]
    pipe = asyncio.subprocess.PIPE
    try:
        async with _UNMUNGE_SEMAPHORE:
            process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=pipe)
            stdout, _ = await process.communicate(credential.encode(errors="replace"))
    except OSError:
        return None
    match = re.fullmatch(rb"UID:[^\n]*\((\d+)\)\n\n" + re.escape(expected_payload.encode()), stdout)
    return int(match[1]) if match and process.returncode == 0 else None
