"""The base class of the receivers that read this node's hardware."""

import socket
from collections.abc import Iterator, Mapping, Sequence

from otelproc.component import ConfigModel, Context, Diagnostic, PositiveDuration, Receiver
from otelproc.hardware.scraper_runner import ScrapeFunction, ScraperRunner
from otelproc.otlp.metrics_builder import MetricsBuilder, ScrapedSample

from .collection import iter_ticks, submit_payload

_MAX_SCRAPER_TIMEOUT_SECONDS = 10


class ScraperReceiverConfig(ConfigModel):
    collection_interval: PositiveDuration = 10
    """The time between collections, in seconds or as a duration such as `10s`."""


class ScraperReceiver(Receiver):
    """Runs each scraper, such as that of one GPU, in its own thread, so a hung scraper affects no other."""

    Config = ScraperReceiverConfig

    def __init__(self, config: ScraperReceiverConfig, context: Context) -> None:
        self.hostname = socket.gethostname()
        self._interval_seconds = config.collection_interval
        self._context = context
        self._metrics_builder = MetricsBuilder(
            {"service.name": context.id, "service.instance.id": self.hostname, "host.name": self.hostname}
        )
        timeout_seconds = min(_MAX_SCRAPER_TIMEOUT_SECONDS, 0.8 * self._interval_seconds)
        self._runner = ScraperRunner[Sequence[ScrapedSample]](timeout_seconds)

    def get_scrapers(self) -> Mapping[str, ScrapeFunction]:
        """Return the scrapers by name. This is called in the event loop, so it must not block."""
        raise NotImplementedError

    def get_diagnostics(self) -> Iterator[Diagnostic]:
        return (
            Diagnostic("problem", self._context.id, f"Cannot read {scraper_name}: {error}.")
            for scraper_name, error in self._runner.failures.items()
        )

    async def run(self) -> None:
        async for now_ns in iter_ticks(self._context.clock, self._interval_seconds):
            samples = await self.collect_samples()
            await submit_payload(self._context, self._metrics_builder.encode_samples(now_ns, samples))

    async def collect_samples(self) -> list[ScrapedSample]:
        results = await self._runner.run_scrapers(self.get_scrapers())
        for scraper_name, error in self._runner.failures.items():
            # The log's rate limiter distinguishes repeats of a message by the key `node`.
            self._context.log.warning("a scraper failed", node=scraper_name, error=str(error))
        samples = [sample for result in results for sample in result]
        return [*samples, ScrapedSample("up", {}, not self._runner.failures)]
