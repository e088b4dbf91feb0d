"""Test cluster configurations and response formats against the simulated slurmrestd of each release."""

import asyncio
import sys
import time
import types

import pytest

from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.health.processor import HealthProcessor
from otelproc.processors.usage import UsageProcessor
from otelproc.slurm import gres, json_parser
from otelproc.slurm.clients.pyslurm import PyslurmClient
from otelproc.slurm.model import JobPhase
from otelproc.slurm.rate_limit import RateLimit, read_rate_limit
from otelproc.slurm.sources.cluster import ClusterJobSource
from support import fakes, otlp
from support.fakes import make_ended_job, make_job
from support.harness import BASE_TIME
from support.process import make_otlp_http_config, make_slurm_config
from support.scenario import JobScenario, make_readings
from support.slurm_releases import LATEST_API_BY_RELEASE, SimulatedTransport


class SimulatedCluster(SimulatedTransport):
    def __init__(self, harness, api):
        super().__init__(api, BASE_TIME)
        self._harness = harness
        self.nodes = [fakes.make_node("n1"), fakes.make_node("n2")]
        self._source = ClusterJobSource(self, lambda: otlp.to_nanoseconds(self.now_seconds), RateLimit())

    def poll_jobs(self, *times_seconds):
        for time_seconds in times_seconds:
            self.now_seconds = time_seconds
            self._harness.poller.apply_poll(self._harness.run(self._source.poll_jobs()))


@pytest.fixture(params=LATEST_API_BY_RELEASE.values(), ids=list(LATEST_API_BY_RELEASE))
def cluster(request, harness):
    return SimulatedCluster(harness, request.param)


@pytest.mark.parametrize("api", LATEST_API_BY_RELEASE.values(), ids=list(LATEST_API_BY_RELEASE))
def test_service_attributes_a_sample_with_each_api_version(make_service, slurm, backend, api):
    slurm.api_version = api
    slurm.jobs = [make_job(101, time.time() - 9, array_job_id=99, array_task_id=0)]
    service = make_service(make_otlp_http_config(backend), make_slurm_config(slurm)).start()
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time(), indices=[0])))
    service.wait_until_drained()
    assert [
        (point.labels["job_id"], point.labels["array_task_id"]) for point in backend.get_points_by_name()
    ] == [("101", "0")]


def test_untyped_gpus_with_cpu_affinity_are_free_on_an_idle_cluster(harness, cluster):
    cluster.nodes = [fakes.make_node("n1", "gpu:8(S:0-1)", gres_used="gpu:(null):0(IDX:N/A)")]
    cluster.poll_jobs(BASE_TIME)
    assert harness.get_gpu_jobs(BASE_TIME) == ["free"] * 8


def test_untyped_gpus_with_cpu_affinity_are_counted():
    assert gres.count_gpus_by_type("gpu:(null):3(IDX:0-2)") == {"": 3}


def test_null_gres_entry_means_no_gpu_on_that_node(harness, cluster):
    cluster.jobs = [make_job(101, BASE_TIME, "n[1-2]", [None, "gpu:h100:4(IDX:0-3)"])]
    cluster.poll_jobs(BASE_TIME + 5)
    assert harness.get_gpu_jobs(BASE_TIME + 1, "n1", [0]) == ["free"]
    assert harness.get_gpu_jobs(BASE_TIME + 1, "n2", [0, 4]) == ["101", "free"]


SHARD_LISTS = {
    "a dash for a whole GPU in 26.05": ("gpu:l40s:3,shard:l40s:12", "gpu:l40s:1(IDX:0),shard:l40s:2(-/4,2/4,0/4)", {0: 1, 1: 0.5}),
    "a list for each type": ("gpu:a:2,gpu:b:2,shard:a:8,shard:b:8", "shard:a:0(0/4,0/4),shard:b:1(0/4,1/4)", {3: 0.25}),
    "shards on one type only": ("gpu:a:2,gpu:b:2,shard:b:8", "shard:2(2/4,0/4)", {2: 0.5}),
}  # fmt: skip


@pytest.mark.parametrize(("node_gres", "gres_used", "expected"), SHARD_LISTS.values(), ids=list(SHARD_LISTS))
def test_shard_list_maps_to_the_correct_gres_indices(node_gres, gres_used, expected):
    assert gres.parse_gpu_shares(gres_used, gres.parse_node_gres(node_gres)) == expected


UNSORTED_JOB = make_job(101, BASE_TIME, "w[3,1-2]", ["gpu:1(IDX:0)", "gpu:2(IDX:2-3)", "gpu:1(IDX:1)"])
SHRUNK_JOB = make_job(101, BASE_TIME, "w[1,3]", ["gpu:1(IDX:0)", "gpu:2(IDX:2-3)"], resize_time=BASE_TIME + 8)


@pytest.mark.parametrize("should_restart", [False, True])
def test_shrink_that_sorts_the_nodes_preserves_the_gpu_attribution(harness, cluster, should_restart):
    cluster.jobs = [UNSORTED_JOB]
    cluster.poll_jobs(BASE_TIME + 5)
    if should_restart:
        harness.restart()
    cluster.jobs = [SHRUNK_JOB]
    cluster.poll_jobs(BASE_TIME + 10)
    attributions = [harness.get_gpu_jobs(BASE_TIME + 9, node, range(4)) for node in ("w1", "w2", "w3")]
    assert attributions == [["free", "free", "101", "101"], ["free"] * 4, ["101", "free", "free", "free"]]


def test_gpus_of_a_job_first_polled_after_a_shrink_are_unknown(harness, cluster):
    cluster.jobs = [SHRUNK_JOB]
    cluster.poll_jobs(BASE_TIME + 10)
    assert harness.get_gpu_jobs(BASE_TIME + 9, "w1", range(4)) == ["unknown"] * 4


def create_running_jobs(cluster, job_count=1200):
    cluster.jobs = [make_job(job_id, BASE_TIME - 99, f"n{job_id}") for job_id in range(1, job_count + 1)]
    cluster.nodes = [
        fakes.make_node(f"n{job_id}", gres_used="gpu:1(IDX:0)") for job_id in range(1, job_count + 1)
    ]


CHANGES_WITHOUT_STATE = {
    "shrink": {"resize_time": BASE_TIME + 21},
    "expedited requeue": {"restart_cnt": 1, "start_time": BASE_TIME + 21, "submit_time": BASE_TIME + 21},
}


@pytest.mark.parametrize("fields", CHANGES_WITHOUT_STATE.values(), ids=list(CHANGES_WITHOUT_STATE))
def test_incremental_polling_detects_a_change_without_a_new_state_within_two_polls(harness, cluster, fields):
    create_running_jobs(cluster)
    cluster.jobs[0] = make_job(1, BASE_TIME - 99, "n[0-1]", ["gpu:1(IDX:0)"] * 2)
    cluster.nodes.append(fakes.make_node("n0", gres_used="gpu:1(IDX:0)"))
    cluster.poll_jobs(*range(BASE_TIME, BASE_TIME + 21, 5))
    cluster.jobs[0] = make_job(1, BASE_TIME - 99, "n1") | fields
    cluster.nodes[-1]["gres_used"] = "gpu:0(IDX:N/A)"
    cluster.poll_jobs(BASE_TIME + 25, BASE_TIME + 30)
    assert harness.get_gpu_jobs(BASE_TIME + 30, "n0", [0]) == ["free"]


@pytest.mark.parametrize("change_count", [7, 40, 400])
def test_gateway_polls_within_the_default_rate_limit(harness, cluster, change_count):
    create_running_jobs(cluster)
    cluster.nodes = [fakes.make_node("n1")]
    tokens = 30
    for step in range(14):
        for index in range(step * change_count, (step + 1) * change_count):
            record = cluster.jobs[index % 1200]
            record["job_state"] = "SUSPENDED" if record["job_state"] == "RUNNING" else "RUNNING"
        cluster.requested_paths.clear()
        cluster.poll_jobs(BASE_TIME + 5 * step)
        tokens = min(30, tokens + 2 * 5) - cluster.count_requests()
        assert tokens >= 0


RATE_LIMIT_CONFS = {
    "off": ("SlurmctldParameters=enable_configless", None),
    "defaults": ("SlurmctldParameters=rl_enable\nNodeName=n[1-60]", RateLimit(30, 2, 60)),
    "tuned": ("slurmctldparameters=rl_enable,rl_bucket_size=50,rl_refill_rate=10,rl_refill_period=2\nMaxNodeCount=500", RateLimit(50, 5, 500)),
}  # fmt: skip


@pytest.mark.parametrize(("text", "expected"), RATE_LIMIT_CONFS.values(), ids=list(RATE_LIMIT_CONFS))
def test_the_rate_limit_is_read_from_slurm_conf(tmp_path, monkeypatch, text, expected):
    (tmp_path / "slurm.conf").write_text(text)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    assert read_rate_limit(tmp_path) == expected


def test_jobs_and_nodes_of_other_clusters_are_ignored(harness):
    cluster = SimulatedCluster(harness, 45)
    cluster.jobs = [
        make_job(101, BASE_TIME),
        make_job(134217729, BASE_TIME, gres=["gpu:1(IDX:1)"], cluster="other"),
    ]
    cluster.nodes = [
        fakes.make_node("n1", cluster_name="lab"),
        fakes.make_node("n1", "gpu:2", cluster_name="other"),
    ]
    cluster.poll_jobs(BASE_TIME + 5)
    assert harness.get_gpu_jobs(BASE_TIME + 1, indices=[0, 1, 7]) == ["101", "free", "free"]


def test_incremental_polling_attributes_a_federated_job_id(harness, cluster):
    create_running_jobs(cluster)
    cluster.poll_jobs(BASE_TIME, BASE_TIME + 5, BASE_TIME + 10)
    cluster.jobs.append(make_job(67108941, BASE_TIME + 11, gres=["gpu:1(IDX:1)"]))
    cluster.poll_jobs(BASE_TIME + 15)
    assert harness.get_gpu_jobs(BASE_TIME + 12, indices=[1]) == ["67108941"]


def test_hidden_jobs_are_detected_in_a_list_with_two_users(harness, cluster):
    cluster.nodes = [fakes.make_node("n1", gres_used="gpu:8(IDX:0-7)")]
    cluster.jobs = [make_job(101, BASE_TIME), make_job(102, BASE_TIME, gres=["gpu:1(IDX:1)"])]
    cluster.poll_jobs(BASE_TIME + 5, BASE_TIME + 10, BASE_TIME + 15)
    expected = ["101", "102", *["unknown"] * 6]
    assert harness.get_gpu_jobs(BASE_TIME + 8) == expected
    assert harness.get_gpu_jobs(BASE_TIME + 13) == expected
    assert harness.get_counts_by_label("gpu_points_total", "reason") == {"jobs_hidden": 12}


@pytest.mark.parametrize("user_name", ["", "nobody"])
def test_unresolvable_user_is_labeled_with_the_uid(harness, cluster, user_name):
    cluster.jobs = [make_job(101, BASE_TIME, user_name=user_name, user_id=4_000_123)]
    cluster.poll_jobs(BASE_TIME + 5)
    assert harness.get_output_labels(otlp.make_gpu_gauges(BASE_TIME + 1)[0])["username"] == "4000123"


def test_cpu_only_cron_job_between_polls_leaves_gpus_free(harness, cluster):
    cron_fields = {"job_state": "PENDING", "cron": "* * * * *", "tres_req_str": "cpu=1,mem=100M,node=1"}
    for restart_count, now_seconds in enumerate((BASE_TIME, BASE_TIME + 5)):
        cluster.jobs = [
            make_job(7, 0, "", [], restart_cnt=restart_count, submit_time=now_seconds - 1, **cron_fields)
        ]
        cluster.poll_jobs(now_seconds)
    assert harness.get_gpu_jobs(BASE_TIME + 2) == ["free"] * 8


def test_cpu_only_job_between_polls_leaves_gpus_free(harness, cluster):
    cluster.poll_jobs(BASE_TIME)
    cluster.jobs = [
        make_ended_job(make_job(7, BASE_TIME + 1, tres_req_str="cpu=1,mem=100M,node=1"), BASE_TIME + 3)
    ]
    cluster.poll_jobs(BASE_TIME + 5)
    assert harness.get_gpu_jobs(BASE_TIME + 2) == ["free"] * 8


def make_soperator_node(name, machine_name):
    return fakes.make_node(name, instance_id=machine_name)


def make_slinky_node(name, machine_name):
    return fakes.make_node(
        name, comment=f'{{"namespace":"slurm","podName":"slurm-{name}","node":"{machine_name}"}}'
    )


@pytest.mark.parametrize("make_pod_node", [make_soperator_node, make_slinky_node])
def test_kubernetes_node_name_resolves_to_its_slurm_node_after_pods_move(harness, make_pod_node):
    cluster = SimulatedCluster(harness, 44)
    cluster.nodes = [make_pod_node("worker-0", "k8s-a"), make_pod_node("worker-1", "k8s-b")]
    cluster.jobs = [make_job(101, BASE_TIME, "worker-0")]
    cluster.poll_jobs(BASE_TIME + 5)
    assert harness.get_gpu_jobs(BASE_TIME + 1, "k8s-a", [0], UUID="GPU-a") == ["101"]
    cluster.nodes = [make_pod_node("worker-0", "k8s-b"), make_pod_node("worker-1", "k8s-c")]
    cluster.jobs = [make_ended_job(cluster.jobs[0], BASE_TIME + 6), make_job(103, BASE_TIME + 20, "worker-0")]
    cluster.poll_jobs(BASE_TIME + 10, BASE_TIME + 25)
    harness.restart()
    assert harness.get_gpu_jobs(BASE_TIME + 24, "k8s-b", [0], UUID="GPU-b") == ["103"]
    assert harness.get_gpu_jobs(BASE_TIME + 2, "k8s-b", [0], UUID="GPU-b") == ["unknown"]


NODES_WITHOUT_GRES = {
    "all CPUs": ([{"cpus": 16}], "101"),
    "a part of the CPUs": ([{"cpus": 2}], "unknown"),
    "two jobs": ([{"cpus": 16}, {"cpus": 16}], "unknown"),
    "no job": ([], "free"),
}


@pytest.mark.parametrize(
    ("job_fields", "expected"), NODES_WITHOUT_GRES.values(), ids=list(NODES_WITHOUT_GRES)
)
def test_gpus_without_gres_are_attributed_to_a_job_that_has_the_whole_node(
    harness, cluster, job_fields, expected
):
    cluster.nodes = [fakes.make_node("n1", "", cpus=16)]
    cluster.jobs = [
        make_job(101 + index, BASE_TIME, gres=[], **fields) for index, fields in enumerate(job_fields)
    ]
    cluster.poll_jobs(BASE_TIME + 5)
    assert harness.get_gpu_jobs(BASE_TIME + 1, indices=range(4)) == [expected] * 4


def test_exclusive_job_without_gres_is_accounted_and_raises_no_finding(harness):
    harness.add_processor(GpuProcessor, "gpu").add_processor(UsageProcessor, "usage").add_processor(
        HealthProcessor, "health"
    )
    harness.nodes = [fakes.make_node("n1", "", cpus=16)]
    scenario = JobScenario(
        harness, (make_job(101, BASE_TIME, gres=[], cpus=8, shared="none"), BASE_TIME + 360)
    )
    scenario.run_steps(
        range(BASE_TIME + 5, BASE_TIME + 375, 10),
        lambda time_seconds: [
            metric
            for gpu in range(4)
            for metric in make_readings(time_seconds, gpu, util=90, watts=300 + time_seconds % 3)
        ],
    )
    (row,) = harness.get_report("jobs")["rows"]
    assert row["job_id"] == "101"
    assert row["gpus"] == 4
    assert row["gpu_hours"] == pytest.approx(0.4)
    assert row["utilization"] == pytest.approx(0.9)
    assert harness.get_report("check")["rows"] == []


def test_the_configured_cluster_name_is_on_every_series_and_report(make_harness):
    harness = (
        make_harness(cluster="prod")
        .add_processor(GpuProcessor, "gpu")
        .add_processor(UsageProcessor, "usage")
        .add_processor(HealthProcessor, "health")
    )
    scenario = JobScenario(harness, (make_job(101, BASE_TIME), None)).run_steps(
        [BASE_TIME + 5, BASE_TIME + 15], lambda time_seconds: make_readings(time_seconds, util=90)
    )
    assert {
        point.labels["slurm_cluster"] for point in scenario.points if point.name.startswith("slurm_")
    } == {"prod"}
    assert harness.get_report("jobs")["rows"][0]["cluster"] == "prod"


@pytest.fixture
def fetch_from_pyslurm(monkeypatch):
    """Simulate the objects of pyslurm 25.5 to 25.11. The module has no `config` attribute."""

    def fetch_json(path, *records):
        collection = types.SimpleNamespace(
            load=lambda: dict(enumerate(types.SimpleNamespace(**record) for record in records))
        )
        monkeypatch.setitem(sys.modules, "pyslurm", types.SimpleNamespace(Jobs=collection, Nodes=collection))
        return asyncio.run(PyslurmClient(5).fetch_json(path))

    return fetch_json


PYSLURM_JOB = {
    **dict.fromkeys(
        (
            "heterogeneous_id",
            "array_id",
            "array_task_id",
            "resize_time",
            "suspend_time",
            "qos",
            "end_time",
            "allocated_nodes",
        )
    ),
    "start_time": BASE_TIME,
    "submit_time": BASE_TIME,
    "requeue_count": 0,
    "num_nodes": 1,
    "user_id": 1,
    "id": 13,
    "cpus": 1,
    "state": "RUNNING",
    "name": "x",
    "user_name": "bob",
    "account": "a",
    "partition": "p",
    "cluster": "lab",
    "get_resource_layout_per_node": lambda: {
        "gpu03": {"gres": {"gpu:a100": {"count": "3", "indexes": "1-3"}, "gpu:h100": 0}}
    },
}


def test_pyslurm_resource_layout_is_converted_to_gres_detail(fetch_from_pyslurm):
    (record,) = json_parser.parse_jobs(fetch_from_pyslurm("jobs", PYSLURM_JOB)).jobs
    assert record.run.job_id == 13
    assert record.run.cluster == "lab"
    assert record.nodes == "gpu03"
    assert record.gres_detail == ("gpu:a100:3(IDX:1-3),gpu:h100:0",)


def test_pyslurm_unset_task_id_of_a_running_array_job_is_task_0(fetch_from_pyslurm):
    (record,) = json_parser.parse_jobs(fetch_from_pyslurm("jobs", PYSLURM_JOB | {"array_id": 12})).jobs
    assert record.run.attributes.array_job_id == "12"
    assert record.run.attributes.array_task_id == "0"


def test_pyslurm_expediting_state_is_pending(fetch_from_pyslurm):
    expediting_job = PYSLURM_JOB | {"state": "EXPEDITING", "get_resource_layout_per_node": dict}
    (record,) = json_parser.parse_jobs(fetch_from_pyslurm("jobs", expediting_job)).jobs
    assert record.phase is JobPhase.PENDING


def test_pyslurm_total_and_typed_gres_counts_are_counted_once(fetch_from_pyslurm):
    node = {"name": "n1", "hostname": "n1", "address": "n1", "comment": None, "effective_cpus": 16}
    node |= {"configured_gres": {"gpu:a100": 8}, "allocated_gres": {"gpu": 3, "gpu:a100": 3}}
    (status,) = json_parser.parse_nodes(fetch_from_pyslurm("nodes", node)).values()
    assert gres.count_gres_units(status.gres_used) == 3
