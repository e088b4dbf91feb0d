"""Scrape this node's hardware on demand, for the commands that run without the service."""

import asyncio
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from otelproc.hardware import amdsmi, inventory, nvml, sysfs
from otelproc.hardware.nvml_activity import ActivitySampler
from otelproc.hardware.nvml_session import LibraryNotInstalledError
from otelproc.hardware.scraper_runner import ScraperRunner
from otelproc.otlp.metrics_builder import ScrapedSample

_SCRAPER_TIMEOUT_SECONDS = 10

_GPU_LIST_SCRAPER_NAME = "the GPUs"
_GPU_COUNT_SCRAPER_NAME = "NVML"

type ScrapersByName = dict[str, Callable[[], Sequence[ScrapedSample]]]


def _build_gpu_scrapers(root: Path) -> ScrapersByName:
    host = socket.gethostname()
    if inventory.read_amd_gpus(root):
        library = amdsmi.load_library()
        handles = amdsmi.list_gpu_handles(library)
        return {
            f"GPU {index}": partial(amdsmi.read_gpu, library, handles, index, host)
            for index in range(len(handles))
        }
    gpu_count = nvml.count_gpus()
    gpu_scrapers: ScrapersByName = {
        f"GPU {index}": partial(nvml.read_gpu, index, host, ActivitySampler()) for index in range(gpu_count)
    }
    return {_GPU_COUNT_SCRAPER_NAME: lambda: [ScrapedSample("nvml_gpus", {}, gpu_count)], **gpu_scrapers}


class LocalScraper:
    def __init__(self, root: Path) -> None:
        self.failures: dict[str, Exception] = {}
        """The error of each scraper that has failed, by scraper name."""
        self._scrapers = sysfs.build_scrapers(root)
        self._gpu_scraper_names: set[str] = set()
        for gpu_scrapers in self._run_scrapers({_GPU_LIST_SCRAPER_NAME: partial(_build_gpu_scrapers, root)}):
            self._scrapers |= gpu_scrapers
            self._gpu_scraper_names = gpu_scrapers.keys() - {_GPU_COUNT_SCRAPER_NAME}

    def is_gpu_failure(self, scraper_name: str, *, expects_gpus: bool) -> bool:
        """Return whether a scraper's failure shows a GPU fault, as opposed to a lack of information."""
        if scraper_name == _GPU_LIST_SCRAPER_NAME:
            return expects_gpus and not isinstance(self.failures[scraper_name], LibraryNotInstalledError)
        return scraper_name in self._gpu_scraper_names

    def _run_scrapers[Result](self, scrapers: Mapping[str, Callable[[], Result]]) -> list[Result]:
        runner = ScraperRunner[Result](_SCRAPER_TIMEOUT_SECONDS)
        results = asyncio.run(runner.run_scrapers(scrapers))
        self.failures |= runner.failures
        return results

    def read_samples(self) -> tuple[float, list[ScrapedSample]]:
        """Return the Unix time in seconds and the samples. A scraper that has failed is not called again."""
        now_seconds = time.time()
        scrapers = {name: scraper for name, scraper in self._scrapers.items() if name not in self.failures}
        return now_seconds, [sample for samples in self._run_scrapers(scrapers) for sample in samples]
