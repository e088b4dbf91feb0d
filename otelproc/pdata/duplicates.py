"""The rows of a batch that became the same series because attributes were removed or replaced."""

from collections.abc import Hashable, Iterable, Sequence

from otelproc.pdata.batch import Batch, is_no_recorded_value


def find_duplicate_rows(series_keys: Iterable[Hashable]) -> list[list[int]]:
    """Return each group of two or more rows with an equal key. `series_keys` has one key for each row."""
    rows_by_key: dict[Hashable, list[int]] = {}
    for row, key in enumerate(series_keys):
        rows_by_key.setdefault(key, []).append(row)
    return [rows for rows in rows_by_key.values() if len(rows) > 1]


def drop_superseded_markers(batch: Batch, duplicate_rows: Sequence[Sequence[int]]) -> Batch:
    """Drop each stale marker whose series also has a value at the same timestamp.

    An exporter that changes its own job label ends one series as it starts the next. Replacing that label
    merges the two series, so the marker would conflict with the value.
    """
    is_marker = is_no_recorded_value(batch.value_column).tolist()
    if not any(is_marker):
        return batch
    timestamps_ns = batch.timestamps_ns
    marker_rows: set[int] = set()
    for rows in duplicate_rows:
        value_timestamps_ns = {timestamps_ns[row] for row in rows if not is_marker[row]}
        marker_rows.update(
            row for row in rows if is_marker[row] and timestamps_ns[row] in value_timestamps_ns
        )
    if not marker_rows:
        return batch
    return batch.select_rows([row for row in range(len(batch)) if row not in marker_rows])
