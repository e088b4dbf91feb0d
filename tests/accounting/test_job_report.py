"""The job report's state, resources and sbatch options, for records with known contents."""

import csv
import io
import json
import random

import pytest
from pytest import approx
from rich.console import Console

from otelproc.accounting.history import RunHistory
from otelproc.accounting.query import ReportQuery
from otelproc.accounting.records import (
    GpuGroup,
    GpuRecord,
    NodeHostUsage,
    RunRecord,
    SacctSegment,
    SummaryStats,
    UsageRates,
)
from otelproc.reports import job, job_layout, render
from otelproc.reports.runs import RunRepository
from otelproc.slurm.model import JobAttributes, JobDetails, JobRun, StepUsage

GIB = 2**30
START_SECONDS = 1_799_000_000
RATES = UsageRates(2, currency="EUR")
STEP_USAGE = StepUsage(4 * 3600, 8 * GIB, 10 * GIB)


def make_record(
    state="COMPLETED",
    elapsed_seconds=3600,
    utilizations=(0.8, 0.8, 0, 0),
    node_count=1,
    step_usage=STEP_USAGE,
    coverage=1,
    rates=RATES,
    restart=0,
    attributes=None,
    **fields,
):
    """Each node has 32 CPUs, 128 GiB and a GPU for each of `utilizations`. The time limit is 8 hours."""
    start_seconds = START_SECONDS + 100_000 * restart
    end_seconds = start_seconds + elapsed_seconds
    observed_seconds = coverage * elapsed_seconds
    nodes = [f"n{number}" for number in range(1, node_count + 1)]
    gpus = [
        GpuRecord(
            node,
            index,
            "a100",
            rates,
            {0: (start_seconds, end_seconds, 1)},
            str(index),
            observed_seconds=observed_seconds,
            busy_seconds=utilization * observed_seconds,
            idle_seconds=0 if utilization else observed_seconds,
            stats_by_quantity={
                "memory": SummaryStats(0, 50 * GIB * utilization, 0, 1),
                "memory_limit": SummaryStats(80 * GIB, 80 * GIB, 0, 0),
            },
            utilization_timeline=bytes([round(100 * utilization)] * 16),
        )
        for node in nodes
        for index, utilization in enumerate(utilizations)
    ]
    attributes = JobAttributes("7", "train", "alice", "vision", "batch", "normal", str(node_count))._replace(
        **attributes or {}
    )
    tres = f"cpu={32 * node_count},mem={128 * node_count}G,node={node_count},gres/gpu={len(gpus)}"
    groups = (GpuGroup("a100", len(gpus), 1, rates),)
    segment = SacctSegment(
        start_seconds, end_seconds, ",".join(nodes), groups, False, False, True, step_usage
    )
    defaults = {
        "gpus": gpus,
        "end_seconds": end_seconds,
        "details": JobDetails(state, "0:0" if state == "COMPLETED" else "3:0", 8 * 3600, tres),
        "sacct_segments": (segment,) if step_usage else (),
    }
    run = JobRun("lab", int(attributes.job_id), start_seconds, restart, attributes)
    return RunRecord(run, **defaults | fields)


def build_report(*records):
    query = ReportQuery(job="7")
    return job.build_job_report(RunRepository(query, RunHistory.create_empty(), records, [], lambda _: []))


def build_json(*records):
    return json.loads(render.format_json(build_report(*records)))


def render_lines(report):
    output = io.StringIO()
    Console(file=output, width=80).print(render.build_table(job_layout.build_table_report(report), 80))
    return [" ".join(line.split()) for line in output.getvalue().splitlines()]


def render_text(*records):
    return " ".join(render_lines(build_report(*records)))


@pytest.mark.parametrize("state", ["FAILED", "CANCELLED", "COMPLETED"])
def test_report_has_slurms_state_and_exit_code(state):
    exit_code = "0:0" if state == "COMPLETED" else "3:0"
    report = build_json(make_record(state))
    assert (report["state"], report["slurm_state"], report["exit_code"]) == ("ended", state, exit_code)
    assert f"State {state} Exit code {exit_code}" in render_text(make_record(state))


def test_table_compares_usage_with_the_request_and_ends_with_the_options():
    report = build_report(make_record())
    lines = render_lines(report)
    assert "…" not in "".join(lines)
    first_index = lines.index("Resource Used Requested Ratio")
    assert [line.rstrip("█░ ") for line in lines[first_index + 1 : first_index + 6]] == [
        "Time 1h00m 8h00m 12%",
        "CPUs (mean) 4.00 32 12%",
        "Host memory (peak) 8.0 GiB 128.0 GiB 6%",
        "GPUs (mean) 1.60 4 40%",
        "GPU memory (peak) 40.0 GiB 80.0 GiB 50%",
    ]
    assert any(line.endswith("Cost 8.00 EUR") for line in lines)
    assert lines[-1] == "sbatch --time=01:15:00 --cpus-per-gpu=3 --mem=15G --gres=gpu:a100:2"


CGROUP_USAGE = {"n1": NodeHostUsage(6 * 3600, 20 * GIB), "n2": NodeHostUsage(3600, 2 * GIB)}
FULL_USAGE = StepUsage(30 * 3600, 100 * GIB, 100 * GIB)
OPTION_CASES = {
    "timeout": ({"state": "TIMEOUT"}, "--time=16:00:00"),
    "out of memory": ({"state": "OUT_OF_MEMORY", "node_count": 2}, "--mem=256G"),
    "failed": ({"state": "FAILED"}, None),
    "cancelled": ({"state": "CANCELLED"}, None),
    "unknown state": ({"state": ""}, None),
    "running": ({"state": "RUNNING", "is_running": True, "step_usage": None}, None),
    "requeued": ({"restart": 1}, None),
    "short": ({"elapsed_seconds": 100}, "--time=00:10:00"),
    "request fits": ({"elapsed_seconds": 7 * 3600, "utilizations": [1], "step_usage": StepUsage(200 * 3600, 100 * GIB, 100 * GIB)}, None),
    "no host usage": ({"step_usage": None}, "--time=01:15:00 --gres=gpu:a100:2"),
    "low GPU coverage": ({"coverage": 0.85, "step_usage": FULL_USAGE}, "--time=01:15:00"),
    "no GPU used": ({"utilizations": [0, 0], "step_usage": FULL_USAGE}, "--time=01:15:00"),
    "sacct's sum may be on one node": (
        {"node_count": 2, "utilizations": [1]},
        "--time=01:15:00 --cpus-per-gpu=3 --mem=15G",
    ),
    "cgroups give the busiest node": (
        {"node_count": 2, "utilizations": [1], "step_usage": None, "host_usage_by_node": CGROUP_USAGE},
        "--time=01:15:00 --cpus-per-gpu=9 --mem=30G",
    ),
    "cgroups of some nodes": (
        {"node_count": 3, "utilizations": [1], "step_usage": None, "host_usage_by_node": CGROUP_USAGE},
        "--time=01:15:00",
    ),
    "cgroups with low coverage": (
        {"node_count": 2, "coverage": 0.5, "step_usage": None, "host_usage_by_node": CGROUP_USAGE},
        "--time=01:15:00",
    ),
}  # fmt: skip


@pytest.mark.parametrize(("fields", "expected"), OPTION_CASES.values(), ids=OPTION_CASES)
def test_options_follow_from_the_state_and_the_coverage(fields, expected):
    assert build_json(make_record(**fields))["sbatch_options"] == expected
    assert ("sbatch --" in render_text(make_record(**fields))) == bool(expected)


def test_gpu_that_only_decodes_is_not_removed_from_the_request():
    record = make_record(utilizations=[1, 0], step_usage=None)
    record.gpus[1].idle_seconds = 0
    assert build_json(record)["sbatch_options"] == "--time=01:15:00"


def test_reduced_request_always_exceeds_the_usage():
    generator = random.Random(1)
    checked_count = 0
    for _ in range(200):
        elapsed_seconds = generator.randint(300, 8 * 3600)
        cpus_used, peak_bytes = generator.uniform(0.01, 32), generator.uniform(0.01, 128) * GIB
        usage = StepUsage(cpus_used * elapsed_seconds, peak_bytes / 2, peak_bytes)
        report = build_json(
            make_record(elapsed_seconds=elapsed_seconds, utilizations=[1, 1], step_usage=usage)
        )
        options = dict(option.split("=") for option in (report["sbatch_options"] or "").split())
        checked_count += len(options)
        if "--time" in options:
            hours, minutes, _ = map(int, options["--time"].split(":"))
            assert 1.25 * elapsed_seconds <= 3600 * hours + 60 * minutes < 8 * 3600
        if "--mem" in options:
            assert 1.5 * peak_bytes <= int(options["--mem"].removesuffix("G")) * GIB < 128 * GIB
        if "--cpus-per-gpu" in options:
            assert 1.5 * cpus_used <= 2 * int(options["--cpus-per-gpu"]) < 32
    assert checked_count > 200


def test_table_lists_the_usage_of_each_node():
    lines = render_lines(build_report(make_record(node_count=2, host_usage_by_node=CGROUP_USAGE)))
    assert {"n1 6.00 20.0 GiB", "n2 1.00 2.0 GiB"} <= set(lines)
    assert "The mean request of a node is 32 CPUs and 128.0 GiB." in lines


def test_unknown_end_is_shown_as_unknown():
    record = make_record("RUNNING", step_usage=None, is_end_unknown=True)
    report = build_json(record)
    assert (report["state"], report["slurm_state"], report["end"]) == ("ended", None, None)
    assert report["is_end_unknown"] is True
    assert report["sbatch_options"] is None
    assert "End unknown" in render_text(record)
    assert "Time (at least) 1h00m" in render_text(record)


def test_unpriced_usage_has_no_cost_figure():
    record = make_record(rates=UsageRates(price_status="missing"))
    assert build_json(record)["cost"] is None
    assert "Cost not priced" in render_text(record)
    assert "no price for 4.00 GPU-hours" in render_text(record, make_record(restart=1))


def test_costs_in_different_currencies_are_not_added():
    records = make_record(), make_record(restart=1, rates=UsageRates(2, currency="USD"))
    assert build_json(*records)["cost"] is None
    assert "different currencies" in render_text(*records)


def test_gpus_that_only_sacct_knows_have_no_readings():
    report = build_json(make_record(gpus=[]))
    assert [(row["gpu"], row["utilization"]) for row in report["rows"]] == [("unknown", None)] * 4
    assert report["cpu_efficiency"] == approx(4 / 32)
    assert "--gres" not in report["sbatch_options"]
    assert "GPUs (mean) - 4 -" in render_text(make_record(gpus=[]))


def test_resized_run_has_no_efficiency():
    record = make_record()
    record.sacct_segments = (record.sacct_segments[0]._replace(is_continuation=True),)
    report = build_json(record)
    assert (report["cpu_efficiency"], report["host_memory_efficiency"], report["sbatch_options"]) == (
        None,
    ) * 3


def make_array_tasks():
    return [
        make_record(
            state, attributes={"job_id": str(7 + index), "array_job_id": "7", "array_task_id": str(index)}
        )
        for index, state in enumerate(("COMPLETED", "FAILED", "COMPLETED"))
    ]


def test_array_report_counts_the_states_of_its_tasks():
    report = build_json(*make_array_tasks())
    assert (report["slurm_state"], report["sbatch_options"]) == (None, None)
    assert "Task states: 2 COMPLETED, 1 FAILED." in render_text(*make_array_tasks())


def test_csv_rows_identify_their_job_and_are_ascii():
    reports = [build_report(make_record(attributes={"job_name": "=1"})), build_report(*make_array_tasks())]
    text = "".join(render.iter_csv(job_layout.build_csv_report(reports)))
    assert text.isascii()
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["job"] for row in rows] == ["7"] * 4 + ["7_0", "7_1", "7_2"]
    assert [row["slurm_state"] for row in rows[-2:]] == ["FAILED", "COMPLETED"]
    expected = {"cluster": "lab", "username": "alice", "name": "'=1", "currency": "EUR", "gpu": "0"}
    assert expected.items() <= rows[0].items()
    assert rows[0]["plot"] == " ".join("7" * 16)
    assert sum(float(row["cost"]) for row in rows[:4]) == 8
