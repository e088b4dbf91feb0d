"""Measure runs from before the install, with the exporter series that Prometheus stored.

A GPU's readings count for a run if the run held all GPUs of its nodes, or if the series name its job. The
samples are read for a few nodes and hours at a time, so no query depends on the number of runs.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

import numpy as np

from otelproc.accounting.imported_run import ImportedRun
from otelproc.accounting.records import GpuRecord
from otelproc.gpu.quantities import STUCK_COUNTER_SECONDS
from otelproc.reports.gpus import get_natural_sort_key
from otelproc.reports.model import QueryError
from otelproc.reports.prometheus.client import PrometheusClient
from otelproc.reports.prometheus.exporter_series import ExporterSeries, ExporterSeriesSource
from otelproc.reports.prometheus.past_readings import NO_JOB, GpuKey, is_slice, iter_gpu_readings
from otelproc.reports.prometheus.past_totals import (
    GpuSamples,
    GpuTotals,
    build_gpu_samples,
    list_bucket_edges,
)
from otelproc.runtime.arrays import FloatArray
from otelproc.slurm.clients.sacct_runs import SacctRun
from otelproc.slurm.hostlist import HostlistError
from otelproc.slurm.model import SlurmNode, expand_nodes
from otelproc.slurm.node_registry import NodeRegistry
from otelproc.slurm.tres import count_gpus_by_type, count_shared_units

_MAX_GPUS_PER_QUERY = 64
_QUERY_SECONDS = 4 * 3600
"""With 7 series for each GPU and a sample every second, a query returns under 7 million samples."""
_RETIRED_NODE_GPU_COUNT = 8
"""The assumed size of a node that Slurm no longer has. It affects only the size of queries."""
_LOOKBACK_SECONDS = 600
"""Samples before and after a time range show the sample interval, and which readings are repeated."""
_LOOKAHEAD_SECONDS = 2 * STUCK_COUNTER_SECONDS
_MIG_TYPE_PATTERN = re.compile(r"[0-9]g\.[0-9]+gb", re.IGNORECASE)


class UnmeasuredReason(StrEnum):
    PARTIAL_GPU = "the job used MIG slices, partitions, shards or MPS"
    SHARED_NODE = "the job did not hold whole nodes, and no series names it"
    AMBIGUOUS_HOST = "several hosts or GPUs in Prometheus have the same name"
    GPU_COUNT = "the number of GPUs in Prometheus differs from the job's"
    NO_SAMPLES = "Prometheus has no usable samples of the job's nodes"


class _Evidence(Enum):
    """What shows that a GPU belonged to a run, in order of preference."""

    WHOLE_NODES = auto()
    JOB_ID = auto()


@dataclass(slots=True)
class _Measurement:
    """What one type of evidence attributes to a run."""

    gpus: list[GpuRecord] = field(default_factory=list)
    bucket_totals: FloatArray | None = None
    gpu_count: int = 0
    """It includes GPUs that have no totals. For WHOLE_NODES, it counts only those of retired nodes."""
    retired_node_count: int = 0
    """The number of retired nodes whose GPUs are in `gpu_count`."""
    rejection: UnmeasuredReason | None = None


@dataclass(eq=False, slots=True)
class _Run:
    source: SacctRun
    job_id: int
    start_seconds: int
    end_seconds: int
    nodes: Sequence[str]
    gpu_count: int
    measurements: dict[_Evidence, _Measurement] = field(default_factory=dict)
    """It has an entry for each type of evidence that may apply."""
    reason: UnmeasuredReason = UnmeasuredReason.NO_SAMPLES
    """Why the run has no GPUs in the result, unless a measurement was rejected."""


def _parse_run(source: SacctRun) -> _Run:
    job_id = source.attributes.job_id
    try:
        nodes = expand_nodes(source.nodes) if source.nodes else []
    except HostlistError as error:
        raise QueryError(f"sacct has an invalid node list for job {job_id}: {error}") from None
    return _Run(
        source,
        int(job_id) if job_id.isdecimal() else NO_JOB,
        max(source.start_seconds, source.submit_seconds),
        source.end_seconds,
        nodes,
        sum(count_gpus_by_type(source.details.tres).values()),
    )


def _find_overlapping_runs(runs: Iterable[_Run]) -> Iterator[_Run]:
    """Yield those of one node's `runs` that overlap another. They must be in order of their start."""
    latest_run = None
    for run in runs:
        if latest_run and run.start_seconds < latest_run.end_seconds:
            yield from (latest_run, run)
        if not latest_run or run.end_seconds > latest_run.end_seconds:
            latest_run = run


class _NodeUsage:
    """The totals of one node's runs. Each exporter, named by its profile, is accumulated separately."""

    def __init__(self, name: str, slurm_gpu_count: int | None, runs: Sequence[_Run]) -> None:
        self.name = name
        self.slurm_gpu_count = slurm_gpu_count
        self.runs = runs
        self._job_ids_by_task = {
            f"{attributes.array_job_id}_{attributes.array_task_id}": run.job_id
            for run in runs
            if (attributes := run.source.attributes).array_job_id
        }
        self._has_slices = False
        self._gpu_names_by_profile: dict[str, set[str]] = defaultdict(set)
        self._totals: dict[tuple[_Run, _Evidence], dict[str, dict[GpuKey, GpuTotals]]] = defaultdict(dict)

    def add_series(
        self, all_series: Iterable[ExporterSeries], runs: Sequence[_Run], time_range: tuple[int, int]
    ) -> None:
        """Add the samples in the half-open `time_range` to the totals of `runs`."""
        series_by_profile: dict[str, list[ExporterSeries]] = defaultdict(list)
        for series in all_series:
            series_by_profile[series.device.profile_name].append(series)
            self._gpu_names_by_profile[series.device.profile_name].add(series.device.name)
            self._has_slices |= is_slice(series.device)
        run_ranges = np.clip([(run.start_seconds, run.end_seconds) for run in runs], *time_range)
        for profile_name, profile_series in series_by_profile.items():
            for readings in iter_gpu_readings(profile_series, self._job_ids_by_task):
                samples = build_gpu_samples(readings)
                row_ranges = readings.time_seconds.searchsorted(run_ranges).tolist()
                for run, (first_row, end_row) in zip(runs, row_ranges, strict=True):
                    if first_row < end_row:
                        self._add_samples(run, profile_name, samples, slice(first_row, end_row))

    def _add_samples(self, run: _Run, profile_name: str, samples: GpuSamples, rows: slice) -> None:
        key = samples.source.key
        job_ids = samples.source.job_ids[rows]
        has_job_id = job_ids == run.job_id
        for evidence in run.measurements:
            totals_by_gpu = self._totals[run, evidence].setdefault(profile_name, {})
            if key not in totals_by_gpu:
                if evidence is _Evidence.JOB_ID and not has_job_id.any():
                    continue
                totals_by_gpu[key] = GpuTotals(run.start_seconds, run.end_seconds)
            is_attributed = has_job_id if evidence is _Evidence.JOB_ID else has_job_id | (job_ids == NO_JOB)
            totals_by_gpu[key].add_samples(samples, rows, is_attributed)

    def finalize_measurements(self) -> None:
        reported_count = max(map(len, self._gpu_names_by_profile.values()), default=0)
        for run in self.runs:
            for evidence, measurement in run.measurements.items():
                totals_by_profile = self._totals.pop((run, evidence), {})
                candidates = list(totals_by_profile.values())
                if any(len({key.name for key in gpus}) < len(gpus) for gpus in candidates):
                    measurement.rejection = UnmeasuredReason.AMBIGUOUS_HOST
                elif evidence is _Evidence.JOB_ID:
                    measurement.gpu_count += max(map(len, candidates), default=0)
                elif self._has_slices:
                    measurement.rejection = UnmeasuredReason.PARTIAL_GPU
                elif self.slurm_gpu_count is None:
                    measurement.gpu_count += reported_count
                    measurement.retired_node_count += bool(reported_count)
                elif reported_count > self.slurm_gpu_count:
                    measurement.rejection = UnmeasuredReason.GPU_COUNT
                elif 0 < reported_count < self.slurm_gpu_count:
                    # This does not contradict the GPU counts of the run's other nodes.
                    run.reason = UnmeasuredReason.GPU_COUNT
                    continue
                if candidates and not measurement.rejection:
                    self._add_best_candidate(measurement, candidates)

    def _add_best_candidate(
        self, measurement: _Measurement, candidates: Iterable[Mapping[GpuKey, GpuTotals]]
    ) -> None:
        """Add the GPUs of the exporter that covers the most time."""
        results = []
        for totals_by_gpu in candidates:
            keys = sorted(totals_by_gpu, key=lambda key: get_natural_sort_key(key.name))
            gpus = [
                totals_by_gpu[key].finalize_record(self.name, gres_index, key.name)
                for gres_index, key in enumerate(keys)
            ]
            covered_seconds = sum(gpu.observed_seconds + gpu.metered_seconds for gpu in gpus)
            results.append((covered_seconds, gpus, totals_by_gpu))
        _, gpus, totals_by_gpu = max(results, key=lambda result: result[0])
        measurement.gpus += [gpu for gpu in gpus if gpu.observed_seconds or gpu.metered_seconds]
        for totals in totals_by_gpu.values():
            if measurement.bucket_totals is None:
                measurement.bucket_totals = totals.bucket_totals
            else:
                measurement.bucket_totals += totals.bucket_totals


def _iter_node_batches(nodes: Iterable[_NodeUsage]) -> Iterator[list[_NodeUsage]]:
    batch: list[_NodeUsage] = []
    batch_gpu_count = 0
    for node in nodes:
        gpu_count = node.slurm_gpu_count or _RETIRED_NODE_GPU_COUNT
        if batch and batch_gpu_count + gpu_count > _MAX_GPUS_PER_QUERY:
            yield batch
            batch, batch_gpu_count = [], 0
        batch.append(node)
        batch_gpu_count += gpu_count
    if batch:
        yield batch


def _measure_nodes(source: ExporterSeriesSource, nodes: Sequence[_NodeUsage]) -> None:
    runs_by_window: dict[int, dict[_NodeUsage, list[_Run]]] = defaultdict(lambda: defaultdict(list))
    for node in nodes:
        for run in node.runs:
            first_seconds = run.start_seconds // _QUERY_SECONDS * _QUERY_SECONDS
            for window_seconds in range(first_seconds, run.end_seconds, _QUERY_SECONDS):
                runs_by_window[window_seconds][node].append(run)
    for window_seconds, runs_by_node in sorted(runs_by_window.items()):
        runs = [run for node_runs in runs_by_node.values() for run in node_runs]
        since_seconds = max(window_seconds, min(run.start_seconds for run in runs))
        until_seconds = min(window_seconds + _QUERY_SECONDS, max(run.end_seconds for run in runs))
        series_by_node = source.fetch_series(
            [node.name for node in runs_by_node],
            since_seconds - _LOOKBACK_SECONDS,
            until_seconds + _LOOKAHEAD_SECONDS,
        )
        for node, node_runs in runs_by_node.items():
            node.add_series(series_by_node.pop(node.name), node_runs, (since_seconds, until_seconds))
    for node in nodes:
        node.finalize_measurements()


class PastUsageReader:
    """`gpu_counts_by_node` has Slurm's present GPU counts, and can lack retired nodes.

    `cluster` is Slurm's name for the cluster. With `slurm_nodes`, series that have a node's NodeHostname or
    NodeAddr instead of its name are found too.
    """

    def __init__(
        self,
        prometheus: PrometheusClient,
        gpu_counts_by_node: Mapping[str, int],
        *,
        cluster: str = "",
        slurm_nodes: Iterable[SlurmNode] = (),
    ) -> None:
        self._prometheus = prometheus
        self._gpu_counts_by_node = gpu_counts_by_node
        self._node_registry = NodeRegistry({}, cluster)
        self._node_registry.replace_nodes(slurm_nodes)
        self._register_nodes(gpu_counts_by_node)
        self.unmeasured_run_counts: Counter[UnmeasuredReason] = Counter()
        """The runs with GPUs for which `measure_runs` has returned no measurement."""

    def _register_nodes(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._node_registry.nodes:
                self._node_registry.add_node(SlurmNode(name))

    def measure_runs(self, runs: Sequence[SacctRun]) -> list[ImportedRun]:
        """Return one element for each of `runs`. Raise QueryError if a query fails."""
        parsed_runs = list(map(_parse_run, runs))
        gpu_runs = [
            run for run in parsed_runs if run.source.has_gpus and 0 < run.start_seconds < run.end_seconds
        ]
        if gpu_runs:
            self._load_measurements(sorted(gpu_runs, key=lambda run: run.start_seconds))
        return list(map(self._build_imported_run, parsed_runs))

    def _load_measurements(self, runs: Sequence[_Run]) -> None:
        """`runs` are in order of their start, so the nodes of long runs share their queries."""
        runs_by_node: dict[str, list[_Run]] = defaultdict(list)
        for run in runs:
            for name in run.nodes:
                runs_by_node[name].append(run)
        self._register_nodes(runs_by_node)
        source = ExporterSeriesSource(
            self._prometheus, self._node_registry, runs[0].start_seconds, max(run.end_seconds for run in runs)
        )
        overlapping_runs = {
            run for node_runs in runs_by_node.values() for run in _find_overlapping_runs(node_runs)
        }
        for run in runs:
            self._select_evidence(run, source, is_overlapping=run in overlapping_runs)
        nodes = (
            _NodeUsage(name, self._gpu_counts_by_node.get(name), measurable_runs)
            for name, node_runs in runs_by_node.items()
            if source.has_node(name) and (measurable_runs := [run for run in node_runs if run.measurements])
        )
        for batch in _iter_node_batches(nodes):
            _measure_nodes(source, batch)

    def _count_retired_nodes_and_gpus(self, run: _Run) -> tuple[int, int]:
        """Return the number of the run's retired nodes, and of their GPUs if the run held whole nodes."""
        gpu_counts = [
            self._gpu_counts_by_node[name] for name in run.nodes if name in self._gpu_counts_by_node
        ]
        return len(run.nodes) - len(gpu_counts), run.gpu_count - sum(gpu_counts)

    def _select_evidence(self, run: _Run, source: ExporterSeriesSource, *, is_overlapping: bool) -> None:
        tres = run.source.details.tres
        if count_shared_units(tres) or any(map(_MIG_TYPE_PATTERN.search, count_gpus_by_type(tres))):
            run.reason = UnmeasuredReason.PARTIAL_GPU
            return
        if not source.ambiguous_nodes.isdisjoint(run.nodes):
            run.reason = UnmeasuredReason.AMBIGUOUS_HOST
            return
        retired_node_count, retired_gpu_count = self._count_retired_nodes_and_gpus(run)
        is_count_possible = (
            retired_gpu_count >= retired_node_count if retired_node_count else retired_gpu_count == 0
        )
        if is_count_possible and not is_overlapping:
            run.measurements[_Evidence.WHOLE_NODES] = _Measurement()
        else:
            run.reason = UnmeasuredReason.SHARED_NODE
        if source.has_job_ids and run.job_id != NO_JOB:
            run.measurements[_Evidence.JOB_ID] = _Measurement()

    def _build_imported_run(self, run: _Run) -> ImportedRun:
        reason = run.reason
        for evidence, measurement in run.measurements.items():
            if evidence is _Evidence.WHOLE_NODES:
                reported_counts = (measurement.retired_node_count, measurement.gpu_count)
                is_count_valid = reported_counts == self._count_retired_nodes_and_gpus(run)
            else:
                is_count_valid = measurement.gpu_count <= run.gpu_count
            if measurement.rejection:
                reason = measurement.rejection
            elif measurement.gpus and not is_count_valid:
                reason = UnmeasuredReason.GPU_COUNT
            elif measurement.gpus and measurement.bucket_totals is not None:
                bucket_ends = list_bucket_edges(run.start_seconds, run.end_seconds)[1:]
                buckets = zip(bucket_ends, measurement.bucket_totals.tolist(), strict=True)
                return ImportedRun(
                    run.source, measurement.gpus, {end: totals for end, totals in buckets if any(totals)}
                )
        if run.source.has_gpus:
            self.unmeasured_run_counts[reason] += 1
        return ImportedRun(run.source)
