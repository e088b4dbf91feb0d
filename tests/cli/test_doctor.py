import csv
import time

import pytest

from support import fakes, otlp
from support.environment import find_free_port
from support.process import make_otlp_http_config, make_remote_write_config, make_slurm_config, run_cli

UTILIZATION_METRIC = "DCGM_FI_DEV_GPU_UTIL"


def fetch_diagnostics(service, expected_exit_status):
    return [
        f"{row['level']} {row['topic']}: {row['finding']}"
        for row in service.fetch_report("doctor", expected_exit_status=expected_exit_status)["rows"]
    ]


def test_doctor_reports_each_cause_of_missing_job_labels(make_service, slurm, backend):
    now = time.time()
    slurm.nodes = [fakes.make_node(name) for name in ("n1", "n2", "n3", "n4", "gpu-037", "gpu-038")]
    slurm.jobs = [fakes.make_job(101, now - 500, "n[1-2,4]", ["gpu:1(IDX:0)"] * 3)]
    service = make_service(make_otlp_http_config(backend), make_slurm_config(slurm) | {"gpu": {}}).start()
    metrics = [
        *(
            otlp.make_gauge(now, value, UTILIZATION_METRIC, Hostname="n1", gpu=gpu)
            for gpu, value in [(0, 0), (2, 95)]
        ),
        *otlp.make_gpu_gauges(now, "n2", [0], GPU_I_ID=3),
        *otlp.make_gpu_gauges(now + 90, "n3"),
        *(point for host in ("k8s-7f3", "gpu37.example.org") for point in otlp.make_gpu_gauges(now, host)),
    ]
    service.send(otlp.encode_request(metrics))
    for step in range(9):
        service.send(
            otlp.encode_request(
                otlp.make_gpu_gauges(now - 9 + step, "n4", [0], 50 + step // 3, UTILIZATION_METRIC)
            )
        )
    service.wait_until_drained()
    text = "\n".join(fetch_diagnostics(service, 1))
    for expected in (
        "problem hosts: k8s-7f3 matches no Slurm node",
        'node_aliases: {"gpu37.example.org": gpu-037}',
        "problem device order: On n1: allocated GPU idle, free GPU active",
        "problem device order: GPUs on n2 are unknown: the node has MIG slices",
        "problem clocks: The clocks of n3 are up to",
        "warning exporter: The exporter on n4 repeats its readings",
        "DCGM_EXPORTER_INTERVAL",
        "ok otlphttp: The backend accepts",
    ):
        assert expected in text


def test_doctor_reports_expired_token_and_failing_slurm_and_backend(make_service, slurm, backend, tmp_path):
    (tmp_path / "token").write_text("a.eyJleHAiOjF9.c")
    slurm.token = "other"
    backend.response_override = lambda points: (404, b"")
    service = make_service(
        make_remote_write_config(backend),
        make_slurm_config(slurm, token_file=f"{tmp_path}/token", max_wait=0),
    ).start()
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time())))
    service.wait_until(lambda: service.fetch_metric("failed_sends_total"))
    service.wait_until(lambda: service.fetch_metric("slurm_polls_total", result="failed"))
    text = "\n".join(fetch_diagnostics(service, 1))
    assert "problem token: The token has expired" in text
    assert "problem Slurm: No jobs come from slurmrestd" in text
    assert "8 points are queued" in text
    assert "--web.enable-remote-write-receiver" in text


def test_healthy_service_passes_doctor_and_lists_gpus_with_escaped_job_names(make_service, slurm, backend):
    slurm.jobs = [fakes.make_job(101, time.time() - 9, name="=cmd()\x1b[2J[red]")]
    slurm.nodes = [
        fakes.make_node("n1"),
        fakes.make_node("n2", state="idle", state_flags=["DRAIN"]),
        fakes.make_node("cpu1", ""),
    ]
    service = make_service(make_otlp_http_config(backend), make_slurm_config(slurm) | {"gpu": {}}).start()
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time(), indices=[0, 1])))
    service.wait_until_drained()
    assert all(line.startswith("ok ") for line in fetch_diagnostics(service, 0))
    rows = service.fetch_report("gpus")["rows"]
    assert [(row["gpu"], row["state"], row["username"], row["power"]) for row in rows] == [
        ("0", "allocated", "alice", 300),
        ("1", "free", "", 300),
    ]
    endpoint_arguments = ("--endpoint", f"127.0.0.1:{service.status_port}")
    assert r"=cmd()\x1b[2J[red]" in run_cli("gpus", *endpoint_arguments).stdout
    csv_lines = run_cli("gpus", *endpoint_arguments, "--format", "csv").stdout.splitlines()
    assert next(csv.DictReader(csv_lines))["name"] == r"'=cmd()\x1b[2J[red]"


@pytest.mark.parametrize(("options", "exit_status"), [({}, 1), ({"expect_all_nodes": False}, 0)])
def test_nodes_without_samples_are_a_problem_if_all_nodes_are_expected(
    make_service, slurm, backend, options, exit_status
):
    slurm.nodes = [fakes.make_node(f"n{number}") for number in range(1, 5)]
    service = make_service(make_otlp_http_config(backend), make_slurm_config(slurm, **options)).start()
    assert "No GPU sample has arrived since the start" in "".join(fetch_diagnostics(service, 1))
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time())))
    service.wait_until_drained()
    text = "".join(fetch_diagnostics(service, exit_status))
    assert ("3 of 4 GPU nodes have sent no sample" in text) == bool(exit_status)


def test_dropped_points_are_a_problem(make_service, backend):
    service = make_service(make_remote_write_config(backend)).start()
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time() + 3600)))
    service.wait_until_drained()
    assert (
        "problem prometheusremotewrite: 8 points were dropped (in_future)" in fetch_diagnostics(service, 1)[0]
    )


def test_unresponsive_controller_is_reported_before_next_collection(make_service, slurm, backend):
    receivers = {"slurm": {"collection_interval": "1h"}}
    service = make_service(
        make_remote_write_config(backend), make_slurm_config(slurm, max_wait=0), receivers=receivers
    ).start()
    service.wait_until(lambda: backend.get_points_by_name("slurm_cluster_up"))
    slurm.delay_seconds = 12
    service.wait_until(
        lambda: [point.value for point in backend.get_points_by_name("slurm_cluster_up")] == [1, 0]
    )
    assert "Slurm has not responded for" in "".join(fetch_diagnostics(service, 1))
    slurm.delay_seconds = 0
    slurm.failure_response = (500, b'{"errors": [{"error": "Unspecified error", "errno": -1}]}')
    service.wait_until(
        lambda: "slurmctld does not respond; check it with `scontrol ping`" in service.read_log(), 60
    )


def test_unreachable_service_prints_one_line_error():
    result = run_cli("doctor", "--endpoint", f"127.0.0.1:{find_free_port()}")
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert "is otelproc running" in result.stderr
