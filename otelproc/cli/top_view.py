"""What the interactive `top` shows: a sorted page of a report. It is independent of the terminal."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.text import Text

from otelproc.accounting.query_keys import SortKey
from otelproc.reports import render
from otelproc.reports.model import Report
from otelproc.reports.sorting import sort_rows

_KEY_HELP = "q quit  Up/Down/PgUp/PgDn/Home/End scroll  Left/Right sort column  r reverse"
_FIXED_LINE_COUNT = 3
"""The headings, the status line and the keys."""


class TopView:
    def __init__(self, sort_keys: Sequence[SortKey]) -> None:
        self.page_size = 1
        self._sort_keys = sort_keys
        self._report: Report | None = None
        self._sorted_rows: list[dict[str, Any]] | None = None
        """Computed when it is drawn, so that several keys in a row cause one sort."""
        self._first_row_index = 0

    @property
    def row_count(self) -> int:
        return len(self._report.rows) if self._report else 0

    def set_report(self, report: Report) -> None:
        self._report = report
        self._sorted_rows = None

    def scroll_by(self, row_count: int) -> None:
        self._first_row_index = max(
            0, min(self._first_row_index + row_count, self.row_count - self.page_size)
        )

    def _get_sort_key(self) -> SortKey:
        return self._sort_keys[0] if self._sort_keys else SortKey("node", False)

    def _set_sort_key(self, key: SortKey) -> None:
        self._sort_keys = [key]
        self._sorted_rows = None
        self._first_row_index = 0

    def reverse_order(self) -> None:
        key = self._get_sort_key()
        self._set_sort_key(SortKey(key.field, not key.is_descending))

    def move_sort_column(self, offset: int) -> None:
        """Sort by the column `offset` positions to the right. Numbers start in descending order."""
        if not self._report:
            return
        columns = [
            column
            for column in self._report.columns
            if not column.hidden and (not column.optional or render.has_values(self._report, column))
        ]
        if columns:
            indices_by_key = {column.key: index for index, column in enumerate(columns)}
            index = indices_by_key.get(self._get_sort_key().field, -offset) + offset
            column = columns[index % len(columns)]
            self._set_sort_key(SortKey(column.key, column.unit != "text"))

    def _format_status(self, report: Report, visible_count: int) -> str:
        key = self._get_sort_key()
        title = next((column.title for column in report.columns if column.key == key.field), key.field)
        first_number = self._first_row_index + bool(visible_count)
        return (
            f"GPUs {first_number:,}-{self._first_row_index + visible_count:,} of {self.row_count:,}, "
            f"by {title}, {'descending' if key.is_descending else 'ascending'}"
        )

    def render_lines(self, width: int, height: int, status_suffix: str = "") -> list[list[Segment]]:
        """Return `height` lines. Only the visible rows are laid out, so the cost is bounded."""
        console = Console(width=width, height=height, highlight=False)

        def render_section(section: RenderableType) -> list[list[Segment]]:
            return console.render_lines(section, console.options.reset_height(), pad=False)

        lines: list[list[Segment]] = []
        status = "Loading"
        if report := self._report:
            lines = render_section(render.build_facts_grid(report, width))
            for note in report.notes:
                lines += render_section(Text(render.escape_control_characters(note)))
            # In a small terminal, a row takes precedence over the facts and notes.
            lines = [*lines, []][: max(0, height - _FIXED_LINE_COUNT - 1)]
            self.page_size = max(1, height - _FIXED_LINE_COUNT - len(lines))
            self.scroll_by(0)
            if self._sorted_rows is None:
                self._sorted_rows = sort_rows(report.rows, self._sort_keys)
            rows = self._sorted_rows[self._first_row_index : self._first_row_index + self.page_size]
            sort_field = self._get_sort_key().field
            columns = [
                replace(column, minor=False) if column.key == sort_field else column
                for column in report.columns
            ]
            lines += render_section(render.build_rows_table(Report(columns, rows), width, wrapped_keys=()))
            status = self._format_status(report, len(rows))
        lines += [[]] * (height - len(lines) - 2)
        for text in (status + status_suffix, _KEY_HELP):
            lines += render_section(Text.assemble((text, "dim"), no_wrap=True, overflow="crop"))[:1]
        return lines[:height]
