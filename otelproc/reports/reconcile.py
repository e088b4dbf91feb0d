"""Compare the recorded runs with slurmdbd's records, and add the runs that otelproc did not record."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from otelproc.accounting.query import ReportQuery
from otelproc.accounting.records import UsageTotals, sum_totals
from otelproc.reports import usage
from otelproc.reports.model import Column, Report
from otelproc.reports.runs import GroupKey
from otelproc.slurm import hostlist
from otelproc.slurm.clients.sacct import SacctAllocation

_COLUMNS = [
    Column("cluster", "Cluster", minor=True),
    Column("job_id", "Job"),
    Column("username", "User"),
    Column("start", "Start", "time"),
    Column("gpu_seconds", "GPU-s", "number"),
    Column("sacct_gpu_seconds", "sacct GPU-s", "number"),
    Column("difference", "Difference"),
]
_RESTRICTION_FACTS = ("restricted_to_user", "coordinated_accounts")

type ReportRow = dict[str, Any]


class _RecordedRun:
    """A run that otelproc recorded, with one row per GPU type, and the sacct allocations that match it."""

    __slots__ = ("allocations", "rows")

    def __init__(self) -> None:
        self.rows: list[ReportRow] = []
        self.allocations: list[SacctAllocation] = []


def _compute_clipped_seconds(allocation: SacctAllocation, query: ReportQuery, now_seconds: float) -> float:
    """Return the allocation's duration in the query's time range, scaled by the share of selected nodes."""
    # After a resize, sacct has the time of the resize as the submit time, and may keep the original start.
    start_seconds = max(allocation.start, allocation.submit, query.since)
    end_seconds = min(allocation.end or now_seconds, query.until, now_seconds)
    hosts = hostlist.expand_hosts(allocation.nodes) if query.nodes else [""]
    selected_host_count = sum(map(query.matches_node, hosts))
    return max(0, end_seconds - start_seconds) * selected_host_count / max(1, len(hosts))


def _build_difference_row(
    run_fields: ReportRow, recorded_gpu_seconds: float, sacct_gpu_seconds: float, description: str
) -> ReportRow:
    return {
        **{key: run_fields[key] for key in ("cluster", "job_id", "username", "start")},
        "gpu_seconds": round(recorded_gpu_seconds),
        "sacct_gpu_seconds": round(sacct_gpu_seconds),
        "difference": description,
    }


def _iter_differences(run: _RecordedRun, query: ReportQuery, now_seconds: float) -> Iterator[ReportRow]:
    run_fields = run.rows[0]
    recorded_gpu_seconds = sum(UsageTotals(*row["totals"]).allocated_seconds for row in run.rows)
    if not run.allocations:
        if recorded_gpu_seconds:
            yield _build_difference_row(run_fields, recorded_gpu_seconds, 0, "not in sacct")
        return
    # A running job is compared only up to the end of its record.
    cutoff_seconds = run_fields["end"] if run_fields["is_running"] else now_seconds
    sacct_gpu_seconds = sum(
        _compute_clipped_seconds(allocation, query, cutoff_seconds)
        * sum(allocation.gpu_counts_by_type.values())
        for allocation in run.allocations
    )
    tolerance_gpu_seconds = run_fields["gpus"]  # One second per GPU.
    has_shards = any(allocation.has_shards for allocation in run.allocations)
    descriptions = []
    if abs(sacct_gpu_seconds - recorded_gpu_seconds) > tolerance_gpu_seconds and not has_shards:
        descriptions.append("GPU time differs")
    for key in ("username", "account", "partition"):
        sacct_value = getattr(run.allocations[-1], key)
        if run_fields[key] != sacct_value:
            descriptions.append(f"sacct has {key} {sacct_value}")
    for description in descriptions:
        yield _build_difference_row(run_fields, recorded_gpu_seconds, sacct_gpu_seconds, description)


def _find_matching_run(
    allocation: SacctAllocation, runs_by_start: dict[int, _RecordedRun], now_seconds: float
) -> _RecordedRun | None:
    """Return the run that overlaps `allocation` and has the closest start time, if any."""
    overlapping_starts = []
    for start_seconds, run in runs_by_start.items():
        # The record of a running job also matches an allocation that starts in its last second.
        end_seconds = run.rows[0]["end"] + (1 if run.rows[0]["is_running"] else 0)
        if start_seconds < (allocation.end or now_seconds) and allocation.start < end_seconds:
            overlapping_starts.append(start_seconds)
    if not overlapping_starts:
        return None
    return runs_by_start[min(overlapping_starts, key=lambda start: abs(start - allocation.start))]


def _compute_group_totals(
    rows: Iterable[ReportRow], fields: Sequence[str]
) -> dict[GroupKey, tuple[int, UsageTotals]]:
    rows_by_key: dict[GroupKey, list[ReportRow]] = defaultdict(list)
    for row in rows:
        rows_by_key[tuple(row[field] for field in fields)].append(row)
    group_totals: dict[GroupKey, tuple[int, UsageTotals]] = {}
    for key, group_rows in rows_by_key.items():
        run_count = len({(row["cluster"], row["job_id"], row["start"]) for row in group_rows})
        totals = sum_totals(UsageTotals(*row["totals"]) for row in group_rows)
        group_totals[key] = (run_count, totals)
    return group_totals


def build_reconciled_report(
    query: ReportQuery, per_run_report: Report, allocations: Iterable[SacctAllocation], now_seconds: float
) -> Report:
    """Build the usage report from `per_run_report` and the sacct `allocations` that are missing from it.

    The appendix lists every difference between the two sources.
    """
    runs_by_job: dict[tuple[str, str], dict[int, _RecordedRun]] = defaultdict(
        lambda: defaultdict(_RecordedRun)
    )
    for row in per_run_report.rows:
        runs_by_job[row["cluster"], row["job_id"]][row["start"]].rows.append(row)
    rows = list(per_run_report.rows)
    differences: list[ReportRow] = []
    for allocation in allocations:
        run_fields = allocation._asdict()
        duration_seconds = _compute_clipped_seconds(allocation, query, now_seconds)
        if not duration_seconds or not query.matches_attributes(run_fields):
            continue
        # A run that was recorded without a cluster name matches an allocation on any cluster.
        runs_by_start = runs_by_job.get((allocation.cluster, allocation.job_id))
        runs_by_start = runs_by_start or runs_by_job.get(("", allocation.job_id), {})
        if matching_run := _find_matching_run(allocation, runs_by_start, now_seconds):
            matching_run.allocations.append(allocation)
        elif allocation.gpu_counts_by_type:
            for gpu_type, gpu_count in allocation.gpu_counts_by_type.items():
                gpu_seconds = duration_seconds * gpu_count
                totals = UsageTotals(gpu_seconds, unpriced_seconds=gpu_seconds)
                rows.append(run_fields | {"gpu_type": gpu_type, "currency": "", "totals": totals})
            gpu_seconds = duration_seconds * sum(allocation.gpu_counts_by_type.values())
            description = "not recorded; counted from sacct"
            differences.append(_build_difference_row(run_fields, 0, gpu_seconds, description))
        elif allocation.has_shards:
            description = "not recorded; sacct does not report the size of its shards"
            differences.append(_build_difference_row(run_fields, 0, 0, description))
    for runs_by_start in runs_by_job.values():
        for run in runs_by_start.values():
            differences += _iter_differences(run, query, now_seconds)
    differences.sort(key=lambda row: row["start"])

    facts = {column.key: value for column, value in per_run_report.facts}
    group_totals = _compute_group_totals(rows, usage.list_subtotal_fields(query))
    # If sacct confirms every run, nothing is missing from the gaps.
    gaps = facts["gaps"] if differences else ()
    report = usage.build_grouped_report(query, group_totals, gaps, facts["has_prices"])
    report.notes += per_run_report.notes
    report.facts = [
        *report.facts,
        *(fact for fact in per_run_report.facts if fact[0].key in _RESTRICTION_FACTS),
    ]
    notes = [] if differences else ["No differences were found."]
    report.appendix["differences"] = Report(_COLUMNS, differences, notes, "Differences from sacct")
    return report
