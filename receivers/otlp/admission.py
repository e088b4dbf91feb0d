"""The config and admission control of both OTLP servers: limit, validate and enqueue each request."""

import asyncio
from contextlib import AbstractAsyncContextManager
from typing import Self

from pydantic import Field, model_validator

from otelproc.component import Context, OverloadedError
from otelproc.settings.model import MIB
from otelproc.transport.address import Endpoint
from otelproc.transport.config import DataServerConfig
from otelproc.transport.tls import validate_grpc_tls_version

from ..collection import store_request

RETRY_AFTER_SECONDS = 5
_MAX_PENDING_REQUESTS = 2000
_READ_TIMEOUT_SECONDS = 20


class OtlpGrpcServerConfig(DataServerConfig):
    endpoint: Endpoint = "localhost:4317"
    """The address to listen on: HOST:PORT, or unix:PATH for a Unix socket."""
    max_recv_msg_size_mib: int = Field(20, ge=1, le=256)
    """The maximum size of a message after decompression, in MiB."""

    @model_validator(mode="after")
    def _validate_tls_version(self) -> Self:
        validate_grpc_tls_version(self.tls)
        return self


class OtlpHttpServerConfig(DataServerConfig):
    endpoint: Endpoint = "localhost:4318"
    """The address to listen on: HOST:PORT, or unix:PATH for a Unix socket."""
    max_request_body_size: int = Field(20 * MIB, ge=1024, le=256 * MIB)
    """The maximum size of a request body after decompression, in bytes."""


class AdmissionController:
    def __init__(self, context: Context) -> None:
        self.signals = tuple(context.consumers)
        self.admins = context.resources.admins
        self._context = context
        self._pending_request_count = 0

    def is_ready(self) -> bool:
        """Return whether all of the receiver's pipelines have capacity, as `/readyz` does."""
        try:
            for consumer in self._context.consumers.values():
                consumer.check_capacity()
        except OverloadedError:
            return False
        return True

    async def accept_request(self, signal: str, request_reader: AbstractAsyncContextManager[bytes]) -> None:
        """Write a request to the ingest queues, or raise OverloadedError, MalformedError or TooLargeError.

        `request_reader` yields the serialized request, and accounts for its memory until the block exits.
        """
        self._context.consumers[signal].check_capacity()
        if self._pending_request_count >= _MAX_PENDING_REQUESTS:
            raise OverloadedError(f"the limit of {_MAX_PENDING_REQUESTS:,} pending requests is reached")
        self._pending_request_count += 1
        try:
            async with asyncio.timeout(_READ_TIMEOUT_SECONDS) as read_timeout, request_reader as request:
                read_timeout.reschedule(None)
                if request:
                    await store_request(self._context, signal, request)
        except TimeoutError:
            raise OverloadedError(f"the request was not read within {_READ_TIMEOUT_SECONDS} s") from None
        finally:
            self._pending_request_count -= 1

    def record_refused_request(self, reason: str, error: object, peer: object) -> None:
        self._context.increment_counter("refused_requests_total", reason=reason)
        self._context.resources.losses.record_loss(self._context.id, "requests were refused", reason, 1)
        self._context.log.warning(f"refused a request: {reason}", error=str(error), peer=peer)
