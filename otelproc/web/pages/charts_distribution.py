"""The distribution of a quantity over many GPUs, in each step of time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from otelproc.accounting.records import TIMELINE_NO_DATA
from otelproc.reports.timelines import GpuTimeline
from otelproc.web.pages.charts import StepSeries, TimeAxis

_MAX_STEP_COUNT = 128
_QUANTILES = (0, 0.1, 0.5, 0.9, 1)


class Distribution(NamedTuple):
    minimum: StepSeries
    first_decile: StepSeries
    median: StepSeries
    last_decile: StepSeries
    maximum: StepSeries


class TimelineGrid:
    """Samples timelines, whose steps can differ, at the middle of each of the shortest steps.

    The grid ends with the first to end of the timelines that lack at most their incomplete last step.
    Otherwise its last values would describe an arbitrary subset of the GPUs.
    """

    def __init__(self, timelines: Sequence[GpuTimeline], axis: TimeAxis) -> None:
        offsets = np.array([timeline.start_seconds for timeline in timelines]) - axis.start_seconds
        steps = np.array([timeline.step_seconds for timeline in timelines], np.float64)
        lengths = np.array(
            [
                max(len(timeline.utilization), len(timeline.memory), len(timeline.power))
                for timeline in timelines
            ]
        )
        ends = offsets + lengths * steps
        is_complete = (lengths > 0) & (axis.duration_seconds - ends <= steps)
        duration_seconds = ends[is_complete].min(initial=axis.duration_seconds)
        shortest_step_seconds = float(steps[lengths > 0].min(initial=axis.duration_seconds))
        self._start_seconds = axis.start_seconds
        self._step_seconds = max(shortest_step_seconds, axis.duration_seconds / _MAX_STEP_COUNT)
        step_count = max(1, math.ceil(duration_seconds / self._step_seconds - 1e-6))
        edges = np.minimum(np.arange(step_count + 1) * self._step_seconds, duration_seconds)
        midpoints = (edges[:-1] + edges[1:])[:, None] / 2

        # The series are concatenated, each with at least one byte of padding, which is the value outside it.
        self._padded_length = int(lengths.max()) + 1
        positions = midpoints.astype(np.float32) - offsets.astype(np.float32)
        positions /= steps.astype(np.float32)
        self._indices = np.floor(positions.clip(-1, self._padded_length - 1, out=positions)).astype(np.intp)
        self._indices += np.arange(len(timelines)) * self._padded_length

    def compute_distribution(self, percents: Sequence[bytes], scales: Sequence[float]) -> Distribution:
        """`percents` has one series of each timeline, and `scales` the value of the byte 100 in each."""
        padding = bytes([TIMELINE_NO_DATA])
        data = b"".join([series.ljust(self._padded_length, padding) for series in percents])
        samples = np.frombuffer(data, np.uint8).take(self._indices)
        # `nanquantile` would loop over the steps in Python. NaN sorts last.
        is_missing = samples == TIMELINE_NO_DATA
        values = samples * np.array(scales, np.float32)
        values[is_missing] = np.nan
        values.sort()
        ranks = np.outer(np.maximum(0, len(percents) - 1 - np.count_nonzero(is_missing, axis=1)), _QUANTILES)
        below = np.take_along_axis(values, np.floor(ranks).astype(np.intp), axis=1)
        above = np.take_along_axis(values, np.ceil(ranks).astype(np.intp), axis=1)
        quantiles = (below + (above - below) * (ranks % 1)) / 100
        rows = ([None if math.isnan(value) else value for value in row] for row in quantiles.T.tolist())
        return Distribution(*(StepSeries(self._start_seconds, self._step_seconds, row) for row in rows))
