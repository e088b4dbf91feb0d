"""Find and fetch the per-job counters of the GPUs that several replicas measured in turn."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from otelproc.accounting.names import COUNTER_METRICS
from otelproc.accounting.records import MEASURED_TOTAL_NAMES, UsageRates
from otelproc.reports.prometheus.client import PrometheusClient, SeriesLabels, build_selector
from otelproc.reports.prometheus.replica_merge import CounterSample
from otelproc.slurm.model import JOB_ATTRIBUTES

_KEY_LABELS = ("slurm_cluster", "slurm_node", "gpu", "slice", "slurm_index", "start", "restart")
_VARIABLE_LABELS = frozenset(("__name__", "gpu_type", "estimate", *UsageRates._fields))
"""One replica's counter continues under other values of these labels."""
_METRIC_NAMES = [COUNTER_METRICS[name][0] for name in MEASURED_TOTAL_NAMES]
_QUERY_SECONDS = 86400
_MIN_DEVIATION_SECONDS = 0.01


def find_diverging_series(
    prometheus: PrometheusClient,
    iter_selectors: Callable[[str], Iterable[str]],
    since_seconds: float,
    until_seconds: float,
) -> Iterator[SeriesLabels]:
    """Yield the labels of each GPU and run whose counters decreased, or differ between its label sets."""
    grouping = f"by ({','.join((*_KEY_LABELS, *JOB_ATTRIBUTES))})"
    window = f"[{math.ceil(until_seconds - since_seconds)}s]"
    for total_name in ("observed", "metered"):
        expression = " or ".join(
            f"sum {grouping} (resets({selector}{window})) > 0 "
            f"or stddev {grouping} (avg_over_time({selector}{window})) > {_MIN_DEVIATION_SECONDS}"
            for selector in iter_selectors(COUNTER_METRICS[total_name][0])
        )
        yield from (labels for labels, _ in prometheus.query_instant(expression, until_seconds))


def iter_counter_samples(
    prometheus: PrometheusClient,
    conditions: Iterable[tuple[str, Sequence[str]]],
    since_seconds: float,
    until_seconds: float,
) -> Iterator[tuple[SeriesLabels, list[CounterSample]]]:
    """Yield each label set that matches `conditions`, with its samples that have all measured totals."""
    selector = build_selector("", [("__name__", _METRIC_NAMES), *conditions])
    columns_by_labels: dict[frozenset[tuple[str, str]], dict[str, dict[float, float]]] = defaultdict(
        lambda: {name: {} for name in _METRIC_NAMES}
    )
    for window_seconds in range(int(since_seconds), math.ceil(until_seconds), _QUERY_SECONDS):
        window_end_seconds = min(until_seconds, window_seconds + _QUERY_SECONDS)
        for series in prometheus.fetch_samples(selector, window_seconds, window_end_seconds):
            label_set = frozenset(pair for pair in series.labels.items() if pair[0] not in _VARIABLE_LABELS)
            columns_by_labels[label_set][series.labels["__name__"]].update(series.iter_samples())
    for label_set, columns_by_name in columns_by_labels.items():
        columns = columns_by_name.values()
        times_seconds = sorted(set.intersection(*map(set, columns)))
        totals = zip(*(map(column.__getitem__, times_seconds) for column in columns), strict=True)
        yield dict(label_set), list(zip(times_seconds, totals, strict=True))
