import asyncio
import os
import socket
import threading
from types import SimpleNamespace

import pytest

from otelproc.component import SetupError
from otelproc.receivers import nvml as nvml_receiver
from support import fakes, servers
from support.environment import wait_until
from support.otlp import STALE
from support.process import make_remote_write_config, make_slurm_config

FAST_COLLECTION_CONFIG = {"collection_interval": "500ms"}
MIB = 2**20


def get_latest_values(backend, *label_names):
    """Return the last value of each series, keyed by its name and its values of `label_names`."""
    return {
        (point.name, *filter(None, map(point.labels.get, label_names))): point.value
        for point in list(backend.points)
    }


def wait_for_collection(service, backend, metric_name, *label_names):
    """Return the latest values once they include `metric_name` and no scraper has failed or timed out."""

    def get_complete_values():
        values = get_latest_values(backend, *label_names)
        has_metric = any(key[0] == metric_name and value is not STALE for key, value in values.items())
        return values if has_metric and values.get(("up",)) == 1 else None

    return service.wait_until(get_complete_values)


@pytest.fixture
def start_gpu_service(make_service, slurm, backend):
    def start_service(receivers, environment):
        slurm.nodes = [fakes.make_node(socket.gethostname())]
        processors = make_slurm_config(slurm) | {"gpu": {}}
        exporters = make_remote_write_config(backend)
        return make_service(exporters, processors, receivers=receivers, env=environment).start()

    return start_service


def test_nvml_reads_each_gpu_and_mig_device_independently(start_gpu_service, backend, tmp_path):
    stub_settings = f"""
        count = 4
        0.util = 87
        0.mem_util = 23
        0.mem_used = {100 * MIB}
        0.energy = NOT_SUPPORTED
        3.mig = 1
        3/0.gi = 2
        3/2.gi = 9
    """
    settings_path, environment = servers.build_nvml_stub(tmp_path, stub_settings)
    service = start_gpu_service({"nvml": FAST_COLLECTION_CONFIG}, environment)
    values = wait_for_collection(service, backend, "slurm_gpu_power_watts", "gpu", "slice")
    assert values["slurm_gpu_utilization_ratio", "0"] == 0.87
    assert values["DCGM_FI_DEV_MEM_COPY_UTIL", "0"] == 23
    assert values["slurm_gpu_memory_used_bytes", "0"] == 100 * MIB
    assert values["slurm_gpu_memory_limit_bytes", "1"] == 85520809984
    assert values["DCGM_FI_DEV_MEMORY_TEMP", "0"] == 40
    assert values["slurm_gpu_power_watts", "3", "2"] == 35
    assert values["slurm_gpu_power_watts", "3", "9"] == 35
    assert {key[1] for key in values if key[0].endswith("ENERGY_CONSUMPTION")} == {"1", "2", "3"}

    with settings_path.open("a") as file:
        file.write("1.error = GPU_IS_LOST\n2.delay_ms = 600000\n0.util = 5\n")
    expected_values = {
        ("DCGM_FI_DEV_GPU_UTIL", "0"): 5,
        ("DCGM_FI_DEV_GPU_UTIL", "1"): STALE,
        ("DCGM_FI_DEV_GPU_UTIL", "2"): STALE,
        ("up",): 0,
    }
    service.wait_until(lambda: get_latest_values(backend, "gpu").items() >= expected_values.items())
    doctor_report = str(service.fetch_report("doctor", expected_exit_status=1))
    assert "GPU 1: NVML: GPU is lost" in doctor_report
    assert "GPU 2: the scraper timed out" in doctor_report
    assert service.stop() == 0


@pytest.mark.parametrize(
    ("receiver", "advice"), [("nvml", "needs NVIDIA's driver"), ("amdsmi", "amd-smi-lib")]
)
def test_missing_driver_fails_startup_with_one_line_of_advice(
    make_service, backend, tmp_path, receiver, advice
):
    _, environment = servers.build_nvml_stub(tmp_path, "init = DRIVER_NOT_LOADED")
    (tmp_path / "amdsmi.py").write_text("print('noise')\nraise KeyError('libamd_smi.so')")
    service = make_service(
        make_remote_write_config(backend),
        receivers={receiver: {}},
        env=environment | {"PYTHONPATH": str(tmp_path)},
    )
    assert service.spawn_process().process.wait(30) == 1
    assert advice in service.read_log()
    assert len(service.read_log().splitlines()) == 1


def test_nvml_startup_timeout_is_named_in_the_error(monkeypatch, request):
    driver_responds = threading.Event()
    request.addfinalizer(driver_responds.set)
    monkeypatch.setattr(nvml_receiver.nvml, "count_gpus", driver_responds.wait)
    monkeypatch.setattr(nvml_receiver, "_START_TIMEOUT_SECONDS", 0.01)
    receiver = nvml_receiver.NvmlReceiver(nvml_receiver.NvmlReceiverConfig(), SimpleNamespace(id="nvml"))
    with pytest.raises(SetupError, match=r"NVML timed out after 0\.01 s"):
        asyncio.run(receiver.start())


AMDSMI_STUB = """
from types import SimpleNamespace
class AmdSmiException(Exception): pass
AmdSmiTemperatureType = SimpleNamespace(HOTSPOT=1, EDGE=0)
AmdSmiTemperatureMetric = SimpleNamespace(CURRENT=0)
def amdsmi_init(): pass
def amdsmi_get_processor_handles(): return ["first"]
def amdsmi_get_gpu_activity(handle): return {"gfx_activity": 64, "umc_activity": "N/A"}
def amdsmi_get_gpu_vram_usage(handle): return {"vram_used": 10, "vram_total": 196592}
def amdsmi_get_power_info(handle): return {"current_socket_power": 4294967295, "average_socket_power": 310}
def amdsmi_get_energy_count(handle): return {"energy_accumulator": 1000, "counter_resolution": 15.3}
def amdsmi_get_temp_metric(handle, sensor, metric):
    if sensor == 0: raise AmdSmiException
    return 71
"""


def test_amdsmi_reports_only_the_supported_fields(start_gpu_service, backend, tmp_path):
    (tmp_path / "amdsmi.py").write_text(AMDSMI_STUB)
    service = start_gpu_service({"amdsmi": FAST_COLLECTION_CONFIG}, {"PYTHONPATH": str(tmp_path)})
    latest_values = wait_for_collection(service, backend, "slurm_gpu_power_watts")
    values = {name: value for (name,), value in latest_values.items()}
    assert {name: value for name, value in values.items() if name.startswith("slurm_")} == {
        "slurm_gpu_utilization_ratio": 0.64,
        "slurm_gpu_power_watts": 310,
        "slurm_gpu_temperature_celsius": 71,
        "slurm_gpu_memory_used_bytes": 10 * MIB,
        "slurm_gpu_memory_limit_bytes": 196592 * MIB,
    }
    assert values["gpu_energy_consumed"] == 15300
    assert "gpu_umc_activity" not in values


def test_node_receiver_reads_ports_links_and_cgroups(make_service, backend, tmp_path):
    port = "sys/class/infiniband/mlx5_0/ports/1"
    gpu = "sys/bus/pci/devices/0000:1a:00.0"
    cgroup_v2 = "sys/fs/cgroup/system.slice/slurmstepd.scope/job_7"
    cgroup_v1 = "sys/fs/cgroup/{}/slurm/uid_5/job_8"
    files = {
        f"{port}/state": "4: ACTIVE\n",
        f"{port}/rate": "2.5 Gb/sec (1X SDR)\n",
        f"{port}/counters/port_rcv_data": "10\n",
        f"{port}/counters/symbol_error": "N/A (no PMA)\n",
        f"{port}/hw_counters/np_cnp_sent": "3\n",
        f"{gpu}/class": "0x030200\n",
        f"{gpu}/current_link_width": "8\n",
        f"{gpu}/max_link_speed": "16.0 GT/s PCIe\n",
        "dev/nvidia0": "",
        "dev/nvidia1": "",
        "dev/nvidiactl": "",
        f"{cgroup_v2}/cpu.stat": "usage_usec 2500000\n",
        f"{cgroup_v2}/memory.current": "900\n",
        f"{cgroup_v2}/memory.max": "max\n",
        f"{cgroup_v2}/memory.stat": "anon 1\ninactive_file 100\n",
        cgroup_v1.format("cpuacct") + "/cpuacct.usage": "4000000000\n",
        cgroup_v1.format("memory") + "/memory.usage_in_bytes": "70\n",
        cgroup_v1.format("memory") + "/memory.limit_in_bytes": "99\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    options = {
        "receivers": {"node": {"root_path": str(tmp_path)}},
        "env": {"PATH": os.defpath, "SLURMD_NODENAME": "n1"},
    }
    make_service(make_remote_write_config(backend), **options).start().wait_until(lambda: backend.points)
    assert get_latest_values(backend, "job_id", "kind") == {
        ("node_infiniband_state_id",): 4,
        ("node_infiniband_rate_bytes_per_second",): 312_500_000,
        ("node_infiniband_port_data_received_bytes_total",): 40,
        ("node_infiniband_np_cnp_sent_total",): 3,
        ("node_pcidevice_current_link_width",): 8,
        ("node_pcidevice_max_link_transfers_per_second",): 16e9,
        ("node_gpu_device_files", "nvidia"): 2,
        ("node_gpu_device_files", "render"): 0,
        ("slurm_job_cpu_seconds_total", "7"): 2.5,
        ("slurm_job_memory_used_bytes", "7"): 800,
        ("slurm_job_cpu_seconds_total", "8"): 4,
        ("slurm_job_memory_used_bytes", "8"): 70,
        ("slurm_job_memory_limit_bytes", "8"): 99,
        ("up",): 1,
        ("target_info",): 1,
    }


def test_nvml_reads_gpm_and_sample_buffers_with_one_initialization_per_collection(
    start_gpu_service, backend, tmp_path
):
    stub_settings = """
        count = 3
        0.samples = 100,100
        1.gpm = 1
        1.util = 96
        1.gpm1 = 95
        1.gpm2 = 40
        1.gpm3 = 25
        1.gpm5 = 30
        1.gpm10 = 15
        1.gpm31 = 60
        2.gpm = 1
        2.mig = 1
        2/0.gi = 2
        2/0.gpm1 = 80
        2/0.gpm2 = 70
        2/1.gi = 9
        2/1.gpm1 = 0
    """
    settings_path, environment = servers.build_nvml_stub(tmp_path, stub_settings)
    initialization_log = tmp_path / "initializations"
    environment["NVML_STANDIN_LOG"] = str(initialization_log)
    service = start_gpu_service({"nvml": FAST_COLLECTION_CONFIG | {"xid_events": False}}, environment)
    values = wait_for_collection(service, backend, "slurm_gpu_sm_activity_ratio", "gpu", "slice", "GPU_I_ID")
    fields = ("GR_ENGINE_ACTIVE", "SM_ACTIVE", "SM_OCCUPANCY", "PIPE_TENSOR_ACTIVE", "DRAM_ACTIVE")
    profiling_values = [values[f"DCGM_FI_PROF_{field}", "1"] for field in fields]
    assert profiling_values == pytest.approx([0.95, 0.4, 0.25, 0.3, 0.15])
    assert values["DCGM_FI_DEV_DEC_UTIL", "1"] == 60
    assert ("DCGM_FI_PROF_SM_ACTIVE", "0") not in values
    assert values["slurm_gpu_utilization_ratio", "2", "2"] == pytest.approx(0.8)
    assert values["slurm_gpu_utilization_ratio", "2", "9"] == pytest.approx(0)

    with settings_path.open("a") as file:  # The burst ends before the next collection.
        file.write("0.samples = 100,100,0,100,100,0,0,0,0,0,0,0\n")

    def get_utilizations():
        return {
            point.value
            for point in backend.get_points_by_name("DCGM_FI_DEV_GPU_UTIL")
            if point.labels["gpu"] == "0"
        }

    def count_collections():
        return len(backend.get_points_by_name("nvml_gpus"))

    service.wait_until(lambda: len(get_utilizations()) > 1 and count_collections() > 5)
    assert service.stop() == 0
    assert get_utilizations() == {0, 20}
    # Startup initializes NVML once, and so may a collection that the shutdown interrupts.
    assert len(initialization_log.read_text().splitlines()) <= count_collections() + 2


PARTITIONED_AMDSMI_STUB = """
def amdsmi_get_processor_handles(): return [0, 1]
def amdsmi_get_gpu_kfd_info(handle): return {"current_partition_id": handle}
def amdsmi_get_gpu_compute_partition(handle): return ["DPX", "N/A"][handle]
def amdsmi_get_energy_count(handle): return {"power": 1000, "counter_resolution": 15.3}
def amdsmi_get_gpu_metrics_info(handle):
    if handle: raise AmdSmiException
    unused = [["N/A"] * 4] * 8
    return {"xcp_stats.gfx_busy_inst": [[0, 0, "N/A"], [90, 100, "N/A"], *unused], "xcp_stats.vcn_busy": unused, "xcp_stats.jpeg_busy": unused}
"""


def test_amdsmi_reads_each_partition_with_the_keys_of_rocm_6_2(start_gpu_service, backend, tmp_path):
    (tmp_path / "amdsmi.py").write_text(AMDSMI_STUB + PARTITIONED_AMDSMI_STUB)
    service = start_gpu_service({"amdsmi": FAST_COLLECTION_CONFIG}, {"PYTHONPATH": str(tmp_path)})
    values = wait_for_collection(service, backend, "slurm_gpu_utilization_ratio", "gpu", "gpu_id")
    assert [values["slurm_gpu_utilization_ratio", gpu] for gpu in "01"] == pytest.approx([0, 0.95])
    assert values["gpu_energy_consumed", "0"] == 15300


def test_nvml_drains_the_sample_buffers_between_collections_despite_a_hung_gpu(monkeypatch, request):
    driver_responds = threading.Event()
    request.addfinalizer(driver_responds.set)
    drained_indices = []

    def drain_buffers(index, sampler, session):
        drained_indices.append(index)
        if index == 0:
            driver_responds.wait()

    monkeypatch.setattr(nvml_receiver.nvml, "count_gpus", lambda: 2)
    monkeypatch.setattr(nvml_receiver.nvml, "drain_buffers", drain_buffers)
    monkeypatch.setattr(nvml_receiver.ScraperReceiver, "run", lambda _: asyncio.Event().wait())
    monkeypatch.setattr(nvml_receiver, "_DRAIN_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(nvml_receiver, "_DRAIN_TIMEOUT_SECONDS", 0.01)
    config = nvml_receiver.NvmlReceiverConfig(xid_events=False)
    receiver = nvml_receiver.NvmlReceiver(config, SimpleNamespace(id="nvml"))

    async def run_receiver():
        await receiver.start()
        task = asyncio.create_task(receiver.run())
        await asyncio.to_thread(wait_until, lambda: drained_indices.count(1) >= 3)
        task.cancel()

    asyncio.run(run_receiver())
    assert drained_indices.count(0) == 1
