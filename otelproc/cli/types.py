"""Click parameter types for durations and timestamps, which convert to seconds, and for lists of keys."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import click

from otelproc.settings.durations import parse_duration
from otelproc.settings.timestamps import parse_timestamp

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


class _DurationType(click.ParamType[float]):
    name = "duration"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return float(parse_duration(value))  # type: ignore[arg-type]
        except ValueError as error:
            self.fail(str(error), param, ctx)


class _DurationWithUnitType(_DurationType):
    """Rejects a bare number, which means minutes in Slurm but seconds in a configuration file."""

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = str(value).strip()
        if text.replace(".", "", 1).isdecimal():
            self.fail(f"{text} has no unit; write, for example, {text}m or {text}s", param, ctx)
        return super().convert(value, param, ctx)


class _TimestampType(click.ParamType[float]):
    name = "time"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return parse_timestamp(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


class KeyListType(click.ParamType[str]):
    """A comma-separated list, for which `parse_list` must not raise ValueError. It stays a string."""

    name = "keys"

    def __init__(self, parse_list: Callable[[str], object], completions: Iterable[str]) -> None:
        self._parse_list = parse_list
        self._completions = completions

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            self._parse_list(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)
        return str(value)

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        from click.shell_completion import CompletionItem

        head, separator, prefix = incomplete.rpartition(",")
        return [CompletionItem(head + separator + key) for key in self._completions if key.startswith(prefix)]


DURATION_TYPE = _DurationType()
DURATION_WITH_UNIT_TYPE = _DurationWithUnitType()
TIMESTAMP_TYPE = _TimestampType()
