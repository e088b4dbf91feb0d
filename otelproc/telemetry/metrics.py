"""The service's own metrics: plain numbers, which the OpenTelemetry SDK observes when they are scraped."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.resources import Resource
from prometheus_client import CollectorRegistry, generate_latest

type MetricCallback = Callable[[], Iterable[tuple[Mapping[str, str], float]]]

SELF_METRIC_DESCRIPTIONS = {
    "accepted_points_total": "Points acknowledged to senders, counted once for each pipeline they enter.",
    "recovered_points_total": "Points found in a queue at start-up, or put back by `otelproc resend`.",
    "added_points_total": "Points that otelproc made: its own series, stale markers, histogram buckets.",
    "sent_points_total": "Points that a backend took.",
    "dropped_points_total": "Points that were not delivered, by reason.",
    "refused_points": "Points in the refused requests that are kept for `otelproc resend`.",
    "deleted_refused_points_total": "Points in refused requests that were deleted for lack of space.",
    "queued_points": "Points waiting in a queue.",
    "queue_bytes": "Bytes that a queue holds.",
    "queue_capacity_bytes": "Bytes at which a queue is full.",
    "queue_age_seconds": "How long the oldest record in a queue has waited.",
    "damaged_files_total": "Times that damage was found in a queue or in the state database.",
    "refused_requests_total": "Requests that a receiver refused, by reason.",
    "internal_errors_total": (
        "Exceptions in processors and exporters. The input points are forwarded if possible."
    ),
    "failed_sends_total": "Attempts to send that failed.",
    "failed_checkpoints_total": "Checkpoints that could not be written.",
    "untracked_label_sets_total": "Label sets beyond max_label_sets, sent without the order check.",
    "skipped_lines_total": "Lines of scrapes that could not be read.",
    "left_out_readings_total": "Values that were left out of derived series, by reason.",
    "gpu_points_total": "GPU points by gpu_state, and by reason where that is unknown.",
    "attribution_coverage_ratio": "The share of GPU points in the last minute or two whose state was known.",
    "slurm_polls_total": "Polls of Slurm, by result.",
    "slurm_unreadable_jobs_total": "Job records that were skipped.",
    "ledger_age_seconds": "Time since the last good poll began.",
    "slurm_token_expiry_timestamp_seconds": "When the slurmrestd token expires.",
}
"""Each is served with the prefix `otelproc_`."""


class Telemetry:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        reader = PrometheusMetricReader(
            disable_target_info=True, scope_info_enabled=False, registry=self._registry
        )
        provider = MeterProvider([reader], Resource.get_empty(), shutdown_on_exit=False)
        self._meter = provider.get_meter("otelproc")
        self._sources: dict[str, list[MetricCallback]] = {}
        self._counters: dict[str, Counter[tuple[tuple[str, str], ...]]] = {}

    def register_callback(self, name: str, readings: MetricCallback, description: str = "") -> None:
        """Call `readings` at each scrape. A name that ends in `_total` is a counter."""
        if name not in self._sources:
            sources = self._sources[name] = []

            def observations(_: CallbackOptions) -> Iterator[Observation]:
                return (Observation(value, labels) for source in sources for labels, value in source())

            description = description or SELF_METRIC_DESCRIPTIONS.get(name, "")
            if name.endswith("_total"):
                self._meter.create_observable_counter(f"otelproc_{name}", [observations], "", description)
            else:
                self._meter.create_observable_gauge(f"otelproc_{name}", [observations], "", description)
        self._sources[name].append(readings)

    def increment_counter(self, name: str, amount: int = 1, **labels: str) -> None:
        if name not in self._counters:
            counter = self._counters[name] = Counter()
            self.register_callback(name, lambda: [(dict(key), value) for key, value in counter.items()])
        self._counters[name][tuple(labels.items())] += amount

    def render_metrics(self) -> str:
        return generate_latest(self._registry).decode()
