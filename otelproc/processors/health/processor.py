"""Run the passive health checks. The output is `slurm_gpu_health`, and a log record for each change."""

import asyncio
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing

from otelproc.accounting.finding_history import FindingHistory
from otelproc.accounting.query import ReportQuery
from otelproc.attribution.device_index import Scrape
from otelproc.component import Batch, Context, DerivingProcessor, Event, TimedBatch
from otelproc.extensions.cluster_state import ClusterState
from otelproc.extensions.gpu_status import GpuStatusExtension
from otelproc.extensions.readings_cache import ReadingsCache, ScrapeRound
from otelproc.health.monitor import HealthMonitor
from otelproc.health.results import CRITICAL, LEVEL_NAMES, WARNING
from otelproc.health.sample_times import GPU_DTYPE, NODE_DTYPE, SampleTimes
from otelproc.health.series import HealthMetricsBuilder, HealthSeriesLayout
from otelproc.health.state import NodeHealth
from otelproc.health.store import HealthChange, HealthStore, should_emit_event
from otelproc.health.timeouts import TimeoutEvaluator
from otelproc.processors.health.config import HealthConfig
from otelproc.processors.health.finding_recorder import FindingRecorder
from otelproc.reports.findings import build_history_report
from otelproc.reports.health import build_health_report
from otelproc.reports.model import Caller, Column, Report, ReportHandler
from otelproc.reports.runs import parse_report_query
from otelproc.runtime.units import NS_PER_MILLISECOND, NS_PER_SECOND
from otelproc.slurm import hostlist
from otelproc.storage.map_names import MapName

_NODES_PER_TIMER_RUN = 1000
_DRIVER_COMPARISON_INTERVAL_NS = 10 * NS_PER_SECOND
_STALE_REPORT_SECONDS = 60
_SEVERITY_BY_LEVEL = {WARNING: "WARN", CRITICAL: "ERROR"}


def _build_event(change: HealthChange, cluster_name: str) -> Event:
    entity = change.entity
    finding = change.finding
    level_name = LEVEL_NAMES[change.level]
    jobs = finding.affected_jobs.jobs if finding else ()
    attributes = {
        "slurm_cluster": cluster_name,
        "slurm_node": change.node,
        "gpu": entity.name,
        "slice": entity.slice,
        "uuid": entity.hardware_id,
        "check": change.check_name,
        "level": level_name,
        "previous_level": LEVEL_NAMES[change.previous_level],
        "job_id": ",".join(job_id for job_id, _ in jobs),
        "username": ",".join(dict.fromkeys(username for _, username in jobs)),
    }
    if change.level in _SEVERITY_BY_LEVEL:
        severity = _SEVERITY_BY_LEVEL[change.level]
        body = finding.message if finding else ""
    else:
        severity = "INFO"
        body = f"The level is now {level_name}."
    return Event("slurm.gpu.health", int(change.time_seconds * NS_PER_SECOND), attributes, body, severity)


class HealthProcessor(DerivingProcessor):
    Config = HealthConfig
    required_processors = ("slurm",)

    def __init__(
        self,
        config: HealthConfig,
        context: Context,
        cluster: ClusterState,
        gpu_status: GpuStatusExtension,
        readings_cache: ReadingsCache,
    ) -> None:
        self._config = config
        self._context = context
        self._readings_cache = readings_cache
        self._gpu_status = gpu_status
        self._poller = cluster.poller
        self._configured_nodes = frozenset(hostlist.expand_hosts(config.nodes))
        self._ignored_nodes = frozenset(hostlist.expand_hosts(config.ignore_nodes))
        health_by_node = context.open_persistent_map(MapName.NODE_HEALTH, str, NodeHealth, entries_per_page=1)
        get_node_gres = self._poller.node_registry.get_node_gres
        sample_times = SampleTimes(
            context.open_persistent_table(MapName.HEALTH_GPU_TIMES, GPU_DTYPE),
            context.open_persistent_table(MapName.HEALTH_NODE_TIMES, NODE_DTYPE),
        )
        self._store = HealthStore(health_by_node, sample_times, config.skip)
        self._monitor = HealthMonitor(config, self._store, get_node_gres, self._should_check_node)
        self._timeouts = TimeoutEvaluator(config, self._store, self._poller.node_registry)
        layouts = context.open_persistent_map(
            MapName.HEALTH_SERIES, str, HealthSeriesLayout, entries_per_page=1
        )
        self._metrics_builder = HealthMetricsBuilder(layouts, config.skip)
        self._recorder = FindingRecorder(context, cluster, config.retention)
        self._gpu_status.status_cache.health_stores.append(self._store)
        self._registry_version = -1
        self._first_timer_ns = 0
        self._last_timer_ns = 0
        self._last_driver_comparison_ns = 0
        self._timer_queue: list[str] = []
        """The nodes that were due, but exceeded the limit of an earlier timer run."""

    def get_report_handlers(self) -> Mapping[str, ReportHandler]:
        return {"check": self._build_check_report}

    async def _build_check_report(self, parameters: Mapping[str, str], caller: Caller) -> Report:
        query = parse_report_query(parameters, caller)
        if query.since:
            return await asyncio.to_thread(self._build_history_report, query, caller)
        # The nodes can be distributed over the health processors of several pipelines.
        health_by_node = {
            node: store.load_node_health(node)
            for store in reversed(self._gpu_status.status_cache.health_stores)
            for node, node_health in store.health_by_node.items()
            if query.matches_node(node) and (node_health.gpus or node_health.node_entity.active_findings)
        }
        report = build_health_report(health_by_node, caller)
        self._gpu_status.mark_if_partial(report)
        age_seconds = (self._context.clock.read_ns() - self._last_timer_ns) // NS_PER_SECOND
        if self._first_timer_ns and age_seconds > _STALE_REPORT_SECONDS:
            report.notes.append(
                f"These findings are {age_seconds} s old. Run `otelproc doctor` to find the cause."
            )
            report.facts.append((Column("stale", "", hidden=True), True))
        return report

    def _build_history_report(self, query: ReportQuery, caller: Caller) -> Report:
        cluster_name = self._poller.node_registry.cluster
        with closing(sqlite3.connect(self._context.checkpoint_store.directory / "state.db")) as database:
            entries = FindingHistory(database).list_findings_since(cluster_name, query.since)
        matching_entries = [(finding, jobs) for finding, jobs in entries if query.matches_node(finding.node)]
        return build_history_report(matching_entries, caller)

    def _should_check_node(self, node: str) -> bool:
        if node in self._ignored_nodes:
            return False
        return not self._configured_nodes or node in self._configured_nodes

    def derive_batches(self, batches: Sequence[TimedBatch]) -> Iterable[TimedBatch]:
        outputs: list[TimedBatch] = []
        for scrape_round in self._readings_cache.get_rounds(batches):
            outputs += self._observe_round(scrape_round)
        return outputs

    def _observe_round(self, scrape_round: ScrapeRound) -> list[TimedBatch]:
        """Pass the scrapes to the monitor, and return the series of the nodes that changed or are due."""
        scrapes = [
            Scrape(batch, min(time_ns, arrival_ns), arrival_ns, devices)
            for batch, time_ns, arrival_ns, devices in scrape_round.scrapes
        ]
        observations = self._monitor.observe_scrapes(scrapes, scrape_round.readings, scrape_round.is_frozen)
        builder = self._metrics_builder
        due_ns_by_node = {}
        arrival_ns_by_node = {}
        for node, scrape, is_evaluated, has_new_inputs in observations:
            arrival_ns_by_node[node] = scrape.arrival_ns
            if is_evaluated:
                builder.invalidate_levels(node)
            # A change of jobs or GPUs produces new inputs, so other scrapes need no layout comparison.
            if builder.is_interval_over(node, scrape.time_ns) or (
                has_new_inputs and builder.has_layout_changed(node, self._store.health_by_node[node])
            ):
                due_ns_by_node[node] = scrape.time_ns
        # A change of another node remains only if an earlier call has raised an exception.
        default_arrival_ns = scrapes[-1].arrival_ns
        return [
            (batch, arrival_ns_by_node.get(node, default_arrival_ns))
            for node, batch in self._flush_changes(due_ns_by_node)
        ]

    def run_timers(self, now_ns: int) -> Iterable[Batch]:
        now_seconds = now_ns / NS_PER_SECOND
        self._first_timer_ns = self._first_timer_ns or now_ns
        self._last_timer_ns = now_ns
        self._add_configured_nodes()
        self._timeouts.start_run(now_seconds, self._poller.node_statuses)
        overdue_nodes = self._metrics_builder.find_overdue_nodes(now_ns, self._first_timer_ns)
        nodes = self._pop_timer_nodes(overdue_nodes)
        removed_nodes = []
        for node in nodes:
            self._store.load_node_health(node)
            if self._should_remove_node(node):
                self._timeouts.remove_node(node)
                removed_nodes.append(node)
            else:
                self._timeouts.evaluate_node(node)
                self._metrics_builder.ensure_output(node)
        self._compare_driver_versions(now_ns)
        # Nodes without an output before this run can be overdue too.
        emitted_nodes = {
            *self._metrics_builder.find_overdue_nodes(now_ns, self._first_timer_ns),
            *removed_nodes,
        }
        outputs = self._flush_changes({node: now_ns for node in nodes if node in emitted_nodes})
        for node in nodes:
            self._recorder.confirm_findings(node, self._store.health_by_node.get(node), now_seconds)
        self._recorder.delete_expired_findings(now_seconds)
        return [batch for _, batch in outputs]

    def _add_configured_nodes(self) -> None:
        node_registry = self._poller.node_registry
        if node_registry.version != self._registry_version:
            self._registry_version = node_registry.version
            for node in self._configured_nodes - self._ignored_nodes:
                if node in node_registry.nodes:
                    self._store.ensure_node(node)

    def _pop_timer_nodes(self, overdue_nodes: Iterable[str]) -> list[str]:
        """Return the nodes to evaluate in this timer run. An empty queue is first refilled."""
        if not self._timer_queue:
            self._timer_queue = list(dict.fromkeys([*self._timeouts.find_due_nodes(), *overdue_nodes]))
        nodes = self._timer_queue[:_NODES_PER_TIMER_RUN]
        del self._timer_queue[:_NODES_PER_TIMER_RUN]
        return [node for node in nodes if node in self._store.nodes]

    def _compare_driver_versions(self, now_ns: int) -> None:
        # After a change, the comparison reads every node, so its interval grows with the cluster.
        interval_factor = max(1, len(self._store.health_by_node) // _NODES_PER_TIMER_RUN)
        if abs(now_ns - self._last_driver_comparison_ns) >= _DRIVER_COMPARISON_INTERVAL_NS * interval_factor:
            self._last_driver_comparison_ns = now_ns
            self._store.compare_driver_versions(now_ns / NS_PER_SECOND)

    def _should_remove_node(self, node: str) -> bool:
        statuses = self._poller.node_statuses
        if statuses and node not in statuses and node not in self._poller.node_registry.nodes:
            return True
        if not self._should_check_node(node):
            return True
        return node not in self._configured_nodes and self._timeouts.is_expired(node)

    def _report_changes(self, changes: Iterable[HealthChange], cluster_name: str) -> None:
        """Write the changes of findings to the history, the log and the logs pipeline."""
        events = []
        for change in filter(should_emit_event, changes):
            self._recorder.record_change(change)
            event = _build_event(change, cluster_name)
            events.append(event)
            log_fields = {
                key: event.attributes[key]
                for key in ("gpu", "slice", "check", "job_id")
                if event.attributes[key]
            }
            self._context.log.info(
                f"health is {LEVEL_NAMES[change.level]}", node=change.node, **log_fields, finding=event.body
            )
        if events:
            self._context.emit_events(self._config, events)

    def _flush_changes(self, due_ns_by_node: dict[str, int]) -> list[tuple[str, Batch]]:
        """Report the store's changes. Return the series of the changed nodes and the due nodes."""
        cluster_name = self._poller.node_registry.cluster
        changes = self._store.pop_changes()
        self._report_changes(changes, cluster_name)
        change_ns_by_node = {
            change.node: round(change.time_seconds * 1000) * NS_PER_MILLISECOND for change in changes
        }
        for node in change_ns_by_node:
            self._metrics_builder.invalidate_levels(node)
        get_node_health = self._store.health_by_node.get
        outputs = [
            (node, batch)
            for node, time_ns in (change_ns_by_node | due_ns_by_node).items()
            for batch in self._metrics_builder.build_batches(
                cluster_name, node, get_node_health(node), time_ns
            )
        ]
        if outputs:
            self._context.record_added_points(sum([len(batch) for _, batch in outputs]))
        return outputs
