"""`otelproc schema`."""

import click

from otelproc.cli.help_text import format_examples


@click.command(epilog=format_examples("otelproc schema > otelproc.schema.json"))
def schema() -> None:
    """Print the JSON Schema of the configuration file.

    Editors can use it for completion and validation. It includes every installed component.
    """
    import json

    from otelproc.service.schema import build_config_schema

    click.echo(json.dumps(build_config_schema(), indent=1))
