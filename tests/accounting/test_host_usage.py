"""The per-job cgroup series become each run's CPU time and peak host memory on each node."""

import json
import math
import random
import time

import pytest
from pytest import approx

from otelproc.accounting.records import GpuRecord, RunRecord, UsageRates
from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.usage import UsageProcessor
from otelproc.reports.client import ClientSettings
from otelproc.reports.prometheus.client import PrometheusClient
from otelproc.reports.prometheus.host_usage import fetch_host_usage
from otelproc.slurm.model import JobAttributes, JobRun
from support.fakes import make_job
from support.harness import BASE_TIME
from support.otlp import STALE, make_gauge
from support.process import make_remote_write_config, make_slurm_config, run_cli
from support.scenario import JobScenario, make_readings

GIB = 2**30
TWO_NODES = {"nodes": "n[1-2]", "gres": ["gpu:1(IDX:0)"] * 2}


def make_cgroup_points(time_seconds, cpu_seconds, memory_bytes, host="n1", job_id=101, **labels):
    labels |= {"Hostname": host, "job_id": job_id}
    return [
        make_gauge(time_seconds, cpu_seconds, "slurm_job_cpu_seconds_total", **labels),
        make_gauge(time_seconds, memory_bytes, "slurm_job_memory_used_bytes", **labels),
    ]


def get_node_usage(harness, job_id="101"):
    rows = harness.get_report("job", job=job_id).get("node_usage", [])
    return {row["node"]: (row["cpu_seconds"], row["host_memory_peak"]) for row in rows}


def make_two_node_scrape(start_seconds, time_seconds):
    """n1 uses three CPUs, and 5 GiB for one sample. n2 uses one CPU. Job 102 has no GPU record."""
    elapsed_seconds = time_seconds - start_seconds
    return [
        *make_cgroup_points(time_seconds, 3 * elapsed_seconds, GIB * (5 if elapsed_seconds == 50 else 2)),
        *make_cgroup_points(time_seconds, elapsed_seconds, GIB, "n2", slurm_cluster="lab"),
        *make_cgroup_points(time_seconds, 9999, 99 * GIB, job_id=102),
        *make_readings(time_seconds, 0, "n1", util=50),
        *make_readings(time_seconds, 0, "n2", util=50),
    ]


@pytest.fixture
def usage_harness(harness):
    return harness.add_processor(UsageProcessor, "usage")


def test_usage_of_each_node_is_stored_and_excludes_samples_after_the_end(usage_harness):
    scenario = JobScenario(usage_harness, (make_job(101, BASE_TIME, **TWO_NODES), BASE_TIME + 101))
    for offset_seconds in range(10, 300, 10):
        scenario.run_step(
            BASE_TIME + offset_seconds, make_two_node_scrape(BASE_TIME, BASE_TIME + offset_seconds)
        )
        if offset_seconds in (40, 50, 200):
            usage_harness.restart()
    assert get_node_usage(usage_harness) == {"n1": (300, 5 * GIB), "n2": (100, GIB)}
    report = usage_harness.get_report("job", job="101")
    assert (report["cpu_seconds"], report["host_memory_peak"]) == (400, 6 * GIB)
    assert report["host_usage_source"] == "cgroup"


def test_job_has_no_total_unless_every_node_has_samples(usage_harness):
    scenario = JobScenario(usage_harness, (make_job(101, BASE_TIME, **TWO_NODES), None))
    scenario.run_step(BASE_TIME + 10, make_cgroup_points(BASE_TIME + 10, 30, GIB))
    report = usage_harness.get_report("job", job="101")
    assert [row["cpus_used"] for row in report["node_usage"]] == [3]
    assert (report["cpu_seconds"], report["host_memory_peak"]) == (None, None)


@pytest.mark.parametrize("value", [STALE, math.nan, math.inf, -1])
def test_invalid_value_is_ignored(usage_harness, value):
    scenario = JobScenario(usage_harness, (make_job(101, BASE_TIME), None))
    scenario.run_step(BASE_TIME + 10, make_cgroup_points(BASE_TIME + 10, 30, GIB))
    scenario.run_step(BASE_TIME + 20, make_cgroup_points(BASE_TIME + 20, value, value))
    assert get_node_usage(usage_harness) == {"n1": (30, GIB)}


@pytest.mark.parametrize("labels", [{"host": "n2"}, {"host": "other"}, {"job_id": 7}, {"job_id": ""}])
def test_series_of_another_node_or_job_is_ignored(usage_harness, labels):
    scenario = JobScenario(usage_harness, (make_job(101, BASE_TIME), None))
    scenario.run_step(BASE_TIME + 10, make_cgroup_points(BASE_TIME + 10, 30, GIB, **labels))
    assert get_node_usage(usage_harness) == {}


def test_late_sample_of_the_previous_run_is_not_counted_for_a_requeued_run(usage_harness):
    scenario = JobScenario(
        usage_harness,
        (make_job(101, BASE_TIME), BASE_TIME + 50),
        (make_job(101, BASE_TIME + 70, restart_cnt=1), None),
    ).run_steps(range(BASE_TIME, BASE_TIME + 80, 10))
    scenario.run_step(BASE_TIME + 80, make_cgroup_points(BASE_TIME + 80, 5, GIB))
    scenario.run_step(BASE_TIME + 90, make_cgroup_points(BASE_TIME + 40, 400, 9 * GIB))
    assert get_node_usage(usage_harness) == {"n1": (5, GIB)}


@pytest.mark.parametrize("seed", range(5))
def test_counter_resets_add_up_and_repeated_samples_add_nothing(usage_harness, seed):
    generator = random.Random(seed)
    scenario = JobScenario(usage_harness, (make_job(101, BASE_TIME), None))
    step_totals = [generator.randint(20, 90) for _ in range(4)]
    values = [value for total in step_totals for value in (generator.randint(0, 19), total)]
    requests = []
    for index, value in enumerate(values, 1):
        requests.append(make_cgroup_points(BASE_TIME + 10 * index, value, GIB))
        scenario.run_step(BASE_TIME + 10 * index, requests[-1], generator.choice(requests))
    assert get_node_usage(usage_harness)["n1"][0] == sum(step_totals)
    usage_harness.restart()
    scenario.run_step(BASE_TIME + 100, *requests)
    assert get_node_usage(usage_harness)["n1"][0] == sum(step_totals)


def test_prometheus_has_the_same_usage_as_the_service(usage_harness, prometheus):
    start_seconds = int(time.time()) - 400

    def make_scrape(time_seconds):
        other_cluster_points = make_cgroup_points(time_seconds, 9999, 99 * GIB, slurm_cluster="other")
        return make_two_node_scrape(start_seconds, time_seconds) + other_cluster_points

    run = (make_job(101, start_seconds, **TWO_NODES), start_seconds + 110)
    scenario = JobScenario(usage_harness, run, prometheus=prometheus)
    scenario.run_steps(range(start_seconds + 10, start_seconds + 200, 10), make_scrape)
    gpus = [GpuRecord(node, 0, "", UsageRates(), {}) for node in ("n1", "n2")]
    record = RunRecord(
        JobRun("lab", 101, start_seconds, 0, JobAttributes("101")), gpus, {}, start_seconds + 110
    )
    usage = fetch_host_usage(PrometheusClient(prometheus.url, ClientSettings()), record)
    values = {node: (entry.cpu_seconds, entry.memory_peak_bytes) for node, entry in usage.items()}
    assert values == {"n1": (300, 5 * GIB), "n2": (100, GIB)}


def test_node_receiver_feeds_the_job_report(make_service, slurm, backend, tmp_path):
    cgroup = tmp_path / "sys/fs/cgroup/system.slice/slurmstepd.scope/job_101"
    cgroup.mkdir(parents=True)
    (cgroup / "cpu.stat").write_text("usage_usec 250000000\n")
    (cgroup / "memory.current").write_text("1000\n")
    (cgroup / "memory.stat").write_text("inactive_file 200\n")
    slurm.jobs = [make_job(101, time.time() - 100)]
    service = make_service(
        make_remote_write_config(backend),
        make_slurm_config(slurm, node="n1") | {"usage": {}},
        receivers={"node": {"root_path": str(tmp_path), "collection_interval": "200ms"}},
        env={"PATH": "", "SLURMD_NODENAME": "n1"},
    ).start()
    service.wait_until(
        lambda: any(
            point.labels.get("slurm_cluster") == "lab"
            for point in backend.get_points_by_name("slurm_job_cpu_seconds_total")
        )
    )
    report = service.fetch_report("job", 101)
    assert (report["cpu_seconds"], report["host_memory_peak"]) == (250, 800)
    assert report["node_usage"][0]["cpus_used"] == approx(250 / report["elapsed"])


def test_both_readers_report_host_usage_and_total_gpu_memory(harness, prometheus):
    harness.add_processor(GpuProcessor, "gpu").add_processor(UsageProcessor, "usage")
    start_seconds = int(time.time()) - 400

    def make_scrape(time_seconds):
        return [
            *make_cgroup_points(time_seconds, 3 * (time_seconds - start_seconds), GIB),
            *make_readings(time_seconds, util=time_seconds % 90, mib=1024),
            make_gauge(time_seconds, 81920, "DCGM_FI_DEV_FB_TOTAL", Hostname="n1", gpu=0),
        ]

    scenario = JobScenario(
        harness, (make_job(101, start_seconds), start_seconds + 110), prometheus=prometheus
    )
    scenario.run_steps(range(start_seconds + 10, start_seconds + 300, 10), make_scrape)
    harness.restart()
    result = run_cli("job", 101, "--prometheus", prometheus.url, "--format", "json", env={"PATH": ""})
    for report in (harness.get_report("job", job="101"), json.loads(result.stdout)):
        assert (report["cpu_seconds"], report["host_memory_peak"]) == (300, GIB)
        assert [(row["memory_max"], row["memory_limit"]) for row in report["rows"]] == [(GIB, 80 * GIB)]
