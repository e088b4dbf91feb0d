"""Simulate 8-GPU nodes with known device orders, and feed their samples to the real GpuIndexMapper."""

import heapq
import random
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from otelproc.attribution.allocation_index import AllocationIndex
from otelproc.attribution.mapping.inputs import DeviceRows, MappingInputs, MemoryRow
from otelproc.attribution.mapping.mapper import GpuIndexMapper
from otelproc.gpu.device import GpuDevice
from otelproc.pdata.batch import Batch
from otelproc.runtime.tracked_map import InMemoryMap
from otelproc.slurm.model import OPEN_ENDED, JobAttributes, JobRun, SlurmNode
from otelproc.slurm.node_registry import NodeRegistry

GPU_COUNT = 8
DAY_SECONDS = 86400
SCRAPE_INTERVAL_SECONDS = 15
_EPOCH_SECONDS = 1_799_000_000
_SECOND_NS = 10**9
_DEVICES = [GpuDevice("dcgm-exporter", "nvidia", index, f"uuid-{index}") for index in range(GPU_COUNT)]


class SimulatedJob(NamedTuple):
    start_seconds: int
    end_seconds: int
    gres_indices: list[int]


@dataclass
class SimulationResult:
    is_permuted: bool
    has_wrong_inference: bool = False
    detection_seconds: float | None = None
    """Time from the first misattributed sample of a job's memory use to the first contradiction."""
    inference_seconds: float | None = None
    """Time from the start of the simulation to the first inferred order."""
    contradiction_count: int = 0
    contradicted_seconds: float = 0


def _schedule_jobs(rng, total_seconds):
    """Schedule in FIFO order on the lowest free indices, as Slurm does. A fifth of submissions are arrays."""
    median_seconds = rng.choice((300, 1200, 3600))
    load = rng.choice((0.3, 0.7, 1.5))
    free_at_seconds = [0] * GPU_COUNT
    jobs = []
    submit_seconds = 0.0
    start_seconds = 0
    while start_seconds < total_seconds:
        gpu_count = rng.choice((1, 1, 1, 1, 2, 2, 4, 8))
        task_count = rng.randint(2, 8) if gpu_count == 1 and rng.random() < 0.4 else 1
        duration_seconds = median_seconds * rng.lognormvariate(0, 1)
        submit_seconds += rng.expovariate(GPU_COUNT * load / (3.3 * 1.65 * median_seconds))
        for _ in range(task_count):
            start_seconds = max(start_seconds, int(submit_seconds), sorted(free_at_seconds)[gpu_count - 1])
            end_seconds = start_seconds + 5 + int(duration_seconds * rng.uniform(0.97, 1.03))
            free_indices = [index for index in range(GPU_COUNT) if free_at_seconds[index] <= start_seconds]
            job = SimulatedJob(start_seconds, end_seconds, free_indices[:gpu_count])
            jobs.append(job)
            for index in job.gres_indices:
                free_at_seconds[index] = end_seconds + rng.randint(1, 10)
    return jobs


def _generate_job_uses(rng, job, jobs):
    """Yield (GRES index, start_seconds, end_seconds) for each period in which `job` holds GPU memory."""
    is_idle = rng.random() < 0.12
    if is_idle:
        return
    has_slow_start = rng.random() < 0.1
    start_seconds = job.start_seconds + (rng.uniform(120, 900) if has_slow_start else rng.uniform(2, 90))
    is_killed = rng.random() < 0.25
    end_seconds = job.end_seconds + (rng.uniform(0, 30) if is_killed else -rng.uniform(0, 15))
    periods = [(start_seconds, end_seconds)]
    behavior = rng.random()
    if start_seconds >= min(end_seconds, job.end_seconds):
        return
    if behavior < 0.15:  # The job runs several programs in sequence.
        boundaries = sorted(rng.uniform(start_seconds, end_seconds) for _ in range(2 * rng.randint(1, 3)))
        periods = list(zip([start_seconds, *boundaries[1::2]], [*boundaries[::2], end_seconds], strict=True))
    elif behavior < 0.18:  # An orphaned process runs until an administrator kills it.
        periods = [(start_seconds, end_seconds + rng.uniform(60, 7200))]
    elif behavior < 0.21:  # An orphaned process runs until the epilog of a later job kills it.
        later_end_times = sorted(other.end_seconds for other in jobs if other.end_seconds > end_seconds)[:5]
        periods = [(start_seconds, rng.choice(later_end_times or [end_seconds]) + 1)]
    used_indices = job.gres_indices[:1] if rng.random() < 0.15 else job.gres_indices
    for index in used_indices:
        yield from ((index, *period) for period in periods)


def _generate_test_uses(rng, jobs, day_count):
    """Yield active tests on the free GPUs: three a day at random times, and at the start of 2% of jobs."""
    start_times = [rng.uniform(0, day_count * DAY_SECONDS) for _ in range(3 * day_count)]
    start_times += [job.start_seconds + 1 for job in jobs if rng.random() < 0.02]
    for start_seconds in start_times:
        end_seconds = start_seconds + rng.uniform(20, 600)
        running_jobs = [job for job in jobs if job.start_seconds <= start_seconds < job.end_seconds]
        held_indices = {index for job in running_jobs for index in job.gres_indices}
        yield from ((index, start_seconds, end_seconds) for index in set(range(GPU_COUNT)) - held_indices)


def _convert_to_ns(seconds):
    return int((_EPOCH_SECONDS + seconds) * _SECOND_NS)


class _SimulatedSlurm:
    def __init__(self, node, jobs, allocation_index):
        self._node = node
        self._allocation_index = allocation_index
        self._pending_jobs = jobs[::-1]
        self._open_intervals = []

    def advance_time(self, time_seconds):
        """Apply the job starts and ends up to `time_seconds` to the allocation index."""
        while self._pending_jobs and self._pending_jobs[-1].start_seconds <= time_seconds:
            job_id = len(self._pending_jobs)
            job = self._pending_jobs.pop()
            run = JobRun("lab", job_id, _EPOCH_SECONDS + job.start_seconds, 0, JobAttributes())
            gpus = dict.fromkeys(job.gres_indices, 1.0)
            start_ns = _convert_to_ns(job.start_seconds)
            interval = self._allocation_index.add_interval(self._node, run, gpus, start_ns, OPEN_ENDED)
            heapq.heappush(self._open_intervals, (job.end_seconds, interval.id, interval))
        while self._open_intervals and self._open_intervals[0][0] <= time_seconds:
            end_seconds, _, interval = heapq.heappop(self._open_intervals)
            self._allocation_index.end_interval(interval, _convert_to_ns(end_seconds))


class _SimulatedExporter:
    def __init__(self, rng, uses, gpu_by_gres_index):
        self.process_counts = defaultdict(int)
        self._rng = rng
        self._process_events = []
        for gres_index, start_seconds, end_seconds in uses:
            gpu = gpu_by_gres_index[gres_index]
            self._process_events += [(start_seconds, 1, gpu), (end_seconds, -1, gpu)]
        heapq.heapify(self._process_events)
        self._refresh_period_seconds = rng.choice((1, 10, 30))
        self._refresh_offset_seconds = rng.random() * self._refresh_period_seconds
        self._last_refresh_seconds = None
        self._values = []

    def scrape_values(self, time_seconds):
        """Return the memory use of each GPU and then its power, as measured at the last refresh."""
        age_seconds = (time_seconds - self._refresh_offset_seconds) % self._refresh_period_seconds
        refresh_seconds = time_seconds - age_seconds
        if refresh_seconds != self._last_refresh_seconds:
            self._last_refresh_seconds = refresh_seconds
            while self._process_events and self._process_events[0][0] <= refresh_seconds:
                _, count_delta, gpu = heapq.heappop(self._process_events)
                self.process_counts[gpu] += count_delta
            self._values = [480 + 9000 * self.process_counts[gpu] for gpu in range(GPU_COUNT)]
            self._values += [70 + self._rng.random()] * GPU_COUNT
        return self._values


def _build_mapping_inputs(node):
    """A scrape has the used memory of each GPU in MiB, followed by the power of each GPU."""
    rows = DeviceRows(
        tuple((gpu, GPU_COUNT + gpu) for gpu in range(GPU_COUNT)),
        tuple(MemoryRow(gpu, gpu, 2**20, GPU_COUNT + gpu) for gpu in range(GPU_COUNT)),
    )
    return MappingInputs(node, _DEVICES, rows)


def _has_misattributed_use(node_allocation, true_indices, process_counts):
    """Return True if the exporter's order attributes a GPU that is in use to the wrong allocation."""
    allocations = node_allocation.gpu_allocations
    return any(
        process_counts[gpu] and gres_index in allocations and allocations.get(gpu) != allocations[gres_index]
        for gpu, (gres_index,) in enumerate(true_indices)
    )


class _SimulatedNode:
    """An even `seed` gives a random permutation as the device order, and an odd one the exporter's order."""

    def __init__(self, seed, day_count, allocation_index):
        self.name = f"n{seed}"
        rng = random.Random(seed)
        is_permuted = seed % 2 == 0
        gpu_by_gres_index = list(range(GPU_COUNT))
        while is_permuted and gpu_by_gres_index == sorted(gpu_by_gres_index):
            rng.shuffle(gpu_by_gres_index)
        self._true_indices = [(gpu_by_gres_index.index(gpu),) for gpu in range(GPU_COUNT)]
        jobs = _schedule_jobs(rng, day_count * DAY_SECONDS)
        uses = [use for job in jobs for use in _generate_job_uses(rng, job, jobs)]
        uses += _generate_test_uses(rng, jobs, day_count)
        self._exporter = _SimulatedExporter(rng, uses, gpu_by_gres_index)
        self._slurm = _SimulatedSlurm(self.name, jobs, allocation_index)
        self._allocation_index = allocation_index
        self._inputs = _build_mapping_inputs(self.name)
        self._version = None
        self._status = "assumed"
        self._first_error_seconds = None
        self.result = SimulationResult(is_permuted)

    def build_samples(self, time_seconds):
        """Advance the jobs to `time_seconds`, and return the scrape for `observe_samples`."""
        self._slurm.advance_time(time_seconds)
        time_ns = _convert_to_ns(time_seconds)
        return (
            self._inputs,
            Batch.from_values(None, time_ns, self._exporter.scrape_values(time_seconds)),
            time_ns,
        )

    def _get_allocation(self, time_seconds):
        return self._allocation_index.get_node_allocation(self.name, _convert_to_ns(time_seconds))

    def update_result(self, mapper, time_seconds):
        if self.result.is_permuted and self._first_error_seconds is None:
            allocation = self._get_allocation(time_seconds)
            if _has_misattributed_use(allocation, self._true_indices, self._exporter.process_counts):
                self._first_error_seconds = time_seconds
        if mapper.get_version(self.name) != self._version:
            self._version = mapper.get_version(self.name)
            self._record_status(mapper, time_seconds)
        if self._status == "contradicted":
            self.result.contradicted_seconds += SCRAPE_INTERVAL_SECONDS

    def _record_status(self, mapper, time_seconds):
        result = self.result
        status = mapper.get_status(self.name)
        if status == "contradicted" and self._status != "contradicted":
            result.contradiction_count += 1
        self._status = status
        if status != "assumed" and result.detection_seconds is None and self._first_error_seconds is not None:
            result.detection_seconds = time_seconds - self._first_error_seconds
        if status == "inferred":
            allocation = self._get_allocation(time_seconds)
            inferred_indices = [
                mapper.attribute_device(self.name, device, allocation).gres_indices for device in _DEVICES
            ]
            result.has_wrong_inference |= inferred_indices != self._true_indices
            result.inference_seconds = result.inference_seconds or time_seconds


def simulate_nodes(seeds, day_count=1):
    """Return the result of one node for each of `seeds`. The mapper observes all nodes at once."""
    allocation_index = AllocationIndex()
    node_registry = NodeRegistry({})
    nodes = [_SimulatedNode(seed, day_count, allocation_index) for seed in seeds]
    for node in nodes:
        node_registry.add_node(SlurmNode(node.name, gres=f"gpu:{GPU_COUNT}", is_described=True))
    mapper = GpuIndexMapper(node_registry, allocation_index, InMemoryMap(), {})
    for time_seconds in range(-4 * SCRAPE_INTERVAL_SECONDS, day_count * DAY_SECONDS, SCRAPE_INTERVAL_SECONDS):
        node_samples = [node.build_samples(time_seconds) for node in nodes]
        allocation_index.changed_intervals.clear()
        allocation_index.advance_watermark(_convert_to_ns(time_seconds))
        mapper.observe_samples(node_samples)
        for node in nodes:
            node.update_result(mapper, time_seconds)
    return [node.result for node in nodes]


def simulate_node(seed, day_count=1):
    return simulate_nodes([seed], day_count)[0]
