"""Loop markers, by which a pipeline recognizes its own OTLP output if a Collector sends it back.

A metric carries the marker in its metadata, which is not part of a series' identity. As a resource attribute
it would become a label of `target_info`. Logs and spans have no metadata, so their resource carries it.
"""

from collections.abc import Collection, Sequence

from opentelemetry.proto.metrics.v1.metrics_pb2 import ResourceMetrics

from otelproc.pdata.attributes import encode_attributes
from otelproc.pdata.batch import Batch, Metric, Resource, SeriesSet
from otelproc.pdata.cache import CacheKey

LOOP_MARKER_PREFIX = "otelproc.exporter."
METRIC_METADATA_FIELD = 12
_MARKED_RESOURCE_KEY = CacheKey[tuple[str, bytes]]()
"""The latest marker and result of `mark_resource`."""


def mark_metric(metric: Metric, marker: str) -> bytes:
    """Return `metric.header` with `marker` as a metadata key, or unchanged if `marker` is empty."""
    if not marker:
        return metric.header
    return metric.header + encode_attributes([(marker, "1")], METRIC_METADATA_FIELD)


def mark_resource(resource: Resource, marker: str) -> bytes:
    """Return `resource.encoded` with `marker` as an attribute key. The encoding is equal for all signals."""
    cached_marker, encoded = resource.cache.get(_MARKED_RESOURCE_KEY) or (None, b"")
    if cached_marker != marker:
        message = ResourceMetrics.FromString(resource.encoded)
        message.resource.attributes.add(key=marker).value.string_value = "1"
        encoded = message.SerializeToString()
        resource.cache[_MARKED_RESOURCE_KEY] = (marker, encoded)
    return encoded


class LoopFilter:
    def __init__(self, markers: Collection[str]) -> None:
        self._markers = [marker.encode() for marker in markers]
        self._unmarked_rows_key = CacheKey[Sequence[int]]()

    def _is_marked(self, encoded: bytes) -> bool:
        return any(marker in encoded for marker in self._markers)

    def _find_unmarked_rows(self, series_set: SeriesSet) -> Sequence[int]:
        if self._is_marked(series_set.resource.encoded):
            return []
        marked_metrics = {metric for metric in set(series_set.metrics) if self._is_marked(metric.header)}
        if not marked_metrics:
            return range(len(series_set.metrics))
        return [row for row, metric in enumerate(series_set.metrics) if metric not in marked_metrics]

    def remove_marked(self, batch: Batch) -> Batch:
        """Return the points of `batch` that have none of the markers. The result can be empty."""
        if not self._markers:
            return batch
        rows = batch.series_set.cache.get(self._unmarked_rows_key)
        if rows is None:
            rows = self._find_unmarked_rows(batch.series_set)
            batch.series_set.cache[self._unmarked_rows_key] = rows
        return batch if len(rows) == len(batch) else batch.select_rows(rows)
