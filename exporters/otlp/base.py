"""Request encoding and partial success handling, which the OTLP exporters share."""

import secrets
from collections.abc import Iterable, Sequence

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from pydantic import Field

from otelproc.component import (
    Batch,
    ClientConfig,
    Context,
    Payload,
    PermanentError,
    QueueConfig,
    QueuedExporter,
)
from otelproc.otlp import encoder
from otelproc.otlp.loops import LOOP_MARKER_PREFIX
from otelproc.otlp.signals import SIGNALS, get_signal_codec
from otelproc.storage.map_names import MapName


class BatchingConfig(QueueConfig):
    max_batch_size_bytes: int = Field(3_000_000, ge=1024, le=1 << 26)
    """A request contains at most this many bytes before compression. Most gRPC servers reject requests
    above 4 MiB."""


class OtlpExporterConfig(BatchingConfig, ClientConfig):
    pass


class OtlpExporter(QueuedExporter):
    signals = SIGNALS

    def __init__(self, config: BatchingConfig, context: Context) -> None:
        self._codec = get_signal_codec(context.storage_scope)
        # Only the output of a network exporter can be sent back by a Collector.
        if isinstance(config, OtlpExporterConfig):
            identity = context.open_persistent_map(MapName.EXPORTER_IDENTITY, str, str)
            self.loop_marker = identity.setdefault("loop marker", LOOP_MARKER_PREFIX + secrets.token_hex(4))
        self._encoder = encoder.OtlpEncoder(config.max_batch_size_bytes, self.loop_marker, is_packed=True)

    def encode(self, batch: Batch, arrival_ns: int) -> Iterable[Payload]:
        return self._encoder.add_batch(batch)

    def flush(self) -> Iterable[Payload]:
        return self._encoder.flush()

    def split_payload(self, payload: Payload) -> Sequence[Payload]:
        return encoder.split_payload(payload, self._codec.create_decoder())


def raise_for_partial_success(response_body: bytes) -> None:
    """Raise PermanentError if `response_body` reports a partial success. All signals use the same fields."""
    try:
        partial_success = ExportMetricsServiceResponse.FromString(response_body).partial_success
    except DecodeError:
        return  # The status was a success, so the protocol forbids a retry.
    if partial_success.rejected_data_points or partial_success.error_message:
        message = partial_success.error_message[:400] or "partial success without an error message"
        raise PermanentError(message, partial_success.rejected_data_points, may_resend=False)
