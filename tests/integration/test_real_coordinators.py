"""Account coordinators and members request usage from a real Slurm cluster with slurmdbd."""

import json
import time
from functools import partial

import pytest

from support import servers
from support.environment import wait_until
from support.otlp import encode_request
from support.process import OTELPROC_EXECUTABLE
from support.sack import ForwardingProxy
from support.scenario import make_readings


@pytest.fixture
def run_sacctmgr(lab):
    """Add `asr`, a sub-account of `speech` with the member bob, and make alice the coordinator of `speech`."""
    run_command = partial(lab.run_as_user, "root", "sacctmgr", "-i")
    run_command("add", "account", "asr", "parent=speech", "qos=normal", "defaultqos=normal")
    run_command("add", "user", "bob", "account=asr")
    run_command("add", "account", "audio", "qos=normal", "defaultqos=normal")
    run_command("add", "user", "bob", "account=audio")
    run_command("add", "coordinator", "account=speech", "names=alice")
    yield run_command
    lab.cancel_all_jobs()
    if "speech" in run_command("-nP", "show", "user", "alice", "withcoord", "format=Coordinators"):
        run_command("remove", "coordinator", "account=speech", "names=alice")
    run_command("remove", "account", "asr,audio")


def fetch_sacct_gpu_seconds(lab, job_ids):
    """Return the GPU-seconds of each job, or None until slurmdbd has recorded the end of all of them."""
    command = ["sacct", "-nPX", "-j", ",".join(map(str, job_ids)), "-o", "JobID,State,ElapsedRaw,AllocTRES"]
    rows = [line.split("|") for line in lab.run_as_user("root", *command).splitlines()]
    gpu_seconds = {
        int(job_id): int(elapsed) * int(dict(item.split("=") for item in tres.split(","))["gres/gpu"])
        for job_id, state, elapsed, tres in rows
        if state == "COMPLETED"
    }
    return gpu_seconds if len(gpu_seconds) == len(job_ids) else None


def test_coordinator_sees_the_account_and_a_member_is_told_of_their_share(
    lab, make_lab_service, run_sacctmgr, register_cleanup
):
    since_flags = ["--since", f"@{int(time.time()) + 1}"]
    time.sleep(1)  # The jobs of earlier tests must precede the report period.
    service = make_lab_service({"debug": {}}, lab.make_slurm_config(cache_duration="500ms") | {"usage": {}})
    # The users are on another host. Slurm uses MUNGE here, so the client falls back from auth/slurm.
    sockets = {"munge_socket": lab.munge_socket, "sack_socket": str(service.directory / "no-sackd")}
    service.config["service"]["status"] |= sockets | {"coordinator_cache_duration": "1s"}
    service.start()
    client_path = lab.work_directory / "remote-client.yaml"
    client_path.write_text(json.dumps(sockets | {"endpoint": register_cleanup(ForwardingProxy(service)).url}))
    prefixes = {user: servers.make_user_options(user)["prefix"] for user in ("alice", "bob")}

    def fetch_usage(user, *flags):
        command = ["env", f"OTELPROC_CLIENT_CONFIG={client_path}", *prefixes[user], OTELPROC_EXECUTABLE]
        flags += ("--format", "json", *since_flags)
        return json.loads(lab.run_lab_script("as", "root", *command, "usage", *flags))

    owners = [("alice", "speech"), ("bob", "speech"), ("bob", "asr"), ("bob", "audio")]
    job_ids = [
        lab.submit_job(user, "-A", account, "-w", "gpu01", f"--gres=gpu:{index % 2 + 1}", duration_seconds=3)
        for index, (user, account) in enumerate(owners)
    ]

    def have_jobs_ended():
        metrics = [metric for gpu in range(8) for metric in make_readings(time.time(), gpu, "gpu01", util=50)]
        service.send(encode_request(metrics))
        return [row["state"] != "running" for row in service.fetch_report("jobs", *since_flags)["rows"]] == [
            True
        ] * 4

    service.wait_until(have_jobs_ended, 60)
    gpu_seconds_by_job = wait_until(lambda: fetch_sacct_gpu_seconds(lab, job_ids))
    alice_speech, bob_speech, bob_asr, _ = (gpu_seconds_by_job[job_id] / 3600 for job_id in job_ids)

    report = fetch_usage("alice", "-A", "speech")
    assert report["gpu_hours"] == pytest.approx(alice_speech + bob_speech)
    assert (report["restricted_to_user"], report["coordinated_accounts"]) == ("alice", ["asr", "speech"])
    assert "accounts that you coordinate (asr, speech)" in report["notes"][-1]
    rows = fetch_usage("alice", "--by", "account")["rows"]
    assert {row["account"]: row["gpu_hours"] for row in rows} == pytest.approx(
        {"speech": alice_speech + bob_speech, "asr": bob_asr}
    )

    report = fetch_usage("bob", "-A", "speech")
    assert report["gpu_hours"] == pytest.approx(bob_speech)
    assert (report["restricted_to_user"], report["coordinated_accounts"]) == ("bob", [])
    assert "The figures are your own share" in report["notes"][-1]

    run_sacctmgr("remove", "coordinator", "account=speech", "names=alice")
    time.sleep(1)  # This is coordinator_cache_duration.
    assert fetch_usage("alice", "-A", "speech")["gpu_hours"] == pytest.approx(alice_speech)
