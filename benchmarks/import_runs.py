"""Measures `otelproc import` and `otelproc reprice` with a fake slurmdbd. See docs/performance.md."""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support import fakes
from support.fake_slurmdbd import FakeSlurmdbd, make_sacct_row
from support.process import OTELPROC_EXECUTABLE, OtelprocProcess, make_slurm_config

YEAR_SECONDS = 365 * 86400
NODE_COUNT = 1000


def iter_sacct_rows(run_count: int) -> Iterator[dict]:
    rng = random.Random(1)
    first_end_seconds = int(time.time()) - YEAR_SECONDS + 3600
    for index in range(run_count):
        end_seconds = first_end_seconds + index * (YEAR_SECONDS - 7200) // run_count
        user_index = rng.randrange(500)
        yield make_sacct_row(
            index + 2,
            end_seconds - rng.choice((60, 600, 3600, 14400)),
            end_seconds,
            User=f"user{user_index}",
            Account=f"account{user_index % 40}",
            NodeList=f"gpu{index % NODE_COUNT:04}",
            AllocTRES=f"cpu=8,gres/gpu={rng.choice((1, 1, 2, 4))},mem=64G,node=1",
        )


def measure_command(service: OtelprocProcess, *arguments: str) -> None:
    start_seconds = time.monotonic()
    command = [OTELPROC_EXECUTABLE, *arguments, "--endpoint", f"127.0.0.1:{service.status_port}"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, **service.popen_options)
    _, wait_status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(wait_status)
    assert process.returncode == 0, service.read_log()
    cells = (time.monotonic() - start_seconds, usage.ru_maxrss / 1024, service.read_peak_rss_mib())
    print("| `{}` | {:.1f} | {:.0f} | {:.0f} |".format(" ".join(arguments), *cells), flush=True)


@click.command()
@click.option("--runs", "run_count", default=1_000_000, help="Number of runs in slurmdbd.")
def main(run_count: int) -> None:
    slurm = fakes.FakeSlurm()
    slurm.jobs = [fakes.make_job(1, time.time(), "gpu0000")]
    slurm.nodes = [fakes.make_node(f"gpu{index:04}", "gpu:h100:8") for index in range(NODE_COUNT)]
    with tempfile.TemporaryDirectory() as directory:
        slurmdbd = FakeSlurmdbd(Path(directory))
        slurmdbd.add_rows(iter_sacct_rows(run_count))
        processors = make_slurm_config(slurm, cache_duration=5) | {"usage": {"price_per_gpu_hour": 2}}
        service = OtelprocProcess(Path(directory), {"debug": {}}, processors, env=slurmdbd.environment)
        try:
            service.start().wait_until(lambda: service.fetch_metric("slurm_polls_total", result="ok"))
            print("| Command | Seconds | Command's peak MiB | Service's peak MiB |\n|---|---|---|---|")
            measure_command(service, "import", "--since", "365d")
            report = service.fetch_report("usage", "--since", "400d")
            assert sum(row["runs"] for row in report["rows"]) == run_count + 1
            for command in (f"job {run_count // 2}", "jobs", "usage --since 30d", "usage --since 400d"):
                measure_command(service, *command.split())
            service.config["processors"]["usage"]["price_per_gpu_hour"] = 3
            service.stop()
            service.start().wait_until(lambda: service.fetch_metric("slurm_polls_total", result="ok"))
            measure_command(service, "reprice", "--since", "30d")
        finally:
            service.kill_process()


if __name__ == "__main__":
    main()
