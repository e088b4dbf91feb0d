"""`otelproc usage`."""

import math
import time
from typing import TYPE_CHECKING, Any

import click

from otelproc.accounting import months, query_keys
from otelproc.cli import reporting
from otelproc.cli.help_text import format_examples
from otelproc.cli.types import KeyListType
from otelproc.reports import time_ranges

if TYPE_CHECKING:
    from otelproc.reports.model import Report

DIFFERENCES_EXIT_STATUS = 3
_MAX_MONTH_COUNT = 360
"""The starts of the months must fit in the request line, which the status server limits to 8 KiB."""


def _format_month_starts(since_seconds: float, until_seconds: float) -> str:
    month_starts = months.list_month_starts(since_seconds, until_seconds)
    if len(month_starts) - 1 > _MAX_MONTH_COUNT:
        raise click.UsageError(
            f"--by month allows at most {_MAX_MONTH_COUNT} months, got {len(month_starts) - 1}; "
            "use a later --since"
        )
    return ",".join(map(str, month_starts))


def _fetch_reconciled_report(parameters: dict[str, Any]) -> Report:
    import asyncio

    from otelproc.reports import reconcile
    from otelproc.reports.model import Caller
    from otelproc.reports.runs import parse_report_query
    from otelproc.slurm.clients import sacct
    from otelproc.slurm.model import JobSourceError

    now_seconds = time.time()
    per_run_report = reporting.query_report("usage", **parameters | {"by": "run"}).load_rows()
    reporting.require_field(per_run_report, "gaps", {"--reconcile": True})
    # The service reports which user the caller is restricted to. The same filter applies to sacct's records.
    facts = {column.key: value for column, value in per_run_report.facts}
    caller = Caller(facts["only"], tuple(facts["only_accounts"]))
    with reporting.handle_query_errors():
        query = parse_report_query({key: value for key, value in parameters.items() if value}, caller)
    clusters = {query.cluster} if query.cluster else {row["cluster"] for row in per_run_report.rows} - {""}
    until_seconds = min(query.until, now_seconds)
    try:
        allocations = asyncio.run(sacct.fetch_cluster_allocations(query.since, until_seconds, clusters))
    except JobSourceError as error:
        raise click.ClickException(f"--reconcile requires slurmdbd: {error}") from None
    return reconcile.build_reconciled_report(query, per_run_report, allocations, now_seconds)


@click.command(
    epilog=format_examples(
        "otelproc usage --by account,user",
        "otelproc usage --by account --since 2027-01 --until 2027-02 --format csv",
        "otelproc usage --by month,gpu_type --since 2027-01 --account speech",
        "otelproc usage --reconcile",
    )
)
@click.option(
    "--by",
    type=KeyListType(query_keys.parse_group_fields, query_keys.GROUP_BY_FIELDS),
    default="user",
    show_default=True,
    help=f"Group the rows by these keys (comma-separated): {', '.join(query_keys.GROUP_BY_FIELDS)}.",
)
@click.option(
    "--reconcile",
    is_flag=True,
    help="List the differences from sacct, and include the runs that otelproc did not record. "
    f"The exit status is {DIFFERENCES_EXIT_STATUS} if there is a difference.",
)
@reporting.filter_options
@reporting.qos_option
@reporting.build_time_range_options("the start of the month")
@reporting.source_options_with_html
def usage(reconcile: bool, output_format: str, **query: Any) -> None:
    """Report total GPU-hours, energy and cost.

    Only the part of each run that lies between --since and --until is counted.
    """
    if query["since"] is None:
        query["since"] = time_ranges.get_usage_since(query["until"])
    if query["until"] is None and output_format in ("csv", "html"):
        query["until"] = time_ranges.get_file_until(query["since"])
    if "month" in query_keys.parse_group_fields(query["by"]):
        if reconcile:
            raise click.UsageError("--reconcile cannot be combined with --by month; use --since and --until")
        query["month_starts"] = _format_month_starts(query["since"], query["until"] or math.inf)
    report = _fetch_reconciled_report(query) if reconcile else reporting.query_report("usage", **query)
    reporting.require_field(report, "is_complete", {"--qos": query["qos"]})
    if output_format == "html":
        from otelproc.web.pages.usage import render_usage_report

        reporting.print_page(render_usage_report(report, query))
    else:
        reporting.print_report(report, output_format)
    if reconcile and report.appendix["differences"].rows:
        raise SystemExit(DIFFERENCES_EXIT_STATUS)
