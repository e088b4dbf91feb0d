"""Compare job accounting with sacct on a real Slurm cluster, requesting the reports as different users."""

import json
import os
import time
from functools import partial

import pytest
import requests

from support import servers
from support.environment import find_free_port, wait_until
from support.otlp import encode_request
from support.process import OTELPROC_EXECUTABLE, fetch_samples
from support.scenario import make_readings

JOB_DURATION_SECONDS = int(os.environ.get("OTELPROC_JOB_SECONDS", 12))


def fetch_sacct_interval(lab, job_id):
    """Return the start and end of the job in Unix seconds, or None until slurmdbd has both."""
    command = ["env", "SLURM_TIME_FORMAT=%s", "sacct", "-nPX", "-j", job_id, "-o", "Start,End"]
    fields = lab.run_as_user("root", *command).strip().split("|")
    return list(map(int, fields)) if all(map(str.isdigit, fields)) else None


def fetch_sacct_duration_seconds(lab, job_id):
    start_seconds, end_seconds = fetch_sacct_interval(lab, job_id)
    return end_seconds - start_seconds


def fetch_report_as_user(lab, service, user, *arguments):
    prefix = servers.make_user_options(user)["prefix"]
    flags = ["--endpoint", f"127.0.0.1:{service.status_port}", "--format", "json"]
    # `--reconcile` exits with 3 if it lists a difference.
    shell_command = ["sh", "-c", '"$@" || test $? = 3', "sh", *prefix, OTELPROC_EXECUTABLE]
    return json.loads(lab.run_lab_script("as", "root", *shell_command, *arguments, *flags))


def count_tasks_ended_before(lab, time_seconds):
    return sum(1 for *_, end_seconds in lab.read_task_records() if end_seconds and end_seconds < time_seconds)


def send_scrapes_across_a_crash(lab, service, held_job_id):
    """Send scrapes until all three jobs have ended. The job `held_job_id` runs while `service` is down."""
    start_seconds = now_seconds = time.time()
    was_killed = False
    # `now_seconds` is the time of the last scrape, so a scrape follows the jobs even if the restart is slow.
    while count_tasks_ended_before(lab, now_seconds - 2) < 3:
        now_seconds = time.time()
        elapsed_seconds = now_seconds - start_seconds
        assert elapsed_seconds < JOB_DURATION_SECONDS + 90
        joules = 300 * (elapsed_seconds + 1)
        metrics = []
        for gpu in range(8):
            metrics += make_readings(now_seconds, gpu, "gpu01", util=75, watts=300, joules=joules)
        service.send(encode_request(metrics))
        if elapsed_seconds > JOB_DURATION_SECONDS / 2 and not was_killed:
            service.kill_process()
            was_killed = True
            lab.run_as_user("bob", "scontrol", "release", held_job_id)
            wait_until(lambda: fetch_sacct_interval(lab, held_job_id))
            service.start()
        time.sleep(0.4)
    # A scrape leaves the ingest queue only after a later poll, which reports the end of the jobs.
    service.wait_until(lambda: service.fetch_metric("queued_points", queue="inbox metrics") == 0)


def assert_job_report_matches_sacct(lab, service, user, job_id):
    start_seconds, end_seconds = wait_until(lambda: fetch_sacct_interval(lab, job_id))
    duration_seconds = end_seconds - start_seconds
    report = fetch_report_as_user(lab, service, user, "job", job_id)
    assert (report["start"], report["end"]) == (start_seconds, end_seconds)
    assert report["gpu_hours"] * 3600 == pytest.approx(2 * duration_seconds)
    # Slurm rounds the end time down, so the last sample can be up to a second later.
    assert report["energy_kwh"] * 3.6e6 == pytest.approx(600 * duration_seconds, abs=600)
    assert report["utilization"] == pytest.approx(0.75)
    print(job_id, duration_seconds, report["energy_kwh"] * 3.6e6)


def assert_remote_callers_need_a_munge_credential(lab, service):
    def request_jobs(authorization):
        # The Forwarded header simulates another host, where only MUNGE can identify the caller.
        headers = {"Forwarded": "for=login", "Authorization": authorization}
        return requests.get(f"{service.status_url}/api/v1/jobs", headers=headers, timeout=30)

    munge_command = ["munge", "--socket", lab.munge_socket, "--string", "otelproc report"]
    authorization = f"Munge {lab.run_as_user('bob', *munge_command).strip()}"
    assert [row["username"] for row in request_jobs(authorization).json()["rows"]] == ["bob"]
    assert request_jobs(authorization).status_code == 401  # A credential is valid only once.
    assert request_jobs("").status_code == 401


def test_jobs_are_accounted_across_a_crash_and_visible_only_to_their_owners(lab, make_lab_service):
    since_flags = ["--since", f"@{int(time.time()) + 1}"]
    time.sleep(1)  # The jobs of earlier tests must precede the report period.
    port = find_free_port()
    service = make_lab_service(
        {"prometheus": {"endpoint": f"127.0.0.1:{port}"}},
        lab.make_slurm_config(cache_duration="500ms") | {"usage": {"sacct": False}},
    )
    records_path = service.directory / "jobs.jsonl"
    service.config["exporters"]["file"] = {"path": str(records_path)}
    service.config["service"]["pipelines"]["metrics"]["exporters"] = ["prometheus"]
    service.config["service"]["pipelines"]["logs"] = {"exporters": ["file"]}
    service.config["service"]["status"]["munge_socket"] = lab.munge_socket
    service.start()
    fetch_report = partial(fetch_report_as_user, lab, service)
    job_flags = ["-w", "gpu01", "--gres=gpu:2", "-J", "a|b\nc"]
    job_ids = {
        user: lab.submit_job(user, *job_flags, duration_seconds=JOB_DURATION_SECONDS)
        for user in ("alice", "bob")
    }
    unobserved_job_id = lab.submit_job("bob", "-w", "gpu02", "--gres=gpu:3", "--hold", duration_seconds=1)
    send_scrapes_across_a_crash(lab, service, unobserved_job_id)
    for user, job_id in job_ids.items():
        assert_job_report_matches_sacct(lab, service, user, job_id)

    with pytest.raises(AssertionError, match=f"no job {job_ids['bob']} of yours"):
        fetch_report("alice", "job", job_ids["bob"])
    alice_report = fetch_report("alice", "usage", "--reconcile", *since_flags)
    assert [row["username"] for row in alice_report["rows"]] == ["alice"]
    assert alice_report["restricted_to_user"] == "alice"

    root_report = fetch_report("root", "usage", "--reconcile", *since_flags)
    unobserved_gpu_seconds = 3 * fetch_sacct_duration_seconds(lab, unobserved_job_id)
    observed_gpu_seconds = 2 * fetch_sacct_duration_seconds(lab, job_ids["bob"])
    differences = [(row["job_id"], row["sacct_gpu_seconds"]) for row in root_report["differences"]]
    assert differences == [(str(unobserved_job_id), unobserved_gpu_seconds)]
    bob_row = next(row for row in root_report["rows"] if row["username"] == "bob")
    assert bob_row["gpu_hours"] * 3600 == pytest.approx(observed_gpu_seconds + unobserved_gpu_seconds)
    assert bob_row["coverage"] < 1

    def has_both_usage_records():
        service.send(encode_request(make_readings(time.time(), 0, "gpu01", util=0)))
        return records_path.exists() and records_path.read_text().count('"slurm.job.usage"') == 2

    # Each run waits two minutes for the samples that are missing because of the crash.
    service.wait_until(has_both_usage_records, 180)
    assert all(json.loads(line)["resourceLogs"] for line in records_path.read_text().splitlines())
    exported_gpu_seconds = sum(
        sample.value
        for sample in fetch_samples(f"http://127.0.0.1:{port}/metrics")
        if sample.name == "slurm_job_gpu_allocated_seconds_total"
    )
    assert exported_gpu_seconds == pytest.approx(
        fetch_report("root", "usage", *since_flags)["gpu_hours"] * 3600
    )

    assert_remote_callers_need_a_munge_credential(lab, service)
