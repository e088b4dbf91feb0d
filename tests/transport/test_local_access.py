"""Secure defaults: access by local users and proxies, redaction of secrets, and CSV formula escaping."""

import csv
import json
import os
import subprocess
import sys
import time

import pytest
import requests

from otelproc.diagnostics.redaction import read_redacted_config
from otelproc.reports import render
from otelproc.reports.model import Column, Report
from otelproc.service import config
from otelproc.settings.model import SetupError
from otelproc.transport.urls import redact_url
from support import otlp
from support.environment import find_free_port, skip_or_fail
from support.process import GRPC_EXPORT_METHOD, OTELPROC_EXECUTABLE, make_otlp_http_config

CLIENT_SCRIPT = f"""
import sys, grpc, requests
http_port, grpc_port, metrics_port = sys.argv[1:]
print(requests.post(f"http://127.0.0.1:{{http_port}}/v1/metrics", headers={{"Content-Type": "application/x-protobuf"}}).status_code)
print(requests.get(f"http://127.0.0.1:{{metrics_port}}/metrics").status_code)
print(grpc.insecure_channel(f"127.0.0.1:{{grpc_port}}").unary_unary({GRPC_EXPORT_METHOD!r}).future(b"").code().name)
"""
ALLOWED_STATUSES = ["200", "200", "OK"]
DENIED_STATUSES = ["403", "403", "PERMISSION_DENIED"]
REGULAR_UID = 54321
DAEMON_UID = 1
WEB_SERVER_UID = 33


def run_as_user(uid, *command):
    if os.geteuid():
        skip_or_fail("root, to act as another user")
    # The checkout may be in a directory that `uid` cannot read.
    capability_flags = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    prefix = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *capability_flags]
    return subprocess.run([*prefix, *map(str, command)], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("uid", "options", "admins", "expected"),
    [
        (REGULAR_UID, {}, [], DENIED_STATUSES),
        (WEB_SERVER_UID, {}, [], DENIED_STATUSES),
        (DAEMON_UID, {}, [], ALLOWED_STATUSES),
        (WEB_SERVER_UID, {}, ["@www-data"], ALLOWED_STATUSES),
        (WEB_SERVER_UID, {"allowed_users": ["www-data"]}, [], ALLOWED_STATUSES),
        (REGULAR_UID, {"allowed_users": ["*"]}, [], ALLOWED_STATUSES),
    ],
)
def test_only_trusted_local_users_are_allowed(make_service, uid, options, admins, expected):
    metrics_port = find_free_port()
    service = make_service({"prometheus": {"endpoint": f"127.0.0.1:{metrics_port}", **options}})
    for protocol_config in service.protocols.values():
        protocol_config |= options
    service.config["service"]["status"]["admins"] = admins
    service.start()
    ports = (service.http_port, service.grpc_port, metrics_port)
    result = run_as_user(uid, sys.executable, "-P", "-c", CLIENT_SCRIPT, *ports)
    assert result.stdout.split() == expected


@pytest.mark.parametrize("header", ["Forwarded", "X-Forwarded-Host", "X-Forwarded-For", "Via"])
def test_forwarded_request_does_not_inherit_the_permissions_of_the_proxy(make_service, backend, header):
    service = make_service(make_otlp_http_config(backend)).start()
    assert service.post_http(b"", **{header: "x"}).status_code == 403
    response = requests.get(f"{service.status_url}/api/v1/doctor", headers={header: "x"}, timeout=10)
    assert response.status_code == 401


def test_unprivileged_user_cannot_read_backend_errors_or_resend(make_service, backend):
    backend.response_override = lambda points: (418, b'series {job_name="SECRET"} is invalid')
    service = make_service(make_otlp_http_config(backend)).start()
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time())))
    service.wait_until_drained()
    assert "SECRET" in str(service.fetch_report("doctor", expected_exit_status=1))
    endpoint = f"127.0.0.1:{service.status_port}"
    doctor_result = run_as_user(REGULAR_UID, OTELPROC_EXECUTABLE, "doctor", "--endpoint", endpoint)
    assert "are kept" in doctor_result.stdout
    assert "SECRET" not in doctor_result.stdout
    resend_result = run_as_user(REGULAR_UID, OTELPROC_EXECUTABLE, "resend", "--endpoint", endpoint)
    assert "only root" in resend_result.stderr


def test_comments_in_a_token_file_are_not_accepted_as_tokens(make_service, backend, tmp_path):
    token_path = tmp_path / "tokens"
    token_path.write_text("#\n#OldToken\nNew#Token  # since May\n")
    extensions = {"bearertokenauth": {"filename": str(token_path)}}
    service = make_service(make_otlp_http_config(backend), extensions=extensions)
    service.protocols["http"]["auth"] = {"authenticator": "bearertokenauth"}
    service.start()
    assert service.post_http(b"", Authorization="Bearer #").status_code == 401
    assert service.post_http(b"", Authorization="Bearer #OldToken").status_code == 401
    assert service.post_http(b"", Authorization="Bearer New#Token").status_code == 200


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://h/p?key=a@SECRET", "https://h/p"),
        ("https://h:9090/p?key=a@SECRET", "https://h:9090/p"),
        ("https://me:SECRET/SECRET@h/p?k=SECRET", "https://h/p"),
        ("https://me:SECRET?SECRET@h/p", "https://[redacted]"),
    ],
)
def test_secrets_in_a_url_are_redacted(tmp_path, url, expected):
    config_path = tmp_path / "config.yaml"
    config_path.write_text(json.dumps({"exporters": {"otlphttp": {"endpoint": url}}}))
    assert redact_url(url) == expected
    assert "SECRET" not in read_redacted_config(config_path)


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_no_csv_cell_starts_a_formula_with_either_delimiter(delimiter):
    report = Report(
        [Column("id", ""), Column("name", "")],
        [{"id": "1", "name": name} for name in ("x;=cmd", 'a,;"+1', "=1")],
    )
    lines = "".join(render.iter_csv(report)).splitlines()
    cells = [cell for row in csv.reader(lines, delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.strip(' "').startswith(tuple("=+-@"))]


@pytest.mark.parametrize(
    ("receivers", "exporters", "expected"),
    [
        (
            {"otlp": {}},
            {"otlp": {"endpoint": "h:1", "tls": {"min_version": "1.3"}}},
            "cannot enforce tls.min_version",
        ),
        (
            {"otlp": {}},
            {"otlphttp": {"logs_endpoint": "http://h/v1/logs"}},
            "needs `endpoint` or `metrics_endpoint`",
        ),
        ({"slurm": {"processor": "slurm/other"}}, {"debug": {}}, "needs a processor `slurm/other`"),
    ],
)
def test_validation_rejects_configs_that_cannot_start_or_be_enforced(receivers, exporters, expected):
    sections = {
        "receivers": receivers,
        "processors": {"slurm": {"metadata_source": "slurmctld"}},
        "exporters": exporters,
    }
    service = {
        "pipelines": {"metrics": {section: list(components) for section, components in sections.items()}}
    }
    with pytest.raises(SetupError, match=expected):
        config.parse_config(json.dumps(sections | {"service": service}), "config.yaml")


def test_grpc_tls_failure_against_a_plaintext_server_suggests_tls_insecure(make_service, backend):
    receiver = make_service(make_otlp_http_config(backend)).start()
    sender = make_service({"otlp": {"endpoint": f"127.0.0.1:{receiver.grpc_port}"}}).start()
    sender.send(otlp.encode_request(otlp.make_gpu_gauges(time.time())))
    sender.wait_until(lambda: "tls: {insecure: true}" in sender.read_log(), 10)
