"""Read NVIDIA GPUs through NVML, with dcgm-exporter's names and units. Every call can block."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

from otelproc.hardware.nvml_activity import WHOLE_GPU, ActivitySampler
from otelproc.hardware.nvml_session import GpuLibraryError, SharedNvmlSession, list_mig_devices, open_session
from otelproc.otlp.metrics_builder import ScrapedSample

_MIB = 1 << 20
_MEMORY_TEMPERATURE_FIELD = 82
_RECOVERY_ACTION_FIELD = 230
_NVLINK_ERROR_NAMES = ("REPLAY", "RECOVERY", "CRC_FLIT", "CRC_DATA")
"""In the order of NVML's `nvmlNvLinkErrorCounter_t`."""
_COUNTER_SUFFIXES = ("_CONSUMPTION", "_VOL_TOTAL", "_COUNT_TOTAL", "_ROWS", "_COUNTER")

type _FieldReaders = dict[str, Callable[[], float]]


def _build_memory_readers(library: Any, handle: Any) -> _FieldReaders:
    @cache
    def read_memory_info() -> Any:
        # Version 1 of this call counts reserved memory as used.
        return library.nvmlDeviceGetMemoryInfo(handle, version=library.nvmlMemory_v2)

    def read_memory_mib(attribute: str) -> float:
        memory_bytes: int = getattr(read_memory_info(), attribute)
        return memory_bytes / _MIB

    return {
        f"FB_{attribute.upper()}": partial(read_memory_mib, attribute)
        for attribute in ("used", "free", "reserved", "total")
    }


def _build_device_readers(library: Any, handle: Any) -> _FieldReaders:
    @cache  # Some calls return several fields. The cache lasts for one read of the GPU.
    def query_gpu(function_suffix: str, *arguments: object) -> Any:
        return getattr(library, f"nvmlDeviceGet{function_suffix}")(handle, *arguments)

    def read_field_value(field_id: int) -> float:
        (field_value,) = library.nvmlDeviceGetFieldValues(handle, [field_id])
        if field_value.nvmlReturn:
            raise library.NVMLError(field_value.nvmlReturn)
        return float(field_value.value.uiVal)

    def sum_nvlink_errors(counter_type: int) -> float:
        # An error on link 0 means that the field is unsupported. A later error marks the last link.
        error_count = library.nvmlDeviceGetNvLinkErrorCounter(handle, 0, counter_type)
        with suppress(library.NVMLError):
            for link in range(1, library.NVML_NVLINK_MAX_LINKS):
                error_count += library.nvmlDeviceGetNvLinkErrorCounter(handle, link, counter_type)
        return float(error_count)

    return {
        "GPU_UTIL": lambda: query_gpu("UtilizationRates").gpu,
        "MEM_COPY_UTIL": lambda: query_gpu("UtilizationRates").memory,
        "ENC_UTIL": lambda: query_gpu("EncoderUtilization")[0],
        "DEC_UTIL": lambda: query_gpu("DecoderUtilization")[0],
        "POWER_USAGE": lambda: query_gpu("PowerUsage") / 1000,
        "TOTAL_ENERGY_CONSUMPTION": lambda: query_gpu("TotalEnergyConsumption"),
        "GPU_TEMP": lambda: query_gpu("Temperature", library.NVML_TEMPERATURE_GPU),
        "MEMORY_TEMP": lambda: read_field_value(_MEMORY_TEMPERATURE_FIELD),
        "GPU_RECOVERY_ACTION": lambda: read_field_value(_RECOVERY_ACTION_FIELD),
        "SM_CLOCK": lambda: query_gpu("ClockInfo", library.NVML_CLOCK_SM),
        "MEM_CLOCK": lambda: query_gpu("ClockInfo", library.NVML_CLOCK_MEM),
        "CLOCK_THROTTLE_REASONS": lambda: query_gpu("CurrentClocksThrottleReasons"),
        "ECC_SBE_VOL_TOTAL": lambda: query_gpu("TotalEccErrors", 0, 0),
        "ECC_DBE_VOL_TOTAL": lambda: query_gpu("TotalEccErrors", 1, 0),
        "CORRECTABLE_REMAPPED_ROWS": lambda: query_gpu("RemappedRows")[0],
        "UNCORRECTABLE_REMAPPED_ROWS": lambda: query_gpu("RemappedRows")[1],
        "ROW_REMAP_PENDING": lambda: query_gpu("RemappedRows")[2],
        "ROW_REMAP_FAILURE": lambda: query_gpu("RemappedRows")[3],
        "RETIRED_SBE": lambda: len(query_gpu("RetiredPages", 0)),
        "RETIRED_DBE": lambda: len(query_gpu("RetiredPages", 1)),
        "RETIRED_PENDING": lambda: query_gpu("RetiredPagesPendingStatus"),
        "PCIE_LINK_WIDTH": lambda: query_gpu("CurrPcieLinkWidth"),
        "PCIE_MAX_LINK_WIDTH": lambda: query_gpu("MaxPcieLinkWidth"),
        "PCIE_LINK_GEN": lambda: query_gpu("CurrPcieLinkGeneration"),
        "PCIE_REPLAY_COUNTER": lambda: query_gpu("PcieReplayCounter"),
        **{
            f"NVLINK_{name}_ERROR_COUNT_TOTAL": partial(sum_nvlink_errors, counter_type)
            for counter_type, name in enumerate(_NVLINK_ERROR_NAMES)
        },
    }


def _read_fields(library: Any, readers: _FieldReaders, labels: dict[str, str]) -> Iterator[ScrapedSample]:
    """Yield a sample for each field that can be read. Raise only if the GPU is lost or needs a reset."""
    for name, read_field in readers.items():
        try:
            yield ScrapedSample(f"DCGM_FI_DEV_{name}", labels, read_field(), name.endswith(_COUNTER_SUFFIXES))
        except library.NVMLError as error:
            if error.value in (library.NVML_ERROR_GPU_IS_LOST, library.NVML_ERROR_RESET_REQUIRED):
                raise


def count_gpus(session: SharedNvmlSession | None = None) -> int:
    with open_session(session) as library:
        return int(library.nvmlDeviceGetCount())


def _build_activity_samples(means: dict[str, float], labels: dict[str, str]) -> list[ScrapedSample]:
    return [ScrapedSample(f"DCGM_FI_{field}", labels, mean) for field, mean in means.items()]


def drain_buffers(index: int, sampler: ActivitySampler, session: SharedNvmlSession) -> None:
    with suppress(GpuLibraryError), open_session(session) as library:
        sampler.drain_buffers(library, library.nvmlDeviceGetHandleByIndex(index))


def read_gpu(
    index: int, host: str, sampler: ActivitySampler, session: SharedNvmlSession | None = None
) -> list[ScrapedSample]:
    """Return the samples of GPU `index` and its MIG devices. Unsupported fields are omitted."""
    with open_session(session) as library:
        handle = library.nvmlDeviceGetHandleByIndex(index)
        labels = {
            "gpu": str(index),
            "UUID": library.nvmlDeviceGetUUID(handle),
            "pci_bus_id": library.nvmlDeviceGetPciInfo(handle).busId,
            "modelName": library.nvmlDeviceGetName(handle),
            "Hostname": host,
            "DCGM_FI_DRIVER_VERSION": library.nvmlSystemGetDriverVersion(),
        }
        mig_handles = {
            library.nvmlDeviceGetGpuInstanceId(mig_handle): mig_handle
            for mig_handle in list_mig_devices(library, handle)
        }
        gpm_means = sampler.collect_gpm_means(library, handle, list(mig_handles) or [WHOLE_GPU])
        gpu_means: dict[str, float] = {}
        if not mig_handles:
            gpu_means = sampler.collect_buffer_means(library, handle) | gpm_means.get(WHOLE_GPU, {})
        # A mean over the collection interval replaces the instantaneous value of the same field.
        readers = {
            name: read_field
            for name, read_field in _build_device_readers(library, handle).items()
            if f"DEV_{name}" not in gpu_means
        }
        samples = [*_read_fields(library, readers, labels), *_build_activity_samples(gpu_means, labels)]
        if not mig_handles:
            samples += _read_fields(library, _build_memory_readers(library, handle), labels)
        for instance_id, mig_handle in mig_handles.items():
            profile = re.search(r"\d+g\.\d+gb\S*", library.nvmlDeviceGetName(mig_handle))
            instance_labels = labels | {
                "GPU_I_ID": str(instance_id),
                "GPU_I_PROFILE": profile[0] if profile else "",
            }
            samples += _read_fields(library, _build_memory_readers(library, mig_handle), instance_labels)
            samples += _build_activity_samples(gpm_means.get(instance_id, {}), instance_labels)
        return samples
