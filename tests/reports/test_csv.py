import csv
import math
import random
import re

import pytest

from otelproc.reports import render
from otelproc.reports.model import Column, Report
from support.run_records import build_report

RELEASED_USAGE_FIELDS = (
    "gpu_hours,utilization,idle_gpu_hours,coverage,energy_kwh,energy_coverage,co2_kg,cost,energy_is_estimate"
)
RELEASED_JOBS_FIELDS = f"job,job_id,restart,cluster,partition,end,username,account,name,state,start,elapsed,nodes,gpus,{RELEASED_USAGE_FIELDS},memory_peak"


def format_cells(unit, values):
    report = Report(
        [Column("id", ""), Column("value", "", unit)], [{"id": 1, "value": value} for value in values]
    )
    return [row["value"] for row in csv.DictReader("".join(render.iter_csv(report)).splitlines())]


@pytest.mark.parametrize(
    ("unit", "value", "expected"),
    [
        ("ratio", 0.49632804150808313, "0.4963"),
        ("hours", 1 / 3600, "0.000278"),
        ("money", 123456789.123456789, "123456789.123457"),
        ("money", 1200.0, "1200"),
        ("money", 0.0, "0"),
        ("money", 1e17, "100000000000000000"),
        ("kwh", 2.5e-5, "0.000025"),
        ("kwh", -1e-12, "0"),
        ("celsius", -3.14159, "-3.14"),
        ("hertz", 1.98e9, "1980000000"),
        ("time", 1799408719.1234567, "1799408719.1234567"),
        ("time", 1799408700.0, "1799408700"),
        ("bytes", 85899345920.0, "85899345920"),
        ("bytes", 2.0**60, "1152921504606847000"),
        ("text", 0.1 + 0.2, "0.3"),
        ("ratio", math.nan, ""),
        ("watts", math.inf, ""),
        ("money", None, ""),
    ],
)
def test_numbers_are_rounded_by_unit(unit, value, expected):
    assert format_cells(unit, [value]) == [expected]


def test_sum_of_many_costs_keeps_its_cents():
    rng = random.Random(1)
    costs = [10 ** rng.uniform(-8, 6) for _ in range(20_000)]
    cells = format_cells("money", costs)
    assert all(re.fullmatch(r"\d+(\.\d{1,6})?", cell) for cell in cells)
    assert math.fsum(map(float, cells)) == pytest.approx(math.fsum(costs), abs=0.0005, rel=0)


def test_json_is_not_rounded():
    report = Report([Column("value", "", "ratio")], [{"value": 0.49632804150808313}])
    assert "0.49632804150808313" in render.format_json(report)


@pytest.mark.parametrize(
    ("name", "parameters", "expected_prefix"),
    [
        ("usage", {}, f"username,runs,{RELEASED_USAGE_FIELDS},"),
        ("jobs", {}, f"{RELEASED_JOBS_FIELDS},"),
        ("jobs", {"idle_for": 60}, f"{RELEASED_JOBS_FIELDS},idle_seconds,"),
        ("usage", {"by": "cluster,currency,cluster"}, "cluster,currency,runs,"),
    ],
)
def test_new_fields_follow_the_released_ones(name, parameters, expected_prefix):
    header = "".join(render.iter_csv(build_report(name, [], **parameters))).strip()
    assert header.startswith(expected_prefix)
    assert len(set(header.split(","))) == len(header.split(","))
