"""The codec of each OTLP signal: metrics, logs and traces."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

from otelproc.otlp import validation
from otelproc.otlp.decoder import MetricsDecoder
from otelproc.otlp.record_parser import RecordParser
from otelproc.otlp.records import RecordDecoder
from otelproc.otlp.validation import RequestSummary
from otelproc.pdata.batch import Batch, DataType

SIGNALS = ("metrics", "logs", "traces")
GRPC_METHODS = {
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
    "logs": "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
}


class BatchDecoder(Protocol):
    def decode(self, request: bytes) -> Iterator[Batch]: ...

    def decode_known(self, request: bytes) -> list[Batch] | None:
        """Return the batches of an unvalidated `request` if it is known to be valid, or else None."""

    def evict_idle(self) -> None: ...


class SignalCodec(NamedTuple):
    request_class: Any
    """The protobuf message class of a request."""
    validate_request: Callable[[bytes], RequestSummary]
    """Raises MalformedError or TooLargeError if the request is invalid."""
    get_newest_time_ns: Callable[[bytes, int], int]
    """Returns the newest timestamp in a request that does not exceed the second argument."""
    create_decoder: Callable[[], BatchDecoder]


def _build_record_codec(request_class: Any, data_type: DataType) -> SignalCodec:
    parser = RecordParser(request_class, data_type)
    return SignalCodec(
        request_class, parser.validate_request, parser.get_newest_time_ns, partial(RecordDecoder, parser)
    )


@cache
def get_signal_codec(signal: str) -> SignalCodec:
    from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
    from opentelemetry.proto.metrics.v1.metrics_pb2 import MetricsData
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    if signal == "metrics":
        return SignalCodec(
            MetricsData, validation.validate_metrics_request, validation.get_newest_time_ns, MetricsDecoder
        )
    if signal == "logs":
        return _build_record_codec(LogsData, DataType.LOG)
    return _build_record_codec(TracesData, DataType.SPAN)
