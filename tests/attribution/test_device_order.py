"""Configured and discovered device orders map GPUs and slices to Slurm's GRES indices."""

import pytest

from otelproc.attribution.mapping import gres_order
from otelproc.settings.model import SetupError
from otelproc.slurm import gres_conf
from otelproc.slurm.model import SlurmNode
from support import fakes
from support.fakes import make_job
from support.harness import BASE_TIME
from support.otlp import make_gauge


def send_gpu_points(harness, *label_sets, name="DCGM_FI_DEV_GPU_TEMP"):
    """Return the job ID or GPU state of each point, and the (gpu, slice) of each job's allocation series."""
    points = harness.send(
        [make_gauge(BASE_TIME, name=name, Hostname="n1", **labels) for labels in label_sets]
    )
    gpu_points = points[: len(label_sets)]
    allocation_points = points[len(label_sets) :]
    jobs = [point.labels.get("job_id", point.labels["gpu_state"]) for point in gpu_points]
    devices_by_job = {
        point.labels["job_id"]: (point.labels.get("gpu"), point.labels.get("slice"))
        for point in allocation_points
    }
    return jobs, devices_by_job


def make_ordered_harness(make_harness, order, *allocated_indices, gpu_count=None):
    """Jobs 101, 102 and so on each hold one of `allocated_indices`."""
    harness = make_harness(device_order={"n[1-2]": order})
    harness.nodes = [fakes.make_node("n1", f"gpu:{gpu_count or len(order)}")]
    jobs = [
        make_job(job_id, BASE_TIME, gres=[f"gpu:1(IDX:{index})"])
        for job_id, index in enumerate(allocated_indices, start=101)
    ]
    harness.poll_slurm(BASE_TIME, *jobs)
    return harness


@pytest.mark.parametrize(
    "order", [["GPU-c", "GPU-b", "GPU-a"], ["2", "1", "0"], ["0=GPU-c", "1=GPU-b", "2=GPU-a"]]
)
def test_configured_order_maps_gpus_and_uuid_takes_precedence_over_index(make_harness, order):
    harness = make_ordered_harness(make_harness, order, 0)
    jobs, devices_by_job = send_gpu_points(harness, {"gpu": 0, "UUID": "GPU-a"}, {"gpu": 2, "UUID": "GPU-c"})
    assert jobs == ["free", "101"]
    assert devices_by_job == {"101": ("2", None)}


def test_mig_slices_are_attributed_individually(make_harness):
    harness = make_ordered_harness(make_harness, ["1", "0/3", "0/4", "0/5"], 1, 2)
    slice_labels = [{"gpu": 0, "GPU_I_ID": instance_id} for instance_id in (3, 4, 5, 9)]
    jobs, devices_by_job = send_gpu_points(harness, *slice_labels, {"gpu": 1}, {"gpu": 0})
    assert jobs == ["101", "102", "free", "unknown", "free", "101,102"]
    assert devices_by_job == {"101": ("0", "3"), "102": ("0", "4")}


def test_amd_partitions_are_attributed_individually(make_harness):
    harness = make_ordered_harness(make_harness, ["0", "1"], 1)
    label_sets = [
        {"gpu_id": index, "gpu_partition_id": index, "gpu_compute_partition_type": "dpx"} for index in (0, 1)
    ]
    jobs, devices_by_job = send_gpu_points(harness, *label_sets, name="gpu_clock")
    assert jobs == ["free", "101"]
    assert devices_by_job == {"101": ("1", "1")}


def test_exporter_without_index_is_matched_by_pci_address(make_harness):
    harness = make_ordered_harness(make_harness, ["00000000:1A:00.0", "17:00.0"], 0)
    label_sets = [{"pci_bdf": "0000:17:00.0"}, {"pci_bdf": "0000:1a:00.0"}]
    jobs, devices_by_job = send_gpu_points(harness, *label_sets, name="xpum_power_watts")
    assert jobs == ["free", "101"]
    assert devices_by_job == {"101": ("0000:1a:00.0", None)}


def test_order_of_the_wrong_length_maps_no_gpu(make_harness):
    harness = make_ordered_harness(make_harness, ["1", "0"], 0, gpu_count=3)
    jobs, devices_by_job = send_gpu_points(harness, {"gpu": 0}, {"gpu": 1})
    assert jobs == ["unknown"] * 2
    assert devices_by_job == {"101": (None, None)}
    assert harness.get_counts_by_label("gpu_points_total", "reason") == {"device_order_unusable": 2}


@pytest.fixture
def make_root(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_CONF", raising=False)

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write_files


NVIDIA_FILES = {
    f"proc/driver/nvidia/gpus/0000:{bus}:00.0/information": f"Model: \t\t A100\nGPU UUID: \t GPU-{bus * 4}\nDevice Minor: \t {minor}\n"
    for bus, minor in [("07", 2), ("0f", 3), ("47", 0), ("4e", 1)]
}
MIG_FILES = {
    "proc/driver/nvidia-caps/mig-minors": "config 1\ngpu0/gi1/access 12\ngpu0/gi1/ci0/access 13\ngpu0/gi2/access 21\n"
}
AMD_FILES = {
    f"sys/class/kfd/kfd/topology/nodes/{node}/properties": f"simd_count {simd_count}\nlocation_id {location_id}\ndomain 0\ndrm_render_minor {minor}\n"
    for node, simd_count, location_id, minor in [
        (0, 0, 0, 0),
        (3, 304, 0x6500, 128),
        (4, 304, 0x0500, 136),
        (5, 304, 0x2600, 144),
    ]
}
GRES_CONF_CASES = {
    "files in minor order": ("Name=gpu File=/dev/nvidia[0-3]", NVIDIA_FILES, "2 3 0 1"),
    "types in slurm.conf's order": (
        "NodeName=n[1-4] Name=gpu Type=b File=/dev/nvidia[2-3] # b\r\nnodename=n1 name=gpu type=a \\\n file=/dev/nvidia[1,0]\n"
        "NodeName=other Name=gpu File=/dev/nvidia7\nName=shard Count=8",
        NVIDIA_FILES,
        "3 2 0 1",
    ),
    "nvml": ("AutoDetect=nvml", NVIDIA_FILES, "0 1 2 3"),
    "nvidia": ("AutoDetect=nvml\nNodeName=n1 AutoDetect=nvidia", NVIDIA_FILES, "2 3 0 1"),
    "slices": (
        "Name=gpu MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap21\nName=gpu File=/dev/nvidia3\ninclude more.conf",
        NVIDIA_FILES
        | MIG_FILES
        | {"etc/slurm/more.conf": "Name=gpu MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[12-13]"},
        "2/2 1 2/1",
    ),
    "AMD's render nodes": ("Name=gpu File=/dev/dri/renderD[128,136,144]", AMD_FILES, "2 0 1"),
    "rsmi": ("AutoDetect=rsmi", AMD_FILES, "0 1 2"),
}


@pytest.mark.parametrize(("conf", "files", "expected"), GRES_CONF_CASES.values(), ids=list(GRES_CONF_CASES))
def test_local_order_is_discovered_from_gres_conf(make_root, conf, files, expected):
    order = gres_order.discover_local_order(
        SlurmNode("n1", gres="gpu:a:2,gpu:b:2"), make_root({"etc/slurm/gres.conf": conf, **files})
    )
    exporter_names = [order.get_exporter_name(gres_index) for gres_index in range(len(order))]
    assert ["/".join(filter(None, name)) for name in exporter_names] == expected.split()


@pytest.mark.parametrize(("files", "is_permuted"), [("[0-3]", False), ("[2-3,0-1]", True)])
def test_without_a_driver_only_ascending_device_files_fall_back_to_the_index(make_root, files, is_permuted):
    with pytest.raises(SetupError, match="cannot tell which GPU") as exception_info:
        gres_order.discover_local_order(
            SlurmNode("n1"), make_root({"etc/slurm/gres.conf": f"Name=gpu File=/dev/nvidia{files}"})
        )
    assert isinstance(exception_info.value, gres_order.NoOrderSourceError) != is_permuted


def test_slurmd_devices_are_ordered_by_line_and_not_by_index_field():
    line = "slurmd: Gres Name={} Type=a100 Count=1 Index={} ID=7696487 File=/dev/nvidia{} (null)\n"
    text = line.format("gpu", 4, 4) + line.format("shard", 4, 4) + line.format("gpu", 0, 0)
    assert gres_conf.parse_slurmd_devices(text) == [["nvidia4"], ["nvidia0"]]


def test_lost_gpu_keeps_its_gres_index_in_a_list_of_device_files(make_root):
    files = {path: text for path, text in NVIDIA_FILES.items() if ":4e:" not in path}
    order = gres_order.discover_local_order(
        SlurmNode("n1"), make_root({"etc/slurm/gres.conf": "Name=gpu File=/dev/nvidia[0-3]", **files})
    )
    assert [order.get_exporter_name(index) for index in range(4)] == [("2", ""), None, ("0", ""), ("1", "")]
