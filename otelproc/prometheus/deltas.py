"""Converts delta points to cumulative points, because Prometheus stores only cumulative values."""

from collections.abc import MutableMapping
from operator import add
from typing import Any

from otelproc.pdata.batch import DataType
from otelproc.prometheus.exponential import merge_bucket_counts
from otelproc.runtime.units import NS_PER_SECOND

_IDLE_TIMEOUT_NS = 24 * 3600 * NS_PER_SECOND
_MAX_BUCKETS = 320


def get_number_value(point: Any) -> float:
    return point.as_int if point.HasField("as_int") else point.as_double  # type: ignore[no-any-return]


def _add_exponential_buckets(point: Any, total: Any) -> None:
    """Add the buckets of `total` to `point`, at the highest scale at which each sign fits _MAX_BUCKETS."""
    scale = min(point.scale, total.scale)
    bucket_pairs = ((point.positive, total.positive), (point.negative, total.negative))
    while True:
        counts_by_sign = [
            merge_bucket_counts(point_buckets, point.scale - scale)
            + merge_bucket_counts(total_buckets, total.scale - scale)
            for point_buckets, total_buckets in bucket_pairs
        ]
        if all(max(counts, default=0) - min(counts, default=0) < _MAX_BUCKETS for counts in counts_by_sign):
            break
        scale -= 1
    point.scale = scale
    point.zero_count += total.zero_count
    for buckets, counts in zip((point.positive, point.negative), counts_by_sign, strict=True):
        buckets.offset = min(counts, default=0)
        indices = range(buckets.offset, max(counts, default=-1) + 1)
        buckets.bucket_counts[:] = [counts[index] for index in indices]


def _add_total(data_type: DataType, point: Any, total: Any) -> None:
    """Add `total` to `point` in place."""
    if data_type is DataType.SUM:
        point.as_double = get_number_value(point) + get_number_value(total)
        return
    if data_type is DataType.EXPONENTIAL_HISTOGRAM:
        _add_exponential_buckets(point, total)
    else:
        has_same_bounds = point.explicit_bounds[:] == total.explicit_bounds[:]
        if not has_same_bounds or len(point.bucket_counts) != len(total.bucket_counts):
            return  # Different bounds start a new total, which Prometheus interprets as a counter reset.
        point.bucket_counts[:] = list(map(add, point.bucket_counts, total.bucket_counts, strict=True))
    point.count += total.count
    if point.HasField("sum"):
        point.sum += total.sum


def _has_valid_bucket_count(point: Any) -> bool:
    """Return True if a histogram point has one more bucket than bounds, or has neither."""
    if not point.explicit_bounds and not point.bucket_counts:
        return True
    return len(point.bucket_counts) == len(point.explicit_bounds) + 1


class DeltaAccumulator:
    def __init__(self, totals: MutableMapping[bytes, tuple[int, bytes]], max_series: int) -> None:
        """`totals` maps each series to the timestamp and the encoding of its cumulative point."""
        self._totals = totals
        self._max_series = max_series

    def accumulate_point(self, series_key: bytes, data_type: DataType, point: Any) -> str | None:
        """Make `point` cumulative in place and return None, or return the reason to drop it."""
        if data_type is DataType.HISTOGRAM and not _has_valid_bucket_count(point):
            return "untranslatable"
        series_key += bytes([data_type.data_field])
        if previous_total := self._totals.get(series_key):
            previous_time_ns, encoded_total = previous_total
            if point.time_unix_nano <= previous_time_ns:
                return "not_newer"  # The point may be a retry, which must not be counted twice.
            _add_total(data_type, point, data_type.point_class.FromString(encoded_total))
        elif len(self._totals) >= self._max_series:
            return "over_limit"
        self._totals[series_key] = (point.time_unix_nano, point.SerializeToString())
        return None

    def evict_idle(self, now_ns: int) -> None:
        cutoff_ns = now_ns - _IDLE_TIMEOUT_NS
        idle_keys = [key for key, (time_ns, _) in self._totals.items() if time_ns < cutoff_ns]
        for key in idle_keys:
            del self._totals[key]
