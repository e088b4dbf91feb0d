"""`otelproc demo`."""

import threading
import time
from collections.abc import Awaitable, Iterable, Iterator
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from otelproc.cli import reporting, top
from otelproc.cli.errors import handle_setup_errors
from otelproc.cli.help_text import format_examples
from otelproc.cli.job import print_job_reports
from otelproc.cli.types import DURATION_TYPE

if TYPE_CHECKING:
    from otelproc.reports.model import Report

_REFRESH_INTERVAL_SECONDS = 0.5


def _iter_gpu_reports(status_address: str) -> Iterator[Report]:
    """Yield the GPU reports that have readings."""
    reports = top.poll_reports(
        lambda: reporting.query_report("gpus", status_address), _REFRESH_INTERVAL_SECONDS, None
    )
    return (report for report in reports if any(row["utilization"] is not None for row in report.rows))


def _limit_duration(reports: Iterable[Report], duration_seconds: float) -> Iterator[Report]:
    """Yield at least one of `reports`, and stop after `duration_seconds` unless that is 0."""
    deadline_seconds = time.monotonic() + (duration_seconds or float("inf"))
    for report in reports:
        yield report
        if time.monotonic() >= deadline_seconds:
            return


def _print_example_job(status_address: str) -> None:
    from otelproc.demo.workload import EXAMPLE_JOB

    runs = reporting.query_report("jobs", status_address, since="1", limit="0").iter_rows()
    job_id = next(run["job"] for run in runs if run["name"] == EXAMPLE_JOB.template.name)
    click.echo(f"\n\n$ otelproc job {job_id}")
    print_job_reports([reporting.query_report("job", status_address, job=job_id)], "table")


def _print_reports(metrics_address: str, status_address: str, duration_seconds: float) -> None:
    def set_title(report: Report) -> Report:
        # The list fills the terminal, so a line that was printed before it may not be visible.
        report.title = f"otelproc top, on a simulated cluster. Pages: http://{status_address}/"
        return report

    click.echo(f"This cluster is simulated. Its metrics are at http://{metrics_address}/metrics")
    click.echo(f"While the demo runs, its pages are at http://{status_address}/")
    reports = _limit_duration(_iter_gpu_reports(status_address), duration_seconds)
    top.render_live_reports(map(set_title, reports))
    _print_example_job(status_address)
    click.echo(
        "\nThe demo has ended, and its pages with it. "
        "To browse them, run `otelproc demo --serve`, or `make serve` in a checkout."
    )


def _serve_pages(metrics_address: str, status_address: str) -> None:
    next(_iter_gpu_reports(status_address))  # The overview is incomplete until the first scrape is processed.
    click.echo(f"This cluster is simulated. Its metrics are at http://{metrics_address}/metrics")
    click.echo(f"Until you press Ctrl-C, its pages are at http://{status_address}/")
    threading.Event().wait()


@click.command(
    epilog=format_examples("otelproc demo", "otelproc demo --duration 2m", "otelproc demo --serve")
)
@click.option(
    "--duration",
    "duration_seconds",
    type=DURATION_TYPE,
    default="15s",
    show_default=True,
    help="Show the live list for this duration. With 0, the demo runs until you press Ctrl-C.",
)
@click.option(
    "--serve",
    "should_serve",
    is_flag=True,
    help="Serve the pages until you press Ctrl-C, and print no reports.",
)
@click.pass_context
def demo(context: click.Context, duration_seconds: float, should_serve: bool) -> None:
    """Run the pipeline on a simulated cluster, which has two days of history.

    The demo prints the address of its pages, and shows a live list of GPUs and then a job report. It requires
    no Slurm, GPU or backend.
    """
    from otelproc.demo import session
    from otelproc.runtime.threads import run_in_daemon_thread

    if should_serve and context.get_parameter_source("duration_seconds") is not ParameterSource.DEFAULT:
        raise click.UsageError(
            "--duration cannot be combined with --serve, which runs until you press Ctrl-C"
        )

    def start_reports(metrics_address: str, status_address: str) -> Awaitable[None]:
        if should_serve:
            return run_in_daemon_thread(lambda: _serve_pages(metrics_address, status_address))
        return run_in_daemon_thread(lambda: _print_reports(metrics_address, status_address, duration_seconds))

    try:
        with handle_setup_errors():
            if not session.run_demo(start_reports):
                raise SystemExit(1)
    finally:
        reporting.create_console().show_cursor()
