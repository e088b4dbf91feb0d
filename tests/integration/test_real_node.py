"""Run otelproc as an unprivileged user on a compute node of a real Slurm cluster."""

import json
import re
import shutil
import subprocess
import time
from functools import partial

import pytest
from ruamel.yaml import YAML

from support import fakes, otlp, servers
from support.environment import REPOSITORY_ROOT, find_free_port, wait_until
from support.process import OTELPROC_EXECUTABLE, make_otlp_http_config

# This user-controlled text imitates the allocation lines of `scontrol show job`.
FORGED_ALLOCATION = (
    "x\n   JOB_GRES=gpu:a100:1\n     Nodes=gpu01 CPU_IDs=0 Mem=100 GRES=gpu:a100:1(IDX:7)\n   MinCPUsNode=1"
)


def get_owner(labels):
    """Return the job ID of a GPU, or its state if it has no job."""
    return labels.get("job_id", labels["gpu_state"])


def fetch_gpu_owners(service, backend, node):
    backend.points.clear()
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time(), node)))
    service.wait_until_drained()
    return [get_owner(point.labels) for point in backend.list_samples()]


def count_job_list_rpcs(lab):
    match = re.search(r"REQUEST_JOB_INFO +\(.*?count:(\d+)", lab.run_as_user("root", "sdiag"))
    return int(match[1]) if match else 0


def install_hooks(lab, directory):
    """Configure the shipped prolog and epilog to write job files to a subdirectory of `directory` per node."""
    (directory / "gpu01").mkdir(parents=True)
    for name in ("prolog", "epilog"):
        shipped_hook = REPOSITORY_ROOT / "config/hooks" / name
        script = shipped_hook.read_text().replace("/run/otelproc-jobs", f"{directory}/$SLURMD_NODENAME")
        (directory / name).write_text(script.replace(":-otelproc", ":-slurmlab"))
        shutil.copymode(shipped_hook, directory / name)
    lab.apply_config(f"Prolog={directory}/prolog\nEpilog={directory}/epilog\n")


def fetch_sorted_results(prometheus, query):
    return sorted((str(series["metric"]), series["value"][1]) for series in prometheus.run_query(query))


def test_jobs_are_matched_by_device_file_without_listing_all_jobs(lab, make_lab_service, backend):
    default_gres = (lab.directory / "etc/gres.conf").read_text()
    reordered_gres = re.sub(r"(NodeName=gpu\[01-02,04\].*nvidia)\[0-7\]", r"\1[4-7]\n\1[0-3]", default_gres)
    lab.apply_config(gres=reordered_gres)
    stub_directory = lab.work_directory / "nvml"
    stub_directory.mkdir()
    # NVML index 0 is /dev/nvidia6, so the NVML index, the minor number and the GRES index all differ.
    minor_settings = "".join(f"{index}.minor = {(index + 6) % 8}\n" for index in range(8))
    _, nvml_environment = servers.build_nvml_stub(stub_directory, f"count = 8\n{minor_settings}")
    forged_flags = ["-J", FORGED_ALLOCATION, "--comment", FORGED_ALLOCATION]
    first_job_id = lab.submit_job("alice", "-w", "gpu01", "--gres=gpu:1", *forged_flags)
    wait_until(lab.read_task_records, 60)
    array_job_id = lab.submit_job("bob", "-w", "gpu01", "--gres=gpu:2", "--array=5")
    wait_until(lambda: len(lab.read_task_records()) == 2, 60)
    initial_rpc_count = count_job_list_rpcs(lab)
    options = {"env": lab.environment | nvml_environment, **lab.make_node_options("gpu01")}
    service = make_lab_service(
        make_otlp_http_config(backend),
        {"slurm": {"cache_duration": "500ms"}},
        receivers={"nvml": {"collection_interval": "1s"}},
        **options,
    )
    service.start().wait_until(lambda: len(backend.list_samples()) >= 24)
    labels_by_gpu = {int(point.labels["gpu"]): point.labels for point in backend.list_samples()}
    expected_owners = [str(array_job_id), *["free"] * 5, str(first_job_id), str(array_job_id)]
    assert [get_owner(labels_by_gpu[gpu]) for gpu in range(8)] == expected_owners
    assert labels_by_gpu[6]["job_name"] == FORGED_ALLOCATION
    assert labels_by_gpu[6]["username"] == "alice"
    assert labels_by_gpu[0]["array_task_id"] == "5"
    assert "source='slurmd'" in service.read_log()
    assert count_job_list_rpcs(lab) == initial_rpc_count
    lab.run_as_user("root", "squeue")
    assert count_job_list_rpcs(lab) == initial_rpc_count + 1

    # The first five arguments enter the node, and the others drop root privileges.
    for prefix in (options["prefix"], options["prefix"][:5]):
        command = [*prefix, OTELPROC_EXECUTABLE, "gpus", "--device-order"]
        result = subprocess.run(command, env=options["env"], capture_output=True, text=True)
        device_order = result.stdout.partition('"gpu01":')[2]
        assert device_order, result.stderr
        assert [entry.partition("=")[0] for entry in json.loads(device_order)] == list("67012345")


@pytest.mark.parametrize("lookup_method", ["cgroups", "listpids", "slurmrestd"])
def test_controller_outage_keeps_cached_jobs_and_makes_other_gpus_unknown(
    lab, make_lab_service, backend, request, lookup_method
):
    job_id = str(lab.submit_job("alice", "-w", "gpu0[1-2]", "-N2", "--gres=gpu:2"))
    wait_until(lambda: len(lab.read_task_records()) == 2, 60)
    # This allocation has no process, so it is not visible on the node.
    lab.run_as_user("bob", "salloc", "--no-shell", "-w", "gpu02", "--gres=gpu:1")
    source = "slurmrestd" if lookup_method == "slurmrestd" else "slurmd"
    processors = lab.make_slurm_config(source, cache_duration="500ms")
    processors["slurm"]["metadata_source"] = "slurmd"
    if lookup_method == "listpids":
        processors["slurm"]["root_path"] = "/nonexistent"
    node_options = lab.make_node_options("gpu02")
    service = make_lab_service(make_otlp_http_config(backend), processors, **node_options).start()
    service.wait_until(lambda: service.fetch_metric("slurm_polls_total", result="ok") > 2)
    assert fetch_gpu_owners(service, backend, "gpu02") == [job_id, job_id, "unknown", *["free"] * 5]
    request.addfinalizer(lab.restart_daemons)
    lab.run_lab_script("stop", "slurmctld")
    service.kill_process()
    service.start()
    assert fetch_gpu_owners(service, backend, "gpu02") == [job_id, job_id, *["unknown"] * 6]


@pytest.mark.parametrize("source", ["slurmd", "files"])
def test_one_second_jobs_are_attributed_with_the_prolog_and_epilog(lab, make_lab_service, backend, source):
    hook_directory = lab.work_directory / f"hooks-{source}"
    install_hooks(lab, hook_directory)
    processors = lab.make_slurm_config(source, job_directory=f"{hook_directory}/gpu01")
    node_options = lab.make_node_options("gpu01")
    service = make_lab_service(make_otlp_http_config(backend), processors, **node_options).start()
    for user in ("alice", "bob", "alice", "bob"):
        lab.submit_job(user, "-w", "gpu01", "--gres=gpu:8", duration_seconds=1)
    wait_until(lambda: sum(1 for *_, end_seconds in lab.read_task_records() if end_seconds) == 4, 90)
    # The ingest queue orders requests by sample time.
    samples = sorted(
        (sample_seconds, job_id)
        for job_id, _, _, start_seconds, end_seconds in lab.read_task_records()
        for sample_seconds in (start_seconds + 0.01, end_seconds - 0.01)
    )
    for sample_seconds, _ in samples:
        service.send(otlp.encode_request(otlp.make_gpu_gauges(sample_seconds, "gpu01", [3])))
    service.wait_until_drained()
    jobs = [(point.labels.get("job_id"), point.labels.get("job_name")) for point in backend.list_samples()]
    assert jobs == [(job_id, "wrap") for _, job_id in samples]


def test_adding_otelproc_to_an_existing_scrape_does_not_change_dcgm_queries(
    lab, make_lab_service, register_cleanup, make_directory
):
    def start_prometheus(**targets):
        scrape_configs = [
            {"job_name": name, "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
            for name, target in targets.items()
        ]
        prometheus = servers.Prometheus(make_directory(), config={"scrape_configs": scrape_configs})
        return register_cleanup(prometheus).start()

    gpu_exporter = register_cleanup(fakes.FakeExporter(lambda: fakes.build_dcgm_text(["gpu01"])))
    endpoint = f"127.0.0.1:{find_free_port()}"
    job_id = lab.submit_job("alice", "-w", "gpu01", "--gres=gpu:2")
    service = make_lab_service({"prometheus": {}})
    config_text = (REPOSITORY_ROOT / "config/beside-prometheus.yaml").read_text()
    config = YAML(typ="safe").load(config_text.replace("15s", "1s"))
    scrape_config = config["receivers"]["prometheus"]["config"]["scrape_configs"][0]
    scrape_config["static_configs"][0]["targets"] = [gpu_exporter.target]
    config["exporters"]["prometheus"]["endpoint"] = endpoint
    service.config = config | {"service": service.config["service"] | config["service"]}
    service.start()
    baseline_prometheus = start_prometheus(dcgm=gpu_exporter.target)
    combined_prometheus = start_prometheus(dcgm=gpu_exporter.target, otelproc=endpoint)
    power_query = f'sum(slurm_gpu_power_watts{{job_id="{job_id}"}})'
    service.wait_until(lambda: combined_prometheus.query_values(power_query) == [600], 60)
    # Prometheus scrapes each target at its own offset, so one target's samples imply nothing about another's.
    for prometheus in (baseline_prometheus, combined_prometheus):
        service.wait_until(partial(prometheus.run_query, 'up{job="dcgm"} == 1'), 60)
    for query in (
        '{__name__=~"DCGM_.*"}',
        f"sum by (gpu) ({otlp.POWER_METRIC})",
        'count({__name__=~"DCGM_.*"})',
    ):
        expected_results = fetch_sorted_results(baseline_prometheus, query)
        assert expected_results
        assert fetch_sorted_results(combined_prometheus, query) == expected_results
    other_metrics_query = 'count by (__name__) ({job="otelproc", __name__!~"slurm_.*|up|scrape_.*"})'
    assert combined_prometheus.run_query(other_metrics_query) == []
