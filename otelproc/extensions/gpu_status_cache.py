"""The latest known status of each GPU and host."""

import math
from collections.abc import Iterator, KeysView, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from otelproc.attribution.attributes import PointAttribution
from otelproc.attribution.device_index import DeviceIndex
from otelproc.gpu.quantities import Quantity, Readings
from otelproc.gpu.readings import COLUMN_COUNT, COLUMNS, convert_to_dict
from otelproc.health.state import EntityHealth
from otelproc.health.store import HealthStore
from otelproc.pdata.cache import CacheKey
from otelproc.pdata.interning import create_interner
from otelproc.runtime.arrays import FloatArray, IndexArray, RecordArray
from otelproc.runtime.column_table import ColumnTable
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.gres import MAX_GPUS_PER_NODE

RECENT_WINDOW_NS = 600 * NS_PER_SECOND
_MAX_SAMPLE_LAG_NS = RECENT_WINDOW_NS // 5
"""A GPU whose last sample is this much older than the newest of its node is considered removed."""
_MAX_COUNTED_SAMPLES = 40
_STATUS_DTYPE = np.dtype(
    [("readings", "<f8", COLUMN_COUNT), ("sample_ns", "<i8"), ("change_count", "u1"), ("repeat_count", "u1")],
    align=True,
)
_intern_value = create_interner()


class GpuStatus(NamedTuple):
    """A copy of one row of the cache, for reports and diagnostics."""

    attribution: PointAttribution
    """The attribution at the time of the latest readings."""
    readings: Readings
    change_count: int
    repeat_count: int
    """The number of samples with nonzero utilization whose readings equaled those of the previous sample."""


def _count_repeats(statuses: RecordArray, readings: FloatArray) -> None:
    """Update the two counts of `statuses`, which still have the readings of the previous sample."""
    is_active = readings[:, COLUMNS[Quantity.UTILIZATION]] > 0
    has_changed = (readings.view(np.uint64) != statuses["readings"].view(np.uint64)).any(axis=1)
    change_counts = statuses["change_count"] + (is_active & has_changed)
    repeat_counts = statuses["repeat_count"] + (is_active & ~has_changed)
    is_halved = change_counts + repeat_counts > _MAX_COUNTED_SAMPLES
    statuses["change_count"] = change_counts >> is_halved
    statuses["repeat_count"] = repeat_counts >> is_halved


class GpuStatusCache:
    def __init__(self) -> None:
        self._table = ColumnTable(_STATUS_DTYPE)
        self._attributions = np.empty(0, object)
        """The PointAttribution of each row."""
        self._rows_by_node: dict[str, dict[tuple[str, str], int]] = {}
        """For each node, the row of each GPU name and slice."""
        self._rows_key = CacheKey[IndexArray]()
        self.last_arrivals: dict[str, tuple[int, int]] = {}
        """For each node, its latest GPU sample's arrival time and its timestamp minus that time, in ns."""
        self.unresolved_hosts: LRUCache[str, None] = LRUCache(200)
        """The host names that match no Slurm node."""
        self.unrecognized_metrics: LRUCache[str, str] = LRUCache(200)
        """The index label of each metric that seems to describe a device but matches no exporter profile."""
        self.health_stores: list[HealthStore] = []
        """The state of each health processor."""

    @property
    def nodes(self) -> KeysView[str]:
        """The nodes that have sent a GPU sample since the service started."""
        return self._rows_by_node.keys()

    def is_reporting(self, node: str, now_ns: int) -> bool:
        """Return True if a GPU sample of `node` arrived within RECENT_WINDOW_NS before `now_ns`."""
        arrival_ns, _ = self.last_arrivals.get(node, (0, 0))
        return now_ns - arrival_ns < RECENT_WINDOW_NS

    def list_entities_with_findings(self, node: str) -> list[EntityHealth]:
        return [
            entity
            for store in self.health_stores
            if (node_health := store.health_by_node.get(node))
            for entity in node_health.list_entities()
            if entity.active_findings
        ]

    def record_unrecognized_metric(self, metric_name: str, label: str) -> None:
        self.unrecognized_metrics[metric_name[:200]] = label

    def _get_or_allocate_row(self, attribution: PointAttribution) -> int:
        assert attribution.node and attribution.device
        rows_by_gpu = self._rows_by_node.setdefault(attribution.node, {})
        key = (attribution.device.name, attribution.device.slice)
        if key not in rows_by_gpu:
            if len(rows_by_gpu) >= MAX_GPUS_PER_NODE:
                for row in rows_by_gpu.values():
                    self._table.free_row(row)
                rows_by_gpu.clear()
                self._rows_key = CacheKey()  # The cached arrays can contain the freed rows.
            row = rows_by_gpu[_intern_value(key)] = self._table.allocate_row()
            if added_count := len(self._table.rows) - len(self._attributions):
                self._attributions = np.concatenate([self._attributions, np.empty(added_count, object)])
            self._attributions[row] = attribution
        return rows_by_gpu[key]

    def _get_rows(self, devices: DeviceIndex) -> IndexArray:
        rows_key = self._rows_key
        rows = devices.job_independent_cache.get(rows_key)
        if rows is None:
            rows = np.array(list(map(self._get_or_allocate_row, devices.attributions)), np.int32)
            devices.job_independent_cache[rows_key] = rows
        return rows

    def record_readings(
        self, device_indices: Sequence[DeviceIndex], readings: FloatArray, times_ns: IndexArray
    ) -> None:
        """`readings` and `times_ns` have one row for each device. A sample that is not newer is ignored."""
        rows = np.concatenate(list(map(self._get_rows, device_indices)))
        attributions = chain.from_iterable([devices.attributions for devices in device_indices])
        is_newer = times_ns > self._table.rows["sample_ns"][rows]
        rows = rows[is_newer]
        readings = readings.compress(is_newer, axis=0)
        statuses = self._table.read_rows(rows)
        _count_repeats(statuses, readings)
        statuses["readings"] = readings
        statuses["sample_ns"] = times_ns[is_newer]
        self._table.write_rows(rows, statuses)
        self._attributions[rows] = np.fromiter(attributions, object, len(is_newer))[is_newer]

    def record_attribution(self, attribution: PointAttribution) -> None:
        device = attribution.device
        if not device:
            return
        if device.profile_name and not attribution.node:
            self.unresolved_hosts[attribution.host[:100]] = None
        elif device.has_readings:
            row = self._get_or_allocate_row(attribution)
            if not self._table.rows["sample_ns"][row]:
                self._attributions[row] = attribution

    def read_status(self, row: int) -> GpuStatus:
        status = self._table.rows[row]
        readings = convert_to_dict(status["readings"]) if status["sample_ns"] else {}
        return GpuStatus(
            self._attributions[row], readings, int(status["change_count"]), int(status["repeat_count"])
        )

    def get_attributions(self, rows: Sequence[int]) -> list[PointAttribution]:
        return list(map(self._attributions.item, rows))

    def read_utilizations(self, rows: Sequence[int]) -> list[float]:
        """Return the latest utilization of each of `rows`, or NaN if it has none."""
        get_sample_ns = self._table.rows["sample_ns"].item
        get_utilization = self._table.rows["readings"][:, COLUMNS[Quantity.UTILIZATION]].item
        return [get_utilization(row) if get_sample_ns(row) else math.nan for row in rows]

    def list_current_rows(self, node: str, now_ns: int) -> list[int]:
        """Return the rows of a reporting node's GPUs, except removed devices, such as former MIG slices."""
        rows_by_gpu = self._rows_by_node.get(node)
        if not rows_by_gpu or not self.is_reporting(node, now_ns):
            return []
        samples_ns = list(map(self._table.rows["sample_ns"].item, rows_by_gpu.values()))
        cutoff_ns = max(samples_ns) - _MAX_SAMPLE_LAG_NS
        sliced_gpu_names = {gpu_name for gpu_name, slice_name in rows_by_gpu if slice_name}
        return [
            row
            for ((gpu_name, slice_name), row), sample_ns in zip(rows_by_gpu.items(), samples_ns, strict=True)
            if sample_ns > cutoff_ns and (slice_name or gpu_name not in sliced_gpu_names)
        ]

    def iter_current_statuses(self, now_ns: int) -> Iterator[GpuStatus]:
        for node in self._rows_by_node:
            yield from map(self.read_status, self.list_current_rows(node, now_ns))
