"""The examples at the end of a command's help text."""

_PARAGRAPH_PREFIX = "\b\nExamples:"
"""click does not rewrap a paragraph that starts with a backspace character."""


def format_examples(*command_lines: str) -> str:
    """Return the `epilog` of a click command."""
    return "\n  ".join((_PARAGRAPH_PREFIX, *command_lines))


def list_examples(help_text: str) -> list[str]:
    """Return the command lines that follow the heading of the examples in `help_text`."""
    _, _, examples = help_text.partition("Examples:")
    return [line.strip() for line in examples.splitlines() if line.strip().startswith("otelproc ")]
