"""The columns of the accounting tables. Times are seconds since the epoch, and an absent value is NaN.

The column names are stored in state.db, so they must never change. Each row size is a multiple of 8 bytes,
which keeps the columns aligned.
"""

from collections.abc import Iterable

import numpy as np

from otelproc.accounting.records import MEASURED_TOTAL_NAMES, STATS_QUANTITY_NAMES, TIMELINE_QUANTITY_NAMES
from otelproc.gpu.readings import COLUMN_COUNT
from otelproc.runtime.arrays import FloatArray, IndexArray, RecordArray

type SampleArray = FloatArray
"""One UsageSample in each row."""

OBSERVED, BUSY, IDLE, METERED, ENERGY = range(len(MEASURED_TOTAL_NAMES))
"""The indices in the column `totals`."""
MINIMUM, MAXIMUM, SUM, SAMPLE_COUNT, LAST_SAMPLE_TIME = range(5)
"""The first indices in the column `stats`, in the order of the fields of SummaryStats."""
MAX_TIMELINE_STEPS = 120
SAMPLE_HISTORY_LENGTH = 24

USAGE_DTYPE = np.dtype(
    [
        ("run_hash", "<u8"),
        ("start_seconds", "<f8"),
        ("end_seconds", "<f8"),
        ("gpu_share", "<f8"),
        # The fraction of the device's energy that is attributed to the run.
        ("energy_fraction", "<f8"),
        ("totals", "<f8", len(MEASURED_TOTAL_NAMES)),
        # The totals that have already been added to the run's buckets.
        ("flushed_totals", "<f8", len(MEASURED_TOTAL_NAMES)),
        ("bucket_end_seconds", "<f8"),
        # The GPU's total memory, or 0 if it is unknown.
        ("memory_limit_bytes", "<f8"),
        ("stats", "<f8", (LAST_SAMPLE_TIME + 1, len(STATS_QUANTITY_NAMES))),
        # The newest sample's timestamp, its utilization, and 1 if the GPU was idle or else 0.
        ("utilization_sample", "<f8", 3),
        # The newest sample's timestamp, its watts, and the device's share of the energy counter in joules.
        ("energy_sample", "<f8", 3),
        ("arrival_seconds", "<f8"),
        # The timestamps of the newest samples that were active, suspended, or from a frozen exporter.
        ("last_active_seconds", "<f8"),
        ("last_suspended_seconds", "<f8"),
        ("last_frozen_seconds", "<f8"),
        # The earliest deadline of a gap that is still waiting for late samples, or 0 if there is none.
        ("reorder_deadline_seconds", "<f8"),
        # No gap ends after this time.
        ("last_gap_end_seconds", "<f8"),
        # The end of the last utilization gap that exceeds a threshold, and the thresholds for which it holds.
        ("outage_end_seconds", "<f8"),
        ("outage_threshold_range", "<f8", 2),
        # If late samples reopened it, it stays open until this time, so that a backlog reopens it only once.
        ("reopened_until_seconds", "<f8"),
        ("last_emitted_ns", "<i8"),
        # The observed and busy seconds that `timeline` includes, in a row that has no `timeline_scales`.
        ("timeline_totals", "<f8", 2),
        # The sums and the counts in `stats` that do not belong to the current step.
        ("timeline_sums", "<f8", (2, len(TIMELINE_QUANTITY_NAMES))),
        ("timeline_scales", "<f8", len(TIMELINE_QUANTITY_NAMES)),
        # The start of the run, which is before `start_seconds` for a GPU that was added later.
        ("timeline_start_seconds", "<f8"),
        ("timeline_step_seconds", "<f8"),
        ("timeline", "u1", (len(TIMELINE_QUANTITY_NAMES), MAX_TIMELINE_STEPS)),
        ("node_row", "<i4"),
        # The number of steps that have ended, which is the index of the current step.
        ("timeline_length", "<u2"),
        ("has_fresh_sample", "?"),
        ("is_used", "?"),
    ]
)
"""The usage of one GPU by one run."""

NODE_DTYPE = np.dtype(
    [
        ("last_received_ns", "<i8"),
        ("last_emitted_ns", "<i8"),
        # The timestamps of the newest samples in which any GPU, or one with no known job, was active.
        ("last_active_seconds", "<f8"),
        ("last_unallocated_active_seconds", "<f8"),
        # The latest distinct timestamps in ascending order, followed by NaN.
        ("sample_times_seconds", "<f8", SAMPLE_HISTORY_LENGTH),
        ("period_seconds", "<f8"),
        # Two samples that are at most this far apart are assumed to be consecutive.
        ("max_consecutive_gap_seconds", "<f8"),
        # An interval with no samples counts as observed up to this length, which allows two missing samples.
        ("max_gap_seconds", "<f8"),
        ("is_used", "?"),
    ],
    align=True,
)

DEVICE_DTYPE = np.dtype([("time_seconds", "<f8"), ("readings", "<f8", COLUMN_COUNT)])
"""The latest readings of a GPU, regardless of the job to which it was allocated."""


def build_samples(
    time_seconds: FloatArray, first_values: FloatArray | float, second_values: FloatArray | float
) -> SampleArray:
    samples = np.empty((len(time_seconds), 3))
    samples[:, 0] = time_seconds
    samples[:, 1] = first_values
    samples[:, 2] = second_values
    return samples


def build_boundary_samples(time_seconds: FloatArray) -> SampleArray:
    """Return markers for a start or an end. The values of the adjacent sample extend up to each."""
    return build_samples(time_seconds, np.nan, np.nan)


# A node's few indices are kept as bytes, which need less memory than an array and are faster to concatenate.
def pack_rows(rows: Iterable[int]) -> bytes:
    return np.fromiter(rows, "<i4").tobytes()


def join_rows(packed_rows: Iterable[bytes]) -> IndexArray:
    return np.frombuffer(b"".join(packed_rows), "<i4").astype(np.intp)


def join_records(packed_records: Iterable[bytes], dtype: np.dtype[np.void]) -> tuple[RecordArray, IndexArray]:
    """Concatenate `packed_records`. Also return, for each record, the index of the element that held it."""
    parts = list(packed_records)
    record_counts = [len(part) // dtype.itemsize for part in parts]
    return np.frombuffer(b"".join(parts), dtype), np.arange(len(parts)).repeat(record_counts)
