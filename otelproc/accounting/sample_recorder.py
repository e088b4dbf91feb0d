"""Apply the readings of one scrape of each of many nodes to the accounting tables."""

from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from otelproc.accounting.aggregator import UsageAggregator
from otelproc.accounting.columns import join_records
from otelproc.accounting.idle import ENGINE_ACTIVITY_THRESHOLD
from otelproc.accounting.integrator import UsageIntegrator
from otelproc.accounting.routing import LINK_DTYPE, NO_USAGE, NodeRoute
from otelproc.accounting.sample_interval import add_sample_times
from otelproc.accounting.store import NodeTimes, UsageStore, compute_run_hash
from otelproc.gpu.quantities import Quantity
from otelproc.gpu.readings import COLUMNS
from otelproc.runtime.arrays import BoolArray, FloatArray, IndexArray, RecordArray, is_in_sorted

_ACTIVITY_COLUMNS = np.array(
    [
        COLUMNS[Quantity.UTILIZATION],
        COLUMNS[Quantity.SM_ACTIVITY],
        COLUMNS[Quantity.TENSOR_ACTIVITY],
        COLUMNS[Quantity.MEDIA_ACTIVITY],
    ]
)


class _LinkSamples(NamedTuple):
    """Each array has one element for each link."""

    links: RecordArray
    time_seconds: FloatArray
    arrival_seconds: FloatArray
    readings: FloatArray
    is_active: BoolArray
    is_frozen: BoolArray

    def select_links(self, is_selected: BoolArray) -> _LinkSamples:
        if np.count_nonzero(is_selected) == len(is_selected):
            return self
        return _LinkSamples._make(column.compress(is_selected, axis=0) for column in self)


def _advance_times(
    column: FloatArray, rows: IndexArray, time_seconds: FloatArray, is_selected: BoolArray
) -> None:
    """A row may be repeated, but only with the same time."""
    if len(indices := is_selected.nonzero()[0]):
        rows = rows[indices]
        column[rows] = np.maximum(column[rows], time_seconds[indices])


class SampleRecorder:
    def __init__(self, store: UsageStore, aggregator: UsageAggregator, integrator: UsageIntegrator) -> None:
        self._store = store
        self._aggregator = aggregator
        self._integrator = integrator
        self._suspended_runs: Set[tuple[str, int]] = frozenset()
        self._suspended_hashes = np.zeros(0, np.uint64)

    def set_suspended_runs(self, runs: Set[tuple[str, int]]) -> None:
        """`runs` has the job id and the start time of each run."""
        if runs != self._suspended_runs:
            self._suspended_runs = frozenset(runs)
            self._suspended_hashes = np.array(sorted(compute_run_hash(*run) for run in runs), np.uint64)

    def add_scrapes(
        self,
        scrapes: NodeTimes,
        routes: Sequence[NodeRoute],
        device_offsets: Sequence[int],
        readings: FloatArray,
        is_frozen: BoolArray,
    ) -> None:
        """`device_offsets` has, for each route, the row in `readings` and `is_frozen` of its device 0."""
        nodes = self._store.nodes
        self._store.node_table.is_changed[scrapes.rows] = True
        nodes["last_received_ns"][scrapes.rows] = scrapes.now_ns
        add_sample_times(nodes, scrapes.rows, scrapes.cutoff_seconds)

        links, scrape_indices = join_records([route.packed_links for route in routes], LINK_DTYPE)
        device_indices = np.array(device_offsets)[scrape_indices] + links["device_index"]
        readings = readings.take(device_indices, axis=0)
        is_absent = np.isnan(readings)
        # This replaces the stale markers, which are signaling NaNs.
        readings[is_absent] = np.nan
        time_seconds = scrapes.cutoff_seconds[scrape_indices]
        is_active = (readings.take(_ACTIVITY_COLUMNS, axis=1) >= ENGINE_ACTIVITY_THRESHOLD).any(axis=1)
        node_rows = scrapes.rows[scrape_indices]
        _advance_times(nodes["last_active_seconds"], node_rows, time_seconds, is_active)
        is_unallocated_active = is_active & links["is_unallocated"]
        _advance_times(
            nodes["last_unallocated_active_seconds"], node_rows, time_seconds, is_unallocated_active
        )

        arrival_seconds = scrapes.now_seconds[scrape_indices]
        samples = _LinkSamples(
            links, time_seconds, arrival_seconds, readings, is_active, is_frozen[device_indices]
        )
        has_readings = ~is_absent.all(axis=1)
        for pass_index in range(links["pass_index"].max() + 1):
            pass_samples = samples.select_links(has_readings & (links["pass_index"] == pass_index))
            self._update_usages(pass_samples.select_links(pass_samples.links["usage_row"] != NO_USAGE))
            self._update_devices(pass_samples)

    def _update_usages(self, samples: _LinkSamples) -> None:
        rows = samples.links["usage_row"].astype(np.intp)
        if not len(rows):
            return
        usages = self._store.usages
        time_seconds = samples.time_seconds
        self._store.usage_table.is_changed[rows] = True
        self._aggregator.select_buckets(rows, time_seconds)
        _advance_times(usages["last_active_seconds"], rows, time_seconds, samples.is_active)
        _advance_times(usages["last_frozen_seconds"], rows, time_seconds, samples.is_frozen)
        is_measured = ~samples.is_frozen
        if self._suspended_runs:
            is_suspended = is_measured & is_in_sorted(usages["run_hash"][rows], self._suspended_hashes)
            self._integrator.skip_suspended_time(rows[is_suspended], time_seconds[is_suspended])
            is_measured &= ~is_suspended
        is_measured &= time_seconds < usages["end_seconds"][rows]
        links, time_seconds, arrival_seconds, readings, _, _ = samples.select_links(is_measured)
        rows = rows[is_measured]
        usages["arrival_seconds"][rows] = arrival_seconds
        self._integrator.add_samples(
            rows, time_seconds, readings, links["device_row"], links["power_fraction"]
        )

    def _update_devices(self, samples: _LinkSamples) -> None:
        """The links of a shared device all write the same values."""
        rows = samples.links["device_row"].astype(np.intp)
        devices = self._store.device_table.read_rows(rows)
        is_newest = samples.time_seconds >= devices["time_seconds"]
        np.copyto(devices["time_seconds"], samples.time_seconds, where=is_newest)
        np.copyto(
            devices["readings"], samples.readings, where=is_newest[:, None] & np.isfinite(samples.readings)
        )
        self._store.device_table.write_rows(rows, devices)
