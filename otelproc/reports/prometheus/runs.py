"""Reconstruct run records from the per-job series in Prometheus."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from otelproc.accounting import names
from otelproc.accounting.finding_history import StoredFinding
from otelproc.accounting.history import RunHistory, get_run_key
from otelproc.accounting.idle import MAX_EVIDENCE_AGE_SECONDS, IdleCandidate, IdleEvidence, IdleLimit
from otelproc.accounting.query import ReportQuery
from otelproc.accounting.records import (
    BUCKET_SECONDS,
    MEASURED_TOTAL_NAMES,
    PRICE_FREE,
    PRICE_MISSING,
    TIMELINE_NO_DATA,
    TIMELINE_QUANTITY_NAMES,
    GpuRecord,
    RunRecord,
    SummaryStats,
    UsageRates,
    get_bucket_end,
)
from otelproc.accounting.summary import has_all_nodes
from otelproc.reports.model import QueryError
from otelproc.reports.prometheus.client import PrometheusClient, SeriesLabels, build_selector
from otelproc.reports.prometheus.host_usage import fetch_host_usage
from otelproc.reports.prometheus.replica_merge import Totals, merge_replica_totals
from otelproc.reports.prometheus.replica_series import find_diverging_series, iter_counter_samples
from otelproc.reports.runs import RunRepository
from otelproc.slurm.model import JOB_ATTRIBUTES, JobAttributes, JobRun

_DEFAULT_LOOKBACK_SECONDS = 90 * 86400
"""Length of the time range that is searched if the query has no `since`."""
_FINAL_SAMPLE_DELAY_SECONDS = 900
"""A run's last samples can have timestamps this long after its end."""
_MIN_WINDOW_SECONDS = 180
_BOUNDARY_LOOKBACK_SECONDS = 86400
"""How far before a bucket boundary a counter's last sample is searched for."""
_LATE_SAMPLE_SECONDS = 86400
"""A late sample can increase a run's totals for this long after its end."""
_COVERAGE_TOLERANCE_SECONDS = 1
"""The allocated time advances in whole seconds, and the measured totals do not."""
_TIMELINE_STEP_COUNT = 16
_MIN_FINDING_STEP_SECONDS = 10
_MAX_FINDING_STEP_COUNT = 2000
_METRIC_SUFFIXES_BY_QUANTITY = {
    "utilization": "utilization_ratio",
    "power": "power_watts",
    "clock": "clock_hertz",
    "memory": "memory_used_bytes",
    "memory_limit": "memory_limit_bytes",
    "sm_activity": "sm_activity_ratio",
    "tensor_activity": "tensor_activity_ratio",
}


class _GpuKey(NamedTuple):
    """The labels slurm_node, gpu and slice. The last two are empty for a series about a whole node."""

    node: str
    gpu_name: str = ""
    slice_name: str = ""


class _SeriesKey(NamedTuple):
    """Identifies a per-job series, ignoring other labels such as the replica's."""

    run: JobRun
    gpu: _GpuKey
    gres_index: str = ""


type _AllocationKey = tuple[str, JobAttributes, int]
type _Conditions = list[tuple[str, list[str]]]


def _parse_integer_label(labels: SeriesLabels, name: str) -> int:
    text = labels.get(name, "")
    return int(text) if text.isdecimal() else 0


def _parse_run(labels: SeriesLabels) -> JobRun:
    return JobRun(
        labels.get("slurm_cluster", ""),
        _parse_integer_label(labels, "job_id"),
        _parse_integer_label(labels, "start"),
        _parse_integer_label(labels, "restart"),
        JobAttributes._make(labels.get(name, "") for name in JOB_ATTRIBUTES),
    )


def _parse_gpu_key(labels: SeriesLabels) -> _GpuKey:
    return _GpuKey(labels.get("slurm_node", ""), labels.get("gpu", ""), labels.get("slice", ""))


def _parse_series_key(labels: SeriesLabels) -> _SeriesKey:
    return _SeriesKey(_parse_run(labels), _parse_gpu_key(labels), labels.get("slurm_index", ""))


def _is_valid_rate(name: str, text: str) -> bool:
    try:
        value = getattr(UsageRates.from_labels({name: text}), name)
    except ValueError:
        return False
    if name == "price_status":
        return value in (PRICE_FREE, PRICE_MISSING)
    return isinstance(value, str) or UsageRates._field_defaults[name] <= value < math.inf


def _parse_rates(labels: SeriesLabels) -> UsageRates:
    rate_labels = {name: labels[name] for name in UsageRates._fields if name in labels}
    for name, text in rate_labels.items():
        if not _is_valid_rate(name, text):
            expected = f"a finite number of at least {UsageRates._field_defaults[name]}"
            if name == "price_status":
                expected = f"{PRICE_FREE} or {PRICE_MISSING}"
            raise QueryError(
                f"the label {name} of job {_parse_run(labels).job_id}'s series in Prometheus "
                f"must be {expected}, got {text!r}; check external_labels and the relabeling rules"
            )
    return UsageRates.from_labels(rate_labels)


def _build_run_conditions(run: JobRun, nodes: Iterable[str]) -> _Conditions:
    return [
        ("cluster", [run.cluster]),
        ("slurm_node", sorted(nodes)),
        ("job_id", [run.attributes.job_id]),
        ("start", [str(run.start)]),
    ]


def _set_measured_totals(gpu: GpuRecord, totals: Sequence[float]) -> None:
    gpu.observed_seconds, gpu.busy_seconds, gpu.idle_seconds, gpu.metered_seconds, gpu.energy_joules = totals


def _has_uncovered_time(gpu: GpuRecord) -> bool:
    min_seconds = gpu.get_allocated_seconds(0, math.inf) - _COVERAGE_TOLERANCE_SECONDS
    return gpu.observed_seconds < min_seconds or 0 < gpu.metered_seconds < min_seconds


def _list_timeline_edges(record: RunRecord) -> range:
    """Return the start of the first step, and the end of each step."""
    duration_seconds = math.ceil(record.end_seconds - record.run.start)
    step_seconds = max(1, math.ceil(duration_seconds / _TIMELINE_STEP_COUNT))
    return range(record.run.start, record.run.start + duration_seconds + step_seconds, step_seconds)


def _get_allocation_key(run: JobRun) -> _AllocationKey:
    """Return the key that matches `run` with its slurm_gpu_allocation series. It omits the start time."""
    return run.cluster, run.attributes, run.restart


def _build_node_conditions(record: RunRecord) -> _Conditions:
    return [("cluster", [record.run.cluster]), ("slurm_node", sorted({gpu.node for gpu in record.gpus}))]


def _parse_idle_evidence(values: Sequence[float]) -> IdleEvidence:
    """Parse one value per metric in IDLE_EVIDENCE_METRICS. Incomplete `values` count as no data."""
    if len(values) != len(names.IDLE_EVIDENCE_METRICS):
        return IdleEvidence()
    idle_seconds, verified_idle_seconds, limit = values
    if limit not in IdleLimit:
        return IdleEvidence()
    return IdleEvidence(idle_seconds, verified_idle_seconds, IdleLimit(int(limit)))


def _build_timeline(
    busy_seconds_by_step: dict[int, float], observed_seconds_by_step: dict[int, float], step_seconds: float
) -> bytes:
    """Convert the values of two cumulative counters to a utilization percentage for each step."""
    timeline = bytearray([TIMELINE_NO_DATA] * max(observed_seconds_by_step))
    for step in range(1, len(timeline) + 1):
        observed_seconds = observed_seconds_by_step.get(step, 0) - observed_seconds_by_step.get(step - 1, 0)
        if observed_seconds > 0:
            busy_seconds = busy_seconds_by_step.get(step, 0) - busy_seconds_by_step.get(step - 1, 0)
            percent = min(100, max(0, round(100 * busy_seconds / observed_seconds)))
            # If the sample interval is longer than a step, one sample covers several steps.
            covered_step_count = max(1, round(observed_seconds / step_seconds))
            first_step = max(0, step - covered_step_count)
            timeline[first_step:step] = [percent] * (step - first_step)
    return bytes(timeline)


class _RunReader:
    """Reads the runs that match `query`. Call `fetch_records` before `fetch_idle_candidates`."""

    def __init__(self, prometheus: PrometheusClient, query: ReportQuery, now_seconds: float) -> None:
        self._prometheus = prometheus
        self._query = query
        self._now_seconds = now_seconds
        self._merged_totals: dict[JobRun, dict[_SeriesKey, dict[float, Totals]]] = defaultdict(dict)
        """The cumulative totals, by time, of the GPUs that several replicas measured in turn."""
        self._allocated_nodes: dict[_AllocationKey, set[str]] = defaultdict(set)

    def _iter_selectors(self, metric_name: str) -> Iterator[str]:
        for job_attributes in self._query.job_alternatives:
            job_conditions = [(name, [value]) for name, value in job_attributes.items()]
            yield build_selector(metric_name, [*self._query.conditions, *job_conditions])

    def _fetch_maximums(
        self, metric_name: str, since_seconds: float, until_seconds: float
    ) -> list[tuple[SeriesLabels, float]]:
        window_seconds = math.ceil(until_seconds - since_seconds)
        expression = " or ".join(
            f"max_over_time({selector}[{window_seconds}s])" for selector in self._iter_selectors(metric_name)
        )
        return self._prometheus.query_instant(expression, until_seconds)

    def _fetch_final_values(
        self, metric_name: str, since_seconds: float, until_seconds: float
    ) -> dict[_SeriesKey, float]:
        """Return each series' maximum in the time range, which is the last value of one replica."""
        values: dict[_SeriesKey, float] = defaultdict(float)
        for labels, value in self._fetch_maximums(metric_name, since_seconds, until_seconds):
            key = _parse_series_key(labels)
            values[key] = max(values[key], value)
        return values

    def _fetch_allocations(
        self, since_seconds: float, until_seconds: float
    ) -> dict[_SeriesKey, tuple[SeriesLabels, float]]:
        """Return the newest labels and the allocated seconds of each GPU of each run."""
        metric_name, _ = names.COUNTER_METRICS["allocated"]
        allocations: dict[_SeriesKey, tuple[SeriesLabels, float]] = {}
        tied_keys: dict[JobRun, set[_SeriesKey]] = defaultdict(set)
        # The counter continues under new labels, so the newest labels have its highest value.
        maximums = self._fetch_maximums(metric_name, since_seconds, until_seconds)
        for labels, allocated_seconds in sorted(maximums, key=lambda maximum: -maximum[1]):
            key = _parse_series_key(labels)
            first_labels, max_seconds = allocations.setdefault(key, (labels, allocated_seconds))
            if allocated_seconds == max_seconds and any(
                labels.get(name) != first_labels.get(name) for name in UsageRates._fields
            ):
                tied_keys[key.run].add(key)
        for run, keys in tied_keys.items():
            selector = build_selector(metric_name, _build_run_conditions(run, {key.gpu.node for key in keys}))
            min_end_seconds = run.start + min(allocations[key][1] for key in keys)
            all_series = self._prometheus.fetch_samples(
                selector, min_end_seconds - _MIN_WINDOW_SECONDS, until_seconds
            )
            for series in sorted(all_series, key=lambda series: max(series.iter_samples(), default=())):
                if (key := _parse_series_key(series.labels)) in keys:
                    allocations[key] = (series.labels, allocations[key][1])
        return allocations

    def _compute_time_range(self, is_clipped: bool) -> tuple[float, float]:
        """Return the start and end of the range that has the final samples of the query's runs."""
        query = self._query
        until_seconds = self._now_seconds
        if is_clipped:
            until_seconds = min(until_seconds, query.until + BUCKET_SECONDS + _FINAL_SAMPLE_DELAY_SECONDS)
        if query.since:
            since_seconds = query.since - _FINAL_SAMPLE_DELAY_SECONDS
        else:
            since_seconds = min(self._now_seconds, query.until) - _DEFAULT_LOOKBACK_SECONDS
        return min(since_seconds, until_seconds - _MIN_WINDOW_SECONDS), until_seconds

    def _load_allocated_nodes(self) -> None:
        expression = " or ".join(self._iter_selectors("slurm_gpu_allocation"))
        for labels, _ in self._prometheus.query_instant(expression, self._now_seconds):
            allocation_key = _get_allocation_key(_parse_run(labels))
            self._allocated_nodes[allocation_key].add(labels.get("slurm_node", ""))

    def _build_gpu_record(
        self,
        key: _SeriesKey,
        labels: SeriesLabels,
        allocated_seconds: float,
        end_seconds: float,
        memory_peak_bytes: float,
        measured_totals: Sequence[float],
    ) -> GpuRecord:
        duration_seconds = end_seconds - key.run.start
        share = allocated_seconds / duration_seconds if duration_seconds > 0 else 1
        gpu = GpuRecord(
            key.gpu.node,
            int(key.gres_index or 0),
            labels.get("gpu_type", ""),
            _parse_rates(labels),
            {0: (key.run.start, end_seconds, share)},
            key.gpu.gpu_name,
            key.gpu.slice_name,
        )
        _set_measured_totals(gpu, measured_totals)
        gpu.is_estimate = "estimate" in labels
        if memory_peak_bytes or gpu.observed_seconds:
            gpu.stats_by_quantity["memory"] = SummaryStats(memory_peak_bytes, memory_peak_bytes, 0, 0)
        return gpu

    def fetch_records(self, is_clipped: bool) -> list[RunRecord]:
        since_seconds, until_seconds = self._compute_time_range(is_clipped)
        allocations = self._fetch_allocations(since_seconds, until_seconds)
        counters = [
            self._fetch_final_values(names.COUNTER_METRICS[total_name][0], since_seconds, until_seconds)
            for total_name in MEASURED_TOTAL_NAMES
        ]
        memory_peaks = self._fetch_final_values(names.MEMORY_PEAK_METRIC[0], since_seconds, until_seconds)
        end_times = self._fetch_final_values(names.END_TIME_METRIC[0], since_seconds, until_seconds)
        self._load_allocated_nodes()
        records: dict[JobRun, RunRecord] = {}
        gpus: dict[_SeriesKey, GpuRecord] = {}
        for key, (labels, allocated_seconds) in allocations.items():
            run = key.run
            node_key = _SeriesKey(run, _GpuKey(key.gpu.node))
            end_seconds = max(run.start, end_times.get(node_key, run.start + allocated_seconds))
            record = records.setdefault(run, RunRecord(run))
            totals = [counter[key] for counter in counters]
            gpus[key] = self._build_gpu_record(
                key, labels, allocated_seconds, end_seconds, memory_peaks[key], totals
            )
            record.gpus.append(gpus[key])
            record.end_seconds = max(record.end_seconds, end_seconds)
        for run, record in records.items():
            is_recent = until_seconds - record.end_seconds < _FINAL_SAMPLE_DELAY_SECONDS
            record.is_running = is_recent and _get_allocation_key(run) in self._allocated_nodes
        boundaries = self._list_bucket_boundaries(until_seconds) if is_clipped else []
        for (run, node), node_gpus in self._find_moved_gpus(gpus, until_seconds).items():
            times_seconds = [*boundaries, *_list_timeline_edges(records[run]), math.inf]
            last_seconds = min(until_seconds, records[run].end_seconds + _LATE_SAMPLE_SECONDS)
            self._merge_replicas(run, node, node_gpus, times_seconds, last_seconds)
        if is_clipped:
            self._load_buckets(records, boundaries)
        return list(records.values())

    def _find_moved_gpus(
        self, gpus: dict[_SeriesKey, GpuRecord], until_seconds: float
    ) -> dict[tuple[JobRun, str], dict[_SeriesKey, GpuRecord]]:
        """Return, by run and node, the GPUs whose uncovered time another replica may have measured."""
        moved_gpus: dict[tuple[JobRun, str], dict[_SeriesKey, GpuRecord]] = defaultdict(dict)
        if incomplete_keys := {key for key, gpu in gpus.items() if _has_uncovered_time(gpu)}:
            since_seconds = min(key.run.start for key in incomplete_keys) - _MIN_WINDOW_SECONDS
            for labels in find_diverging_series(
                self._prometheus, self._iter_selectors, since_seconds, until_seconds
            ):
                if (key := _parse_series_key(labels)) in incomplete_keys:
                    moved_gpus[key.run, key.gpu.node][key] = gpus[key]
        return moved_gpus

    def _merge_replicas(
        self,
        run: JobRun,
        node: str,
        gpus: dict[_SeriesKey, GpuRecord],
        times_seconds: Sequence[float],
        until_seconds: float,
    ) -> None:
        """Replace the totals of each of `gpus` whose replicas together cover more time than any one."""
        samples_by_key = defaultdict(list)
        for labels, samples in iter_counter_samples(
            self._prometheus, _build_run_conditions(run, [node]), run.start, until_seconds
        ):
            samples_by_key[_parse_series_key(labels)].append(samples)
        for key, gpu in gpus.items():
            totals_by_time = merge_replica_totals(
                samples_by_key[key], gpu.allocation_intervals[0], times_seconds
            )
            observed_seconds, _, _, metered_seconds, _ = totals_by_time[math.inf]
            added_seconds = observed_seconds + metered_seconds - gpu.observed_seconds - gpu.metered_seconds
            if added_seconds > _COVERAGE_TOLERANCE_SECONDS:
                _set_measured_totals(gpu, totals_by_time[math.inf])
                self._merged_totals[run][key] = totals_by_time

    def _list_bucket_boundaries(self, until_seconds: float) -> list[int]:
        """Return the start and end times of the buckets in which the report clips runs."""
        boundaries: set[int] = set()
        for edge_seconds in self._query.boundaries:
            if 0 < edge_seconds < until_seconds:
                bucket_end_seconds = get_bucket_end(edge_seconds)
                boundaries.update((bucket_end_seconds - BUCKET_SECONDS, bucket_end_seconds))
        return sorted(boundary for boundary in boundaries if boundary < until_seconds)

    def _fetch_totals_at(self, runs: Sequence[JobRun], time_seconds: int) -> dict[JobRun, list[float]]:
        """Return each run's cumulative totals at `time_seconds`, in the order of MEASURED_TOTAL_NAMES."""
        totals_by_run = {run: [0.0] * len(MEASURED_TOTAL_NAMES) for run in runs}
        since_seconds = time_seconds - _BOUNDARY_LOOKBACK_SECONDS
        for index, total_name in enumerate(MEASURED_TOTAL_NAMES):
            metric_name, _ = names.COUNTER_METRICS[total_name]
            for key, value in self._fetch_final_values(metric_name, since_seconds, time_seconds).items():
                if key.run in totals_by_run and key not in self._merged_totals[key.run]:
                    totals_by_run[key.run][index] += value
            for run, totals in totals_by_run.items():
                totals[index] += sum(
                    merged[time_seconds][index] for merged in self._merged_totals[run].values()
                )
        return totals_by_run

    def _load_buckets(self, records: dict[JobRun, RunRecord], boundaries: Iterable[int]) -> None:
        """Split each record's totals into buckets, but only at `boundaries`."""
        assigned_totals = {run: [0.0] * len(MEASURED_TOTAL_NAMES) for run in records}

        def add_increase(run: JobRun, bucket_end_seconds: int, cumulative_totals: list[float]) -> None:
            previous_totals = assigned_totals[run]
            current_totals = list(map(max, cumulative_totals, previous_totals, strict=False))
            increases = [
                current - previous for current, previous in zip(current_totals, previous_totals, strict=True)
            ]
            records[run].add_to_bucket(bucket_end_seconds, increases)
            assigned_totals[run] = current_totals

        for boundary_seconds in boundaries:
            active_runs = [
                run for run, record in records.items() if run.start < boundary_seconds < record.end_seconds
            ]
            if active_runs:
                for run, totals in self._fetch_totals_at(active_runs, boundary_seconds).items():
                    add_increase(run, boundary_seconds, totals)
        for run, record in records.items():
            gpu_totals = [gpu.measured_totals for gpu in record.gpus]
            final_totals = [sum(values) for values in zip(*gpu_totals, strict=True)]
            add_increase(run, get_bucket_end(record.end_seconds), final_totals)

    def fetch_idle_candidates(self, records: Sequence[RunRecord]) -> list[IdleCandidate]:
        evidence_values: dict[tuple[JobRun, str], list[float]] = defaultdict(list)
        het_jobs: dict[JobRun, tuple[str, int]] = {}
        for metric_name, _ in names.IDLE_EVIDENCE_METRICS:
            expression = " or ".join(
                f"last_over_time({selector}[{MAX_EVIDENCE_AGE_SECONDS}s])"
                for selector in self._iter_selectors(metric_name)
            )
            # If several replicas report a run, the one that observed the least idle time is used.
            minimums: dict[tuple[JobRun, str], float] = {}
            for labels, value in self._prometheus.query_instant(expression, self._now_seconds):
                run = _parse_run(labels)
                node = labels.get("slurm_node", "")
                minimums[run, node] = min(value, minimums.get((run, node), value))
                if "het_job_id" in labels:
                    het_jobs[run] = (labels["het_job_id"], int(labels.get("het_parts", 0)))
            for run_and_node, value in minimums.items():
                evidence_values[run_and_node].append(value)
        candidates = []
        for record in records:
            if not record.is_running:
                continue
            run = record.run
            nodes = self._allocated_nodes[_get_allocation_key(run)]
            evidence = [_parse_idle_evidence(evidence_values[run, node]) for node in nodes]
            het_job_id, het_part_count = het_jobs.get(run, ("", 0))
            candidates.append(
                IdleCandidate(get_run_key(run), evidence, has_all_nodes(record), het_job_id, het_part_count)
            )
        return candidates

    def fetch_findings(self, records: Sequence[RunRecord]) -> list[StoredFinding]:
        """Return the findings on the runs' GPUs and nodes. Prometheus does not have their messages."""
        return [finding for record in records for finding in self._iter_run_findings(record)]

    def _iter_run_findings(self, record: RunRecord) -> Iterator[StoredFinding]:
        run = record.run
        run_keys = {_GpuKey(gpu.node) for gpu in record.gpus}
        run_keys |= {_GpuKey(gpu.node, gpu.gpu_name, gpu.slice_name) for gpu in record.gpus if gpu.gpu_name}
        duration_seconds = record.end_seconds - run.start
        step_seconds = max(_MIN_FINDING_STEP_SECONDS, math.ceil(duration_seconds / _MAX_FINDING_STEP_COUNT))
        step_count = int(duration_seconds) // step_seconds
        selector = build_selector("slurm_gpu_health", _build_node_conditions(record))
        # Levels 1 (warning) and 2 (critical) are findings; 0 is ok and 3 is unknown.
        expression = f"max by (slurm_node, gpu, slice, check) ({selector} > 0 < 3)"
        result = self._prometheus.query_range(expression, run.start, step_seconds, step_count)
        for labels, levels_by_step in result:
            key = _parse_gpu_key(labels)
            if key not in run_keys:
                continue
            gpu_name = "/".join(filter(None, (key.gpu_name, key.slice_name)))
            check = labels.get("check", "")
            level = int(max(levels_by_step.values()))
            start_seconds = run.start + min(levels_by_step) * step_seconds
            end_seconds = run.start + max(levels_by_step) * step_seconds
            yield StoredFinding(run.cluster, key.node, gpu_name, check, start_seconds, level, "", end_seconds)

    def load_detail(self, record: RunRecord) -> None:
        """Add each GPU's statistics and timelines to `record`."""
        if record.end_seconds - record.run.start < 1:
            return
        gpus = {_GpuKey(gpu.node, gpu.gpu_name, gpu.slice_name): gpu for gpu in record.gpus}
        self._load_stats(record, gpus)
        self._load_counter_timelines(record, gpus)
        if self._query.timelines:
            self._load_gauge_timelines(record, gpus)
        record.host_usage_by_node = fetch_host_usage(self._prometheus, record)

    def _fetch_values_by_gpu(
        self, aggregation: str, vector: str, time_seconds: float
    ) -> dict[_GpuKey, float]:
        expression = f"{aggregation} by (slurm_node, gpu, slice) ({vector})"
        result = self._prometheus.query_instant(expression, time_seconds)
        return {_parse_gpu_key(labels): value for labels, value in result}

    def _load_stats(self, record: RunRecord, gpus: dict[_GpuKey, GpuRecord]) -> None:
        conditions = _build_node_conditions(record)
        # Allocations are half-open intervals, so a sample at the end time is not this run's.
        until_seconds = self._now_seconds if record.is_running else record.end_seconds - 0.001
        window_ms = round((until_seconds - record.run.start) * 1000)
        for quantity, metric_suffix in _METRIC_SUFFIXES_BY_QUANTITY.items():
            selector = build_selector(f"slurm_gpu_{metric_suffix}", conditions)
            samples = f"{selector}[{window_ms}ms]"
            minimums = self._fetch_values_by_gpu("min", f"min_over_time({samples})", until_seconds)
            maximums = self._fetch_values_by_gpu("max", f"max_over_time({samples})", until_seconds)
            sums = self._fetch_values_by_gpu("sum", f"sum_over_time({samples})", until_seconds)
            counts = self._fetch_values_by_gpu("sum", f"count_over_time({samples})", until_seconds)
            for key in gpus.keys() & minimums.keys() & maximums.keys() & sums.keys() & counts.keys():
                stats = gpus[key].stats_by_quantity
                # The peak from the per-job memory series takes precedence over that of the raw readings.
                maximum = stats[quantity].maximum if quantity in stats else maximums[key]
                stats[quantity] = SummaryStats(minimums[key], maximum, sums[key], counts[key])

    def _load_gauge_timelines(self, record: RunRecord, gpus: dict[_GpuKey, GpuRecord]) -> None:
        """Replace the timelines of each GPU that has the series of the `gpu` processor."""
        # These modules load NumPy, which would delay every other report.
        from otelproc.accounting.timeline import compute_step_seconds
        from otelproc.reports.prometheus.step_means import fetch_step_means, set_step_means

        conditions = _build_node_conditions(record)
        selectors = [
            build_selector(f"slurm_gpu_{_METRIC_SUFFIXES_BY_QUANTITY[quantity]}", conditions)
            for quantity in TIMELINE_QUANTITY_NAMES
        ]
        step_seconds = compute_step_seconds(record.end_seconds - record.run.start)
        for labels, step_means in fetch_step_means(
            self._prometheus, selectors, record.run.start, record.end_seconds, step_seconds
        ).items():
            if gpu := gpus.get(_GpuKey(*labels)):
                set_step_means(gpu, step_means, step_seconds)

    def _load_counter_timelines(self, record: RunRecord, gpus: dict[_GpuKey, GpuRecord]) -> None:
        """Set a coarse utilization timeline, which needs only the per-job series."""
        run = record.run
        edges_seconds = _list_timeline_edges(record)
        step_seconds = edges_seconds.step
        conditions = _build_run_conditions(run, {gpu.node for gpu in record.gpus})

        def fetch_counter(total_name: str) -> dict[_GpuKey, dict[int, float]]:
            selector = build_selector(names.COUNTER_METRICS[total_name][0], conditions)
            samples = f"{selector}[{step_seconds + _FINAL_SAMPLE_DELAY_SECONDS}s]"
            expression = f"max by (slurm_node, gpu, slice) (max_over_time({samples}))"
            result = self._prometheus.query_range(expression, run.start, step_seconds, len(edges_seconds) - 1)
            counters = {_parse_gpu_key(labels): values_by_step for labels, values_by_step in result}
            index = MEASURED_TOTAL_NAMES.index(total_name)
            for key, totals_by_time in self._merged_totals[run].items():
                counters[key.gpu] = dict(enumerate(totals_by_time[edge][index] for edge in edges_seconds))
            return counters

        busy_seconds = fetch_counter("busy")
        observed_seconds = fetch_counter("observed")
        for key in gpus.keys() & busy_seconds.keys() & observed_seconds.keys():
            _, _, share = gpus[key].allocation_intervals[0]
            gpus[key].timeline_step_seconds = step_seconds
            gpus[key].utilization_timeline = _build_timeline(
                busy_seconds[key], observed_seconds[key], step_seconds * share
            )


def fetch_runs(
    prometheus: PrometheusClient, query: ReportQuery, now_seconds: float, *, is_clipped: bool
) -> RunRepository:
    """Fetch the runs that match `query`. Set `is_clipped` if totals will be clipped to its time range."""
    reader = _RunReader(prometheus, query, now_seconds)
    records = reader.fetch_records(is_clipped)
    candidates = reader.fetch_idle_candidates(records) if query.idle_for else []
    return RunRepository(
        query, RunHistory.create_empty(), records, candidates, reader.fetch_findings, reader.load_detail
    )
