"""`otelproc job`."""

import os
import textwrap
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from otelproc.cli import reporting
from otelproc.cli.help_text import format_examples
from otelproc.cli.job_fetcher import JobReportFetcher
from otelproc.cli.types import DURATION_WITH_UNIT_TYPE

if TYPE_CHECKING:
    from otelproc.reports.model import Report


def _iter_json_array(reports: Sequence[Report]) -> Iterator[str]:
    from otelproc.reports.render import format_json

    yield "["
    for index, report in enumerate(reports):
        yield f"{',' if index else ''}\n{textwrap.indent(format_json(report), '  ')}"
    yield "\n]\n" if reports else "]\n"


def print_job_reports(reports: Sequence[Report], output_format: str) -> None:
    from otelproc.reports import job_layout

    if output_format == "html":
        from otelproc.web.pages.job import render_job_reports

        reporting.print_page(render_job_reports(reports))
        return
    if output_format == "csv":
        reporting.print_report(job_layout.build_csv_report(reports), output_format)
        return
    for index, report in enumerate(reports):
        if index:
            click.echo("\n")
        printed_report = job_layout.build_table_report(report) if output_format == "table" else report
        reporting.print_report(printed_report, output_format)


def _print_link(
    job_ids: Sequence[str], lifetime_seconds: float | None, output_format: str, options: dict[str, Any]
) -> None:
    """Only the service can sign a link, so `prometheus` in client.yaml does not apply."""
    from otelproc.reports.render import escape_control_characters

    if len(job_ids) != 1:
        raise click.UsageError(f"--link takes one job ID, got {len(job_ids)}")
    for key in ("prometheus", "since", "until", "limit"):
        if options[key] is not None:
            raise click.UsageError(f"--link and --{key} cannot be combined")
    if output_format not in ("table", "json"):
        raise click.UsageError(f"--link and --format {output_format} cannot be combined")
    report = reporting.query_report(
        "link", options["endpoint"], job=job_ids[0], cluster=options["cluster"], lifetime=lifetime_seconds
    )
    if output_format == "json":
        reporting.print_report(report, output_format)
        return
    facts = {column.key: value for column, value in report.facts}
    click.echo(escape_control_characters(facts["url"]))
    expiry_text = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(facts["expires"]))
    for note in (f"Anyone who has this link can see the job until {expiry_text}.", *report.notes):
        click.echo(escape_control_characters(note), err=True)


@click.command(
    epilog=format_examples(
        "otelproc job 1234",
        "otelproc job 1234_5 1240 --format csv",
        "otelproc job --format json",
        "otelproc job 1234 --format html > job.html",
        "otelproc job 1234 --link --lifetime 2h",
    )
)
@click.argument("arguments", metavar="[ID]...", nargs=-1)
@reporting.build_time_range_options("the whole history; 90d with --prometheus")
@reporting.limit_option
@reporting.source_options_with_html
@click.option(
    "--link", is_flag=True, help="Print an expiring link with which anyone can open the job's page."
)
@click.option(
    "--lifetime", type=DURATION_WITH_UNIT_TYPE, help="Let the link expire after this time.  [default: 1d]"
)
def job(
    arguments: tuple[str, ...], output_format: str, link: bool, lifetime: float | None, **options: Any
) -> None:
    """Show what a job used and requested, and the sbatch options for its next run.

    ID is a job ID such as 123, an array task such as 123_4, or the ID of a whole job array. The default is
    $SLURM_JOB_ID. With several IDs, JSON is an array of reports, and CSV is one table. For a job that
    otelproc has not recorded, such as a pending or CPU-only job, the report comes from sacct and squeue.
    """
    job_ids = [
        job_id
        for argument in arguments or [os.environ.get("SLURM_JOB_ID", "")]
        for job_id in argument.split(",")
    ]
    if not arguments and job_ids == [""]:
        raise click.UsageError("expected a job ID, because $SLURM_JOB_ID is not set")
    if link:
        _print_link(job_ids, lifetime, output_format, options)
        return
    if lifetime is not None:
        raise click.UsageError("--lifetime needs --link")
    if options["limit"] is None and output_format == "table":
        options["limit"] = reporting.DEFAULT_TABLE_LIMIT
    fetcher = JobReportFetcher(options | {"timelines": output_format == "html" or None})
    reports = []
    errors: dict[str, click.ClickException] = {}
    for job_id in job_ids:
        try:
            reports.append(fetcher.fetch_report(job_id))
        except click.UsageError:
            raise
        except click.ClickException as error:
            errors[error.message] = error
    if output_format == "json" and len(job_ids) > 1:
        click.echo("".join(_iter_json_array(reports)), nl=False)
    elif reports:
        print_job_reports(reports, output_format)
    for distinct_error in errors.values():
        distinct_error.show()
    if errors:
        raise SystemExit(1)
