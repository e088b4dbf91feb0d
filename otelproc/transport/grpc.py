"""gRPC servers and channels with a component's TLS config, and the RetryInfo of OTLP throttling."""

import ssl
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status
from pydantic import SecretStr
from yarl import URL

from otelproc.settings.files import FileBackedValue
from otelproc.settings.model import SetupError
from otelproc.transport.address import (
    bind_listening_sockets,
    parse_host_and_port,
    parse_socket_path,
    remove_scheme,
    set_socket_permissions,
)
from otelproc.transport.config import ServerConfig
from otelproc.transport.connections import get_connection_limit
from otelproc.transport.forward_proxy import ForwardProxy, select_proxy
from otelproc.transport.tls import ClientTlsConfig, ServerTlsConfig, read_pem


def build_retry_status(message: str, delay_seconds: int) -> grpc.Status:
    status = status_pb2.Status(code=grpc.StatusCode.UNAVAILABLE.value[0], message=message)
    status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": delay_seconds}))
    return cast(grpc.Status, rpc_status.to_status(status))


def get_retry_delay_seconds(error: grpc.aio.AioRpcError) -> float | None:
    """Return the delay in the RetryInfo of `error`, or None if it has no valid RetryInfo."""
    retry_info = error_details_pb2.RetryInfo()
    with suppress(DecodeError, ValueError):
        status = rpc_status.from_call(error)
        if status and any(detail.Unpack(retry_info) for detail in status.details):
            return float(retry_info.retry_delay.ToNanoseconds() / 1e9)
    return None


def _build_server_credentials(tls: ServerTlsConfig) -> grpc.ServerCredentials:
    def load_certificates() -> grpc.ServerCertificateConfiguration:
        # This validates the files. gRPC accepts a mismatched key, and then fails every handshake.
        tls.build_ssl_context()
        key_pair = (read_pem(tls.key_file) or b"", read_pem(tls.cert_file) or b"")
        return grpc.ssl_server_certificate_configuration([key_pair], read_pem(tls.client_ca_file))

    certificates = FileBackedValue(load_certificates, *tls.files)
    return grpc.dynamic_ssl_server_credentials(certificates.get(), certificates.get, bool(tls.client_ca_file))


async def start_server(
    config: ServerConfig, handler: grpc.GenericRpcHandler, grpc_options: Sequence[tuple[str, int]]
) -> grpc.aio.Server:
    # Test the addresses first. gRPC does not report why a bind failed, succeeds if only one address of a
    # host name can be bound, and deletes a Unix socket that is in use.
    for listener in bind_listening_sockets(config.endpoint):
        listener.close()
    if socket_path := parse_socket_path(config.endpoint):
        address = f"unix:{socket_path}"
    else:
        host, port = parse_host_and_port(config.endpoint)
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    connection_limits = [
        ("grpc.max_allowed_incoming_connections", get_connection_limit()),
        ("grpc.server_handshake_timeout_ms", 10_000),
        ("grpc.max_connection_idle_ms", 300_000),
    ]
    server = grpc.aio.server(
        handlers=[handler], options=[("grpc.so_reuseport", 0), *connection_limits, *grpc_options]
    )
    try:
        if config.tls:
            server.add_secure_port(address, _build_server_credentials(config.tls))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise SetupError(f"cannot listen on {config.endpoint}") from None
    await server.start()
    if socket_path:
        set_socket_permissions(socket_path)
    return server


def select_channel_proxy(endpoint: str, proxy_url: SecretStr | None) -> ForwardProxy | None:
    """As in grpc-go, $HTTPS_PROXY also applies to a channel without TLS."""
    if parse_socket_path(endpoint):
        return None
    host, port = parse_host_and_port(remove_scheme(endpoint))
    proxy = select_proxy(URL.build(scheme="https", host=host, port=port), proxy_url, uses_variables=True)
    if proxy and proxy.url.scheme != "http":
        raise SetupError(f"gRPC cannot use {proxy}; use an http:// proxy, or OTLP over HTTP")
    return proxy


def _build_tunnel_options(proxy: ForwardProxy, authority: str, tls: ClientTlsConfig) -> list[tuple[str, str]]:
    """Return the options with which a channel whose target is `proxy` reaches `authority` through CONNECT.

    With the option `grpc.http_proxy`, gRPC would apply its own rules for $no_proxy.
    """
    return [
        ("grpc.http_connect_server", authority),
        ("grpc.default_authority", tls.server_name_override or authority),
        *(("grpc.http_connect_headers", f"{name}:{value}") for name, value in proxy.build_headers().items()),
    ]


def create_channel(endpoint: str, tls: ClientTlsConfig, proxy: ForwardProxy | None) -> grpc.aio.Channel:
    # The sending queue controls retries. gRPC's default reconnect backoff would grow to two minutes.
    grpc_options: list[tuple[str, Any]] = [
        ("grpc.max_reconnect_backoff_ms", 2000),
        ("grpc.enable_retries", 0),
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    target = endpoint.removeprefix("http://").removeprefix("https://")
    if proxy:
        grpc_options += _build_tunnel_options(proxy, remove_scheme(endpoint), tls)
        target = f"dns:///{proxy.url.host_subcomponent}:{proxy.url.port}"
    requires_tls = tls.ca_file or endpoint.startswith("https://")
    if not requires_tls and (tls.insecure or endpoint.startswith(("http://", "unix:"))):
        return grpc.aio.insecure_channel(target, grpc_options)
    if tls.server_name_override:
        grpc_options.append(("grpc.ssl_target_name_override", tls.server_name_override))
    tls.build_ssl_context()  # This validates the files.
    system_ca_file = ssl.get_default_verify_paths().cafile
    ca_file = tls.ca_file or (Path(system_ca_file) if system_ca_file else None)
    credentials = grpc.ssl_channel_credentials(
        read_pem(ca_file), read_pem(tls.key_file), read_pem(tls.cert_file)
    )
    return grpc.aio.secure_channel(target, credentials, grpc_options)
