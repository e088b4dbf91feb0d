"""Matches a record of slurmdbd to a run of the job history, and adds it to that run."""

import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from otelproc.accounting.imported_run import ImportedRun
from otelproc.accounting.records import GpuGroup, RunRecord, SacctSegment, UsageRates
from otelproc.slurm.clients.sacct_runs import SacctRun
from otelproc.slurm.gres import NodeGres
from otelproc.slurm.model import JobRun
from otelproc.slurm.tres import count_gpus_by_type, count_shared_units

_MAX_REQUEUE_DELAY_SECONDS = 900
"""A requeue sets the submit time when the epilog has finished."""
_START_TOLERANCE_SECONDS = 2
_BILLING_ATTRIBUTES = ("username", "account", "partition", "qos")

type RateFinder = Callable[[str, str], UsageRates]
"""Takes a node and a GPU type."""


def get_segment_start(run: SacctRun) -> int:
    """After a resize, sacct reports the time of the resize as the submit time, and may keep the old start."""
    return min(max(run.start_seconds, run.submit_seconds), run.end_seconds)


def _get_end_seconds(record: RunRecord) -> float:
    """Return the latest known end, which is infinite while no GPU of an open run has been closed."""
    segment_end_seconds = record.sacct_segments[-1].end_seconds if record.sacct_segments else 0
    return max(segment_end_seconds, record.end_seconds) or math.inf


def find_matching_record(run: SacctRun, records: Sequence[RunRecord]) -> RunRecord | None:
    """`records` are those with the job id of `run`. Slurm reuses an id for a requeue, and when ids wrap."""
    start_seconds = get_segment_start(run)
    for record in records:
        for segment in record.sacct_segments:
            is_same = segment.start_seconds == start_seconds and segment.nodes
            if is_same or (segment.end_seconds == start_seconds and not segment.is_final):
                return record

    def measure_overlap(record: RunRecord) -> float:
        return min(_get_end_seconds(record), run.end_seconds) - max(record.run.start, start_seconds)

    candidates = [
        record
        for record in records
        if record.run.start == run.start_seconds
        or (measure_overlap(record) > 0 and not record.sacct_segments)
    ]
    return max(candidates, key=measure_overlap, default=None)


def is_superseded(record: RunRecord, run: SacctRun) -> bool:
    """Return whether `record`, which does not match `run`, is a part of it that slurmdbd does not count.

    Slurm resets the start of a job when its nodes have booted, which polls cannot distinguish from a new run.
    """
    is_within_run = run.submit_seconds <= record.run.start and _get_end_seconds(record) < run.end_seconds
    return is_within_run and not record.sacct_segments


def create_record(cluster: str, run: SacctRun, other_records: Sequence[RunRecord]) -> RunRecord:
    """Return an empty record for `run`. Its restart count follows from the job's previous run, if any."""
    restart_counts = [
        record.run.restart + 1
        for record in other_records
        if record.run.start < run.start_seconds
        and _get_end_seconds(record) >= run.submit_seconds - _MAX_REQUEUE_DELAY_SECONDS
    ]
    job_id = int(run.attributes.job_id)
    return RunRecord(
        JobRun(cluster, job_id, run.start_seconds, max(restart_counts, default=0), run.attributes)
    )


def _compute_units_per_gpu(name: str, node: NodeGres) -> float:
    unit_count = node.shard_count if name == "shard" else node.mps_count
    shared_gpu_count = sum(gpu_type in node.shared_types for gpu_type in node.gpu_types) or len(
        node.gpu_types
    )
    return unit_count / max(1, shared_gpu_count)


def build_gpu_groups(tres: str, nodes: Sequence[NodeGres]) -> list[GpuGroup]:
    """Return the GPUs of `tres`, without rates. Shards of an unknown size are omitted.

    A GPU without a type in `tres` gets one only if its `nodes` leave a single possibility.
    """
    node_types = {gpu_type for node in nodes for gpu_type in node.gpu_types or ("",)}
    counts_by_type = count_gpus_by_type(tres)
    if counts_by_type:
        # slurmdbd stores names in lower case.
        spellings = {gpu_type.casefold(): gpu_type for gpu_type in node_types}
        other_types = [gpu_type for name, gpu_type in spellings.items() if name not in counts_by_type]
        spellings[""] = other_types[0] if len(other_types) == 1 else ""
        return [
            GpuGroup(spellings.get(name.casefold(), name), count, 1.0, UsageRates())
            for name, count in counts_by_type.items()
        ]
    shared_types = {gpu_type for node in nodes for gpu_type in node.shared_types or node.gpu_types}
    gpu_type = shared_types.pop() if len(shared_types) == 1 else ""
    for name, unit_count in count_shared_units(tres).items():
        sizes = {_compute_units_per_gpu(name, node) for node in nodes}
        if len(sizes) == 1 and (units_per_gpu := sizes.pop()):
            return [GpuGroup(gpu_type, len(nodes), unit_count / units_per_gpu / len(nodes), UsageRates())]
    return []


def update_attributes(record: RunRecord, run: SacctRun) -> bool:
    """Apply the attributes by which `run` is billed. Return whether they differed."""
    attributes = record.run.attributes
    # sacct prints no name for a user who has been deleted.
    values = {name: value for name in _BILLING_ATTRIBUTES if (value := getattr(run.attributes, name))}
    record.run = replace(record.run, attributes=attributes._replace(**values))
    return record.run.attributes != attributes


def add_segment(record: RunRecord, run: SacctRun, gpu_groups: Sequence[GpuGroup]) -> None:
    """A segment that `record` already has keeps its GPUs and rates, so a new price does not change it."""
    start_seconds = get_segment_start(run)
    segments = {segment.start_seconds: segment for segment in record.sacct_segments}
    previous = segments.get(start_seconds)
    if previous and previous.end_seconds > run.end_seconds:
        return  # A run that was requeued within a second has the same start as the next.
    is_same = (
        previous
        and previous.gpu_groups
        and (previous.end_seconds, previous.nodes) == (run.end_seconds, run.nodes)
    )
    segments[start_seconds] = SacctSegment(
        start_seconds,
        run.end_seconds,
        run.nodes,
        previous.gpu_groups if previous and is_same else tuple(gpu_groups),
        is_shared=not count_gpus_by_type(run.details.tres) and bool(count_shared_units(run.details.tres)),
        is_continuation=run.submit_seconds >= run.start_seconds
        and start_seconds > record.run.start + _START_TOLERANCE_SECONDS,
        is_final=run.details.state != "RESIZING",
        step_usage=run.step_usage,
    )
    record.sacct_segments = tuple(segments[start] for start in sorted(segments))
    if start_seconds == max(segments) and segments[start_seconds].is_final:
        record.details = run.details


def add_imported_gpus(record: RunRecord, imported_run: ImportedRun, gpu_groups: Sequence[GpuGroup]) -> None:
    """Add the measurements of `imported_run`, unless `record` has its own for that time."""
    run = imported_run.run
    time_range = (get_segment_start(run), run.end_seconds)
    groups = [group for group in gpu_groups for _ in range(group.gpu_count)]
    current_gpus = [gpu for gpu in record.gpus if gpu.get_allocated_seconds(*time_range)]
    if not 0 < len(imported_run.gpus) <= len(groups) or any(any(gpu.measured_totals) for gpu in current_gpus):
        return
    record.gpus = [gpu for gpu in record.gpus if not gpu.get_allocated_seconds(*time_range)]
    record.gpus += [
        replace(gpu, gpu_type=group.gpu_type, rates=group.rates)
        for gpu, group in zip(imported_run.gpus, groups, strict=False)
    ]
    for bucket_end_seconds, totals in imported_run.buckets.items():
        record.add_to_bucket(bucket_end_seconds, totals)
    record.end_seconds = max(record.end_seconds, run.end_seconds)
