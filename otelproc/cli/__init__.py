"""The `otelproc` command. Subcommands import their dependencies lazily, to keep startup time low."""

import atexit
import gc

import click

from otelproc.cli.bundle import bundle
from otelproc.cli.check import check
from otelproc.cli.completion import completion
from otelproc.cli.demo import demo
from otelproc.cli.doctor import doctor
from otelproc.cli.enforce import enforce
from otelproc.cli.examples import examples
from otelproc.cli.gpus import gpus
from otelproc.cli.history import import_history, reprice
from otelproc.cli.job import job
from otelproc.cli.jobs import jobs
from otelproc.cli.query_filter import query_filter
from otelproc.cli.resend import resend
from otelproc.cli.run import run
from otelproc.cli.schema import schema
from otelproc.cli.top import top
from otelproc.cli.usage import usage
from otelproc.cli.validate import validate


@click.group(
    commands=[
        run,
        validate,
        demo,
        doctor,
        resend,
        gpus,
        top,
        jobs,
        job,
        usage,
        import_history,
        reprice,
        enforce,
        check,
        bundle,
        query_filter,
        examples,
        schema,
        completion,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="otelproc")
def main() -> None:
    """Add Slurm job attributes to GPU metrics, report GPU usage by job, and check GPU health."""
    # Frozen objects are excluded from the interpreter's final garbage collection, which only delays the exit.
    atexit.register(gc.freeze)
