"""Fetch and cache access tokens with OAuth 2.0's client credentials grant (RFC 6749, section 4.4)."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from typing import Annotated
from urllib.parse import quote_plus, urlencode
from weakref import WeakValueDictionary

import msgspec
from yarl import URL

from otelproc.runtime.logs import log
from otelproc.settings.files import FileBackedValue
from otelproc.settings.model import MIB
from otelproc.transport.address import parse_socket_path
from otelproc.transport.config import ClientConfig
from otelproc.transport.forward_proxy import describe_destination, select_proxy
from otelproc.transport.http_client import HttpClient, HttpResponse, TransportError
from otelproc.transport.oauth2_config import OAuth2ClientConfig
from otelproc.transport.urls import format_basic_authorization, redact_url

_REFRESH_RETRY_INTERVAL_SECONDS = 10
"""The time between attempts to replace a token that has not expired yet."""
_CLIENT_REJECTED_STATUSES = (400, 401, 403)
_REQUEST_HEADERS = {"content-type": "application/x-www-form-urlencoded", "accept": "application/json"}


class _TokenResponse(msgspec.Struct):
    access_token: Annotated[str, msgspec.Meta(pattern=r"\A[!-~]+\Z")]
    token_type: Annotated[str, msgspec.Meta(pattern=r"\A[!-~]*\Z")] | None = None
    expires_in: Annotated[float, msgspec.Meta(ge=0)] | None = None

    def format_authorization(self) -> str:
        # Some servers return "bearer", which not all backends accept.
        is_bearer = (self.token_type or "bearer").lower() == "bearer"
        return f"{'Bearer' if is_bearer else self.token_type} {self.access_token}"


class OAuth2Authenticator:
    """It has no task, and no connection between refreshes, so it needs no `stop`."""

    def __init__(
        self, name: str, config: OAuth2ClientConfig, read_time_seconds: Callable[[], float] = time.monotonic
    ) -> None:
        self._name = name
        self._config = config
        self._read_time_seconds = read_time_seconds
        self._credentials = FileBackedValue(
            config.read_credentials, config.client_id_file, config.client_secret_file
        )
        self._client_config = ClientConfig.model_construct(
            tls=config.tls, proxy_url=config.proxy_url, timeout=config.timeout
        )
        proxy = None
        if not parse_socket_path(config.token_url):
            # This also reports an invalid proxy variable at the start, instead of at the first request.
            proxy = select_proxy(URL(config.token_url), config.proxy_url, uses_variables=True)
        self._destination = describe_destination(redact_url(config.token_url), proxy)
        self._sends_credentials_in_body = False
        self._headers: Mapping[str, str] = {}
        self._refresh_time_seconds = -math.inf
        self._expiry_time_seconds = -math.inf
        self._refresh_lock = asyncio.Lock()
        self._refresh_count = 0
        self._refresh_error = ""

    async def fetch_headers(self) -> Mapping[str, str]:
        if self._read_time_seconds() < self._refresh_time_seconds:
            return self._headers
        previous_refresh_count = self._refresh_count
        async with self._refresh_lock:
            # Callers that waited for the lock share the result of that refresh, even if it failed.
            if self._refresh_count == previous_refresh_count:
                await self._refresh_token()
                self._refresh_count += 1
        if self._refresh_error and self._read_time_seconds() >= self._expiry_time_seconds:
            raise TransportError(self._refresh_error)
        return self._headers

    def invalidate_headers(self, headers: Mapping[str, str]) -> None:
        # A late response to a request with the previous token must not discard the current one.
        if headers is self._headers:
            self._refresh_time_seconds = self._expiry_time_seconds = -math.inf

    async def _refresh_token(self) -> None:
        start_seconds = self._read_time_seconds()
        try:
            token = await self._fetch_token()
        except TransportError as error:
            self._refresh_error = f"{self._name} cannot get an access token: {error}"
            now_seconds = self._read_time_seconds()
            if now_seconds < self._expiry_time_seconds:
                log.warning("using the current access token until it expires", error=self._refresh_error)
                self._refresh_time_seconds = min(
                    now_seconds + _REFRESH_RETRY_INTERVAL_SECONDS, self._expiry_time_seconds
                )
            return
        lifetime_seconds = token.expires_in or math.inf
        # Without this limit, a token of five minutes, Keycloak's default, would serve only one request.
        buffer_seconds = min(self._config.expiry_buffer, lifetime_seconds / 2)
        self._headers = {"authorization": token.format_authorization()}
        self._expiry_time_seconds = start_seconds + lifetime_seconds
        self._refresh_time_seconds = self._expiry_time_seconds - buffer_seconds
        self._refresh_error = ""

    async def _fetch_token(self) -> _TokenResponse:
        """Servers accept the client's credentials in the header or in the body, so both are tried."""
        failures = []
        for is_in_body in (self._sends_credentials_in_body, not self._sends_credentials_in_body):
            response = await self._post_token_request(is_in_body)
            if 200 <= response.status < 300:
                self._sends_credentials_in_body = is_in_body
                return self._parse_token(response)
            failures.append(f"status {response.status} {response.excerpt}".strip())
            if response.status not in _CLIENT_REJECTED_STATUSES:
                break
        raise TransportError(f"{self._destination} returned {', and then '.join(dict.fromkeys(failures))}")

    async def _post_token_request(self, has_credentials_in_body: bool) -> HttpResponse:
        client_id, client_secret = self._credentials.get()
        parameters = {"grant_type": [str(self._config.grant_type)]}
        if self._config.scopes:
            parameters["scope"] = [" ".join(self._config.scopes)]
        for name, values in self._config.endpoint_params.items():
            parameters[name] = [value.get_secret_value() for value in values]
        authorization = format_basic_authorization(quote_plus(client_id), quote_plus(client_secret))
        headers = dict(_REQUEST_HEADERS)
        if has_credentials_in_body:
            parameters |= {"client_id": [client_id], "client_secret": [client_secret]}
        else:
            headers["authorization"] = authorization
        client = HttpClient(self._config.token_url, self._client_config, uses_proxy_variables=True)
        try:
            return await client.send_request(
                headers=headers,
                body=urlencode(parameters, doseq=True).encode(),
                max_response_bytes=MIB,
                secrets=(authorization.removeprefix("Basic "), client_secret, quote_plus(client_secret)),
            )
        finally:
            await client.close()

    def _parse_token(self, response: HttpResponse) -> _TokenResponse:
        try:
            # Some servers return `expires_in` as a string.
            return msgspec.json.decode(response.body, type=_TokenResponse, strict=False)
        except ValueError as error:
            # The message omits the body, which can contain a token.
            raise TransportError(f"{self._destination} returned an invalid token response: {error}") from None


_authenticators_by_config_id: WeakValueDictionary[int, OAuth2Authenticator] = WeakValueDictionary()
"""An authenticator references its config, so that id is not reused while the entry exists."""


def get_shared_authenticator(name: str, config: OAuth2ClientConfig) -> OAuth2Authenticator:
    """An extension's clients share its token, because a server may revoke a token when it issues one."""
    authenticator = _authenticators_by_config_id.get(id(config)) or OAuth2Authenticator(name, config)
    _authenticators_by_config_id[id(config)] = authenticator
    return authenticator
