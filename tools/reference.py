"""Generate the sections of docs/ that lie between `<!-- NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from markdown_table import format_table
from reference_cli import format_commands
from reference_config import format_config_keys, format_policy_keys
from reference_output import format_log_record, format_query_parameters, format_reports

from otelproc.accounting import series_layout as usage_series
from otelproc.attribution import allocation_metrics, attributor
from otelproc.component import Metric
from otelproc.health import series as health_series
from otelproc.processors import gpu
from otelproc.slurm import cluster_metrics, sdiag
from otelproc.telemetry.metrics import SELF_METRIC_DESCRIPTIONS

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
_JOB_METRICS = (
    allocation_metrics.ALLOCATION_METRIC,
    *usage_series.GPU_USAGE_METRICS,
    *usage_series.RUN_TIME_METRICS,
    *usage_series.IDLE_METRICS,
)


def _format_descriptions(heading: str, descriptions: Mapping[str, str], prefix: str = "") -> str:
    rows = ((f"`{prefix}{name}`", text[0].upper() + text[1:]) for name, text in descriptions.items())
    return format_table((heading, "Meaning"), rows)


def _format_metrics(metrics: Iterable[Metric]) -> str:
    return _format_descriptions("Series", {metric.name: metric.description for metric in metrics})


SECTION_BUILDERS = {
    "options": format_config_keys,
    "policy keys": format_policy_keys,
    "commands": format_commands,
    "query parameters": format_query_parameters,
    "reports": format_reports,
    "usage record": lambda: format_log_record("slurm.job.usage"),
    "health record": lambda: format_log_record("slurm.gpu.health"),
    "finished record": lambda: format_log_record("slurm.job.finished"),
    "job series": lambda: _format_metrics(_JOB_METRICS),
    "gpu series": lambda: _format_metrics([*gpu.METRICS_BY_QUANTITY.values(), health_series.HEALTH_METRIC]),
    "slurm series": lambda: _format_descriptions(
        "Series", cluster_metrics.METRIC_DESCRIPTIONS | sdiag.METRIC_DESCRIPTIONS
    ),
    "own metrics": lambda: _format_descriptions("Metric", SELF_METRIC_DESCRIPTIONS, "otelproc_"),
    "reasons": lambda: _format_descriptions("Reason", attributor.UNKNOWN_REASON_DESCRIPTIONS),
}


def fill_sections(text: str) -> str:
    return re.sub(
        r"<!-- ([a-z ]+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n{SECTION_BUILDERS[match[1]]()}<!-- end -->",
        text,
        flags=re.DOTALL,
    )


def list_outdated_pages() -> list[str]:
    pages = DOCS_DIRECTORY.glob("*.md")
    return [page.name for page in pages if fill_sections(page.read_text()) != page.read_text()]


if __name__ == "__main__":
    for page in DOCS_DIRECTORY.glob("*.md"):
        page.write_text(fill_sections(page.read_text()))
