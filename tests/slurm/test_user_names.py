"""User names that Slurm omits are resolved outside the event loop's thread."""

import asyncio
import pwd
import threading
from types import SimpleNamespace

import pytest

from otelproc.slurm import json_chunks, user_names
from otelproc.slurm.clients.job_lookup import RestLookupClient
from otelproc.slurm.sources import job_list_poller
from support.fakes import make_job
from support.harness import BASE_TIME
from support.slurm_releases import SimulatedTransport


@pytest.fixture
def lookup_threads(monkeypatch):
    """Replace `getpwuid`, and record the thread of each call."""
    threads = []

    def get_passwd_entry(user_id):
        threads.append(threading.current_thread())
        return SimpleNamespace(pw_name=f"user{user_id}")

    monkeypatch.setattr(pwd, "getpwuid", get_passwd_entry)
    monkeypatch.setattr(user_names, "_name_cache", {})
    return threads


@pytest.fixture
def transport():
    transport = SimulatedTransport(38, BASE_TIME)
    transport.jobs = [make_job(job_id, BASE_TIME, user_name="", user_id=1001) for job_id in (101, 102)]
    return transport


def fetch_user_names(transport):
    job_list = asyncio.run(job_list_poller.JobListPoller(transport).fetch_jobs(0))
    return [job.run.attributes.username for job in job_list.jobs]


@pytest.mark.parametrize("chunk_bytes", [1 << 30, 0], ids=["at once", "in chunks"])
def test_job_list_has_resolved_user_names(transport, lookup_threads, monkeypatch, chunk_bytes):
    monkeypatch.setattr(json_chunks, "_CHUNK_BYTES", chunk_bytes)
    assert fetch_user_names(transport) == ["user1001", "user1001"]


def test_job_lookup_has_resolved_user_name(transport, lookup_threads):
    job = asyncio.run(RestLookupClient(transport).fetch_job("101"))
    assert job.run.attributes.username == "user1001"


def test_user_id_is_resolved_outside_the_event_loop_thread(transport, lookup_threads):
    fetch_user_names(transport)
    (thread,) = lookup_threads
    assert thread is not threading.current_thread()


def test_resolved_user_name_is_cached_between_polls(transport, lookup_threads):
    fetch_user_names(transport)
    fetch_user_names(transport)
    assert len(lookup_threads) == 1
