"""The cells and totals that the overview and the node page show, from the GPU report by node."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from otelproc.health.results import CRITICAL, LEVEL_NAMES, OK, WARNING
from otelproc.reports import gpus
from otelproc.reports.nodes import STALE_STATE, GpuSummary

type NodeRow = Mapping[str, Any]

_MAX_NODES = 256
_MAX_CELLS = 2048
"""A selection with more nodes or more GPUs than these limits is shown as groups of nodes."""
_MAX_GROUPS = 50
_MAX_LISTED_JOBS = 4
_BAND_COUNT = 4


class CellStyle(NamedTuple):
    css_class: str
    symbol: str
    """It distinguishes the states without color. The bands of utilization differ in lightness instead."""
    title: str


BAND_STYLES = [
    CellStyle(f"band-{index}", "", f"{25 * index or 1}\N{EN DASH}{25 * (index + 1)}%")
    for index in range(_BAND_COUNT)
]
_IDLE_STYLE = CellStyle("idle", "0", "Allocated but idle")
_UNMEASURED_STYLE = CellStyle("unmeasured", "•", "Allocated, no reading shown")
_STYLES_BY_STATE = {
    "free": CellStyle("free", "", "Free"),
    "unknown": CellStyle("unknown", "?", "Allocation unknown"),
    STALE_STATE: CellStyle("stale", "", "No recent sample"),
}
STATE_STYLES = [_IDLE_STYLE, _UNMEASURED_STYLE, *_STYLES_BY_STATE.values()]


class Cell(NamedTuple):
    gpu: str
    style: CellStyle
    percentage: str
    """The utilization of an allocated GPU, or "" if it is not shown."""
    modifier_classes: tuple[str, ...]
    description: str

    @property
    def is_shared(self) -> bool:
        return "shared" in self.modifier_classes


class Totals(NamedTuple):
    """Sums over nodes. The field names are keys of the report's rows."""

    gpus: int
    allocated: int
    free: int
    unknown: int
    stale: int
    measured: int
    idle: int
    utilization_sum: float
    findings: int
    critical_findings: int

    @property
    def utilization(self) -> float | None:
        return self.utilization_sum / self.measured if self.measured else None

    @property
    def level(self) -> str:
        return LEVEL_NAMES[CRITICAL if self.critical_findings else WARNING if self.findings else OK]

    def iter_segments(self) -> Iterator[tuple[str, float, float]]:
        """Yield the CSS class, offset and width of each part of a stacked bar, in percent of all GPUs."""
        gpu_counts = {
            "utilized": self.utilization_sum,
            "unused": self.measured - self.utilization_sum,
            "unmeasured": self.allocated - self.measured,
            "free": self.free,
            "unknown": self.unknown,
            "stale": self.stale,
        }
        offset = 0.0
        for css_class, gpu_count in gpu_counts.items():
            if gpu_count > 0:
                width = 100 * gpu_count / self.gpus
                yield css_class, round(offset, 2), round(width, 2)
                offset += width


class HeatmapRow(NamedTuple):
    cluster: str
    node: str
    totals: Totals
    cells: list[Cell]


class NodeGroup(NamedTuple):
    cluster: str
    first_node: str
    last_node: str
    totals: Totals


def compute_totals(rows: Sequence[NodeRow]) -> Totals:
    return Totals._make(sum(map(itemgetter(key), rows)) for key in Totals._fields)


def _select_style(device: GpuSummary) -> CellStyle:
    if device.state not in gpus.ALLOCATED_STATES:
        return _STYLES_BY_STATE[device.state]
    if device.utilization is None:
        return _UNMEASURED_STYLE
    if gpus.is_idle(device.state, device.utilization):
        return _IDLE_STYLE
    return BAND_STYLES[min(int(device.utilization * _BAND_COUNT), _BAND_COUNT - 1)]


def build_cell(device: GpuSummary) -> Cell:
    style = _select_style(device)
    percentage = "0%" if style is _IDLE_STYLE else ""
    details = [style.title.lower()]
    if style in BAND_STYLES:
        percentage = f"{device.utilization:.0%}"
        details = [f"{percentage} utilization"]
    modifier_classes = []
    if device.state == "shared":
        modifier_classes.append("shared")
        details.append("shared")
    details += (f"job {job_id} ({username})" for job_id, username in device.jobs[:_MAX_LISTED_JOBS])
    if len(device.jobs) > _MAX_LISTED_JOBS:
        details.append(f"{len(device.jobs) - _MAX_LISTED_JOBS} more")
    if device.level:
        modifier_classes.append(LEVEL_NAMES[device.level])
        details.append(f"{LEVEL_NAMES[device.level]} finding")
    description = f"GPU {device.gpu}: {', '.join(details)}"
    return Cell(device.gpu, style, percentage, tuple(modifier_classes), description)


def build_heatmap_row(row: NodeRow) -> HeatmapRow:
    devices = sorted(row["devices"], key=lambda device: gpus.get_natural_sort_key(device.gpu))
    cells = list(map(build_cell, devices))
    return HeatmapRow(row["cluster"], row["node"], compute_totals([row]), cells)


def _can_show_cells(rows: Sequence[NodeRow]) -> bool:
    return len(rows) <= _MAX_NODES and sum(row["gpus"] for row in rows) <= _MAX_CELLS


def _compute_group_size(node_count: int) -> int:
    """Return a round number of nodes that gives between 2 and _MAX_GROUPS groups."""
    if node_count <= 25:
        return 1
    sizes: Iterator[int] = (base * 10**exponent for exponent in itertools.count() for base in (25, 50, 100))
    return next(size for size in sizes if size * _MAX_GROUPS >= node_count)


def build_node_groups(rows: Sequence[NodeRow]) -> list[NodeGroup]:
    """Divide `rows` into ranges of one cluster each. Return [] if the heatmap can show every GPU."""
    if len(rows) == 1 or _can_show_cells(rows):
        return []
    group_size = _compute_group_size(len(rows))
    return [
        NodeGroup(cluster, group_rows[0]["node"], group_rows[-1]["node"], compute_totals(group_rows))
        for cluster, cluster_rows in itertools.groupby(rows, itemgetter("cluster"))
        for group_rows in itertools.batched(cluster_rows, group_size, strict=False)
    ]
