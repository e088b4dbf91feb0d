"""Identify the caller of the API: by its socket, a proxy's header, MUNGE or an auth/slurm token."""

import asyncio
import os
import secrets
from collections.abc import Iterable

from aiohttp import web
from cachetools import TTLCache

from otelproc.reports.model import MUNGE_PAYLOAD, Caller
from otelproc.service.config import StatusConfig
from otelproc.transport import peer_identity, sack
from otelproc.transport.host_check import HostPolicy, is_from_browser
from otelproc.web.proxy_authentication import ProxyAuthenticator

_NONCE_TTL_SECONDS = 60
_MAX_NONCE_COUNT = 10_000
_REMOTE_CLIENT_ADVICE = (
    "for a remote request, both hosts need the same MUNGE key, or auth/slurm and a running sackd"
)
_REMOTE_BROWSER_ADVICE = (
    "open this page through an SSH tunnel to otelproc's host, through your site's portal, "
    "or with a link from `otelproc job ID --link`"
)


def _resolve_caller(uid: int, admins: Iterable[str]) -> Caller:
    """Return the access rights of `uid`. The user database lookup may block."""
    if uid in (0, os.geteuid()):
        return Caller(None)
    user_and_groups = peer_identity.resolve_user_and_groups(uid)
    if not set(user_and_groups).isdisjoint(admins):
        return Caller(None)
    # The jobs of a uid that is not in the user database have the bare number as their user name.
    return Caller(user_and_groups[0].removeprefix("uid "))


def _resolve_proxied_caller(username: str, admins: Iterable[str]) -> Caller:
    """Only `admins` applies, because an identity provider may let anyone register a name such as `root`."""
    is_admin = not set(peer_identity.resolve_name_and_groups(username)).isdisjoint(admins)
    return Caller(None if is_admin else username)


class CallerAuthenticator:
    def __init__(self, config: StatusConfig) -> None:
        self._config = config
        self._host_policy = HostPolicy(config)
        self._proxy = ProxyAuthenticator(config.proxy) if config.proxy else None
        self._unused_nonces: TTLCache[str, bool] = TTLCache(_MAX_NONCE_COUNT, _NONCE_TTL_SECONDS)
        """auth/slurm accepts a token any number of times, so each token must contain one of these."""
        # A hung daemon must not occupy all threads of the executor.
        self._sack_semaphore = asyncio.Semaphore(2)

    async def authenticate_caller(self, request: web.BaseRequest, *, is_read_only: bool) -> Caller:
        """Raise an HTTP error for an unidentified caller. `show_all_jobs` applies if `is_read_only`."""
        if self._config.show_all_jobs and is_read_only:
            return Caller(None)
        if self._proxy and (username := await self._proxy.find_username(request)):
            return await asyncio.to_thread(_resolve_proxied_caller, username, self._config.admins)
        if self._config.auth:  # The HTTP server has already verified the credentials.
            return Caller(None)
        scheme, _, credential = request.headers.get("Authorization", "").partition(" ")
        reason = _REMOTE_BROWSER_ADVICE if is_from_browser(request) else _REMOTE_CLIENT_ADVICE
        uid = None
        if scheme == "Munge":
            uid = await peer_identity.decode_munge_uid(credential, MUNGE_PAYLOAD, self._config.munge_socket)
        elif scheme == sack.AUTHORIZATION_SCHEME:
            try:
                uid = await self._verify_slurm_token(credential)
            except sack.SackError as error:
                reason = str(error)
        else:
            uid = await peer_identity.find_peer_uid(request)
            # The owner can be root, so this does not rely on recognizing a browser. The report commands
            # answer the challenge with a credential, which is valid with any Host header.
            if uid is not None and (host_error := await self._host_policy.find_denial_reason(request)):
                uid, reason = None, host_error
        if uid is None:
            raise web.HTTPUnauthorized(
                text=f"cannot identify the caller; {reason}\n", headers=self._create_challenge_headers()
            )
        return await asyncio.to_thread(_resolve_caller, uid, self._config.admins)

    def _create_challenge_headers(self) -> dict[str, str]:
        headers = {"WWW-Authenticate": "Munge"}
        if sack.find_socket_path(self._config.sack_socket):
            nonce = secrets.token_hex(16)
            self._unused_nonces[nonce] = True
            headers[sack.CHALLENGE_HEADER] = sack.format_challenge(nonce)
        return headers

    async def _verify_slurm_token(self, token: str) -> int:
        socket_path = sack.find_socket_path(self._config.sack_socket)
        if not socket_path:
            raise sack.SackError("otelproc's host has no SACK socket; start sackd, or set `sack_socket`")
        async with self._sack_semaphore:
            uid, nonce = await asyncio.to_thread(sack.verify_token, socket_path, token)
        if not self._unused_nonces.pop(nonce, False):
            raise sack.SackError("the token's nonce is unknown, has expired or has already been used")
        return uid
