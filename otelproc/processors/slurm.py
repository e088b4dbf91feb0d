"""Add to each point the Slurm job to which its GPU was allocated at the point's timestamp."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from otelproc.attribution.allocation_metrics import AllocationMetricsBuilder, NodeEmissionState
from otelproc.attribution.attributor import JobAttributor
from otelproc.attribution.classifier import SeriesClassifier
from otelproc.attribution.mapping.node_mapping import IndexMismatch
from otelproc.attribution.node_resolver import NodeResolver
from otelproc.component import Batch, Context, Processor
from otelproc.extensions.cluster_config import SlurmConfig
from otelproc.extensions.cluster_state import ClusterState
from otelproc.extensions.gpu_status import GpuStatusExtension
from otelproc.gpu.extractors import build_metric_matcher
from otelproc.gpu.quantities import METRIC_MAPPINGS
from otelproc.otlp.signals import SIGNALS
from otelproc.pdata.batch import TimedBatch
from otelproc.reports.model import ReportHandler
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.storage.map_names import MapName

_COVERAGE_WINDOW_NS = 60 * NS_PER_SECOND


class _PointCounts(NamedTuple):
    """The cumulative numbers of GPU points at `time_ns`."""

    time_ns: int
    total_count: int
    unknown_count: int


class SlurmProcessor(Processor):
    Config = SlurmConfig
    signals = SIGNALS

    def __init__(
        self, config: SlurmConfig, context: Context, cluster: ClusterState, gpu_status: GpuStatusExtension
    ) -> None:
        self._context = context
        self._cluster = cluster
        self._gpu_status = gpu_status
        self._status_cache = gpu_status.status_cache
        self._is_metrics_pipeline = context.signal == "metrics"
        allocation_index = cluster.poller.allocation_index
        node_registry = cluster.poller.node_registry
        node_resolver = NodeResolver(
            node_registry, config.node_from, config.node, lambda: cluster.poller.source.local_node
        )
        cluster.mapper.import_mismatches(
            context.open_persistent_map(MapName.INDEX_MISMATCHES_FORMAT_1, str, IndexMismatch)
        )
        classifier = SeriesClassifier(
            node_resolver,
            cluster.exporter_profiles,
            config.attributes,
            cluster.declared_metrics,
            self._status_cache.record_unrecognized_metric,
        )
        self._attributor = JobAttributor(
            allocation_index,
            node_registry,
            classifier,
            cluster.mapper,
            build_metric_matcher(METRIC_MAPPINGS),
            config.attributes,
            config.node_metrics,
            self._status_cache.record_attribution if self._is_metrics_pipeline else lambda attribution: None,
        )
        self._allocation_metrics = AllocationMetricsBuilder(
            allocation_index,
            node_registry,
            cluster.mapper,
            context.open_persistent_map(MapName.ALLOCATION_EMISSIONS, str, NodeEmissionState),
            context.open_persistent_map(MapName.ALLOCATION_SERIES, str, list[bytes]),
        )

        self._count_snapshots = deque([_PointCounts(0, 0, 0)], maxlen=2)
        """The coverage ratio is computed over the points since the older snapshot."""
        self._telemetry_labels = {"component": context.id, "pipeline": context.storage_scope}
        context.telemetry.register_callback("gpu_points_total", self._collect_point_counts)
        context.telemetry.register_callback("attribution_coverage_ratio", self._collect_coverage)

    def get_report_handlers(self) -> Mapping[str, ReportHandler]:
        return {"gpus": self._gpu_status.build_gpu_report} if self._is_metrics_pipeline else {}

    def is_ready(self, arrival_ns: int, get_newest_time_ns: Callable[[], int]) -> bool:
        if self._context.clock.is_verified:
            watermark_ns = self._cluster.poller.allocation_index.watermark_ns
            if arrival_ns <= watermark_ns or (watermark_ns and get_newest_time_ns() <= watermark_ns):
                return True
        return self._cluster.has_wait_expired(arrival_ns)

    def prepare_batches(self, batches: Sequence[TimedBatch]) -> Iterable[TimedBatch]:
        return self._attributor.prepare_batches(batches)

    def process_batch(self, batch: Batch, arrival_ns: int) -> Iterable[Batch]:
        attributed_batch, timestamps_ns_by_node = self._attributor.attribute_batch(batch, arrival_ns)
        if len(attributed_batch) < len(batch):
            self._context.record_dropped_points(len(batch) - len(attributed_batch), "superseded_marker")
        if not self._is_metrics_pipeline:
            return [attributed_batch]
        allocation_batches: list[Batch] = []
        for node, timestamps_ns in timestamps_ns_by_node.items():
            if timestamps_ns:
                self._status_cache.last_arrivals[node] = (arrival_ns, timestamps_ns[-1] - arrival_ns)
            allocation_batches += self._allocation_metrics.build_sample_batches(
                node, timestamps_ns, arrival_ns
            )
        self._record_added_points(allocation_batches)
        return [attributed_batch, *allocation_batches]

    def run_timers(self, now_ns: int) -> Iterable[Batch]:
        if now_ns - self._count_snapshots[-1].time_ns >= _COVERAGE_WINDOW_NS:
            self._count_snapshots.append(_PointCounts(now_ns, *self._count_points()))
        allocation_batches = list(self._allocation_metrics.build_timer_batches(now_ns))
        self._record_added_points(allocation_batches)
        return allocation_batches

    def _record_added_points(self, batches: list[Batch]) -> None:
        if batches:
            self._context.record_added_points(sum(map(len, batches)))

    def _count_points(self) -> tuple[int, int]:
        """Return the cumulative numbers of all GPU points and of those with the state `unknown`."""
        counts = self._attributor.point_counts
        unknown_count = sum(count for (state, _), count in counts.items() if state == "unknown")
        return counts.total(), unknown_count

    def _collect_point_counts(self) -> Iterator[tuple[dict[str, str], float]]:
        for (state, reason), count in self._attributor.point_counts.items():
            yield {**self._telemetry_labels, "state": state, "reason": reason}, count

    def _collect_coverage(self) -> Iterator[tuple[dict[str, str], float]]:
        total_count, unknown_count = self._count_points()
        snapshot = self._count_snapshots[0]
        if total_count > snapshot.total_count:
            unknown_ratio = (unknown_count - snapshot.unknown_count) / (total_count - snapshot.total_count)
            yield self._telemetry_labels, 1 - unknown_ratio
