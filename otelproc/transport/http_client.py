"""An HTTP client with a component's TLS config, credentials, proxy and timeout."""

import asyncio
import copy
import importlib
import io
import os
import ssl
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from yarl import URL

from otelproc.runtime.imports import override_environment_variable
from otelproc.settings.files import FileBackedValue
from otelproc.settings.model import MIB
from otelproc.transport.address import parse_socket_path
from otelproc.transport.client_auth import create_client_authenticator
from otelproc.transport.config import ClientConfig, redact_credentials
from otelproc.transport.forward_proxy import ForwardProxy, describe_destination, select_proxy
from otelproc.transport.tls import ClientTlsConfig
from otelproc.transport.urls import format_basic_authorization, redact_url

# aiohttp is imported on first use, because every component imports this module, even to validate its config.
if TYPE_CHECKING:
    import aiohttp


def preload_aiohttp() -> None:
    """Import aiohttp without the system's CA bundle, unless it is already imported.

    aiohttp parses the bundle at import time into a default SSL context, which takes 2 MiB. HttpClient never
    uses that context. Call this before any thread starts, because it changes the environment temporarily.
    """
    with override_environment_variable("SSL_CERT_FILE", os.devnull):
        importlib.import_module("aiohttp")


type BufferFactory = Callable[[], io.BytesIO]
"""Creates the buffer of a response's body. A subclass can consume the body while it arrives."""


class TransportError(Exception):
    """The request received no complete response. The message contains no credentials."""


class HttpResponse(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes
    excerpt: str
    """The start of `body` with credentials redacted, for logging. Empty if `status` is below 300."""


class HttpClient:
    def __init__(self, url: str, config: ClientConfig, *, uses_proxy_variables: bool = False) -> None:
        """`url` is an HTTP or HTTPS URL, `unix:SOCKET` or `unix:SOCKET:/PATH`.

        An exporter sets `uses_proxy_variables`, so that $HTTP_PROXY, $HTTPS_PROXY and $NO_PROXY apply.
        """
        import aiohttp

        self.redacted_url = redact_url(url)
        self._timeout_seconds = config.timeout
        self._headers = {"user-agent": "otelproc", **config.get_plaintext_headers()}
        self._authenticator = create_client_authenticator(config.auth)
        self._tls = config.tls or ClientTlsConfig.model_construct()
        unix_address = parse_socket_path(url)
        self._select_proxy: Callable[[URL], ForwardProxy | None] = lambda url: (
            None if unix_address else select_proxy(url, config.proxy_url, uses_variables=uses_proxy_variables)
        )
        self.proxy = None if unix_address else self._select_proxy(URL(url))
        self._ssl_context = self._load_ssl_context() if _needs_ssl_context(url, self.proxy) else None
        connector: aiohttp.BaseConnector
        if unix_address:
            socket_path, _, url_path = unix_address.partition(":")
            connector = aiohttp.UnixConnector(socket_path)
            url = f"http://localhost{url_path}"
        else:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=90)
        self._url = URL(url)
        if self._url.user is not None or self._url.password is not None:
            self._headers["authorization"] = format_basic_authorization(
                self._url.user or "", self._url.password or ""
            )
            self._url = self._url.with_user(None)
        self._session = aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(), cookie_jar=aiohttp.DummyCookieJar()
        )

    def _load_ssl_context(self) -> FileBackedValue[ssl.SSLContext]:
        return FileBackedValue(self._tls.build_ssl_context, *self._tls.files)

    def copy_with_url(self, url: str) -> HttpClient:
        """Return a client for `url` that shares the connection pool of this client."""
        proxy = self._select_proxy(URL(url))
        uses_tls = _needs_ssl_context(url, proxy)
        if uses_tls and not self._ssl_context:
            self._ssl_context = self._load_ssl_context()
        client = copy.copy(self)
        client._url = URL(url)
        client.redacted_url = redact_url(url)
        client.proxy = proxy
        client._ssl_context = self._ssl_context if uses_tls else None
        return client

    @property
    def is_forwarded(self) -> bool:
        """True if a response can be the proxy's own, which is impossible in the tunnel of an HTTPS URL."""
        return self.proxy is not None and self._url.scheme == "http"

    def describe_destination(self) -> str:
        return describe_destination(self.redacted_url, self.proxy)

    async def close(self) -> None:
        await self._session.close()

    async def send_request(
        self,
        path: str = "",
        *,
        headers: Mapping[str, str],
        body: bytes | None = None,
        max_response_bytes: int = 4 * MIB,
        create_buffer: BufferFactory = io.BytesIO,
        secrets: Iterable[str] = (),
    ) -> HttpResponse:
        """Send a GET request, or a POST request if `body` is not None.

        `path`, which may end with a query string, is appended to the client's URL. Redirects are not
        followed, because that would send the credentials to another URL. `secrets` are redacted from the
        response's excerpt.
        """
        import aiohttp

        url = self._url
        if path:
            path, _, query = path.partition("?")
            url = url.joinpath(path.lstrip("/")).with_query(url.query).extend_query(query)
        auth_headers = await self._authenticator.fetch_headers()
        secret_headers = {**self._headers, **auth_headers}
        secret_headers |= {name: value for name, value in headers.items() if name.endswith("token")}
        proxy_headers = self.proxy.build_headers() if self.proxy else {}
        try:
            async with (
                asyncio.timeout(self._timeout_seconds),
                self._session.request(
                    "GET" if body is None else "POST",
                    url,
                    data=body,
                    headers={**secret_headers, **headers, **(proxy_headers if self.is_forwarded else {})},
                    proxy=self.proxy.url if self.proxy else None,
                    proxy_headers=proxy_headers,  # aiohttp sends these only with CONNECT.
                    allow_redirects=False,
                    ssl=self._ssl_context.get() if self._ssl_context else True,
                    server_hostname=self._tls.server_name_override if url.scheme == "https" else None,
                ) as response,
            ):
                response_body = await self._read_body(response, max_response_bytes, create_buffer())
        except TimeoutError:
            raise TransportError(
                f"request to {self.describe_destination()} timed out after {self._timeout_seconds:g} s"
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            raise TransportError(
                f"request to {self.describe_destination()} failed: {_describe_error(error)}"
            ) from None
        if response.status == 401:
            self._authenticator.invalidate_headers(auth_headers)
        if response.status == 407 and self.is_forwarded:
            raise TransportError(
                f"request to {self.describe_destination()} failed: {_describe_proxy_status(response.status)}"
            )
        excerpt = ""
        if response.status >= 300 and response_body:
            excerpt = redact_credentials(
                response_body[:8192].decode(errors="replace"),
                secret_headers | {"query": url.raw_query_string},
                [*secrets, *(self.proxy.list_secrets() if self.proxy else ())],
            )
        return HttpResponse(response.status, response.headers, response_body, excerpt)

    async def _read_body(
        self, response: aiohttp.ClientResponse, max_response_bytes: int, buffer: io.BytesIO
    ) -> bytes:
        received_bytes = 0
        async for chunk in response.content.iter_any():
            received_bytes += buffer.write(chunk)
            if received_bytes > max_response_bytes:
                raise TransportError(
                    f"the response from {self.redacted_url} is over {max_response_bytes // MIB} MiB"
                )
        return buffer.getvalue()


def _needs_ssl_context(url: str, proxy: ForwardProxy | None) -> bool:
    return url.lower().startswith("https") or (proxy is not None and proxy.url.scheme == "https")


def _describe_proxy_status(status: int) -> str:
    advice = "; check the user and the password in the proxy's URL" if status == 407 else ""
    return f"the proxy returned status {status}{advice}"


def _describe_error(error: Exception) -> str:
    """Describe `error` without aiohttp's message, which can contain the unredacted URL."""
    import aiohttp

    if isinstance(error, aiohttp.ClientHttpProxyError):
        return _describe_proxy_status(error.status)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"certificate verification failed: {getattr(error.certificate_error, 'verify_message', '')}"
    cause = getattr(error, "os_error", error.__cause__ or error)
    if isinstance(cause, ssl.SSLError):
        return f"TLS failed: {cause.reason}"
    if isinstance(cause, OSError) and cause.errno:
        return os.strerror(cause.errno) if cause.errno > 0 else str(cause.strerror)
    return type(error).__name__
