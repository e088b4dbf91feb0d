"""Build the GPU report from the latest samples in Prometheus."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from otelproc.accounting.query import ReportQuery
from otelproc.reports import gpus
from otelproc.reports.model import Caller, Report
from otelproc.reports.prometheus.client import PrometheusClient, SeriesLabels, build_selector


class _GpuKey(NamedTuple):
    cluster: str
    node: str
    gpu: str
    """The GPU's name, or GPU/SLICE. It is empty for a series that does not identify a GPU."""


def _get_gpu_key(labels: SeriesLabels) -> _GpuKey:
    name = "/".join(filter(None, (labels.get("gpu"), labels.get("slice"))))
    return _GpuKey(labels.get("slurm_cluster", ""), labels.get("slurm_node", ""), name)


def _get_gpu_state(jobs: Sequence[SeriesLabels], reading_labels: SeriesLabels) -> str:
    if not jobs:
        return reading_labels.get("gpu_state", "")
    return "allocated" if len(jobs) == 1 else "shared"


def fetch_gpu_report(prometheus: PrometheusClient, query: ReportQuery, now_seconds: float) -> Report:
    reading_pattern = "|".join(f"{name}_[a-z]+" for name in gpus.READING_NAMES)
    cluster_selector = build_selector("", [("cluster", [query.cluster])] if query.cluster else [])
    name_matcher = f'__name__=~"slurm_gpu_(allocation|{reading_pattern})"'
    expression = f"{{{name_matcher},{cluster_selector.removeprefix('{')}"
    jobs_by_gpu: dict[_GpuKey, list[SeriesLabels]] = defaultdict(list)
    readings_by_gpu: dict[_GpuKey, dict[str, float]] = defaultdict(dict)
    labels_by_gpu: dict[_GpuKey, SeriesLabels] = defaultdict(dict)
    for labels, value in prometheus.query_instant(expression, now_seconds):
        key = _get_gpu_key(labels)
        if labels["__name__"] != "slurm_gpu_allocation":
            reading_name, _, _unit = labels["__name__"].removeprefix("slurm_gpu_").rpartition("_")
            readings_by_gpu[key][reading_name] = value
            labels_by_gpu[key] = labels
        elif key.gpu:
            jobs_by_gpu[key].append(labels)

    # Levels 1 (warning) and 2 (critical) are findings; 0 is ok and 3 is unknown.
    finding_levels: dict[_GpuKey, dict[str, int]] = defaultdict(dict)
    for labels, level in prometheus.query_instant(f"slurm_gpu_health{cluster_selector} > 0 < 3", now_seconds):
        finding_levels[_get_gpu_key(labels)][labels.get("check", "")] = int(level)

    rows = []
    for key in labels_by_gpu.keys() | jobs_by_gpu.keys():
        jobs = sorted(jobs_by_gpu[key], key=lambda job: gpus.get_natural_sort_key(job.get("job_id", "")))
        labels = labels_by_gpu[key]
        node_finding_levels = finding_levels[_GpuKey(key.cluster, key.node, "")]
        gpu_fields = {
            "cluster": key.cluster,
            "node": key.node,
            "gpu": key.gpu,
            "model": labels.get("model", ""),
            "state": _get_gpu_state(jobs, labels),
            "finding": gpus.format_findings(node_finding_levels | finding_levels[key]),
        }
        rows.append(gpus.build_gpu_status_row(gpu_fields, jobs, readings_by_gpu[key], Caller(None)))
    return gpus.build_gpu_report(rows, query)
