"""`otelproc gpus`."""

from typing import Any

import click

from otelproc.cli import reporting
from otelproc.cli.errors import handle_setup_errors
from otelproc.cli.help_text import format_examples


@click.command(
    epilog=format_examples(
        "otelproc gpus --nodes 'gpu[01-04]'",
        "otelproc gpus --user alice --format json",
        "otelproc gpus --device-order",
    )
)
@reporting.filter_options
@reporting.source_options
@click.option(
    "--device-order",
    is_flag=True,
    help="Print this node's `device_order` setting instead of the list. Run this on a GPU node.",
)
def gpus(output_format: str, device_order: bool, **query: Any) -> None:
    """List the GPUs with their jobs and latest readings."""
    if not device_order:
        reporting.print_report(reporting.query_report("gpus", **query), output_format)
        return
    import json

    from otelproc.attribution.mapping.gres_order import discover_order_entries
    from otelproc.slurm.local_host import get_local_node_name

    with handle_setup_errors():
        node = get_local_node_name()
        entries = discover_order_entries(node)
    click.echo(
        "# Add this under processors.slurm. For nodes with identical hardware, use a hostlist as the key."
    )
    click.echo(f"device_order:\n  {json.dumps(node)}: {json.dumps(entries)}")
