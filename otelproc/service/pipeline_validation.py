"""Check the pipelines of a config against the components that it defines."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property
from importlib.metadata import entry_points
from typing import Any

from pydantic import ValidationError

from otelproc.component import EventConfig
from otelproc.otlp.signals import SIGNALS
from otelproc.service.config_models import (
    COMPONENT_SECTIONS,
    ID_PATTERN,
    ComponentFactory,
    PipelineConfig,
    get_component_type,
    get_pipeline_signal,
)
from otelproc.settings.model import SetupError
from otelproc.settings.validation import ConfigValidator, find_near_miss, suggest_key
from otelproc.settings.yaml_document import KeyPath

type _ComponentUsage = tuple[str, str, str]
"""A section, the id of a component in it, and a signal with which the component is used."""


def _list_missing_processors(factory: ComponentFactory[Any], listed_types: Collection[str]) -> list[str]:
    return [name for name in factory.component_class.required_processors if name not in listed_types]


class PipelineValidator:
    def __init__(
        self,
        validator: ConfigValidator,
        factories: Mapping[str, Mapping[str, ComponentFactory[Any]]],
        built_in_ids: Collection[tuple[str, str]],
        validate_reference: Callable[[KeyPath, str, str], bool],
    ) -> None:
        """`factories` has only the valid components. `built_in_ids` are those that need no factory."""
        self._validator = validator
        self._factories = factories
        self._built_in_ids = built_in_ids
        self._validate_reference = validate_reference

    @cached_property
    def _installed_processor_types(self) -> Collection[str]:
        return entry_points(group="otelproc.processors").names

    def validate_pipelines(self, raw_pipelines: Mapping[str, object]) -> None:
        pipelines = {}
        for pipeline_id, raw_pipeline in raw_pipelines.items():
            with suppress(ValidationError):  # The error was reported as part of `service`.
                pipelines[pipeline_id] = PipelineConfig.model_validate(raw_pipeline)
        usages = [usage for item in pipelines.items() for usage in self._validate_pipeline(*item)]
        self._validate_log_targets(raw_pipelines)
        if len(pipelines) == len(raw_pipelines):
            self._validate_component_usage(pipelines, usages)

    def _validate_log_targets(self, pipeline_ids: Collection[str]) -> None:
        for processor_id, factory in self._factories["processors"].items():
            target_id = factory.config.logs_to if isinstance(factory.config, EventConfig) else None
            if target_id and (target_id not in pipeline_ids or get_pipeline_signal(target_id) != "logs"):
                message = f"{target_id!r} is not a logs pipeline in service.pipelines"
                self._validator.add_error(("processors", processor_id, "logs_to"), message)

    def _infer_processor_type(self, processor_id: str) -> str:
        """Correct a misspelled type, which has an error of its own."""
        processor_type = get_component_type(processor_id)
        if (
            processor_id in self._factories["processors"]
            or ("processors", processor_id) in self._built_in_ids
        ):
            return processor_type
        installed_types = self._installed_processor_types
        return find_near_miss(processor_type, installed_types) or processor_type

    def _validate_pipeline(self, pipeline_id: str, pipeline: PipelineConfig) -> list[_ComponentUsage]:
        """Return the usages of valid components that raise no error here."""
        add_error = self._validator.add_error
        path = ("service", "pipelines", pipeline_id)
        signal = get_pipeline_signal(pipeline_id)
        if signal == "profiles":
            add_error(path, "not supported; keep this pipeline in a Collector")
            return []
        if signal not in SIGNALS or not ID_PATTERN.fullmatch(pipeline_id):
            add_error(path, f"a pipeline name must be SIGNAL or SIGNAL/NAME; {suggest_key(signal, SIGNALS)}")
            return []
        if not pipeline.receivers and signal != "logs":
            add_error((*path, "receivers"), "list at least one receiver")
        usages = []
        for section in COMPONENT_SECTIONS:
            listed_ids = set()
            for index, component_id in enumerate(getattr(pipeline, section)):
                entry_path = (*path, section, index)
                factory = self._factories[section].get(component_id)
                if not self._validate_reference(entry_path, section, component_id):
                    continue
                if component_id in listed_ids:
                    add_error(entry_path, f"{component_id!r} is listed twice")
                elif factory and signal not in factory.component_class.signals:
                    add_error(entry_path, f"{component_id!r} does not support {signal}")
                elif factory:
                    usages.append((section, component_id, signal))
                listed_ids.add(component_id)
        preceding_types = set[str]()
        for index, processor_id in enumerate(pipeline.processors):
            if factory := self._factories["processors"].get(processor_id):
                for missing_type in _list_missing_processors(factory, preceding_types):
                    message = f"{processor_id!r} needs the {missing_type} processor before it"
                    add_error((*path, "processors", index), message)
            preceding_types.add(self._infer_processor_type(processor_id))
        return usages

    def _validate_component_usage(
        self, pipelines: Mapping[str, PipelineConfig], usages: list[_ComponentUsage]
    ) -> None:
        """Check the processors that receivers require, and call each `validate_pipeline_usage`."""
        processor_ids = {name for pipeline in pipelines.values() for name in pipeline.processors}
        processor_types = set(map(get_component_type, processor_ids))
        processor_configs = {
            name: factory.config
            for name, factory in self._factories["processors"].items()
            if name in processor_ids
        }
        has_invalid_processor = any(
            name not in processor_configs and ("processors", name) not in self._built_in_ids
            for name in processor_ids
        )
        errors: list[tuple[KeyPath, str]] = []
        for section, component_id, signal in dict.fromkeys(usages):
            path = (section, component_id)
            factory = self._factories[section][component_id]
            if has_invalid_processor and factory.component_class.required_processors:
                continue
            if missing_types := _list_missing_processors(factory, processor_types):
                if section == "receivers":  # For a processor, its pipeline has reported this.
                    message = f"this receiver needs the {missing_types[0]} processor; add it to a pipeline"
                    errors.append((path, message))
            elif not has_invalid_processor or section == "exporters":
                try:
                    factory.component_class.validate_pipeline_usage(factory.config, signal, processor_configs)
                except SetupError as error:
                    errors.append((path, str(error)))
        for error_path, message in dict.fromkeys(errors):
            self._validator.add_error(error_path, message)
