"""The job report: the usage of each GPU of one job, or of each task of a job array."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from otelproc.accounting.records import (
    STATS_QUANTITY_NAMES,
    TIMELINE_NO_DATA,
    UNKNOWN_GRES_INDEX,
    GpuRecord,
    RunRecord,
    UsageTotals,
    sum_totals,
)
from otelproc.accounting.summary import (
    RunSummary,
    build_gpu_usage_row,
    compute_stats_fields,
    compute_usage_fields,
)
from otelproc.reports import completeness, jobs
from otelproc.reports.actions import build_actions_report
from otelproc.reports.findings import build_job_findings_report
from otelproc.reports.gpus import get_natural_sort_key
from otelproc.reports.job_advice import iter_advice
from otelproc.reports.job_resources import (
    NODE_USAGE_KEY,
    SACCT_SOURCE,
    JobResources,
    build_node_report,
    build_resources,
    get_facts,
    get_resources,
    update_facts,
)
from otelproc.reports.model import Column, QueryError, Report
from otelproc.reports.runs import RunRepository
from otelproc.reports.sbatch_options import set_resources
from otelproc.reports.timelines import build_gpu_timeline
from otelproc.slurm import hostlist
from otelproc.slurm.model import expand_nodes

SPARKLINE_CHARACTERS = "▁▂▃▄▅▆▇█"
_MAX_SPARKLINE_WIDTH = 16
_NO_DATA_BYTE = bytes([TIMELINE_NO_DATA])
_FACT_COLUMNS = [
    Column("username", "User"),
    Column("account", "Account"),
    Column("partition", "Partition"),
    Column("qos", "QOS"),
    Column("cluster", "Cluster"),
    Column("nodes", "Nodes"),
    Column("state", "State"),
    Column("start", "Start", "time"),
    Column("end", "End", "time"),
    Column("runs", "Runs", "number"),
    Column("memory_peak", "Peak memory", "bytes"),
    *jobs.USAGE_COLUMNS,
    *(Column(key, "", hidden=True) for key in ("job", "name", "job_id", "run_start", "currency")),
]
_VISIBLE_STATS_COLUMNS = [
    Column("sm_activity_mean", "SM", "ratio", minor=True, optional=True),
    Column("tensor_activity_mean", "Tensor", "ratio", minor=True, optional=True),
    Column("memory_max", "Peak mem", "bytes"),
    Column("power_mean", "Power", "watts", minor=True),
    Column("power_max", "Peak power", "watts", minor=True),
    Column("clock_mean", "Clock", "hertz", minor=True, optional=True),
]
_VISIBLE_STATS_KEYS = {column.key for column in _VISIBLE_STATS_COLUMNS}
_STATS_KEYS = [f"{name}_{statistic}" for name in STATS_QUANTITY_NAMES for statistic in ("min", "mean", "max")]
_HIDDEN_USAGE_KEYS = ("gpu_hours", "idle_gpu_hours", "co2_kg", "cost")
_GPU_COLUMNS = [
    Column("node", "Node"),
    Column("gpu", "GPU"),
    Column("gpu_type", "Type", minor=True),
    Column("plot", "Timeline"),
    *(
        column
        for column in jobs.USAGE_COLUMNS
        if column.key not in (*_HIDDEN_USAGE_KEYS, "unpriced_gpu_hours")
    ),
    *_VISIBLE_STATS_COLUMNS,
    Column("mark", ""),
    *(Column(key, "", hidden=True) for key in _HIDDEN_USAGE_KEYS),
    *(Column(key, "", hidden=True) for key in _STATS_KEYS if key not in _VISIBLE_STATS_KEYS),
    Column("unpriced_gpu_hours", "", "hours", hidden=True),
    Column("memory_limit", "", "bytes", hidden=True),
]


def format_sparkline(timeline: bytes) -> str:
    """Render the utilization percentages in `timeline` as bars. A space is an interval with no readings."""
    width = min(len(timeline), _MAX_SPARKLINE_WIDTH)
    level_count = len(SPARKLINE_CHARACTERS)
    characters = []
    for index in range(width):
        interval = timeline[index * len(timeline) // width : (index + 1) * len(timeline) // width]
        if percentages := interval.translate(None, _NO_DATA_BYTE):
            level = int(sum(percentages) / len(percentages) * (level_count / 100))
            characters.append(SPARKLINE_CHARACTERS[min(level, level_count - 1)])
        else:
            characters.append(" ")
    return "".join(characters)


def format_missing_job(job_id: str, is_restricted: bool) -> str:
    """The `job` command recognizes this message, also from services of earlier releases."""
    return f"no job {job_id}{' of yours' if is_restricted else ''} has a recorded GPU allocation"


def _fetch_summaries(runs: RunRepository) -> list[RunSummary]:
    """Return the runs that have the query's job ID. Raise QueryError unless they are on one cluster."""
    summaries = list(runs.iter_summaries())
    job_id = runs.query.job
    if not summaries:
        raise QueryError(format_missing_job(job_id, runs.query.only is not None))
    clusters = sorted({run.cluster for run in summaries})
    if len(clusters) > 1:
        raise QueryError(f"job {job_id} exists on clusters {', '.join(clusters)}; select one with --cluster")
    return summaries


def _find_latest_job_index(summaries: Sequence[RunSummary]) -> int:
    """Return the index of the first run of the latest job in `summaries`, which are sorted by start time.

    Slurm's job IDs wrap around, so unrelated jobs can have the same ID. A new job begins where the user or
    the array changes, or where a later run of an ID does not have a higher restart count.
    """
    first_index = 0
    last_runs_by_id: dict[str, RunSummary] = {}
    for index, run in enumerate(summaries):
        last_run = last_runs_by_id.get(run.job_id)
        is_id_reused = last_run is not None and run.restart <= last_run.restart and run.start > last_run.end
        preceding_run = summaries[max(0, index - 1)]
        has_new_owner = run.username != preceding_run.username
        has_new_array = run.array_job_id != preceding_run.array_job_id
        if is_id_reused or has_new_owner or has_new_array:
            first_index = index
            last_runs_by_id.clear()
        last_runs_by_id[run.job_id] = run
    return first_index


def build_facts(values: Mapping[str, Any]) -> list[tuple[Column, Any]]:
    """Return the facts that every job report has. Those that are not in `values` are unknown."""
    defaults = JobResources().to_facts() | {"is_end_unknown": False, "sbatch_options": None}
    columns = {column.key: column for column in _FACT_COLUMNS}
    columns |= {key: Column(key, "", hidden=True) for key in defaults if key not in columns}
    return [(column, values.get(key, defaults.get(key))) for key, column in columns.items()]


def build_gpu_columns(run_count: int) -> list[Column]:
    return [Column("restart", "Run", "number", hidden=run_count == 1), *_GPU_COLUMNS]


def is_array_report(report: Report) -> bool:
    """Return True if the rows of `report` are the runs of an array's tasks, and False if they are GPUs."""
    return any(column.key == "job" for column in report.columns)


def is_slurm_data_missing(report: Report) -> bool:
    resources = get_resources(report)
    has_step_usage = resources.host_usage_source == SACCT_SOURCE or resources.is_resized
    has_request = resources.cpus_requested or resources.is_resized
    is_running = get_facts(report)["state"] == "running"
    return not (resources.slurm_state and has_request and (is_running or has_step_usage))


def summarize_task_rows(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the facts that combine `rows`, which are those of a job's runs in order of start time."""
    latest_rows = {row["job_id"]: row for row in rows}.values()
    states = {row["state"] for row in latest_rows}
    values = {
        "runs": len(rows),
        "state": "running" if "running" in states else "ended" if states == {"ended"} else None,
        "start": min((row["start"] for row in rows if row["start"]), default=None),
        "end": max(row["end"] for row in latest_rows) if all(row["end"] for row in latest_rows) else None,
        "nodes": hostlist.compress_hosts(
            {node for nodes in {row["nodes"] for row in rows} if nodes for node in expand_nodes(nodes)}
        ),
        "is_end_unknown": "running" not in states and any(row.get("is_end_unknown") for row in latest_rows),
    }
    if len(latest_rows) > 1:
        values |= dict.fromkeys(("job_id", "run_start", "elapsed"))
        for key in ("slurm_state", "exit_code"):
            task_values = {row[key] for row in latest_rows}
            values[key] = task_values.pop() if len(task_values) == 1 else None
    return values


def iter_task_notes(rows: Sequence[Mapping[str, Any]], limit: int) -> Iterator[str]:
    state_counts = Counter({row["job_id"]: row["slurm_state"] or "unknown" for row in rows}.values())
    if len(state_counts) > 1:
        counts = ", ".join(f"{count:,} {state}" for state, count in state_counts.most_common())
        yield f"Task states: {counts}."
    if 0 < limit < len(rows):
        yield f"The totals include all {len(rows):,} runs. Use --limit 0 to list them."


def _combine_runs(
    summaries: Sequence[RunSummary], run_rows: Sequence[Mapping[str, Any]], totals: UsageTotals
) -> dict[str, Any]:
    memory_peaks = [run.memory_peak for run in summaries if run.memory_peak is not None]
    values = {
        **run_rows[-1],
        **compute_usage_fields(totals),
        "run_start": summaries[-1].start,
        "memory_peak": max(memory_peaks, default=None),
        **summarize_task_rows(run_rows),
    }
    return values | {"cost": None, "currency": None} if _has_several_currencies(summaries) else values


def _has_several_currencies(summaries: Sequence[RunSummary]) -> bool:
    return len({run.currency for run in summaries if run.totals.cost}) > 1


def _iter_total_notes(
    summaries: Sequence[RunSummary], totals: UsageTotals, has_prices: bool
) -> Iterator[str]:
    if totals.estimated_energy_joules:
        yield jobs.ENERGY_ESTIMATE_NOTE
    if any(run.is_end_unknown for run in summaries):
        yield "otelproc did not observe the end of a run, so its totals stop at the last observation."
    if _has_several_currencies(summaries):
        yield "There is no total cost, because the runs have different currencies."
    elif has_prices:
        yield from completeness.list_cost_notes(totals, completeness.has_unmetered_cost(totals))


def _get_memory_limit(gpu: GpuRecord) -> float | None:
    stats = gpu.stats_by_quantity.get("memory_limit")
    return stats.maximum if stats else None


def _build_gpu_rows(records: Sequence[RunRecord], has_timelines: bool) -> list[dict[str, Any]]:
    rows = [
        {
            "restart": record.run.restart,
            **build_gpu_usage_row(gpu, gpu_totals),
            "plot": format_sparkline(gpu.utilization_timeline),
            "mark": "",
            "memory_limit": _get_memory_limit(gpu),
            **({"timeline": build_gpu_timeline(record, gpu)} if has_timelines else {}),
        }
        for record in records
        for gpu, gpu_totals in record.iter_gpu_totals()
    ]
    get_key = cache(get_natural_sort_key)
    rows.sort(key=lambda row: (row["restart"], get_key(row["node"]), get_key(row["gpu"])))
    return rows


def _add_actions(report: Report, runs: RunRepository, summaries: Sequence[RunSummary]) -> None:
    if actions := runs.list_actions(run.run_key for run in summaries):
        jobs_by_id = {run.job_id: jobs.format_job_id(run) for run in summaries}
        report.appendix["actions"] = build_actions_report(actions, jobs_by_id)


def build_job_report(runs: RunRepository) -> Report:
    """Build the report for `runs.query.job`: one row per GPU, or one row per run for a job array."""
    job_id = runs.query.job
    if not job_id:
        raise QueryError("the job report requires a job ID in the parameter `job`")
    summaries = _fetch_summaries(runs)
    notes = []
    if first_index := _find_latest_job_index(summaries):
        summaries = summaries[first_index:]
        notes.append("An earlier job had the same ID. Use --until to select it.")
    totals = sum_totals(run.totals for run in summaries)
    notes += _iter_total_notes(summaries, totals, completeness.has_priced_usage(totals) or runs.has_prices())
    title = f"Job {job_id}: {summaries[-1].job_name}"
    run_rows = list(map(jobs.build_run_row, summaries))
    facts = build_facts(_combine_runs(summaries, run_rows, totals) | {"job": job_id})

    task_count = len({run.job_id for run in summaries})
    if task_count > 1:
        limit = runs.query.limit
        notes = [*iter_advice([], totals), *notes, *iter_task_notes(run_rows, limit)]
        report = Report(jobs.COLUMNS, run_rows[-limit:], notes, f"{title}, {task_count:,} tasks", facts)
        _add_actions(report, runs, summaries[-limit:])
        return report

    records = [runs.get_record(run) for run in summaries]
    rows = _build_gpu_rows(records, runs.query.timelines)
    if any(gpu.gres_index == UNKNOWN_GRES_INDEX for record in records for gpu in record.gpus):
        notes.append("Only sacct recorded the unknown GPUs. It has neither their readings nor their nodes.")
    report = Report(
        build_gpu_columns(len(summaries)), rows, [*iter_advice(rows, totals), *notes], title, facts
    )
    update_facts(report, compute_stats_fields([gpu for record in records for gpu in record.gpus]))
    node_report = build_node_report(records[-1])
    if node_report.rows:
        report.appendix[NODE_USAGE_KEY] = node_report
    if findings := runs.list_findings(records):
        report.appendix["findings"] = build_job_findings_report(findings)
    _add_actions(report, runs, summaries)
    set_resources(report, build_resources(summaries[-1], records[-1], node_report.rows))
    return report
