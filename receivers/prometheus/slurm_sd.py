"""Discover Slurm's nodes as targets, from the polls of the slurm processor."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from otelproc.attribution.node_resolver import CLUSTER_ATTRIBUTE, NODE_ATTRIBUTE
from otelproc.component import Diagnostic, Extension
from otelproc.extensions.cluster_state import ClusterState
from otelproc.extensions.doctor import format_name_list
from otelproc.gpu.device import find_exporter_profiles, identify_device
from otelproc.gpu.extractors import build_metric_matcher
from otelproc.gpu.quantities import METRIC_MAPPINGS
from otelproc.health.inventory_rules import is_in_maintenance
from otelproc.pdata.protobuf import MalformedError
from otelproc.prometheus.exposition import ParsedSeries
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.gres import parse_node_gres
from otelproc.slurm.model import NodeStatus, SlurmNode

from .discovery import DiscoveredTarget, ScrapeFailure, TargetProbe, TargetPublisher, TargetSource
from .discovery_config import SlurmSdConfig

_CHECK_INTERVAL_SECONDS = 1
_REMOVED_NODE_RETENTION_NS = 60 * NS_PER_SECOND
_POWERED_OFF_STATES = frozenset(("FUTURE", "POWERED_DOWN", "POWERING_DOWN", "POWERING_UP"))
"""A node in one of these states runs no job, and its address may belong to another machine."""
_UNKNOWN_STATUS = NodeStatus()
_match_reading = build_metric_matcher(METRIC_MAPPINGS)


class _Endpoint(NamedTuple):
    """Everything that the labels of a target depend on."""

    host: str
    port: int
    cluster: str
    node: SlurmNode | None
    """None if several nodes have the address `host`, so that only the exporter can name a sample's node."""
    partitions: tuple[str, ...]


def _format_list(names: Sequence[str]) -> str:
    """As in Prometheus, the separators at both ends let a pattern match one element at any index."""
    return f",{','.join(names)}," if names else ""


def _build_labels(endpoint: _Endpoint) -> dict[str, str]:
    host = f"[{endpoint.host}]" if ":" in endpoint.host else endpoint.host
    labels = {
        "__address__": f"{host}:{endpoint.port}",
        "__meta_slurm_cluster": endpoint.cluster,
        "__meta_slurm_address": endpoint.host,
    }
    if node := endpoint.node:
        gpu_types = parse_node_gres(node.gres).gpu_types
        labels |= {
            "__meta_slurm_node": node.name,
            "__meta_slurm_hostname": node.hostname,
            "__meta_slurm_partitions": _format_list(endpoint.partitions),
            "__meta_slurm_gres": node.gres,
            "__meta_slurm_gpu_count": str(len(gpu_types)),
            "__meta_slurm_gpu_types": _format_list(sorted(set(gpu_types) - {""})),
        }
    return labels


def _is_gpu_reading(series: ParsedSeries, cluster: ClusterState) -> bool:
    """Return whether `series` has both the metric name and the labels of a known GPU exporter."""
    if any(f"_{series.name}".endswith(f"_{name}") for name in cluster.declared_metrics):
        return True
    profiles = cluster.exporter_profiles
    profile_names = find_exporter_profiles(profiles, series.name)
    device = identify_device(series.labels, ((name, profiles[name]) for name in profile_names))
    return bool(device and _match_reading(device.profile_name, series.name))


class _NodeTarget(DiscoveredTarget):
    def __init__(self, source: SlurmSource, endpoint: _Endpoint) -> None:
        super().__init__(_build_labels(endpoint), source.build_resource_attributes(endpoint))
        self._source = source
        self._endpoint = endpoint

    def validate_series(self, series: Sequence[ParsedSeries]) -> None:
        self._source.validate_series(series)

    async def handle_failure(self, message: str, probe_target: TargetProbe) -> ScrapeFailure | None:
        return await self._source.handle_failure(self._endpoint, message, probe_target)


class SlurmSource(TargetSource):
    def __init__(self, config: SlurmSdConfig, job_name: str, extensions: Sequence[Extension]) -> None:
        clusters = [extension for extension in extensions if isinstance(extension, ClusterState)]
        self._config = config
        self._job_name = job_name
        self._cluster = next(
            cluster for cluster in clusters if config.processor in (None, cluster.processor_id)
        )
        self._has_several_clusters = len(clusters) > 1
        self._poller = self._cluster.poller
        # The stale markers of a removed node are enqueued after the poll that removes it.
        self._poller.removed_node_retention_ns = _REMOVED_NODE_RETENTION_NS
        self._targets: dict[_Endpoint, _NodeTarget] = {}
        self._selected_ports: dict[str, int] = {}
        """The port of each host on which a probe has found the exporter."""
        self._needs_update = True
        self._nodes_with_shared_address: list[str] = []

    def _iter_selected_nodes(self) -> Iterator[tuple[SlurmNode, NodeStatus]]:
        """Until Slurm lists its nodes, use those of the checkpoint, or the sidecar's own node."""
        statuses = self._poller.node_statuses
        local_node = self._poller.source.local_node
        for name, node in self._poller.node_registry.nodes.items():
            if local_node:
                is_listed = name == local_node
            else:
                is_listed = name in statuses if statuses else bool(node.address)
            may_have_gpus = not node.is_described or parse_node_gres(node.gres).gpu_types
            if is_listed and (may_have_gpus or self._config.all_nodes):
                yield node, statuses.get(name, _UNKNOWN_STATUS)

    def _update_targets(self) -> None:
        nodes_by_host = defaultdict(list)
        for node, status in self._iter_selected_nodes():
            if self._poller.source.local_node or status.states.isdisjoint(_POWERED_OFF_STATES):
                nodes_by_host[node.address or node.hostname or node.name].append((node, status))
        self._selected_ports = {
            host: port for host, port in self._selected_ports.items() if host in nodes_by_host
        }
        cluster_name = self._poller.node_registry.cluster
        previous_targets = self._targets
        self._targets = {}
        self._nodes_with_shared_address = []
        for host, nodes in nodes_by_host.items():
            port = self._selected_ports.get(host, self._config.port)
            if len(nodes) == 1:
                node, status = nodes[0]
                endpoint = _Endpoint(host, port, cluster_name, node, status.partitions)
            else:
                self._nodes_with_shared_address += [node.name for node, _ in nodes]
                endpoint = _Endpoint(host, port, cluster_name, None, ())
            self._targets[endpoint] = previous_targets.get(endpoint) or _NodeTarget(self, endpoint)

    async def run(self, publish_targets: TargetPublisher) -> None:
        applied_statuses = None
        applied_version = 0
        while not self._poller.poll_counts.total():
            await asyncio.sleep(0.1)
        while True:
            # The poller replaces `node_statuses` whenever it lists the nodes.
            statuses, version = self._poller.node_statuses, self._poller.node_registry.version
            if self._needs_update or statuses is not applied_statuses or version != applied_version:
                self._needs_update = False
                applied_statuses, applied_version = statuses, version
                self._update_targets()
                publish_targets(list(self._targets.values()))
            await asyncio.sleep(_CHECK_INTERVAL_SECONDS)

    def build_resource_attributes(self, endpoint: _Endpoint) -> Mapping[str, str]:
        attributes = {NODE_ATTRIBUTE: endpoint.node.name} if endpoint.node else {}
        if self._has_several_clusters:
            # Slurm 22.05 does not report the name of a cluster until it has a job.
            attributes[CLUSTER_ATTRIBUTE] = endpoint.cluster or self._cluster.processor_id
        return attributes

    def validate_series(self, series: Sequence[ParsedSeries]) -> None:
        if self._config.fallback_ports:
            series_by_name = {one_series.name: one_series for one_series in series}
            if not any(_is_gpu_reading(one_series, self._cluster) for one_series in series_by_name.values()):
                raise MalformedError("the response has no reading of a known GPU exporter")

    async def handle_failure(
        self, endpoint: _Endpoint, message: str, probe_target: TargetProbe
    ) -> ScrapeFailure | None:
        """Search the other ports for the exporter. If one has it, replace the target of `endpoint`."""
        if endpoint.port != self._selected_ports.get(endpoint.host, self._config.port):
            return None
        ports = dict.fromkeys((self._config.port, *self._config.fallback_ports))
        other_ports = [port for port in ports if port != endpoint.port]
        for port in other_ports:
            if await probe_target(_NodeTarget(self, endpoint._replace(port=port))):
                self._selected_ports[endpoint.host] = port
                self._needs_update = True
                return None
        if other_ports:
            message += f"; no GPU exporter responds on port {' or '.join(map(str, other_ports))} either"
        status = self._poller.node_statuses.get(endpoint.node.name) if endpoint.node else None
        return ScrapeFailure(message, is_expected=status is not None and is_in_maintenance(status))

    def get_diagnostics(self) -> Iterator[Diagnostic]:
        if self._poller.poll_counts["ok"] and not any(self._iter_selected_nodes()):
            message = (
                f"The job {self._job_name} has no targets, because Slurm lists no node with a GPU GRES. "
                "To scrape the nodes without one, set `all_nodes: true` in slurm_sd_configs."
            )
            yield Diagnostic("problem", "discovery", message)
        if self._nodes_with_shared_address:
            message = (
                f"{format_name_list(self._nodes_with_shared_address)} share a NodeAddr, so the job "
                f"{self._job_name} scrapes it once, and the exporter's host label must name the node."
            )
            yield Diagnostic("warning", "discovery", message)
