"""The processors handle many nodes in one array operation, which must not affect any node's output."""

import pytest

from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.health.processor import HealthProcessor
from support.fakes import make_job, make_node
from support.faults import build_node_scrape
from support.harness import BASE_TIME
from support.otlp import encode_request
from support.scenario import list_visible_jobs

FAULTS_BY_NODE = {
    "n1": {},
    "n2": {"XID_ERRORS": 79},
    "n3": {"lost": 1},
    "n4": {"GPU_TEMP": 96, "FB_USED": 40960},
    "n5": None,  # The node stops sending samples.
}
RUNS = [(make_job(101, BASE_TIME + 20, "n2", ["gpu:1(IDX:1)"]), BASE_TIME + 130)]


def build_gpu_scrape(time_seconds, node, overrides):
    metrics = build_node_scrape(time_seconds, overrides, node)
    return [metric for metric in metrics if not metric.name.startswith("node_")]


def encode_separate_requests(scrapes):
    return [encode_request(scrape) for scrape in scrapes]


def encode_shared_request(scrapes):
    return [b"".join(encode_separate_requests(scrapes))]


def encode_shared_resource(scrapes):
    return [encode_request([metric for scrape in scrapes for metric in scrape])]


def run_cluster(harness, encode_requests):
    """Return the derived points, the events and the findings."""
    harness.add_processor(GpuProcessor, "gpu").add_processor(HealthProcessor, "health")
    harness.nodes = list(map(make_node, FAULTS_BY_NODE))
    points = []
    for time_seconds in range(BASE_TIME, BASE_TIME + 270, 15):
        harness.poll_slurm(time_seconds, *list_visible_jobs(RUNS, time_seconds))
        scrapes = [
            build_gpu_scrape(time_seconds, node, overrides if time_seconds >= BASE_TIME + 90 else {})
            for node, overrides in FAULTS_BY_NODE.items()
            if overrides is not None or time_seconds < BASE_TIME + 90
        ]
        for request in encode_requests(scrapes):
            points += harness.send(request)
        points += harness.run_timers(time_seconds)
    derived_points = [
        (point.name, point.time_seconds, sorted(point.labels.items()), str(point.value))
        for point in points
        if point.name.startswith("slurm_gpu_")
    ]
    return sorted(derived_points), sorted(map(repr, harness.events)), harness.get_report("check")["rows"]


@pytest.mark.parametrize("encode_requests", [encode_shared_request, encode_shared_resource])
def test_findings_and_series_do_not_depend_on_how_many_nodes_share_a_request(make_harness, encode_requests):
    expected_points, expected_events, expected_findings = run_cluster(
        make_harness(), encode_separate_requests
    )
    assert {(row["node"], row["check"]) for row in expected_findings} == {
        ("n2", "xid"),
        ("n3", "gpu_count"),
        ("n4", "temperature"),
        ("n4", "leftovers"),
        ("n5", "silent"),
    }
    points, events, findings = run_cluster(make_harness(), encode_requests)
    assert points == expected_points
    assert events == expected_events
    assert findings == expected_findings
