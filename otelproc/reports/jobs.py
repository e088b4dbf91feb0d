"""The jobs report: one row per run. Totals cover the whole run, even outside the query's time range."""

from collections.abc import Collection
from itertools import batched
from typing import Any

from otelproc.accounting.records import UsageTotals, sum_totals
from otelproc.accounting.summary import RunSummary, compute_usage_fields
from otelproc.reports import completeness
from otelproc.reports.long_report import LongReport
from otelproc.reports.model import Column, Report
from otelproc.reports.runs import RunRepository
from otelproc.slurm import hostlist

USAGE_COLUMNS = [
    Column("gpu_hours", "GPU-h", "hours"),
    Column("utilization", "Utilization", "ratio"),
    Column("idle_gpu_hours", "Idle GPU-h", "hours"),
    Column("coverage", "Coverage", "ratio"),
    Column("energy_kwh", "kWh", "kwh"),
    Column("energy_coverage", "Energy coverage", "ratio", minor=True),
    Column("co2_kg", "CO2 kg", "kwh", minor=True, optional=True),
    Column("cost", "Cost", "money", minor=True, optional=True),
    Column("energy_is_estimate", "", hidden=True),
    Column("unpriced_gpu_hours", "", "hours", hidden=True),
]
_TRAILING_COLUMNS = [
    Column("unpriced_gpu_hours", "", "hours", hidden=True),
    *(
        Column(key, "", hidden=True)
        for key in ("slurm_state", "exit_code", "qos", "currency", "is_end_unknown")
    ),
]
"""These follow all other columns, whose positions in CSV must not change."""
COLUMNS = [
    Column("job", "Job"),
    *(Column(key, "", hidden=True) for key in ("job_id", "restart", "cluster", "partition")),
    Column("end", "", "time", hidden=True),
    Column("username", "User"),
    Column("account", "Account", minor=True),
    Column("name", "Name", minor=True),
    Column("state", "State"),
    Column("start", "Start", "time", minor=True),
    Column("elapsed", "Time", "seconds"),
    Column("nodes", "Nodes", minor=True),
    Column("gpus", "GPUs", "number"),
    *(column for column in USAGE_COLUMNS if column not in _TRAILING_COLUMNS),
    Column("memory_peak", "", "bytes", hidden=True),
    *_TRAILING_COLUMNS,
]
_OMITTED_COLUMNS = [
    Column("job", "Job"),
    Column("cluster", "", hidden=True),
    Column("username", "User"),
    Column("reason", "Reason"),
]
ENERGY_ESTIMATE_NOTE = (
    "Energy for slices and shared GPUs is an estimate: the device's energy is split by size."
)
_RUNS_PER_BATCH = 1000


def format_job_id(run: RunSummary) -> str:
    return f"{run.array_job_id}_{run.array_task_id}" if run.array_task_id else run.job_id


def build_run_row(run: RunSummary) -> dict[str, Any]:
    return {
        "job": format_job_id(run),
        "job_id": run.job_id,
        "restart": run.restart,
        "cluster": run.cluster,
        "username": run.username,
        "account": run.account,
        "partition": run.partition,
        "name": run.job_name,
        "state": "running" if run.is_running else "ended",
        "start": run.start,
        "end": None if run.is_running or run.is_end_unknown else run.end,
        "elapsed": run.end - run.start,
        "nodes": hostlist.compress_hosts(run.nodes.split(",")),
        "gpus": run.gpus,
        "memory_peak": run.memory_peak,
        **compute_usage_fields(run.totals),
        "slurm_state": run.slurm_state or None,
        "exit_code": run.exit_code or None,
        "qos": run.qos,
        "currency": run.currency or None,
        "is_end_unknown": bool(run.is_end_unknown),
    }


def get_columns(clusters: Collection[str]) -> list[Column]:
    """Return the report's columns. The cluster column is visible only if there are several `clusters`."""
    if len(clusters) < 2:
        return COLUMNS
    return [Column("cluster", "Cluster"), *(column for column in COLUMNS if column.key != "cluster")]


class _RunStatistics:
    """What the notes and the columns depend on, accumulated while the rows are written."""

    def __init__(self) -> None:
        self.run_count = 0
        self.clusters: set[str] = set()
        self._unknown_end_count = 0
        self._is_any_cost_unmetered = False
        self._totals = UsageTotals()

    def add_runs(self, summaries: Collection[RunSummary]) -> None:
        self.run_count += len(summaries)
        self.clusters.update(run.cluster for run in summaries)
        self._unknown_end_count += sum(run.is_end_unknown for run in summaries)
        self._is_any_cost_unmetered |= any(completeness.has_unmetered_cost(run.totals) for run in summaries)
        self._totals = sum_totals([self._totals, *(run.totals for run in summaries)])

    def list_notes(self, runs: RunRepository) -> list[str]:
        notes = []
        if self._unknown_end_count:
            notes.append(
                f"The end of {_format_run_count(self._unknown_end_count)} is unknown, "
                "so the figures count only up to the last observation."
            )
        if self.run_count and (completeness.has_priced_usage(self._totals) or runs.has_prices()):
            notes += completeness.list_cost_notes(self._totals, self._is_any_cost_unmetered)
        if self._totals.estimated_energy_joules:
            notes.append(ENERGY_ESTIMATE_NOTE)
        return notes


def _format_run_count(run_count: int) -> str:
    return "1 run" if run_count == 1 else f"{run_count:,} runs"


def format_limit_note(limit: int, is_sorted: bool, advice: str = "Use --limit 0 to list all runs.") -> str:
    return f"Only the {f'first {limit}' if is_sorted else f'{limit} latest'} runs are listed. {advice}"


def _build_idle_report(runs: RunRepository) -> Report:
    """List the idle jobs. The appendix lists the jobs that may be idle, with the reason for omitting each."""
    results = runs.evaluate_idle_jobs()
    idle_seconds_by_run = {run.run_key: result.idle_seconds for run, result in results}
    idle_runs = [run for run, result in results if not result.omission_reason]
    idle_runs = runs.sort_summaries(idle_runs) if runs.query.sort else idle_runs[-runs.query.limit :]
    rows = [build_run_row(run) | {"idle_seconds": idle_seconds_by_run[run.run_key]} for run in idle_runs]
    columns = list(get_columns({run.cluster for run in idle_runs}))
    columns.insert(-len(_TRAILING_COLUMNS), Column("idle_seconds", "Idle for", "seconds"))
    report = Report(columns, rows, [] if rows else ["No job is confirmed to be idle."])
    omitted_rows = [
        {
            "job": format_job_id(run),
            "cluster": run.cluster,
            "username": run.username,
            "reason": result.omission_reason,
        }
        for run, result in results
        if result.omission_reason
    ]
    if omitted_rows:
        report.appendix["omitted"] = Report(_OMITTED_COLUMNS, omitted_rows, [], "Omitted")
    return report


def build_jobs_report(runs: RunRepository) -> Report:
    if runs.query.idle_for:
        return _build_idle_report(runs)
    query = runs.query
    gaps = completeness.select_gaps(runs.gaps, query.since, query.until)
    is_complete = completeness.is_complete(runs.gaps, query.since, query.until)
    report = LongReport(COLUMNS, [], facts=[(completeness.IS_COMPLETE_COLUMN, is_complete)])
    statistics = _RunStatistics()
    all_summaries = runs.iter_sorted_summaries() if query.sort else runs.iter_summaries(query.limit)
    for summaries in batched(all_summaries, _RUNS_PER_BATCH, strict=False):
        report.add_rows(map(build_run_row, summaries))
        statistics.add_runs(summaries)
    report.columns = get_columns(statistics.clusters)
    report.notes = [*statistics.list_notes(runs), *completeness.list_gap_notes(gaps)]
    if omitted_count := runs.count_runs_without_state():
        report.notes.append(f"--state omits {_format_run_count(omitted_count)} whose Slurm state is unknown.")
    if query.limit and statistics.run_count == query.limit:
        report.notes.append(format_limit_note(query.limit, bool(query.sort)))
    if not statistics.run_count:
        report.notes.append("No run matches the filters.")
    return report
