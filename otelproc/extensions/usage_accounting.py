"""The usage accounting of one cluster. All `usage` processors after one `slurm` processor share it."""

import asyncio
import sqlite3
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from otelproc.accounting import history
from otelproc.accounting.aggregator import UsageAggregator
from otelproc.accounting.columns import DEVICE_DTYPE, NODE_DTYPE, USAGE_DTYPE, join_rows
from otelproc.accounting.gaps import interpolate_expired_gaps
from otelproc.accounting.history import RunKey, get_run_key
from otelproc.accounting.idle import IdleCandidate, IdleEvidence, IdleLimit
from otelproc.accounting.idle_evidence import measure_idle_times
from otelproc.accounting.integrator import UsageIntegrator
from otelproc.accounting.migration import NodeUsageFormat1, migrate_usage_state
from otelproc.accounting.pricing import PriceList, PricingConfig
from otelproc.accounting.records import RunRecord, UsageRates
from otelproc.accounting.routing import SampleRouter
from otelproc.accounting.sample_recorder import SampleRecorder
from otelproc.accounting.series import JobMetricsBuilder
from otelproc.accounting.store import GpuUsage, NodeTimes, NodeUsage, UsageStore, get_rows
from otelproc.accounting.summary import has_all_nodes
from otelproc.attribution.allocation_index import ALLOCATION_RETENTION_NS, IN_MEMORY_RETENTION_NS
from otelproc.attribution.mapping.node_mapping import MappingStatus
from otelproc.component import (
    Batch,
    Context,
    Diagnostic,
    EventConfig,
    Extension,
    ExtensionScope,
    PositiveDuration,
)
from otelproc.extensions import price_check
from otelproc.extensions.cluster_state import ClusterState
from otelproc.extensions.gpu_status import GpuStatusExtension
from otelproc.extensions.history_corrector import HistoryCorrector
from otelproc.extensions.job_history import JobHistoryExtension
from otelproc.extensions.readings_cache import ScrapeRound
from otelproc.extensions.run_editor import RunEditor
from otelproc.runtime.arrays import BoolArray
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.model import JobRun
from otelproc.storage.map_names import MapName

_EMIT_INTERVAL_NS = 30 * NS_PER_SECOND
"""The interval at which the timer emits the series of a node that sends no samples."""
_TIMER_INTERVAL_NS = 5 * NS_PER_SECOND
_EXPIRY_INTERVAL_NS = 3600 * NS_PER_SECOND
_PRICE_CHECK_INTERVAL_SECONDS = 60
_MAX_PENDING_BATCHES = 100_000


class UsageConfig(PricingConfig, EventConfig):
    series: bool = True
    """If true, emit the `slurm_job_gpu_*` series. Without them, reports can be read only from this
    otelproc instance, and not from Prometheus."""
    retention: PositiveDuration = 400 * 86400
    """The time for which finished runs are kept in the job history."""
    sacct: bool = True
    """If true, correct the job history from slurmdbd, where `sacct` reaches it. A node sidecar never does."""
    sacct_interval: PositiveDuration = 60
    """The time between two corrections."""


class UsageAccounting(Extension):
    scope = ExtensionScope.PROCESSOR
    processor_type = "slurm"

    def __init__(
        self,
        context: Context,
        cluster_state: ClusterState,
        gpu_status: GpuStatusExtension,
        job_history: JobHistoryExtension,
    ) -> None:
        self.gpu_status = gpu_status
        self.cluster_state = cluster_state
        self._context = context
        self._poller = cluster_state.poller
        self._configs_by_pipeline: dict[str, UsageConfig] = {}
        self._price_lists_by_pipeline: dict[str, PriceList] = {}
        self._pending_batches: dict[str, deque[Batch]] = {}
        self._series_outputs: dict[tuple[str, ...], list[deque[Batch]]] = {}
        """Caches `_get_series_outputs` by `NodeUsage.pipeline_ids`."""
        self._last_timer_ns_by_pipeline: dict[str, int] = {}
        self._last_expiry_ns = 0
        self._history_writer = job_history.history_writer
        self._store = UsageStore(
            context.open_persistent_map(MapName.NODE_USAGE, str, NodeUsage, entries_per_page=1),
            context.open_persistent_table(MapName.USAGE_NODE_TABLE, NODE_DTYPE),
            context.open_persistent_table(MapName.USAGE_GPU_TABLE, USAGE_DTYPE),
            context.open_persistent_table(MapName.USAGE_DEVICE_TABLE, DEVICE_DTYPE),
        )
        open_runs = context.open_persistent_map(MapName.OPEN_RUNS, RunKey, RunRecord)
        self.aggregator: UsageAggregator = UsageAggregator(
            self._store, open_runs, self._history_writer.find_record, self._get_type_and_rates
        )
        self._integrator = UsageIntegrator(self._store)
        self._router = SampleRouter(self._store, self.aggregator, cluster_state.mapper.get_exporter_name)
        self._recorder = SampleRecorder(self._store, self.aggregator, self._integrator)
        self._metrics_builder = JobMetricsBuilder(
            self._store, open_runs, self._is_order_assumed, lambda job_id: self._poller.het_jobs.get(job_id)
        )
        self._poller.allocation_index.listeners.append(self.aggregator.on_interval_changed)
        database = context.checkpoint_store.database
        editor = RunEditor(self._poller, self.aggregator, self._history_writer, database, self._find_rates)
        self.corrector = HistoryCorrector(context, self._poller, editor)
        self._unpriced_seconds_by_type: dict[str | None, float] = {}
        job_history.usage_sources.append(self)

    def add_pipeline(self, config: UsageConfig, context: Context) -> None:
        pipeline_id = context.storage_scope
        self._configs_by_pipeline[pipeline_id] = config
        self._price_lists_by_pipeline[pipeline_id] = PriceList(config)
        self._pending_batches[pipeline_id] = deque(maxlen=_MAX_PENDING_BATCHES)
        self._series_outputs.clear()
        self.corrector.retention_seconds = max(self.corrector.retention_seconds, config.retention)
        old_node_usages = context.open_persistent_map(MapName.USAGE_FORMAT_1, str, NodeUsageFormat1)
        if old_node_usages:
            old_runs = context.open_persistent_map(MapName.RUNS_FORMAT_1, RunKey, RunRecord)
            migrate_usage_state(
                old_node_usages, old_runs, pipeline_id, self._store, self.aggregator.open_runs
            )
            self.aggregator.rebuild_run_index()
        self.aggregator.replay_intervals(self._poller.allocation_index.iter_intervals())

    def _has_prices(self) -> bool:
        return any(price_list.has_prices for price_list in self._price_lists_by_pipeline.values())

    async def run(self) -> None:
        intervals_seconds = [
            config.sacct_interval for config in self._configs_by_pipeline.values() if config.sacct
        ]
        async with asyncio.TaskGroup() as tasks:
            # Thousands of sidecars would overload slurmdbd.
            if intervals_seconds and not self._poller.source.local_node:
                tasks.create_task(self.corrector.run(min(intervals_seconds)))
            while self._has_prices():
                self.corrector.history_changed.clear()
                await self.check_stored_prices()
                with suppress(TimeoutError):
                    await asyncio.wait_for(
                        self.corrector.history_changed.wait(), _PRICE_CHECK_INTERVAL_SECONDS
                    )

    async def check_stored_prices(self) -> None:
        with suppress(sqlite3.Error):  # The checkpoint reports a database that fails.
            self._unpriced_seconds_by_type = await asyncio.to_thread(
                price_check.read_unpriced_seconds,
                self._context.checkpoint_store.directory / "state.db",
                self._poller.node_registry.cluster,
                self.corrector.read_time_seconds(),
            )

    def get_diagnostics(self) -> Iterator[Diagnostic]:
        yield from self.corrector.iter_diagnostics(is_billing=self._has_prices())
        if self._has_prices():
            open_usages = self._store.usages_by_row.values()
            yield from price_check.iter_price_diagnostics(open_usages, self._unpriced_seconds_by_type)

    def _get_pipeline_ids(self, node: NodeUsage) -> list[str]:
        """Return the pipelines that receive the node's samples, or else the first pipeline."""
        pipeline_ids = [
            pipeline_id for pipeline_id in node.pipeline_ids if pipeline_id in self._configs_by_pipeline
        ]
        return pipeline_ids or list(self._configs_by_pipeline)[:1]

    def _get_series_outputs(self, node: NodeUsage) -> list[deque[Batch]]:
        """Return the pending batches of each pipeline that emits the node's series."""
        outputs = self._series_outputs.get(node.pipeline_ids)
        if outputs is None:
            outputs = self._series_outputs[node.pipeline_ids] = [
                self._pending_batches[pipeline_id]
                for pipeline_id in self._get_pipeline_ids(node)
                if self._configs_by_pipeline[pipeline_id].series
            ]
        return outputs

    def _find_rates(self, run: JobRun, node_name: str, gpu_type: str) -> UsageRates:
        """Use the price list of the pipeline that receives the node's samples."""
        node = self._store.node_usages.get(node_name)
        pipeline_id = self._get_pipeline_ids(node)[0] if node else next(iter(self._price_lists_by_pipeline))
        return self._price_lists_by_pipeline[pipeline_id].find_rates(run, gpu_type)

    def _get_type_and_rates(self, run: JobRun, node_name: str, gres_index: int) -> tuple[str, UsageRates]:
        gpu_types = self._poller.node_registry.get_node_gres(node_name).gpu_types
        gpu_type = gpu_types[gres_index] if gres_index < len(gpu_types) else ""
        return gpu_type, self._find_rates(run, node_name, gpu_type)

    def _is_order_assumed(self, node: str) -> bool:
        status = self.cluster_state.mapper.get_status(node)
        return status in (MappingStatus.ASSUMED, MappingStatus.CONTRADICTED)

    def list_idle_candidates(self, records: Sequence[RunRecord]) -> list[IdleCandidate]:
        """Return a candidate for each of `records` that still has GPUs."""
        usages_by_record = [
            self.aggregator.get_allocated_gpu_usages(get_run_key(record.run)) for record in records
        ]
        groups = [usages for usages_by_node in usages_by_record for usages in usages_by_node.values()]
        measurements = measure_idle_times(
            self._store,
            get_rows([usage for usages in groups for usage in usages]),
            np.array(list(map(len, groups))),
            np.full(len(groups), self._poller.allocation_index.watermark_ns / NS_PER_SECOND),
            np.array([self._is_order_assumed(usages[0].node) for usages in groups]),
        )
        all_evidence = (
            IdleEvidence(idle_seconds, verified_seconds, IdleLimit(int(limit)))
            for idle_seconds, verified_seconds, limit in measurements.tolist()
        )
        return [
            self._build_idle_candidate(record, list(islice(all_evidence, len(usages_by_node))))
            for record, usages_by_node in zip(records, usages_by_record, strict=True)
            if usages_by_node
        ]

    def _build_idle_candidate(self, record: RunRecord, evidence: list[IdleEvidence]) -> IdleCandidate:
        key = get_run_key(record.run)
        _, job_id, start_seconds = key
        if (job_id, start_seconds) in self._poller.suspended_runs:
            evidence = [IdleEvidence(limit=IdleLimit.SUSPENDED) for _ in evidence]
        het_job_id, het_part_count = self._poller.het_jobs.get(job_id, ("", 0))
        return IdleCandidate(key, evidence, has_all_nodes(record), het_job_id, het_part_count)

    def add_round(self, pipeline_id: str, scrape_round: ScrapeRound) -> None:
        routes = []
        device_offsets = []
        times_ns = []
        times_seconds = []
        device_offset = 0
        for scrape, device_count in zip(scrape_round.scrapes, scrape_round.device_counts, strict=True):
            time_ns = min(scrape.time_ns, scrape.arrival_ns)
            # Python divides integers exactly, but NumPy would first round them to floats.
            seconds = (time_ns / NS_PER_SECOND, scrape.arrival_ns / NS_PER_SECOND)
            for name in scrape.devices.indices_by_node:
                routes.append(self._router.resolve_route(pipeline_id, name, scrape.devices, *seconds))
                device_offsets.append(device_offset)
                times_ns.append((time_ns, scrape.arrival_ns))
                times_seconds.append(seconds)
            device_offset += device_count
        if not routes:
            return
        nodes = [route.node for route in routes]
        sample_ns, arrival_ns = np.array(times_ns).T
        sample_seconds, arrival_seconds = np.array(times_seconds).T
        rows = np.array([node.row for node in nodes])
        times = NodeTimes(nodes, rows, sample_ns, sample_seconds, arrival_ns, arrival_seconds)
        self._recorder.set_suspended_runs(self._poller.suspended_runs)
        self._recorder.add_scrapes(
            times, routes, device_offsets, scrape_round.readings, scrape_round.is_frozen
        )
        self._advance_nodes(times)

    def _advance_nodes(self, times: NodeTimes) -> None:
        """Close the GPU usages that ended by `times.cutoff_seconds`, and emit the totals of the others."""
        self._store.node_table.is_changed[times.rows] = True
        last_received_ns = self._store.nodes["last_received_ns"][times.rows]
        emits_series = np.array([bool(self._get_series_outputs(node)) for node in times.nodes])
        emits_series &= (last_received_ns > 0) & (times.time_ns - last_received_ns < ALLOCATION_RETENTION_NS)
        for index, usages in self._finalize_ended_usages(times):
            node = times.nodes[index]
            if emits_series[index]:
                batches = self._metrics_builder.build_final_totals(node, usages, times.time_ns.item(index))
                for output in self._get_series_outputs(node):
                    output += batches
            self.aggregator.close_gpu_usages(node, usages)
            self._metrics_builder.release_series(node, usages)
        watermark_ns = self._poller.allocation_index.watermark_ns
        for node, batch in self._metrics_builder.build_running_totals(times, emits_series, watermark_ns):
            for output in self._get_series_outputs(node):
                output.append(batch)

    def _finalize_ended_usages(self, times: NodeTimes) -> Iterable[tuple[int, list[GpuUsage]]]:
        """Expire gaps, and return the index of a node with the usages of one run that can be closed."""
        usages = self._store.usages
        rows = join_rows([node.packed_usage_rows for node in times.nodes])
        self._store.usage_table.is_changed[rows] = True
        node_indices = np.arange(len(times.nodes)).repeat([len(node.gpu_usages) for node in times.nodes])
        now_seconds = times.now_seconds[node_indices]
        end_seconds = usages["end_seconds"][rows]
        is_reopened = (usages["reopened_until_seconds"][rows] > 0) & np.isfinite(end_seconds)
        has_ended = is_reopened | (end_seconds <= times.cutoff_seconds[node_indices])
        deadline_seconds = usages["reorder_deadline_seconds"][rows]
        if len(
            expired := ((deadline_seconds > 0) & (deadline_seconds <= now_seconds) & ~has_ended).nonzero()[0]
        ):
            interpolate_expired_gaps(self._store, rows[expired], now_seconds[expired])
        if not len(ended := has_ended.nonzero()[0]):
            return ()
        self.aggregator.select_buckets(rows[ended], end_seconds[ended])
        is_final = self._integrator.finalize_usages(rows[ended], now_seconds[ended])
        groups: dict[tuple[int, RunKey], list[GpuUsage]] = {}
        waiting_groups = set()
        for index, row, is_row_final in zip(
            node_indices[ended].tolist(), rows[ended].tolist(), is_final.tolist(), strict=True
        ):
            usage = self._store.usages_by_row[row]
            groups.setdefault((index, usage.run_key), []).append(usage)
            if not is_row_final:
                waiting_groups.add((index, usage.run_key))
        return [(key[0], group) for key, group in groups.items() if key not in waiting_groups]

    def run_timers(self, pipeline_id: str, now_ns: int) -> None:
        if abs(now_ns - self._last_timer_ns_by_pipeline.get(pipeline_id, 0)) < _TIMER_INTERVAL_NS:
            return
        self._last_timer_ns_by_pipeline[pipeline_id] = now_ns
        self._advance_inactive_nodes(pipeline_id, now_ns)
        if abs(now_ns - self._last_expiry_ns) > _EXPIRY_INTERVAL_NS:
            self._last_expiry_ns = now_ns
            cutoff_seconds = now_ns / NS_PER_SECOND - self.corrector.retention_seconds
            for sql, rows in history.build_expiry_statements(cutoff_seconds):
                self._context.checkpoint_store.stage_statement(sql, rows)

    def _advance_inactive_nodes(self, pipeline_id: str, now_ns: int) -> None:
        """Advance the nodes of `pipeline_id` that have sent no sample for _EMIT_INTERVAL_NS."""
        time_ns = min(now_ns, self._poller.allocation_index.watermark_ns)
        # An inactive node may still deliver a backlog, so its ended runs are closed only after a delay.
        cutoff_seconds = (now_ns - IN_MEMORY_RETENTION_NS) / NS_PER_SECOND
        table, usages = self._store.nodes, self._store.usages
        inactive_ns = now_ns - table["last_received_ns"]
        is_inactive = table["is_used"] & (inactive_ns >= _EMIT_INTERVAL_NS)
        if not is_inactive.any():
            return
        has_usages, is_due = np.zeros((2, len(table)), np.bool_)
        has_usages[usages["node_row"][usages["is_used"]]] = True
        is_pending = (usages["end_seconds"] <= cutoff_seconds) | (usages["reorder_deadline_seconds"] > 0)
        is_due[usages["node_row"][usages["is_used"] & is_pending]] = True
        if self._configs_by_pipeline[pipeline_id].series:
            # A node emits nothing if it has sent no sample within ALLOCATION_RETENTION_NS.
            is_recent = time_ns - table["last_received_ns"] < ALLOCATION_RETENTION_NS
            is_due |= has_usages & is_recent & (time_ns - table["last_emitted_ns"] >= _EMIT_INTERVAL_NS)
        is_expired = is_inactive & ~has_usages & (inactive_ns > ALLOCATION_RETENTION_NS)
        for node in self._list_own_nodes(pipeline_id, is_expired):
            self._store.remove_node(node)
        if nodes := self._list_own_nodes(pipeline_id, is_inactive & is_due):
            for node in nodes:
                if table["last_received_ns"][node.row]:
                    self._router.resolve_gpu_names(node)
            values = (time_ns, cutoff_seconds, now_ns, now_ns / NS_PER_SECOND)
            rows = np.array([node.row for node in nodes])
            self._advance_nodes(NodeTimes(nodes, rows, *(np.full(len(nodes), value) for value in values)))

    def _list_own_nodes(self, pipeline_id: str, is_selected: BoolArray) -> list[NodeUsage]:
        """Return those of the selected rows of the node table whose timers `pipeline_id` runs."""
        nodes = map(self._store.nodes_by_row.__getitem__, np.flatnonzero(is_selected).tolist())
        return [node for node in nodes if self._get_pipeline_ids(node)[0] == pipeline_id]

    def pop_output(self, pipeline_id: str) -> tuple[list[Batch], list[RunRecord]]:
        """Return the pending batches of `pipeline_id`, and the runs that have finished or been corrected."""
        finished_records = self.aggregator.finished_records
        if finished_records:
            self.prepare_checkpoint()
        batches = list(self._pending_batches[pipeline_id])
        self._pending_batches[pipeline_id].clear()
        return batches, finished_records + self.corrector.editor.pop_event_records()

    def prepare_checkpoint(self) -> None:
        self._history_writer.write_changes(self.aggregator.reopened_keys, self.aggregator.finished_records)
        self.aggregator.reopened_keys = []
        self.aggregator.finished_records = []
