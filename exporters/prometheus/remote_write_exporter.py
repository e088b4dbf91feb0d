"""The exporter for Prometheus remote write 1.0 and 2.0."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
from pydantic import Field

from otelproc.component import (
    Batch,
    ClientConfig,
    Context,
    HttpClient,
    Payload,
    PermanentError,
    QueueConfig,
    QueuedExporter,
    RetryableError,
    SplittableError,
    Url,
    post_request,
    raise_for_status,
)
from otelproc.component.http_export import SAMPLE_TOO_OLD_PATTERN
from otelproc.prometheus import remote_write
from otelproc.prometheus.queued_request import INDEPENDENT_PREFIX, QueuedWriteRequest
from otelproc.prometheus.series_tracker import GROUP_TIMES_DTYPE, SeriesGroup, SeriesTracker
from otelproc.prometheus.translator import PrometheusTranslator, TranslationConfig
from otelproc.prometheus.write_protocols import PROTOCOLS_BY_VERSION
from otelproc.prometheus.write_template import WriteTemplateBuilder
from otelproc.storage.map_names import MapName
from otelproc.transport.http_client import HttpResponse

from .translation import TranslationState

_HEADERS = {"content-encoding": "snappy", "user-agent": "otelproc"}
_VERSIONS_BY_MESSAGE = {"prometheus.WriteRequest": 1, "io.prometheus.write.v2.Request": 2}
_WRITTEN_COUNT_HEADERS = [f"X-Prometheus-Remote-Write-{kind}-Written" for kind in ("Samples", "Histograms")]
_PROTOCOL_HINT = "the backend does not support remote write 2.0; remove `protobuf_message`"
_RETRYABLE_STATUSES = frozenset((429, *range(500, 600)))
_OUT_OF_ORDER_PATTERN = re.compile(r"out[ -]of[ -]order")
_SAME_AGE_SPAN_MS = 60_000
"""If one sample is too old and its request spans at most this time, all its samples count as too old."""
_NOT_FOUND_HINT = "check the URL, and start Prometheus with --web.enable-remote-write-receiver"


class RemoteWriteConfig(TranslationConfig, QueueConfig, ClientConfig):
    endpoint: Url
    """Requests are sent to this full URL, which usually ends in /api/v1/write."""
    protobuf_message: Literal["prometheus.WriteRequest", "io.prometheus.write.v2.Request"] = (
        "prometheus.WriteRequest"
    )
    """Selects remote write 1.0 or 2.0. Version 2.0 includes each metric's type and description, and needs a
    backend that supports it, such as Prometheus 3."""
    external_labels: dict[str, str] = Field(default_factory=dict)
    """These labels are added to every series that does not already have a label of the same name."""
    max_batch_size_bytes: int = Field(3_000_000, ge=1024, le=1 << 26)
    """A request contains at most this many bytes before compression."""
    max_labels: int = Field(30, ge=1)
    """If a series has more labels than this, including `__name__`, the labels `uuid`, `num_nodes`, `qos` and
    `job_name` are dropped in that order until it fits."""
    out_of_order: bool = False
    """This option has no effect. Out-of-order samples are always sent, in separate requests."""
    exponential_histograms: Literal["native", "classic"] = "native"
    """Exponential histograms are sent as this type of Prometheus histogram. `native` falls back to `classic`
    if Prometheus reports that native histograms are disabled."""


def _are_all_samples_too_old(request: QueuedWriteRequest, response: HttpResponse) -> bool:
    """Return True if `response` rejects a sample for its age, and all of `request` has that problem."""
    if request.is_out_of_order and _OUT_OF_ORDER_PATTERN.search(response.excerpt):
        return True
    if not SAMPLE_TOO_OLD_PATTERN.search(response.excerpt):
        return False
    return request.measure_time_span_ms() <= _SAME_AGE_SPAN_MS


def _parse_written_count(response: HttpResponse) -> int | None:
    """Return the number of samples and histograms that a 2.0 backend stored, or None if it does not say."""
    counts = [response.headers.get(name, "").strip() for name in _WRITTEN_COUNT_HEADERS]
    valid_counts = [int(count[:18]) for count in counts if count.isdecimal()]
    return sum(valid_counts) if valid_counts else None


class RemoteWriteExporter(QueuedExporter):
    Config = RemoteWriteConfig

    def __init__(self, config: RemoteWriteConfig, context: Context) -> None:
        self._context = context
        self._state = TranslationState(context, config.max_label_sets)
        self._protocol = PROTOCOLS_BY_VERSION[_VERSIONS_BY_MESSAGE[config.protobuf_message]]
        self._headers = {**_HEADERS, **self._protocol.headers}
        series_tracker = SeriesTracker(
            context.open_persistent_map(MapName.SERIES_GROUPS, int, SeriesGroup),
            context.open_persistent_table(MapName.SERIES_GROUP_TIMES, GROUP_TIMES_DTYPE),
            context.open_persistent_map(MapName.NAMES, int, frozenset[str]),
            config.max_label_sets,
        )
        # These records describe only the last ten minutes, and the backend repeats the check that they serve.
        context.open_persistent_map(MapName.SERIES_GROUPS_FORMAT_1, bytes, msgspec.Raw).clear()
        self._series_tracker = series_tracker
        context.telemetry.register_callback(
            "untracked_label_sets_total",
            lambda: [({"component": context.id}, series_tracker.untracked_count)],
        )
        self._translator = PrometheusTranslator(
            config,
            config.external_labels,
            WriteTemplateBuilder(self._protocol).build_template,
            self._state.delta_accumulator,
            self._state,
            config.max_labels,
        )
        self._translator.uses_native_histograms = config.exponential_histograms == "native"
        self._encoder = remote_write.RemoteWriteEncoder(
            self._protocol, series_tracker, config.max_batch_size_bytes, self._state
        )
        self._client = HttpClient(config.endpoint, config, uses_proxy_variables=True)

    async def stop(self) -> None:
        await self._client.close()

    def encode(self, batch: Batch, arrival_ns: int) -> Iterable[Payload]:
        return self._encoder.add_samples(self._translator.translate_batch(batch, arrival_ns), arrival_ns)

    def flush(self) -> Iterable[Payload]:
        return self._encoder.flush()

    def is_independent(self, payload: Payload) -> bool:
        return payload.body.startswith(INDEPENDENT_PREFIX)

    def split_payload(self, payload: Payload) -> Sequence[Payload]:
        return QueuedWriteRequest.from_record(payload.body).split_by_age()

    def run_timers(self, now_ns: int) -> None:
        if self._state.is_startup_over(now_ns):
            self._series_tracker.evict_idle(now_ns)
        if self._state.evict_idle_if_due(now_ns):
            self._series_tracker.evict_unused_names()

    async def send(self, payload: Payload) -> None:
        request = QueuedWriteRequest.from_record(payload.body).convert_to_protocol(self._protocol)
        response = await post_request(self._client, request.compressed_body, self._headers)
        if "native histograms are disabled" in response.excerpt:
            self._context.log.warning(
                "the backend has native histograms disabled; sending classic histograms"
            )
            self._translator.uses_native_histograms = False
            request = request.convert_to_classic_histograms()
            response = await post_request(self._client, request.compressed_body, self._headers)
        if self._protocol.version == 2:
            self._check_written_count(response, payload.point_count)
        hint = _NOT_FOUND_HINT if response.status == 404 else ""
        try:
            raise_for_status(self._client, response, _RETRYABLE_STATUSES, hint)
        except (SplittableError, PermanentError) as error:
            has_exact_count = isinstance(error, PermanentError) and error.is_count_exact
            if not has_exact_count and _are_all_samples_too_old(request, response):
                # Splitting is futile, because the backend would reject both halves.
                raise PermanentError(str(error)) from None
            raise

    def _check_written_count(self, response: HttpResponse, point_count: int) -> None:
        """Raise if the response to a 2.0 request shows that the protocol is unsupported, or a
        partial write."""
        written_count = _parse_written_count(response)
        message = f"{self._client.redacted_url} returned status {response.status}"
        # A 1.0 backend finds no field that it knows in the body, and reports success.
        if response.status == 415 or (200 <= response.status < 300 and written_count is None):
            raise RetryableError(f"{message}; {_PROTOCOL_HINT}")
        # Mimir returns 202 for the samples of a standby replica, which it discards by design.
        is_short_success = response.status in (200, 204) and (written_count or 0) < point_count
        if is_short_success or (response.status == 400 and written_count):
            detail = response.excerpt or f"it stored {written_count} of {point_count} samples"
            raise PermanentError(f"{message}; {detail}", max(0, point_count - (written_count or 0)))
