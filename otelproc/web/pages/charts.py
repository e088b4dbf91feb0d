"""The geometry of time charts.

Paths are in a box of PLOT_WIDTH by PLOT_HEIGHT, which the browser stretches. Text, markers and hatching must
not stretch, so they are outside that box, and their positions are percentages of the chart's width.
"""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import count, groupby
from typing import NamedTuple

PLOT_WIDTH = 1000
PLOT_HEIGHT = 100
_MAX_TICK_COUNT = 5
"""This many labels fit in a chart at the width of a phone."""
_MIN_TICK_PERCENT = 4
"""A label that is closer to an edge would extend beyond the chart."""
_DAY_SECONDS = 86400
_TICK_STEPS_SECONDS = (
    *(1, 2, 5, 10, 20, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 20, 30)),
    *(3600 * hours for hours in (1, 2, 3, 4, 6, 12)),
)
_SCALE_MANTISSAS = (1, 2, 3, 4, 5, 6, 8, 10)


class Tick(NamedTuple):
    percent: float
    label: str


class Span(NamedTuple):
    start_percent: float
    width_percent: float


class StepSeries(NamedTuple):
    """The means of consecutive steps of equal length. None is a step with no readings."""

    start_seconds: float
    step_seconds: float
    values: Sequence[float | None]

    def get_step_start(self, index: int) -> float:
        return self.start_seconds + index * self.step_seconds

    def iter_segments(self) -> Iterator[range]:
        """Yield the indices of each longest sequence of steps that have values."""
        start_index = 0
        for is_present, group in groupby([value is not None for value in self.values]):
            end_index = start_index + len(list(group))
            if is_present:
                yield range(start_index, end_index)
            start_index = end_index


class TimeAxis(NamedTuple):
    start_seconds: float
    end_seconds: float
    """Greater than `start_seconds`."""

    @property
    def duration_seconds(self) -> float:
        return self.end_seconds - self.start_seconds

    def compute_percent(self, time_seconds: float) -> float:
        """A time outside the axis maps to the nearest edge."""
        return round(100 * min(1, max(0, (time_seconds - self.start_seconds) / self.duration_seconds)), 1)

    def compute_span(self, start_seconds: float, end_seconds: float) -> Span:
        start_percent = self.compute_percent(start_seconds)
        return Span(start_percent, round(self.compute_percent(end_seconds) - start_percent, 1))

    def list_ticks(self) -> list[Tick]:
        """Return ticks at round local times. Midnight is labeled with its date."""
        min_step_seconds = self.duration_seconds / _MAX_TICK_COUNT
        if min_step_seconds < 60:  # Labels with seconds are wider.
            min_step_seconds = min(60, self.duration_seconds / (_MAX_TICK_COUNT - 1))
        step_seconds = next(
            (step for step in _TICK_STEPS_SECONDS if step >= min_step_seconds),
            math.ceil(min_step_seconds / _DAY_SECONDS) * _DAY_SECONDS,
        )
        start_time = datetime.fromtimestamp(self.start_seconds)
        midnight = start_time.replace(hour=0, minute=0, second=0, microsecond=0)
        # The key removes the duplicate that the start of daylight saving time causes.
        labels_by_percent = {}
        for index in count(int((start_time - midnight).total_seconds() // step_seconds)):
            tick_time = midnight + timedelta(seconds=index * step_seconds)
            percent = self.compute_percent(tick_time.timestamp())
            if percent > 100 - _MIN_TICK_PERCENT:
                break
            if percent >= _MIN_TICK_PERCENT:
                labels_by_percent[percent] = _format_tick(tick_time, step_seconds)
        return [Tick(*item) for item in labels_by_percent.items()]


def _format_tick(tick_time: datetime, step_seconds: float) -> str:
    if step_seconds < 60:
        return f"{tick_time:%H:%M:%S}"
    return f"{tick_time:%H:%M}" if tick_time.hour or tick_time.minute else f"{tick_time:%b} {tick_time.day}"


def compute_axis_maximum(value: float) -> float:
    """Return the smallest round number that is at least `value` and at least 1."""
    magnitude = 10.0 ** math.floor(math.log10(max(1, value)))
    return next(mantissa * magnitude for mantissa in _SCALE_MANTISSAS if mantissa * magnitude >= value)


@lru_cache(maxsize=16)
def _list_edges(axis: TimeAxis, start_seconds: float, step_seconds: float, step_count: int) -> list[int]:
    """Return the x coordinate of each boundary of a step. Most charts of a page have the same result."""
    return [
        round(axis.compute_percent(start_seconds + index * step_seconds) * PLOT_WIDTH / 100)
        for index in range(step_count + 1)
    ]


def _iter_polylines(
    series: StepSeries, axis: TimeAxis, scale: float
) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the x coordinates of the boundaries and the y coordinates of the steps between two gaps."""
    edges = _list_edges(axis, series.start_seconds, series.step_seconds, len(series.values))
    factor = PLOT_HEIGHT / scale
    for indices in series.iter_segments():
        values = series.values[indices.start : indices.stop]
        levels = [max(0, round(PLOT_HEIGHT - factor * (value or 0))) for value in values]
        yield edges[indices.start : indices.stop + 1], levels


def _format_steps(edges: Sequence[int], levels: Sequence[int]) -> str:
    """Return the path commands from the start of the first step to the end of the last."""
    changes = zip(edges[1:], levels, levels[1:], strict=False)
    return "".join([f"H{x}V{y}" for x, previous_y, y in changes if y != previous_y]) + f"H{edges[-1]}"


def build_line_paths(series: StepSeries, axis: TimeAxis, scale: float) -> tuple[str, str]:
    """Return the paths of the line and of the area below it. `scale` is the value at the top of the chart."""
    line_path = area_path = ""
    for edges, levels in _iter_polylines(series, axis, scale):
        x, y = edges[0], levels[0]
        steps = _format_steps(edges, levels)
        line_path += f"M{x} {y}{steps}"
        area_path += f"M{x} {PLOT_HEIGHT}V{y}{steps}V{PLOT_HEIGHT}Z"
    return line_path, area_path


def build_band_path(lower: StepSeries, upper: StepSeries, axis: TimeAxis, scale: float) -> str:
    """Return the path of the area between two series that have values in the same steps."""
    path = ""
    polylines = (_iter_polylines(series, axis, scale) for series in (upper, lower))
    for (edges, upper_levels), (_, lower_levels) in zip(*polylines, strict=True):
        path += f"M{edges[0]} {upper_levels[0]}{_format_steps(edges, upper_levels)}"
        path += f"V{lower_levels[-1]}{_format_steps(edges[::-1], lower_levels[::-1])}Z"
    return path


def list_gaps(series: StepSeries, axis: TimeAxis) -> list[Span]:
    """Return the periods without readings.

    A timeline can omit its incomplete last step, so up to one step at the end of `axis` is not a gap.
    """
    spans = []
    uncovered_seconds = axis.start_seconds
    for indices in series.iter_segments():
        spans.append(axis.compute_span(uncovered_seconds, series.get_step_start(indices.start)))
        uncovered_seconds = series.get_step_start(indices.stop)
    has_last_value = bool(series.values) and series.values[-1] is not None
    if not has_last_value or axis.end_seconds - uncovered_seconds > series.step_seconds:
        spans.append(axis.compute_span(uncovered_seconds, axis.end_seconds))
    return [span for span in spans if span.width_percent > 0]
