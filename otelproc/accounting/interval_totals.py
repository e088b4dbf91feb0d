"""Add the interval between two samples to the totals, for many GPUs at once.

Each `integrate_` function takes the usage table, distinct rows of it, the earlier and the later sample of
each row, and the longest interval that may be interpolated. It returns whether each interval is now covered.
"""

from collections.abc import Callable

import numpy as np

from otelproc.accounting.columns import BUSY, ENERGY, IDLE, METERED, OBSERVED, SampleArray
from otelproc.gpu.quantities import STUCK_COUNTER_SECONDS, VALID_RANGES, Quantity
from otelproc.runtime.arrays import BoolArray, FloatArray, IndexArray, RecordArray

STALE_READING_SECONDS = 60
"""Twice dcgm-exporter's default refresh interval."""
_MAX_WATTS = VALID_RANGES[Quantity.POWER][1]

type IntegrateFunction = Callable[[RecordArray, IndexArray, SampleArray, SampleArray, FloatArray], BoolArray]


def integrate_utilization(
    usages: RecordArray, rows: IndexArray, earlier: SampleArray, later: SampleArray, max_seconds: FloatArray
) -> BoolArray:
    duration_seconds = later[:, 0] - earlier[:, 0]
    # A boundary takes the values of the other sample.
    sums = np.where(np.isnan(earlier), later, earlier) + np.where(np.isnan(later), earlier, later)
    utilization_sums, idle_sums = sums[:, 1], sums[:, 2]
    is_integrated = (duration_seconds <= max_seconds) & np.isfinite(utilization_sums)
    half_gpu_seconds = duration_seconds * usages["gpu_share"][rows] / 2
    increments = np.zeros((len(rows), ENERGY + 1))
    increments[:, OBSERVED] = 2 * half_gpu_seconds
    increments[:, BUSY] = half_gpu_seconds * utilization_sums
    increments[:, IDLE] = half_gpu_seconds * idle_sums
    usages["totals"][rows] += np.where(is_integrated[:, None], increments, 0.0)
    is_covered: BoolArray = is_integrated | (duration_seconds == 0)
    return is_covered


def integrate_energy(
    usages: RecordArray, rows: IndexArray, earlier: SampleArray, later: SampleArray, max_seconds: FloatArray
) -> BoolArray:
    """Use the increase of the counter if it is plausible, or else the mean power."""
    differences = later - earlier
    duration_seconds, increase_joules = differences[:, 0], differences[:, 2]
    uses_counter = np.where(
        increase_joules == 0,
        duration_seconds <= STUCK_COUNTER_SECONDS,
        (increase_joules > 0) & (increase_joules <= get_max_increase_joules(duration_seconds)),
    )
    start_watts = get_first_positive(earlier[:, 1], later[:, 1])
    end_watts = get_first_positive(later[:, 1], start_watts)
    is_integrated = uses_counter | ((duration_seconds <= max_seconds) & (start_watts > 0))
    joules = np.where(uses_counter, increase_joules, duration_seconds * (start_watts + end_watts) / 2)
    _add_joules(usages, rows[is_integrated], joules[is_integrated], duration_seconds[is_integrated])
    is_covered: BoolArray = is_integrated | (duration_seconds == 0)
    return is_covered


def integrate_expired_energy(
    usages: RecordArray, rows: IndexArray, earlier: SampleArray, later: SampleArray, max_seconds: FloatArray
) -> BoolArray:
    """Integrate expired gaps. As a fallback, a counter that was reset gives the energy since then."""
    is_covered = integrate_energy(usages, rows, earlier, later, max_seconds)
    duration_seconds = later[:, 0] - earlier[:, 0]
    is_reset = ~is_covered & is_counter_reset(earlier[:, 2], later[:, 2], duration_seconds)
    _add_joules(usages, rows[is_reset], later[is_reset, 2], duration_seconds[is_reset])
    return is_covered | is_reset


def _add_joules(
    usages: RecordArray, rows: IndexArray, joules: FloatArray, duration_seconds: FloatArray
) -> None:
    totals = usages["totals"]
    totals[:, ENERGY][rows] += joules * usages["energy_fraction"][rows]
    totals[:, METERED][rows] += duration_seconds * usages["gpu_share"][rows]


def get_first_positive(values: FloatArray, fallback_values: FloatArray) -> FloatArray:
    return np.where(values > 0, values, fallback_values)


def get_max_increase_joules(duration_seconds: FloatArray) -> FloatArray:
    return _MAX_WATTS * np.maximum(duration_seconds, STALE_READING_SECONDS)


def is_counter_reset(
    old_joules: FloatArray, new_joules: FloatArray, duration_seconds: FloatArray
) -> BoolArray:
    return new_joules <= np.minimum(old_joules / 2, _MAX_WATTS * duration_seconds)
