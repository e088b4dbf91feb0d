"""Measures the time to detect a wrong device order and infer the right one. See docs/attribution.md."""

import math
import multiprocessing
import sys
from functools import partial
from itertools import batched, chain
from pathlib import Path

import click

from otelproc.runtime import logs

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.order_simulation import DAY_SECONDS, simulate_nodes

NODES_PER_SIMULATION = 50


def format_percentiles(durations: list[float | None], unit_seconds: int, unit: str) -> str:
    """Format p50 and p90 of `durations`. None means that the event never occurred in that simulation."""
    sorted_durations = sorted(
        math.inf if duration is None else duration / unit_seconds for duration in durations
    )
    percentiles = ", ".join(
        f"p{rank} {sorted_durations[len(sorted_durations) * rank // 100]:.1f} {unit}" for rank in (50, 90)
    )
    return f"{percentiles}; in {len(durations) - durations.count(None)} of {len(durations)}"


@click.command()
@click.option("--days", default=1000, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
def main(days: int, first_seed: int) -> None:
    with multiprocessing.Pool(initializer=logs.configure_logging, initargs=("error", "console")) as pool:

        def simulate_seeds(seeds: range, day_count: int) -> list:
            chunks = batched(seeds, NODES_PER_SIMULATION, strict=False)
            return list(chain.from_iterable(pool.map(partial(simulate_nodes, day_count=day_count), chunks)))

        results = simulate_seeds(range(first_seed, first_seed + days), 1)
        week_results = simulate_seeds(range(first_seed, first_seed + days // 5, 2), 7)
    permuted_days = [result for result in results if result.is_permuted]
    unpermuted_days = [result for result in results if not result.is_permuted]
    wrong_count = sum(result.has_wrong_inference for result in (*results, *week_results))
    false_count = sum(result.contradiction_count for result in unpermuted_days)
    unknown_ratio = (
        sum(result.contradicted_seconds for result in unpermuted_days) / DAY_SECONDS / len(unpermuted_days)
    )
    print(f"Wrong inferences: {wrong_count} in {days} days and {len(week_results)} weeks")
    print("Detection:", format_percentiles([day.detection_seconds for day in permuted_days], 60, "min"))
    print("Inference:", format_percentiles([day.inference_seconds for day in permuted_days], 3600, "h"))
    print(
        "Inference, in a week:",
        format_percentiles([week.inference_seconds for week in week_results], 3600, "h"),
    )
    print(
        f"False contradictions: {false_count} in {len(unpermuted_days)} days, {unknown_ratio:.2%} of the time"
    )
    sys.exit(wrong_count > 0)


if __name__ == "__main__":
    main()
