"""The Collector's actions on a set of attributes, for the `attributes` and `resource` processors."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, WithJsonSchema, model_validator

from otelproc.component import ConfigModel
from otelproc.pdata import typed_attributes
from otelproc.pdata.typed_attributes import TypedAttributes, decode_string, encode_string
from otelproc.settings.regexes import compile_regex

_WRITE_ACTIONS = ("insert", "update", "upsert")
_OPTIONS_BY_ACTION = {
    **dict.fromkeys(_WRITE_ACTIONS, ("value", "from_attribute", "default_value")),
    **dict.fromkeys(("delete", "hash", "extract"), ("pattern",)),
    "convert": ("converted_type",),
}
"""The keys that each action takes besides `key`."""
_CONVERTERS = {
    "string": typed_attributes.convert_to_string,
    "int": typed_attributes.convert_to_int,
    "double": typed_attributes.convert_to_double,
}


def reject_unsupported_keys(section: object, advice_by_key: Mapping[str, str]) -> object:
    """Return the raw `section`. Raise ValueError if it has any of the Collector's keys in `advice_by_key`."""
    keys = [key for key in advice_by_key if isinstance(section, dict) and key in section]
    if keys:
        raise ValueError("; ".join(f"{key} is not supported; {advice_by_key[key]}" for key in keys))
    return section


def _reject_collection(value: object) -> object:
    if isinstance(value, list | dict):
        raise ValueError("a list or a mapping is not supported as an attribute value; use a string")
    return value


ScalarText = Annotated[
    str,
    BeforeValidator(_reject_collection),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "boolean"}]}),
]
"""A YAML scalar of any type, as it is written."""


class ActionConfig(ConfigModel):
    action: Annotated[
        Literal["insert", "update", "upsert", "delete", "hash", "extract", "convert"],
        BeforeValidator(lambda action: str(action).lower()),
    ]
    """The [action](processors.md#actions) to apply."""
    key: str = ""
    """The attribute to which the action applies. `delete` and `hash` can have a `pattern` instead."""
    value: ScalarText | None = None
    """The string that `insert`, `update` or `upsert` writes."""
    from_attribute: str = ""
    """The attribute whose value is written instead of `value`."""
    default_value: ScalarText | None = None
    """The string that is written if `value` is not set and `from_attribute` is absent."""
    pattern: str = ""
    """An RE2 expression. `delete` and `hash` search for it in the keys, and `extract` in the value."""
    converted_type: Literal["string", "int", "double"] | None = None
    """The type to which `convert` converts the value."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unsupported_keys(cls, section: object) -> object:
        return reject_unsupported_keys(section, {"from_context": "use value or from_attribute"})

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        given_options = self.model_dump(exclude_defaults=True, exclude={"action", "key"}).keys()
        valid_options = _OPTIONS_BY_ACTION[self.action]
        if unused_options := sorted(given_options - set(valid_options)):
            raise ValueError(f"{self.action} does not use {' or '.join(unused_options)}; remove it")
        if self.action in ("delete", "hash"):
            if not (self.key or self.pattern):
                raise ValueError(f"{self.action} needs key or pattern")
        elif not self.key:
            raise ValueError(f"{self.action} needs key")
        elif not given_options:
            raise ValueError(f"{self.action} needs {' or '.join(valid_options)}")
        if {"value", "from_attribute"} <= given_options:
            raise ValueError("set only one of value and from_attribute")
        regex = compile_regex(self.pattern)
        if self.action == "extract" and not 0 < len(regex.groupindex) == regex.groups:
            raise ValueError("pattern needs groups, each with a distinct name, as in (?P<rack>r[0-9]+)")
        return self


class Action:
    def __init__(self, config: ActionConfig) -> None:
        self._config = config
        self._key = config.key
        literal = config.default_value if config.value is None else config.value
        self._literal = None if literal is None else encode_string(literal)
        self._regex = compile_regex(config.pattern) if config.pattern else None
        self._group_names: Sequence[str] = list(self._regex.groupindex) if self._regex else ()
        self._is_key_matched: Callable[[str], bool] = lru_cache(maxsize=1024)(self._search_key)

    def _search_key(self, key: str) -> bool:
        return bool(self._regex and self._regex.search(key))

    def uses_key(self, key: str) -> bool:
        """Return False only if the action neither reads nor writes the attribute `key`."""
        return key in (self._key, self._config.from_attribute, *self._group_names) or self._is_key_matched(
            key
        )

    def apply_to_attributes(self, attributes: TypedAttributes, job_keys: set[str]) -> None:
        """Modify `attributes`, and update `job_keys`: the keys whose value or presence depends on the job."""
        match self._config.action:
            case "delete":
                for key in self._select_keys(attributes):
                    attributes.pop(key, None)
            case "hash":
                for key in self._select_keys(attributes):
                    attributes[key] = typed_attributes.hash_value(attributes[key])
            case "extract":
                self._write_values(attributes, job_keys, self._key, self._extract_values(attributes))
            case "convert":
                if self._key in attributes and self._config.converted_type:
                    attributes[self._key] = _CONVERTERS[self._config.converted_type](attributes[self._key])
            case action if action == "upsert" or (self._key in attributes) == (action == "update"):
                source_key = self._config.from_attribute
                value = attributes.get(source_key, self._literal) if source_key else self._literal
                self._write_values(attributes, job_keys, source_key, {self._key: value})

    def _select_keys(self, attributes: TypedAttributes) -> list[str]:
        """A key that both `key` and `pattern` select is listed twice, as the Collector hashes it twice."""
        keys = [self._key] if self._key in attributes else []
        return [*keys, *filter(self._is_key_matched, attributes)] if self._regex else keys

    def _extract_values(self, attributes: TypedAttributes) -> Mapping[str, bytes | None]:
        text = decode_string(attributes.get(self._key, b""))
        if text is not None and self._regex and (match := self._regex.search(text)):
            return {name: encode_string(match[name] or "") for name in self._group_names}
        return dict.fromkeys(self._group_names)

    @staticmethod
    def _write_values(
        attributes: TypedAttributes, job_keys: set[str], source_key: str, values: Mapping[str, bytes | None]
    ) -> None:
        """Write the `values` that are not None. They were derived from `source_key`, if it is present."""
        for key, value in values.items():
            if source_key in job_keys:
                # An absent key also depends on the job, because a job would supply its value.
                if value is not None or key not in attributes:
                    job_keys.add(key)
            elif value is not None and source_key in attributes:
                job_keys.discard(key)
            if value is not None:
                attributes[key] = value
