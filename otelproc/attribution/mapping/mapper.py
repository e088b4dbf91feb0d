"""Keep each node's mapping from GPUs to Slurm's GRES indices consistent with its samples and device order."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count

import msgspec

from otelproc.attribution.allocation_index import AllocationIndex
from otelproc.attribution.intervals import NodeAllocation
from otelproc.attribution.mapping.inputs import MappingInputs
from otelproc.attribution.mapping.memory_trackers import MemoryTrackers, PlannedSample
from otelproc.attribution.mapping.node_mapping import (
    EXTRA_GPUS,
    MISSING_GPUS,
    SLICED_GPUS,
    GpuAttribution,
    IndexMismatch,
    MappingStatus,
    NodeMapping,
)
from otelproc.attribution.mapping.order_checker import OrderChecker, OrderEvidence
from otelproc.gpu.device import GpuDevice
from otelproc.gpu.device_order import DeviceOrder
from otelproc.gpu.registry import GpuRegistry, RegisteredGpu
from otelproc.hardware.inventory import PhysicalGpu
from otelproc.pdata.batch import Batch
from otelproc.pdata.interning import create_interner
from otelproc.runtime.logs import log
from otelproc.runtime.tracked_map import TrackedMap
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.node_registry import NodeRegistry

_MISMATCH_RETENTION_NS = 600 * NS_PER_SECOND
_version_counter = count(1)
_intern_value = create_interner(256)

type _ExporterNames = Mapping[int, tuple[str, str] | None]

type NodeSamples = tuple[MappingInputs, Batch, int]
"""One node's rows of a batch, and the timestamp of the newest of them."""

type OrderResolver = Callable[[str, Sequence[PhysicalGpu]], Sequence[str] | None]
"""Given a node name and its GPUs, returns the entries of its device order.

The result is None if the order has no source, and () if it is ambiguous.
"""


@lru_cache(maxsize=256)
def _build_shared_names(items: tuple[tuple[int, tuple[str, str] | None], ...]) -> _ExporterNames:
    return dict(items)


@dataclass(slots=True)
class _NodeState:
    mapping: NodeMapping
    version: int = field(default_factory=_version_counter.__next__)
    """Changes whenever the attribution or the name of one of the node's devices may have changed."""
    checker: OrderChecker | None = None
    registry_version: int = -1
    """The version of the node registry at which the GRES count was last compared."""
    registered_devices: Sequence[GpuDevice] = ()
    """Devices whose registration is known to leave the current registry unchanged."""
    exporter_names: _ExporterNames | None = None
    slice_names: dict[int, tuple[str, str]] = field(default_factory=dict)
    """The exporter's name and slice for each order entry that names a MIG slice without an instance ID."""


class GpuIndexMapper:
    def __init__(
        self,
        node_registry: NodeRegistry,
        allocation_index: AllocationIndex,
        mappings: TrackedMap[str, NodeMapping],
        configured_orders: Mapping[str, DeviceOrder],
        on_gpu_count_changed: Callable[[str], None] = lambda node: None,
    ) -> None:
        """`on_gpu_count_changed` is called for the nodes that have no GPU GRES."""
        self._node_registry = node_registry
        self._allocation_index = allocation_index
        self._mappings = mappings
        self._configured_orders = configured_orders
        self._on_gpu_count_changed = on_gpu_count_changed
        self._states: dict[str, _NodeState] = {}
        self._trackers = MemoryTrackers()
        self._resolve_order: OrderResolver | None = None
        for node, mapping in mappings.items():
            node_registry.observed_gpu_counts[node] = len(mapping.registry.get_members())

    def _get_state(self, node: str) -> _NodeState:
        state = self._states.get(node)
        if state is None:
            state = _NodeState(self._mappings.get(node) or NodeMapping())
            self._states[node] = state
            if order := self._configured_orders.get(node):
                self._set_source(node, state, MappingStatus.CONFIGURED, order.entries)
            elif state.mapping.source is MappingStatus.CONFIGURED:
                self._set_source(node, state, MappingStatus.ASSUMED, ())
        if state.registry_version == self._node_registry.version:
            return state
        state.registry_version = self._node_registry.version
        gres_count = self._node_registry.get_gres_count(node)
        if gres_count and gres_count != state.mapping.gres_count:
            if state.mapping.gres_count:  # Slurm has renumbered the GPUs.
                state.mapping.registry = GpuRegistry()
                state.mapping.mismatch = None
            state.mapping.gres_count = gres_count
            self._discard_evidence(node, state)
        return state

    def _mark_changed(self, node: str, state: _NodeState) -> None:
        state.version = next(_version_counter)
        state.registered_devices = ()
        state.exporter_names = None
        if self._mappings.get(node) is state.mapping:
            self._mappings.mark_changed(node)
        else:
            self._mappings[node] = state.mapping

    def _discard_evidence(self, node: str, state: _NodeState, is_contradicted: bool = False) -> None:
        state.mapping.evidence = OrderEvidence(is_contradicted=is_contradicted)
        self._remove_checker(state)
        state.slice_names = {}
        self._mark_changed(node, state)

    def _remove_checker(self, state: _NodeState) -> None:
        if state.checker:
            self._trackers.free_rows(state.checker.tracker_rows)
            state.checker = None

    def _set_source(
        self, node: str, state: _NodeState, source: MappingStatus, entries: Sequence[str]
    ) -> None:
        if (state.mapping.source, state.mapping.order_entries) != (source, tuple(entries)):
            state.mapping.source = source
            state.mapping.order_entries = tuple(entries)
            self._discard_evidence(node, state)

    def set_discovered_order(self, node: str, entries: Sequence[str]) -> None:
        """Empty `entries` mean that the source is unreadable.

        An unusable order never replaces a usable one.
        """
        state = self._get_state(node)
        is_usable = bool(entries) and state.mapping.gres_count in (0, len(entries))
        if node not in self._configured_orders and (is_usable or not state.mapping.order):
            self._set_source(node, state, MappingStatus.DISCOVERED, entries)

    def set_order_resolver(self, resolve_order: OrderResolver) -> None:
        """Use `resolve_order` for each node, starting with its next samples."""
        self._resolve_order = resolve_order
        for state in self._states.values():
            state.version = next(_version_counter)

    def import_mismatches(self, mismatches: MutableMapping[str, IndexMismatch]) -> None:
        """Move `mismatches` into the node mappings. State format 1 stored one such map for each pipeline."""
        for node in list(mismatches):
            mapping = self._mappings.get(node) or NodeMapping()
            mapping.mismatch = mismatches.pop(node)
            self._mappings[node] = mapping

    def remove_nodes(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            if state := self._states.pop(node, None):
                self._remove_checker(state)
            self._mappings.pop(node, None)
            self._node_registry.observed_gpu_counts.pop(node, None)

    def get_version(self, node: str) -> int:
        return self._get_state(node).version

    def get_order(self, node: str) -> DeviceOrder | None:
        """Return the configured or discovered order."""
        return self._get_state(node).mapping.order

    def get_source(self, node: str) -> MappingStatus:
        return self._get_state(node).mapping.source

    def get_status(self, node: str) -> MappingStatus | None:
        """Return None for a node with no GPU GRES, which has no indices to map to."""
        return None if self._node_registry.is_unmanaged(node) else self._get_state(node).mapping.get_status()

    def is_source_overridden(self, node: str) -> bool:
        """Return True if observations have refuted the configured or discovered order."""
        mapping = self._get_state(node).mapping
        return mapping.order is not None and mapping.get_status() is not mapping.source

    def attribute_device(
        self, node: str, device: GpuDevice, node_allocation: NodeAllocation
    ) -> GpuAttribution:
        mapping = self._get_state(node).mapping
        if self._node_registry.is_unmanaged(node):
            return mapping.attribute_unmanaged_device(device, node_allocation)
        return mapping.attribute_device(device, node_allocation)

    def get_exporter_name(self, node: str, gres_index: int) -> tuple[str, str] | None:
        """Return the exporter's index and slice for `gres_index`, or None if they are unknown."""
        state = self._states.get(node) or self._get_state(node)
        mapping = state.mapping
        if state.exporter_names is None:
            names = mapping.get_exporter_names() | state.slice_names
            state.exporter_names = _build_shared_names(tuple(names.items()))
        if self._node_registry.is_unmanaged(node):
            members = mapping.registry.get_members()[gres_index : gres_index + 1]
            return next(((gpu.name, gpu.partition) for gpu in members if gpu.name), None)
        if gres_index in state.exporter_names or mapping.get_unknown_reason():
            return state.exporter_names.get(gres_index)
        return mapping.order.get_exporter_name(gres_index) if mapping.order else (str(gres_index), "")

    def observe_samples(self, node_samples: Iterable[NodeSamples]) -> None:
        """Update the mappings from `node_samples`, in which no node may occur twice."""
        checks = [
            (inputs, batch, time_ns, checker)
            for inputs, batch, time_ns in node_samples
            if (checker := self._observe_devices(inputs, batch, time_ns))
        ]
        if not checks:
            return
        all_inputs, batches, times_ns, checkers = zip(*checks, strict=True)
        plans = [inputs.sample_plan for inputs in all_inputs]
        for transition in self._trackers.add_samples(plans, batches, times_ns):
            checkers[transition.batch_index].record_transition(transition)
        for inputs, _, time_ns, checker in checks:
            if checker.has_pending_checks:
                self._run_checks(inputs.node, self._states[inputs.node], checker, time_ns)

    def _observe_devices(self, inputs: MappingInputs, batch: Batch, time_ns: int) -> OrderChecker | None:
        """Apply the devices in `batch`. Return the node's checker if it is to receive the memory samples."""
        node = inputs.node
        state = self._get_state(node)
        devices = inputs.read_devices(batch.value_column)
        if inputs.last_registration != (state.version, devices):
            ended_devices = inputs.find_ended_devices(batch)
            live_devices = tuple(device for device in devices if device not in ended_devices)
            if not live_devices:
                return None
            self._register_devices(node, state, live_devices, time_ns)
            inputs.mismatch_reason = self._detect_mismatch(node, state.mapping, live_devices)
            inputs.last_registration = None if ended_devices else (state.version, devices)
        reason = SLICED_GPUS if inputs.has_mig_mode(batch.value_column) else inputs.mismatch_reason
        if reason or state.mapping.mismatch:
            self._update_mismatch(node, state, reason, time_ns, inputs)
        # Memory use can be compared with the allocations only up to the last poll.
        if time_ns > self._allocation_index.watermark_ns or not inputs.rows.memory_rows:
            return None
        checker = state.checker or self._create_checker(node, state)
        if checker and inputs.plan_version != state.version:
            inputs.sample_plan = self._plan_samples(inputs, state.mapping.registry, checker)
            inputs.plan_version = state.version
        return checker

    def _plan_samples(self, inputs: MappingInputs, registry: GpuRegistry, checker: OrderChecker) -> bytes:
        rows_by_gpu = dict(zip(registry.get_members(), checker.tracker_rows.tolist(), strict=True))
        samples = []
        for device_number, memory_row, scale, power_row in inputs.rows.memory_rows:
            device = inputs.devices[device_number]
            gpu = registry.find_gpu(device)
            if gpu and gpu in rows_by_gpu:
                samples.append(
                    PlannedSample(rows_by_gpu[gpu], memory_row, power_row, scale, device.profile_name)
                )
        return self._trackers.encode_plan(samples)

    def _register_devices(
        self, node: str, state: _NodeState, devices: Sequence[GpuDevice], time_ns: int
    ) -> None:
        mapping = state.mapping
        if time_ns >= mapping.changed_ns and set(devices) != set(state.registered_devices):
            previous_registry = msgspec.msgpack.encode(mapping.registry)
            previous_members = _list_members_with_indices(mapping)
            mapping.registry.register_devices(devices, mapping.gres_count)
            if msgspec.msgpack.encode(mapping.registry) != previous_registry:
                mapping.changed_ns = time_ns
                self._mark_changed(node, state)
                if _list_members_with_indices(mapping) != previous_members:
                    self._handle_changed_members(node, state)
            elif _list_members_with_indices(mapping) != previous_members:  # Equal records replaced others.
                self._mark_changed(node, state)
            else:
                state.registered_devices = devices
        entries = self._resolve_order(node, _build_physical_gpus(mapping)) if self._resolve_order else None
        if entries is not None:
            self.set_discovered_order(node, entries)
        slice_names = state.slice_names.copy()
        for device in devices:
            if device.slice and not device.is_partition and mapping.order:
                indices = mapping.find_gres_indices(device, mapping.registry.find_gpu(device))
                if len(indices) == 1 and not mapping.order.get_instance_id(indices[0]):
                    slice_names[indices[0]] = (device.name, device.slice)
        if slice_names != state.slice_names:
            state.slice_names = slice_names
            self._mark_changed(node, state)

    def _handle_changed_members(self, node: str, state: _NodeState) -> None:
        # If the exporter's order was wrong before a GPU was replaced, it cannot be assumed to be right now.
        mapping = state.mapping
        inferred_indices = mapping.evidence.inferred_indices
        was_refuted = mapping.evidence.is_contradicted or inferred_indices != sorted(inferred_indices)
        self._discard_evidence(node, state, was_refuted and mapping.source is MappingStatus.ASSUMED)
        self._node_registry.observed_gpu_counts[node] = len(mapping.registry.get_members())
        if self._node_registry.is_unmanaged(node):
            self._on_gpu_count_changed(node)

    def _detect_mismatch(self, node: str, mapping: NodeMapping, devices: Sequence[GpuDevice]) -> str:
        if self._node_registry.get_node_gres(node).has_mig or any(device.is_sliced for device in devices):
            return SLICED_GPUS
        indices = {device.index for device in devices if device.index is not None}
        unnumbered_names = {device.name for device in devices if device.index is None}
        if 0 < mapping.gres_count < max(max(indices, default=0) + 1, len(unnumbered_names)):
            return EXTRA_GPUS
        # With indices alone, the loss of any GPU looks like the loss of the last one. A request with fewer
        # than half of the GPUs is treated as a partial scrape.
        members = mapping.registry.get_members()
        has_lost_gpu = len(members) / 2 <= len(indices) < len(members) == mapping.gres_count
        is_contiguous = indices == set(range(len(indices)))
        has_ids = any(device.uuid or device.pci or device.serial for device in devices)
        return MISSING_GPUS if has_lost_gpu and is_contiguous and not has_ids else ""

    def _update_mismatch(
        self, node: str, state: _NodeState, reason: str, time_ns: int, inputs: MappingInputs
    ) -> None:
        mapping = state.mapping
        previous_mismatch = mapping.mismatch
        if previous_mismatch is None or (reason == SLICED_GPUS and previous_mismatch.reason != SLICED_GPUS):
            mapping.mismatch = IndexMismatch(reason, 0)
        elif reason:
            mapping.mismatch = IndexMismatch(previous_mismatch.reason, 0)
        elif previous_mismatch.reason == MISSING_GPUS:
            mapping.mismatch = None if inputs.count_indices() >= mapping.gres_count else previous_mismatch
        elif not previous_mismatch.absent_since_ns:
            mapping.mismatch = IndexMismatch(previous_mismatch.reason, time_ns)
        elif time_ns - previous_mismatch.absent_since_ns >= _MISMATCH_RETENTION_NS:
            mapping.mismatch = None
        if (mapping.mismatch and mapping.mismatch.reason) != (previous_mismatch and previous_mismatch.reason):
            self._discard_evidence(node, state, mapping.evidence.is_contradicted)
        elif mapping.mismatch != previous_mismatch:
            self._mappings.mark_changed(node)

    def _create_checker(self, node: str, state: _NodeState) -> OrderChecker | None:
        mapping = state.mapping
        members = mapping.registry.get_members()
        is_missing_gpus = mapping.mismatch is not None and mapping.mismatch.reason == MISSING_GPUS
        if len(members) == mapping.gres_count > 1 and not is_missing_gpus:
            state.checker = OrderChecker(
                mapping.evidence,
                self._trackers,
                len(members),
                _intern_value(
                    tuple((members.index(gpu), index) for gpu, index in mapping.get_source_indices().items())
                ),
                mapping.order is None,
                partial(self._allocation_index.get_recent_intervals, node),
            )
        return state.checker

    def _run_checks(self, node: str, state: _NodeState, checker: OrderChecker, time_ns: int) -> None:
        evidence = state.mapping.evidence
        previous_conclusion = (evidence.is_contradicted, evidence.inferred_indices)
        checker.run_checks(time_ns)
        self._mappings.mark_changed(node)
        if (evidence.is_contradicted, evidence.inferred_indices) != previous_conclusion:
            self._mark_changed(node, state)
            status = state.mapping.get_status()
            write_log = log.warning if status is MappingStatus.CONTRADICTED else log.info
            write_log("GPU memory use changed the status of a device order", node=node, status=status.value)


def _list_members_with_indices(mapping: NodeMapping) -> list[tuple[RegisteredGpu, int | None]]:
    return [(gpu, gpu.index) for gpu in mapping.registry.get_members()]


def _build_physical_gpus(mapping: NodeMapping) -> list[PhysicalGpu]:
    """Return the node's GPUs as its exporters describe them, or [] if any of them has no index."""
    physical_gpus = []
    for gpu in mapping.registry.get_members():
        if gpu.index is None:
            return []
        physical_gpus.append(PhysicalGpu.from_device_file(gpu.index, gpu.pci, gpu.uuid, gpu.file))
    return sorted(physical_gpus, key=lambda gpu: gpu.index)
