"""Measures how long a reload refuses requests under a cluster's live load. See docs/performance.md."""

import asyncio
import json
import signal
import time

import click
import grpc
import loads
from bench_environment import BenchmarkEnvironment, DeliveryError, start_environment
from scale import TIMEOUT_SECONDS, LiveSender
from scenarios import Scenario
from slurm_server import ONE_PERCENT_CHURN_RUN_SECONDS

from otelproc.demo.cluster import GPUS_PER_NODE

PROBE_INTERVAL_SECONDS = 0.02


async def _is_accepting(environment: BenchmarkEnvironment) -> bool:
    try:
        await environment.send_body(b"")
    except grpc.aio.AioRpcError:
        return False
    return True


async def _measure_reload(
    environment: BenchmarkEnvironment, config_text: str, final_message: str
) -> tuple[float, float]:
    """Return the seconds from SIGHUP until `final_message` is logged, and those with refused requests."""
    measured_process = environment.measured_process
    (environment.directory / "config.yaml").write_text(config_text)
    log_offset = len(measured_process.log_path.read_text())
    start_seconds = last_probe_seconds = time.monotonic()
    measured_process.process.send_signal(signal.SIGHUP)
    refused_seconds = 0.0
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while True:
            await asyncio.sleep(PROBE_INTERVAL_SECONDS)
            is_finished = final_message in measured_process.log_path.read_text()[log_offset:]
            is_accepting = await _is_accepting(environment)
            now_seconds = time.monotonic()
            if not is_accepting:
                refused_seconds += now_seconds - last_probe_seconds
            elif is_finished:
                return now_seconds - start_seconds, refused_seconds
            last_probe_seconds = now_seconds


async def measure_reloads(scenario: Scenario, settle_seconds: float) -> None:
    async with start_environment(scenario) as environment, asyncio.TaskGroup() as tasks:
        sender = LiveSender(environment)
        sender_task = tasks.create_task(sender.run())
        config = json.loads((environment.directory / "config.yaml").read_text())

        async def print_row(title: str, config_text: str, final_message: str) -> None:
            total_seconds, refused_seconds = await _measure_reload(environment, config_text, final_message)
            print(f"| {title} | {total_seconds:.1f} | {refused_seconds:.1f} |", flush=True)

        print("| Config | SIGHUP to finished, s | Requests refused, s |\n|---|---|---|")
        await asyncio.sleep(settle_seconds)
        await print_row("Unchanged", json.dumps(config), "the config is unchanged")
        await print_row("Invalid", "{", "cannot reload the config")
        config["processors"]["usage"] = {"price_per_gpu_hour": 2}
        await print_row("A changed price", json.dumps(config), "reloaded the config")
        await asyncio.sleep(settle_seconds)
        pipelines = config["service"]["pipelines"]
        pipelines["metrics/renamed"] = pipelines.pop("metrics")
        await print_row("A renamed pipeline", json.dumps(config), "reloaded the config")

        # Cancelling the sender earlier would abandon a request whose points are already in `sent_count`.
        points_per_request = scenario.nodes_per_request * environment.points_per_node
        while len(sender.latencies_seconds) * points_per_request < environment.sent_count:
            await asyncio.sleep(PROBE_INTERVAL_SECONDS)
        sender_task.cancel()
        await environment.wait_for_points(environment.sent_count, TIMEOUT_SECONDS)
        await environment.measured_process.restart_program()  # The drain sends any duplicate.
        if duplicate_count := environment.backend.point_count - environment.sent_count:
            raise DeliveryError(f"{duplicate_count:,} of {environment.sent_count:,} points arrived twice")
        print(f"Each of {environment.sent_count:,} points arrived once.")


@click.command()
@click.argument("gpu_count", default=10_000, type=click.IntRange(GPUS_PER_NODE))
@click.option("--interval", "interval_seconds", default=15.0, help="Seconds between a node's scrapes.")
@click.option("--rounds", "round_count", default=3, help="Number of rounds before each changed config.")
def main(gpu_count: int, interval_seconds: float, round_count: int) -> None:
    """Reload a gateway for GPU_COUNT GPUs, and verify that the backend receives each point once."""
    nodes_per_request = min(25, gpu_count // GPUS_PER_NODE)
    node_count = gpu_count // GPUS_PER_NODE // nodes_per_request * nodes_per_request  # All requests are full.
    scenario = Scenario(
        nodes=node_count,
        nodes_per_request=nodes_per_request,
        points_per_second=round(node_count * loads.count_points_per_node("dcgm") / interval_seconds),
        run_seconds=ONE_PERCENT_CHURN_RUN_SECONDS,
    )
    asyncio.run(measure_reloads(scenario, round_count * interval_seconds))


if __name__ == "__main__":
    main()
