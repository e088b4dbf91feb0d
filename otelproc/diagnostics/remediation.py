"""Drain, reboot and resume nodes, and report the outcome of earlier reboots."""

import asyncio
import shlex
import time
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from otelproc.diagnostics.reboots import RebootRecord, lock_reboots_file, read_reboots, write_reboots
from otelproc.diagnostics.remediation_policy import (
    CAUSE_SEPARATOR,
    NodeCheckSummary,
    RemediationAction,
    RemediationPolicy,
    describe_reboot,
    plan_actions,
    plan_resume,
)
from otelproc.health import gpu_rules, node_rules
from otelproc.processors.health.commands import CommandResult, run_command
from otelproc.reports.model import Column, Report
from otelproc.settings.model import SetupError
from otelproc.slurm import hostlist, json_parser
from otelproc.slurm.clients.slurmctld import SlurmctldClient
from otelproc.slurm.model import JobSourceError, NodeStatus

_SLURM_TIMEOUT_SECONDS = 60
_ACTION_TIMEOUT_SECONDS = 120
_ACTION_COLUMNS = [Column("node", "Node"), Column("action", "Action"), Column("finding", "Result")]
_REBOOT_COLUMNS = [
    Column("node", "Node"),
    Column("asked", "Requested", "time"),
    Column("cause", "Cause"),
    Column("outcome", "Outcome"),
]


def _fetch_node_statuses() -> dict[str, NodeStatus]:
    try:
        response = asyncio.run(SlurmctldClient(_SLURM_TIMEOUT_SECONDS).fetch_json("nodes"))
        return {node.name: status for node, status in json_parser.parse_nodes(response).items()}
    except JobSourceError as error:
        raise SetupError(f"cannot get the node states from Slurm: {error}") from None


def _get_causes_by_node(report: Report) -> Mapping[str, str]:
    """Return the distinct critical checks of each node as one string."""
    check_names_by_node: dict[str, list[str]] = {}
    for row in report.rows:
        if row["level"] == "critical":
            check_names_by_node.setdefault(row["node"], []).append(row["check"])
    return {node: CAUSE_SEPARATOR.join(dict.fromkeys(names)) for node, names in check_names_by_node.items()}


def _summarize_node(report: Report, node: str, reboot: RebootRecord, is_critical: bool) -> NodeCheckSummary:
    facts = {column.key: value for column, value in report.facts}
    completed_tests = {
        row["check"] for row in report.rows if row["node"] == node and row["level"] != "unknown"
    }

    def has_result(check_name: str) -> bool:
        if check_name in ("xid", "reading"):  # A healthy node has no input for these checks.
            return True
        if check_name in (*gpu_rules.CHECKS, *node_rules.CHECKS):
            return node not in hostlist.expand_hosts(facts["unknown_nodes"].get(check_name, ""))
        return check_name in completed_tests

    unverified_checks = [name for name in reboot.cause.split(CAUSE_SEPARATOR) if not has_result(name)]
    checked_time_seconds = 0 if facts.get("stale") else facts["checked"].get(node, 0)
    return NodeCheckSummary(is_critical, checked_time_seconds, unverified_checks)


def _run_action(
    action: RemediationAction, records: dict[str, RebootRecord], reboots_path: Path
) -> CommandResult:
    """Run the action's command. Save a successful reboot or resume in `records` and in `reboots_path`."""
    start_seconds = time.time()
    result = run_command(action.command, _ACTION_TIMEOUT_SECONDS)
    if result.exit_status != 0 or action.action_type == "drain":
        return result
    if action.action_type == "resume":
        records[action.node].is_resumed = True
    else:
        records[action.node] = RebootRecord(start_seconds, action.reason, action.action_type == "power-cycle")
    write_reboots(reboots_path, records)
    return result


def _run_actions(
    actions: Iterable[RemediationAction], records: dict[str, RebootRecord], reboots_path: Path, dry_run: bool
) -> list[dict[str, Any]]:
    """Return a report row for each action. After a failure, the node's remaining actions are skipped."""
    rows = []
    failed_nodes = set()
    for action in actions:
        if action.node in failed_nodes:
            message = "Skipped, because the node could not be drained."
        elif not action.command:
            message = action.reason
        elif dry_run:
            # The arguments of a power command can contain a password.
            printed_command = action.command[:1] if action.action_type == "power-cycle" else action.command
            message = f"Would run {shlex.join(printed_command)}"
        else:
            result = _run_action(action, records, reboots_path)
            message = "Done."
            if result.exit_status != 0:
                failed_nodes.add(action.node)
                message = f"Failed: {result.error_message or result.output.strip()[-300:]}"
        rows.append({"node": action.node, "action": action.action_type, "finding": message})
    return rows


def apply_remediation(report: Report, policy: RemediationPolicy, reboots_path: Path, dry_run: bool) -> None:
    """Act on the critical findings in `report`, and append the actions and the earlier reboots to it."""
    facts = {column.key: value for column, value in report.facts}
    causes_by_node = _get_causes_by_node(report)
    should_act = bool(causes_by_node) and (policy.should_drain or policy.should_reboot)
    if should_act and facts.get("stale"):
        raise SetupError("the findings are too old to act on; run `otelproc doctor` to find the cause")
    needs_lock = (should_act or policy.should_reboot) and not dry_run
    with lock_reboots_file(reboots_path) if needs_lock else nullcontext():
        records = read_reboots(reboots_path)
        statuses = _fetch_node_statuses() if records or should_act else {}
        actions = list(plan_actions(causes_by_node, statuses, records, policy)) if should_act else []
        reboot_rows = []
        for node, reboot in records.items():
            summary = _summarize_node(report, node, reboot, node in causes_by_node)
            outcome = describe_reboot(reboot, statuses.get(node), summary, time.time())
            reboot_rows.append(
                {"node": node, "asked": reboot.time, "cause": reboot.cause, "outcome": outcome}
            )
            if policy.should_reboot:
                actions += plan_resume(node, reboot, statuses.get(node), summary)
        if reboot_rows:
            note = "These nodes are not rebooted again until `otelproc check --clear` is run."
            report.appendix["reboots"] = Report(_REBOOT_COLUMNS, reboot_rows, [note], "Earlier reboots")
        if action_rows := _run_actions(actions, records, reboots_path, dry_run):
            report.appendix["actions"] = Report(_ACTION_COLUMNS, action_rows, [], "Actions")


def clear_reboot_records(reboots_path: Path, nodes: str | None, dry_run: bool) -> int:
    """Delete the records of the hostlist `nodes`, or all records. Return the number of deleted records."""
    with lock_reboots_file(reboots_path):
        try:
            selected_nodes = set(hostlist.expand_hosts(nodes or ""))
            records = read_reboots(reboots_path)
        except hostlist.HostlistError as error:
            raise SetupError(f"--nodes: {error}") from None
        except SetupError:
            if nodes:
                raise
            records = {}  # Clearing all records also replaces an unreadable file.
        remaining_records = {
            node: record for node, record in records.items() if nodes and node not in selected_nodes
        }
        if not dry_run:
            write_reboots(reboots_path, remaining_records)
    return len(records) - len(remaining_records)
