"""The interface between the sources of targets and the scrape pool, and the merging of several sources."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from otelproc.component import Diagnostic
from otelproc.prometheus.exposition import ParsedSeries

from .discovery_config import TargetGroup

_MIN_UPDATE_INTERVAL_SECONDS = 1
"""The changes within this time are applied together, because an update visits every target."""


class ScrapeFailure(NamedTuple):
    message: str
    is_expected: bool = False
    """If true, `up` is 0, but the failure appears neither in the log nor in `otelproc doctor`."""


type TargetProbe = Callable[[DiscoveredTarget], Awaitable[bool]]
"""Scrapes a target once, discards its samples, and returns whether the scrape succeeded."""
type TargetPublisher = Callable[[Sequence[DiscoveredTarget]], None]


class DiscoveredTarget:
    """A target before relabeling. A source reuses the instance for as long as the target is unchanged."""

    def __init__(self, labels: Mapping[str, str], resource_attributes: Mapping[str, str] = {}) -> None:
        self.labels = labels
        """The label set, including `__address__`."""
        self.resource_attributes = resource_attributes
        """Attributes of every resource of the target, which relabeling cannot change."""

    def validate_series(self, series: Sequence[ParsedSeries]) -> None:
        """Raise MalformedError to fail a scrape. `series` is the target's output before relabeling."""

    async def handle_failure(self, message: str, probe_target: TargetProbe) -> ScrapeFailure | None:
        """Return how to report a failed scrape, or None if the source is replacing this target."""
        return ScrapeFailure(message)


def build_group_targets(
    groups: Iterable[TargetGroup], meta_labels: Mapping[str, str] = {}
) -> list[DiscoveredTarget]:
    return [
        DiscoveredTarget({**group.labels, **meta_labels, "__address__": address})
        for group in groups
        for address in group.targets
    ]


class TargetSource:
    async def run(self, publish_targets: TargetPublisher) -> None:
        """Call `publish_targets` with all of this source's targets whenever they may have changed."""
        raise NotImplementedError

    def get_diagnostics(self) -> Iterable[Diagnostic]:
        return ()


class StaticSource(TargetSource):
    def __init__(self, groups: Sequence[TargetGroup]) -> None:
        self._groups = groups

    async def run(self, publish_targets: TargetPublisher) -> None:
        publish_targets(build_group_targets(self._groups))


class TargetDiscovery:
    """The targets of all sources of one scrape config."""

    def __init__(self, sources: Sequence[TargetSource]) -> None:
        self._targets_by_source: dict[TargetSource, Sequence[DiscoveredTarget]] = dict.fromkeys(sources, ())
        self._targets_changed = asyncio.Event()

    def _set_targets(self, source: TargetSource, targets: Sequence[DiscoveredTarget]) -> None:
        if targets != self._targets_by_source[source]:
            self._targets_by_source[source] = targets
            self._targets_changed.set()

    async def run(self, update_targets: Callable[[Sequence[DiscoveredTarget]], Awaitable[None]]) -> None:
        """Call `update_targets` with all targets after each change, until cancelled."""
        async with asyncio.TaskGroup() as task_group:
            for source in self._targets_by_source:
                task_group.create_task(source.run(partial(self._set_targets, source)))
            while True:
                await self._targets_changed.wait()
                self._targets_changed.clear()
                target_lists = self._targets_by_source.values()
                await update_targets([target for targets in target_lists for target in targets])
                await asyncio.sleep(_MIN_UPDATE_INTERVAL_SECONDS)

    def get_diagnostics(self) -> Iterable[Diagnostic]:
        return [diagnostic for source in self._targets_by_source for diagnostic in source.get_diagnostics()]
