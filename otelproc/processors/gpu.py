"""Derive the `slurm_gpu_*` series, which have the same names and units for every vendor and exporter."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from pydantic import Field

from otelproc.attribution.attributes import PointAttribution
from otelproc.attribution.device_index import DeviceIndex
from otelproc.component import (
    NO_RECORDED_VALUE,
    AttributeSet,
    Batch,
    CacheKey,
    ConfigModel,
    Context,
    DerivingProcessor,
    Metric,
    SeriesSet,
    TimedBatch,
)
from otelproc.extensions.cluster_state import ClusterState
from otelproc.extensions.gpu_status import GpuStatusExtension
from otelproc.extensions.readings_cache import ReadingsCache, ScrapeRound
from otelproc.gpu.device import GpuDevice
from otelproc.gpu.quantities import MetricMapping, Quantity
from otelproc.gpu.readings import COLUMNS, is_reported
from otelproc.pdata.batch import SELF_RESOURCE
from otelproc.runtime.arrays import FloatArray, IndexArray, concatenate_indices, get_start_offsets
from otelproc.runtime.column_table import ColumnTable

METRICS_BY_QUANTITY = {
    quantity: Metric.create_gauge(f"slurm_gpu_{quantity}_{unit}", description)
    for quantity, unit, description in (
        (Quantity.UTILIZATION, "ratio", "Fraction of the time for which the GPU or slice was active."),
        (Quantity.SM_ACTIVITY, "ratio", "Fraction of the streaming multiprocessors that were active."),
        (Quantity.TENSOR_ACTIVITY, "ratio", "Fraction of the time for which the tensor cores were active."),
        (Quantity.MEMORY_USED, "bytes", "Memory in use on the GPU or slice."),
        (Quantity.MEMORY_LIMIT, "bytes", "Total memory of the GPU or slice."),
        (Quantity.POWER, "watts", "Power draw. The power of a physical GPU is divided among its slices."),
        (Quantity.TEMPERATURE, "celsius", "Temperature of the physical GPU."),
        (Quantity.CLOCK, "hertz", "Compute clock frequency of the physical GPU."),
    )
}
_METRICS = tuple(METRICS_BY_QUANTITY.values())
_READING_COLUMNS = np.array([COLUMNS[quantity] for quantity in METRICS_BY_QUANTITY])
_METRIC_BITS = (1 << np.arange(len(_METRICS))).astype(np.uint8)
"""A metric mask is one byte that has one of these bits for each metric of a GPU."""
_MAX_TRACKED_GPUS = 500_000


class GpuConfig(ConfigModel):
    readings: dict[str, MetricMapping] = Field(default_factory=dict)
    """Maps additional metric names to the quantities that they measure. These mappings take precedence
    over the built-in ones."""


class _PointLayout(NamedTuple):
    """The output points of a scrape. Nodes with the same `metric_masks` share an instance."""

    metric_masks: bytes
    metrics: tuple[Metric, ...]
    gpu_indices: Sequence[int]
    cells: IndexArray
    """The index of each point in a flattened matrix with one row per GPU and one column per metric."""


class _OutputSeries(NamedTuple):
    layout: _PointLayout
    attribute_sets: Sequence[AttributeSet]
    """One for each GPU."""
    series_set: SeriesSet


@lru_cache(maxsize=256)
def _build_point_layout(metric_masks: bytes) -> _PointLayout:
    columns, gpu_indices = np.nonzero(_METRIC_BITS[:, None] & np.frombuffer(metric_masks, np.uint8))
    metrics = tuple(_METRICS[column] for column in columns.tolist())
    return _PointLayout(metric_masks, metrics, gpu_indices.tolist(), gpu_indices * len(_METRICS) + columns)


class _MetricMaskTable:
    """The metrics that had a reading in the last scrape of each GPU."""

    def __init__(self) -> None:
        self._table = ColumnTable([("metric_mask", "u1")])
        self._rows_by_source: dict[tuple[object, ...], dict[GpuDevice | None, int]] = {}
        self._rows_key = CacheKey[IndexArray]()

    def is_full(self) -> bool:
        return len(self._table.rows) > _MAX_TRACKED_GPUS

    def _get_row(self, attribution: PointAttribution, input_quantities: frozenset[Quantity]) -> int:
        # A scrape can be split across batches. The input quantities are in the key, so that one batch does
        # not end the series whose inputs are in another.
        source = (attribution.node, attribution.host, input_quantities)
        rows_by_device = self._rows_by_source.setdefault(source, {})
        if attribution.device not in rows_by_device:
            rows_by_device[attribution.device] = self._table.allocate_row()
        return rows_by_device[attribution.device]

    def _get_rows(self, devices: DeviceIndex) -> IndexArray:
        rows = devices.job_independent_cache.get(self._rows_key)
        if rows is None:
            row_list = list(
                map(self._get_row, devices.attributions, devices.plan.input_quantities, strict=True)
            )
            rows = devices.job_independent_cache[self._rows_key] = np.array(row_list, np.int32)
        return rows

    def replace_masks(self, device_indices: Sequence[DeviceIndex], masks: IndexArray) -> IndexArray:
        """Store `masks`, which has one element for each device, and return the previous masks."""
        rows = np.concatenate(list(map(self._get_rows, device_indices)))
        previous_masks: IndexArray = self._table.rows["metric_mask"][rows]
        self._table.rows["metric_mask"][rows] = masks
        return previous_masks


def _build_attribute_set(attribution: PointAttribution) -> AttributeSet:
    device = attribution.device
    assert device
    identity_pairs = [("slurm_node", attribution.node or ""), ("gpu", device.name), ("slice", device.slice)]
    model_pairs = (("slurm_cluster", attribution.cluster), ("vendor", device.vendor), ("model", device.model))
    return AttributeSet.from_identity(identity_pairs, model_pairs, attribution.added_attributes)


class GpuProcessor(DerivingProcessor):
    Config = GpuConfig
    required_processors = ("slurm",)

    def __init__(
        self,
        config: GpuConfig,
        context: Context,
        cluster: ClusterState,
        gpu_status: GpuStatusExtension,
        readings_cache: ReadingsCache,
    ) -> None:
        self._context = context
        self._readings_cache = readings_cache
        self._status_cache = gpu_status.status_cache
        self._series_key = CacheKey[_OutputSeries]()
        self._mask_table = _MetricMaskTable()
        cluster.declared_metrics.update(config.readings)
        readings_cache.add_metric_mappings(list(cluster.exporter_profiles), list(config.readings.items()))

    def derive_batches(self, batches: Sequence[TimedBatch]) -> Iterable[TimedBatch]:
        outputs: list[TimedBatch] = []
        for scrape_round in self._readings_cache.get_rounds(batches):
            if len(scrape_round.readings):
                outputs += self._derive_round(scrape_round)
        return outputs

    def _derive_round(self, scrape_round: ScrapeRound) -> Iterator[TimedBatch]:
        scrapes, device_counts, readings, _ = scrape_round
        device_indices = [scrape.devices for scrape in scrapes]
        times_ns = np.array([min(scrape.time_ns, scrape.arrival_ns) for scrape in scrapes])
        self._status_cache.record_readings(device_indices, readings, times_ns.repeat(device_counts))

        value_matrix, metric_masks = self._select_values(device_indices, readings)
        first_rows = get_start_offsets(device_counts)
        all_series = [
            self._get_output_series(devices, metric_masks[first_row : first_row + count])
            for devices, first_row, count in zip(
                device_indices, first_rows.tolist(), device_counts, strict=True
            )
        ]
        cells = concatenate_indices(
            [series.layout.cells for series in all_series], first_rows * len(_METRICS)
        )
        values = value_matrix.take(cells)
        end = 0
        for scrape, (layout, _, series_set) in zip(scrapes, all_series, strict=True):
            start, end = end, end + len(layout.metrics)
            if end > start:
                yield Batch.from_values(series_set, scrape.time_ns, values[start:end]), scrape.arrival_ns
        if end:
            self._context.record_added_points(end)

    def _select_values(
        self, device_indices: Sequence[DeviceIndex], readings: FloatArray
    ) -> tuple[FloatArray, bytes]:
        """Return a matrix with one column per metric, and for each GPU the mask of the metrics to emit."""
        value_matrix = readings.take(_READING_COLUMNS, axis=1)
        masks = is_reported(value_matrix) @ _METRIC_BITS
        if self._mask_table.is_full():
            self._mask_table = _MetricMaskTable()
        # A reading that has become blank gets a stale marker. Otherwise queries would return its last value.
        value_matrix[np.isnan(value_matrix)] = NO_RECORDED_VALUE
        return value_matrix, (masks | self._mask_table.replace_masks(device_indices, masks)).tobytes()

    def _get_output_series(self, devices: DeviceIndex, metric_masks: bytes) -> _OutputSeries:
        series = devices.cache.get(self._series_key)
        if series is None or series.layout.metric_masks != metric_masks:
            layout = _build_point_layout(metric_masks)
            gpu_sets = (
                series.attribute_sets if series else tuple(map(_build_attribute_set, devices.attributions))
            )
            point_sets = tuple(map(gpu_sets.__getitem__, layout.gpu_indices))
            series = _OutputSeries(layout, gpu_sets, SeriesSet(SELF_RESOURCE, layout.metrics, point_sets))
            devices.cache[self._series_key] = series
        return series
