import io

from rich.console import Console

from otelproc.reports import jobs, render
from otelproc.reports.model import Column, Report

RUN_ROW = {
    "job": "1234567",
    "username": "alice123",
    "state": "running",
    "elapsed": 4000,
    "gpus": 8,
    "gpu_hours": 8.9,
    "utilization": 1,
    "idle_gpu_hours": 0,
    "coverage": 1,
    "energy_kwh": 5.5,
}


def render_lines(report, width):
    output = io.StringIO()
    Console(file=output, width=width).print(render.build_table(report, width))
    return output.getvalue().rstrip().splitlines()


def test_wide_table_has_full_headings():
    headings, _ = render_lines(Report(jobs.COLUMNS, [RUN_ROW]), 200)
    assert "Utilization" in headings
    assert "Energy coverage" in headings


def test_narrow_table_abbreviates_headings_instead_of_truncating_values():
    headings, values = render_lines(Report(jobs.COLUMNS, [RUN_ROW]), 80)
    assert " ".join(headings.split()) == "Job User State Time GPUs GPU-h Util Idle GPU-h Cov kWh"
    assert " ".join(values.split()) == "1234567 alice123 running 1h06m 8 8.90 100% 0.000 100% 5.50"


def test_facts_that_do_not_fit_move_to_the_next_line():
    facts = [(Column(key, "Energy coverage"), "2027-01-05 20:28") for key in "abc"]
    lines = render_lines(Report([], [], facts=facts), 80)
    assert [line.count("Energy coverage  2027-01-05 20:28") for line in lines] == [2, 1]
