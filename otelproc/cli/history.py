"""`otelproc import` and `otelproc reprice`, which change the job history of a running service."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from otelproc.cli import reporting
from otelproc.cli.help_text import format_examples
from otelproc.cli.types import TIMESTAMP_TYPE

_cluster_option = click.option(
    "--cluster", metavar="NAME", default="", help="Select this cluster, if the service has several."
)


@contextmanager
def _show_progress(description: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the completed fraction. The bar is shown only on a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, disable=not console.is_terminal) as progress:
        task_id = progress.add_task(description, total=1)
        yield lambda fraction: progress.update(task_id, completed=fraction)


def _check_range(since_seconds: float, until_seconds: float) -> None:
    if since_seconds >= until_seconds:
        raise click.BadParameter(
            "must be in the past, and before --until if that is given", param_hint="--since"
        )


@click.command(
    "import",
    epilog=format_examples(
        "otelproc import --since 365d", "otelproc import --since 2026-07 --prometheus http://prometheus:9090"
    ),
)
@click.option(
    "--since",
    "since_seconds",
    type=TIMESTAMP_TYPE,
    required=True,
    help="Import the runs that ended after this local time, date, or age such as 365d.",
)
@click.option(
    "--prometheus",
    "prometheus_url",
    metavar="URL",
    help="Also read utilization and energy from the GPU exporters' series in this Prometheus server.",
)
@reporting.endpoint_option
@_cluster_option
def import_history(
    since_seconds: float, prometheus_url: str | None, endpoint: str | None, cluster: str
) -> None:
    """Add the runs from before the install to the job history, from sacct.

    An interrupted import continues where it stopped, and a repeated one counts nothing twice.
    """
    import asyncio

    from otelproc.reports.history_commands import CommandClient, import_runs

    _check_range(since_seconds, time.time())
    with reporting.handle_query_errors(), _show_progress("Importing") as set_progress:
        client = CommandClient(endpoint, cluster)
        counts, unmeasured_counts = asyncio.run(
            import_runs(client, since_seconds, prometheus_url, set_progress)
        )
    click.echo(f"Read {counts['read']:,} GPU allocations from sacct, and added {counts['new']:,} runs.")
    if prometheus_url:
        click.echo(f"Prometheus has readings for {counts['measured']:,} of those allocations.")
    for reason, run_count in unmeasured_counts:
        click.echo(f"No readings for {run_count:,}: {reason}.")


@click.command(
    epilog=format_examples(
        "otelproc reprice --since 2026-12 --until 2027-01 --dry-run", "otelproc reprice --since 30d"
    )
)
@click.option(
    "--since",
    "since_seconds",
    type=TIMESTAMP_TYPE,
    required=True,
    help="Price the runs that ended after this local time, date, or age such as 7d.",
)
@click.option(
    "--until",
    "until_seconds",
    type=TIMESTAMP_TYPE,
    help="Price only the runs that started before this local time, date or age.  [default: now]",
)
@click.option("--dry-run", "is_dry_run", is_flag=True, help="Show the result, and change nothing.")
@reporting.endpoint_option
@_cluster_option
def reprice(
    since_seconds: float, until_seconds: float | None, is_dry_run: bool, endpoint: str | None, cluster: str
) -> None:
    """Apply the service's current prices to the runs of a period.

    Each run that overlaps the period gets the prices that the configuration gives for its start.
    """
    from otelproc.reports.history_commands import CommandClient, reprice_runs

    until_seconds = until_seconds or time.time()
    _check_range(since_seconds, until_seconds)
    with reporting.handle_query_errors(), _show_progress("Pricing") as set_progress:
        totals = reprice_runs(
            CommandClient(endpoint, cluster), since_seconds, until_seconds, is_dry_run, set_progress
        )
    verb = "would change" if is_dry_run else "changed"
    click.echo(
        f"The prices {verb} {totals['changed_count']:,.0f} of {totals['run_count']:,.0f} finished runs, "
        f"and their priced cost from {totals['old_cost']:,.2f} to {totals['new_cost']:,.2f}."
    )
    if totals["unpriced_seconds"]:
        click.echo(
            f"{totals['unpriced_seconds'] / 3600:,.2f} GPU-hours have no price, and are not in that cost."
        )
