"""Migrate the open runs of a format 1 state directory, in which each usage processor had its own state."""

import math
from collections.abc import MutableMapping

import msgspec

from otelproc.accounting.history import RunKey
from otelproc.accounting.records import IDLE_UTILIZATION_THRESHOLD, GpuRecord, RunRecord
from otelproc.accounting.store import NodeUsage, UsageStore
from otelproc.gpu.quantities import Quantity
from otelproc.gpu.readings import COLUMNS
from otelproc.runtime.tracked_map import TrackedMap


class _GpuUsageFormat1(msgspec.Struct, array_like=True):
    gpu_record: GpuRecord
    start_seconds: float
    utilization_time_seconds: float
    energy_time_seconds: float
    active_time_seconds: float
    observed_seconds_at_last_activity: float
    has_fresh_sample: bool
    utilization: float | None
    watts: float | None
    counter_joules: float | None
    unmetered_seconds: float
    gpu_share: float
    energy_fraction: float
    max_gap_seconds: float
    timeline_step_seconds: float
    timeline_totals_seconds: tuple[float, float]
    run_key: RunKey
    end_seconds: float
    bucket_end_seconds: int
    flushed_totals: list[float]
    is_name_resolved: bool
    last_emitted_ns: int
    is_labeled_by_index: bool


class NodeUsageFormat1(msgspec.Struct, array_like=True):
    gpu_usages: list[_GpuUsageFormat1]
    last_samples: dict[tuple[str, str], tuple[float, float, dict[Quantity, float]]]
    last_received_ns: int
    last_emitted_ns: int


def _add_gpu_usage(store: UsageStore, node: NodeUsage, old: _GpuUsageFormat1) -> None:
    old.gpu_record.timeline_step_seconds = old.timeline_step_seconds
    usage = store.add_gpu_usage(node, old.run_key, old.gpu_record, old.start_seconds)
    usage.is_name_resolved = old.is_name_resolved
    usage.is_labeled_by_index = old.is_labeled_by_index
    idle_flag = None if old.utilization is None else float(old.utilization < IDLE_UTILIZATION_THRESHOLD)
    # For a slice, format 1 stored the counter of the physical GPU, but not the slice's share of it.
    counter_joules = None if old.gpu_record.slice_name else old.counter_joules
    busy_seconds, observed_seconds = old.timeline_totals_seconds
    values_by_column = {
        "utilization_sample": (old.utilization_time_seconds, old.utilization, idle_flag),
        "energy_sample": (old.energy_time_seconds, old.watts, counter_joules),
        # Format 1 recorded neither gaps nor the activity of other engines, so the idle time restarts.
        "last_active_seconds": old.utilization_time_seconds,
        "has_fresh_sample": old.has_fresh_sample,
        "gpu_share": old.gpu_share,
        "energy_fraction": old.energy_fraction,
        "timeline_totals": (observed_seconds, busy_seconds),
        "bucket_end_seconds": old.bucket_end_seconds,
        "flushed_totals": old.flushed_totals,
        "last_emitted_ns": old.last_emitted_ns,
    }
    for column, value in values_by_column.items():
        store.usages[column][usage.row] = value


def _add_node(store: UsageStore, name: str, old: NodeUsageFormat1, pipeline_id: str) -> None:
    node = store.get_or_create_node(name)
    node.pipeline_ids = (pipeline_id,)
    store.nodes["last_received_ns"][node.row] = old.last_received_ns
    store.nodes["last_emitted_ns"][node.row] = old.last_emitted_ns
    for (gpu_name, slice_name), (time_seconds, _, readings) in old.last_samples.items():
        row = store.get_or_create_device_row(node, gpu_name, slice_name)
        store.device_table.rows[row] = (
            time_seconds,
            [readings.get(quantity, math.nan) for quantity in COLUMNS],
        )
    for old_usage in old.gpu_usages:
        _add_gpu_usage(store, node, old_usage)
    store.mark_usages_changed(node)


def migrate_usage_state(
    old_node_usages: MutableMapping[str, NodeUsageFormat1],
    old_runs: MutableMapping[RunKey, RunRecord],
    pipeline_id: str,
    store: UsageStore,
    runs: TrackedMap[RunKey, RunRecord],
) -> None:
    """Move one processor's state into `store` and `runs`.

    Every processor had an entry for every node. The entry with the most recently received sample is kept.
    """
    for name in list(old_node_usages):
        old_usage = old_node_usages.pop(name)
        if node := store.node_usages.get(name):
            if old_usage.last_received_ns <= store.nodes["last_received_ns"][node.row]:
                continue
            store.remove_node(node)
        _add_node(store, name, old_usage, pipeline_id)
    for key in list(old_runs):
        old_run = old_runs.pop(key)
        run = runs.setdefault(key, old_run)
        if run is not old_run:
            for bucket_end_seconds, totals in old_run.buckets.items():
                run.add_to_bucket(bucket_end_seconds, totals)
            measured_gpus = {
                (gpu.node, gpu.gres_index): gpu for gpu in old_run.gpus if any(gpu.measured_totals)
            }
            run.gpus = [measured_gpus.get((gpu.node, gpu.gres_index), gpu) for gpu in run.gpus]
            runs.mark_changed(key)
