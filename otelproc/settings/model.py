"""The base class of all config models, and the value types that they share."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from otelproc.settings.durations import parse_duration

MIB = 1 << 20


class SetupError(Exception):
    """A problem that the operator must fix. The message is printed verbatim, without a traceback."""


def _convert_null_to_mapping(value: object) -> object:
    """Treat a YAML key without a value as a section in which every option has its default."""
    return {} if value is None else value


class ConfigModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _use_defaults_for_null(cls, value: object) -> object:
        return _convert_null_to_mapping(value)


Duration = Annotated[
    float, BeforeValidator(parse_duration), Field(ge=0, le=1e9), WithJsonSchema({"type": "string"})
]
"""A duration in seconds. The config file gives it as a number or as a string such as `1m30s`."""
PositiveDuration = Annotated[Duration, Field(gt=0)]

EnabledByPresence = BeforeValidator(_convert_null_to_mapping)
"""Annotates an optional section that is enabled if its key is present, even without a value."""
