"""Find the series that GPU exporters stored in Prometheus, and fetch them by Slurm node."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from otelproc.attribution.node_resolver import NodeResolver
from otelproc.gpu.device import GpuDevice, find_exporter_profiles, identify_device
from otelproc.gpu.extractors import build_metric_matcher
from otelproc.gpu.profiles import EXPORTER_PROFILES, HOST_LABELS, ExporterProfile
from otelproc.gpu.quantities import AVERAGED_METRICS, METRIC_MAPPINGS, Quantity
from otelproc.reports.model import QueryError
from otelproc.reports.prometheus.client import PrometheusClient, SampleSeries, SeriesLabels, build_matcher
from otelproc.runtime.arrays import FloatArray
from otelproc.slurm.node_registry import NodeRegistry

JOB_LABELS = ("hpc_job", "job_id")
JOB_ID_METRIC = "nvidia_gpu_jobId"
"""Jobstats' exporter reports the job of a GPU as the value of this metric."""
_CLUSTER_LABELS = ("slurm_cluster", "cluster")
_IMPORTED_QUANTITIES = (
    *(Quantity.UTILIZATION, Quantity.ENGINE_ACTIVITY, Quantity.MEDIA_ACTIVITY),
    *(Quantity.POWER, Quantity.ENERGY, Quantity.MEMORY_USED),
)
_INDEX_MARGIN_SECONDS = 30 * 86400
"""A host name of two clusters is detected even if one of them has no samples for this long."""

match_metric = build_metric_matcher(
    {
        profile_name: [
            (name, mapping)
            for name, mapping in mappings
            # Only partitions need the averaged metrics, and partitions are not imported.
            if mapping.quantity in _IMPORTED_QUANTITIES and name not in AVERAGED_METRICS
        ]
        for profile_name, mappings in METRIC_MAPPINGS.items()
    }
)


class ExporterSeries(NamedTuple):
    labels: SeriesLabels
    device: GpuDevice
    time_seconds: FloatArray
    values: FloatArray


@lru_cache(maxsize=1024)
def _find_profiles(metric_name: str) -> list[tuple[str, ExporterProfile]]:
    names = find_exporter_profiles(EXPORTER_PROFILES, metric_name)
    return [(name, EXPORTER_PROFILES[name]) for name in names]


def _has_mapping(metric_name: str) -> bool:
    return any(match_metric(name.partition("/")[0], metric_name) for name, _ in _find_profiles(metric_name))


def _join_matchers(matchers: Iterable[str]) -> str:
    return f"{{{','.join(matchers)}}}"


def _parse_domain(host: str) -> str:
    """Return the domain of a host name that may have a port, or "" for a short name or an address."""
    _, _, domain = host.lower().rpartition("://")[2].partition(":")[0].partition(".")
    return "" if domain[-1:].isdigit() else domain.rstrip(".")


def _decode_samples(series: SampleSeries) -> FloatArray:
    """Return a row of times and a row of values."""
    try:
        return np.array(series.list_numbers(), np.float64).reshape(-1, 2).T
    except ValueError:
        raise QueryError(
            f"Prometheus returned a sample of {series.labels.get('__name__')} that is not a number"
        ) from None


class ExporterSeriesSource:
    """The constructor reads Prometheus's index for the time range."""

    def __init__(
        self,
        prometheus: PrometheusClient,
        node_registry: NodeRegistry,
        since_seconds: float,
        until_seconds: float,
    ) -> None:
        self._prometheus = prometheus
        self._node_registry = node_registry
        self._node_resolver = NodeResolver(node_registry)
        self._index_range = (
            max(0, since_seconds - _INDEX_MARGIN_SECONDS),
            until_seconds + _INDEX_MARGIN_SECONDS,
        )
        self._hosts_by_label_and_node: dict[str, dict[str, set[str]]] = {}
        self.ambiguous_nodes: set[str] = set()
        """The nodes whose host name occurs in several clusters or domains."""
        self.has_job_ids = False
        metric_names = [
            name
            for name in prometheus.fetch_label_values("__name__", None, *self._index_range)
            if name == JOB_ID_METRIC or _has_mapping(name)
        ]
        self._matchers = [build_matcher("__name__", metric_names)]
        if metric_names:
            self._load_hosts(metric_names, self._select_cluster())
            self.has_job_ids = JOB_ID_METRIC in metric_names or any(map(self._fetch_label_values, JOB_LABELS))

    def _fetch_label_values(self, label: str, *matchers: str) -> list[str]:
        selector = _join_matchers([*self._matchers, *matchers])
        return self._prometheus.fetch_label_values(label, selector, *self._index_range)

    def _select_cluster(self) -> list[str]:
        """Exclude other clusters if a label names this one. Otherwise return a matcher for each cluster."""
        cluster_matchers: list[str] = []
        for label in _CLUSTER_LABELS:
            clusters = self._fetch_label_values(label)
            if names := [name for name in clusters if name.lower() == self._node_registry.cluster.lower()]:
                self._matchers.append(build_matcher(label, [*names, ""]))
                return []
            if len(clusters) > 1 and not cluster_matchers:
                cluster_matchers = [build_matcher(label, [name]) for name in clusters]
        return cluster_matchers

    def _fetch_hosts_by_node(self, label: str, *matchers: str) -> dict[str, set[str]]:
        hosts_by_node: dict[str, set[str]] = defaultdict(set)
        for host in self._fetch_label_values(label, *matchers):
            if node := self._node_registry.find_node_name(host):
                hosts_by_node[node].add(host)
        return hosts_by_node

    def _load_hosts(self, metric_names: Iterable[str], cluster_matchers: Iterable[str]) -> None:
        profile_labels = [
            label for name in metric_names for _, profile in _find_profiles(name) for label in profile.host
        ]
        for label in dict.fromkeys(filter(str.isidentifier, (*profile_labels, *HOST_LABELS, "instance"))):
            if hosts_by_node := self._fetch_hosts_by_node(label):
                self._hosts_by_label_and_node[label] = hosts_by_node
            for node, hosts in hosts_by_node.items():
                if len(set(map(_parse_domain, hosts)) - {""}) > 1:
                    self.ambiguous_nodes.add(node)
        previous_nodes: set[str] = set()
        for matcher in cluster_matchers:
            nodes = {
                node
                for label in self._hosts_by_label_and_node
                for node in self._fetch_hosts_by_node(label, matcher)
            }
            self.ambiguous_nodes |= nodes & previous_nodes
            previous_nodes |= nodes

    def has_node(self, node: str) -> bool:
        return any(node in hosts_by_node for hosts_by_node in self._hosts_by_label_and_node.values())

    def fetch_series(
        self, nodes: Collection[str], since_seconds: float, until_seconds: float
    ) -> dict[str, list[ExporterSeries]]:
        """Return the series of each of `nodes`, with one query for each host label."""
        series_by_node: dict[str, list[ExporterSeries]] = {node: [] for node in nodes}
        matchers = list(self._matchers)
        for label, hosts_by_node in self._hosts_by_label_and_node.items():
            hosts = sorted(host for node in nodes for host in hosts_by_node.get(node, ()))
            if not hosts:
                continue
            selector = _join_matchers([*matchers, build_matcher(label, hosts)])
            matchers.append(build_matcher(label, hosts, "!~"))
            for series in self._prometheus.fetch_samples(selector, since_seconds, until_seconds):
                labels = series.labels
                device = identify_device(labels, _find_profiles(labels.get("__name__", "")))
                if not (device and device.has_readings):
                    continue
                node, _ = self._node_resolver.resolve_node(
                    labels,
                    {"service.instance.id": labels.get("instance", "")},
                    EXPORTER_PROFILES[device.profile_name].host,
                )
                if node in series_by_node:
                    series_by_node[node].append(ExporterSeries(labels, device, *_decode_samples(series)))
        return series_by_node
