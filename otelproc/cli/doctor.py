"""`otelproc doctor`."""

import click

from otelproc.cli import reporting
from otelproc.cli.help_text import format_examples


@click.command(
    epilog=format_examples("otelproc doctor", "otelproc doctor --endpoint gateway:9465 --format json")
)
@reporting.endpoint_option
@reporting.format_option
def doctor(endpoint: str | None, output_format: str) -> None:
    """Diagnose a running service.

    The report explains why series have no job attributes or are not delivered, and what to change. The exit
    status is 1 if there is a problem.
    """
    report = reporting.query_report("doctor", endpoint)
    reporting.print_report(report, output_format)
    if any(row["level"] == "problem" for row in report.rows):
        raise SystemExit(1)
