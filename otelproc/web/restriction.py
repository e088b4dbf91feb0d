"""Decide what a report includes for a caller who is not an administrator, and say so in the report."""

from typing import TYPE_CHECKING, NamedTuple

from otelproc.reports.model import Caller, Column, Report

if TYPE_CHECKING:
    from otelproc.web.coordinators import CoordinatorDirectory

_MAX_LISTED_ACCOUNTS = 20
_NODE_REPORTS = ("gpus", "check")
"""These reports list all GPUs or findings, and restrict only the details of jobs."""


class Restriction(NamedTuple):
    caller: Caller
    remark: str = ""
    """A sentence that says why the jobs of coordinated accounts may be missing."""


async def resolve_restriction(
    coordinators: CoordinatorDirectory | None, username: str, report_name: str, selected_cluster: str
) -> Restriction:
    """`selected_cluster` is the query's `cluster` parameter, or empty if the query covers all clusters."""
    if not coordinators or report_name == "doctor":
        return Restriction(Caller(username))
    rights = await coordinators.cache.find_rights(username)
    if rights is None:
        remark = "Any accounts that you coordinate are omitted, because slurmdbd has not answered."
        return Restriction(Caller(username), remark)
    if not rights.accounts:
        return Restriction(Caller(username))
    # An account with the same name on a cluster of another slurmdbd is a different account.
    if not rights.clusters:
        remark = "The accounts that you coordinate are omitted, until `coordinator_clusters` lists a cluster."
        return Restriction(Caller(username), remark)
    is_covered = selected_cluster in rights.clusters if selected_cluster else not rights.has_other_clusters
    if not is_covered:
        clusters = ", ".join(sorted(rights.clusters))
        remark = f"To include the accounts that you coordinate, set --cluster to one of: {clusters}."
        return Restriction(Caller(username), remark)
    finding_jobs = (
        await coordinators.find_finding_jobs(rights) if report_name in _NODE_REPORTS else frozenset()
    )
    return Restriction(Caller(username, rights.accounts, finding_jobs))


def _describe_scope(report_name: str, caller: Caller) -> str:
    if report_name == "doctor":
        return "details that can name other users' jobs are shown only to administrators"
    jobs = f"your own jobs ({caller.restricted_to_user})"
    if accounts := caller.coordinated_accounts:
        omitted_count = len(accounts) - _MAX_LISTED_ACCOUNTS
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        account_list = ", ".join(accounts[:_MAX_LISTED_ACCOUNTS])
        jobs += f" and those of the accounts that you coordinate ({account_list}{suffix})"
    if report_name in _NODE_REPORTS:
        return f"this report identifies only {jobs}"
    share = "Any other account's figures are" if accounts else "The figures are"
    return f"this report includes only {jobs}. {share} your own share"


def mark_restricted(report: Report, report_name: str, restriction: Restriction) -> None:
    caller = restriction.caller
    report.notes = [
        *report.notes,
        f"Restricted: {_describe_scope(report_name, caller)}. {restriction.remark}".rstrip(),
    ]
    report.facts = [
        *report.facts,
        (Column("restricted_to_user", "", hidden=True), caller.restricted_to_user),
        (Column("coordinated_accounts", "", hidden=True), caller.coordinated_accounts),
    ]
