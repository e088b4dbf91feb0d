"""`otelproc run`."""

import gc
import linecache
from functools import partial
from pathlib import Path

import click

from otelproc.cli.errors import handle_setup_errors
from otelproc.cli.help_text import format_examples

DEFAULT_CONFIG_YAML = """
receivers: {otlp: }
processors: {slurm: , gpu: , usage: , health: }
exporters: {prometheus: }
service:
  pipelines:
    metrics: {receivers: [otlp], processors: [slurm, gpu, usage, health], exporters: [prometheus]}
"""


@click.command(epilog=format_examples("otelproc run", "otelproc run --config /etc/otelproc/config.yaml"))
@click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    help="Read the configuration from this file. By default, the service receives OTLP and serves /metrics.",
)
def run(config_path: Path | None) -> None:
    """Run the service until it receives SIGTERM or SIGINT.

    SIGHUP reloads the configuration file.
    """
    from otelproc import process

    # The signal handlers are installed first, so that a signal during the slow import exits cleanly.
    process.exit_on_signal(can_reload=True)
    from otelproc.runtime.reexec import read_inherited_message
    from otelproc.service.reload import ConfigReloader
    from otelproc.settings.files import read_text
    from otelproc.transport.http_client import preload_aiohttp

    with handle_setup_errors():
        reloader = ConfigReloader(
            partial(read_text, config_path) if config_path else lambda: DEFAULT_CONFIG_YAML,
            str(config_path or "the default config"),
            read_inherited_message(),
        )
        root_config = reloader.load_startup_config()
        # pydantic has read the source of every config model for its docstrings. The imports reuse the memory.
        linecache.clearcache()
        gc.collect()
        # A third-party component that imports aiohttp has done so by now, and keeps the default SSL context.
        preload_aiohttp()
        if not process.run_service(root_config, reloader=reloader):
            raise SystemExit(1)
