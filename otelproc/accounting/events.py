"""The log record of a finished run."""

from otelproc.accounting.correction import apply_segments
from otelproc.accounting.records import RunRecord
from otelproc.accounting.summary import (
    build_gpu_usage_row,
    compute_stats_fields,
    compute_usage_fields,
    summarize_run,
)
from otelproc.otlp.events import Event
from otelproc.runtime.units import NS_PER_SECOND


def build_usage_event(record: RunRecord) -> Event:
    record = apply_segments(record)
    summary = summarize_run(record)
    body = {
        "start": summary.start,
        "end": summary.end,
        **compute_usage_fields(summary.totals),
        **compute_stats_fields(record.gpus),
        "gpus": [build_gpu_usage_row(gpu, totals) for gpu, totals in record.iter_gpu_totals()],
    }
    job_attributes = record.run.attributes._asdict()
    attributes = {"slurm_cluster": summary.cluster, **job_attributes, "restart": str(summary.restart)}
    # A correction has its own event name, so that a consumer that sums the records counts no run twice.
    name = "slurm.job.usage.corrected" if record.revision else "slurm.job.usage"
    return Event(name, int(record.end_seconds * NS_PER_SECOND), attributes, body)
