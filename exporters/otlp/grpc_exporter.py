"""The exporter for OTLP over gRPC."""

from typing import Annotated, Literal, Self

import grpc
from pydantic import AfterValidator, model_validator

from otelproc.component import Context, Payload, PermanentError, RetryableError, SetupError, SplittableError
from otelproc.otlp.packed_request import unpack_record
from otelproc.otlp.signals import GRPC_METHODS
from otelproc.settings.files import FileBackedValue
from otelproc.transport import grpc as transport
from otelproc.transport.address import parse_host_and_port, parse_socket_path, remove_scheme
from otelproc.transport.client_auth import create_client_authenticator
from otelproc.transport.config import redact_credentials
from otelproc.transport.forward_proxy import describe_destination
from otelproc.transport.http_client import TransportError
from otelproc.transport.tls import ClientTlsConfig, validate_grpc_tls_version

from .base import OtlpExporter, OtlpExporterConfig, raise_for_partial_success

_RETRYABLE_CODES = ("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")
_SPLITTABLE_CODES = ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")
_CONFIG_HINTS_BY_CODE = {
    **dict.fromkeys(("UNAUTHENTICATED", "PERMISSION_DENIED"), "check the credentials"),
    **dict.fromkeys(
        ("UNIMPLEMENTED", "NOT_FOUND"), "check that `endpoint` accepts this signal over OTLP/gRPC"
    ),
}
"""These codes indicate a configuration error, not invalid data, so retry until it is corrected."""
_TRANSPORT_ERROR_TEXTS = ("http2 header", "RST_STREAM", "Stream removed")
"""The gRPC client generates these details itself if the peer is not a gRPC server or the connection fails."""


def _validate_endpoint(endpoint: str) -> str:
    if not parse_socket_path(endpoint):
        parse_host_and_port(remove_scheme(endpoint))
    return endpoint


class OtlpGrpcExporterConfig(OtlpExporterConfig):
    endpoint: Annotated[str, AfterValidator(_validate_endpoint)]
    """Requests are sent to this address, written as HOST:PORT or unix:PATH. TLS is used unless
    `tls.insecure` is true or the address starts with http://."""
    compression: Literal["gzip", "none"] = "gzip"
    """Requests are compressed with this algorithm."""

    @model_validator(mode="after")
    def _validate_connection(self) -> Self:
        validate_grpc_tls_version(self.tls)
        if self.tls and self.tls.insecure_skip_verify:
            raise ValueError(
                "gRPC does not support tls.insecure_skip_verify; set tls.ca_file and tls.server_name_override"
            )
        if self.proxy_url:
            try:
                transport.select_channel_proxy(self.endpoint, self.proxy_url)
            except SetupError as error:
                raise ValueError(str(error)) from None
        return self


class OtlpGrpcExporter(OtlpExporter):
    Config = OtlpGrpcExporterConfig

    def __init__(self, config: OtlpGrpcExporterConfig, context: Context) -> None:
        super().__init__(config, context)
        self._config = config
        self._method = GRPC_METHODS[context.storage_scope]
        self._authenticator = create_client_authenticator(config.auth)
        self._proxy = transport.select_channel_proxy(config.endpoint, config.proxy_url)
        tls = config.tls or ClientTlsConfig.model_construct()
        self._reloading_channel = FileBackedValue(
            lambda: transport.create_channel(config.endpoint, tls, self._proxy), *tls.files
        )
        self._channel = self._reloading_channel.get()
        self._compression = grpc.Compression.Gzip if config.compression == "gzip" else None

    async def stop(self) -> None:
        await self._channel.close()

    async def send(self, payload: Payload) -> None:
        try:
            auth_headers = await self._authenticator.fetch_headers()
        except TransportError as error:
            raise RetryableError(str(error)) from None
        current_channel = self._reloading_channel.get()
        if current_channel is not self._channel:
            await self._channel.close()
            self._channel = current_channel
        headers = {**self._config.get_plaintext_headers(), **auth_headers}
        call_export: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(self._method)
        try:
            response_body = await call_export(
                unpack_record(payload.body),
                timeout=self._config.timeout,
                metadata=tuple(headers.items()),
                compression=self._compression,
            )
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                self._authenticator.invalidate_headers(auth_headers)
            raise self._classify_error(error, headers) from None
        raise_for_partial_success(response_body)

    def _classify_error(self, error: grpc.aio.AioRpcError, headers: dict[str, str]) -> Exception:
        endpoint = describe_destination(self._config.endpoint, self._proxy)
        code = error.code().name
        details = redact_credentials(error.details() or "", headers)
        if "WRONG_VERSION_NUMBER" in details:
            return RetryableError(
                f"{endpoint} does not use TLS; set `tls: {{insecure: true}}`, or enable TLS on the server"
            )
        message = f"{endpoint} returned {code}: {details}"
        if code in _CONFIG_HINTS_BY_CODE:
            return RetryableError(f"{message}; {_CONFIG_HINTS_BY_CODE[code]}")
        retry_delay_seconds = transport.get_retry_delay_seconds(error)
        is_transport_error = any(text in details for text in _TRANSPORT_ERROR_TEXTS)
        is_throttled = code == "RESOURCE_EXHAUSTED" and retry_delay_seconds is not None
        if code in _RETRYABLE_CODES or is_transport_error or is_throttled:
            return RetryableError(message, retry_delay_seconds)
        if code in _SPLITTABLE_CODES:
            return SplittableError(message)
        return PermanentError(message)
