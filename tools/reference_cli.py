"""The reference of the command line, from its click definitions."""

import inspect
import re

import click
from markdown_table import format_table

from otelproc.cli import main
from otelproc.cli.help_text import list_examples


def _format_option(option: click.Option, context: click.Context) -> tuple[str, str, str]:
    usage = ", ".join((*option.opts, *option.secondary_opts))
    if not option.is_flag:
        usage += f" {option.make_metavar(context)}".replace("|", ", ")
    has_default = type(option.default) in (str, int, float) and option.default != ""
    default = f"`{option.default}`" if has_default else ""
    meaning = " ".join((option.help or "").split())
    # A default that depends on other options is stated in the help text.
    if match := re.fullmatch(r"(.*) \[default: (.*)\]", meaning):
        meaning, default = match.groups()
    if option.envvar:
        meaning += f" `${option.envvar}` also sets it."
    return f"`{usage}`", default, meaning


def format_commands() -> str:
    sections = []
    for name, command in main.commands.items():
        context = click.Context(command, info_name=name)
        usage = " ".join(("otelproc", name, *command.collect_usage_pieces(context)))
        description = inspect.cleandoc(command.help or "").replace("\b\n", "")
        sections.append(f"## {name}\n\n```text\n{usage}\n```\n\n{description}\n\n")
        if command.epilog:
            sections.append(f"```text\n{'\n'.join(list_examples(command.epilog))}\n```\n\n")
        options = [
            option for option in command.params if isinstance(option, click.Option) and not option.hidden
        ]
        if options:
            rows = [_format_option(option, context) for option in options]
            sections.append(format_table(("Option", "Default", "Meaning"), rows) + "\n")
    return "".join(sections).rstrip() + "\n"
