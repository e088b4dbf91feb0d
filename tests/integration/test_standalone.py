"""config/standalone.yaml on a real Slurm cluster, first unmodified and then with its remote write line."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import requests

from support import servers
from support.environment import REPOSITORY_ROOT, find_free_port, is_listening, wait_until
from support.node_exporters import (
    UNRELATED_TEXT,
    NodeExporter,
    build_amd_text,
    build_nvidia_text,
    reserve_closed_port,
)
from support.process import OTELPROC_EXECUTABLE, run_cli

STANDALONE_TEXT = (REPOSITORY_ROOT / "config/standalone.yaml").read_text()
JOB_QUERY = 'avg by (job_id, username) (slurm_gpu_utilization_ratio{gpu_state="allocated"})'


class StandaloneService(servers.ServerProcess):
    """Runs a config as an unprivileged user, on free ports and with shorter intervals."""

    def __init__(self, lab):
        self._lab = lab
        self.directory = Path(tempfile.mkdtemp(dir=lab.work_directory))
        shutil.chown(self.directory, "slurmlab")
        self.status_port, self.metrics_port = find_free_port(), find_free_port()
        self.endpoint = f"127.0.0.1:{self.status_port}"

    def start(self, text, **variables):
        text = (
            text.replace("scrape_interval: 15s", "scrape_interval: 2s")
            .replace("metadata_source: slurmctld", "metadata_source: slurmctld\n    cache_duration: 500ms")
            .replace("localhost:9464", f"127.0.0.1:{self.metrics_port}")
        )
        config_path = self.directory / "config.yaml"
        config_path.write_text(f'{text}  status: {{endpoint: "{self.endpoint}"}}\n')
        return self._start_process(
            [
                *servers.make_user_options("slurmlab")["prefix"],
                OTELPROC_EXECUTABLE,
                "run",
                "--config",
                config_path,
            ],
            lambda: is_listening(self.status_port),
            env=self._lab.environment | {"XDG_STATE_HOME": str(self.directory)} | variables,
        )


@pytest.fixture
def addressed_lab(register_cleanup):
    settings = [
        "MaxNodeCount=8",
        "TreeWidth=65533",
        "SuspendTime=86400",
        "SuspendProgram=/bin/true",
        "ResumeProgram=/bin/true",
    ]
    options = [argument for setting in settings for argument in ("--conf", setting)]
    return register_cleanup(servers.SlurmTestCluster("--node-addresses", *options))


def fetch_status_as_user(user, url):
    script = "import sys, requests; print(requests.get(sys.argv[1], timeout=30).status_code)"
    command = [*servers.make_user_options(user)["prefix"], sys.executable, "-c", script, url]
    return int(subprocess.check_output(command))


def test_standalone_config_serves_job_pages_and_follows_slurm(addressed_lab, prometheus, register_cleanup):
    lab = addressed_lab
    network = lab.exported_variables["SLURM_LAB_NETWORK"]
    for number in (1, 2, 3, 5):
        register_cleanup(NodeExporter(f"{network}.{number}", 9400, build_nvidia_text(number, "container")))
        register_cleanup(NodeExporter(f"{network}.{number}", 5000, UNRELATED_TEXT))
    register_cleanup(reserve_closed_port(f"{network}.4", 9400))
    register_cleanup(NodeExporter(f"{network}.4", 5000, build_amd_text(4, "container")))
    job_ids = {
        user: lab.run_as_user(
            user, "sbatch", "--parsable", "-w", node, "--gres=gpu:1", "--wrap", "sleep 600"
        ).strip()
        for user, node in (("alice", "gpu01"), ("bob", "gpu04"))
    }
    service = register_cleanup(StandaloneService(lab)).start(STANDALONE_TEXT)
    for user, expected_utilization in (("alice", "80%"), ("bob", "40%")):
        url = f"http://{service.endpoint}/jobs/{job_ids[user]}"
        wait_until(
            lambda url=url, text=expected_utilization: f">{text}<" in requests.get(url, timeout=30).text,
            60,
            service.read_log,
        )
    doctor_result = run_cli("doctor", "--endpoint", service.endpoint)
    assert doctor_result.returncode == 0, doctor_result.stdout
    assert "warning" not in service.read_log()
    assert fetch_status_as_user("bob", f"http://{service.endpoint}/jobs/{job_ids['bob']}") == 200
    assert fetch_status_as_user("bob", f"http://{service.endpoint}/jobs/{job_ids['alice']}") == 404
    assert fetch_status_as_user("bob", f"http://127.0.0.1:{service.metrics_port}/metrics") == 403
    service.stop()

    assert STANDALONE_TEXT.count("# - prometheusremotewrite") == 1
    edited_text = STANDALONE_TEXT.replace("# - prometheusremotewrite", "- prometheusremotewrite")
    service.start(edited_text, PROMETHEUS_URL=prometheus.url)

    def query_jobs():
        return {
            (series["metric"]["job_id"], series["metric"]["username"], series["value"][1])
            for series in prometheus.run_query(JOB_QUERY)
        }

    def query_up():
        return {series["metric"]["slurm_node"]: series["value"][1] for series in prometheus.run_query("up")}

    wait_until(
        lambda: query_jobs() == {(job_ids["alice"], "alice", "0.8"), (job_ids["bob"], "bob", "0.4")},
        60,
        service.read_log,
    )
    expected_up = dict.fromkeys(("gpu01", "gpu02", "gpu03", "gpu04"), "1")
    node_options = [
        "NodeName=gpu05",
        "CPUs=2",
        "Gres=gpu:8",
        "State=FUTURE",
        f"NodeAddr={network}.5",
        f"Port={find_free_port()}",
    ]
    lab.run_as_user("root", "scontrol", "create", *node_options)
    lab.run_as_user("root", "scontrol", "update", "NodeName=gpu05", "State=RESUME")
    wait_until(lambda: query_up() == expected_up | {"gpu05": "1"}, 60, service.read_log)
    lab.run_as_user("root", "scontrol", "delete", "NodeName=gpu05")
    lab.run_as_user("root", "scontrol", "update", "NodeName=gpu03", "State=POWER_DOWN")
    del expected_up["gpu03"]
    wait_until(lambda: query_up() == expected_up, 60, service.read_log)
    assert not prometheus.run_query("min_over_time(up[10m]) == 0")
