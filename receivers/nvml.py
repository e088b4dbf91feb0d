"""The `nvml` receiver, which reads NVIDIA GPUs through NVML."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from otelproc.component import Context, SetupError
from otelproc.hardware import nvml
from otelproc.hardware.nvml_activity import ActivitySampler
from otelproc.hardware.nvml_session import GpuLibraryError, SharedNvmlSession
from otelproc.hardware.scraper_runner import ScrapeFunction, ScraperRunner
from otelproc.hardware.xid_watcher import XidWatcher
from otelproc.otlp.metrics_builder import ScrapedSample
from otelproc.runtime.threads import run_in_daemon_thread, submit_to_daemon_thread
from otelproc.slurm.gres import MAX_GPUS_PER_NODE

from .scraper import ScraperReceiver, ScraperReceiverConfig

_START_TIMEOUT_SECONDS = 60
_DRAIN_TIMEOUT_SECONDS = 1
_DRAIN_INTERVAL_SECONDS = 10
"""The driver's sample buffers hold about 15 s, so they are read at least this often."""


class NvmlReceiverConfig(ScraperReceiverConfig):
    xid_events: bool = True
    """If true, report XID errors. This keeps NVML open, so otelproc must be stopped before a GPU is reset."""


class NvmlReceiver(ScraperReceiver):
    Config = NvmlReceiverConfig

    def __init__(self, config: NvmlReceiverConfig, context: Context) -> None:
        super().__init__(config, context)
        self._config = config
        self._gpu_count = 0
        self._xid_watcher: XidWatcher | None = None
        self._session = SharedNvmlSession()
        self._last_drain_seconds = time.monotonic()
        self._samplers: dict[int, ActivitySampler] = defaultdict(ActivitySampler)
        self._sampler_locks = [threading.Lock() for _ in range(MAX_GPUS_PER_NODE)]

    async def start(self) -> None:
        try:
            self._gpu_count = await asyncio.wait_for(
                run_in_daemon_thread(nvml.count_gpus), _START_TIMEOUT_SECONDS
            )
        except (GpuLibraryError, TimeoutError) as error:
            reason = str(error) or f"NVML timed out after {_START_TIMEOUT_SECONDS:g} s"
            raise SetupError(f"the nvml receiver needs NVIDIA's driver: {reason}") from None
        self._xid_watcher = XidWatcher() if self._config.xid_events else None

    def _read_gpu(self, index: int, session: SharedNvmlSession) -> list[ScrapedSample]:
        with self._sampler_locks[index]:
            samples = nvml.read_gpu(index, self.hostname, self._samplers[index], session)
        return self._xid_watcher.add_xid_samples(samples) if self._xid_watcher else samples

    def _drain_buffers(self, index: int, session: SharedNvmlSession) -> None:
        # Do not wait for the lock, because threads would accumulate behind a hung GPU.
        if self._sampler_locks[index].acquire(blocking=False):
            try:
                nvml.drain_buffers(index, self._samplers[index], session)
            finally:
                self._sampler_locks[index].release()

    def _refresh_gpu_count(self, session: SharedNvmlSession) -> list[ScrapedSample]:
        self._gpu_count = nvml.count_gpus(session)
        return [ScrapedSample("nvml_gpus", {}, self._gpu_count)]

    def get_scrapers(self) -> Mapping[str, ScrapeFunction]:
        gpu_scrapers = {
            f"GPU {index}": partial(self._read_gpu, index, self._session) for index in range(self._gpu_count)
        }
        return {"NVML": partial(self._refresh_gpu_count, self._session), **gpu_scrapers}

    async def collect_samples(self) -> list[ScrapedSample]:
        self._last_drain_seconds = time.monotonic()
        with _open_shared_session() as self._session:
            return await super().collect_samples()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as task_group:
            task_group.create_task(super().run())
            if self._config.collection_interval > _DRAIN_INTERVAL_SECONDS:
                await self._run_drain_loop()

    async def _run_drain_loop(self) -> None:
        """Read the sample buffers whenever no collection has read them for _DRAIN_INTERVAL_SECONDS."""
        runner = ScraperRunner[None](_DRAIN_TIMEOUT_SECONDS)
        while True:
            remaining_seconds = self._last_drain_seconds + _DRAIN_INTERVAL_SECONDS - time.monotonic()
            if remaining_seconds > 0:
                await asyncio.sleep(remaining_seconds)
                continue
            self._last_drain_seconds = time.monotonic()
            with _open_shared_session() as session:
                await runner.run_scrapers(
                    {
                        f"GPU {index}": partial(self._drain_buffers, index, session)
                        for index in range(self._gpu_count)
                    }
                )


@contextmanager
def _open_shared_session() -> Iterator[SharedNvmlSession]:
    session = SharedNvmlSession()
    try:
        yield session
    finally:
        submit_to_daemon_thread(session.release_library)  # NVML's shutdown can block.
