import random
import re

import pytest

from otelproc.accounting.history import get_run_key
from otelproc.accounting.idle import IdleCandidate, IdleEvidence, IdleLimit
from otelproc.accounting.query_keys import RUN_SORT_EXPRESSIONS
from otelproc.accounting.records import PRICE_FREE, SummaryStats, UsageRates
from support.run_records import START_SECONDS, build_report, get_report, make_record, render_table

ENDED_RECORDS = [
    make_record(1, state="COMPLETED", exit_code="0:0"),
    make_record(2, state="FAILED", exit_code="1:0", qos="high"),
    make_record(3, state="CANCELLED", exit_code="0:15"),
    make_record(4, state="OUT_OF_MEMORY", exit_code="0:125"),
    make_record(5, state="RUNNING", is_end_unknown=True),
]
RUNNING_RECORDS = [
    make_record(6, state="RUNNING", is_running=True, qos="high"),
    make_record(7, state="SUSPENDED", is_running=True),
]


def list_jobs(report):
    return [row["job"] for row in report["rows"]]


def test_rows_have_the_slurm_state_and_keep_the_field_state():
    rows = get_report("jobs", ENDED_RECORDS, RUNNING_RECORDS)["rows"]
    assert [(row["state"], row["slurm_state"], row["exit_code"]) for row in rows] == [
        ("ended", "COMPLETED", "0:0"),
        ("ended", "FAILED", "1:0"),
        ("ended", "CANCELLED", "0:15"),
        ("ended", "OUT_OF_MEMORY", "0:125"),
        ("ended", None, None),
        ("running", "RUNNING", None),
        ("running", "SUSPENDED", None),
    ]


@pytest.mark.parametrize(
    ("width", "expected_states"),
    [
        (200, ["COMPLETED", "FAILED 1:0", "CANCELLED 0:15", "OUT_OF_MEMORY 0:125", "ended"]),
        (72, ["CD", "F 1:0", "CA 0:15", "OOM 0:125", "ended"]),
    ],
)
def test_table_shows_the_slurm_state_and_a_nonzero_exit_code(width, expected_states):
    table = render_table(build_report("jobs", ENDED_RECORDS), width)
    assert re.findall(r"alice +(?:vision +train +)?(\S+(?: \S+)?)  ", table) == expected_states
    assert "…" not in table


def test_unknown_end_is_shown_as_unknown():
    report = get_report("jobs", ENDED_RECORDS[3:])
    assert [(row["end"], row["is_end_unknown"]) for row in report["rows"]] == [
        (START_SECONDS + 3600, False),
        (None, True),
    ]
    assert report["rows"][1]["is_end_unknown"] is True
    table = render_table(build_report("jobs", ENDED_RECORDS[3:]))
    assert table.count(">1h00m") == 1
    assert "The end of 1 run is unknown" in table


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize(
    ("filters", "expected_jobs", "has_unknown_state_note"),
    [
        ({"state": "failed"}, "2", True),
        ({"state": "ca,Oom,CD"}, "134", True),
        ({"state": "running"}, "67", False),
        ({"state": "RUNNING"}, "6", True),
        ({"state": "r"}, "6", True),
        ({"state": "Ended"}, "12345", False),
        ({"state": "ended,S"}, "123457", False),
        ({"state": "TIMEOUT"}, "", True),
        ({"qos": "high"}, "26", False),
        ({"qos": "high", "state": "F"}, "2", False),
        ({"state": "F,CA", "limit": 1, "sort": "-job"}, "3", True),
    ],
)
def test_filters_select_the_same_stored_and_unstored_runs(
    is_stored, filters, expected_jobs, has_unknown_state_note
):
    sources = (ENDED_RECORDS, RUNNING_RECORDS) if is_stored else ([], ENDED_RECORDS + RUNNING_RECORDS)
    report = get_report("jobs", *sources, **filters)
    assert list_jobs(report) == list(expected_jobs)
    assert ("--state omits 1 run whose Slurm state is unknown." in report["notes"]) == has_unknown_state_note


def make_random_record(job_id, rng):
    array_fields = {"array_job_id": "9", "array_task_id": str(job_id % 100)} if job_id > 100 else {}
    is_running = rng.random() < 0.2
    record = make_record(
        job_id,
        START_SECONDS + rng.randrange(10),
        rng.choice([0, 64, 512, 4096]),
        gpu_types=["h100"] * rng.choice([1, 2, 4]),
        rates=rng.choice([None, UsageRates(2, 0, 300), UsageRates(7), UsageRates(price_status=PRICE_FREE)]),
        utilization=rng.choice([None, 0, 0.25, 1]),
        metered_fraction=rng.choice([0, 0.5, 1]),
        state="RUNNING" if is_running else rng.choice(["", "FAILED", "COMPLETED"]),
        is_running=is_running,
        is_end_unknown=not is_running and rng.random() < 0.2,
        **{
            name: rng.choice("abc")
            for name in ("username", "account", "partition", "qos", "cluster", "job_name")
        },
        **array_fields,
    )
    if peak_bytes := rng.randrange(4):
        record.gpus[0].stats_by_quantity["memory"] = SummaryStats(0, peak_bytes, 0, 1)
    return record


@pytest.mark.parametrize("field", RUN_SORT_EXPRESSIONS)
@pytest.mark.parametrize("prefix", ["", "-"])
def test_sort_agrees_with_the_values_in_the_rows_and_precedes_the_limit(field, prefix):
    rng = random.Random(field)
    records = [make_random_record(job_id, rng) for job_id in rng.sample(range(1, 130), 40) if job_id != 9]

    def get_value(row):
        if field == "job":
            return tuple(map(int, row["job"].split("_")))
        return row["slurm_state" if field == "state" else field]

    rows = get_report("jobs", records[:25], records[25:])["rows"]
    known_rows = [row for row in rows if get_value(row) is not None]
    expected_rows = sorted(known_rows, key=get_value, reverse=bool(prefix))
    expected_rows += [row for row in rows if get_value(row) is None]
    assert get_report("jobs", records[:25], records[25:], sort=prefix + field)["rows"] == expected_rows
    report = get_report("jobs", records[:25], records[25:], sort=prefix + field, limit=7)
    assert report["rows"] == expected_rows[:7]
    assert "Only the first 7 runs are listed. Use --limit 0 to list all runs." in report["notes"]


def test_later_sort_keys_break_ties():
    records = [
        make_record(index, duration_seconds=60 * index, username="ba"[index % 2]) for index in range(1, 5)
    ]
    assert list_jobs(get_report("jobs", records, sort="user,-elapsed")) == ["3", "1", "4", "2"]


@pytest.mark.parametrize(
    ("parameters", "expected_jobs"),
    [
        ({}, "123"),
        ({"limit": 1}, "3"),
        ({"qos": "high"}, "2"),
        ({"state": "R"}, "123"),
        ({"state": "ended"}, ""),
        ({"state": "FAILED"}, ""),
        ({"sort": "-gpus", "limit": 2}, "21"),
    ],
)
def test_idle_jobs_obey_the_filters_and_the_order(parameters, expected_jobs):
    records = [
        make_record(job_id, gpu_types=["h100"] * gpu_count, qos=qos, state="RUNNING", is_running=True)
        for job_id, gpu_count, qos in [(1, 2, "normal"), (2, 4, "high"), (3, 1, "normal")]
    ]
    candidates = [
        IdleCandidate(get_run_key(record.run), [IdleEvidence(999, 999, IdleLimit(0))], True, "", 0)
        for record in records
    ]
    stored_records = [make_record(9, gpu_types=["h100"] * 8, state="FAILED")]
    report = get_report(
        "jobs", stored_records, records, idle_candidates=candidates, idle_for=60, **parameters
    )
    assert list_jobs(report) == list(expected_jobs)
