"""Translates OTLP metric names and attributes to Prometheus names and labels, by the Collector's rules."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from otelproc.pdata.attributes import PairDecoder, decode_attributes, decode_pair
from otelproc.pdata.batch import DataType, Metric


def _parse_unit_table(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.split())


_UNIT_NAMES = _parse_unit_table(
    "d=days h=hours min=minutes s=seconds ms=milliseconds us=microseconds ns=nanoseconds By=bytes "
    "KiBy=kibibytes MiBy=mebibytes GiBy=gibibytes TiBy=tibibytes KBy=kilobytes MBy=megabytes "
    "GBy=gigabytes TBy=terabytes m=meters V=volts A=amperes J=joules W=watts g=grams Cel=celsius "
    "Hz=hertz %=percent 1="
)
_DENOMINATOR_UNIT_NAMES = _parse_unit_table("s=second m=minute h=hour d=day w=week mo=month y=year")
_TOKEN = re.compile(r"[A-Za-z0-9:]+")
_TOKEN_WITH_UNDERSCORES = re.compile(r"[A-Za-z0-9:_]+")

MAX_NAME_LENGTH = 1024
"""Mimir's limit on the number of characters in a metric name or a label name."""
MAX_VALUE_BYTES = 2048
"""Mimir's limit on the size of a label value."""
_IDENTITY_ATTRIBUTES = ("service.name", "service.namespace", "service.instance.id")
_PROMOTED_ATTRIBUTES = ("host.name", "k8s.node.name", "gpu.number")
"""Without these labels, the series of hosts or GPUs that differ only in their resource would collide."""
_OPTIONAL_LABELS = ("uuid", "num_nodes", "qos", "job_name")
"""The added labels that are dropped from a series with too many labels, least useful first."""


def _translate_unit(unit: str, unit_names: dict[str, str]) -> str:
    unit = unit.strip()
    if "{" in unit or "}" in unit:
        return ""
    return "_".join(_TOKEN.findall(unit_names.get(unit, unit)))


def _get_type_suffix(metric: Metric) -> str:
    if metric.is_monotonic:
        return "total"
    if metric.data_type is DataType.GAUGE and metric.unit == "1":
        return "ratio"
    return ""


def _tokenize_with_suffixes(metric: Metric) -> list[str]:
    """Return the tokens of `metric.name`, followed by its unit and type suffixes."""
    tokens = _TOKEN.findall(metric.name)
    if not tokens:
        return []
    numerator, _, denominator = metric.unit.partition("/")
    numerator_name = _translate_unit(numerator, _UNIT_NAMES)
    denominator_name = _translate_unit(denominator, _DENOMINATOR_UNIT_NAMES)
    if numerator_name and numerator_name not in tokens:
        tokens.append(numerator_name)
    if denominator_name:
        tokens.append(f"per_{denominator_name}")
    if type_suffix := _get_type_suffix(metric):
        tokens = [token for token in tokens if token != type_suffix]
        tokens.append(type_suffix)
    return tokens


def translate_metric_name(metric: Metric, namespace: str = "", add_suffixes: bool = True) -> str | None:
    """Return the Prometheus name, or None if it has no valid characters or exceeds MAX_NAME_LENGTH."""
    if add_suffixes and not metric.has_prometheus_name:
        tokens = _tokenize_with_suffixes(metric)
    else:
        tokens = _TOKEN_WITH_UNDERSCORES.findall(metric.name)
    name = "_".join(_TOKEN_WITH_UNDERSCORES.findall(namespace) + tokens)
    if not "".join(tokens).strip("_") or len(name) > MAX_NAME_LENGTH:
        return None
    return f"_{name}" if name[0].isdigit() else name


@lru_cache(maxsize=1024)
def _sanitize_label_name(key: str) -> str | None:
    name = re.sub(r"[^A-Za-z0-9]", "_", key)
    if not name.strip("_") or name == "__name__":
        return None
    return f"key_{name}" if name[0].isdigit() else name


def translate_label_name(key: str) -> str | None:
    """Return the label name for the attribute `key`, or None if there is no valid one."""
    return _sanitize_label_name(key[: MAX_NAME_LENGTH - 4])  # The prefix "key_" takes 4 characters.


def _truncate_value(value: str) -> str:
    """Limit `value` to MAX_VALUE_BYTES. An appended digest keeps values with a common prefix distinct."""
    encoded = value.encode()
    if len(encoded) <= MAX_VALUE_BYTES:
        return value
    suffix = "~" + hashlib.blake2b(encoded, digest_size=8).hexdigest()
    return encoded[: MAX_VALUE_BYTES - len(suffix)].decode(errors="ignore") + suffix


def _translate_attribute(attribute: tuple[str, str]) -> tuple[str, str] | None:
    key, value = attribute
    name = translate_label_name(key)
    return (name, _truncate_value(value)) if name and value else None


def translate_attributes(attributes: Mapping[str, str]) -> dict[str, str]:
    """Return `attributes` as labels. Different values of keys with one label name are joined with ";"."""
    labels: dict[str, str] = {}
    for name, value in filter(None, map(_translate_attribute, sorted(attributes.items()))):
        is_distinct = labels.get(name, value) != value
        labels[name] = _truncate_value(f"{labels[name]};{value}") if is_distinct else value
    return labels


_label_decoder = PairDecoder(lambda encoded_pair: _translate_attribute(decode_pair(encoded_pair)))


_decode_labels = lru_cache(maxsize=8)(_label_decoder.decode_pairs)
"""Consecutive attribute sets have parts in common."""


def translate_encoded_attributes(parts: Sequence[bytes], field_number: int) -> dict[str, str]:
    """Return the labels of the KeyValue fields in `parts`, using the cached label of each pair."""
    pairs: list[tuple[str, str]] = []
    for part in parts:
        pairs += _decode_labels(part, field_number)
    labels = dict(pairs)
    has_collision = len(labels) < len(pairs)
    return translate_attributes(decode_attributes(b"".join(parts), field_number)) if has_collision else labels


def build_target_labels(resource_attributes: Mapping[str, str]) -> dict[str, str]:
    """Return the labels `job` and `instance`, which override point attributes of the same names."""
    name, namespace, instance = (resource_attributes.get(key, "") for key in _IDENTITY_ATTRIBUTES)
    job = f"{namespace}/{name}" if namespace and name else name
    return translate_attributes({"job": job, "instance": instance})


def build_promoted_labels(resource_attributes: Mapping[str, str], promote_all: bool) -> dict[str, str]:
    """Return the resource attributes that become labels. A point attribute of the same name overrides one."""
    if promote_all:
        return translate_attributes(resource_attributes)
    keys = list(_PROMOTED_ATTRIBUTES)
    if not resource_attributes.get("service.instance.id"):
        keys.append("server.address")
    return translate_attributes({key: resource_attributes.get(key, "") for key in keys})


def select_target_info_attributes(resource_attributes: Mapping[str, str]) -> dict[str, str]:
    """Return the attributes of `target_info`. An empty result means that the series is omitted."""
    if not build_target_labels(resource_attributes):
        return {}
    return {
        key: value for key, value in resource_attributes.items() if value and key not in _IDENTITY_ATTRIBUTES
    }


def drop_optional_labels(labels: dict[str, str], required_labels: Mapping[str, str], max_labels: int) -> None:
    """Remove optional labels until `labels` and one more label fit `max_labels`. `required_labels` stay."""
    for name in _OPTIONAL_LABELS:
        if len(labels) >= max_labels and name not in required_labels:
            labels.pop(name, None)
