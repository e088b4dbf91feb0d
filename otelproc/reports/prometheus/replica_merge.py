"""Merge the counters that several otelproc replicas wrote for one GPU of one run.

A replica counts only the time for which it received the node's samples, and repeats its last totals while it
receives none. Replicas with the same labels write to one series, in which their samples alternate. A sum of
the replicas would count twice the time that both measured, so their increases are merged as time intervals.
Every `totals` is in the order of MEASURED_TOTAL_NAMES.
"""

import math
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from otelproc.accounting.records import MEASURED_TOTAL_NAMES

type Totals = tuple[float, ...]
type CounterSample = tuple[float, Totals]
"""A timestamp in seconds, and the cumulative totals."""

_UTILIZATION_TOTALS = slice(0, 3)
_ENERGY_TOTALS = slice(3, 5)
"""Each group of totals starts with the GPU-seconds that it covers."""
_ZERO_TOTALS = (0.0,) * len(MEASURED_TOTAL_NAMES)
_MAX_INTERPOLATED_SECONDS = 720
"""The longest gap that a replica adds to its totals later, and the time for which that gap waits."""
_TOLERANCE_SECONDS = 1e-3
_MAX_REPLICAS_PER_SERIES = 16


class _Increase(NamedTuple):
    start_seconds: float
    end_seconds: float
    totals: Totals

    def clip(self, start_seconds: float, end_seconds: float) -> _Increase:
        fraction = (end_seconds - start_seconds) / (self.end_seconds - self.start_seconds)
        return _Increase(start_seconds, end_seconds, tuple(total * fraction for total in self.totals))


@dataclass(slots=True)
class _Replica:
    samples: list[CounterSample] = field(default_factory=list)
    """The samples whose totals differ from those before them. The first has totals of 0."""

    def compute_mismatch(self, sample: CounterSample, share: float) -> float:
        """Return how unlikely it is, in seconds, that this replica wrote `sample` next."""
        last_seconds, last_totals = self.samples[-1]
        time_seconds, totals = sample
        if totals == last_totals:
            return -2
        observed, busy, idle, metered, joules = increases = list(
            map(operator.sub, totals, last_totals, strict=True)
        )
        if min(increases) < 0 or max(busy, idle) > observed + _TOLERANCE_SECONDS or (joules and not metered):
            return math.inf
        elapsed_seconds = time_seconds - last_seconds
        if max(observed, metered) / share > elapsed_seconds + _MAX_INTERPOLATED_SECONDS:
            return math.inf
        # When the node returns to a replica, an energy counter fills the gap before any utilization does.
        if not observed and last_totals[0]:
            return -1
        return abs((observed or metered) / share - elapsed_seconds)

    def iter_increases(self, group: slice, share: float) -> Iterator[_Increase]:
        """Yield disjoint intervals, the latest first. Each ends as late as its sample allows."""
        end_seconds = math.inf
        for index in range(len(self.samples) - 1, 0, -1):
            time_seconds, totals = self.samples[index]
            increases = tuple(
                map(operator.sub, totals[group], self.samples[index - 1][1][group], strict=True)
            )
            end_seconds = min(end_seconds, time_seconds)
            start_seconds = end_seconds - increases[0] / share
            if start_seconds < end_seconds:
                yield _Increase(start_seconds, end_seconds, increases)
                end_seconds = start_seconds


def _separate_replicas(
    samples: Iterable[CounterSample], start_seconds: float, share: float
) -> list[_Replica]:
    """Assign each of the `samples` of one label set to the replica whose totals it continues."""
    replicas: list[_Replica] = []
    for sample in samples:
        totals = sample[1]
        mismatches = [replica.compute_mismatch(sample, share) for replica in replicas]
        if (mismatch := min(mismatches, default=math.inf)) < math.inf:
            replica = replicas[mismatches.index(mismatch)]
        elif len(replicas) < _MAX_REPLICAS_PER_SERIES:
            replica = _Replica([(start_seconds, _ZERO_TOTALS)])
            replicas.append(replica)
        else:
            continue
        if totals != replica.samples[-1][1]:
            replica.samples.append(sample)
    return replicas


def _iter_uncovered_parts(increase: _Increase, covered: Sequence[_Increase]) -> Iterator[_Increase]:
    """`covered` must be disjoint and sorted."""
    start_seconds = increase.start_seconds
    index = bisect_right(covered, start_seconds, key=operator.attrgetter("end_seconds"))
    while index < len(covered) and covered[index].start_seconds < increase.end_seconds:
        if covered[index].start_seconds - start_seconds > _TOLERANCE_SECONDS:
            yield increase.clip(start_seconds, covered[index].start_seconds)
        start_seconds = covered[index].end_seconds
        index += 1
    if increase.end_seconds - start_seconds > _TOLERANCE_SECONDS:
        yield increase.clip(start_seconds, increase.end_seconds)


def _merge_increases(
    replicas: Iterable[_Replica], group: slice, allocated_seconds: float, share: float
) -> list[_Increase]:
    """Use all of the replica that covers the most time, and from each further one the time that it adds."""
    merged: list[_Increase] = []
    remaining_seconds = math.inf
    for replica in sorted(replicas, key=lambda replica: -replica.samples[-1][1][group.start]):
        parts = []
        for increase in replica.iter_increases(group, share):
            for part in _iter_uncovered_parts(increase, merged) if merged else [increase]:
                if part.totals[0] > remaining_seconds:
                    part = part.clip(part.end_seconds - remaining_seconds / share, part.end_seconds)
                if part.start_seconds < part.end_seconds:
                    parts.append(part)
                    remaining_seconds = max(0, remaining_seconds - part.totals[0])
        merged = sorted(merged + parts)
        remaining_seconds = max(0, allocated_seconds - sum(increase.totals[0] for increase in merged))
    return merged


def _sum_increases(
    increases: Sequence[_Increase], width: int, times_seconds: Iterable[float]
) -> list[Totals]:
    """Return the cumulative totals at each of `times_seconds`."""
    end_times_seconds = [increase.end_seconds for increase in increases]
    columns = [
        list(accumulate((increase.totals[column] for increase in increases), initial=0.0))
        for column in range(width)
    ]
    results = []
    for time_seconds in times_seconds:
        index = bisect_left(end_times_seconds, time_seconds)
        totals = tuple(column[index] for column in columns)
        if index < len(increases) and (start_seconds := increases[index].start_seconds) < time_seconds:
            totals = tuple(
                map(
                    operator.add,
                    totals,
                    increases[index].clip(start_seconds, time_seconds).totals,
                    strict=True,
                )
            )
        results.append(totals)
    return results


def merge_replica_totals(
    samples_by_label_set: Iterable[Iterable[CounterSample]],
    allocation_interval: tuple[float, float, float],
    times_seconds: Sequence[float],
) -> dict[float, Totals]:
    """Return the GPU's cumulative totals at each of `times_seconds`. Samples must be in order of time.

    `allocation_interval` is the start, the end and the run's share of the GPU, which must be positive.
    """
    start_seconds, end_seconds, share = allocation_interval
    replicas = [
        replica
        for samples in samples_by_label_set
        for replica in _separate_replicas(samples, start_seconds, share)
    ]
    allocated_seconds = (end_seconds - start_seconds) * share
    utilization_totals, energy_totals = (
        _sum_increases(
            _merge_increases(replicas, group, allocated_seconds, share),
            group.stop - group.start,
            times_seconds,
        )
        for group in (_UTILIZATION_TOTALS, _ENERGY_TOTALS)
    )
    return dict(
        zip(times_seconds, map(operator.add, utilization_totals, energy_totals, strict=True), strict=True)
    )
