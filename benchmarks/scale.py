"""Measures whole clusters at their live rate, in a restart and after an outage. See docs/performance.md."""

import asyncio
import math
import os
import statistics
import time

import click
import grpc
import loads
import programs
from bench_environment import BenchmarkEnvironment, start_environment
from scenarios import ALL_PROCESSORS, Scenario
from slurm_server import ONE_PERCENT_CHURN_RUN_SECONDS

from otelproc.demo.cluster import GPUS_PER_NODE, SimulatedCluster

MAX_CONCURRENT_REQUESTS = 32
RETRY_SECONDS = 0.1
TIMEOUT_SECONDS = 600
GPUS_PER_EXTRA_ROUND = 7000
"""The warm-up grows with the cluster, so that the backlog of the first scrapes has been processed."""


class LiveSender:
    """Sends each request when it is due, even if earlier ones are unacknowledged, as separate nodes would."""

    def __init__(self, environment: BenchmarkEnvironment) -> None:
        self._environment = environment
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)
        self._start_seconds = time.time()
        self.latencies_seconds: list[float] = []
        """For each request, the time from when it was due until its acknowledgement."""
        self.lags_seconds: list[float] = []
        """The backend's lag at each acknowledgement."""

    def get_due_count(self) -> int:
        return int((time.time() - self._start_seconds) * self._environment.scenario.points_per_second)

    def get_lag_seconds(self) -> float:
        environment = self._environment
        return (
            self.get_due_count() - environment.backend.point_count
        ) / environment.scenario.points_per_second

    async def _send_request(self, body: bytes, due_seconds: float) -> None:
        while True:
            try:
                await self._environment.send_body(body)
                break
            except grpc.aio.AioRpcError as error:
                if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                    raise
                await asyncio.sleep(RETRY_SECONDS)
        self.latencies_seconds.append(time.time() - due_seconds)
        self.lags_seconds.append(self.get_lag_seconds())
        self._semaphore.release()

    async def run(self) -> None:
        environment = self._environment
        async with asyncio.TaskGroup() as tasks:
            async for due_seconds in environment.iter_due_times(
                math.inf, environment.scenario.points_per_second
            ):
                await self._semaphore.acquire()
                tasks.create_task(self._send_request(environment.build_request(due_seconds), due_seconds))


def _compute_churn_per_minute(
    cluster: SimulatedCluster, start_seconds: float, duration_seconds: float
) -> float:
    """Return the share of the jobs running at `start_seconds` that are replaced in each minute."""
    jobs = (job for node in cluster.nodes for job in cluster.iter_running_jobs(node, start_seconds))
    return (
        statistics.fmean(job.end_seconds <= start_seconds + duration_seconds for job in jobs)
        * 60
        / duration_seconds
    )


async def _measure_restart(
    environment: BenchmarkEnvironment, sender: LiveSender, usual_lag_seconds: float, timeout_seconds: float
) -> str:
    """Return the seconds from SIGTERM until the exit, the first acknowledgement, and the usual lag."""
    start_seconds = time.monotonic()
    cells = []

    def record_time() -> None:
        cells.append(f"{time.monotonic() - start_seconds:.1f}")

    try:
        async with asyncio.timeout(timeout_seconds):
            await environment.measured_process.restart_program()
            record_time()
            await environment.measured_process.wait_until_listening(environment.ports.receiver)
            sender.latencies_seconds.clear()
            while not sender.latencies_seconds:
                await asyncio.sleep(0.02)
            record_time()
            await environment.wait_for_points(sender.get_due_count(), TIMEOUT_SECONDS)
            while sender.get_lag_seconds() > usual_lag_seconds:
                await asyncio.sleep(0.02)
            record_time()
    except TimeoutError:
        cells.append(f"over {timeout_seconds:g}")
    return ", ".join(cells)


async def measure_live_rate(
    scenario: Scenario, warm_up_seconds: float, duration_seconds: float, restart_timeout_seconds: float
) -> list[str]:
    async with start_environment(scenario) as environment, asyncio.TaskGroup() as tasks:
        process = environment.measured_process
        sender = LiveSender(environment)
        sender_task = tasks.create_task(sender.run())
        await asyncio.sleep(warm_up_seconds)

        sender.latencies_seconds.clear()
        sender.lags_seconds.clear()
        start_seconds = time.time()
        initial_cpu_seconds = process.read_cpu_seconds()
        initial_own_cpu_seconds = time.process_time()
        await asyncio.sleep(duration_seconds)
        core_count = (process.read_cpu_seconds() - initial_cpu_seconds) / duration_seconds
        own_core_count = (time.process_time() - initial_own_cpu_seconds) / duration_seconds
        latencies_seconds = sender.latencies_seconds
        median_lag_seconds = statistics.median(sender.lags_seconds)
        cells = [
            f"{core_count:.2f}",
            f"{core_count / scenario.points_per_second * 1e9:,.0f}",
            f"{process.read_peak_rss_mib():,.0f}",
            f"{statistics.quantiles(latencies_seconds, n=100, method='inclusive')[-1] * 1000:,.0f}",
            f"{max(latencies_seconds) * 1000:,.0f}",
            f"{median_lag_seconds:.0f}, {sender.get_lag_seconds():.0f}",
        ]
        restart_cell = await _measure_restart(
            environment, sender, median_lag_seconds, restart_timeout_seconds
        )
        await environment.wait_for_points(0, 0)
        sender_task.cancel()
        return [
            *cells,
            restart_cell,
            f"{process.read_peak_rss_mib():,.0f}",
            f"{_compute_churn_per_minute(environment.cluster, start_seconds, duration_seconds):.2%}",
            f"{own_core_count:.2f}, {programs.read_peak_rss_mib(os.getpid()):,.0f}",
        ]


async def measure_catch_up(scenario: Scenario, round_count: int, interval_seconds: float) -> float:
    """Return the rate at which a backlog of `round_count` rounds is delivered, relative to the live rate."""
    async with start_environment(scenario) as environment:
        environment.backend.is_down = True
        await environment.send_load(round_count * interval_seconds / 10, scenario.points_per_second * 10)
        await asyncio.sleep(10)
        environment.backend.is_down = False
        await environment.wait_for_points(1, TIMEOUT_SECONDS)
        start_seconds = time.monotonic()
        await environment.wait_for_points(environment.sent_count, TIMEOUT_SECONDS)
        return round_count * interval_seconds / (time.monotonic() - start_seconds)


@click.command()
@click.argument("gpu_counts", nargs=-1, type=click.IntRange(GPUS_PER_NODE))
@click.option("--slurm-only", is_flag=True, help="Run only the slurm processor.")
@click.option("--interval", "interval_seconds", default=15.0, help="Seconds between a node's scrapes.")
@click.option("--warm-up", "warm_up_round_count", default=3, help="Minimum number of unmeasured rounds.")
@click.option(
    "--rounds", "round_count", default=8, help="Number of measured rounds. 4 include a full job list."
)
@click.option(
    "--restart-timeout", "restart_timeout_seconds", default=300.0, help="Seconds to wait for a restart."
)
@click.option("--catch-up", is_flag=True, help="Instead, measure the delivery of 20 rounds after an outage.")
def main(
    gpu_counts: tuple[int, ...],
    slurm_only: bool,
    interval_seconds: float,
    warm_up_round_count: int,
    round_count: int,
    restart_timeout_seconds: float,
    catch_up: bool,
) -> None:
    """Measure a cluster of each size in GPU_COUNTS."""
    titles = (
        "GPUs",
        "Cores",
        "ns a point",
        "Peak MiB",
        "Ack p99, ms",
        "Slowest ack, ms",
        "Median and final lag, s",
        "Restart: exited, accepting, caught up, s",
        "Peak MiB after it",
        "Jobs replaced a minute",
        "Generator's cores and MiB",
    )
    if not catch_up:
        print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for gpu_count in gpu_counts or ((10_000,) if catch_up else (1000, 10_000, 100_000)):
        node_count = gpu_count // GPUS_PER_NODE
        scenario = Scenario(
            nodes=node_count,
            nodes_per_request=25,
            points_per_second=round(node_count * loads.count_points_per_node("dcgm") / interval_seconds),
            processors=() if slurm_only else ALL_PROCESSORS,
            run_seconds=ONE_PERCENT_CHURN_RUN_SECONDS,
        )
        if catch_up:
            speedup = asyncio.run(measure_catch_up(scenario, 20, interval_seconds))
            print(f"{gpu_count:,} GPUs catch up at {speedup:.0f} times the live rate")
        else:
            warm_up_seconds = (warm_up_round_count + gpu_count // GPUS_PER_EXTRA_ROUND) * interval_seconds
            cells = asyncio.run(
                measure_live_rate(
                    scenario, warm_up_seconds, round_count * interval_seconds, restart_timeout_seconds
                )
            )
            print(f"| {gpu_count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
