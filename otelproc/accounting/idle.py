"""Decide whether a job is idle.

The service measures the evidence. Both report readers and the alert rule apply the same criteria to it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

ENGINE_ACTIVITY_THRESHOLD = 0.001
"""The minimum activity ratio of an active engine. The profiling counters of an idle GPU stay below it."""
ALERT_AFTER_SECONDS = 1800
MAX_EVIDENCE_AGE_SECONDS = 90
"""The series are emitted at least every 35 s, so older evidence means that no data is arriving."""


class IdleLimit(IntEnum):
    """The event that preceded the idle time. The numbers are the values of `slurm_job_idle_limit`."""

    ACTIVITY = 0
    """An active sample, or the start of the run."""
    NO_DATA = 1
    SUSPENDED = 2
    FROZEN_EXPORTER = 3
    UNALLOCATED_ACTIVITY = 4


_OMISSION_REASONS = {
    IdleLimit.NO_DATA: "The GPU readings do not cover the whole idle window.",
    IdleLimit.SUSPENDED: "The job was suspended during the idle window.",
    IdleLimit.FROZEN_EXPORTER: "The GPU exporter is frozen and returns the same readings on every scrape.",
    IdleLimit.UNALLOCATED_ACTIVITY: "A free GPU on the node was active, so the device order may be wrong.",
}
_UNVERIFIED_ORDER_REASON = "Another GPU on the node was active, and the node's device order is only assumed."
_MISSING_NODES_REASON = "There is no data for some of the job's nodes."
_HET_COMPONENT_REASON = "Another component of this heterogeneous job is not known to be idle."


class IdleEvidence(NamedTuple):
    """The idle measurements for one run's GPUs on one node."""

    idle_seconds: float = 0
    """The time up to the newest sample for which all the GPUs were observed with no gap and no activity."""
    verified_idle_seconds: float = 0
    """The portion of `idle_seconds` that remains valid even if an assumed device order is wrong."""
    limit: IdleLimit = IdleLimit.NO_DATA


class IdleCandidate(NamedTuple):
    """A running job."""

    run_key: tuple[str, str, int]
    evidence: Sequence[IdleEvidence]
    """One entry for each node on which the job has GPUs."""
    has_all_nodes: bool
    het_job_id: str = ""
    het_part_count: int = 0
    """The number of the heterogeneous job's components that have GPUs, or 0 if that is unknown."""


class IdleResult(NamedTuple):
    idle_seconds: float
    omission_reason: str = ""
    """Why the job is not listed as idle. Empty if the job is idle."""


def _evaluate_candidate(
    candidate: IdleCandidate, window_seconds: float, is_for_action: bool
) -> IdleResult | None:
    """Return None if the job was active or started within the last `window_seconds`."""
    idle_seconds = min(evidence.idle_seconds for evidence in candidate.evidence)
    limits = {evidence.limit for evidence in candidate.evidence if evidence.idle_seconds < window_seconds}
    if IdleLimit.ACTIVITY in limits:
        return None
    if limits:
        return IdleResult(idle_seconds, _OMISSION_REASONS[max(limits)])
    if not candidate.has_all_nodes:
        return IdleResult(idle_seconds, _MISSING_NODES_REASON)
    if is_for_action and any(
        evidence.verified_idle_seconds < window_seconds for evidence in candidate.evidence
    ):
        return IdleResult(idle_seconds, _UNVERIFIED_ORDER_REASON)
    return IdleResult(idle_seconds)


def evaluate_candidates(
    candidates: Iterable[IdleCandidate], window_seconds: float, *, is_for_action: bool
) -> Mapping[tuple[str, str, int], IdleResult]:
    """Return the results for the idle jobs and for the jobs that may be idle but are omitted.

    Set `is_for_action` if the jobs will be passed to `scancel`, which requires verified idle time.
    """
    groups: dict[object, list[IdleCandidate]] = defaultdict(list)
    for candidate in candidates:
        cluster = candidate.run_key[0]
        group_key = (cluster, candidate.het_job_id) if candidate.het_job_id else candidate.run_key
        groups[group_key].append(candidate)
    return {
        key: result
        for components in groups.values()
        for key, result in _evaluate_components(components, window_seconds, is_for_action)
    }


def _evaluate_components(
    components: Sequence[IdleCandidate], window_seconds: float, is_for_action: bool
) -> Iterator[tuple[tuple[str, str, int], IdleResult]]:
    """Evaluate one job. A heterogeneous job is idle only if all its `components` are."""
    results = [_evaluate_candidate(component, window_seconds, is_for_action) for component in components]
    has_all_components = not components[0].het_job_id or len(components) == components[0].het_part_count
    are_all_idle = has_all_components and all(result and not result.omission_reason for result in results)
    for component, result in zip(components, results, strict=True):
        if result is None:
            continue
        if are_all_idle or result.omission_reason:
            yield component.run_key, result
        else:
            yield component.run_key, result._replace(omission_reason=_HET_COMPONENT_REASON)
