"""Run `otelproc job` as the users of a real Slurm cluster, and compare it with sacct and with known loads."""

import csv
import io
import json
import shutil
import subprocess
import time
from functools import partial

import pytest
from pytest import approx

from support import fakes, servers
from support.environment import REPOSITORY_ROOT, wait_until
from support.process import OTELPROC_EXECUTABLE, make_remote_write_config, make_slurm_config

MIB = 2**20
LOAD_MIB = 200
LOAD_CPU_SECONDS = 2
# The shell holds LOAD_MIB in `tail`, which buffers its input until the sleep ends. It then runs a loop until
# the kernel stops that at LOAD_CPU_SECONDS.
LOAD_SCRIPT = (
    f"(head -c {LOAD_MIB}M /dev/zero; sleep 3) | tail -n 1 >/dev/null; "
    f"(ulimit -t {LOAD_CPU_SECONDS}; while :; do :; done); exit 0"
)


def run_job_command(lab, service, user, *arguments, environment=()):
    command = [
        *("bash", REPOSITORY_ROOT / "tests/lab/slurm-lab", "as", lab.directory, "root"),
        *("env", *environment, *servers.make_user_options(user)["prefix"], OTELPROC_EXECUTABLE),
        *("job", *map(str, arguments), "--endpoint", f"127.0.0.1:{service.status_port}"),
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def fetch_json(lab, service, user, *arguments, **options):
    result = run_job_command(lab, service, user, *arguments, "--format", "json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def submit_script(lab, user, script, *options):
    return lab.run_as_user(user, "sbatch", "--parsable", *options, "--wrap", script).strip()


def fetch_sacct_rows(lab, job_id, columns):
    command = ["env", "SLURM_TIME_FORMAT=%s", "sacct", "-nP", "--noconvert", "-j", job_id, "-o", columns]
    return [line.split("|") for line in lab.run_as_user("root", *command).splitlines()]


def wait_until_recorded(lab, *job_ids):
    def has_final_rows():
        rows = fetch_sacct_rows(lab, ",".join(job_ids), "JobID,End,JobName")
        recorded_ids = {job_id.partition("_")[0] for job_id, *_ in rows}
        # A job's name is "allocation" until its start record arrives, which can be after its end.
        is_final = all(row[1].isdigit() and row[2] != "allocation" for row in rows if len(row) > 2)
        return recorded_ids >= set(job_ids) and is_final

    wait_until(has_final_rows, 90)


@pytest.fixture
def start_service(lab, make_lab_service, backend):
    def start(processors, **usage_options):
        service = make_lab_service(
            make_remote_write_config(backend), processors | {"usage": usage_options}
        ).start()
        service.wait_until(lambda: service.fetch_metric("slurm_polls_total", result="ok"))
        return service

    return start


def test_efficiency_agrees_with_sacct_and_with_the_load(lab, start_service):
    lab.apply_config("JobAcctGatherType=jobacct_gather/linux\nJobAcctGatherFrequency=1\n")
    service = start_service(lab.make_slurm_config(cache_duration="500ms"), sacct_interval="1s")
    request = ["-c", "4", "--mem=1G", "--time=1:00:00"]
    job_ids = [
        submit_script(lab, "alice", LOAD_SCRIPT, *request, "--gres=gpu:1"),
        submit_script(lab, "alice", f"srun sh -c '{LOAD_SCRIPT}'", *request),
    ]
    wait_until_recorded(lab, *job_ids)
    # Without a PATH the command cannot run sacct, so the GPU job's usage is that which the service recorded.
    fetch_recorded_report = partial(service.fetch_report, "job", job_ids[0], env={"PATH": ""})
    service.wait_until(lambda: fetch_recorded_report()["host_usage_source"] == "sacct", 60)
    reports = [fetch_recorded_report(), fetch_json(lab, service, "alice", job_ids[1])]
    assert [len(report["rows"]) for report in reports] == [1, 0]
    for job_id, report in zip(job_ids, reports, strict=True):
        (total_cpu, allocated_cpu_seconds, _), *steps = fetch_sacct_rows(
            lab, job_id, "TotalCPU,CPUTimeRAW,MaxRSS"
        )
        minutes, seconds = map(float, total_cpu.split(":"))
        max_rss_bytes = max(int(max_rss or 0) for _, _, max_rss in steps)
        assert report["cpu_efficiency"] == approx((60 * minutes + seconds) / int(allocated_cpu_seconds))
        assert report["host_memory_efficiency"] == approx(max_rss_bytes / (1024 * MIB))
        assert LOAD_CPU_SECONDS * 0.9 < report["cpu_seconds"] < LOAD_CPU_SECONDS + 2
        assert report["host_memory_peak"] == approx(LOAD_MIB * MIB, rel=0.15)
        assert (report["slurm_state"], report["exit_code"]) == ("COMPLETED", "0:0")
        assert (report["time_limit"], report["sbatch_options"]) == (3600, "--time=00:10:00")
        print(job_id, total_cpu, max_rss_bytes, report["cpu_efficiency"], report["host_memory_efficiency"])
    other_options = ["--cpus-per-gpu=3", "--mem=15G", "--gres=gpu:a100:2"]
    lab.run_as_user(
        "alice", "sbatch", "--test-only", reports[0]["sbatch_options"], *other_options, "--wrap=true"
    )


def test_jobs_that_otelproc_has_not_recorded_are_looked_up_in_slurm(lab, start_service, slurm, make_service):
    name = "a|b\n\x1b[31m"
    early_id = submit_script(lab, "alice", "exit 3", "--gres=gpu:2", "--time=1-02:03:00", "-J", name)
    array_id = submit_script(lab, "alice", "exit $SLURM_ARRAY_TASK_ID", "--array=0-1")
    pending_id = submit_script(lab, "alice", "true", "--hold", "--gres=gpu:3", "-c", "2", "--time=5")
    pending_array_id = submit_script(lab, "alice", "true", "--hold", "--array=1-4")
    cancelled_id = submit_script(lab, "alice", "true", "--hold")
    lab.run_as_user("alice", "scancel", cancelled_id)
    running_id = submit_script(lab, "bob", "sleep 600", "-c", "3", "--mem=2G")
    wait_until_recorded(lab, early_id, array_id, cancelled_id)
    # This service's cluster has an unrelated job with the ID and the user of the early job.
    slurm.jobs = [fakes.make_job(int(early_id), time.time() - 1000, user_name="alice", cluster="other")]
    other_service = start_service(make_slurm_config(slurm), sacct=False)
    report = fetch_json(lab, other_service, "alice", early_id)
    assert (report["cluster"], report["exit_code"], report["cpus_requested"]) == ("other", None, None)
    slurm.jobs = []
    service = start_service(make_slurm_config(slurm), sacct=False)
    run_command = partial(run_job_command, lab, service)

    work_directory = lab.work_directory / "without-sacct"
    work_directory.mkdir()
    for command in ("squeue", "setpriv"):
        (work_directory / command).symlink_to(shutil.which(command))
    for environment in ([], [f"PATH={work_directory}"]):
        job_ids = early_id, pending_id, cancelled_id, array_id, f"{array_id}_1", f"{pending_array_id}_2"
        early, pending, cancelled, array, task, pending_task = fetch_json(
            lab, service, "alice", *job_ids, environment=environment
        )
        ((start, end),) = fetch_sacct_rows(lab, early_id, "Start,End")[:1]
        assert (early["start"], early["end"], early["name"]) == (int(start), int(end), name)
        assert (early["state"], early["slurm_state"], early["exit_code"]) == ("ended", "FAILED", "3:0")
        assert (early["gpus_requested"], early["time_limit"], early["coverage"]) == (2, 93780, None)
        assert (pending["slurm_state"], pending["start"], pending["elapsed"]) == ("PENDING", None, None)
        assert (pending["gpus_requested"], pending["cpus_requested"], pending["time_limit"]) == (3, 2, 300)
        assert "JobHeldUser" in pending["notes"][0]
        assert (cancelled["slurm_state"], cancelled["start"]) == ("CANCELLED", None)
        assert {row["job"]: row["exit_code"] for row in array["rows"]} == {
            f"{array_id}_0": "0:0",
            f"{array_id}_1": "1:0",
        }
        assert (task["exit_code"], pending_task["slurm_state"]) == ("1:0", "PENDING")

    running = fetch_json(lab, service, "bob", environment=[f"SLURM_JOB_ID={running_id}"])
    assert (running["job"], running["state"], running["end"]) == (running_id, "running", None)
    assert (running["cpus_requested"], running["host_memory_requested"]) == (3, 2048 * MIB)
    assert fetch_json(lab, service, "root", running_id, "--cluster", "lab")["username"] == "bob"
    for flags in (["--cluster", "other"], ["--cluster", "all"], ["--until", "1d"]):
        assert f"no job {running_id} has" in run_command("root", running_id, *flags).stderr

    # Slurm shows bob's job to alice, but the service restricts her to her own jobs.
    result = run_command("alice", running_id, early_id, "1;2", pending_id, "--format", "csv")
    assert result.returncode == 1
    assert [row["job"] for row in csv.DictReader(io.StringIO(result.stdout))] == [early_id, pending_id]
    assert f"no job {running_id} of yours" in result.stderr
    assert "expected a job ID such as 123 or 123_4, got '1;2'" in result.stderr
    table = run_command("alice", early_id, pending_id, array_id).stdout
    assert "\x1b" not in table
    assert all(text in table for text in ("FAILED", "PENDING", "Task states: "))
