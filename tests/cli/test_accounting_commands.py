"""`usage` and `jobs` as a user runs them, against a service with a prepared history."""

import csv
import json
import os
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import msgspec
import pytest

from otelproc.accounting.records import UsageRates
from otelproc.reports.model import Column, Report
from support import fakes
from support.process import OtelprocProcess, make_slurm_config, run_cli
from support.run_records import make_record, store_records

BERLIN_ENVIRONMENT = os.environ | {"TZ": "Europe/Berlin"}
RATES = UsageRates(1 / 3, currency="EUR")


def get_berlin_seconds(*fields):
    return int(datetime(*fields, tzinfo=ZoneInfo("Europe/Berlin")).timestamp())


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    slurm = fakes.FakeSlurm()
    processors = make_slurm_config(slurm) | {"usage": {"retention": "9000d"}}
    service = OtelprocProcess(
        tmp_path_factory.mktemp("service"),
        {"debug": {}},
        processors,
        env=os.environ | {"TZ": "America/Los_Angeles"},
    )
    start_seconds = get_berlin_seconds(2026, 2, 28, 22)
    records = [
        make_record(
            1, start_seconds, get_berlin_seconds(2026, 4, 1, 5) - start_seconds, rates=RATES, state="TIMEOUT"
        ),
        make_record(
            2, get_berlin_seconds(2026, 4, 2), rates=RATES, state="FAILED", username="bob", qos="high"
        ),
        make_record(3, get_berlin_seconds(2026, 4, 3), 60, rates=RATES, state="COMPLETED"),
    ]
    store_records(service.state_directory, records)
    yield service.start()
    service.kill_process()
    slurm.close()


def run_command(service, command_line, *arguments, env=BERLIN_ENVIRONMENT):
    return run_cli(
        *command_line.split(), *arguments, "--endpoint", f"127.0.0.1:{service.status_port}", env=env
    )


def test_usage_csv_has_the_months_of_the_caller_and_is_fit_for_a_spreadsheet(service):
    result = run_command(service, "usage --by month,user --since 2026-02 --until 2026-05 --format csv")
    rows = list(csv.DictReader(result.stdout.splitlines()))
    keys = ("month", "username", "gpu_hours", "cost", "since_local", "until_local")
    # March has 743 hours in Berlin, because daylight saving time starts.
    assert [tuple(row[key] for key in keys) for row in rows] == [
        ("2026-02", "alice", "2", "0.666667", "2026-02-01 00:00:00", "2026-03-01 00:00:00"),
        ("2026-03", "alice", "743", "247.666667", "2026-03-01 00:00:00", "2026-04-01 00:00:00"),
        ("2026-04", "alice", "5.016667", "1.672222", "2026-04-01 00:00:00", "2026-05-01 00:00:00"),
        ("2026-04", "bob", "1", "0.333333", "2026-04-01 00:00:00", "2026-05-01 00:00:00"),
    ], result.stderr
    assert {(row["cluster"], row["currency"]) for row in rows} == {("lab", "EUR")}
    assert rows[1]["since"] == str(get_berlin_seconds(2026, 3, 1))


def test_usage_csv_without_until_ends_now(service):
    start_seconds = time.time()
    result = run_command(service, "usage --since 2026-01 --qos high --format csv")
    (row,) = csv.DictReader(result.stdout.splitlines())
    assert row["username"] == "bob"
    assert start_seconds <= int(row["until"]) <= time.time() + 1


def test_longest_range_by_month_fits_in_a_request(service):
    since = f"{datetime.now().year - 29}-{datetime.now().month:02}"
    result = run_command(service, f"usage --by month --since {since} --format json")
    assert [row["month"] for row in json.loads(result.stdout)["rows"]] == ["2026-02", "2026-03", "2026-04"]


@pytest.mark.parametrize(
    ("options", "expected_jobs"),
    [
        ("--state to", "1"),
        ("--state F --state timeout", "12"),
        ("--state running", ""),
        ("--qos high", "2"),
        ("--sort -elapsed --limit 2", "12"),
        ("--sort elapsed --limit 2", "32"),
    ],
)
def test_job_ids_obey_the_options(service, options, expected_jobs):
    result = run_command(service, f"jobs --since 2026-01 --ids {options}")
    assert (result.returncode, result.stdout.split()) == (0, list(expected_jobs)), result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["jobs", "--ids", "--state", "crashed"], "got 'crashed'"),
        (["jobs", "--ids", "--state", ""], "got ''"),
        (["jobs", "--ids", "--qos", ""], "must not be empty"),
        (["jobs", "--ids", "--user", ""], "must not be empty"),
        (["jobs", "--ids", "--nodes", ""], "must not be empty"),
        (["jobs", "--sort", "size"], "got 'size'"),
        (["top", "--sort", "size"], "got 'size'"),
        (["usage", "--by", "account,week"], "got 'week'"),
        (["usage", "--by", "month", "--reconcile"], "cannot be combined"),
        (["usage", "--by", "month", "--since", "1980-01"], "at most 360 months"),
    ],
)
def test_invalid_options_are_usage_errors(service, arguments, expected_message):
    result = run_command(service, "", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert expected_message in result.stderr


class FixedResponseServer(fakes.FakeHttpServer):
    body = b""

    def handle_request(self, path, headers, body):
        return 200, self.body


@pytest.mark.parametrize(
    "command_line", ["jobs --ids --state F", "jobs --ids --qos a", "jobs --sort job", "usage --qos a"]
)
def test_service_that_ignores_a_new_option_is_an_error(register_cleanup, command_line):
    server = register_cleanup(FixedResponseServer())
    server.body = msgspec.json.encode(Report([Column("job", "Job")], [{"job": "1", "cluster": "lab"}]))
    result = run_cli(*command_line.split(), "--endpoint", server.url)
    assert (result.returncode, result.stdout) == (1, "")
    assert "too old for --" in result.stderr


def test_prometheus_has_no_slurm_states(register_cleanup):
    server = register_cleanup(FixedResponseServer())
    server.body = json.dumps({"status": "success", "data": {"resultType": "vector", "result": []}}).encode()
    result = run_cli("jobs", "--state", "ended,FAILED", "--prometheus", server.url)
    assert (result.returncode, result.stdout) == (1, "")
    assert "Prometheus does not have Slurm's job states" in result.stderr
    assert run_cli("jobs", "--state", "running", "--prometheus", server.url).returncode == 0


@pytest.mark.parametrize(
    ("time_range", "expected_status"), [("2026-04 --until 2026-05", 3), ("2026-05 --until 2026-06", 0)]
)
def test_reconcile_exit_status_says_whether_there_are_differences(
    service, tmp_path, time_range, expected_status
):
    for name, output in {"sacct": "", "sacctmgr": "gres|gpu\n"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\nprintf '{output}'\n")
        (tmp_path / name).chmod(0o755)
    environment = BERLIN_ENVIRONMENT | {"PATH": str(tmp_path)}
    result = run_command(
        service, f"usage --reconcile --by account,user --format json --since {time_range}", env=environment
    )
    assert result.returncode == expected_status, result.stderr
    assert len(json.loads(result.stdout)["differences"]) == expected_status
