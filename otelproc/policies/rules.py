"""Decide from the evidence and the recorded actions what a rule requires for a job. There is no I/O."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from otelproc.accounting.action_history import PolicyAction
from otelproc.accounting.idle import evaluate_candidates
from otelproc.policies.config import Rule
from otelproc.policies.jobs import PolicyJob
from otelproc.reports.render import format_duration

type DecisionType = Literal["warn", "cancel", "warned", "uncertain", "exempt"]


class Decision(NamedTuple):
    job: PolicyJob
    rule_name: str
    decision_type: DecisionType
    finding: str
    evidence_time_seconds: float


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Slurm converts accounts and QOS to lower case, so the letter case is ignored."""
    return bool(name) and any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)


def _find_omission_reason(job: PolicyJob, window_seconds: float) -> str | None:
    """Return None if the job was active in the window, "" if it was idle, or else why that is unknown."""
    candidates = [run.idle_candidate for run in job.runs]
    results = evaluate_candidates(candidates, window_seconds, is_for_action=True)
    if len(results) < len(candidates):
        return None
    return max(result.omission_reason for result in results.values())


def _is_idle_for(job: PolicyJob, window_seconds: float) -> bool:
    return _find_omission_reason(job, window_seconds) == ""


def _find_last_warning(job: PolicyJob, rule_name: str) -> PolicyAction | None:
    """Return the last delivered warning. A requeued job has a new run, and therefore no actions."""
    warnings = [
        action
        for action in job.runs[0].actions
        if (action.rule, action.action_type, action.result) == (rule_name, "warn", "done")
    ]
    return warnings[-1] if warnings else None


def _evaluate_idle_rule(
    job: PolicyJob, rule_name: str, rule: Rule, now_seconds: float
) -> tuple[DecisionType, str] | None:
    reason = _find_omission_reason(job, rule.warn_after)
    if reason is None:
        return None
    if reason:
        return "uncertain", reason
    finding = f"All GPUs were idle for {format_duration(job.idle_seconds)}."
    warning = _find_last_warning(job, rule_name)
    # A warning in the future means that the clock was set back, so its idle period cannot be identified.
    if not warning or warning.time_seconds > now_seconds:
        return "warn", finding
    if not _is_idle_for(job, now_seconds - warning.evidence_time_seconds):
        return "warn", finding
    if not rule.grace_period:
        return "warned", finding
    if warning.grace_seconds is None:  # The rule did not cancel when the warning was sent.
        return "warn", finding
    deadline_seconds = warning.time_seconds + max(rule.grace_period, warning.grace_seconds)
    # The measured idle time must also have grown, which a forward step of the clock does not cause.
    window_seconds = warning.idle_seconds + deadline_seconds - warning.evidence_time_seconds
    is_due = now_seconds >= deadline_seconds and _is_idle_for(job, window_seconds)
    return "cancel" if is_due else "warned", finding


def _describe_underuse(job: PolicyJob, rule: Rule) -> str:
    """Return "" if the readings do not violate the rule."""
    gpu_count = sum(run.gpu_count for run in job.runs)
    if rule.type == "partial_use":
        unused_count = sum(run.unused_gpu_count for run in job.runs)
        return f"The job has not used {unused_count:,} of its {gpu_count:,} GPUs." * (
            0 < unused_count < gpu_count
        )
    observed_seconds = sum(run.observed_seconds for run in job.runs)
    busy_seconds = sum(run.busy_seconds for run in job.runs)
    if busy_seconds >= rule.utilization_below * observed_seconds:
        return ""
    return (
        f"The mean GPU utilization is {busy_seconds / observed_seconds:.1%}, "
        f"which is below {rule.utilization_below * 100:g}%."
    )


def _describe_missing_evidence(job: PolicyJob, rule: Rule) -> str:
    if job.is_heterogeneous and len(job.runs) != job.runs[0].idle_candidate.het_part_count:
        return "There is no data for some components of this heterogeneous job."
    if not all(run.idle_candidate.has_all_nodes for run in job.runs):
        return "There is no data for some of the job's nodes."
    if (coverage := min(run.min_coverage for run in job.runs)) < rule.min_coverage:
        return f"The coverage of a GPU is {coverage:.0%}, which is below min_coverage."
    if not all(run.is_order_reliable for run in job.runs):
        return "The job holds only part of a node whose device order is assumed or contradicted."
    return ""


def _evaluate_underuse_rule(job: PolicyJob, rule_name: str, rule: Rule) -> tuple[DecisionType, str] | None:
    if not (finding := _describe_underuse(job, rule)):
        return None
    if reason := _describe_missing_evidence(job, rule):
        return "uncertain", reason
    return "warned" if _find_last_warning(job, rule_name) else "warn", finding


def iter_decisions(job: PolicyJob, rules: Mapping[str, Rule], now_seconds: float) -> Iterator[Decision]:
    """Yield a decision for each rule that the job violates or may violate. Exemptions are not applied."""
    elapsed_seconds = now_seconds - max(run.run.start for run in job.runs)
    partitions = {run.run.attributes.partition for run in job.runs}
    for name, rule in rules.items():
        is_in_scope = not rule.partitions or all(matches_any(value, rule.partitions) for value in partitions)
        if not is_in_scope or elapsed_seconds < rule.warn_after:
            continue
        if rule.type == "idle":
            result = _evaluate_idle_rule(job, name, rule, now_seconds)
        else:
            result = _evaluate_underuse_rule(job, name, rule)
        if result:
            yield Decision(job, name, *result, now_seconds)
