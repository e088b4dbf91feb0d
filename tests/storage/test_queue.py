"""The disk queue preserves order across restarts, and loses only the records that are corrupt."""

import random
from contextlib import closing

import pytest

from otelproc.storage import segment
from otelproc.storage.disk_queue import DiskQueue
from otelproc.storage.segment import QueuePosition
from support.corruption import LOSSLESS_CORRUPTIONS, LOSSY_CORRUPTIONS

CAPACITY_BYTES = 16_000
POINTS_PER_RECORD = 10
INITIAL_POSITION = QueuePosition()


def open_queue(directory, lost_point_counts, end=INITIAL_POSITION, discard_after_end=False):
    queue = DiskQueue(directory, CAPACITY_BYTES, lost_point_counts.append)
    queue.recover_positions(INITIAL_POSITION, end, discard_after_end=discard_after_end)
    return queue


def make_body(record_id):
    return b"%d " % record_id + random.Random(record_id).randbytes(300)


def append_record(queue, record_id):
    queue.append(make_body(record_id), POINTS_PER_RECORD, arrival_ns=record_id)


def consume_records(queue, max_count=10**6):
    """Read, verify and release up to `max_count` records, and return their ids."""
    record_ids = []
    while len(record_ids) < max_count and (record := queue.peek_record(queue.end)):
        record_id = int(record.body.split(b" ")[0])
        assert record.body == make_body(record_id)
        assert record.point_count == POINTS_PER_RECORD
        assert record.arrival_ns == record_id
        record_ids.append(record_id)
        queue.head = record.end
        queue.release_records(record.end)
    return record_ids


def write_queue(directory, record_count=30):
    """Write a queue of `record_count` records, close it, and return its end position."""
    queue = open_queue(directory, [])
    for record_id in range(record_count):
        append_record(queue, record_id)
    queue.close()
    return queue.end


def list_segments(directory):
    return sorted(directory.glob("*.q1"))


@pytest.mark.parametrize("seed", range(10))
def test_records_are_read_once_and_in_order_across_restarts(tmp_path, seed):
    rng = random.Random(seed)
    lost_point_counts = []
    written_count = 0
    consumed_ids = []
    queue = open_queue(tmp_path, lost_point_counts)
    for _ in range(120):
        match rng.choice(["append"] * 4 + ["consume", "restart"]):
            case "append":
                append_record(queue, written_count)
                written_count += 1
            case "consume":
                consumed_ids += consume_records(queue, rng.randint(1, 8))
            case "restart":
                queue.close()
                queue = open_queue(tmp_path, lost_point_counts)
        assert queue.point_count == POINTS_PER_RECORD * (written_count - len(consumed_ids))
    assert consumed_ids + consume_records(queue) == list(range(written_count))
    assert not lost_point_counts
    assert len(list_segments(tmp_path)) <= 1


@pytest.mark.parametrize("discard_after_end", [False, True], ids=["ingest queue", "sending queue"])
@pytest.mark.parametrize("corruption_name", [*LOSSY_CORRUPTIONS, *LOSSLESS_CORRUPTIONS])
def test_corruption_loses_only_affected_records_and_counts_them(tmp_path, corruption_name, discard_after_end):
    end = write_queue(tmp_path)
    corrupt_segments = (LOSSY_CORRUPTIONS | LOSSLESS_CORRUPTIONS)[corruption_name]
    corrupt_segments(list_segments(tmp_path))
    lost_point_counts = []
    queue = open_queue(tmp_path, lost_point_counts, end, discard_after_end)
    append_record(queue, 30)
    consumed_ids = consume_records(queue)
    assert consumed_ids == sorted(set(consumed_ids))
    assert consumed_ids[-1] == 30
    assert sum(lost_point_counts) == POINTS_PER_RECORD * (31 - len(consumed_ids))
    if corruption_name in LOSSLESS_CORRUPTIONS:
        assert len(consumed_ids) == 31
    else:
        assert 19 <= len(consumed_ids) < 31


def test_corrupt_segment_is_kept_for_inspection(tmp_path):
    write_queue(tmp_path)
    segment_paths = list_segments(tmp_path)
    LOSSY_CORRUPTIONS["zeroed block"](segment_paths)
    corrupt_content = segment_paths[1].read_bytes()
    consume_records(open_queue(tmp_path, []))
    assert [path.read_bytes() for path in (tmp_path / "damaged").iterdir()] == [corrupt_content]


def test_deleting_the_active_segment_does_not_lose_later_records(tmp_path):
    lost_point_counts = []
    queue = open_queue(tmp_path, lost_point_counts)
    append_record(queue, 0)
    list_segments(tmp_path)[0].unlink()
    assert consume_records(queue) == []
    append_record(queue, 1)
    assert consume_records(queue) == [1]
    assert lost_point_counts == [POINTS_PER_RECORD]


def test_discard_after_end_removes_records_after_the_checkpoint(tmp_path):
    checkpointed_end = write_queue(tmp_path, 8)
    queue = open_queue(tmp_path, [])
    for record_id in range(100, 120):
        append_record(queue, record_id)
    queue.close()
    lost_point_counts = []
    queue = open_queue(tmp_path, lost_point_counts, checkpointed_end, discard_after_end=True)
    append_record(queue, 8)
    assert consume_records(queue) == list(range(9))
    assert not lost_point_counts


def test_queue_fills_to_its_capacity_without_dropping_records(tmp_path):
    queue = open_queue(tmp_path, [])
    record_count = 0
    while not queue.is_full:
        append_record(queue, record_count)
        record_count += 1
    size_bytes = sum(path.stat().st_size for path in list_segments(tmp_path))
    assert CAPACITY_BYTES <= size_bytes < CAPACITY_BYTES + 400
    assert consume_records(queue) == list(range(record_count))
    assert not queue.is_full


def test_body_is_returned_only_if_its_checksum_is_complete_and_matches(tmp_path):
    start = segment.QueuePosition()
    path = tmp_path / "segment"
    for body in (b"", b"abc", bytes(range(256)) * 4096):
        record = segment.encode_record(start, body, 1, 1)
        corrupt_record = record[:-1] + bytes([record[-1] ^ 1])
        for content, expected_body in ((record, body), (record[:-1], None), (corrupt_record, None)):
            path.write_bytes(content)
            with closing(segment.SegmentReader(path, start)) as reader:
                assert reader.read_body(reader.read_header(0)) == expected_body
