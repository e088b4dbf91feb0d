"""Mappings from exporter metrics to quantities and units. For each quantity, the preferred one is first."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from pydantic import Field

from otelproc.settings.model import MIB, ConfigModel


class Quantity(StrEnum):
    UTILIZATION = "utilization"
    ENGINE_ACTIVITY = "engine_activity"
    """Substitutes for utilization on MIG slices, and shows whether the profiling counters work."""
    SM_ACTIVITY = "sm_activity"
    TENSOR_ACTIVITY = "tensor_activity"
    MEDIA_ACTIVITY = "media_activity"
    """The highest utilization among the video encoders and decoders."""
    MEMORY_USED = "memory_used"
    MEMORY_LIMIT = "memory_limit"
    MEMORY_FREE = "memory_free"
    MEMORY_RESERVED = "memory_reserved"
    POWER = "power"
    ENERGY = "energy"
    TEMPERATURE = "temperature"
    CLOCK = "clock"


type Readings = dict[Quantity, float]
"""The readings of one GPU or slice, in SI units."""

STUCK_COUNTER_SECONDS = 120
"""An energy counter that is constant for this long is stuck, and not awaiting the exporter's refresh."""
_MIN_POSITIVE_VALUE = 1e-9
_RATIO_RANGE = (0, 1.000001)
_MAX_MEMORY_BYTES = 2.0**42
VALID_RANGES: Mapping[Quantity, tuple[float, float]] = {
    Quantity.UTILIZATION: _RATIO_RANGE,
    Quantity.ENGINE_ACTIVITY: _RATIO_RANGE,
    Quantity.SM_ACTIVITY: _RATIO_RANGE,
    Quantity.TENSOR_ACTIVITY: _RATIO_RANGE,
    Quantity.MEDIA_ACTIVITY: _RATIO_RANGE,
    Quantity.MEMORY_USED: (0, _MAX_MEMORY_BYTES),
    Quantity.MEMORY_LIMIT: (1, _MAX_MEMORY_BYTES),
    Quantity.MEMORY_FREE: (0, _MAX_MEMORY_BYTES),
    Quantity.MEMORY_RESERVED: (0, _MAX_MEMORY_BYTES),
    # Exporters report 0 for the next three quantities if the GPU has no such sensor.
    Quantity.POWER: (_MIN_POSITIVE_VALUE, 5000),
    Quantity.ENERGY: (_MIN_POSITIVE_VALUE, 1e13),
    Quantity.TEMPERATURE: (_MIN_POSITIVE_VALUE, 150),
    Quantity.CLOCK: (0, 1e10),
}
"""The inclusive minimum and maximum of each quantity, in SI units; temperatures are in degrees Celsius."""
DCGM_BLANK_VALUES = frozenset(
    float(base + offset) for base in (2147483632, 140737488355328, 9223372036854775792) for offset in range(4)
)
"""The sentinel values by which DCGM reports that a field has no value."""
AMBIGUOUS_SCALE_METRICS = tuple(f"DCGM_FI_DEV_{engine}_UTIL_RATIO" for engine in ("GPU", "ENC", "DEC"))
"""These metrics range from 0 to 100 in DCGM 4.6, but from 0 to 1 since dcgm-exporter 4.9."""
CARD_ONLY_METRICS = ("gpu_gfx_activity",)
"""On a partitioned card, partition 0 reports the value of the whole card in these metrics."""
AVERAGED_METRICS = ("gpu_gfx_busy_instantaneous",)
"""These metrics have one series for each engine, and the reading is their mean."""


class MetricMapping(ConfigModel):
    quantity: Quantity
    """The quantity that the metric measures, such as utilization, sm_activity, tensor_activity,
    memory_used, memory_limit, power or energy."""
    scale: float = Field(1, gt=0)
    """The factor that converts the metric's value to a ratio from 0 to 1, or to bytes, watts, joules,
    degrees Celsius or hertz."""
    where: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Use only points whose labels each have one of the listed values; "" matches an absent label."""

    def matches_labels(self, labels: Mapping[str, str]) -> bool:
        return all(labels.get(name, "") in values for name, values in self.where.items())


class _MappingRow(NamedTuple):
    quantity: str
    metric_names: str
    """A space-separated list."""
    scale: float = 1
    where: Mapping[str, tuple[str, ...]] = {}


def _expand_dcgm_names(field_names: str) -> str:
    """Add the DCGM prefix to each of the space-separated `field_names`."""
    return " ".join(
        f"DCGM_FI_{name}" if name.startswith("PROF_") else f"DCGM_FI_DEV_{name}"
        for name in field_names.split()
    )


_PERCENT = 0.01
_MHZ = 1e6
_COLLECTOR_MEMORY_SCALE = MIB / 1e6  # The Collector's DCGM receiver multiplies MiB by a million.
_MEDIA_ENGINES = ("encoder", "decoder", "jpeg", "ofa")
_XPUM_CARD_LABELS = {"sub_dev": ("",)}
_HW_CARD_LABELS = {"com.intel.subdevice_id": ("",)}
_MEMORY_STATES = (("memory_used", "used"), ("memory_free", "free"), ("memory_reserved", "reserved"))
_ROWS_BY_PROFILE: dict[str, list[_MappingRow]] = {
    "dcgm-exporter": [
        _MappingRow("utilization", _expand_dcgm_names("GPU_UTIL") + " dcgm_gpu_utilization", _PERCENT),
        _MappingRow("utilization", AMBIGUOUS_SCALE_METRICS[0]),
        _MappingRow(
            "media_activity",
            _expand_dcgm_names("ENC_UTIL DEC_UTIL") + " dcgm_enc_utilization dcgm_dec_utilization",
            _PERCENT,
        ),
        _MappingRow("media_activity", " ".join(AMBIGUOUS_SCALE_METRICS[1:])),
        _MappingRow("engine_activity", _expand_dcgm_names("PROF_GR_ENGINE_ACTIVE PROF_GR_ENGINE_UTIL_RATIO")),
        _MappingRow("sm_activity", _expand_dcgm_names("PROF_SM_ACTIVE PROF_SM_UTIL_RATIO")),
        _MappingRow("tensor_activity", _expand_dcgm_names("PROF_PIPE_TENSOR_ACTIVE PROF_TENSOR_UTIL_RATIO")),
        *(
            _MappingRow(quantity, _expand_dcgm_names(f"FB_{state.upper()}") + f" dcgm_fb_{state}", MIB)
            for quantity, state in _MEMORY_STATES
        ),
        *(
            _MappingRow(quantity, _expand_dcgm_names(f"FB_{state.upper()}_BYTES"))
            for quantity, state in _MEMORY_STATES
        ),
        _MappingRow("memory_limit", _expand_dcgm_names("FB_TOTAL"), MIB),
        _MappingRow("memory_limit", _expand_dcgm_names("FB_CAPACITY_BYTES")),
        _MappingRow("power", _expand_dcgm_names("POWER_USAGE BOARD_POWER_WATTS") + " dcgm_power_usage"),
        _MappingRow(
            "energy", _expand_dcgm_names("TOTAL_ENERGY_CONSUMPTION") + " dcgm_total_energy_consumption", 1e-3
        ),
        _MappingRow("energy", _expand_dcgm_names("GPU_ENERGY_JOULES_TOTAL")),
        _MappingRow("temperature", _expand_dcgm_names("GPU_TEMP GPU_TEMP_CELSIUS") + " dcgm_gpu_temp"),
        _MappingRow("clock", _expand_dcgm_names("SM_CLOCK") + " dcgm_sm_clock", _MHZ),
        _MappingRow("clock", _expand_dcgm_names("SM_CLOCK_HERTZ")),
    ],
    "collector-dcgm": [
        _MappingRow("utilization", "gpu.dcgm.utilization"),
        _MappingRow(
            "media_activity", "gpu.dcgm.codec.encoder.utilization gpu.dcgm.codec.decoder.utilization"
        ),
        _MappingRow("sm_activity", "gpu.dcgm.sm.utilization"),
        _MappingRow("tensor_activity", "gpu.dcgm.pipe.utilization", 1, {"gpu.pipe": ("tensor",)}),
        *(
            _MappingRow(
                quantity,
                "gpu.dcgm.memory.bytes_used",
                _COLLECTOR_MEMORY_SCALE,
                {"gpu.memory.state": (state,)},
            )
            for quantity, state in _MEMORY_STATES
        ),
        _MappingRow("energy", "gpu.dcgm.energy_consumption"),
        _MappingRow("temperature", "gpu.dcgm.temperature"),
        _MappingRow("clock", "gpu.dcgm.clock.frequency"),
    ],
    "collector-nvml": [
        _MappingRow("utilization", "nvml.gpu.utilization"),
        *(
            _MappingRow(quantity, "nvml.gpu.memory.bytes_used", 1, {"memory_state": (state,)})
            for quantity, state in _MEMORY_STATES
        ),
    ],
    "nvidia_gpu_exporter": [
        _MappingRow("utilization", "nvidia_smi_utilization_gpu_ratio nvidia_smi_mig_graphics_activity_ratio"),
        _MappingRow(
            "media_activity", " ".join(f"nvidia_smi_utilization_{engine}_ratio" for engine in _MEDIA_ENGINES)
        ),
        _MappingRow("sm_activity", "nvidia_smi_mig_sm_activity_ratio"),
        _MappingRow("tensor_activity", "nvidia_smi_mig_tensor_activity_ratio"),
        _MappingRow("memory_used", "nvidia_smi_memory_used_bytes nvidia_smi_mig_memory_used_bytes"),
        _MappingRow("memory_limit", "nvidia_smi_memory_total_bytes nvidia_smi_mig_memory_total_bytes"),
        _MappingRow("power", "nvidia_smi_power_draw_watts"),
        _MappingRow("energy", "nvidia_smi_energy_joules_total"),
        _MappingRow("temperature", "nvidia_smi_temperature_gpu"),
        _MappingRow("clock", "nvidia_smi_clocks_current_sm_clock_hz"),
    ],
    "telegraf": [
        _MappingRow("utilization", "nvidia_smi_utilization_gpu", _PERCENT),
        _MappingRow(
            "media_activity",
            " ".join(f"nvidia_smi_utilization_{engine}" for engine in _MEDIA_ENGINES),
            _PERCENT,
        ),
        _MappingRow("memory_used", "nvidia_smi_memory_used nvidia_smi_mig_memory_fb_used", MIB),
        _MappingRow("memory_limit", "nvidia_smi_memory_total nvidia_smi_mig_memory_fb_total", MIB),
        _MappingRow("power", "nvidia_smi_power_draw"),
        _MappingRow("temperature", "nvidia_smi_temperature_gpu"),
        _MappingRow("clock", "nvidia_smi_clocks_current_sm", _MHZ),
    ],
    "jobstats": [
        _MappingRow("utilization", "nvidia_gpu_duty_cycle", _PERCENT),
        # Despite their names, the exporter divides these by 100.
        _MappingRow("engine_activity", "nvidia_gpu_graphics_util_percent"),
        _MappingRow("sm_activity", "nvidia_gpu_sm_util_percent"),
        _MappingRow("tensor_activity", "nvidia_gpu_any_tensor_util_percent"),
        _MappingRow("memory_used", "nvidia_gpu_memory_used_bytes"),
        _MappingRow("memory_limit", "nvidia_gpu_memory_total_bytes"),
        _MappingRow("power", "nvidia_gpu_power_usage_milliwatts", 1e-3),
        _MappingRow("temperature", "nvidia_gpu_temperature_celsius"),
    ],
    "rdc": [
        _MappingRow("utilization", "gpu_util", _PERCENT),
        _MappingRow("sm_activity", "valubusy", _PERCENT),
        _MappingRow("media_activity", "gpu_mm_enc_util gpu_mm_dec_util", _PERCENT),
        _MappingRow("tensor_activity", "tensor_percent", _PERCENT),
        _MappingRow("memory_used", "gpu_memory_usage", 1e6),
        _MappingRow("memory_limit", "gpu_memory_total", 1e6),
        _MappingRow("power", "power_usage"),
        _MappingRow("temperature", "gpu_temp"),
        _MappingRow("clock", "gpu_clock", _MHZ),
    ],
    "device-metrics-exporter": [
        _MappingRow("utilization", "gpu_gfx_activity gpu_usage gpu_gfx_busy_instantaneous", _PERCENT),
        _MappingRow("media_activity", "gpu_mma_activity gpu_vcn_activity gpu_jpeg_activity", _PERCENT),
        _MappingRow("media_activity", "gpu_vcn_busy_instantaneous gpu_jpeg_busy_instantaneous", _PERCENT),
        _MappingRow("sm_activity", "gpu_prof_sm_active", _PERCENT),
        _MappingRow("tensor_activity", "gpu_prof_tensor_active_percent", _PERCENT),
        _MappingRow("memory_used", "gpu_used_vram", MIB),
        _MappingRow("memory_limit", "gpu_total_vram", MIB),
        _MappingRow("memory_limit", "gpu_total_memory", 1e6),
        _MappingRow("power", "gpu_power_usage gpu_package_power gpu_average_package_power"),
        _MappingRow("energy", "gpu_energy_consumed", 1e-6),
        _MappingRow("temperature", "gpu_junction_temperature gpu_edge_temperature"),
        _MappingRow("clock", "gpu_clock", _MHZ, {"clock_type": ("system", "GPU_CLOCK_TYPE_SYSTEM")}),
    ],
    "xpum-1": [
        _MappingRow("utilization", "xpum_engine_ratio", 1, _XPUM_CARD_LABELS),
        _MappingRow("sm_activity", "xpum_eu_active_ratio", 1, _XPUM_CARD_LABELS),
        _MappingRow("memory_used", "xpum_memory_used_bytes", 1, _XPUM_CARD_LABELS),
        _MappingRow("power", "xpum_power_watts", 1, _XPUM_CARD_LABELS),
        _MappingRow("energy", "xpum_energy_joules_total", 1, _XPUM_CARD_LABELS),
        _MappingRow("temperature", "xpum_temperature_celsius", 1, _XPUM_CARD_LABELS | {"location": ("gpu",)}),
        _MappingRow("clock", "xpum_frequency_mhz", _MHZ, _XPUM_CARD_LABELS | {"type": ("actual",)}),
    ],
    "opentelemetry": [
        _MappingRow(
            "utilization", "hw.gpu.utilization", 1, _HW_CARD_LABELS | {"hw.gpu.task": ("", "all", "general")}
        ),
        _MappingRow(
            "media_activity", "hw.gpu.utilization", 1, {"hw.gpu.task": ("encoder", "decoder", "media")}
        ),
        _MappingRow("memory_used", "hw.gpu.memory.usage hw.memory.usage", 1, _HW_CARD_LABELS),
        _MappingRow("memory_limit", "hw.gpu.memory.limit hw.memory.size", 1, _HW_CARD_LABELS),
        _MappingRow("power", "hw.power", 1, _HW_CARD_LABELS),
        _MappingRow("energy", "hw.energy", 1, _HW_CARD_LABELS),
        _MappingRow(
            "temperature",
            "hw.temperature",
            1,
            _HW_CARD_LABELS | {"hw.sensor_location": ("", "gpu"), "statistic": ("", "max")},
        ),
    ],
    "node_exporter": [
        _MappingRow("utilization", "node_drm_gpu_busy_percent", _PERCENT),
        _MappingRow("memory_used", "node_drm_memory_vram_used_bytes"),
        _MappingRow("memory_limit", "node_drm_memory_vram_size_bytes"),
    ],
}

METRIC_MAPPINGS: Mapping[str, list[tuple[str, MetricMapping]]] = {
    profile_name: [
        (
            name,
            MetricMapping.model_construct(
                quantity=Quantity(row.quantity), scale=row.scale, where=dict(row.where)
            ),
        )
        for row in rows
        for name in row.metric_names.split()
    ]
    for profile_name, rows in _ROWS_BY_PROFILE.items()
}
"""The metric names and mappings of each exporter profile. A name also matches after a prefix ending in _."""
