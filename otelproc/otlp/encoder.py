"""Encodes batches as OTLP requests: it concatenates constant fragments, and then writes the words."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from otelproc.otlp.packed_request import PackedRequest, unpack_record
from otelproc.otlp.signals import BatchDecoder
from otelproc.otlp.template import EncodingTemplate, get_template
from otelproc.pdata.batch import Batch
from otelproc.runtime.arrays import WordArray

MAX_CONCURRENT_REQUESTS = 4
"""The number of requests that one exporter can have in flight."""


class Payload(NamedTuple):
    """One encoded request."""

    body: bytes
    point_count: int


type _PreparedBatch = tuple[EncodingTemplate, WordArray]


def _prepare_batch(batch: Batch, loop_marker: str = "") -> _PreparedBatch:
    body_format, words = batch.get_bodies()
    return get_template(batch.series_set, body_format, loop_marker), words


def _encode_request(batches: Sequence[_PreparedBatch], *, is_packed: bool = False) -> Payload:
    templates, words = zip(*batches, strict=True)
    request = PackedRequest.from_templates(templates, words)
    point_count = sum(len(template.body_format.templates) for template in templates)
    return Payload(request.to_record() if is_packed else request.to_request(), point_count)


def _split_batch(batch: Batch) -> tuple[Batch, Batch]:
    middle = len(batch) // 2
    return batch.select_rows(range(middle)), batch.select_rows(range(middle, len(batch)))


class OtlpEncoder:
    """Combines batches into requests of at most `max_bytes`. Only a single-point request can be larger."""

    def __init__(self, max_bytes: int, loop_marker: str = "", *, is_packed: bool = False) -> None:
        """If `is_packed` is true, each body must be passed to `unpack_record`."""
        self._is_packed = is_packed
        self._max_bytes = max_bytes
        self._loop_marker = loop_marker
        self._batches: list[_PreparedBatch] = []
        self._size_bytes = 0

    def add_batch(self, batch: Batch) -> Iterator[Payload]:
        """Append `batch` to the open request, and yield the requests that become full."""
        prepared_batch = _prepare_batch(batch, self._loop_marker)
        size_bytes = prepared_batch[0].size_bytes
        if size_bytes > self._max_bytes and len(batch) > 1:
            for half in _split_batch(batch):
                yield from self.add_batch(half)
            return
        if self._size_bytes + size_bytes > self._max_bytes:
            yield from self.flush()
        self._batches.append(prepared_batch)
        self._size_bytes += size_bytes

    def flush(self) -> Iterator[Payload]:
        batches = self._batches
        self._batches = []
        self._size_bytes = 0
        if batches:
            yield _encode_request(batches, is_packed=self._is_packed)


def _select_by_temporality(batches: Sequence[Batch], *, is_delta: bool) -> list[Batch]:
    selected_batches = []
    for batch in batches:
        rows = [row for row, metric in enumerate(batch.series_set.metrics) if metric.is_delta == is_delta]
        if rows:
            selected_batches.append(batch.select_rows(rows))
    return selected_batches


def has_only_deltas(payload: Payload, decoder: BatchDecoder) -> bool:
    return all(
        metric.is_delta
        for batch in decoder.decode(unpack_record(payload.body))
        for metric in batch.series_set.metrics
    )


def split_payload(payload: Payload, decoder: BatchDecoder) -> list[Payload]:
    """Split `payload`, which must have at least two points, into two requests.

    Delta points are separated from the others first, because some backends reject all deltas.
    """
    batches = list(decoder.decode(unpack_record(payload.body)))
    halves = [_select_by_temporality(batches, is_delta=is_delta) for is_delta in (False, True)]
    if not all(halves):
        if len(batches) == 1:
            batches = list(_split_batch(batches[0]))
        middle = len(batches) // 2
        halves = [batches[:middle], batches[middle:]]
    return [_encode_request(list(map(_prepare_batch, half))) for half in halves]
