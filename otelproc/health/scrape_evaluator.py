"""Apply the rules to one node's scrape. The monitor calls this only if a result can change."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from otelproc.health import gpu_rules, inventory_rules, node_rules, reading_rules, xid_rule
from otelproc.health.input_layout import NO_READINGS, read_input_values
from otelproc.health.inputs import InputValues
from otelproc.health.node_inputs import NodeInputs
from otelproc.health.reading_rules import NO_LEVEL, GpuUse
from otelproc.health.results import CRITICAL, RESULT_NO_INPUT, RESULT_OK, WARNING
from otelproc.health.rule_context import RuleContext
from otelproc.health.state import SAME_SCRAPE_SECONDS, EntityHealth, JobSet, intern_mapping
from otelproc.health.store import HealthStore, MonitoredNode
from otelproc.health.thresholds import HealthThresholds
from otelproc.runtime.arrays import FloatArray
from otelproc.slurm.gres import NodeGres

_NODE_CHECKS_OF_GPU_SAMPLES = frozenset(("silent", "gpu_count", "frozen_exporter"))


class GpuOutcome(NamedTuple):
    """The results of the array operations for one GPU. Each field fits in a signed byte."""

    is_accepted: int
    is_new_scrape: int
    temperature_level: int
    unallocated_use: int
    exporter_level: int


class NodeSample(NamedTuple):
    """The part of a scrape that belongs to one node."""

    inputs: NodeInputs
    values: FloatArray
    """The values of the whole batch."""
    gpu_rule_values: bytes
    outcomes: Sequence[GpuOutcome]
    readings: FloatArray
    """One row for each GPU of `inputs`."""
    time_seconds: float
    arrival_seconds: float


def _is_unresolved(gpu: EntityHealth) -> bool:
    """Return whether a result of `gpu` can change although its inputs do not."""
    return bool(gpu.active_findings or gpu.pending_since_seconds or not gpu.previous_sample_time_seconds)


def is_steady(sample: NodeSample) -> bool:
    """Return whether, after `sample` was evaluated, a later sample with equal inputs would change nothing."""
    inputs = sample.inputs
    node_health = inputs.node.health
    return (
        not inputs.layout.node_input_keys
        and len({gpu.row for gpu in inputs.gpus}) == len(node_health.gpus)
        and all(outcome.is_accepted for outcome in sample.outcomes)
        and _NODE_CHECKS_OF_GPU_SAMPLES.isdisjoint(node_health.node_entity.active_findings)
        and not any(
            _is_unresolved(gpu)
            or gpu.previous_job_set != gpu.job_set
            or gpu.last_sample_time_seconds < node_health.boot_time_seconds
            for gpu in inputs.gpus
        )
    )


def apply_gpu_count_rule(
    store: HealthStore, node: MonitoredNode, gres: NodeGres, time_seconds: float, *, is_reporting: bool
) -> None:
    result, missing_gpus = inventory_rules.check_gpu_count(node.health, gres, is_reporting)
    affected_jobs = inventory_rules.merge_job_sets(missing_gpus)
    store.apply_result(node, node.health.node_entity, "gpu_count", result, time_seconds, affected_jobs)
    if is_reporting and result.level != CRITICAL:
        reporting_gpus = node.health.list_reporting_gpus()
        if len(reporting_gpus) < len(node.health.gpus):
            # No GPU is missing, so the others are GPUs that were replaced or slices that were deleted.
            store.retain_gpus(node, reporting_gpus)


class ScrapeEvaluator:
    def __init__(
        self, thresholds: HealthThresholds, store: HealthStore, get_node_gres: Callable[[str], NodeGres]
    ) -> None:
        self._thresholds = thresholds
        self._store = store
        self._get_node_gres = get_node_gres

    def evaluate_sample(self, sample: NodeSample) -> None:
        """The times of `sample` must already be in the tables."""
        store = self._store
        node = sample.inputs.node
        node_health = store.load_node_health(node.name)
        store.mark_modified(node)
        node_input_keys = sample.inputs.layout.node_input_keys
        accepted_indices = [index for index, outcome in enumerate(sample.outcomes) if outcome.is_accepted]
        if accepted_indices:
            _update_job_sets(sample, accepted_indices)
            self._apply_gpu_rules(sample, accepted_indices)
            store.apply_result(node, node_health.node_entity, "silent", RESULT_OK, sample.time_seconds)
        if node_input_keys:
            self._apply_node_rules(sample)
        if accepted_indices or "gpu_count" in dict(node_input_keys):
            no_data_seconds = sample.arrival_seconds - node_health.last_arrival_time_seconds
            is_reporting = no_data_seconds < self._thresholds.silent_after
            gres = self._get_node_gres(node.name)
            apply_gpu_count_rule(store, node, gres, sample.time_seconds, is_reporting=is_reporting)
        for index in accepted_indices:
            if sample.inputs.layout.gpus[index].readings_index != NO_READINGS:
                self._apply_reading_results(sample, index)
        self._apply_frozen_exporter_result(sample, accepted_indices)
        store.update_driver(node)

    def _apply_gpu_rules(self, sample: NodeSample, accepted_indices: Sequence[int]) -> None:
        inputs = sample.inputs
        gpus = [inputs.gpus[index] for index in accepted_indices]
        # Error counters rarely change, and unchanged inputs give unchanged results.
        is_unchanged = inputs.node.last_inputs is inputs and sample.gpu_rule_values == inputs.last_values
        if is_unchanged and not any(map(_is_unresolved, gpus)):
            return
        values = iter(np.frombuffer(sample.gpu_rule_values).tolist())
        values_by_gpu = [read_input_values(gpu.input_keys, values) for gpu in inputs.layout.gpus]
        for index, gpu in zip(accepted_indices, gpus, strict=True):
            self._apply_rules_of_gpu(sample, gpu, values_by_gpu[index])
        has_two_scrapes = all(gpu.previous_sample_time_seconds for gpu in gpus)
        inputs.last_values = sample.gpu_rule_values if has_two_scrapes else None
        inputs.node.last_inputs = inputs

    def _apply_rules_of_gpu(
        self, sample: NodeSample, gpu: EntityHealth, values_by_check: dict[str, InputValues]
    ) -> None:
        node = sample.inputs.node
        peer_rule_states = [
            peer.rule_state
            for peer in node.health.gpus.values()
            if peer.model == gpu.model and peer.name != gpu.name
        ]
        context = RuleContext(
            self._thresholds,
            sample.time_seconds,
            gpu.previous_sample_time_seconds,
            dict(gpu.rule_state),
            peer_rule_states,
            node.health.boot_time_seconds,
        )
        xid_rule.reset_ended_series(values_by_check.get("xid", {}), context, sample.inputs.layout.sender_id)
        for check_name, input_values in values_by_check.items():
            result = gpu_rules.RULES[check_name](input_values, context) if input_values else RESULT_NO_INPUT
            self._store.apply_result(node, gpu, check_name, result, sample.time_seconds)
        gpu.rule_state = intern_mapping(context.rule_state)

    def _apply_reading_results(self, sample: NodeSample, index: int) -> None:
        """Apply the outcomes of the `temperature` and `leftovers` checks of one GPU."""
        node = sample.inputs.node
        gpu = sample.inputs.gpus[index]
        outcome = sample.outcomes[index]
        readings_row = sample.readings[index]
        apply_result = self._store.apply_result
        if outcome.temperature_level != NO_LEVEL:
            result = reading_rules.build_temperature_result(outcome.temperature_level, readings_row)
            apply_result(node, gpu, "temperature", result, sample.time_seconds)
        if gpu.job_set.gpu_state != "free":
            result = RESULT_NO_INPUT if gpu.job_set.gpu_state == "unknown" else RESULT_OK
            apply_result(node, gpu, "leftovers", result, sample.time_seconds)
        elif outcome.unallocated_use != GpuUse.UNMEASURED:
            result = reading_rules.build_unallocated_use_result(
                outcome.unallocated_use, readings_row, self._thresholds.leftover_for
            )
            apply_result(node, gpu, "leftovers", result, sample.time_seconds, gpu.last_nonempty_job_set)
        if gpu.job_set.jobs:
            gpu.last_nonempty_job_set = gpu.job_set

    def _apply_frozen_exporter_result(self, sample: NodeSample, accepted_indices: Sequence[int]) -> None:
        node = sample.inputs.node
        levels = {index: sample.outcomes[index].exporter_level for index in accepted_indices}
        if all(level == NO_LEVEL for level in levels.values()):
            return
        result = RESULT_OK
        frozen_gpus = [sample.inputs.gpus[index] for index, level in levels.items() if level == WARNING]
        if frozen_gpus:
            profile_name = frozen_gpus[0].profile_name
            result = inventory_rules.build_frozen_exporter_result(frozen_gpus, profile_name, self._thresholds)
        affected_jobs = inventory_rules.merge_job_sets(frozen_gpus)
        self._store.apply_result(
            node, node.health.node_entity, "frozen_exporter", result, sample.time_seconds, affected_jobs
        )

    def _apply_node_rules(self, sample: NodeSample) -> None:
        node = sample.inputs.node
        layout = sample.inputs.layout
        entity = node.health.node_entity
        time_seconds = sample.time_seconds
        values = iter(sample.values.take(layout.node_input_rows).tolist())
        values_by_check = read_input_values(layout.node_input_keys, values)
        entity.rule_state = rule_state = dict(entity.rule_state)
        for check_name, keys in layout.node_input_keys:
            previous_seconds, last_seconds = node.health.input_times_seconds.get((False, check_name), (0, 0))
            if time_seconds < last_seconds:
                continue
            if time_seconds - last_seconds > SAME_SCRAPE_SECONDS:
                previous_seconds = last_seconds
                last_seconds = time_seconds
            node.health.input_times_seconds[False, check_name] = (previous_seconds, last_seconds)
            input_values = values_by_check[check_name]
            if check_name == "gpu_count":
                # inventory_rules.check_gpu_count reads these counts.
                rule_state.update({f"{key[-1]} count": input_values.get(key, 0) for key in keys})
                continue
            context = RuleContext(self._thresholds, time_seconds, previous_seconds, rule_state)
            result = node_rules.RULES[check_name](input_values, context) if input_values else RESULT_NO_INPUT
            affected_jobs = inventory_rules.merge_job_sets(node.health.gpus.values())
            self._store.apply_result(node, entity, check_name, result, time_seconds, affected_jobs)


def _update_job_sets(sample: NodeSample, accepted_indices: Iterable[int]) -> None:
    boot_seconds = sample.inputs.node.health.boot_time_seconds
    for index in accepted_indices:
        gpu = sample.inputs.gpus[index]
        if sample.outcomes[index].is_new_scrape:
            # A fault that occurs after a boot cannot affect a job from before the boot.
            has_booted = gpu.previous_sample_time_seconds < boot_seconds <= sample.time_seconds
            gpu.previous_job_set = JobSet() if has_booted else gpu.job_set
        gpu.job_set = sample.inputs.job_sets[index]
