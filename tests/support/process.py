"""Runs otelproc as users do: in a separate process, from a config file."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import grpc
import requests
from prometheus_client.parser import text_string_to_metric_families

from support.environment import find_free_port, is_listening, wait_until

OTELPROC_EXECUTABLE = os.environ.get("OTELPROC_UNDER_TEST") or str(Path(sys.executable).with_name("otelproc"))
GRPC_EXPORT_METHOD = "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export"
FAST_RETRY_CONFIG = {"retry_on_failure": {"initial_interval": "100ms", "max_interval": "500ms"}}


def run_cli(*arguments, **options):
    return subprocess.run(
        [OTELPROC_EXECUTABLE, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=120,
        **options,
    )


def make_remote_write_config(backend, **options):
    return {
        "prometheusremotewrite": {"endpoint": f"{backend.url}/api/v1/write", **FAST_RETRY_CONFIG, **options}
    }


def make_otlp_http_config(backend, **options):
    return {"otlphttp": {"endpoint": backend.url, **FAST_RETRY_CONFIG, **options}}


def make_slurm_config(server, **options):
    return {"slurm": {"endpoint": server.url, "cache_duration": "200ms", **options}}


def fetch_samples(url, **options):
    text = requests.get(url, timeout=10, **options).text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


class OtelprocProcess:
    def __init__(
        self,
        directory,
        exporters,
        processors=None,
        *,
        receivers=None,
        service=None,
        extensions=None,
        **popen_options,
    ):
        self.directory = directory
        self.popen_options = popen_options
        self.process = None
        self.command_prefix = popen_options.pop("prefix", [])
        self.grpc_port = find_free_port()
        self.http_port = find_free_port()
        self.status_port = find_free_port()
        self.state_directory = directory / "state"
        self.status_url = f"http://127.0.0.1:{self.status_port}"
        self.protocols = {
            "grpc": {"endpoint": f"127.0.0.1:{self.grpc_port}"},
            "http": {"endpoint": f"127.0.0.1:{self.http_port}"},
        }
        sections = {
            "receivers": receivers or {"otlp": {"protocols": self.protocols}},
            "processors": processors or {},
            "exporters": exporters,
        }
        self.config = {
            **sections,
            "extensions": extensions or {},
            "service": {
                "state_dir": str(self.state_directory),
                "status": {"endpoint": f"127.0.0.1:{self.status_port}"},
                "pipelines": {
                    "metrics": {section: list(components) for section, components in sections.items()}
                },
                **(service or {}),
            },
        }

    def spawn_process(self):
        (self.directory / "config.yaml").write_text(json.dumps(self.config, indent=1))
        with (self.directory / "log").open("ab") as log_file:
            arguments = [
                *self.command_prefix,
                OTELPROC_EXECUTABLE,
                "run",
                "--config",
                self.directory / "config.yaml",
            ]
            self.process = subprocess.Popen(arguments, stdout=log_file, stderr=log_file, **self.popen_options)
        return self

    def start(self):
        self.spawn_process()
        wait_until(
            lambda: self.process.poll() is not None or is_listening(self.status_port),
            describe_state=self.read_log,
        )
        assert self.process.poll() is None, self.read_log()
        return self

    def read_log(self):
        return (self.directory / "log").read_text()

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        return self.process.wait(40)

    def kill_process(self):
        if self.process:
            self.stop(signal.SIGKILL)

    def post_http(self, body, content_type="application/x-protobuf", path="/v1/metrics", **headers):
        headers = {
            "Content-Type": content_type,
            **{name.replace("_", "-"): value for name, value in headers.items()},
        }
        return requests.post(
            f"http://127.0.0.1:{self.http_port}{path}", data=body, headers=headers, timeout=30
        )

    def send(self, body):
        response = self.post_http(body)
        assert response.status_code == 200, response.content

    def call_grpc(self, body, method=GRPC_EXPORT_METHOD, **options):
        with grpc.insecure_channel(f"127.0.0.1:{self.grpc_port}") as channel:
            return channel.unary_unary(method)(body, timeout=30, **options)

    def fetch_metrics(self):
        """Scrape the internal metrics once. Return a function that sums them by name and labels."""
        samples = fetch_samples(f"{self.status_url}/metrics")

        def sum_metric(name, **labels):
            return sum(
                sample.value
                for sample in samples
                if sample.name == f"otelproc_{name}" and labels.items() <= sample.labels.items()
            )

        return sum_metric

    def fetch_metric(self, name, **labels):
        return self.fetch_metrics()(name, **labels)

    def wait_until(self, condition, timeout_seconds=30):
        return wait_until(condition, timeout_seconds, self.read_log)

    def wait_until_drained(self, timeout_seconds=30):
        """Wait until the queues are empty and every input point is counted as sent or dropped."""

        def is_drained():
            sum_metric = self.fetch_metrics()
            input_count = sum(
                sum_metric(f"{name}_points_total") for name in ("accepted", "recovered", "added")
            )
            output_count = sum_metric("sent_points_total") + sum_metric("dropped_points_total")
            return sum_metric("queued_points") == 0 and input_count == output_count

        self.wait_until(is_drained, timeout_seconds)

    def fetch_report(self, *arguments, expected_exit_status=0, **options):
        result = run_cli(
            *arguments, "--endpoint", f"127.0.0.1:{self.status_port}", "--format", "json", **options
        )
        assert result.returncode == expected_exit_status, result.stdout + result.stderr
        return json.loads(result.stdout)

    def read_peak_rss_mib(self):
        status_text = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status_text.partition("VmHWM:")[2].split()[0]) / 1024
