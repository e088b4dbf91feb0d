"""The OTLP HTTP server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import msgspec
from aiohttp import StreamReader, http_exceptions, web

from otelproc.component import Lifecycle, OverloadedError
from otelproc.otlp import signals
from otelproc.otlp.compression import decompress_body
from otelproc.otlp.json_codec import convert_json_to_protobuf
from otelproc.pdata.protobuf import MalformedError, TooLargeError, encode_delimited
from otelproc.settings.model import MIB
from otelproc.transport.http_server import HttpServer
from otelproc.transport.local_access import LocalAccessPolicy

from .admission import RETRY_AFTER_SECONDS, AdmissionController, OtlpHttpServerConfig

_PROTOBUF_CONTENT_TYPE = "application/x-protobuf"
_JSON_CONTENT_TYPE = "application/json"
_MAX_BUFFERED_BYTES = 64 * MIB
_MAX_DECOMPRESSED_BODIES = 2
_STATUS_MESSAGE_FIELD = 2
"""The field number of `message` in google.rpc.Status."""
_STATUS_AND_REASON_BY_ERROR = {
    MalformedError: (400, "malformed"),
    TooLargeError: (413, "too_large"),
    OverloadedError: (503, "overloaded"),
}


def _build_error_response(status: int, error: Exception, content_type: str) -> web.Response:
    """Return a response whose body is a google.rpc.Status, as OTLP specifies."""
    message = str(error).encode(errors="replace")
    if content_type == _JSON_CONTENT_TYPE:
        body = msgspec.json.encode({"message": message.decode()})
    else:
        body = encode_delimited(_STATUS_MESSAGE_FIELD, message)
    headers = {"Retry-After": str(RETRY_AFTER_SECONDS)} if status == 503 else {}
    return web.Response(status=status, body=body, content_type=content_type, headers=headers)


class OtlpHttpServer(Lifecycle):
    def __init__(self, config: OtlpHttpServerConfig, admission: AdmissionController) -> None:
        self._max_body_bytes = config.max_request_body_size
        self._admission = admission
        self._decompression_semaphore = asyncio.Semaphore(_MAX_DECOMPRESSED_BODIES)
        self._buffered_bytes = 0
        self._max_buffered_bytes = max(_MAX_BUFFERED_BYTES, 2 * self._max_body_bytes)
        self._chunks_by_stream: dict[StreamReader, list[bytes]] = {}
        """The chunks of each incomplete body, ordered from the least to the most recently active stream."""
        routes = {
            ("POST", f"/v1/{signal}"): partial(self._handle_export, signal) for signal in admission.signals
        }
        self._server = HttpServer(
            config,
            routes,
            local_access=LocalAccessPolicy(config, admission.admins),
            on_refusal=admission.record_refused_request,
        )

    async def start(self) -> None:
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop()

    async def _read_body(self, request: web.BaseRequest, chunks: list[bytes]) -> None:
        """Append the body of `request` to `chunks`, which the caller subtracts from `_buffered_bytes`."""
        stream = request.content
        received_bytes = 0
        try:
            async for chunk in stream.iter_any():
                received_bytes += len(chunk)
                if max(received_bytes, request.content_length or 0) > self._max_body_bytes:
                    raise TooLargeError(
                        f"the body is larger than {self._max_body_bytes:,} bytes; send smaller batches"
                    )
                chunks.append(chunk)
                self._buffered_bytes += len(chunk)
                # Reinsertion moves the stream to the end of the eviction order.
                self._chunks_by_stream.pop(stream, None)
                self._chunks_by_stream[stream] = chunks
                while self._buffered_bytes > self._max_buffered_bytes and self._chunks_by_stream:
                    self._evict_slowest_stream()
        except OSError, http_exceptions.HttpProcessingError, web.RequestPayloadError:
            raise MalformedError(f"the body is truncated after {received_bytes:,} bytes") from None
        finally:
            self._chunks_by_stream.pop(stream, None)
        if error := stream.exception():
            raise error

    def _evict_slowest_stream(self) -> None:
        stream = next(iter(self._chunks_by_stream))
        chunks = self._chunks_by_stream.pop(stream)
        self._buffered_bytes -= sum(map(len, chunks))
        chunks.clear()
        stream.set_exception(
            OverloadedError(f"concurrent requests exceed the buffer of {self._max_buffered_bytes:,} bytes")
        )

    @asynccontextmanager
    async def _read_request(self, signal: str, request: web.BaseRequest) -> AsyncIterator[bytes]:
        """Yield the body as uncompressed protobuf.

        A body uses memory only for the bytes that have arrived, so a slow sender delays no other.
        """
        chunks: list[bytes] = []
        try:
            await self._read_body(request, chunks)
            encoding = request.headers.get("Content-Encoding", "").lower()
            # Few requests wait here, because only JSON conversion and splitting yield to the event loop.
            async with self._decompression_semaphore:
                body = decompress_body(b"".join(chunks), encoding, self._max_body_bytes)
                if request.content_type == _JSON_CONTENT_TYPE:
                    request_class = signals.get_signal_codec(signal).request_class
                    body = await asyncio.to_thread(convert_json_to_protobuf, body, request_class)
                yield body
        finally:
            self._buffered_bytes -= sum(map(len, chunks))

    async def _handle_export(self, signal: str, request: web.BaseRequest) -> web.Response:
        content_type = request.content_type
        if content_type not in (_PROTOBUF_CONTENT_TYPE, _JSON_CONTENT_TYPE):
            self._admission.record_refused_request(
                "malformed", f"unsupported Content-Type {content_type[:60]}", request.remote
            )
            return web.Response(
                status=415, text=f"Content-Type must be {_PROTOBUF_CONTENT_TYPE} or {_JSON_CONTENT_TYPE}\n"
            )
        try:
            await self._admission.accept_request(signal, self._read_request(signal, request))
        except (MalformedError, TooLargeError, OverloadedError) as error:
            status, reason = _STATUS_AND_REASON_BY_ERROR[type(error)]
            self._admission.record_refused_request(reason, error, request.remote)
            return _build_error_response(status, error, content_type)
        empty_body = b"{}" if content_type == _JSON_CONTENT_TYPE else b""
        return web.Response(body=empty_body, content_type=content_type)
