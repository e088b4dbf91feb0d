"""Create the demo's history: run the real pipeline over the simulated past, on a simulated clock."""

import gc
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import msgspec

from otelproc.component.context import ServiceResources
from otelproc.demo import readings, slurmrestd, workload
from otelproc.demo.schedule import DemoSchedule
from otelproc.extensions.cluster_state import ClusterState
from otelproc.runtime.clock import Clock
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.service.config import PipelineConfig, RootConfig
from otelproc.service.graph import ComponentGraph
from otelproc.service.scheduler import PipelineScheduler
from otelproc.settings.model import SetupError
from otelproc.slurm.sources.cluster import ClusterJobSource
from otelproc.storage.checkpoint_store import CheckpointStore
from otelproc.telemetry.metrics import Telemetry

_SAMPLE_INTERVAL_SECONDS = 600
"""The longest interval that the accounting interpolates. A shorter one would delay the demo's start."""


class _SimulatedController:
    """A SlurmTransport and a clock, whose time is `now_seconds`."""

    api_version = 0

    def __init__(self, schedule: DemoSchedule) -> None:
        self._schedule = schedule
        self.now_seconds = schedule.get_time_seconds(-workload.HISTORY_HOURS)

    def read_time_ns(self) -> int:
        return self.now_seconds * NS_PER_SECOND

    async def fetch_json(self, path: str, /) -> bytes:
        schedule, now_seconds = self._schedule, self.now_seconds
        if path == "nodes":
            records = [slurmrestd.build_node_record(schedule, node, now_seconds) for node in schedule.nodes]
        else:
            records = [
                slurmrestd.build_job_record(job, now_seconds)
                for job in schedule.iter_listed_jobs(now_seconds)
            ]
        return msgspec.json.encode({path: records})

    async def close(self) -> None:
        pass


def _iter_sample_times(schedule: DemoSchedule) -> Iterator[int]:
    first_seconds = schedule.get_time_seconds(-workload.HISTORY_HOURS)
    yield from range(first_seconds, schedule.start_seconds, _SAMPLE_INTERVAL_SECONDS)
    # A longer interval would stay a gap for two minutes, which the first reports would show.
    yield from range(schedule.start_seconds - 150, schedule.start_seconds, 10)
    yield int(time.time())


def _build_request(schedule: DemoSchedule, time_seconds: int) -> bytes:
    # The accounting keeps only the maximum of a cgroup series, so a job's last sample is sufficient.
    jobs = schedule.iter_listed_jobs(time_seconds)
    ending_jobs = (job for job in jobs if job.end_seconds <= time_seconds + _SAMPLE_INTERVAL_SECONDS)
    return readings.build_gpu_request(schedule, time_seconds) + readings.build_cgroup_request(
        ending_jobs, time_seconds
    )


def _remove_outputs(config: RootConfig) -> RootConfig:
    """Remove what only produces series, because nothing stores those of the past."""
    usage = config.processors["usage"]
    usage = replace(usage, config=usage.config.model_copy(update={"series": False}))
    pipeline = PipelineConfig.model_construct(processors=("slurm", "usage", "health"), exporters=())
    service = config.service.model_copy(update={"pipelines": {"metrics": pipeline}})
    return replace(config, processors={**config.processors, "usage": usage}, service=service)


async def replay_history(config: RootConfig, schedule: DemoSchedule) -> None:
    """Fill the state directory of `config`, so that a service which starts next continues the history."""
    controller = _SimulatedController(schedule)
    clock = Clock(controller.read_time_ns, controller.read_time_ns)
    with ExitStack() as stack:
        gc.disable()  # The replay creates many objects, but almost no cycles.
        stack.callback(gc.enable)
        store = CheckpointStore(config.service.state_dir)
        stack.callback(store.close)
        resources = ServiceResources(store, Telemetry(), clock)
        graph = ComponentGraph(_remove_outputs(config), resources)
        graph.build_components()
        for queue in graph.queues:
            stack.callback(queue.close)
        (cluster_state,) = (
            extension for extension in graph.extensions if isinstance(extension, ClusterState)
        )
        await cluster_state.poller.source.close()
        source = ClusterJobSource(controller, clock.read_ns)
        pipeline = graph.pipelines["metrics"]
        for time_seconds in _iter_sample_times(schedule):
            controller.now_seconds = time_seconds
            cluster_state.poller.apply_poll(await source.poll_jobs())
            request = _build_request(schedule, time_seconds)
            pipeline.consume_request(request, 0, clock.read_ns())
            pipeline.run_timers(clock.read_ns())
        scheduler = PipelineScheduler(resources, graph)
        await scheduler.commit_checkpoint()
        if scheduler.checkpoint_error:
            raise SetupError(scheduler.checkpoint_error)
