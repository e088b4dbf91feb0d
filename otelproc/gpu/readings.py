"""Convert the values of many scrapes at once into a matrix of readings in SI units.

The matrix has one row for each GPU or slice, and one column for each quantity. An absent reading is NaN. If
the exporter has ended its series, that NaN is NO_RECORDED_VALUE.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from otelproc.gpu.extractors import DeviceExtractor, ExtractorInput
from otelproc.gpu.quantities import DCGM_BLANK_VALUES, VALID_RANGES, Quantity, Readings
from otelproc.pdata.batch import NO_RECORDED_VALUE, is_no_recorded_value
from otelproc.runtime.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    concatenate_indices,
    get_start_offsets,
    is_in_sorted,
)

COLUMNS = {quantity: column for column, quantity in enumerate(Quantity)}
"""The column of each quantity in a matrix of readings."""
COLUMN_COUNT = len(COLUMNS)
_MINIMUMS, _MAXIMUMS = np.array([VALID_RANGES[quantity] for quantity in Quantity]).T
_DERIVED_QUANTITIES = {
    Quantity.ENGINE_ACTIVITY: Quantity.UTILIZATION,
    Quantity.MEMORY_FREE: Quantity.MEMORY_LIMIT,
}
"""For each intermediate quantity, the output quantity that is derived from it."""
_OUTPUT_COLUMNS = np.array([COLUMNS[_DERIVED_QUANTITIES.get(quantity, quantity)] for quantity in Quantity])
_MEDIA_COLUMN = COLUMNS[Quantity.MEDIA_ACTIVITY]
_BLANK_VALUES = np.array(sorted(DCGM_BLANK_VALUES))
_BUSY_THRESHOLD = 0.05
_NOISE_THRESHOLD = 0.01


class ExtractionPlan(NamedTuple):
    """The extractors of one series set, as arrays. Nodes with the same exporter share an instance."""

    source_rows: IndexArray
    """The batch rows of all inputs."""
    source_counts: IndexArray
    """For each input, the number of consecutive `source_rows` whose mean is its value."""
    cells: IndexArray
    """For each input, its index in the flattened matrix of readings."""
    scales: FloatArray
    power_fractions: FloatArray
    """For each device, `DeviceExtractor.power_fraction`."""
    input_quantities: Sequence[frozenset[Quantity]]
    """For each device, the quantities that have an input."""


def build_extraction_plan(extractors: Sequence[DeviceExtractor]) -> ExtractionPlan:
    return _build_plan(
        tuple(tuple(extractor.inputs) for extractor in extractors),
        tuple(extractor.power_fraction for extractor in extractors),
    )


@lru_cache(maxsize=128)
def _build_plan(
    inputs_by_device: tuple[tuple[ExtractorInput, ...], ...], power_fractions: tuple[float, ...]
) -> ExtractionPlan:
    inputs = [metric_input for device_inputs in inputs_by_device for metric_input in device_inputs]
    cells = [
        device_index * COLUMN_COUNT + COLUMNS[metric_input.quantity]
        for device_index, device_inputs in enumerate(inputs_by_device)
        for metric_input in device_inputs
    ]
    return ExtractionPlan(
        np.array([row for metric_input in inputs for row in metric_input.rows], np.intp),
        np.array([len(metric_input.rows) for metric_input in inputs], np.intp),
        np.array(cells, np.intp),
        np.array([metric_input.scale for metric_input in inputs], np.float64),
        np.array(power_fractions, np.float64),
        [frozenset(metric_input.quantity for metric_input in inputs) for inputs in inputs_by_device],
    )


def convert_to_dict(readings_row: FloatArray) -> Readings:
    """Return the present readings in one row of a matrix."""
    pairs = zip(Quantity, readings_row.tolist(), strict=True)
    return {quantity: value for quantity, value in pairs if not math.isnan(value)}


def is_reported(readings: FloatArray) -> BoolArray:
    """Return whether each of `readings` is a value or a stale marker."""
    return ~np.isnan(readings) | is_no_recorded_value(readings)


def extract_readings(
    plans: Sequence[ExtractionPlan], value_columns: Sequence[FloatArray], discarded_counts: Counter[str]
) -> FloatArray:
    """Apply each of `plans` to its element of `value_columns`, and return the rows of all their devices.

    A reading is the first valid input of its quantity; for media activity, the highest. Each invalid input
    is counted in `discarded_counts`, by reason.
    """
    source_rows, source_counts, plan_cells, plan_scales, power_fractions, _ = zip(*plans, strict=True)
    value_offsets = get_start_offsets(list(map(len, value_columns)))
    sources = np.concatenate(value_columns).take(concatenate_indices(source_rows, value_offsets))
    device_counts = list(map(len, power_fractions))
    cells = concatenate_indices(plan_cells, get_start_offsets(device_counts) * COLUMN_COUNT)
    raw_values, is_ended = _average_sources(sources, np.concatenate(source_counts))

    readings = np.full((sum(device_counts), COLUMN_COUNT), np.nan)
    _select_inputs(readings, cells, raw_values, np.concatenate(plan_scales), is_ended, discarded_counts)
    ended_cells = cells[is_ended]
    ended_cells = ended_cells[np.isnan(readings.take(ended_cells))]
    _derive_activity(readings, discarded_counts)
    _derive_memory(readings, discarded_counts)
    readings[:, COLUMNS[Quantity.POWER]] *= np.concatenate(power_fractions)
    if len(ended_cells):
        device_indices, columns = np.divmod(ended_cells, COLUMN_COUNT)
        output_cells = device_indices * COLUMN_COUNT + _OUTPUT_COLUMNS[columns]
        readings.put(output_cells[np.isnan(readings.take(output_cells))], NO_RECORDED_VALUE)
    return readings


def _average_sources(sources: FloatArray, source_counts: IndexArray) -> tuple[FloatArray, BoolArray]:
    """Return the value of each input, and whether its first source is a stale marker."""
    if len(sources) == len(source_counts):
        return sources, is_no_recorded_value(sources)
    starts = get_start_offsets(source_counts)
    return np.add.reduceat(sources, starts) / source_counts, is_no_recorded_value(sources[starts])


def _select_inputs(
    readings: FloatArray,
    cells: IndexArray,
    raw_values: FloatArray,
    scales: FloatArray,
    is_ended: BoolArray,
    discarded_counts: Counter[str],
) -> None:
    """Write the valid inputs to their cells of `readings`."""
    columns = cells % COLUMN_COUNT
    has_no_scale = scales == 0
    is_ambiguous = has_no_scale & (raw_values == 1)
    values = raw_values * scales
    values[has_no_scale] = raw_values[has_no_scale] * np.where(raw_values[has_no_scale] > 1, 0.01, 1)
    is_blank = raw_values >= _BLANK_VALUES[0]
    is_blank[is_blank] = is_in_sorted(raw_values[is_blank], _BLANK_VALUES)
    minimums = _MINIMUMS.take(columns)
    is_valid = (values >= minimums) & (values <= _MAXIMUMS.take(columns)) & ~(is_blank | is_ambiguous)

    valid_indices = np.flatnonzero(is_valid)
    first_valid_indices = np.full(readings.size, len(cells))
    np.minimum.at(first_valid_indices, cells.take(valid_indices), valid_indices)
    is_preferred = np.arange(len(cells)) <= first_valid_indices.take(cells)
    is_used = is_preferred | ((columns == _MEDIA_COLUMN) & (raw_values > 0))
    is_selected = is_used & is_valid
    np.fmax.at(readings.reshape(-1), cells[is_selected], values[is_selected])

    is_discarded = is_used & ~(is_valid | is_ended)
    if is_discarded.any():
        # An ambiguous value is either 1% or 100%. In both cases, it shows that the GPU is active.
        active_devices = cells[is_discarded & is_ambiguous] // COLUMN_COUNT
        np.fmax.at(readings[:, _MEDIA_COLUMN], active_devices, _NOISE_THRESHOLD)
        is_false_zero = (raw_values == 0) & (minimums > 0)
        for reason, has_reason in (
            ("ambiguous", is_ambiguous),
            ("blank", is_blank),
            ("false_zero", is_false_zero),
            ("impossible", ~(is_ambiguous | is_blank | is_false_zero)),
        ):
            _count_discarded(discarded_counts, reason, is_discarded & has_reason)


def _count_discarded(discarded_counts: Counter[str], reason: str, is_discarded: BoolArray) -> None:
    if discarded_count := int(np.count_nonzero(is_discarded)):
        discarded_counts[reason] += discarded_count


def _derive_activity(readings: FloatArray, discarded_counts: Counter[str]) -> None:
    """Substitute engine activity for a missing utilization, and discard false zeros of profiling counters."""
    engine_activity = readings[:, COLUMNS[Quantity.ENGINE_ACTIVITY]]
    utilization = readings[:, COLUMNS[Quantity.UTILIZATION]]
    sm_activity = readings[:, COLUMNS[Quantity.SM_ACTIVITY]]
    # With MIG enabled, some drivers report a utilization of 0 instead of omitting it.
    is_missing = np.isnan(utilization) | ((utilization == 0) & (engine_activity >= _NOISE_THRESHOLD))
    np.copyto(utilization, engine_activity, where=is_missing)

    # A GPU whose profiling counters do not work reports 0 in all of them, regardless of its load.
    profiling_value = np.where(np.isnan(engine_activity), sm_activity, engine_activity)
    has_broken_counters = (profiling_value == 0) & (utilization > _BUSY_THRESHOLD)
    for activity in (sm_activity, readings[:, COLUMNS[Quantity.TENSOR_ACTIVITY]]):
        is_false_zero = has_broken_counters & (activity == 0)
        activity[is_false_zero] = np.nan
        _count_discarded(discarded_counts, "false_zero", is_false_zero)
    engine_activity[:] = np.nan


def _derive_memory(readings: FloatArray, discarded_counts: Counter[str]) -> None:
    """Compute a missing limit from the free and reserved memory, and discard a use above the limit."""
    used_bytes = readings[:, COLUMNS[Quantity.MEMORY_USED]]
    limit_bytes = readings[:, COLUMNS[Quantity.MEMORY_LIMIT]]
    free_bytes = readings[:, COLUMNS[Quantity.MEMORY_FREE]]
    reserved_bytes = readings[:, COLUMNS[Quantity.MEMORY_RESERVED]]
    usable_bytes = used_bytes + free_bytes
    total_bytes = usable_bytes + np.fmax(reserved_bytes, 0)
    np.copyto(limit_bytes, total_bytes, where=np.isnan(limit_bytes) & (usable_bytes > 0))
    is_impossible = used_bytes > limit_bytes
    used_bytes[is_impossible] = np.nan
    _count_discarded(discarded_counts, "impossible", is_impossible)
    free_bytes[:] = reserved_bytes[:] = np.nan
