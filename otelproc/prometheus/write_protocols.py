"""The encodings of remote write 1.0 and 2.0.

The series of a run differ in one label. All bytes between two occurrences of that label are constant, except
for a sample and a length, so one join encodes the run. Those fields have fixed sizes, and are written
afterwards for the whole request.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import batched, chain
from operator import add
from typing import Any, ClassVar, NamedTuple

import numpy as np

from otelproc.pdata.batch import Metric
from otelproc.pdata.protobuf import encode_delimited, encode_varint
from otelproc.prometheus import remote_write_messages as messages
from otelproc.prometheus.table_shape import get_prometheus_type
from otelproc.runtime.arrays import FloatArray, IndexArray, join_and_scatter

_LENGTH_BYTES = 4
_TIMESTAMP_BYTES = 6
"""The size of a varint with any millisecond timestamp from 1971 to 2109."""
_BLANK_LENGTH = bytes(_LENGTH_BYTES)
_VALUE_TAG = 0x09
_BLANK_SAMPLE = b"\x12\x10\x10" + bytes(_TIMESTAMP_BYTES) + bytes([_VALUE_TAG]) + bytes(8)
"""A Sample field: its tag and length, then `timestamp` and `value`."""
_SERIES_HEADER_BYTES = 1 + _LENGTH_BYTES
_REFERENCE_BYTES = 3
_METADATA_DTYPE = np.dtype("V12")
_METADATA_TYPES = {"counter": 1, "gauge": 2, "histogram": 3, "summary": 5}
_MAX_HELP_CHARACTERS = 1000

type EncodedLabels = Any
"""The labels on one side of a run's varying label, in the form that a protocol has chosen."""


class EncodedRun(NamedTuple):
    """The data of a run that does not depend on its label set."""

    labels: tuple[bytes, ...]
    """The varying label of each series, from `encode_label`."""
    metrics: tuple[Metric, ...]


class SeriesColumns(NamedTuple):
    """The series of a request.

    The first three fields have one element for each run, the others per series.
    """

    leading_labels: Sequence[EncodedLabels]
    runs: Sequence[EncodedRun]
    trailing_labels: Sequence[EncodedLabels]
    label_sizes: IndexArray
    """The size of the varying label."""
    timestamps_ms: IndexArray
    values: FloatArray


class Series(NamedTuple):
    """One series in a form that is common to both protocols. Samples and histograms are encoded messages."""

    labels: Sequence[tuple[str, str]]
    samples: Sequence[bytes]
    histograms: Sequence[bytes]
    exemplars: Sequence[Any]
    metadata: tuple[int, str, str] | None = None
    """The type, description and unit. Only version 2.0 has them."""


@lru_cache(maxsize=8192)
def encode_label(label: tuple[str, str]) -> bytes:
    """Return the (name, value) pair `label` as a Label field of remote write 1.0."""
    name, value = label
    return encode_delimited(1, encode_delimited(1, name.encode()) + encode_delimited(2, value.encode()))


def _encode_padded_varints(numbers: IndexArray, byte_count: int) -> IndexArray:
    """Return each of `numbers` as the little-endian bits of a varint with exactly `byte_count` bytes."""
    varints = np.full(len(numbers), int.from_bytes(b"\x80" * (byte_count - 1), "little"))
    for index in range(byte_count):
        varints |= (numbers & (0x7F << 7 * index)) << index
    return varints


def _encode_lengths(lengths: IndexArray) -> IndexArray:
    return _encode_padded_varints(lengths, _LENGTH_BYTES).astype("<u4")


def _encode_fields(field_number: int, payloads: Iterable[bytes]) -> bytes:
    return b"".join([encode_delimited(field_number, payload) for payload in payloads])


class _JoinedRuns(NamedTuple):
    fragments: list[bytes]
    series_offsets: IndexArray
    series_sizes: IndexArray

    @classmethod
    def from_fragments(
        cls,
        heads: Sequence[bytes],
        labels: Sequence[Sequence[bytes]],
        tails: Sequence[bytes],
        label_sizes: IndexArray,
    ) -> _JoinedRuns:
        """A series is the head of its run, its element of the run's `labels`, and the tail of its run."""
        separators = list(map(add, tails, heads, strict=True))
        fragments = separators * 3
        fragments[0::3] = heads
        fragments[1::3] = map(bytes.join, separators, labels, strict=True)
        fragments[2::3] = tails
        separator_sizes = np.fromiter(map(len, separators), np.intp, len(separators))
        sizes = separator_sizes.repeat(list(map(len, labels))) + label_sizes
        return cls(fragments, sizes.cumsum() - sizes, sizes)

    def list_variable_fields(self, columns: SeriesColumns) -> list[tuple[IndexArray, Any]]:
        """Return the offsets and values of each series' length, and of the sample with which it ends."""
        ends = self.series_offsets + self.series_sizes
        # A timestamp is written as 8 bytes. Those after the varint are a tag and the first byte of the value.
        timestamps = _encode_padded_varints(columns.timestamps_ms, _TIMESTAMP_BYTES)
        timestamps |= _VALUE_TAG << 8 * _TIMESTAMP_BYTES
        return [
            (self.series_offsets + 1, _encode_lengths(self.series_sizes - _SERIES_HEADER_BYTES)),
            (ends - (_TIMESTAMP_BYTES + 9), timestamps),
            (ends - 8, columns.values),
        ]


class WriteProtocol:
    version: ClassVar[int]
    headers: ClassVar[Mapping[str, str]]

    def prepare_labels(
        self, leading_labels: Sequence[bytes], trailing_labels: Sequence[bytes]
    ) -> tuple[EncodedLabels, EncodedLabels]:
        """Convert results of `encode_label` to the form that `encode_request` needs."""
        raise NotImplementedError

    def get_max_label_bytes(self, labels: EncodedLabels) -> int:
        """Return the most that a result of `prepare_labels` can add to a request for each series."""
        raise NotImplementedError

    def get_max_overhead_bytes(self, metric: Metric) -> int:
        """Return the most that a series of `metric` can add beyond its labels."""
        raise NotImplementedError

    def encode_request(self, columns: SeriesColumns | None, other_series: Sequence[Series]) -> bytes:
        """Return an uncompressed request with the series of `columns`, followed by `other_series`."""
        raise NotImplementedError

    def decode_request(self, body: bytes) -> list[Series]:
        raise NotImplementedError


class WriteProtocol1(WriteProtocol):
    version = 1
    headers: ClassVar = {
        "content-type": "application/x-protobuf",
        "x-prometheus-remote-write-version": "0.1.0",
    }

    def prepare_labels(
        self, leading_labels: Sequence[bytes], trailing_labels: Sequence[bytes]
    ) -> tuple[bytes, bytes]:
        return b"".join([b"\x0a", _BLANK_LENGTH, *leading_labels]), b"".join(
            [*trailing_labels, _BLANK_SAMPLE]
        )

    def get_max_label_bytes(self, labels: bytes) -> int:
        return len(labels)

    def get_max_overhead_bytes(self, metric: Metric) -> int:
        return 0

    def encode_request(self, columns: SeriesColumns | None, other_series: Sequence[Series]) -> bytes:
        other_fields = _encode_fields(1, map(self._encode_series, other_series))
        if columns is None:
            return other_fields
        labels = [run.labels for run in columns.runs]
        runs = _JoinedRuns.from_fragments(
            columns.leading_labels, labels, columns.trailing_labels, columns.label_sizes
        )
        return join_and_scatter([*runs.fragments, other_fields], runs.list_variable_fields(columns))

    def _encode_series(self, series: Series) -> bytes:
        message = messages.TimeSeries(
            samples=series.samples, exemplars=series.exemplars, histograms=series.histograms
        )
        return b"".join([*map(encode_label, series.labels), message.SerializeToString()])

    def decode_request(self, body: bytes) -> list[Series]:
        return [
            Series(
                _convert_to_pairs(series.labels), series.samples[:], series.histograms[:], series.exemplars[:]
            )
            for series in messages.WriteRequest.FromString(body).timeseries
        ]


def _convert_to_pairs(labels: Iterable[Any]) -> list[tuple[str, str]]:
    return [(label.name, label.value) for label in labels]


@lru_cache(maxsize=8192)
def _decode_label(encoded_label: bytes) -> tuple[str, str]:
    return _convert_to_pairs(messages.TimeSeries.FromString(encoded_label).labels)[0]


class _SymbolTable(dict[bytes, bytes]):
    """The symbols of one request. It maps a result of `encode_label` to the two varints that refer to it."""

    def __init__(self) -> None:
        self.indices = {"": 0}

    def get_index(self, symbol: str) -> int:
        return self.indices.setdefault(symbol, len(self.indices))

    def __missing__(self, encoded_label: bytes) -> bytes:
        name, value = _decode_label(encoded_label)
        references = self[encoded_label] = encode_varint(self.get_index(name)) + encode_varint(
            self.get_index(value)
        )
        return references

    def encode_references(self, encoded_labels: Iterable[bytes]) -> bytes:
        return b"".join(map(self.__getitem__, encoded_labels))

    def encode_metadata(self, metric: Metric) -> bytes:
        """Return a Metadata field of a fixed size, with `type`, `help_ref` and `unit_ref`."""
        indices = [self.get_index(text[:_MAX_HELP_CHARACTERS]) for text in (metric.description, metric.unit)]
        # Metadata is encoded first, so its symbols have indices that fit _REFERENCE_BYTES.
        help_reference, unit_reference = (
            bytes([index & 0x7F | 0x80, index >> 7 & 0x7F | 0x80, index >> 14]) for index in indices
        )
        metric_type = _METADATA_TYPES[get_prometheus_type(metric)]
        return encode_delimited(5, b"\x08%c\x18%b\x20%b" % (metric_type, help_reference, unit_reference))


class WriteProtocol2(WriteProtocol):
    version = 2
    headers: ClassVar = {
        "content-type": "application/x-protobuf;proto=io.prometheus.write.v2.Request",
        "x-prometheus-remote-write-version": "2.0.0",
    }
    _BLANK_HEAD = b"\x2a" + _BLANK_LENGTH + bytes(_METADATA_DTYPE.itemsize) + b"\x0a" + _BLANK_LENGTH
    """The header of a TimeSeries field, its `metadata`, and the header of its `labels_refs`."""

    def prepare_labels(
        self, leading_labels: Sequence[bytes], trailing_labels: Sequence[bytes]
    ) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        return tuple(leading_labels), tuple(trailing_labels)

    def get_max_label_bytes(self, labels: tuple[bytes, ...]) -> int:
        # The two symbols of a label are smaller than its 1.0 field.
        return sum(map(len, labels)) + 2 * _REFERENCE_BYTES * len(labels)

    def get_max_overhead_bytes(self, metric: Metric) -> int:
        texts = (metric.description[:_MAX_HELP_CHARACTERS], metric.unit[:_MAX_HELP_CHARACTERS])
        metadata_bytes = len(_encode_fields(4, [text.encode() for text in ("", *texts)]))
        return len(self._BLANK_HEAD) + 2 * _REFERENCE_BYTES + len(_BLANK_SAMPLE) + metadata_bytes

    def encode_request(self, columns: SeriesColumns | None, other_series: Sequence[Series]) -> bytes:
        symbols = _SymbolTable()
        series_fields = b"" if columns is None else self._encode_columns(columns, symbols)
        other_fields = _encode_fields(5, [self._encode_series(series, symbols) for series in other_series])
        return b"".join(
            [messages.Request2(symbols=symbols.indices).SerializeToString(), series_fields, other_fields]
        )

    def _encode_columns(self, columns: SeriesColumns, symbols: _SymbolTable) -> bytes:
        distinct_runs = dict.fromkeys(columns.runs)
        metadata = {
            metric: symbols.encode_metadata(metric)
            for metric in dict.fromkeys(chain.from_iterable(run.metrics for run in distinct_runs))
        }
        references_by_run = {run: list(map(symbols.__getitem__, run.labels)) for run in distinct_runs}
        sizes_by_run = {run: bytes(map(len, references)) for run, references in references_by_run.items()}
        metadata_by_run = {run: b"".join(map(metadata.__getitem__, run.metrics)) for run in distinct_runs}
        runs = _JoinedRuns.from_fragments(
            [self._BLANK_HEAD + symbols.encode_references(labels) for labels in columns.leading_labels],
            list(map(references_by_run.__getitem__, columns.runs)),
            [symbols.encode_references(labels) + _BLANK_SAMPLE for labels in columns.trailing_labels],
            np.frombuffer(b"".join(map(sizes_by_run.__getitem__, columns.runs)), np.uint8),
        )
        head_bytes = len(self._BLANK_HEAD)
        reference_lengths = _encode_lengths(runs.series_sizes - (head_bytes + len(_BLANK_SAMPLE)))
        metadata_fields = np.frombuffer(
            b"".join(map(metadata_by_run.__getitem__, columns.runs)), _METADATA_DTYPE
        )
        variable_fields = [
            *runs.list_variable_fields(columns),
            (runs.series_offsets + _SERIES_HEADER_BYTES, metadata_fields),
            (runs.series_offsets + (head_bytes - _LENGTH_BYTES), reference_lengths),
        ]
        return join_and_scatter(runs.fragments, variable_fields)

    def _encode_series(self, series: Series, symbols: _SymbolTable) -> bytes:
        def list_references(labels: Iterable[tuple[str, str]]) -> list[int]:
            return list(map(symbols.get_index, chain.from_iterable(labels)))

        exemplars = [
            {
                "labels_refs": list_references(_convert_to_pairs(exemplar.labels)),
                "value": exemplar.value,
                "timestamp": exemplar.timestamp,
            }
            for exemplar in series.exemplars
        ]
        message = messages.TimeSeries2(
            labels_refs=list_references(series.labels),
            samples=series.samples,
            histograms=series.histograms,
            exemplars=exemplars,
        )
        if series.metadata:
            metric_type, description, unit = series.metadata
            message.metadata.type = metric_type
            message.metadata.help_ref = symbols.get_index(description)
            message.metadata.unit_ref = symbols.get_index(unit)
        return bytes(message.SerializeToString())

    def decode_request(self, body: bytes) -> list[Series]:
        request = messages.Request2.FromString(body)
        symbols = request.symbols[:]

        def resolve_labels(message: Any) -> list[tuple[str, str]]:
            return [
                (symbols[name], symbols[value])
                for name, value in batched(message.labels_refs, 2, strict=True)
            ]

        def convert_exemplar(exemplar: Any) -> Any:
            labels = [{"name": name, "value": value} for name, value in resolve_labels(exemplar)]
            return messages.Exemplar(labels=labels, value=exemplar.value, timestamp=exemplar.timestamp)

        return [
            Series(
                resolve_labels(series),
                series.samples[:],
                series.histograms[:],
                list(map(convert_exemplar, series.exemplars)),
                (series.metadata.type, symbols[series.metadata.help_ref], symbols[series.metadata.unit_ref]),
            )
            for series in request.timeseries
        ]


PROTOCOLS_BY_VERSION: Mapping[int, WriteProtocol] = {1: WriteProtocol1(), 2: WriteProtocol2()}
