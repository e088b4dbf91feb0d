"""Finds the usage that has no price, for `doctor`."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path

from otelproc.accounting.history_queries import sum_unpriced_seconds
from otelproc.accounting.store import GpuUsage
from otelproc.component import Diagnostic

CHECKED_DAYS = 35
_MAX_LISTED_TYPES = 10


def read_unpriced_seconds(database_path: Path, cluster: str, now_seconds: float) -> dict[str | None, float]:
    """This function blocks."""
    with closing(sqlite3.connect(database_path)) as database:
        return sum_unpriced_seconds(database, cluster, now_seconds - CHECKED_DAYS * 86400)


def iter_price_diagnostics(
    open_usages: Iterable[GpuUsage], stored_seconds_by_type: Mapping[str | None, float]
) -> Iterator[Diagnostic]:
    """The key None of `stored_seconds_by_type` is for runs with several GPU types."""
    gpu_types = {usage.gpu_type for usage in open_usages if not usage.rates.is_priced}
    if not (gpu_types or stored_seconds_by_type):
        yield Diagnostic("ok", "prices", "All recent usage has a price.")
        return
    names = sorted(
        "mixed" if gpu_type is None else gpu_type or "no type"
        for gpu_type in {*gpu_types, *stored_seconds_by_type}
    )
    message = (
        f"Usage of the last {CHECKED_DAYS} days has no price, and therefore no cost "
        f"(GPU types: {', '.join(names[:_MAX_LISTED_TYPES])}). Add the prices to the usage processor, "
        f"and run `otelproc reprice --since {CHECKED_DAYS}d`."
    )
    yield Diagnostic("problem", "prices", message)
