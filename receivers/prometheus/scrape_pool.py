"""Run a scrape loop for each target of one scrape config."""

import asyncio
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial

from otelproc.component import Context, Diagnostic, HttpClient, Payload
from otelproc.pdata.protobuf import MalformedError
from otelproc.settings.model import MIB
from otelproc.transport.http_client import TransportError

from ..collection import iter_ticks, submit_payload
from .config import GlobalConfig, ScrapeConfig
from .discovery import DiscoveredTarget, TargetDiscovery
from .scrape_client import ScrapeClient
from .target import ScrapeTarget
from .target_labels import resolve_target

_LARGE_BODY_BYTES = MIB // 2
_TARGETS_PER_TICK = 16
"""Groups of this many targets are spread over the scrape interval. Scrapes that start together share
iterations of the event loop and find the CPU's caches warm."""


class ScrapePool:
    """The targets of one scrape config, each with its own scrape loop."""

    def __init__(
        self, config: ScrapeConfig, defaults: GlobalConfig, context: Context, discovery: TargetDiscovery
    ) -> None:
        self._discovery = discovery
        self._config = config.inherit_defaults(defaults)
        self._external_labels = defaults.external_labels
        self._context = context
        self._clients_by_timeout: dict[float, ScrapeClient] = {}
        self._invalid_targets: dict[DiscoveredTarget, str] = {}
        """The cause for each target whose labels are invalid after relabeling."""
        self._keys_by_discovered: dict[DiscoveredTarget, Hashable | None] = {}
        """The key of each discovered target, or None if it is not scraped."""
        self._active_targets: dict[Hashable, tuple[ScrapeTarget, asyncio.Task[None]]] = {}
        self._failures: dict[ScrapeTarget, str] = {}
        """The error message of each target whose last scrape failed."""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as task_group:
            await self._discovery.run(partial(self._update_targets, task_group))

    async def close(self) -> None:
        for client in self._clients_by_timeout.values():
            await client.close()

    def get_diagnostics(self) -> Iterator[Diagnostic]:
        yield from self._discovery.get_diagnostics()
        if self._invalid_targets:
            discovered, cause = next(iter(self._invalid_targets.items()))
            address = discovered.labels["__address__"][:100]
            message = f"{len(self._invalid_targets)} targets are invalid, such as {address}: {cause}."
            yield Diagnostic("problem", "scrapes", message)
        if self._keys_by_discovered and not self._active_targets and not self._invalid_targets:
            message = f"relabel_configs drops every target of the scrape config {self._config.job_name!r}."
            yield Diagnostic("warning", "scrapes", message)
        if self._failures:
            address, error_message = min(
                (target.settings.address, message) for target, message in self._failures.items()
            )
            message = f"{len(self._failures)} targets are down, such as {address}: {error_message}."
            yield Diagnostic("problem", "scrapes", message)

    def _create_target(self, discovered: DiscoveredTarget) -> ScrapeTarget | None:
        """Return None if the target is not to be scraped."""
        try:
            settings = resolve_target(self._config, discovered.labels)
        except ValueError as error:
            self._invalid_targets[discovered] = str(error)
            address = discovered.labels["__address__"]
            self._context.log.warning("skipped an invalid target", node=address[:100], error=str(error))
            return None
        return ScrapeTarget(self._config, discovered, settings, self._external_labels) if settings else None

    def _get_client(self, target: ScrapeTarget) -> ScrapeClient:
        timeout_seconds = target.settings.timeout_seconds
        if timeout_seconds not in self._clients_by_timeout:
            self._clients_by_timeout[timeout_seconds] = ScrapeClient(self._config, timeout_seconds)
        return self._clients_by_timeout[timeout_seconds]

    async def _update_targets(
        self, task_group: asyncio.TaskGroup, discovered_targets: Sequence[DiscoveredTarget]
    ) -> None:
        """A running target continues if its key is unchanged, even if its discovered labels differ."""
        previous_keys = self._keys_by_discovered
        self._keys_by_discovered = {}
        new_targets: dict[Hashable, ScrapeTarget] = {}
        for discovered in discovered_targets:
            key = previous_keys.get(discovered)
            if discovered not in previous_keys and (target := self._create_target(discovered)):
                key = target.key
                if key not in self._active_targets:
                    new_targets.setdefault(key, target)
            self._keys_by_discovered[discovered] = key
        for discovered in self._invalid_targets.keys() - self._keys_by_discovered.keys():
            del self._invalid_targets[discovered]
        for key in self._active_targets.keys() - set(self._keys_by_discovered.values()):
            target, task = self._active_targets.pop(key)
            task.cancel()
            self._failures.pop(target, None)
            # The stale markers must be later than a scrape that started in the same millisecond.
            time_ns = (self._context.clock.read_ns() // 1_000_000 + 1) * 1_000_000
            await submit_payload(self._context, target.build_removal_payload(time_ns))
        for index, (key, target) in enumerate(new_targets.items()):
            group_start = index - index % _TARGETS_PER_TICK
            delay_seconds = target.settings.interval_seconds * group_start / len(new_targets)
            task = task_group.create_task(self._run_scrape_loop(target, delay_seconds))
            self._active_targets[key] = (target, task)

    async def _run_parser(self, build_payload: Callable[[], Payload], is_large: bool) -> Payload:
        if not is_large:
            return build_payload()
        async with self._context.resources.large_input_lock:
            return await asyncio.to_thread(build_payload)

    async def _scrape_target(
        self, client: HttpClient, target: ScrapeTarget, now_ns: int, start_seconds: float
    ) -> Payload:
        target_count = len(self._active_targets)
        if (limit := self._config.target_limit) and target_count > limit:
            raise TransportError(f"the scrape config has {target_count} targets, but target_limit is {limit}")
        response = await self._get_client(target).fetch_scrape(client, target.settings.url)
        content_type = response.headers.get("Content-Type", "")
        duration_seconds = time.monotonic() - start_seconds
        parse_scrape = partial(target.parse_scrape, response.body, content_type, now_ns, duration_seconds)
        return await self._run_parser(parse_scrape, len(response.body) > _LARGE_BODY_BYTES)

    async def _probe_target(self, discovered: DiscoveredTarget) -> bool:
        target = self._create_target(discovered)
        if target is None:
            return False
        client = self._get_client(target).create_target_client(target.settings.url)
        try:
            await self._scrape_target(client, target, self._context.clock.read_ns(), time.monotonic())
        except TransportError, MalformedError:
            return False
        return True

    async def _report_failure(self, target: ScrapeTarget, error_message: str) -> bool:
        """Return False if the target is being replaced, so that it must not report `up` as 0."""
        failure = await target.discovered.handle_failure(error_message, self._probe_target)
        if failure is None or failure.is_expected:
            self._failures.pop(target, None)
        else:
            self._failures[target] = failure.message
            self._context.log.warning("a scrape failed", node=target.settings.address, error=failure.message)
        return failure is not None

    async def _run_scrape_loop(self, target: ScrapeTarget, delay_seconds: float) -> None:
        address = target.settings.address
        client = self._get_client(target).create_target_client(target.settings.url)
        context = self._context
        async for now_ns in iter_ticks(context.clock, target.settings.interval_seconds, delay_seconds):
            start_seconds = time.monotonic()
            try:
                payload = await self._scrape_target(client, target, now_ns, start_seconds)
                self._failures.pop(target, None)
            except (TransportError, MalformedError) as error:
                duration_seconds = time.monotonic() - start_seconds
                if not await self._report_failure(target, str(error)):
                    continue
                payload = await self._run_parser(
                    partial(target.build_failure_payload, now_ns, duration_seconds, error), target.is_large
                )
            if target.parse_errors:
                context.increment_counter("skipped_lines_total", len(target.parse_errors))
                context.log.warning("skipped lines of a scrape", node=address, error=target.parse_errors[0])
            await submit_payload(context, payload)
            del payload  # Otherwise every target would hold its payload until its next scrape.
