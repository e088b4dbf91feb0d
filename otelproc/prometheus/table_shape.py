"""The arrangement of a series set's Prometheus series. Nodes with the same exporter share one shape."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from otelproc.pdata.batch import DataType, Metric
from otelproc.pdata.cache import DerivedCache, create_cache
from otelproc.pdata.interning import create_interner
from otelproc.runtime.arrays import IndexArray

NAME_LABEL = "__name__"
IDENTITY_BYTES = 12
"""The size of an identity digest. It covers the labels of a series except those that otelproc adds."""
_intern_value = create_interner()

type Expansion = tuple[int, str, tuple[str, str] | None]
"""Identifies one sample of a point: the batch row, the name suffix, and the `le` or `quantile` label."""


class SeriesRun(NamedTuple):
    """Consecutive series that differ in only one label, such as the metrics of one GPU."""

    label_set_index: int
    metric_name: str
    """The name of all series, or "" if the name is the varying label."""
    label_name: str
    label_values: tuple[str, ...]
    metrics: tuple[Metric, ...]

    def iter_series_names(self) -> Iterator[str]:
        """Yield a name for each series that is unique within its label set."""
        prefix = f"{self.metric_name} {self.label_name} " if self.metric_name else ""
        return (prefix + value for value in self.label_values)


@dataclass(eq=False, slots=True)
class TableShape:
    runs: Sequence[SeriesRun]
    expansions: Sequence[Expansion]
    value_indices: IndexArray
    """For each series of each run, an index into the batch's values followed by the expanded samples."""
    name_sets: Sequence[frozenset[str]]
    """The series names of each label set."""
    dropped_counts_by_reason: Mapping[str, int]
    cache: DerivedCache = field(default_factory=create_cache)


def split_identities(digests: bytes) -> list[bytes]:
    return [digests[start : start + IDENTITY_BYTES] for start in range(0, len(digests), IDENTITY_BYTES)]


def is_plain(metric: Metric) -> bool:
    """Return True if each point of `metric` maps to one sample with an unchanged value."""
    return metric.data_type.is_number and not metric.is_delta


def get_prometheus_type(metric: Metric) -> str:
    if metric.data_type.is_number:
        return "counter" if metric.is_monotonic else "gauge"
    return "summary" if metric.data_type is DataType.SUMMARY else "histogram"


def build_shape(
    metrics: Sequence[Metric],
    metric_names: Mapping[Metric, str],
    label_set_indices: Sequence[int],
    identity_indices: Sequence[int],
    expansions: Sequence[Expansion],
) -> TableShape:
    """`metrics` and `label_set_indices` have one element for each row of the batch.

    `identity_indices` has, for each label set, the index of the first one with the same identity.
    """
    candidates: list[tuple[int, Expansion]] = [
        (row, (row, "", None)) for row, metric in enumerate(metrics) if is_plain(metric)
    ]
    candidates += enumerate(expansions, len(metrics))
    series_by_run: dict[tuple[int, str, str], list[tuple[str, Metric, int]]] = {}
    seen_series = set()
    dropped_counts: Counter[str] = Counter()
    for value_index, (row, suffix, sample_label) in candidates:
        metric = metrics[row]
        label_set_index = label_set_indices[row]
        name = metric_names[metric] + suffix
        label = sample_label or metric.extra_attribute
        series_key = (identity_indices[label_set_index], name, label)
        if not metric_names[metric] or series_key in seen_series:
            dropped_counts["duplicate" if metric_names[metric] else "untranslatable"] += 1
            continue
        seen_series.add(series_key)
        run_key = (label_set_index, name, label[0]) if label else (label_set_index, "", NAME_LABEL)
        series_by_run.setdefault(run_key, []).append((label[1] if label else name, metric, value_index))

    runs = []
    all_value_indices: list[int] = []
    name_sets: list[set[str]] = [set() for _ in identity_indices]
    for run_key, series in series_by_run.items():
        label_values, run_metrics, value_indices = zip(*series, strict=True)
        run = SeriesRun(*run_key, _intern_value(label_values), _intern_value(run_metrics))
        runs.append(run)
        all_value_indices += value_indices
        name_sets[run.label_set_index].update(run.iter_series_names())
    return TableShape(
        runs,
        expansions,
        np.array(all_value_indices, np.intp),
        [_intern_value(frozenset(names)) for names in name_sets],
        dropped_counts,
    )
