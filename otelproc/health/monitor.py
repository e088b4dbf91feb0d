"""Record the scrapes of many nodes with array operations, and evaluate those that can change a result."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from otelproc.attribution.device_index import Scrape
from otelproc.gpu.device import GpuDevice
from otelproc.gpu.readings import COLUMN_COUNT
from otelproc.health import reading_rules
from otelproc.health.input_layout import NO_READINGS, NodeLayout, build_node_layouts
from otelproc.health.node_inputs import (
    GPU_PARAMETERS_DTYPE,
    NodeInputs,
    build_node_inputs,
    list_gpu_attributions,
)
from otelproc.health.scrape_evaluator import GpuOutcome, NodeSample, ScrapeEvaluator, is_steady
from otelproc.health.store import HealthStore
from otelproc.health.thresholds import HealthThresholds
from otelproc.pdata.batch import is_no_recorded_value
from otelproc.pdata.cache import CacheKey
from otelproc.runtime.arrays import BoolArray, FloatArray, IndexArray, RecordArray, get_start_offsets
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.gres import NodeGres

_OUTCOME_SIZE = len(GpuOutcome._fields)
_iter_outcome_fields = struct.Struct(f"{_OUTCOME_SIZE}b").iter_unpack
_ABSENT_READINGS = np.full((1, COLUMN_COUNT), np.nan)


class Observation(NamedTuple):
    """What the monitor did with the part of a scrape that belongs to one node."""

    node: str
    scrape: Scrape
    is_evaluated: bool
    """If false, only the node's times have changed."""
    has_new_inputs: bool
    """True if the scrape has an accepted GPU sample, and its series set is new."""


class _NodeScrape(NamedTuple):
    inputs: NodeInputs
    scrape: Scrape
    readings_offset: int
    """The row of the scrape's first device in the matrix of readings."""
    has_new_inputs: bool


def _find_gpus_with_values(node_scrapes: Sequence[_NodeScrape], values: FloatArray) -> BoolArray:
    """Return whether each GPU has a point that is not a stale marker. `values` are those of all scrapes."""
    if not is_no_recorded_value(values).any():
        return np.ones(1, np.bool_)
    layouts = [entry.inputs.layout for entry in node_scrapes]
    gpu_values = [
        entry.scrape.batch.value_column.take(entry.inputs.layout.point_rows) for entry in node_scrapes
    ]
    offsets = get_start_offsets(np.concatenate([layout.point_counts for layout in layouts]))
    has_values: BoolArray = np.logical_or.reduceat(~is_no_recorded_value(np.concatenate(gpu_values)), offsets)
    return has_values


class HealthMonitor:
    def __init__(
        self,
        thresholds: HealthThresholds,
        store: HealthStore,
        get_node_gres: Callable[[str], NodeGres],
        should_check_node: Callable[[str], bool],
    ) -> None:
        self._thresholds = thresholds
        self._store = store
        self._should_check_node = should_check_node
        self._evaluator = ScrapeEvaluator(thresholds, store, get_node_gres)
        self._layouts_key = CacheKey[Sequence[NodeLayout]]()
        self._inputs_key = CacheKey[list[NodeInputs]]()

    def _get_layouts(self, scrape: Scrape) -> Sequence[NodeLayout]:
        cache = scrape.devices.job_independent_cache
        layouts = cache.get(self._layouts_key)
        if layouts is None:
            layouts = build_node_layouts(scrape.batch.series_set, scrape.devices, self._should_check_node)
            cache[self._layouts_key] = layouts
        return layouts

    def list_devices(self, scrape: Scrape) -> list[GpuDevice]:
        """Return the GPUs and slices in `scrape` that are checked."""
        return [
            attribution.device
            for layout in self._get_layouts(scrape)
            for attribution in list_gpu_attributions(scrape.batch.series_set, layout)
            if attribution.device
        ]

    def _split_by_node(self, scrapes: Sequence[Scrape]) -> Iterator[_NodeScrape]:
        readings_offset = 0
        for scrape in scrapes:
            series_set = scrape.batch.series_set
            all_inputs = series_set.cache.get(self._inputs_key)
            is_new = False
            if all_inputs is None or any(map(NodeInputs.is_outdated, all_inputs)):
                is_new = True
                all_inputs = series_set.cache[self._inputs_key] = [
                    build_node_inputs(self._store, self._thresholds, series_set, layout)
                    for layout in self._get_layouts(scrape)
                ]
            for inputs in all_inputs:
                yield _NodeScrape(inputs, scrape, readings_offset, is_new)
            readings_offset += len(scrape.devices.attributions)

    def observe_scrapes(
        self, scrapes: Sequence[Scrape], readings: FloatArray, is_frozen: BoolArray | None
    ) -> list[Observation]:
        """Apply the rules to `scrapes`, which must be of distinct nodes.

        The arrays have one row for each of their devices. If `is_frozen` is None, it is not checked.
        """
        node_scrapes = list(self._split_by_node(scrapes))
        if not node_scrapes:
            return []
        gpu_counts = np.array([len(entry.inputs.gpus) for entry in node_scrapes])
        encoded_parameters = b"".join([entry.inputs.gpu_parameters for entry in node_scrapes])
        parameters = np.frombuffer(encoded_parameters, GPU_PARAMETERS_DTYPE)
        values = np.concatenate([scrape.batch.value_column for scrape in scrapes])
        has_values = _find_gpus_with_values(node_scrapes, values)
        is_accepted, is_new_scrape = self._record_times(
            node_scrapes, gpu_counts, parameters["row"], has_values
        )

        # A GPU without readings gets the row that is appended here.
        readings_rows = np.array([entry.readings_offset for entry in node_scrapes]).repeat(gpu_counts)
        readings_rows += parameters["readings_index"]
        readings_rows[parameters["readings_index"] == NO_READINGS] = len(readings)
        gpu_readings = np.concatenate([readings, _ABSENT_READINGS]).take(readings_rows, axis=0)
        is_gpu_frozen = None if is_frozen is None else np.append(is_frozen, False).take(readings_rows)
        columns = (
            is_accepted,
            is_new_scrape,
            *self._classify_readings(parameters, gpu_readings, is_gpu_frozen),
        )
        outcomes = np.array(columns, np.int8).T.tobytes()
        return [
            self._observe_node(entry, outcomes, gpu_readings, first_index)
            for entry, first_index in zip(node_scrapes, get_start_offsets(gpu_counts).tolist(), strict=True)
        ]

    def _record_times(
        self,
        node_scrapes: Sequence[_NodeScrape],
        gpu_counts: IndexArray,
        gpu_rows: IndexArray,
        has_values: BoolArray,
    ) -> tuple[BoolArray, BoolArray]:
        """Return the result of `SampleTimes.record_samples`."""
        sample_times = self._store.sample_times
        times_seconds = np.array([entry.scrape.time_ns / NS_PER_SECOND for entry in node_scrapes])
        is_accepted, is_new = sample_times.record_samples(
            gpu_rows, times_seconds.repeat(gpu_counts), has_values
        )
        has_sample = np.zeros(len(node_scrapes), np.bool_)
        has_sample[np.arange(len(node_scrapes)).repeat(gpu_counts)[is_accepted]] = True
        has_input = np.frombuffer(
            b"".join([entry.inputs.layout.has_gpu_input for entry in node_scrapes]), np.bool_
        )
        sample_times.record_arrivals(
            np.array([entry.inputs.node.health.row for entry in node_scrapes])[has_sample],
            times_seconds[has_sample],
            np.array([entry.scrape.arrival_ns / NS_PER_SECOND for entry in node_scrapes])[has_sample],
            has_input.reshape(len(node_scrapes), -1)[has_sample],
        )
        return is_accepted, is_new

    def _classify_readings(
        self, parameters: RecordArray, readings: FloatArray, is_frozen: BoolArray | None
    ) -> tuple[IndexArray, IndexArray, IndexArray]:
        """Return the last three fields of each GPU's GpuOutcome."""
        temperature_levels = reading_rules.classify_temperatures(
            readings, parameters["warning_celsius"], parameters["critical_celsius"]
        )
        # The use of an allocated GPU is omitted, so that its changes cause no evaluation.
        unallocated_uses = reading_rules.classify_gpu_use(readings, self._thresholds) * parameters["is_free"]
        if is_frozen is None:
            return temperature_levels, unallocated_uses, np.full(len(readings), reading_rules.NO_LEVEL)
        return temperature_levels, unallocated_uses, reading_rules.classify_exporters(readings, is_frozen)

    def _observe_node(
        self, node_scrape: _NodeScrape, all_outcomes: bytes, readings: FloatArray, first_index: int
    ) -> Observation:
        """`first_index` is the index of the node's first GPU in `all_outcomes` and in `readings`."""
        inputs, scrape, _, has_new_inputs = node_scrape
        node = inputs.node
        end_index = first_index + len(inputs.gpus)
        outcomes = all_outcomes[first_index * _OUTCOME_SIZE : end_index * _OUTCOME_SIZE]
        values = scrape.batch.value_column
        rule_values = values.take(inputs.layout.gpu_input_rows).tobytes()
        if (
            node.last_inputs is inputs
            and node.steady_outcomes == outcomes
            and inputs.last_values == rule_values
        ):
            return Observation(node.name, scrape, False, False)
        sample = NodeSample(
            inputs,
            values,
            rule_values,
            list(map(GpuOutcome._make, _iter_outcome_fields(outcomes))),
            readings[first_index:end_index],
            scrape.time_ns / NS_PER_SECOND,
            scrape.arrival_ns / NS_PER_SECOND,
        )
        self._evaluator.evaluate_sample(sample)
        if inputs.gpus:
            node.steady_outcomes = outcomes if is_steady(sample) else None
        has_sample = any(outcome.is_accepted for outcome in sample.outcomes)
        return Observation(node.name, scrape, True, has_new_inputs and has_sample)
