"""Reports whether memory use grows during a long run with job churn. See docs/performance.md."""

import asyncio

import click
from bench_environment import start_environment
from scenarios import Scenario


async def run_soak_test(scenario: Scenario, minutes: int, period_seconds: float) -> None:
    async with start_environment(scenario, is_padded=False) as environment:
        for minute in range(1, minutes + 1):
            await environment.send_load(60, scenario.nodes * environment.points_per_node / period_seconds)
            rss_mib = environment.measured_process.process.memory_info().rss / (1 << 20)
            database_paths = (environment.directory / "state").glob("state.db*")
            database_mib = sum(path.stat().st_size for path in database_paths) / (1 << 20)
            sample_count = environment.backend.point_count
            print(
                f"minute {minute}: {rss_mib:.1f} MiB, state.db {database_mib:.1f} MiB, "
                f"{sample_count:,} samples",
                flush=True,
            )
        print(environment.measured_process.log_path.read_text())


@click.command()
@click.argument("processors", nargs=-1)
@click.option("--minutes", default=20)
@click.option("--nodes", default=1000)
@click.option(
    "--period", "period_seconds", default=1.5, help="Seconds between a node's scrapes; 15 is usual."
)
def main(processors: tuple[str, ...], minutes: int, nodes: int, period_seconds: float) -> None:
    """Run the soak test with PROCESSORS after the `slurm` processor."""
    asyncio.run(
        run_soak_test(
            Scenario(nodes=nodes, run_seconds=(30, 300), processors=processors), minutes, period_seconds
        )
    )


if __name__ == "__main__":
    main()
