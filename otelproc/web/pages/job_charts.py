"""The charts of one run of a job: the distribution over all its GPUs, and each GPU alone."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from otelproc.accounting.records import TIMELINE_NO_DATA
from otelproc.reports.model import Column, Report
from otelproc.reports.render import format_value
from otelproc.reports.timelines import GpuTimeline
from otelproc.web.pages import charts
from otelproc.web.pages.charts import Span, StepSeries, TimeAxis

if TYPE_CHECKING:
    from otelproc.web.pages.charts_distribution import Distribution, TimelineGrid

type Row = Mapping[str, Any]

_GIB = 2**30
_MIN_GPUS_FOR_DECILES = 10
_MARKER_SPACING_PERCENT = 4
"""Findings that start within the same interval of this width share a marker."""


@dataclass(frozen=True, eq=False)
class Quantity:
    column: Column
    """Its key is the name of the series in a GpuTimeline."""
    get_byte_scale: Callable[[GpuTimeline], float]
    """Returns the value that the byte 100 represents."""
    axis_unit: float
    axis_suffix: str

    def decode_series(self, timeline: GpuTimeline) -> StepSeries:
        scale = self.get_byte_scale(timeline)
        percents: bytes = getattr(timeline, self.column.key)
        values = [None if percent == TIMELINE_NO_DATA else percent * scale / 100 for percent in percents]
        return StepSeries(timeline.start_seconds, timeline.step_seconds, values)

    def summarize_series(self, timelines: Sequence[GpuTimeline], grid: TimelineGrid) -> Distribution:
        percents = list(map(attrgetter(self.column.key), timelines))
        return grid.compute_distribution(percents, list(map(self.get_byte_scale, timelines)))

    def format_tick(self, value: float) -> str:
        amount = value / self.axis_unit
        return f"{round(amount, 0 if amount >= 10 else 1):g}{self.axis_suffix}"


UTILIZATION = Quantity(Column("utilization", "Utilization", "ratio"), lambda _: 1, 0.01, "%")
MEMORY = Quantity(Column("memory", "Memory", "bytes"), attrgetter("memory_scale_bytes"), _GIB, " GiB")
POWER = Quantity(Column("power", "Power", "watts"), attrgetter("power_scale_watts"), 1, " W")


class FindingMarker(NamedTuple):
    span: Span
    is_critical: bool
    text: str


class Chart(NamedTuple):
    key: str
    title: str
    description: str
    """What the chart shows, for a screen reader."""
    value_labels: list[str]
    """The labels at the top, the middle and the bottom."""
    line_path: str
    area_path: str
    range_path: str
    decile_path: str
    gaps: list[Span]
    markers: list[FindingMarker]


def format_gpu(row: Row) -> str:
    return f"{row['node']} GPU {row['gpu']}".strip()


def get_start_seconds(row: Row) -> float:
    """Return the start of the run of `row`, or 0 if it has no timeline."""
    return msgspec.convert(row["timeline"], GpuTimeline).start_seconds if row.get("timeline") else 0


def _build_markers(findings: Iterable[Row], axis: TimeAxis) -> list[FindingMarker]:
    groups: dict[int, list[Row]] = {}
    for finding in findings:
        position = int(axis.compute_percent(finding["since"]) // _MARKER_SPACING_PERCENT)
        groups.setdefault(position, []).append(finding)
    markers = []
    for group in groups.values():
        finding = max(group, key=lambda finding: finding["level"] == "critical")
        source = format_gpu(finding) if finding["gpu"] else finding["node"]
        since = format_value(finding["since"], Column("since", "", "time"))
        text = f"{finding['level']} finding {finding['check']} on {source} since {since}"
        span = axis.compute_span(
            min(finding["since"] for finding in group), max(finding["until"] or math.inf for finding in group)
        )
        suffix = f", and {len(group) - 1:,} more" if len(group) > 1 else ""
        markers.append(FindingMarker(span, finding["level"] == "critical", text + suffix))
    return markers


def _describe_series(series: StepSeries, column: Column, gaps: Sequence[Span]) -> str:
    values = [value for value in series.values if value is not None]
    if not values:
        return "no readings"
    lowest, highest, last = (format_value(value, column) for value in (min(values), max(values), values[-1]))
    text = f"constant at {last}" if lowest == highest else f"between {lowest} and {highest}, last {last}"
    if gap_percent := sum(gap.width_percent for gap in gaps):
        text += f", with no readings for {math.ceil(gap_percent)}% of the time"
    return text


class RunCharts:
    """All charts of a run have the same axes, so that they are comparable."""

    def __init__(self, rows: Sequence[Row], findings: Sequence[Row], duration_seconds: float | None) -> None:
        """Each of `rows` has a timeline. If `duration_seconds` is None, it is derived from `rows`."""
        # Importing NumPy takes longer than rendering a page that has no charts.
        from otelproc.web.pages.charts_distribution import TimelineGrid

        self._rows = rows
        self._timelines = msgspec.convert([row["timeline"] for row in rows], list[GpuTimeline])
        start_seconds = min(timeline.start_seconds for timeline in self._timelines)
        if duration_seconds is None:
            duration_seconds = max(3600 * row["gpu_hours"] for row in rows)
            # The GPU-hours of a shared GPU are less than the time for which it was allocated.
            for timeline in self._timelines:
                duration_seconds = max(
                    duration_seconds, (len(timeline.utilization) - 1) * timeline.step_seconds
                )
        self.axis = TimeAxis(start_seconds, start_seconds + max(1, duration_seconds))
        self.ticks = self.axis.list_ticks()
        self.markers = _build_markers(findings, self.axis)
        self.has_deciles = len(rows) >= _MIN_GPUS_FOR_DECILES
        grid = TimelineGrid(self._timelines, self.axis)
        distributions = {
            quantity: quantity.summarize_series(self._timelines, grid)
            for quantity in (UTILIZATION, MEMORY, POWER)
        }
        self.distributions = {
            quantity: distribution
            for quantity, distribution in distributions.items()
            if any(value is not None for value in distribution.median.values)
        }
        self.missing_quantities = [
            quantity for quantity in distributions if quantity not in self.distributions
        ]

    @cached_property
    def _scales(self) -> dict[Quantity, float]:
        """The value at the top of each quantity's charts. For memory it is the capacity, if that is known."""
        scales = {}
        memory_limit = max(row.get("memory_limit") or 0 for row in self._rows)
        for quantity, distribution in self.distributions.items():
            peak = max(value or 0 for value in distribution.maximum.values)
            if quantity is UTILIZATION:
                scales[quantity] = 1.0
            elif quantity is MEMORY and memory_limit:
                scales[quantity] = max(memory_limit, peak)
            else:
                scales[quantity] = charts.compute_axis_maximum(peak / quantity.axis_unit) * quantity.axis_unit
        return scales

    def _build_chart(
        self, quantity: Quantity, series: StepSeries, subject: str, markers: list[FindingMarker]
    ) -> Chart:
        scale = self._scales[quantity]
        column = quantity.column
        gaps = charts.list_gaps(series, self.axis)
        description = f"{column.title} of {subject}: {_describe_series(series, column, gaps)}"
        if markers:
            description += f"; {markers[0].text}{' and later findings' if len(markers) > 1 else ''}"
        labels = [quantity.format_tick(scale), quantity.format_tick(scale / 2), "0"]
        line_path, area_path = charts.build_line_paths(series, self.axis, scale)
        return Chart(
            column.key, column.title, description, labels, line_path, area_path, "", "", gaps, markers
        )

    def list_gpu_charts(self, row: Row, findings: Sequence[Row]) -> list[Chart]:
        timeline = msgspec.convert(row["timeline"], GpuTimeline)
        markers = _build_markers(findings, self.axis)
        return [
            self._build_chart(quantity, quantity.decode_series(timeline), format_gpu(row), markers)
            for quantity in self.distributions
        ]

    def iter_distribution_charts(self) -> Iterator[Chart]:
        for quantity, distribution in self.distributions.items():
            scale = self._scales[quantity]
            chart = self._build_chart(quantity, distribution.median, "the median GPU", self.markers)
            deciles = (distribution.first_decile, distribution.last_decile)
            yield chart._replace(
                area_path="",
                range_path=charts.build_band_path(
                    distribution.minimum, distribution.maximum, self.axis, scale
                ),
                decile_path=charts.build_band_path(*deciles, self.axis, scale) if self.has_deciles else "",
            )

    def build_values_report(self) -> Report:
        """Return the values of the distribution charts, as the alternative for those who cannot see them."""
        columns = [Column("time", "Time", "time"), Column("offset", "Elapsed", "seconds")]
        rows: dict[float, dict[str, Any]] = {}
        statistics = ("minimum", "median", "maximum") if len(self._rows) > 1 else ("median",)
        for quantity, distribution in self.distributions.items():
            key, title = quantity.column.key, quantity.column.title
            for statistic in statistics:
                column_title = f"{title}, {statistic}" if len(statistics) > 1 else title
                columns.append(Column(f"{key}_{statistic}", column_title, quantity.column.unit))
                series: StepSeries = getattr(distribution, statistic)
                for index, value in enumerate(series.values):
                    time_seconds = series.get_step_start(index)
                    row = rows.setdefault(time_seconds, {"time": time_seconds})
                    row |= {"offset": time_seconds - self.axis.start_seconds, columns[-1].key: value}
        return Report(columns, [rows[time_seconds] for time_seconds in sorted(rows)])
