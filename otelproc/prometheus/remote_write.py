"""Distributes samples to remote write requests.

Prometheus rejects a whole request for one invalid sample. Therefore a request contains each series once and
covers a limited time span, and out-of-order samples are sent in separate requests.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from otelproc.otlp.encoder import MAX_CONCURRENT_REQUESTS, Payload
from otelproc.prometheus.points import ExpandedSample
from otelproc.prometheus.queued_request import QueuedWriteRequest
from otelproc.prometheus.series_tracker import (
    SeriesNames,
    SeriesTracker,
    TrackedSeries,
    merge_series,
    split_into_groups,
)
from otelproc.prometheus.translator import PointCountRecorder, SampleBatch, SeriesTable
from otelproc.prometheus.write_protocols import Series, SeriesColumns, WriteProtocol
from otelproc.prometheus.write_template import WriteTemplate, WriteTemplateBuilder
from otelproc.runtime.arrays import BoolArray, FloatArray
from otelproc.runtime.units import NS_PER_MILLISECOND

_MAX_TIME_SPAN_MS = 50 * 60 * 1000
_MAX_CONCURRENT_SPAN_MS = 5 * 60 * 1000
"""Concurrent requests are close in time, so that none makes another too old, and no series was evicted."""
_MAX_AHEAD_MS = 30_000
_MAX_REQUESTS_PER_INPUT = 50
_MAX_FIELD_HEADER_BYTES = 64
"""An allowance for the header of an exemplar or a histogram, and for the symbols of an exemplar."""
_HISTOGRAM_PREFIX = b"\x08\x00\x30\x00"
"""`count_int` and `zero_count_int` are members of oneofs, so they must be present even if they are 0."""


class _Samples(NamedTuple):
    """Some or all of the samples of a SampleBatch."""

    template: WriteTemplate
    time_ms: int
    values: FloatArray
    extended_samples: Mapping[int, ExpandedSample]

    def select_series(self, is_selected: BoolArray, builder: WriteTemplateBuilder) -> _Samples:
        new_indices = is_selected.cumsum() - 1
        extended_samples = {
            int(new_indices[index]): sample
            for index, sample in self.extended_samples.items()
            if is_selected[index]
        }
        template = builder.select_series(self.template, is_selected)
        return _Samples(template, self.time_ms, self.values[is_selected], extended_samples)

    def get_max_size_bytes(self) -> int:
        size_bytes = self.template.max_size_bytes
        for sample in self.extended_samples.values():
            for message in filter(None, (sample.histogram, *sample.exemplars)):
                size_bytes += message.ByteSize() + _MAX_FIELD_HEADER_BYTES
        return size_bytes


def _concatenate_samples(all_samples: Sequence[_Samples]) -> SeriesColumns | None:
    if not all_samples:
        return None
    templates, timestamps_ms, values, _ = zip(*all_samples, strict=True)
    labels = list(map(WriteTemplate.decompress_labels, templates))
    return SeriesColumns(
        list(chain.from_iterable([leading for leading, _ in labels])),
        list(chain.from_iterable([template.shape.runs for template in templates])),
        list(chain.from_iterable([trailing for _, trailing in labels])),
        np.concatenate([template.shape.label_sizes for template in templates]),
        np.array(timestamps_ms).repeat(list(map(len, values))),
        np.concatenate(values),
    )


def _extend_series(series: Series, sample: ExpandedSample) -> Series:
    """Add the exemplars of `sample`. Its native histogram, if it has one, replaces the plain sample."""
    if sample.histogram:
        series = series._replace(
            samples=(), histograms=[_HISTOGRAM_PREFIX + sample.histogram.SerializeToString()]
        )
    return series._replace(exemplars=sample.exemplars)


@dataclass(slots=True)
class _RequestExtent:
    oldest_ms: int
    newest_ms: int
    first_sequence_number: int


class _OpenRequest:
    """A request to which series are still being appended."""

    def __init__(self, protocol: WriteProtocol, max_bytes: int, *, is_out_of_order: bool) -> None:
        self._protocol = protocol
        self._template_builder = WriteTemplateBuilder(protocol)
        self._max_bytes = max_bytes
        self._is_out_of_order = is_out_of_order
        self._plain_samples: list[_Samples] = []
        self._extended_series: list[Series] = []
        self._size_bytes = 0
        self._extent = _RequestExtent(0, 0, 0)
        self._previous_sequence_number = -1
        """The highest sequence number among the previous samples of the request's series."""
        self._previous_extents = deque([self._extent], MAX_CONCURRENT_REQUESTS)
        """One more than can be in flight, because a stale marker can be one request after its successor."""

    @property
    def first_sequence_number(self) -> int:
        """The request contains the sample batches with this sequence number or a higher one."""
        return self._extent.first_sequence_number

    def append(
        self, samples: _Samples, sequence_number: int, previous_sequence_number: int, payloads: list[Payload]
    ) -> None:
        """Append `samples`, and add to `payloads` the requests that reach the size or time span limit."""
        series_count = len(samples.values)
        if not series_count:
            return
        size_bytes = samples.get_max_size_bytes()
        if size_bytes > self._max_bytes and series_count > 1:
            is_first_half = np.arange(series_count) < series_count // 2
            for is_selected in (is_first_half, ~is_first_half):
                half = samples.select_series(is_selected, self._template_builder)
                self.append(half, sequence_number, previous_sequence_number, payloads)
            return
        time_ms = samples.time_ms
        extent = self._extent
        is_within_span = (
            extent.newest_ms - _MAX_TIME_SPAN_MS <= time_ms <= extent.oldest_ms + _MAX_TIME_SPAN_MS
        )
        if self._size_bytes + size_bytes > self._max_bytes or not is_within_span:
            payloads += self.flush()
        if not self._size_bytes:
            extent = self._extent = _RequestExtent(time_ms, time_ms, sequence_number)
            self._previous_sequence_number = -1
        if time_ms < extent.oldest_ms:
            extent.oldest_ms = time_ms
        elif time_ms > extent.newest_ms:
            extent.newest_ms = time_ms
        if previous_sequence_number > self._previous_sequence_number:
            self._previous_sequence_number = previous_sequence_number
        self._size_bytes += size_bytes
        if samples.extended_samples:
            self._append_extended(samples)
        else:
            self._plain_samples.append(samples)

    def _append_extended(self, samples: _Samples) -> None:
        is_extended = np.zeros(len(samples.values), np.bool_)
        is_extended[list(samples.extended_samples)] = True
        if not is_extended.all():
            self._plain_samples.append(samples.select_series(~is_extended, self._template_builder))
        extended = samples.select_series(is_extended, self._template_builder)
        plain_series = self._protocol.decode_request(
            self._protocol.encode_request(_concatenate_samples([extended]), ())
        )
        self._extended_series += (
            _extend_series(series, extended.extended_samples[index])
            for index, series in enumerate(plain_series)
        )

    def _is_independent(self) -> bool:
        """Return whether the backend may store this request before the preceding ones."""
        extents = (*self._previous_extents, self._extent)
        first_sequence_number = extents[0].first_sequence_number
        sample_span_ms = max(extent.newest_ms for extent in extents) - min(
            extent.oldest_ms for extent in extents
        )
        arrival_span_ms = (self._extent.first_sequence_number - first_sequence_number) // 1000
        return (
            self._previous_sequence_number < first_sequence_number
            and max(sample_span_ms, arrival_span_ms) <= _MAX_CONCURRENT_SPAN_MS
        )

    def flush(self) -> Iterator[Payload]:
        if not self._size_bytes:
            return
        columns = _concatenate_samples(self._plain_samples)
        extended_series = self._extended_series
        self._plain_samples = []
        self._extended_series = []
        self._size_bytes = 0
        body = self._protocol.encode_request(columns, extended_series)
        request = QueuedWriteRequest.from_body(self._protocol, body, self._is_out_of_order)
        record = request.to_record(is_independent=self._is_independent())
        self._previous_extents.append(self._extent)
        yield Payload(record, len(extended_series) + (len(columns.values) if columns else 0))


def _build_mask(table: SeriesTable[WriteTemplate], series: SeriesNames) -> BoolArray:
    """Return whether each series of `table` is in `series`."""
    identities = table.list_identities()
    return np.array(
        [
            name in series.get(identities[run.label_set_index], ())
            for run in table.shape.runs
            for name in run.iter_series_names()
        ],
        np.bool_,
    )


def _iter_label_keys(template: WriteTemplate) -> Iterator[tuple[object, ...]]:
    """Yield a key for each series. Two keys are equal if the series have the same labels."""
    labels = template.decompress_labels()
    runs = zip(labels.leading, template.shape.runs, labels.trailing, strict=True)
    return ((leading, label, trailing) for leading, run, trailing in runs for label in run.labels)


class RemoteWriteEncoder:
    def __init__(
        self,
        protocol: WriteProtocol,
        series_tracker: SeriesTracker,
        max_bytes: int,
        recorder: PointCountRecorder,
    ) -> None:
        self._series_tracker = series_tracker
        self._recorder = recorder
        self._template_builder = WriteTemplateBuilder(protocol)
        self._request = _OpenRequest(protocol, max_bytes, is_out_of_order=False)
        self._out_of_order_request = _OpenRequest(protocol, max_bytes, is_out_of_order=True)
        self._out_of_order_series: SeriesNames = {}
        """The series in `_out_of_order_request`."""
        self._first_future_times_ms: LRUCache[bytes, int] = LRUCache(200_000)
        """For each label set whose samples are currently in the future, the timestamp of the first one."""
        self._has_future_series = False
        self._last_live_samples: Sequence[SampleBatch[WriteTemplate]] = ()
        """The samples of the last batch that had no superseded series. Its stale markers follow it."""
        self._split_arrival_ns = 0
        self._split_count = 0
        self._sequence_number = 0
        """Identifies the latest sample batch. See GROUP_TIMES_DTYPE."""
        self._previous_sequence_number = -1
        """No sample batch after this one, and before the latest, has a series of the latest."""

    def add_samples(
        self, sample_batches: Sequence[SampleBatch[WriteTemplate]], arrival_ns: int
    ) -> list[Payload]:
        """Append the samples of one batch to the open requests, and return the requests that become
        complete."""
        payloads: list[Payload] = []
        if sample_batches and not sample_batches[0].table.is_superseded:
            self._last_live_samples = sample_batches
        for sample_batch in sample_batches:
            self._sequence_number = max(self._sequence_number + 1, arrival_ns // 1000)
            table = sample_batch.table
            samples = _Samples(
                table.template, sample_batch.time_ms, sample_batch.values, sample_batch.extended_samples
            )
            if table.is_superseded:
                # The request with their successors already waits for the last samples of superseded series.
                self._previous_sequence_number = -1
                is_excluded = self._find_live_series(sample_batch)
            else:
                is_excluded = self._check_order(sample_batch, samples, arrival_ns, payloads)
            if is_excluded is not None:
                samples = samples.select_series(~is_excluded, self._template_builder)
            self._request.append(samples, self._sequence_number, self._previous_sequence_number, payloads)
        return payloads

    def _record_drops(
        self, sample_batch: SampleBatch[WriteTemplate], is_dropped: BoolArray, reason: str
    ) -> None:
        if dropped_count := int(is_dropped.sum()):
            self._recorder.record_dropped_points(dropped_count, reason, sample_batch.series_set)

    def _find_live_series(self, markers: SampleBatch[WriteTemplate]) -> BoolArray | None:
        """Return the superseded series that equal their successors, because optional labels were dropped."""
        live_templates = [
            samples.table.template
            for samples in self._last_live_samples
            if samples.time_ms == markers.time_ms
        ]
        template = markers.table.template
        trailing_labels = set(template.decompress_labels().trailing)
        if all(trailing_labels.isdisjoint(live.decompress_labels().trailing) for live in live_templates):
            return None
        live_keys = set(chain.from_iterable(map(_iter_label_keys, live_templates)))
        is_live = np.array([key in live_keys for key in _iter_label_keys(template)], np.bool_)
        self._record_drops(markers, is_live, "not_newer")
        return is_live

    def _check_order(
        self,
        sample_batch: SampleBatch[WriteTemplate],
        samples: _Samples,
        arrival_ns: int,
        payloads: list[Payload],
    ) -> BoolArray | None:
        """Handle the series that must not join the open request, and return their mask if there are any."""
        time_ms = samples.time_ms
        tracked_series = samples.template.tracked_series
        outliers: SeriesNames = {}
        out_of_order: SeriesNames = {}
        duplicates: SeriesNames = {}
        is_in_future = time_ms - arrival_ns // NS_PER_MILLISECOND > _MAX_AHEAD_MS
        if is_in_future or self._has_future_series:
            outliers, tracked_series = self._separate_outliers(tracked_series, time_ms, is_in_future)
        previous_sequence_number = -1
        is_complete = True
        for series in tracked_series:
            result = self._series_tracker.record_samples(series, time_ms, self._sequence_number)
            previous_sequence_number = max(previous_sequence_number, result.previous_sequence_number)
            is_complete &= result.is_complete
            if result.out_of_order or result.duplicates:
                merge_series(out_of_order, result.out_of_order)
                merge_series(duplicates, result.duplicates)
        if previous_sequence_number >= self._request.first_sequence_number and self._try_acquire_split(
            arrival_ns
        ):
            payloads += self._request.flush()
        self._previous_sequence_number = previous_sequence_number if is_complete else self._sequence_number
        if not (outliers or out_of_order or duplicates):
            return None
        is_outlier, is_out_of_order, is_duplicate = (
            _build_mask(sample_batch.table, series) if series else np.zeros(len(samples.values), np.bool_)
            for series in (outliers, out_of_order, duplicates)
        )
        self._record_drops(sample_batch, is_outlier, "in_future")
        self._record_drops(sample_batch, is_duplicate, "not_newer")
        if out_of_order:
            late_samples = samples.select_series(is_out_of_order, self._template_builder)
            self._add_out_of_order(late_samples, out_of_order, arrival_ns, payloads)
        return is_outlier | is_out_of_order | is_duplicate

    def _try_acquire_split(self, arrival_ns: int) -> bool:
        """Return True if the input that arrived at `arrival_ns` may start another request.

        Without this limit, an input with thousands of samples of one series would need thousands of requests.
        """
        if arrival_ns != self._split_arrival_ns:
            self._split_arrival_ns = arrival_ns
            self._split_count = 0
        self._split_count += 1
        return self._split_count <= _MAX_REQUESTS_PER_INPUT

    def _separate_outliers(
        self, tracked_series: Sequence[TrackedSeries], time_ms: int, is_in_future: bool
    ) -> tuple[SeriesNames, Sequence[TrackedSeries]]:
        """Return the series whose sample is in the future while their previous one was not, and the others.

        They are dropped, because a backend that stored one would reject all samples with earlier timestamps.
        """
        series: SeriesNames = {}
        for entry in tracked_series:
            merge_series(series, entry.to_dict())
        outliers = {}
        for identity in list(series):
            if not is_in_future:
                self._first_future_times_ms.pop(identity, None)
            elif self._first_future_times_ms.setdefault(identity, time_ms) >= time_ms:
                outliers[identity] = series.pop(identity)
        self._has_future_series = bool(self._first_future_times_ms)
        return outliers, split_into_groups(
            list(series), list(series.values())
        ) if outliers else tracked_series

    def _add_out_of_order(
        self, samples: _Samples, series: SeriesNames, arrival_ns: int, payloads: list[Payload]
    ) -> None:
        open_series = self._out_of_order_series
        is_repeated = any(
            not names.isdisjoint(open_series.get(identity, ())) for identity, names in series.items()
        )
        if is_repeated and self._try_acquire_split(arrival_ns):
            open_series.clear()
            payloads += self._out_of_order_request.flush()
        merge_series(open_series, series)
        self._out_of_order_request.append(samples, self._sequence_number, self._sequence_number, payloads)

    def flush(self) -> Iterator[Payload]:
        self._out_of_order_series.clear()
        yield from self._request.flush()
        yield from self._out_of_order_request.flush()
