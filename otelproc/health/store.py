"""The health state of all nodes, and the level changes that have not been reported yet."""

from collections.abc import Collection, Iterable
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

from otelproc.gpu.device import GpuDevice
from otelproc.health import inventory_rules
from otelproc.health.results import CRITICAL, OK, RESULT_NO_INPUT, RESULT_OK, UNKNOWN, WARNING, CheckResult
from otelproc.health.sample_times import SampleTimes
from otelproc.health.state import NO_ROW, EntityHealth, Finding, JobSet, NodeHealth
from otelproc.pdata.interning import create_interner
from otelproc.runtime.tracked_map import TrackedMap

_intern_value = create_interner(256)


class HealthChange(NamedTuple):
    node: str
    entity: EntityHealth
    check_name: str
    time_seconds: float
    previous_level: int
    level: int
    finding: Finding | None
    """The finding that has begun or ended."""


def should_emit_event(change: HealthChange) -> bool:
    """Return whether a finding began, changed or ended. Changes between ok and unknown are not events."""
    return not {change.previous_level, change.level}.isdisjoint((WARNING, CRITICAL))


@dataclass(slots=True, eq=False)
class MonitoredNode:
    """A node's checkpointed state, with the data that decides whether its next scrape needs the rules."""

    name: str
    health: NodeHealth
    last_inputs: object = None
    """The NodeInputs of the last GPU sample. None forces the evaluation of the GPU rules."""
    steady_outcomes: bytes | None = None
    """The threshold outcomes with which another scrape of `last_inputs` cannot change a result, if any."""


class HealthStore:
    def __init__(
        self,
        health_by_node: TrackedMap[str, NodeHealth],
        sample_times: SampleTimes,
        skipped_checks: Collection[str] = (),
    ) -> None:
        self.health_by_node = health_by_node
        self.sample_times = sample_times
        self.nodes: dict[str, MonitoredNode] = {}
        self.nodes_by_row: dict[int, MonitoredNode] = {}
        self.modified_nodes: set[str] = set()
        """The nodes whose timeouts must be evaluated again. The timer clears this set."""
        self._skipped_checks = skipped_checks
        self._changes: list[HealthChange] = []
        self._drivers_by_node: dict[str, tuple[str, str]] = {}
        self._have_drivers_changed = False
        for name, node_health in health_by_node.items():
            if node_health.row == NO_ROW:
                health_by_node.mark_changed(name)
        sample_times.restore_rows(health_by_node.values())
        for name in health_by_node:
            self._restore_node(self._add_node(name, self.load_node_health(name)))

    def _restore_node(self, node: MonitoredNode) -> None:
        for entity in node.health.list_entities():
            # No rule can end the results of a check that is now skipped.
            for check_name in entity.levels.keys() & self._skipped_checks:
                entity.delete_check(check_name)
                self.mark_modified(node)
        self.update_driver(node)

    def _add_node(self, name: str, node_health: NodeHealth) -> MonitoredNode:
        node = self.nodes[name] = self.nodes_by_row[node_health.row] = MonitoredNode(name, node_health)
        self.modified_nodes.add(name)
        return node

    def ensure_node(self, name: str) -> MonitoredNode:
        if name not in self.nodes:
            self.health_by_node[name] = NodeHealth(row=self.sample_times.node_table.allocate_row())
            self._add_node(name, self.health_by_node[name])
        return self.nodes[name]

    def load_node_health(self, name: str) -> NodeHealth:
        """Return the state of a node, with the current times from the tables."""
        node_health = self.health_by_node[name]
        self.sample_times.copy_times_to(node_health)
        return node_health

    def mark_modified(self, node: MonitoredNode) -> None:
        self.health_by_node.mark_changed(node.name)
        self.modified_nodes.add(node.name)

    def remove_node(self, name: str, now_seconds: float) -> None:
        """End the active findings of a node, and delete its state."""
        node = self.nodes[name]
        for entity in node.health.list_entities():
            for check_name, finding in entity.active_findings.items():
                finding.expiry_time_seconds = 0
                self.apply_result(node, entity, check_name, RESULT_NO_INPUT, now_seconds)
        self.retain_gpus(node, ())
        self.update_driver(node)
        self.sample_times.node_table.free_row(node.health.row)
        self.modified_nodes.discard(name)
        del self.health_by_node[name], self.nodes[name], self.nodes_by_row[node.health.row]

    def register_gpu(self, node: MonitoredNode, device: GpuDevice, driver_version: str) -> EntityHealth:
        key = (device.uuid or f"{device.serial} {device.name}", device.slice)
        entity = node.health.gpus.get(key)
        if entity is None:
            entity = node.health.gpus[key] = EntityHealth(
                slice=device.slice,
                profile_name=device.profile_name,
                vendor=device.vendor,
                row=self.sample_times.gpu_table.allocate_row(),
            )
        uuid = f"GPU-{device.uuid}" if device.uuid and device.vendor == "nvidia" else device.uuid
        entity.name = _intern_value(device.name)
        entity.hardware_id = uuid or device.serial
        entity.model = device.model
        entity.driver_version = driver_version or entity.driver_version
        return entity

    def retain_gpus(self, node: MonitoredNode, gpus: Iterable[EntityHealth]) -> None:
        """Delete the node's other GPUs. The dictionary is replaced, which invalidates its cached inputs."""
        rows = {gpu.row for gpu in gpus}
        for gpu in node.health.gpus.values():
            if gpu.row not in rows:
                self.sample_times.gpu_table.free_row(gpu.row)
        node.health.gpus = {key: gpu for key, gpu in node.health.gpus.items() if gpu.row in rows}
        self.mark_modified(node)

    def apply_result(
        self,
        node: MonitoredNode,
        entity: EntityHealth,
        check_name: str,
        result: CheckResult,
        time_seconds: float,
        affected_jobs: JobSet | None = None,
    ) -> None:
        """Apply `result` to a check of `entity`, and record any change."""
        previous_level = entity.levels.get(check_name, UNKNOWN)
        is_still_ok = result is RESULT_OK and previous_level == OK and not entity.pending_since_seconds
        if is_still_ok or check_name in self._skipped_checks:
            return
        previous_finding = entity.active_findings.get(check_name)
        if entity.apply_result(check_name, result, time_seconds, affected_jobs):
            finding = entity.active_findings.get(check_name, previous_finding)
            level = entity.levels.get(check_name, UNKNOWN)
            # The finding is copied, because a later result can modify it before the change is reported.
            finding = finding and copy(finding)
            self._changes.append(
                HealthChange(node.name, entity, check_name, time_seconds, previous_level, level, finding)
            )
            node.steady_outcomes = None
            self.mark_modified(node)

    def pop_changes(self) -> list[HealthChange]:
        changes, self._changes = self._changes, []
        return changes

    def update_driver(self, node: MonitoredNode) -> None:
        """Call this after the node's GPUs or the order of their sample times may have changed."""
        driver = inventory_rules.get_driver(node.health)
        if driver != self._drivers_by_node.get(node.name):
            self._have_drivers_changed = True
            if driver:
                self._drivers_by_node[node.name] = _intern_value(driver)
            else:
                del self._drivers_by_node[node.name]

    def compare_driver_versions(self, now_seconds: float) -> None:
        if self._have_drivers_changed:
            self._have_drivers_changed = False
            for name, result in inventory_rules.check_driver_versions(self._drivers_by_node).items():
                node = self.nodes[name]
                self.apply_result(
                    node, node.health.node_entity, "driver_version", result, now_seconds, JobSet()
                )
