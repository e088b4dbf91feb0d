"""Job reports whose GPUs have given timelines, for the tests of the job page."""

from msgspec.structs import replace

from otelproc.accounting.finding_history import StoredFinding
from otelproc.accounting.records import TIMELINE_NO_DATA, SummaryStats, UsageRates
from otelproc.reports.findings import build_job_findings_report
from otelproc.reports.timelines import GpuTimeline
from otelproc.slurm.model import JobDetails
from tests.support.run_records import START_SECONDS, build_report, make_record

GIB = 2**30
STEP_SECONDS = 900
GPUS_PER_NODE = 8


def make_timeline_record(utilizations, start_seconds=START_SECONDS, restart=0, **options):
    """Return a run of job 7 with one GPU for each list of percentages in `utilizations`."""
    duration_seconds = STEP_SECONDS * len(utilizations[0])
    node_count = -(-len(utilizations) // GPUS_PER_NODE)
    record = make_record(
        7,
        start_seconds,
        duration_seconds,
        gpu_types=["h100"] * len(utilizations),
        rates=UsageRates(price_per_gpu_hour=2, currency="EUR"),
        num_nodes=str(node_count),
        **options,
    )
    record.run = replace(record.run, restart=restart)
    record.details = replace(
        JobDetails("RUNNING" if record.is_running else "COMPLETED", "0:0"),
        tres=f"cpu={8 * len(utilizations)},mem={64 * node_count}G,gres/gpu={len(utilizations)}",
        time_limit_seconds=4 * duration_seconds,
    )
    for index, (gpu, percents) in enumerate(zip(record.gpus, utilizations, strict=True)):
        readings = [percent / 100 for percent in percents if percent != TIMELINE_NO_DATA]
        gpu.node = f"n{index // GPUS_PER_NODE + 1}"
        gpu.gpu_name = str(index % GPUS_PER_NODE)
        gpu.observed_seconds = STEP_SECONDS * len(readings)
        gpu.busy_seconds = STEP_SECONDS * sum(readings)
        gpu.idle_seconds = STEP_SECONDS * readings.count(0)
        gpu.utilization_timeline = bytes(percents)
        gpu.timeline_step_seconds = STEP_SECONDS
        peak_bytes = 40 * GIB * max(readings, default=0)
        gpu.stats_by_quantity = {
            "memory": SummaryStats(0, peak_bytes, peak_bytes, 1),
            "memory_limit": SummaryStats(80 * GIB, 80 * GIB, 80 * GIB, 1),
        }
    return record


def make_finding(node, gpu, start_offset_seconds, end_offset_seconds=None, level=2, message="XID 79"):
    end_seconds = START_SECONDS + (end_offset_seconds or start_offset_seconds)
    start_seconds = START_SECONDS + start_offset_seconds
    return StoredFinding(
        "lab", node, gpu, "xid", start_seconds, level, message, end_seconds, end_offset_seconds is None
    )


def build_timeline_report(records, findings=()):
    """In the result, 100% utilization goes with 40 GiB of memory and 700 W."""
    stored_records = [record for record in records if not record.is_running]
    running_records = [record for record in records if record.is_running]
    report = build_report("job", stored_records, running_records, job="7", timelines="true")
    for row in report.rows:
        timeline = row["timeline"]
        percents = timeline.utilization
        row["timeline"] = GpuTimeline(
            timeline.start_seconds, timeline.step_seconds, percents, percents, 40 * GIB, percents, 700
        )
    if findings:
        report.appendix["findings"] = build_job_findings_report(findings)
    return report
