"""The tables of the health state that changes with every scrape: the times of samples and of inputs."""

from collections.abc import Collection
from typing import Self

import numpy as np

from otelproc.health import gpu_rules
from otelproc.health.state import NO_ROW, SAME_SCRAPE_SECONDS, EntityHealth, NodeHealth
from otelproc.runtime.arrays import BoolArray, FloatArray, IndexArray
from otelproc.runtime.column_table import ColumnTable

_INPUT_KEYS = [(True, check_name) for check_name in gpu_rules.RULES]
"""The key in `NodeHealth.input_times_seconds` of each element of the stored column `input_seconds`."""
GPU_DTYPE = np.dtype([("last_seconds", "<f8"), ("previous_seconds", "<f8")])
NODE_DTYPE = np.dtype([("arrival_seconds", "<f8"), ("input_seconds", "<f8", len(_INPUT_KEYS))])


class SampleTimes:
    def __init__(self, gpu_table: ColumnTable, node_table: ColumnTable) -> None:
        self.gpu_table = gpu_table
        self.node_table = node_table

    @classmethod
    def create_in_memory(cls) -> Self:
        return cls(ColumnTable(GPU_DTYPE), ColumnTable(NODE_DTYPE))

    def restore_rows(self, nodes: Collection[NodeHealth]) -> None:
        """Free the rows that `nodes` do not own, and fill the missing rows with the times in `nodes`.

        Rows are missing if the state has format 1, or if a table was corrupt.
        """
        gpus = [gpu for node_health in nodes for gpu in node_health.gpus.values()]
        self.gpu_table.retain_rows(gpu.row for gpu in gpus if gpu.row != NO_ROW)
        self.node_table.retain_rows(node_health.row for node_health in nodes if node_health.row != NO_ROW)
        for gpu in gpus:
            self._restore_gpu_row(gpu)
        for node_health in nodes:
            self._restore_node_row(node_health)

    def _restore_gpu_row(self, gpu: EntityHealth) -> None:
        table = self.gpu_table
        if gpu.row == NO_ROW:
            gpu.row = table.allocate_row()
        if not table.rows["last_seconds"][gpu.row]:
            table.rows[gpu.row] = (gpu.last_sample_time_seconds, gpu.previous_sample_time_seconds)
            table.is_changed[gpu.row] = True

    def _restore_node_row(self, node_health: NodeHealth) -> None:
        table = self.node_table
        if node_health.row == NO_ROW:
            node_health.row = table.allocate_row()
        if not table.rows["arrival_seconds"][node_health.row]:
            # The GPUs' rows can be newer than the copy, which must not make the node expire.
            sample_seconds = self.gpu_table.rows["last_seconds"][
                [gpu.row for gpu in node_health.gpus.values()]
            ]
            arrival_seconds = sample_seconds.max(initial=node_health.last_arrival_time_seconds)
            input_seconds = [node_health.input_times_seconds.get(key, (0, 0))[1] for key in _INPUT_KEYS]
            table.rows[node_health.row] = (arrival_seconds, input_seconds)
            table.is_changed[node_health.row] = True

    def record_samples(
        self, rows: IndexArray, times_seconds: FloatArray, has_values: BoolArray
    ) -> tuple[BoolArray, BoolArray]:
        """Return whether each GPU's sample is accepted, and whether it is the first of a new scrape.

        A sample is rejected if it is out of order, or if `has_values` is false.
        """
        times = self.gpu_table.read_rows(rows)
        elapsed_seconds = times_seconds - times["last_seconds"]
        is_accepted = has_values & (elapsed_seconds >= 0)
        is_new = has_values & (elapsed_seconds > SAME_SCRAPE_SECONDS)
        np.copyto(times["previous_seconds"], times["last_seconds"], where=is_new)
        np.copyto(times["last_seconds"], times_seconds, where=is_new)
        self.gpu_table.write_rows(rows, times)
        return is_accepted, is_new

    def record_arrivals(
        self, rows: IndexArray, times_seconds: FloatArray, arrivals_seconds: FloatArray, has_input: BoolArray
    ) -> None:
        """Record a GPU sample of each node in `rows`. `has_input` has one column for each GPU rule."""
        times = self.node_table.read_rows(rows)
        times["arrival_seconds"] = arrivals_seconds
        np.copyto(times["input_seconds"], times_seconds[:, None], where=has_input)
        self.node_table.write_rows(rows, times)

    def copy_times_to(self, node_health: NodeHealth) -> None:
        get_gpu_times = self.gpu_table.rows.item
        for gpu in node_health.gpus.values():
            gpu.last_sample_time_seconds, gpu.previous_sample_time_seconds = get_gpu_times(gpu.row)
        node_times = self.node_table.rows
        node_health.last_arrival_time_seconds = node_times["arrival_seconds"].item(node_health.row)
        input_seconds = node_times["input_seconds"][node_health.row]
        for key, time_seconds in zip(_INPUT_KEYS, input_seconds.tolist(), strict=True):
            if time_seconds:
                node_health.input_times_seconds[key] = (time_seconds, time_seconds)
