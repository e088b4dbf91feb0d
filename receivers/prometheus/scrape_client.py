"""The HTTP requests of scrapes: content negotiation, redirects and size limits."""

import asyncio
import time

from yarl import URL

from otelproc.component import HttpClient
from otelproc.settings.model import MIB
from otelproc.transport.http_client import HttpResponse, TransportError

from .config import ScrapeConfig

_MAX_BODY_BYTES = 16 * MIB
_MAX_REDIRECTS = 10
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_MEDIA_TYPES_BY_PROTOCOL = {
    "PrometheusText1.0.0": "text/plain;version=1.0.0;escaping={escaping}",
    "PrometheusText0.0.4": "text/plain;version=0.0.4",
    "OpenMetricsText1.0.0": "application/openmetrics-text;version=1.0.0;escaping={escaping}",
    "OpenMetricsText0.0.1": "application/openmetrics-text;version=0.0.1",
}
# The text format is preferred: OpenMetrics renames counters, and one invalid line fails its whole scrape.
_DEFAULT_PROTOCOLS = ("PrometheusText1.0.0", "PrometheusText0.0.4", "OpenMetricsText1.0.0")


def _build_accept_header(config: ScrapeConfig) -> str:
    escaping = config.metric_name_escaping_scheme or (
        "underscores" if config.requires_legacy_names else "allow-utf-8"
    )
    media_types = [
        _MEDIA_TYPES_BY_PROTOCOL[protocol].format(escaping=escaping)
        for protocol in dict.fromkeys(config.scrape_protocols or _DEFAULT_PROTOCOLS)
        if protocol in _MEDIA_TYPES_BY_PROTOCOL
    ]
    return ",".join(f"{media_type};q=0.{9 - rank}" for rank, media_type in enumerate([*media_types, "*/*"]))


def _resolve_redirect(url: str, location: str) -> str | None:
    """Return None if `location` is invalid or on another server, which must not receive the credentials."""
    try:
        old_url = URL(url)
        new_url = old_url.join(URL(location)).with_user(None)
        is_same_origin = all(
            getattr(new_url, part) == getattr(old_url, part) for part in ("scheme", "host", "port")
        )
    except ValueError:
        return None
    return str(new_url) if is_same_origin else None


class ScrapeClient:
    """Sends the requests for the targets of one scrape config that have the same timeout."""

    def __init__(self, config: ScrapeConfig, timeout_seconds: float) -> None:
        self._config = config
        self._timeout_seconds = timeout_seconds
        self._headers = {
            "accept": _build_accept_header(config),
            "accept-encoding": "gzip" if config.enable_compression else "identity",
            "x-prometheus-scrape-timeout-seconds": f"{timeout_seconds:g}",
        }
        self._client = HttpClient(f"{config.scheme}://target", config.build_client_config(timeout_seconds))
        """Holds the connection pool. Its URL is a placeholder, which each target replaces in a copy."""

    def create_target_client(self, url: str) -> HttpClient:
        return self._client.copy_with_url(url)

    async def close(self) -> None:
        await self._client.close()

    async def _follow_redirects(self, url: str, response: HttpResponse) -> HttpResponse:
        for _ in range(_MAX_REDIRECTS):
            new_url = _resolve_redirect(url, response.headers.get("Location", ""))
            if new_url is None:
                raise TransportError(
                    f"{self.create_target_client(url).redacted_url} redirects to another scheme, host or "
                    "port, which is not followed; scrape that address instead"
                )
            url = new_url
            client = self.create_target_client(url)
            response = await client.send_request(headers=self._headers, max_response_bytes=_MAX_BODY_BYTES)
            if response.status not in _REDIRECT_STATUSES:
                break
        return response

    async def fetch_scrape(self, client: HttpClient, url: str) -> HttpResponse:
        """`client` is the result of `create_target_client(url)`. Raise TransportError if the scrape fails."""
        deadline_seconds = time.monotonic() + self._timeout_seconds
        response = await client.send_request(headers=self._headers, max_response_bytes=_MAX_BODY_BYTES)
        if response.status in _REDIRECT_STATUSES and self._config.follow_redirects:
            try:
                async with asyncio.timeout(deadline_seconds - time.monotonic()):
                    response = await self._follow_redirects(url, response)
            except TimeoutError:
                raise TransportError(
                    f"the redirects of {client.redacted_url} timed out after {self._timeout_seconds:g} s"
                ) from None
        if response.status != 200:
            raise TransportError(f"{client.redacted_url} returned HTTP status {response.status}")
        if (limit := self._config.body_size_limit) and len(response.body) >= limit:
            raise TransportError(
                f"the response from {client.redacted_url} has {len(response.body)} bytes, "
                f"but body_size_limit is {limit}"
            )
        return response
