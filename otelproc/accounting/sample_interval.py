"""Estimate each node's sampling interval, regardless of the delivery order and the number of senders."""

import numpy as np

from otelproc.runtime.arrays import FloatArray, IndexArray, RecordArray

_ESTIMATE_LENGTH = 13
_SAME_SCRAPE_SECONDS = 0.5
_INITIAL_PERIOD_SECONDS = 60
_MIN_GAP_LIMIT_SECONDS = 30


def reset_interval_estimate(nodes: RecordArray, row: int) -> None:
    nodes["sample_times_seconds"][row] = np.nan
    nodes["max_consecutive_gap_seconds"][row] = nodes["max_gap_seconds"][row] = _MIN_GAP_LIMIT_SECONDS


def add_sample_times(nodes: RecordArray, rows: IndexArray, time_seconds: FloatArray) -> None:
    """Add one timestamp to each of the distinct `rows` of the node table."""
    history = nodes["sample_times_seconds"][rows]
    new_times = time_seconds[:, None]
    is_known = (abs(history - new_times) < _SAME_SCRAPE_SECONDS).any(axis=1, keepdims=True)
    history = np.concatenate([history, np.where(is_known, np.nan, new_times)], axis=1)
    history.sort()
    history = np.where(np.isnan(history[:, -1:]), history[:, :-1], history[:, 1:])
    nodes["sample_times_seconds"][rows] = history
    has_gap = np.isfinite(history[:, 1])
    _update_estimates(nodes, rows[has_gap], history[has_gap])


def _update_estimates(nodes: RecordArray, rows: IndexArray, history: FloatArray) -> None:
    # The estimate uses the oldest timestamps, because late samples are least likely to fall among them.
    gaps_seconds = history[:, 1:_ESTIMATE_LENGTH] - history[:, : _ESTIMATE_LENGTH - 1]
    gaps_seconds.sort()
    last_indices = np.isfinite(gaps_seconds).sum(axis=1) - 1
    # The longest gaps may be outages, and the shortest are the offsets between senders.
    period_seconds = gaps_seconds[np.arange(len(rows)), last_indices - last_indices // 4]
    np.minimum(period_seconds, _INITIAL_PERIOD_SECONDS, out=period_seconds, where=last_indices < 4)
    # Among the first few samples, a long gap may still be filled, so the shortest gap is used.
    has_few_samples = np.isnan(history[:, _ESTIMATE_LENGTH + 2])
    expected_gap_seconds = np.where(has_few_samples, gaps_seconds[:, 0], period_seconds)
    nodes["period_seconds"][rows] = period_seconds
    nodes["max_consecutive_gap_seconds"][rows] = np.minimum(1.5 * expected_gap_seconds, 100)
    nodes["max_gap_seconds"][rows] = compute_max_gaps(period_seconds)


def replace_unknown_periods(period_seconds: FloatArray) -> FloatArray:
    """A period is 0 until there are two samples."""
    return np.where(period_seconds > 0, period_seconds, _INITIAL_PERIOD_SECONDS)


def compute_max_gaps(period_seconds: FloatArray) -> FloatArray:
    """Return the longest intervals between two samples that are interpolated."""
    return np.minimum(np.maximum(3.5 * period_seconds, _MIN_GAP_LIMIT_SECONDS), 600)
