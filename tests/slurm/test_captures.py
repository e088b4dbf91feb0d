"""Compare captured Slurm output with the GPUs that the jobs themselves reported."""

import json

import pytest

from otelproc.slurm import json_parser
from otelproc.slurm.model import JobSourceError
from support import fakes, otlp
from support.environment import DATA_DIRECTORY, require_external_data

CAPTURE_DIRECTORY = DATA_DIRECTORY / "slurm"
POLL_SECONDS = 1799099900
VERSIONS = ("22.05.8", "24.11.5")
CAPTURES = sorted(
    path.relative_to(CAPTURE_DIRECTORY)
    for truth_path in CAPTURE_DIRECTORY.glob("**/truth.json")
    for path in truth_path.parent.glob("*.json")
    if path.name not in ("truth.json", "index.json") and b'"job_id"' in path.read_bytes()
)
FAILURE_CAPTURES = [
    path.relative_to(CAPTURE_DIRECTORY)
    for path in sorted(CAPTURE_DIRECTORY.glob("*/errors/*"))
    if "ping" not in path.name and "flags-all" not in path.name
]


def read_capture(capture):
    return (CAPTURE_DIRECTORY / capture).read_bytes()


def poll_capture(harness, capture, time_seconds=POLL_SECONDS):
    version = str(capture).partition("/")[0]
    # The harness replaces an empty body with an empty job list, so a space is passed instead.
    body = read_capture(capture) or b" "
    harness.poll_slurm(time_seconds, body=body, nodes=read_capture(f"{version}/rest-nodes.json"))


def test_all_captures_are_collected():
    assert len(CAPTURES) == 14


@pytest.mark.parametrize("capture", CAPTURES, ids=str)
def test_each_gpu_is_attributed_to_the_jobs_that_reported_it(harness, capture):
    truth = json.loads(read_capture(capture.with_name("truth.json")))
    listed_ids = {job["job_id"] for job in json.loads(read_capture(capture))["jobs"]}
    job_ids_by_gpu = {
        (node, int(gpu)): job_ids for node, gpus in truth["running"].items() for gpu, job_ids in gpus.items()
    }
    for entry in truth.get("not_running", []):
        if entry["why"] == "SUSPENDED":
            job_ids_by_gpu[entry["node"], entry["index"]] = [entry["job"]]
    # A response for a single job does not account for the other allocated GPUs, so they may be unknown.
    unallocated_states = ("free",) if len(listed_ids) > 20 else ("free", "unknown")
    poll_capture(harness, capture)
    for node in ("gpu01", "gpu02", "gpu03", "gpu04"):
        for gpu, attribution in enumerate(harness.get_gpu_jobs(POLL_SECONDS, node)):
            job_ids = [str(job_id) for job_id in job_ids_by_gpu.get((node, gpu), []) if job_id in listed_ids]
            if job_ids:
                assert attribution == ",".join(job_ids)
            else:
                assert attribution in unallocated_states


@pytest.fixture(params=VERSIONS)
def shard_and_array_points(request, harness):
    """The first point is of a GPU with shards, and the second of a GPU that an array task holds."""
    poll_capture(harness, f"{request.param}/rest-jobs.json")
    return harness.send(
        otlp.make_gpu_gauges(POLL_SECONDS, "gpu04", [0]) + otlp.make_gpu_gauges(POLL_SECONDS, "gpu02", [2])
    )


def test_shared_gpu_lists_all_of_its_jobs(shard_and_array_points):
    labels = shard_and_array_points[0].labels
    assert labels.items() >= {"gpu_state": "shared", "job_id": "15,16", "username": "alice,bob"}.items()


def test_only_array_tasks_have_array_labels(shard_and_array_points):
    shared_point, array_point, *_ = shard_and_array_points
    assert array_point.labels.items() >= {"job_id": "7", "array_job_id": "6", "array_task_id": "0"}.items()
    assert "array_job_id" not in shared_point.labels


def test_allocation_metric_has_each_jobs_gpu_share(shard_and_array_points):
    shares = {
        point.labels["job_id"]: point.value
        for point in shard_and_array_points
        if point.name == "slurm_gpu_allocation"
    }
    assert shares.items() >= {"15": 0.25, "16": 0.5, "21": 0.75, "17": 1}.items()


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("name", "gpu", "job_id"), [("newline", 6, "24"), ("not-utf8", 7, "25")])
def test_malformed_job_name_does_not_affect_attribution(harness, version, name, gpu, job_id):
    poll_capture(harness, f"{version}/names/{name}-rest.json")
    labels = harness.get_output_labels(otlp.make_gauge(POLL_SECONDS, Hostname="gpu04", gpu=gpu))
    assert labels["job_id"] == job_id
    assert labels["username"] == "bob"


@pytest.mark.parametrize("version", VERSIONS)
def test_requeued_job_has_two_separate_runs(harness, version):
    captures = [f"{version}/requeue/{name}.json" for name in ("1-first-run", "2-pending", "3-second-run")]
    first, pending, second = (json_parser.parse_jobs(read_capture(capture)).jobs[0] for capture in captures)
    poll_capture(harness, captures[0], first.run.start + 0.5)
    poll_capture(harness, captures[1], pending.submit_seconds + 0.5)
    poll_capture(harness, captures[2], second.run.start + 2)
    assert harness.get_gpu_jobs(first.run.start + 0.2, "gpu04", [1]) == ["17"]
    assert "17" not in harness.get_gpu_jobs(pending.submit_seconds + 0.4, "gpu04")
    attributions = harness.get_gpu_jobs(second.run.start + 1, "gpu04")
    assert [gpu for gpu, attribution in enumerate(attributions) if attribution == "17"] == [4]


@pytest.mark.parametrize("capture", FAILURE_CAPTURES, ids=str)
def test_error_response_fails_the_poll(harness, capture):
    with pytest.raises(JobSourceError):
        poll_capture(harness, capture)


def test_response_without_gres_detail_leaves_gpus_unknown(harness):
    poll_capture(harness, "24.11.5/errors/rest-flags-all.json")
    assert set(harness.get_gpu_jobs(POLL_SECONDS, "gpu01")) == {"unknown"}


def test_empty_job_list_frees_gpus_if_the_node_list_confirms_it(harness):
    harness.nodes = [fakes.make_node("n1", gres_used="gpu:a100:0(IDX:N/A)")]
    harness.poll_slurm(1000, body=read_capture("24.11.5/errors/private-data-rest-jobs.json"))
    assert set(harness.get_gpu_jobs(1000)) == {"free"}


@pytest.mark.parametrize(
    ("name", "gpu_count"),
    [
        ("23.02.6-squeue-v0.0.39", 8),
        ("24.05.3-rest-v0.0.41-job", 4),
        ("25.05.4-rest-v0.0.43-job", 4),
        ("25.11.0-rest-v0.0.44-job", 4),
    ],
)
def test_public_captures_of_other_releases_are_attributed(harness, name, gpu_count):
    body = require_external_data(f"slurm/public/{name}.json").read_bytes()
    record = json.loads(body)["jobs"][0]
    host = "gpu2" if gpu_count == 4 else record["nodes"]
    harness.poll_slurm(POLL_SECONDS, body=body)
    expected = [str(record["job_id"])] * gpu_count + ["free"] * (8 - gpu_count)
    assert harness.get_gpu_jobs(POLL_SECONDS, host) == expected
