"""Take the user name from a header, if the request comes from the configured proxy."""

import asyncio
import hmac
import re

from aiohttp import web

from otelproc.service.config import PROXY_SECRET_HEADER, ProxyConfig
from otelproc.settings.files import FileBackedValue
from otelproc.transport import peer_identity

_USER_NAME = re.compile(r"\w[\w.@\\$+-]{0,255}")
"""This excludes a comma, with which proxies join repeated headers, and the `@` prefix of a group."""


class ProxyAuthenticator:
    def __init__(self, config: ProxyConfig) -> None:
        self._config = config
        self._secrets = FileBackedValue(config.read_secrets, config.secret_file)

    async def find_username(self, request: web.BaseRequest) -> str | None:
        """Return the user that the proxy names, or None if `request` is not from the proxy.

        Raise HTTPForbidden if the proxy names no user, or if another client sends the proxy's headers. If
        such a request were treated as a direct one, a misconfigured proxy would lend its rights to its users.
        """
        header_name = self._config.user_header
        usernames = request.headers.getall(header_name, [])
        if not await self._is_from_proxy(request):
            if usernames or PROXY_SECRET_HEADER in request.headers:
                raise web.HTTPForbidden(text=f"{header_name} is accepted only {self._describe_proof()}\n")
            return None
        if len(usernames) != 1 or not _USER_NAME.fullmatch(usernames[0]):
            raise web.HTTPForbidden(
                text=f"the proxy must send exactly one {header_name} header with a valid user name; "
                "see `service.status.proxy.user_header`\n"
            )
        return usernames[0]

    def _describe_proof(self) -> str:
        if self._config.secret_file:
            return f"with a secret of `service.status.proxy.secret_file` in {PROXY_SECRET_HEADER}"
        return "on a local connection that `service.status.proxy.local_user` owns"

    async def _is_from_proxy(self, request: web.BaseRequest) -> bool:
        if self._config.secret_file:
            value = ",".join(request.headers.getall(PROXY_SECRET_HEADER, []))
            return value.isascii() and any(
                hmac.compare_digest(value, secret) for secret in self._secrets.get()
            )
        uid = await peer_identity.find_connection_owner(request)
        if uid is None:
            return False
        username, *_ = await asyncio.to_thread(peer_identity.resolve_user_and_groups, uid)
        return username == self._config.local_user
