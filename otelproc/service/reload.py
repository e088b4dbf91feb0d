"""The config across reloads: detect a change, keep the previous one for a rollback, and report failures."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from otelproc.runtime.logs import configure_logging, log
from otelproc.service.config import RootConfig, parse_config
from otelproc.settings.model import SetupError
from otelproc.settings.yaml_document import YamlDocument
from otelproc.telemetry.diagnostic import Diagnostic
from otelproc.telemetry.metrics import Telemetry


class ConfigSnapshot(NamedTuple):
    text: str
    """The config as JSON with its references expanded, so that it does not depend on a `${file:PATH}`."""
    state_directory: str


def _escape_dollar_signs(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escape_dollar_signs(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_dollar_signs(item) for item in value]
    return value and value.replace("$", "$$")


def format_expanded_config(text: str, file_name: str) -> str:
    """Return a YAML document that has the data of `text`, and no comments or references."""
    document = YamlDocument(text, file_name, defer_reference_errors=True)
    json_text = json.dumps(_escape_dollar_signs(document.data), ensure_ascii=False)
    # YAML forbids some characters that JSON does not escape, and does not combine surrogate pairs.
    return re.sub(r"[^ -~]", lambda match: f"\\U{ord(match[0]):08x}", json_text)


def apply_log_config(config: RootConfig) -> None:
    log_config = config.service.telemetry.logs
    configure_logging("warning" if log_config.level == "warn" else log_config.level, log_config.encoding)


class ConfigReloader:
    def __init__(self, read_text: Callable[[], str], file_name: str, inherited_state: bytes | None) -> None:
        """`inherited_state` is the result of `encode_state` before a reload, or None at the first start."""
        self._read_text = read_text
        self._file_name = file_name
        self._active_snapshot = ConfigSnapshot(*json.loads(inherited_state)) if inherited_state else None
        """The last config that started successfully."""
        self._starting_snapshot = self._active_snapshot
        self._error: str | None = None
        """The reason why the last reload failed."""
        self.is_reloading = inherited_state is not None
        """True from the detection of a change until the new config has started or was rolled back."""

    def encode_state(self) -> bytes:
        return json.dumps(self._active_snapshot).encode()

    def load_config(self) -> tuple[RootConfig, ConfigSnapshot]:
        """Raise SetupError if the file is invalid or cannot replace the active config. This can block."""
        text = self._read_text()
        config = parse_config(text, self._file_name)
        snapshot = ConfigSnapshot(
            format_expanded_config(text, self._file_name), str(config.service.state_dir)
        )
        active_snapshot = self._active_snapshot or snapshot
        if snapshot.state_directory != active_snapshot.state_directory:
            raise SetupError(
                f"{self._file_name}: service.state_dir cannot change in a reload, because the queues and the "
                f"job history are in {active_snapshot.state_directory}; stop otelproc, move that directory, "
                "and start otelproc again"
            )
        return config, snapshot

    def load_startup_config(self) -> RootConfig:
        """Return the config to start. The file may have changed since the previous program validated it."""
        try:
            config, self._starting_snapshot = self.load_config()
        except SetupError as error:
            if not self.is_reloading:
                raise
            return self.roll_back_config(error)
        return config

    def begin_reload(self, snapshot: ConfigSnapshot) -> bool:
        """Return whether `snapshot` differs from the active config, and set `is_reloading` accordingly."""
        self._error = None
        self.is_reloading = snapshot != self._active_snapshot
        log.info("reloading the config" if self.is_reloading else "the config is unchanged")
        return self.is_reloading

    def confirm_start(self) -> None:
        """Record that the result of `load_startup_config` or `roll_back_config` has started."""
        if self.is_reloading:
            log.info("reloaded the config")
        self.is_reloading = False
        self._active_snapshot = self._starting_snapshot

    def roll_back_config(self, error: Exception) -> RootConfig:
        """Record `error`, for which the new config did not start, and return the previous config."""
        assert self._active_snapshot
        self.is_reloading = False
        self._starting_snapshot = self._active_snapshot
        try:
            config = parse_config(self._active_snapshot.text, "the previous config")
        except SetupError as rollback_error:
            raise SetupError(f"{error}\n{rollback_error}") from None
        apply_log_config(config)
        self.record_failure(error)
        return config

    def record_failure(self, error: Exception) -> None:
        is_expected = isinstance(error, SetupError)
        error_lines = str(error).splitlines() if is_expected else [repr(error)]
        self._error = "; ".join(error_lines)
        for line in error_lines:
            log.error(
                "cannot reload the config; the previous config stays in use",
                error=line,
                is_rate_limited=False,
                **({} if is_expected else {"exc_info": error}),
            )

    def register_metrics(self, telemetry: Telemetry) -> None:
        telemetry.register_callback("config_last_reload_successful", lambda: [({}, self._error is None)])

    def iter_diagnostics(self) -> Iterator[Diagnostic]:
        if self._error is not None:
            message = "The last reload failed, so the previous config is in use. Fix the file and reload."
            yield Diagnostic("problem", "config", message, f"{self._error}.")
