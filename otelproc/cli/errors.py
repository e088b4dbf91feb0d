"""Report setup errors as plain messages without a traceback, and exit with status 1."""

from collections.abc import Iterator
from contextlib import contextmanager

import click


@contextmanager
def handle_setup_errors() -> Iterator[None]:
    from otelproc.settings.model import SetupError

    try:
        yield
    except SetupError as error:
        raise click.ClickException(str(error)) from None
