"""Health checks and remediation on a real Slurm cluster, with GPUs from the NVML stub."""

import json
import subprocess
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import faults, servers
from support.environment import wait_until
from support.otlp import encode_request
from support.process import OTELPROC_EXECUTABLE, make_otlp_http_config


class StubNode:
    """The node gpu01, with 8 GPUs from the NVML stub."""

    def __init__(self, lab, directory):
        self._lab = lab
        self._settings_path, stub_environment = servers.build_nvml_stub(directory, "count = 8\n")
        self.environment = lab.environment | stub_environment | {"XDG_STATE_HOME": str(directory)}

    def set_gpu_values(self, settings):
        with self._settings_path.open("a") as file:
            file.write(f"{settings}\n")

    def run_cli(self, *arguments, **environment):
        command_prefix = self._lab.make_node_options("gpu01")["prefix"][:5]
        process = subprocess.run(
            [*command_prefix, OTELPROC_EXECUTABLE, *map(str, arguments)],
            env=self.environment | environment,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert "Traceback" not in process.stderr, process.stderr
        return process


@pytest.fixture
def stub_node(lab, request):
    directory = lab.work_directory / request.node.name[:30]
    directory.mkdir()
    return StubNode(lab, directory)


def read_log_records(path):
    """Return the body and the attributes of each log record in the output of the file exporter."""
    records = []
    for line in path.read_text().splitlines():
        for resource_logs in json.loads(line)["resourceLogs"]:
            for record in resource_logs["scopeLogs"][0]["logRecords"]:
                attributes = {pair["key"]: pair["value"]["stringValue"] for pair in record["attributes"]}
                records.append((record["body"]["stringValue"], attributes))
    return records


def test_every_fault_is_attributed_to_a_real_job(lab, make_lab_service, backend):
    lab.submit_job("bob", "-w", "gpu01", "--gres=gpu:1")
    wait_until(lab.read_task_records, 60)
    job_id = lab.submit_job("alice", "-w", "gpu01", "--gres=gpu:1")
    wait_until(lambda: len(lab.read_task_records()) == 2, 60)
    start_seconds = time.time()
    # Each fault has its own pipeline, so that the faults affect the same job but not each other.
    indices = range(len(faults.FAULT_CASES))
    processors = lab.make_slurm_config(cache_duration="500ms")
    processors |= {
        f"health/{index}": {"mounts": ["/scratch"], "throttling_for": "500ms"} for index in indices
    }
    service = make_lab_service(make_otlp_http_config(backend), processors)
    ports = [servers.find_free_port() for _ in indices]
    log_path = service.directory / "changes.jsonl"
    service.config["receivers"] = {
        f"otlp/{index}": {"protocols": {"http": {"endpoint": f"127.0.0.1:{ports[index]}"}}}
        for index in indices
    }
    service.config["exporters"]["file"] = {"path": str(log_path)}
    service.config["service"]["pipelines"] = {"logs": {"exporters": ["file"]}} | {
        f"metrics/{index}": {
            "receivers": [f"otlp/{index}"],
            "processors": ["slurm", f"health/{index}"],
            "exporters": ["otlphttp"],
        }
        for index in indices
    }
    service.start().wait_until(lambda: time.time() > start_seconds + 3)
    for port, fault in zip(ports, faults.FAULT_CASES.values(), strict=True):
        service.http_port = port
        for offset_seconds, overrides in enumerate([None, None, fault.overrides, fault.overrides]):
            service.send(
                encode_request(faults.build_node_scrape(start_seconds + offset_seconds, overrides, "gpu01"))
            )
    service.wait_until_drained()

    records = read_log_records(log_path)
    assert len(records) == len(faults.FAULT_CASES)
    for fault in faults.FAULT_CASES.values():
        (attributes,) = (attributes for body, attributes in records if fault.expected_message in body)
        assert (attributes["check"], attributes["level"]) == (fault.check_name, fault.level)
        if fault.is_gpu_fault or "lost" in fault.overrides:
            assert (attributes["job_id"], attributes["username"]) == (str(job_id), "alice")


def test_a_node_with_a_lost_gpu_is_rebooted_once_and_resumed_only_when_healthy(
    lab, make_lab_service, backend, stub_node, request
):
    request.addfinalizer(
        lambda: lab.run_as_user("root", "sh", "-c", "scontrol update nodename=gpu01 state=resume; true")
    )
    job_id = lab.submit_job("alice", "-w", "gpu01", "--gres=gpu:3")
    wait_until(lab.read_task_records, 60)
    service = make_lab_service(
        make_otlp_http_config(backend),
        lab.make_slurm_config(cache_duration="500ms") | {"health": {}},
        receivers={"nvml": {"collection_interval": "1s"}},
        env=stub_node.environment,
        **lab.make_node_options("gpu01"),
    )

    def run_check(*arguments):
        endpoint = f"127.0.0.1:{service.status_port}"
        process = stub_node.run_cli("check", "--endpoint", endpoint, "--format", "json", *arguments)
        return {"status": process.returncode, **json.loads(process.stdout or process.stderr)}

    def run_actions(*arguments):
        return [(row["action"], row["finding"]) for row in run_check(*arguments)["actions"]]

    def fetch_reboot_outcome():
        return run_check()["reboots"][0]["outcome"]

    def is_drained():
        return "DRAIN" in lab.run_as_user("root", "scontrol", "show", "node", "gpu01")

    service.start().wait_until(lambda: len(backend.get_points_by_name()) >= 24)
    assert run_check()["status"] == 0
    stub_node.set_gpu_values("2.xids = 79")
    service.wait_until(lambda: run_check()["rows"])
    stub_node.set_gpu_values("2.error = GPU_IS_LOST")
    service.wait_until(lambda: len(run_check()["rows"]) > 1)
    report = run_check()
    expected_jobs = f"{job_id} (alice)"
    assert [(row["check"], row["jobs"]) for row in report["rows"]] == [
        ("gpu_count", expected_jobs),
        ("xid", expected_jobs),
    ]
    assert report["status"] == 2
    assert "Missing: 2 (GPU-" in report["rows"][0]["finding"]

    assert (
        "Would run scontrol reboot" in run_check("--drain", "--reboot", "--dry-run")["actions"][1]["finding"]
    )
    assert not is_drained()
    assert run_check("--drain", "--max-nodes", "0")["actions"][0]["action"] == "leave"
    assert run_actions("--drain", "--reboot") == [("drain", "Done."), ("reboot", "Done.")]
    assert is_drained()
    assert fetch_reboot_outcome() == "has not rebooted yet"

    lab.cancel_all_jobs()
    service.wait_until(lambda: fetch_reboot_outcome() == "still critical", 120)
    # The test cluster's reboot restarts only slurmd. A real reboot also resets the service's XID counts.
    service.stop()
    service.start()
    assert "actions" not in run_check("--drain", "--reboot")
    assert len((lab.directory / "log/reboots").read_text().splitlines()) == 1
    pending_job_id = lab.submit_job("bob", "-w", "gpu01", "--gres=gpu:1")
    time.sleep(3)  # Slurm's scheduler would start the job within this time if the node were in service.
    assert is_drained()
    assert lab.run_as_user("root", "squeue", "-ho", "%T", "-j", str(pending_job_id)).strip() == "PENDING"

    stub_node.set_gpu_values("2.error = none")
    service.wait_until(lambda: fetch_reboot_outcome() == "healthy, but drained")
    assert "actions" not in run_check("--drain")
    assert run_actions("--reboot") == [("resume", "Done.")]
    assert not is_drained()
    assert "actions" not in run_check("--reboot")

    history = run_check("--since", "1h")
    assert history["status"] == 2
    assert {row["check"] for row in history["rows"]} == {"xid", "gpu_count"}
    assert stub_node.run_cli("check", "--clear", "--dry-run").stdout == "Would delete 1 reboot records.\n"
    assert "reboots" in run_check()
    assert stub_node.run_cli("check", "--clear").stdout == "Deleted 1 reboot records.\n"
    assert "reboots" not in run_check()


@pytest.fixture
def config_path(tmp_path):
    health = {
        "tests": {
            "free GPUs": {"command": ["sh", "-c", "echo OK on {gpus}"]},
            "all GPUs": {"kind": "deviceQuery", "command": ["echo", "Detected 8 CUDA Capable device(s)"]},
            "disk": {"command": ["echo", "passed"], "uses_gpus": False},
        },
        "skip": ["disk"],
        "bundle": {"site": {"command": ["sh", "-c", "echo output; echo content >report.log"]}},
    }
    path = tmp_path / "config.yaml"
    path.write_text(json.dumps({"processors": {"health": health}, "extensions": {"a": {"token": "SECRET"}}}))
    return path


def run_local_check(stub_node, config_path, **environment):
    """Return the exit status, and the report's rows by check name."""
    process = stub_node.run_cli(
        "check", "--local", "--config", config_path, "--format", "json", **environment
    )
    return process.returncode, {row["check"]: row for row in json.loads(process.stdout)["rows"]}


def test_a_free_node_passes_the_local_check_on_all_gpus(stub_node, config_path):
    exit_status, rows = run_local_check(stub_node, config_path)
    assert exit_status == 0
    assert {name: (row["finding"], row["jobs"]) for name, row in rows.items()} == {
        "free GPUs": ("OK on 0,1,2,3,4,5,6,7", ""),
        "all GPUs": ("CUDA detects 8 of 8 GPUs.", ""),
        "disk": ("passed", ""),
    }
    assert stub_node.run_cli("check", "--local", "--config", config_path, "--quiet").stdout == ""


def test_gpus_in_use_are_excluded_from_active_tests(lab, stub_node, config_path):
    job_id = lab.submit_job("alice", "-w", "gpu01", "--gres=gpu:2")
    wait_until(lab.read_task_records, 60)
    stub_node.set_gpu_values(f"1.ecc_uncorrected = 4\n7.mem_used = {2**33}")
    exit_status, rows = run_local_check(stub_node, config_path)
    assert exit_status == 2
    assert rows.keys() == {"ecc", "leftovers", "free GPUs", "disk"}
    assert rows["free GPUs"]["finding"] == "OK on 2,3,4,5,6"
    assert rows["ecc"]["jobs"] == f"{job_id} (alice)"

    _, rows = run_local_check(
        stub_node, config_path, SLURM_SCRIPT_CONTEXT="prolog_slurmd", SLURM_JOB_ID=str(job_id)
    )
    assert rows["free GPUs"]["finding"] == "OK on 0,1,2,3,4,5,6"


def test_an_active_test_is_aborted_when_a_job_gets_its_gpu(lab, stub_node, tmp_path):
    started_path = tmp_path / "started"
    health = {
        "tests": {"long": {"command": ["sh", "-c", f"touch {started_path}; sleep 100"]}},
        "skip": ["disk"],
    }
    path = tmp_path / "config.yaml"
    path.write_text(json.dumps({"processors": {"health": health}}))
    with ThreadPoolExecutor() as executor:
        future = executor.submit(stub_node.run_cli, "check", "--local", "--config", path, "--format", "json")
        wait_until(started_path.exists, 60)
        lab.submit_job("alice", "-w", "gpu01", "--gres=gpu:1")
        assert "The test long was skipped" in future.result().stdout


def test_the_local_check_detects_a_missing_gpu(stub_node, config_path):
    stub_node.set_gpu_values("count = 7")
    _, rows = run_local_check(stub_node, config_path)
    assert "7 of 8 GPUs" in rows["gpu_count"]["finding"]


def test_a_bundle_is_written_without_a_service(lab, stub_node, config_path, tmp_path):
    job_id = lab.submit_job("alice", "-w", "gpu01", "--gres=gpu:2")
    wait_until(lab.read_task_records, 60)
    stub_node.set_gpu_values("1.ecc_uncorrected = 4\ncount = 7")
    archive_path = tmp_path / "b.tar.gz"
    process = stub_node.run_cli(
        "bundle", "--config", config_path, "-o", archive_path, "--endpoint", "unix:/nonexistent"
    )
    assert process.returncode == 0
    assert "Cannot collect gpus.json" in process.stderr
    assert archive_path.stat().st_mode & 0o077 == 0
    with tarfile.open(archive_path) as archive:
        files = {
            member.name: archive.extractfile(member).read().decode() for member in archive if member.isfile()
        }
    assert files["b/commands/site/output.txt"] == "output\n"
    assert files["b/commands/site/report.log"] == "content\n"
    assert "DCGM_FI_DEV_GPU_TEMP" in files["b/readings.prom"]
    assert f"{job_id} (alice)" in files["b/local-check.json"]
    assert "[redacted]" in files["b/config.json"]
    assert "SECRET" not in str(files)
