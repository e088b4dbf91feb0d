"""The keys of a scrape config that select its targets."""

import ipaddress
import re
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from otelproc.component import ConfigModel, PositiveDuration, Url
from otelproc.slurm import hostlist

from .client_config import HttpClientConfig

MAX_TARGETS = hostlist.MAX_HOSTS
"""The limit for one target group, and for one response of HTTP discovery."""
HAS_RELABELING_KEY = "has_relabeling"
"""The key in the validation context that is true if the scrape config has `relabel_configs`."""
_Port = Annotated[int, Field(ge=1, le=65535)]


def validate_address(target: str) -> str:
    match = re.fullmatch(
        r"(?:\[[0-9A-Fa-f:.]+\]|[\w-]{1,63}(?:\.[\w-]{1,63})*\.?)(?::(\d{1,5}))?", target, re.ASCII
    )
    if not match or int(match[1] or 1) not in range(1, 65536):
        raise ValueError("expected HOST:PORT, with no scheme or path")
    if target.startswith("["):
        ipaddress.IPv6Address(target[1:].partition("]")[0])
    return target


def _expand_target(target: str) -> list[str]:
    """Return the addresses in `target`, whose host is a name, an IP address or a Slurm hostlist."""
    is_ipv6 = re.match(r"\[[^\]]*:", target)
    if is_ipv6 or re.search(r"\s", target) or not re.search(r"[\[,]", target):
        return [validate_address(target)]
    port_match = re.search(r":\d+$", target)
    port = port_match[0] if port_match else ""
    hosts = target.removesuffix(port)
    return [validate_address(host + port) for host in hostlist.expand_hosts(hosts) or [""]]


def _resolve_target(target: str, info: ValidationInfo) -> list[str]:
    """Relabeling can turn any text into an address, but a malformed hostlist is always an error."""
    try:
        return _expand_target(target)
    except ValueError:
        is_hostlist = "[" in target and "/" not in target
        if target and not is_hostlist and (info.context or {}).get(HAS_RELABELING_KEY):
            return [target]
        raise


def _validate_target(target: str, info: ValidationInfo) -> str:
    """Validating each target separately gives an error the line of that target."""
    _resolve_target(target, info)
    return target


def _expand_targets(targets: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
    addresses: list[str] = []
    for target in targets:
        addresses += _resolve_target(target, info)
        if len(addresses) > MAX_TARGETS:
            raise ValueError(f"the group has more than {MAX_TARGETS:,} targets")
    return tuple(addresses)


def validate_url_labels(labels: Mapping[str, str]) -> None:
    scheme = labels.get("__scheme__")
    if scheme not in (None, "", "http", "https"):
        raise ValueError(f"the label __scheme__ must be http or https, got {scheme!r}")
    metrics_path = labels.get("__metrics_path__") or "/"
    if not metrics_path.startswith("/"):
        raise ValueError("the label __metrics_path__ must begin with /")


class TargetGroup(ConfigModel):
    targets: Annotated[
        tuple[Annotated[str, AfterValidator(_validate_target)], ...], AfterValidator(_expand_targets)
    ] = ()
    """The addresses to scrape, each as HOST:PORT. HOST may be a Slurm hostlist, as in `gpu[001-128]:9400`."""
    labels: dict[Annotated[str, Field(pattern=r"^[a-zA-Z_]\w*$")], str] = Field(default_factory=dict)
    """Labels that are added to every series of these targets. The labels `__scheme__`, `__metrics_path__`
    and `__param_NAME` set the URL instead."""

    @model_validator(mode="after")
    def _validate_url_labels(self) -> Self:
        validate_url_labels(self.labels)
        return self


class FileSdConfig(ConfigModel):
    files: tuple[str, ...] = Field(min_length=1)
    """The paths of JSON or YAML files that list target groups. A path may contain the wildcard `*`."""
    refresh_interval: PositiveDuration = 300
    """This duration is accepted for compatibility and has no effect: changed files are reloaded within
    five seconds."""


class HttpSdConfig(HttpClientConfig):
    url: Url
    """The URL that returns the target groups as JSON."""
    refresh_interval: PositiveDuration = 60
    """The time between requests, which is also the time limit for one request."""


class SlurmSdConfig(ConfigModel):
    port: _Port
    """The port of the exporter on each node."""
    fallback_ports: tuple[_Port, ...] = ()
    """Other ports on which to search for a node's GPU exporter when a scrape fails. If set, a response
    without a reading of a known GPU exporter counts as a failed scrape, on `port` too."""
    all_nodes: bool = False
    """If true, the nodes that have no GPU GRES are targets too."""
    processor: str | None = None
    """The id of the `slurm` processor whose nodes are the targets. It is required if there are several."""


class DiscoveryConfig(ConfigModel):
    static_configs: tuple[TargetGroup, ...] = ()
    """The target groups that are listed directly in this config."""
    file_sd_configs: tuple[FileSdConfig, ...] = ()
    """File-based service discovery, which reads target groups from files."""
    http_sd_configs: tuple[HttpSdConfig, ...] = ()
    """HTTP service discovery, which fetches target groups from a URL."""
    slurm_sd_configs: tuple[SlurmSdConfig, ...] = ()
    """Slurm discovery, whose targets are the GPU nodes that are powered on. Their samples are attributed to
    the node, whatever host label they have."""

    @model_validator(mode="before")
    @classmethod
    def _record_relabeling(cls, value: object, info: ValidationInfo) -> object:
        if info.context is not None:
            info.context[HAS_RELABELING_KEY] = isinstance(value, dict) and bool(value.get("relabel_configs"))
        return value
