"""The GPU status extension: the latest sample of each GPU of a cluster, and the reports based on it."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

from otelproc.accounting.query import ReportQuery
from otelproc.component import Context, Diagnostic, Extension, ExtensionScope
from otelproc.extensions import doctor
from otelproc.extensions.cluster_config import SlurmConfig
from otelproc.extensions.cluster_state import ClusterState
from otelproc.extensions.gpu_status_cache import GpuStatusCache
from otelproc.extensions.gpu_status_reader import GpuStatusReader
from otelproc.reports import gpus, nodes
from otelproc.reports.model import Caller, Column, Report
from otelproc.reports.runs import parse_report_query

_NODES_PER_STEP = 128
"""A report yields the event loop to the receivers after this many nodes."""


class GpuStatusExtension(Extension):
    """Processors write to `status_cache`. Only reports and diagnostics read it, so no data flows backward."""

    scope = ExtensionScope.PROCESSOR
    processor_type = "slurm"

    def __init__(
        self,
        config: SlurmConfig,
        context: Context,
        cluster: ClusterState,
        earlier_instances: Sequence[GpuStatusExtension],
    ) -> None:
        self._config = config
        self._clock = context.clock
        self._cluster = cluster
        self.status_cache = GpuStatusCache()
        self._reader = GpuStatusReader(self.status_cache, cluster, context.clock, config.expect_all_nodes)
        self._instances: list[GpuStatusExtension] = (
            earlier_instances[0]._instances if earlier_instances else []
        )
        """All instances share this list, because the one that serves the report covers every cluster."""
        self._instances.append(self)

    def _select_instances(self, query: ReportQuery) -> list[GpuStatusExtension]:
        """Omit an instance without samples if another has its cluster, as that of a logs pipeline does."""
        instances: list[GpuStatusExtension] = []
        for instance in sorted(self._instances, key=lambda instance: not instance.status_cache.nodes):
            cluster_name = instance._reader.cluster_name
            is_duplicate = any(other._reader.cluster_name == cluster_name for other in instances)
            if query.cluster in ("", cluster_name) and (instance.status_cache.nodes or not is_duplicate):
                instances.append(instance)
        return sorted(instances, key=lambda instance: instance._reader.cluster_name)

    async def _iter_nodes(self, query: ReportQuery) -> AsyncIterator[tuple[GpuStatusReader, str]]:
        """Yield each node that `query` selects once, with a reader that has its samples if any does."""
        readers_by_cluster: dict[str, list[GpuStatusReader]] = {}
        for instance in self._select_instances(query):
            readers_by_cluster.setdefault(instance._reader.cluster_name, []).append(instance._reader)
        for first_reader, *other_readers in readers_by_cluster.values():
            readers_by_node = dict.fromkeys(first_reader.list_nodes(query), first_reader)
            for reader in other_readers:
                for node in reader.list_nodes(query):
                    if not readers_by_node.setdefault(node, reader).is_reporting(node):
                        readers_by_node[node] = reader
            for index, (node, reader) in enumerate(readers_by_node.items(), 1):
                yield reader, node
                if index % _NODES_PER_STEP == 0:
                    await asyncio.sleep(0)

    async def build_gpu_report(self, parameters: Mapping[str, str], caller: Caller) -> Report:
        """With the parameter `by=node`, the report has one row for each node instead of each GPU."""
        is_by_node = parameters.get("by") == "node"
        query = parse_report_query({**parameters, "by": "run"} if is_by_node else parameters, caller)
        has_samples = any(instance._reader.has_samples() for instance in self._instances)
        if is_by_node:
            report = await self._build_node_report(query, caller, has_samples)
        else:
            rows = [
                row
                async for reader, node in self._iter_nodes(query)
                for row in reader.build_gpu_rows(node, caller)
            ]
            report = await asyncio.to_thread(gpus.build_gpu_report, rows, query, has_samples)
        for instance in self._select_instances(query):
            instance.mark_if_partial(report, has_prometheus_reader=not is_by_node)
        return report

    async def _build_node_report(self, query: ReportQuery, caller: Caller, has_samples: bool) -> Report:
        node_rows = []
        finding_rows: list[dict[str, Any]] = []
        partitions = set(query.partition.split(","))
        async for reader, node in self._iter_nodes(query):
            if not query.partition or not partitions.isdisjoint(reader.get_partitions(node)):
                node_row, node_finding_rows = reader.build_node_row(node, caller)
                node_rows.append(node_row)
                finding_rows += node_finding_rows
        return nodes.build_node_report(
            node_rows,
            finding_rows,
            clusters=sorted({instance._reader.cluster_name for instance in self._instances} - {""}),
            has_samples=has_samples,
            has_health_checks=any(
                instance.status_cache.health_stores for instance in self._select_instances(query)
            ),
        )

    def mark_if_partial(self, report: Report, has_prometheus_reader: bool = True) -> None:
        """Add a note to `report` if this instance does not receive the samples of every GPU node."""
        node_registry = self._cluster.poller.node_registry
        local_node = self._cluster.poller.source.local_node
        now_ns = self._clock.read_ns()
        gpu_nodes = [node for node in node_registry.nodes if node_registry.get_node_gres(node).gpu_types]
        reporting_count = sum(self.status_cache.is_reporting(node, now_ns) for node in gpu_nodes)
        if local_node:
            coverage = f"monitors only {local_node}"
        elif reporting_count < len(gpu_nodes):
            coverage = f"receives samples from {reporting_count} of the {len(gpu_nodes)} GPU nodes"
        else:
            return
        if len(self._instances) > 1 and not local_node and node_registry.cluster:
            coverage += f" of {node_registry.cluster}"
        advice = " Use --prometheus to read the data of all instances." if has_prometheus_reader else ""
        report.notes.append(f"Partial: this otelproc {coverage}.{advice}")
        report.facts.append((Column("partial", "", hidden=True), True))

    def get_diagnostics(self) -> Iterator[Diagnostic]:
        now_ns = self._clock.read_ns()
        uptime_ns = self._cluster.get_uptime_ns()
        yield from doctor.check_hosts(
            self.status_cache, self._cluster.poller.node_registry, now_ns, uptime_ns
        )
        if self._config.expect_all_nodes and not self._cluster.poller.source.local_node:
            yield from doctor.check_node_coverage(self.status_cache, self._cluster.poller, now_ns, uptime_ns)
        yield from doctor.check_mappings(self.status_cache, self._cluster.mapper, now_ns)
        yield from doctor.check_gpu_statuses(self.status_cache, now_ns)
        yield from doctor.list_unrecognized_metrics(self.status_cache)
