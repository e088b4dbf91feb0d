"""`otelproc validate`."""

from pathlib import Path

import click

from otelproc.cli.errors import handle_setup_errors
from otelproc.cli.help_text import format_examples


@click.command(epilog=format_examples("otelproc validate --config /etc/otelproc/config.yaml"))
@click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    required=True,
    help="Validate this configuration file.",
)
def validate(config_path: Path) -> None:
    """Validate a configuration file.

    A line is printed for each Collector setting that is mapped to a built-in feature or has no effect.
    The exit status is 1 if the file is invalid.
    """
    from otelproc.service.config import load_config

    with handle_setup_errors():
        config = load_config(config_path)
    for notice in config.notices:
        click.echo(notice)
    click.echo(f"{config_path}: ok")
