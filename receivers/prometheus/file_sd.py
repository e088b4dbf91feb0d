"""Discover targets in JSON or YAML files."""

import asyncio
import glob
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from otelproc.component import Context, SetupError
from otelproc.settings.files import FileBackedValue
from otelproc.settings.validation import ConfigValidator
from otelproc.settings.yaml_document import YamlDocument

from .discovery import DiscoveredTarget, TargetPublisher, TargetSource, build_group_targets
from .discovery_config import HAS_RELABELING_KEY, FileSdConfig, TargetGroup

_REFRESH_INTERVAL_SECONDS = 5


def _read_targets(path: str, has_relabeling: bool) -> list[DiscoveredTarget]:
    validator = ConfigValidator(YamlDocument.from_file(Path(path)))
    validator.context[HAS_RELABELING_KEY] = has_relabeling
    entries = validator.document.data or []
    if not isinstance(entries, list):
        raise SetupError(f"{path}:1: expected a list of target groups")
    groups = [validator.validate_section(TargetGroup, entry, (index,)) for index, entry in enumerate(entries)]
    if validator.errors:
        raise SetupError(validator.errors[0])
    return build_group_targets(filter(None, groups), {"__meta_filepath": path})


class FileSource(TargetSource):
    def __init__(self, configs: Sequence[FileSdConfig], has_relabeling: bool, context: Context) -> None:
        self._has_relabeling = has_relabeling
        self._patterns = [pattern for config in configs for pattern in config.files]
        self._context = context
        self._target_files: dict[str, FileBackedValue[list[DiscoveredTarget]]] = {}

    def _refresh_target_files(self) -> None:
        paths = {path for pattern in self._patterns for path in glob.glob(pattern)}
        self._target_files = {path: file for path, file in self._target_files.items() if path in paths}
        for path in sorted(paths - self._target_files.keys()):
            try:
                self._target_files[path] = FileBackedValue(
                    partial(_read_targets, path, self._has_relabeling), Path(path)
                )
            except SetupError as error:
                self._context.log.warning("skipped an invalid target file", error=str(error))

    async def run(self, publish_targets: TargetPublisher) -> None:
        while True:
            self._refresh_target_files()
            publish_targets([target for file in self._target_files.values() for target in file.get()])
            await asyncio.sleep(_REFRESH_INTERVAL_SECONDS)
