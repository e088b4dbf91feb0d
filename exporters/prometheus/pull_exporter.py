"""The `prometheus` exporter, which serves the latest value of every series on /metrics."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from aiohttp import web
from pydantic import Field

from otelproc.component import (
    NO_RECORDED_VALUE,
    Batch,
    CacheKey,
    Context,
    DirectExporter,
    Metric,
    PositiveDuration,
)
from otelproc.otlp import compression
from otelproc.pdata.batch import convert_to_list, is_no_recorded_value
from otelproc.prometheus import text_format
from otelproc.prometheus.table_shape import NAME_LABEL, TableShape, get_prometheus_type
from otelproc.prometheus.translator import (
    PrometheusTranslator,
    SampleBatch,
    TranslationConfig,
)
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.transport.address import Endpoint
from otelproc.transport.config import DataServerConfig
from otelproc.transport.http_server import HttpServer
from otelproc.transport.local_access import LocalAccessPolicy

from .translation import TranslationState

_FINAL_VALUE_RETENTION_SECONDS = 150
"""The final totals of a job run are served for this long: two scrapes at Prometheus's default interval."""
_EVICTION_INTERVAL_NS = 30 * NS_PER_SECOND


class PrometheusExporterConfig(TranslationConfig, DataServerConfig):
    endpoint: Endpoint = "localhost:9464"
    """The exporter serves /metrics on this address, written as HOST:PORT or unix:PATH."""
    const_labels: dict[str, str] = Field(default_factory=dict)
    """These labels are added to every series that does not already have a label of the same name."""
    metric_expiration: PositiveDuration = 300
    """A series is removed from /metrics if it receives no sample for this duration."""
    send_timestamps: bool = False
    """If true, serve each sample with its timestamp. Otherwise Prometheus uses the time of its scrape."""


type _RunLabels = Sequence[str]
"""The constant labels of each run of a table, as a label block without its opening brace."""


class _SeriesLine(NamedTuple):
    """The data of one line that does not depend on its label set."""

    series_index: int
    run_index: int
    label_set_index: int
    metric: Metric
    name: str
    varying_label: str
    """A label such as `le="1"`, or ""."""


class _CachedSamples(NamedTuple):
    samples: SampleBatch[_RunLabels]
    received_seconds: float
    """The value of the monotonic clock from which `metric_expiration` is measured."""


class _RenderedFamily(NamedTuple):
    header: str
    lines_by_series: dict[tuple[bytes, str, str], str]
    """The key is the identity digest, the name and the varying label. The line of a stale series is empty."""


_LINES_KEY = CacheKey[list[_SeriesLine]]()


def _format_run_labels(
    shape: TableShape, run_labels: Iterable[Mapping[str, str]], identities: Sequence[bytes]
) -> _RunLabels:
    return [
        text_format.format_labels(sorted(label for label in labels.items() if label[0] != NAME_LABEL))[1:]
        for labels in run_labels
    ]


def _get_lines(shape: TableShape) -> list[_SeriesLine]:
    """Return the lines in the order of their points, which keeps the lines of a histogram together."""
    lines = shape.cache.get(_LINES_KEY)
    if lines is None:
        lines = []
        for run_index, run in enumerate(shape.runs):
            for metric, value in zip(run.metrics, run.label_values, strict=True):
                label = f"{run.label_name}={text_format.quote_label_value(value)}" if run.metric_name else ""
                lines.append(
                    _SeriesLine(
                        len(lines), run_index, run.label_set_index, metric, run.metric_name or value, label
                    )
                )
        lines = shape.cache[_LINES_KEY] = [lines[index] for index in shape.value_indices.argsort().tolist()]
    return lines


def _iter_series_keys(samples: SampleBatch[_RunLabels]) -> Iterator[tuple[bytes, frozenset[str]]]:
    """Yield the identity digest and the series names of each label set that has series."""
    table = samples.table
    return (key for key in zip(table.list_identities(), table.shape.name_sets, strict=True) if key[1])


def _is_final_value_marker(samples: SampleBatch[_RunLabels]) -> bool:
    """Return True if `samples` has the stale markers of series whose final value must still be scraped."""
    runs = samples.table.shape.runs
    return bool(runs and runs[0].metrics[0].retains_final_value and is_no_recorded_value(samples.values)[0])


class PrometheusExporter(DirectExporter):
    Config = PrometheusExporterConfig

    def __init__(self, config: PrometheusExporterConfig, context: Context) -> None:
        self._config = config
        self._state = TranslationState(context, config.max_label_sets)
        self._translator = PrometheusTranslator(
            config, config.const_labels, _format_run_labels, self._state.delta_accumulator, self._state
        )
        self._latest_samples: dict[tuple[bytes, frozenset[str]], _CachedSamples] = {}
        """The key is the identity digest of a label set and the series names that arrived with it."""
        self._last_eviction_ns = 0
        self._render_lock = asyncio.Lock()
        self._server = HttpServer(
            config,
            {("GET", "/metrics"): self._handle_scrape},
            local_access=LocalAccessPolicy(config, context.resources.admins),
        )

    async def start(self) -> None:
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop()

    def export_batch(self, batch: Batch, arrival_ns: int) -> int:
        accepted_count = 0
        for samples in self._translator.translate_batch(batch, arrival_ns):
            if samples.table.is_superseded:
                # The successors of these series have the same keys, and have already replaced them.
                accepted_count += len(samples.values)
            elif _is_final_value_marker(samples):
                self._retain_final_values(samples)
                accepted_count += len(samples.values)
            else:
                accepted_count += self._store_samples(samples, batch)
        return accepted_count

    def _store_samples(self, samples: SampleBatch[_RunLabels], batch: Batch) -> int:
        """Store `samples`, which were translated from `batch`, and return the number accepted."""
        entry = _CachedSamples(samples, time.monotonic())
        accepted_count = 0
        for key in _iter_series_keys(samples):
            _, names = key
            previous_entry = self._latest_samples.get(key)
            if previous_entry is None and len(self._latest_samples) >= self._config.max_label_sets:
                self._state.record_dropped_points(len(names), "over_limit", batch.series_set)
            elif previous_entry and samples.time_ms < previous_entry.samples.time_ms:
                self._state.record_dropped_points(len(names), "not_newer", batch.series_set)
            else:
                self._latest_samples[key] = entry
                accepted_count += len(names)
        return accepted_count

    def _retain_final_values(self, markers: SampleBatch[_RunLabels]) -> None:
        """Backdate the series of `markers`, so that they expire within _FINAL_VALUE_RETENTION_SECONDS."""
        age_seconds = max(0, self._config.metric_expiration - _FINAL_VALUE_RETENTION_SECONDS)
        received_seconds = time.monotonic() - age_seconds
        for key in _iter_series_keys(markers):
            if entry := self._latest_samples.get(key):
                self._latest_samples[key] = _CachedSamples(entry.samples, received_seconds)

    def run_timers(self, now_ns: int) -> None:
        self._state.evict_idle_if_due(now_ns)
        if abs(now_ns - self._last_eviction_ns) > _EVICTION_INTERVAL_NS:
            self._last_eviction_ns = now_ns
            self._evict_expired_samples()

    def _evict_expired_samples(self) -> None:
        cutoff_seconds = time.monotonic() - self._config.metric_expiration
        self._latest_samples = {
            key: entry
            for key, entry in self._latest_samples.items()
            if entry.received_seconds > cutoff_seconds
        }

    def _render_samples(self, sample_batches: Iterable[SampleBatch[_RunLabels]]) -> bytes:
        families: dict[str, _RenderedFamily] = {}
        # Newer samples are rendered later, so they overwrite the lines of older ones.
        for samples in sorted(sample_batches, key=lambda samples: samples.time_ms):
            table = samples.table
            line_ending = f" {samples.time_ms}\n" if self._config.send_timestamps else "\n"
            identities = table.list_identities()
            values = convert_to_list(samples.values)
            for series_index, run_index, label_set_index, metric, name, varying_label in _get_lines(
                table.shape
            ):
                family_name = self._translator.get_metric_name(metric)
                family = families.get(family_name)
                if family is None:
                    prometheus_type = get_prometheus_type(metric)
                    header = text_format.format_family_header(
                        family_name, prometheus_type, metric.description
                    )
                    family = _RenderedFamily(header, {})
                    families[family_name] = family
                line = ""
                if (value := values[series_index]) is not NO_RECORDED_VALUE:
                    labels = table.template[run_index]
                    if varying_label:
                        labels = f"{varying_label},{labels}" if labels else varying_label + "}"
                    label_block = labels and "{" + labels
                    line = f"{name}{label_block} {text_format.format_number(value)}{line_ending}"
                family.lines_by_series[identities[label_set_index], name, varying_label] = line
        sections = []
        for family in families.values():
            if sample_text := "".join(family.lines_by_series.values()):
                sections.append(family.header + sample_text)
        return "".join(sections).encode()

    async def _handle_scrape(self, request: web.BaseRequest) -> web.Response:
        encoding = "gzip" if "gzip" in request.headers.get("Accept-Encoding", "") else "identity"
        async with self._render_lock:
            self._evict_expired_samples()
            # All label sets of a sample batch refer to that batch, which must be rendered only once.
            distinct_batches = {
                (entry.samples.table, entry.samples.time_ms): entry.samples
                for entry in self._latest_samples.values()
            }
            body = await asyncio.to_thread(
                lambda: compression.compress_body(self._render_samples(distinct_batches.values()), encoding)
            )
        headers = {"Content-Type": text_format.CONTENT_TYPE, "Content-Encoding": encoding}
        return web.Response(body=body, headers=headers)
