"""The gRPC health service. Like `/readyz`, it needs no credentials, because it reveals no telemetry data.

The library's HealthServicer is not used: it serves a stored status, and its streams delay the shutdown.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

_WATCH_INTERVAL_SECONDS = 1
_READ_TIMEOUT_SECONDS = 2
_MAX_CONCURRENT_READS = 4
"""Each read can buffer a message of `max_recv_msg_size_mib`."""

type _CallContext = grpc.aio.ServicerContext[bytes, bytes]


def _encode_response(status: HealthCheckResponse.ServingStatus) -> bytes:
    return bytes(HealthCheckResponse(status=status).SerializeToString())


class HealthService:
    def __init__(self, service_names: Iterable[str], is_ready: Callable[[], bool]) -> None:
        self._service_names = {"", *service_names}
        self._is_ready = is_ready
        self._shutdown_started = asyncio.Event()
        self._read_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_READS)
        self.handlers: dict[str, Any] = {
            "/grpc.health.v1.Health/Check": grpc.stream_unary_rpc_method_handler(self._handle_check),
            "/grpc.health.v1.Health/Watch": grpc.stream_stream_rpc_method_handler(self._handle_watch),
        }

    def begin_shutdown(self) -> None:
        """Report NOT_SERVING from now on, and end each Watch stream."""
        self._shutdown_started.set()

    def _get_status(self, is_known_service: bool) -> HealthCheckResponse.ServingStatus:
        if not is_known_service:
            return HealthCheckResponse.SERVICE_UNKNOWN
        if self._shutdown_started.is_set() or not self._is_ready():
            return HealthCheckResponse.NOT_SERVING
        return HealthCheckResponse.SERVING

    async def _is_known_service_requested(self, call: _CallContext) -> bool:
        request = None
        with suppress(TimeoutError, DecodeError):
            async with asyncio.timeout(_READ_TIMEOUT_SECONDS), self._read_semaphore:
                message = await call.read()
            if isinstance(message, bytes):
                request = HealthCheckRequest.FromString(message)
        if request is None:
            await call.abort(
                grpc.StatusCode.INVALID_ARGUMENT,
                f"expected a HealthCheckRequest within {_READ_TIMEOUT_SECONDS} s",
            )
        return request.service in self._service_names

    async def _handle_check(self, _request_iterator: object, call: _CallContext) -> bytes:
        if not await self._is_known_service_requested(call):
            await call.abort(grpc.StatusCode.NOT_FOUND, "unknown service; leave the service name empty")
        return _encode_response(self._get_status(is_known_service=True))

    async def _handle_watch(self, _request_iterator: object, call: _CallContext) -> None:
        is_known_service = await self._is_known_service_requested(call)
        sent_status = None
        while True:
            is_last_update = self._shutdown_started.is_set()
            if (status := self._get_status(is_known_service)) != sent_status:
                await call.write(_encode_response(status))
                sent_status = status
            if is_last_update:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._shutdown_started.wait(), _WATCH_INTERVAL_SECONDS)
