"""Changes the runs of one cluster, whether they are open or stored: from polls, sacct and the price list."""

import asyncio
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import batched, chain

from otelproc.accounting import sacct_matching
from otelproc.accounting.aggregator import UsageAggregator
from otelproc.accounting.correction import apply_segments
from otelproc.accounting.history import RunKey, get_run_key
from otelproc.accounting.history_gaps import Gap
from otelproc.accounting.history_queries import list_job_keys
from otelproc.accounting.imported_run import ImportedRun
from otelproc.accounting.records import GpuGroup, RunRecord, SacctSegment, UsageRates, UsageTotals
from otelproc.accounting.summary import summarize_run
from otelproc.attribution.cluster_poller import ClusterPoller
from otelproc.extensions.history_writer import HistoryWriter, copy_record
from otelproc.runtime.logs import log
from otelproc.slurm.model import ACTIVE_STATES, JobDetails, JobPhase, JobRun, PollResult, expand_nodes

_RUNS_PER_YIELD = 100


def compute_totals(record: RunRecord) -> UsageTotals:
    return summarize_run(apply_segments(record)).totals


class RunEditor:
    def __init__(
        self,
        poller: ClusterPoller,
        aggregator: UsageAggregator,
        history_writer: HistoryWriter,
        database: sqlite3.Connection,
        find_rates: Callable[[JobRun, str, str], UsageRates],
    ) -> None:
        """`find_rates` takes a run, a node and a GPU type."""
        self.aggregator = aggregator
        self._poller = poller
        self._history_writer = history_writer
        self._database = database
        self._find_rates = find_rates
        self._polled_details: dict[JobRun, JobDetails] = {}
        self._event_records: list[RunRecord] = []
        poller.listeners.append(self._apply_poll)

    @property
    def cluster(self) -> str:
        return self._poller.node_registry.cluster

    def pop_event_records(self) -> list[RunRecord]:
        """Return the stored runs that are new or whose totals have changed."""
        records, self._event_records = self._event_records, []
        return records

    def _save_record(self, record: RunRecord) -> None:
        """Save a result of `find_record`, or a new record."""
        if self._is_stored(record):
            self._history_writer.write_changes((), [record])
        else:
            self.aggregator.open_runs.mark_changed(get_run_key(record.run))

    def _save_changes(self, record: RunRecord, original: RunRecord) -> None:
        """`original` is a copy of `record` from before it was changed."""
        if record == original:
            return
        is_revised = record.run != original.run or compute_totals(record) != compute_totals(original)
        if is_revised and self._is_stored(record):
            record.revision += 1
            self._event_records.append(record)
        self._save_record(record)

    def _is_stored(self, record: RunRecord) -> bool:
        """Return False if the aggregator has yet to write `record` to the history."""
        is_open = get_run_key(record.run) in self.aggregator.open_runs
        return not is_open and all(other is not record for other in self.aggregator.finished_records)

    def _apply_poll(self, poll: PollResult) -> None:
        previous_details = self._polled_details
        self._polled_details = {
            job.run: job.details
            for job in poll.jobs
            if job.details and job.phase is not JobPhase.PENDING and not job.is_cpu_only
        }
        for run, details in self._polled_details.items():
            if details != previous_details.get(run):
                record = self.aggregator.find_record(get_run_key(run))
                has_final_state = record and record.details and record.details.state not in ACTIVE_STATES
                if record and not has_final_state and record.details != details:
                    record.details = details
                    self._save_record(record)
        for run in self._poller.tracker.runs_with_unknown_end:
            if record := self.aggregator.find_record(get_run_key(run)):
                record.is_end_unknown = True
                self._save_record(record)

    def update_rates(self, record: RunRecord) -> None:
        """Apply the current price list to the closed GPUs and the segments of `record`."""
        for gpu in record.gpus:
            gpu.rates = self._find_rates(record.run, gpu.node, gpu.gpu_type)
        record.sacct_segments = tuple(
            segment._replace(gpu_groups=self._price_groups(record.run, segment.nodes, segment.gpu_groups))
            for segment in record.sacct_segments
        )

    def _price_groups(self, run: JobRun, nodes: str, groups: Iterable[GpuGroup]) -> tuple[GpuGroup, ...]:
        node, *_ = expand_nodes(nodes) or [""]
        return tuple(group._replace(rates=self._find_rates(run, node, group.gpu_type)) for group in groups)

    def reprice_run(self, key: RunKey, *, is_dry_run: bool) -> tuple[UsageTotals, UsageTotals] | None:
        """Apply the current price list. Return the totals of the closed GPUs before and after that."""
        record = self.aggregator.find_record(key)
        if record is None:
            return None
        original = copy_record(record)
        if is_dry_run:
            record = copy_record(record)
        self.update_rates(record)
        if not is_dry_run:
            self.aggregator.update_rates(record, partial(self._find_rates, record.run))
            self._save_changes(record, original)
        return compute_totals(original), compute_totals(record)

    async def apply_sacct_runs(
        self, runs: Sequence[ImportedRun], *, emits_new_runs: bool
    ) -> tuple[int, list[Gap]]:
        """Return the number of new runs, and the periods of the runs whose GPU time cannot be determined."""
        unstored_keys: dict[str, set[RunKey]] = defaultdict(set)
        finished_keys = (get_run_key(record.run) for record in self.aggregator.finished_records)
        for key in chain(self.aggregator.open_runs, finished_keys, self._history_writer.get_recent_records()):
            if key[0] == self.cluster:
                unstored_keys[key[1]].add(key)
        new_count = 0
        gaps: list[Gap] = []
        for chunk in batched(runs, _RUNS_PER_YIELD, strict=False):
            for imported_run in chunk:
                run = imported_run.run
                job_id = run.attributes.job_id
                keys = unstored_keys[job_id]
                keys.update(list_job_keys(self._database, self.cluster, job_id))
                keys.add((self.cluster, job_id, run.start_seconds))
                records = list(filter(None, map(self.aggregator.find_record, sorted(keys))))
                try:
                    new_record = self._apply_sacct_run(imported_run, records)
                except ValueError as error:
                    log.warning("cannot count a run that sacct reports", job_id=job_id[:20], error=str(error))
                    gaps.append((run.start_seconds, run.end_seconds))
                    continue
                if new_record:
                    new_count += 1
                    if emits_new_runs:
                        self._event_records.append(new_record)
            await asyncio.sleep(0)
        return new_count, gaps

    def _apply_sacct_run(self, imported_run: ImportedRun, records: Sequence[RunRecord]) -> RunRecord | None:
        """Return the run's record if it is new. `records` are those with the same job id."""
        run = imported_run.run
        matching_record = sacct_matching.find_matching_record(run, records)
        if not (matching_record or run.has_gpus):
            return None
        nodes = list(map(self._poller.node_registry.get_node_gres, expand_nodes(run.nodes)))
        groups = sacct_matching.build_gpu_groups(run.details.tres, nodes)
        if not (matching_record or groups):
            raise ValueError(f"the number of shards for each GPU of {run.nodes[:100]} is unknown")
        record = matching_record or sacct_matching.create_record(self.cluster, run, records)
        original = matching_record and copy_record(matching_record)
        if sacct_matching.update_attributes(record, run):
            self.update_rates(record)
            self.aggregator.update_rates(record, partial(self._find_rates, record.run))
        priced_groups = self._price_groups(record.run, run.nodes, groups)
        sacct_matching.add_segment(record, run, priced_groups)
        if self._is_stored(record):
            sacct_matching.add_imported_gpus(record, imported_run, priced_groups)
        for other_record in records:
            if other_record is not record and sacct_matching.is_superseded(other_record, run):
                self._clear_allocation(other_record)
        if original:
            self._save_changes(record, original)
            return None
        self._save_record(record)
        return record

    def _clear_allocation(self, record: RunRecord) -> None:
        original = copy_record(record)
        start_seconds = record.run.start
        record.sacct_segments = (
            SacctSegment(
                start_seconds, start_seconds, "", (), is_shared=False, is_continuation=False, is_final=True
            ),
        )
        self._save_changes(record, original)
