"""The service's lifecycle: start all components, run until a stop is requested, and drain the queues."""

import asyncio
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from otelproc.component import Lifecycle
from otelproc.component.context import ServiceResources
from otelproc.runtime.logs import log
from otelproc.service import status, systemd
from otelproc.service.config import RootConfig, get_pipeline_signal
from otelproc.service.graph import ComponentGraph
from otelproc.service.renames import Renames, find_renames
from otelproc.service.scheduler import PipelineScheduler
from otelproc.service.sending_queue import SendingQueue
from otelproc.settings.model import SetupError
from otelproc.storage.checkpoint_store import CheckpointStore
from otelproc.telemetry.metrics import Telemetry
from otelproc.transport.http_server import HttpHandler, HttpServer

DRAIN_TIMEOUT_SECONDS = 10
_DRAIN_POLL_INTERVAL_SECONDS = 0.05
_RESPONSE_TIMEOUT_SECONDS = 30
"""How long a reload waits for the exporters' requests in flight, while the receivers still accept data."""

type RouteBuilder = Callable[[RootConfig, ComponentGraph], Mapping[tuple[str, str], HttpHandler]]
"""Returns additional handlers for the status server, by HTTP method and path."""


def _list_pipeline_exporters(config: RootConfig) -> set[tuple[str, str]]:
    return {
        (pipeline_id, exporter_id)
        for pipeline_id, pipeline in config.service.pipelines.items()
        for exporter_id in pipeline.exporters
    }


class Service:
    def __init__(self, config: RootConfig, build_routes: RouteBuilder, stop_requested: asyncio.Event) -> None:
        """The service sets `stop_requested` if a background task raises an exception."""
        self._config = config
        self._build_routes = build_routes
        self._stop_requested = stop_requested
        self._sending_tasks: dict[SendingQueue, asyncio.Task[None]] = {}
        self._is_reloading = False
        self._reload_needs_drain = False
        self.telemetry = Telemetry()
        self.has_crashed = False
        self.rollback_renames: Renames = {}
        """After a failed start, the renames that return the state to the previous config's ids."""

    @asynccontextmanager
    async def run_components(self, known_renames: Renames | None = None) -> AsyncIterator[None]:
        """Run the service for the duration of the `async with` block, and drain the queues on exit.

        Data that is not sent within DRAIN_TIMEOUT_SECONDS stays on disk for the next start. Shutdown runs
        the callbacks on the exit stack in reverse order, so receivers stop before the queues are drained.
        `known_renames` is passed to `find_renames`.
        """
        os.umask(0o077)
        for notice in self._config.notices:
            log.info(notice)
        async with AsyncExitStack() as stack:
            store = CheckpointStore(self._config.service.state_dir)
            stack.callback(store.close)
            try:
                renames = find_renames(self._config, store, known_renames)
                resources = self._build_resources(store, renames)
                graph = ComponentGraph(self._config, resources)
                stack.push_async_callback(_close_graph, graph)
                graph.build_components()
            except (OSError, sqlite3.Error) as error:
                raise SetupError(f"cannot use the state directory {store.directory}: {error}") from None
            resources.telemetry.increment_counter(
                "damaged_files_total", int(store.was_corrupt), component="state"
            )
            scheduler = PipelineScheduler(resources, graph)
            await scheduler.commit_checkpoint()
            if not scheduler.checkpoint_error:  # Otherwise closing the store reverts the renames.
                self.rollback_renames = {old_key: new_key for new_key, old_key in renames.items()}

            tasks: list[asyncio.Task[None]] = []
            stack.push_async_callback(_cancel_tasks, tasks)
            for component in graph.processors_and_exporters:
                await component.start()
            tasks += [self._spawn_task(component.run()) for component in graph.processors_and_exporters]
            tasks.append(self._spawn_task(systemd.run_watchdog_loop(lambda: status.is_alive(scheduler))))

            # The drain is registered before the extensions start, so that it runs after they have stopped.
            # The list stays empty if a component or a server fails to start.
            scheduler_tasks: list[asyncio.Task[None]] = []
            stack.push_async_callback(self._drain_queues, scheduler, scheduler_tasks, graph)
            await self._start_components(stack, graph.extensions)
            await self._start_components(stack, graph.receivers)

            ingest_queues = list(graph.ingest_queues.values())
            status_routes = status.build_status_routes(scheduler, ingest_queues, resources.telemetry)
            routes = {**status_routes, **self._build_routes(self._config, graph)}
            status_server = HttpServer(self._config.service.status, routes, status.HEALTH_CHECK_PATHS)
            for server in (*status.build_extra_servers(self._config, status_routes), status_server):
                stack.push_async_callback(server.stop)
                await server.start()

            # These tasks start last, so that a config that fails to start consumes no queued data.
            scheduler_tasks.append(self._spawn_task(scheduler.run()))
            self._sending_tasks = {queue: self._spawn_task(queue.run()) for queue in graph.sending_queues}
            tasks += [*self._sending_tasks.values(), self._spawn_task(store.run_daily_backups())]
            self.rollback_renames = {}
            log.info("ready", status=self._config.service.status.endpoint, state_dir=str(store.directory))
            systemd.notify_ready()
            stack.callback(self._notify_stopping)
            yield

    async def prepare_reload(self, next_config: RootConfig) -> None:
        """Call this before leaving `run_components` if `next_config` will run on the same state directory.

        Requests are refused during a drain, so it is skipped if `next_config` continues every queue.
        """
        self._is_reloading = True
        self._reload_needs_drain = not _list_pipeline_exporters(self._config) <= _list_pipeline_exporters(
            next_config
        )
        if not self._reload_needs_drain:
            await self._stop_sending(_RESPONSE_TIMEOUT_SECONDS)

    @property
    def _is_exiting(self) -> bool:
        return self._stop_requested.is_set() or not self._is_reloading

    def _notify_stopping(self) -> None:
        if self._is_exiting:
            systemd.send_notification("STOPPING=1")

    async def _stop_sending(self, timeout_seconds: float) -> None:
        """Stop the sending queues between requests, because an interrupted request would be sent again."""
        deadline_seconds = time.monotonic() + timeout_seconds
        for queue in self._sending_tasks:
            queue.request_stop()
        while not self._is_exiting and not all(task.done() for task in self._sending_tasks.values()):
            for queue, task in self._sending_tasks.items():
                if queue.is_safe_to_cancel:
                    task.cancel()
                elif time.monotonic() >= deadline_seconds and task.cancel():
                    log.warning(
                        "a request is unfinished and will be sent again after the reload",
                        component=queue.exporter_id,
                        timeout_seconds=timeout_seconds,
                    )
            await asyncio.sleep(_DRAIN_POLL_INTERVAL_SECONDS)

    def _build_resources(self, store: CheckpointStore, renames: Renames) -> ServiceResources:
        service_config = self._config.service
        return ServiceResources(
            store,
            self.telemetry,
            admins=service_config.status.admins,
            renames=renames,
            internal_logs={
                pipeline_id: []
                for pipeline_id in service_config.pipelines
                if get_pipeline_signal(pipeline_id) == "logs"
            },
        )

    async def _start_components(self, stack: AsyncExitStack, components: Iterable[Lifecycle]) -> None:
        for component in components:
            stack.push_async_callback(component.stop)
            await component.start()
            stack.push_async_callback(_cancel_tasks, [self._spawn_task(component.run())])

    def _spawn_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine` in a task, and stop the service if it raises an exception."""
        task = asyncio.create_task(coroutine)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            log.critical(
                "stopping because of an internal error; please report this bug", exc_info=task.exception()
            )
            self.has_crashed = True
            self._stop_requested.set()

    async def _drain_queues(
        self, scheduler: PipelineScheduler, scheduler_tasks: list[asyncio.Task[None]], graph: ComponentGraph
    ) -> None:
        if not scheduler_tasks:
            return
        scheduler.request_stop()
        await asyncio.wait(scheduler_tasks)
        if not self._is_exiting and not self._reload_needs_drain:
            await scheduler.commit_checkpoint()  # This stores the extensions' final state.
            return
        deadline_seconds = time.monotonic() + DRAIN_TIMEOUT_SECONDS
        while not self.has_crashed and time.monotonic() < deadline_seconds:
            was_sending = any(queue.is_sending for queue in graph.sending_queues)
            if await scheduler.run_cycle():
                continue
            if not was_sending and not any(queue.is_sending for queue in graph.sending_queues):
                break
            await asyncio.sleep(_DRAIN_POLL_INTERVAL_SECONDS)
        await self._stop_sending(DRAIN_TIMEOUT_SECONDS)
        if self._stop_requested.is_set():
            log.info("stopped", queued_points=sum(queue.get_queued_point_count() for queue in graph.queues))


async def _close_graph(graph: ComponentGraph) -> None:
    for component in graph.processors_and_exporters:
        await component.stop()
    for queue in graph.queues:
        queue.close()


async def _cancel_tasks(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
