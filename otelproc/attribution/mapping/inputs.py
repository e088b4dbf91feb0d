"""The rows of a batch from which one node's GPU index mapping is updated."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress, count
from typing import NamedTuple

from msgspec.structs import replace

from otelproc.attribution.classifier import Classification, SeriesSource
from otelproc.gpu.device import GpuDevice
from otelproc.gpu.extractors import MetricMatcher
from otelproc.gpu.profiles import MIG_MODE_METRICS, MINOR_NUMBER_FIELDS
from otelproc.gpu.quantities import Quantity
from otelproc.pdata.batch import Batch, SeriesSet, is_no_recorded_value
from otelproc.pdata.interning import create_interner
from otelproc.runtime.arrays import FloatArray
from otelproc.runtime.units import NS_PER_SECOND

_intern_value = create_interner(512)


class MemoryRow(NamedTuple):
    device_number: int
    """An index into `MappingInputs.devices`."""
    memory_row: int
    bytes_per_unit: float
    power_row: int
    """A change of this row's value shows that the exporter has refreshed. Defaults to `memory_row`."""


class DeviceRows(NamedTuple):
    """The rows of one node's devices. Nodes with the same metrics share an instance."""

    first_and_last_rows: tuple[tuple[int, int], ...]
    memory_rows: tuple[MemoryRow, ...]
    mig_mode_rows: tuple[int, ...] = ()
    minor_number_rows: tuple[tuple[int, int], ...] = ()
    """Pairs of a device number and the row of its minor number."""


@dataclass(slots=True, eq=False)
class MappingInputs:
    """Built once for each SeriesSet and node. The mapper caches its results for that SeriesSet here."""

    node: str
    devices: Sequence[GpuDevice]
    rows: DeviceRows
    last_registration: tuple[int, Sequence[GpuDevice]] | None = None
    """The mapping's version and the devices at the last registration."""
    mismatch_reason: str = ""
    sample_plan: bytes = b""
    """The result of `MemoryTrackers.encode_plan`, which is valid for the mapping's `plan_version`."""
    plan_version: int = 0

    def count_indices(self) -> int:
        return len({device.index for device in self.devices} - {None})

    def find_ended_devices(self, batch: Batch) -> set[GpuDevice]:
        """Return the devices that have only stale markers or samples from earlier scrapes.

        After the exporter renumbers its GPUs, a batch also contains the series of the old numbering.
        """
        rows = [row for device_rows in self.rows.first_and_last_rows for row in device_rows]
        is_ended = is_no_recorded_value(batch.value_column.take(rows))
        if batch.timestamp_column is not None:
            timestamps_ns = batch.timestamp_column.take(rows)
            is_ended |= timestamps_ns.max() - timestamps_ns > NS_PER_SECOND
        return set(compress(self.devices, (is_ended[::2] & is_ended[1::2]).tolist()))

    def has_mig_mode(self, values: FloatArray) -> bool:
        return bool(self.rows.mig_mode_rows) and 1 in map(values.item, self.rows.mig_mode_rows)

    def read_devices(self, values: FloatArray) -> Sequence[GpuDevice]:
        """Return the devices, with `file` set from the minor-number gauges in `values`."""
        if not self.rows.minor_number_rows:
            return self.devices
        devices = list(self.devices)
        for device_number, row in self.rows.minor_number_rows:
            if 0 <= (minor_number := values.item(row)) < 255:
                devices[device_number] = replace(devices[device_number], file=f"nvidia{minor_number:.0f}")
        return devices


class _DevicePoints:
    """The rows of one device, while they are collected."""

    def __init__(self, first_row: int) -> None:
        self.first_row = self.last_row = first_row
        self.memory_rows_and_scales: list[tuple[int, float]] = []
        self.power_rows: list[int] = []
        self.mig_mode_rows: list[int] = []
        self.minor_number_row: int | None = None


class MappingInputsBuilder:
    def __init__(self, match_metric: MetricMatcher) -> None:
        self._match_metric = match_metric
        self._is_input_metric = lru_cache(maxsize=4096)(self._match_input_metric)

    def _match_input_metric(self, profile_names: frozenset[str], metric_name: str) -> bool:
        return metric_name in (*MIG_MODE_METRICS, *MINOR_NUMBER_FIELDS) or any(
            mapping.quantity in (Quantity.POWER, Quantity.MEMORY_USED)
            for profile_name in profile_names
            for _, _, mapping in self._match_metric(profile_name, metric_name)
        )

    def build_inputs(self, series_set: SeriesSet, classification: Classification) -> Sequence[MappingInputs]:
        """Return the inputs of each node that has a device with an exporter profile."""
        devices_by_source = {
            source: (source.node, source.device)
            for source in classification.sources
            if source.node and source.device and source.device.profile_name
        }
        if not devices_by_source:
            return ()
        series_sources = [series.source for series in classification.series]
        row_sources = list(map(series_sources.__getitem__, classification.series_indices))
        last_rows = dict(zip(row_sources, count()))
        first_rows = dict(zip(reversed(row_sources), count(len(row_sources) - 1, -1)))
        points_by_node: dict[str, dict[GpuDevice, _DevicePoints]] = defaultdict(dict)
        points_by_source: dict[SeriesSource, _DevicePoints] = {}
        for source, (node, device) in devices_by_source.items():
            points = points_by_node[node].setdefault(device, _DevicePoints(first_rows[source]))
            points.last_row = max(points.last_row, last_rows[source])
            points_by_source[source] = points

        profile_names = frozenset(device.profile_name for _, device in devices_by_source.values())
        input_metrics = {
            metric for metric in set(series_set.metrics) if self._is_input_metric(profile_names, metric.name)
        }
        for row in compress(count(), map(input_metrics.__contains__, series_set.metrics)):
            source = row_sources[row]
            if source in points_by_source:
                _, device = devices_by_source[source]
                self._add_row(points_by_source[source], device.profile_name, series_set, row)
        return tuple(
            MappingInputs(node, tuple(points_by_device), _intern_value(_build_device_rows(points_by_device)))
            for node, points_by_device in points_by_node.items()
        )

    def _add_row(self, points: _DevicePoints, profile_name: str, series_set: SeriesSet, row: int) -> None:
        metric_name = series_set.metrics[row].name
        if metric_name in MIG_MODE_METRICS:
            points.mig_mode_rows.append(row)
        elif metric_name in MINOR_NUMBER_FIELDS:
            points.minor_number_row = row
        for _, _, mapping in self._match_metric(profile_name, metric_name):
            if mapping.quantity is Quantity.POWER:
                points.power_rows.append(row)
            elif mapping.quantity is Quantity.MEMORY_USED and (
                not mapping.where or mapping.matches_labels(series_set.attribute_sets[row].to_dict())
            ):
                points.memory_rows_and_scales.append((row, mapping.scale))


def _build_device_rows(points_by_device: Mapping[GpuDevice, _DevicePoints]) -> DeviceRows:
    all_points = points_by_device.values()
    return DeviceRows(
        tuple((points.first_row, points.last_row) for points in all_points),
        _pair_memory_rows(points_by_device),
        tuple(row for points in all_points for row in points.mig_mode_rows),
        tuple(
            (device_number, points.minor_number_row)
            for device_number, points in enumerate(all_points)
            if points.minor_number_row is not None
        ),
    )


def _pair_memory_rows(points_by_device: Mapping[GpuDevice, _DevicePoints]) -> tuple[MemoryRow, ...]:
    """Pair the n-th memory row of each device with its n-th power row. A batch can have several scrapes."""
    sliced_gpu_names = {
        device.name for device in points_by_device if device.slice and not device.is_partition
    }
    measured_devices = [
        (device_number, points)
        for device_number, (device, points) in enumerate(points_by_device.items())
        if points.memory_rows_and_scales and device.name not in sliced_gpu_names
    ]
    memory_rows = []
    for device_number, points in sorted(measured_devices, key=lambda entry: entry[1].memory_rows_and_scales):
        has_power_rows = len(points.power_rows) >= len(points.memory_rows_and_scales)
        for scrape_index, (row, scale) in enumerate(points.memory_rows_and_scales):
            power_row = points.power_rows[scrape_index] if has_power_rows else row
            memory_rows.append(MemoryRow(device_number, row, scale, power_row))
    return tuple(memory_rows)
