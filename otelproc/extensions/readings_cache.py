"""Extract the normalized GPU readings of a group of batches once, for all the processors of a pipeline."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from otelproc.attribution.attributes import PointAttribution
from otelproc.attribution.device_index import DeviceIndex, DeviceIndexBuilder, Scrape
from otelproc.component import Batch, CacheKey, Context, Extension, ExtensionScope, TimedBatch
from otelproc.gpu.extractors import build_metric_matcher
from otelproc.gpu.quantities import METRIC_MAPPINGS, STUCK_COUNTER_SECONDS, MetricMapping, Quantity
from otelproc.gpu.readings import COLUMN_COUNT, COLUMNS, extract_readings, is_reported
from otelproc.pdata.batch import is_no_recorded_value
from otelproc.runtime.arrays import BoolArray, FloatArray, IndexArray
from otelproc.runtime.column_table import ColumnTable
from otelproc.runtime.units import NS_PER_SECOND

_MAX_DETECTORS = 500_000
_MAX_SCRAPE_SPREAD_NS = NS_PER_SECOND
"""Some senders give each point of a scrape its own timestamp."""
_DETECTOR_DTYPE = np.dtype(
    [("readings", "<f8", COLUMN_COUNT), ("changed_seconds", "<f8"), ("is_frozen", "?")], align=True
)


class ScrapeRound(NamedTuple):
    """Scrapes of distinct nodes, so that an array operation updates each GPU at most once.

    The arrays `readings` and `is_frozen` have one row for each device of each scrape, in order.
    """

    scrapes: Sequence[Scrape]
    device_counts: Sequence[int]
    """The number of devices in each scrape. It is 0 for a scrape that has only node-level points."""
    readings: FloatArray
    is_frozen: BoolArray
    """True for the GPUs whose exporter has stopped measuring and returns the same readings."""


class _FreezeDetector:
    """Detects a frozen exporter: the energy counter of a powered GPU cannot stay constant for long."""

    def __init__(self) -> None:
        self._table = ColumnTable(_DETECTOR_DTYPE)
        self._rows_by_node: dict[tuple[str, str], dict[str, int]] = {}
        """For each node and exporter profile, the table row of each GPU name and slice."""
        self._rows_key = CacheKey[IndexArray]()

    def is_full(self) -> bool:
        return len(self._table.rows) > _MAX_DETECTORS

    def _get_rows(self, devices: DeviceIndex) -> IndexArray:
        rows = devices.job_independent_cache.get(self._rows_key)
        if rows is None:
            rows = np.array(list(map(self._get_row, devices.attributions)), np.int32)
            devices.job_independent_cache[self._rows_key] = rows
        return rows

    def _get_row(self, attribution: PointAttribution) -> int:
        device = attribution.device
        assert device and attribution.node
        rows_by_label = self._rows_by_node.setdefault((attribution.node, device.profile_name), {})
        label = f"{device.name}/{device.slice}" if device.slice else device.name
        if label not in rows_by_label:
            rows_by_label[label] = self._table.allocate_row()
        return rows_by_label[label]

    def add_readings(
        self, scrapes: Sequence[Scrape], device_counts: Sequence[int], readings: FloatArray
    ) -> BoolArray:
        """Return whether the exporter of each device is frozen."""
        rows = np.concatenate([self._get_rows(scrape.devices) for scrape in scrapes])
        time_seconds = np.array([scrape.time_ns / NS_PER_SECOND for scrape in scrapes]).repeat(device_counts)
        state = self._table.read_rows(rows)
        energy = readings[:, COLUMNS[Quantity.ENERGY]]
        is_evaluated = is_reported(energy) & (time_seconds >= state["changed_seconds"])
        has_changed = (readings.view(np.uint64) != state["readings"].view(np.uint64)).any(axis=1)
        is_updated = is_evaluated & (has_changed | is_no_recorded_value(energy))
        np.copyto(state["readings"], readings, where=is_updated[:, None])
        np.copyto(state["changed_seconds"], time_seconds, where=is_updated)
        is_stuck = time_seconds - state["changed_seconds"] > STUCK_COUNTER_SECONDS
        np.copyto(state["is_frozen"], is_stuck, where=is_evaluated)
        self._table.write_rows(rows, state)
        is_frozen: BoolArray = state["is_frozen"]
        return is_frozen


class ReadingsCache(Extension):
    scope = ExtensionScope.PIPELINE

    def __init__(self, context: Context) -> None:
        self._pipeline_id = context.storage_scope
        self._mappings_by_profile = METRIC_MAPPINGS
        self._index_builder = DeviceIndexBuilder(build_metric_matcher(METRIC_MAPPINGS))
        self._last_batches: list[Batch] = []
        self._last_rounds: list[ScrapeRound] = []
        self._freeze_detector = _FreezeDetector()
        self._discarded_counts: Counter[str] = Counter()
        context.telemetry.register_callback("left_out_readings_total", self._collect_discarded_counts)

    def _collect_discarded_counts(self) -> Iterator[tuple[dict[str, str], float]]:
        for reason, count in self._discarded_counts.items():
            yield {"pipeline": self._pipeline_id, "reason": reason}, count

    def add_metric_mappings(
        self, profile_names: Sequence[str], mappings: Sequence[tuple[str, MetricMapping]]
    ) -> None:
        """Prepend `mappings` to every known exporter profile and to those named in `profile_names`."""
        self._mappings_by_profile = {
            profile_name: [*mappings, *self._mappings_by_profile.get(profile_name, ())]
            for profile_name in (*self._mappings_by_profile, *profile_names)
        }
        self._index_builder = DeviceIndexBuilder(build_metric_matcher(self._mappings_by_profile))

    def get_rounds(self, batches: Sequence[TimedBatch]) -> list[ScrapeRound]:
        """Return the scrapes in `batches` that have a known node. Those of one node stay in their order.

        Consecutive calls for the same such batches share the result.
        """
        get_device_index = self._index_builder.get_device_index
        node_batches = [entry for entry in batches if get_device_index(entry[0].series_set).nodes]
        plain_batches = [batch for batch, _ in node_batches]
        if plain_batches != self._last_batches:
            self._last_rounds = list(map(self._extract_round, self._group_into_rounds(node_batches)))
            self._last_batches = plain_batches
        return self._last_rounds

    def _group_into_rounds(self, batches: Sequence[TimedBatch]) -> Iterable[list[Scrape]]:
        scrapes_by_round: dict[int, list[Scrape]] = defaultdict(list)
        round_counts_by_node: dict[str, int] = defaultdict(int)
        for whole_batch, arrival_ns in batches:
            for batch in _split_by_scrape(whole_batch):
                devices = self._index_builder.get_device_index(batch.series_set)
                round_index = max(map(round_counts_by_node.__getitem__, devices.nodes), default=0)
                for node in devices.nodes:
                    round_counts_by_node[node] = round_index + 1
                scrape = Scrape(batch, batch.distinct_timestamps_ns[-1], arrival_ns, devices)
                scrapes_by_round[round_index].append(scrape)
        return scrapes_by_round.values()

    def _extract_round(self, scrapes: Sequence[Scrape]) -> ScrapeRound:
        plans = [scrape.devices.plan for scrape in scrapes]
        value_columns = [scrape.batch.value_column for scrape in scrapes]
        device_counts = [len(plan.power_fractions) for plan in plans]
        readings = extract_readings(plans, value_columns, self._discarded_counts)
        if self._freeze_detector.is_full():
            self._freeze_detector = _FreezeDetector()
        is_frozen = self._freeze_detector.add_readings(scrapes, device_counts, readings)
        return ScrapeRound(scrapes, device_counts, readings, is_frozen)


def _split_by_scrape(batch: Batch) -> Sequence[Batch]:
    """Split `batch` by timestamp, unless the timestamps are close together and no series repeats."""
    timestamps_ns = batch.distinct_timestamps_ns
    if len(timestamps_ns) == 1:
        return (batch,)
    if timestamps_ns[-1] - timestamps_ns[0] < _MAX_SCRAPE_SPREAD_NS:
        identities = (attribute_set.identity_attributes for attribute_set in batch.series_set.attribute_sets)
        series_keys = set(zip(batch.series_set.metrics, identities, strict=True))
        if len(series_keys) == len(batch):
            return (batch,)
    return [scrape_batch for _, scrape_batch in batch.split_by_key(batch.timestamps_ns)]
