"""Measures the duration of each command, including startup, with a million stored runs."""

import asyncio
import compileall
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click

REPOSITORY_ROOT = Path(__file__).parents[1]
sys.path.append(str(REPOSITORY_ROOT / "tests"))

from support import fakes  # noqa: E402
from support.large_inputs import fill_history  # noqa: E402
from support.process import (  # noqa: E402
    OtelprocProcess,
    make_slurm_config,
    run_cli,
)


def _measure_command(*arguments: object) -> float:
    start_seconds = time.monotonic()
    result = run_cli(*arguments)
    assert "Error" not in result.stderr, result.stderr
    return time.monotonic() - start_seconds


@click.command()
@click.option("--runs", "run_count", default=1_000_000, help="Number of stored runs.")
@click.option("--days", "day_count", default=365, help="Number of days that the runs span.")
def main(run_count: int, day_count: int) -> None:
    # pip compiles a package when it installs it. A checkout has no bytecode with PYTHONDONTWRITEBYTECODE.
    for package in ("otelproc", "receivers", "exporters"):
        compileall.compile_dir(REPOSITORY_ROOT / package, quiet=1)
    slurm = fakes.FakeSlurm()
    with tempfile.TemporaryDirectory() as directory:
        service = OtelprocProcess(
            Path(directory),
            {"debug": {}},
            make_slurm_config(slurm, cache_duration=5) | {"usage": {}, "health": {}},
        )
        asyncio.run(fill_history(service.state_directory, run_count, day_count))
        start_seconds = time.monotonic()
        service.start()
        database_mib = (service.state_directory / "state.db").stat().st_size / 2**20
        print(f"{run_count:,} runs over {day_count} days take {database_mib:,.0f} MiB\n")
        print("| Command | Seconds |\n|---|---|")
        print(f"| `run`, until it is ready | {time.monotonic() - start_seconds:.2f} |")
        report_commands = [
            f"job {run_count // 2}",
            "jobs",
            "jobs --format csv",
            "usage --since 30d",
            "usage --since 400d",
            "top",
            "gpus",
            "doctor",
            "check",
        ]
        local_commands = {"--help": [], "validate": ["--config", REPOSITORY_ROOT / "config/gateway.yaml"]}
        try:
            for command in (*local_commands, *report_commands):
                options = local_commands.get(command, ["--endpoint", f"127.0.0.1:{service.status_port}"])
                median_seconds = statistics.median(
                    _measure_command(*command.split(), *options) for _ in range(5)
                )
                print(
                    f"| `{command}` | {median_seconds:.2f} |",
                    flush=True,
                )
        finally:
            service.kill_process()


if __name__ == "__main__":
    main()
