"""`otelproc jobs`."""

from typing import TYPE_CHECKING, Any

import click

from otelproc.accounting import query_keys
from otelproc.cli import reporting
from otelproc.cli.help_text import format_examples
from otelproc.cli.types import DURATION_WITH_UNIT_TYPE, KeyListType
from otelproc.reports import time_ranges
from otelproc.slurm.state_codes import STATE_CODES

if TYPE_CHECKING:
    from otelproc.reports.model import Report

_DEFAULT_IDLE_SECONDS = 900


def _reject_empty_filters(context: click.Context) -> None:
    """An unset shell variable, as in `--user "$USER_NAME"`, must not select every job for scancel."""
    for option in context.command.params:
        if context.params.get(option.name or "") == "":
            raise click.BadParameter("must not be empty with --ids", context, option)


def _print_job_ids(report: Report) -> None:
    from otelproc.reports.render import escape_control_characters

    if len({row["cluster"] for row in report.iter_rows()}) > 1:
        raise click.ClickException("the jobs are on several clusters; select one with --cluster")
    # The field `job` is ARRAY_TASK for an array task. With the array's own ID, scancel cancels every task.
    for job_id in dict.fromkeys(row["job"] for row in report.iter_rows()):
        click.echo(escape_control_characters(job_id))
    if "omitted" in report.appendix:
        for row in report.appendix["omitted"].rows:
            click.echo(escape_control_characters(f"Omitted job {row['job']}: {row['reason']}"), err=True)


@click.command(
    epilog=format_examples(
        "otelproc jobs --user alice --since 7d",
        "otelproc jobs --state FAILED,TIMEOUT,OOM --since 2027-01",
        "otelproc jobs --sort -idle_gpu_hours --limit 10",
        "otelproc jobs --qos high --format csv > jobs.csv",
        "otelproc jobs --idle-for 30m",
    )
)
@click.option("--idle", is_flag=True, help="List only running jobs whose GPUs are all observed to be idle.")
@click.option(
    "--idle-for",
    "idle_seconds",
    type=DURATION_WITH_UNIT_TYPE,
    help="List only jobs that have been idle for at least this long. This implies --idle.  [default: 15m]",
)
@click.option(
    "--ids", "ids_only", is_flag=True, help="Print only the job IDs. To cancel idle jobs, use `enforce`."
)
@click.option(
    "--sort",
    type=KeyListType(query_keys.parse_sort_keys, query_keys.RUN_SORT_EXPRESSIONS),
    help="Sort by these fields (comma-separated), and then apply --limit. A leading - reverses the order. "
    f"The fields are {', '.join(query_keys.RUN_SORT_EXPRESSIONS)}.  [default: the latest runs, by start]",
)
@click.option(
    "--state",
    metavar="STATES",
    type=KeyListType(query_keys.parse_states, (*query_keys.RUN_STATES, *STATE_CODES)),
    multiple=True,
    callback=reporting.join_repeated_values,
    help="Include only the runs in these states (comma-separated): Slurm's names or abbreviations, such as "
    "FAILED or OOM, `running` for all runs that have not ended, or `ended`.",
)
@reporting.filter_options
@reporting.qos_option
@reporting.build_time_range_options("24h")
@reporting.limit_option
@reporting.source_options_with_html
def jobs(idle: bool, idle_seconds: float | None, ids_only: bool, output_format: str, **query: Any) -> None:
    """List job runs with their GPU time, utilization and energy."""
    if idle_seconds is not None and idle_seconds < 1:
        raise click.BadParameter(f"must be at least 1s, got {idle_seconds:g}s", param_hint="--idle-for")
    if ids_only:
        _reject_empty_filters(click.get_current_context())
    if idle and idle_seconds is None:
        idle_seconds = _DEFAULT_IDLE_SECONDS
    query["idle_for"] = idle_seconds
    query["for_action"] = ids_only or None
    if query["since"] is None:
        query["since"] = time_ranges.get_jobs_since(query["until"])
    if query["limit"] is None and output_format == "table" and not (ids_only or idle_seconds):
        query["limit"] = reporting.DEFAULT_TABLE_LIMIT
    report = reporting.query_report("jobs", **query)
    reporting.require_field(
        report, "slurm_state", {f"--{key}": query[key] for key in ("state", "qos", "sort")}
    )
    if ids_only:
        _print_job_ids(report)
    elif output_format == "html":
        from otelproc.web.pages.jobs import render_jobs_report

        reporting.print_page(render_jobs_report(report, query))
    else:
        reporting.print_report(report, output_format)
