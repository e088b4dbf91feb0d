"""Discover targets through Prometheus's HTTP service discovery."""

import re
from collections.abc import Iterator
from typing import Annotated

import msgspec

from otelproc.component import Context, Diagnostic, HttpClient
from otelproc.settings.model import MIB
from otelproc.transport.http_client import TransportError

from ..collection import iter_ticks
from .discovery import DiscoveredTarget, TargetPublisher, TargetSource
from .discovery_config import MAX_TARGETS, HttpSdConfig

_MAX_BODY_BYTES = 16 * MIB
_MAX_LABEL_COUNT = 20 * MAX_TARGETS
"""Each target has a copy of its group's labels, so a small response can describe very many labels."""
_CONTENT_TYPE_PATTERN = re.compile(r'application/json(;\s*charset=("utf-8"|utf-8))?', re.IGNORECASE)


class _TargetGroup(msgspec.Struct, forbid_unknown_fields=True):
    """The addresses are validated after relabeling, so an invalid one does not affect the others."""

    targets: list[str] | None = None
    labels: dict[Annotated[str, msgspec.Meta(min_length=1)], str] | None = None


_decode_groups = msgspec.json.Decoder(list[_TargetGroup] | None).decode


def _parse_targets(body: bytes, url: str) -> list[DiscoveredTarget]:
    """Raise ValueError if `body` is not a list of target groups, or exceeds a limit."""
    groups = [(group.targets or [], group.labels or {}) for group in _decode_groups(body) or ()]
    if sum(len(addresses) for addresses, _ in groups) > MAX_TARGETS:
        raise ValueError(f"it has more than {MAX_TARGETS:,} targets")
    if sum(len(addresses) * len(labels) for addresses, labels in groups) > _MAX_LABEL_COUNT:
        raise ValueError(f"its targets have more than {_MAX_LABEL_COUNT:,} labels in total")
    return [
        DiscoveredTarget({**labels, "__meta_url": url, "__address__": address})
        for addresses, labels in groups
        for address in addresses
    ]


class HttpSource(TargetSource):
    def __init__(self, config: HttpSdConfig, context: Context) -> None:
        self._config = config
        self._context = context
        self._headers = {
            "accept": "application/json",
            "x-prometheus-refresh-interval-seconds": f"{config.refresh_interval:.12g}",
        }
        self._failure = ""

    async def _fetch_body(self, client: HttpClient) -> bytes:
        response = await client.send_request(headers=self._headers, max_response_bytes=_MAX_BODY_BYTES)
        if response.status != 200:
            raise TransportError(f"{client.redacted_url} returned HTTP status {response.status}")
        content_type = response.headers.get("Content-Type", "").strip()
        if not _CONTENT_TYPE_PATTERN.fullmatch(content_type):
            raise ValueError(f"its Content-Type must be application/json, got {content_type[:100]!r}")
        return response.body

    def _record_failure(self, message: str, redacted_url: str) -> None:
        self._failure = message
        self._context.log.warning(
            "HTTP discovery failed; keeping its last targets", node=redacted_url, error=message
        )

    async def run(self, publish_targets: TargetPublisher) -> None:
        interval_seconds = self._config.refresh_interval
        client = HttpClient(self._config.url, self._config.build_client_config(interval_seconds))
        published_body = None
        try:
            async for _ in iter_ticks(self._context.clock, interval_seconds):
                try:
                    body = await self._fetch_body(client)
                    if body != published_body:
                        publish_targets(_parse_targets(body, self._config.url))
                        published_body = body
                    self._failure = ""
                except TransportError as error:
                    self._record_failure(str(error), client.redacted_url)
                except ValueError as error:
                    # The error can quote a key of the response.
                    reason = str(error)[:200].encode("unicode_escape").decode()
                    message = f"the response from {client.redacted_url} is invalid: {reason}"
                    self._record_failure(message, client.redacted_url)
        finally:
            await client.close()

    def get_diagnostics(self) -> Iterator[Diagnostic]:
        if self._failure:
            yield Diagnostic("problem", "discovery", f"The targets cannot be refreshed: {self._failure}.")
