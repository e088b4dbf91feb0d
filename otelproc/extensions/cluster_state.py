"""The state of one Slurm cluster: its job source, its poll loop and its data in the checkpoint."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial

from otelproc.attribution import allocation_store
from otelproc.attribution.cluster_poller import ClusterPoller
from otelproc.attribution.mapping.discovery import OrderDiscovery
from otelproc.attribution.mapping.mapper import GpuIndexMapper
from otelproc.attribution.mapping.node_mapping import NodeMapping
from otelproc.component import Context, Diagnostic, Extension, ExtensionScope
from otelproc.extensions import doctor, job_sources
from otelproc.extensions.cluster_config import SlurmConfig
from otelproc.gpu.profiles import EXPORTER_PROFILES
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.model import SlurmNode
from otelproc.slurm.node_registry import NodeRegistry
from otelproc.slurm.sources.local import LocalJobSource
from otelproc.storage.map_names import MapName

_FINAL_POLL_TIMEOUT_SECONDS = 3
_MAX_SCAN_INTERVAL_SECONDS = 5
_DEFAULT_MAX_WAIT_SECONDS = 180


class ClusterState(Extension):
    scope = ExtensionScope.PROCESSOR
    processor_type = "slurm"

    def __init__(self, config: SlurmConfig, context: Context) -> None:
        self._config = config
        self._context = context
        self._clock = context.clock
        self.processor_id = context.id
        self.declared_metrics: set[str] = set()
        """The metric names in the `readings` option of the gpu processors."""
        # The configured profiles come first, because the profiles are tried in order.
        self.exporter_profiles = dict(config.dialects)
        for name, profile in EXPORTER_PROFILES.items():
            self.exporter_profiles.setdefault(name, profile)

        database = context.checkpoint_store.database
        database.executescript(allocation_store.SCHEMA)
        if previous_key := context.get_previous_key():
            rename_index = partial(allocation_store.rename_allocation_index, database)
            rename_index(previous_key[1], context.id)
            context.checkpoint_store.rename_rollbacks.append(
                partial(rename_index, context.id, previous_key[1])
            )
        self._allocation_store = allocation_store.AllocationStore(database, context.id)
        allocation_index = self._allocation_store.allocation_index

        self._saved_nodes = context.open_persistent_map(MapName.NODES, str, SlurmNode)
        self._saved_names = context.open_persistent_map(MapName.NAMES, str, str)
        self._saved_registry_version = 0
        move_times_ns = context.open_persistent_map(MapName.NODE_MOVES, str, int)
        node_registry = NodeRegistry(config.node_aliases, config.cluster, move_times_ns, context.id)
        node_registry.replace_nodes(self._saved_nodes.values())
        node_registry.set_default_cluster(self._saved_names.get("cluster", ""))
        self.mapper = GpuIndexMapper(
            node_registry,
            allocation_index,
            context.open_persistent_map(MapName.GPU_MAPPINGS, str, NodeMapping, entries_per_page=4),
            config.build_device_orders(),
            lambda node: self.poller.tracker.update_gpu_count(node),
        )

        self._source_type = job_sources.get_source_type(config)
        uses_slurmrestd = config.endpoint and self._source_type not in ("slurmctld", "pyslurm")
        self.rest_client = job_sources.create_slurmrestd_client(config) if uses_slurmrestd else None
        source = job_sources.create_job_source(
            self._source_type,
            config,
            self.rest_client,
            allocation_index,
            node_registry,
            self.mapper,
            context.open_persistent_map(MapName.JOB_IDS, str, str),
            self._clock.read_ns,
        )
        # With several clusters, the controller of the first one is the reference clock.
        self._is_clock_reference = not self._clock.has_reference
        if self._is_clock_reference:
            self._clock.require_verification()
        self.poller: ClusterPoller = ClusterPoller(
            source,
            allocation_index,
            node_registry,
            config.min_job_age,
            self._clock if self._is_clock_reference else None,
        )
        # Slurm 22.05 reports the name only in a job's record, so an idle cluster has none.
        self.poller.reported_cluster = self._saved_names.get(
            "slurm cluster", "" if config.cluster else node_registry.cluster
        )
        self._poll_interval_seconds = config.cache_duration
        if source.local_node:
            self._poll_interval_seconds = min(config.cache_duration, _MAX_SCAN_INTERVAL_SECONDS)
        self._order_discovery = OrderDiscovery(self.mapper, node_registry, config.root_path)
        self._register_metrics()
        self._start_uptime_ns = self._clock.read_uptime_ns()

    def _register_metrics(self) -> None:
        labels = {"component": self._context.id}

        def collect_poll_counts() -> Iterator[tuple[dict[str, str], float]]:
            for result, count in self.poller.poll_counts.items():
                yield {**labels, "result": result}, count

        def collect_poll_age() -> Iterator[tuple[dict[str, str], float]]:
            watermark_ns = self.poller.allocation_index.watermark_ns or self._get_start_ns()
            yield labels, (self._clock.read_ns() - watermark_ns) / NS_PER_SECOND

        def collect_token_expiry() -> Iterator[tuple[dict[str, str], float]]:
            if expiry_seconds := self._get_token_expiry_seconds():
                yield labels, expiry_seconds

        register_callback = self._context.telemetry.register_callback
        register_callback("slurm_polls_total", collect_poll_counts)
        register_callback("slurm_unreadable_jobs_total", lambda: [(labels, self.poller.unreadable_job_count)])
        register_callback("ledger_age_seconds", collect_poll_age)
        register_callback("slurm_token_expiry_timestamp_seconds", collect_token_expiry)

    def get_local_job_ids(self) -> Mapping[str, str]:
        """Return the ids of this node's jobs whose cgroups are named after their SLUIDs."""
        return self.poller.source.get_job_ids() if isinstance(self.poller.source, LocalJobSource) else {}

    def get_uptime_ns(self) -> int:
        return self._clock.read_uptime_ns() - self._start_uptime_ns

    def _get_start_ns(self) -> int:
        return self._clock.read_ns() - self.get_uptime_ns()

    def has_wait_expired(self, arrival_ns: int) -> bool:
        """Return True if `max_wait` has elapsed since both `arrival_ns` and the start of the service."""
        max_wait_seconds = self._config.max_wait
        if max_wait_seconds is None:
            max_wait_seconds = max(
                _DEFAULT_MAX_WAIT_SECONDS,
                3 * self.poller.poll_period_seconds,
                3 * self._poll_interval_seconds,
            )
        waited_ns = self._clock.read_ns() - max(arrival_ns, self._get_start_ns())
        return waited_ns >= max_wait_seconds * NS_PER_SECOND

    def _get_token_expiry_seconds(self) -> float | None:
        return self.rest_client.token_expiry_seconds if self.rest_client else None

    async def start(self) -> None:
        self._context.log.info("reading jobs from Slurm", source=self._source_type)
        await self._order_discovery.refresh_order(self.poller.source.local_node)

    async def run(self) -> None:
        await self.poller.run_poll_loop(self._poll_interval_seconds, self._on_poll_completed)

    async def _on_poll_completed(self) -> None:
        await self._order_discovery.refresh_order(self.poller.source.local_node)
        if self._is_clock_reference and (not self.poller.failure or self.has_wait_expired(0)):
            self._clock.mark_verified()
        self._context.resources.readiness_changed.set()

    async def stop(self) -> None:
        if not self.poller.failure:
            # A final poll lets the last samples leave the ingest queue.
            with suppress(TimeoutError):
                await asyncio.wait_for(self.poller.run_poll(), _FINAL_POLL_TIMEOUT_SECONDS)
        await self.poller.source.close()

    async def refresh_job_states(self) -> None:
        """Query the state of each local job again.

        A sidecar normally queries a job only once, which is not recent enough for a list of jobs to cancel.
        """
        if isinstance(self.poller.source, LocalJobSource):
            self.poller.source.request_job_refresh()
            await self.poller.run_poll()

    def get_diagnostics(self) -> Iterator[Diagnostic]:
        now_ns = self._clock.read_ns()
        yield from doctor.check_slurm_access(
            self.poller, self._source_type, self._get_token_expiry_seconds(), now_ns / NS_PER_SECOND
        )
        if self._order_discovery.error:
            message = f"The device order could not be read: {self._order_discovery.error}."
            yield Diagnostic("warning", "device order", message)
        if self._is_clock_reference:
            yield from doctor.check_system_clock(self._clock.system_error_seconds)

    def prepare_checkpoint(self) -> None:
        for statement, rows in self._allocation_store.iter_pending_statements():
            self._context.checkpoint_store.stage_statement(statement, rows)
        if self.poller.reported_cluster != self._saved_names.get("slurm cluster", ""):
            self._saved_names["slurm cluster"] = self.poller.reported_cluster
        node_registry = self.poller.node_registry
        if node_registry.version == self._saved_registry_version:
            return
        self._saved_registry_version = node_registry.version
        self._saved_names["cluster"] = node_registry.cluster
        removed_nodes = self._saved_nodes.keys() - node_registry.nodes.keys()
        self.mapper.remove_nodes(removed_nodes)
        for name in removed_nodes:
            del self._saved_nodes[name]
            node_registry.move_times_ns.pop(name, None)
        for name, node in node_registry.nodes.items():
            if self._saved_nodes.get(name) != node:
                self._saved_nodes[name] = node
