"""The scrape of a healthy node, and the overrides that inject each fault that a passive check detects."""

from typing import NamedTuple

from support.otlp import make_gauge

_GPU_VALUES = {
    "GPU_UTIL": 0,
    "FB_USED": 0,
    "GPU_TEMP": 40,
    "XID_ERRORS": 0,
    "ECC_SBE_VOL_TOTAL": 3,
    "ECC_DBE_VOL_TOTAL": 0,
    "ROW_REMAP_FAILURE": 0,
    "ROW_REMAP_PENDING": 0,
    "UNCORRECTABLE_REMAPPED_ROWS": 2,
    "RETIRED_SBE": 0,
    "RETIRED_DBE": 1,
    "CLOCK_THROTTLE_REASONS": 0x5,
    "PCIE_LINK_WIDTH": 16,
    "PCIE_REPLAY_COUNTER": 900,
    "NVLINK_REPLAY_ERROR_COUNT_TOTAL": 7,
    "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL": 7,
    "GPU_RECOVERY_ACTION": 0,
    "gpu_ecc_uncorrect_xgmi_wafl": 0,
}
_PORT_VALUES = {"state_id": 4, "physical_state_id": 5, "rate_bytes_per_second": 5e10, "symbol_error_total": 2}
_DISK_VALUES = {"size_bytes": 100, "avail_bytes": 50, "files": 100, "files_free": 50, "device_error": 0}


class FaultCase(NamedTuple):
    check_name: str
    level: str
    overrides: dict
    """The values that replace those of GPU 1 or of the node. See `build_node_scrape`."""
    expected_message: str
    is_gpu_fault: bool = True
    has_pending_period: bool = False


FAULT_CASES = {
    "lost GPU": FaultCase("gpu_count", "critical", {"lost": 1}, "7 of 8 GPUs report. Missing: 1 (GPU-1). Working: 0 (GPU-0), 2", False),
    "device file": FaultCase("gpu_count", "critical", {"files in /dev": 7}, "7 of 8 GPUs have a device file", False),
    "XID 79": FaultCase("xid", "critical", {"XID_ERRORS": 79}, "XID 79"),
    "XID 31": FaultCase("xid", "warning", {"XID_ERRORS": 31}, "XID 31"),
    "ECC": FaultCase("ecc", "critical", {"ECC_DBE_VOL_TOTAL": 2}, "2 uncorrectable"),
    "correctable ECC": FaultCase("ecc", "warning", {"ECC_SBE_VOL_TOTAL": 6e7}, "60,000,000 correctable"),
    "remap failed": FaultCase("memory_repair", "critical", {"ROW_REMAP_FAILURE": 1}, "could not be remapped"),
    "remap pending": FaultCase("memory_repair", "critical", {"ROW_REMAP_PENDING": 1}, "pending until the GPU is reset"),
    "retired pages": FaultCase("memory_repair", "critical", {"RETIRED_SBE": 62}, "63 pages"),
    "power brake": FaultCase("throttling", "warning", {"CLOCK_THROTTLE_REASONS": 0x84}, "power brake", has_pending_period=True),
    "heat": FaultCase("throttling", "warning", {"CLOCK_THROTTLE_REASONS": 0x20}, "overheating", has_pending_period=True),
    "temperature": FaultCase("temperature", "critical", {"GPU_TEMP": 96}, "96°C"),
    "PCIe width": FaultCase("pcie_width", "warning", {"PCIE_LINK_WIDTH": 4}, "4 lanes, down from 16"),
    "PCIe replays": FaultCase("pcie_replays", "warning", {"PCIE_REPLAY_COUNTER": 932}, "32 PCIe replays"),
    "NVLink replay": FaultCase("gpu_link", "critical", {"NVLINK_REPLAY_ERROR_COUNT_TOTAL": 8}, "1 new NVLink replay"),
    "NVLink CRC": FaultCase("gpu_link", "warning", {"NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL": 9}, "2 new NVLink CRC"),
    "XGMI": FaultCase("gpu_link", "critical", {"gpu_ecc_uncorrect_xgmi_wafl": 1}, "XGMI"),
    "recovery": FaultCase("driver_verdict", "critical", {"GPU_RECOVERY_ACTION": 1}, "requests a reset"),
    "port down": FaultCase("infiniband", "critical", {"state_id": 1}, "mlx5_0:1 is down", False),
    "port slow": FaultCase("infiniband", "warning", {"rate_bytes_per_second": 2.5e10}, "200 of 400 Gb/s", False),
    "port errors": FaultCase("infiniband", "warning", {"symbol_error_total": 9}, "symbol_error increased by 7", False),
    "disk": FaultCase("disk", "critical", {"avail_bytes": 1}, "99% of its space", False),
    "inodes": FaultCase("disk", "warning", {"files_free": 8}, "92% of its inodes", False),
    "mount": FaultCase("mounts", "critical", {"device_error": 1}, "/scratch is not mounted", False),
}  # fmt: skip


def build_node_scrape(time_seconds, overrides=None, host="n1", driver="580.1"):
    """Return the metrics of a node with 8 GPUs, two InfiniBand ports and two file systems.

    Besides value names, `overrides` accepts "lost", the index of a GPU to omit, and "files in /dev", the
    number of GPU device files.
    """
    overrides = overrides or {}
    metrics = []

    def add_gauge(name, value, **labels):
        metrics.append(make_gauge(time_seconds, value, name, Hostname=host, **labels))

    for gpu in range(8):
        if gpu == overrides.get("lost"):
            continue
        labels = {"gpu": gpu, "UUID": f"GPU-{gpu}", "modelName": "H100", "DCGM_FI_DRIVER_VERSION": driver}
        for name, value in _GPU_VALUES.items():
            # With the prefix `dcgm_`, the AMD metric is recognized with the same labels as the others.
            metric_name = f"dcgm_{name}" if name.islower() else f"DCGM_FI_DEV_{name}"
            add_gauge(metric_name, overrides.get(name, value) if gpu == 1 else value, **labels)
    for name, value in _PORT_VALUES.items():
        add_gauge(f"node_infiniband_{name}", overrides.get(name, value), device="mlx5_0", port=1)
    for name, value in _DISK_VALUES.items():
        add_gauge(f"node_filesystem_{name}", overrides.get(name, value), mountpoint="/scratch", fstype="xfs")
    add_gauge("node_infiniband_state_id", 1, device="mlx5_1", port=1)
    add_gauge("node_filesystem_device_error", 0, mountpoint="/")
    add_gauge("node_gpu_device_files", overrides.get("files in /dev", 8), kind="nvidia")
    return metrics
