"""Apply actions to the attributes of data points, log records and spans."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress, count

from pydantic import Field

from otelproc.component import ConfigModel, Context, Metric, SeriesSet
from otelproc.pdata.cache import create_cache
from otelproc.pdata.interning import create_interner
from otelproc.processors.actions import Action, ActionConfig
from otelproc.processors.match_rules import MatchConfig, MatchRule
from otelproc.processors.series_editor import AttributeSetEditor, EditingProcessor

_intern_value = create_interner(256)


class AttributesConfig(ConfigModel):
    actions: tuple[ActionConfig, ...] = Field(min_length=1)
    """The actions that are applied, in order, to the attributes of each point, log record or span."""
    include: MatchConfig | None = None
    """If set, the actions apply only to what matches all of these conditions."""
    exclude: MatchConfig | None = None
    """If set, the actions do not apply to what matches all of these conditions."""


def _find_matching_rows(rule: MatchRule, series_set: SeriesSet) -> set[int]:
    if not rule.match_resource(series_set.resource):
        return set()
    metrics = set(filter(rule.match_metric, set(series_set.metrics)))
    attribute_sets = set(filter(rule.match_attribute_set, set(series_set.attribute_sets)))
    metric_rows = compress(count(), map(metrics.__contains__, series_set.metrics))
    return {row for row in metric_rows if series_set.attribute_sets[row] in attribute_sets}


class AttributesProcessor(EditingProcessor):
    Config = AttributesConfig

    def __init__(self, config: AttributesConfig, context: Context) -> None:
        super().__init__(context)
        self._actions = list(map(Action, config.actions))
        self._editor = AttributeSetEditor(self._actions)
        self._include = config.include and MatchRule(config.include)
        self._exclude = config.exclude and MatchRule(config.exclude)
        self._plain_metrics: dict[bytes, Metric] = {}
        """By header, the metric that replaces all those that differ only in `extra_attribute`."""

    @classmethod
    def validate_pipeline_usage(
        cls, config: AttributesConfig, signal: str, processors: Mapping[str, ConfigModel]
    ) -> None:
        for section_name, section in (("include", config.include), ("exclude", config.exclude)):
            if section:
                section.validate_signal(section_name, signal)

    def edit_series_set(self, series_set: SeriesSet) -> SeriesSet | None:
        rows = set(range(len(series_set.metrics)))
        if self._include:
            rows = _find_matching_rows(self._include, series_set)
        if self._exclude:
            rows -= _find_matching_rows(self._exclude, series_set)
        if not rows:
            return None
        plain_metrics = self._find_plain_metrics(series_set)
        metrics = list(series_set.metrics)
        attribute_sets = list(series_set.attribute_sets)
        for row in rows:
            extra_attribute = None
            if plain_metric := plain_metrics.get(metrics[row]):
                extra_attribute = metrics[row].extra_attribute
                metrics[row] = plain_metric
            attribute_sets[row] = self._editor.get_output(attribute_sets[row], extra_attribute)
        return SeriesSet(
            series_set.resource,
            _intern_value(tuple(metrics)) if plain_metrics else series_set.metrics,
            tuple(attribute_sets),
            series_set.job_independent_cache,
        )

    def _find_plain_metrics(self, series_set: SeriesSet) -> dict[Metric, Metric]:
        """Return a replacement for each metric whose `extra_attribute` an action uses."""
        return {
            metric: self._plain_metrics.setdefault(
                metric.header, replace(metric, extra_attribute=None, cache=create_cache())
            )
            for metric in set(series_set.metrics)
            if metric.extra_attribute
            and any(action.uses_key(metric.extra_attribute[0]) for action in self._actions)
        }
