"""The service's main loop: once per second, process the ready requests and commit a checkpoint."""

import asyncio
import sqlite3
import time
from contextlib import suppress

from otelproc.component.context import ServiceResources
from otelproc.runtime.logs import log
from otelproc.service.graph import ComponentGraph

CYCLE_INTERVAL_SECONDS = 1.0
_MAX_PROCESSING_FRACTION = 0.9
"""The fraction of a cycle after which processing stops, so that timers and the checkpoint can run."""
_TIME_SLICE_SECONDS = 0.01
"""How long a pipeline processes requests before it yields the event loop to the receivers."""
_ITERATIONS_BETWEEN_SLICES = 16
"""Receiving or sending a request takes several iterations of the event loop. With only one between two
slices, a backlog in the ingest queue would throttle both."""


class PipelineScheduler:
    def __init__(self, resources: ServiceResources, graph: ComponentGraph) -> None:
        self._resources = resources
        self._pipelines = list(graph.pipelines.values())
        self._sending_queues = graph.sending_queues
        self._components = graph.components
        self._queues = graph.queues
        self._wakeup_event = resources.readiness_changed
        self._is_stopping = False
        self._is_checkpoint_staged = False
        """True if a checkpoint has been staged but not yet committed."""
        self.checkpoint_error: str | None = None
        self.last_cycle_start_seconds = time.monotonic()

    def request_stop(self) -> None:
        """Make `run` return. Its task must not be cancelled, because a commit cannot be interrupted."""
        self._is_stopping = True
        self._wakeup_event.set()

    async def run(self) -> None:
        while not self._is_stopping:
            self._wakeup_event.clear()
            deadline_seconds = time.monotonic() + CYCLE_INTERVAL_SECONDS
            if not await self.run_cycle():
                with suppress(TimeoutError):
                    async with asyncio.timeout(deadline_seconds - time.monotonic()):
                        await self._wait_for_work()

    async def _wait_for_work(self) -> None:
        """Return when a queued request may have become ready, or when a stop is requested.

        A wakeup is ignored if the ingest queues are empty, because that cycle would only add a checkpoint.
        """
        while True:
            await self._wakeup_event.wait()
            if self._is_stopping:
                return
            if any(pipeline.ingest_queue.get_queued_point_count() for pipeline in self._pipelines):
                return
            self._wakeup_event.clear()

    async def run_cycle(self) -> bool:
        """Process requests, run timers and commit a checkpoint. Return whether more requests may be ready."""
        self.last_cycle_start_seconds = time.monotonic()
        has_more_requests = False
        if not self.checkpoint_error:
            has_more_requests = await self._process_requests()
            for pipeline in self._pipelines:
                pipeline.run_due_timers()
            for pipeline in self._pipelines:
                pipeline.consume_internal_logs()
        await self.commit_checkpoint()
        return has_more_requests and not self.checkpoint_error

    async def _process_requests(self) -> bool:
        """Give the pipelines time slices in round-robin order. Return whether more requests may be ready."""
        deadline_seconds = self.last_cycle_start_seconds + _MAX_PROCESSING_FRACTION * CYCLE_INTERVAL_SECONDS
        while True:
            has_more_requests = False
            for pipeline in self._pipelines:
                has_more_requests |= await pipeline.process_requests(time.monotonic() + _TIME_SLICE_SECONDS)
            for _ in range(_ITERATIONS_BETWEEN_SLICES if has_more_requests else 1):
                await asyncio.sleep(0)
            if not has_more_requests or time.monotonic() >= deadline_seconds:
                return has_more_requests

    def _stage_checkpoint(self) -> None:
        for sending_queue in self._sending_queues:
            sending_queue.flush()
        for component in (*self._components, *self._queues):
            component.prepare_checkpoint()
        self._resources.checkpoint_store.stage_changes()
        self._is_checkpoint_staged = True

    async def commit_checkpoint(self) -> None:
        """Commit a checkpoint. On failure, set `checkpoint_error`; the next call retries the commit."""
        store = self._resources.checkpoint_store
        store.check_free_space()
        try:
            if not self._is_checkpoint_staged:
                self._stage_checkpoint()
            unsynced_paths = [path for queue in self._queues for path in queue.queue.pop_unsynced_paths()]
            await store.commit_checkpoint(unsynced_paths)
        except (OSError, sqlite3.Error) as error:
            reason = getattr(error, "strerror", None) or error
            self.checkpoint_error = f"cannot write to {store.directory}: {reason}"
            self._resources.telemetry.increment_counter("failed_checkpoints_total")
            log.error(
                "cannot commit a checkpoint; processing is paused until the disk has free space",
                error=self.checkpoint_error,
            )
        else:
            self.checkpoint_error = None
            self._is_checkpoint_staged = False
            for queue in self._queues:
                queue.on_checkpoint_committed()
