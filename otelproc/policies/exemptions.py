"""Confirm a decision against the controller's record of the job, and apply the exemptions to that record.

The service's attributes are not used: it has no reservations, and an administrator can change a running
job's QOS in order to exempt it.
"""

from collections.abc import Sequence

from otelproc.policies.config import Policy
from otelproc.policies.controller import ControllerJob
from otelproc.policies.jobs import PolicyJob
from otelproc.policies.rules import Decision, matches_any


def _find_mismatch(job: PolicyJob, components: Sequence[ControllerJob], slurm_cluster: str) -> str:
    if not components:
        return "squeue does not list the job as running. It has ended, or PrivateData hides it."
    if clusters := {component.Cluster for component in components} - {slurm_cluster}:
        return f"squeue reports the cluster {min(clusters)!r}, but otelproc reports {slurm_cluster!r}."
    if states := {component.State for component in components} - {"RUNNING"}:
        return f"squeue reports the state {min(states)}."
    controller_runs = {(part.JobID, part.StartTime, part.RestartCnt, part.UserName) for part in components}
    for run in (evidence.run for evidence in job.runs):
        if (
            str(run.job_id),
            str(run.start),
            str(run.restart),
            run.attributes.username,
        ) not in controller_runs:
            return "squeue reports another start time, restart count or user for this job ID."
    return ""


def apply_exemptions(
    decision: Decision, policy: Policy, components: Sequence[ControllerJob], slurm_cluster: str
) -> Decision:
    """`components` include those of a heterogeneous job that have no GPUs, since scancel ends them too."""
    if mismatch := _find_mismatch(decision.job, components, slurm_cluster):
        return decision._replace(decision_type="uncertain", finding=mismatch)
    for exemptions in (policy.exempt, policy.rules[decision.rule_name].exempt):
        for component in components:
            for attribute, value, patterns in (
                ("user", component.UserName, exemptions.users),
                ("account", component.Account, exemptions.accounts),
                ("QOS", component.QOS, exemptions.qos),
                ("partition", component.Partition, exemptions.partitions),
                ("reservation", component.Reservation, exemptions.reservations),
            ):
                if matches_any(value, patterns):
                    return decision._replace(
                        decision_type="exempt", finding=f"The {attribute} {value} is exempt."
                    )
                # Most jobs have no reservation. Any other attribute is empty only if Slurm cannot resolve it.
                if patterns and not value and attribute != "reservation":
                    finding = f"The job may be exempt, because squeue reports no {attribute}."
                    decision = decision._replace(decision_type="uncertain", finding=finding)
    return decision
