"""Rewrite a section of a Collector config by the tables in `collector_rules`, before it is validated."""

from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from otelproc.service import collector_rules
from otelproc.service.collector_rules import Flattened, Ignored, KeyRule, Unsupported
from otelproc.settings.validation import ConfigValidator, get_models_by_key
from otelproc.settings.yaml_document import KeyPath


def build_scope(section: str, component_id: str) -> str:
    component_type = component_id.partition("/")[0]
    return f"{section}.{collector_rules.CANONICAL_TYPES.get(component_type, component_type)}"


@lru_cache(maxsize=256)
def find_key_rules(scope: str) -> dict[str, KeyRule]:
    """Return the rules for the keys of a section. `scope` is its path, without names and list indices."""
    return {
        key: rule
        for pattern, rules in collector_rules.KEY_RULES
        if fnmatchcase(scope, pattern)
        for keys, rule in rules.items()
        for key in keys.split()
    }


def translate_section(
    validator: ConfigValidator, model: type[BaseModel], value: object, path: KeyPath
) -> object:
    """Return a copy of `value`, which is a component or `service`, with only keys that `model` should see.

    An unsupported key is kept, so that `model` rejects it and skips the checks that depend on it.
    """
    scope = build_scope(str(path[0]), str(path[1])) if len(path) > 1 else str(path[0])
    return _translate_value(validator, model, value, path, scope)


def _translate_value(
    validator: ConfigValidator, model: type[BaseModel], value: object, path: KeyPath, scope: str
) -> object:
    if isinstance(value, list):
        return [
            _translate_value(validator, model, item, (*path, index), scope)
            for index, item in enumerate(value)
        ]
    if not isinstance(value, dict):
        return value
    models_by_key = get_models_by_key(model)
    rules = find_key_rules(scope)
    section = dict(value)
    for key in value:
        if isinstance(rule := rules.get(key), Flattened) and key not in models_by_key:
            _flatten_subsection(validator, section, (*path, key), rule)
    if scope.endswith(".sending_queue"):
        _remove_counted_queue_size(validator, section, path)
    for key, item in list(section.items()):
        rule = rules.get(key)
        key_path = (*path, key)
        # A model's own key takes precedence, so that a rule cannot disable a feature.
        if key in models_by_key:
            if nested_model := models_by_key[key]:
                section[key] = _translate_value(validator, nested_model, item, key_path, f"{scope}.{key}")
            elif isinstance(rule, Unsupported) and item in rule.values:
                validator.message_overrides[key_path] = f"{item} is not supported; {rule.alternative}"
        elif isinstance(rule, Ignored) and (rule.accepts_value is None or rule.accepts_value(item)):
            validator.add_notice(key_path, rule.notice)
            del section[key]
        elif isinstance(rule, Ignored):
            validator.message_overrides[key_path] = f"this value is not supported; {rule.alternative}"
        elif isinstance(rule, Unsupported):
            validator.message_overrides[key_path] = f"not supported; {rule.alternative}"
    return section


def _flatten_subsection(
    validator: ConfigValidator, section: dict[str, Any], key_path: KeyPath, rule: Flattened
) -> None:
    key = str(key_path[-1])
    if not isinstance(section[key], dict | None):
        validator.message_overrides[key_path] = "expected a mapping of keys to values"
        return
    subsection = section.pop(key) or {}
    section |= subsection
    validator.source_paths |= {(*key_path[:-1], name): (*key_path, name) for name in subsection}
    validator.add_notice(key_path, rule.notice)


def _remove_counted_queue_size(validator: ConfigValidator, queue: dict[str, Any], path: KeyPath) -> None:
    """Remove a size in requests or items, which would be far too small as a number of bytes."""
    sizer = queue.get("sizer", "requests")
    keys = [key for key in ("queue_size", "sizer") if key in queue]
    if keys and sizer in collector_rules.COUNTING_SIZERS:
        validator.add_notice((*path, keys[0]), collector_rules.QUEUE_SIZE_NOTICE)
        for key in keys:
            del queue[key]
