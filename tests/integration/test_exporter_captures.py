"""Scrape captured exporter output with otelproc and with a real Collector. Expected values come from the captures."""

import re

import pytest

from support import fakes, servers
from support.environment import require_external_data
from support.otlp import STALE
from support.process import make_remote_write_config, make_slurm_config

MIB = 2**20
# Each capture maps to its devices (GPU or GPU/instance), their vendor, their total power in watts, and
# selected readings of the first listed device.
EXPECTED = {
    "amd-dme-early": ("6699c0a8-4200-4242-037f-f97e6cae0f09", "amd", 41, {"utilization_ratio": 0, "memory_limit_bytes": 68702e6}),
    "dcgm-a100-mig-4-slices": ("0/8 0/5 0/7 0/9", "nvidia", 112.252, {"utilization_ratio": 0.408493, "memory_used_bytes": 4384 * MIB, "power_watts": 112.252 / 5}),
    "dcgm-a100-mig-no-slices": ("0", "nvidia", 75.96, {"utilization_ratio": 0.000033, "memory_used_bytes": None}),
    "dcgm-a100-whole": ("0", "nvidia", 45.999, {"clock_hertz": 210e6, "temperature_celsius": 29, "memory_used_bytes": 0}),
    "dcgm-early-blank-value": ("0", "nvidia", 0, {"clock_hertz": 139e6, "temperature_celsius": None}),
    "dcgm-early-card-and-slice": ("0/13 0", "nvidia", 409.692, {"utilization_ratio": 0.995687, "temperature_celsius": 61}),
    "dcgm-h100-8gpu": ("0 1 2 3 4 5 6 7", "nvidia", 583.767, {"power_watts": 113.611, "temperature_celsius": 30}),
    "dcgm-t4-2gpu": ("0 1", "nvidia", 45.757, {"memory_used_bytes": 128 * MIB, "clock_hertz": 585e6}),
    "made-amd-dme-mi300x-cpx": ("3/3 0/0 1/1 2/2 4/4 5/5 6/6 7/7", "amd", 231, {"utilization_ratio": 0.96, "memory_used_bytes": 18020 * MIB, "temperature_celsius": 52}),
    "made-amd-dme-mi300x-slurm": ("0 1 2 3", "amd", 1677, {"utilization_ratio": 0.98, "temperature_celsius": 81, "clock_hertz": 1610e6, "memory_limit_bytes": 196592 * MIB}),
    "made-amd-rdc-8gpu": ("2 0 1 3 4 5 6 7", "amd", 1388, {"utilization_ratio": 0.64, "memory_limit_bytes": 206141e6}),
    "made-dcgm-4.9-hpc-job": ("1 0 2 3", "nvidia", 1070, {"utilization_ratio": 0.42, "memory_used_bytes": 21474836480, "clock_hertz": 1980e6}),
    "made-xpum-1.x-flex140": ("0000:17:00.0 0000:1a:00.0", "intel", 32.6, {"utilization_ratio": 0.31, "temperature_celsius": 54}),
    "node-exporter-ib-pci": ("", "", 0, {}),
    "nvidia-gpu-exporter-h100-busy": ("0", "nvidia", 631.95, {"utilization_ratio": 1, "memory_used_bytes": 2.0780679168e10}),
    "nvidia-gpu-exporter-h100-mig": ("0", "nvidia", 433.78, {"utilization_ratio": None, "temperature_celsius": 53}),
    "nvidia-gpu-exporter-rtx2080-idle": ("0", "nvidia", 39.32, {"utilization_ratio": 0, "temperature_celsius": 40}),
}  # fmt: skip
# The devices of captures whose names contain one of these strings cannot be mapped to a GRES index.
UNMAPPABLE_CAPTURES = ("mig-4", "h100-mig", "card-and-slice", "cpx", "xpum", "dme-early")


def get_node_name(capture):
    return re.sub(r"\W", "", capture)


def count_gres(capture):
    """Return the number of devices that Slurm schedules, which excludes a GPU that has MIG instances."""
    devices = EXPECTED[capture][0].split()
    if "slice" in capture and "no-" not in capture:
        return sum(device != "0" for device in devices)
    return len(devices)


def get_expected_owner(capture, gpu, job_id):
    """Return the job ID or the state of `gpu` while `job_id` is allocated GRES index 0."""
    gres_count = count_gres(capture)
    if gres_count > 1 and any(substring in capture for substring in UNMAPPABLE_CAPTURES):
        return "unknown"
    return str(job_id) if gres_count == 1 or gpu == "0" else "free"


def assert_capture_output(backend, capture, job_id):
    device_list, vendor, total_watts, expected_readings = EXPECTED[capture]
    devices = device_list.split()
    node = get_node_name(capture)
    points = [
        point
        for point in list(backend.points)
        if point.labels.get("slurm_node") == node and point.value is not STALE
    ]
    normalized_points = [
        point for point in points if "vendor" in point.labels and point.name.startswith("slurm_gpu_")
    ]
    readings = {}
    for point in normalized_points:
        device = "/".join(filter(None, (point.labels["gpu"], point.labels.get("slice"))))
        readings[device, point.name.removeprefix("slurm_gpu_")] = point.value

    assert {device for device, _ in readings} == set(devices), capture
    assert {point.labels["vendor"] for point in normalized_points} == set(vendor.split()), capture
    watts = sum(value for (_, name), value in readings.items() if name == "power_watts")
    assert watts == pytest.approx(total_watts), capture
    first_device_readings = {name: readings.get((devices[0], name)) for name in expected_readings}
    assert first_device_readings == pytest.approx(expected_readings), capture
    for point in normalized_points:
        owner = point.labels.get("job_id", point.labels["gpu_state"])
        assert owner == get_expected_owner(capture, point.labels["gpu"], job_id), capture
    assert bool(devices) == any("gpu_state" in point.labels for point in points), capture


@pytest.mark.parametrize("scraper", ["otelproc", "Collector"])
def test_each_capture_produces_the_expected_devices_and_values(
    make_service, slurm, backend, register_cleanup, make_directory, scraper
):
    capture_directory = require_external_data("exporters")
    assert {path.stem for path in capture_directory.glob("*.prom")} == set(EXPECTED)
    job_ids = {capture: 100 + index for index, capture in enumerate(EXPECTED)}
    static_configs = []
    for capture in EXPECTED:
        exporter = register_cleanup(fakes.FakeExporter((capture_directory / f"{capture}.prom").read_text))
        static_configs.append({"targets": [exporter.target], "labels": {"box": get_node_name(capture)}})
    slurm.nodes = [
        fakes.make_node(get_node_name(capture), f"gpu:{count_gres(capture)}") for capture in EXPECTED
    ]
    slurm.jobs = [fakes.make_job(job_id, 1, get_node_name(capture)) for capture, job_id in job_ids.items()]
    scrape_config = {"job_name": "j", "scrape_interval": "2s", "static_configs": static_configs}
    receivers = {"prometheus": {"config": {"scrape_configs": [scrape_config]}}}
    processors = make_slurm_config(slurm, node_from="box") | {"gpu": {}, "usage": {}, "health": {}}
    service = make_service(
        make_remote_write_config(backend), processors, receivers=receivers if scraper == "otelproc" else None
    ).start()
    if scraper == "Collector":
        endpoint = service.protocols["grpc"]["endpoint"]
        collector_config = {
            "receivers": receivers,
            "exporters": {"otlp": {"endpoint": endpoint, "tls": {"insecure": True}}},
            "service": {
                "telemetry": {"metrics": {"level": "none"}},
                "pipelines": {"metrics": {"receivers": ["prometheus"], "exporters": ["otlp"]}},
            },
        }
        register_cleanup(servers.Collector(make_directory(), collector_config)).start()
    service.wait_until(lambda: len(backend.get_points_by_name("up")) >= 3 * len(EXPECTED), 60)
    assert {point.value for point in backend.get_points_by_name("up")} == {1}

    health_levels = {point.value for point in backend.get_points_by_name("slurm_gpu_health")}
    assert health_levels
    assert 2 not in health_levels  # Level 2 is critical.
    for capture, job_id in job_ids.items():
        assert_capture_output(backend, capture, job_id)
