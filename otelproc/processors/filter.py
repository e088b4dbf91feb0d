"""Keep or drop metrics by name."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from otelproc.component import Batch, CacheKey, ConfigModel, Context, Processor, SeriesSet


class FilterConfig(ConfigModel):
    include: tuple[str, ...] = ("*",)
    """A metric is kept only if its OTLP name matches one of these patterns, which can contain `*` and `?`."""
    exclude: tuple[str, ...] = ()
    """A metric whose OTLP name matches one of these patterns is dropped, even if it matches `include`."""


class _RowSelection(NamedTuple):
    rows: list[int]
    series_set: SeriesSet | None
    """The series of `rows`. None if all rows or no rows are kept."""


def _compile_patterns(patterns: Sequence[str]) -> re.Pattern[str]:
    """Return a regular expression that matches any of `patterns`, or nothing if there are none."""
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")


class FilterProcessor(Processor):
    Config = FilterConfig
    forwards_on_error = False

    def __init__(self, config: FilterConfig, context: Context) -> None:
        self._include = _compile_patterns(config.include)
        self._exclude = _compile_patterns(config.exclude)
        self._context = context
        self._selection_key = CacheKey[_RowSelection]()

    def process_batch(self, batch: Batch, arrival_ns: int) -> Iterable[Batch]:
        output = self._filter_batch(batch)
        if output is batch:
            return [batch]
        self._context.record_dropped_points(len(batch) - len(output or ()), "filtered")
        if output and batch.unedited_batch:
            output.unedited_batch = self._filter_batch(batch.unedited_batch)
        return [output] if output else []

    def _filter_batch(self, batch: Batch) -> Batch | None:
        selection = batch.series_set.cache.get(self._selection_key)
        if selection is None:
            selection = self._select_rows(batch.series_set)
            batch.series_set.cache[self._selection_key] = selection
        if len(selection.rows) == len(batch):
            return batch
        return batch.select_rows(selection.rows, selection.series_set) if selection.rows else None

    def _select_rows(self, series_set: SeriesSet) -> _RowSelection:
        kept_metrics = {
            metric
            for metric in set(series_set.metrics)
            if self._include.match(metric.name) and not self._exclude.match(metric.name)
        }
        rows = [row for row, metric in enumerate(series_set.metrics) if metric in kept_metrics]
        is_proper_subset = 0 < len(rows) < len(series_set.metrics)
        return _RowSelection(rows, series_set.select_rows(rows) if is_proper_subset else None)
