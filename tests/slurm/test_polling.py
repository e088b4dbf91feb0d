"""Run the service against a slurmrestd that is slow or fails."""

import base64
import json
import time

import requests

from support import fakes, otlp
from support.environment import find_free_port
from support.process import make_otlp_http_config, make_slurm_config


def get_attributions(backend):
    return [point.labels.get("job_id", point.labels["gpu_state"]) for point in backend.get_points_by_name()]


def encode_gpu_sample(node="n1"):
    return otlp.encode_request(otlp.make_gpu_gauges(time.time(), node, [0]))


def test_ingestion_neither_queries_nor_waits_for_slurm(make_service, slurm, backend):
    slurm.jobs = [fakes.make_job(101, time.time() - 9), fakes.make_job(102, 1, "n2")]
    slurm.api_version = 45
    processors = make_slurm_config(slurm, cache_duration="1s")
    service = make_service(make_otlp_http_config(backend), processors).start()
    service.wait_until(lambda: service.fetch_metric("slurm_polls_total", result="ok"))
    slurm.delay_seconds = 60
    initial_request_count = len(slurm.requested_paths)
    url = f"http://127.0.0.1:{service.http_port}/v1/metrics"
    headers = {"Content-Type": "application/x-protobuf"}
    with requests.Session() as session:
        for index in range(500):
            assert session.post(url, encode_gpu_sample(f"n{index % 200}"), headers=headers, timeout=20).ok
    assert len(slurm.requested_paths) - initial_request_count <= 1
    assert service.fetch_metric("accepted_points_total") == 500


def test_failed_polls_make_gpus_unknown_without_exposing_the_token(make_service, slurm, backend, tmp_path):
    claims = base64.urlsafe_b64encode(b'{"exp": 4000000000}').decode().rstrip("=")
    slurm.token = f"head.{claims}.signature"
    slurm.jobs = [fakes.make_job(101, time.time() - 9)]
    token_path = tmp_path / "token"
    token_path.write_text(f"SLURM_JWT={slurm.token}\n")
    processors = make_slurm_config(slurm, token_file=str(token_path), user="me", max_wait="2s")
    service = make_service(make_otlp_http_config(backend), processors).start()
    service.send(encode_gpu_sample())
    service.wait_until_drained()
    for failure_response in [
        (500, json.dumps({"errors": [{"error": slurm.token}]}).encode()),
        (401, b""),
        (200, json.dumps({"jobs": [], "errors": [{"error": "Protocol authentication error"}]}).encode()),
    ]:
        slurm.failure_response = failure_response
        start_seconds = time.monotonic()
        service.send(encode_gpu_sample())
        service.wait_until_drained()
        assert time.monotonic() - start_seconds >= 2
    # The second "101" is the stale marker of the job's series.
    assert get_attributions(backend) == ["101", "unknown", "101", "unknown", "unknown"]
    assert service.fetch_metric("gpu_points_total", reason="slurm_not_answering") == 3
    assert service.fetch_metric("attribution_coverage_ratio") < 0.3
    assert service.fetch_metric("ledger_age_seconds") > 5
    assert service.fetch_metric("slurm_token_expiry_timestamp_seconds") == 4e9
    assert "signature" not in service.read_log()
    assert "signature" not in requests.get(f"{service.status_url}/metrics", timeout=10).text


def test_queued_sample_is_attributed_after_failover_upgrade_and_token_rotation(
    make_service, slurm, backend, tmp_path
):
    slurm.token = "old"
    slurm.jobs = [fakes.make_job(101, time.time() - 9)]
    token_path = tmp_path / "token"
    token_path.write_text("old")
    processors = make_slurm_config(
        slurm, token_file=str(token_path), endpoint=[f"http://127.0.0.1:{find_free_port()}", slurm.url]
    )
    service = make_service(make_otlp_http_config(backend), processors).start()
    service.wait_until(lambda: service.fetch_metric("slurm_polls_total", result="ok"))
    slurm.failure_response = (502, b"")
    service.send(encode_gpu_sample())
    service.wait_until(lambda: service.fetch_metric("slurm_polls_total", result="failed") > 5)
    assert not backend.points
    slurm.token = "new"
    slurm.api_version = 42
    slurm.failure_response = None
    token_path.write_text("new")
    service.wait_until_drained()
    assert get_attributions(backend) == ["101"]


def test_missing_scontrol_is_logged_and_not_fatal(make_service, backend):
    service = make_service(
        make_otlp_http_config(backend),
        {"slurm": {"metadata_source": "slurmctld"}},
        env={"PATH": "/nonexistent"},
    ).start()
    service.wait_until(lambda: "cannot run scontrol" in service.read_log())
    assert service.stop() == 0
