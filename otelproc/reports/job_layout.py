"""Arrange job reports for a terminal and for a spreadsheet. JSON has a report as it was built."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from otelproc.reports import job
from otelproc.reports.job_resources import (
    CGROUP_SOURCE,
    NODE_USAGE_KEY,
    JobResources,
    divide_values,
    get_facts,
    get_resources,
    list_latest_gpu_rows,
)
from otelproc.reports.model import Column, Report
from otelproc.reports.render import format_duration
from otelproc.reports.sbatch_options import suggest_options

_BAR_WIDTH = 16
_RESOURCE_COLUMNS = [
    Column("resource", "Resource"),
    Column("used", "Used"),
    Column("requested", "Requested"),
    Column("ratio", "Ratio", "ratio"),
    Column("bar", "", minor=True),
]
_CSV_JOB_COLUMNS = [
    *(Column(key, "") for key in ("job", "job_id", "cluster", "username", "account", "partition", "qos")),
    *(Column(key, "") for key in ("name", "state", "slurm_state", "exit_code")),
    Column("start", "", "time"),
    Column("end", "", "time"),
    Column("currency", ""),
    Column("elapsed", "", "seconds"),
    Column("time_limit", "", "seconds"),
    Column("cpus_requested", "", "number"),
    Column("cpu_efficiency", "", "ratio"),
    Column("host_memory_requested", "", "bytes"),
    Column("host_memory_efficiency", "", "ratio"),
]
_ASCII_LEVELS = dict(zip(f" {job.SPARKLINE_CHARACTERS}", "_12345678", strict=True))


def _format_size(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:,.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.0f} MiB"


def _format_count(count: float) -> str:
    return f"{count:,}" if isinstance(count, int) else f"{count:,.2f}"


def _iter_resource_rows(report: Report, resources: JobResources) -> Iterator[dict[str, Any]]:
    gpu_rows = list_latest_gpu_rows(report)
    observed_hours = [row["gpu_hours"] * (row["coverage"] or 0) for row in gpu_rows]
    busy_hours = sum(
        hours * (row["utilization"] or 0) for hours, row in zip(observed_hours, gpu_rows, strict=True)
    )
    utilization = divide_values(busy_hours, sum(observed_hours))
    # A sidecar has the readings of only one node, which say nothing about the job's other GPUs.
    has_all_gpus = len(gpu_rows) == resources.gpus_requested
    gpus_used = utilization * len(gpu_rows) if utilization is not None and has_all_gpus else None
    peak_row = max(gpu_rows, key=lambda row: row["memory_max"] or 0, default={})
    # If the end is unknown, the elapsed time is only that up to the last observation.
    time_name = "Time (at least)" if get_facts(report).get("is_end_unknown") else "Time"
    for name, used, requested, format_amount in (
        (time_name, resources.elapsed, resources.time_limit, format_duration),
        ("CPUs (mean)", resources.cpus_used, resources.cpus_requested, _format_count),
        ("Host memory (peak)", resources.host_memory_peak, resources.host_memory_requested, _format_size),
        ("GPUs (mean)", gpus_used, resources.gpus_requested, _format_count),
        ("GPU memory (peak)", peak_row.get("memory_max"), peak_row.get("memory_limit"), _format_size),
    ):
        if used is None and requested is None:
            continue
        ratio = divide_values(used, requested)
        yield {
            "resource": name,
            "used": "-" if used is None else format_amount(used),
            "requested": "-" if requested is None else format_amount(requested),
            "ratio": ratio,
            "bar": "" if ratio is None else ("█" * round(min(1, ratio) * _BAR_WIDTH)).ljust(_BAR_WIDTH, "░"),
        }


def _list_table_facts(report: Report) -> list[tuple[Column, Any]]:
    facts = get_facts(report)
    texts = {"state": facts.get("slurm_state") or facts["state"]}
    if facts["cost"] is None and facts.get("unpriced_gpu_hours"):
        texts["cost"] = "not priced"
    omitted_keys = {"runs"} if facts["runs"] == 1 else set()
    if not job.is_array_report(report):
        omitted_keys.add("memory_peak")
    # The renderer combines a column named `state` with a nonzero exit code, which has its own entry here.
    table_facts = []
    for column, value in report.facts:
        if column.key in texts:
            table_facts.append((Column(f"{column.key}_text", column.title), texts[column.key]))
        elif column.key not in omitted_keys:
            table_facts.append((column, value))
        if column.key == "state":
            table_facts.append((Column("exit_code", "Exit code"), facts.get("exit_code")))
    return table_facts


def _build_node_table(report: Report, resources: JobResources) -> Report:
    """Slurm's TRES have only the sum over all nodes, so the request of one node is unknown."""
    node_report = report.appendix[NODE_USAGE_KEY]
    amounts = []
    if cpu_count := divide_values(resources.cpus_requested, resources.node_count):
        amounts.append(f"{cpu_count:g} CPUs")
    if size_bytes := divide_values(resources.host_memory_requested, resources.node_count):
        amounts.append(_format_size(size_bytes))
    return replace(
        node_report, notes=[f"The mean request of a node is {' and '.join(amounts)}."] * bool(amounts)
    )


def _build_options_section(report: Report) -> Report:
    options, remark = suggest_options(report)
    width = max((len(option.text) for option in options), default=0)
    lines = [f"{option.text:{width}}  {option.reason}" for option in options]
    if remark:
        lines.append(remark)
    if options:
        lines += ("", f"sbatch {' '.join(option.text for option in options)}")
    return Report([], [], lines, "Next time")


def build_table_report(report: Report) -> Report:
    facts = _list_table_facts(report)
    if job.is_array_report(report):
        return Report(report.columns, report.rows, report.notes, report.title, facts, report.appendix)
    resources = get_resources(report)
    sections = {}
    if NODE_USAGE_KEY in report.appendix and resources.node_count != 1:
        sections[NODE_USAGE_KEY] = _build_node_table(report, resources)
    notes = list(report.notes)
    if resources.host_usage_source == CGROUP_SOURCE:
        notes.append("CPU time and host memory are sampled from cgroups, so they are lower bounds.")
    if resources.is_resized:
        notes.append("The job was resized, so its usage is not compared with a request.")
    if get_facts(report)["runs"] > 1:
        notes.append("Used and requested resources are those of the latest run.")
    sections["gpus"] = Report(report.columns, report.rows, notes)
    sections |= {key: section for key, section in report.appendix.items() if key != NODE_USAGE_KEY}
    if resources.elapsed is not None:
        sections["options"] = _build_options_section(report)
    return Report(
        _RESOURCE_COLUMNS, list(_iter_resource_rows(report, resources)), [], report.title, facts, sections
    )


def _iter_csv_rows(report: Report) -> Iterator[dict[str, Any]]:
    facts = get_facts(report)
    job_fields = {column.key: facts.get(column.key) for column in _CSV_JOB_COLUMNS}
    # A job without GPU records still has a row.
    for row in report.rows or [{}]:
        # Spreadsheets often do not decode CSV as UTF-8, so the sparkline's levels become digits.
        yield {**job_fields, **row, "plot": " ".join(map(_ASCII_LEVELS.__getitem__, row.get("plot", "")))}


def build_csv_report(reports: Sequence[Report]) -> Report:
    """Return the rows of all `reports` as one table, in which each row identifies its job."""
    columns = {column.key: column for report in reports for column in report.columns}
    # The job's fields come last, so that the other columns keep their positions.
    columns |= {column.key: column for column in _CSV_JOB_COLUMNS if column.key not in columns}
    table = Report(list(columns.values()), [row for report in reports for row in _iter_csv_rows(report)])
    for report in reports:
        job_id = get_facts(report)["job"]
        table.notes += [f"Job {job_id}: {note}" if len(reports) > 1 else note for note in report.notes]
        table.appendix |= {f"{job_id} {key}": section for key, section in report.appendix.items()}
    return table
