"""Run the real service on the simulated cluster."""

import asyncio
import json
import socket
import tempfile
import time
from collections.abc import Awaitable, Callable

from otelproc import process
from otelproc.demo import history, readings, slurmrestd
from otelproc.demo.schedule import MIN_JOB_AGE_SECONDS, DemoSchedule
from otelproc.otlp.signals import GRPC_METHODS
from otelproc.runtime import logs
from otelproc.service import config


def _find_free_addresses() -> tuple[str, str]:
    """Return two ephemeral ports, because a real Prometheus may scrape a default one and store demo data."""
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return f"127.0.0.1:{first.getsockname()[1]}", f"127.0.0.1:{second.getsockname()[1]}"


async def _send_scrapes(schedule: DemoSchedule, endpoint: str) -> None:
    import grpc

    async with grpc.aio.insecure_channel(endpoint) as channel:
        export: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(GRPC_METHODS["metrics"])
        while True:
            now_seconds = time.time()
            await export(readings.build_gpu_request(schedule, now_seconds))
            await export(readings.build_cgroup_request(schedule.iter_listed_jobs(now_seconds), now_seconds))
            await asyncio.sleep(1)


def _build_config(directory: str, metrics_address: str, status_address: str) -> config.RootConfig:
    document = {
        # Unix sockets in a private directory keep the demo isolated from real senders and from Slurm.
        "receivers": {"otlp": {"protocols": {"grpc": {"endpoint": f"unix:{directory}/otlp"}}}},
        "processors": {
            "slurm": {
                "endpoint": f"unix:{directory}/slurmrestd",
                "cluster": "simulated",
                "cache_duration": "1s",
                "min_job_age": MIN_JOB_AGE_SECONDS,
            },
            "gpu": {},
            "health": {},
            "usage": {"price_per_gpu_hour": 2.5, "co2_grams_per_kwh": 350, "sacct": False},
        },
        "exporters": {"prometheus": {"endpoint": metrics_address}},
        "service": {
            "state_dir": f"{directory}/state",
            # The jobs are fictitious, and a forwarded port can hide the owner of a browser's connection.
            "status": {"endpoint": status_address, "show_all_jobs": True},
            "telemetry": {"logs": {"level": "error"}},
            "pipelines": {
                "metrics": {
                    "receivers": ["otlp"],
                    "processors": ["slurm", "gpu", "usage", "health"],
                    "exporters": ["prometheus"],
                }
            },
        },
    }
    return config.parse_config(json.dumps(document), "the demo's config")


def run_demo(show_reports: Callable[[str, str], Awaitable[None]]) -> bool:
    """Run the service until `show_reports` returns, and return False if the service failed.

    `show_reports` receives the addresses of the Prometheus exporter and of the status server.
    """
    process.exit_on_signal()
    logs.configure_logging("error", "console")
    schedule = DemoSchedule(int(time.time()))
    addresses = _find_free_addresses()
    with tempfile.TemporaryDirectory(prefix="otelproc-demo-") as directory:
        root_config = _build_config(directory, *addresses)
        asyncio.run(history.replay_history(root_config, schedule))

        async def run_simulation() -> None:
            server = slurmrestd.SimulatedSlurmrestd(schedule).build_server(f"unix:{directory}/slurmrestd")
            await server.start()
            sender_task = asyncio.create_task(_send_scrapes(schedule, f"unix:{directory}/otlp"))
            try:
                await show_reports(*addresses)
            finally:
                sender_task.cancel()
                await asyncio.gather(sender_task, return_exceptions=True)
                await server.stop()

        return process.run_service(root_config, run_simulation)
