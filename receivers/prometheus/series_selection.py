"""Applies a target's labels, the metric relabeling and the limits to the series of a scrape."""

import math
import re
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from otelproc.prometheus.exposition import MetricFamily, ParsedSeries
from otelproc.prometheus.table_shape import NAME_LABEL
from otelproc.prometheus.text_format import format_number

from .config import ScrapeConfig
from .relabeling import LEGACY_LABEL_NAME, Relabeler

_LEGACY_METRIC_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_BOUND_LABELS_BY_TYPE = {"histogram": "le", "summary": "quantile"}


class SelectedSeries(NamedTuple):
    source: ParsedSeries
    name: str
    labels: dict[str, str]
    """The final labels, including `job` and `instance`. Series with equal labels can share one instance."""


class SeriesSelection(NamedTuple):
    series: Sequence[SelectedSeries] = ()
    scraped_count: int = 0
    kept_count: int = 0
    """The number of samples that the rules keep, including duplicates."""
    duplicate_errors: Sequence[str] = ()
    error: str = ""
    """The cause if the scrape is rejected. `series` is then empty."""


def _normalize_bound(family: MetricFamily, labels: Mapping[str, str]) -> dict[str, str]:
    """Return the label `le` or `quantile` as the rules of Prometheus 3 see it: "1" is "1.0"."""
    name = _BOUND_LABELS_BY_TYPE.get(family.type, "")
    try:
        bound = float(labels[name])
    except KeyError, ValueError:
        return {}
    has_exponent = 1e6 <= abs(bound) < math.inf
    return {name: np.format_float_scientific(bound, trim="-") if has_exponent else format_number(bound)}


def _hash_labels(labels: Mapping[str, str]) -> int:
    """Identify a label set by 64 bits, because a copy of each set would raise the peak memory usage."""
    return hash(tuple(sorted(labels.items())))


class _MergedLabels(NamedTuple):
    labels: dict[str, str]
    added_names: Sequence[str]
    label_hash: int


class SeriesSelector:
    """An instance processes one series set, because it caches the results for each label set."""

    def __init__(self, config: ScrapeConfig, target_labels: Mapping[str, str]) -> None:
        self._config = config
        self._target_labels = target_labels
        self._requires_legacy_names = config.requires_legacy_names
        self._relabeler = Relabeler(
            config.metric_relabel_configs, requires_legacy_names=self._requires_legacy_names
        )
        self._validates_labels = bool(
            config.metric_relabel_configs
            or self._requires_legacy_names
            or config.label_limit
            or config.label_name_length_limit
            or config.label_value_length_limit
        )
        self._merged_labels_by_id: dict[int, _MergedLabels] = {}
        """The parser gives all series with the same label block one dictionary, whose ID is the key."""

    def _merge_labels(self, scraped_labels: Mapping[str, str]) -> _MergedLabels:
        """Combine `scraped_labels` with the target's labels, resolving conflicts as Prometheus does."""
        if merged := self._merged_labels_by_id.get(id(scraped_labels)):
            return merged
        added_labels = dict(self._target_labels)
        conflicting_names = [name for name in added_labels if name in scraped_labels]
        for name in sorted(conflicting_names, key=len):
            if self._config.honor_labels:
                del added_labels[name]
            elif scraped_labels[name]:
                new_name = f"exported_{name}"
                while scraped_labels.get(new_name) or new_name in added_labels:
                    new_name = f"exported_{new_name}"
                added_labels[new_name] = scraped_labels[name]
        labels = {name: value for name, value in {**scraped_labels, **added_labels}.items() if value}
        merged = _MergedLabels(labels, tuple(added_labels), _hash_labels(labels))
        self._merged_labels_by_id[id(scraped_labels)] = merged
        return merged

    def _relabel_series(self, series: ParsedSeries, merged: _MergedLabels) -> SelectedSeries | None:
        normalized_labels = _normalize_bound(series.family, merged.labels)
        input_labels = {**merged.labels, **normalized_labels, NAME_LABEL: series.name}
        labels = self._relabeler.apply_rules(input_labels, merged.added_names)
        if not labels:
            return None
        for name, value in normalized_labels.items():
            if labels.get(name) == value:  # As in the Collector, the exported bound is not normalized.
                labels[name] = merged.labels[name]
        return SelectedSeries(series, labels.pop(NAME_LABEL, ""), labels)

    def _find_label_error(self, series: SelectedSeries) -> str:
        config = self._config
        if not series.name:
            return "metric_relabel_configs removed the label __name__"
        if "" in series.labels:
            return "metric_relabel_configs produced a label with an empty name"
        if self._requires_legacy_names and not (
            _LEGACY_METRIC_NAME.fullmatch(series.name)
            and all(map(LEGACY_LABEL_NAME.fullmatch, series.labels))
        ):
            return "a metric or label name is invalid, because metric_name_validation_scheme is legacy"
        labels = {NAME_LABEL: series.name, **series.labels}
        if config.label_limit and len(labels) > config.label_limit:
            return f"the series has {len(labels)} labels, but label_limit is {config.label_limit}"
        for key, limit, texts in (
            ("label_name_length_limit", config.label_name_length_limit, labels.keys()),
            ("label_value_length_limit", config.label_value_length_limit, labels.values()),
        ):
            if limit and (size := max(len(text.encode()) for text in texts)) > limit:
                return f"a label of the series has {size} bytes, but {key} is {limit}"
        return ""

    def select_series(
        self, scraped_series: Sequence[ParsedSeries], timestamped_line_indices: Container[int]
    ) -> SeriesSelection:
        """Of identical series, the first is kept. Samples with their own timestamps are not duplicates."""
        selected_series = []
        kept_count = 0
        duplicate_errors = []
        first_line_indices: dict[int, int] = {}
        for scraped_count, source in enumerate(scraped_series, 1):
            merged = self._merge_labels(source.labels)
            series = SelectedSeries(source, source.name, merged.labels)
            label_hash = merged.label_hash
            if self._config.metric_relabel_configs:
                if not (relabeled_series := self._relabel_series(source, merged)):
                    continue
                series = relabeled_series
                label_hash = _hash_labels(series.labels)
            line_index = source.line_index
            if self._validates_labels and (error := self._find_label_error(series)):
                return SeriesSelection((), scraped_count, kept_count, error=f"line {line_index + 1}: {error}")
            kept_count += 1
            first_index = line_index
            if line_index not in timestamped_line_indices:
                first_index = first_line_indices.setdefault(hash((series.name, label_hash)), line_index)
            if first_index == line_index:
                selected_series.append(series)
            else:
                duplicate_errors.append(
                    f"line {line_index + 1}: the final name and labels equal those of line {first_index + 1}"
                )
        if (sample_limit := self._config.sample_limit) and kept_count > sample_limit:
            error = (
                f"the scrape has {kept_count} samples after relabeling, but sample_limit is {sample_limit}"
            )
            return SeriesSelection((), len(scraped_series), kept_count, error=error)
        return SeriesSelection(selected_series, len(scraped_series), kept_count, duplicate_errors)
