"""Map host names and addresses to Slurm nodes."""

import ipaddress
from collections.abc import Iterable, Mapping, MutableMapping
from functools import lru_cache
from sys import intern

from otelproc.slurm.gres import NodeGres, parse_node_gres
from otelproc.slurm.model import SlurmNode

_MAX_HOST_LENGTH = 300
_LOOPBACK_NAMES = ("localhost", "localhost4", "localhost6", "ip6-localhost")


@lru_cache(maxsize=1024)
def _normalize_hostname(host: str) -> tuple[str, ...]:
    """Return the lower-case host without scheme or port, followed by its short name if that differs.

    The result is empty for a loopback name or address.
    """
    host = host.strip().lower().rpartition("://")[2].partition("/")[0]
    if host.startswith("["):
        host = host[1:].partition("]")[0]
    elif host.count(":") == 1:
        host = host.partition(":")[0]
    if ":" in host or host[:1].isdigit():
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            pass
        else:
            address = getattr(address, "ipv4_mapped", None) or address
            return () if address.is_loopback or address.is_unspecified else (str(address),)
    short_name = host.partition(".")[0]
    if not short_name or short_name in _LOOPBACK_NAMES:
        return ()
    return tuple(dict.fromkeys((host.rstrip("."), short_name)))


def is_loopback(host: str) -> bool:
    return bool(host) and not _normalize_hostname(host[:_MAX_HOST_LENGTH])


def _add_to_index(index: dict[str, str | None], hostname: str, node_name: str) -> None:
    if index.setdefault(intern(hostname), node_name) != node_name:
        index[hostname] = None


class NodeRegistry:
    def __init__(
        self,
        aliases: Mapping[str, str],
        cluster: str | None = None,
        move_times_ns: MutableMapping[str, int] | None = None,
        processor_id: str = "",
    ) -> None:
        self._processor_id = processor_id
        self.cluster = cluster or ""
        self.has_configured_cluster = bool(cluster)
        self.move_times_ns = {} if move_times_ns is None else move_times_ns
        """For each node that has moved to another machine, the time at which the move was detected."""
        self.observed_gpu_counts: dict[str, int] = {}
        """The number of GPUs that each node's exporters report."""
        self.nodes: dict[str, SlurmNode] = {}
        self.version = 0
        """Incremented whenever the result of a lookup may have changed."""
        self._aliases = {
            hostnames[0]: node for host, node in aliases.items() if (hostnames := _normalize_hostname(host))
        }
        # In these two indexes, None means that several nodes have the name.
        self._nodes_by_full_name: dict[str, str | None] = {}
        self._nodes_by_short_name: dict[str, str | None] = {}

    def set_default_cluster(self, name: str) -> None:
        if name and not self.cluster:
            self.cluster = name
            self.version += 1

    def is_own_cluster(self, name: str) -> bool:
        """The id of the slurm processor identifies a cluster whose name Slurm has not reported yet."""
        return name in (self.cluster, self._processor_id)

    def record_moves(self, nodes: Iterable[SlurmNode], listed_ns: int) -> None:
        for node in nodes:
            previous = self.nodes.get(node.name)
            if not (node.machine_name and previous and previous.is_described):
                continue
            if previous.machine_name != node.machine_name:
                self.move_times_ns[node.name] = listed_ns

    def replace_nodes(self, nodes: Iterable[SlurmNode]) -> None:
        nodes_by_name = {node.name: node for node in nodes}
        if nodes_by_name != self.nodes:
            self.nodes = {}
            self._nodes_by_full_name = {}
            self._nodes_by_short_name = {}
            for node in nodes_by_name.values():
                self.add_node(node)

    def add_node(self, node: SlurmNode) -> None:
        self.nodes[node.name] = node
        self.version += 1
        for host in {node.name, node.hostname, node.address, node.machine_name}:
            if host and (hostnames := _normalize_hostname(host)):
                _add_to_index(self._nodes_by_full_name, hostnames[0], node.name)
                _add_to_index(self._nodes_by_short_name, hostnames[-1], node.name)

    def find_node_name(self, host: str) -> str | None:
        """Return the name of the node that `host` identifies, or None unless exactly one node matches."""
        hostnames = _normalize_hostname(host[:_MAX_HOST_LENGTH])
        if alias := next(filter(None, map(self._aliases.get, hostnames)), None):
            hostnames = _normalize_hostname(alias)
        if not hostnames:
            return None
        return self._nodes_by_full_name.get(hostnames[0], self._nodes_by_short_name.get(hostnames[-1]))

    def get_gres_count(self, name: str) -> int:
        """Return the number of GPUs in the node's GRES."""
        node = self.nodes.get(name)
        return len(parse_node_gres(node.gres).gpu_types) if node else 0

    def is_unmanaged(self, name: str) -> bool:
        """Return whether the node is known to have no GPU GRES, so that Slurm does not allocate its GPUs."""
        node = self.nodes.get(name)
        return node is not None and node.is_described and not parse_node_gres(node.gres).gpu_types

    def get_node_gres(self, name: str) -> NodeGres:
        """Return the node's GRES or, for a node with no GPU GRES, the GPUs that its exporters report."""
        if self.is_unmanaged(name):
            return NodeGres(("",) * self.observed_gpu_counts.get(name, 0))
        node = self.nodes.get(name)
        return parse_node_gres(node.gres if node else "")
