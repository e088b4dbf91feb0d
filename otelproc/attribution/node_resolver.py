"""Resolve the Slurm node that a data point comes from."""

import socket
from collections.abc import Callable, Mapping, Sequence

from otelproc.gpu.profiles import HOST_LABELS
from otelproc.slurm.node_registry import NodeRegistry, is_loopback

NODE_ATTRIBUTE = "slurm.node.name"
"""The resource attribute with the exact name of the node, which Slurm discovery sets."""
CLUSTER_ATTRIBUTE = "slurm.cluster.name"
"""The resource attribute with the cluster, which Slurm discovery sets if the service has several."""
OTHER_CLUSTER_PREFIX = "the cluster "
"""Precedes the name of another cluster, in place of an unresolved host name."""
_RESOURCE_HOST_KEYS = ("host.name", "k8s.node.name", "server.address", "service.instance.id")


class NodeResolver:
    def __init__(
        self,
        node_registry: NodeRegistry,
        node_from: Sequence[str] = (),
        configured_node: str | None = None,
        get_local_node: Callable[[], str | None] = lambda: None,
    ) -> None:
        """`get_local_node` returns the node name of this host if the job source is local, or else None."""
        self.node_from = node_from
        self._node_registry = node_registry
        self._configured_node = configured_node
        self._get_local_node = get_local_node

    def resolve_node(
        self,
        point_attributes: Mapping[str, str],
        resource_attributes: Mapping[str, str],
        profile_host_labels: Sequence[str] = (),
    ) -> tuple[str | None, str]:
        """Return the node and the host name that matched it, or None and the first candidate host name."""
        cluster = resource_attributes.get(CLUSTER_ATTRIBUTE)
        if cluster and not self._node_registry.is_own_cluster(cluster):
            return None, OTHER_CLUSTER_PREFIX + cluster
        if name := resource_attributes.get(NODE_ATTRIBUTE):
            return (name if name in self._node_registry.nodes else None), name
        if self._configured_node:
            return self._node_registry.find_node_name(self._configured_node), self._configured_node
        attribute_values = [
            *(point_attributes.get(key) or resource_attributes.get(key) for key in self.node_from),
            *map(point_attributes.get, (*profile_host_labels, *HOST_LABELS)),
            *map(resource_attributes.get, _RESOURCE_HOST_KEYS),
        ]
        hosts = [host for host in attribute_values if host]
        for host in hosts:
            if node := self._node_registry.find_node_name(host):
                return node, host
        has_local_hostname = resource_attributes.get("host.name") == socket.gethostname()
        instance_id = resource_attributes.get("service.instance.id", "")
        local_node = self._get_local_node()
        if local_node and (has_local_hostname or is_loopback(instance_id)):
            return local_node, local_node
        return None, hosts[0] if hosts else ""
