"""The `prometheus` receiver, which discovers targets and scrapes them periodically."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence

from otelproc.component import ConfigModel, Context, Diagnostic, Extension, Receiver, SetupError

from .config import PrometheusReceiverConfig, ScrapeConfig
from .discovery import StaticSource, TargetDiscovery, TargetSource
from .file_sd import FileSource
from .http_sd import HttpSource
from .scrape_pool import ScrapePool


def _create_discovery(
    config: ScrapeConfig, context: Context, extensions: Sequence[Extension]
) -> TargetDiscovery:
    sources: list[TargetSource] = [StaticSource(config.static_configs)]
    if config.file_sd_configs:
        sources.append(FileSource(config.file_sd_configs, bool(config.relabel_configs), context))
    sources += [HttpSource(sd_config, context) for sd_config in config.http_sd_configs]
    if config.slurm_sd_configs:
        from .slurm_sd import SlurmSource  # A config without the slurm processor must not import it.

        sources += [
            SlurmSource(sd_config, config.job_name, extensions) for sd_config in config.slurm_sd_configs
        ]
    return TargetDiscovery(sources)


def _validate_slurm_discovery(config: ScrapeConfig, slurm_processor_ids: Sequence[str]) -> None:
    subject = f"slurm_sd_configs of the job {config.job_name!r}"
    for sd_config in config.slurm_sd_configs:
        if not slurm_processor_ids:
            raise SetupError(f"{subject} needs the slurm processor; add it to a pipeline")
        is_implicit = sd_config.processor is None and len(slurm_processor_ids) == 1
        if not (is_implicit or sd_config.processor in slurm_processor_ids):
            raise SetupError(f"{subject} must set `processor` to one of: {', '.join(slurm_processor_ids)}")


class PrometheusReceiver(Receiver):
    Config = PrometheusReceiverConfig

    def __init__(
        self, config: PrometheusReceiverConfig, context: Context, extensions: Sequence[Extension]
    ) -> None:
        self._scrape_pools = []
        for scrape_config in config.config.scrape_configs:
            discovery = _create_discovery(scrape_config, context, extensions)
            self._scrape_pools.append(ScrapePool(scrape_config, config.config.defaults, context, discovery))

    @classmethod
    def validate_pipeline_usage(
        cls, config: PrometheusReceiverConfig, signal: str, processors: Mapping[str, ConfigModel]
    ) -> None:
        slurm_processor_ids = [
            processor_id for processor_id in processors if processor_id.partition("/")[0] == "slurm"
        ]
        for scrape_config in config.config.scrape_configs:
            _validate_slurm_discovery(scrape_config, slurm_processor_ids)

    async def run(self) -> None:
        await asyncio.gather(*(pool.run() for pool in self._scrape_pools))

    async def stop(self) -> None:
        for pool in self._scrape_pools:
            await pool.close()

    def get_diagnostics(self) -> Iterator[Diagnostic]:
        for pool in self._scrape_pools:
            yield from pool.get_diagnostics()
