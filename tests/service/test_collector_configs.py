"""A Collector's config loads where its meaning can be kept, and gets one true error for each other feature."""

import asyncio
import json
import random
import re
import subprocess
import time

import jsonschema
import pytest
import requests
from aiohttp import web
from ruamel.yaml import YAML

from otelproc.service.config import parse_config
from otelproc.service.schema import build_config_schema
from otelproc.service.status import build_extra_servers
from otelproc.settings.model import SetupError
from support import otlp, servers
from support.environment import REPOSITORY_ROOT, find_free_port, require_executable, wait_until
from support.process import make_otlp_http_config, run_cli

COLLECTOR_CONFIG = """\
receivers:
  otlp:
    protocols:
      grpc: {transport: tcp, keepalive: {server_parameters: {time: 60s}}}
      http: {metrics_url_path: /v1/metrics}
  prometheus:
    config:
      global: {query_log_file: queries.log}
      scrape_configs:
        - job_name: gpus
          scrape_native_histograms: false
          static_configs: [{targets: ["localhost:9400"]}]
processors:
  memory_limiter: {check_interval: 1s, limit_mib: 512}
  batch/metrics: {timeout: 10s, send_batch_size: 1024}
exporters:
  otlp_grpc:
    endpoint: localhost:14317
    sending_queue:
      queue_size: 1000
      num_consumers: 4
      storage: file_storage
  prometheus_remote_write:
    http: {endpoint: "http://localhost:9090/api/v1/write", timeout: 7s}
    remote_write_queue: {queue_size: 100000}
extensions:
  file_storage: {directory: /var/lib/otelcol, create_directory: true}
service:
  extensions: [file_storage]
  telemetry:
    logs: {level: WARN, output_paths: [stdout]}
    metrics:
      readers: [{pull: {exporter: {prometheus: {host: "::1", port: 8888, without_units: true}}}}]
  pipelines:
    metrics:
      receivers: [otlp, prometheus]
      processors: [memory_limiter, batch/metrics]
      exporters: [otlp_grpc, prometheus_remote_write]
"""
MINIMAL_CONFIG = {
    "receivers": {"otlp": None},
    "exporters": {"debug": None},
    "service": {"pipelines": {"metrics": {"receivers": ["otlp"], "exporters": ["debug"]}}},
}


@pytest.fixture(scope="module")
def schema_validator():
    return jsonschema.Draft202012Validator(build_config_schema())


def list_errors(text):
    with pytest.raises(SetupError) as error_info:
        parse_config(text, "c.yaml")
    return str(error_info.value).splitlines()


def list_locations(lines):
    """Return the line number and the last key of each message."""
    return [re.match(r"\S+?:(\d+): (?:\S*\.)?(\S+): ", line).expand(r"\1 \2") for line in lines]


def test_validate_prints_one_line_for_each_mapped_setting(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text(COLLECTOR_CONFIG)
    result = run_cli("validate", "--config", path)
    *notices, summary = result.stdout.splitlines()
    assert (result.returncode, summary) == (0, f"{path}: ok")
    assert list_locations(notices) == [
        *(
            "4 transport",
            "4 keepalive",
            "5 metrics_url_path",
            "8 query_log_file",
            "11 scrape_native_histograms",
        ),
        *("14 memory_limiter", "15 batch/metrics", "20 queue_size", "21 num_consumers", "22 storage"),
        *("24 http", "25 remote_write_queue", "27 file_storage", "31 output_paths", "32 metrics"),
        "33 without_units",
    ]


def test_mapped_settings_have_their_effect(monkeypatch):
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/otelproc")
    config = parse_config(COLLECTOR_CONFIG, "c.yaml")
    assert config.service.pipelines["metrics"].processors == ()
    assert str(config.service.state_dir) == "/var/lib/otelproc"
    assert config.service.telemetry.metrics.list_endpoints() == ["[::1]:8888"]
    assert config.exporters["otlp_grpc"].config.sending_queue.queue_size == 1 << 30
    remote_write = config.exporters["prometheus_remote_write"].config
    assert (remote_write.endpoint, remote_write.timeout) == ("http://localhost:9090/api/v1/write", 7)


def test_real_collector_accepts_the_config_of_these_tests(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text(COLLECTOR_CONFIG.replace("/var/lib/otelcol", str(tmp_path)))
    command = [require_executable("otelcol", "otelcol-contrib"), "validate", "--config", path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


ERROR_CASES = {
    "misspelled section": ("processors:\n", "procesors:\n", "13: procesors: unknown key; did you mean"),
    "misspelled type": ("  batch/", "  bacth/", "15: .*unknown type; did you mean 'batch'"),
    "misspelled required key": ("    endpoint:", "    endpiont:", "18: .*did you mean 'endpoint'"),
    "no near miss": ("job_name: gpus", "job_name: gpus\n          my_sd_configs:", "11: .*use one of: "),
    "discovery": ("static_configs", "dns_sd_configs", "12: .*not supported; use slurm_sd_configs"),
    "index after batch": ("batch/metrics]", "batch/metrics, gpu]", r"37: \S+processors.2: 'gpu' is not def"),
    "moved key": ("timeout: 7s", "timeout: soon", r"24: \S+write.http.timeout: expected a duration"),
    "unsupported value": ("/v1/metrics", "/m", "5: .*this value is not supported; the path is always"),
    "unsupported literal": (
        ":14317",
        ":14317\n    compression: zstd",
        "19: .*zstd is not supported; use gzip",
    ),
    "log file": ("[stdout]", "[/var/log/c.log]", "31: .*not supported; the log is written to standard error"),
    "periodic reader": ("readers: [", "readers: [{periodic: {}}, ", "33: .*not supported; scrape /metrics"),
    "shared endpoint": ("service:\n", "service:\n  status: {endpoint: '[::1]:8888'}\n", "33: .*also listens"),
    "unset variable": ("localhost:14317", "${env:OTELPROC_UNSET}", "18: .*OTELPROC_UNSET is not set"),
    "unset id": ("[otlp, prometheus]", "[otlp, '${OTELPROC_UNSET}']", "36: .*OTELPROC_UNSET is not set"),
    "profiles": ("    metrics:\n      receivers", "    profiles:\n      receivers", "35: .*not supported"),
}


@pytest.mark.parametrize(("original", "replacement", "pattern"), ERROR_CASES.values(), ids=list(ERROR_CASES))
def test_one_mistake_gives_one_error(original, replacement, pattern):
    (error,) = list_errors(COLLECTOR_CONFIG.replace(original, replacement, 1))
    assert re.match(f"c.yaml:{pattern}", error)


def test_all_errors_come_in_one_pass_in_the_order_of_the_file():
    errors = list_errors("""\
extensions:
  sigv4auth: {region: "${env:OTELPROC_UNSET}"}
  bearertokenauth: {}
  pprof:
connectors: {spanmetrics: }
receivers: {otlp: , hostmetrics: , snmp: }
processors: {slurn: , gpu: , resourcedetection: }
exporters:
  otlphttp/a: {endpoint: "${env:OTELPROC_UNSET}", auth: {authenticator: sigv4auth}}
  otlphttp/b: {endpoint: "http://localhost", auth: {authenticator: bearertokenauth}}
  otlphttp/c: {logs_endpoint: "http://localhost"}
service:
  extensions: [pprof, zpages]
  inbox_size: large
  pipelines:
    traces: {receivers: [otlp], exporters: [spanmetrics]}
    metrics:
      receivers: [spanmetrics, hostmetrics, snmp]
      processors: [resourcedetection, slurn, gpu]
      exporters: [otlphttp/a, otlphttp/b, otlphttp/c, debug]
""")
    assert list_locations(errors) == [
        *("2 sigv4auth", "3 bearertokenauth", "4 pprof", "5 spanmetrics", "6 hostmetrics", "6 snmp"),
        *("7 slurn", "7 resourcedetection", "9 endpoint", "11 otlphttp/c", "13 1", "14 inbox_size", "20 3"),
    ]
    assert [error.split(": ")[1] for error in errors if "did you mean" in error] == ["processors.slurn"]
    assert sum(": not supported; " in error for error in errors) == 6


def test_cut_error_list_states_the_count():
    errors = list_errors(json.dumps(MINIMAL_CONFIG | {f"key{index}": 1 for index in range(70)}))
    assert errors[50:] == ["c.yaml: only the first 50 of 70 errors are shown"]


def test_prometheus_config_gets_instructions_and_the_errors_of_its_scrape_configs():
    instructions, *errors = list_errors("""\
rule_files: [rules.yml]
scrape_configs:
  - job_name: gpus
    static_configs: [{targets: ["localhost:9400"]}]
    relabel_configs:
      - {source_labels: [__address__], regex: "(?P<host>.*):.*", target_label: a, replacement: "${1}"}
      - {source_labels: [__address__], regex: "(?P<host>.*):.*", target_label: "${host}"}
""")
    assert "to receivers.prometheus.config" in instructions
    assert list_locations(errors) == ["1 rule_files", "6 replacement", "7 target_label"]
    assert "write $${1} " in errors[1]
    assert "write $${host} " in errors[2]


def test_unused_components_are_ignored_with_a_notice(schema_validator):
    document = MINIMAL_CONFIG | {
        "connectors": {"count": None},
        "extensions": {"zpages": None, "health_check": None, "sigv4auth": {"region": "${OTELPROC_UNSET}"}},
        "processors": {"transform": {"error_mode": "ignore"}, "slurm": None},
    }
    schema_validator.validate(document)
    document["processors"]["filter"] = {"metrics": {"metric": ["true"]}}
    config = parse_config(json.dumps(document), "c.yaml")
    assert {notice.split(": ")[1].partition(".")[2] for notice in config.notices} == {
        *("count", "zpages", "health_check", "sigv4auth", "transform", "slurm", "filter")
    }
    assert config.health_checks == ()
    assert list(config.processors) == ["slurm"]


def test_schema_accepts_a_collector_config_but_no_unknown_key(schema_validator):
    document = YAML(typ="safe").load(COLLECTOR_CONFIG)
    document["extensions"]["health_check"] = {"path": "/x", "check_collector_pipeline": {"enabled": False}}
    schema_validator.validate(document)
    document["exporters"]["otlp_grpc"]["sending_queue"]["num_consumer"] = 1
    assert not schema_validator.is_valid(document)


def list_entries(value):
    """Return each container in `value` with each of its keys or indices."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [entry for key in keys for entry in [(value, key), *list_entries(value[key])]]


def test_mutated_config_is_complete_or_gets_located_errors():
    generator = random.Random(19)
    original_text = json.dumps(YAML(typ="safe").load(COLLECTOR_CONFIG))
    for _ in range(80):
        document = json.loads(original_text)
        for container, key in generator.sample(list_entries(document), 2):
            container[key] = generator.choice([None, "x", "${1}", [], [["x"]], {}, {"x": {"x": "x"}}])
        try:
            config = parse_config(json.dumps(document), "c.yaml")
        except SetupError as error:
            errors = str(error).split("\n")
        else:
            errors = []
            assert set(config.service.pipelines["metrics"].exporters) <= config.exporters.keys()
            assert set(config.service.pipelines["metrics"].receivers) <= config.receivers.keys()
        assert all(error.startswith("c.yaml:1: ") for error in errors)


def test_probes_and_metrics_are_served_on_the_collectors_addresses_without_reports(
    make_service, backend, tmp_path
):
    default_port, custom_port, address_port, reader_port = (find_free_port() for _ in range(4))
    extensions = {
        "health_check": {"endpoint": f"127.0.0.1:{default_port}"},
        "health_check/custom": {
            "endpoint": f"127.0.0.1:{custom_port}",
            "path": "/health/status",
            "response_body": {"healthy": "up", "unhealthy": "down"},
        },
        "file_storage": {"directory": str(tmp_path / "storage")},
    }
    reader = {"pull": {"exporter": {"prometheus": {"host": "127.0.0.1", "port": reader_port}}}}
    telemetry = {"metrics": {"address": f"127.0.0.1:{address_port}", "readers": [reader]}}
    service = make_service(
        make_otlp_http_config(backend, sending_queue={"storage": "file_storage", "queue_size": 1}),
        {"memory_limiter": {"limit_mib": 1}, "batch": None},
        extensions=extensions,
        service={"extensions": list(extensions), "telemetry": telemetry},
    ).start()
    service.send(otlp.encode_request([otlp.make_gauge(time.time())]))
    service.wait_until_drained()
    assert len(backend.get_points_by_name()) == 1
    assert "processors.batch: mapped to the built-in batching" in service.read_log()
    assert not (tmp_path / "storage").exists()

    def fetch_path(port, path):
        return requests.get(f"http://127.0.0.1:{port}{path}", timeout=10)

    for path in ("/", "/health", "/api/v1/doctor"):
        assert fetch_path(default_port, path).json() == {"status": "Server available"}
    assert fetch_path(custom_port, "/health/status").text == "up"
    assert requests.head(f"http://127.0.0.1:{custom_port}/health/status", timeout=10).status_code == 200
    for port in (address_port, reader_port):
        assert "otelproc_sent_points_total" in fetch_path(port, "/metrics").text
    assert fetch_path(service.status_port, "/api/v1/doctor").status_code == 200
    for port in (custom_port, address_port, reader_port):
        assert [fetch_path(port, path).status_code for path in ("/", "/api/v1/doctor")] == [404, 404]


def test_probe_fails_when_the_liveness_check_fails():
    endpoint = f"127.0.0.1:{find_free_port()}"
    document = MINIMAL_CONFIG | {
        "extensions": {"health_check": {"endpoint": endpoint, "response_body": {"unhealthy": "down"}}},
        "service": MINIMAL_CONFIG["service"] | {"extensions": ["health_check"]},
    }

    async def handle_liveness(_):
        return web.Response(status=503)

    async def send_probe():
        routes = {("GET", "/healthz"): handle_liveness, ("GET", "/metrics"): None}
        (server,) = build_extra_servers(parse_config(json.dumps(document), "c.yaml"), routes)
        await server.start()
        try:
            return await asyncio.to_thread(requests.get, f"http://{endpoint}", timeout=10)
        finally:
            await server.stop()

    response = asyncio.run(send_probe())
    assert (response.status_code, response.text) == (503, "down")


def test_level_none_opens_no_metrics_address():
    service = MINIMAL_CONFIG["service"] | {"telemetry": {"metrics": {"level": "None", "address": ":8888"}}}
    config = parse_config(json.dumps(MINIMAL_CONFIG | {"service": service}), "c.yaml")
    assert config.service.telemetry.metrics.list_endpoints() == []


@pytest.mark.parametrize(
    "path", sorted((REPOSITORY_ROOT / "config/collector").glob("*.yaml")), ids=lambda path: path.name
)
def test_shipped_collector_config_starts_without_a_warning(path, tmp_path, register_cleanup, backend):
    backend_address = backend.url.removeprefix("http://")
    environment = dict.fromkeys(("GPU_EXPORTER", "NODE_EXPORTER", "OTELPROC_ENDPOINT"), backend_address)
    environment |= {"RETURN_ENDPOINT": f"127.0.0.1:{find_free_port()}", "REMOTE_WRITE_URL": backend.url}
    collector = register_cleanup(servers.Collector(tmp_path, path, **environment)).start()
    wait_until(lambda: "Everything is ready" in collector.read_log(), 60, collector.read_log)
    startup_log = collector.read_log().partition("Everything is ready")[0]
    # The backend does not speak gRPC, which the Collector's gRPC library may log.
    lines = [line for line in startup_log.splitlines() if "grpc_log" not in line]
    assert [line for line in lines if "\twarn\t" in line or "deprecat" in line.lower()] == []
