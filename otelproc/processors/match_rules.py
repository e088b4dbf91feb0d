"""The `include` and `exclude` sections of the `attributes` processor."""

from collections.abc import Callable, Sequence
from typing import Literal, Self

from opentelemetry.proto.metrics.v1.metrics_pb2 import ResourceMetrics
from pydantic import Field, model_validator

from otelproc.component import AttributeSet, ConfigModel, Metric, Resource, SetupError
from otelproc.pdata.typed_attributes import decode_typed_attributes, format_scalar
from otelproc.processors.actions import ScalarText, reject_unsupported_keys
from otelproc.settings.regexes import compile_regex

_CONDITIONS_BY_SIGNAL = {
    # The Collector accepts `resources` for metrics, and then ignores it.
    "metrics": ("metric_names",),
    "logs": ("attributes", "resources"),
    "traces": ("services", "attributes", "resources"),
}
_UNSUPPORTED_KEYS = {
    **dict.fromkeys(
        ("span_names", "span_kinds", "log_bodies", "log_severity_texts", "log_severity_number", "libraries"),
        "match by attributes or resources",
    ),
    "regexp": "remove it, because results are always cached",
}
_MISSING_SERVICE_NAME = "<nil-service-name>"

type _TextMatcher = Callable[[str], bool]
type _AttributeMatchers = Sequence[tuple[str, _TextMatcher | None]]


class AttributeMatchConfig(ConfigModel):
    key: str = Field(min_length=1)
    """The attribute that must be present."""
    value: ScalarText | None = None
    """If set, the text of the attribute's value must match this."""


class MatchConfig(ConfigModel):
    match_type: Literal["strict", "regexp"] | None = None
    """Names and values are compared for equality, or are RE2 expressions to search for. This is required
    unless only keys are matched."""
    metric_names: tuple[str, ...] = ()
    """For metrics: the OTLP name must match one of these."""
    services: tuple[str, ...] = ()
    """For spans: the resource's `service.name` must match one of these."""
    attributes: tuple[AttributeMatchConfig, ...] = ()
    """For log records and spans: all of these must match the attributes."""
    resources: tuple[AttributeMatchConfig, ...] = ()
    """For log records and spans: all of these must match the resource's attributes."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unsupported_keys(cls, section: object) -> object:
        return reject_unsupported_keys(section, _UNSUPPORTED_KEYS)

    @model_validator(mode="after")
    def _validate_conditions(self) -> Self:
        if not self._list_conditions():
            raise ValueError("set at least one of metric_names, services, attributes and resources")
        MatchRule(self)
        return self

    def _list_conditions(self) -> list[str]:
        return list(self.model_dump(exclude_defaults=True, exclude={"match_type"}))

    def validate_signal(self, section_name: str, signal: str) -> None:
        """Raise SetupError if a condition does not apply to `signal`."""
        valid_names = _CONDITIONS_BY_SIGNAL[signal]
        if names := [f"{section_name}.{name}" for name in self._list_conditions() if name not in valid_names]:
            raise SetupError(
                f"matching by {' and '.join(names)} is not supported for {signal}; "
                f"use {' or '.join(valid_names)}"
            )


def _compile_matcher(match_type: str | None, patterns: Sequence[str]) -> _TextMatcher | None:
    """Return a function that tests a text against any of `patterns`, or None if there are none."""
    if not patterns:
        return None
    if match_type is None:
        raise ValueError("set match_type to strict or regexp")
    if match_type == "strict":
        return frozenset(patterns).__contains__
    regexes = list(map(compile_regex, patterns))
    return lambda text: any(regex.search(text) for regex in regexes)


def _compile_attribute_matchers(
    match_type: str | None, configs: Sequence[AttributeMatchConfig]
) -> _AttributeMatchers:
    return [
        (config.key, _compile_matcher(match_type, [] if config.value is None else [config.value]))
        for config in configs
    ]


def _match_attributes(matchers: _AttributeMatchers, encoded: bytes, field_number: int) -> bool:
    attributes = decode_typed_attributes(encoded, field_number) if matchers else {}
    for key, match_text in matchers:
        if key not in attributes:
            return False
        if match_text and ((text := format_scalar(attributes[key])) is None or not match_text(text)):
            return False
    return True


class MatchRule:
    """A point matches if its resource, its metric and its attribute set all match."""

    def __init__(self, config: MatchConfig) -> None:
        self._match_metric_name = _compile_matcher(config.match_type, config.metric_names)
        self._match_service = _compile_matcher(config.match_type, config.services)
        self._attribute_matchers = _compile_attribute_matchers(config.match_type, config.attributes)
        self._resource_matchers = _compile_attribute_matchers(config.match_type, config.resources)

    def match_resource(self, resource: Resource) -> bool:
        service_name = resource.attributes.get("service.name", _MISSING_SERVICE_NAME)
        if self._match_service and not self._match_service(service_name):
            return False
        encoded = ResourceMetrics.FromString(resource.encoded).resource.SerializeToString()
        return _match_attributes(self._resource_matchers, encoded, 1)

    def match_metric(self, metric: Metric) -> bool:
        return not self._match_metric_name or self._match_metric_name(metric.name)

    def match_attribute_set(self, attribute_set: AttributeSet) -> bool:
        return _match_attributes(self._attribute_matchers, attribute_set.encoded, attribute_set.field_number)
