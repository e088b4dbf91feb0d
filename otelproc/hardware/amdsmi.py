"""Read AMD GPUs through amdsmi, with device-metrics-exporter's names and units. Every call can block."""

import contextlib
import importlib
import io
from collections.abc import Callable, Sequence
from typing import Any

from otelproc.hardware.nvml_session import GpuLibraryError, LibraryNotInstalledError
from otelproc.otlp.metrics_builder import ScrapedSample

_NOT_AVAILABLE_VALUES = (0xFFFF, 0xFFFF_FFFF, 0xFFFF_FFFF_FFFF_FFFF)
_PARTITION_FIELDS = {
    "xcp_stats.gfx_busy_inst": ("gpu_gfx_busy_instantaneous", "xcc_index"),
    "xcp_stats.vcn_busy": ("gpu_vcn_busy_instantaneous", "vcn_index"),
    "xcp_stats.jpeg_busy": ("gpu_jpeg_busy_instantaneous", "jpeg_index"),
}


def load_library() -> Any:
    try:
        # If ROCm is missing, the import prints two lines and raises KeyError.
        with contextlib.redirect_stdout(io.StringIO()):
            library = importlib.import_module("amdsmi")
        library.amdsmi_init()
    except Exception as error:
        advice = "install ROCm's amd-smi-lib package, then `pip install /opt/rocm/share/amd_smi`"
        raise LibraryNotInstalledError(
            f"amdsmi is not installed, or cannot be loaded ({type(error).__name__}: {error}); {advice}"
        ) from None
    return library


def list_gpu_handles(library: Any) -> list[Any]:
    try:
        return list(library.amdsmi_get_processor_handles())
    except library.AmdSmiException as error:
        raise GpuLibraryError(f"amdsmi: {error}") from None


def _read_partition_activity(
    library: Any, first_handle: Any, partition_id: int, labels: dict[str, str]
) -> list[ScrapedSample]:
    """Only `first_handle`, the GPU's first partition, has the metrics table. It has a row per partition."""
    metrics_table = library.amdsmi_get_gpu_metrics_info(first_handle)
    return [
        ScrapedSample(metric_name, labels | {engine_label: str(engine_index)}, percent)
        for key, (metric_name, engine_label) in _PARTITION_FIELDS.items()
        for engine_index, percent in enumerate(metrics_table[key][partition_id])
        if isinstance(percent, int)
    ]


def _read_optional_field(library: Any, read_field: Callable[[], Any]) -> Any:
    """Return the result of `read_field`, or None if the GPU or this ROCm version lacks the field."""
    try:
        value = read_field()
    except library.AmdSmiException, AttributeError, LookupError, TypeError:
        return None  # The function or key is newer than this library, or an operand is "N/A".
    return None if value == "N/A" or value in _NOT_AVAILABLE_VALUES else value


def read_gpu(library: Any, handles: Sequence[Any], index: int, host: str) -> list[ScrapedSample]:
    """Return the samples of the GPU or partition `handles[index]`. Unsupported fields are omitted."""

    def query_gpu(function_suffix: str, *arguments: object) -> Any:
        return getattr(library, f"amdsmi_get_{function_suffix}")(handles[index], *arguments)

    def read_temperature(sensor_name: str) -> Any:
        sensor = getattr(library.AmdSmiTemperatureType, sensor_name)
        return query_gpu("temp_metric", sensor, library.AmdSmiTemperatureMetric.CURRENT)

    def read_energy() -> float:
        energy_count = query_gpu("energy_count")
        # ROCm 6.2 names the accumulator "power".
        accumulator = energy_count.get("energy_accumulator", energy_count.get("power"))
        return float(accumulator * energy_count["counter_resolution"])

    label_readers: dict[str, Callable[[], Any]] = {
        "gpu_uuid": lambda: query_gpu("gpu_device_uuid"),
        "pci_bus_id": lambda: query_gpu("gpu_device_bdf"),
        "card_model": lambda: query_gpu("gpu_asic_info")["market_name"],
        "serial_number": lambda: query_gpu("gpu_asic_info")["asic_serial"],
        "gpu_partition_id": lambda: query_gpu("gpu_kfd_info")["current_partition_id"],
        "gpu_compute_partition_type": lambda: str(query_gpu("gpu_compute_partition")).lower(),
    }
    metric_readers: dict[str, Callable[[], Any]] = {
        "gpu_gfx_activity": lambda: query_gpu("gpu_activity")["gfx_activity"],
        "gpu_umc_activity": lambda: query_gpu("gpu_activity")["umc_activity"],
        "gpu_used_vram": lambda: query_gpu("gpu_vram_usage")["vram_used"],
        "gpu_total_vram": lambda: query_gpu("gpu_vram_usage")["vram_total"],
        "gpu_package_power": lambda: query_gpu("power_info")["current_socket_power"],
        "gpu_average_package_power": lambda: query_gpu("power_info")["average_socket_power"],
        "gpu_energy_consumed": read_energy,
        "gpu_junction_temperature": lambda: read_temperature("HOTSPOT"),
        "gpu_edge_temperature": lambda: read_temperature("EDGE"),
        "gpu_clock": lambda: query_gpu("clock_info", library.AmdSmiClkType.GFX)["clk"],
        "gpu_ecc_correct_total": lambda: query_gpu("gpu_total_ecc_count")["correctable_count"],
        "gpu_ecc_uncorrect_total": lambda: query_gpu("gpu_total_ecc_count")["uncorrectable_count"],
        "gpu_bad_pages": lambda: len(query_gpu("gpu_bad_page_info")),
        "pcie_width": lambda: query_gpu("pcie_info")["pcie_metric"]["pcie_width"],
        "pcie_max_width": lambda: query_gpu("pcie_info")["pcie_static"]["max_pcie_width"],
        "pcie_replay_count": lambda: query_gpu("pcie_info")["pcie_metric"]["pcie_replay_count"],
    }
    labels = {"gpu_id": str(index), "hostname": host}
    for label_name, read_label in label_readers.items():
        value = _read_optional_field(library, read_label)
        if value is not None:
            labels[label_name] = str(value)
    samples = []
    for metric_name, read_metric in metric_readers.items():
        value = _read_optional_field(library, read_metric)
        if isinstance(value, int | float):
            sample_labels = labels | {"clock_type": "system"} if metric_name == "gpu_clock" else labels
            samples.append(ScrapedSample(metric_name, sample_labels, value))
    partition_id = int(labels.get("gpu_partition_id", 0))
    is_partitioned = partition_id or labels.get("gpu_compute_partition_type", "spx") != "spx"
    if is_partitioned and partition_id <= index:
        partition_samples = _read_optional_field(
            library,
            lambda: _read_partition_activity(library, handles[index - partition_id], partition_id, labels),
        )
        samples += partition_samples or ()
    if not samples:
        raise GpuLibraryError(f"amdsmi returned no metrics for GPU {index}")
    return samples
