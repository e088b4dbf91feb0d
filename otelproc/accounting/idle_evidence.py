"""Measure the IdleEvidence of many runs at once, for both the series and the reports."""

import numpy as np

from otelproc.accounting.gaps import get_outage_ends
from otelproc.accounting.idle import IdleEvidence, IdleLimit
from otelproc.accounting.store import UsageStore
from otelproc.runtime.arrays import BoolArray, FloatArray, IndexArray, RecordArray, get_start_offsets

_MAX_DELAY_SECONDS = 15
"""Allowance for a sender's batching and for the wait until the next Slurm poll."""
_BOUND_LIMITS = np.array(
    [IdleLimit.ACTIVITY, IdleLimit.SUSPENDED, IdleLimit.FROZEN_EXPORTER, IdleLimit.NO_DATA]
)


def measure_idle_times(
    store: UsageStore,
    rows: IndexArray,
    gpu_counts: IndexArray,
    now_seconds: FloatArray,
    is_order_assumed: BoolArray,
) -> FloatArray:
    """Return a matrix with the fields of IdleEvidence for each group: the GPUs of one run on one node.

    `rows` are the usage rows of consecutive groups. The other arrays have one element for each group. No
    group may be empty, and Slurm's data must cover `now_seconds`.
    """
    evidence = np.empty((len(gpu_counts), len(IdleEvidence._fields)))
    if not len(rows):
        return evidence
    usages = store.usage_table.read_rows(rows)
    nodes = store.node_table.read_rows(usages["node_row"])
    outage_end_seconds = get_outage_ends(store, rows, nodes["max_gap_seconds"])
    gpu_start_seconds, gpu_limits = _find_idle_starts(
        usages, nodes, outage_end_seconds, now_seconds.repeat(gpu_counts)
    )

    offsets = get_start_offsets(gpu_counts)
    start_seconds = np.maximum.reduceat(gpu_start_seconds, offsets)
    # Of the GPUs with the latest start, the first one determines the limit.
    (latest,) = (gpu_start_seconds == start_seconds.repeat(gpu_counts)).nonzero()
    limits = gpu_limits[latest[latest.searchsorted(offsets)]]
    sample_seconds = np.minimum.reduceat(usages["utilization_sample"][:, 0], offsets)
    observed_until_seconds = np.minimum(sample_seconds, now_seconds)

    # If the device order is only assumed, the activity of another GPU may be the run's.
    margin_seconds = np.where(is_order_assumed, nodes["period_seconds"][offsets], -np.inf)
    verified_start_seconds = np.maximum(start_seconds, nodes["last_active_seconds"][offsets] + margin_seconds)
    unallocated_seconds = nodes["last_unallocated_active_seconds"][offsets] + margin_seconds
    evidence[:, 0] = np.maximum(0, observed_until_seconds - np.maximum(start_seconds, unallocated_seconds))
    evidence[:, 1] = np.maximum(0, observed_until_seconds - verified_start_seconds)
    evidence[:, 2] = np.where(
        unallocated_seconds > start_seconds, IdleLimit.UNALLOCATED_ACTIVITY.value, limits
    )
    return evidence


def _find_idle_starts(
    usages: RecordArray, nodes: RecordArray, outage_end_seconds: FloatArray, now_seconds: FloatArray
) -> tuple[FloatArray, IndexArray]:
    """Return the start of each GPU's idle time, and its IdleLimit. With no recent data, it is infinite."""
    period_seconds = nodes["period_seconds"]
    active_seconds = usages["last_active_seconds"]
    # Lower bounds on the start, in the order of _BOUND_LIMITS. An event may last until the next sample.
    bounds = np.array(
        [
            np.where(active_seconds > 0, active_seconds + period_seconds, usages["start_seconds"]),
            usages["last_suspended_seconds"] + period_seconds,
            usages["last_frozen_seconds"] + period_seconds,
            outage_end_seconds,
        ]
    )
    start_seconds = bounds.max(axis=0)
    limits = _BOUND_LIMITS[bounds.argmax(axis=0)]
    samples = usages["utilization_sample"]
    lacks_data = np.isnan(samples[:, 1]) | (
        now_seconds - samples[:, 0] > period_seconds * 1.5 + _MAX_DELAY_SECONDS
    )
    if np.count_nonzero(lacks_data):
        start_seconds[lacks_data] = np.inf
        limits[lacks_data] = IdleLimit.NO_DATA
        for column, limit in (
            ("last_frozen_seconds", IdleLimit.FROZEN_EXPORTER),
            ("last_suspended_seconds", IdleLimit.SUSPENDED),
        ):
            limits[lacks_data & (now_seconds - usages[column] <= nodes["max_gap_seconds"])] = limit
    return start_seconds, limits
