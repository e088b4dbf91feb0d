"""The reference of the config keys, from the config models."""

import json
import types
from collections.abc import Iterator
from datetime import datetime
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal, TypeAliasType, Union, get_args, get_origin

from markdown_table import format_table
from pydantic import SecretStr
from pydantic.fields import FieldInfo

from otelproc.component import QueueConfig
from otelproc.policies.config import Policy
from otelproc.prometheus.translator import TranslationConfig
from otelproc.service.config import ServiceConfig
from otelproc.service.schema import load_config_models
from otelproc.settings.durations import parse_duration
from otelproc.settings.model import ConfigModel
from otelproc.transport.config import ClientConfig, ServerConfig

SHARED_MODELS = {
    "Servers": ServerConfig,
    "Clients": ClientConfig,
    "Queues": QueueConfig,
    "Translation": TranslationConfig,
}
_HEADINGS = ("Key", "Type", "Default", "Meaning")
_TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    Path: "path",
    SecretStr: "secret",
    datetime: "date and time",
}
_DURATION_UNITS = {"d": 86400, "h": 3600, "m": 60}
_SIZE_UNITS = {"GiB": 1 << 30, "MiB": 1 << 20}


def _get_annotation(field: FieldInfo) -> object:
    return Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation


def _describe_type(annotation: object) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return _describe_type(annotation.__value__)
    if origin is Annotated:
        is_duration = any(getattr(marker, "func", None) is parse_duration for marker in arguments[1:])
        return "duration" if is_duration else _describe_type(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin in (Union, types.UnionType):
        return " or ".join(
            dict.fromkeys(_describe_type(member) for member in arguments if member is not types.NoneType)
        )
    if origin is dict:
        return f"map of {_describe_type(arguments[1])}"
    if origin in (tuple, list, frozenset):
        return f"list of {_describe_type(arguments[0])}"
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return ", ".join(f"`{member.value}`" for member in annotation)
    return _TYPE_NAMES.get(annotation, "section")


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value, type_name = field.default, _describe_type(_get_annotation(field))
    if field.default_factory or value in (None, (), {}, "") or isinstance(value, ConfigModel):
        return ""
    if type_name == "duration":
        unit = next(
            (unit for unit, seconds in _DURATION_UNITS.items() if value and value % seconds == 0), "s"
        )
        return f"`{value / _DURATION_UNITS.get(unit, 1):g}{unit}`"
    if type_name == "integer":
        for unit, size in _SIZE_UNITS.items():
            if value and value % size == 0:
                return f"`{value}` ({value // size} {unit})"
    if isinstance(value, str | Path):
        return f"`{value}`"
    return f"`{json.dumps(sorted(value) if isinstance(value, frozenset) else value, default=str)}`"


def _find_nested_model(annotation: object, path: str = "") -> tuple[type[ConfigModel], str] | None:
    """Return the model inside `annotation`, and the part of the key path that leads to it."""
    if isinstance(annotation, type) and issubclass(annotation, ConfigModel):
        return annotation, path
    path += {dict: ".NAME", tuple: "[]"}.get(get_origin(annotation), "")
    return next(filter(None, (_find_nested_model(argument, path) for argument in get_args(annotation))), None)


def _list_shared_bases(model: type[ConfigModel]) -> dict[str, type[ConfigModel]]:
    return {
        title: base for title, base in SHARED_MODELS.items() if issubclass(model, base) and base is not model
    }


def iter_key_rows(model: type[ConfigModel], prefix: str = "") -> Iterator[tuple[str, str, str, str]]:
    """Yield a row for each key, except those that `model` inherits from a shared model."""
    shared_names = {name for base in _list_shared_bases(model).values() for name in base.model_fields}
    shared_names -= {"endpoint", *model.__annotations__}
    for name, field in model.model_fields.items():
        if name == "extension" or name in shared_names:
            continue
        key = prefix + (field.alias or name)
        nested = _find_nested_model(field.annotation)
        meaning = " ".join((field.description or "").split())
        if meaning or not nested:
            yield f"`{key}`", _describe_type(_get_annotation(field)), _format_default(field), meaning
        if nested and name not in ("basic_auth", "tls_config"):
            nested_model, path = nested
            yield from iter_key_rows(nested_model, f"{key}{path}.")


def _format_section(title: str, model: type[ConfigModel]) -> str:
    text = f"### {title}\n\n"
    if links := [f"[{name.lower()}](#{name.lower()})" for name in _list_shared_bases(model)]:
        text += f"It also takes the keys of {' and '.join(links)}.\n\n"
    if rows := list(iter_key_rows(model)):
        text += format_table(_HEADINGS, rows) + "\n"
    return text


def format_policy_keys() -> str:
    # A rule's exemptions have the keys of the top-level section.
    rows = [row for row in iter_key_rows(Policy) if not row[0].startswith("`rules.NAME.exempt.")]
    return format_table(_HEADINGS, rows)


def format_config_keys() -> str:
    sections = []
    for section, models_by_type in load_config_models().items():
        sections.append(f"## {section.title()}\n\n")
        for model in dict.fromkeys(models_by_type.values()):
            type_names = [name for name, candidate in models_by_type.items() if candidate is model]
            titles = type_names if section == "receivers" else [", ".join(type_names)]
            sections += [_format_section(title, model) for title in titles]
    sections += [
        "## Service\n\n",
        format_table(_HEADINGS, iter_key_rows(ServiceConfig)),
        "\n## Shared keys\n\n",
    ]
    sections += [_format_section(title, model) for title, model in SHARED_MODELS.items()]
    return "".join(sections).rstrip() + "\n"
