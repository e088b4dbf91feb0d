"""The modules that a sidecar and the report commands must not load, because of their memory and startup time."""

import json
import os
import subprocess
import sys

import pytest

from support import fakes, servers
from support.environment import REPOSITORY_ROOT
from support.process import OTELPROC_EXECUTABLE, make_remote_write_config, make_slurm_config

MODULE_RECORDER_SCRIPT = """
import atexit, pathlib, runpy, sys
_, output_path, *sys.argv = sys.argv
atexit.register(lambda: pathlib.Path(output_path).write_text(" ".join(sys.modules)))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
SIDECAR_FORBIDDEN_MODULES = {
    "bcrypt",
    "google.rpc",
    "grpc",
    "opentelemetry.sdk",
    "otelproc.demo",
    "otelproc.diagnostics",
    "otelproc.exporters.otlp",
    "otelproc.receivers.otlp",
    "otelproc.receivers.prometheus",
    "otelproc.reports.render",
    "prometheus_client",
    "requests",
    "rich",
}
REPORT_FORBIDDEN_MODULES = {
    "grpc",
    "numpy",
    "otelproc.accounting.aggregator",
    "otelproc.accounting.integrator",
    "otelproc.accounting.series",
    "otelproc.gpu.readings",
    "otelproc.health.monitor",
    "otelproc.pdata.batch",
}


class EmptyPrometheus(fakes.FakeHttpServer):
    def handle_request(self, path, headers, body):
        return 200, json.dumps({"status": "success", "data": {"resultType": "vector", "result": []}}).encode()


class ModuleRecorder:
    """`command_prefix` runs a Python script, and records `sys.modules` when the script exits."""

    def __init__(self, directory):
        self._output_path = directory / "modules"
        self.command_prefix = [sys.executable, "-c", MODULE_RECORDER_SCRIPT, self._output_path]

    def read_modules(self):
        return set(self._output_path.read_text().split())

    def run_command(self, *arguments):
        """Return the modules that otelproc has loaded. PATH is empty, so no Slurm command can run."""
        command = [*self.command_prefix, OTELPROC_EXECUTABLE, *arguments]
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=120, env=os.environ | {"PATH": ""}
        )
        assert result.returncode in (0, 1), result.stderr
        assert "Traceback" not in result.stderr
        return self.read_modules()


@pytest.fixture
def recorder(tmp_path):
    return ModuleRecorder(tmp_path)


def test_sidecar_loads_no_library_that_its_config_does_not_need(
    make_service, slurm, backend, recorder, tmp_path
):
    _, environment = servers.build_nvml_stub(tmp_path, "count = 2")
    (tmp_path / "sys/fs/cgroup/system.slice/slurmstepd.scope").mkdir(parents=True)
    slurm_config = make_slurm_config(
        slurm, metadata_source="slurmd", node="n1", root_path=str(tmp_path), job_directory=str(tmp_path)
    )
    service = make_service(
        make_remote_write_config(backend),
        slurm_config | {"gpu": {}, "usage": {}, "health": {}},
        receivers={"nvml": {"collection_interval": "200ms"}},
        env=environment,
        prefix=recorder.command_prefix,
    ).start()
    service.wait_until(lambda: backend.get_points_by_name("slurm_gpu_power_watts"))
    assert service.fetch_metric("accepted_points_total")
    assert service.fetch_report("gpus")
    assert service.stop() == 0
    modules = recorder.read_modules()
    assert "pynvml" in modules
    assert not modules & SIDECAR_FORBIDDEN_MODULES


def test_numpy_starts_no_thread_in_the_service():
    script = "import os, otelproc.process, numpy; print(len(os.listdir('/proc/self/task')))"
    assert subprocess.check_output([sys.executable, "-c", script], env={}, text=True) == "1\n"


def test_validate_loads_no_network_library(recorder):
    modules = recorder.run_command("validate", "--config", REPOSITORY_ROOT / "config/gateway.yaml")
    assert "otelproc.exporters.prometheus.remote_write_exporter" in modules
    assert not modules & {"aiohttp", "grpc", "requests"}


def test_help_does_not_load_the_data_path(recorder):
    assert not recorder.run_command("--help") & REPORT_FORBIDDEN_MODULES


@pytest.mark.parametrize("command", ["job 1", "jobs", "usage", "usage --reconcile", "top", "gpus", "doctor"])
def test_report_from_the_service_does_not_load_the_data_path(make_service, slurm, backend, recorder, command):
    processors = make_slurm_config(slurm) | {"gpu": {}, "usage": {}}
    service = make_service(make_remote_write_config(backend), processors).start()
    modules = recorder.run_command(*command.split(), "--endpoint", f"127.0.0.1:{service.status_port}")
    assert "otelproc.reports.client" in modules
    assert not modules & REPORT_FORBIDDEN_MODULES


@pytest.mark.parametrize("command", ["job 1", "jobs", "usage", "top", "gpus"])
def test_report_from_prometheus_does_not_load_the_data_path(register_cleanup, recorder, command):
    modules = recorder.run_command(*command.split(), "--prometheus", register_cleanup(EmptyPrometheus()).url)
    assert "otelproc.reports.prometheus.runs" in modules
    assert not modules & REPORT_FORBIDDEN_MODULES
