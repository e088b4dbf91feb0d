"""Sort the rows of a report in memory."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from otelproc.accounting.query_keys import SortKey

type _Row = dict[str, Any]


def _sort_by_key(rows: list[_Row], key: SortKey) -> list[_Row]:
    from otelproc.reports.gpus import get_natural_sort_key

    field = key.field
    known_rows = [row for row in rows if row.get(field) not in (None, "")]
    if known_rows and isinstance(known_rows[0][field], str):
        # Many rows share a value, so only the distinct values need the costly natural order.
        values = sorted({row[field] for row in known_rows}, key=get_natural_sort_key)
        ranks = {value: rank for rank, value in enumerate(values)}
        known_rows.sort(key=lambda row: ranks[row[field]], reverse=key.is_descending)
    else:
        known_rows.sort(key=itemgetter(field), reverse=key.is_descending)
    return known_rows + [row for row in rows if row.get(field) in (None, "")]


def sort_rows(rows: list[_Row], keys: Sequence[SortKey]) -> list[_Row]:
    """The sort is stable. Rows without a value come last, in descending order too."""
    for key in reversed(keys):
        rows = _sort_by_key(rows, key)
    return rows
