"""The usage records of a run and of each of its GPUs. Timestamps are seconds since the epoch.

These structures are the stored format of the job history, so fields may only be appended.
"""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from otelproc.slurm.model import JobDetails, JobRun, StepUsage

BUCKET_SECONDS = 1800
"""A run's totals are also kept per half hour, because midnight is a bucket edge in nearly every time zone."""
MEASURED_TOTAL_NAMES = ("observed", "busy", "idle", "metered", "energy")
STATS_QUANTITY_NAMES = ("utilization", "power", "clock", "memory", "sm_activity", "tensor_activity")
TIMELINE_QUANTITY_NAMES = ("utilization", "power", "memory")
IDLE_UTILIZATION_THRESHOLD = 0.01
TIMELINE_NO_DATA = 255
JOULES_PER_KWH = 3.6e6
PRICE_FREE = "free"
PRICE_MISSING = "missing"
UNKNOWN_GRES_INDEX = -1
"""The index of a GPU that only slurmdbd has recorded."""


class UsageTotals(NamedTuple):
    allocated_seconds: float = 0
    """In GPU-seconds, as are the next four fields."""
    observed_seconds: float = 0
    """The allocated time that has utilization readings."""
    busy_seconds: float = 0
    idle_seconds: float = 0
    metered_seconds: float = 0
    """The allocated time that has energy or power readings."""
    energy_joules: float = 0
    co2_kg: float = 0
    cost: float = 0
    estimated_energy_joules: float = 0
    """The portion of `energy_joules` that was estimated as a share of a physical GPU's energy."""
    unpriced_seconds: float = 0
    """The allocated time that has no price, and is therefore missing from `cost`."""
    unmetered_priced_seconds: float = 0
    """The allocated time whose energy has a price but no readings, and is therefore missing from `cost`."""


def sum_totals(totals: Iterable[UsageTotals]) -> UsageTotals:
    return UsageTotals(*map(math.fsum, zip(*totals, strict=True)))


class UsageRates(NamedTuple):
    price_per_gpu_hour: float = 0
    price_per_kwh: float = 0
    co2_grams_per_kwh: float = 0
    pue: float = 1
    currency: str = ""
    price_status: str = ""
    """PRICE_FREE or PRICE_MISSING. If it is empty, the usage is priced unless both prices are 0."""

    @property
    def is_priced(self) -> bool:
        if self.price_status:
            return self.price_status == PRICE_FREE
        return bool(self.price_per_gpu_hour or self.price_per_kwh)

    def to_labels(self) -> list[tuple[str, str]]:
        """Return the fields that differ from their defaults."""
        return [
            (name, str(value))
            for name, value in self._asdict().items()
            if value != self._field_defaults[name]
        ]

    @classmethod
    def from_labels(cls, labels: Mapping[str, str]) -> UsageRates:
        """Raise ValueError if a rate is not a number."""
        values = [labels.get(name, default) for name, default in cls._field_defaults.items()]
        return msgspec.convert(values, cls, strict=False)


class SummaryStats(msgspec.Struct, array_like=True, gc=False):
    minimum: float
    maximum: float
    sum: float
    sample_count: float
    last_sample_time_seconds: float = 0


type UsageSample = tuple[float, float | None, float | None]
"""A timestamp and two values. Both values are None at a boundary, such as the start or end of a run."""


class SampleGap(NamedTuple):
    """An interval that is not yet included in the totals."""

    start_sample: UsageSample
    end_sample: UsageSample
    reorder_deadline_seconds: float
    """The gap waits for late samples until this time, and may then be interpolated. 0 once it has expired."""

    @property
    def duration_seconds(self) -> float:
        return self.end_sample[0] - self.start_sample[0]

    def contains_time(self, time_seconds: float) -> bool:
        if self.start_sample[0] < time_seconds < self.end_sample[0]:
            return True
        return self.start_sample == (time_seconds, None, None)


class GpuRecord(msgspec.Struct, array_like=True, gc=False):
    node: str
    gres_index: int
    """Slurm's index for the GPU on its node."""
    gpu_type: str
    rates: UsageRates
    allocation_intervals: dict[int, tuple[float, float, float]]
    """The start, the end and the run's share of the GPU, by the id of the AllocationInterval."""
    gpu_name: str = ""
    """The exporter's name for the GPU. Empty until it is known."""
    slice_name: str = ""
    observed_seconds: float = 0
    busy_seconds: float = 0
    idle_seconds: float = 0
    metered_seconds: float = 0
    energy_joules: float = 0
    stats_by_quantity: dict[str, SummaryStats] = {}
    utilization_timeline: bytes = b""
    """The utilization in percent, or TIMELINE_NO_DATA, in equal steps from the start of the run."""
    is_estimate: bool = False
    timeline_step_seconds: float = 0
    """0 in format 1, which did not store it."""
    utilization_gaps: list[SampleGap] = []
    energy_gaps: list[SampleGap] = []
    power_timeline: bytes = b""
    """Like `utilization_timeline`, in percent of `power_scale_watts`."""
    power_scale_watts: int = 0
    memory_timeline: bytes = b""
    memory_scale_bytes: int = 0

    def compute_timeline_step_seconds(self, run_start_seconds: int) -> float:
        if self.timeline_step_seconds or not self.utilization_timeline:
            return self.timeline_step_seconds or 1
        return (self.end_seconds - run_start_seconds) / len(self.utilization_timeline) or 1

    def get_timelines(self) -> tuple[bytes, bytes, bytes]:
        """Return the timelines in the order of TIMELINE_QUANTITY_NAMES."""
        return self.utilization_timeline, self.power_timeline, self.memory_timeline

    def set_timelines(self, timelines: Iterable[bytes], scales: Sequence[float]) -> None:
        """The arguments are in the order of TIMELINE_QUANTITY_NAMES. A timeline with no data is omitted."""
        self.utilization_timeline, self.power_timeline, self.memory_timeline = [
            timeline if timeline.count(TIMELINE_NO_DATA) < len(timeline) else b"" for timeline in timelines
        ]
        _, power_scale_watts, memory_scale_bytes = scales
        self.power_scale_watts = int(power_scale_watts) if self.power_timeline else 0
        self.memory_scale_bytes = int(memory_scale_bytes) if self.memory_timeline else 0

    def has_gap_at(self, time_seconds: float) -> bool:
        return any(gap.contains_time(time_seconds) for gap in (*self.utilization_gaps, *self.energy_gaps))

    @property
    def end_seconds(self) -> float:
        return max([end_seconds for _, end_seconds, _ in self.allocation_intervals.values()])

    @property
    def measured_totals(self) -> list[float]:
        return [
            self.observed_seconds,
            self.busy_seconds,
            self.idle_seconds,
            self.metered_seconds,
            self.energy_joules,
        ]

    def get_allocated_seconds(self, since_seconds: float, until_seconds: float) -> float:
        return sum(
            [
                share * max(0, min(end_seconds, until_seconds) - max(start_seconds, since_seconds))
                for start_seconds, end_seconds, share in self.allocation_intervals.values()
            ]
        )

    def compute_totals(self, allocated_seconds: float, measured_totals: Iterable[float]) -> UsageTotals:
        """Apply the rates. `measured_totals` is in the order of MEASURED_TOTAL_NAMES."""
        observed_seconds, busy_seconds, idle_seconds, metered_seconds, energy_joules = measured_totals
        rates = self.rates
        facility_kwh = energy_joules / JOULES_PER_KWH * rates.pue
        # If only energy has a price, usage without readings has an unknown cost, not a cost of 0.
        is_priced = rates.is_priced and bool(
            rates.price_per_gpu_hour or metered_seconds or not rates.price_per_kwh
        )
        cost = facility_kwh * rates.price_per_kwh + allocated_seconds / 3600 * rates.price_per_gpu_hour
        return UsageTotals(
            allocated_seconds,
            observed_seconds,
            busy_seconds,
            idle_seconds,
            metered_seconds,
            energy_joules,
            co2_kg=facility_kwh * rates.co2_grams_per_kwh / 1000,
            cost=cost if is_priced else 0.0,
            estimated_energy_joules=energy_joules if self.is_estimate else 0.0,
            unpriced_seconds=0.0 if is_priced else allocated_seconds,
            unmetered_priced_seconds=max(0.0, allocated_seconds - metered_seconds)
            if rates.price_per_kwh
            else 0.0,
        )


class GpuGroup(NamedTuple):
    """The GPUs of one type in a SacctSegment."""

    gpu_type: str
    gpu_count: int
    share: float
    """The fraction of each GPU. It differs from 1 for shards and MPS."""
    rates: UsageRates


class SacctSegment(NamedTuple):
    """A finished allocation as slurmdbd recorded it. A run has several only if it was resized."""

    start_seconds: int
    end_seconds: int
    nodes: str
    """A hostlist."""
    gpu_groups: tuple[GpuGroup, ...]
    """Empty if slurmdbd does not record the run's GPUs."""
    is_shared: bool
    """True for shards and MPS, whose distribution over the GPUs slurmdbd does not record."""
    is_continuation: bool
    """True if a resize started the segment."""
    is_final: bool
    """False if a resize ended the segment."""
    step_usage: StepUsage | None = None


class NodeHostUsage(msgspec.Struct, array_like=True, gc=False):
    """A run's use of one node's CPUs and memory, from its cgroup."""

    cpu_seconds: float | None = None
    memory_peak_bytes: float | None = None


class RunRecord(msgspec.Struct, array_like=True, gc=False):
    run: JobRun
    gpus: list[GpuRecord] = []
    buckets: dict[int, list[float]] = {}
    """The totals of MEASURED_TOTAL_NAMES in each bucket, by the bucket's end time."""
    end_seconds: float = 0
    """The end of the run or, while it is running, the time up to which the record is complete."""
    is_running: bool = False
    _unused: bool = False
    revision: int = 0
    """The number of times that the record was reopened after it had been stored."""
    details: JobDetails | None = None
    is_end_unknown: bool = False
    """If true, the run ended while Slurm was not polled, and `end_seconds` is its last observation."""
    sacct_segments: tuple[SacctSegment, ...] = ()
    """In ascending order. They do not modify `gpus`; `correction.apply_segments` combines the two."""
    host_usage_by_node: dict[str, NodeHostUsage] = {}

    def add_to_bucket(self, bucket_end_seconds: int, increments: Iterable[float]) -> None:
        totals = self.buckets.get(bucket_end_seconds, [0.0] * len(MEASURED_TOTAL_NAMES))
        self.buckets[bucket_end_seconds] = [
            total + increment for total, increment in zip(totals, increments, strict=True)
        ]

    def _compute_window_fractions(self, since_seconds: float, until_seconds: float) -> list[float]:
        """Return the fraction of each measured total that lies within the time window."""
        window_totals = [0.0] * len(MEASURED_TOTAL_NAMES)
        run_totals = [0.0] * len(MEASURED_TOTAL_NAMES)
        for bucket_end_seconds, bucket_totals in self.buckets.items():
            end_seconds = min(bucket_end_seconds, self.end_seconds)
            start_seconds = min(max(bucket_end_seconds - BUCKET_SECONDS, self.run.start), end_seconds - 0.001)
            overlap_seconds = max(0, min(end_seconds, until_seconds) - max(start_seconds, since_seconds))
            fraction = overlap_seconds / (end_seconds - start_seconds)
            for index, value in enumerate(bucket_totals):
                window_totals[index] += fraction * value
                run_totals[index] += value
        return [
            window_total / run_total if run_total else 0.0
            for window_total, run_total in zip(window_totals, run_totals, strict=True)
        ]

    def iter_gpu_totals(
        self, since_seconds: float = 0, until_seconds: float = math.inf
    ) -> Iterator[tuple[GpuRecord, UsageTotals]]:
        """Yield each GPU with its totals, clipped to the time window."""
        is_clipped = self.run.start < since_seconds or until_seconds < self.end_seconds
        fractions = self._compute_window_fractions(since_seconds, until_seconds) if is_clipped else None
        end_seconds = min(until_seconds, self.end_seconds)
        intervals = None
        for gpu in self.gpus:
            if gpu.allocation_intervals != intervals:  # Most GPUs of a run have the same.
                intervals = gpu.allocation_intervals
                allocated_seconds = gpu.get_allocated_seconds(since_seconds, end_seconds)
            measured_totals = gpu.measured_totals
            if fractions:
                measured_totals = list(map(operator.mul, fractions, measured_totals, strict=True))
            yield gpu, gpu.compute_totals(allocated_seconds, measured_totals)


def get_bucket_end(time_seconds: float) -> int:
    return math.ceil(time_seconds / BUCKET_SECONDS) * BUCKET_SECONDS
