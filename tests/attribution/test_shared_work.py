"""Work that is shared between rows, batches or nodes, or divided into steps, does not change the results."""

from otelproc.attribution import allocation_metrics
from otelproc.attribution.device_index import DeviceIndexBuilder
from otelproc.attribution.mapping.inputs import MappingInputs
from otelproc.gpu.extractors import build_metric_matcher
from otelproc.gpu.quantities import METRIC_MAPPINGS
from otelproc.pdata import stale_markers
from otelproc.pdata.batch import SELF_RESOURCE, AttributeSet, Batch, Metric, SeriesSet
from otelproc.runtime.units import NS_PER_SECOND
from support import fakes, otlp
from support.fakes import make_ended_job, make_job
from support.harness import BASE_TIME
from support.otlp import make_gauge, make_gpu_gauges


def get_job_ids(points):
    return [point.labels.get("job_id") for point in points if point.name == otlp.POWER_METRIC]


def test_short_job_between_the_first_and_last_timestamp_of_a_batch_is_attributed(harness):
    job = make_job(101, BASE_TIME + 10)
    harness.poll_slurm(BASE_TIME + 1)
    harness.poll_slurm(BASE_TIME + 15, job)
    harness.poll_slurm(BASE_TIME + 30, make_ended_job(job, BASE_TIME + 20))
    gauges = [make_gauge(BASE_TIME + offset, Hostname="n1", gpu=0) for offset in (5, 12, 25, 14, 8)]
    assert get_job_ids(harness.send(gauges)) == [None, "101", None, "101", None]


def test_points_with_a_unique_label_get_the_job_of_their_own_gpu(harness):
    harness.poll_slurm(BASE_TIME + 5, make_job(101, BASE_TIME))
    gauges = [make_gauge(BASE_TIME + 1, Hostname="n1", gpu=index % 2, request=index) for index in range(4)]
    points = harness.send(gauges)
    assert get_job_ids(points) == ["101", None, "101", None]
    assert [point.labels["request"] for point in points[:4]] == ["0", "1", "2", "3"]


def test_error_in_one_batch_does_not_affect_the_others_of_its_group(harness, monkeypatch):
    read_devices = MappingInputs.read_devices

    def fail_for_first_node(inputs, values):
        if inputs.node == "n1":
            raise RuntimeError("injected error")
        return read_devices(inputs, values)

    dropped_counts = []
    monkeypatch.setattr(MappingInputs, "read_devices", fail_for_first_node)
    monkeypatch.setattr(harness.pipeline, "_report_internal_error", dropped_counts.append)
    harness.poll_slurm(BASE_TIME + 5, make_job(101, BASE_TIME), make_job(102, BASE_TIME, "n2"))
    requests = [otlp.encode_request(make_gpu_gauges(BASE_TIME + 1, host, [0])) for host in ("n1", "n2")]
    assert get_job_ids(harness.send(b"".join(requests))) == [None, "102"]
    assert dropped_counts == [0]


def test_nodes_share_an_extraction_plan_only_if_their_gpus_have_the_same_topology(harness):
    harness.nodes = [fakes.make_node(name) for name in ("n1", "n2", "n3")]
    harness.poll_slurm(BASE_TIME + 5)
    builder = DeviceIndexBuilder(build_metric_matcher(METRIC_MAPPINGS))

    def get_device_index(host, serial_numbers):
        gauges = [
            make_gauge(
                BASE_TIME + 1, 90, "gpu_package_power", hostname=host, gpu_id=index, serial_number=serial
            )
            for index, serial in enumerate(serial_numbers)
        ]
        return builder.get_device_index(harness.process_metrics(gauges)[0].series_set)

    first_index = get_device_index("n1", ["a", "b"])
    second_index = get_device_index("n2", ["c", "d"])
    assert second_index.plan is first_index.plan
    assert second_index.is_shared == (False, False)
    assert [attribution.device.serial for attribution in second_index.attributions] == ["c", "d"]
    assert get_device_index("n3", ["e", "e"]).is_shared == (True, True)


def test_allocation_timer_continues_with_the_remaining_nodes_at_its_next_run(harness, monkeypatch):
    monkeypatch.setattr(allocation_metrics, "_MAX_NODES_PER_TIMER", 1)
    jobs = [make_job(101, BASE_TIME), make_job(102, BASE_TIME, "n2")]
    harness.poll_slurm(BASE_TIME + 5, *jobs)
    for host in ("n1", "n2"):
        harness.get_gpu_jobs(BASE_TIME + 1, host)
    harness.poll_slurm(BASE_TIME + 40, *jobs)
    runs = [harness.run_timers(BASE_TIME + offset) for offset in (40, 41, 42)]
    assert [[point.labels["job_id"] for point in points] for points in runs] == [["101"], ["102"], []]


def test_later_batches_finish_the_eviction_of_idle_label_versions(monkeypatch):
    monkeypatch.setattr(stale_markers, "_MAX_CHECKS_PER_EVICTION", 2)
    metric = Metric.create_gauge("power", "")
    versions = {}
    tracker = stale_markers.StaleMarkerTracker(versions)

    def send_point(identity, time_seconds):
        attribute_set = AttributeSet(identity, 7, identity)
        time_ns = time_seconds * NS_PER_SECOND
        batch = Batch.from_values(SeriesSet(SELF_RESOURCE, (metric,), (attribute_set,)), time_ns, [1])
        tracker.find_ended_series(batch, time_ns)

    tracker.evict_idle(NS_PER_SECOND)
    for identity in (b"active", b"a", b"b", b"c", b"d"):
        send_point(identity, 2)
    tracker.evict_idle(700 * NS_PER_SECOND)
    assert len(versions) == 3
    for _ in range(3):
        send_point(b"active", 701)
    assert [version.own_attributes for (version,) in versions.values()] == [b"active"]
