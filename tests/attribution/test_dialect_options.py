"""Each key of `dialects` has the effect that docs/configuration.md describes."""

import pytest

from otelproc.processors.gpu import GpuProcessor
from support.fakes import make_job, make_node
from support.harness import BASE_TIME
from support.otlp import make_gauge

READINGS = {"acme_watts": {"quantity": "power"}, "acme_busy": {"quantity": "utilization"}}


@pytest.fixture
def make_dialect_harness(make_harness):
    """Return a factory of harnesses in which the jobs 100, 101 and 102 hold the GPUs 0, 1 and 2."""

    def create_harness(device_order=None, **dialect):
        harness = make_harness(
            dialects={"acme": {"metrics": ["acme_"], **dialect}}, device_order=device_order or {}
        )
        harness.add_processor(GpuProcessor, "gpu", readings=READINGS)
        harness.nodes = [make_node("n1", "gpu:3")]
        jobs = [make_job(100 + index, BASE_TIME, gres=[f"gpu:1(IDX:{index})"]) for index in range(3)]
        harness.poll_slurm(BASE_TIME + 100, *jobs)
        return harness

    return create_harness


def send_gauges(harness, *label_sets, name="acme_watts", value=300, offset_seconds=1):
    gauges = [make_gauge(BASE_TIME + offset_seconds, value, name, **labels) for labels in label_sets]
    return harness.send(gauges, {"host.name": "n1"})


def get_label_values(points, label, name="acme_watts"):
    return [point.labels.get(label) for point in points if point.name == name]


def test_only_a_point_with_a_label_in_signs_describes_a_gpu(make_dialect_harness):
    harness = make_dialect_harness(index=["unit"], signs=["board"])
    points = send_gauges(harness, {"unit": 0, "board": "x"}, {"unit": 1})
    assert get_label_values(points, "job_id") == ["100", None]


@pytest.mark.parametrize(
    ("dialect", "identifiers"),
    [
        ({"uuid": ["id"]}, ["GPU-a", "GPU-b", "GPU-c"]),
        ({"pci": ["id"]}, ["0000:17:00.0", "0000:18:00.0", "0000:19:00.0"]),
        ({"serial": ["id"]}, ["S1", "S2", "S3"]),
    ],
    ids=["uuid", "pci", "serial"],
)
def test_an_identifier_label_keeps_the_job_of_a_renumbered_gpu(make_dialect_harness, dialect, identifiers):
    harness = make_dialect_harness(index=["unit"], **dialect)
    send_gauges(harness, *({"unit": index, "id": value} for index, value in enumerate(identifiers)))
    label_sets = [{"unit": index, "id": value} for index, value in enumerate(identifiers[1:])]
    points = send_gauges(harness, *label_sets, offset_seconds=11)
    assert get_label_values(points, "job_id") == ["101", "102"]


@pytest.mark.parametrize(
    ("dialect", "prefix"), [({"file": ["id"]}, "nvidia"), ({"minor": ["id"]}, "")], ids=["file", "minor"]
)
def test_a_device_file_label_selects_the_entry_of_device_order(make_dialect_harness, dialect, prefix):
    harness = make_dialect_harness({"n1": ["nvidia2", "nvidia0", "nvidia1"]}, index=["unit"], **dialect)
    points = send_gauges(harness, *({"unit": index, "id": f"{prefix}{index}"} for index in range(3)))
    assert get_label_values(points, "job_id") == ["101", "102", "100"]


def test_joined_takes_the_device_labels_from_the_info_series(make_dialect_harness):
    harness = make_dialect_harness(index=["unit"], uuid=["id"], model=["product"], joined=True)
    gauges = [
        make_gauge(BASE_TIME + 1, 1, "acme_info", unit=index, id=f"GPU-{letter}", product="X1")
        for index, letter in enumerate("abc")
    ]
    gauges.append(make_gauge(BASE_TIME + 1, 300, "acme_watts", id="GPU-b"))
    points = harness.send(gauges, {"host.name": "n1"})
    assert get_label_values(points, "gpu", "slurm_gpu_power_watts") == ["1"]
    assert get_label_values(points, "model", "slurm_gpu_power_watts") == ["X1"]


def test_model_supplies_the_model_label(make_dialect_harness):
    points = send_gauges(
        make_dialect_harness(index=["unit"], model=["product"]), {"unit": 0, "product": "X1"}
    )
    assert get_label_values(points, "model", "slurm_gpu_power_watts") == ["X1"]


@pytest.mark.parametrize(
    ("dialect", "labels", "expected_slice"),
    [
        ({"slice": ["part"]}, {"part": 3}, "3"),
        ({"partition": ["part"]}, {"part": 3}, "3"),
        ({"partition": ["part"], "partition_mode": ["mode"]}, {"part": 0, "mode": "cpx"}, "0"),
        ({"partition": ["part"], "partition_mode": ["mode"]}, {"part": 0, "mode": "spx"}, None),
    ],
    ids=["slice", "partition", "partition_mode cpx", "partition_mode spx"],
)
def test_a_slice_or_partition_gets_the_slice_label(make_dialect_harness, dialect, labels, expected_slice):
    harness = make_dialect_harness(index=["unit"], **dialect)
    points = send_gauges(harness, {"unit": 0, **labels}, name="acme_busy", value=0.5)
    assert get_label_values(points, "slice", "slurm_gpu_utilization_ratio") == [expected_slice]


def test_profile_determines_the_power_share_of_a_slice(make_dialect_harness):
    harness = make_dialect_harness(index=["unit"], slice=["part"], profile=["size"])
    label_sets = [{"unit": 0, "part": 1, "size": "4g.40gb"}, {"unit": 0, "part": 2, "size": "3g.40gb"}]
    points = send_gauges(harness, *label_sets, value=700)
    watts = {point.labels["slice"]: point.value for point in points if point.name == "slurm_gpu_power_watts"}
    assert watts == pytest.approx({"1": 400, "2": 300})
