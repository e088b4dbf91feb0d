"""Combine the latest samples of a cluster's GPUs with their current allocations, into rows of reports."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from otelproc.accounting.query import ReportQuery
from otelproc.attribution.intervals import GpuAllocation
from otelproc.extensions.cluster_state import ClusterState
from otelproc.extensions.gpu_status_cache import GpuStatusCache
from otelproc.gpu.device import GpuDevice
from otelproc.health.results import OK
from otelproc.health.state import EntityHealth
from otelproc.reports import gpus, nodes
from otelproc.reports.health import iter_finding_rows
from otelproc.reports.model import Caller
from otelproc.runtime.clock import Clock
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.model import NodeStatus

_UNKNOWN_NODE_STATUS = NodeStatus()


class _NodeAttribution(NamedTuple):
    inputs: object
    """The values from which the other fields were computed."""
    mapping: str
    labels: list[str]
    allocations: list[GpuAllocation]


class _NodeGpus(NamedTuple):
    """The current GPUs of a node. Each list has one element for each GPU."""

    mapping: str
    rows: Sequence[int] = ()
    devices: Sequence[GpuDevice] = ()
    labels: Sequence[str] = ()
    allocations: Sequence[GpuAllocation] = ()
    has_readings: Sequence[bool] = ()
    """False if the readings were taken before the allocation changed, and so belong to another job."""


def _get_finding_levels(entities: Sequence[EntityHealth], *keys: tuple[str, str]) -> dict[str, int]:
    """Return the level of each check with a finding on an entity whose name and slice are in `keys`."""
    return {
        check_name: finding.level
        for entity in entities
        if (entity.name, entity.slice) in keys
        for check_name, finding in entity.active_findings.items()
    }


def _get_highest_level(entities: Sequence[EntityHealth], gpu_name: str, slice_name: str) -> int:
    """A finding on a GPU applies to each of its slices."""
    return max(_get_finding_levels(entities, (gpu_name, ""), (gpu_name, slice_name)).values(), default=OK)


def _list_jobs(allocation: GpuAllocation) -> list[Mapping[str, str]]:
    return [job_share.run.attributes._asdict() for job_share in allocation.job_shares]


class GpuStatusReader:
    def __init__(
        self, status_cache: GpuStatusCache, cluster: ClusterState, clock: Clock, expect_all_nodes: bool
    ) -> None:
        self._status_cache = status_cache
        self._poller = cluster.poller
        self._mapper = cluster.mapper
        self._clock = clock
        self._expect_all_nodes = expect_all_nodes
        self._attributions_by_node: dict[str, _NodeAttribution] = {}
        """Attribution is most of the cost of a report, and changes only with a node's jobs or mapping."""
        self._sorted_nodes: dict[str, None] = {}

    @property
    def cluster_name(self) -> str:
        return self._poller.node_registry.cluster

    def is_reporting(self, node: str) -> bool:
        return self._status_cache.is_reporting(node, self._clock.read_ns())

    def has_samples(self) -> bool:
        return any(map(self.is_reporting, self._status_cache.nodes))

    def get_partitions(self, node: str) -> tuple[str, ...]:
        return self._poller.node_statuses.get(node, _UNKNOWN_NODE_STATUS).partitions

    def _is_monitored(self, node: str) -> bool:
        """Return whether this instance receives samples from `node`, or should."""
        node_registry = self._poller.node_registry
        if node in self._status_cache.nodes:
            return node in node_registry.nodes or self.is_reporting(node)
        local_node = self._poller.source.local_node
        is_expected = node == local_node if local_node else self._expect_all_nodes
        if is_expected and node_registry.get_gres_count(node):
            return True
        return bool(self._status_cache.list_entities_with_findings(node))

    def list_nodes(self, query: ReportQuery) -> list[str]:
        """Return the monitored nodes that `query` selects, in natural order."""
        names = self._poller.node_registry.nodes.keys() | self._status_cache.nodes
        names.update(*(store.nodes for store in self._status_cache.health_stores))
        if names != self._sorted_nodes.keys():
            self._sorted_nodes = dict.fromkeys(sorted(names, key=gpus.get_natural_sort_key))
        return [node for node in self._sorted_nodes if query.matches_node(node) and self._is_monitored(node)]

    def _attribute_devices(self, node: str, devices: Sequence[GpuDevice], now_ns: int) -> _NodeAttribution:
        allocation_index = self._poller.allocation_index
        time_ns = now_ns if self._poller.failure else allocation_index.watermark_ns
        node_allocation = allocation_index.get_node_allocation(node, time_ns)
        mapper = self._mapper
        inputs = (mapper.get_version(node), self._poller.node_registry.version, node_allocation, devices)
        attribution = self._attributions_by_node.get(node)
        if not attribution or attribution.inputs != inputs:
            attribution = self._attributions_by_node[node] = _NodeAttribution(
                inputs,
                str(mapper.get_status(node) or ""),
                [f"{device.name}/{device.slice}" if device.slice else device.name for device in devices],
                [mapper.attribute_device(node, device, node_allocation).allocation for device in devices],
            )
        return attribution

    def _read_gpus(self, node: str) -> _NodeGpus:
        now_ns = self._clock.read_ns()
        rows = self._status_cache.list_current_rows(node, now_ns)
        if not rows:
            return _NodeGpus("")
        samples = self._status_cache.get_attributions(rows)
        devices = [sample.device for sample in samples if sample.device]
        _, mapping, labels, allocations = self._attribute_devices(node, devices, now_ns)
        has_readings = [
            sample.allocation == allocation for sample, allocation in zip(samples, allocations, strict=True)
        ]
        return _NodeGpus(mapping, rows, devices, labels, allocations, has_readings)

    def build_gpu_rows(self, node: str, caller: Caller) -> Iterator[dict[str, Any]]:
        mapping, *columns = self._read_gpus(node)
        entities = self._status_cache.list_entities_with_findings(node)
        for row, device, label, allocation, has_readings in zip(*columns, strict=True):
            finding_levels = _get_finding_levels(entities, ("", ""), (device.name, device.slice))
            fields: dict[str, str | None] = {
                "cluster": self.cluster_name,
                "node": node,
                "gpu": label,
                "model": device.model,
                "uuid": device.uuid,
                "state": allocation.state,
                "reason": allocation.reason,
                "mapping": mapping,
                "finding": gpus.format_findings(finding_levels),
            }
            readings = self._status_cache.read_status(row).readings if has_readings else {}
            values_by_name = {str(quantity): value for quantity, value in readings.items()}
            yield gpus.build_gpu_status_row(fields, _list_jobs(allocation), values_by_name, caller)

    def _list_missing_labels(self, node: str, labels: Sequence[str]) -> list[str]:
        """Return the indices of the GPUs in the node's GRES that have no samples, if they can be told."""
        gres = self._poller.node_registry.get_node_gres(node)
        if len(labels) >= len(gres.gpu_types) or (labels and gres.has_mig):
            return []
        expected_labels = set(map(str, range(len(gres.gpu_types))))
        return list(expected_labels.difference(labels)) if expected_labels.issuperset(labels) else []

    def build_node_row(self, node: str, caller: Caller) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Return the row of `node` and the rows of its findings."""
        mapping, rows, devices, labels, allocations, has_readings = self._read_gpus(node)
        entities = self._status_cache.list_entities_with_findings(node)
        utilizations = self._status_cache.read_utilizations(rows)
        summaries = []
        previous_allocation = None
        for device, label, allocation, is_current, utilization in zip(
            devices, labels, allocations, has_readings, utilizations, strict=True
        ):
            if allocation is not previous_allocation:
                previous_allocation = allocation
                visible_jobs = gpus.select_visible_jobs(_list_jobs(allocation), caller)
                is_visible = bool(visible_jobs) or not allocation.job_shares
                jobs = tuple([(job["job_id"], job["username"]) for job in visible_jobs])
            is_known = is_current and is_visible and not math.isnan(utilization)
            level = _get_highest_level(entities, device.name, device.slice) if entities else OK
            summaries.append(
                nodes.GpuSummary(label, allocation.state, utilization if is_known else None, level, jobs)
            )
        summaries += (
            nodes.GpuSummary(label, nodes.STALE_STATE, None, _get_highest_level(entities, label, ""), ())
            for label in self._list_missing_labels(node, labels)
        )
        cluster_name = self.cluster_name
        finding_rows = [row | {"cluster": cluster_name} for row in iter_finding_rows(node, entities, caller)]
        arrival_ns, _ = self._status_cache.last_arrivals.get(node, (0, 0))
        fields = {
            "cluster": cluster_name,
            "node": node,
            "partitions": self.get_partitions(node),
            "mapping": mapping,
            "last_sample": arrival_ns // NS_PER_SECOND or None,
        }
        return nodes.build_node_row(fields, summaries, finding_rows), finding_rows
