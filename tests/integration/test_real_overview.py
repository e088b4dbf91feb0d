"""Compare the output of the slurm receiver with sinfo, squeue, sdiag and sacct."""

import json
import re
import time
from collections import Counter
from datetime import datetime

import pytest

from support.environment import wait_until
from support.process import make_remote_write_config


def parse_gpu_count(gres):
    return sum(map(int, re.findall(r"gpu:(?:\w+:)?(\d+)", gres)))


def sum_latest_values(backend, metric_name, *label_names):
    """Return the positive sums of the latest samples of `metric_name`, grouped by `label_names`."""
    points = backend.list_samples(metric_name)
    latest_seconds = max(point.time_seconds for point in points)
    sums = Counter()
    for point in points:
        if point.time_seconds == latest_seconds:
            sums[tuple(point.labels.get(name, "") for name in label_names)] += point.value
    return +sums


def fetch_slurm_table(lab, command, columns, *flags):
    format_option = ",".join(f"{column}:100|" for column in columns.split())
    output = lab.run_as_user("root", command, "-ah", *flags, "-O", format_option)
    return [[cell.strip() for cell in line.split("|")[:-1]] for line in output.splitlines()]


def read_log_records(path):
    """Return the event name and the merged attributes and body fields of each OTLP JSON log record."""
    resources = [
        resource for line in path.read_text().splitlines() for resource in json.loads(line)["resourceLogs"]
    ]
    scopes = [scope for resource in resources for scope in resource["scopeLogs"]]
    records = []
    for scope in scopes:
        for record in scope["logRecords"]:
            pairs = [*record.get("attributes", []), *record["body"]["kvlistValue"]["values"]]
            fields = {pair["key"]: next(iter(pair["value"].values())) for pair in pairs}
            records.append((record["eventName"], fields))
    return records


def assert_node_metrics_match_sinfo(lab, backend):
    node_counts = Counter()
    configured_gpus = Counter()
    gpus_by_state = Counter()
    rows = fetch_slurm_table(lab, "sinfo", "PartitionName StateLong Reason Gres GresUsed", "-N")
    for partition, state, reason, gres, used_gres in rows:
        node_counts[partition, state, reason.replace("none", "")] += 1
        configured_gpus[partition,] += parse_gpu_count(gres)
        unallocated_state = "down" if "drain" in state else "free"
        gpus_by_state[partition, "allocated"] += parse_gpu_count(used_gres)
        gpus_by_state[partition, unallocated_state] += parse_gpu_count(gres) - parse_gpu_count(used_gres)
    assert ("batch", "draining", "bad fan") in node_counts
    node_labels = ("partition", "state", "reason")
    assert sum_latest_values(backend, "slurm_cluster_partition_nodes", *node_labels) == node_counts
    assert sum_latest_values(backend, "slurm_partition_configured_gpus", "partition") == configured_gpus
    assert sum_latest_values(backend, "slurm_cluster_partition_gpus", "partition", "state") == +gpus_by_state
    gpus_by_type = sum_latest_values(backend, "slurm_cluster_configured_gpus", "gpu_type")
    assert gpus_by_type == {("a100",): 28, ("h100",): 4}


def assert_queue_metrics_match_squeue(lab, backend):
    job_counts = Counter()
    requested_gpus = Counter()
    rows = fetch_slurm_table(lab, "squeue", "State Partition Account Reason NumNodes tres-per-node", "-r")
    for state, partition, account, reason, node_count, gres_per_node in rows:
        key = (state.lower(), partition, account, reason if state == "PENDING" else "")
        job_counts[key] += 1
        requested_gpus[key] += int(node_count) * parse_gpu_count(gres_per_node)
    assert job_counts.total() == 7
    label_names = ("state", "partition", "account", "reason")
    assert sum_latest_values(backend, "slurm_queue_jobs", *label_names) == job_counts
    assert sum_latest_values(backend, "slurm_queue_gpus", *label_names) == requested_gpus
    assert sum_latest_values(backend, "slurm_queue_longest_wait_seconds", "partition").keys() == {("batch",)}


def assert_scheduler_metrics_match_sdiag(lab, backend):
    submitted_count = int(re.search(r"Jobs submitted: *(\d+)", lab.run_as_user("root", "sdiag"))[1])
    assert sum_latest_values(backend, "slurm_scheduler_jobs_submitted_total")[()] == submitted_count


def assert_finished_jobs_match_sacct(lab, records, first_job_id, last_job_id):
    jobs = [
        fields
        for name, fields in records
        if name == "slurm.job.finished" and int(fields["job_id"]) >= first_job_id
    ]
    flags = ["-nPX", "-j", f"{first_job_id},{last_job_id}", "-o", "JobIDRaw,User,State,Start,End"]
    sacct_rows = lab.run_as_user("root", "env", "SLURM_TIME_FORMAT=%s", "sacct", *flags).split()
    rows = ["|".join(job[key] for key in ("job_id", "username", "state", "start", "end")) for job in jobs]
    assert sorted(rows) == sorted(sacct_rows)
    assert {(job["job_name"], job["gpus"]) for job in jobs} == {("a|b\nc", "2"), ("wrap", "1")}


@pytest.mark.parametrize("source", ["slurmrestd", "slurmctld"])
def test_receiver_output_matches_slurm_commands(lab, make_lab_service, backend, request, source):
    start_seconds = int(time.time())
    request.addfinalizer(
        lambda: lab.run_as_user("root", "scontrol", "update", "nodename=gpu[02,04]", "state=resume")
    )
    backfilled_job_id = lab.submit_job("bob", "--gres=gpu:2", "-J", "a|b\nc", duration_seconds=0)
    state_command = ["sacct", "-nX", "-j", backfilled_job_id, "-o", "State"]
    wait_until(lambda: "COMPLETED" in lab.run_as_user("root", *state_command))
    lab.cancel_all_jobs()
    lab.submit_job("alice", "-w", "gpu0[2-3]", "-N2", "--gres=gpu:5")
    wait_until(lambda: len(lab.read_task_records()) == 2, 60)
    lab.run_as_user("root", "scontrol", "update", "nodename=gpu[02,04]", "state=drain", "reason=bad fan")
    lab.submit_job("bob", "-w", "gpu03", "--gres=gpu:8")
    lab.submit_job("alice", "-A", "speech", "-p", "debug", "--gres=gpu:2", "--array=1-9:2", "--hold")
    backfill = {
        "since": datetime.fromtimestamp(start_seconds).isoformat(),
        "until": datetime.fromtimestamp(time.time() + 60).isoformat(),
    }
    service = make_lab_service(
        make_remote_write_config(backend),
        lab.make_slurm_config(source, cache_duration="500ms"),
        receivers={"slurm": {"collection_interval": "1s", "records_interval": "1s", "backfill": backfill}},
    )
    records_path = service.directory / "records.jsonl"
    service.config["exporters"]["file"] = {"path": str(records_path)}
    service.config["service"]["pipelines"]["logs"] = {"receivers": ["slurm"], "exporters": ["file"]}
    service.start()

    def has_job_record(job_id):
        attribute = f'"job_id","value":{{"stringValue":"{job_id}"}}'
        return records_path.exists() and attribute in records_path.read_text()

    new_job_id = lab.submit_job("alice", "-w", "gpu01", "--gres=gpu:1", duration_seconds=1)
    service.wait_until(lambda: has_job_record(new_job_id))
    service.wait_until(lambda: has_job_record(backfilled_job_id))
    # The receiver queries the QOS table and then the association table after it has emitted the jobs.
    service.wait_until(lambda: '"slurm.association"' in records_path.read_text())
    backend.points.clear()
    service.wait_until(lambda: len(backend.get_points_by_name("slurm_cluster_up")) > 3)

    assert_node_metrics_match_sinfo(lab, backend)
    assert_queue_metrics_match_squeue(lab, backend)
    assert_scheduler_metrics_match_sdiag(lab, backend)
    records = read_log_records(records_path)
    assert_finished_jobs_match_sacct(lab, records, backfilled_job_id, new_job_id)
    assert [fields["Name"] for name, fields in records if name == "slurm.qos"] == ["normal", "high"]
    associations = [fields for name, fields in records if name == "slurm.association"]
    assert ("alice", "vision") in [(fields.get("User"), fields["Account"]) for fields in associations]
