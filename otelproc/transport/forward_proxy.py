"""Select a client's forward proxy, by the rules of Go's `httpproxy` package, which the Collector uses.

The rules of aiohttp, requests and gRPC differ from these and from each other, so none of them may read
the environment.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Annotated
from urllib.parse import quote

from pydantic import AfterValidator, SecretStr
from yarl import URL

from otelproc.settings.model import SetupError
from otelproc.transport.urls import format_basic_authorization

_VARIABLES_BY_SCHEME = {"http": ("HTTP_PROXY", "http_proxy"), "https": ("HTTPS_PROXY", "https_proxy")}
_NO_PROXY_VARIABLES = ("NO_PROXY", "no_proxy")
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*):([^:]*)")


@dataclass(frozen=True)
class ForwardProxy:
    url: URL
    """The proxy's scheme, host and port, without credentials."""
    source: str
    """The config key or environment variable that names the proxy."""
    username: str = field(repr=False)
    password: str = field(repr=False)

    def __str__(self) -> str:
        return f"the proxy {self.url} from {self.source}"

    def build_headers(self) -> dict[str, str]:
        if not (self.username or self.password):
            return {}
        return {"Proxy-Authorization": format_basic_authorization(self.username, self.password)}

    def list_secrets(self) -> list[str]:
        """Return the forms in which an error page can quote the credentials."""
        encoded_credentials = [value.removeprefix("Basic ") for value in self.build_headers().values()]
        secrets = [*encoded_credentials, self.password or self.username]
        return [form for secret in secrets if secret for form in (secret, quote(secret, safe=""))]


def describe_destination(redacted_url: str, proxy: ForwardProxy | None) -> str:
    return f"{redacted_url} through {proxy}" if proxy else redacted_url


def _parse_proxy_url(text: str, source: str) -> ForwardProxy:
    with suppress(ValueError):
        url = URL(text)
        # An unescaped "/", "?" or "#" in a password would turn the credentials into the host and the port.
        has_only_authority = url.raw_path_qs == "/" and not url.raw_fragment
        if url.scheme in _VARIABLES_BY_SCHEME and url.host and url.port and has_only_authority:
            return ForwardProxy(url.origin(), source, url.user or "", url.password or "")
    raise ValueError(
        "expected http://HOST:PORT or https://HOST:PORT, with an optional percent-encoded "
        "USER:PASSWORD@ before the host"
    )


def _validate_proxy_url(url: SecretStr) -> SecretStr:
    if url:
        _parse_proxy_url(url.get_secret_value(), "proxy_url")
    return url


ProxyUrl = Annotated[SecretStr, AfterValidator(_validate_proxy_url)]


def _find_variable(names: tuple[str, ...]) -> tuple[str, str]:
    """Return the name and the value of the first variable in `names` that is not empty."""
    return next(((name, value) for name in names if (value := os.environ.get(name))), ("", ""))


def _parse_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _matches_no_proxy_entry(entry: str, host: str, port: int | None) -> bool:
    if entry == "*":
        return True
    address = _parse_address(host)
    if "/" in entry:
        try:
            return address is not None and address in ip_network(entry, strict=False)
        except ValueError:
            return False
    if match := _HOST_AND_PORT.fullmatch(entry):
        if match[2] not in ("", str(port)):
            return False
        entry = match[1].strip("[]")
    if address:
        return address == _parse_address(entry)
    domain = entry.removeprefix("*.").removeprefix(".")
    includes_domain_itself = domain == entry
    with suppress(UnicodeError):
        domain = domain.encode("idna").decode()
    return bool(domain) and (host.endswith(f".{domain}") or (includes_domain_itself and host == domain))


def _is_exempt_from_proxy(host: str, port: int | None) -> bool:
    address = _parse_address(host)
    # Go proxies 0.0.0.0, but that address would name the proxy's own host there.
    if host == "localhost" or (address and (address.is_loopback or address.is_unspecified)):
        return True
    _, no_proxy = _find_variable(_NO_PROXY_VARIABLES)
    return any(_matches_no_proxy_entry(entry.strip(), host, port) for entry in no_proxy.lower().split(","))


def select_proxy(url: URL, proxy_url: SecretStr | None, *, uses_variables: bool) -> ForwardProxy | None:
    """Return the proxy for `url`, or None for a direct connection. `proxy_url` applies to every host.

    Raise SetupError if the variable that applies to `url` is invalid.
    """
    if proxy_url:
        return _parse_proxy_url(proxy_url.get_secret_value(), "proxy_url")
    if not uses_variables:
        return None
    name, value = _find_variable(_VARIABLES_BY_SCHEME[url.scheme])
    if not value or _is_exempt_from_proxy(url.raw_host or "", url.port):
        return None
    try:
        return _parse_proxy_url(value if "://" in value else f"http://{value}", f"${name}")
    except ValueError as error:
        raise SetupError(f"${name} is invalid: {error}; correct it, or add {url.host} to $NO_PROXY") from None


def redact_proxy_variables(text: str) -> str:
    """Remove the credentials of this process's proxy variables from `text`."""
    for name, value in os.environ.items():
        credentials = value.split("://", 1)[-1].rpartition("@")[0]
        if credentials and name.lower().endswith("_proxy"):
            text = text.replace(f"{credentials}@", "[redacted]@")
    return text
