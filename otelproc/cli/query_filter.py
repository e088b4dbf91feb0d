"""`otelproc query-filter`."""

import click

from otelproc.cli.errors import handle_setup_errors
from otelproc.cli.help_text import format_examples


def _validate_address(context: click.Context, parameter: click.Parameter, address: str) -> str:
    from otelproc.transport.address import parse_host_and_port

    try:
        parse_host_and_port(address)
    except ValueError:
        raise click.BadParameter(f"expected HOST:PORT, such as {parameter.default}") from None
    return address


@click.command(
    epilog=format_examples("otelproc query-filter --listen 127.0.0.1:9466 --upstream 127.0.0.1:9467")
)
@click.option(
    "--listen",
    metavar="HOST:PORT",
    default="127.0.0.1:9466",
    show_default=True,
    callback=_validate_address,
    help="The address to which Grafana connects. Whoever can connect can claim to be any user.",
)
@click.option(
    "--upstream",
    metavar="HOST:PORT",
    default="127.0.0.1:9467",
    show_default=True,
    callback=_validate_address,
    help="The address of prom-label-proxy.",
)
def query_filter(listen: str, upstream: str) -> None:
    """Forward Grafana's queries to prom-label-proxy.

    Requests that prom-label-proxy cannot restrict to the user's own series are rejected.
    """
    from aiohttp import web
    from yarl import URL

    from otelproc.runtime.logs import configure_logging
    from otelproc.transport.address import bind_listening_sockets, parse_host_and_port
    from otelproc.web.query_filter import build_application

    configure_logging("info", "console")
    with handle_setup_errors():
        listeners = bind_listening_sockets(listen)
    host, port = parse_host_and_port(upstream)
    web.run_app(
        build_application(URL.build(scheme="http", host=host, port=port)),
        sock=listeners,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=2,
        print=None,
    )
