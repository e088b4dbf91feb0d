"""Plan the actions for nodes with a critical finding, and for nodes that were rebooted. There is no I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from otelproc.diagnostics.reboots import RebootRecord
from otelproc.slurm.model import NodeStatus

CAUSE_SEPARATOR = ", "
"""A cause is the names of a node's critical checks, joined by this string."""
_REASON_PREFIX = "otelproc: "
"""This marks the Slurm node reasons that otelproc has set."""
_POWER_CYCLE_TIMEOUT_SECONDS = 900
_OUT_OF_SERVICE_STATES = ("DRAIN", "DOWN", "FAIL")
_REBOOT_STATES = ("REBOOT_REQUESTED", "REBOOT_ISSUED")


class RemediationAction(NamedTuple):
    node: str
    action_type: Literal["drain", "reboot", "power-cycle", "resume", "leave"]
    """`leave` means that the node is not modified. It has no `command`."""
    reason: str
    command: Sequence[str] = ()


class RemediationPolicy(NamedTuple):
    should_drain: bool
    should_reboot: bool
    max_node_count: int
    power_command: Sequence[str] = ()


class NodeCheckSummary(NamedTuple):
    """The content of a health report for one node."""

    is_critical: bool
    checked_time_seconds: float
    """The report is based on samples from this time or later."""
    unverified_checks: Collection[str]
    """The checks that caused the node's reboot and have no result in the report."""


def _plan_node_actions(
    node: str, cause: str, status: NodeStatus | None, was_rebooted: bool, policy: RemediationPolicy
) -> Iterator[RemediationAction]:
    if status is None:
        yield RemediationAction(node, "leave", "Slurm does not list the node.")
        return
    is_out_of_service = not status.states.isdisjoint(_OUT_OF_SERVICE_STATES)
    if is_out_of_service and not status.reason.startswith((_REASON_PREFIX, "Not responding")):
        yield RemediationAction(
            node, "leave", f"The node is out of service for another reason: {status.reason}"
        )
        return
    recovery = None
    if policy.should_reboot and not was_rebooted and status.states.isdisjoint(_REBOOT_STATES):
        recovery = _plan_recovery(node, cause, status, policy)
    if "DRAIN" not in status.states and (policy.should_drain or (recovery and recovery.command)):
        command = ["scontrol", "update", f"nodename={node}", "state=drain", f"reason={_REASON_PREFIX}{cause}"]
        yield RemediationAction(node, "drain", cause, command)
    if recovery:
        yield recovery


def _plan_recovery(node: str, cause: str, status: NodeStatus, policy: RemediationPolicy) -> RemediationAction:
    if "NOT_RESPONDING" not in status.states:
        # With ASAP or nextstate, Slurm would clear the drain flag after the boot.
        command = ["scontrol", "reboot", f"reason={_REASON_PREFIX}{cause}", node]
        return RemediationAction(node, "reboot", cause, command)
    if "silent" not in cause.split(CAUSE_SEPARATOR):
        # A node that still sends samples may still be running jobs.
        return RemediationAction(
            node, "leave", "The node does not respond to Slurm, but still sends samples."
        )
    if not policy.power_command:
        return RemediationAction(node, "leave", "The node does not respond, and power_command is not set.")
    command = [argument.replace("{node}", node) for argument in policy.power_command]
    return RemediationAction(node, "power-cycle", cause, command)


def plan_actions(
    causes_by_node: Mapping[str, str],
    statuses: Mapping[str, NodeStatus],
    reboot_records: Mapping[str, RebootRecord],
    policy: RemediationPolicy,
) -> Iterator[RemediationAction]:
    """Yield the actions for the nodes in `causes_by_node`. At most `max_node_count` nodes get a command."""
    modified_node_count = 0
    for node, cause in causes_by_node.items():
        actions = list(_plan_node_actions(node, cause, statuses.get(node), node in reboot_records, policy))
        if any(action.command for action in actions):
            modified_node_count += 1
            if modified_node_count > policy.max_node_count:
                reason = f"The limit of --max-nodes {policy.max_node_count} is reached."
                actions = [RemediationAction(node, "leave", reason)]
        yield from actions


def describe_reboot(
    reboot: RebootRecord, status: NodeStatus | None, summary: NodeCheckSummary, now_seconds: float
) -> str:
    """Return the outcome of `reboot` for the report."""
    has_booted = status is not None and status.boot_seconds >= int(reboot.time)
    is_power_cycle_overdue = reboot.by_power and now_seconds - reboot.time > _POWER_CYCLE_TIMEOUT_SECONDS
    if not (has_booted or is_power_cycle_overdue):
        return "has not rebooted yet"
    if summary.is_critical:
        return "still critical"
    if not (status and has_booted and summary.checked_time_seconds > status.boot_seconds):
        return "no samples since the reboot"
    if summary.unverified_checks:
        return f"no result yet for {', '.join(summary.unverified_checks)}"
    return "healthy, but drained" if "DRAIN" in status.states else "healthy"


def plan_resume(
    node: str, reboot: RebootRecord, status: NodeStatus | None, summary: NodeCheckSummary
) -> Iterator[RemediationAction]:
    """Resume a node at most once, if otelproc drained it and it has passed its checks since its reboot."""
    if status is None or reboot.is_resumed:
        return
    has_booted = status.boot_seconds >= int(reboot.time) and status.states.isdisjoint(_REBOOT_STATES)
    is_drained_by_otelproc = "DRAIN" in status.states and status.reason.startswith(_REASON_PREFIX)
    has_new_samples = summary.checked_time_seconds > status.boot_seconds
    has_passed = has_new_samples and not summary.is_critical and not summary.unverified_checks
    if has_booted and is_drained_by_otelproc and has_passed:
        command = ["scontrol", "update", f"nodename={node}", "state=resume"]
        yield RemediationAction(node, "resume", reboot.cause, command)
