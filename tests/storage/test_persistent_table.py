"""A persistent table is compared with a dictionary after random writes, checkpoints and restarts."""

import asyncio
import random

import numpy as np
import pytest

from otelproc.storage.checkpoint_store import CheckpointStore

DTYPE = np.dtype([("total", "<f8"), ("levels", "u1", 3)], align=True)


def commit_checkpoint(store):
    store.stage_changes()
    asyncio.run(store.commit_checkpoint([]))


def write_totals(table, totals_by_row):
    rows = np.array(list(totals_by_row), np.intp)
    records = table.read_rows(rows)
    records["total"] = list(totals_by_row.values())
    table.write_rows(rows, records)


@pytest.mark.parametrize("seed", range(4))
def test_table_keeps_the_last_value_of_each_row(tmp_path, seed):
    rng = random.Random(seed)
    expected_totals = {}
    for _ in range(5):
        store = CheckpointStore(tmp_path)
        table = store.open_persistent_table("t", DTYPE)
        table.retain_rows(expected_totals)
        assert {row: table.rows["total"][row] for row in expected_totals} == expected_totals
        for _ in range(20):
            for _ in range(rng.randrange(5)):
                row = table.allocate_row()
                assert row not in expected_totals
                expected_totals[row] = 0
            rows = rng.sample(sorted(expected_totals), min(len(expected_totals), rng.randrange(8)))
            changed_totals = {row: rng.random() for row in rows}
            write_totals(table, changed_totals)
            expected_totals |= changed_totals
            if rows and rng.random() < 0.5:
                table.free_row(rows[0])
                del expected_totals[rows[0]]
            commit_checkpoint(store)
        store.close()


def test_stored_size_is_bounded_if_each_page_keeps_one_current_row(tmp_path):
    store = CheckpointStore(tmp_path)
    table = store.open_persistent_table("t", DTYPE)
    rows = [table.allocate_row() for _ in range(200)]
    for first_row in range(100):
        write_totals(table, dict.fromkeys(rows[first_row:], first_row))
        commit_checkpoint(store)
    (stored_bytes,) = store.database.execute("SELECT sum(length(data)) FROM pages").fetchone()
    store.close()
    assert stored_bytes < 6 * table.rows.nbytes


def test_columns_are_loaded_by_name(tmp_path):
    store = CheckpointStore(tmp_path)
    table = store.open_persistent_table("t", DTYPE)
    write_totals(table, {table.allocate_row(): 2.5})
    commit_checkpoint(store)
    store.close()
    store = CheckpointStore(tmp_path)
    table = store.open_persistent_table("t", [("added", "<i8"), ("total", "<f8")])
    store.close()
    assert table.rows.tolist() == [(0, 2.5)]


def test_array_column_that_has_grown_keeps_its_first_elements(tmp_path):
    store = CheckpointStore(tmp_path)
    table = store.open_persistent_table("t", [("values", "u1", 2)])
    rows = [table.allocate_row(), table.allocate_row()]
    table.rows["values"][rows] = [[1, 2], [3, 4]]
    commit_checkpoint(store)
    store.close()
    store = CheckpointStore(tmp_path)
    table = store.open_persistent_table("t", [("added", "<i8"), ("values", "u1", (2, 3))])
    store.close()
    assert table.rows["values"].tolist() == [[[1, 2, 0], [0, 0, 0]], [[3, 4, 0], [0, 0, 0]]]


def test_corrupt_table_is_reset_and_reported(tmp_path):
    store = CheckpointStore(tmp_path)
    store.database.execute("INSERT INTO pages VALUES ('t', 1, x'93010203')")
    table = store.open_persistent_table("t", DTYPE)
    store.close()
    assert store.was_corrupt
    assert len(table.rows) == 0
