"""The OTLP gRPC server."""

import asyncio
from functools import lru_cache, partial
from typing import Any, override
from urllib.parse import unquote

import grpc

from otelproc.component import Lifecycle, OverloadedError
from otelproc.otlp.signals import GRPC_METHODS
from otelproc.pdata.protobuf import MalformedError, TooLargeError
from otelproc.settings.model import MIB
from otelproc.transport import grpc as transport
from otelproc.transport.auth import INVALID_CREDENTIALS_MESSAGE, ServerAuthenticator
from otelproc.transport.local_access import LocalAccessPolicy

from .admission import RETRY_AFTER_SECONDS, AdmissionController, OtlpGrpcServerConfig
from .grpc_health import HealthService

_MAX_REQUESTS_IN_MEMORY = 6
_STALL_TIMEOUT_SECONDS = 0.5
_UNREADABLE_CALL_MESSAGE = (
    "the call was cancelled before its message was read; gRPC does this for zstd and snappy compression"
)
"""The gRPC library gives the handler neither the reason for a cancellation nor the call's `grpc-encoding`."""

type _CallContext = grpc.aio.ServicerContext[bytes, bytes]


@lru_cache(maxsize=4096)
def _parse_peer(peer: str) -> tuple[str, int]:
    """A TCP peer has the form "ipv4:HOST:PORT" or "ipv6:[HOST]:PORT", with percent-encoded brackets."""
    _scheme, _, peer_address = unquote(peer).partition(":")
    host, _, port_text = peer_address.rpartition(":")
    return host.strip("[]"), int(port_text) if port_text.isdecimal() else 0


class _MessageReader:
    """A context manager that yields the message of `call`, which gRPC can only read whole.

    It holds `semaphore` until it exits. A call that stalls releases it, so that it delays no other sender.
    """

    def __init__(self, call: _CallContext, semaphore: asyncio.Semaphore, max_size_mib: int) -> None:
        self.has_read_message = False
        self._call = call
        self._semaphore = semaphore
        self._holds_semaphore = False
        self._max_size_mib = max_size_mib

    def _release_semaphore(self) -> None:
        if self._holds_semaphore:
            self._holds_semaphore = False
            self._semaphore.release()

    async def _read_message(self) -> bytes:
        message = await self._call.read()
        self.has_read_message = True
        if not isinstance(message, bytes):
            raise TooLargeError(
                f"the message exceeds max_recv_msg_size_mib ({self._max_size_mib}), or is truncated"
            )
        return message

    async def __aenter__(self) -> bytes:
        self._holds_semaphore = await self._semaphore.acquire()
        stall_timer = asyncio.get_running_loop().call_later(_STALL_TIMEOUT_SECONDS, self._release_semaphore)
        try:
            return await self._read_message()
        except BaseException:
            self._release_semaphore()
            raise
        finally:
            stall_timer.cancel()

    async def __aexit__(self, *_exception_info: object) -> None:
        self._release_semaphore()


class OtlpGrpcServer(Lifecycle, grpc.GenericRpcHandler):
    def __init__(self, config: OtlpGrpcServerConfig, admission: AdmissionController) -> None:
        self._config = config
        self._admission = admission
        self._authenticator = ServerAuthenticator(config.auth) if config.auth else None
        self._local_access = LocalAccessPolicy(config, admission.admins)
        self._memory_semaphore = asyncio.Semaphore(_MAX_REQUESTS_IN_MEMORY)
        self._server: grpc.aio.Server | None = None
        # A streaming handler can check credentials and queue capacity before the call's only message is read.
        self._handlers: dict[str, Any] = {
            method: grpc.stream_unary_rpc_method_handler(partial(self._handle_export, signal))
            for signal, method in GRPC_METHODS.items()
            if signal in admission.signals
        }
        self._health = HealthService([method.split("/")[1] for method in self._handlers], admission.is_ready)
        self._handlers |= self._health.handlers

    async def start(self) -> None:
        size_limit = ("grpc.max_receive_message_length", self._config.max_recv_msg_size_mib * MIB)
        self._server = await transport.start_server(self._config, self, [size_limit])

    async def stop(self) -> None:
        self._health.begin_shutdown()
        if self._server:
            await self._server.stop(grace=2)

    @override
    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        return self._handlers.get(handler_call_details.method)

    async def _handle_export(self, signal: str, _request_iterator: object, call: _CallContext) -> bytes:
        peer = call.peer()
        reader = _MessageReader(call, self._memory_semaphore, self._config.max_recv_msg_size_mib)
        try:
            await self._check_access(call, peer)
            await self._store_request(signal, call, reader)
        except asyncio.CancelledError:
            if not reader.has_read_message:
                self._admission.record_refused_request("unreadable", _UNREADABLE_CALL_MESSAGE, peer)
            raise
        return b""

    async def _check_access(self, call: _CallContext, peer: str) -> None:
        """Abort `call` unless it is authorized."""
        if denial_reason := await self._local_access.find_denial_reason(*_parse_peer(peer)):
            self._admission.record_refused_request("forbidden", denial_reason, peer)
            await call.abort(grpc.StatusCode.PERMISSION_DENIED, denial_reason)
        if self._authenticator:
            header_value = dict(call.invocation_metadata() or ()).get(self._authenticator.header_name, "")
            if not await self._authenticator.authenticate_request(str(header_value)):
                self._admission.record_refused_request("unauthenticated", INVALID_CREDENTIALS_MESSAGE, peer)
                await call.abort(grpc.StatusCode.UNAUTHENTICATED, INVALID_CREDENTIALS_MESSAGE)

    async def _store_request(self, signal: str, call: _CallContext, reader: _MessageReader) -> None:
        try:
            await self._admission.accept_request(signal, reader)
        except MalformedError as error:
            self._admission.record_refused_request("malformed", error, call.peer())
            await call.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except TooLargeError as error:
            self._admission.record_refused_request("too_large", error, call.peer())
            await call.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except OverloadedError as error:
            self._admission.record_refused_request("overloaded", error, call.peer())
            status = transport.build_retry_status(str(error), RETRY_AFTER_SECONDS)
            await call.abort(status.code, status.details, status.trailing_metadata)
