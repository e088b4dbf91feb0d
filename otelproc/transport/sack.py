"""Create and verify tokens through the SACK socket of Slurm's auth/slurm plugin (Slurm 23.11 and later).

The wire format is that of Slurm's src/common/sack_api.c. Only the daemon has the key. It takes the uid of a
token from the socket's peer credentials, and verifies a token only for the uid that it is addressed to.
"""

import base64
import os
import re
import socket
import struct
from pathlib import Path

import msgspec

CHALLENGE_HEADER = "Otelproc-Slurm-Challenge"
"""Holds the server's uid and a nonce. Released clients require WWW-Authenticate to be exactly `Munge`."""
AUTHORIZATION_SCHEME = "Slurm"
_DEFAULT_SOCKET_PATHS = ("/run/slurm/sack.socket", "/run/slurmctld/sack.socket", "/run/slurmdbd/sack.socket")
_PROTOCOL_VERSION = 40 << 8
"""The protocol version of Slurm 23.11. The daemon does not check it."""
_CREATE_RPC = 64001
_VERIFY_RPC = 64002
_ANY_UID = 2**32 - 1
_TIMEOUT_SECONDS = 5
_MAX_REPLY_BYTES = 1 << 20
_PAYLOAD_PREFIX = b"otelproc report "
"""Slurm requires a payload to be a hash of the RPC. No hash type is `o`, so it accepts no RPC with this."""
_CHALLENGE_PATTERN = re.compile(r"([0-9]{1,10}) ([0-9a-f]{32})")
_TOKEN_PATTERN = re.compile(r"[\w-]+\.([\w-]+)\.[\w-]+", re.ASCII)


class SackError(Exception):
    """A token could not be created or verified. The message is shown to the user."""


class _Claims(msgspec.Struct):
    uid: int
    ruid: int
    payload: bytes


def find_socket_path(configured_path: str | Path | None) -> str | None:
    """Return `configured_path`, else $SLURM_SACK_SOCKET, else the first of Slurm's defaults that exists."""
    if path := configured_path or os.environ.get("SLURM_SACK_SOCKET"):
        return str(path)
    return next(filter(os.path.exists, _DEFAULT_SOCKET_PATHS), None)


def _pack_bytes(data: bytes) -> bytes:
    return struct.pack("!I", len(data)) + data


def _call_daemon(socket_path: str, rpc: int, arguments: bytes) -> bytes:
    """Return the reply, after which the daemon closes the connection."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT_SECONDS)
            connection.connect(socket_path)
            connection.sendall(struct.pack("!HII", _PROTOCOL_VERSION, 8 + len(arguments), rpc) + arguments)
            with connection.makefile("rb") as stream:
                return stream.read(_MAX_REPLY_BYTES)
    except OSError as error:
        raise SackError(f"no response from {socket_path}: {error.strerror or error}") from None


def format_challenge(nonce: str) -> str:
    return f"{os.geteuid()} {nonce}"


def create_token(socket_path: str, challenge: str) -> str:
    """Return a token of the current user that contains the nonce in `challenge`, for the uid in it."""
    match = _CHALLENGE_PATTERN.fullmatch(challenge)
    if not match or int(match[1]) >= _ANY_UID:
        raise SackError(f"the server's {CHALLENGE_HEADER} header is invalid")
    arguments = struct.pack("!I", int(match[1])) + _pack_bytes(_PAYLOAD_PREFIX + match[2].encode())
    token = _call_daemon(socket_path, _CREATE_RPC, arguments)[4:].removesuffix(b"\0").decode(errors="replace")
    if not _TOKEN_PATTERN.fullmatch(token):
        raise SackError(f"{socket_path} did not return a token")
    return token


def verify_token(socket_path: str, token: str) -> tuple[int, str]:
    """Return the uid and the nonce in `token`. This blocks, and does not detect a replay."""
    match = _TOKEN_PATTERN.fullmatch(token)
    if not match:
        raise SackError("the token is not a JWT")
    # For an invalid token, some releases reply with an error code, and others only close the connection.
    if _call_daemon(socket_path, _VERIFY_RPC, _pack_bytes(token.encode() + b"\0")) != bytes(4):
        raise SackError("Slurm rejected the token; both hosts need the same slurm.key and the same time")
    try:
        claims = msgspec.json.decode(base64.urlsafe_b64decode(match[1] + "=="), type=_Claims)
    except ValueError:
        claims = None
    if not claims or claims.ruid != os.geteuid() or not claims.payload.startswith(_PAYLOAD_PREFIX):
        raise SackError("the token was not created for this otelproc")
    return claims.uid, claims.payload.removeprefix(_PAYLOAD_PREFIX).decode(errors="replace")
