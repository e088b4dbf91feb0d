"""Measures polls of a large simulated cluster, in this process and on a simulated clock."""

import asyncio
import gc
import multiprocessing
import os
import sqlite3
import statistics
import tempfile
import time
import timeit
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import click
import programs
import psutil
from slurm_server import ONE_PERCENT_CHURN_RUN_SECONDS, run_slurm_server

from otelproc import process
from otelproc.attribution import allocation_store
from otelproc.attribution.cluster_poller import ClusterPoller
from otelproc.demo.cluster import SimulatedCluster
from otelproc.runtime import logs
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.clients.slurmrestd import SlurmrestdClient
from otelproc.slurm.model import SlurmNode
from otelproc.slurm.node_registry import NodeRegistry
from otelproc.slurm.sources.cluster import ClusterJobSource
from otelproc.transport.config import ClientConfig
from otelproc.transport.http_client import HttpClient

POLL_INTERVAL_SECONDS = 5
MIN_JOB_AGE_SECONDS = 300


class SharedClock:
    """A clock that this process advances, and the process of slurmrestd reads."""

    def __init__(self, seconds: int) -> None:
        self.seconds = multiprocessing.get_context("spawn").RawValue("q", seconds)

    def read_seconds(self) -> float:
        return self.seconds.value

    def read_ns(self) -> int:
        return self.seconds.value * NS_PER_SECOND


class RecordingClient(SlurmrestdClient):
    requested_paths: set[str]

    async def fetch_json(self, path: str) -> bytes:
        self.requested_paths.add(path)
        return await super().fetch_json(path)


def _read_cpu_seconds() -> float:
    """Return the CPU time of this process and its terminated children, which excludes slurmrestd."""
    return time.process_time() + sum(os.times()[2:4])


def _read_rss_mib() -> float:
    return psutil.Process().memory_info().rss / (1 << 20)


async def _measure_poll(poller: ClusterPoller) -> tuple[float, float]:
    """Return the poll's CPU time, and the most CPU time between two iterations of the event loop."""
    initial_cpu_seconds = _read_cpu_seconds()
    task = asyncio.create_task(poller.run_poll())
    longest_stall_seconds = 0.0
    loop = asyncio.get_running_loop()
    run_iteration = loop._run_once

    def run_timed_iteration() -> None:
        nonlocal longest_stall_seconds
        start_seconds = time.thread_time()
        run_iteration()
        longest_stall_seconds = max(longest_stall_seconds, time.thread_time() - start_seconds)

    loop._run_once = run_timed_iteration
    await task
    del loop._run_once
    assert not poller.failure, poller.failure
    return _read_cpu_seconds() - initial_cpu_seconds, longest_stall_seconds


def _create_poller(
    port: int, clock: SharedClock, database: sqlite3.Connection, nodes: Iterable[SlurmNode]
) -> tuple[ClusterPoller, allocation_store.AllocationStore, RecordingClient]:
    store = allocation_store.AllocationStore(database, "slurm")
    node_registry = NodeRegistry({})
    node_registry.replace_nodes(nodes)
    client = RecordingClient([HttpClient(f"http://127.0.0.1:{port}", ClientConfig(timeout=120))], None, None)
    client.requested_paths = set()
    source = ClusterJobSource(client, clock.read_ns)
    return ClusterPoller(source, store.allocation_index, node_registry, MIN_JOB_AGE_SECONDS), store, client


def _measure_lookups(poller: ClusterPoller) -> None:
    index = poller.allocation_index
    initial_mib = _read_rss_mib()
    durations_ns = [
        timeit.timeit(
            lambda: [index.get_node_allocation(node, index.watermark_ns) for node in poller.node_statuses],
            timer=time.thread_time_ns,
            number=1,
        )
        / len(poller.node_statuses)
        for _ in range(4)
    ]
    print(
        f"A node's allocation: {durations_ns[0]:,.0f} ns at first, then {min(durations_ns):,.0f} ns; "
        f"all nodes add {_read_rss_mib() - initial_mib:.0f} MiB"
    )


async def _measure_restart(
    port: int, clock: SharedClock, database: sqlite3.Connection, nodes: Iterable[SlurmNode]
) -> None:
    start_seconds = time.thread_time()
    poller, _, _ = _create_poller(port, clock, database, nodes)
    load_seconds = time.thread_time() - start_seconds
    cpu_seconds, stall_seconds = await _measure_poll(poller)
    await poller.source.close()
    print(
        f"A restart: {load_seconds * 1000:,.0f} ms to load the intervals and index the nodes, then "
        f"{cpu_seconds * 1000:,.0f} ms for the first poll, with a stall of {stall_seconds * 1000:,.0f} ms"
    )


async def measure_polls(port: int, clock: SharedClock, database: sqlite3.Connection, poll_count: int) -> None:
    database.executescript(allocation_store.SCHEMA)
    poller, store, client = _create_poller(port, clock, database, ())
    initial_mib = _read_rss_mib()
    results_by_kind = defaultdict(list)
    for poll_index in range(poll_count):
        client.requested_paths = set()
        result = await _measure_poll(poller)
        lists = " and ".join(sorted(client.requested_paths & {"jobs", "nodes"})) or "changes only"
        results_by_kind[lists if poll_index else "the first"].append(result)
        with database:
            for statement, rows in store.iter_pending_statements():
                database.executemany(statement, rows)
        clock.seconds.value += POLL_INTERVAL_SECONDS
    await poller.source.close()
    print("| Poll | Count | Median CPU, ms | Longest stall, ms |\n|---|---|---|---|")
    for kind, results in results_by_kind.items():
        cpu_seconds, stall_seconds = zip(*results, strict=True)
        median_ms = statistics.median(cpu_seconds) * 1000
        print(f"| {kind} | {len(results)} | {median_ms:,.0f} | {max(stall_seconds) * 1000:,.0f} |")
    gc.collect()
    peak_mib = programs.read_peak_rss_mib(os.getpid()) - initial_mib
    print(f"\nAdded memory: {_read_rss_mib() - initial_mib:.0f} MiB retained, {peak_mib:.0f} MiB at the peak")
    _measure_lookups(poller)
    await _measure_restart(port, clock, database, poller.node_registry.nodes.values())


@click.command()
@click.option("--nodes", "node_count", default=12_500, help="Number of nodes, each with two jobs.")
@click.option("--polls", "poll_count", default=27, help="Number of polls, 5 simulated seconds apart.")
def main(node_count: int, poll_count: int) -> None:
    start_seconds = int(time.time())
    cluster = SimulatedCluster.from_node_counts(
        node_count, 0, start_seconds - 30, ONE_PERCENT_CHURN_RUN_SECONDS
    )
    clock = SharedClock(start_seconds)
    port = programs.find_free_port()
    logs.configure_logging("warning", "console")
    process._configure_memory_management()
    with (
        run_slurm_server(cluster, port, read_time_seconds=clock.read_seconds),
        tempfile.TemporaryDirectory() as directory,
    ):
        asyncio.run(measure_polls(port, clock, sqlite3.connect(Path(directory, "state.db")), poll_count))


if __name__ == "__main__":
    main()
