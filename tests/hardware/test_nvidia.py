"""Compare a real, otherwise idle NVIDIA GPU with nvidia-smi. Slurm is faked. Run with `make test-gpu`."""

import json
import socket
import statistics
import subprocess
import time
from pathlib import Path

import pytest

from otelproc.accounting.idle import ENGINE_ACTIVITY_THRESHOLD
from otelproc.hardware import inventory, nvml
from otelproc.hardware.nvml_activity import ActivitySampler
from otelproc.hardware.nvml_session import open_session
from support import fakes
from support.environment import require_executable
from support.process import make_remote_write_config, make_slurm_config, run_cli

HOST = socket.gethostname()
# For each DCGM field, the equivalent nvidia-smi field and the absolute tolerance.
SMI_FIELDS = {
    "GPU_UTIL": ("utilization.gpu", 2),
    "MEM_COPY_UTIL": ("utilization.memory", 2),
    "POWER_USAGE": ("power.draw", 15),
    "GPU_TEMP": ("temperature.gpu", 2),
    "MEMORY_TEMP": ("temperature.memory", 2),
    "SM_CLOCK": ("clocks.sm", 30),
    "MEM_CLOCK": ("clocks.mem", 0),
    "FB_USED": ("memory.used", 1),
    "FB_FREE": ("memory.free", 1),
    "FB_RESERVED": ("memory.reserved", 1),
    "FB_TOTAL": ("memory.total", 1),
    "CLOCK_THROTTLE_REASONS": ("clocks_throttle_reasons.active", 0),
    "ECC_SBE_VOL_TOTAL": ("ecc.errors.corrected.volatile.total", 0),
    "ECC_DBE_VOL_TOTAL": ("ecc.errors.uncorrected.volatile.total", 0),
    "PCIE_LINK_WIDTH": ("pcie.link.width.current", 0),
    "PCIE_MAX_LINK_WIDTH": ("pcie.link.width.max", 0),
    "PCIE_LINK_GEN": ("pcie.link.gen.gpucurrent", 0),
}


def build_smi_command(*fields):
    return [
        require_executable("nvidia-smi"),
        "--id=0",
        f"--query-gpu={','.join(fields)}",
        "--format=csv,noheader,nounits",
    ]


def query_smi(*fields):
    return subprocess.check_output(build_smi_command(*fields), text=True).strip().split(", ")


def parse_expected_value(smi_text, tolerance):
    if "N/A" in smi_text:
        return None
    value = int(smi_text, 16) if "x" in smi_text else float(smi_text)
    return pytest.approx(value, abs=tolerance)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Return a function that starts load.cu and returns its process."""
    executable = tmp_path_factory.mktemp("cuda") / "load"
    source = Path(__file__).with_name("load.cu")
    subprocess.run(
        [require_executable("nvcc"), "-arch=native", "-o", executable, source, "-lcublas"], check=True
    )

    def start_load(duration_seconds, memory_gib, mode="full"):
        return subprocess.Popen([executable, str(duration_seconds), str(memory_gib), mode])

    return start_load


@pytest.fixture
def service(make_service, slurm, backend):
    slurm.nodes = [fakes.make_node(HOST, f"gpu:{nvml.count_gpus()}")]
    processors = make_slurm_config(slurm) | {"gpu": {}, "usage": {}, "health": {}}
    receiver_config = {"collection_interval": "1s"}
    receivers = {"nvml": receiver_config, "node": receiver_config}
    process = make_service(make_remote_write_config(backend), processors, receivers=receivers).start()
    process.wait_until(lambda: backend.get_points_by_name("slurm_gpu_power_watts"))
    return process


def test_samples_of_a_busy_gpu_match_nvidia_smi(load):
    with load(duration_seconds=10, memory_gib=4):
        time.sleep(7)
        samples = nvml.read_gpu(0, HOST, ActivitySampler())
        smi_texts = query_smi(*(smi_field for smi_field, _ in SMI_FIELDS.values()))
    values = {sample.name.removeprefix("DCGM_FI_DEV_"): sample.value for sample in samples}
    expected_values = {
        name: parse_expected_value(smi_text, tolerance)
        for (name, (_, tolerance)), smi_text in zip(SMI_FIELDS.items(), smi_texts, strict=True)
    }
    assert {name: values.get(name) for name in SMI_FIELDS} == expected_values
    assert values["GPU_UTIL"] > 90
    assert values["FB_USED"] > 4096
    label_names = ("UUID", "pci_bus_id", "modelName", "DCGM_FI_DRIVER_VERSION")
    label_values = [samples[0].labels[name] for name in label_names]
    assert label_values == query_smi("uuid", "pci.bus_id", "name", "driver_version")


def measure_activity(interval_seconds, collection_count=1):
    """Each collection opens its own NVML session, as with `xid_events: false`."""
    sampler = ActivitySampler()
    collections = []
    nvml.read_gpu(0, HOST, sampler)
    for _ in range(collection_count):
        time.sleep(interval_seconds)
        samples = nvml.read_gpu(0, HOST, sampler)
        collections.append(
            {
                sample.name.removeprefix("DCGM_FI_"): sample.value
                for sample in samples
                if "UTIL" in sample.name or "PROF" in sample.name
            }
        )
    print(collections)
    return collections


@pytest.fixture
def require_gpm():
    with open_session() as library:
        if not library.nvmlGpmQueryDeviceSupport(library.nvmlDeviceGetHandleByIndex(0)).isSupportedDevice:
            pytest.skip("GPU 0 or its driver does not support GPM")


def test_single_thread_kernel_has_full_utilization_and_low_sm_activity(load, require_gpm):
    with load(duration_seconds=8, memory_gib=1, mode="one-thread"):
        time.sleep(3)
        (activity,) = measure_activity(interval_seconds=3)
    assert activity["DEV_GPU_UTIL"] > 90
    assert activity["PROF_GR_ENGINE_ACTIVE"] > 0.9
    assert 0 < activity["PROF_SM_ACTIVE"] < 0.05
    assert activity["PROF_PIPE_TENSOR_ACTIVE"] < 0.001


def test_matrix_multiplication_has_high_sm_and_tensor_activity(load, require_gpm):
    with load(duration_seconds=8, memory_gib=1, mode="matrix"):
        time.sleep(4)
        (activity,) = measure_activity(interval_seconds=3)
    assert activity["PROF_SM_ACTIVE"] > 0.8
    assert activity["PROF_PIPE_TENSOR_ACTIVE"] > 0.5
    assert activity["PROF_DRAM_ACTIVE"] > 0.02
    assert activity["PROF_SM_OCCUPANCY"] > 0.02


def test_bursts_between_collections_are_reported_as_their_duty_cycle(load):
    with load(duration_seconds=38, memory_gib=1, mode="bursts"):
        time.sleep(6)  # With this offset, every collection occurs between two bursts.
        collections = measure_activity(interval_seconds=10, collection_count=3)
    utilizations = [activity["DEV_GPU_UTIL"] for activity in collections]
    assert utilizations == pytest.approx([20] * 3, abs=4)
    engine_activities = [activity.get("PROF_GR_ENGINE_ACTIVE", 0.2) for activity in collections]
    assert engine_activities == pytest.approx([0.2] * 3, abs=0.04)


def test_idle_gpu_stays_below_the_activity_threshold():
    time.sleep(2)
    (activity,) = measure_activity(interval_seconds=5)
    engine_activities = [
        value for name, value in activity.items() if "DRAM" not in name and "MEM" not in name
    ]
    assert max(engine_activities) < ENGINE_ACTIVITY_THRESHOLD


def test_nvml_and_procfs_report_the_same_inventory():
    # The procfs fallback finds nothing under this root, so the result comes from NVML.
    nvml_gpus = inventory.discover_gpus(Path("/nonexistent"))
    assert nvml_gpus
    assert nvml_gpus == inventory._read_procfs_gpus(Path("/"))


def test_utilization_and_energy_are_attributed_to_each_job(service, slurm, load):
    mean_watts_by_job = {}
    power_command = [*build_smi_command("power.draw"), "--loop-ms=100"]
    for job_id, is_busy in ((1, True), (2, False)):
        time.sleep(1 - time.time() % 1)  # Slurm's timestamps are whole seconds.
        start_seconds = int(time.time())
        job_record = fakes.make_job(job_id, start_seconds, HOST)
        slurm.jobs.append(job_record)
        with subprocess.Popen(power_command, stdout=subprocess.PIPE) as smi_process:
            if is_busy:
                assert load(duration_seconds=56, memory_gib=4).wait() == 0
            time.sleep(start_seconds + 60 - time.time())
            smi_process.terminate()
            mean_watts_by_job[job_id] = statistics.mean(map(float, smi_process.stdout.read().split()))
        slurm.jobs[-1] = fakes.make_ended_job(job_record, start_seconds + 60)
    time.sleep(5)
    reports = {job_id: service.fetch_report("job", job_id) for job_id in mean_watts_by_job}
    for job_id, report in reports.items():
        energy_joules = report["energy_kwh"] * 3.6e6
        expected_joules = mean_watts_by_job[job_id] * 60
        print(job_id, energy_joules, expected_joules, report["utilization"])
        assert energy_joules == pytest.approx(expected_joules, rel=0.03)
    busy_report, idle_report = reports.values()
    assert busy_report["utilization"] == pytest.approx(56 / 60, abs=0.04)
    assert busy_report["memory_peak"] > 4 << 30
    assert idle_report["utilization"] == 0
    assert idle_report["rows"][0]["mark"] == "unused"


def test_faulting_kernel_produces_an_xid_finding_that_names_its_job(service, slurm, backend, load):
    slurm.jobs = [fakes.make_job(7, time.time(), HOST)]
    time.sleep(4)
    assert service.fetch_report("check")["rows"] == []
    assert load(duration_seconds=0, memory_gib=0).wait() == 1
    service.wait_until(lambda: backend.get_points_by_name("nvml_xid_errors_total"))
    (finding,) = service.fetch_report("check", expected_exit_status=1)["rows"]
    print(finding)
    assert (finding["check"], finding["gpu"], finding["jobs"]) == ("xid", "0", "7 (alice)")


def test_local_check_reports_no_gpu_findings():
    result = run_cli("check", "--local", "--format", "json")
    print(result.stdout)
    assert [row for row in json.loads(result.stdout)["rows"] if row["check"] != "disk"] == []
