"""Access to the runs that match a report query, from the job history, from memory or from Prometheus."""

import heapq
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from otelproc.accounting.action_history import PolicyAction
from otelproc.accounting.correction import apply_segments
from otelproc.accounting.finding_history import StoredFinding
from otelproc.accounting.history import RunHistory, RunKey, get_run_key
from otelproc.accounting.idle import IdleCandidate, IdleResult, evaluate_candidates
from otelproc.accounting.query import Period, ReportQuery
from otelproc.accounting.records import RunRecord, UsageTotals, sum_totals
from otelproc.accounting.summary import RunSummary, build_summary, get_slurm_state, summarize_run
from otelproc.reports.model import Caller, QueryError

type GroupKey = tuple[Any, ...]

_MAX_PARTIAL_TOTALS = 16
"""The number of a group's partial totals that are summed at once. It bounds the memory."""


def parse_report_query(parameters: Mapping[str, object], caller: Caller) -> ReportQuery:
    try:
        return ReportQuery.from_parameters(parameters, caller.restricted_to_user, caller.coordinated_accounts)
    except ValueError as error:
        raise QueryError(str(error)) from None


def _get_sort_key(summary: RunSummary) -> tuple[float, int, str]:
    return summary.start, len(summary.job_id), summary.job_id


def _select_periods(periods: Sequence[Period], record: RunRecord) -> Sequence[Period]:
    """Return the periods that `record` overlaps. A record that has no time in any of them gets one."""
    first_index = bisect_right(periods, record.run.start, key=attrgetter("until"))
    end_index = bisect_left(periods, record.end_seconds, key=attrgetter("since"))
    return periods[first_index : max(end_index, first_index + 1)]


class RunRepository:
    """The runs that match `query`: those in `history`, and `unstored_records`, which are not in it.

    `load_detail` adds statistics and timelines to an unstored record, if its source loads them on demand.
    """

    def __init__(
        self,
        query: ReportQuery,
        history: RunHistory,
        unstored_records: Iterable[RunRecord],
        idle_candidates: Sequence[IdleCandidate],
        list_findings: Callable[[Sequence[RunRecord]], list[StoredFinding]],
        load_detail: Callable[[RunRecord], None] = lambda record: None,
        gaps: Sequence[tuple[float, float]] | None = None,
        list_actions: Callable[[Iterable[RunKey]], list[PolicyAction]] = lambda run_keys: [],
    ) -> None:
        self.query = query
        self.list_findings = list_findings
        self.list_actions = list_actions
        self.gaps = gaps
        """The periods in the query's time range that may lack runs, or None if the reader cannot tell.

        The period before the history starts at 0.
        """
        self._history = history
        self._idle_candidates = idle_candidates
        self._load_detail = load_detail
        records = [
            record
            for record in map(apply_segments, unstored_records)
            if record.run.start < query.until
            and (record.end_seconds > query.since or record.is_running)
            and query.matches_run(record.run)
            and record.gpus
            and query.matches_any_node(gpu.node for gpu in record.gpus)
        ]
        self._unstored_records = [
            record for record in records if query.matches_state(record.is_running, get_slurm_state(record))
        ]
        self._unstored_without_state_count = sum(
            not get_slurm_state(record) and not query.matches_state(record.is_running, "")
            for record in records
        )

    def iter_summaries(self, limit: int = 0) -> Iterator[RunSummary]:
        """Yield the runs in order of start time.

        A nonzero `limit` selects that many runs with the latest end times. Unstored runs take precedence.
        """
        latest_records = sorted(self._unstored_records, key=lambda record: record.end_seconds)[-limit:]
        stored_limit = limit - len(latest_records) if limit else -1
        stored_summaries = self._history.iter_summaries(self.query, stored_limit)
        unstored_summaries = sorted(map(summarize_run, latest_records), key=_get_sort_key)
        return heapq.merge(stored_summaries, unstored_summaries, key=_get_sort_key)

    def iter_sorted_summaries(self) -> Iterator[RunSummary]:
        """Yield the runs in the order of the query's `sort`, up to its `limit`."""
        unstored_summaries = map(summarize_run, self._unstored_records)
        return self._history.iter_sorted_summaries(self.query, unstored_summaries, include_stored=True)

    def sort_summaries(self, summaries: Iterable[RunSummary]) -> list[RunSummary]:
        """Return `summaries` in the order of the query's `sort`, up to its `limit`."""
        return list(self._history.iter_sorted_summaries(self.query, summaries, include_stored=False))

    def count_runs_without_state(self) -> int:
        """Return the number of runs that the query's `state` omits because Slurm's state is unknown."""
        if not self.query.slurm_states:
            return 0
        if "ended" in self.query.states:
            return self._unstored_without_state_count
        stored_count = self._history.count_runs_without_state(replace(self.query, state=""))
        return self._unstored_without_state_count + stored_count

    def has_prices(self) -> bool:
        """Return True if the site had a price list for the latest runs, even one that omits them."""
        latest_records = map(self.get_record, self._history.iter_summaries(self.query, 1))
        return any(
            gpu.rates.is_priced or gpu.rates.price_status
            for record in chain(self._unstored_records, latest_records)
            for gpu in record.gpus
        )

    def evaluate_idle_jobs(self) -> list[tuple[RunSummary, IdleResult]]:
        """Return the idle jobs and the omitted candidates, in order of start time."""
        results = evaluate_candidates(
            self._idle_candidates, self.query.idle_for, is_for_action=self.query.for_action
        )
        summaries = [
            summarize_run(record) for record in self._unstored_records if get_run_key(record.run) in results
        ]
        summaries.sort(key=_get_sort_key)
        return [(summary, results[summary.run_key]) for summary in summaries]

    def get_record(self, summary: RunSummary) -> RunRecord:
        for record in self._unstored_records:
            if (record.run.cluster, record.run.attributes.job_id, record.run.start) == summary.run_key:
                self._load_detail(record)
                return record
        stored_record = self._history.find_record(summary.run_key)
        assert stored_record
        return apply_segments(stored_record)

    def iter_partial_totals(self, group_by: Sequence[str]) -> Iterator[tuple[GroupKey, int, UsageTotals]]:
        """Yield the group key, the run count and the totals, clipped to the query's time range and nodes.

        The key has the values of the fields in `group_by`: those of RunSummary, and `month`. A run counts in
        each of the query's periods that it overlaps. The same key can be yielded more than once.
        """
        query = self.query
        yield from self._history.iter_group_totals(query, group_by)
        for record in chain(self._history.iter_clipped_records(query, group_by), self._unstored_records):
            values = build_summary(record, UsageTotals())._asdict()
            totals_by_group: dict[GroupKey, list[UsageTotals]] = {}
            for period in _select_periods(query.periods, record):
                values["month"] = period.month
                for gpu, totals in record.iter_gpu_totals(period.since, period.until):
                    if query.matches_node(gpu.node):
                        values["gpu_type"] = gpu.gpu_type
                        group_key = tuple(values[field] for field in group_by)
                        totals_by_group.setdefault(group_key, []).append(totals)
            for group_key, gpu_totals in totals_by_group.items():
                yield group_key, 1, sum_totals(gpu_totals)

    def compute_group_totals(self, group_by: Sequence[str]) -> dict[GroupKey, tuple[int, UsageTotals]]:
        """Return each group's run count and totals, clipped to the query's time range and nodes."""
        run_counts: Counter[GroupKey] = Counter()
        partial_totals: dict[GroupKey, list[UsageTotals]] = defaultdict(list)
        for group_key, run_count, totals in self.iter_partial_totals(group_by):
            run_counts[group_key] += run_count
            group_totals = partial_totals[group_key]
            group_totals.append(totals)
            if len(group_totals) == _MAX_PARTIAL_TOTALS:
                group_totals[:] = [sum_totals(group_totals)]
        return {key: (run_counts[key], sum_totals(totals)) for key, totals in partial_totals.items()}
