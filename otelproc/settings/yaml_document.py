"""Parse YAML into lists, dicts and strings, expand `${...}` references, and record the line of each key.

Scalars remain strings. The config models convert them, so the field's type determines the meaning of
values such as `0123` and `no`.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from otelproc.settings.files import read_text
from otelproc.settings.model import SetupError

type KeyPath = tuple[str | int, ...]

MAX_DEPTH = 32
MAX_VALUE_COUNT = 200_000
_TOO_DEEP_MESSAGE = f"nested more than {MAX_DEPTH} levels deep"
_MERGE_KEY = "<<"
_MAX_OPENING_BRACKETS_LENGTH = 1000
_OPENING_BRACKETS_PATTERN = re.compile(r"[\[{](?:\s*[\[{])+")
_REFERENCE_PATTERN = re.compile(r"\$\$|\$\{([^{}]*)\}")
_VARIABLE_PATTERN = re.compile(r"(?:env:)?([A-Za-z_]\w*)(?::-(.*))?", re.DOTALL)
_GROUP_TEMPLATE_KEYS = {"replacement", "target_label"}
"""The keys of a relabeling rule in which Prometheus reads `${NAME}` as a capture group."""


class InvalidReference(str):
    """The unexpanded text of a scalar with a `${...}` reference that cannot be expanded."""

    reason = ""


def iter_scalars(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """Yield each string in `value` with its path, which starts with `path`."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iter_scalars(item, (*path, key))


def _parse_nodes(text: str, file_name: str) -> Node | None:
    """Return the root node of `text`, or None if it is empty. Raise SetupError for a syntax error."""
    text = re.sub(r"[ \t]+$", "", text, flags=re.MULTILINE)
    # Parsing time is quadratic in the nesting depth, so extreme nesting is rejected before parsing.
    if max(map(len, _OPENING_BRACKETS_PATTERN.findall(text)), default=0) > _MAX_OPENING_BRACKETS_LENGTH:
        raise SetupError(f"{file_name}:1: {_TOO_DEEP_MESSAGE}")
    try:
        root: Node | None = YAML(typ="safe", pure=True).compose(text)
    except MarkedYAMLError as error:
        # str(error) includes the source line, which may contain a secret. So may a long quoted string.
        problem = re.sub(r" ?'[^']{12,}'", "", f"{error.context or ''} {error.problem}".strip())
        line_number = (error.problem_mark or error.context_mark).line + 1
        hint = "; inside [] or {}, quote values that contain brackets" if "flow" in problem else ""
        raise SetupError(f"{file_name}:{line_number}: not valid YAML: {problem}{hint}") from None
    except (YAMLError, AssertionError) as error:
        line_number = text.count("\n", 0, getattr(error, "position", 0)) + 1
        reason = getattr(error, "reason", "invalid header")
        raise SetupError(f"{file_name}:{line_number}: not valid YAML: {reason}") from None
    except RecursionError:
        raise SetupError(f"{file_name}:1: {_TOO_DEEP_MESSAGE}") from None
    return root


def _expand_reference(match: re.Match[str], path: KeyPath) -> str:
    reference = match[1]
    if reference is None:  # The match is the escape sequence `$$`.
        return "$"
    if reference.startswith("file:"):
        return read_text(Path(reference.removeprefix("file:"))).strip()
    may_be_group_name = reference.isidentifier() and not _GROUP_TEMPLATE_KEYS.isdisjoint(path[-1:])
    if reference.isdecimal() or (may_be_group_name and reference not in os.environ):
        raise SetupError(
            f"${{{reference}}} is read as an environment variable; "
            f"write $${{{reference}}} for a capture group, as in the Collector"
        )
    variable_match = _VARIABLE_PATTERN.fullmatch(reference)
    if not variable_match:
        raise SetupError("expected ${env:NAME} or ${file:PATH}; write $$ for a literal dollar sign")
    variable_name, default = variable_match.groups()
    value: str | None = os.environ.get(variable_name, default)
    if value is None:
        raise SetupError(
            f"the environment variable {variable_name} is not set; "
            f"set it, or give a default with ${{env:{variable_name}:-DEFAULT}}"
        )
    return value


class YamlDocument:
    def __init__(
        self, text: str, name: str, *, expand_references: bool = True, defer_reference_errors: bool = False
    ) -> None:
        """Parse `text`. `name` is the file name that error messages show.

        With `defer_reference_errors`, a scalar that cannot be expanded becomes an InvalidReference, which
        ConfigValidator reports together with the other errors.
        """
        self._defer_reference_errors = defer_reference_errors
        self.name = name
        self._expand_references = expand_references
        self._line_numbers: dict[KeyPath, int] = {}
        self._value_count = 0
        root = _parse_nodes(text, name)
        self.data: Any = None if root is None else self._convert_node(root, ())

    @classmethod
    def from_file(cls, path: Path, *, expand_references: bool = True) -> Self:
        return cls(read_text(path), str(path), expand_references=expand_references)

    def format_error(self, path: Sequence[str | int], message: str) -> str:
        """Prefix `message` with the file name, the line number and the dotted form of `path`."""
        location = f"{self.name}:{self.find_line_number(tuple(path))}"
        dotted_path = ".".join(str(key) if str(key).isprintable() else repr(key) for key in path)
        return f"{location}: {dotted_path}: {message}" if dotted_path else f"{location}: {message}"

    def find_line_number(self, path: KeyPath) -> int:
        """Return the line of the longest prefix of `path` that exists in the document."""
        while path and path not in self._line_numbers:
            path = path[:-1]
        return self._line_numbers.get(path, 1)

    def _convert_node(self, node: Node, path: KeyPath) -> Any:
        self._line_numbers.setdefault(path, node.start_mark.line + 1)
        self._value_count += 1
        if self._value_count > MAX_VALUE_COUNT:
            raise SetupError(self.format_error(path[:3], f"the file has over {MAX_VALUE_COUNT:,} values"))
        if len(path) > MAX_DEPTH:
            raise SetupError(self.format_error(path[:3], _TOO_DEEP_MESSAGE))
        if isinstance(node, MappingNode):
            return self._convert_mapping(node, path)
        if isinstance(node, SequenceNode):
            return [self._convert_node(item, (*path, index)) for index, item in enumerate(node.value)]
        if str(node.tag).endswith(":null"):
            return None
        if not self._expand_references:
            return node.value
        try:
            return _REFERENCE_PATTERN.sub(lambda match: _expand_reference(match, path), node.value)
        except SetupError as error:
            if not self._defer_reference_errors:
                raise SetupError(self.format_error(path, str(error))) from None
            invalid_reference = InvalidReference(node.value)
            invalid_reference.reason = str(error)
            return invalid_reference

    def _convert_mapping(self, node: MappingNode, path: KeyPath) -> dict[str, Any]:
        explicit_entries: dict[str, Any] = {}
        merged_entries: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = key_node.value
            line_number = key_node.start_mark.line + 1
            if not isinstance(key, str):
                raise SetupError(f"{self.name}:{line_number}: a key must be a string; quote it")
            key_path = (*path, key)
            self._line_numbers[key_path] = line_number
            if key in explicit_entries:
                raise SetupError(self.format_error(key_path, "duplicate key; remove one occurrence"))
            value = self._convert_node(value_node, key_path)
            if key != _MERGE_KEY:
                explicit_entries[key] = value
                continue
            merge_sources = value if isinstance(value, list) else [value]
            for source in merge_sources:
                if not isinstance(source, dict):
                    raise SetupError(self.format_error(key_path, "only mappings can be merged"))
                merged_entries = source | merged_entries
        return merged_entries | explicit_entries
