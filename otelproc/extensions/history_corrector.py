"""Keeps one cluster's job history complete: it tracks the gaps, and fills them from slurmdbd."""

import asyncio
import math
import time
from collections.abc import Iterator, Sequence

from otelproc.accounting.history_gaps import Gap, HistoryGaps
from otelproc.accounting.history_queries import find_end_range
from otelproc.accounting.imported_run import ImportedRun
from otelproc.attribution.cluster_poller import ClusterPoller
from otelproc.attribution.intervals import AllocationInterval
from otelproc.component import Context, Diagnostic
from otelproc.extensions.run_editor import RunEditor
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.clients import sacct_runs
from otelproc.slurm.model import OPEN_ENDED, JobSourceError
from otelproc.storage.map_names import MapName

_GAP_REASONS = ("gap_between_polls", "job_not_seen", "job_not_placed", "job_unreadable", "jobs_hidden")
_MAX_INITIAL_AGE_SECONDS = 35 * 86400
"""A history that has never been corrected is corrected this far back, which includes the current invoice."""
_RECORDING_DELAY_SECONDS = 5
"""slurmdbd usually has a run this long after its end."""
_OVERLAP_SECONDS = 120
_RECHECK_INTERVAL_SECONDS = 900
_SETTLING_SECONDS = 3600
"""slurmctld has delivered its backlog once slurmdbd has been available for this long."""
_MAX_BACKLOG_SECONDS = 86400
_UNAVAILABLE_RETRY_SECONDS = 600
_SINCE_KEY = "since"
"""The time from which the history is corrected."""
_SETTLED_KEY = "settled"
"""slurmdbd's records before this time are final, and have been applied."""


class HistoryCorrector:
    def __init__(self, context: Context, poller: ClusterPoller, editor: RunEditor) -> None:
        self.editor = editor
        self.poller = poller
        self.retention_seconds = 0.0
        gap_lists = context.open_persistent_map(MapName.HISTORY_GAPS, str, list[Gap])
        self.gaps = HistoryGaps(gap_lists, "unobserved")
        self._uncounted_periods = HistoryGaps(gap_lists, "uncounted")
        """The periods of runs whose GPU time slurmdbd does not determine. No correction removes them."""
        self.watermarks = context.open_persistent_map(MapName.HISTORY_WATERMARKS, str, float)
        self.history_changed = asyncio.Event()
        """Set after a command has changed stored runs."""
        self._context = context
        self._failure = ""
        self._records_gpus: bool | None = None
        """None until slurmdbd has responded."""
        self._corrected_until_seconds = 0.0
        self._available_since_seconds = math.inf
        self._next_recheck_seconds = 0.0
        """This time and `_available_since_seconds` are those of the monotonic clock."""
        if not self.gaps.is_initialized:
            end_range = find_end_range(context.checkpoint_store.database)
            if (
                start_seconds := end_range[0]
                if end_range
                else poller.allocation_index.watermark_ns / NS_PER_SECOND
            ):
                self.gaps.add_gap(0, start_seconds)
        poller.allocation_index.listeners.append(self._record_gap)

    def read_time_seconds(self) -> float:
        return self._context.clock.read_ns() / NS_PER_SECOND

    def _record_gap(self, interval: AllocationInterval) -> None:
        if interval.unknown_reason == "outside_history":
            # This is the first poll ever, or the first since state.db was restored from its backup.
            end_range = find_end_range(self._context.checkpoint_store.database)
            self.gaps.add_gap(end_range[1] if end_range else 0, self.read_time_seconds())
        elif interval.unknown_reason in _GAP_REASONS:
            end_ns = self._context.clock.read_ns() if interval.end_ns == OPEN_ENDED else interval.end_ns
            self.gaps.add_gap(interval.start_ns / NS_PER_SECOND, end_ns / NS_PER_SECOND)

    async def run(self, interval_seconds: float) -> None:
        while True:
            # The runs that a poll has closed must be in the history before they are corrected.
            while self.poller.failure or not (
                self.poller.reported_cluster and self._context.clock.is_verified
            ):
                await asyncio.sleep(1)
            await asyncio.sleep(_RECORDING_DELAY_SECONDS)
            await self.correct_history()
            has_ever_responded = _SINCE_KEY in self.watermarks
            pause_seconds = interval_seconds if has_ever_responded else _UNAVAILABLE_RETRY_SECONDS
            await asyncio.sleep(pause_seconds - _RECORDING_DELAY_SECONDS)

    async def correct_history(self) -> None:
        try:
            await self._apply_finished_runs()
        except JobSourceError as error:
            if str(error) != self._failure:
                write_log = (
                    self._context.log.warning if _SINCE_KEY in self.watermarks else self._context.log.info
                )
                write_log("cannot correct the job history from slurmdbd", error=str(error))
            self._failure = str(error)
            self._available_since_seconds = math.inf
            self._next_recheck_seconds = 0
        else:
            self._failure = ""

    def _find_initial_time(self, now_seconds: float) -> float:
        """The time before the history is left to `otelproc import`."""
        gaps = self.gaps.list_gaps(0, 1)
        return max(now_seconds - _MAX_INITIAL_AGE_SECONDS, gaps[0][1] if gaps else 0)

    async def _apply_finished_runs(self) -> None:
        cluster = self.poller.reported_cluster
        now_seconds = self.read_time_seconds()
        since_seconds = min(self._corrected_until_seconds, now_seconds) - _OVERLAP_SECONDS
        is_recheck = time.monotonic() >= self._next_recheck_seconds
        if is_recheck:
            self._records_gpus = await sacct_runs.check_slurmdbd(cluster)
            initial_seconds = self.watermarks.setdefault(_SINCE_KEY, self._find_initial_time(now_seconds))
            since_seconds = max(
                self.watermarks.get(_SETTLED_KEY, initial_seconds), now_seconds - self.retention_seconds
            )
            self._available_since_seconds = min(self._available_since_seconds, time.monotonic())
            self._next_recheck_seconds = time.monotonic() + _RECHECK_INTERVAL_SECONDS
        since_seconds = max(since_seconds, self.watermarks[_SINCE_KEY])
        has_settled = time.monotonic() - self._available_since_seconds >= _SETTLING_SECONDS
        settled_seconds = now_seconds - (_SETTLING_SECONDS if has_settled else _MAX_BACKLOG_SECONDS)
        async for end_seconds, runs in sacct_runs.iter_finished_runs(cluster, since_seconds, now_seconds):
            await self.apply_runs(list(map(ImportedRun, runs)), emits_new_runs=True)
            if is_recheck and settled_seconds > since_seconds:
                self.watermarks[_SETTLED_KEY] = min(end_seconds, settled_seconds)
        self._corrected_until_seconds = now_seconds
        if self._records_gpus:
            self.gaps.remove_range(self.watermarks[_SINCE_KEY], now_seconds - _RECORDING_DELAY_SECONDS)

    async def apply_runs(self, runs: Sequence[ImportedRun], *, emits_new_runs: bool) -> int:
        """Return the number of new runs."""
        new_count, uncounted_periods = await self.editor.apply_sacct_runs(runs, emits_new_runs=emits_new_runs)
        for period in uncounted_periods:
            self._uncounted_periods.add_gap(*period)
        return new_count

    def list_gaps(self, since_seconds: float, until_seconds: float) -> list[Gap]:
        return self.gaps.list_gaps(since_seconds, until_seconds) + self._uncounted_periods.list_gaps(
            since_seconds, until_seconds
        )

    def iter_diagnostics(self, *, is_billing: bool) -> Iterator[Diagnostic]:
        if self._failure and _SINCE_KEY in self.watermarks:
            message = f"The job history is not being corrected from slurmdbd: {self._failure}."
            yield Diagnostic("problem", "accounting", message)
        elif self._failure:
            message = "slurmdbd is not available, so runs that otelproc misses are not added to the history."
            yield Diagnostic("warning" if is_billing else "ok", "accounting", message, f"{self._failure}.")
        elif self._records_gpus is False:
            message = (
                "slurmdbd does not record GPUs, so runs that otelproc misses are not added to the history. "
                "Add gres/gpu to AccountingStorageTRES in slurm.conf."
            )
            yield Diagnostic("warning", "accounting", message)
        elif self._records_gpus:
            yield Diagnostic("ok", "accounting", "The job history is corrected from slurmdbd.")
