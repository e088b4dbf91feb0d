"""Run otelproc as an unprivileged user with a real Collector, Slurm cluster and Prometheus."""

import random
import re
import shlex
import time

import pytest

from support import fakes, otlp, servers
from support.environment import REPOSITORY_ROOT, wait_until
from support.process import make_otlp_http_config, make_remote_write_config

NODES = ("gpu01", "gpu02", "gpu03", "gpu04")


def read_jobs_by_gpu(lab):
    """Map each (node, GPU index) to the comma-separated IDs of the jobs whose tasks were assigned it."""
    job_ids_by_gpu = {}
    for job_id, node, gpus, _, _ in lab.read_task_records():
        for gpu in gpus:
            job_ids_by_gpu.setdefault((node, gpu), []).append(job_id)
    return {key: ",".join(sorted(job_ids)) for key, job_ids in job_ids_by_gpu.items()}


def get_jobs_by_gpu(label_sets):
    return {
        (labels["slurm_node"], int(labels["gpu"])): labels["job_id"]
        for labels in label_sets
        if "job_id" in labels
    }


def count_ended_tasks(lab):
    return sum(1 for *_, end_seconds in lab.read_task_records() if end_seconds)


@pytest.mark.parametrize("source", ["slurmrestd", "slurmctld"])
def test_job_labels_in_prometheus_match_cuda_visible_devices(
    lab, make_lab_service, prometheus, register_cleanup, make_directory, source
):
    processors = lab.make_slurm_config(source, cache_duration="1s")
    service = make_lab_service(make_remote_write_config(prometheus), processors).start()
    gpu_exporter = register_cleanup(fakes.FakeExporter(lambda: fakes.build_dcgm_text(NODES)))
    node_exporter = register_cleanup(fakes.FakeExporter(lambda: "node_load1 2\n"))
    environment = {
        "GPU_EXPORTER": gpu_exporter.target,
        "NODE_EXPORTER": node_exporter.target,
        "SCRAPE_INTERVAL": "1s",
        "OTELPROC_ENDPOINT": service.protocols["grpc"]["endpoint"],
    }
    config_path = REPOSITORY_ROOT / "collector-config.yaml"
    register_cleanup(servers.Collector(make_directory(), config_path, **environment)).start()

    first_job_id = lab.submit_job("alice", "-w", "gpu01", "--gres=gpu:1", "-J", 'x UserId=root(0)\n"JobId=9')
    lab.submit_job("bob", "-w", "gpu0[1-3]", "-N3", "--gres=gpu:2")
    lab.submit_job("alice", "-w", "gpu03", "--gres=gpu:h100:3", "--qos=high")
    lab.submit_job("alice", "-w", "gpu02", "--gres=gpu:1", "--array=0-1")
    wait_until(lambda: len(lab.read_task_records()) == 7, 60)
    expected_jobs = read_jobs_by_gpu(lab)

    def fetch_label_sets(selector):
        return [series["metric"] for series in prometheus.run_query(selector)]

    def has_expected_jobs():
        label_sets = fetch_label_sets(otlp.POWER_METRIC)
        return len(label_sets) == 32 and get_jobs_by_gpu(label_sets) == expected_jobs

    service.wait_until(has_expected_jobs, 60)
    assert len(expected_jobs) == 12
    assert prometheus.query_values(f'count({otlp.POWER_METRIC}{{gpu_state="free"}})') == [20]
    allocation_query = 'sum(slurm_gpu_allocation{username="alice",qos="high",slurm_cluster="lab"})'
    assert prometheus.query_values(allocation_query) == [3]
    assert prometheus.query_values('count(DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{array_task_id="1"})') == [1]

    node, gpu = next(key for key, job_id in expected_jobs.items() if job_id == str(first_job_id))
    cancel_seconds = time.time()
    lab.run_as_user("root", "scancel", first_job_id)
    wait_until(lambda: not lab.run_as_user("root", "squeue", "-hj", first_job_id).strip())
    second_job_id = lab.submit_job("bob", "-w", node, "--gres=gpu:1")
    power_selector = f'{otlp.POWER_METRIC}{{slurm_node="{node}",gpu="{gpu}"}}'
    service.wait_until(
        lambda: [labels.get("job_id") for labels in fetch_label_sets(power_selector)] == [str(second_job_id)]
    )
    # The GPU has exactly one series at every time during the job change.
    for step in range(int((time.time() - cancel_seconds) * 4) + 1):
        assert prometheus.query_values(f"sum({power_selector})", cancel_seconds + step / 4) == [300]
    assert service.fetch_metric("dropped_points_total") == 0


def test_late_samples_of_consecutive_jobs_are_attributed_by_sample_time(lab, make_lab_service, backend):
    service = make_lab_service(make_otlp_http_config(backend), lab.make_slurm_config()).start()
    rng = random.Random(7)
    for _ in range(8):
        user = rng.choice(["alice", "bob"])
        lab.submit_job(user, "-w", "gpu01", "--gres=gpu:4", duration_seconds=rng.randint(7, 10))
    pending_scrapes = []
    scrape_count = 0
    deadline_seconds = time.time() + 120
    while pending_scrapes or count_ended_tasks(lab) < 8:
        now_seconds = time.time()
        assert now_seconds < deadline_seconds
        if count_ended_tasks(lab) < 8:
            scrape_count += 1
            delay_seconds = rng.uniform(3, 12) if scrape_count % 3 == 0 else 0
            pending_scrapes.append((now_seconds + delay_seconds, now_seconds))
        for due_seconds, sample_seconds in pending_scrapes.copy():
            if due_seconds <= now_seconds:
                pending_scrapes.remove((due_seconds, sample_seconds))
                service.send(otlp.encode_request(otlp.make_gpu_gauges(sample_seconds, "gpu01")))
        time.sleep(0.25)
    service.wait_until_drained()

    assert len(backend.list_samples()) == 8 * scrape_count
    attributed_count = 0
    task_records = lab.read_task_records()
    for point in backend.list_samples():
        gpu = int(point.labels["gpu"])
        runs = [(job_id, start, end) for job_id, _, gpus, start, end in task_records if gpu in gpus]
        # A task starts and ends slightly inside its allocation, so samples near a boundary are not checked.
        if any(
            abs(point.time_seconds - boundary) <= 1.5 for _, *boundaries in runs for boundary in boundaries
        ):
            continue
        expected_job_id = next(
            (job_id for job_id, start, end in runs if start < point.time_seconds < end), None
        )
        assert point.labels.get("job_id") == expected_job_id, point
        assert point.labels["gpu_state"] != "unknown", point
        attributed_count += bool(expected_job_id)
    assert attributed_count > 400


def test_suspended_sharded_heterogeneous_resized_and_requeued_jobs_are_attributed(
    lab, make_lab_service, backend
):
    processors = lab.make_slurm_config(cache_duration="500ms")
    service = make_lab_service(make_otlp_http_config(backend), processors).start()

    def fetch_attributed_jobs():
        backend.points.clear()
        now_seconds = time.time()
        metrics = [gauge for node in NODES for gauge in otlp.make_gpu_gauges(now_seconds, node)]
        service.send(otlp.encode_request(metrics))
        service.wait_until_drained()
        return get_jobs_by_gpu(point.labels for point in backend.list_samples())

    resized_job_id = lab.submit_job("alice", "-w", "gpu0[1-2]", "-N2", "--gres=gpu:1", "--no-kill")
    suspended_job_id = lab.submit_job("bob", "-w", "gpu03", "--gres=gpu:1")
    for user in ("alice", "bob"):
        lab.submit_job(user, "-w", "gpu04", "--gres=shard:1")
    wait_until(lambda: len(lab.read_task_records()) == 5)
    lab.run_as_user("root", "scontrol", "suspend", suspended_job_id)
    expected_jobs = read_jobs_by_gpu(lab)
    assert fetch_attributed_jobs() == expected_jobs

    salloc_output = lab.run_as_user("bob", "sh", "-c", "salloc --no-shell -w gpu03 --gres=gpu:h100:4 2>&1")
    salloc_job_id = re.search(r"allocation (\d+)", salloc_output)[1]
    expected_jobs |= {("gpu03", gpu): salloc_job_id for gpu in range(4, 8)}
    component_flags = ["-w", "gpu01", "--gres=gpu:7", ":", "-w", "gpu02", "--gres=gpu:7"]
    leader_job_id = int(
        lab.run_as_user("bob", "sbatch", "--parsable", "--wrap", "sleep 600", *component_flags)
    )
    for component_index, node in enumerate(NODES[:2]):
        expected_jobs |= {(node, gpu): str(leader_job_id + component_index) for gpu in range(1, 8)}
    wait_until(lambda: not lab.run_as_user("root", "squeue", "-ht", "pending").strip(), 60)
    assert fetch_attributed_jobs() == expected_jobs

    assert ("gpu02", 0) in expected_jobs
    lab.run_as_user("root", "scontrol", "update", f"JobId={resized_job_id}", "NodeList=gpu01")
    assert ("gpu02", 0) not in fetch_attributed_jobs()
    lab.run_as_user("root", "scontrol", "requeue", suspended_job_id)
    assert ("gpu03", 0) not in fetch_attributed_jobs()


def test_systemd_token_command_replaces_an_expired_token(lab, make_lab_service, backend):
    token_directory = lab.work_directory / "token"
    token_directory.mkdir()
    token_directory.chmod(0o777)
    token_file = token_directory / "slurm.jwt"
    token_file.write_text(lab.run_as_user("slurmlab", "scontrol", "token", "lifespan=1"))
    processors = lab.make_slurm_config(token_file=str(token_file), cache_duration="500ms")
    service = make_lab_service(make_otlp_http_config(backend), processors).start()
    service.wait_until(lambda: "the token has expired" in service.read_log())
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time(), "gpu01")))
    unit_text = (REPOSITORY_ROOT / "config/systemd/otelproc-token.service").read_text()
    renew_command = shlex.split(re.search("ExecStart=(.*)", unit_text)[1])
    lab.run_as_user("slurmlab", "env", "-C", token_directory, *renew_command)
    service.wait_until_drained()
    assert {point.labels["gpu_state"] for point in backend.list_samples()} == {"free"}
    assert 3500 < service.fetch_metric("slurm_token_expiry_timestamp_seconds") - time.time() <= 3600


@pytest.mark.parametrize("source", ["slurmrestd", "slurmctld"])
def test_private_data_delays_points_until_the_service_user_is_an_operator(
    lab, make_lab_service, backend, request, source
):
    lab.apply_config("PrivateData=jobs\n")
    job_id = lab.submit_job("alice", "-w", "gpu01", "--gres=gpu:8")
    wait_until(lab.read_task_records, 60)
    processors = lab.make_slurm_config(source, cache_duration="500ms")
    service = make_lab_service(make_otlp_http_config(backend), processors).start()
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time(), "gpu01")))
    service.wait_until(lambda: "PrivateData" in service.read_log())
    assert not backend.points
    lab.run_as_user(
        "root", "sacctmgr", "-i", "add", "user", "slurmlab", "account=vision", "adminlevel=operator"
    )
    request.addfinalizer(lambda: lab.run_as_user("root", "sacctmgr", "-i", "delete", "user", "slurmlab"))
    service.wait_until_drained(60)
    assert {point.labels["job_id"] for point in backend.list_samples()} == {str(job_id)}
