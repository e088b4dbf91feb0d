"""The metrics that each check reads. A metric name also matches with any prefix that ends in `_`."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

type InputValues = Mapping[tuple[str, ...], float]
"""The values of one check's inputs. A key is an `input_name` followed by the values of its `label_names`."""

DRIVER_VERSION_LABELS = ("DCGM_FI_DRIVER_VERSION", "DCGM_FI_SYSTEM_DRIVER_VERSION", "driver_version")


class CheckInput(NamedTuple):
    check_name: str
    input_name: str
    label_names: tuple[str, ...] = ()
    """The labels that distinguish the series of this input."""


def _build_dcgm_names(*fields: str) -> list[str]:
    return [f"DCGM_FI_DEV_{field}" for field in fields]


def _build_nvlink_names(error_type: str) -> list[str]:
    return _build_dcgm_names(f"NVLINK_{error_type}_ERROR_COUNT_TOTAL", f"NVLINK_{error_type}_ERROR_TOTAL")


_PORT_LABELS = ("device", "port")
_MOUNT_LABELS = ("mountpoint", "fstype")
_PCI_LABELS = ("segment", "bus", "device", "function")

_GPU_INPUT_METRICS = {
    CheckInput("xid", "code"): [*_build_dcgm_names("XID_ERRORS", "XID_ERROR"), "dcgm_xid_errors"],
    CheckInput("xid", "total", ("xid",)): [
        "DCGM_EXP_XID_ERRORS_TOTAL",
        "nvidia_smi_xid_errors_total",
        "nvml_xid_errors_total",
    ],
    CheckInput("xid", "window", ("xid",)): ["DCGM_EXP_XID_ERRORS_COUNT"],
    CheckInput("ecc", "corrected"): [
        *_build_dcgm_names("ECC_SBE_VOL_TOTAL"),
        "nvidia_smi_ecc_errors_corrected_volatile_total",
        "gpu_ecc_correct_total",
        "ecc_correct",
    ],
    CheckInput("ecc", "uncorrected"): [
        *_build_dcgm_names("ECC_DBE_VOL_TOTAL"),
        "nvidia_smi_ecc_errors_uncorrected_volatile_total",
        "gpu_ecc_uncorrect_total",
        "ecc_uncorrect",
    ],
    CheckInput("ecc", "accumulated"): ["ecc_uncorrect_total"],
    CheckInput("ecc", "by type", ("gpu.error.type", "error.type")): ["gpu.dcgm.ecc_errors", "hw.errors"],
    CheckInput("memory_repair", "remap failed"): [
        *_build_dcgm_names("ROW_REMAP_FAILURE", "ROW_REMAP_FAILED"),
        "nvidia_smi_remapped_rows_failure",
    ],
    CheckInput("memory_repair", "remap pending"): [
        *_build_dcgm_names("ROW_REMAP_PENDING"),
        "nvidia_smi_remapped_rows_pending",
    ],
    CheckInput("memory_repair", "retirement pending"): _build_dcgm_names(
        "RETIRED_PENDING", "PAGE_RETIRED_PENDING"
    ),
    CheckInput("memory_repair", "rows"): [
        *_build_dcgm_names("UNCORRECTABLE_REMAPPED_ROWS", "ROW_REMAP_UNCORRECTABLE_TOTAL"),
        "nvidia_smi_remapped_rows_uncorrectable",
    ],
    CheckInput("memory_repair", "single-bit pages"): _build_dcgm_names(
        "RETIRED_SBE", "PAGE_RETIRED_SBE_TOTAL"
    ),
    CheckInput("memory_repair", "double-bit pages"): _build_dcgm_names(
        "RETIRED_DBE", "PAGE_RETIRED_DBE_TOTAL"
    ),
    CheckInput("memory_repair", "bad pages"): ["gpu_bad_pages"],
    CheckInput("throttling", "mask"): [
        *_build_dcgm_names("CLOCK_THROTTLE_REASONS", "CLOCKS_EVENT_REASONS"),
        "nvidia_smi_clocks_event_reasons_active",
        "nvidia_smi_clocks_throttle_reasons_active",
    ],
    CheckInput("throttling", "percent"): [
        f"gpu_violation_{cause}_residency_percentage"
        for cause in ("processor_hot", "socket_thermal", "vr_thermal", "hbm_thermal")
    ],
    CheckInput("pcie_width", "lanes"): [
        *_build_dcgm_names("PCIE_LINK_WIDTH"),
        "nvidia_smi_pcie_link_width_current",
        "pcie_width",
    ],
    CheckInput("pcie_replays", "replays"): [
        *_build_dcgm_names("PCIE_REPLAY_COUNTER", "PCIE_REPLAY_TOTAL"),
        "pcie_replay_count",
    ],
    CheckInput("pcie_replays", "generation"): [
        *_build_dcgm_names("PCIE_LINK_GEN"),
        "nvidia_smi_pcie_link_gen_current",
    ],
    CheckInput("gpu_link", "replay", ("nvlink",)): _build_nvlink_names("REPLAY"),
    CheckInput("gpu_link", "recovery", ("nvlink",)): _build_nvlink_names("RECOVERY"),
    CheckInput("gpu_link", "CRC flit", ("nvlink",)): _build_nvlink_names("CRC_FLIT"),
    CheckInput("gpu_link", "CRC data", ("nvlink",)): _build_nvlink_names("CRC_DATA"),
    CheckInput("gpu_link", "XGMI"): ["gpu_ecc_uncorrect_xgmi_wafl"],
    CheckInput("driver_verdict", "action"): [
        *_build_dcgm_names("GPU_RECOVERY_ACTION", "GET_GPU_RECOVERY_ACTION"),
        "nvidia_smi_gpu_recovery_action",
    ],
    CheckInput("driver_verdict", "healthy"): ["gpu_health"],
}
_NODE_INPUT_METRICS = {
    CheckInput("gpu_count", "device files", ("kind",)): ["node_gpu_device_files"],
    CheckInput("gpu_count", "NVML"): ["nvml_gpus"],
    CheckInput("pcie_width", "lanes", _PCI_LABELS): ["node_pcidevice_current_link_width"],
    CheckInput("infiniband", "state", _PORT_LABELS): ["node_infiniband_state_id"],
    CheckInput("infiniband", "physical", _PORT_LABELS): ["node_infiniband_physical_state_id"],
    CheckInput("infiniband", "rate", _PORT_LABELS): ["node_infiniband_rate_bytes_per_second"],
    **{
        CheckInput("infiniband", name, _PORT_LABELS): [f"node_infiniband_{name}_total"]
        for name in ("symbol_error", "link_downed", "link_error_recovery", "port_errors_received")
    },
    **{
        CheckInput("disk", name, _MOUNT_LABELS): [f"node_filesystem_{name}"]
        for name in ("avail_bytes", "size_bytes", "files_free", "files", "readonly")
    },
    CheckInput("mounts", "error", ("mountpoint",)): ["node_filesystem_device_error"],
}


@lru_cache(maxsize=8192)
def find_check_input(metric_name: str, is_gpu_metric: bool) -> CheckInput | None:
    """Return the first input that `metric_name` matches, or None if no check reads the metric."""
    input_metrics = _GPU_INPUT_METRICS if is_gpu_metric else _NODE_INPUT_METRICS
    for check_input, names in input_metrics.items():
        if any(f"_{metric_name}".endswith(f"_{name}") for name in names):
            return check_input
    return None
