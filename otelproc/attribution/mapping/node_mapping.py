"""One node's mapping from its GPUs to Slurm's GRES indices, and the status of that mapping."""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from otelproc.attribution.intervals import (
    FREE_ALLOCATION,
    GpuAllocation,
    JobShare,
    NodeAllocation,
    build_gpu_allocation,
    build_unknown_gpu_allocation,
)
from otelproc.attribution.mapping.order_checker import OrderEvidence
from otelproc.gpu.device import GpuDevice
from otelproc.gpu.device_order import DeviceOrder
from otelproc.gpu.registry import GpuRegistry, RegisteredGpu
from otelproc.slurm.model import JobRun

SLICED_GPUS = "slices_not_placed"
EXTRA_GPUS = "more_gpus_than_slurm"
MISSING_GPUS = "fewer_gpus_than_slurm"
UNUSABLE_ORDER = "device_order_unusable"
CONTRADICTED_ORDER = "device_order_contradicted"
UNMAPPED_DEVICE = "device_not_placed"


class MappingStatus(StrEnum):
    CONFIGURED = "configured"
    DISCOVERED = "discovered"
    INFERRED = "inferred"
    ASSUMED = "assumed"
    CONTRADICTED = "contradicted"


class IndexMismatch(NamedTuple):
    """An indication in a node's samples that the exporter's indices differ from Slurm's."""

    reason: str
    absent_since_ns: int
    """The time since which the samples no longer show the mismatch, or 0 while they do."""


class GpuAttribution(NamedTuple):
    allocation: GpuAllocation
    gres_indices: tuple[int, ...] = ()
    """Empty if the indices are unknown. A GPU with MIG slices has one index for each slice."""


_parse_order = lru_cache(maxsize=256)(DeviceOrder)


def _merge_slice_allocations(slice_allocations: Sequence[GpuAllocation]) -> GpuAllocation:
    """Return the allocation of a whole GPU, given the allocations of its slices."""
    if len(slice_allocations) == 1:
        return slice_allocations[0]
    shares: Counter[JobRun] = Counter()
    for allocation in slice_allocations:
        if allocation.reason:
            return allocation
        for run, share in allocation.job_shares:
            shares[run] += share / len(slice_allocations)  # type: ignore[assignment]
    return build_gpu_allocation(JobShare(run, share) for run, share in shares.items())


class NodeMapping(msgspec.Struct, array_like=True, gc=False):
    """The fields are stored by position, so their order must not change."""

    registry: GpuRegistry = msgspec.field(default_factory=GpuRegistry)
    gres_count: int = 0
    """The number of GPUs in the node's GRES, or 0."""
    source: MappingStatus = MappingStatus.ASSUMED
    """The origin of `order_entries`."""
    order_entries: tuple[str, ...] = ()
    """If this is empty and `source` is not ASSUMED, the source is unreadable or ambiguous."""
    mismatch: IndexMismatch | None = None
    evidence: OrderEvidence = msgspec.field(default_factory=OrderEvidence)
    changed_ns: int = 0
    """The time of the sample that last changed `registry`. Older samples cannot change it back."""

    @property
    def order(self) -> DeviceOrder | None:
        has_valid_length = self.order_entries and self.gres_count in (0, len(self.order_entries))
        return _parse_order(self.order_entries) if has_valid_length else None

    def _get_source_error(self) -> str:
        if self.order:
            return ""
        reason = self.mismatch.reason if self.mismatch else ""
        if self.source is not MappingStatus.ASSUMED and reason != EXTRA_GPUS:
            return UNUSABLE_ORDER
        return reason

    def get_unknown_reason(self) -> str:
        """Return the reason why no GPU of the node can be mapped, or an empty string."""
        if self.evidence.is_contradicted:
            return CONTRADICTED_ORDER
        return "" if self.evidence.inferred_indices else self._get_source_error()

    def get_status(self) -> MappingStatus:
        if self.get_unknown_reason():
            return MappingStatus.CONTRADICTED
        inferred_indices = self.evidence.inferred_indices
        confirms_order = self.order and inferred_indices == list(self.get_source_indices().values())
        return MappingStatus.INFERRED if inferred_indices and not confirms_order else self.source

    def _find_source_indices(self, device: GpuDevice, gpu: RegisteredGpu | None) -> list[int]:
        index = gpu.index if gpu else None
        if order := self.order:
            uuid = device.uuid or (gpu.uuid if gpu else "")
            pci = device.pci or (gpu.pci if gpu else "")
            return order.find_gres_indices(replace(device, index=index, uuid=uuid, pci=pci))
        # The exporters of two vendors both number their GPUs from 0, so an index can be ambiguous.
        is_unique = sum(other_gpu.index == index for other_gpu in self.registry.gpus) == 1
        return [index] if index is not None and is_unique else []

    def get_source_indices(self) -> dict[RegisteredGpu, int]:
        """Return the index of each undivided GPU by the configured, discovered or assumed order."""
        if self._get_source_error():
            return {}
        source_indices = {}
        for gpu in self.registry.get_members():
            indices = self._find_source_indices(_build_device(gpu), gpu)
            if len(indices) == 1:
                source_indices[gpu] = indices[0]
        return source_indices

    def find_gres_indices(self, device: GpuDevice, gpu: RegisteredGpu | None) -> list[int]:
        if self.get_unknown_reason():
            return []
        if inferred_indices := self.evidence.inferred_indices:
            members = self.registry.get_members()
            return [inferred_indices[members.index(gpu)]] if gpu and gpu in members else []
        return self._find_source_indices(device, gpu)

    def get_exporter_names(self) -> dict[int, tuple[str, str] | None]:
        """Return the exporter's name and slice for the GRES indices of the registered GPUs."""
        names: dict[int, tuple[str, str] | None] = {}
        order = None if self.evidence.inferred_indices else self.order
        for gpu in self.registry.get_members():
            for index in self.find_gres_indices(_build_device(gpu), gpu):
                instance_id = (order and order.get_instance_id(index)) or gpu.partition
                names[index] = (gpu.name, instance_id) if gpu.name else None
        return names

    def attribute_device(self, device: GpuDevice, node_allocation: NodeAllocation) -> GpuAttribution:
        if indices := self.find_gres_indices(device, self.registry.find_gpu(device)):
            slice_allocations = [
                node_allocation.gpu_allocations.get(index, node_allocation.default_gpu_allocation)
                for index in indices
            ]
            return GpuAttribution(_merge_slice_allocations(slice_allocations), tuple(indices))
        reason = self.get_unknown_reason()
        if self.order and not reason:
            return GpuAttribution(build_unknown_gpu_allocation(UNMAPPED_DEVICE))
        if not node_allocation.gpu_allocations:
            return GpuAttribution(node_allocation.default_gpu_allocation)
        distinct_allocations = {
            node_allocation.gpu_allocations.get(index, FREE_ALLOCATION) for index in range(self.gres_count)
        }
        # A job that holds every GRES index holds this GPU too, unless the node has GPUs that Slurm does
        # not manage.
        has_extra_gpus = self.mismatch is not None and self.mismatch.reason == EXTRA_GPUS
        if not has_extra_gpus and len(distinct_allocations) == 1:
            (allocation,) = distinct_allocations
            if allocation.state == "allocated":
                return GpuAttribution(allocation)
        return GpuAttribution(build_unknown_gpu_allocation(reason or UNMAPPED_DEVICE))

    def attribute_unmanaged_device(
        self, device: GpuDevice, node_allocation: NodeAllocation
    ) -> GpuAttribution:
        """On a node with no GPU GRES, every GPU belongs to the job that holds the whole node."""
        members = self.registry.get_members()
        gpu = self.registry.find_gpu(device)
        indices = (members.index(gpu),) if gpu and gpu in members else ()
        allocation = node_allocation.whole_node_allocation
        is_exclusive = allocation.state == "allocated" and node_allocation.gpu_allocations
        if allocation.job_shares and not is_exclusive:
            return GpuAttribution(build_unknown_gpu_allocation("node_not_exclusive"), indices)
        return GpuAttribution(allocation, indices)


def _build_device(gpu: RegisteredGpu) -> GpuDevice:
    return GpuDevice(
        profile_name="",
        vendor=gpu.vendor,
        index=gpu.index,
        uuid=gpu.uuid,
        pci=gpu.pci,
        file=gpu.file,
        slice=gpu.partition,
        is_partition=bool(gpu.partition),
    )
