"""The measurements of running jobs that the service gives to `otelproc enforce`."""

import msgspec

from otelproc.accounting.action_history import PolicyAction
from otelproc.accounting.idle import IdleCandidate
from otelproc.accounting.records import RunRecord
from otelproc.accounting.summary import compute_usage_fields
from otelproc.slurm.model import JobRun

_UNUSED_IDLE_RATIO = 0.99
"""A GPU is unused if it was idle for at least this share of its covered time."""


class RunEvidence(msgspec.Struct, gc=False):
    run: JobRun
    idle_candidate: IdleCandidate
    gpu_count: int = 0
    unused_gpu_count: int = 0
    observed_seconds: float = 0
    busy_seconds: float = 0
    min_coverage: float = 0
    """The lowest coverage of one GPU."""
    is_order_reliable: bool = False
    """False if a wrong device order would give the run the readings of a GPU that it does not hold."""
    actions: list[PolicyAction] = []


class EvidenceSnapshot(msgspec.Struct):
    time_seconds: float
    slurm_cluster: str
    """Slurm's ClusterName, which can differ from the cluster's name in otelproc."""
    runs: list[RunEvidence]


def build_run_evidence(
    record: RunRecord, idle_candidate: IdleCandidate, *, is_order_reliable: bool
) -> RunEvidence:
    gpu_totals = [totals for _, totals in record.iter_gpu_totals()]
    return RunEvidence(
        record.run,
        idle_candidate,
        gpu_count=len(gpu_totals),
        unused_gpu_count=sum(
            totals.idle_seconds >= _UNUSED_IDLE_RATIO * totals.observed_seconds > 0 for totals in gpu_totals
        ),
        observed_seconds=sum(totals.observed_seconds for totals in gpu_totals),
        busy_seconds=sum(totals.busy_seconds for totals in gpu_totals),
        min_coverage=min(compute_usage_fields(totals)["coverage"] or 0 for totals in gpu_totals),
        is_order_reliable=is_order_reliable,
    )
