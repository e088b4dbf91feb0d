"""Turn the rows of a report into the cells that the templates show."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from otelproc.reports import render
from otelproc.reports.model import Column, Report
from otelproc.web.pages.context import Links

_METER_KEYS = ("utilization",)


class Heading(NamedTuple):
    title: str
    classes: str
    sort_url: str | None
    sort_order: str | None
    """The value of `aria-sort`, if the table is sorted by this column."""


class Cell(NamedTuple):
    text: str
    classes: str
    url: str | None
    meter_ratio: float | None


class Table(NamedTuple):
    headings: list[Heading]
    rows: Iterator[list[Cell]]


def _get_classes(column: Column) -> str:
    return f"{'text' if column.unit == 'text' else 'number'} key-{column.key}{' minor' * column.minor}"


def _build_heading(column: Column, links: Links, sortable_keys: Collection[str], sort: str) -> Heading:
    if column.key not in sortable_keys:
        return Heading(column.title, _get_classes(column), None, None)
    sort_order = {column.key: "ascending", f"-{column.key}": "descending"}.get(sort)
    is_next_descending = sort_order == "ascending" if sort_order else column.unit != "text"
    sort_url = links.build_own_url(sort=f"{'-' * is_next_descending}{column.key}")
    return Heading(column.title, _get_classes(column), sort_url, sort_order)


def _build_cell_url(row: Mapping[str, Any], key: str, links: Links) -> str | None:
    value = row.get(key)
    if not value or links.root is None:
        return None
    match key:
        case "job":
            return links.build_url("jobs", str(value), cluster=row.get("cluster"))
        case "node":
            return links.build_url("nodes", value, cluster=row.get("cluster"))
        case "username" | "account" | "partition":
            time_range = {name: (links.query or {}).get(name) for name in ("since", "until")}
            return links.build_url("jobs", **{key: value}, **time_range)
    return None


def build_table(report: Report, links: Links, sortable_keys: Collection[str] = (), sort: str = "") -> Table:
    """Select the columns that a terminal would show at any width. Jobs, nodes and users are links."""
    report = report.load_rows()
    columns = render.list_visible_columns(report)
    classes = list(map(_get_classes, columns))
    rows = (
        [
            Cell(
                render.format_cell(row, column),
                column_classes,
                _build_cell_url(row, column.key, links),
                row.get(column.key) if column.key in _METER_KEYS else None,
            )
            for column, column_classes in zip(columns, classes, strict=True)
        ]
        for row in report.rows
    )
    return Table([_build_heading(column, links, sortable_keys, sort) for column in columns], rows)
