"""Expands one OTLP point into its Prometheus samples."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from otelproc.pdata.attributes import format_any_value, format_decimal
from otelproc.pdata.batch import NO_RECORDED_VALUE, DataType
from otelproc.prometheus import exponential, naming
from otelproc.prometheus.deltas import get_number_value
from otelproc.prometheus.remote_write_messages import Exemplar, Histogram

_MAX_EXEMPLAR_LABEL_CHARACTERS = 128
_format_decimal_cached = lru_cache(maxsize=4096)(format_decimal)


class ExpandedSample(NamedTuple):
    suffix: str
    """The suffix of the metric name, such as "_bucket"."""
    label: tuple[str, str] | None
    """The label `le` or `quantile`, with its value."""
    value: float
    exemplars: Sequence[Any] = ()
    histogram: Any = None
    """A native histogram, which is sent instead of `value`."""


def convert_exemplars(point: Any) -> list[Any]:
    converted_exemplars = []
    for exemplar in point.exemplars:
        trace_labels = {"trace_id": exemplar.trace_id[:16].hex(), "span_id": exemplar.span_id[:8].hex()}
        attributes = {pair.key: format_any_value(pair.value) for pair in exemplar.filtered_attributes}
        labels = naming.translate_attributes(attributes | trace_labels)
        if sum(len(name) + len(value) for name, value in labels.items()) > _MAX_EXEMPLAR_LABEL_CHARACTERS:
            labels = naming.translate_attributes(trace_labels)
        pairs = [{"name": name, "value": value} for name, value in sorted(labels.items())]
        time_ms = (exemplar.time_unix_nano or point.time_unix_nano) // 1_000_000
        converted_exemplars.append(
            Exemplar(labels=pairs, value=get_number_value(exemplar), timestamp=time_ms)
        )
    return converted_exemplars


def _build_classic_samples(
    buckets: Iterable[tuple[float, int]], count: int, value_sum: float | None, exemplars: Iterable[Any]
) -> list[ExpandedSample]:
    """`buckets` has (upper bound, cumulative count) pairs. If `value_sum` is None, `_sum` is omitted."""
    counts_by_bound = {**dict(buckets), math.inf: count}
    bounds = list(counts_by_bound)
    exemplars_by_bound: dict[float, list[Any]] = {}
    for exemplar in exemplars:
        bucket_index = min(bisect_left(bounds, exemplar.value), len(bounds) - 1)
        exemplars_by_bound.setdefault(bounds[bucket_index], []).append(exemplar)
    samples = [
        ExpandedSample(
            "_bucket", ("le", _format_decimal_cached(bound)), bucket_count, exemplars_by_bound.get(bound, ())
        )
        for bound, bucket_count in counts_by_bound.items()
    ]
    samples.append(ExpandedSample("_count", None, count))
    if value_sum is not None:
        samples.append(ExpandedSample("_sum", None, value_sum))
    return samples


def convert_native_to_classic(histogram: Any, exemplars: Iterable[Any]) -> list[ExpandedSample]:
    buckets = exponential.iter_classic_buckets(histogram)
    samples = _build_classic_samples(buckets, histogram.count_int, histogram.sum, exemplars)
    is_stale_marker = math.isnan(histogram.sum) and not histogram.count_int
    return _convert_to_stale_markers(samples) if is_stale_marker else samples


def _convert_to_stale_markers(samples: Iterable[ExpandedSample]) -> list[ExpandedSample]:
    markers = []
    for sample in samples:
        histogram = None
        if sample.histogram:
            histogram = Histogram(sum=NO_RECORDED_VALUE, timestamp=sample.histogram.timestamp)
        markers.append(ExpandedSample(sample.suffix, sample.label, NO_RECORDED_VALUE, (), histogram))
    return markers


def _expand_summary(point: Any) -> list[ExpandedSample]:
    samples = [
        ExpandedSample("", ("quantile", _format_decimal_cached(quantile.quantile)), quantile.value)
        for quantile in point.quantile_values
    ]
    samples.append(ExpandedSample("_count", None, point.count))
    samples.append(ExpandedSample("_sum", None, point.sum))
    return samples


def _expand_histogram(point: Any, has_recorded_value: bool) -> list[ExpandedSample]:
    bucket_counts = point.bucket_counts if has_recorded_value else [0] * len(point.explicit_bounds)
    buckets = zip(point.explicit_bounds, accumulate(bucket_counts), strict=False)
    value_sum = point.sum if point.HasField("sum") or not has_recorded_value else None
    return _build_classic_samples(buckets, point.count, value_sum, convert_exemplars(point))


def expand_point(
    data_type: DataType, point: Any, *, has_recorded_value: bool, use_native_histograms: bool
) -> list[ExpandedSample]:
    """Return the samples of `point`. Raise ValueError if Prometheus cannot represent it."""
    if data_type is DataType.SUMMARY:
        samples = _expand_summary(point)
    elif data_type is DataType.HISTOGRAM:
        samples = _expand_histogram(point, has_recorded_value)
    elif data_type.is_number:
        samples = [ExpandedSample("", None, get_number_value(point), convert_exemplars(point))]
    else:
        histogram = exponential.build_native_histogram(point)
        exemplars = convert_exemplars(point)
        if use_native_histograms:
            samples = [ExpandedSample("", None, point.count, exemplars, histogram)]
        else:
            samples = convert_native_to_classic(histogram, exemplars)
    return samples if has_recorded_value else _convert_to_stale_markers(samples)
