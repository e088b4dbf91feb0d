"""The timelines of a run's GPU, in the form in which the job report carries them."""

import math

import msgspec

from otelproc.accounting.records import GpuRecord, RunRecord


class GpuTimeline(msgspec.Struct):
    """Each byte is the mean of one step, in percent of the quantity's scale, or TIMELINE_NO_DATA."""

    start_seconds: float
    step_seconds: float
    utilization: bytes = b""
    memory: bytes = b""
    memory_scale_bytes: float = 0
    power: bytes = b""
    power_scale_watts: float = 0


def build_gpu_timeline(record: RunRecord, gpu: GpuRecord) -> GpuTimeline:
    """A timeline is empty if its quantity has no readings. The others have the same length."""
    step_seconds = gpu.compute_timeline_step_seconds(record.run.start)
    # slurmdbd may have corrected the end of the run to an earlier time.
    duration_seconds = record.end_seconds - record.run.start
    length = None if record.is_running else max(1, math.ceil(duration_seconds / step_seconds))
    return GpuTimeline(
        record.run.start,
        step_seconds,
        gpu.utilization_timeline[:length],
        gpu.memory_timeline[:length],
        gpu.memory_scale_bytes,
        gpu.power_timeline[:length],
        gpu.power_scale_watts,
    )
