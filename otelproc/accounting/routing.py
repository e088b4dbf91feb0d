"""Map the devices of a scrape to the rows of the accounting tables that receive their readings."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from otelproc.accounting.aggregator import UsageAggregator
from otelproc.accounting.history import RunKey, get_run_key
from otelproc.accounting.records import GpuRecord
from otelproc.accounting.store import GpuUsage, NodeUsage, UsageStore
from otelproc.attribution.device_index import DeviceIndex
from otelproc.gpu.device import GpuDevice
from otelproc.pdata.cache import CacheKey
from otelproc.slurm.gres import MAX_GPUS_PER_NODE

NO_USAGE = -1
LINK_DTYPE = np.dtype(
    [
        ("power_fraction", "<f8"),
        # The device's index in its DeviceIndex.
        ("device_index", "<i4"),
        ("device_row", "<i4"),
        ("usage_row", "<i4"),
        # Two exporters can report one GPU. Devices that share a row are processed in successive passes.
        ("pass_index", "<u2"),
        ("is_unallocated", "?"),
    ],
    align=True,
)
"""Connects a device to one usage that receives its readings, or to NO_USAGE if there is none."""


class NodeRoute(NamedTuple):
    node: NodeUsage
    version: int
    """The `NodeUsage.version` for which the route was built."""
    packed_links: bytes
    closed_gpus: Sequence[tuple[RunKey, GpuRecord]]
    """The closed GPUs of the runs to which the samples belong. A late sample can fill one of their gaps."""


def _match_gpu_usages(
    usages: Sequence[GpuUsage], device: GpuDevice, gres_indices: Sequence[int]
) -> list[GpuUsage]:
    """Return those of one run's `usages` that belong to `device`, and name the unnamed ones after it."""
    if gres_indices:
        matches = [usage for usage in usages if usage.gres_index in gres_indices]
    else:
        # The run has the whole node, and the GRES index of the device is unknown.
        matches = [
            usage
            for usage in usages
            if usage.gpu_name == device.name and device.slice in ("", usage.slice_name)
        ]
        if not matches:
            matches = [usage for usage in usages if not usage.gpu_name][:1]
    for usage in matches:
        if not usage.gpu_name:
            usage.gpu_name = device.name
            usage.slice_name = device.slice
    return matches


class SampleRouter:
    def __init__(
        self,
        store: UsageStore,
        aggregator: UsageAggregator,
        get_exporter_name: Callable[[str, int], tuple[str, str] | None],
    ) -> None:
        """`get_exporter_name` takes a node and a GRES index."""
        self._store = store
        self._aggregator = aggregator
        self._get_exporter_name = get_exporter_name
        self._routes_key = CacheKey[dict[str, NodeRoute]]()

    def resolve_route(
        self, pipeline_id: str, name: str, devices: DeviceIndex, time_seconds: float, arrival_seconds: float
    ) -> NodeRoute:
        """Return the route of node `name`, after reopening each closed GPU with a gap at `time_seconds`."""
        routes = devices.cache.get(self._routes_key)
        if routes is None:
            routes = devices.cache[self._routes_key] = {}
        route = routes.get(name)
        if route is None or route.version != route.node.version:
            node = self._store.get_or_create_node(name)
            if pipeline_id not in node.pipeline_ids:
                node.pipeline_ids += (pipeline_id,)
            route = routes[name] = self._build_route(node, devices)
        gpus_to_reopen = [(key, gpu) for key, gpu in route.closed_gpus if gpu.has_gap_at(time_seconds)]
        if gpus_to_reopen:
            for key, gpu in gpus_to_reopen:
                self._aggregator.reopen_gpu_usage(route.node, key, gpu, arrival_seconds)
            route = routes[name] = self._build_route(route.node, devices)
        return route

    def resolve_gpu_names(self, node: NodeUsage) -> None:
        for usage in node.gpu_usages:
            if not usage.is_name_resolved:
                usage.is_name_resolved = True
                usage.gpu_name, usage.slice_name = self._get_exporter_name(node.name, usage.gres_index) or (
                    "",
                    "",
                )
                usage.is_estimate |= bool(usage.slice_name)
                self._store.node_usages.mark_changed(node.name)

    def _build_route(self, node: NodeUsage, devices: DeviceIndex) -> NodeRoute:
        self._store.node_usages.mark_changed(node.name)
        self.resolve_gpu_names(node)
        if len(node.device_rows) > MAX_GPUS_PER_NODE:
            self._store.remove_devices(node)
        usages_by_run: dict[RunKey, list[GpuUsage]] = {}
        for usage in node.gpu_usages:
            usages_by_run.setdefault(usage.run_key, []).append(usage)
        links = []
        closed_keys: dict[RunKey, None] = {}
        pass_counts: dict[tuple[str, int], int] = {}
        for index in devices.indices_by_node[node.name]:
            attribution = devices.attributions[index]
            assert attribution.device
            device_row = self._store.get_or_create_device_row(
                node, attribution.device.name, attribution.device.slice
            )
            matches_by_run = self._bind_device(devices, index, usages_by_run)
            closed_keys |= {key: None for key, matches in matches_by_run.items() if not matches}
            usage_rows = [usage.row for matches in matches_by_run.values() for usage in matches]
            written_rows = [("device", device_row), *(("usage", row) for row in usage_rows)]
            pass_index = max(pass_counts.get(row, 0) for row in written_rows)
            pass_counts |= dict.fromkeys(written_rows, pass_index + 1)
            power_fraction = devices.plan.power_fractions[index]
            links += [
                (power_fraction, index, device_row, usage_row, pass_index, not matches_by_run)
                for usage_row in usage_rows or [NO_USAGE]
            ]
        closed_gpus = tuple(
            (key, gpu)
            for key in closed_keys
            for gpu in self._aggregator.list_closed_gpus(key, node.name)
            if gpu.utilization_gaps or gpu.energy_gaps
        )
        return NodeRoute(node, node.version, np.array(links, LINK_DTYPE).tobytes(), closed_gpus)

    def _bind_device(
        self, devices: DeviceIndex, index: int, usages_by_run: dict[RunKey, list[GpuUsage]]
    ) -> dict[RunKey, list[GpuUsage]]:
        """Return the usages of each run that holds the device `index`, after setting their shares of it."""
        attribution = devices.attributions[index]
        device = attribution.device
        assert device
        shares = {
            get_run_key(job_share.run): job_share.share if job_share.share > 0 else 1
            for job_share in attribution.allocation.job_shares
        }
        matches_by_run = {
            key: _match_gpu_usages(usages_by_run.get(key, ()), device, attribution.gres_indices)
            for key in shares
        }
        for key, matches in matches_by_run.items():
            for usage in matches:
                self._set_device_id(usage, device.uuid or device.pci)
                usage.is_estimate |= devices.is_shared[index]
                columns = self._store.usages[usage.row]
                columns["energy_fraction"] = shares[key] / sum(shares.values()) / len(matches)
                _, _, columns["gpu_share"] = next(reversed(usage.allocation_intervals.values()))
        return matches_by_run

    def _set_device_id(self, usage: GpuUsage, device_id: str) -> None:
        """Set the physical GPU. If it differs, discard the last value of the energy counter.

        A corrected device order changes the GPU, and the counters of two GPUs are unrelated.
        """
        if device_id and usage.device_id not in ("", device_id):
            self._store.usages["energy_sample"][usage.row, 2] = np.nan
        usage.device_id = device_id or usage.device_id
