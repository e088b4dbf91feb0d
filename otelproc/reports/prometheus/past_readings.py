"""Convert the stored series of one node's exporter to the readings of each of its GPUs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from otelproc.accounting.columns import NODE_DTYPE
from otelproc.accounting.sample_interval import add_sample_times, reset_interval_estimate
from otelproc.gpu.device import GpuDevice
from otelproc.gpu.extractors import GpuPoint, build_extractors
from otelproc.gpu.readings import COLUMN_COUNT, build_extraction_plan, extract_readings
from otelproc.reports.prometheus.exporter_series import (
    JOB_ID_METRIC,
    JOB_LABELS,
    ExporterSeries,
    match_metric,
)
from otelproc.runtime.arrays import FloatArray, IndexArray

NO_JOB = 0
_AMBIGUOUS_JOB = -1
_JOB_DEPENDENT_LABELS = (*JOB_LABELS, "job_user", "job_partition", "cluster_name")
_INTERVAL_SAMPLE_COUNT = 16


class GpuKey(NamedTuple):
    name: str
    card_id: str
    """It tells apart the GPUs that have one name, as in two clusters with the same host names."""


class GpuReadings(NamedTuple):
    """Each array has one element or row for each scrape."""

    key: GpuKey
    time_seconds: FloatArray
    readings: FloatArray
    job_ids: FloatArray
    """The job that the series name. It is NO_JOB if they name none, and negative if they name several."""
    max_gap_seconds: float
    is_estimate: bool


def is_slice(device: GpuDevice) -> bool:
    """Jobstats' exporter may distinguish a MIG slice from its GPU by nothing but its UUID."""
    return device.is_sliced or device.uuid.startswith("mig-")


def _get_gpu_key(series: ExporterSeries) -> GpuKey:
    device = series.device
    # The two dies of an MI250 have one serial number.
    card_id = (device.serial if device.vendor == "amd" else "") or device.uuid
    if not card_id:
        # Nothing shows whether a series with other labels is from a second scraper or from another host.
        ignored_labels = ("__name__", *_JOB_DEPENDENT_LABELS)
        card_id = str(sorted(pair for pair in series.labels.items() if pair[0] not in ignored_labels))
    return GpuKey(device.name, card_id)


def _parse_job_id(text: str, job_ids_by_task: Mapping[str, int]) -> int:
    if text.isdecimal() and len(text) <= 10:
        return int(text)
    return job_ids_by_task.get(text, _AMBIGUOUS_JOB)


def _add_job_ids(job_ids: FloatArray, indices: IndexArray, new_ids: FloatArray | int) -> None:
    old_ids = job_ids[indices]
    is_consistent = (old_ids == new_ids) | (new_ids == NO_JOB)
    job_ids[indices] = np.where(old_ids == NO_JOB, new_ids, np.where(is_consistent, old_ids, _AMBIGUOUS_JOB))


def _estimate_max_gap(time_seconds: FloatArray) -> float:
    """Return the longest interval between samples that the `usage` processor would interpolate."""
    nodes = np.zeros(1, NODE_DTYPE)
    reset_interval_estimate(nodes, 0)
    for sample_seconds in np.unique(time_seconds.round())[:_INTERVAL_SAMPLE_COUNT, None]:
        add_sample_times(nodes, np.array([0]), sample_seconds)
    return float(nodes["max_gap_seconds"][0])


def iter_gpu_readings(
    all_series: Sequence[ExporterSeries], job_ids_by_task: Mapping[str, int]
) -> Iterator[GpuReadings]:
    """Yield the GPUs that have no slices. `job_ids_by_task` has the job id of each ARRAY_TASK."""
    sliced_names = {series.device.name for series in all_series if is_slice(series.device)}
    time_seconds = np.unique(np.concatenate([series.time_seconds for series in all_series]))
    job_ids_by_gpu: dict[GpuKey, FloatArray] = defaultdict(lambda: np.zeros(len(time_seconds)))
    # The copies of a series, for each job and each scraper, are merged into one row.
    values_by_row_key: dict[object, FloatArray] = {}
    points: list[GpuPoint] = []
    for series in all_series:
        labels, device = series.labels, series.device
        if device.name in sliced_names:
            continue
        key = _get_gpu_key(series)
        metric_name = labels["__name__"]
        indices = time_seconds.searchsorted(series.time_seconds)
        if metric_name == JOB_ID_METRIC:
            _add_job_ids(job_ids_by_gpu[key], indices, series.values)
            continue
        for text in filter(None, map(labels.get, JOB_LABELS)):
            _add_job_ids(job_ids_by_gpu[key], indices, _parse_job_id(text, job_ids_by_task))
        matches = match_metric(device.profile_name, metric_name)
        row_key = (key, metric_name, *(mapping.matches_labels(labels) for _, _, mapping in matches))
        if row_key not in values_by_row_key:
            values_by_row_key[row_key] = np.full(len(time_seconds), np.nan)
            points.append(GpuPoint(len(points), metric_name, key.card_id, device, labels))
        values = values_by_row_key[row_key]
        values[indices] = np.fmax(values[indices], series.values)

    extractors = build_extractors(points, match_metric)
    if not (extractors and len(time_seconds)):
        return
    scrapes = list(np.column_stack(list(values_by_row_key.values())))
    plans = [build_extraction_plan(extractors)] * len(scrapes)
    readings = extract_readings(plans, scrapes, Counter()).reshape(len(scrapes), -1, COLUMN_COUNT)
    has_readings = ~np.isnan(readings).all(axis=2)
    max_gap_seconds = _estimate_max_gap(time_seconds)
    for index, extractor in enumerate(extractors):
        key = GpuKey(extractor.device.name, points[extractor.row].host)
        (rows,) = has_readings[:, index].nonzero()
        yield GpuReadings(
            key,
            time_seconds[rows],
            readings[rows, index],
            job_ids_by_gpu[key][rows],
            max_gap_seconds,
            extractor.is_shared,
        )
