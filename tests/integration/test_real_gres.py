"""Test attribution on a real Slurm cluster with untyped, absent and permuted GRES configurations."""

import random
import re
import time

import pytest

from support import fakes, otlp, servers
from support.environment import REPOSITORY_ROOT, wait_until
from support.process import make_otlp_http_config, make_remote_write_config


def start_services(lab, make_lab_service, backend):
    """Start one otelproc process per job source, and return them by source name."""
    options_by_source = {"slurmrestd": {}, "slurmctld": {}, "slurmd": lab.make_node_options("gpu01")}
    services = {}
    for source, options in options_by_source.items():
        processors = lab.make_slurm_config(source, cache_duration="500ms")
        services[source] = make_lab_service(make_otlp_http_config(backend), processors, **options).start()
    return services


def assert_gpu_owners(services, backend, expected_owners):
    """Send a scrape of gpu01 to each service, and check the job ID or else the state of each GPU."""
    for source, service in services.items():
        backend.points.clear()
        service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time(), "gpu01")))
        service.wait_until_drained()
        owners = [point.labels.get("job_id", point.labels["gpu_state"]) for point in backend.list_samples()]
        assert owners == expected_owners, source


def apply_permuted_device_order(lab):
    """Permute the device files in gres.conf, and return the device minor number of each GRES index."""
    default_gres = (lab.directory / "etc/gres.conf").read_text()
    replacement = "\n".join(rf"\g<1>{minor}" for minor in (5, 2, 7, 0, 6, 1, 3, 4))
    lab.apply_config(gres=re.sub(r"(NodeName=gpu\[01-02,04\].*nvidia)\[0-7\]", replacement, default_gres))
    output = lab.run_lab_script("on", "gpu01", "sh", "-c", "slurmd -G -N gpu01 2>&1")
    minors = [int(minor) for minor in re.findall(r"Name=gpu .*File=\S+nvidia(\d)", output)]
    assert sorted(minors) == list(range(8))
    assert minors != list(range(8))
    return minors


def start_staggered_jobs(lab):
    """Start jobs on one GPU after another, so that memory usage reveals the device of each GRES index."""
    for job_index in range(8):
        task_count = len(lab.read_task_records())
        lab.submit_job("alice", "-w", "gpu01", "--gres=gpu:1", duration_seconds=10 + 4 * (7 - job_index))
        wait_until(lambda task_count=task_count: len(lab.read_task_records()) > task_count, 60)
        time.sleep(3)


@pytest.mark.parametrize("affinity", ["", " Cores=0-15"], ids=["no affinity", "Cores"])
def test_untyped_gpus_are_free_or_allocated(lab, make_lab_service, backend, affinity):
    lab.apply_config(gres=f"Name=gpu File={lab.directory}/dev/nvidia[0-7]{affinity}\n", node_gres="gpu:8")
    node_description = lab.run_as_user("root", "scontrol", "-d", "show", "node", "gpu01")
    assert ("gpu:(null):0" in node_description) == bool(affinity)
    services = start_services(lab, make_lab_service, backend)
    assert_gpu_owners(services, backend, ["free"] * 8)
    lab.submit_job("alice", "-w", "gpu01", "--gres=gpu:3")
    ((job_id, _, gpus, _, _),) = wait_until(lab.read_task_records, 60)
    assert_gpu_owners(services, backend, [job_id if gpu in gpus else "free" for gpu in range(8)])


def test_without_gres_gpus_are_attributed_only_to_a_whole_node_job(lab, make_lab_service, backend):
    lab.apply_config(gres="AutoDetect=off\n", node_gres="")
    services = start_services(lab, make_lab_service, backend)
    assert_gpu_owners(services, backend, ["free"] * 8)
    for flag, is_whole_node in (("--exclusive", True), ("--ntasks=2", False), ("--cpus-per-task=16", True)):
        script = "touch started.$SLURM_JOB_ID; sleep 600"
        command = ["sbatch", "--parsable", "-w", "gpu01", flag, "--wrap", script]
        job_id = lab.run_as_user("alice", *command).strip()
        wait_until(lambda: "RUNNING" in lab.run_as_user("root", "squeue", "-ho", "%T"), 60)
        # The cgroup is created after the job becomes RUNNING, and before its script starts.
        wait_until((lab.work_directory / f"started.{job_id}").exists, 60)
        time.sleep(1.5)  # Slurm's timestamps have a resolution of one second.
        assert_gpu_owners(services, backend, [job_id if is_whole_node else "unknown"] * 8)
        lab.cancel_all_jobs()


def test_permuted_device_order_is_contradicted_and_then_inferred(
    lab, make_lab_service, prometheus, register_cleanup, make_directory
):
    minors = apply_permuted_device_order(lab)

    def read_running_jobs_by_minor():
        return {
            minors[gres_index]: job_id
            for job_id, _, gres_indices, _, end_seconds in lab.read_task_records()
            if not end_seconds
            for gres_index in gres_indices
        }

    def build_scrape():
        running_jobs = read_running_jobs_by_minor()
        lines = []
        for minor in range(8):
            labels = f'{{gpu="{minor}",UUID="GPU-card{minor}",Hostname="gpu01"}}'
            lines.append(f"DCGM_FI_DEV_FB_USED{labels} {9000 if minor in running_jobs else 0}\n")
            lines.append(f"DCGM_FI_DEV_POWER_USAGE{labels} {random.uniform(70, 71)}\n")
        return "".join(lines)

    processors = lab.make_slurm_config() | {"gpu": {}}
    service = make_lab_service(make_remote_write_config(prometheus), processors).start()
    gpu_exporter = register_cleanup(fakes.FakeExporter(build_scrape))
    node_exporter = register_cleanup(fakes.FakeExporter(lambda: ""))
    environment = {
        "GPU_EXPORTER": gpu_exporter.target,
        "NODE_EXPORTER": node_exporter.target,
        "SCRAPE_INTERVAL": "1s",
        "OTELPROC_ENDPOINT": service.protocols["grpc"]["endpoint"],
    }
    config_path = REPOSITORY_ROOT / "collector-config.yaml"
    register_cleanup(servers.Collector(make_directory(), config_path, **environment)).start()
    service.wait_until(lambda: prometheus.run_query(otlp.POWER_METRIC), 60)
    status_history = []

    def record_mapping_status():
        status = service.fetch_report("gpus")["rows"][0]["mapping"]
        if status_history[-1:] != [status]:
            status_history.append(status)
        return status

    for _ in range(6):
        if record_mapping_status() == "inferred":
            break
        start_staggered_jobs(lab)
        record_mapping_status()
        wait_until(lambda: not read_running_jobs_by_minor(), 60)
        time.sleep(4)
    service.wait_until(lambda: record_mapping_status() == "inferred", 45)
    assert status_history == ["assumed", "contradicted", "inferred"]

    def fetch_attributed_jobs():
        label_sets = [series["metric"] for series in prometheus.run_query(otlp.POWER_METRIC)]
        return {int(labels["gpu"]): labels.get("job_id") for labels in label_sets}

    inferred_seconds = time.time()
    wait_until(lambda: not read_running_jobs_by_minor(), 60)
    for user, gpu_count in (("alice", 1), ("bob", 2), ("alice", 3)):
        lab.submit_job(user, "-w", "gpu01", f"--gres=gpu:{gpu_count}")
    wait_until(lambda: len(read_running_jobs_by_minor()) == 6, 60)
    expected_jobs = dict.fromkeys(range(8)) | read_running_jobs_by_minor()
    service.wait_until(lambda: fetch_attributed_jobs() == expected_jobs)
    minors_by_job = {
        job_id: {minors[gres_index] for gres_index in gres_indices}
        for job_id, _, gres_indices, _, _ in lab.read_task_records()
    }
    for labels, sample_seconds, used_mib in prometheus.fetch_stored_samples("DCGM_FI_DEV_FB_USED"):
        if sample_seconds <= inferred_seconds:
            continue
        if "job_id" in labels:
            assert int(labels["gpu"]) in minors_by_job[labels["job_id"]]
        else:
            assert (labels["gpu_state"], used_mib) == ("free", 0)
