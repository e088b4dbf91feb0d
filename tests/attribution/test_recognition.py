"""Recognition of GPU points, and the attributes that other points get."""

import json
import re

import pytest

from otelproc.otlp import events
from otelproc.otlp.signals import get_signal_codec
from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.health.processor import HealthProcessor
from support import fakes, otlp
from support.fakes import make_job
from support.harness import BASE_TIME
from support.otlp import make_gauge

JOBS = [make_job(101, BASE_TIME, account="a"), make_job(102, BASE_TIME, gres=["gpu:1(IDX:3)"], account="b")]
HOST_RESOURCE = {"host.name": "n1"}


@pytest.fixture
def harness(make_harness):
    harness = make_harness().add_processor(GpuProcessor, "gpu").add_processor(HealthProcessor, "health")
    harness.nodes = [fakes.make_node("n1", "gpu:4")]
    harness.poll_slurm(BASE_TIME + 100, *JOBS)
    return harness


def build_dcgm_scrape(time):
    return [make_gauge(time, Hostname="n1", gpu=index, UUID=f"GPU-card{index}") for index in range(4)]


def get_readings(points, name):
    return {
        point.labels["gpu"]: (point.labels.get("job_id"), point.value)
        for point in points
        if point.name == name
    }


UNRECOGNIZED_POINTS = {
    "a job's own metric": ("train_loss", {"gpu": "0", "job_id": "102", "username": "bob"}),
    "a job's own metric with no job label": ("train_loss", {"gpu": "0"}),
    "a generic name with gpu_id": ("gpu_power_usage", {"gpu_id": "0"}),
    "slurm-job-exporter": ("slurm_job_utilization_gpu", {"gpu": "0", "slurmjobid": "102", "account": "b"}),
    "a non-numeric index": (otlp.POWER_METRIC, {"gpu": "all"}),
    "an all-ones index": (otlp.POWER_METRIC, {"gpu": "4294967295"}),
}


@pytest.mark.parametrize(("name", "labels"), UNRECOGNIZED_POINTS.values(), ids=list(UNRECOGNIZED_POINTS))
def test_an_unrecognized_point_keeps_its_labels_and_gets_only_its_node(harness, name, labels):
    harness.poll_slurm(BASE_TIME + 100, JOBS[0])
    output_labels = harness.get_output_labels(make_gauge(BASE_TIME + 1, name=name, **labels), HOST_RESOURCE)
    assert output_labels == labels | {"slurm_node": "n1"}


@pytest.mark.parametrize("labels", [{"gpu": 0}, {"gpu": 0, "UUID": "GPU-card3"}], ids=["index", "UUID"])
def test_application_metric_causes_no_finding_while_the_exporter_is_down(harness, labels):
    for time in (BASE_TIME + 1, BASE_TIME + 11):
        harness.send(build_dcgm_scrape(time))
    for time in range(BASE_TIME + 21, BASE_TIME + 100, 10):
        harness.send([make_gauge(time, name="train_loss", **labels)], HOST_RESOURCE)
    assert harness.get_report("check")["rows"] == []


def test_a_second_exporter_with_job_local_indices_causes_no_finding(harness):
    for time in range(BASE_TIME + 1, BASE_TIME + 100, 10):
        harness.send(build_dcgm_scrape(time))
        harness.send(
            [make_gauge(time, name="slurm_job_utilization_gpu", gpu=0, slurmjobid=102, account="b")],
            HOST_RESOURCE,
        )
    assert harness.get_report("check")["rows"] == []


def test_application_metric_is_attributed_by_uuid_regardless_of_its_index(harness):
    harness.send(build_dcgm_scrape(BASE_TIME + 1))
    metric = make_gauge(BASE_TIME + 2, name="train_loss", gpu=0, UUID="GPU-card3")
    assert harness.get_output_labels(metric, HOST_RESOURCE)["job_id"] == "102"


def test_exporter_profile_suggested_by_doctor_recognizes_the_metric(harness, make_harness):
    point = make_gauge(BASE_TIME + 1, name="site_gpu_watts", gpu=3)
    harness.send([point], HOST_RESOURCE)
    (message,) = [
        diagnostic.message
        for diagnostic in harness.gpu_status.get_diagnostics()
        if diagnostic.topic == "dialects"
    ]
    configured_harness = make_harness(dialects=json.loads(re.search("`dialects: (.*)`", message)[1]))
    configured_harness.poll_slurm(BASE_TIME + 100, *JOBS)
    assert configured_harness.get_output_labels(point, HOST_RESOURCE)["job_id"] == "102"


EXPORTERS = {
    "jobstats": ("nvidia_gpu_duty_cycle", 80, lambda index: {"ordinal": index, "minor_number": index, "uuid": f"GPU-card{index}"}),
    "Telegraf": ("nvidia_smi_utilization_gpu", 80, lambda index: {"host": "n1", "index": index, "uuid": f"GPU-card{index}"}),
    "hw.id": ("hw.gpu.utilization", 0.8, lambda index: {"hw.id": index}),
    "a prefixed DCGM name": ("site_DCGM_FI_DEV_GPU_UTIL", 80, lambda index: {"gpu": index}),
    "dcgm-exporter 1.x": ("dcgm_gpu_utilization", 80, lambda index: {"gpu": index, "uuid": f"GPU-card{index}"}),
    "AMD's partition placeholder": ("gpu_gfx_activity", 80, lambda index: {"gpu_id": index, "gpu_partition_id": 65535}),
    "AMD's NA": ("amd_gpu_gfx_activity", 80, lambda index: {"gpu_id": index, "gpu_partition_id": "NA", "serial_number": "N/A"}),
    "zero UUIDs": ("DCGM_FI_DEV_GPU_UTIL", 80, lambda index: {"gpu": index, "UUID": "GPU-00000000-0000-0000-0000-000000000000"}),
    "one serial for two dies": ("gpu_gfx_activity", 80, lambda index: {"gpu_id": index, "serial_number": 7 + index // 2}),
}  # fmt: skip


@pytest.mark.parametrize(("name", "value", "build_labels"), EXPORTERS.values(), ids=list(EXPORTERS))
def test_each_gpu_of_a_known_exporter_gets_its_own_job_and_reading(harness, name, value, build_labels):
    resource = {} if "host" in build_labels(0) else HOST_RESOURCE
    points = harness.send(
        [make_gauge(BASE_TIME + 1, value, name, **build_labels(index)) for index in range(4)], resource
    )
    assert get_readings(points, "slurm_gpu_utilization_ratio") == {
        "0": ("101", 0.8),
        "1": (None, 0.8),
        "2": (None, 0.8),
        "3": ("102", 0.8),
    }


def test_an_opaque_hw_id_is_a_gpu_whose_job_is_unknown(harness):
    metric = make_gauge(BASE_TIME + 1, 0.8, "hw.gpu.utilization", **{"hw.id": "card-a"})
    assert harness.get_output_labels(metric, HOST_RESOURCE)["gpu_state"] == "unknown"


def test_hw_metric_of_another_hardware_type_is_not_a_gpu(harness):
    metric = make_gauge(BASE_TIME + 1, name="hw.power", **{"hw.id": 0, "hw.type": "cpu"})
    assert "gpu_state" not in harness.get_output_labels(metric, HOST_RESOURCE)


def test_gpus_of_two_vendors_with_the_same_index_are_unknown(harness):
    points = harness.send(
        [make_gauge(BASE_TIME + 1, gpu=0), make_gauge(BASE_TIME + 1, name="gpu_gfx_activity", gpu_id=0)],
        HOST_RESOURCE,
    )
    assert [point.labels["gpu_state"] for point in points[:2]] == ["unknown", "unknown"]


def test_internal_events_pass_through_the_slurm_processor_unchanged(harness):
    attributes = {"slurm_node": "n1", "gpu": "3", "uuid": "GPU-card3", "job_id": "55", "username": "carol"}
    request, _ = events.encode_logs_request(
        [events.Event("slurm.gpu.health", otlp.to_nanoseconds(BASE_TIME + 1), attributes, "XID 79.")]
    )
    (batch,) = get_signal_codec("logs").create_decoder().decode(request)
    (output_batch,) = harness.slurm_processor.process_batch(batch, otlp.to_nanoseconds(BASE_TIME + 2))
    assert output_batch.series_set.attribute_sets[0].to_dict() == attributes
