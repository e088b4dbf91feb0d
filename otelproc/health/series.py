"""The metric `slurm_gpu_health`. It is emitted when a level or a job changes, and otherwise every 30 s."""

from collections.abc import Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from otelproc.health import gpu_rules, node_rules
from otelproc.health.results import UNKNOWN
from otelproc.health.state import EntityHealth, NodeHealth
from otelproc.pdata.batch import (
    NO_RECORDED_VALUE,
    SELF_RESOURCE,
    AttributePairs,
    AttributeSet,
    Batch,
    Metric,
    SeriesSet,
)
from otelproc.pdata.cache import create_cache
from otelproc.pdata.interning import create_interner
from otelproc.runtime.arrays import FloatArray
from otelproc.runtime.column_table import ColumnTable
from otelproc.runtime.units import NS_PER_MILLISECOND, NS_PER_SECOND

HEALTH_METRIC = Metric.create_gauge(
    "slurm_gpu_health", "The level of a health check: 0 is ok, 1 is warning, 2 is critical and 3 is unknown."
)
_METRICS_BY_CHECK = {
    check_name: replace(HEALTH_METRIC, extra_attribute=("check", check_name), cache=create_cache())
    for check_name in (*gpu_rules.CHECKS, *node_rules.CHECKS)
}
_EMIT_INTERVAL_NS = 30 * NS_PER_SECOND
_intern_value = create_interner(1024)

type EntityKey = tuple[str, str]
"""The name and the slice of a GPU. Both are empty for the node itself."""
type HealthSeriesLayout = list[tuple[EntityKey, AttributePairs, AttributePairs]]
"""Each entity, with the attributes of its current jobs and the job attributes of its `xid` series."""


def _get_entities_by_key(node_health: NodeHealth) -> dict[EntityKey, EntityHealth]:
    """If two GPUs have had the same name, the one with the newer sample is returned."""
    gpus = sorted(node_health.gpus.values(), key=lambda gpu: gpu.last_sample_time_seconds)
    return {(entity.name, entity.slice): entity for entity in (node_health.node_entity, *gpus)}


def _build_layout(entities: Mapping[EntityKey, EntityHealth]) -> HealthSeriesLayout:
    layout = []
    for key, entity in sorted(entities.items()):
        xid_finding = entity.active_findings.get("xid")
        xid_job_set = xid_finding.affected_jobs if xid_finding else entity.job_set
        layout.append((_intern_value(key), entity.job_set.attributes, xid_job_set.attributes))
    return layout


@lru_cache(maxsize=256)
def _build_value_column(levels: bytes) -> FloatArray:
    """Most nodes have the same levels, and share the result."""
    return np.frombuffer(levels, np.uint8).astype(np.float64)


@dataclass(slots=True)
class _NodeOutput:
    row: int
    """The node's row in the table of emission times."""
    series_set: SeriesSet | None = None
    levels: FloatArray | None = None
    """The values of `series_set`, or None if the node's state may have changed since they were built."""


class HealthMetricsBuilder:
    def __init__(
        self, emitted_layouts: MutableMapping[str, HealthSeriesLayout], skipped_checks: Collection[str]
    ) -> None:
        """`emitted_layouts` is checkpointed, so that a series also gets its stale marker after a restart."""
        self._emitted_layouts = emitted_layouts
        self._gpu_checks = [name for name in gpu_rules.CHECKS if name not in skipped_checks]
        self._node_checks = [name for name in node_rules.CHECKS if name not in skipped_checks]
        self._outputs: dict[str, _NodeOutput] = {}
        self._emissions = ColumnTable([("time_ns", "<i8"), ("is_used", "?")])
        self._nodes_by_row: dict[int, str] = {}

    def ensure_output(self, node: str) -> _NodeOutput:
        output = self._outputs.get(node)
        if output is None:
            output = self._outputs[node] = _NodeOutput(self._emissions.allocate_row())
            self._emissions.rows["is_used"][output.row] = True
            self._nodes_by_row[output.row] = node
        return output

    def invalidate_levels(self, node: str) -> None:
        """Call this after a change of the node's levels, GPUs or jobs."""
        self.ensure_output(node).levels = None

    def _get_emit_ns(self, output: _NodeOutput) -> int:
        time_ns: int = self._emissions.rows["time_ns"].item(output.row)
        return time_ns

    def is_interval_over(self, node: str, time_ns: int) -> bool:
        return time_ns - self._get_emit_ns(self.ensure_output(node)) >= _EMIT_INTERVAL_NS

    def find_overdue_nodes(self, now_ns: int, start_ns: int) -> list[str]:
        """Return the nodes with no emission for two intervals. For a new node, they begin at `start_ns`."""
        emissions = self._emissions.rows
        times_ns = np.where(emissions["time_ns"], emissions["time_ns"], start_ns)
        is_overdue = emissions["is_used"] & (now_ns - times_ns >= 2 * _EMIT_INTERVAL_NS)
        return [self._nodes_by_row[row] for row in np.flatnonzero(is_overdue).tolist()]

    def has_layout_changed(self, node: str, node_health: NodeHealth) -> bool:
        """Return whether the node's GPUs or their jobs differ from those of the last emitted batch."""
        return _build_layout(_get_entities_by_key(node_health)) != self._emitted_layouts.get(node)

    def _get_check_names(self, key: EntityKey) -> Sequence[str]:
        return self._gpu_checks if key[0] else self._node_checks

    def _build_series_set(self, cluster: str, node: str, layout: HealthSeriesLayout) -> SeriesSet:
        def build_attribute_set(key: EntityKey, job_attributes: AttributePairs) -> AttributeSet:
            location_pairs = [("slurm_node", node), ("gpu", key[0]), ("slice", key[1])]
            return AttributeSet.from_identity(location_pairs, (("slurm_cluster", cluster),), job_attributes)

        metrics: list[Metric] = []
        attribute_sets: list[AttributeSet] = []
        for key, job_attributes, xid_job_attributes in layout:
            check_names = self._get_check_names(key)
            job_set = build_attribute_set(key, job_attributes)
            has_same_jobs = xid_job_attributes == job_attributes
            xid_set = job_set if has_same_jobs else build_attribute_set(key, xid_job_attributes)
            metrics += map(_METRICS_BY_CHECK.__getitem__, check_names)
            attribute_sets += [xid_set if name == "xid" else job_set for name in check_names]
        return SeriesSet(SELF_RESOURCE, _intern_value(tuple(metrics)), tuple(attribute_sets))

    def _update_output(
        self, cluster: str, node: str, node_health: NodeHealth | None, time_ns: int
    ) -> list[Batch]:
        """Rebuild the node's levels and, if necessary, its series. Return stale markers for removed GPUs."""
        output = self._outputs[node]
        entities = _get_entities_by_key(node_health) if node_health else {}
        layout = _build_layout(entities)
        previous_layout = self._emitted_layouts.get(node, [])
        if layout != previous_layout or output.series_set is None:
            self._emitted_layouts[node] = layout
            output.series_set = self._build_series_set(cluster, node, layout)
        levels = [
            entities[key].levels.get(check_name, UNKNOWN)
            for key, _, _ in layout
            for check_name in self._get_check_names(key)
        ]
        output.levels = _build_value_column(bytes(levels))
        ended_layout = [entry for entry in previous_layout if entry[0] not in entities]
        if not ended_layout:
            return []
        ended_series = self._build_series_set(cluster, node, ended_layout)
        markers = [NO_RECORDED_VALUE] * len(ended_series.metrics)
        return [Batch.from_values(ended_series, time_ns, markers)] if markers else []

    def build_batches(
        self, cluster: str, node: str, node_health: NodeHealth | None, time_ns: int
    ) -> list[Batch]:
        """Return stale markers for removed GPUs, then the levels. A `node_health` of None ends all series."""
        output = self.ensure_output(node)
        time_ns = max(time_ns, self._get_emit_ns(output) + NS_PER_MILLISECOND)
        self._emissions.rows["time_ns"][output.row] = time_ns
        is_outdated = output.levels is None or node_health is None
        batches = self._update_output(cluster, node, node_health, time_ns) if is_outdated else []
        assert output.series_set and output.levels is not None
        if output.series_set.metrics:
            batches.append(Batch.from_values(output.series_set, time_ns, output.levels))
        if node_health is None:
            del self._emitted_layouts[node], self._outputs[node], self._nodes_by_row[output.row]
            self._emissions.rows["is_used"][output.row] = False
            self._emissions.free_row(output.row)
        return batches
