"""Test a sidecar on simulated clusters: Slurm 26.05, federations, Kubernetes and rate limits."""

import random
import shutil

import pytest

from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.usage import UsageProcessor
from otelproc.slurm.cgroups import JobCgroupFinder
from otelproc.slurm.clients.job_lookup import RestLookupClient
from otelproc.slurm.clients.slurmrestd import read_token
from otelproc.slurm.model import SlurmNode
from otelproc.slurm.rate_limit import RateLimit
from otelproc.slurm.sources.local import LocalJobSource
from otelproc.slurm.sources.local_node import LocalNode
from otelproc.slurm.sources.scanner import LocalJobScanner
from support import fakes, otlp
from support.fakes import make_ended_job, make_job
from support.harness import BASE_TIME
from support.scenario import make_readings
from support.slurm_releases import SimulatedTransport

HOST_SCOPE = "system.slice/slurmstepd.scope"
POD_SCOPE = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{}.slice/cri-containerd-1.scope/system.slice/slurmstepd.scope"
SLUID = "sEKNKTV3WPV500"


class SimulatedNode(SimulatedTransport):
    def __init__(self, harness, root, host="n1", scope=HOST_SCOPE, files_only=False):
        super().__init__(45, BASE_TIME)
        self._harness = harness
        self._root = root
        self._host = host
        self._files_only = files_only
        self.nodes = [fakes.make_node("n1", gres_used="gpu:0(IDX:N/A)")]
        self.scope = root / "sys/fs/cgroup" / scope
        self.scope.mkdir(parents=True)
        (root / "hooks/jobs").mkdir(parents=True)
        self._open_source()

    def _open_source(self):
        allocation_index = self._harness.poller.allocation_index
        scanner = LocalJobScanner(
            self._host,
            lambda: None,
            self._root / "hooks",
            self._root,
            allocation_index.watermark_ns,
            files_only=self._files_only,
        )
        local_node = LocalNode(
            self._host, SlurmNode(self._host), None, has_full_job_visibility=self._files_only
        )
        job_ids = self._harness.resources.checkpoint_store.open_persistent_map("job ids", str, str)
        self._source = LocalJobSource(
            local_node,
            scanner.scan_jobs,
            RestLookupClient(self),
            allocation_index.list_running_jobs("n1"),
            job_ids,
            lambda: otlp.to_nanoseconds(self.now_seconds),
        )

    def restart_service(self):
        self._harness.restart()
        self._open_source()

    def create_cgroup(self, name, step="step_0"):
        (self.scope / name / step).mkdir(parents=True)
        (self.scope / name / step / "cgroup.procs").write_text("4242\n")

    def poll_jobs(self, *times_seconds):
        """Poll at each time, and send one reading of a busy GPU after each poll."""
        for time_seconds in times_seconds:
            self.apply_poll(time_seconds)
            self._harness.send(make_readings(time_seconds, util=time_seconds % 97))

    def apply_poll(self, time_seconds):
        self.now_seconds = time_seconds
        self._harness.poller.apply_poll(self._harness.run(self._source.poll_jobs()))


@pytest.fixture
def node(harness, tmp_path):
    return SimulatedNode(
        harness.add_processor(GpuProcessor, "gpu").add_processor(UsageProcessor, "usage"), tmp_path
    )


def get_gpu_hours(harness):
    return [row["gpu_hours"] for row in harness.get_report("jobs")["rows"]]


@pytest.mark.parametrize(
    ("completing_nodes", "last_seen_seconds", "end_seconds", "expected_gpu_hours"),
    [("n2", 3595, 3600, 1), ("n[2-3]", 595, 603, 600 / 3600)],
    ids=["finished on this node", "removed by the shrink"],
)
def test_resized_job_completing_on_other_nodes_ends_when_it_released_this_node(
    harness, node, completing_nodes, last_seen_seconds, end_seconds, expected_gpu_hours
):
    record = make_job(101, BASE_TIME, "n[1-3]", ["gpu:1(IDX:0)"] * 3)
    node.jobs = [record]
    node.nodes[0]["gres_used"] = "gpu:1(IDX:0)"
    node.create_cgroup("job_101")
    node.poll_jobs(*range(BASE_TIME + 20, BASE_TIME + last_seen_seconds + 1, 25))
    node.jobs = [
        make_ended_job(
            record,
            BASE_TIME + end_seconds,
            job_state="COMPLETING",
            nodes=completing_nodes,
            resize_time=BASE_TIME + 600,
        )
    ]
    shutil.rmtree(node.scope / "job_101")
    node.poll_jobs(BASE_TIME + last_seen_seconds + 10, BASE_TIME + last_seen_seconds + 15)
    assert get_gpu_hours(harness) == [pytest.approx(expected_gpu_hours)]


def test_poll_between_cgroup_removal_and_epilog_creates_no_duplicate_run(harness, node, tmp_path):
    record = make_job(101, BASE_TIME, sluid=SLUID)
    node.jobs = [record]
    node.nodes[0]["gres_used"] = "gpu:1(IDX:0)"
    hook_record = tmp_path / "hooks/jobs/101.0"
    hook_record.write_text(f"start={BASE_TIME}000000000\ngpus=0\n")
    node.create_cgroup(SLUID)
    node.poll_jobs(*range(BASE_TIME + 20, BASE_TIME + 3600, 25))
    node.jobs = [make_ended_job(record, BASE_TIME + 3600, job_state="COMPLETING")]
    shutil.rmtree(node.scope / SLUID)
    node.poll_jobs(BASE_TIME + 3600)
    hook_record.with_name("101.0.done").write_text(
        f"{hook_record.read_text()}end={BASE_TIME + 3600}500000000\n"
    )
    hook_record.unlink()
    node.poll_jobs(BASE_TIME + 3605, BASE_TIME + 3610)
    assert get_gpu_hours(harness) == [pytest.approx(1, abs=0.001)]


def test_job_with_sluid_stays_attributed_across_a_restart_during_an_outage(harness, node):
    node.jobs = [make_job(101, BASE_TIME, sluid=SLUID)]
    node.create_cgroup(SLUID)
    node.poll_jobs(BASE_TIME + 5)
    node.is_down = True
    node.restart_service()
    node.poll_jobs(BASE_TIME + 10, BASE_TIME + 15)
    assert harness.get_gpu_jobs(BASE_TIME + 14, indices=[0]) == ["101"]


def test_federated_job_id_above_the_lookup_limit_is_attributed(harness, node):
    node.jobs = [make_job(67108941, BASE_TIME)]
    node.create_cgroup("job_67108941")
    node.poll_jobs(BASE_TIME + 5)
    assert harness.get_gpu_jobs(BASE_TIME + 4, indices=[0]) == ["67108941"]


def test_shrink_that_sorts_the_nodes_preserves_the_local_gpus(harness, node):
    node.jobs = [make_job(101, BASE_TIME, "n[3,1-2]", ["gpu:1(IDX:0)", "gpu:1(IDX:2)", "gpu:1(IDX:1)"])]
    node.create_cgroup("job_101")
    node.poll_jobs(BASE_TIME + 5)
    node.jobs = [
        make_job(101, BASE_TIME, "n[1,3]", ["gpu:1(IDX:0)", "gpu:1(IDX:2)"], resize_time=BASE_TIME + 8)
    ]
    node.poll_jobs(*range(BASE_TIME + 10, BASE_TIME + 100, 5))
    assert node.requested_paths.count("job/101") > 1
    assert harness.get_gpu_jobs(BASE_TIME + 90, indices=[0, 2]) == ["free", "101"]


@pytest.mark.parametrize("text", ["101 1001\n", "# written by the prolog\n101\n", "101  # alice\n"])
def test_uid_and_comments_in_a_mapping_file_are_ignored(harness, tmp_path, text):
    node = SimulatedNode(harness, tmp_path, files_only=True)
    node.jobs = [make_job(101, BASE_TIME - 5)]
    (tmp_path / "hooks/0").write_text(text)
    node.poll_jobs(BASE_TIME + 5)
    assert harness.get_gpu_jobs(BASE_TIME + 4, indices=[0]) == ["101"]


@pytest.mark.parametrize(
    "scope",
    [
        POD_SCOPE.format("a"),
        "kubepods/burstable/poda/1/system.slice/slurmstepd.scope",
        "site.slice/slurmstepd.scope",
    ],
)
def test_cgroups_are_found_in_a_pod_or_another_slice(tmp_path, scope):
    (tmp_path / "sys/fs/cgroup" / scope / "job_101").mkdir(parents=True)
    assert list(JobCgroupFinder("n1", tmp_path).list_job_directories()) == ["101"]


def test_daemonset_sidecar_resolves_its_slurm_node_after_the_slurmd_pod_is_replaced(harness, tmp_path):
    node = SimulatedNode(harness, tmp_path, "k8s-a", POD_SCOPE.format("a"))
    node.nodes = [
        fakes.make_node("worker-0", instance_id="k8s-a"),
        fakes.make_node("worker-1", instance_id="k8s-b"),
    ]
    node.jobs = [make_job(101, BASE_TIME, "worker-0")]
    node.create_cgroup("job_101", "step_extern")
    node.poll_jobs(BASE_TIME + 5, BASE_TIME + 10)
    assert harness.get_gpu_jobs(BASE_TIME + 9, "k8s-a", [0, 1]) == ["101", "free"]

    shutil.rmtree(node.scope)
    node.scope = tmp_path / "sys/fs/cgroup" / POD_SCOPE.format("b")
    node.nodes = [
        fakes.make_node("worker-0", instance_id="k8s-c"),
        fakes.make_node("worker-1", instance_id="k8s-a"),
    ]
    node.jobs = [
        make_ended_job(node.jobs[0], BASE_TIME + 12),
        make_job(103, BASE_TIME + 14, "worker-1", ["gpu:1(IDX:1)"]),
    ]
    node.create_cgroup("job_103", "step_extern")
    node.poll_jobs(BASE_TIME + 15, BASE_TIME + 20)
    assert harness.get_gpu_jobs(BASE_TIME + 19, "k8s-a", [0, 1]) == ["free", "103"]


@pytest.mark.parametrize("key", ["token", "SLURM_JWT"])
def test_token_is_read_from_either_key_of_a_mounted_secret(tmp_path, key):
    (tmp_path / key).write_text("a.b.c")
    assert read_token(tmp_path) == "a.b.c"


def test_1000_sidecars_poll_within_the_default_rate_limit(harness):
    random.seed(1)
    transport = SimulatedTransport(45, BASE_TIME)
    transport.nodes = [fakes.make_node("n1")]
    nodes = [
        LocalNode("n1", SlurmNode("n1"), RateLimit(), has_full_job_visibility=False) for _ in range(1000)
    ]

    async def count_requests(start_seconds, end_seconds):
        transport.requested_paths.clear()
        for now_ns in map(otlp.to_nanoseconds, range(start_seconds, end_seconds, 20)):
            for node in nodes:
                if node.is_status_due(now_ns):
                    await node.fetch_status(RestLookupClient(transport), now_ns)
        return transport.count_requests()

    harness.run(count_requests(BASE_TIME, BASE_TIME + 20))
    requests_per_second = [
        harness.run(count_requests(start_seconds, start_seconds + 600)) / 600
        for start_seconds in range(BASE_TIME + 20, BASE_TIME + 7200, 600)
    ]
    assert 0.5 < max(requests_per_second) < 2


@pytest.mark.parametrize(
    ("state_file", "content"), [("user/cgroup.freeze", "1\n"), ("freezer.state", "FROZEN\n")]
)
def test_sidecar_does_not_report_a_suspended_job_as_idle(harness, node, state_file, content):
    node.jobs = [make_job(101, BASE_TIME)]
    node.nodes[0]["gres_used"] = "gpu:1(IDX:0)"
    node.create_cgroup("job_101")

    def get_idle_report_after(times_seconds):
        for time_seconds in times_seconds:
            harness.now_seconds = time_seconds
            harness.poller.failure = None
            node.apply_poll(time_seconds)
            harness.send(make_readings(time_seconds, util=0, watts=60 + time_seconds % 7))
        return harness.get_report("jobs", idle_for=120)

    report = get_idle_report_after(range(BASE_TIME + 5, BASE_TIME + 300, 5))
    assert [row["job"] for row in report["rows"]] == ["101"]
    state_path = node.scope / "job_101/step_0" / state_file
    state_path.parent.mkdir(exist_ok=True)
    state_path.write_text(content)
    report = get_idle_report_after(range(BASE_TIME + 300, BASE_TIME + 600, 5))
    assert report["rows"] == []
    assert "suspended" in report["omitted"][0]["reason"]
