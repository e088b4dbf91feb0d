"""The slurm processor adds node and job attributes to points, and emits the allocation series."""

import gc

import pytest
from opentelemetry.proto.metrics.v1 import metrics_pb2 as pb

from support import fakes, otlp
from support.fakes import make_ended_job, make_job
from support.harness import BASE_TIME
from support.otlp import STALE, make_gauge, make_gpu_gauges


@pytest.fixture
def allocated_harness(harness):
    """A harness in which GPU 0 of n1 is allocated to job 101."""
    harness.nodes = [
        fakes.make_node("n1", address="192.0.2.11"),
        fakes.make_node("n2", hostname="Big.example.org", address="192.0.2.12"),
    ]
    harness.poll_slurm(BASE_TIME + 5, make_job(101, BASE_TIME))
    return harness


def get_allocation_points(points):
    return [
        (point.labels["job_id"], point.time_seconds, point.value)
        for point in points
        if point.name == "slurm_gpu_allocation"
    ]


def test_gpu_point_gets_the_job_attributes_and_keeps_its_own(allocated_harness):
    point = allocated_harness.send([make_gauge(BASE_TIME + 1, 42.0, Hostname="n1", gpu=0, UUID="GPU-a")])[0]
    assert (point.time_seconds, point.value) == (BASE_TIME + 1, 42)
    assert point.labels == {
        "Hostname": "n1",
        "gpu": "0",
        "UUID": "GPU-a",
        "uuid": "GPU-a",
        "slurm_node": "n1",
        "gpu_state": "allocated",
        "job_id": "101",
        "job_name": "job-101",
        "username": "alice",
        "account": "vision",
        "partition": "batch",
        "qos": "normal",
        "num_nodes": "1",
    }


@pytest.mark.parametrize(
    ("host", "node"),
    [
        ("n1:9400", "n1"),
        ("n1.example.org:9400", "n1"),
        ("192.0.2.11:9400", "n1"),
        ("N1", "n1"),
        ("big", "n2"),
        ("192.0.2.99:9400", None),
        ("192", None),
        ("localhost:9400", None),
        ("[::1]:9400", None),
    ],
)
def test_host_is_resolved_by_name_or_address(allocated_harness, host, node):
    assert (
        allocated_harness.get_output_labels(
            make_gauge(BASE_TIME + 1, gpu=0), {"service.instance.id": host}
        ).get("slurm_node")
        == node
    )


def test_first_name_that_matches_exactly_one_node_is_used(make_harness):
    harness = make_harness(node_from=["rack.node"], node_aliases={"k8s-7f3": "n2"})
    harness.nodes = [fakes.make_node(name, address="192.0.2.1") for name in ("n1", "n2", "n3")]
    harness.poll_slurm(BASE_TIME)
    nodes = [
        harness.get_output_labels(make_gauge(BASE_TIME, gpu=0, Hostname=host), resource).get("slurm_node")
        for host, resource in [
            ("n1", {"rack.node": "n3"}),
            ("n1", {"host.name": "n3"}),
            ("pod-x", {"host.name": "192.0.2.1", "k8s.node.name": "n3", "server.address": "n1"}),
            ("K8S-7f3.local", {}),
            ("192.0.2.1", {}),
        ]
    ]
    assert nodes == ["n3", "n1", "n3", "n2", None]


def test_configured_node_overrides_every_host_name(make_harness):
    harness = make_harness(node="n2")
    harness.poll_slurm(BASE_TIME)
    assert harness.get_output_labels(make_gauge(BASE_TIME, gpu=0, Hostname="n1"))["slurm_node"] == "n2"


def test_point_from_an_unknown_host_is_forwarded_counted_and_logged(allocated_harness, captured_logs):
    assert allocated_harness.get_output_labels(make_gauge(BASE_TIME + 1, Hostname="k8s-7f3", gpu=0)) == {
        "Hostname": "k8s-7f3",
        "gpu": "0",
        "gpu_state": "unknown",
    }
    assert allocated_harness.get_counts_by_label("gpu_points_total", "reason") == {"host_not_found": 1}
    assert any(entry.get("node") == "k8s-7f3" for entry in captured_logs)


def test_node_that_joins_later_is_resolved(allocated_harness):
    assert allocated_harness.get_gpu_jobs(BASE_TIME + 1, "n3", [0]) == ["unknown"]
    allocated_harness.poll_slurm(BASE_TIME + 10, make_job(101, BASE_TIME), make_job(102, BASE_TIME + 6, "n3"))
    assert allocated_harness.get_gpu_jobs(BASE_TIME + 7, "n3", [0]) == ["102"]


@pytest.mark.parametrize(
    ("attributes", "resource"),
    [
        ({"gpu_index": 0}, {"host.name": "n1"}),
        ({"gpu_id": 0, "hostname": "n1", "gpu_compute_partition_type": "spx"}, {}),
    ],
    ids=["rdc", "device-metrics-exporter"],
)
def test_amd_exporters_are_recognized(allocated_harness, attributes, resource):
    assert (
        allocated_harness.get_output_labels(
            make_gauge(BASE_TIME + 1, name="gpu_clock", **attributes), resource
        )["job_id"]
        == "101"
    )


def test_exporter_job_label_is_removed_even_from_a_free_gpu(allocated_harness):
    labels = allocated_harness.get_output_labels(
        make_gauge(BASE_TIME + 1, name="gpu_clock", hostname="n1", gpu_id=1, job_id="77", job_user="eve")
    )
    assert (labels.get("job_id"), labels["gpu_state"], labels["job_user"]) == (None, "free", "eve")


def test_value_supersedes_a_stale_marker_with_the_same_output_labels(allocated_harness):
    gauges = [
        make_gauge(BASE_TIME + 1, STALE, "gpu_clock", hostname="n1", gpu_id=0),
        make_gauge(BASE_TIME + 1, 5.0, "gpu_clock", hostname="n1", gpu_id=0, job_id="101"),
    ]
    assert [point.value for point in allocated_harness.send(gauges) if point.name == "gpu_clock"] == [5]


def test_every_data_type_is_labeled(allocated_harness):
    data_point = {
        "time_unix_nano": otlp.to_nanoseconds(BASE_TIME + 1),
        "attributes": otlp.build_key_values({"Hostname": "n1", "gpu": 0}),
    }
    data_types = ("gauge", "sum", "histogram", "exponential_histogram", "summary")
    points = allocated_harness.send(
        [
            pb.Metric(name=f"dcgm_{data_type}", **{data_type: {"data_points": [data_point]}})
            for data_type in data_types
        ]
    )
    assert [(point.name, point.labels["job_id"]) for point in points[:5]] == [
        (f"dcgm_{data_type}", "101") for data_type in data_types
    ]


def test_one_request_can_span_an_allocation_change(allocated_harness):
    allocated_harness.poll_slurm(
        BASE_TIME + 20,
        make_ended_job(make_job(101, BASE_TIME), BASE_TIME + 10),
        make_job(102, BASE_TIME + 10),
    )
    for timestamps in ([BASE_TIME + 9, BASE_TIME + 11], [BASE_TIME + 12, BASE_TIME + 8]):
        points = allocated_harness.send(
            [make_gauge(time_seconds, Hostname="n1", gpu=0) for time_seconds in timestamps]
        )
        assert [point.labels["job_id"] for point in points[:2]] == [
            "101" if time_seconds < BASE_TIME + 10 else "102" for time_seconds in timestamps
        ]


def test_long_names_are_truncated_at_a_character_boundary(harness):
    harness.poll_slurm(
        BASE_TIME,
        *(
            make_job(job_id, BASE_TIME, gres=["shard:1(1/64)"], name=f"{job_id:03}" + "é" * 100)
            for job_id in range(1, 21)
        ),
    )
    points = harness.send(make_gpu_gauges(BASE_TIME, indices=[0]))
    assert 1022 < len(points[0].labels["job_name"].encode()) <= 1024
    assert points[1].labels["job_name"] == "001" + "é" * 62


@pytest.mark.parametrize(
    ("mode", "expected_with_one_job", "expected_with_two_jobs"),
    [("sole_job", "101", None), ("all_jobs", "101", "101,102"), ("none", None, None)],
)
def test_node_point_gets_jobs_as_configured(
    make_harness, mode, expected_with_one_job, expected_with_two_jobs
):
    harness = make_harness(node_metrics=mode)
    harness.poll_slurm(BASE_TIME + 20, make_job(101, BASE_TIME), make_job(102, BASE_TIME + 10, gres=[]))
    output_labels = [
        harness.get_output_labels(make_gauge(time_seconds, name="node_load1"), {"host.name": "n1"})
        for time_seconds in (BASE_TIME + 5, BASE_TIME + 15)
    ]
    assert [labels.get("job_id") for labels in output_labels] == [
        expected_with_one_job,
        expected_with_two_jobs,
    ]
    assert all(labels["slurm_node"] == "n1" and "gpu_state" not in labels for labels in output_labels)


@pytest.mark.parametrize("name", ["up", "scrape_duration_seconds", "target_info"])
def test_scrape_metadata_metrics_never_get_a_job(allocated_harness, name):
    points = allocated_harness.send(
        [make_gauge(BASE_TIME + 1, name="node_load1"), make_gauge(BASE_TIME + 1, name=name)],
        {"host.name": "n1"},
    )
    assert points[0].labels["job_id"] == "101"
    assert points[1].labels == {"slurm_node": "n1"}


def test_node_point_keeps_its_existing_job_label(allocated_harness):
    assert allocated_harness.get_output_labels(
        make_gauge(BASE_TIME + 1, name="loss", job_id="7"), {"host.name": "n1"}
    ) == {
        "job_id": "7",
        "slurm_node": "n1",
    }


def test_series_of_another_otelproc_are_forwarded_unchanged(allocated_harness):
    labels = {"slurm_node": "n1", "gpu": "0", "job_id": "55"}
    assert (
        allocated_harness.get_output_labels(
            make_gauge(BASE_TIME + 1, name="slurm_gpu_allocation", **labels), {"host.name": "n1"}
        )
        == labels
    )


def make_sliced_node_gauges(time_seconds):
    return [
        make_gauge(time_seconds, Hostname="n1", gpu=1),
        *(make_gauge(time_seconds, Hostname="n1", gpu=0, GPU_I_ID=slice_id) for slice_id in (1, 2)),
    ]


def get_jobs_or_states(points):
    return [
        point.labels.get("job_id", point.labels["gpu_state"])
        for point in points
        if point.name == otlp.POWER_METRIC
    ]


def test_node_with_slices_is_unknown_until_no_slice_is_reported_for_ten_minutes(harness):
    harness.nodes = [fakes.make_node("n1", "gpu:3")]
    jobs = [make_job(101, BASE_TIME, gres=["gpu:1(IDX:1)"]), make_job(102, BASE_TIME, gres=["gpu:1(IDX:2)"])]
    harness.poll_slurm(BASE_TIME + 5, *jobs)
    assert get_jobs_or_states(harness.send(make_sliced_node_gauges(BASE_TIME + 1))) == ["unknown"] * 3
    harness.restart()
    for time_seconds, expected in [
        (BASE_TIME + 10, "unknown"),
        (BASE_TIME + 300, "unknown"),
        (BASE_TIME + 590, "unknown"),
        (BASE_TIME + 611, "101"),
    ]:
        harness.poll_slurm(time_seconds, *jobs)
        assert harness.get_gpu_jobs(time_seconds, indices=[1]) == [expected]


@pytest.mark.parametrize(
    ("jobs", "expected"), [([], "free"), ([make_job(101, BASE_TIME, gres=["gpu:3(IDX:0-2)"])], "101")]
)
def test_node_with_slices_is_attributed_if_one_job_has_all_gpus_or_all_are_free(harness, jobs, expected):
    harness.nodes = [fakes.make_node("n1", "gpu:3")]
    harness.poll_slurm(BASE_TIME + 5, *jobs)
    assert get_jobs_or_states(harness.send(make_sliced_node_gauges(BASE_TIME + 1))) == [expected] * 3


def test_extra_gpus_make_the_node_unknown(allocated_harness):
    assert allocated_harness.get_gpu_jobs(BASE_TIME + 1, indices=range(9)) == ["unknown"] * 9


def test_amd_partitions_make_the_node_unknown(allocated_harness):
    allocated_harness.poll_slurm(BASE_TIME + 10, make_job(101, BASE_TIME), make_job(102, BASE_TIME, "n2"))
    assert (
        allocated_harness.get_output_labels(
            make_gauge(
                BASE_TIME + 6, name="gpu_clock", hostname="n2", gpu_id=0, gpu_compute_partition_type="cpx"
            )
        )["gpu_state"]
        == "unknown"
    )


def test_allocation_series_follows_the_samples_and_ends_with_a_stale_marker(allocated_harness):
    first_points = allocated_harness.send(make_gpu_gauges(BASE_TIME + 1))
    assert get_allocation_points(first_points) == [("101", BASE_TIME + 1, 1)]
    assert (
        first_points[-1].labels.items()
        >= {"slurm_cluster": "lab", "slurm_node": "n1", "gpu": "0", "restart": "0"}.items()
    )
    allocated_harness.restart()
    allocated_harness.poll_slurm(
        BASE_TIME + 20,
        make_ended_job(make_job(101, BASE_TIME), BASE_TIME + 10),
        make_job(102, BASE_TIME + 10),
        make_job(103, BASE_TIME, "n2"),
    )
    assert get_allocation_points(allocated_harness.send(make_gpu_gauges(BASE_TIME + 16))) == [
        ("101", BASE_TIME + 16, STALE),
        ("102", BASE_TIME + 16, 1),
    ]
    assert get_allocation_points(allocated_harness.send(make_gpu_gauges(BASE_TIME + 8))) == []


def test_timer_emits_the_allocation_series_after_samples_stop(allocated_harness):
    allocated_harness.send(make_gpu_gauges(BASE_TIME + 1))
    assert allocated_harness.run_timers(BASE_TIME + 6) == []
    allocated_harness.poll_slurm(BASE_TIME + 40, make_job(101, BASE_TIME), make_job(103, BASE_TIME, "n2"))
    assert get_allocation_points(allocated_harness.run_timers(BASE_TIME + 41)) == [("101", BASE_TIME + 40, 1)]
    allocated_harness.poll_slurm(BASE_TIME + 80, make_ended_job(make_job(101, BASE_TIME), BASE_TIME + 70))
    assert get_allocation_points(allocated_harness.run_timers(BASE_TIME + 81)) == [
        ("101", BASE_TIME + 80, STALE)
    ]


def count_otelproc_objects():
    modules = (type(instance).__module__ for instance in gc.get_objects())
    return sum(module.startswith("otelproc") for module in modules if isinstance(module, str))


@pytest.mark.parametrize(("options", "expected"), [({"attributes": []}, 30 + 1000), ({}, 30_000 + 1000)])
def test_many_short_jobs_add_series_but_no_memory(make_harness, options, expected):
    harness = make_harness(**options)
    series = set()
    object_counts = []
    for iteration in range(1000):
        start_seconds = BASE_TIME + 10 * iteration
        ended_jobs = (
            [make_ended_job(make_job(iteration, start_seconds - 10), start_seconds)] if iteration else []
        )
        harness.poll_slurm(start_seconds + 5, make_job(iteration + 1, start_seconds), *ended_jobs)
        batches = harness.process_metrics(
            [make_gauge(start_seconds + 1, name=f"dcgm_{index}", Hostname="n1", gpu=0) for index in range(30)]
        )
        series_sets = [batch.series_set for batch in batches]
        series |= {
            hash((metric.name, attribute_set.encoded))
            for series_set in series_sets
            for metric, attribute_set in zip(series_set.metrics, series_set.attribute_sets, strict=True)
        }
        if iteration % 50 == 0:
            harness.commit_checkpoint()
        if iteration in (200, 950):
            object_counts.append(count_otelproc_objects())
    assert len(series) == expected
    assert object_counts[1] < object_counts[0] + 50
    assert len(harness.poller.allocation_index.get_intervals("n1")) < 150


def test_default_max_wait_covers_a_failover_and_restarts_with_the_service(allocated_harness):
    def is_ready_at(arrival_seconds, now_seconds):
        allocated_harness.now_seconds = now_seconds
        return allocated_harness.slurm_processor.is_ready(
            otlp.to_nanoseconds(arrival_seconds), lambda: otlp.to_nanoseconds(arrival_seconds - 1)
        )

    is_ready_at(BASE_TIME, BASE_TIME)
    allocated_harness.restart()
    assert not is_ready_at(BASE_TIME + 7, BASE_TIME + 7 + 179)
    assert is_ready_at(BASE_TIME + 7, BASE_TIME + 7 + 181)
    is_ready_at(BASE_TIME, BASE_TIME + 310)
    allocated_harness.restart()
    assert not is_ready_at(BASE_TIME + 7, BASE_TIME + 311)
    allocated_harness.poll_slurm(BASE_TIME + 312, make_ended_job(make_job(101, BASE_TIME), BASE_TIME + 100))
    assert is_ready_at(BASE_TIME + 7, BASE_TIME + 312)
    assert allocated_harness.get_gpu_jobs(BASE_TIME + 6, indices=[0]) == ["101"]
