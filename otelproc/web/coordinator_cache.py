"""Cache the accounts that each user coordinates, so that a slow or hung slurmdbd does not delay reports."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from cachetools import TLRUCache

from otelproc.runtime.logs import log
from otelproc.slurm.model import JobSourceError

_MAX_WAIT_SECONDS = 2
_RETRY_INTERVAL_SECONDS = 5
_MAX_CACHED_USERS = 10_000


class CoordinatorRights(NamedTuple):
    accounts: tuple[str, ...] = ()
    clusters: frozenset[str] = frozenset()
    """The clusters on which `accounts` are known to denote the accounts that the user coordinates."""
    has_other_clusters: bool = False
    """True if the service also has jobs of a cluster that is not in `clusters`."""


class CoordinatorCache:
    def __init__(
        self, fetch_rights: Callable[[str], Awaitable[CoordinatorRights]], ttl_seconds: float
    ) -> None:
        self._fetch_rights = fetch_rights
        self._entries: TLRUCache[str, tuple[float, CoordinatorRights]] = TLRUCache(
            _MAX_CACHED_USERS, lambda _username, entry, _now: entry[0] + ttl_seconds
        )
        """An entry's age counts from the start of its query, so a slow reply does not extend the rights."""
        self._tasks_by_username: dict[str, asyncio.Task[CoordinatorRights | None]] = {}
        self._is_failing = False
        """While this is true, at most one query is started at a time, and no report waits for it."""
        self._retry_time_seconds = 0.0

    async def find_rights(self, username: str) -> CoordinatorRights | None:
        """Return None if slurmdbd has not answered. An expired entry is never used."""
        if entry := self._entries.get(username):
            return entry[1]
        if self._is_failing:
            if not self._tasks_by_username and time.monotonic() >= self._retry_time_seconds:
                self._start_query(username)
            return None
        task = self._tasks_by_username.get(username) or self._start_query(username)
        await asyncio.wait([task], timeout=_MAX_WAIT_SECONDS)
        if task.done():
            return task.result()
        self._is_failing = True
        return None

    def _start_query(self, username: str) -> asyncio.Task[CoordinatorRights | None]:
        task = asyncio.create_task(self._refresh_entry(username))
        self._tasks_by_username[username] = task
        task.add_done_callback(lambda _: self._tasks_by_username.pop(username))
        return task

    async def _refresh_entry(self, username: str) -> CoordinatorRights | None:
        start_seconds = time.monotonic()
        try:
            rights = await self._fetch_rights(username)
        except JobSourceError as error:
            log.warning("cannot query account coordinators; they see only their own jobs", error=str(error))
            self._is_failing = True
            self._retry_time_seconds = time.monotonic() + _RETRY_INTERVAL_SECONDS
            return None
        self._is_failing = False
        self._entries[username] = (start_seconds, rights)
        return rights
