"""Builds OTLP requests from scraped values, with a stale marker for each series that disappears."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from opentelemetry.proto.metrics.v1 import metrics_pb2

from otelproc.otlp.encoder import OtlpEncoder, Payload
from otelproc.otlp.loops import METRIC_METADATA_FIELD
from otelproc.pdata.attributes import encode_attributes
from otelproc.pdata.batch import (
    CUMULATIVE_MONOTONIC_HEADER,
    NO_RECORDED_VALUE,
    SELF_SCOPE,
    AttributeSet,
    Batch,
    DataType,
    Metric,
    Resource,
    SeriesSet,
)

_UNLIMITED_BYTES = 1 << 40


class ScrapedSample(NamedTuple):
    name: str
    labels: Mapping[str, str]
    value: float
    is_counter: bool = False


@lru_cache(maxsize=8192)
def build_scraped_metric(name: str, prometheus_type: str, description: str = "", unit: str = "") -> Metric:
    """Return a sum if `prometheus_type` is "counter", and a gauge if it is "gauge" or "unknown"."""
    header = metrics_pb2.Metric(name=name, description=description, unit=unit).SerializeToString()
    header += encode_attributes([("prometheus.type", prometheus_type)], METRIC_METADATA_FIELD)
    if prometheus_type == "counter":
        return Metric(name, DataType.SUM, SELF_SCOPE, header, CUMULATIVE_MONOTONIC_HEADER)
    return Metric(name, DataType.GAUGE, SELF_SCOPE, header)


class MetricsBuilder:
    """Encodes the scrapes of one target, and tracks its series from one scrape to the next."""

    def __init__(
        self, resource_attributes: Mapping[str, str], *, tracks_timestamped_series: bool = False
    ) -> None:
        self._tracks_timestamped_series = tracks_timestamped_series
        self._resource = Resource.from_attributes(resource_attributes)
        self._series_set = SeriesSet(self._resource, (), ())
        self._live_series_set = self._series_set
        """The series of the previous scrape that need a stale marker if they disappear."""
        self._sample_keys: list[tuple[str, Mapping[str, str], bool]] = []

    def set_series(self, series: Iterable[tuple[Metric, Mapping[str, str]]]) -> int:
        """Set the metric and the labels of each value in subsequent calls of `encode_values`.

        Return the number of series that were not in the previous set.
        """
        attribute_sets_by_pairs: dict[tuple[tuple[str, str], ...], AttributeSet] = {}
        metrics = []
        attribute_sets = []
        for metric, labels in series:
            pairs = tuple(sorted(labels.items()))
            attribute_set = attribute_sets_by_pairs.get(pairs)
            if attribute_set is None:
                attribute_set = AttributeSet.from_pairs(pairs)
                attribute_sets_by_pairs[pairs] = attribute_set
            metrics.append(metric)
            attribute_sets.append(attribute_set)
        previous_identities = _list_identities(self._series_set)
        self._series_set = SeriesSet(self._resource, tuple(metrics), tuple(attribute_sets))
        return len(set(_list_identities(self._series_set)).difference(previous_identities))

    def encode_samples(self, time_ns: int, samples: Iterable[ScrapedSample]) -> Payload:
        sorted_samples = sorted(samples, key=lambda sample: sample.name)
        sample_keys = [(sample.name, sample.labels, sample.is_counter) for sample in sorted_samples]
        if sample_keys != self._sample_keys:
            self._sample_keys = sample_keys
            self.set_series(
                (build_scraped_metric(name, "counter" if is_counter else "gauge"), labels)
                for name, labels, is_counter in sample_keys
            )
        return self.encode_values(time_ns, [sample.value for sample in sorted_samples])

    def encode_values(
        self, time_ns: int, values: Sequence[float], explicit_timestamps_ns: Sequence[int] = ()
    ) -> Payload:
        """Encode one scrape at `time_ns`.

        A nonzero item of `explicit_timestamps_ns` overrides `time_ns` for its series, and that series gets
        no stale marker when it disappears, unless `tracks_timestamped_series` is set.
        """
        series_set = self._series_set
        previous_series_set = self._live_series_set
        self._live_series_set = series_set
        batches = [Batch.from_values(series_set, time_ns, values)] if values else []
        if explicit_timestamps_ns:
            timestamps_ns = [explicit_ns or time_ns for explicit_ns in explicit_timestamps_ns]
            batches = [
                Batch.from_values(batch.series_set, timestamp_ns, batch.values)
                for timestamp_ns, batch in batches[0].split_by_key(timestamps_ns)
            ]
        if explicit_timestamps_ns and not self._tracks_timestamped_series:
            live_rows = [row for row, explicit_ns in enumerate(explicit_timestamps_ns) if not explicit_ns]
            self._live_series_set = series_set.select_rows(live_rows)
        if previous_series_set is not series_set:
            batches += _build_stale_markers(previous_series_set, series_set, time_ns)
        encoder = OtlpEncoder(_UNLIMITED_BYTES)
        payloads = [payload for batch in batches for payload in encoder.add_batch(batch)]
        payloads += encoder.flush()
        return payloads[0] if payloads else Payload(b"", 0)


def _build_stale_markers(previous: SeriesSet, current: SeriesSet, time_ns: int) -> list[Batch]:
    """Return stale markers for the series of `previous` that are not in `current`."""
    current_identities = set(_list_identities(current))
    ended_rows = [
        row for row, identity in enumerate(_list_identities(previous)) if identity not in current_identities
    ]
    if not ended_rows:
        return []
    return [
        Batch.from_values(previous.select_rows(ended_rows), time_ns, [NO_RECORDED_VALUE] * len(ended_rows))
    ]


def _list_identities(series_set: SeriesSet) -> list[tuple[str, bytes]]:
    return [
        (metric.name, attribute_set.encoded)
        for metric, attribute_set in zip(series_set.metrics, series_set.attribute_sets, strict=True)
    ]
