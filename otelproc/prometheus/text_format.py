"""Writes the Prometheus text exposition format."""

import math
from collections.abc import Iterable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def _escape_text(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")


def quote_label_value(text: str) -> str:
    return '"' + _escape_text(text).replace('"', r"\"") + '"'


def format_labels(pairs: Iterable[tuple[str, str]]) -> str:
    """Return the label block without the pairs that have an empty value, or "" if none remains."""
    labels_text = ",".join([f"{name}={quote_label_value(value)}" for name, value in pairs if value])
    return f"{{{labels_text}}}" if labels_text else ""


def format_family_header(name: str, prometheus_type: str, description: str) -> str:
    help_line = f"# HELP {name} {_escape_text(description)}\n" if description else ""
    return f"{help_line}# TYPE {name} {prometheus_type}\n"


def format_number(value: float) -> str:
    if math.isfinite(value):
        return repr(value)
    if math.isnan(value):
        return "NaN"
    return "+Inf" if value > 0 else "-Inf"
