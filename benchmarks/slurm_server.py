"""Runs the simulated slurmrestd in its own process, so that a long response does not delay the sender."""

import asyncio
import json
import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.synchronize import Event
from pathlib import Path

from otelproc.demo.cluster import SimulatedCluster
from otelproc.demo.slurmrestd import SimulatedSlurmrestd

_RECORDINGS_DIRECTORY = Path(__file__).parents[1] / "tests/data/slurm/24.11.5"
ONE_PERCENT_CHURN_RUN_SECONDS = (30, 6030)
"""The first jobs start together, so durations that span 100 minutes end 1% of them each minute."""


def _read_recorded_fields(key: str) -> dict:
    return json.loads((_RECORDINGS_DIRECTORY / f"rest-{key}.json").read_bytes())[key][0]


def _run_server_process(
    cluster: SimulatedCluster,
    port: int,
    is_padded: bool,
    read_time_seconds: Callable[[], float],
    ready: Event,
) -> None:
    async def run_server() -> None:
        job_padding, node_padding = (
            _read_recorded_fields(key) if is_padded else {} for key in ("jobs", "nodes")
        )
        slurmrestd = SimulatedSlurmrestd(cluster, job_padding, node_padding, read_time_seconds)
        await slurmrestd.build_server(f"127.0.0.1:{port}").start()
        ready.set()
        await asyncio.Event().wait()

    asyncio.run(run_server())


@contextmanager
def run_slurm_server(
    cluster: SimulatedCluster,
    port: int,
    *,
    is_padded: bool = True,
    read_time_seconds: Callable[[], float] = time.time,
) -> Iterator[None]:
    """If `is_padded`, each job and node also has the fields of a record from a real Slurm."""
    context = multiprocessing.get_context("spawn")
    ready = context.Event()
    process = context.Process(
        target=_run_server_process, args=(cluster, port, is_padded, read_time_seconds, ready), daemon=True
    )
    process.start()
    try:
        if not ready.wait(60):
            raise TimeoutError(f"the simulated slurmrestd did not listen on port {port} within 60 s")
        yield
    finally:
        process.kill()
        process.join()
