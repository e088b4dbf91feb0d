"""Per-job accounting: the `slurm_job_gpu_*` series, and a summary of each finished run."""

from collections.abc import Iterable, Sequence

from otelproc.accounting.events import build_usage_event
from otelproc.accounting.host_usage import HostUsageRecorder
from otelproc.component import Batch, Context, DerivingProcessor, TimedBatch
from otelproc.extensions.readings_cache import ReadingsCache
from otelproc.extensions.usage_accounting import UsageAccounting, UsageConfig


class UsageProcessor(DerivingProcessor):
    Config = UsageConfig
    required_processors = ("slurm",)

    def __init__(
        self,
        config: UsageConfig,
        context: Context,
        accounting: UsageAccounting,
        readings_cache: ReadingsCache,
    ) -> None:
        self._config = config
        self._context = context
        self._pipeline_id = context.storage_scope
        self._accounting = accounting
        self._readings_cache = readings_cache
        self._accounting.add_pipeline(config, context)
        self._host_usage = HostUsageRecorder(
            accounting.cluster_state.poller.allocation_index, accounting.aggregator.open_runs
        )

    def derive_batches(self, batches: Sequence[TimedBatch]) -> Iterable[TimedBatch]:
        # This comes first, because a later scrape in `batches` can close the run.
        self._host_usage.add_batches(batches)
        outputs: list[TimedBatch] = []
        for scrape_round in self._readings_cache.get_rounds(batches):
            self._accounting.add_round(self._pipeline_id, scrape_round)
            arrival_ns = scrape_round.scrapes[-1].arrival_ns
            outputs += [(batch, arrival_ns) for batch in self._flush_output()]
        return outputs

    def run_timers(self, now_ns: int) -> Iterable[Batch]:
        self._accounting.run_timers(self._pipeline_id, now_ns)
        return self._flush_output()

    def _flush_output(self) -> list[Batch]:
        batches, finished_records = self._accounting.pop_output(self._pipeline_id)
        if finished_records:
            # The events are built only if a logs pipeline consumes them.
            self._context.emit_events(self._config, map(build_usage_event, finished_records))
        if batches:
            self._context.record_added_points(sum(map(len, batches)))
        return batches
