"""The rows of an attributed series set that the checks of each node read. They do not depend on the jobs."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from otelproc.attribution.attributes import PointAttribution
from otelproc.attribution.device_index import DeviceIndex
from otelproc.gpu.device import GpuDevice
from otelproc.gpu.quantities import DCGM_BLANK_VALUES
from otelproc.health import gpu_rules
from otelproc.health.inputs import DRIVER_VERSION_LABELS, InputValues, find_check_input
from otelproc.pdata.batch import AttributeSet, SeriesSet
from otelproc.pdata.interning import create_interner
from otelproc.runtime.arrays import IndexArray, intern_indices

NO_READINGS = -1
_intern_value = create_interner(1024)

type InputKeys = tuple[tuple[str, tuple[tuple[str, ...], ...]], ...]
"""Each check that has an input, with the key in `InputValues` of each of its points."""
type _InputRowsByCheck = dict[str, list[tuple[tuple[str, ...], int]]]
type _GpuKey = tuple[str, str]
"""The name and the slice of a GPU."""


class GpuLayout(NamedTuple):
    """Equal instances are shared between nodes."""

    first_row: int
    """The row whose attribution has the GPU's device and jobs."""
    readings_index: int
    """The GPU's index in the DeviceIndex, or NO_READINGS."""
    driver_version: str
    input_keys: InputKeys


class NodeLayout(NamedTuple):
    node: str
    sender_id: int
    gpus: Sequence[GpuLayout]
    """A GPU with slices is represented only by its slices."""
    point_rows: IndexArray
    """The rows of all points of the first GPU, then of the second, and so on."""
    point_counts: IndexArray
    gpu_input_rows: IndexArray
    """The row of each key in the `input_keys` of `gpus`."""
    has_gpu_input: bytes
    """For each of `gpu_rules.RULES`, 1 if a GPU has an input, and otherwise 0."""
    node_input_keys: InputKeys
    node_input_rows: IndexArray


class _RowGroup(NamedTuple):
    """The points of a series set that have the same labels."""

    device: GpuDevice | None
    attribute_set: AttributeSet
    metric_rows: Sequence[tuple[str, int]]
    """The metric name and the row of each point."""


def read_input_values(input_keys: InputKeys, values: Iterator[float]) -> dict[str, InputValues]:
    """Consume one element of `values` for each key. Return each input's highest valid value, by check."""
    values_by_check: dict[str, InputValues] = {}
    for check_name, keys in input_keys:
        input_values: dict[tuple[str, ...], float] = {}
        for key, value in zip(keys, islice(values, len(keys)), strict=True):
            if 0 <= value < math.inf and value not in DCGM_BLANK_VALUES:
                input_values[key] = max(value, input_values.get(key, 0))
        values_by_check[check_name] = input_values
    return values_by_check


def _group_rows(
    series_set: SeriesSet, should_check_node: Callable[[str], bool]
) -> dict[str, list[_RowGroup]]:
    rows_by_attribute_set: dict[AttributeSet, list[tuple[str, int]]] = defaultdict(list)
    for row, (metric, attribute_set) in enumerate(
        zip(series_set.metrics, series_set.attribute_sets, strict=True)
    ):
        if metric.data_type.is_number and not metric.is_delta:
            rows_by_attribute_set[attribute_set].append((metric.name, row))
    groups_by_node: dict[str, list[_RowGroup]] = defaultdict(list)
    for attribute_set, metric_rows in rows_by_attribute_set.items():
        attribution = attribute_set.attribution
        if not (isinstance(attribution, PointAttribution) and attribution.node):
            continue
        device = attribution.device
        if not should_check_node(attribution.node) or (device and not device.has_readings):
            continue
        if device or any(find_check_input(metric_name, False) for metric_name, _ in metric_rows):
            groups_by_node[attribution.node].append(_RowGroup(device, attribute_set, metric_rows))
    return groups_by_node


def _find_inputs(groups: Iterable[_RowGroup]) -> tuple[InputKeys, list[int]]:
    """Return the keys of the points in `groups` that a check reads, and their rows in the same order."""
    inputs_by_check: _InputRowsByCheck = defaultdict(list)
    for device, attribute_set, metric_rows in groups:
        labels: dict[str, str] = {}
        for metric_name, row in metric_rows:
            if check_input := find_check_input(metric_name, device is not None):
                if check_input.label_names:
                    labels = labels or attribute_set.to_dict()
                key = (check_input.input_name, *[labels.get(name, "") for name in check_input.label_names])
                inputs_by_check[check_input.check_name].append((key, row))
    keys = tuple((name, tuple(key for key, _ in inputs)) for name, inputs in inputs_by_check.items())
    return _intern_value(keys), [row for inputs in inputs_by_check.values() for _, row in inputs]


def _find_driver_version(groups: Sequence[_RowGroup]) -> str:
    """Return the version in the last group that has one."""
    for group in reversed(groups):
        if version := next(filter(None, map(group.attribute_set.to_dict().get, DRIVER_VERSION_LABELS)), ""):
            return version
    return ""


def _build_node_layout(
    node: str, sender_id: int, groups: Sequence[_RowGroup], readings_indices: Mapping[_GpuKey, int]
) -> NodeLayout:
    groups_by_name: dict[str, list[_RowGroup]] = defaultdict(list)
    groups_by_gpu: dict[_GpuKey, list[_RowGroup]] = defaultdict(list)
    sliced_names = {group.device.name for group in groups if group.device and group.device.slice}
    for group in groups:
        if device := group.device:
            groups_by_name[device.name].append(group)
            if device.slice or device.name not in sliced_names:
                groups_by_gpu[device.name, device.slice].append(group)
    gpus = []
    rows_by_gpu = []
    gpu_input_rows = []
    for key, gpu_groups in groups_by_gpu.items():
        # A fault of a GPU applies to all its slices.
        input_keys, input_rows = _find_inputs(groups_by_name[key[0]])
        gpu_input_rows += input_rows
        rows = [row for group in gpu_groups for _, row in group.metric_rows]
        rows_by_gpu.append(rows)
        readings_index = readings_indices.get(key, NO_READINGS)
        gpus.append(GpuLayout(rows[0], readings_index, _find_driver_version(gpu_groups), input_keys))
    check_names = {check_name for gpu in gpus for check_name, _ in gpu.input_keys}
    node_input_keys, node_input_rows = _find_inputs(group for group in groups if not group.device)
    return NodeLayout(
        node,
        sender_id,
        _intern_value(tuple(gpus)),
        intern_indices([row for rows in rows_by_gpu for row in rows]),
        intern_indices(list(map(len, rows_by_gpu))),
        intern_indices(gpu_input_rows),
        _intern_value(bytes(check_name in check_names for check_name in gpu_rules.RULES)),
        node_input_keys,
        intern_indices(node_input_rows),
    )


def build_node_layouts(
    series_set: SeriesSet, devices: DeviceIndex, should_check_node: Callable[[str], bool]
) -> tuple[NodeLayout, ...]:
    """Return the layout of each node in `series_set`, which must come from a JobAttributor."""
    readings_indices_by_node: dict[str | None, dict[_GpuKey, int]] = defaultdict(dict)
    for index, attribution in enumerate(devices.attributions):
        if device := attribution.device:
            readings_indices_by_node[attribution.node][device.name, device.slice] = index
    sender_id = zlib.crc32(series_set.resource.encoded)
    return tuple(
        _build_node_layout(node, sender_id, groups, readings_indices_by_node[node])
        for node, groups in _group_rows(series_set, should_check_node).items()
    )
