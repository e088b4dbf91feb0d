"""The config keys that all servers share, and those that all clients share."""

import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, SecretStr

from otelproc.settings.model import ConfigModel, PositiveDuration
from otelproc.transport.address import Endpoint, parse_host_and_port, parse_socket_path
from otelproc.transport.auth import ClientAuthConfig, ServerAuthConfig
from otelproc.transport.forward_proxy import ProxyUrl
from otelproc.transport.tls import ClientTlsConfig, ServerTlsConfig

_NON_SECRET_HEADER_PREFIXES = ("content-", "user-agent", "accept")
_MIN_SECRET_LENGTH = 6
_MAX_EXCERPT_LENGTH = 400


def _validate_host_name(name: str) -> str:
    if not re.fullmatch(r"\*|[\w.-]+", name, re.ASCII):
        raise ValueError('expected a DNS name without a scheme or a port, such as gpus.example.org, or "*"')
    return name


class ServerConfig(ConfigModel):
    endpoint: Endpoint
    """The address to listen on: HOST:PORT, or unix:PATH for a Unix socket that only the service's user
    and group can open."""
    tls: ServerTlsConfig | None = None
    """If set, the server accepts only TLS connections."""
    auth: ServerAuthConfig | None = None
    """If set, requests must carry credentials that the authenticator accepts."""
    allowed_hosts: tuple[Annotated[str, AfterValidator(_validate_host_name)], ...] = ()
    """Additional DNS names by which a browser may address an HTTP server that has neither `tls` nor `auth`.
    IP addresses, `localhost` and the host's own name are always allowed. "*" allows every name."""

    def list_host_names(self) -> list[str]:
        """Return the names that this config gives the server."""
        endpoint_hosts = [] if parse_socket_path(self.endpoint) else [parse_host_and_port(self.endpoint)[0]]
        return [*endpoint_hosts, *self.allowed_hosts]


class DataServerConfig(ServerConfig):
    allowed_users: tuple[str, ...] = ()
    """The local users, and groups written as @NAME, that may connect if the server requires no credentials.
    Root, system accounts and `service.status.admins` are also allowed. "*" allows every user."""


def _convert_header_list_to_dict(headers: object) -> object:
    """Accept the Collector's alternative form, a list of `{name, value}` entries."""
    if isinstance(headers, list) and all(isinstance(header, dict) and "name" in header for header in headers):
        return {header["name"]: header.get("value") for header in headers}
    return headers


def _normalize_headers(headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
    plaintext_headers = {name.lower(): value.get_secret_value().strip() for name, value in headers.items()}
    for name, value in plaintext_headers.items():
        if not (re.fullmatch(r"[a-z0-9_.-]+", name) and re.fullmatch(r"[ -~]*", value)):
            raise ValueError(
                f"header {name!r} must have a name of letters, digits, '_', '.' and '-', "
                "and a value of one line of printable ASCII"
            )
    return {name: SecretStr(value) for name, value in plaintext_headers.items()}


class ClientConfig(ConfigModel):
    tls: ClientTlsConfig | None = None
    """The TLS settings for connections to the server."""
    auth: ClientAuthConfig | None = None
    """If set, every request carries the authenticator's credentials."""
    headers: Annotated[
        dict[str, SecretStr],
        BeforeValidator(
            _convert_header_list_to_dict, json_schema_input_type=dict[str, str] | list[dict[str, str]]
        ),
        AfterValidator(_normalize_headers),
    ] = {}
    """Additional headers, by name, that are sent with every request."""
    timeout: PositiveDuration = 30
    """The time limit for one attempt of a request, in seconds or as a duration such as `30s`."""
    proxy_url: ProxyUrl | None = None
    """The forward proxy for all requests, as `http://USER:PASSWORD@HOST:PORT` with optional credentials.
    Without it, an exporter uses `$HTTP_PROXY`, `$HTTPS_PROXY` and `$NO_PROXY`, and other clients use no
    proxy."""

    def get_plaintext_headers(self) -> dict[str, str]:
        return {name: value.get_secret_value() for name, value in self.headers.items()}


def redact_credentials(text: str, headers: dict[str, str], secrets: Iterable[str] = ()) -> str:
    """Redact `secrets` and the credentials in the request `headers` from a response, and truncate it."""
    for secret in secrets:
        text = text.replace(secret, "[redacted]")
    for name, value in headers.items():
        if not name.startswith(_NON_SECRET_HEADER_PREFIXES) and len(value) >= _MIN_SECRET_LENGTH:
            text = text.replace(value.split()[-1], "[redacted]")
    return text.strip()[:_MAX_EXCERPT_LENGTH]
