"""Load profiles: how the GPUs of each kind of simulated job behave over time."""

import math
import zlib
from collections.abc import Callable
from typing import NamedTuple


class GpuLoad(NamedTuple):
    """Both values are fractions from 0 to 1."""

    utilization: float
    memory: float


class JobPosition(NamedTuple):
    elapsed_minutes: float
    progress: float
    """The elapsed fraction of the run time."""
    rank: int
    """The index of the GPU among all GPUs of the job."""
    gpu_count: int


type LoadProfile = Callable[[JobPosition], GpuLoad]


def compute_noise(*keys: object) -> float:
    """Return a pseudorandom number from -1 to 1 that depends only on `keys`."""
    # The sine decorrelates the checksums of similar keys.
    return math.sin(zlib.crc32(repr(keys).encode()))


def simulate_training(position: JobPosition) -> GpuLoad:
    """Load the data set, then train, with a periodic evaluation and checkpoint."""
    if position.elapsed_minutes < 12:
        return GpuLoad(0.1, 0.25)
    if position.elapsed_minutes % 110 > 98:
        return GpuLoad(0.45, 0.9)
    return GpuLoad(1, 0.82)


def simulate_straggler(position: JobPosition) -> GpuLoad:
    load = simulate_training(position)
    if position.rank == position.gpu_count - 1:
        return GpuLoad(0.55 * load.utilization, 0.6 * load.memory)
    return load


def simulate_solver(position: JobPosition) -> GpuLoad:
    return GpuLoad(0.93 + 0.07 * math.cos(position.elapsed_minutes / 25), 0.3 + 0.2 * position.progress)


def simulate_slow_input(position: JobPosition) -> GpuLoad:
    return GpuLoad(0.24 + 0.1 * math.sin(position.elapsed_minutes / 14), 0.35)


def simulate_inference(position: JobPosition) -> GpuLoad:
    return GpuLoad(0.6 + 0.3 * math.sin(position.elapsed_minutes / 50 + position.rank / 4), 0.92)


def simulate_notebook(position: JobPosition) -> GpuLoad:
    is_active = math.sin(position.elapsed_minutes / 11) + math.sin(position.elapsed_minutes / 29) > 0.7
    return GpuLoad(0.7 * is_active, 0.15 + 0.1 * math.floor(4 * position.progress))


def simulate_single_process(position: JobPosition) -> GpuLoad:
    """Use only the first of the allocated GPUs."""
    return simulate_training(position) if position.rank == 0 else GpuLoad(0, 0)


def simulate_memory_leak(position: JobPosition) -> GpuLoad:
    return GpuLoad(simulate_training(position).utilization, 0.3 + 0.69 * position.progress)


def simulate_abandoned_session(position: JobPosition) -> GpuLoad:
    return GpuLoad(0.6 * (position.elapsed_minutes < 40), 0.2)
