"""Derives a target's URL, timing and labels from its discovered labels and `relabel_configs`."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote, urlencode

from pydantic import TypeAdapter

from otelproc.component import PositiveDuration
from otelproc.slurm.node_registry import is_loopback

from .config import ScrapeConfig
from .discovery_config import validate_address, validate_url_labels
from .relabeling import Relabeler, validate_utf8

_MILLISECONDS_BY_UNIT = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_DURATION_ADAPTER = TypeAdapter[float](PositiveDuration)


class TargetSettings(NamedTuple):
    address: str
    url: str
    interval_seconds: float
    timeout_seconds: float
    labels: tuple[tuple[str, str], ...]
    """The sorted labels that every series gets, including `job` and `instance`."""
    resource_attributes: tuple[tuple[str, str], ...]


def _format_duration(seconds: float) -> str:
    """Format like Prometheus, as in `1m30s`, because rules can match the text."""
    remaining_ms = max(1, round(seconds * 1000))
    text = ""
    for unit, unit_ms in _MILLISECONDS_BY_UNIT.items():
        count, remaining_ms = divmod(remaining_ms, unit_ms)
        text += f"{count}{unit}" if count else ""
    return text


def _parse_duration_label(labels: Mapping[str, str], name: str) -> float:
    text = labels.get(name, "")
    try:
        return _DURATION_ADAPTER.validate_python(text)
    except ValueError:
        raise ValueError(
            f"the label {name} must be a positive duration such as 15s, got {text[:30]!r}"
        ) from None


def _add_default_labels(config: ScrapeConfig, labels: Mapping[str, str]) -> dict[str, str]:
    return {
        "job": config.job_name,
        "__scrape_interval__": _format_duration(config.interval_seconds),
        "__scrape_timeout__": _format_duration(config.timeout_seconds),
        "__metrics_path__": config.metrics_path,
        "__scheme__": config.scheme,
        **{f"__param_{name}": values[0] for name, values in config.params.items() if values},
        **{name: value for name, value in labels.items() if value},
    }


def _build_url(config: ScrapeConfig, address: str, labels: Mapping[str, str]) -> str:
    """As in Prometheus, a label `__param_NAME` replaces the first value of the parameter NAME."""
    if "__scheme__" not in labels:
        raise ValueError("relabel_configs removed the label __scheme__")
    path = "/" + labels.get("__metrics_path__", "").removeprefix("/")
    validate_url_labels({**labels, "__metrics_path__": path})
    parameters = dict(config.params)
    for label_name, value in labels.items():
        if label_name.startswith("__param_"):
            name = label_name.removeprefix("__param_")
            parameters[name] = (value, *config.params.get(name, ())[1:])
    encoded_path = path if path == config.metrics_path else quote(path)
    query = urlencode(sorted(parameters.items()), doseq=True)
    return f"{labels['__scheme__']}://{address}{encoded_path}?{query}"


def _split_host_and_port(address: str) -> tuple[str, str]:
    """The port is "" if `address` has none."""
    match = re.fullmatch(r"(.*):(\d+)", address)
    return (match[1], match[2]) if match else (address, "")


def _describe_server(discovered_address: str, labels: Mapping[str, str]) -> dict[str, str]:
    """Return the resource attributes from which the `slurm` processor can derive the node."""
    address = labels["__address__"]
    if _split_host_and_port(address)[0] != _split_host_and_port(discovered_address)[0]:
        # The rules may select a multi-target exporter, whose own node must not get the samples.
        address = labels["instance"]
    host, port = _split_host_and_port(address)
    return {
        "server.address": "" if is_loopback(address) else host.strip("[]"),
        "server.port": port,
        "url.scheme": labels["__scheme__"],
    }


def resolve_target(config: ScrapeConfig, discovered_labels: Mapping[str, str]) -> TargetSettings | None:
    """Return None if a rule drops the target. Raise ValueError if its final labels are invalid."""
    relabeler = Relabeler(config.relabel_configs, requires_legacy_names=config.requires_legacy_names)
    labels = relabeler.apply_rules(_add_default_labels(config, discovered_labels))
    if labels is None:
        return None
    address = labels.get("__address__", "")
    try:
        validate_address(address)
    except ValueError as error:
        raise ValueError(f"the label __address__ is invalid: {error}") from None
    interval_seconds = _parse_duration_label(labels, "__scrape_interval__")
    timeout_seconds = _parse_duration_label(labels, "__scrape_timeout__")
    if timeout_seconds > interval_seconds:
        raise ValueError(
            f"__scrape_timeout__ ({timeout_seconds:g} s) must not exceed "
            f"__scrape_interval__ ({interval_seconds:g} s)"
        )
    labels.setdefault("instance", address)
    public_labels = sorted(pair for pair in labels.items() if not pair[0].startswith("__"))
    for name, value in public_labels:
        validate_utf8(name + value)
        if not relabeler.is_valid_label_name(name):
            raise ValueError(f"the label name {name[:60]!r} is invalid")
    return TargetSettings(
        address,
        _build_url(config, address, labels),
        interval_seconds,
        timeout_seconds,
        tuple(public_labels),
        tuple(_describe_server(discovered_labels["__address__"], labels).items()),
    )
