"""`otelproc examples`."""

from pathlib import Path

import click

from otelproc.cli.help_text import format_examples


@click.command(epilog=format_examples("otelproc examples otelproc-examples"))
@click.argument("output_directory", metavar="DIRECTORY", type=click.Path(path_type=Path))
def examples(output_directory: Path) -> None:
    """Write the example files to a new directory.

    The examples are configurations, dashboards, alert rules, Slurm hooks and deployment files. DIRECTORY
    must not exist yet.
    """
    import shutil
    from importlib.resources import files

    try:
        shutil.copytree(
            str(files("otelproc.examples")), output_directory, ignore=shutil.ignore_patterns("__*")
        )
        for hook in (output_directory / "hooks").iterdir():
            hook.chmod(0o755)
    except OSError as error:
        raise click.ClickException(f"cannot write {output_directory}: {error.strerror}") from None
    click.echo(f"Wrote {output_directory}; start with {output_directory / 'standalone.yaml'}")
