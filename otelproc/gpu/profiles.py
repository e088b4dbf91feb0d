"""Exporter profiles: the labels by which each exporter identifies a GPU, in order of preference."""

import re
from typing import Any, Self

from pydantic import model_validator

from otelproc.settings.model import ConfigModel


class ExporterProfile(ConfigModel):
    vendor: str = ""
    """The value of the `vendor` label for the GPUs of this exporter, such as nvidia."""
    metrics: tuple[str, ...] = ("",)
    """Prefixes of the metric names to which this profile applies. By default it applies to all metrics."""
    signs: tuple[str, ...] = ()
    """A point describes a GPU if it has one of these labels. By default, these are the labels listed in
    `index`, `uuid`, `pci` and `file`."""
    host: tuple[str, ...] = ()
    """Labels that may contain the host name. In this list and those below, labels are tried in order."""
    joined: bool = False
    """Set this to true if one info series has all the device labels and the others have only the UUID."""
    index: tuple[str, ...] = ()
    """Labels that contain the exporter's index of the GPU."""
    uuid: tuple[str, ...] = ()
    """Labels that contain the UUID of the GPU."""
    pci: tuple[str, ...] = ()
    """Labels that contain the PCI address of the GPU."""
    file: tuple[str, ...] = ()
    """Labels that contain the name of the GPU's device file, such as card1."""
    minor: tuple[str, ...] = ()
    """Labels that contain the device minor number of an NVIDIA GPU, which is N in /dev/nvidiaN."""
    slice: tuple[str, ...] = ()
    """Labels that contain the GPU instance ID of a MIG slice. A slice has the index and UUID of its GPU."""
    profile: tuple[str, ...] = ()
    """Labels that contain the MIG profile of a slice, such as 3g.40gb."""
    partition: tuple[str, ...] = ()
    """Labels that contain the number of an AMD partition within its GPU. A partition has its own index."""
    partition_mode: tuple[str, ...] = ()
    """Labels that contain the AMD compute partition mode, such as spx or cpx."""
    serial: tuple[str, ...] = ()
    """Labels that contain the serial number of the GPU."""
    model: tuple[str, ...] = ()
    """Labels that contain the model name of the GPU."""

    @model_validator(mode="after")
    def _require_identifying_label(self) -> Self:
        if not (self.index or self.uuid or self.pci or self.file):
            raise ValueError("set at least one of index, uuid, pci and file, so that a GPU can be identified")
        return self

    def matches_metric(self, metric_name: str) -> bool:
        return metric_name.startswith(self.metrics)

    def list_labels(self) -> list[str]:
        label_lists = [value for name, value in self if name != "metrics" and isinstance(value, tuple)]
        return [label for labels in label_lists for label in labels]


class BuiltInExporterProfile(ExporterProfile):
    metric_pattern: re.Pattern[str]
    """A pattern that occurs in every metric name that any version of the exporter has used."""

    def matches_metric(self, metric_name: str) -> bool:
        return bool(self.metric_pattern.search(metric_name))


def _build_profile(
    vendor: str, metric_pattern: str, *, joined: bool = False, **labels: str
) -> ExporterProfile:
    """Each value of `labels` is a space-separated list of label names."""
    label_names = {key: names.split() for key, names in labels.items()}
    return BuiltInExporterProfile.model_validate(
        {"vendor": vendor, "metric_pattern": metric_pattern, "joined": joined, **label_names}
    )


HOST_LABELS = ("Hostname", "hostname", "HOSTNAME", "host.name")
"""The host name labels that are tried on every point, after those of its exporter profile."""

DEVICE_INDEX_LABELS = (
    *("gpu", "gpu_id", "gpu_index", "gpu_number", "gpu.number", "gpu.id", "gpu.index"),
    *("GPU", "GPU_ID", "ordinal", "minor_number"),
)
"""A point with one of these labels describes a device. Its value may be local to a job or a container."""

MIG_MODE_METRICS = ("nvidia_smi_mig_mode_current", "DCGM_FI_DEV_MIG_MODE")
"""A value of 1 shows that the GPU has MIG slices, even if no series identifies them."""

MINOR_NUMBER_FIELDS = ("DCGM_FI_DEV_MINOR_NUMBER", "DCGM_FI_DEV_GPU_MINOR_NUMBER")
"""dcgm-exporter exposes these fields as gauges or as labels, depending on its CSV file."""

INVENTORY_PROFILE = "inventory"
INVENTORY_METRIC = "node_gpu_info"

_RDC_METRICS = (
    r"^((rdc|amd)_)?("
    r"gpu_(count|clock|temp|util|memory_|mem_|mm_|busy_percent|page_retried|pre_reset|post_reset)"
    r"|mem_(clock|[rw]_bw)|memory_temp|power_(usage|throttle_time)|thermal_throt"
    r"|(ecc|xgmi|pcie|cpc|cpf|flops|occ)_|(occupancy|tensor)_percent|active_(cycles|waves)|elapsed_cycles"
    r"|(valu|simd)_utilization|valubusy|(retired|pending)_page_|eeprom_config_valid|vm_page_fault"
    r"|(migrate|page_fault)_(start|end)|queue_(evicition|restore)|unmap_from_gpu|process_(start|end)(_total)?$"
    r"|dev_name|(oam|dev|rev|prof_kfd)_id|gfx|compute_units|uuid|partition_count)"
)
_DISTINCTIVE_AMD_METRICS = (
    r"(^|_)(gpu_((gfx|umc|mma|vcn|jpeg|ecc|prof|violation|xgmi)_|(used|free|total)_\w*(vram|gtt)|bad_pages"
    r"|(average_)?package_power|energy_consumed|(junction|edge|hbm)_temperature|clock$|health$)"
    r"|pcie_(max_)?(speed|width|replay_count))"
)
_AMD_LABELS: dict[str, Any] = {
    "index": "gpu_id GPU_ID",
    "uuid": "gpu_uuid GPU_UUID",
    "pci": "pci_bus_id",
    "partition": "gpu_partition_id",
    "partition_mode": "gpu_compute_partition_type",
    "serial": "serial_number SERIAL_NUMBER",
    "model": "card_series card_model",
}
_HW_LABELS: dict[str, Any] = {
    "index": "hw.id",
    "uuid": "hw.id",
    "pci": "pci.bdf",
    "serial": "hw.serial_number",
    "model": "hw.model hw.name",
}

# An exporter whose metric families have different labels has an entry NAME/VARIANT for each further family.
EXPORTER_PROFILES = {
    INVENTORY_PROFILE: _build_profile(
        "", f"^{INVENTORY_METRIC}$", index="gpu", uuid="gpu_uuid", pci="pci_bus_id", file="device_file"
    ),
    # On these series `index` numbers the slices of the GPU, and `gpu_index` is the GPU instance ID.
    "telegraf/mig": _build_profile(
        "nvidia",
        "^nvidia_smi_mig_",
        joined=True,
        signs="gpu_index",
        host="host",
        uuid="uuid",
        slice="gpu_index",
        model="name",
    ),
    # Both exporters use this prefix. Only Telegraf has an index on series other than the info series.
    "telegraf": _build_profile(
        "nvidia",
        "^nvidia_smi_(?!gpu_info|mig_)",
        signs="index",
        host="host",
        index="index",
        uuid="uuid",
        model="name",
    ),
    "nvidia_gpu_exporter": _build_profile(
        "nvidia",
        "^nvidia_smi_",
        joined=True,
        signs="uuid",
        index="index",
        uuid="uuid",
        pci="pci_bus_id",
        slice="gpu_instance_id",
        profile="profile",
        serial="serial",
        model="name",
    ),
    "jobstats": _build_profile(
        "nvidia",
        "^nvidia_gpu_",
        signs="ordinal minor_number",
        index="ordinal",
        uuid="uuid",
        minor="minor_number",
        slice="GPU_I_ID",
        model="name",
    ),
    "xpum-1": _build_profile(
        "intel", "^xpum_", host="node", uuid="uuid", pci="pci_bdf", file="dev_file", model="dev_name"
    ),
    "opentelemetry": _build_profile("", r"^hw\.gpu\.", **_HW_LABELS),
    "opentelemetry/shared": _build_profile("", r"^hw\.", signs="pci.bdf hw.type", **_HW_LABELS),
    "node_exporter": _build_profile("amd", "^node_drm_", file="card"),
    "collector-dcgm": _build_profile(
        "nvidia", r"gpu[._]dcgm[._]|dcgm[._]gpu[._]", index="gpu.number", uuid="gpu.uuid", model="gpu.model"
    ),
    "collector-nvml": _build_profile(
        "nvidia", r"nvml[._]gpu[._]", signs="gpu_number", index="gpu_number", uuid="uuid", model="model"
    ),
    "dcgm-exporter": _build_profile(
        "nvidia",
        "(^|_)(DCGM_(FI|EXP)_|dcgm_)|^nvml_",
        signs="gpu UUID",
        index="gpu",
        uuid="UUID uuid gpu_uuid",
        pci="pci_bus_id",
        minor=" ".join(MINOR_NUMBER_FIELDS),
        slice="GPU_I_ID",
        profile="GPU_I_PROFILE",
        serial="DCGM_FI_DEV_SERIAL",
        model="modelName model_name",
    ),
    "rdc": _build_profile("amd", _RDC_METRICS, index="gpu_index"),
    # Many of its names, such as gpu_usage, are generic, so `gpu_id` alone does not identify it.
    "device-metrics-exporter": _build_profile(
        "amd",
        "(^|_)(gpu|pcie)_",
        signs="card_model card_series serial_number gpu_partition_id gpu_compute_partition_type "
        "GPU_UUID SERIAL_NUMBER CARD_MODEL",
        **_AMD_LABELS,
    ),
    "device-metrics-exporter/distinctive": _build_profile("amd", _DISTINCTIVE_AMD_METRICS, **_AMD_LABELS),
}

DECLARED_METRIC_PROFILES = (
    *("collector-dcgm", "collector-nvml", "dcgm-exporter", "rdc"),
    "device-metrics-exporter/distinctive",
)
"""These profiles also apply to the metrics that are declared in `readings` of the `gpu` processor."""
