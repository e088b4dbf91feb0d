"""The rules that compare normalized readings with thresholds, for many GPUs at once."""

import math
from enum import IntEnum

import numpy as np

from otelproc.gpu.quantities import Quantity
from otelproc.gpu.readings import COLUMNS, is_reported
from otelproc.health.results import CRITICAL, OK, RESULT_NO_INPUT, RESULT_OK, UNKNOWN, WARNING, CheckResult
from otelproc.health.thresholds import HealthThresholds
from otelproc.runtime.arrays import BoolArray, FloatArray, IndexArray

NO_LEVEL = -1
"""The scrape has no reading for the check, so the check keeps its level."""
_MAX_UNALLOCATED_UTILIZATION = 0.05
_MEMORY_COLUMN = COLUMNS[Quantity.MEMORY_USED]
_UTILIZATION_COLUMN = COLUMNS[Quantity.UTILIZATION]
_TEMPERATURE_COLUMN = COLUMNS[Quantity.TEMPERATURE]


class GpuUse(IntEnum):
    UNMEASURED = 0
    IDLE = 1
    COMPUTE = 2
    MEMORY = 3


def _get_vendor_threshold(threshold: float | dict[str, float], vendor: str) -> float:
    return threshold.get(vendor, math.inf) if isinstance(threshold, dict) else threshold


def get_temperature_thresholds(thresholds: HealthThresholds, vendor: str) -> tuple[float, float]:
    """Return the warning and the critical temperature in °C. Each is infinite if `vendor` has none."""
    return (
        _get_vendor_threshold(thresholds.warning_celsius, vendor),
        _get_vendor_threshold(thresholds.critical_celsius, vendor),
    )


def classify_temperatures(
    readings: FloatArray, warning_celsius: FloatArray, critical_celsius: FloatArray
) -> IndexArray:
    """Return the level of the `temperature` check for each row of `readings`."""
    celsius = readings[:, _TEMPERATURE_COLUMN]
    levels = np.where(is_reported(celsius), UNKNOWN, NO_LEVEL)
    levels[(celsius > 0) & (warning_celsius < math.inf)] = OK
    levels[celsius >= warning_celsius] = WARNING
    levels[celsius >= critical_celsius] = CRITICAL
    return levels


def build_temperature_result(level: int, readings_row: FloatArray) -> CheckResult:
    if level in (WARNING, CRITICAL):
        return CheckResult(level, f"The temperature is {readings_row[_TEMPERATURE_COLUMN]:.0f}°C.")
    return RESULT_OK if level == OK else RESULT_NO_INPUT


def classify_gpu_use(readings: FloatArray, thresholds: HealthThresholds) -> IndexArray:
    """Return the GpuUse of each row of `readings`."""
    memory_bytes = readings[:, _MEMORY_COLUMN]
    utilization = readings[:, _UTILIZATION_COLUMN]
    is_measured = is_reported(memory_bytes) | is_reported(utilization)
    uses = np.where(is_measured, GpuUse.IDLE.value, GpuUse.UNMEASURED.value)
    uses[utilization > _MAX_UNALLOCATED_UTILIZATION] = GpuUse.COMPUTE.value
    uses[memory_bytes > thresholds.leftover_mib * 2**20] = GpuUse.MEMORY.value
    return uses


def build_unallocated_use_result(use: int, readings_row: FloatArray, pending_seconds: float) -> CheckResult:
    """Return the result of the `leftovers` check for a free GPU whose `use` was measured."""
    if use == GpuUse.MEMORY:
        description = f"{readings_row[_MEMORY_COLUMN] / 2**30:.1f} GiB of its memory is in use"
    elif use == GpuUse.COMPUTE:
        description = f"its utilization is {readings_row[_UTILIZATION_COLUMN]:.0%}"
    else:
        return RESULT_OK
    return CheckResult(WARNING, f"The GPU is not allocated, but {description}.", pending_seconds)


def classify_exporters(readings: FloatArray, is_frozen: BoolArray) -> IndexArray:
    """Return the level of the `frozen_exporter` check that each row of `readings` implies."""
    has_energy = is_reported(readings[:, COLUMNS[Quantity.ENERGY]])
    return np.where(has_energy, np.where(is_frozen, WARNING, OK), NO_LEVEL)
