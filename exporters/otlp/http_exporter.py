"""The exporter for OTLP over HTTP, with protobuf encoding."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import model_validator
from yarl import URL

from otelproc.component import (
    ConfigModel,
    Context,
    HttpClient,
    Payload,
    PermanentError,
    SetupError,
    SplittableError,
    Url,
    post_request,
    raise_for_status,
)
from otelproc.otlp.compression import compress_body
from otelproc.otlp.encoder import has_only_deltas
from otelproc.otlp.packed_request import unpack_record
from otelproc.transport.address import parse_socket_path

from .base import OtlpExporter, OtlpExporterConfig, raise_for_partial_success

_RETRYABLE_STATUSES = (429, 502, 503, 504)


class OtlpHttpExporterConfig(OtlpExporterConfig):
    endpoint: Url | None = None
    """Requests are sent to this base URL, with /v1/metrics, /v1/logs or /v1/traces appended."""
    metrics_endpoint: Url | None = None
    """If set, metrics are sent to this full URL instead of `endpoint`."""
    logs_endpoint: Url | None = None
    """If set, logs are sent to this full URL instead of `endpoint`."""
    traces_endpoint: Url | None = None
    """If set, traces are sent to this full URL instead of `endpoint`."""
    compression: Literal["gzip", "zstd", "none"] = "gzip"
    """Requests are compressed with this algorithm."""
    encoding: Literal["proto"] = "proto"
    """Requests are always encoded as protobuf. The key is accepted for compatibility with the Collector."""

    @model_validator(mode="after")
    def _require_endpoint(self) -> Self:
        if not (self.endpoint or self.metrics_endpoint or self.logs_endpoint or self.traces_endpoint):
            raise ValueError("`endpoint` is required")
        return self

    def build_url(self, signal: str) -> str:
        """Return the URL for `signal`, or raise SetupError if none is configured."""
        if signal_endpoint := getattr(self, f"{signal}_endpoint"):
            return str(signal_endpoint)
        if not self.endpoint:
            raise SetupError(
                f"an otlphttp exporter in a {signal} pipeline needs `endpoint` or `{signal}_endpoint`"
            )
        if socket_path := parse_socket_path(self.endpoint):
            separator = "" if ":" in socket_path else ":"
            return f"{self.endpoint}{separator}/v1/{signal}"
        base_url = URL(self.endpoint)
        return str(base_url.joinpath("v1", signal).with_query(base_url.query))


class OtlpHttpExporter(OtlpExporter):
    Config = OtlpHttpExporterConfig

    def __init__(self, config: OtlpHttpExporterConfig, context: Context) -> None:
        super().__init__(config, context)
        self._client = HttpClient(config.build_url(context.storage_scope), config, uses_proxy_variables=True)
        self._compression = config.compression
        self._headers = {"content-type": "application/x-protobuf"}
        if config.compression != "none":
            self._headers["content-encoding"] = config.compression

    @classmethod
    def validate_pipeline_usage(
        cls, config: OtlpHttpExporterConfig, signal: str, processors: Mapping[str, ConfigModel]
    ) -> None:
        config.build_url(signal)

    async def stop(self) -> None:
        await self._client.close()

    async def send(self, payload: Payload) -> None:
        body = compress_body(unpack_record(payload.body), self._compression)
        response = await post_request(self._client, body, self._headers)
        try:
            raise_for_status(self._client, response, _RETRYABLE_STATUSES)
        except SplittableError as error:
            is_temporality_error = "invalid temporality" in response.excerpt
            if is_temporality_error and has_only_deltas(payload, self._codec.create_decoder()):
                raise PermanentError(
                    f"{error}; start Prometheus with --enable-feature=otlp-deltatocumulative"
                ) from None
            raise
        raise_for_partial_success(response.body)
