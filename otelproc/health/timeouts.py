"""The changes that need no sample: missing data, expired events and stale inputs."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from otelproc.health import inventory_rules
from otelproc.health.results import RESULT_NO_INPUT, RESULT_OK
from otelproc.health.rule_context import WEEK_SECONDS
from otelproc.health.scrape_evaluator import apply_gpu_count_rule
from otelproc.health.state import EntityHealth, NodeHealth
from otelproc.health.store import HealthStore, MonitoredNode
from otelproc.health.thresholds import HealthThresholds
from otelproc.slurm.model import NodeStatus
from otelproc.slurm.node_registry import NodeRegistry

_UNLISTED_NODE_STATUS = NodeStatus(states=frozenset(["FUTURE"]))
_SCHEDULE_DTYPE = np.dtype([("due_seconds", "<f8"), ("is_reporting", "?"), ("is_in_maintenance", "?")])
_UNSCHEDULED = np.array((math.inf, False, False), _SCHEDULE_DTYPE)

type _CheckKey = tuple[bool, str]
"""A key of `NodeHealth.input_times_seconds`."""


def _find_changed_keys(old: Mapping[str, object], new: Mapping[str, object]) -> set[str]:
    return {key for key, value in new.items() if old.get(key) != value} | (old.keys() - new.keys())


def _get_newest_sample_seconds(node_health: NodeHealth) -> float:
    return max([gpu.last_sample_time_seconds for gpu in node_health.gpus.values()], default=0)


class TimeoutEvaluator:
    """A node is due when its state or Slurm's has changed, when its samples stop, or at its deadline."""

    def __init__(self, thresholds: HealthThresholds, store: HealthStore, node_registry: NodeRegistry) -> None:
        self._thresholds = thresholds
        self._store = store
        self._node_registry = node_registry
        self._schedule = np.zeros(0, _SCHEDULE_DTYPE)
        """It has the same rows as the store's table of nodes."""
        self._statuses: Mapping[str, NodeStatus] = {}
        self._observed_gpu_counts: Mapping[str, int] = {}
        self._registry_version = -1
        self._start_seconds = 0.0
        """The time of the first run. Time before it does not count as time without data."""
        self._previous_seconds = 0.0
        self._now_seconds = 0.0

    def start_run(self, now_seconds: float, statuses: Mapping[str, NodeStatus]) -> None:
        """Set the time and the Slurm states for the other methods. A new poll must replace `statuses`."""
        store = self._store
        if now_seconds < self._now_seconds:  # The deadlines assume that the clock does not go backward.
            store.modified_nodes.update(store.nodes)
        self._start_seconds = self._start_seconds or now_seconds
        self._previous_seconds, self._now_seconds = self._now_seconds, now_seconds
        if added_count := len(store.sample_times.node_table.rows) - len(self._schedule):
            self._schedule = np.concatenate([self._schedule, _UNSCHEDULED.repeat(added_count)])
        if self._node_registry.version != self._registry_version or bool(statuses) != bool(self._statuses):
            self._registry_version = self._node_registry.version
            store.modified_nodes.update(store.nodes)
        elif statuses is not self._statuses:
            store.modified_nodes |= _find_changed_keys(self._statuses, statuses)
        self._statuses = statuses
        gpu_counts = self._node_registry.observed_gpu_counts
        if gpu_counts != self._observed_gpu_counts:
            # On a node without GRES, this is the expected count of the `gpu_count` check.
            for name in _find_changed_keys(self._observed_gpu_counts, gpu_counts) & store.nodes.keys():
                store.nodes[name].steady_outcomes = None
                store.modified_nodes.add(name)
            self._observed_gpu_counts = dict(gpu_counts)

    def find_due_nodes(self) -> list[str]:
        store = self._store
        schedule = self._schedule
        modified_rows = [node.health.row for node in map(store.nodes.get, store.modified_nodes) if node]
        schedule["due_seconds"][modified_rows] = 0
        store.modified_nodes.clear()
        arrival_seconds = np.maximum(
            store.sample_times.node_table.rows["arrival_seconds"], self._start_seconds
        )
        has_no_data = self._now_seconds - arrival_seconds >= self._thresholds.silent_after
        is_due = (schedule["due_seconds"] <= self._now_seconds) | (schedule["is_reporting"] & has_no_data)
        return [store.nodes_by_row[row].name for row in np.flatnonzero(is_due).tolist()]

    def is_expired(self, name: str) -> bool:
        """Return whether no check of the node has had an input for a week. Its times must be loaded."""
        node_health = self._store.health_by_node[name]
        input_times_seconds = [last_seconds for _, last_seconds in node_health.input_times_seconds.values()]
        last_input_seconds = max([node_health.last_arrival_time_seconds, *input_times_seconds])
        return self._now_seconds - last_input_seconds > WEEK_SECONDS

    def remove_node(self, name: str) -> None:
        self._schedule[self._store.health_by_node[name].row] = _UNSCHEDULED
        self._store.remove_node(name, self._now_seconds)

    def evaluate_node(self, name: str) -> None:
        """Apply the timeouts of a node whose times are loaded, and schedule its next evaluation."""
        node = self._store.nodes[name]
        node_health = node.health
        status = self._statuses.get(name, _UNLISTED_NODE_STATUS if self._statuses else None)
        boot_seconds = status.boot_seconds if status else 0
        if boot_seconds > node_health.boot_time_seconds:
            node_health.boot_time_seconds = boot_seconds
            node.last_inputs = None
        is_in_maintenance = status is not None and inventory_rules.is_in_maintenance(status)
        if is_in_maintenance:
            node_health.last_maintenance_time_seconds = self._now_seconds
        elif self._schedule["is_in_maintenance"][node_health.row]:
            node_health.last_maintenance_time_seconds = self._previous_seconds

        timeout_seconds = inventory_rules.get_no_data_timeout_seconds(node_health, self._thresholds)
        no_data_seconds = self._now_seconds - max(node_health.last_arrival_time_seconds, self._start_seconds)
        is_reporting = no_data_seconds < timeout_seconds
        if not is_reporting:
            self._apply_no_data_rules(node, status, no_data_seconds, timeout_seconds)
        stale_checks = self._find_stale_checks(node_health, timeout_seconds)
        reporting_rows = {gpu.row for gpu in node_health.list_reporting_gpus()} if is_reporting else set()
        for entity in node_health.list_entities():
            self._expire_events(node, entity, boot_seconds)
            is_absent = entity.name != "" and entity.row not in reporting_rows
            if is_absent or stale_checks:
                self._clear_levels(node, entity, stale_checks, is_absent=is_absent)

        deadlines_seconds = list(self._iter_deadlines(node_health, stale_checks, is_reporting=is_reporting))
        in_service_seconds = node_health.last_maintenance_time_seconds + timeout_seconds
        if not (is_reporting or is_in_maintenance) and in_service_seconds >= self._now_seconds:
            deadlines_seconds.append(in_service_seconds)
        due_seconds = min(deadlines_seconds, default=math.inf)
        self._schedule[node_health.row] = (due_seconds, is_reporting, is_in_maintenance)

    def _apply_no_data_rules(
        self, node: MonitoredNode, status: NodeStatus | None, no_data_seconds: float, timeout_seconds: float
    ) -> None:
        node_health = node.health
        now_seconds = self._now_seconds
        gres = self._node_registry.get_node_gres(node.name)
        is_in_service = now_seconds - node_health.last_maintenance_time_seconds >= timeout_seconds
        result = RESULT_NO_INPUT
        if is_in_service and (node_health.last_arrival_time_seconds or gres.gpu_types):
            result = inventory_rules.build_no_data_result(no_data_seconds, status)
        affected_jobs = inventory_rules.merge_job_sets(node_health.gpus.values())
        self._store.apply_result(node, node_health.node_entity, "silent", result, now_seconds, affected_jobs)
        apply_gpu_count_rule(self._store, node, gres, now_seconds, is_reporting=False)
        node.steady_outcomes = None

    def _find_stale_checks(self, node_health: NodeHealth, timeout_seconds: float) -> set[_CheckKey]:
        """Return the checks with no input for `timeout_seconds`.

        The input of a GPU check is compared with the node's newest GPU sample, not with the current time.
        """
        newest_sample_seconds = _get_newest_sample_seconds(node_health)
        stale_checks = set()
        for key, (_, last_seconds) in node_health.input_times_seconds.items():
            is_gpu_check = key[0]
            if is_gpu_check:
                age_seconds = newest_sample_seconds - last_seconds
            else:
                age_seconds = self._now_seconds - max(last_seconds, self._start_seconds)
            if age_seconds > timeout_seconds:
                stale_checks.add(key)
        return stale_checks

    def _expire_events(self, node: MonitoredNode, entity: EntityHealth, boot_seconds: float) -> None:
        for check_name, finding in entity.active_findings.items():
            if finding.expiry_time_seconds and (
                finding.expiry_time_seconds <= self._now_seconds or finding.start_time_seconds < boot_seconds
            ):
                finding.expiry_time_seconds = 0
                self._store.apply_result(node, entity, check_name, RESULT_OK, self._now_seconds)

    def _clear_levels(
        self, node: MonitoredNode, entity: EntityHealth, stale_checks: set[_CheckKey], *, is_absent: bool
    ) -> None:
        """Set the stale checks of `entity` to unknown, or all its checks if it is an absent GPU."""
        for check_name in entity.levels:
            if check_name != "gpu_count" and (is_absent or (entity.name != "", check_name) in stale_checks):
                self._store.apply_result(node, entity, check_name, RESULT_NO_INPUT, self._now_seconds)
                node.last_inputs = None

    def _iter_deadlines(
        self, node_health: NodeHealth, stale_checks: set[_CheckKey], *, is_reporting: bool
    ) -> Iterator[float]:
        """Yield the earliest times at which a result can change although no sample is evaluated."""
        if any(entity.active_findings for entity in node_health.list_entities()):
            yield self._now_seconds
        newest_sample_seconds = _get_newest_sample_seconds(node_health)
        for key, (_, last_seconds) in node_health.input_times_seconds.items():
            is_gpu_check = key[0]
            # Samples that are not evaluated have the same inputs as the newest one, and keep them fresh.
            can_age = not is_gpu_check or (is_reporting and last_seconds < newest_sample_seconds)
            if can_age and key not in stale_checks:
                yield last_seconds + self._thresholds.silent_after
