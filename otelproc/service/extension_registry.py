"""Create extensions on demand, and pass them to the constructors that declare them."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args, get_origin, get_type_hints

from otelproc.component import Component, Context, Extension, ExtensionScope
from otelproc.component.context import ServiceResources
from otelproc.service.config import get_component_type
from otelproc.settings.model import ConfigModel


def _is_extension_class(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Extension)


class ExtensionRegistry:
    def __init__(self, resources: ServiceResources, processor_configs: Mapping[str, ConfigModel]) -> None:
        self._resources = resources
        self._processor_configs = processor_configs
        self._instances: dict[tuple[type[Extension], str], Extension] = {}

    def list_extensions(self) -> list[Extension]:
        """Return the extensions, in dependency order."""
        return list(self._instances.values())

    def create_component[ComponentT: Component](
        self,
        component_class: type[ComponentT],
        config: ConfigModel,
        context: Context,
        processor_ids: Sequence[str],
    ) -> ComponentT:
        """Create a component, and the extensions that its constructor declares.

        `processor_ids` lists the processors whose extensions the component may use. If several have the
        same type, the first one is used.
        """
        dependencies = self._resolve_dependencies(component_class, context, processor_ids)
        return component_class(config, context, **dependencies)

    def _resolve_dependencies(
        self, dependent_class: type, context: Context, processor_ids: Sequence[str]
    ) -> dict[str, Any]:
        dependencies: dict[str, Any] = {}
        for name, annotation in get_type_hints(dependent_class.__init__).items():  # type: ignore[misc]
            if _is_extension_class(annotation):
                dependencies[name] = self._get_or_create_extension(annotation, context, processor_ids)
            elif get_origin(annotation) is Sequence:
                element_class = get_args(annotation)[0]
                if _is_extension_class(element_class):
                    dependencies[name] = [
                        instance
                        for instance in self._instances.values()
                        if isinstance(instance, element_class)
                    ]
        return dependencies

    def _get_or_create_extension(
        self, extension_class: type[Extension], dependent_context: Context, processor_ids: Sequence[str]
    ) -> Extension:
        owner_id = ""
        pipeline_id = ""
        if extension_class.scope is ExtensionScope.PIPELINE:
            pipeline_id = dependent_context.storage_scope
        elif extension_class.scope is ExtensionScope.PROCESSOR:
            owner_id = next(
                processor_id
                for processor_id in processor_ids
                if get_component_type(processor_id) == extension_class.processor_type
            )
        key = (extension_class, owner_id or pipeline_id)
        if key not in self._instances:
            context = Context(self._resources, owner_id, pipeline_id)
            arguments = self._resolve_dependencies(extension_class, context, processor_ids)
            parameter_names = get_type_hints(extension_class.__init__)
            if "context" in parameter_names:
                arguments["context"] = context
            if "config" in parameter_names:
                arguments["config"] = self._processor_configs[owner_id]
            self._instances[key] = extension_class(**arguments)
        return self._instances[key]
