"""The open runs: each has one GpuUsage per GPU, from its allocation until its last sample arrives."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np
from msgspec.structs import replace

from otelproc.accounting.history import RunKey, get_run_key
from otelproc.accounting.records import BUCKET_SECONDS, GpuRecord, RunRecord, UsageRates
from otelproc.accounting.store import GpuUsage, NodeUsage, UsageStore, get_rows
from otelproc.attribution.intervals import AllocationInterval
from otelproc.runtime.arrays import FloatArray, IndexArray
from otelproc.runtime.tracked_map import TrackedMap
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.model import OPEN_ENDED, JobRun

_REOPEN_DURATION_SECONDS = 30
_REOPEN_OFFSET_NS = 2_000_000
"""A reopened series continues after its final value and its stale marker, which are 1 ms apart."""


def _build_gpu_intervals(interval: AllocationInterval) -> dict[int, tuple[float, float, float]]:
    """Return the entry for `GpuRecord.allocation_intervals` of each GRES index in `interval`."""
    start_seconds = interval.start_ns / NS_PER_SECOND
    end_seconds = math.inf if interval.end_ns == OPEN_ENDED else interval.end_ns / NS_PER_SECOND
    return {
        gres_index: (start_seconds, end_seconds, 1.0 if math.isnan(share) else share)
        for gres_index, share in (interval.gpus or {}).items()
    }


class UsageAggregator:
    def __init__(
        self,
        store: UsageStore,
        open_runs: TrackedMap[RunKey, RunRecord],
        find_stored_record: Callable[[RunKey], RunRecord | None],
        get_type_and_rates: Callable[[JobRun, str, int], tuple[str, UsageRates]],
    ) -> None:
        """`get_type_and_rates` takes a run, a node and a GRES index."""
        self._store = store
        self.open_runs = open_runs
        self._find_stored_record = find_stored_record
        self._get_type_and_rates = get_type_and_rates
        # The caller empties these two lists when it writes them to the job history.
        self.finished_records: list[RunRecord] = []
        self.reopened_keys: list[RunKey] = []
        self._usages_by_run: dict[RunKey, list[GpuUsage]] = {}
        self.rebuild_run_index()

    def rebuild_run_index(self) -> None:
        """Find the usages of each open run in the store, and remove those whose run was lost."""
        self._usages_by_run = {key: [] for key in self.open_runs}
        for node in self._store.node_usages.values():
            if orphans := [usage for usage in node.gpu_usages if usage.run_key not in self.open_runs]:
                self._store.remove_gpu_usages(node, orphans)
            for usage in node.gpu_usages:
                self._usages_by_run[usage.run_key].append(usage)

    def replay_intervals(self, intervals: Iterable[AllocationInterval]) -> None:
        """Apply the changes that the allocation index recorded while no aggregator was running."""
        intervals_by_id = {interval.id: interval for interval in intervals}
        self._end_missing_intervals(intervals_by_id)
        recorded_by_run: dict[RunKey, set[object]] = {}
        for interval in intervals_by_id.values():
            if not (interval.run and interval.gpus) or interval.unknown_reason:
                continue
            key = get_run_key(interval.run)
            if key not in recorded_by_run:
                record = self.find_record(key)
                gpus = record.gpus if record else ()
                recorded_by_run[key] = {
                    (gpu.node, gpu.gres_index, interval_id, gpu_interval)
                    for gpu in gpus
                    for interval_id, gpu_interval in gpu.allocation_intervals.items()
                }
            entries = (
                (interval.node, gres_index, interval.id, gpu_interval)
                for gres_index, gpu_interval in _build_gpu_intervals(interval).items()
            )
            if recorded_by_run[key].isdisjoint(entries):
                self.on_interval_changed(interval)

    def _end_missing_intervals(self, intervals_by_id: dict[int, AllocationInterval]) -> None:
        """End each open interval that is not in `intervals_by_id` at the time of its GPU's last sample."""
        store = self._store
        for usage in store.usages_by_row.values():
            for interval_id, (start_seconds, end_seconds, share) in usage.allocation_intervals.items():
                if end_seconds == math.inf and interval_id not in intervals_by_id:
                    last_sample_seconds = store.usages["utilization_sample"].item(usage.row, 0)
                    ended_interval = (start_seconds, max(start_seconds, last_sample_seconds), share)
                    store.set_allocation_intervals(
                        usage, usage.allocation_intervals | {interval_id: ended_interval}
                    )
                    store.mark_usages_changed(store.node_usages[usage.node])

    def on_interval_changed(self, interval: AllocationInterval) -> None:
        if not (interval.run and interval.gpus) or interval.unknown_reason:
            return
        key = get_run_key(interval.run)
        gpu_intervals = _build_gpu_intervals(interval)
        record = self.find_record(key) or RunRecord(interval.run)
        is_recorded = any(
            gpu.node == interval.node
            and gpu.allocation_intervals.get(interval.id) == gpu_intervals.get(gpu.gres_index, 0)
            for gpu in record.gpus
        )
        if is_recorded:
            return
        self._activate_record(record)
        node = self._store.get_or_create_node(interval.node)
        usages = {usage.gres_index: usage for usage in node.gpu_usages if usage.run_key == key}
        shared_intervals: dict[int, tuple[float, float, float]] = {}
        for gres_index, gpu_interval in gpu_intervals.items():
            usage = usages.get(gres_index) or self._open_gpu_usage(node, key, gres_index, gpu_interval[0])
            intervals = usage.allocation_intervals | {interval.id: gpu_interval}
            if list(intervals.items()) != list(shared_intervals.items()):
                shared_intervals = intervals
            self._store.set_allocation_intervals(usage, shared_intervals)
            usage.is_estimate |= interval.gpus[gres_index] != 1
        self._store.mark_usages_changed(node)

    def find_record(self, key: RunKey) -> RunRecord | None:
        unstored_records = (record for record in self.finished_records if get_run_key(record.run) == key)
        return self.open_runs.get(key) or next(unstored_records, None) or self._find_stored_record(key)

    def _activate_record(self, record: RunRecord) -> None:
        key = get_run_key(record.run)
        if key in self.open_runs:
            return
        if record.gpus or record.sacct_segments:
            self.reopened_keys.append(key)
            was_stored = all(other is not record for other in self.finished_records)
            if was_stored:
                record.revision += 1
            self.finished_records = [other for other in self.finished_records if other is not record]
        self.open_runs[key] = record
        self._usages_by_run[key] = []

    def list_closed_gpus(self, key: RunKey, node: str) -> list[GpuRecord]:
        record = self.find_record(key)
        return [gpu for gpu in record.gpus if gpu.node == node] if record else []

    def reopen_gpu_usage(self, node: NodeUsage, key: RunKey, gpu: GpuRecord, arrival_seconds: float) -> None:
        """Reopen `gpu` of a finished run, so that late samples can fill its gaps."""
        if record := self.find_record(key):
            self._activate_record(record)
            usage = self._open_gpu_usage(node, key, gpu.gres_index, gpu.end_seconds)
            self._store.usages["reopened_until_seconds"][usage.row] = (
                arrival_seconds + _REOPEN_DURATION_SECONDS
            )
            self._store.mark_usages_changed(node)

    def _open_gpu_usage(
        self, node: NodeUsage, key: RunKey, gres_index: int, start_seconds: float
    ) -> GpuUsage:
        record = self.open_runs[key]
        closed_gpu = next(
            (gpu for gpu in record.gpus if gpu.node == node.name and gpu.gres_index == gres_index), None
        )
        gpu = closed_gpu or GpuRecord(
            node.name, gres_index, *self._get_type_and_rates(record.run, node.name, gres_index), {}
        )
        usage = self._store.add_gpu_usage(node, key, gpu, start_seconds)
        self._usages_by_run[key].append(usage)
        if closed_gpu:
            # The run has reappeared in Slurm's job list, or late samples have arrived.
            record.gpus.remove(closed_gpu)
            self.open_runs.mark_changed(key)
            usage.is_name_resolved = True
            usage.is_labeled_by_index = not gpu.gpu_name
            columns = self._store.usages[usage.row]
            if last_emitted_ns := self._store.nodes["last_emitted_ns"][node.row]:
                columns["last_emitted_ns"] = last_emitted_ns + _REOPEN_OFFSET_NS
            columns["start_seconds"] = record.run.start
            columns["has_fresh_sample"] = True
            columns["last_active_seconds"] = start_seconds
        return usage

    def _sum_unflushed_totals(self, rows: IndexArray) -> Iterator[tuple[RunKey, int, list[float]]]:
        """Yield a run, a bucket's end and the totals for each sequence of `rows` that share the first two."""
        usages = self._store.usages
        run_hashes = usages["run_hash"][rows]
        bucket_ends = usages["bucket_end_seconds"][rows].astype(np.int64)
        is_first = np.ones(len(rows), np.bool_)
        is_first[1:] = (run_hashes[1:] != run_hashes[:-1]) | (bucket_ends[1:] != bucket_ends[:-1])
        (offsets,) = is_first.nonzero()
        sums = np.add.reduceat(usages["totals"][rows] - usages["flushed_totals"][rows], offsets)
        keys = [self._store.usages_by_row[row].run_key for row in rows[offsets].tolist()]
        return zip(keys, bucket_ends[offsets].tolist(), sums.tolist(), strict=True)

    def select_buckets(self, rows: IndexArray, time_seconds: FloatArray) -> None:
        """Switch each of `rows` to the bucket of `time_seconds`, after flushing any other bucket."""
        bucket_ends = np.ceil(time_seconds / BUCKET_SECONDS) * BUCKET_SECONDS
        current_ends = self._store.usages["bucket_end_seconds"]
        if len(changed := (bucket_ends != current_ends[rows]).nonzero()[0]):
            self._flush_buckets(rows[changed])
            current_ends[rows] = bucket_ends

    def _flush_buckets(self, rows: IndexArray) -> None:
        for key, bucket_end_seconds, totals in self._sum_unflushed_totals(rows):
            if any(totals):
                self.open_runs[key].add_to_bucket(bucket_end_seconds, totals)
                self.open_runs.mark_changed(key)
        self._store.usages["flushed_totals"][rows] = self._store.usages["totals"][rows]

    def close_gpu_usages(self, node: NodeUsage, usages: Sequence[GpuUsage]) -> None:
        """Move `usages`, which must belong to one run, to its record."""
        self._flush_buckets(get_rows(usages))
        key = usages[0].run_key
        record = self.open_runs[key]
        record.gpus += self._store.build_gpu_records(usages)
        record.end_seconds = max(record.end_seconds, *(usage.end_seconds for usage in usages))
        self.open_runs.mark_changed(key)
        self._store.remove_gpu_usages(node, usages)
        for usage in usages:
            self._usages_by_run[key].remove(usage)
        if not self._usages_by_run[key]:
            del self._usages_by_run[key]
            del self.open_runs[key]
            self.finished_records.append(record)

    def update_rates(self, record: RunRecord, find_rates: Callable[[str, str], UsageRates]) -> None:
        """Set the rates of the run's open GPUs. `find_rates` takes a node and a GPU type."""
        for usage in self._usages_by_run.get(get_run_key(record.run), ()):
            usage.rates = find_rates(usage.node, usage.gpu_type)
            self._store.node_usages.mark_changed(usage.node)

    def get_allocated_gpu_usages(self, key: RunKey) -> dict[str, list[GpuUsage]]:
        """Return, by node, the usage of the GPUs that are still allocated to the run."""
        usages_by_node: dict[str, list[GpuUsage]] = {}
        for usage in self._usages_by_run.get(key, ()):
            if usage.end_seconds == math.inf:
                usages_by_node.setdefault(usage.node, []).append(usage)
        return usages_by_node

    def iter_run_nodes(self, key: RunKey) -> Iterator[str]:
        """Yield the node of each open and closed GPU of the run."""
        if usages := self._usages_by_run.get(key):
            yield from (usage.node for usage in usages)
            yield from (gpu.node for gpu in self.open_runs[key].gpus)

    def build_run_snapshots(
        self, keys: Iterable[RunKey], now_seconds: float, *, has_details: bool
    ) -> dict[RunKey, RunRecord]:
        """Return a copy, as of `now_seconds`, of the record of each run that is still open."""
        usages_by_run = {key: usages for key in keys if (usages := self._usages_by_run.get(key))}
        all_usages = list(chain.from_iterable(usages_by_run.values()))
        if not all_usages:
            return {}
        rows = get_rows(all_usages)
        gpus = iter(self._store.build_gpu_records(all_usages, has_details=has_details))
        usage_ends = iter(self._store.usages["end_seconds"][rows].tolist())
        snapshots = {}
        for key, usages in usages_by_run.items():
            record = self.open_runs[key]
            last_end_seconds = max(islice(usage_ends, len(usages)))
            is_running = last_end_seconds == math.inf
            snapshots[key] = replace(
                record,
                gpus=[*record.gpus, *islice(gpus, len(usages))],
                buckets=dict(record.buckets),
                end_seconds=max(
                    record.end_seconds, record.run.start, now_seconds if is_running else last_end_seconds
                ),
                is_running=is_running,
            )
        for key, bucket_end_seconds, totals in self._sum_unflushed_totals(rows):
            snapshots[key].add_to_bucket(bucket_end_seconds, totals)
        return snapshots
