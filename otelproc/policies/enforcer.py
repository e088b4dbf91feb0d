"""One run of `otelproc enforce`: decide, cancel, warn, and record each action."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from otelproc.accounting.action_history import ActionResult, ActionType, PolicyAction
from otelproc.accounting.history import get_run_key
from otelproc.policies import controller
from otelproc.policies.config import Policy
from otelproc.policies.exemptions import apply_exemptions
from otelproc.policies.jobs import group_runs
from otelproc.policies.messages import deliver_message
from otelproc.policies.rules import Decision, iter_decisions
from otelproc.policies.service_client import ServiceClient
from otelproc.reports.actions import OUTCOME_COLUMNS
from otelproc.reports.model import Column, Report
from otelproc.slurm.model import JobSourceError

_COLUMNS = [Column("job", "Job"), Column("username", "User"), *OUTCOME_COLUMNS]


def _find_last_failure_seconds(decision: Decision) -> float:
    """Jobs that cannot be cancelled are tried last, so that they do not use up `max_cancellations`."""
    actions = decision.job.runs[0].actions
    return max((action.time_seconds for action in actions if action.action_type == "cancel"), default=0)


class Enforcer:
    def __init__(self, policy: Policy, service: ServiceClient, *, is_dry_run: bool) -> None:
        self._policy = policy
        self._service = service
        self._is_dry_run = is_dry_run
        self._rows: list[dict[str, Any]] = []
        self._passive_counts: Counter[str] = Counter()
        self.errors: list[str] = []
        """The failures after which the run continued."""

    def enforce_policy(self) -> None:
        """Raise QueryError or JobSourceError if the service or squeue fails, since no action is then safe."""
        decisions = self._fetch_decisions()
        cancellations = {
            decision.job.job_id: decision for decision in decisions if decision.decision_type == "cancel"
        }
        for index, decision in enumerate(sorted(cancellations.values(), key=_find_last_failure_seconds)):
            if index >= self._policy.max_cancellations:
                finding = f"The limit of max_cancellations: {self._policy.max_cancellations} is reached."
                self._add_rows([decision._replace(finding=finding)], "cancel", "deferred")
            elif self._is_dry_run:
                self._add_rows([decision], "cancel", "planned")
            else:
                self._cancel_job(decision)
        warning_groups: dict[tuple[str, str], list[Decision]] = {}
        for decision in decisions:
            if decision.decision_type == "warn" and decision.job.job_id not in cancellations:
                warning_groups.setdefault((decision.job.username, decision.rule_name), []).append(decision)
            elif decision.decision_type not in ("warn", "cancel"):
                self._passive_counts[decision.decision_type] += 1
                if self._is_dry_run:
                    self._add_rows([decision], "none", decision.decision_type)
        for group in warning_groups.values():
            self._warn_user(group)

    def build_report(self) -> Report:
        notes = [] if self._rows else ["No action was taken."]
        if self._is_dry_run:
            notes = ["This is a dry run, so nothing was sent, cancelled or recorded."]
            notes += [] if self._rows else ["No job violates a rule."]
        elif self._passive_counts:
            counts = ", ".join(
                f"{count:,} {decision_type}" for decision_type, count in self._passive_counts.items()
            )
            notes.append(f"Findings without an action: {counts}. Use --dry-run to list them.")
        return Report(_COLUMNS, self._rows, notes)

    def _fetch_decisions(self) -> list[Decision]:
        snapshot = self._service.fetch_evidence()
        decisions = [
            decision
            for job in group_runs(snapshot.runs).values()
            for decision in iter_decisions(job, self._policy.rules, snapshot.time_seconds)
        ]
        controller_jobs = controller.fetch_jobs() if decisions else {}
        decisions = [
            apply_exemptions(
                decision, self._policy, controller_jobs.get(decision.job.job_id, ()), snapshot.slurm_cluster
            )
            for decision in decisions
        ]
        # An idle job also has a low utilization, which is not worth a second message.
        idle_job_ids = {
            decision.job.job_id
            for decision in decisions
            if self._is_idle_rule(decision) and decision.decision_type in ("warn", "warned", "cancel")
        }
        return [
            decision
            for decision in decisions
            if self._is_idle_rule(decision) or decision.job.job_id not in idle_job_ids
        ]

    def _is_idle_rule(self, decision: Decision) -> bool:
        return self._policy.rules[decision.rule_name].type == "idle"

    def _recheck_decision(self, decision: Decision) -> Decision:
        """Decide again from new data. The service is queried last, because GPU activity changes fastest."""
        job_id = decision.job.job_id
        components = controller.fetch_jobs(job_id).get(job_id, ())
        # The filter `job` would select only one component of a heterogeneous job.
        filters = {"username": decision.job.username} if decision.job.is_heterogeneous else {"job": job_id}
        snapshot = self._service.fetch_evidence(**filters)
        rules = {decision.rule_name: self._policy.rules[decision.rule_name]}
        if job := group_runs(snapshot.runs).get(job_id):
            for new_decision in iter_decisions(job, rules, snapshot.time_seconds):
                return apply_exemptions(new_decision, self._policy, components, snapshot.slurm_cluster)
        return decision._replace(decision_type="uncertain", finding="The job resumed its work or ended.")

    def _cancel_job(self, decision: Decision) -> None:
        # If the command is killed after scancel, this record still explains the job's end.
        self._record_actions([decision], "cancel", "unconfirmed")
        new_decision = self._recheck_decision(decision)
        result: ActionResult = "done"
        if new_decision.decision_type != "cancel":
            result = "skipped"
            finding = f"The last check did not confirm the cancellation. {new_decision.finding}"
            decision = decision._replace(finding=finding)
        else:
            try:
                controller.cancel_job(decision.job.job_id)
            except JobSourceError as error:
                result = "failed"
                self.errors.append(f"cannot cancel job {decision.job.job_id}: {error}")
        self._add_rows([decision], "cancel", result)
        self._record_actions([decision], "cancel", result)
        if result == "done":
            self._notify_user([decision])

    def _warn_user(self, decisions: Sequence[Decision]) -> None:
        if self._is_dry_run:
            self._add_rows(decisions, "warn", "planned")
            return
        # If the command is killed between these steps, the warning does not count and is sent again.
        result: ActionResult = "done" if self._notify_user(decisions) else "failed"
        self._add_rows(decisions, "warn", result)
        self._record_actions(decisions, "warn", result)

    def _notify_user(self, decisions: Sequence[Decision]) -> bool:
        is_delivered, error = deliver_message(self._policy, decisions)
        if error:
            self.errors.append(f"a message for {decisions[0].job.username} failed: {error}")
        return is_delivered

    def _record_actions(
        self, decisions: Iterable[Decision], action_type: ActionType, result: ActionResult
    ) -> None:
        actions = [
            PolicyAction(
                *get_run_key(evidence.run),
                rule=decision.rule_name,
                action_type=action_type,
                result=result,
                finding=decision.finding,
                evidence_time_seconds=decision.evidence_time_seconds,
                idle_seconds=decision.job.idle_seconds,
                grace_seconds=self._policy.rules[decision.rule_name].grace_period,
            )
            for decision in decisions
            for evidence in decision.job.runs
        ]
        self._service.record_actions(actions)

    def _add_rows(self, decisions: Iterable[Decision], action: str, result: str) -> None:
        self._rows += (
            {
                "job": decision.job.job_id,
                "username": decision.job.username,
                "rule": decision.rule_name,
                "action": action,
                "result": result,
                "finding": decision.finding,
            }
            for decision in decisions
        )
