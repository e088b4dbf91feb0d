"""The cache of coordinators' rights, while slurmdbd is healthy, failing or hung."""

import asyncio

from otelproc.slurm.model import JobSourceError
from otelproc.web import coordinator_cache
from otelproc.web.coordinator_cache import CoordinatorCache, CoordinatorRights

RIGHTS = CoordinatorRights(("speech",), frozenset({"lab"}))


class FakeSlurmdbd:
    def __init__(self):
        self.queried_usernames = []
        self.is_responding = asyncio.Event()
        self.has_error = False

    async def fetch_rights(self, username):
        self.queried_usernames.append(username)
        await self.is_responding.wait()
        if self.has_error:
            raise JobSourceError("connection refused")
        return RIGHTS if username == "alice" else CoordinatorRights()


def is_ready_without_waiting(coroutine):
    return asyncio.create_task(coroutine, eager_start=True).done()


def test_each_user_is_queried_once():
    async def run_test():
        slurmdbd = FakeSlurmdbd()
        slurmdbd.is_responding.set()
        cache = CoordinatorCache(slurmdbd.fetch_rights, 60)
        for _ in range(2):
            results = await asyncio.gather(*map(cache.find_rights, ["alice", "bob"] * 5))
            assert results == [RIGHTS, CoordinatorRights()] * 5
        assert slurmdbd.queried_usernames == ["alice", "bob"]

    asyncio.run(run_test())


def test_hung_slurmdbd_delays_only_the_first_report(monkeypatch):
    monkeypatch.setattr(coordinator_cache, "_MAX_WAIT_SECONDS", 0.01)

    async def run_test():
        slurmdbd = FakeSlurmdbd()
        cache = CoordinatorCache(slurmdbd.fetch_rights, 60)
        assert await cache.find_rights("alice") is None
        for username in ("alice", "bob", "carol"):
            assert is_ready_without_waiting(cache.find_rights(username))
            assert await cache.find_rights(username) is None
        assert slurmdbd.queried_usernames == ["alice"]
        slurmdbd.is_responding.set()
        await asyncio.sleep(0.01)
        assert await cache.find_rights("alice") == RIGHTS

    asyncio.run(run_test())


def test_expired_rights_are_not_used_while_slurmdbd_fails():
    async def run_test():
        slurmdbd = FakeSlurmdbd()
        slurmdbd.is_responding.set()
        cache = CoordinatorCache(slurmdbd.fetch_rights, 0.01)
        assert await cache.find_rights("alice") == RIGHTS
        slurmdbd.has_error = True
        await asyncio.sleep(0.02)
        assert [await cache.find_rights("alice") for _ in range(3)] == [None] * 3
        assert slurmdbd.queried_usernames == ["alice", "alice"]

    asyncio.run(run_test())
