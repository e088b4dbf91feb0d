"""Measures the cost of inputs near the documented limits, and how it grows with their size.

Each row uses a new otelproc process.
"""

import asyncio
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import click
import psutil
import requests

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support import fakes, large_inputs, otlp
from support.process import OTELPROC_EXECUTABLE, OtelprocProcess, make_remote_write_config, make_slurm_config
from support.scenario import make_readings

ALL_PROCESSORS = {"gpu": {}, "usage": {}, "health": {}}


@contextmanager
def make_service(**options: object) -> Iterator[tuple[OtelprocProcess, fakes.FakeSlurm]]:
    slurm = fakes.FakeSlurm()
    backend = fakes.FakeBackend()
    backend.handle_request = lambda *_: (200, b"")
    with tempfile.TemporaryDirectory() as directory:
        service = OtelprocProcess(
            Path(directory),
            make_remote_write_config(backend),
            make_slurm_config(slurm, cache_duration=2) | ALL_PROCESSORS,
            **options,
        )
        try:
            yield service, slurm
        finally:
            service.kill_process()


def read_cpu_seconds(service: OtelprocProcess) -> float:
    return sum(psutil.Process(service.process.pid).cpu_times()[:2])


@contextmanager
def measure_cost(service: OtelprocProcess, title: str) -> Iterator[None]:
    """Print a table row for the block. The highest /healthz latency is the longest ingest stall."""
    latencies_seconds = []
    is_done = threading.Event()

    def poll_health() -> None:
        with requests.Session() as session:
            while not is_done.wait(0.02):
                latencies_seconds.append(
                    session.get(f"{service.status_url}/healthz", timeout=300).elapsed.total_seconds()
                )

    initial_cpu_seconds = read_cpu_seconds(service)
    initial_peak_mib = service.read_peak_rss_mib()
    thread = threading.Thread(target=poll_health)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
    cpu_seconds = read_cpu_seconds(service) - initial_cpu_seconds
    peak_mib = service.read_peak_rss_mib() - initial_peak_mib
    print(
        f"| {title} | {cpu_seconds:.2f} | {max(latencies_seconds, default=0):.2f} | {peak_mib:.0f} |",
        flush=True,
    )


def wait_until_drained(service: OtelprocProcess) -> None:
    time.sleep(1)
    while service.fetch_metric("queued_points"):
        time.sleep(1)


def measure_request(title: str, build_request: Callable[[int], bytes], count: int) -> None:
    with make_service() as (service, _):
        body = build_request(count)
        with measure_cost(service.start(), f"A request of {count:,} {title}"):
            service.send(body)
            wait_until_drained(service)


def measure_scrape(size_mib: float) -> None:
    text = large_inputs.build_scrape(int(size_mib * 2**20))
    is_released = threading.Event()
    exporter = fakes.FakeExporter(lambda: is_released.wait() and text)
    job = {"job_name": "large", "scrape_interval": "1h", "static_configs": [{"targets": [exporter.target]}]}
    with (
        make_service(receivers={"prometheus": {"config": {"scrape_configs": [job]}}}) as (service, _),
        measure_cost(service.start(), f"A scrape of {size_mib} MiB"),
    ):
        is_released.set()
        time.sleep(1)
        while not service.fetch_metric("accepted_points_total"):
            time.sleep(1)
        wait_until_drained(service)


def measure_job(node_count: int) -> None:
    nodes = [f"n{number}" for number in range(1, node_count + 1)]

    def build_node_request(node: str, time_seconds: float) -> bytes:
        metrics = [
            metric
            for gpu in range(8)
            for metric in make_readings(time_seconds, gpu, node, util=50, watts=300)
        ]
        return otlp.encode_request(metrics)

    def send_scrapes() -> None:
        now_seconds = time.time()
        for first_index in range(0, node_count, 100):
            service.send(
                b"".join(
                    build_node_request(node, now_seconds) for node in nodes[first_index : first_index + 100]
                )
            )
        wait_until_drained(service)

    with make_service() as (service, slurm):
        slurm.nodes = [fakes.make_node(node) for node in nodes]
        with measure_cost(service.start(), f"A job of {node_count:,} nodes: its start, a scrape and its end"):
            record = fakes.make_job(101, time.time(), f"n[1-{node_count}]", ["gpu:8(IDX:0-7)"] * node_count)
            slurm.jobs = [record]
            send_scrapes()
            slurm.jobs = [fakes.make_ended_job(record, time.time())]
            send_scrapes()
        service.stop()
        print(
            f"| A restart after that job | {read_cpu_seconds(service.start()):.2f} | | "
            f"{service.read_peak_rss_mib():.0f} in all |",
            flush=True,
        )


def measure_reports(run_count: int) -> None:
    with make_service() as (service, _):
        asyncio.run(large_inputs.fill_history(service.state_directory, run_count, 30))
        service.start().wait_until((service.state_directory / "history-backup.db").exists, 300)
        with measure_cost(service, f"`jobs --format csv` over {run_count:,} runs"):
            arguments = [
                "jobs",
                "--since",
                "31d",
                "--format",
                "csv",
                "--endpoint",
                f"127.0.0.1:{service.status_port}",
            ]
            subprocess.run([OTELPROC_EXECUTABLE, *arguments], stdout=subprocess.DEVNULL, check=True)


def measure_hostlists() -> None:
    with (
        make_service() as (service, _),
        measure_cost(service.start(), "50 reports at once with `--nodes gpu[1-200000]`"),
        ThreadPoolExecutor(50) as pool,
    ):
        url = f"{service.status_url}/api/v1/jobs?nodes=gpu[1-200000]"
        assert all(pool.map(lambda _: requests.get(url, timeout=300).ok, range(50)))


CASES = {
    "times": lambda scale: measure_request(
        "timestamps of one GPU", large_inputs.build_distinct_times, 10_000 * scale
    ),
    "series": lambda scale: measure_request("new series", large_inputs.build_distinct_series, 20_000 * scale),
    "resources": lambda scale: measure_request(
        "new hosts", large_inputs.build_distinct_resources, 2_000 * scale
    ),
    "scrape": lambda scale: measure_scrape(1.6 * scale),
    "job": lambda scale: measure_job(100 * scale),
    "reports": lambda scale: measure_reports(50_000 * scale),
    "hostlists": lambda scale: scale == 1 and measure_hostlists(),
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
def main(names: tuple[str, ...]) -> None:
    print("| Input | CPU seconds | Longest stall, seconds | Added peak memory, MiB |\n|---|---|---|---|")
    for name in names or CASES:
        for scale in (1, 10):
            CASES[name](scale)


if __name__ == "__main__":
    main()
