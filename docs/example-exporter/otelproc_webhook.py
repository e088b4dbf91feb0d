"""Post each point as a line of JSON. otelproc provides the disk queue, retries, TLS and authentication."""

import json
import math
from collections.abc import Iterable, Sequence

from otelproc.component import (
    Batch,
    ClientConfig,
    Context,
    HttpClient,
    Payload,
    QueueConfig,
    QueuedExporter,
    Url,
    post_request,
    raise_for_status,
)

RETRYABLE_STATUSES = frozenset((429, 502, 503, 504))


class WebhookConfig(QueueConfig, ClientConfig):
    endpoint: Url
    """The URL to which the points are posted."""


def _build_payload(lines: Sequence[bytes]) -> Payload:
    return Payload(b"".join(lines), len(lines))


class WebhookExporter(QueuedExporter):
    Config = WebhookConfig

    def __init__(self, config: WebhookConfig, context: Context) -> None:
        self._client = HttpClient(config.endpoint, config, uses_proxy_variables=True)

    def encode(self, batch: Batch, arrival_ns: int) -> Iterable[Payload]:
        series_set = batch.series_set
        points = zip(
            series_set.metrics, series_set.attribute_sets, batch.timestamps_ns, batch.values, strict=True
        )
        lines = []
        for metric, attribute_set, timestamp_ns, value in points:
            json_value = value if metric.data_type.is_number and math.isfinite(value) else None
            record = {"name": metric.name, "time": timestamp_ns, "value": json_value}
            record.update(attribute_set.to_dict())
            if metric.extra_attribute:
                record.update([metric.extra_attribute])
            lines.append(json.dumps(record).encode() + b"\n")
        return [_build_payload(lines)]

    def flush(self) -> Iterable[Payload]:
        return ()

    def split_payload(self, payload: Payload) -> Sequence[Payload]:
        lines = payload.body.splitlines(keepends=True)
        midpoint = len(lines) // 2
        return _build_payload(lines[:midpoint]), _build_payload(lines[midpoint:])

    async def send(self, payload: Payload) -> None:
        response = await post_request(self._client, payload.body, {"content-type": "application/x-ndjson"})
        raise_for_status(self._client, response, RETRYABLE_STATUSES)

    async def stop(self) -> None:
        await self._client.close()
