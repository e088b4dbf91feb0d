"""Options and functions that the report commands share: data sources, filters and output formats."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from otelproc.cli.types import TIMESTAMP_TYPE

if TYPE_CHECKING:
    from rich.console import Console

    from otelproc.reports.client import ClientSettings
    from otelproc.reports.model import Report

type Decorator = Callable[[Any], Any]

DEFAULT_TABLE_LIMIT = 50
_MIN_REDIRECTED_WIDTH = 200
"""Minimum table width, in characters, if the output is not a terminal."""


def _combine_options(*options: Decorator) -> Decorator:
    def apply_options(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


def _build_format_option(*formats: str) -> Decorator:
    return click.option(
        "--format",
        "output_format",
        type=click.Choice(formats),
        default="table",
        show_default=True,
        help="Print the report in this format.",
    )


def join_repeated_values(
    context: click.Context, option: click.Parameter, values: Sequence[str]
) -> str | None:
    """Combine the lists of a repeated option, of which click would otherwise ignore all but the last."""
    if "" in values:
        raise click.BadParameter("must not be empty")
    return ",".join(values) or None


endpoint_option = click.option(
    "--endpoint",
    metavar="ADDRESS",
    help="Query the otelproc service whose status server is at this address.  [default: localhost:9465]",
)
format_option = _build_format_option("table", "json", "csv")
_reader_options = _combine_options(
    endpoint_option,
    click.option(
        "--prometheus",
        metavar="URL",
        help="Build the report from the Prometheus server at this URL instead of querying otelproc.",
    ),
    click.option("--cluster", metavar="NAME", help="Include only this cluster."),
)
source_options = _combine_options(_reader_options, format_option)
source_options_with_html = _combine_options(
    _reader_options, _build_format_option("table", "json", "csv", "html")
)
filter_options = _combine_options(
    click.option(
        "--user", "-u", "username", metavar="NAMES", help="Include only these users (comma-separated)."
    ),
    click.option("--account", "-A", metavar="NAMES", help="Include only these accounts (comma-separated)."),
    click.option(
        "--partition", "-p", metavar="NAMES", help="Include only these partitions (comma-separated)."
    ),
    click.option("--nodes", "-w", metavar="HOSTLIST", help="Include only the nodes in this Slurm hostlist."),
)
qos_option = click.option(
    "--qos",
    metavar="NAMES",
    multiple=True,
    callback=join_repeated_values,
    help="Include only the jobs with these QOS (comma-separated).",
)
config_option = click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    help="Read the health processor's settings from this file.  [default: /etc/otelproc/config.yaml]",
)
limit_option = click.option(
    "--limit",
    type=click.IntRange(0, 10**9),
    help=f"List at most this many runs, or all runs if it is 0.  [default: {DEFAULT_TABLE_LIMIT} in a table]",
)


def build_time_range_options(default_since: str) -> Decorator:
    return _combine_options(
        click.option(
            "--since",
            type=TIMESTAMP_TYPE,
            help="Start the time range at this local time, date, or age such as 7d.  "
            f"[default: {default_since}]",
        ),
        click.option(
            "--until",
            type=TIMESTAMP_TYPE,
            help="End the time range at this local time, date or age. A date means 00:00 on that day.  "
            "[default: now]",
        ),
    )


@contextmanager
def handle_query_errors() -> Iterator[None]:
    from otelproc.reports.model import QueryError
    from otelproc.reports.render import escape_control_characters

    try:
        yield
    except QueryError as error:
        raise click.ClickException(escape_control_characters(str(error))) from None


def _fetch_prometheus_report(
    url: str, settings: ClientSettings, name: str, parameters: Mapping[str, Any]
) -> Report:
    from otelproc.reports import catalog
    from otelproc.reports.model import Caller, QueryError
    from otelproc.reports.prometheus import gpus, runs
    from otelproc.reports.prometheus.client import PrometheusClient
    from otelproc.reports.runs import parse_report_query

    prometheus = PrometheusClient(url, settings)
    query = parse_report_query(parameters, Caller(None))
    if query.slurm_states:
        raise QueryError(
            f"Prometheus does not have Slurm's job states, got --state {query.state}; "
            "use --state running or --state ended, or query otelproc with --endpoint"
        )
    now_seconds = round(time.time(), 3)
    if name == "gpus":
        return gpus.fetch_gpu_report(prometheus, query, now_seconds)
    repository = runs.fetch_runs(prometheus, query, now_seconds, is_clipped=name == "usage")
    return catalog.USAGE_REPORTS[name](repository)


def query_report(name: str, endpoint: str | None = None, **query: Any) -> Report:
    """Fetch the report `name` from the service or from Prometheus. Options take precedence over client.yaml.

    A command whose report can be built from Prometheus passes the key `prometheus`, even if it is None.
    """
    from otelproc.reports import client

    with handle_query_errors():
        settings = client.load_client_settings()
        supports_prometheus = "prometheus" in query
        prometheus_url = query.pop("prometheus", None)
        if prometheus_url and endpoint:
            raise click.UsageError("--endpoint and --prometheus cannot be combined")
        if supports_prometheus and not endpoint:
            prometheus_url = prometheus_url or settings.prometheus
        parameters = {key: value for key, value in query.items() if value is not None}
        if prometheus_url:
            return _fetch_prometheus_report(prometheus_url, settings, name, parameters)
        address = endpoint or settings.endpoint or client.DEFAULT_ENDPOINT
        return client.fetch_report(address, settings, name, parameters)


def require_field(report: Report, key: str, options: Mapping[str, object]) -> None:
    """Fail if one of `options` is set and `report` lacks the field `key`, which was added along with them.

    A service ignores the parameters that it does not know, so its report would have unselected runs.
    """
    keys = {column.key for column in report.columns} | {column.key for column, _ in report.facts}
    for name, value in options.items():
        if value and key not in keys:
            raise click.ClickException(f"the otelproc service is too old for {name}; upgrade and restart it")


def create_console() -> Console:
    from rich.console import Console

    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, _MIN_REDIRECTED_WIDTH)
    return console


def print_page(page: str) -> None:
    """The page declares UTF-8, so the locale's encoding must not apply."""
    click.echo(page.encode())


def print_report(report: Report, output_format: str) -> None:
    """Print `report`. With CSV, notes and the appendix go to stderr, so that stdout is a single table."""
    from otelproc.reports import render

    if output_format == "json":
        for chunk in chain(render.iter_json(report), "\n"):
            click.echo(chunk, nl=False)
    elif output_format == "csv":
        for chunk in render.iter_csv(report):
            click.echo(chunk, nl=False)
        for note in report.notes:
            click.echo(render.escape_control_characters(note), err=True)
        for appendix_report in report.appendix.values():
            click.echo("".join(render.iter_csv(appendix_report)), nl=False, err=True)
    else:
        console = create_console()
        console.print(render.build_table(report, console.width))
