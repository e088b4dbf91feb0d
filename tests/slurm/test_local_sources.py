"""Test the local job sources on directory trees that simulate a node's cgroups and job directory."""

import asyncio
import json
import os
import shutil
import subprocess
import threading
import time

import pytest

from otelproc.extensions.job_sources import get_source_type
from otelproc.service import config
from otelproc.slurm.cgroups import JobCgroupFinder
from otelproc.slurm.clients.job_lookup import RestLookupClient
from otelproc.slurm.model import JobSourceError, SlurmNode
from otelproc.slurm.sources import local
from otelproc.slurm.sources.local import LocalJobSource
from otelproc.slurm.sources.local_node import LocalNode
from otelproc.slurm.sources.scanner import LocalJobScanner
from support import fakes, otlp
from support.environment import DATA_DIRECTORY, REPOSITORY_ROOT
from support.fakes import make_ended_job, make_job
from support.harness import BASE_TIME

V2_SCOPE = "sys/fs/cgroup/system.slice/slurmstepd.scope"


class FakeNode:
    """The node n1 with its LocalJobSource. It is also the slurmrestd client of that source."""

    def __init__(self, harness, root, files_only=False):
        self._harness = harness
        self._files_only = files_only
        self.root = root
        self.jobs = {}
        self.gres_used = "gpu:0(IDX:N/A)"
        self.requested_paths = []
        self.controller_state = "up"
        self.job_directory = root / "jobs"
        self.job_directory.mkdir()
        (root / V2_SCOPE).mkdir(parents=True)
        self._open_source()

    def _open_source(self):
        allocation_index = self._harness.poller.allocation_index
        mapper = self._harness.cluster.mapper
        scanner = LocalJobScanner(
            "n1",
            lambda: mapper.get_order("n1"),
            self.job_directory,
            self.root,
            allocation_index.watermark_ns,
            files_only=self._files_only,
        )
        local_node = LocalNode("n1", SlurmNode("n1"), None, has_full_job_visibility=self._files_only)
        job_ids = self._harness.resources.checkpoint_store.open_persistent_map("job ids", str, str)
        self._source = LocalJobSource(
            local_node,
            scanner.scan_jobs,
            RestLookupClient(self),
            allocation_index.list_running_jobs("n1"),
            job_ids,
            lambda: self._now_ns,
        )

    def restart_service(self):
        self._harness.restart()
        self._open_source()

    async def fetch_json(self, path):
        self.requested_paths.append(path)
        resource, _, name = path.partition("/")
        if self.controller_state == "hanging":
            await asyncio.Event().wait()
        jobs = {str(record["job_id"]): record for record in self.jobs.values()} | self.jobs
        if self.controller_state == "down" or (resource == "job" and name not in jobs):
            raise JobSourceError(f"the request for {path} failed")
        record = jobs[name] if resource == "job" else fakes.make_node("n1", gres_used=self.gres_used)
        return json.dumps({f"{resource}s": [record]}).encode()

    def start_job(self, name, record):
        self.jobs[name] = record
        cgroup_name = f"job_{name}" if name.isdigit() else name
        task_directory = self.root / V2_SCOPE / cgroup_name / "step_0/user/task_0"
        task_directory.mkdir(parents=True)
        (task_directory / "cgroup.procs").write_text("4242\n")

    def write_mapping_file(self, name, text, modified_seconds):
        (self.job_directory / name).write_text(text)
        os.utime(self.job_directory / name, (modified_seconds, modified_seconds))

    def poll_jobs(self, *times_seconds):
        for time_seconds in times_seconds:
            self._now_ns = otlp.to_nanoseconds(time_seconds)
            self._harness.poller.apply_poll(self._harness.run(self._source.poll_jobs()))


@pytest.fixture
def node(harness, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_CONTROLLER_TIMEOUT_SECONDS", 0.05)
    return FakeNode(harness, tmp_path)


@pytest.fixture(params=["101", "sEKNKTV3WPV500"], ids=["job id", "SLUID"])
def running_job_name(request, node):
    """Job 101 has held GPU 1 for two minutes, with a poll every 5 s."""
    node.poll_jobs(BASE_TIME - 5)
    node.start_job(request.param, make_job(101, BASE_TIME, "n[2,1]", ["gpu:1(IDX:7)", "gpu:1(IDX:1)"]))
    node.gres_used = "gpu:1(IDX:1)"
    node.poll_jobs(*range(BASE_TIME, BASE_TIME + 125, 5))
    return request.param


def test_job_is_attributed_with_the_gres_entry_of_the_local_node(harness, running_job_name):
    assert harness.get_gpu_jobs(BASE_TIME + 100, indices=[0, 1, 7]) == ["free", "101", "free"]


def test_controller_is_queried_once_per_job_and_once_per_minute_for_the_node(node, running_job_name):
    assert sorted(node.requested_paths) == [f"job/{running_job_name}", *["node/n1"] * 3]


def test_attribution_ends_at_the_controllers_end_time(harness, node, running_job_name):
    node.jobs[running_job_name] = make_ended_job(node.jobs[running_job_name], BASE_TIME + 122)
    shutil.rmtree(next((node.root / V2_SCOPE).iterdir()))
    node.poll_jobs(BASE_TIME + 125)
    assert harness.get_gpu_jobs(BASE_TIME + 121, indices=[1]) == ["101"]
    assert harness.get_gpu_jobs(BASE_TIME + 123, indices=[1]) == ["unknown"]


def test_gpu_is_free_only_while_the_controller_confirms_it(harness, node):
    node.gres_used = "gpu:1(IDX:3)"
    node.poll_jobs(BASE_TIME, BASE_TIME + 5)
    assert harness.get_gpu_jobs(BASE_TIME + 3, indices=[0, 3]) == ["free", "unknown"]
    node.controller_state = "down"
    node.poll_jobs(*range(BASE_TIME + 10, BASE_TIME + 135, 5))
    assert harness.get_gpu_jobs(BASE_TIME + 118, indices=[0]) == ["free"]
    assert harness.get_gpu_jobs(BASE_TIME + 128, indices=[0]) == ["unknown"]


@pytest.mark.parametrize("controller_state", ["down", "hanging"])
def test_cached_job_stays_attributed_across_a_restart_during_an_outage(harness, node, controller_state):
    node.start_job("101", make_job(101, BASE_TIME))
    node.gres_used = "gpu:1(IDX:0)"
    node.poll_jobs(BASE_TIME + 1)
    node.controller_state = controller_state
    node.start_job("102", make_job(102, BASE_TIME + 2, gres=["gpu:1(IDX:1)"]))
    node.poll_jobs(BASE_TIME + 6)
    node.restart_service()
    node.poll_jobs(*range(BASE_TIME + 11, BASE_TIME + 400, 5))
    assert harness.get_gpu_jobs(BASE_TIME + 5, indices=[0, 1]) == ["101", "unknown"]
    assert harness.get_gpu_jobs(BASE_TIME + 390, indices=[0, 1]) == ["101", "unknown"]


def test_cgroups_are_scanned_outside_the_event_loop_thread(node, monkeypatch):
    scan_threads = []

    def list_job_directories(_finder):
        scan_threads.append(threading.current_thread())
        return {}

    monkeypatch.setattr(JobCgroupFinder, "list_job_directories", list_job_directories)
    node.poll_jobs(BASE_TIME)
    (thread,) = scan_threads
    assert thread is not threading.current_thread()


def test_cgroup_without_processes_is_ignored(harness, node):
    node.start_job("101", make_job(101, BASE_TIME))
    next(node.root.rglob("cgroup.procs")).write_text("")
    node.poll_jobs(BASE_TIME + 1, BASE_TIME + 6)
    assert harness.get_gpu_jobs(BASE_TIME + 5, indices=[0]) == ["free"]


def test_captured_cgroup_v1_tree_has_the_jobs_of_listpids(tmp_path):
    for line in (DATA_DIRECTORY / "slurm/24.11.5/local/cgroup-v1-freezer.txt").read_text().split():
        (tmp_path / "sys/fs/cgroup/freezer" / line).mkdir(parents=True)
    process_lines = (DATA_DIRECTORY / "slurm/24.11.5/local/listpids-gpu01.txt").read_text().splitlines()[1:]
    expected_job_ids = {line.split()[1] for line in process_lines}
    assert set(JobCgroupFinder("gpu01", tmp_path).list_job_directories()) == expected_job_ids


@pytest.fixture
def files_node(harness, tmp_path):
    return FakeNode(harness, tmp_path, files_only=True)


def test_duplicate_job_id_in_a_mapping_file_is_counted_once(harness, files_node):
    files_node.write_mapping_file("0", "\ufeff101\r\n101\r\n\r\n102\r\n", BASE_TIME)
    files_node.poll_jobs(BASE_TIME + 1)
    points = harness.send(otlp.make_gpu_gauges(BASE_TIME + 1, indices=[0]))
    assert points[0].labels["job_id"] == "101,102"
    assert points[0].labels["gpu_state"] == "shared"
    assert [(point.labels["job_id"], point.value) for point in points[1:]] == [("101", 0.5), ("102", 0.5)]


def test_amd_render_minor_in_a_file_name_maps_to_a_gpu_index(harness, files_node):
    files_node.poll_jobs(BASE_TIME - 1)
    for name in ("128", "129"):
        files_node.write_mapping_file(name, "101.pbs-server\n", BASE_TIME)
    files_node.poll_jobs(BASE_TIME + 1)
    points = harness.send(
        [
            otlp.make_gauge(BASE_TIME + 1, name="gpu_clock", hostname="n1", gpu_id=gpu, job_id="")
            for gpu in range(3)
        ]
    )
    attributions = [point.labels.get("job_id", point.labels["gpu_state"]) for point in points[:3]]
    assert attributions == ["101.pbs-server", "101.pbs-server", "free"]


def test_stale_mapping_file_is_ignored_after_the_job_ends(harness, files_node):
    files_node.jobs["101"] = make_job(101, BASE_TIME)
    files_node.write_mapping_file("0", "101\n", BASE_TIME)
    files_node.poll_jobs(*range(BASE_TIME + 1, BASE_TIME + 60, 5))
    files_node.jobs["101"] = make_ended_job(make_job(101, BASE_TIME), BASE_TIME + 60)
    files_node.poll_jobs(*range(BASE_TIME + 61, BASE_TIME + 125, 5))
    del files_node.jobs["101"]
    files_node.poll_jobs(*range(BASE_TIME + 126, BASE_TIME + 900, 25))
    harness.commit_checkpoint()
    files_node.poll_jobs(BASE_TIME + 920)
    assert harness.get_gpu_jobs(BASE_TIME + 30, indices=[0]) == ["101"]
    assert harness.get_gpu_jobs(BASE_TIME + 120, indices=[0]) == ["free"]
    assert harness.get_gpu_jobs(BASE_TIME + 800, indices=[0]) == ["free"]
    assert not [run for run, _ in harness.poller.allocation_index.list_running_jobs("n1")]


def test_missing_job_directory_fails_the_poll(files_node):
    files_node.job_directory.rmdir()
    with pytest.raises(JobSourceError, match="No such file"):
        files_node.poll_jobs(BASE_TIME)


def run_hook(name, job_directory, **variables):
    """Run a hook in a captured prolog environment, and assert that it succeeds with no output."""
    lines = (DATA_DIRECTORY / "slurm/22.05.8/local/env-prolog.txt").read_text().splitlines()
    environment = dict(line.split("=", 1) for line in lines)
    environment |= {"OTELPROC_GROUP": str(os.getgid()), "OTELPROC_JOB_DIRECTORY": str(job_directory)}
    process = subprocess.run(
        [REPOSITORY_ROOT / "config/hooks" / name], env=environment | variables, capture_output=True
    )
    assert process.returncode == 0
    assert process.stdout == b""
    assert process.stderr == b""


def test_hooks_attribute_a_job_that_ran_between_two_polls(harness, node):
    before_seconds = time.time() - 0.01
    node.poll_jobs(before_seconds)
    run_hook("prolog", node.job_directory, SLURM_JOB_ACCOUNT="x\ngpus=7\nend=1")
    during_seconds = time.time() + 0.001
    time.sleep(0.01)  # The hooks read the system clock, so the job needs a real duration.
    run_hook("epilog", node.job_directory, SLURM_JOB_RESTART_COUNT="1")
    after_seconds = time.time() + 0.01
    node.poll_jobs(after_seconds, after_seconds + 1)
    assert harness.get_gpu_jobs(during_seconds, indices=[0, 1, 7]) == ["5", "5", "free"]
    assert harness.get_gpu_jobs(before_seconds + 0.005, indices=[0]) == ["free"]
    assert harness.get_gpu_jobs(after_seconds, indices=[0]) == ["free"]
    assert harness.get_output_labels(otlp.make_gpu_gauges(during_seconds)[0])["username"] == "bob"


def test_hook_records_are_not_accessible_to_other_users(tmp_path):
    run_hook("prolog", tmp_path)
    run_hook("epilog", tmp_path, SLURM_JOB_RESTART_COUNT="1")
    paths = list(tmp_path.rglob("*"))
    assert paths
    assert not [path for path in paths if path.stat().st_mode & 0o007]


@pytest.mark.parametrize("name", ["prolog", "epilog"])
def test_hook_succeeds_if_the_job_directory_cannot_be_created(name):
    run_hook(name, "/proc/no/such/directory")


@pytest.mark.parametrize(
    ("processor_config", "expected"),
    [
        (
            "{cache_duration: 60, cache_filepath: '/tmp/slurmprocessor_cache.json', query_slurmctld: false}",
            "slurmd",
        ),
        ("{cache_duration: 60, query_slurmctld: true}", "slurmctld"),
        ("{metadata_source: nvml, cache_duration: 0}", "slurmd"),
        ("{metadata_source: slurmctld, query_slurmctld: false}", "slurmctld"),
    ],
)
def test_unmodified_gcm_config_selects_the_equivalent_source(processor_config, expected):
    pipeline = "{metrics: {receivers: [otlp], processors: [slurm], exporters: [debug]}}"
    text = f"receivers: {{otlp: }}\nprocessors: {{slurm: {processor_config}}}\nexporters: {{debug: }}\nservice: {{pipelines: {pipeline}}}"
    assert get_source_type(config.parse_config(text, "gcm").processors["slurm"].config) == expected
