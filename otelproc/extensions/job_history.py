"""Build the reports `jobs`, `job` and `usage` from the open runs and the job history."""

import asyncio
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import batched
from typing import Protocol

from otelproc.accounting.action_history import list_actions
from otelproc.accounting.aggregator import UsageAggregator
from otelproc.accounting.finding_history import FindingHistory, StoredFinding
from otelproc.accounting.history import RunHistory, RunKey, get_run_key
from otelproc.accounting.history_gaps import Gap
from otelproc.accounting.idle import IdleCandidate
from otelproc.accounting.query import ReportQuery
from otelproc.accounting.records import RunRecord
from otelproc.component import Context, Extension
from otelproc.extensions.cluster_state import ClusterState
from otelproc.extensions.gpu_status import GpuStatusExtension
from otelproc.extensions.history_commands import HistoryCommands
from otelproc.extensions.history_corrector import HistoryCorrector
from otelproc.extensions.history_writer import HistoryWriter
from otelproc.extensions.policy_commands import PolicyCommands
from otelproc.reports import catalog
from otelproc.reports.model import Caller, CommandHandler, Report, ReportHandler
from otelproc.reports.runs import RunRepository, parse_report_query
from otelproc.runtime.units import NS_PER_SECOND

_SNAPSHOT_BATCH_SIZE = 200
"""The number of open runs to process before yielding to the event loop."""


class UsageSource(Protocol):
    cluster_state: ClusterState
    gpu_status: GpuStatusExtension
    aggregator: UsageAggregator
    corrector: HistoryCorrector

    def list_idle_candidates(self, records: Sequence[RunRecord]) -> list[IdleCandidate]: ...


def _list_findings(findings: FindingHistory, records: Sequence[RunRecord]) -> list[StoredFinding]:
    return [
        finding
        for record in records
        for finding in findings.list_run_findings(*get_run_key(record.run), record.end_seconds)
    ]


class JobHistoryExtension(Extension):
    def __init__(self, context: Context) -> None:
        self.history_writer = HistoryWriter(context.checkpoint_store)
        self._checkpoint_store = context.checkpoint_store
        self.usage_sources: list[UsageSource] = []
        self._database_path = context.checkpoint_store.directory / "state.db"
        self._policy_commands = PolicyCommands(context, self.usage_sources, self._collect_unstored_runs)

    def get_report_handlers(self) -> Mapping[str, ReportHandler]:
        return {
            name: partial(self._handle_request, build_report)
            for name, build_report in catalog.USAGE_REPORTS.items()
        }

    def get_command_handlers(self) -> Mapping[str, CommandHandler]:
        correctors = [source.corrector for source in self.usage_sources]
        history_handlers = HistoryCommands(correctors, self._checkpoint_store).get_handlers()
        return {**history_handlers, **self._policy_commands.get_handlers()}

    def prepare_checkpoint(self) -> None:
        self.history_writer.evict_committed_records()
        self._policy_commands.delete_expired_actions()

    async def _handle_request(
        self, build_report: Callable[[RunRepository], Report], parameters: Mapping[str, str], caller: Caller
    ) -> Report:
        query = parse_report_query(parameters, caller)
        records, candidates = await self._collect_unstored_runs(query)
        gaps = sorted(
            gap
            for source in self.usage_sources
            if query.cluster in ("", source.corrector.editor.cluster)
            for gap in source.corrector.list_gaps(query.since, query.until)
        )
        report = await asyncio.to_thread(self._run_report, build_report, query, records, candidates, gaps)
        for source in self.usage_sources:
            source.gpu_status.mark_if_partial(report)
        return report

    async def _collect_unstored_runs(self, query: ReportQuery) -> tuple[list[RunRecord], list[IdleCandidate]]:
        """Return the open and the recently finished runs, and the idle candidates if `query` needs them."""
        snapshots: dict[RunKey, RunRecord] = {}
        candidates = []
        for source in self.usage_sources:
            if query.idle_for:
                await source.cluster_state.refresh_job_states()
            poller = source.cluster_state.poller
            is_slurm_current = not (poller.failure or poller.source.failure)
            for open_runs in batched(
                list(source.aggregator.open_runs.items()), _SNAPSHOT_BATCH_SIZE, strict=False
            ):
                watermark_seconds = poller.allocation_index.watermark_ns // NS_PER_SECOND
                keys = [
                    key
                    for key, record in open_runs
                    if query.matches_run(record.run)
                    and query.matches_any_node(source.aggregator.iter_run_nodes(key))
                ]
                new_snapshots = source.aggregator.build_run_snapshots(
                    keys, watermark_seconds, has_details=bool(query.job)
                )
                snapshots |= new_snapshots
                if query.idle_for and is_slurm_current:
                    candidates += source.list_idle_candidates(list(new_snapshots.values()))
                if len(open_runs) == _SNAPSHOT_BATCH_SIZE:
                    await asyncio.sleep(0)
        records = self.history_writer.get_recent_records() | snapshots
        return list(records.values()), candidates

    def _run_report(
        self,
        build_report: Callable[[RunRepository], Report],
        query: ReportQuery,
        records: list[RunRecord],
        candidates: list[IdleCandidate],
        gaps: Sequence[Gap],
    ) -> Report:
        with closing(sqlite3.connect(self._database_path, isolation_level=None)) as database:
            database.execute("BEGIN")
            run_history = RunHistory(database)
            # A run that has just finished, or that has just been reopened or corrected, can also be stored.
            stored_keys = run_history.select_stored_keys([get_run_key(record.run) for record in records])
            unstored_records = [record for record in records if get_run_key(record.run) not in stored_keys]
            list_findings = partial(_list_findings, FindingHistory(database))
            return build_report(
                RunRepository(
                    query,
                    run_history,
                    unstored_records,
                    candidates,
                    list_findings,
                    gaps=gaps,
                    list_actions=partial(list_actions, database),
                )
            )
