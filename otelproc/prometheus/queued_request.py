"""A remote write request as the sending queue stores it, and the conversions that a refusal can require.

A record is an optional OUT_OF_ORDER_PREFIX or INDEPENDENT_PREFIX, a prefix with the protocol version, and the
snappy-compressed body. Records of release 0.1.0 have no version prefix, and their body is uncompressed 1.0.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import cramjam
import numpy as np

from otelproc.otlp.encoder import Payload
from otelproc.prometheus.points import convert_native_to_classic
from otelproc.prometheus.remote_write_messages import Histogram, Sample
from otelproc.prometheus.table_shape import NAME_LABEL
from otelproc.prometheus.write_protocols import PROTOCOLS_BY_VERSION, Series, WriteProtocol

# The prefixes are protobuf fields with numbers that WriteRequest does not have.
OUT_OF_ORDER_PREFIX = b"\x78\x01"
INDEPENDENT_PREFIX = b"\x68\x01"
"""Marks a request that has no series in common with those that can be in flight when it is sent."""
_VERSION_TAG = b"\x70"


class QueuedWriteRequest(NamedTuple):
    protocol: WriteProtocol
    compressed_body: bytes
    is_out_of_order: bool

    @classmethod
    def from_body(cls, protocol: WriteProtocol, body: bytes, is_out_of_order: bool) -> Self:
        # The library would fill a buffer of its own with zeros, at a quarter of the cost of compressing.
        buffer = np.empty(cramjam.snappy.compress_raw_max_len(body), np.uint8)
        size_bytes = cramjam.snappy.compress_raw_into(body, buffer.data)
        return cls(protocol, buffer[:size_bytes].tobytes(), is_out_of_order)

    @classmethod
    def from_record(cls, record: bytes) -> Self:
        is_out_of_order = record.startswith(OUT_OF_ORDER_PREFIX)
        record = record.removeprefix(OUT_OF_ORDER_PREFIX).removeprefix(INDEPENDENT_PREFIX)
        if record.startswith(_VERSION_TAG):
            return cls(PROTOCOLS_BY_VERSION[record[1]], record[2:], is_out_of_order)
        return cls.from_body(PROTOCOLS_BY_VERSION[1], record, is_out_of_order)

    def to_record(self, *, is_independent: bool = False) -> bytes:
        order_prefix = INDEPENDENT_PREFIX if is_independent else b""
        if self.is_out_of_order:
            order_prefix = OUT_OF_ORDER_PREFIX
        return b"%b%b%c%b" % (order_prefix, _VERSION_TAG, self.protocol.version, self.compressed_body)

    def decompress_body(self) -> bytes:
        return bytes(cramjam.snappy.decompress_raw(self.compressed_body))

    def decode_series(self) -> list[Series]:
        return self.protocol.decode_request(self.decompress_body())

    def _replace_series(self, series: Sequence[Series], protocol: WriteProtocol) -> Self:
        return self.from_body(protocol, protocol.encode_request(None, series), self.is_out_of_order)

    def convert_to_protocol(self, protocol: WriteProtocol) -> Self:
        """Return the request in `protocol`, which differs if `protobuf_message` changed after it
        was queued."""
        return self if protocol is self.protocol else self._replace_series(self.decode_series(), protocol)

    def convert_to_classic_histograms(self) -> Self:
        """Convert the native histograms, for a backend that does not accept them."""
        return self._replace_series(list(_iter_classic_series(self.decode_series())), self.protocol)

    def split_by_age(self) -> list[Payload]:
        """Return an older and a newer half, because age is the most common cause of a rejection."""
        series = sorted(self.decode_series(), key=_get_timestamp_ms)
        halves = (series[: len(series) // 2], series[len(series) // 2 :])
        return [Payload(self._replace_series(half, self.protocol).to_record(), len(half)) for half in halves]

    def measure_time_span_ms(self) -> int:
        """Return the time from the oldest sample to the newest."""
        timestamps_ms = set(map(_get_timestamp_ms, self.decode_series()))
        return max(timestamps_ms) - min(timestamps_ms)


def _get_timestamp_ms(series: Series) -> int:
    message = (
        Sample.FromString(series.samples[0]) if series.samples else Histogram.FromString(series.histograms[0])
    )
    return int(message.timestamp)


def _iter_classic_series(all_series: Iterable[Series]) -> Iterator[Series]:
    for series in all_series:
        if not series.histograms:
            yield series
            continue
        histogram = Histogram.FromString(series.histograms[0])
        for sample in convert_native_to_classic(histogram, series.exemplars):
            labels = dict(series.labels)
            if sample.label:
                labels.update([sample.label])
            labels[NAME_LABEL] += sample.suffix
            encoded_sample = Sample(value=sample.value, timestamp=histogram.timestamp).SerializeToString()
            yield Series(sorted(labels.items()), [encoded_sample], (), sample.exemplars, series.metadata)
