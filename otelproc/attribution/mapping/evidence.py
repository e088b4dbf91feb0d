"""Evidence of a node's device order, from GPU memory use that starts and ends with a job.

Sets of Slurm's GRES indices are bit masks. This module does no I/O and never reads a clock.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from otelproc.attribution.intervals import AllocationInterval
from otelproc.runtime.units import NS_PER_SECOND

START_WINDOW_NS = 300 * NS_PER_SECOND
"""Memory use that starts within this time after the start of a job can be caused by that job."""
END_WINDOW_NS = 30 * NS_PER_SECOND
"""A job may end this long after it has freed its GPU memory."""
RELEASE_DELAY_NS = 60 * NS_PER_SECOND
"""A killed job's memory may be freed this long after its end. Slurm's default KillWait is 30 s."""
EXCLUSION_MARGIN = 3
"""An index is excluded for a GPU once it contradicts this many more observations than the best index."""
_MAX_PENALTY = 2 * EXCLUSION_MARGIN
"""Bounds the number of observations that are needed to adapt to a change of the order."""
_MIN_USE_NS = 5 * NS_PER_SECOND
_ALL_INDICES = -1


class MemoryUse(NamedTuple):
    """One period in which a GPU's memory was in use. Its start and end each have two bounds."""

    earliest_start_ns: int
    latest_start_ns: int
    held_mask_at_start: int = 0
    """The indices that any job may have held when the use started."""
    earliest_end_ns: int = 0
    latest_end_ns: int = 0


def get_index_mask(interval: AllocationInterval) -> int:
    return _ALL_INDICES if interval.gpus is None else sum(1 << index for index in interval.gpus)


def get_held_mask(intervals: Iterable[AllocationInterval], start_ns: int, end_ns: int) -> int:
    """Return the indices that were, or may have been, held at any time from `start_ns` to `end_ns`."""
    mask = 0
    for interval in intervals:
        if interval.start_ns <= end_ns + NS_PER_SECOND and interval.end_ns >= start_ns - NS_PER_SECOND:
            mask |= get_index_mask(interval)
    return mask


def matches_use_start(interval: AllocationInterval, use: MemoryUse) -> bool:
    if interval.run is None or not interval.gpus or interval.unknown_reason:
        return False
    return use.earliest_start_ns - START_WINDOW_NS <= interval.start_ns <= use.latest_start_ns + NS_PER_SECOND


def matches_use_end(interval: AllocationInterval, use: MemoryUse) -> bool:
    return use.earliest_end_ns - RELEASE_DELAY_NS <= interval.end_ns <= use.latest_end_ns + END_WINDOW_NS


def find_possible_indices(intervals: Sequence[AllocationInterval], use: MemoryUse) -> int:
    """Return the indices that the GPU with this finished `use` can have, or 0 if it is no evidence.

    The use must start and end with some job. The result also has every index whose jobs could have caused
    it less directly, so that a coincidence does not exclude the true index.
    """
    if use.earliest_end_ns - use.latest_start_ns < _MIN_USE_NS:
        return 0
    has_matching_job = False
    mask = 0
    for interval in intervals:
        if interval.end_ns <= use.latest_start_ns or interval.start_ns > use.latest_end_ns:
            continue
        has_matching_job |= matches_use_start(interval, use) and matches_use_end(interval, use)
        spans_use = (
            interval.start_ns <= use.latest_start_ns + NS_PER_SECOND and interval.end_ns > use.earliest_end_ns
        )
        # Consecutive jobs look like one use if no sample falls between them.
        if spans_use or matches_use_end(interval, use):
            mask |= get_index_mask(interval)
    return mask & use.held_mask_at_start if has_matching_job else 0


def add_observation(penalties: Sequence[int], possible_indices: int) -> list[int]:
    """Return `penalties` after an observation that allows only the indices in the mask `possible_indices`.

    The penalty of an index is the number of observations that it contradicts, relative to the best index.
    """
    new_penalties = [
        penalty if (possible_indices >> index) & 1 else penalty + 1 for index, penalty in enumerate(penalties)
    ]
    min_penalty = min(new_penalties)
    return [min(penalty - min_penalty, _MAX_PENALTY) for penalty in new_penalties]


def find_unique_assignment(penalties_by_gpu: Sequence[Sequence[int]]) -> list[int] | None:
    """Return each GPU's index, if exactly one one-to-one assignment avoids all excluded indices."""
    candidates = {
        gpu_index: {index for index, penalty in enumerate(penalties) if penalty < EXCLUSION_MARGIN}
        for gpu_index, penalties in enumerate(penalties_by_gpu)
    }
    assignment = [0] * len(candidates)
    # Where a perfect matching is unique, some GPU has a single candidate at every step.
    while candidates:
        gpu_index = min(candidates, key=lambda gpu_index: len(candidates[gpu_index]))
        indices = candidates.pop(gpu_index)
        if len(indices) != 1:
            return None
        (assignment[gpu_index],) = indices
        for other_indices in candidates.values():
            other_indices -= indices
    return assignment
