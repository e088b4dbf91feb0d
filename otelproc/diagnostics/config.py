"""The sections of the service's config that `otelproc check` and `otelproc bundle` use."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from otelproc.extensions.cluster_config import SlurmConfig
from otelproc.processors.health.config import HealthConfig
from otelproc.settings.files import read_text
from otelproc.settings.model import SetupError
from otelproc.settings.validation import ConfigValidator
from otelproc.settings.yaml_document import YamlDocument

DEFAULT_CONFIG_PATH = Path("/etc/otelproc/config.yaml")
_LOCAL_SLURM_KEYS = ("node", "device_order", "job_directory", "root_path")


class DiagnosticsConfig(NamedTuple):
    health: HealthConfig
    slurm: SlurmConfig
    path: Path | None = None
    """The config file, or None if the defaults are used."""


def load_diagnostics_config(path: Path | None) -> DiagnosticsConfig:
    """If `path` is None, load the default config file, or use the defaults if that file is unreadable."""
    if path is None and not os.access(DEFAULT_CONFIG_PATH, os.R_OK):
        return DiagnosticsConfig(HealthConfig(), SlurmConfig())
    path = path or DEFAULT_CONFIG_PATH
    validator = ConfigValidator(YamlDocument(read_text(path), str(path), defer_reference_errors=True))
    document = validator.document.data
    processors: dict[str, Any] = (document.get("processors") if isinstance(document, dict) else None) or {}
    if not isinstance(processors, dict):
        raise SetupError(f"{path}: `processors` must be a map")
    slurm_section = processors.get("slurm") or {}
    if not isinstance(slurm_section, dict):
        raise SetupError(f"{path}: `processors.slurm` must be a map")
    local_options = {key: value for key, value in slurm_section.items() if key in _LOCAL_SLURM_KEYS}
    health = validator.validate_section(HealthConfig, processors.get("health"), ("processors", "health"))
    slurm = validator.validate_section(SlurmConfig, local_options, ("processors", "slurm"))
    if not (health and slurm):
        raise SetupError(validator.format_errors())
    return DiagnosticsConfig(health, slurm, path)
