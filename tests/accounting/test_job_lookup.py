"""Select and merge Slurm's records of one job ID. test_real_job_report.py runs the real commands."""

import json
import shutil
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from otelproc.accounting.query import ReportQuery
from otelproc.cli import main
from otelproc.processors.usage import UsageProcessor
from otelproc.reports.job_lookup import build_slurm_report, complete_report
from otelproc.reports.job_resources import get_facts
from otelproc.slurm.clients import job_runs
from otelproc.slurm.clients.job_runs import JobRunsClient, QueueEntry
from otelproc.slurm.clients.sacct_runs import SacctRun
from otelproc.slurm.model import JobAttributes, JobDetails, StepUsage
from support.fakes import make_job
from support.harness import BASE_TIME
from support.process import make_remote_write_config, make_slurm_config, run_cli
from support.scenario import JobScenario

GIB = 2**30


def make_run(start_offset, end_offset, state="COMPLETED", **attributes):
    """The offsets are seconds after BASE_TIME. The run has eight CPUs, and uses two of them."""
    usage = StepUsage(2 * (end_offset - start_offset), GIB, GIB) if end_offset else None
    return SacctRun(
        JobAttributes("101", "train", "alice", num_nodes="1")._replace(**attributes),
        JobDetails(state, "0:0" if end_offset else "", 7200, "cpu=8,mem=8G,node=1"),
        "n1",
        BASE_TIME + start_offset,
        BASE_TIME + start_offset,
        end_offset and BASE_TIME + end_offset,
        usage,
    )


def make_client(*recorded_runs, queue_entries=()):
    return SimpleNamespace(
        errors=[],
        fetch_recorded_runs=lambda job_id, cluster: recorded_runs,
        fetch_queue_entries=lambda job_id, cluster: queue_entries,
    )


def fetch_facts(client, **query):
    return get_facts(build_slurm_report(client, ReportQuery(job="101", **query)))


def complete_facts(harness, end_seconds, *recorded_runs):
    harness.add_processor(UsageProcessor, "usage")
    JobScenario(harness, (make_job(101, BASE_TIME), end_seconds)).run_steps([BASE_TIME + 10, BASE_TIME + 700])
    report = harness.build_report("job", job="101")
    complete_report(make_client(*recorded_runs), report)
    return get_facts(report)


def test_report_is_completed_from_the_same_run(harness):
    facts = complete_facts(harness, BASE_TIME + 600, make_run(-9000, -8000, "FAILED"), make_run(0, 600))
    assert (facts["slurm_state"], facts["exit_code"], facts["time_limit"]) == ("COMPLETED", "0:0", 7200)
    assert (facts["cpu_efficiency"], facts["host_memory_efficiency"]) == (0.25, 0.125)
    assert facts["sbatch_options"] == "--time=00:15:00 --cpus-per-gpu=3 --mem=2G"


@pytest.mark.parametrize(
    "run", [make_run(1, 600), make_run(0, 600, username="bob"), make_run(0, 600, job_id="102")]
)
def test_report_is_not_completed_from_another_job(harness, run):
    facts = complete_facts(harness, BASE_TIME + 600, run)
    assert (facts["cpus_requested"], facts["cpu_seconds"]) == (None, None)


def test_running_job_takes_only_the_request_from_a_finished_record(harness):
    facts = complete_facts(harness, None, make_run(0, 600))
    assert (facts["state"], facts["end"], facts["cpus_requested"]) == ("running", None, 8)
    assert (facts["exit_code"], facts["cpu_seconds"], facts["sbatch_options"]) == (None, None, None)


@pytest.mark.parametrize(
    "older_run", [make_run(0, 100, "FAILED"), make_run(0, 100, "NODE_FAIL", username="bob")]
)
def test_older_job_with_the_same_id_is_selected_only_by_the_time_range(older_run):
    client = make_client(older_run, make_run(9000, 9600))
    facts = fetch_facts(client)
    assert (facts["runs"], facts["start"], facts["slurm_state"]) == (1, BASE_TIME + 9000, "COMPLETED")
    assert fetch_facts(client, until=BASE_TIME + 5000)["end"] == BASE_TIME + 100


def test_older_array_with_the_same_id_is_omitted():
    tasks = [
        make_run(0, 100, job_id=job_id, array_job_id="101", array_task_id=job_id) for job_id in ("101", "102")
    ]
    assert fetch_facts(make_client(*tasks, make_run(9000, 9600)))["runs"] == 1


def test_requeued_job_has_no_options():
    facts = fetch_facts(make_client(make_run(0, 100, "REQUEUED"), make_run(200, 900)))
    assert (facts["runs"], facts["elapsed"], facts["sbatch_options"]) == (2, 700, None)


def test_segments_of_a_resized_job_are_one_run_without_efficiency():
    facts = fetch_facts(make_client(make_run(0, 100, "RESIZING"), make_run(100, 900)))
    assert (facts["runs"], facts["elapsed"], facts["cpu_efficiency"]) == (1, 900, None)


def test_controller_takes_precedence_over_an_unfinished_record():
    client = make_client(
        make_run(0, 0, "RUNNING"), queue_entries=[QueueEntry(make_run(0, 50, "FAILED"), 0, "")]
    )
    facts = fetch_facts(client)
    assert (facts["runs"], facts["slurm_state"]) == (1, "FAILED")


def install_command(directory, name, script):
    path = directory / name
    path.write_text(f'#!/bin/sh\necho "$@" >>{directory}/{name}.calls\n{script}\n')
    path.chmod(0o755)


def test_command_that_timed_out_is_not_run_again(tmp_path, monkeypatch):
    install_command(tmp_path, "sacct", f"exec {shutil.which('sleep')} 60")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(job_runs, "_TIMEOUT_SECONDS", 1)
    client = JobRunsClient()
    assert client.fetch_recorded_runs("1", "") == client.fetch_recorded_runs("2", "") == []
    assert client.errors == ["sacct timed out after 1 s"] * 2
    assert len((tmp_path / "sacct.calls").read_text().splitlines()) == 1


def test_bad_ids_do_not_lose_the_other_reports(make_service, slurm, backend, tmp_path):
    slurm.jobs = [make_job(101, BASE_TIME), make_job(103, BASE_TIME, gres=["gpu:1(IDX:1)"])]
    service = make_service(
        make_remote_write_config(backend), make_slurm_config(slurm) | {"usage": {}}
    ).start()
    service.wait_until(lambda: service.fetch_metric("slurm_polls_total", result="ok"))
    install_command(tmp_path, "sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1")
    install_command(tmp_path, "squeue", "echo 'Unable to contact slurm controller' >&2; exit 1")
    flags = ["--endpoint", f"127.0.0.1:{service.status_port}", "--format", "json"]
    environment = {"PATH": str(tmp_path), "SLURM_JOB_ID": "103"}
    result = run_cli("job", *flags, "--", "101,9", "--all", "103", env=environment)
    assert result.returncode == 1
    assert [report["job"] for report in json.loads(result.stdout)] == ["101", "103"]
    assert "no job 9 has a recorded GPU allocation; the query to Slurm failed" in result.stderr
    assert "got '--all'" in result.stderr
    assert "--jobs=--all" not in (tmp_path / "squeue.calls").read_text()
    assert json.loads(run_cli("job", *flags, env=environment).stdout)["job"] == "103"


def test_id_is_required_outside_a_job():
    result = CliRunner().invoke(main, ["job"], env={"SLURM_JOB_ID": None})
    assert result.exit_code == 2
    assert "$SLURM_JOB_ID is not set" in result.output
