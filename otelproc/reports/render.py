"""Render a report as a table, JSON or CSV.

Job names and other values come from users, so every format escapes them: they must never be interpreted
as terminal control sequences, markup or spreadsheet formulas.
"""

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import batched, chain
from typing import TYPE_CHECKING, Any

from otelproc.reports.model import Column, Report
from otelproc.slurm.state_codes import STATE_CODES

if TYPE_CHECKING:
    from rich.console import Group, RenderableType
    from rich.table import Table

_COLUMN_PADDING = 2
_MAX_COLUMN_WIDTH = 24
_MIN_FACT_WIDTH = 26
_MAX_FACTS_PER_LINE = 5
_ROWS_PER_CHUNK = 1000
_WRAPPED_COLUMN_KEYS = ("finding", "difference")
_ABBREVIATED_TITLES_BY_KEY = {"utilization": "Util", "coverage": "Cov"}
_FORMATS_BY_UNIT = {
    "ratio": "{:.0%}",
    "watts": "{:.0f} W",
    "celsius": "{:.0f}°C",
    "number": "{:,.12g}",
    "money": "{:,.2f}",
}
_DEFAULT_CSV_DECIMALS = 6
"""Enough for costs and GPU-hours, so that a sum of many rows is still right to the cent."""
_CSV_DECIMALS_BY_UNIT = {"ratio": 4, "watts": 2, "celsius": 2, "seconds": 3, "hertz": 0}
_EXACT_CSV_UNITS = ("time", "bytes")
_FORMULA_START_PATTERN = re.compile(r"""(^|;)(?=[\s"]*[=+\-@])""")
"""A spreadsheet evaluates a cell that starts like a formula. In many locales a semicolon starts a cell."""


def escape_control_characters(text: str) -> str:
    """Replace each unprintable character in `text` with its Python escape sequence."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_duration(duration_seconds: float) -> str:
    total_minutes, seconds = divmod(round(duration_seconds), 60)
    total_hours, minutes = divmod(total_minutes, 60)
    days, hours = divmod(total_hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s"


def _format_decimal(value: float) -> str:
    if abs(value) < 0.1:
        return f"{value:,.3f}"
    if abs(value) < 100:
        return f"{value:,.2f}"
    return f"{value:,.0f}"


def format_value(value: Any, column: Column) -> str:
    if value is None:
        return "" if column.unit == "text" else "-"
    match column.unit:
        case "text":
            return escape_control_characters(str(value))
        case "time":
            return datetime.fromtimestamp(value).strftime("%Y-%m-%d %H:%M")
        case "seconds":
            return format_duration(value)
        case "hours" | "kwh":
            return _format_decimal(value)
        case "hertz":
            return f"{value / 1e6:.0f} MHz"
        case "bytes":
            return f"{value / 2**30:.1f} GiB"
        case unit:
            return _FORMATS_BY_UNIT[unit].format(value)


def format_state(row: Mapping[str, Any], is_abbreviated: bool = False) -> str:
    """Return Slurm's state and a nonzero exit code of a run or, if they are unknown, its field `state`."""
    state = row.get("slurm_state") or row.get("state") or ""
    if is_abbreviated:
        state = STATE_CODES.get(state, state)
    exit_code = row.get("exit_code") or ""
    return escape_control_characters(f"{state} {exit_code}" if exit_code.strip("0:") else state)


def format_cell(row: Mapping[str, Any], column: Column, is_compact: bool = False) -> str:
    """Format a value for a table, with the other fields of `row` that qualify it."""
    value = row.get(column.key)
    text = format_value(value, column)
    if column.key == "state":
        return format_state(row, is_compact)
    if value is None:
        return "unknown" if column.key == "end" and row.get("is_end_unknown") else text
    if column.key == "elapsed" and row.get("is_end_unknown"):
        return f">{text}"
    if column.unit == "money" and row.get("currency"):
        return f"{text} {escape_control_characters(row['currency'])}"
    return text


def has_values(report: Report, column: Column) -> bool:
    values = [row.get(column.key) for row in report.rows]
    return any(values) or (column.unit == "money" and 0 in values)


def list_visible_columns(report: Report) -> list[Column]:
    return [
        column
        for column in report.columns
        if not column.hidden and (not column.optional or has_values(report, column))
    ]


def list_visible_facts(report: Report) -> list[tuple[str, str]]:
    """Return the title and the formatted value of each fact that is neither hidden nor unknown."""
    values = {column.key: value for column, value in report.facts}
    return [
        (column.title, text)
        for column, value in report.facts
        if not column.hidden and (text := format_cell(values | {column.key: value}, column))
        if value is not None or text != format_value(None, column)
    ]


def _select_columns(report: Report, width: int) -> tuple[list[tuple[Column, str]], bool]:
    """Return the columns and headings of a table that is `width` characters wide, and whether it is compact.

    Minor columns are dropped, from the right, until the table fits. Headings are abbreviated only if the
    table would be too wide even without any minor column. A compact table also abbreviates the states.
    """
    columns = list_visible_columns(report)
    major_columns = [column for column in columns if not column.minor]
    titles = {column.key: column.title for column in columns}

    def measure_values(is_compact: bool) -> dict[str, int]:
        return {
            column.key: max((len(format_cell(row, column, is_compact)) for row in report.rows), default=0)
            for column in columns
        }

    def is_too_wide(table_columns: Sequence[Column]) -> bool:
        content_width = sum(
            min(_MAX_COLUMN_WIDTH, max(len(titles[column.key]), value_widths[column.key]))
            for column in table_columns
        )
        return content_width + _COLUMN_PADDING * (len(table_columns) - 1) > width

    value_widths = measure_values(False)
    if is_too_wide(major_columns):
        titles |= _ABBREVIATED_TITLES_BY_KEY
    if is_compact := is_too_wide(major_columns):
        titles["idle_gpu_hours"] = "Idle"
        value_widths = measure_values(True)
    for column in columns[::-1]:
        if column.minor and is_too_wide(columns):
            columns.remove(column)
    return [(column, titles[column.key]) for column in columns], is_compact


def _count_facts_per_line(facts: Sequence[tuple[str, str]], width: int) -> int:
    """Return how many pairs of a title and a value fit in `width`. A very long value is wrapped instead."""
    for fact_count in range(min(_MAX_FACTS_PER_LINE, width // _MIN_FACT_WIDTH), 1, -1):
        line_width = -_COLUMN_PADDING
        for index in range(min(fact_count, len(facts))):
            aligned_facts = facts[index::fact_count]
            title_width = max(len(title) for title, _ in aligned_facts)
            value_width = min(_MAX_COLUMN_WIDTH, max(len(value) for _, value in aligned_facts))
            line_width += title_width + value_width + 2 * _COLUMN_PADDING
        if line_width <= width:
            return fact_count
    return 1


def build_facts_grid(report: Report, width: int) -> Table:
    from rich.table import Table
    from rich.text import Text

    facts = list_visible_facts(report)
    grid = Table.grid(padding=(0, _COLUMN_PADDING))
    for line_facts in batched(facts, _count_facts_per_line(facts, width), strict=False):
        cells: list[Text] = []
        for title, value in line_facts:
            cells += (Text(title, style="dim"), Text(value))
        grid.add_row(*cells)
    return grid


def build_rows_table(report: Report, width: int, wrapped_keys: Sequence[str] = _WRAPPED_COLUMN_KEYS) -> Table:
    """Lay out the rows. Only the columns in `wrapped_keys` can take more than one line."""
    from rich.table import Table
    from rich.text import Text

    columns, is_compact = _select_columns(report, width)
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, _COLUMN_PADDING), header_style="bold")
    for column, title in columns:
        is_wrapped = column.key in wrapped_keys
        table.add_column(
            title,
            justify="left" if column.unit == "text" else "right",
            no_wrap=not is_wrapped,
            overflow="fold" if is_wrapped else "ellipsis",
            max_width=None if is_wrapped else _MAX_COLUMN_WIDTH,
        )
    for row in report.rows:
        cells = (
            Text(format_cell(row, column, is_compact), no_wrap=column.key not in wrapped_keys)
            for column, _ in columns
        )
        table.add_row(*cells)
    return table


def build_table(report: Report, width: int) -> Group:
    """Lay out the title, facts, rows, notes and appendix for a terminal that is `width` characters wide."""
    from rich.console import Group
    from rich.text import Text

    report = report.load_rows()
    sections: list[RenderableType] = []
    if report.title:
        sections.append(Text(escape_control_characters(report.title), style="bold"))
    if report.facts:
        sections += (build_facts_grid(report, width), Text())
    if report.rows:
        sections.append(build_rows_table(report, width))
        if report.notes:
            sections.append(Text())
    sections += (Text(escape_control_characters(note)) for note in report.notes)
    for appendix_report in report.appendix.values():
        sections += (Text(), build_table(appendix_report, width))
    return Group(*sections)


def _replace_non_finite(value: Any) -> Any:
    """Return None for NaN and infinity, which JSON cannot represent."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def iter_json(report: Report) -> Iterator[str]:
    """Yield the report as JSON in chunks, so that a long report is never in memory all at once."""
    facts = {column.key: _replace_non_finite(value) for column, value in report.facts}
    appendix = {key: appendix_report.rows for key, appendix_report in report.appendix.items()}
    envelope = json.dumps({**facts, "rows": [], **appendix, "notes": report.notes}, indent=2)
    prefix, _, suffix = envelope.partition('\n  "rows": []')
    yield f'{prefix}\n  "rows": ['
    separator = ""
    for rows in batched(report.iter_rows(), _ROWS_PER_CHUNK, strict=False):
        finite_rows = [{key: _replace_non_finite(value) for key, value in row.items()} for row in rows]
        elements = json.dumps(finite_rows, indent=2).removeprefix("[").removesuffix("\n]")
        yield separator + elements.replace("\n", "\n  ")
        separator = ","
    yield f"\n  ]{suffix}" if separator else f"]{suffix}"


def format_json(report: Report) -> str:
    return "".join(iter_json(report))


def _format_csv_number(value: float, unit: str) -> str:
    """Round `value` as `unit` allows. The result has no exponent, which some spreadsheets read as text."""
    if not math.isfinite(value):
        return ""
    if unit in _EXACT_CSV_UNITS:
        text = format(Decimal(repr(value)), "f")
    else:
        text = f"{value:z.{_CSV_DECIMALS_BY_UNIT.get(unit, _DEFAULT_CSV_DECIMALS)}f}"
    return text.rstrip("0").removesuffix(".") if "." in text else text


def _format_csv_value(value: Any, unit: str) -> Any:
    if isinstance(value, str):
        return _FORMULA_START_PATTERN.sub(r"\1'", escape_control_characters(value))
    return _format_csv_number(value, unit) if isinstance(value, float) else value


def _format_local_time(time_seconds: float | None) -> str:
    return "" if time_seconds is None else datetime.fromtimestamp(time_seconds).isoformat(" ", "seconds")


def iter_csv(report: Report) -> Iterator[str]:
    """Yield the header and the rows as CSV in chunks. Facts, notes and the appendix are not included.

    For each column of Unix times, the last fields have the local time, as KEY_local.
    """
    time_keys = [column.key for column in report.columns if column.unit == "time"]
    keys = [*(column.key for column in report.columns), *(f"{key}_local" for key in time_keys)]
    records = (
        [_format_csv_value(row.get(column.key), column.unit) for column in report.columns]
        + [_format_local_time(row.get(key)) for key in time_keys]
        for row in report.iter_rows()
    )
    for chunk in batched(chain([keys], records), _ROWS_PER_CHUNK, strict=False):
        output = io.StringIO()
        csv.writer(output, lineterminator="\n").writerows(chunk)
        yield output.getvalue()
