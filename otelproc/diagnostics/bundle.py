"""Write the support bundle. A file that cannot be collected is omitted, and does not affect the others."""

import json
import os
import re
import tarfile
import tempfile
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path

from otelproc.diagnostics.config import DiagnosticsConfig
from otelproc.diagnostics.local_check import run_local_check
from otelproc.diagnostics.redaction import read_redacted_config
from otelproc.hardware.local_scraper import LocalScraper
from otelproc.processors.health.commands import ExternalCommandConfig, run_command
from otelproc.prometheus.text_format import format_labels, format_number
from otelproc.reports import render
from otelproc.reports.model import QueryError
from otelproc.settings.model import SetupError
from otelproc.transport.forward_proxy import redact_proxy_variables

_SCRAPE_COUNT = 3
_SCRAPE_INTERVAL_SECONDS = 1

type FileCollectors = Mapping[str, Callable[[], str]]
"""The function that returns the content of each file, by file name."""


def _collect_samples(root_path: Path) -> str:
    """Return several scrapes of this node in the Prometheus text format."""
    scraper = LocalScraper(root_path)
    sample_lines = []
    for iteration in range(_SCRAPE_COUNT):
        if iteration:
            time.sleep(_SCRAPE_INTERVAL_SECONDS)
        time_seconds, samples = scraper.read_samples()
        time_ms = int(time_seconds * 1000)
        sample_lines += [
            f"{sample.name}{format_labels(sample.labels.items())} {format_number(sample.value)} {time_ms}\n"
            for sample in samples
        ]
    error_lines = [f"# Cannot read {source}: {error}\n" for source, error in scraper.failures.items()]
    return "".join([*error_lines, *sample_lines])


def _collect_files(collectors: FileCollectors, directory: Path) -> list[str]:
    errors = []
    for file_name, collect_text in collectors.items():
        try:
            (directory / file_name).write_text(collect_text(), "utf-8")
        except (QueryError, SetupError) as error:
            errors.append(f"{file_name}: {error}")
    return errors


def _run_bundle_commands(commands: Mapping[str, ExternalCommandConfig], directory: Path) -> list[str]:
    errors = []
    for name, config in commands.items():
        working_directory = directory / re.sub(r"[^\w-]", "_", name)
        working_directory.mkdir(parents=True, exist_ok=True)
        result = run_command(config.command, config.timeout, working_directory=working_directory)
        (working_directory / "output.txt").write_text(redact_proxy_variables(result.output), "utf-8")
        if result.exit_status != 0:
            reason = result.error_message or f"exit status {result.exit_status}"
            errors.append(f"{name}: {reason}")
    return errors


def write_bundle(
    archive_path: Path, config: DiagnosticsConfig, extra_collectors: FileCollectors
) -> list[str]:
    """Create the archive at `archive_path`. Return a message for each file or command that failed."""
    collectors = {
        "readings.prom": lambda: _collect_samples(config.slurm.root_path),
        "local-check.json": lambda: render.format_json(run_local_check(config, run_tests=False)),
        **extra_collectors,
    }
    if config_path := config.path:
        collectors["config.json"] = lambda: read_redacted_config(config_path)
    try:
        descriptor = os.open(archive_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise SetupError(f"cannot write {archive_path}: {error.strerror}") from None
    with open(descriptor, "wb") as archive_file, tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        errors = _collect_files(collectors, directory)
        errors += _run_bundle_commands(config.health.bundle, directory / "commands")
        metadata = {
            "otelproc": version("otelproc"),
            "system": os.uname()[:3],
            "time": time.time(),
            "problems": errors,
        }
        (directory / "about.json").write_text(json.dumps(metadata, indent=2))
        with tarfile.open(fileobj=archive_file, mode="w:gz") as archive:
            archive.add(directory, archive_path.name.partition(".")[0])
    return errors
