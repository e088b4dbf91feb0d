"""`otelproc resend`."""

import click

from otelproc.cli import reporting
from otelproc.cli.help_text import format_examples


@click.command(
    epilog=format_examples("otelproc resend", "otelproc resend --exporter prometheusremotewrite --discard")
)
@click.option("--exporter", metavar="ID", help="Include only the requests of the exporter with this ID.")
@click.option("--discard", is_flag=True, help="Delete the requests instead of resending them.")
@reporting.endpoint_option
@reporting.format_option
def resend(exporter: str | None, discard: bool, endpoint: str | None, output_format: str) -> None:
    """Resend the requests that a backend refused.

    Requests that the backend refuses again remain on disk.
    """
    from otelproc.reports import client

    with reporting.handle_query_errors():
        settings = client.load_client_settings()
        address = endpoint or settings.endpoint or client.DEFAULT_ENDPOINT
        parameters = {"exporter": exporter, "discard": discard or None}
        report = client.fetch_report(address, settings, "resend", parameters, "POST")
    reporting.print_report(report, output_format)
