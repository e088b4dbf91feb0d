"""Downscales exponential histograms, and converts them to Prometheus's native and classic histograms."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from otelproc.prometheus.remote_write_messages import Histogram

MIN_SCALE = -4
MAX_SCALE = 8
_CLASSIC_SCALE = 2
"""Four buckets per power of two. A fixed scale keeps the `le` labels stable."""
_MAX_COUNT = 2**63 - 1


def merge_bucket_counts(buckets: Any, scale_reduction: int) -> Counter[int]:
    """Return the counts of the OTLP `buckets` by index, with the scale lowered by `scale_reduction`."""
    counts_by_index: Counter[int] = Counter()
    for index, count in enumerate(buckets.bucket_counts, buckets.offset):
        if count:
            counts_by_index[index >> scale_reduction] += count
    return counts_by_index


def _write_spans(counts_by_index: Mapping[int, int], spans: Any, deltas: Any) -> None:
    next_index = 0
    previous_count = 0
    for otlp_index, count in sorted(counts_by_index.items()):
        # Prometheus indexes a bucket by its upper bound, and OTLP by its lower bound.
        index = otlp_index + 1
        if not spans or index != next_index:
            spans.add(offset=index - next_index)
        spans[-1].length += 1
        clamped_count = min(count, _MAX_COUNT)
        deltas.append(clamped_count - previous_count)
        next_index = index + 1
        previous_count = clamped_count


def build_native_histogram(point: Any) -> Any:
    """Convert an exponential histogram `point`. Raise ValueError if Prometheus cannot represent it."""
    if point.scale < MIN_SCALE:
        raise ValueError(f"scale must be at least {MIN_SCALE}, got {point.scale}")
    schema = min(point.scale, MAX_SCALE)
    histogram = Histogram(
        count_int=point.count,
        sum=point.sum,
        schema=schema,
        zero_threshold=point.zero_threshold or 1e-128,
        zero_count_int=point.zero_count,
        timestamp=point.time_unix_nano // 1_000_000,
    )
    scale_reduction = point.scale - schema
    positive_counts = merge_bucket_counts(point.positive, scale_reduction)
    negative_counts = merge_bucket_counts(point.negative, scale_reduction)
    _write_spans(positive_counts, histogram.positive_spans, histogram.positive_deltas)
    _write_spans(negative_counts, histogram.negative_spans, histogram.negative_deltas)
    return histogram


def _read_spans(spans: Any, deltas: Any, scale_reduction: int) -> Counter[int]:
    """Return the counts by OTLP index, with the scale lowered by `scale_reduction`."""
    counts_by_index: Counter[int] = Counter()
    counts = accumulate(deltas)
    index = -1
    for span in spans:
        index += span.offset
        for _ in range(span.length):
            counts_by_index[index >> scale_reduction] += next(counts)
            index += 1
    return counts_by_index


def iter_classic_buckets(histogram: Any) -> Iterator[tuple[float, int]]:
    """Yield (upper bound, cumulative count) for the finite buckets of a native `histogram`, ascending."""
    scale = min(histogram.schema, _CLASSIC_SCALE)
    scale_reduction = histogram.schema - scale

    def compute_bound(index: int) -> float:
        return math.exp2(min(index * math.exp2(-scale), 1023))

    negative_counts = _read_spans(histogram.negative_spans, histogram.negative_deltas, scale_reduction)
    positive_counts = _read_spans(histogram.positive_spans, histogram.positive_deltas, scale_reduction)
    counts_by_bound: Counter[float] = Counter({0.0: histogram.zero_count_int})
    for index, count in negative_counts.items():
        counts_by_bound[-compute_bound(index)] += count
    for index, count in positive_counts.items():
        counts_by_bound[compute_bound(index + 1)] += count
    bounds = sorted(counts_by_bound)
    return zip(bounds, accumulate(counts_by_bound[bound] for bound in bounds), strict=True)
