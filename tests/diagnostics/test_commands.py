"""Active tests, external commands, remediation plans and config redaction."""

import re
import time

import psutil
import pytest
from click.testing import CliRunner

from otelproc.cli import reporting
from otelproc.cli.check import check
from otelproc.diagnostics.active_tests import evaluate_test_result
from otelproc.diagnostics.local_check import build_device_environment
from otelproc.diagnostics.reboots import RebootRecord
from otelproc.diagnostics.redaction import read_redacted_config
from otelproc.diagnostics.remediation_policy import (
    NodeCheckSummary,
    RemediationPolicy,
    plan_actions,
    plan_resume,
)
from otelproc.gpu.device import identify_device
from otelproc.gpu.profiles import EXPORTER_PROFILES
from otelproc.health.results import CRITICAL, OK, UNKNOWN, WARNING
from otelproc.health.state import EntityHealth, NodeHealth
from otelproc.processors.health.commands import ActiveTestConfig, CommandResult, run_command
from otelproc.reports.health import build_health_report
from otelproc.reports.model import Caller
from otelproc.slurm.model import NodeStatus
from support.environment import wait_until
from support.process import run_cli

OUTPUT_CASES = [
    ("dcgmi", 0, "| Denylist   | Pass     |\n| GPU Memory | Pass - All |", OK, "passed"),
    (
        "dcgmi",
        226,
        "| Denylist | Pass |\n| PCIe | Pass - GPUs: 0 |\n|      | Fail - GPU: 1 |\n| memory | Fail |",
        CRITICAL,
        "memory",
    ),
    ("dcgmi", 255, "Error: unable to establish a connection", UNKNOWN, "unable to"),
    ("rdci", 0, "No compute process:   Pass\nSys mem check:   Warn", WARNING, "Sys mem check"),
    ("deviceQuery", 0, "Detected 8 CUDA Capable device(s)\nResult = PASS", OK, "8 of 8"),
    ("deviceQuery", 0, "Detected 7 CUDA Capable device(s)\nResult = PASS", CRITICAL, "7 of 8"),
    ("deviceQuery", 1, "cudaGetDeviceCount returned 100\nResult = FAIL", CRITICAL, "0 of 8"),
    ("nccl", 0, "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 230.5 ", OK, "230.5"),
    (
        "nccl",
        0,
        "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 30.5 ",
        CRITICAL,
        "min_bandwidth of 100",
    ),
    (
        "nccl",
        1,
        "# Out of bounds values : 12 FAILED\n# Avg bus bandwidth    : 230.5 ",
        CRITICAL,
        "wrong results",
    ),
    ("nccl", 5, "Invalid number of GPUs: 8 requested but only 7 were found.", CRITICAL, "fewer GPUs"),
    ("nagios", 1, "DISK WARNING - low | /=1MB\nmore", WARNING, "DISK WARNING - low"),
    ("nagios", 127, "", UNKNOWN, ""),
]


@pytest.mark.parametrize(
    ("test_type", "exit_status", "output", "expected_level", "expected_message"), OUTPUT_CASES
)
def test_the_output_of_each_test_type_is_parsed(
    test_type, exit_status, output, expected_level, expected_message
):
    config = ActiveTestConfig(command=["x"], kind=test_type, min_bandwidth=100)
    result = evaluate_test_result(config, CommandResult(exit_status, output), 8)
    assert result.level == expected_level
    assert expected_message in result.message


@pytest.mark.parametrize(("test_type", "expected_level"), [("nccl", CRITICAL), ("dcgmi", UNKNOWN)])
def test_a_timeout_is_critical_only_for_an_nccl_test(test_type, expected_level):
    config = ActiveTestConfig(command=["sleep", "600"], kind=test_type)
    assert evaluate_test_result(config, run_command(config.command, 0.1), 8).level == expected_level


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_command_that_times_out_is_killed_with_its_children():
    result = run_command(["sh", "-c", "sleep 600 & echo $!; wait"], 0.3)
    assert result.exit_status is None
    assert "0.3 s" in result.error_message
    wait_until(lambda: has_exited(int(result.output)))


def test_an_abort_reason_stops_a_command():
    result = run_command(["sleep", "600"], 600, get_abort_reason=lambda: "allocated")
    assert result.was_aborted
    assert result.error_message == "allocated"


def test_a_missing_program_is_reported():
    assert "No such file" in run_command(["/nonexistent"], 1).error_message


def make_status(*states, reason=""):
    return NodeStatus("", frozenset(states), reason)


def test_actions_respect_the_node_limit_and_skip_nodes_drained_by_others():
    statuses = {
        "maintenance": make_status("IDLE", "DRAIN", reason="new board"),
        "rebooted": make_status("IDLE", "DRAIN", reason="otelproc: ecc"),
        "working": make_status("MIXED"),
        "unreachable": make_status("DOWN", "NOT_RESPONDING", reason="Not responding"),
        "over-limit": make_status("IDLE"),
    }
    causes = dict.fromkeys(statuses, "ecc") | {"unreachable": "silent", "unlisted": "ecc"}
    policy = RemediationPolicy(True, True, 2, ["power", "cycle", "{node}-bmc"])
    actions = list(plan_actions(causes, statuses, {"rebooted": RebootRecord(time.time(), "ecc")}, policy))
    assert [(action.node, action.action_type) for action in actions if action.command] == [
        ("working", "drain"),
        ("working", "reboot"),
        ("unreachable", "drain"),
        ("unreachable", "power-cycle"),
    ]
    assert actions[4].command == ["power", "cycle", "unreachable-bmc"]
    assert [action.node for action in actions if not action.command] == [
        "maintenance",
        "over-limit",
        "unlisted",
    ]


def test_an_active_test_with_silent_in_its_name_causes_no_power_cycle():
    statuses = {"n1": make_status("DOWN", "NOT_RESPONDING", reason="Not responding")}
    policy = RemediationPolicy(False, True, 1, ["power", "cycle"])
    actions = plan_actions({"n1": "silent_corruption"}, statuses, {}, policy)
    assert [action.action_type for action in actions] == ["leave"]


@pytest.mark.parametrize(
    ("status_fields", "summary_fields", "is_resumed"),
    [
        ({}, {}, True),
        ({"boot_seconds": 900}, {}, False),
        ({"reason": "new board"}, {}, False),
        ({}, {"is_critical": True}, False),
        ({}, {"checked_time_seconds": 1050}, False),
        ({}, {"unverified_checks": ["nccl"]}, False),
    ],
)
def test_a_rebooted_node_is_resumed_only_if_it_passes_after_its_boot(
    status_fields, summary_fields, is_resumed
):
    status = NodeStatus("", frozenset(["IDLE", "DRAIN"]), "otelproc: nccl : reboot issued", (), 1100)
    summary = NodeCheckSummary(False, 1200, [])._replace(**summary_fields)
    actions = plan_resume("n1", RebootRecord(1000, "nccl"), status._replace(**status_fields), summary)
    assert [action.command[-1] for action in actions] == (["state=resume"] if is_resumed else [])


@pytest.mark.parametrize("flag", ["--drain", "--reboot"])
def test_a_remediation_flag_succeeds_on_a_healthy_cluster(flag, tmp_path, monkeypatch):
    report = build_health_report({"n1": NodeHealth(EntityHealth(levels={"silent": OK}))}, Caller(None))
    monkeypatch.setattr(reporting, "query_report", lambda *arguments, **query: report)
    monkeypatch.setattr("otelproc.settings.state_directory.get_default_state_directory", lambda: tmp_path)
    config_path = tmp_path / "config.yaml"
    config_path.write_text("processors: {}")
    result = CliRunner().invoke(
        check, [flag, "--dry-run", "--config", str(config_path)], catch_exceptions=False
    )
    assert result.exit_code == OK


@pytest.fixture
def amd_devices(tmp_path):
    """Write a KFD topology, which is not in PCI order. The last two devices are partitions with the same id."""
    kfd_nodes = [(0x8500, 0xABC), (0x0500, 2**64 - 2), (0x9500, 7), (0x9501, 7)]
    for index, (location_id, unique_id) in enumerate(kfd_nodes):
        directory = tmp_path / f"sys/class/kfd/kfd/topology/nodes/{index}"
        directory.mkdir(parents=True)
        (directory / "properties").write_text(
            f"simd_count 4\nlocation_id {location_id}\ndrm_render_minor {128 + index}\nunique_id {unique_id}\n"
        )
    profiles = [("amd", EXPORTER_PROFILES["device-metrics-exporter"])]
    devices = []
    for index, address in enumerate(["0000:05:00.0", "0000:85:00.0", "0000:95:00.0", "0000:95:00.1"]):
        uuid = f"{index}0ff74a1-0000-1000-80b4-f1b8c0a7e3d2"
        devices.append(
            identify_device({"gpu_id": str(index), "gpu_uuid": uuid, "pci_bus_id": address}, profiles)
        )
    return devices


def test_an_amd_test_is_restricted_to_its_gpus_by_their_kfd_ids(amd_devices, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3")
    environment = build_device_environment(amd_devices[:2], tmp_path, includes_all_gpus=False)
    output = run_command(["env"], 10, environment).output
    variables = re.findall(r"^\w+_VISIBLE_DEVICES=GPU.*|^(?:CUDA|HIP)_VISIBLE.*", output, re.MULTILINE)
    assert variables == ["ROCR_VISIBLE_DEVICES=GPU-fffffffffffffffe,GPU-0000000000000abc"]


def test_amd_partitions_with_the_same_id_are_tested_only_with_all_gpus(amd_devices, tmp_path):
    assert build_device_environment(amd_devices[2:3], tmp_path, includes_all_gpus=False) is None
    assert not any(build_device_environment(amd_devices, tmp_path, includes_all_gpus=True).values())


@pytest.mark.parametrize(
    "arguments",
    [
        ["--since", "1h", "--drain"],
        ["--endpoint", "unix:/nonexistent"],
        ["--bogus"],
        ["--local", "--config", "/nonexistent"],
    ],
)
def test_check_exits_with_unknown_on_an_error(arguments):
    process = run_cli("check", *arguments)
    assert process.returncode == 3
    assert "Error" in process.stderr
    assert "Traceback" not in process.stderr


def test_redaction_removes_only_the_secrets(tmp_path):
    config_path = tmp_path / "config.yaml"
    config_path.write_text(
        """# SECRET
extensions:
  bearertokenauth: {token: SECRET, filename: /etc/kept}
  basicauth/x: {client_auth: {username: kept, password: SECRET}, htpasswd: {inline: "a:SECRET"}}
processors:
  slurm: {token_file: /kept, user: "${env:USER:-SECRET}"}
  health: {power_command: [ipmitool, -P, SECRET], tests: {x: {command: [a, SECRET]}}}
exporters:
  otlphttp: {endpoint: "https://me:SE@CRET@kept/v1?key=SECRET", headers: {X-Key: SECRET}}
"""
    )
    redacted_config = read_redacted_config(config_path)
    assert "CRET" not in redacted_config
    assert redacted_config.count("kept") == 4
