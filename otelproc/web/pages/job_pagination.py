"""Select the rows that the job page shows, so that its size does not depend on the size of the job."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from otelproc.reports.model import QueryError
from otelproc.web.pages.context import Links


class Pagination(NamedTuple):
    row_count: int
    page_size: int
    page_number: int
    """Starts at 1."""

    @property
    def page_count(self) -> int:
        return max(1, math.ceil(self.row_count / self.page_size))

    @property
    def start_index(self) -> int:
        return (self.page_number - 1) * self.page_size

    @property
    def end_index(self) -> int:
        return min(self.row_count, self.page_number * self.page_size)

    def select_rows[Row](self, rows: Sequence[Row]) -> list[Row]:
        return list(rows[self.start_index : self.end_index])


def get_query_value(links: Links, key: str, default: str = "") -> str:
    return (links.query or {}).get(key, default)


def parse_choice(links: Links, key: str, choices: Sequence[str]) -> str:
    """Return the query parameter `key`. The default is the first of `choices`."""
    value = get_query_value(links, key, choices[0])
    if value not in choices:
        raise QueryError(f"{key} must be one of {', '.join(choices)}, got {value!r}")
    return value


def parse_pagination(links: Links, row_count: int, page_size: int, file_size: int) -> Pagination:
    """A file has no other pages, so it has the first `file_size` rows."""
    pagination = Pagination(row_count, file_size if links.query is None else page_size, 1)
    value = get_query_value(links, "page", "1")
    if value not in map(str, range(1, pagination.page_count + 1)):
        raise QueryError(f"page must be an integer from 1 to {pagination.page_count}, got {value!r}")
    return pagination._replace(page_number=int(value))
