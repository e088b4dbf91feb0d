"""The `amdsmi` receiver, which reads AMD GPUs through ROCm's amdsmi library."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

from otelproc.component import Context, SetupError
from otelproc.hardware import amdsmi
from otelproc.hardware.nvml_session import GpuLibraryError
from otelproc.hardware.scraper_runner import ScrapeFunction
from otelproc.runtime.threads import run_in_daemon_thread

from .scraper import ScraperReceiver, ScraperReceiverConfig

_START_TIMEOUT_SECONDS = 60


def _load_library_and_handles() -> tuple[Any, list[Any]]:
    library = amdsmi.load_library()
    return library, amdsmi.list_gpu_handles(library)


class AmdsmiReceiver(ScraperReceiver):
    def __init__(self, config: ScraperReceiverConfig, context: Context) -> None:
        super().__init__(config, context)
        self._scrapers: dict[str, ScrapeFunction] = {}

    async def start(self) -> None:
        try:
            async with asyncio.timeout(_START_TIMEOUT_SECONDS):
                library, handles = await run_in_daemon_thread(_load_library_and_handles)
        except (GpuLibraryError, TimeoutError) as error:
            reason = str(error) or f"amdsmi timed out after {_START_TIMEOUT_SECONDS:g} s"
            raise SetupError(f"the amdsmi receiver needs ROCm: {reason}") from None
        for index in range(len(handles)):
            self._scrapers[f"GPU {index}"] = partial(amdsmi.read_gpu, library, handles, index, self.hostname)

    def get_scrapers(self) -> Mapping[str, ScrapeFunction]:
        return self._scrapers
