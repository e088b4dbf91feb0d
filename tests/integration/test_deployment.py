"""Tests of the systemd units, the Helm chart and the example third-party exporter."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from support import fakes, otlp
from support.environment import REPOSITORY_ROOT, require_executable
from support.process import OTELPROC_EXECUTABLE, make_slurm_config, run_cli

CHART_DIRECTORY = REPOSITORY_ROOT / "config/helm/otelproc"


class FakeWebhook(fakes.FakeHttpServer):
    def __init__(self):
        self.records = []
        super().__init__()

    def handle_request(self, path, headers, body):
        self.records += map(json.loads, body.splitlines())
        return 200, b""


def run_command(*arguments):
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def unit_directory(tmp_path):
    """Return a directory with copies of the systemd units that run the executable under test."""
    for unit in (REPOSITORY_ROOT / "config/systemd").iterdir():
        text = unit.read_text().replace("/opt/otelproc/bin/otelproc", OTELPROC_EXECUTABLE)
        # `systemd-analyze verify` requires only that the executable exists.
        text = text.replace("/usr/local/bin/prom-label-proxy", "/bin/true")
        (tmp_path / unit.name).write_text(text)
    return tmp_path


def test_systemd_units_are_valid(unit_directory):
    result = run_command(require_executable("systemd-analyze"), "verify", *unit_directory.iterdir())
    assert "otelproc" not in result.stderr


@pytest.mark.parametrize(
    "unit_name", ["otelproc.service", "otelproc-label-proxy.service", "otelproc-query-filter.service"]
)
def test_systemd_service_is_sandboxed(unit_directory, unit_name):
    arguments = ["security", "--offline=true", "--threshold=25", unit_directory / unit_name]
    assert "OK" in run_command(require_executable("systemd-analyze"), *arguments).stdout


@pytest.mark.parametrize(
    ("mode", "expected_kinds"), [("gateway", {"StatefulSet", "Service"}), ("daemonset", {"DaemonSet"})]
)
def test_helm_chart_renders_a_valid_config(tmp_path, mode, expected_kinds):
    helm = require_executable("helm")
    value_flags = ["--set", f"mode={mode}", "--set", "config.processors.usage.price_per_kwh=2"]
    run_command(helm, "lint", "--strict", CHART_DIRECTORY, *value_flags)
    rendered_text = run_command(helm, "template", "gpus", CHART_DIRECTORY, *value_flags).stdout
    manifests = {manifest["kind"]: manifest for manifest in YAML(typ="safe").load_all(rendered_text)}
    config_text = manifests.pop("ConfigMap")["data"]["config.yaml"]
    assert manifests.keys() == expected_kinds
    assert "price_per_kwh: 2" in config_text

    specs = [manifest["spec"] for manifest in manifests.values()]
    (pod_spec,) = (spec["template"]["spec"] for spec in specs if "template" in spec)
    environment = {variable["name"]: "placeholder" for variable in pod_spec["containers"][0]["env"]}
    (tmp_path / "config.yaml").write_text(config_text)
    result = run_cli("validate", "--config", tmp_path / "config.yaml", env=os.environ | environment)
    assert result.returncode == 0, result.stderr


def test_third_party_exporter_is_loaded_through_its_entry_point(
    tmp_path, make_service, slurm, register_cleanup
):
    source_directory = shutil.copytree(REPOSITORY_ROOT / "docs/example-exporter", tmp_path / "source")
    site_directory = tmp_path / "site"
    pip = Path(sys.executable).with_name("pip")
    offline_flags = ["--no-deps", "--no-build-isolation", "--no-index"]
    run_command(pip, "install", *offline_flags, "--target", site_directory, source_directory)
    webhook = register_cleanup(FakeWebhook())
    slurm.jobs = [fakes.make_job(101, time.time() - 9)]
    service = make_service(
        {"webhook": {"endpoint": webhook.url}},
        make_slurm_config(slurm),
        env=os.environ | {"PYTHONPATH": str(site_directory)},
    )
    service.start().send(otlp.encode_request(otlp.make_gpu_gauges(time.time(), indices=[0])))
    service.wait_until_drained()
    assert [(record["name"], record["value"], record["job_id"]) for record in webhook.records] == [
        (otlp.POWER_METRIC, 300, "101"),
        ("slurm_gpu_allocation", 1, "101"),
    ]
