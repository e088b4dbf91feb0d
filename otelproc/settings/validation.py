"""Validate a section of a config against its model.

Error messages give the file, line and key. They omit the value, because it may be a secret.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from otelproc.settings.yaml_document import InvalidReference, KeyPath, YamlDocument, iter_scalars

MAX_REPORTED_ERRORS = 50
_MIN_LENGTH_FOR_TWO_EDITS = 9
_MESSAGES_BY_ERROR_TYPE = {
    "missing": "this key is required",
    "model_type": "expected a mapping of keys to values",
    "dict_type": "expected a mapping of keys to values",
    "list_type": "expected a list",
    "tuple_type": "expected a list",
    "string_type": "expected a string",
    "path_type": "expected a path",
    "bool_parsing": "expected true or false",
    "int_parsing": "expected an integer",
    "too_short": "expected at least one entry",
}


def find_near_miss(unknown_key: str, valid_keys: Iterable[str]) -> str | None:
    """Return the valid key that differs from `unknown_key` in one character, or in two if it is long."""
    import difflib  # A valid config does not need it.

    def count_edits(valid_key: str) -> int:
        blocks = difflib.SequenceMatcher(None, unknown_key.lower(), valid_key.lower()).get_matching_blocks()
        return max(len(unknown_key), len(valid_key)) - sum(block.size for block in blocks)

    max_edit_count = 2 if len(unknown_key) >= _MIN_LENGTH_FOR_TWO_EDITS else 1
    candidates = [(count_edits(key), key) for key in valid_keys if abs(len(key) - len(unknown_key)) <= 2]
    edit_count, closest_key = min(candidates, default=(0, None))
    return closest_key if edit_count <= max_edit_count else None


def suggest_key(unknown_key: str, valid_keys: Collection[str]) -> str:
    """Return advice that names the correct spelling of a near miss, or else all valid keys."""
    if near_miss := find_near_miss(unknown_key, valid_keys):
        return f"did you mean {near_miss!r}?"
    return f"use one of: {', '.join(sorted(valid_keys))}" if valid_keys else "no keys are valid here"


def _iter_models(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield the models in a type annotation, including those in unions and containers."""
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_models(argument)


def get_models_by_key(model: type[BaseModel]) -> dict[str, type[BaseModel] | None]:
    """Map each key of `model` to the model of its section or list entries, or to None if it has none."""
    return {
        field.alias or name: next(_iter_models(field.annotation), None)
        for name, field in model.model_fields.items()
        if not field.exclude
    }


def _list_valid_keys(model: type[BaseModel], path: Sequence[str | int]) -> list[str]:
    """Return the keys of the section at `path`, which is relative to `model`."""
    for key in path:
        model = get_models_by_key(model).get(str(key)) or model
    return list(get_models_by_key(model))


def _list_prefixes(path: KeyPath) -> list[KeyPath]:
    """Return `path` and the paths of the sections that contain it, longest first."""
    return [path[:length] for length in range(len(path), -1, -1)]


def _format_pydantic_message(message: str) -> str:
    # If a validator builds another model, that model's error quotes its input, which must be removed.
    redacted_message = re.sub(r"(?s)^.*Value error, | \[type=.*", "", message)
    return re.sub(r"^(Input|String) should", "must", redacted_message)


class ConfigValidator:
    """Collects the errors and notices of one config file, so that they are reported together."""

    def __init__(self, document: YamlDocument) -> None:
        self.document = document
        self._errors: list[tuple[int, str]] = []
        self._notices: list[tuple[int, str]] = []
        self.context: dict[str, Any] = {}
        """The validation context that pydantic passes to validators."""
        self.source_paths: dict[KeyPath, KeyPath] = {}
        """The path in the file of each value that was moved before validation, by its new path."""
        self.message_overrides: dict[KeyPath, str] = {}
        """The message that replaces a model's error at a path."""
        self.suppressed_paths: set[KeyPath] = set()
        """Errors at or below these paths are omitted, because their cause is reported elsewhere."""

    @property
    def errors(self) -> list[str]:
        return [text for _, text in self._errors]

    @property
    def error_count(self) -> int:
        return len(self._errors)

    def _locate_message(self, path: KeyPath, message: str) -> tuple[int, str]:
        for prefix in _list_prefixes(path):
            if prefix in self.source_paths:
                path = (*self.source_paths[prefix], *path[len(prefix) :])
                break
        return self.document.find_line_number(path), self.document.format_error(path, message)

    def add_error(self, path: Sequence[str | int], message: str) -> None:
        if self.suppressed_paths.isdisjoint(_list_prefixes(tuple(path))):
            self._errors.append(self._locate_message(tuple(path), message))

    def add_notice(self, path: KeyPath, message: str) -> None:
        self._notices.append(self._locate_message(path, message))

    def list_notices(self) -> list[str]:
        return [text for _, text in sorted(self._notices, key=lambda notice: notice[0])]

    def format_errors(self) -> str:
        """Return one line for each error, in the order of the file. If the list is cut, say by how many."""
        lines = [text for _, text in sorted(self._errors, key=lambda error: error[0])]
        if len(lines) > MAX_REPORTED_ERRORS:
            summary = (
                f"{self.document.name}: only the first {MAX_REPORTED_ERRORS} of {len(lines)} errors are shown"
            )
            lines = [*lines[:MAX_REPORTED_ERRORS], summary]
        return "\n".join(lines)

    def validate_section[Model: BaseModel](
        self, model: type[Model], value: object, path: KeyPath
    ) -> Model | None:
        """Return `value` as an instance of `model`. If it is invalid, add its errors and return None."""
        unexpanded_paths = self._report_invalid_references(value, path)
        try:
            section = model.model_validate(value, context=self.context)
        except ValidationError as error:
            # A section that checks its keys together would complain about the unexpanded text.
            self._report_model_errors(model, error, path, {path[:-1] for path in unexpanded_paths})
            return None
        return None if unexpanded_paths else section

    def _report_invalid_references(self, value: object, path: KeyPath) -> list[KeyPath]:
        unexpanded_paths = []
        for scalar_path, text in iter_scalars(value, path):
            if isinstance(text, InvalidReference):
                unexpanded_paths.append(scalar_path)
                if self.message_overrides.keys().isdisjoint(_list_prefixes(scalar_path)):
                    self.add_error(scalar_path, text.reason)
                    self.suppressed_paths.add(scalar_path)
        return unexpanded_paths

    def _report_model_errors(
        self, model: type[BaseModel], error: ValidationError, path: KeyPath, unchecked_paths: set[KeyPath]
    ) -> None:
        details = error.errors(include_input=False, include_url=False)
        parent_locations = {prefix for detail in details for prefix in _list_prefixes(detail["loc"])[1:]}
        misspelled_locations: set[KeyPath] = set()
        # Unknown keys are handled first, because a misspelled key also causes a "required" error.
        for detail in sorted(details, key=lambda detail: detail["type"] != "extra_forbidden"):
            location = detail["loc"]
            error_type = detail["type"]
            error_path = (*path, *(key for key in location if key != "[key]"))
            if error_path in self.message_overrides:
                message = self.message_overrides[error_path]
            elif error_type == "extra_forbidden":
                valid_keys = _list_valid_keys(model, location[:-1])
                message = f"unknown key; {suggest_key(str(location[-1]), valid_keys)}"
                if near_miss := find_near_miss(str(location[-1]), valid_keys):
                    misspelled_locations.add((*location[:-1], near_miss))
            elif (
                (error_type == "missing" and location in misspelled_locations)
                or (error_type == "too_short" and location in parent_locations)
                or (error_type == "value_error" and error_path in unchecked_paths)
            ):
                continue
            else:
                message = _MESSAGES_BY_ERROR_TYPE.get(error_type) or _format_pydantic_message(detail["msg"])
            self.add_error(error_path, message)
