"""The metrics that the exporters of the demo's nodes report for the scheduled jobs."""

from collections.abc import Iterable

from otelproc.demo import workload
from otelproc.demo.cluster import GPUS_PER_NODE, SimulatedNode, compute_nvidia_watts
from otelproc.demo.profiles import GpuLoad, JobPosition, compute_noise
from otelproc.demo.schedule import CPUS_PER_GPU, HOST_GIB_PER_GPU, DemoSchedule, ScheduledJob
from otelproc.demo.scrapes import encode_scrape
from otelproc.otlp.metrics_builder import MetricsBuilder, ScrapedSample
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.cgroup_metrics import CPU_SECONDS_METRIC, MEMORY_USED_METRIC

_H100_MIB = 81080
_MI300X_MIB = 196592


def _compute_loads(
    schedule: DemoSchedule, node: SimulatedNode, time_seconds: float, has_fault: bool
) -> list[GpuLoad]:
    loads = [GpuLoad(0, 0)] * GPUS_PER_NODE
    for job in schedule.iter_running_jobs(node, time_seconds):
        elapsed_seconds = time_seconds - job.start_seconds
        progress = elapsed_seconds / (job.end_seconds - job.start_seconds)
        gpu_count = len(job.gpu_indices) * len(job.nodes)
        is_hung = has_fault and workload.FAULT.gpu_index in job.gpu_indices
        for rank, gpu_index in enumerate(job.gpu_indices, job.nodes.index(node) * len(job.gpu_indices)):
            load = job.profile(JobPosition(elapsed_seconds / 60, progress, rank, gpu_count))
            scale = job.utilization * (1 + 0.03 * compute_noise(job.job_id, rank, int(elapsed_seconds)))
            loads[gpu_index] = GpuLoad(0 if is_hung else scale * load.utilization, load.memory)
    return loads


def _read_metric_values(
    schedule: DemoSchedule, node: SimulatedNode, time_seconds: float
) -> dict[str, list[float]]:
    fault = workload.FAULT
    has_fault = node.name == fault.node and time_seconds >= schedule.get_time_seconds(fault.start_hours)
    loads = _compute_loads(schedule, node, time_seconds, has_fault)
    # The power of a real GPU varies even while it is idle. Constant readings mean a frozen exporter.
    noise_watts = 2 * compute_noise(node.index, time_seconds - schedule.start_seconds)
    if node.vendor == "amd":
        return {
            "gpu_gfx_activity": [round(100 * load.utilization) for load in loads],
            "gpu_package_power": [130 + 590 * load.utilization + noise_watts for load in loads],
            "gpu_junction_temperature": [round(40 + 42 * load.utilization) for load in loads],
            "gpu_used_vram": [round(_MI300X_MIB * load.memory) for load in loads],
            "gpu_total_vram": [_MI300X_MIB] * GPUS_PER_NODE,
        }
    return {
        "DCGM_FI_DEV_GPU_UTIL": [round(100 * load.utilization) for load in loads],
        "DCGM_FI_DEV_POWER_USAGE": [compute_nvidia_watts(load.utilization) + noise_watts for load in loads],
        "DCGM_FI_DEV_GPU_TEMP": [round(32 + 40 * load.utilization) for load in loads],
        "DCGM_FI_DEV_FB_USED": [round(_H100_MIB * load.memory) for load in loads],
        "DCGM_FI_DEV_FB_FREE": [_H100_MIB - round(_H100_MIB * load.memory) for load in loads],
        "DCGM_FI_PROF_SM_ACTIVE": [0.85 * load.utilization for load in loads],
        "DCGM_FI_DEV_XID_ERRORS": [
            fault.xid if has_fault and index == fault.gpu_index else 0 for index in range(GPUS_PER_NODE)
        ],
    }


def build_gpu_request(schedule: DemoSchedule, time_seconds: float) -> bytes:
    """Return an OTLP request with one scrape of each node whose exporter is up."""
    outage = workload.OUTAGE
    is_in_outage = (
        schedule.get_time_seconds(outage.start_hours)
        <= time_seconds
        < schedule.get_time_seconds(outage.end_hours)
    )
    return b"".join(
        encode_scrape(node, _read_metric_values(schedule, node, time_seconds), time_seconds)
        for node in schedule.nodes
        if not (is_in_outage and node.name == outage.node)
    )


def build_cgroup_request(jobs: Iterable[ScheduledJob], time_seconds: float) -> bytes:
    """Return an OTLP request with the CPU time and the host memory of those `jobs` that are running."""
    samples = []
    for job in jobs:
        if time_seconds >= job.end_seconds:
            continue
        gpu_count = len(job.gpu_indices)
        used_cpus = CPUS_PER_GPU * gpu_count * (0.6 + 0.3 * compute_noise("cpu", job.name))
        used_gib = HOST_GIB_PER_GPU * gpu_count * (0.5 + 0.35 * compute_noise("memory", job.name))
        for node in job.nodes:
            labels = {"Hostname": node.name, "job_id": str(job.job_id)}
            samples += [
                ScrapedSample(
                    CPU_SECONDS_METRIC, labels, used_cpus * (time_seconds - job.start_seconds), True
                ),
                ScrapedSample(MEMORY_USED_METRIC, labels, round(used_gib * 2**30)),
            ]
    builder = MetricsBuilder({"service.name": "cgroups"})
    return builder.encode_samples(int(time_seconds * NS_PER_SECOND), samples).body
