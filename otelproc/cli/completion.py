"""`otelproc completion`."""

import click
from click.shell_completion import get_completion_class

from otelproc.cli.help_text import format_examples


@click.command(epilog=format_examples("otelproc completion bash > /etc/bash_completion.d/otelproc"))
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell completion script.

    The script completes otelproc's commands and options in the given shell: bash, zsh or fish.
    """
    completion_class = get_completion_class(shell)
    assert completion_class
    completer = completion_class(context.find_root().command, {}, "otelproc", "_OTELPROC_COMPLETE")
    click.echo(completer.source())
