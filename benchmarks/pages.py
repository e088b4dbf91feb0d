"""Measures each page, and its effect on ingest, with a million stored runs and a cluster at its live rate."""

import asyncio
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import click
import loads
from bench_environment import BenchmarkEnvironment, start_environment
from scale import LiveSender
from scenarios import Scenario

from otelproc.demo.cluster import GPUS_PER_NODE

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.large_inputs import build_record, fill_history
from support.run_records import store_records

_SCRAPE_INTERVAL_SECONDS = 15
_WARM_UP_SECONDS = 4 * _SCRAPE_INTERVAL_SECONDS
_LARGE_JOB_GPU_COUNT = 4000
"""The size of the job whose ID is the number of runs."""
_PAUSE_SECONDS = 0.7
"""Not a divisor of the time between two requests of the sender, so that the pages overlap some of them."""


async def _measure_pages(environment: BenchmarkEnvironment, run_count: int, request_count: int) -> None:
    sender = LiveSender(environment)
    sender_task = asyncio.create_task(sender.run())
    await asyncio.sleep(_WARM_UP_SECONDS - _SCRAPE_INTERVAL_SECONDS)
    sender.latencies_seconds.clear()
    await asyncio.sleep(_SCRAPE_INTERVAL_SECONDS)
    print("| Page | Median, ms | Slowest, ms | kB | Slowest ack, ms |\n|---|---|---|---|---|")
    print(f"| None | | | | {max(sender.latencies_seconds) * 1000:.0f} |")
    paths = (
        "/",
        f"/nodes/{environment.cluster.nodes[0].name}",
        "/jobs",
        "/jobs?sort=-idle_gpu_hours",
        "/jobs?username=user7&since=30d",
        f"/jobs/{run_count // 2}",
        f"/jobs/{run_count}",
        "/usage",
        "/usage?since=30d",
        "/usage?since=365d",
    )
    base_url = f"http://127.0.0.1:{environment.ports.status}"
    async with aiohttp.ClientSession(base_url, raise_for_status=True) as session:
        for path in paths:
            sender.latencies_seconds.clear()
            durations_ms = []
            for _ in range(request_count):
                start_seconds = time.monotonic()
                async with session.get(path) as response:
                    body = await response.read()
                durations_ms.append((time.monotonic() - start_seconds) * 1000)
                await asyncio.sleep(_PAUSE_SECONDS)
            print(
                f"| `{path}` | {statistics.median(durations_ms):.0f} | {max(durations_ms):.0f} "
                f"| {len(body) / 1000:.0f} | {max(sender.latencies_seconds) * 1000:.0f} |",
                flush=True,
            )
    sender_task.cancel()


async def _run_benchmark(gpu_count: int, run_count: int, request_count: int) -> None:
    node_count = gpu_count // GPUS_PER_NODE
    with tempfile.TemporaryDirectory() as directory:
        await fill_history(Path(directory), run_count, 365)
        large_run = build_record(run_count, int(time.time()) - 86400, random.Random(1), _LARGE_JOB_GPU_COUNT)
        await asyncio.to_thread(store_records, Path(directory), [large_run])
        scenario = Scenario(
            nodes=node_count,
            nodes_per_request=25,
            points_per_second=node_count * loads.count_points_per_node("dcgm") // _SCRAPE_INTERVAL_SECONDS,
            state_directory=Path(directory),
        )
        async with start_environment(scenario) as environment:
            await _measure_pages(environment, run_count, request_count)


@click.command()
@click.option("--gpus", "gpu_count", default=10_000, help="Number of GPUs that report.")
@click.option("--runs", "run_count", default=1_000_000, help="Number of stored runs, which span a year.")
@click.option("--requests", "request_count", default=9, help="Number of requests for each page.")
def main(gpu_count: int, run_count: int, request_count: int) -> None:
    asyncio.run(_run_benchmark(gpu_count, run_count, request_count))


if __name__ == "__main__":
    main()
