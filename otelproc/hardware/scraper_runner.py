"""Run each scraper in a daemon thread, so that a hung scraper blocks no other."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from otelproc.hardware.nvml_session import GpuLibraryError
from otelproc.otlp.metrics_builder import ScrapedSample
from otelproc.runtime.threads import run_in_daemon_thread

type ScrapeFunction = Callable[[], Sequence[ScrapedSample]]

_MAX_START_DELAY_SECONDS = 0.02
"""How long a scraper's start waits for the previous scraper. Concurrent scrapers contend for the GIL at
every library call, which multiplies their CPU time."""
_MAX_TOTAL_DELAY_FRACTION = 0.1
"""The limit on the sum of the start delays, as a fraction of the timeout."""


class ScraperRunner[Result]:
    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._futures: dict[str, asyncio.Future[Result]] = {}
        self.failures: dict[str, Exception] = {}
        """The error of each scraper that failed in the last run, by name."""

    async def _start_scrapers(
        self, scrapers: Mapping[str, Callable[[], Result]]
    ) -> dict[str, asyncio.Future[Result]]:
        started_futures = {}
        total_delay_seconds = _MAX_TOTAL_DELAY_FRACTION * self._timeout_seconds
        for name, scraper in scrapers.items():
            if name not in self._futures or self._futures[name].done():
                future = started_futures[name] = self._futures[name] = run_in_daemon_thread(scraper)
                delay_seconds = min(_MAX_START_DELAY_SECONDS, total_delay_seconds / len(scrapers))
                await asyncio.wait([future], timeout=delay_seconds)
        return started_futures

    async def run_scrapers(self, scrapers: Mapping[str, Callable[[], Result]]) -> list[Result]:
        """Return the results of the `scrapers` that succeed, and record the others in `failures`.

        A scraper whose previous call has not returned is not called again, and is recorded as timed out.
        """
        started_futures = await self._start_scrapers(scrapers)
        if started_futures:
            await asyncio.wait(started_futures.values(), timeout=self._timeout_seconds)
        results = []
        failures: dict[str, Exception] = {}
        for name in scrapers:
            if name not in started_futures or not started_futures[name].done():
                failures[name] = TimeoutError(f"the scraper timed out after {self._timeout_seconds:g} s")
                continue
            try:
                results.append(started_futures[name].result())
            except (GpuLibraryError, OSError) as error:
                # Callers display `str(error)`, so an error without a message is described by its type.
                failures[name] = error if str(error) else type(error)(type(error).__name__)
        self.failures = failures
        return results
