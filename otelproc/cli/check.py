"""`otelproc check`. Most imports are inside the functions, so that other commands start quickly."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from otelproc.cli import reporting
from otelproc.cli.errors import handle_setup_errors
from otelproc.cli.help_text import format_examples
from otelproc.cli.types import TIMESTAMP_TYPE
from otelproc.health.results import CRITICAL, LEVEL_NAMES, OK, UNKNOWN, WARNING

if TYPE_CHECKING:
    from otelproc.reports.model import Report


class _NagiosCommand(click.Command):
    """Exits with UNKNOWN on an error. To Nagios, click's exit statuses 1 and 2 mean warning and critical."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            error.show()
            raise SystemExit(UNKNOWN) from None

    def invoke(self, ctx: click.Context) -> object:
        try:
            with handle_setup_errors():
                return super().invoke(ctx)
        except click.ClickException as error:
            error.show()
            raise SystemExit(UNKNOWN) from None


def _get_levels(report: Report) -> set[int]:
    return {LEVEL_NAMES.index(row["level"]) for row in report.rows}


def _get_exit_status(report: Report) -> int:
    levels = _get_levels(report)
    if CRITICAL in levels:
        return CRITICAL
    if WARNING in levels:
        return WARNING
    facts = {column.key: value for column, value in report.facts}
    return UNKNOWN if UNKNOWN in levels or not facts["nodes"] or facts.get("stale") else OK


def _check_local_node(config_path: Path | None, run_tests: bool) -> Report:
    from otelproc.diagnostics.config import load_diagnostics_config
    from otelproc.diagnostics.local_check import run_local_check
    from otelproc.runtime.logs import configure_logging

    configure_logging("error", "console")
    return run_local_check(load_diagnostics_config(config_path), run_tests)


@click.command(
    cls=_NagiosCommand,
    epilog=format_examples(
        "otelproc check --nodes 'gpu[01-04]'",
        "otelproc check --since 7d",
        "otelproc check --local --no-tests",
        "otelproc check --drain --max-nodes 5 --dry-run",
    ),
)
@click.option(
    "--local", is_flag=True, help="Check this node without a service, and run the configured tests."
)
@click.option("--no-tests", is_flag=True, help="With --local, skip the configured tests.")
@reporting.config_option
@click.option("--nodes", "-w", metavar="HOSTLIST", help="Include only these nodes.")
@click.option(
    "--since", type=TIMESTAMP_TYPE, help="List the findings since a local time, a date, or an age such as 7d."
)
@click.option("--drain", is_flag=True, help="Drain the nodes that have a critical finding.")
@click.option(
    "--reboot",
    is_flag=True,
    help="Reboot each critical node once, when it is idle, and resume rebooted nodes that are healthy.",
)
@click.option("--dry-run", is_flag=True, help="Only print what --drain, --reboot or --clear would do.")
@click.option(
    "--max-nodes",
    type=click.IntRange(0),
    default=3,
    show_default=True,
    help="Drain or reboot at most this many nodes in one run.",
)
@click.option("--clear", is_flag=True, help="Delete the reboot records of --nodes, or of all nodes.")
@click.option(
    "--quiet", "-q", is_flag=True, help="Print nothing if the result is ok, so that cron sends no mail."
)
@reporting.endpoint_option
@reporting.format_option
def check(
    local: bool,
    no_tests: bool,
    config_path: Path | None,
    nodes: str | None,
    since: float | None,
    drain: bool,
    reboot: bool,
    dry_run: bool,
    max_nodes: int,
    clear: bool,
    quiet: bool,
    endpoint: str | None,
    output_format: str,
) -> None:
    """Report faults of GPUs and nodes. Exit with 0 (ok), 1 (warning), 2 (critical) or 3 (unknown)."""
    from otelproc.settings.state_directory import get_default_state_directory

    reboots_path = get_default_state_directory() / "reboots.json"
    if since is not None and (local or drain or reboot or clear):
        raise click.UsageError("--since cannot be combined with --local, --drain, --reboot or --clear")
    if clear:
        from otelproc.diagnostics.remediation import clear_reboot_records

        record_count = clear_reboot_records(reboots_path, nodes, dry_run)
        click.echo(f"{'Would delete' if dry_run else 'Deleted'} {record_count} reboot records.")
        return
    if since is not None:
        # To the service, a `since` of 0 requests the active findings instead of the history.
        report = reporting.query_report("check", endpoint, nodes=nodes, since=max(1, since))
        if report.rows or not quiet:
            reporting.print_report(report, output_format)
        raise SystemExit(max(_get_levels(report), default=OK))
    if local:
        report = _check_local_node(config_path, run_tests=not no_tests)
    else:
        report = reporting.query_report("check", endpoint, nodes=nodes)
    exit_status = _get_exit_status(report)
    report.title = LEVEL_NAMES[exit_status].upper()
    try:
        if drain or reboot or reboots_path.exists():
            from otelproc.diagnostics.config import load_diagnostics_config
            from otelproc.diagnostics.remediation import apply_remediation
            from otelproc.diagnostics.remediation_policy import RemediationPolicy

            power_command = load_diagnostics_config(config_path).health.power_command if reboot else None
            policy = RemediationPolicy(drain, reboot, max_nodes, power_command or ())
            apply_remediation(report, policy, reboots_path, dry_run)
    finally:
        if exit_status != OK or not quiet:
            reporting.print_report(report, output_format)
    raise SystemExit(exit_status)
