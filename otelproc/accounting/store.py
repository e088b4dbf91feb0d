"""The accounting state of the nodes. What changes with each sample is in tables, and the rest is in a map.

The map owns the tables' rows. All of it is saved in the same checkpoint as the allocation index, so a restart
counts nothing twice.
"""

import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from otelproc.accounting.columns import BUSY, MAXIMUM, MINIMUM, OBSERVED, SAMPLE_COUNT, pack_rows
from otelproc.accounting.history import RunKey
from otelproc.accounting.records import STATS_QUANTITY_NAMES, GpuRecord, SampleGap, SummaryStats, UsageRates
from otelproc.accounting.sample_interval import reset_interval_estimate
from otelproc.accounting.timeline import export_timelines, load_timelines
from otelproc.pdata.interning import create_interner
from otelproc.runtime.arrays import FloatArray, IndexArray, RecordArray
from otelproc.runtime.column_table import ColumnTable
from otelproc.runtime.tracked_map import TrackedMap
from otelproc.runtime.units import NS_PER_SECOND

_intern_value = create_interner(64)


@lru_cache(maxsize=16)
def _get_shared_intervals(
    items: tuple[tuple[int, tuple[float, float, float]], ...],
) -> dict[int, tuple[float, float, float]]:
    return dict(items)


class GpuUsage(msgspec.Struct, array_like=True, gc=False, eq=False):
    """The fields of an open GpuRecord that are not numeric. The others are in `row` of the usage table."""

    row: int
    run_key: RunKey
    node: str
    gres_index: int
    gpu_type: str
    rates: UsageRates
    allocation_intervals: dict[int, tuple[float, float, float]]
    """Never modified in place, because the GPUs of a run on one node usually share an instance."""
    gpu_name: str
    slice_name: str
    is_estimate: bool
    utilization_gaps: tuple[SampleGap, ...]
    energy_gaps: tuple[SampleGap, ...]
    is_name_resolved: bool = False
    is_labeled_by_index: bool = False
    device_id: str = ""

    def __post_init__(self) -> None:
        """Share equal fields with other usages, which a decoded instance would not."""
        self.run_key = _intern_value(self.run_key)
        self.node = sys.intern(self.node)
        self.gpu_type = sys.intern(self.gpu_type)
        self.rates = _intern_value(self.rates)
        self.allocation_intervals = _get_shared_intervals(tuple(self.allocation_intervals.items()))

    @property
    def end_seconds(self) -> float:
        return max(
            [end_seconds for _, end_seconds, _ in self.allocation_intervals.values()], default=math.inf
        )


class NodeUsage(msgspec.Struct, array_like=True, gc=False):
    name: str
    row: int
    gpu_usages: list[GpuUsage] = []
    device_rows: dict[str, int] = {}
    """The row in the device table, by the result of `format_device_key`."""
    pipeline_ids: tuple[str, ...] = ()
    """The pipelines that have received the node's samples."""
    version: int = 0
    """Incremented whenever a GpuUsage is opened, changed or closed."""
    packed_usage_rows: bytes = b""


class NodeTimes(NamedTuple):
    """Distinct nodes that a scrape or a timer advances. Each field has one element for each node."""

    nodes: Sequence[NodeUsage]
    rows: IndexArray
    time_ns: IndexArray
    """The timestamp of the emitted points."""
    cutoff_seconds: FloatArray
    """No more samples from before this time are expected. For a scrape, it is the timestamp."""
    now_ns: IndexArray
    now_seconds: FloatArray


def format_device_key(gpu_name: str, slice_name: str) -> str:
    return f"{gpu_name}\0{slice_name}" if slice_name else gpu_name


def compute_run_hash(job_id: str, start_seconds: int) -> int:
    return xxhash.xxh3_64_intdigest(f"{job_id} {start_seconds}".encode())


def get_rows(usages: Sequence[GpuUsage]) -> IndexArray:
    return np.array([usage.row for usage in usages], np.intp)


class UsageStore:
    def __init__(
        self,
        node_usages: TrackedMap[str, NodeUsage],
        node_table: ColumnTable,
        usage_table: ColumnTable,
        device_table: ColumnTable,
    ) -> None:
        self.node_usages = node_usages
        self.node_table = node_table
        self.usage_table = usage_table
        self.device_table = device_table
        self.nodes_by_row = {node.row: node for node in node_usages.values()}
        self.usages_by_row = {usage.row: usage for node in node_usages.values() for usage in node.gpu_usages}
        device_table.retain_rows(row for node in node_usages.values() for row in node.device_rows.values())
        # A table that was corrupt is empty, so the rows to which the map refers must be initialized again.
        device_table.rows["readings"][device_table.rows["time_seconds"] == 0] = np.nan
        for row in _retain_rows(node_table, list(self.nodes_by_row)):
            self._initialize_node_row(row)
        for row in _retain_rows(usage_table, list(self.usages_by_row)):
            self._restart_gpu_usage(self.usages_by_row[row])
        # A row has no scales if it was restarted, or was stored with only a utilization timeline.
        lacks_scales = self.usages["is_used"] & (self.usages["timeline_scales"][:, 0] == 0)
        for row in np.flatnonzero(lacks_scales).tolist():
            self._initialize_timelines(self.usages_by_row[row])

    @property
    def nodes(self) -> RecordArray:
        return self.node_table.rows

    @property
    def usages(self) -> RecordArray:
        return self.usage_table.rows

    def get_node_values(self, column: str, usage_rows: IndexArray) -> FloatArray:
        """Return `column` of the node of each of `usage_rows`."""
        values: FloatArray = self.nodes[column][self.usages["node_row"][usage_rows]]
        return values

    def mark_usages_changed(self, node: NodeUsage) -> None:
        """Invalidate what was derived from `node.gpu_usages`, and include them in the next checkpoint."""
        node.version += 1
        node.packed_usage_rows = pack_rows(usage.row for usage in node.gpu_usages)
        self.node_usages.mark_changed(node.name)

    def get_or_create_node(self, name: str) -> NodeUsage:
        node = self.node_usages.get(name)
        if node is None:
            node = self.node_usages[name] = NodeUsage(name, self.node_table.allocate_row())
            self.nodes_by_row[node.row] = node
            self._initialize_node_row(node.row)
        return node

    def _initialize_node_row(self, row: int) -> None:
        self.nodes["is_used"][row] = self.node_table.is_changed[row] = True
        reset_interval_estimate(self.nodes, row)

    def remove_node(self, node: NodeUsage) -> None:
        self.remove_gpu_usages(node, node.gpu_usages)
        self.remove_devices(node)
        self.nodes["is_used"][node.row] = False
        self.node_table.free_row(node.row)
        del self.nodes_by_row[node.row], self.node_usages[node.name]

    def get_or_create_device_row(self, node: NodeUsage, gpu_name: str, slice_name: str) -> int:
        key = format_device_key(gpu_name, slice_name)
        row = node.device_rows.get(key)
        if row is None:
            row = node.device_rows[key] = self.device_table.allocate_row()
            self.device_table.rows["readings"][row] = np.nan
            self.node_usages.mark_changed(node.name)
        return row

    def remove_devices(self, node: NodeUsage) -> None:
        for row in node.device_rows.values():
            self.device_table.free_row(row)
        node.device_rows.clear()
        self.mark_usages_changed(node)

    def add_gpu_usage(
        self, node: NodeUsage, run_key: RunKey, gpu: GpuRecord, start_seconds: float
    ) -> GpuUsage:
        """Open `gpu`, with no sample after `start_seconds`. The caller must call `mark_usages_changed`."""
        usage = GpuUsage(
            self.usage_table.allocate_row(),
            run_key,
            node.name,
            gpu.gres_index,
            gpu.gpu_type,
            gpu.rates,
            gpu.allocation_intervals,
            gpu.gpu_name,
            gpu.slice_name,
            gpu.is_estimate,
            tuple(gpu.utilization_gaps),
            tuple(gpu.energy_gaps),
        )
        node.gpu_usages.append(usage)
        self.usages_by_row[usage.row] = usage
        self._initialize_usage_row(usage, start_seconds, start_seconds)
        _write_measurements(self.usages[usage.row], gpu)
        load_timelines(self.usages[usage.row], gpu, run_key[2])
        return usage

    def _initialize_usage_row(self, usage: GpuUsage, start_seconds: float, boundary_seconds: float) -> None:
        record = self.usages[usage.row]
        record["is_used"] = self.usage_table.is_changed[usage.row] = True
        record["run_hash"] = compute_run_hash(*usage.run_key[1:])
        record["node_row"] = self.node_usages[usage.node].row
        record["start_seconds"] = start_seconds
        record["end_seconds"] = usage.end_seconds
        record["gpu_share"] = record["energy_fraction"] = 1
        record["utilization_sample"] = record["energy_sample"] = (boundary_seconds, np.nan, np.nan)
        record["stats"][MINIMUM] = record["stats"][MAXIMUM] = np.nan

    def _restart_gpu_usage(self, usage: GpuUsage) -> None:
        """Continue a usage whose row was lost. The time before the node's last sample stays unobserved."""
        start_seconds = min(start_seconds for start_seconds, _, _ in usage.allocation_intervals.values())
        last_received_ns = self.nodes["last_received_ns"].item(self.node_usages[usage.node].row)
        boundary_seconds = max(start_seconds, last_received_ns / NS_PER_SECOND)
        self._initialize_usage_row(usage, start_seconds, boundary_seconds)
        # The GPU may have been active in that time.
        self.usages["last_active_seconds"][usage.row] = boundary_seconds
        usage.utilization_gaps = usage.energy_gaps = ()
        self.node_usages.mark_changed(usage.node)

    def _initialize_timelines(self, usage: GpuUsage) -> None:
        """Keep the utilization timeline with its current step, and initialize the other timeline columns."""
        record = self.usages[usage.row]
        gpu = GpuRecord(usage.node, usage.gres_index, usage.gpu_type, usage.rates, {})
        gpu.utilization_timeline = record["timeline"][0, : record["timeline_length"]].tobytes()
        observed_seconds, busy_seconds = record["totals"][OBSERVED : BUSY + 1] - record["timeline_totals"]
        if observed_seconds > 1e-6:
            gpu.utilization_timeline += bytes(
                [min(100, max(0, round(100 * busy_seconds / observed_seconds)))]
            )
        gpu.timeline_step_seconds = record["timeline_step_seconds"]
        load_timelines(record, gpu, usage.run_key[2])
        self.usage_table.is_changed[usage.row] = True

    def set_allocation_intervals(
        self, usage: GpuUsage, intervals: dict[int, tuple[float, float, float]]
    ) -> None:
        """The caller must call `mark_usages_changed`."""
        usage.allocation_intervals = intervals
        self.usages["end_seconds"][usage.row] = usage.end_seconds
        self.usage_table.is_changed[usage.row] = True

    def remove_gpu_usages(self, node: NodeUsage, usages: Sequence[GpuUsage]) -> None:
        for usage in usages:
            self.usages["is_used"][usage.row] = False
            self.usage_table.free_row(usage.row)
            del self.usages_by_row[usage.row]
        node.gpu_usages = [usage for usage in node.gpu_usages if usage.row in self.usages_by_row]
        self.mark_usages_changed(node)

    def build_gpu_records(self, usages: Sequence[GpuUsage], *, has_details: bool = True) -> list[GpuRecord]:
        """Return a copy of the current state of each of `usages`.

        The details are the timelines and the statistics other than memory's. They are most of the cost, and
        a run's summary does not need them.
        """
        rows = get_rows(usages)
        records = self.usage_table.read_rows(rows)
        gpus = list(map(_build_gpu_record, usages, records["totals"].tolist(), strict=True))
        for name in STATS_QUANTITY_NAMES if has_details else ("memory",):
            all_fields = records["stats"][:, :, STATS_QUANTITY_NAMES.index(name)].tolist()
            for gpu, fields in zip(gpus, all_fields, strict=True):
                if fields[SAMPLE_COUNT]:
                    gpu.stats_by_quantity[name] = SummaryStats(*fields)
        if has_details:
            for gpu, limit_bytes in zip(gpus, records["memory_limit_bytes"].tolist(), strict=True):
                if limit_bytes:
                    gpu.stats_by_quantity["memory_limit"] = SummaryStats(
                        limit_bytes, limit_bytes, limit_bytes, 1
                    )
            export_timelines(records, self.get_node_values("max_gap_seconds", rows), gpus)
        return gpus


def _build_gpu_record(usage: GpuUsage, totals: list[float]) -> GpuRecord:
    observed_seconds, busy_seconds, idle_seconds, metered_seconds, energy_joules = totals
    return GpuRecord(
        usage.node,
        usage.gres_index,
        usage.gpu_type,
        usage.rates,
        usage.allocation_intervals,
        usage.gpu_name,
        usage.slice_name,
        observed_seconds,
        busy_seconds,
        idle_seconds,
        metered_seconds,
        energy_joules,
        is_estimate=usage.is_estimate,
        utilization_gaps=list(usage.utilization_gaps),
        energy_gaps=list(usage.energy_gaps),
    )


def _retain_rows(table: ColumnTable, rows: list[int]) -> list[int]:
    """Free all rows of `table` except `rows`. Return those of `rows` that the table does not have."""
    table.retain_rows(rows)
    indices = np.array(rows, np.intp)
    is_used = table.rows["is_used"]
    was_used = is_used[indices]
    is_used[:] = False
    is_used[indices] = was_used
    missing_rows: list[int] = indices[~was_used].tolist()
    return missing_rows


def _write_measurements(record: np.void, gpu: GpuRecord) -> None:
    record["totals"] = record["flushed_totals"] = gpu.measured_totals
    for index, name in enumerate(STATS_QUANTITY_NAMES):
        if stats := gpu.stats_by_quantity.get(name):
            record["stats"][:, index] = msgspec.structs.astuple(stats)
    if stats := gpu.stats_by_quantity.get("memory_limit"):
        record["memory_limit_bytes"] = stats.maximum
    gaps = (*gpu.utilization_gaps, *gpu.energy_gaps)
    record["last_gap_end_seconds"] = max((gap.end_sample[0] for gap in gaps), default=0)
