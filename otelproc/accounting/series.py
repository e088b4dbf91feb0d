"""Build the `slurm_job_gpu_*` series: an initial 0, running totals, final totals and a stale marker."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from otelproc.accounting.history import RunKey
from otelproc.accounting.records import RunRecord
from otelproc.accounting.series_layout import BatchLayout, build_layout, build_series_set, compute_values
from otelproc.accounting.store import GpuUsage, NodeTimes, NodeUsage, UsageStore
from otelproc.attribution.attributes import build_run_attributes
from otelproc.pdata.batch import NO_RECORDED_VALUE, AttributeSet, Batch
from otelproc.runtime.arrays import BoolArray
from otelproc.runtime.units import NS_PER_MILLISECOND, NS_PER_SECOND
from otelproc.slurm.model import HetJob

_MAX_ZERO_AGE_NS = 600 * NS_PER_SECOND
"""The initial 0 of a series is backdated to the start of the run only if that is at most this old."""
_MIN_EMIT_INTERVAL_NS = NS_PER_SECOND // 2
_INCOMPLETE = -1


@dataclass(slots=True)
class _NodeSeries:
    layout: BatchLayout | None = None
    version: int = _INCOMPLETE
    """The `NodeUsage.version` for which `layout` was built, if it has all the node's usages."""
    attribute_sets: dict[int | RunKey, AttributeSet] = field(default_factory=dict)
    """By usage row or by run. They are kept so that the labels of a series do not change."""


def _round_down_to_ms(time_seconds: float) -> int:
    """Return nanoseconds."""
    return int(time_seconds * 1000) * NS_PER_MILLISECOND


class JobMetricsBuilder:
    def __init__(
        self,
        store: UsageStore,
        open_runs: Mapping[RunKey, RunRecord],
        is_order_assumed: Callable[[str], bool],
        get_het_job: Callable[[str], HetJob | None],
    ) -> None:
        self._store = store
        self._open_runs = open_runs
        self._is_order_assumed = is_order_assumed
        self._get_het_job = get_het_job
        self._series_by_node: dict[str, _NodeSeries] = {}

    def _get_node_series(self, name: str) -> _NodeSeries:
        return self._series_by_node.get(name) or self._series_by_node.setdefault(name, _NodeSeries())

    def _get_attribute_set(self, usage: GpuUsage, *, is_per_gpu: bool) -> AttributeSet:
        attribute_sets = self._get_node_series(usage.node).attribute_sets
        key = usage.row if is_per_gpu else usage.run_key
        if key in attribute_sets:
            return attribute_sets[key]
        exporter_name: tuple[str, str] | None = ("", "")
        if is_per_gpu:
            exporter_name = None if usage.is_labeled_by_index else (usage.gpu_name, usage.slice_name)
        run = self._open_runs[usage.run_key].run
        pairs = [("start", str(run.start))]
        if is_per_gpu:
            pairs += [("gpu_type", usage.gpu_type), ("estimate", "true" if usage.is_estimate else "")]
            pairs += [(name, repr(rate)) for name, rate in usage.rates._asdict().items() if rate]
        elif het_job := self._get_het_job(usage.run_key[1]):
            pairs += [("het_job_id", het_job.leader_id), ("het_parts", str(het_job.gpu_part_count))]
        attribute_set = attribute_sets[key] = build_run_attributes(
            run, usage.node, exporter_name, usage.gres_index, tuple(pairs)
        )
        return attribute_set

    def _list_gpu_attributes(self, usages: Sequence[GpuUsage]) -> tuple[AttributeSet, ...]:
        return tuple(self._get_attribute_set(usage, is_per_gpu=True) for usage in usages)

    def _build_layout(self, usages: Sequence[GpuUsage], *, has_run_series: bool = True) -> BatchLayout:
        """`usages` must belong to one node. Its series set is reused if the series are the same."""
        usages_by_run: dict[RunKey, list[GpuUsage]] = {}
        for usage in usages if has_run_series else ():
            usages_by_run.setdefault(usage.run_key, []).append(usage)
        run_attributes = tuple(
            self._get_attribute_set(group[0], is_per_gpu=False) for group in usages_by_run.values()
        )
        series_set = build_series_set(self._list_gpu_attributes(usages), run_attributes)
        previous_layout = self._get_node_series(usages[0].node).layout
        if previous_layout and previous_layout.series_set.attribute_sets == series_set.attribute_sets:
            series_set = previous_layout.series_set
        return build_layout(series_set, usages, list(usages_by_run.values()))

    def _build_initial_zeros(self, usages: Sequence[GpuUsage], time_ns: int) -> list[Batch]:
        """Start the series of those `usages` that have not been emitted yet."""
        table = self._store.usages
        usages_by_timestamp: dict[int, list[GpuUsage]] = {}
        for usage in usages:
            if not table["last_emitted_ns"][usage.row]:
                start_ns = _round_down_to_ms(table["start_seconds"].item(usage.row))
                timestamp_ns = start_ns if time_ns - start_ns <= _MAX_ZERO_AGE_NS else time_ns
                table["last_emitted_ns"][usage.row] = timestamp_ns
                usage.is_labeled_by_index = not usage.gpu_name
                self._store.node_usages.mark_changed(usage.node)
                usages_by_timestamp.setdefault(timestamp_ns, []).append(usage)
        batches = []
        for timestamp_ns, group in usages_by_timestamp.items():
            series_set = build_series_set(self._list_gpu_attributes(group))
            batches.append(Batch.from_values(series_set, timestamp_ns, np.zeros(len(series_set.metrics))))
        return batches

    def _update_layout(self, node: NodeUsage, series: _NodeSeries, time_ns: int) -> list[Batch]:
        """Build the layout of the series that started before `time_ns`. Return the zeros of new series."""
        start_seconds = self._store.usages["start_seconds"]
        begun_usages = [
            usage for usage in node.gpu_usages if start_seconds.item(usage.row) * NS_PER_SECOND <= time_ns
        ]
        batches = self._build_initial_zeros(begun_usages, time_ns)
        last_emitted_ns = self._store.usages["last_emitted_ns"]
        usages = [
            usage
            for usage in node.gpu_usages
            if 0 < last_emitted_ns.item(usage.row) <= time_ns - NS_PER_MILLISECOND
        ]
        series.layout = self._build_layout(usages) if usages else None
        series.version = node.version if len(usages) == len(node.gpu_usages) else _INCOMPLETE
        return batches

    def build_running_totals(
        self, times: NodeTimes, is_enabled: BoolArray, watermark_ns: int
    ) -> Iterator[tuple[NodeUsage, Batch]]:
        """Yield the batches of the nodes for which `is_enabled` is true."""
        last_emitted_ns = self._store.nodes["last_emitted_ns"]
        (due,) = (
            is_enabled & (times.time_ns - last_emitted_ns[times.rows] >= _MIN_EMIT_INTERVAL_NS)
        ).nonzero()
        last_emitted_ns[times.rows[due]] = times.time_ns[due]
        nodes = []
        layouts = []
        timestamps_ns = []
        for index, time_ns in zip(due.tolist(), times.time_ns[due].tolist(), strict=True):
            node = times.nodes[index]
            if not node.gpu_usages:
                continue
            series = self._get_node_series(node.name)
            if series.version != node.version:
                yield from ((node, batch) for batch in self._update_layout(node, series, time_ns))
            if series.layout:
                nodes.append(node)
                layouts.append(series.layout)
                timestamps_ns.append(time_ns)
        if not nodes:
            return
        timestamp_column = np.array(timestamps_ns)
        value_columns = compute_values(
            self._store,
            layouts,
            timestamp_column,
            np.array([time_ns / NS_PER_SECOND for time_ns in timestamps_ns]),
            # Slurm reports whole seconds, so only a whole second is guaranteed not to exceed the run's end.
            np.minimum(timestamp_column, watermark_ns) // NS_PER_SECOND,
            np.array([self._is_order_assumed(node.name) for node in nodes]),
        )
        for node, layout, time_ns, values in zip(nodes, layouts, timestamps_ns, value_columns, strict=True):
            yield node, Batch.from_values(layout.series_set, time_ns, values)

    def build_final_totals(self, node: NodeUsage, usages: Sequence[GpuUsage], time_ns: int) -> list[Batch]:
        """`usages` must belong to one run, and must be closed next."""
        batches = self._build_initial_zeros(usages, time_ns)
        open_count = sum(usage.run_key == usages[0].run_key for usage in node.gpu_usages)
        layout = self._build_layout(usages, has_run_series=open_count == len(usages))
        last_emitted_ns = self._store.usages["last_emitted_ns"]
        timestamp_ns = max(
            max(_round_down_to_ms(usage.end_seconds), last_emitted_ns.item(usage.row) + NS_PER_MILLISECOND)
            for usage in usages
        )
        end_of_time = np.array([np.inf])
        (values,) = compute_values(
            self._store, [layout], np.array([timestamp_ns]), end_of_time, end_of_time, np.array([False])
        )
        stale_markers = np.full(len(values), NO_RECORDED_VALUE)
        return [
            *batches,
            Batch.from_values(layout.series_set, timestamp_ns, values),
            Batch.from_values(layout.series_set, timestamp_ns + NS_PER_MILLISECOND, stale_markers),
        ]

    def release_series(self, node: NodeUsage, usages: Sequence[GpuUsage]) -> None:
        """Forget the attributes of `usages`, which have been closed, before their rows are reused."""
        if not node.gpu_usages:
            self._series_by_node.pop(node.name, None)
        elif series := self._series_by_node.get(node.name):
            for usage in usages:
                series.attribute_sets.pop(usage.row, None)
                series.attribute_sets.pop(usage.run_key, None)
