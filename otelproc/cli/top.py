"""`otelproc top`."""

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from otelproc.accounting.query_keys import SortKey, parse_sort_keys
from otelproc.cli import reporting
from otelproc.cli.help_text import format_examples
from otelproc.cli.types import DURATION_TYPE

if TYPE_CHECKING:
    from otelproc.reports.model import Column, Report

_MIN_INTERVAL_SECONDS = 0.1
_RESERVED_LINE_COUNT = 7
"""Terminal lines that are reserved for the title, facts, headings and truncation note."""


def _select_columns(report: Report, fields: str | None) -> list[Column]:
    """Return the columns with the comma-separated keys in `fields`, or all columns if there are none."""
    from msgspec.structs import replace

    if not fields:
        return report.columns
    keys = fields.split(",")
    columns_by_key = {column.key: column for column in report.columns}
    for key in keys:
        if key not in columns_by_key:
            raise click.BadParameter(
                f"{key!r} is not one of {', '.join(columns_by_key)}", param_hint="--fields"
            )
    return [replace(columns_by_key[key], minor=False, hidden=False) for key in keys]


def _parse_sort_keys(context: click.Context, option: click.Parameter, sort: str | None) -> list[SortKey]:
    if sort is None:
        return []
    from otelproc.reports.gpus import COLUMNS

    try:
        return parse_sort_keys(sort, [column.key for column in COLUMNS])
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _supports_interaction() -> bool:
    """Return True if keys can be read and the terminal has cursor addressing. Python may lack curses."""
    try:
        import curses
    except ImportError:
        return False
    try:
        curses.setupterm()
    except curses.error:
        return False
    return os.isatty(0) and bool(curses.tigetstr("cup"))


def poll_reports(
    fetch_report: Callable[[], Report], interval_seconds: float, count: int | None
) -> Iterator[Report]:
    """Yield `count` reports, or an unlimited number if it is None, `interval_seconds` apart."""
    for iteration in range(count) if count else itertools.count():
        if iteration:
            time.sleep(interval_seconds)
        yield fetch_report()


def render_live_reports(reports: Iterable[Report]) -> None:
    """Draw each report over the previous one, truncated to the height of the terminal."""
    from rich.live import Live

    from otelproc.reports import render

    console = reporting.create_console()
    with Live(console=console, auto_refresh=False) as live:
        for report in reports:
            max_row_count = max(1, console.height - _RESERVED_LINE_COUNT - len(report.notes))
            omitted_count = len(report.rows) - max_row_count
            if console.is_terminal and omitted_count > 0:
                report.notes.append(
                    f"{omitted_count:,} more GPUs do not fit. Add a filter, or use `otelproc gpus`."
                )
                report.rows = report.rows[:max_row_count]
            live.update(render.build_table(report, console.width), refresh=True)


@click.command(
    epilog=format_examples(
        "otelproc top --user alice",
        "otelproc top --sort -power --partition batch",
        "otelproc top --fields node,gpu,job_id,utilization --count 1",
    )
)
@click.option(
    "--fields", metavar="KEYS", help="Show only these columns, named by their JSON keys (comma-separated)."
)
@click.option(
    "--sort",
    "sort_keys",
    metavar="KEYS",
    callback=_parse_sort_keys,
    help="Sort by these columns, named by their JSON keys (comma-separated). "
    "A leading - reverses the order.  [default: node,gpu]",
)
@click.option(
    "--interval",
    "-d",
    "interval_seconds",
    type=DURATION_TYPE,
    default="5s",
    show_default=True,
    help="Wait this long between updates.",
)
@click.option(
    "--count",
    "-n",
    type=click.IntRange(1),
    help="Exit after this many updates.  [default: unlimited in a terminal, otherwise 1]",
)
@reporting.filter_options
@reporting.source_options
def top(
    fields: str | None,
    sort_keys: list[SortKey],
    interval_seconds: float,
    count: int | None,
    output_format: str,
    **query: Any,
) -> None:
    """Show a live list of GPUs with their jobs and utilization.

    In a terminal, and without --count, the list is interactive. Up, Down, Page Up, Page Down, Home and End
    scroll. Left and Right select the sort column, r reverses the order, and q quits.
    """
    from otelproc.reports.sorting import sort_rows

    def fetch_report() -> Report:
        report = reporting.query_report("gpus", **query)
        report.columns = _select_columns(report, fields)
        return report

    def fetch_sorted_report() -> Report:
        report = fetch_report()
        report.rows = sort_rows(report.rows, sort_keys)
        if fields:
            report.rows = [
                {column.key: row.get(column.key) for column in report.columns} for row in report.rows
            ]
        return report

    interval_seconds = max(interval_seconds, _MIN_INTERVAL_SECONDS)
    is_terminal = sys.stdout.isatty()
    if count is None and not is_terminal:
        count = 1
    reports = poll_reports(fetch_sorted_report, interval_seconds, count)
    with suppress(KeyboardInterrupt):
        if output_format != "table" or not is_terminal:
            for report in reports:
                reporting.print_report(report, output_format)
        elif count is None and _supports_interaction():
            from otelproc.cli.top_screen import run_screen

            run_screen(fetch_report, interval_seconds, sort_keys)
        else:
            render_live_reports(reports)
