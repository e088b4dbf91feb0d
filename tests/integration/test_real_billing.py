"""Bill 200 jobs of a real Slurm across an outage, and compare the result with a calculation from sacct."""

import json
import random
import re
import time
from collections import Counter

import pytest
from pytest import approx

from support import servers
from support.environment import wait_until
from support.process import OTELPROC_EXECUTABLE, OtelprocProcess

MIN_JOB_AGE_SECONDS = 10
PRICES = {"a100": 360, "h100": 900}
HIGH_QOS_PRICE = 1800
SHARDS_PER_GPU = 4


@pytest.fixture
def billing_lab():
    tres = "AccountingStorageTRES=gres/gpu,gres/gpu:a100,gres/gpu:h100,gres/shard"
    lab = servers.SlurmTestCluster(
        "--accounting", "--conf", tres, "--conf", f"MinJobAge={MIN_JOB_AGE_SECONDS}"
    )
    yield lab
    lab.close()


def submit_mixed_jobs(lab, rng):
    """Submit 67 jobs, of which 20 are array tasks."""
    commands_by_user = {"alice": [], "bob": []}
    resources = [
        "--gres=gpu:1",
        "--gres=gpu:a100:3",
        "--gres=gpu:h100:2",
        "--gres=shard:3",
        "-N2 --gres=gpu:2",
        "-c1",
    ]
    requeue = '[ -n "$SLURM_RESTART_COUNT" ] && exit; sleep 2; scontrol requeue $SLURM_JOB_ID; sleep 60'
    shrink = "sleep 2; scontrol update job=$SLURM_JOB_ID NumNodes=1; sleep 2"
    jobs = [
        *(
            (rng.choice(resources), f"sleep {rng.choice([0, 1, 3])}; exit {rng.choice([0, 0, 3])}")
            for _ in range(43)
        ),
        *[("--gres=gpu:1 --array=1-10", "sleep 1")] * 2,
        *[("--gres=gpu:2 --requeue", requeue)] * 2,
        ("-N2 --gres=gpu:2", shrink),
        ("--gres=gpu:1", "sleep 1; scancel $SLURM_JOB_ID; sleep 60"),
    ]
    for options, script in jobs:
        user, account = rng.choice([("alice", "vision"), ("alice", "speech"), ("bob", "speech")])
        qos = rng.choice(["normal", "normal", "high"])
        commands_by_user[user].append(f"sbatch -A {account} -q {qos} {options} --wrap '{script}'")
    for user, commands in commands_by_user.items():
        lab.run_as_user(user, "sh", "-ec", "\n".join(commands))


def wait_for_jobs(lab, remaining_ids=()):
    def has_finished():
        rows = [line.split() for line in lab.run_as_user("root", "squeue", "-ho", "%A %r").splitlines()]
        for job_id, reason in rows:
            if reason == "BeginTime":  # Slurm delays a requeued job by two minutes.
                lab.run_as_user("root", "scontrol", "update", f"job={job_id}", "starttime=now")
        return {int(job_id) for job_id, _ in rows} <= set(remaining_ids)

    wait_until(has_finished, 180)


def read_sacct_rows(lab):
    columns = "JobIDRaw,Account,QOS,State,ExitCode,Submit,Start,End,AllocTRES"
    output = lab.run_as_user(
        "root",
        "env",
        "SLURM_TIME_FORMAT=%s",
        "sacct",
        "-anPXD",
        "-j",
        ",".join(map(str, range(1, 300))),
        "-o",
        columns,
    )
    return [line.split("|") for line in output.splitlines()]


def compute_expected_bill(rows):
    """Return the GPU-seconds and the cost of each account."""
    gpu_seconds, costs = Counter(), Counter()
    for _, account, qos, _, _, submit, start, end, tres in rows:
        duration_seconds = int(end) - max(int(start), int(submit))
        counts = {name: int(count) for name, count in re.findall(r"gres/gpu:(\w+)=(\d+)", tres)}
        if shards := re.search(r"gres/shard=(\d+)", tres):
            counts = {"a100": int(shards[1]) / SHARDS_PER_GPU}
        for gpu_type, count in counts.items():
            gpu_seconds[account] += count * duration_seconds
            costs[account] += (
                count * duration_seconds / 3600 * (HIGH_QOS_PRICE if qos == "high" else PRICES[gpu_type])
            )
    return {account: approx((gpu_seconds[account], costs[account])) for account in gpu_seconds}


def test_bill_equals_sacct_after_an_outage_with_no_manual_step(billing_lab, tmp_path):
    lab = billing_lab
    rng = random.Random(1)
    early_job_id = lab.submit_job("alice", "--gres=gpu:2", duration_seconds=2)
    wait_for_jobs(lab)
    time.sleep(4)  # The first correction has a margin of 3 s.
    usage = {"price_per_gpu_hour": PRICES, "prices": [{"qos": "high", "price_per_gpu_hour": HIGH_QOS_PRICE}]}
    processors = lab.make_slurm_config(cache_duration=2, min_job_age=MIN_JOB_AGE_SECONDS)
    service = OtelprocProcess(
        tmp_path, {"debug": {}}, processors | {"usage": usage | {"sacct_interval": "5s"}}, env=lab.environment
    )

    def run_command(*arguments):
        return json.loads(
            lab.run_as_user(
                "root",
                OTELPROC_EXECUTABLE,
                *arguments,
                "--endpoint",
                f"127.0.0.1:{service.status_port}",
                "--format",
                "json",
            )
        )

    def fetch_bill():
        rows = run_command("usage", "--by", "account", "--since", "1h")["rows"]
        return {row["account"]: (row["gpu_hours"] * 3600, row["cost"]) for row in rows}

    try:
        service.start().wait_until(lambda: service.fetch_metric("slurm_polls_total", result="ok"))
        time.sleep(1)
        since_flags = ["--since", f"@{time.time()}"]
        long_job_id = lab.submit_job("bob", "--gres=gpu:2", "-w", "gpu01")
        submit_mixed_jobs(lab, rng)
        wait_for_jobs(lab, [long_job_id])
        service.kill_process()
        submit_mixed_jobs(lab, rng)
        lab.run_as_user("bob", "scancel", long_job_id)
        wait_for_jobs(lab)
        wait_until(lambda: not lab.run_as_user("root", "squeue", "-ht", "all").strip(), 120)
        service.start()
        submit_mixed_jobs(lab, rng)
        wait_for_jobs(lab)
        wait_until(lambda: all(row[7].isdigit() for row in read_sacct_rows(lab)))
        all_rows = read_sacct_rows(lab)
        rows = [row for row in all_rows if row[0] != str(early_job_id)]
        assert len({row[0] for row in rows}) >= 200
        assert {"COMPLETED", "FAILED", "CANCELLED", "REQUEUED", "RESIZING"} <= {
            row[3].split()[0] for row in rows
        }
        expected_states = sorted(
            (row[0], row[3].split()[0], row[4]) for row in rows if "gres/" in row[8] and row[3] != "RESIZING"
        )

        def fetch_states():
            return sorted(
                (row["job_id"], row["slurm_state"], row["exit_code"]) for row in run_command("jobs")["rows"]
            )

        expected_bill = compute_expected_bill(rows)
        wait_until(
            lambda: fetch_states() == expected_states and run_command("usage", *since_flags)["is_complete"],
            60,
            lambda: f"{set(fetch_states()) ^ set(expected_states)} {service.read_log()}",
        )
        assert fetch_bill() == expected_bill
        assert run_command("usage", "--reconcile", *since_flags)["differences"] == []

        lab.run_as_user(
            "root",
            OTELPROC_EXECUTABLE,
            "import",
            "--since",
            "2h",
            "--endpoint",
            f"127.0.0.1:{service.status_port}",
        )
        assert fetch_bill() == compute_expected_bill(all_rows) != expected_bill
        print(fetch_bill())
    finally:
        service.kill_process()
