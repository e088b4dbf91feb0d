"""`otelproc enforce`."""

from contextlib import nullcontext
from pathlib import Path

import click

from otelproc.cli import reporting
from otelproc.cli.errors import handle_setup_errors
from otelproc.cli.help_text import format_examples


@click.command(
    epilog=format_examples(
        "otelproc enforce --dry-run", "otelproc enforce --policy /etc/otelproc/policy.yaml --format json"
    )
)
@click.option(
    "--policy",
    "policy_path",
    type=click.Path(path_type=Path),
    default="/etc/otelproc/policy.yaml",
    show_default=True,
    help="Read the rules from this file.",
)
@click.option(
    "--dry-run",
    "is_dry_run",
    is_flag=True,
    help="List what would be done and why other jobs are skipped, and change nothing.",
)
@reporting.endpoint_option
@click.option(
    "--cluster", metavar="NAME", default="", help="Select this cluster, if the service has several."
)
@reporting.format_option
def enforce(
    policy_path: Path, is_dry_run: bool, endpoint: str | None, cluster: str, output_format: str
) -> None:
    """Warn the owners of jobs that waste GPUs, and cancel jobs that stay idle.

    The exit status is 1 if a query, a message or a cancellation failed.
    """
    from otelproc.policies.config import load_policy
    from otelproc.policies.enforcer import Enforcer
    from otelproc.policies.service_client import ServiceClient
    from otelproc.reports.history_commands import CommandClient
    from otelproc.reports.model import QueryError
    from otelproc.reports.render import escape_control_characters
    from otelproc.slurm.model import JobSourceError

    with handle_setup_errors():
        policy = load_policy(policy_path)
    with reporting.handle_query_errors():
        service = ServiceClient(CommandClient(endpoint, cluster))
    enforcer = Enforcer(policy, service, is_dry_run=is_dry_run)
    is_aborted = False
    try:
        with nullcontext() if is_dry_run else service.hold_lease():
            enforcer.enforce_policy()
    except (QueryError, JobSourceError) as error:
        is_aborted = True
        enforcer.errors.append(str(error))
    report = enforcer.build_report()
    if report.rows or not is_aborted:
        reporting.print_report(report, output_format)
    if enforcer.errors:
        raise click.ClickException("\n".join(map(escape_control_characters, enforcer.errors)))
