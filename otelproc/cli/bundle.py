"""`otelproc bundle`."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from otelproc.cli import reporting
from otelproc.cli.errors import handle_setup_errors
from otelproc.cli.help_text import format_examples

_DAY_SECONDS = 86400


@click.command(
    epilog=format_examples(
        "otelproc bundle", "otelproc bundle --prometheus http://prometheus:9090 -o gpu01.tar.gz"
    )
)
@reporting.config_option
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    help="The archive to create.  [default: otelproc-NODE-TIME.tar.gz]",
)
@reporting.endpoint_option
@click.option(
    "--prometheus", metavar="URL", help="Include the node's last hour of samples from this Prometheus."
)
def bundle(
    config_path: Path | None, output: Path | None, endpoint: str | None, prometheus: str | None
) -> None:
    """Write this node's readings, jobs, findings and redacted config to an archive for support."""
    from otelproc.diagnostics.bundle import write_bundle
    from otelproc.diagnostics.config import load_diagnostics_config
    from otelproc.reports import client, render
    from otelproc.reports.prometheus.client import PrometheusClient, build_selector
    from otelproc.runtime import logs
    from otelproc.slurm.local_host import get_local_node_name

    logs.configure_logging("error", "console")
    with handle_setup_errors(), reporting.handle_query_errors():
        config = load_diagnostics_config(config_path)
        client_settings = client.load_client_settings()
        now_seconds = time.time()
        node = config.slurm.node or get_local_node_name()

        def fetch_report_json(report_name: str, since_seconds: float = 0) -> str:
            address = endpoint or client_settings.endpoint or client.DEFAULT_ENDPOINT
            query = {"nodes": node, "since": since_seconds}
            return render.format_json(client.fetch_report(address, client_settings, report_name, query))

        def fetch_last_hour_json(url: str) -> str:
            query = build_selector("", [("slurm_node", [node])]) + "[1h]"
            return json.dumps(PrometheusClient(url, client_settings).fetch_result("query", {"query": query}))

        collectors: dict[str, Callable[[], str]] = {
            "gpus.json": partial(fetch_report_json, "gpus"),
            "check.json": partial(fetch_report_json, "check"),
            "doctor.json": partial(fetch_report_json, "doctor"),
            "jobs.json": partial(fetch_report_json, "jobs", now_seconds - _DAY_SECONDS),
            "findings.json": partial(fetch_report_json, "check", now_seconds - 7 * _DAY_SECONDS),
        }
        if prometheus_url := prometheus or client_settings.prometheus:
            collectors["last-hour.json"] = partial(fetch_last_hour_json, prometheus_url)
        archive_path = output or Path(f"otelproc-{node}-{time.strftime('%Y%m%d-%H%M%S')}.tar.gz")
        for error in write_bundle(archive_path, config, collectors):
            click.echo(f"Cannot collect {render.escape_control_characters(error)}", err=True)
    click.echo(archive_path)
