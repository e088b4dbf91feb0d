"""The usage report: GPU-hours, energy and cost in a time range, grouped by one or more fields."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from otelproc.accounting.history_gaps import Gap
from otelproc.accounting.query import ReportQuery
from otelproc.accounting.records import UsageTotals, sum_totals
from otelproc.accounting.summary import compute_usage_fields
from otelproc.reports import completeness, jobs
from otelproc.reports.long_report import LongReport
from otelproc.reports.model import Column, Report
from otelproc.reports.runs import GroupKey, RunRepository

RUN_FIELDS = ("cluster", "job_id", "start", "end", "is_running", "gpus")
"""The fields that identify a run, so that it can be compared with its record in sacct."""
_PER_RUN_FIELDS = (*RUN_FIELDS, "username", "account", "partition", "gpu_type", "qos", "currency")
_TITLES_BY_FIELD = {"username": "User", "qos": "QOS", "gpu_type": "GPU type"}
_CONTEXT_COLUMNS = [
    Column("since", "", "time", hidden=True),
    Column("until", "", "time", hidden=True),
    Column("cluster", "", hidden=True),
    Column("currency", "", hidden=True),
    completeness.IS_COMPLETE_COLUMN,
]
"""Every row has these fields, because CSV has no facts."""
_GPU_COUNT_NOTE = (
    "A MIG slice or a GPU partition counts as one GPU of its own type. A shard counts as a fraction of a GPU."
)
_MAX_TIMESTAMP_SECONDS = 2**33
"""A query whose `until` is at or after this time has no upper bound."""

type _Subtotal = tuple[dict[str, Any], int, UsageTotals]
"""The values of `list_subtotal_fields`, a run count and the runs' totals."""


def list_subtotal_fields(query: ReportQuery) -> tuple[str, ...]:
    """Return the fields of the keys that `build_grouped_report` expects."""
    return tuple(dict.fromkeys((*query.group_fields, "cluster", "currency")))


def _list_currencies(subtotals: Iterable[_Subtotal]) -> list[str]:
    """Return the currencies of the nonzero costs. That of a price list that names none is empty."""
    return sorted({values["currency"] for values, _, totals in subtotals if totals.cost})


def _compute_fields(
    subtotals: Sequence[_Subtotal],
    since_seconds: float,
    until_seconds: float,
    gaps: Sequence[Gap] | None,
) -> dict[str, Any]:
    """Return the figures and the context of a row, or of the whole report."""
    fields = compute_usage_fields(_sum_subtotals(subtotals))
    currencies = _list_currencies(subtotals)
    if len(currencies) > 1:
        fields["cost"] = None
    currencies = currencies or list({values["currency"] for values, _, _ in subtotals} - {""})
    return fields | {
        "since": since_seconds,
        "until": until_seconds if until_seconds < _MAX_TIMESTAMP_SECONDS else None,
        "cluster": ",".join(sorted({values["cluster"] for values, _, _ in subtotals} - {""})),
        "currency": (currencies[0] or None) if len(currencies) == 1 else None,
        "is_complete": completeness.is_complete(gaps, since_seconds, until_seconds),
    }


def _sum_subtotals(subtotals: Iterable[_Subtotal]) -> UsageTotals:
    return sum_totals(totals for _, _, totals in subtotals)


def _build_columns(group_fields: Sequence[str], has_prices: bool) -> list[Column]:
    return [
        *(Column(field, _TITLES_BY_FIELD.get(field, field.title())) for field in group_fields),
        Column("runs", "Runs", "number"),
        *(
            replace(column, minor=False, optional=False) if has_prices and column.key == "cost" else column
            for column in jobs.USAGE_COLUMNS
        ),
        *(column for column in _CONTEXT_COLUMNS if column.key not in group_fields),
    ]


def _list_cost_notes(groups: Iterable[Sequence[_Subtotal]], subtotals: Sequence[_Subtotal]) -> list[str]:
    is_any_cost_unmetered = any(completeness.has_unmetered_cost(_sum_subtotals(group)) for group in groups)
    notes = completeness.list_cost_notes(_sum_subtotals(subtotals), is_any_cost_unmetered)
    if len(currencies := _list_currencies(subtotals)) > 1:
        notes.append(
            f"Costs in different currencies ({', '.join(name or 'unnamed' for name in currencies)}) "
            "are not added up. To separate them, include currency in --by."
        )
    return notes


def build_grouped_report(
    query: ReportQuery,
    group_totals: Mapping[GroupKey, tuple[int, UsageTotals]],
    gaps: Sequence[Gap] | None = (),
    has_prices: bool = False,
) -> Report:
    """Build a row for each combination of values of `query.group_fields`.

    `group_totals` has a run count and totals by the values of `list_subtotal_fields`. `has_prices` shows
    the cost column and its notes even if no usage in `group_totals` has a price.
    """
    group_fields = query.group_fields
    subtotal_fields = list_subtotal_fields(query)
    groups: dict[GroupKey, list[_Subtotal]] = defaultdict(list)
    for key, (run_count, totals) in group_totals.items():
        values = dict(zip(subtotal_fields, key, strict=True))
        groups[key[: len(group_fields)]].append((values, run_count, totals))
    ranges_by_month = {period.month: (period.since, period.until) for period in query.periods}
    rows = []
    for key, group in sorted(groups.items()):
        row = dict(zip(group_fields, key, strict=True))
        row["runs"] = sum(run_count for _, run_count, _ in group)
        rows.append(row | _compute_fields(group, *ranges_by_month[row.get("month", "")], gaps))
    rows.sort(key=lambda row: (row.get("month", ""), -row["gpu_hours"]))

    subtotals = [subtotal for group in groups.values() for subtotal in group]
    overall_fields = _compute_fields(subtotals, query.since, query.until, gaps)
    fact_columns = [
        Column("since", "Since", "time"),
        Column("until", "Until", "time"),
        *jobs.USAGE_COLUMNS,
        Column("currency", "", hidden=True),
        completeness.IS_COMPLETE_COLUMN,
    ]
    has_prices = has_prices or completeness.has_priced_usage(_sum_subtotals(subtotals))
    notes = completeness.list_gap_notes(completeness.select_gaps(gaps, query.since, query.until))
    if has_prices:
        notes += _list_cost_notes(groups.values(), subtotals)
    notes.append(_GPU_COUNT_NOTE if rows else "No run matches the filters.")
    if overall_fields["energy_is_estimate"]:
        notes.append(jobs.ENERGY_ESTIMATE_NOTE)
    facts = [(column, overall_fields[column.key]) for column in fact_columns]
    return Report(_build_columns(group_fields, has_prices), rows, notes, facts=facts)


def _build_per_run_report(runs: RunRepository) -> Report:
    """Build the input of `usage --reconcile`: one row for each run and GPU type."""
    facts = {
        "only": runs.query.only,
        "only_accounts": runs.query.only_accounts,
        "gaps": runs.gaps,
        "has_prices": runs.has_prices(),
    }
    report = LongReport([], [], facts=[(Column(key, "", hidden=True), value) for key, value in facts.items()])
    report.add_rows(
        dict(zip(_PER_RUN_FIELDS, group_key, strict=True), totals=list(totals))
        for group_key, _, totals in runs.iter_partial_totals(_PER_RUN_FIELDS)
    )
    return report


def build_usage_report(runs: RunRepository) -> Report:
    query = runs.query
    if query.by == "run":
        return _build_per_run_report(runs)
    group_totals = runs.compute_group_totals(list_subtotal_fields(query))
    return build_grouped_report(query, group_totals, runs.gaps, bool(group_totals) and runs.has_prices())
