"""Prometheus's relabeling rules, with the semantics of its package model/relabel."""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from otelproc.component import ConfigModel
from otelproc.settings.regexes import compile_regex

LEGACY_LABEL_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_]*")
_TEMPLATE_REFERENCE = re.compile(r"\$(?:\$|\{(\w+)\}|(\w+))")
_ESCAPE_SEQUENCE = re.compile(r"\\Q.*?(?:\\E|$)|\\.", re.DOTALL)
_ACTIONS_WITHOUT_TARGET_LABEL = ("keep", "drop", "labelmap", "labeldrop", "labelkeep")
_REJECTED_KEYS_BY_ACTION = {
    **dict.fromkeys(("lowercase", "uppercase"), ("replacement",)),
    **dict.fromkeys(("keepequal", "dropequal"), ("regex", "modulus", "separator", "replacement")),
    **dict.fromkeys(
        ("labeldrop", "labelkeep"), ("source_labels", "target_label", "modulus", "separator", "replacement")
    ),
}

type _Groups = Mapping[str, str]
"""The text of each group of a match, by its number and by its name."""


@lru_cache(maxsize=1024)
def _compile_anchored_regex(regex: str) -> Any:
    if r"\C" in _ESCAPE_SEQUENCE.findall(regex):
        raise ValueError(r"not a valid RE2 regular expression: \C is not supported")
    return compile_regex(f"^(?s:{regex})$")


def _validate_regex(regex: str) -> str:
    _compile_anchored_regex(regex)
    return regex


def validate_utf8(text: str) -> str:
    """An escape sequence in YAML or JSON can produce a lone surrogate, which has no encoding."""
    if re.search("[\ud800-\udfff]", text):
        raise ValueError(f"the text {text[:30]!a} is not valid UTF-8")
    return text


_NullableString = Annotated[
    str, AfterValidator(validate_utf8), BeforeValidator(lambda value: "" if value is None else value)
]
"""As in Prometheus, a key without a value is the empty string, not the default."""


class RelabelConfig(ConfigModel):
    action: Annotated[
        Literal[
            "replace",
            "keep",
            "drop",
            "keepequal",
            "dropequal",
            "hashmod",
            "labelmap",
            "labeldrop",
            "labelkeep",
            "lowercase",
            "uppercase",
        ],
        BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value),
    ] = "replace"
    """The operation that the rule performs."""
    source_labels: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """The labels whose values are joined to form the rule's input."""
    separator: _NullableString = ";"
    """The text between the values of `source_labels`."""
    regex: Annotated[_NullableString, AfterValidator(_validate_regex)] = "(.*)"
    """An RE2 regular expression that must match the whole input, or the whole label name for `labelmap`,
    `labeldrop` and `labelkeep`."""
    target_label: _NullableString = ""
    """The label that the rule sets, or with which `keepequal` and `dropequal` compare the input."""
    replacement: _NullableString = "$1"
    """The new value for `replace`, or the new label name for `labelmap`. `$1` and `$name` stand for groups
    of `regex`. In a config file, write `$${1}` for `${1}`."""
    modulus: int = Field(0, ge=0)
    """The divisor of the input's hash for `hashmod`."""

    @model_validator(mode="after")
    def _validate_keys_of_action(self) -> Self:
        if self.action == "hashmod" and not self.modulus:
            raise ValueError("the action hashmod requires a positive modulus")
        if self.action not in _ACTIONS_WITHOUT_TARGET_LABEL and not self.target_label:
            raise ValueError(f"the action {self.action} requires target_label")
        if self.action == "labelmap" and not self.replacement:
            raise ValueError("the action labelmap requires a replacement that is not empty")
        for key in _REJECTED_KEYS_BY_ACTION.get(self.action, ()):
            if getattr(self, key) != RelabelConfig.model_fields[key].default:
                raise ValueError(f"the action {self.action} does not use {key}; remove that key")
        return self


def _expand_template(template: str, groups: _Groups) -> str:
    """Expand like Go's Regexp.Expand: a name is as long as possible, and an unknown one is empty."""

    def expand_reference(reference: re.Match[str]) -> str:
        name = reference[1] or reference[2]
        return groups.get(name, "") if name else "$"

    return _TEMPLATE_REFERENCE.sub(expand_reference, template) if "$" in template else template


def _convert_to_lowercase(text: str) -> str:
    """Go maps each character to exactly one, regardless of its context. `str.lower` does neither."""
    return "".join([character.lower()[0] for character in text])


def _convert_to_uppercase(text: str) -> str:
    """Go maps each character to exactly one, so "ß" is unchanged."""
    return "".join([min(character.upper(), character.title(), character, key=len) for character in text])


class _LabelBuilder:
    """Labels in the iteration order of Prometheus's labels.Builder: unmodified ones precede modified ones.

    The order determines which value remains if `labelmap` maps several labels to one name.
    """

    def __init__(self, labels: Mapping[str, str], modified_names: Collection[str]) -> None:
        self._unmodified_names = labels.keys() - modified_names
        names = (*sorted(self._unmodified_names), *modified_names)
        self.labels = {name: labels[name] for name in names if labels[name]}

    def set_label(self, name: str, value: str) -> None:
        """An empty `value` removes the label."""
        if not value or name in self._unmodified_names:
            self._unmodified_names.discard(name)
            self.labels.pop(name, None)
        if value:
            self.labels[name] = value


class Relabeler:
    """Applies rules to label sets. It caches every match, so use an instance for only one group of sets."""

    def __init__(self, rules: Sequence[RelabelConfig], *, requires_legacy_names: bool = False) -> None:
        self._rules = rules
        self._requires_legacy_names = requires_legacy_names
        self._groups_by_input: dict[tuple[str, str], _Groups] = {}

    def apply_rules(
        self, labels: Mapping[str, str], target_label_names: Collection[str] = ()
    ) -> dict[str, str] | None:
        """Return the new labels, or None if a rule drops the set.

        `target_label_names` are those of `labels` that were added to a scraped series, in that order.
        """
        builder = _LabelBuilder(labels, target_label_names)
        return builder.labels if all(self._apply_rule(rule, builder) for rule in self._rules) else None

    def is_valid_label_name(self, name: str) -> bool:
        return bool(LEGACY_LABEL_NAME.fullmatch(name) if self._requires_legacy_names else name)

    def _match_regex(self, regex: str, text: str) -> _Groups:
        """The result is empty if `regex` does not match."""
        groups = self._groups_by_input.get((regex, text))
        if groups is None:
            groups = {}
            if match := _compile_anchored_regex(regex).search(text):
                numbered_groups = enumerate((match[0], *match.groups("")))
                groups = match.groupdict("") | {str(number): group for number, group in numbered_groups}
            self._groups_by_input[regex, text] = groups
        return groups

    def _apply_rule(self, rule: RelabelConfig, builder: _LabelBuilder) -> bool:
        """Return False if `rule` drops the label set."""
        labels = builder.labels
        text = rule.separator.join([labels.get(name, "") for name in rule.source_labels])
        match rule.action:
            case "keep" | "drop":
                return bool(self._match_regex(rule.regex, text)) == (rule.action == "keep")
            case "keepequal" | "dropequal":
                return (labels.get(rule.target_label, "") == text) == (rule.action == "keepequal")
            case "replace":
                if groups := self._match_regex(rule.regex, text):
                    name = _expand_template(rule.target_label, groups)
                    if self.is_valid_label_name(name):
                        builder.set_label(name, _expand_template(rule.replacement, groups))
            case "lowercase":
                builder.set_label(rule.target_label, _convert_to_lowercase(text))
            case "uppercase":
                builder.set_label(rule.target_label, _convert_to_uppercase(text))
            case "hashmod":
                digest = hashlib.md5(text.encode(), usedforsecurity=False).digest()
                builder.set_label(rule.target_label, str(int.from_bytes(digest[8:]) % rule.modulus))
            case "labelmap":
                for name, value in list(labels.items()):
                    if groups := self._match_regex(rule.regex, name):
                        builder.set_label(_expand_template(rule.replacement, groups), value)
            case "labeldrop" | "labelkeep":
                for name in list(labels):
                    if bool(self._match_regex(rule.regex, name)) == (rule.action == "labeldrop"):
                        builder.set_label(name, "")
        return True
