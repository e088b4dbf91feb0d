"""The conversion of one target's scrapes to OTLP requests."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import chain, compress, count

from otelproc.component import Payload
from otelproc.otlp.metrics_builder import MetricsBuilder, build_scraped_metric
from otelproc.pdata.protobuf import MalformedError
from otelproc.prometheus import exposition

from .config import ScrapeConfig
from .discovery import DiscoveredTarget
from .series_selection import SelectedSeries, SeriesSelection, SeriesSelector
from .target_labels import TargetSettings

_REPORT_METRICS = [
    build_scraped_metric(name, "gauge")
    for name in (
        "up",
        "scrape_duration_seconds",
        "scrape_samples_scraped",
        "scrape_samples_post_metric_relabeling",
        "scrape_series_added",
    )
]
"""The series that Prometheus adds to every scrape."""
_CUMULATIVE_FAMILY_TYPES = ("counter", "histogram", "summary")
_LARGE_SERIES_COUNT = 10_000
_MAX_HELP_LENGTH = 1000
_MAX_TIMESTAMP_MS = 9e12
"""A later timestamp would be close to overflowing a signed 64-bit count of nanoseconds."""

type _JobAndInstance = tuple[str, str]


def _get_metric_type(series: exposition.ParsedSeries) -> str:
    family_type = series.family.type
    if family_type in _CUMULATIVE_FAMILY_TYPES:
        return "gauge" if series.name.endswith("_created") or "quantile" in series.labels else "counter"
    return "unknown" if family_type in ("unknown", "untyped") else "gauge"


def _get_identity(labels: Mapping[str, str]) -> _JobAndInstance:
    return labels.get("job", ""), labels.get("instance", "")


class RejectedScrapeError(MalformedError):
    """A valid scrape exceeds a limit, or its relabeling gives an invalid series."""


class ScrapeTarget:
    def __init__(
        self,
        config: ScrapeConfig,
        discovered: DiscoveredTarget,
        settings: TargetSettings,
        external_labels: Mapping[str, str],
    ) -> None:
        self._config = config
        self.discovered = discovered
        self.settings = settings
        self.key = (settings, *discovered.resource_attributes.values())
        """Targets with the same key are scraped once."""
        self.parse_errors: list[str] = []
        """The errors of the lines that the last scrape skipped."""
        self._external_labels = external_labels
        self._identity = _get_identity({**external_labels, **dict(settings.labels)})
        self._builders: dict[_JobAndInstance, tuple[MetricsBuilder, Sequence[int]]] = {}
        """For each resource, its builder and the line indices of its series in the scrape. Only
        `honor_labels` and metric relabeling produce more than one resource."""
        self._series_fingerprint: int | None = None
        """A hash of the last scrape without its values. While it is unchanged, labels are neither reparsed
        nor relabeled."""
        self._selection = SeriesSelection()
        """The counts and the error for `_series_fingerprint`, without the series."""

    @property
    def is_large(self) -> bool:
        return self._selection.scraped_count > _LARGE_SERIES_COUNT

    def _build_attributes(self, labels: Mapping[str, str]) -> dict[str, str]:
        attributes = {**self._external_labels, **labels}
        attributes.pop("job", None)
        attributes.pop("instance", None)
        return attributes

    def _create_builder(self, identity: _JobAndInstance) -> MetricsBuilder:
        job, instance = identity
        resource_attributes = {
            "service.name": job,
            "service.instance.id": instance,
            **dict(self.settings.resource_attributes),
            **self.discovered.resource_attributes,
        }
        return MetricsBuilder(
            resource_attributes, tracks_timestamped_series=self._config.track_timestamps_staleness
        )

    def _set_series(self, selected_series: Sequence[SelectedSeries]) -> int:
        """Assign `selected_series` to builders, and return how many of them are new.

        A resource with no series remains, to emit stale markers.
        """
        series_by_identity: dict[_JobAndInstance, list[SelectedSeries]] = {
            identity: [] for identity in (self._identity, *self._builders)
        }
        default_job, default_instance = _get_identity(self._external_labels)
        for series in selected_series:
            identity = (
                series.labels.get("job", default_job),
                series.labels.get("instance", default_instance),
            )
            series_by_identity.setdefault(identity, []).append(series)
        # The first set of the target's own resource also adds the report series.
        added_count = 0 if self._identity in self._builders else -len(_REPORT_METRICS)
        report_attributes = self._build_attributes(dict(self.settings.labels))
        for identity, resource_series in series_by_identity.items():
            if identity in self._builders:
                builder, _ = self._builders[identity]
            else:
                builder = self._create_builder(identity)
            metrics_and_labels = (
                (
                    build_scraped_metric(
                        name,
                        _get_metric_type(source),
                        source.family.help[:_MAX_HELP_LENGTH],
                        source.family.unit,
                    ),
                    self._build_attributes(labels),
                )
                for source, name, labels in resource_series
            )
            report_metrics = _REPORT_METRICS if identity == self._identity else []
            report_series = ((metric, report_attributes) for metric in report_metrics)
            added_count += builder.set_series(chain(metrics_and_labels, report_series))
            line_indices = array("I", [series.source.line_index for series in resource_series])
            self._builders[identity] = (builder, line_indices)
        return added_count

    def _build_payload(
        self,
        time_ns: int,
        report_values: Sequence[float],
        value_texts: Sequence[str] = (),
        timestamps_ns: Sequence[int] = (),
    ) -> Payload:
        """`value_texts` and `timestamps_ns` are indexed by line. A timestamp of 0 stands for `time_ns`."""
        payloads = []
        for identity, (builder, line_indices) in list(self._builders.items()):
            resource_report_values = report_values if identity == self._identity else ()
            values = [float(value_texts[line_index]) for line_index in line_indices]
            values += resource_report_values
            resource_timestamps_ns = []
            if timestamps_ns:
                resource_timestamps_ns = [timestamps_ns[line_index] for line_index in line_indices]
                resource_timestamps_ns += [0] * len(resource_report_values)
            payloads.append(builder.encode_values(time_ns, values, resource_timestamps_ns))
            if not values:
                del self._builders[identity]
        body = b"".join([payload.body for payload in payloads])
        return Payload(body, sum(payload.point_count for payload in payloads))

    def _is_openmetrics(self, content_type: str) -> bool:
        if content_type.startswith(("text/plain", "application/openmetrics-text")):
            return content_type.startswith("application")
        return self._config.fallback_scrape_protocol.startswith("OpenMetrics")

    def _update_series(
        self, lines: exposition.TokenizedScrape, is_openmetrics: bool, timestamped_lines: frozenset[int]
    ) -> int:
        """Return the number of new series."""
        parse_result = exposition.parse_series(lines, is_openmetrics)
        self.discovered.validate_series(parse_result.series)
        selection = SeriesSelector(self._config, dict(self.settings.labels)).select_series(
            parse_result.series, timestamped_lines
        )
        self.parse_errors = [*parse_result.errors, *selection.duplicate_errors]
        self._selection = selection._replace(series=(), duplicate_errors=())
        return self._set_series(selection.series)

    def parse_scrape(self, body: bytes, content_type: str, time_ns: int, duration_seconds: float) -> Payload:
        """Convert a scrape to an OTLP request. Raise MalformedError if all of `body` is unusable."""
        is_openmetrics = self._is_openmetrics(content_type)
        lines = exposition.tokenize_scrape(body.decode("utf-8-sig", "replace"), is_openmetrics)
        timestamped_lines = frozenset(
            compress(count(), lines.timestamps if self._config.honor_timestamps else ())
        )
        fingerprint = hash((is_openmetrics, lines.series_texts, lines.non_sample_lines, timestamped_lines))
        added_count = 0
        if fingerprint != self._series_fingerprint:
            added_count = self._update_series(lines, is_openmetrics, timestamped_lines)
            self._series_fingerprint = fingerprint
        selection = self._selection
        if selection.error:
            raise RejectedScrapeError(selection.error)
        timestamps_ns = []
        if timestamped_lines:
            # OpenMetrics timestamps are in seconds, and those of the text format are in milliseconds.
            ms_per_unit = 1000 if is_openmetrics else 1
            timestamps_ms = (float(text or 0) * ms_per_unit for text in lines.timestamps)
            timestamps_ns = [
                round(timestamp_ms) * 1_000_000 if 0 < timestamp_ms < _MAX_TIMESTAMP_MS else 0
                for timestamp_ms in timestamps_ms
            ]
        report_values = [1, duration_seconds, selection.scraped_count, selection.kept_count, added_count]
        return self._build_payload(time_ns, report_values, lines.values, timestamps_ns)

    def build_failure_payload(self, time_ns: int, duration_seconds: float, error: Exception) -> Payload:
        """Return `up` with the value 0, and stale markers for the scraped series."""
        self.parse_errors = []
        # A rejection remains cached, so that the same series set is not relabeled for each scrape.
        if not isinstance(error, RejectedScrapeError):
            self._series_fingerprint = None
            self._selection = SeriesSelection()
            self._set_series(())
        selection = self._selection
        return self._build_payload(
            time_ns, [0, duration_seconds, selection.scraped_count, selection.kept_count, 0]
        )

    def build_removal_payload(self, time_ns: int) -> Payload:
        """Return stale markers for all series of this target, including `up`."""
        for identity, (builder, _) in self._builders.items():
            builder.set_series(())
            self._builders[identity] = (builder, ())
        return self._build_payload(time_ns, ())
