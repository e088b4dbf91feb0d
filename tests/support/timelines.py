"""Decode the timelines of a job report, and compute the expected ones from the samples."""

import itertools
import statistics
from typing import NamedTuple

import msgspec
from pytest import approx

MIB = 2**20
QUANTITIES = ("util", "mib", "watts")


class Timelines(NamedTuple):
    """`values` and `scales` are keyed by QUANTITIES, in the units of `make_readings`. A gap is None."""

    start_seconds: float
    step_seconds: float
    values: dict
    scales: dict


def decode_timelines(row):
    timeline = msgspec.structs.asdict(row["timeline"])
    scales = {
        "util": 100,
        "mib": timeline["memory_scale_bytes"] / MIB,
        "watts": timeline["power_scale_watts"],
    }
    values = {}
    for quantity, field in zip(QUANTITIES, ("utilization", "memory", "power"), strict=True):
        percents = timeline[field]
        assert set(percents) <= {*range(101), 255}
        values[quantity] = [
            None if percent == 255 else percent * scales[quantity] / 100 for percent in percents
        ]
    return Timelines(timeline["start_seconds"], timeline["step_seconds"], values, scales)


def assert_matches_samples(timelines, samples, duration_seconds, max_gap_seconds, *, is_exact=False):
    """`samples` has the readings by seconds since the start of the run.

    If `is_exact` is true, a step with samples must be their mean, within the rounding. Otherwise each of its
    two edges may move by one sample.
    """
    step_seconds = timelines.step_seconds
    starts = range(0, duration_seconds, int(step_seconds))
    assert 60 <= len(starts) <= 120
    for quantity in QUANTITIES:
        readings = {time: values[quantity] for time, values in sorted(samples.items()) if quantity in values}
        assert len(timelines.values[quantity]) == (len(starts) if readings else 0)
        intervals = [
            (first, last)
            for first, last in itertools.pairwise([0, *readings, duration_seconds])
            if last - first <= max_gap_seconds
        ]
        rounding = timelines.scales[quantity] * (0.00501 if is_exact else 0.02)
        for start, actual in zip(starts, timelines.values[quantity], strict=False):
            end = start + step_seconds
            own = [value for time, value in readings.items() if start <= time < end]
            edges = [
                time for first, last in intervals if first < end and last > start for time in (first, last)
            ]
            nearby = own + [readings[time] for time in edges if time in readings]
            location = f"{quantity} at {start} s"
            if not nearby:
                assert actual is None, location
                continue
            assert actual is not None, location
            assert min(nearby) - rounding <= actual <= max(nearby) + rounding, location
            if own:
                edge_error = 0 if is_exact else 2 * (max(nearby) - min(nearby)) / len(own)
                assert actual == approx(statistics.fmean(own), abs=rounding + edge_error), location
