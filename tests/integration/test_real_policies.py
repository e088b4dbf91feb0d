"""`otelproc enforce` with a real Slurm, a real service and a local SMTP server."""

import json
import subprocess
import threading
import time
from contextlib import contextmanager

import pytest

from support import servers
from support.environment import wait_until
from support.otlp import encode_request
from support.process import OTELPROC_EXECUTABLE, make_remote_write_config, run_cli
from support.scenario import make_readings
from support.smtp_server import SmtpServer

NODES = ("gpu01", "gpu02", "gpu03", "gpu04")


@contextmanager
def send_readings(service, busy_nodes):
    """Send readings in a thread. GPU 0 of each of `busy_nodes` is active, and all other GPUs are idle."""
    stopped = threading.Event()
    start_seconds = time.time()

    def send_until_stopped():
        while not stopped.wait(0.3):
            now_seconds = time.time()
            joules = 60 * (now_seconds - start_seconds)
            readings = [
                reading
                for node in NODES
                for gpu in range(8)
                for reading in make_readings(
                    now_seconds, gpu, node, util=90 * (gpu == 0 and node in busy_nodes), joules=joules
                )
            ]
            service.send(encode_request(readings))

    thread = threading.Thread(target=send_until_stopped)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


@pytest.fixture
def reservation(lab):
    options = ["users=bob", "nodes=gpu04", "starttime=now", "duration=30"]
    lab.run_as_user("root", "scontrol", "create", "reservation", "reservationname=course", *options)
    yield "course"
    lab.cancel_all_jobs()
    lab.run_as_user("root", "scontrol", "delete", "reservationname=course")


def test_idle_jobs_are_warned_and_cancelled_but_exempt_and_resumed_jobs_are_not(
    lab, reservation, make_lab_service, backend, request
):
    def list_running_jobs():
        return set(lab.run_as_user("root", "squeue", "-h", "-t", "RUNNING", "-o", "%i").split())

    def run_enforce(*arguments, user="root", expected_exit_status=0):
        result = subprocess.run(
            [
                *servers.make_user_options(user)["prefix"],
                OTELPROC_EXECUTABLE,
                "enforce",
                *options,
                *arguments,
            ],
            env=lab.environment,
            capture_output=True,
            text=True,
        )
        assert result.returncode == expected_exit_status, result.stderr
        rows = json.loads(result.stdout)["rows"] if result.stdout else []
        return {row["job"]: f"{row['action']} {row['result']}" for row in rows}, result.stderr

    def wait_for_plan(expected_plan):
        plans = []
        wait_until(
            lambda: plans.append(run_enforce("--dry-run")[0]) or plans[-1] == expected_plan,
            90,
            lambda: plans[-1],
        )

    # The task that starts last has the array's own ID, with which scancel would cancel both tasks.
    array = lab.submit_job("alice", "-w", "gpu02", "--gres=gpu:1", "--array=0-1")
    # Once that task has ended, Slurm 22.05 rejects the raw ID of the other, which the lab's cleanup uses.
    request.addfinalizer(lambda: lab.run_as_user("root", "scancel", f"{array}_0"))
    resumed = str(lab.submit_job("bob", "-w", "gpu03", "--gres=gpu:1"))
    idle = str(lab.submit_job("alice", "-w", "gpu01", "--gres=gpu:1"))
    exempt_by_qos = str(lab.submit_job("bob", "-w", "gpu01", "--gres=gpu:1", "--qos=high"))
    exempt_by_reservation = str(lab.submit_job("bob", f"--reservation={reservation}", "--gres=gpu:1"))
    wait_until(lambda: len(lab.read_task_records()) == 6, 60)
    assert (str(array), "gpu02", [1]) in [record[:3] for record in lab.read_task_records()]
    het_options = ["-w", "gpu01", "--gres=gpu:1", ":", "-w", "gpu02", "--gres=gpu:1"]
    het = lab.run_as_user("alice", "sbatch", "--parsable", "--wrap", "sleep 600", *het_options).strip()
    wait_until(lambda: len(list_running_jobs()) == 8, 60)

    slurm_config = lab.make_slurm_config(
        cache_duration="500ms", device_order={"gpu[01-04]": list("01234567")}
    )
    service = make_lab_service(make_remote_write_config(backend), slurm_config | {"usage": {}}).start()
    policy_path = lab.work_directory / "policy.yaml"
    endpoint = f"127.0.0.1:{service.status_port}"
    options = ["--policy", policy_path, "--endpoint", endpoint, "--format", "json"]
    busy_nodes = {"gpu02"}
    idle_jobs = [idle, f"{array}_1", het]
    exempt_rows = dict.fromkeys((exempt_by_qos, exempt_by_reservation), "none exempt")
    with SmtpServer() as smtp_server, send_readings(service, busy_nodes):
        policy = {
            "rules": {"idle": {"type": "idle", "warn_after": "4s", "grace_period": "3s"}},
            "exempt": {"qos": ["high"], "reservations": ["*"]},
            "mail": {"smtp": smtp_server.settings, "default_domain": "example.org"},
        }
        policy_path.write_text(json.dumps(policy))
        wait_for_plan(dict.fromkeys([*idle_jobs, resumed], "warn planned") | exempt_rows)
        assert "only root" in run_enforce(user="alice", expected_exit_status=1)[1]
        assert smtp_server.mails == []

        assert run_enforce()[0] == dict.fromkeys([*idle_jobs, resumed], "warn done")
        busy_nodes.add("gpu03")
        wait_for_plan(dict.fromkeys(idle_jobs, "cancel planned") | exempt_rows)

        # The service's user is not a Slurm operator.
        policy_path.write_text(json.dumps(policy | {"max_cancellations": 1}))
        rows, errors = run_enforce(user="slurmlab", expected_exit_status=1)
        assert sorted(rows.values()) == ["cancel deferred", "cancel deferred", "cancel failed"]
        assert "cannot cancel job" in errors
        assert len(list_running_jobs()) == 8

        policy_path.write_text(json.dumps(policy))
        assert run_enforce()[0] == dict.fromkeys(idle_jobs, "cancel done")
        assert list_running_jobs() == {f"{array}_0", resumed, exempt_by_qos, exempt_by_reservation}
        assert run_enforce()[0] == {}

    assert sorted((*mail.recipients, mail.subject) for mail in smtp_server.mails) == sorted(
        [
            ("alice@example.org", "3 jobs on lab will be cancelled: idle GPUs"),
            ("bob@example.org", f"Job {resumed} on lab will be cancelled: idle GPUs"),
            *(("alice@example.org", f"Job {job} on lab cancelled: idle GPUs") for job in idle_jobs),
        ]
    )
    actions = service.fetch_report("job", idle)["actions"]
    assert [row["action"] for row in actions if row["result"] == "done"] == ["warn", "cancel"]
    assert "Policy actions" in run_cli("job", resumed, "--endpoint", endpoint).stdout
    assert "actions" not in service.fetch_report("job", exempt_by_qos)
