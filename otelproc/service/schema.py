"""Generate the config's JSON Schema. It checks keys and types; `otelproc validate` checks everything else."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from pydantic.json_schema import models_json_schema

from otelproc.service import collector_rules
from otelproc.service.collector_rules import Flattened, Ignored
from otelproc.service.collector_translation import build_scope, find_key_rules
from otelproc.service.config import COMPONENT_SECTIONS, ServiceConfig, get_extension_models
from otelproc.settings.model import ConfigModel

_REFERENCE_SCHEMA = {"type": "string", "pattern": r"\$\{"}
_SCALAR_TYPES = ("string", "number", "integer", "boolean")


def load_config_models() -> dict[str, Mapping[str, type[ConfigModel]]]:
    """Return the config model of each installed component, by section name and component type."""
    models_by_section: dict[str, Mapping[str, type[ConfigModel]]] = {}
    for section in COMPONENT_SECTIONS:
        models_by_section[section] = {
            entry_point.name: entry_point.load().Config
            for entry_point in sorted(entry_points(group=f"otelproc.{section}"))
        }
    models_by_section["extensions"] = get_extension_models()
    return models_by_section


def _relax_schema(schema: Any) -> Any:
    """Extend `schema` with the forms that the YAML loader accepts.

    These are null for a section with default values, a number for a string, and a `${...}` reference for
    any scalar.
    """
    if isinstance(schema, list):
        return [_relax_schema(element) for element in schema]
    if not isinstance(schema, dict):
        return schema
    relaxed = {key: value if key == "default" else _relax_schema(value) for key, value in schema.items()}
    json_type = schema.get("type")
    if json_type == "object":
        return relaxed | {"type": ["object", "null"]}
    if json_type in _SCALAR_TYPES:
        annotations = {key: relaxed.pop(key) for key in ("description", "default") if key in relaxed}
        if json_type == "string":
            relaxed["type"] = ["string", "number"]
        return annotations | {"anyOf": [relaxed, _REFERENCE_SCHEMA]}
    return relaxed


def _add_collector_keys(schema: dict[str, Any], scope: str, definitions: dict[str, Any]) -> None:
    """Add to `schema`, and to the sections in it, the keys that the translation accepts in `scope`."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for member in (*schema.get("anyOf", ()), *([schema["items"]] if "items" in schema else ())):
        _add_collector_keys(member, scope, definitions)
    if "properties" not in schema:
        return
    properties = schema["properties"]
    for key, key_schema in properties.items():
        _add_collector_keys(key_schema, f"{scope}.{key}", definitions)
    for key, rule in find_key_rules(scope).items():
        if isinstance(rule, Ignored | Flattened):
            properties.setdefault(key, {"description": f"For compatibility: {rule.notice}."})
        if isinstance(rule, Flattened):
            # The required keys can be inside this block.
            schema.pop("required", None)
    if scope.endswith(".sending_queue") and "sizer" in properties:
        properties["sizer"].pop("const", None)
        properties["sizer"]["enum"] = ["bytes", *collector_rules.COUNTING_SIZERS]
        properties["queue_size"].pop("minimum", None)


def _build_section_schema(section: str, schemas_by_type: dict[str, Any]) -> dict[str, Any]:
    """Describe the installed, the built-in and the well-known unsupported types of `section`."""
    other_schemas = {
        component_type: {"deprecated": True, "description": f"Not supported: {alternative}."}
        for component_type, alternative in collector_rules.list_unsupported_types(section).items()
    } | {
        component_type: {"type": ["object", "null"], "description": f"For compatibility: {notice}."}
        for component_type, notice in collector_rules.BUILT_IN_TYPES.get(section, {}).items()
    }
    return {
        "type": ["object", "null"],
        "patternProperties": {
            f"^{component_type}(/.+)?$": schema
            for component_type, schema in (other_schemas | schemas_by_type).items()
        },
        "additionalProperties": False,
    }


def build_config_schema() -> dict[str, Any]:
    models_by_section = load_config_models()
    component_models = dict.fromkeys(
        model for models_by_type in models_by_section.values() for model in models_by_type.values()
    )
    models: list[type[ConfigModel]] = [ServiceConfig, *component_models]
    references, definitions = models_json_schema([(model, "validation") for model in models])
    properties: dict[str, Any] = {}
    for section, models_by_type in models_by_section.items():
        schemas_by_type = {name: references[model, "validation"] for name, model in models_by_type.items()}
        for component_type, schema in schemas_by_type.items():
            _add_collector_keys(schema, build_scope(section, component_type), definitions["$defs"])
        properties[section] = _build_section_schema(section, schemas_by_type)
    properties["connectors"] = {"type": ["object", "null"], "deprecated": True}
    properties["service"] = references[ServiceConfig, "validation"]
    _add_collector_keys(properties["service"], "service", definitions["$defs"])
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "otelproc",
        "type": "object",
        "properties": properties,
        "required": ["service"],
        "additionalProperties": False,
        **_relax_schema(definitions),
    }
