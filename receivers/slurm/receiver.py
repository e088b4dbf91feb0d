"""The `slurm` receiver: node, GPU and queue metrics from the slurm processor's polls, and sacct records."""

import asyncio
import math
import time
from collections.abc import Iterator, Mapping, Sequence

from otelproc.component import ConfigModel, Context, Diagnostic, PositiveDuration, Receiver, SetupError
from otelproc.extensions.cluster_config import SlurmConfig
from otelproc.extensions.cluster_state import ClusterState
from otelproc.extensions.job_sources import get_source_type
from otelproc.otlp.metrics_builder import MetricsBuilder, ScrapedSample
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm import cluster_metrics, sdiag
from otelproc.slurm.clients import commands
from otelproc.slurm.model import JobSourceError
from otelproc.slurm.sources.cluster import ClusterJobSource

from ..collection import iter_ticks, submit_payload
from .sacct_collector import SacctCollector, SacctCollectorConfig

_CLUSTER_SOURCE_TYPES = ("slurmrestd", "slurmctld", "pyslurm")
_SCHEDULER_STATISTICS = "scheduler statistics"
_SLURMDBD_RECORDS = "records from slurmdbd"


class SlurmReceiverConfig(SacctCollectorConfig):
    collection_interval: PositiveDuration = 30
    """The time between collections in a metrics pipeline, in seconds or as a duration such as `30s`."""
    processor: str = "slurm"
    """The id of the `slurm` processor whose polls supply the data. Its `metadata_source` must cover the
    whole cluster: slurmrestd, slurmctld or pyslurm."""


class SlurmReceiver(Receiver):
    Config = SlurmReceiverConfig
    signals = ("metrics", "logs")
    required_processors = ("slurm",)

    def __init__(self, config: SlurmReceiverConfig, context: Context, cluster: ClusterState) -> None:
        self._config = config
        self._context = context
        self._cluster = cluster
        self._failures: dict[str, str] = {}
        """The error message of each query whose last attempt failed, by the description of its data."""
        assert isinstance(cluster.poller.source, ClusterJobSource)
        node_registry = cluster.poller.node_registry
        cluster_name = node_registry.cluster if node_registry.has_configured_cluster else ""
        self._sacct_collector = SacctCollector(config, context, cluster_name)
        if "metrics" in context.consumers:
            cluster.poller.source.enable_cluster_metrics(config.collection_interval)

    @classmethod
    def get_processor_ids(cls, config: SlurmReceiverConfig) -> Sequence[str]:
        return [config.processor]

    @classmethod
    def validate_pipeline_usage(
        cls, config: SlurmReceiverConfig, signal: str, processors: Mapping[str, ConfigModel]
    ) -> None:
        slurm_config = processors.get(config.processor)
        source_type = get_source_type(slurm_config) if isinstance(slurm_config, SlurmConfig) else None
        if source_type not in _CLUSTER_SOURCE_TYPES:
            raise SetupError(
                f"the slurm receiver needs a processor `{config.processor}` "
                "whose metadata_source is slurmrestd, slurmctld or pyslurm"
            )

    def get_diagnostics(self) -> Iterator[Diagnostic]:
        return (
            Diagnostic("problem", self._context.id, f"Cannot fetch {description}: {message}.")
            for description, message in self._failures.items()
        )

    def _record_failure(self, description: str, error: JobSourceError) -> None:
        self._failures[description] = str(error)
        self._context.log.warning(f"cannot fetch {description}", error=str(error))

    async def run(self) -> None:
        poller = self._cluster.poller
        while not (poller.poll_counts["ok"] or poller.poll_counts["failed"]):
            await asyncio.sleep(0.1)
        loops_by_signal = {"metrics": self._run_metrics_loop, "logs": self._run_records_loop}
        await asyncio.gather(*(loops_by_signal[signal]() for signal in self._context.consumers))

    async def _fetch_scheduler_samples(self) -> Sequence[ScrapedSample]:
        try:
            if rest_client := self._cluster.rest_client:
                statistics = sdiag.parse_json_statistics(await rest_client.fetch_json("diag"))
            else:
                sdiag_output = await commands.run_slurm_command("sdiag", timeout_seconds=10)
                statistics = sdiag.parse_text_statistics(sdiag_output)
        except JobSourceError as error:
            self._record_failure(_SCHEDULER_STATISTICS, error)
            return []
        self._failures.pop(_SCHEDULER_STATISTICS, None)
        return list(sdiag.iter_scheduler_samples(statistics))

    async def _collect_samples(self, now_ns: int, is_up: bool) -> list[ScrapedSample]:
        poller = self._cluster.poller
        samples = [ScrapedSample("slurm_cluster_up", {}, is_up)]
        if is_up:  # During an outage, the values of the last poll would be mistaken for current ones.
            partitions = {name for status in poller.node_statuses.values() for name in status.partitions}
            samples += cluster_metrics.iter_node_samples(poller.node_registry.nodes, poller.node_statuses)
            samples += cluster_metrics.iter_queue_samples(
                poller.jobs_with_requests, partitions, now_ns // NS_PER_SECOND
            )
            samples += await self._fetch_scheduler_samples()
        cluster_labels = {"slurm_cluster": poller.node_registry.cluster}
        return [sample._replace(labels=cluster_labels | dict(sample.labels)) for sample in samples]

    async def _run_metrics_loop(self) -> None:
        metrics_builder = MetricsBuilder({"service.name": self._context.id})
        interval_seconds = self._config.collection_interval
        # The poller's state is checked at least once per second, so that an outage is reported at once.
        ticks_per_interval = math.ceil(interval_seconds)
        tick_seconds = interval_seconds / ticks_per_interval
        was_up = False
        next_collection_seconds = 0.0
        async for now_ns in iter_ticks(self._context.clock, tick_seconds):
            is_up = not self._cluster.poller.get_outage_reason()
            if is_up == was_up and time.monotonic() < next_collection_seconds:
                continue
            was_up = is_up
            # The margin of half a tick keeps jitter from postponing a collection to the following tick.
            next_collection_seconds = time.monotonic() + interval_seconds - tick_seconds / 2
            samples = await self._collect_samples(now_ns, is_up)
            await submit_payload(self._context, metrics_builder.encode_samples(now_ns, samples))

    async def _run_records_loop(self) -> None:
        async for now_ns in iter_ticks(self._context.clock, self._config.records_interval):
            try:
                await self._sacct_collector.collect_records(now_ns // NS_PER_SECOND)
                self._failures.pop(_SLURMDBD_RECORDS, None)
            except JobSourceError as error:
                self._record_failure(_SLURMDBD_RECORDS, error)
