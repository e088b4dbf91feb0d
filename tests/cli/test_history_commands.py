"""The service's correction loop, `otelproc import` and `otelproc reprice`, with a fake slurmdbd."""

import time
from contextlib import closing

import pytest
from pytest import approx

from support import fakes, servers
from support.exporter_history import ExporterHistory
from support.fake_slurmdbd import FakeSlurmdbd, make_sacct_row
from support.process import OtelprocProcess, make_slurm_config, run_cli

DAY_SECONDS = 86400


@pytest.fixture
def slurmdbd(tmp_path):
    slurmdbd = FakeSlurmdbd(tmp_path)
    yield slurmdbd
    slurmdbd.close()


@pytest.fixture
def service(tmp_path, slurmdbd):
    slurm = fakes.FakeSlurm()
    slurm.jobs = [fakes.make_job(1, time.time(), gres=(), tres_req_str="cpu=1")]
    slurm.nodes = [fakes.make_node("n1", "gpu:h100:8") | {"hostname": "n1-ib"}]
    usage = {"price_per_gpu_hour": {"a100": 1}, "sacct_interval": "1s"}
    service = OtelprocProcess(
        tmp_path, {"debug": {}}, make_slurm_config(slurm) | {"usage": usage}, env=slurmdbd.environment
    )
    service.start().wait_until(lambda: service.fetch_metric("slurm_polls_total", result="ok"))
    yield service
    service.kill_process()
    slurm.close()


def run_command(service, *arguments):
    endpoint = f"127.0.0.1:{service.status_port}"
    return run_cli(*arguments, "--endpoint", endpoint, **service.popen_options)


def fetch_problems(service):
    rows = run_command(service, "doctor", "--format", "csv").stdout.splitlines()
    return [row for row in rows if row.startswith(("problem,prices", "problem,accounting"))]


def test_import_resumes_and_repeats_and_reprice_fills_the_missing_price(service, slurmdbd):
    now_seconds = int(time.time())
    slurmdbd.add_rows(
        make_sacct_row(100 + day, now_seconds - day * DAY_SECONDS - 3600, now_seconds - day * DAY_SECONDS)
        for day in range(1, 11)
    )
    since_flags = ["--since", f"@{now_seconds - 11 * DAY_SECONDS}"]
    assert service.fetch_report("usage", *since_flags)["is_complete"] is False
    slurmdbd.fail_after(now_seconds - 5.5 * DAY_SECONDS)
    result = run_command(service, "import", *since_flags)
    assert result.returncode == 1
    assert "cannot read slurmdbd" in result.stderr
    report = service.fetch_report("usage", *since_flags)
    assert 0 < report["gpu_hours"] <= 5
    assert report["is_complete"] is False

    slurmdbd.fail_after(2**33)
    service.kill_process()
    service.start().wait_until(lambda: service.fetch_metric("slurm_polls_total", result="ok"))
    remaining_count = 10 - round(report["gpu_hours"])
    for read_count, added_count in ((remaining_count, remaining_count), (10, 0)):
        result = run_command(service, "import", *since_flags)
        assert (
            f"Read {read_count} GPU allocations from sacct, and added {added_count} runs" in result.stdout
        ), result
    report = service.fetch_report("usage", *since_flags, "--until", "1h")
    assert (report["gpu_hours"], report["cost"], report["is_complete"]) == (10, None, True)
    assert max(until - since for since, until in slurmdbd.list_windows()) <= DAY_SECONDS + 6
    service.wait_until(lambda: "GPU types: h100" in "".join(fetch_problems(service)))

    effective_date = time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(now_seconds - 3.5 * DAY_SECONDS))
    service.config["processors"]["usage"] |= {
        "price_per_gpu_hour": {"H100": 2},
        "prices": [{"gpu_type": "h100", "since": effective_date, "price_per_gpu_hour": 5}],
    }
    service.stop()
    service.start().wait_until(lambda: service.fetch_metric("slurm_polls_total", result="ok"))
    assert "would change 10 of 10" in run_command(service, "reprice", *since_flags, "--dry-run").stdout
    result = run_command(service, "reprice", *since_flags, "--until", "108h")
    assert "changed 6 of 6 finished runs, and their priced cost from 0.00 to 12.00" in result.stdout
    assert "changed 4 of 10" in run_command(service, "reprice", *since_flags).stdout
    assert service.fetch_report("usage", *since_flags)["cost"] == approx(7 * 2 + 3 * 5)
    service.wait_until(lambda: not fetch_problems(service))


def test_import_refuses_a_range_that_would_not_be_kept(service):
    assert "retention of 400 days" in run_command(service, "import", "--since", "401d").stderr
    assert "must be in the past" in run_command(service, "import", "--since", "2100-01").stderr
    assert (
        "--cluster must be one of lab"
        in run_command(service, "import", "--since", "1d", "--cluster", "x").stderr
    )


def test_records_that_reach_slurmdbd_after_its_outage_are_applied(service, slurmdbd):
    service.wait_until(lambda: "corrected from slurmdbd" in run_command(service, "doctor").stdout)
    slurmdbd.fail_after(0)
    service.wait_until(lambda: any("not being corrected" in problem for problem in fetch_problems(service)))
    slurmdbd.add_rows(
        [make_sacct_row(7, time.time() - 61, time.time(), State="CANCELLED by 0", ExitCode="0:15")]
    )
    slurmdbd.fail_after(2**33)
    (row,) = service.wait_until(lambda: service.fetch_report("jobs")["rows"])
    assert (row["job"], row["slurm_state"], row["exit_code"]) == ("7", "CANCELLED", "0:15")


def test_import_reads_utilization_and_energy_from_prometheus(service, slurmdbd, tmp_path_factory):
    origin_seconds = int(time.time()) - DAY_SECONDS
    history = ExporterHistory(origin_seconds)
    for gpu in range(8):
        history.add_dcgm_gpu("n1-ib", gpu, 40)
    slurmdbd.add_rows(
        [
            make_sacct_row(101, origin_seconds + 5, origin_seconds + 3605, AllocTRES="cpu=1,gres/gpu=8"),
            make_sacct_row(102, origin_seconds + 4000, origin_seconds + 5000),
        ]
    )
    run_command(service, "import", "--since", "2d")
    with closing(
        history.start_prometheus(tmp_path_factory.mktemp("prometheus"), servers.Prometheus)
    ) as server:
        for _ in range(2):
            result = run_command(service, "import", "--since", "2d", "--prometheus", server.url)
            assert "Prometheus has readings for 1 of those" in result.stdout, result
            assert "No readings for 1: the job did not hold whole nodes" in result.stdout
            whole_node_row, shared_node_row = service.fetch_report("jobs", "--since", "2d")["rows"]
            assert (whole_node_row["gpu_hours"], whole_node_row["utilization"]) == approx((8, 0.4))
            # After the run's last scrape, the power replaces the counter.
            assert whole_node_row["energy_kwh"] * 3.6e6 == approx(8 * (3570 * 210 + 30 * 200))
            assert (shared_node_row["utilization"], shared_node_row["energy_kwh"]) == (None, None)
