"""Identify the GPU, MIG slice or partition that a data point describes."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import msgspec

from otelproc.gpu.profiles import INVENTORY_PROFILE, BuiltInExporterProfile, ExporterProfile

_PCI_ADDRESS_PATTERN = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")
_UNPARTITIONED_MODES = ("", "spx", "none", "na")
_MAX_INDEX = 1023
_PLACEHOLDER_PATTERN = re.compile(
    r"n/?a|\[n/a\]|none|unknown|-1|(0x)?0+|(gpu-|0x)?([0-]{8,}|[f-]{8,})", re.IGNORECASE
)
_UUID_LABELS = ("gpu_uuid", "GPU_UUID", "gpu.uuid")
_AMBIGUOUS_UUID_LABELS = ("UUID", "uuid")
"""These labels identify a GPU only if the value has NVIDIA's prefix."""
_VENDOR_LABELS = ("hw.vendor", "vendor")
_COMMON_LABELS = (
    *_UUID_LABELS,
    *_AMBIGUOUS_UUID_LABELS,
    *_VENDOR_LABELS,
    "hw.type",
    "pci_bus_id",
    "GPU_I_ID",
)


class GpuDevice(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    profile_name: str
    """Empty if the point matches no exporter profile and identifies its GPU by UUID or PCI address."""
    vendor: str = ""
    index: int | None = None
    """The index that the exporter assigns to the device."""
    uuid: str = ""
    pci: str = ""
    file: str = ""
    slice: str = ""
    """The GPU instance ID of a MIG slice, or the number of an AMD partition."""
    is_partition: bool = False
    mig_profile: str = ""
    serial: str = ""
    model: str = ""

    @property
    def is_sliced(self) -> bool:
        return self.is_partition or bool(self.slice)

    @property
    def has_readings(self) -> bool:
        """True if the device's points come from a GPU exporter, and so may be used for totals and checks."""
        return self.profile_name not in ("", INVENTORY_PROFILE)

    @property
    def name(self) -> str:
        """The value of the `gpu` label in the series that otelproc generates."""
        return sys.intern(str(self.index)) if self.index is not None else self.pci or self.uuid or self.file


def parse_pci_address(text: str) -> str:
    """Return the address in the format of sysfs, or "" if `text` is not a PCI address."""
    match = _PCI_ADDRESS_PATTERN.fullmatch(text.strip().lower())
    return f"{int(match[1] or '0', 16):04x}:{match[2]}" if match else ""


def normalize_uuid(text: str) -> str:
    return text.strip().lower().removeprefix("gpu-")


def parse_index(text: str) -> int | None:
    """Parse a small decimal integer. All-ones placeholders, such as 255 and 65535, give None."""
    if (
        text.isascii()
        and text.isdecimal()
        and len(text) <= 4
        and int(text) <= _MAX_INDEX
        and int(text) != 255
    ):
        return int(text)
    return None


def _strip_placeholder(text: str) -> str:
    return "" if _PLACEHOLDER_PATTERN.fullmatch(text.strip()) else text


def find_exporter_profiles(profiles: Mapping[str, ExporterProfile], metric_name: str) -> tuple[str, ...]:
    return tuple(name for name, profile in profiles.items() if profile.matches_metric(metric_name))


def _get_first_value(attributes: Mapping[str, str], labels: Sequence[str]) -> str:
    for label in labels:
        if value := attributes.get(label):
            return value
    return ""


def _parse_device(attributes: Mapping[str, str], profile_name: str, profile: ExporterProfile) -> GpuDevice:
    get_value = partial(_get_first_value, attributes)
    index_text = get_value(profile.index)
    uuid_text = _strip_placeholder(get_value(profile.uuid))
    index = parse_index(index_text)
    # RDC can put a PCI address in its index label, and `hw.id` can be any type of identifier.
    pci = parse_pci_address(get_value(profile.pci) or index_text)
    is_uuid = not (uuid_text.isdecimal() or parse_pci_address(uuid_text))
    partition = parse_index(get_value(profile.partition))
    partition_mode = _strip_placeholder(get_value(profile.partition_mode)).lower()
    is_partition = partition_mode not in _UNPARTITIONED_MODES if partition_mode else bool(partition)
    instance_id = partition if is_partition else parse_index(get_value(profile.slice))
    minor = parse_index(get_value(profile.minor))
    if isinstance(profile, BuiltInExporterProfile):
        profile_name = profile_name.partition("/")[0]
    # Many GPUs have the same PCI address, device file and model, so those strings are interned.
    return GpuDevice(
        profile_name=sys.intern(profile_name),
        vendor=profile.vendor or get_value(_VENDOR_LABELS).lower(),
        index=index,
        uuid=normalize_uuid(uuid_text) if is_uuid else "",
        pci=sys.intern(pci),
        file=sys.intern(get_value(profile.file) if minor is None else f"nvidia{minor}"),
        slice="" if instance_id is None else str(instance_id),
        is_partition=is_partition,
        mig_profile=get_value(profile.profile),
        serial=_strip_placeholder(get_value(profile.serial)),
        model=sys.intern(get_value(profile.model)),
    )


def _parse_hardware_id(attributes: Mapping[str, str]) -> GpuDevice | None:
    """Identify a GPU by UUID or PCI address. An index from an unknown exporter may be local to a job."""
    uuid = _get_first_value(attributes, _UUID_LABELS)
    if not uuid:
        ambiguous_uuid = _get_first_value(attributes, _AMBIGUOUS_UUID_LABELS)
        if ambiguous_uuid.startswith(("GPU-", "MIG-")):
            uuid = ambiguous_uuid
    uuid = normalize_uuid(_strip_placeholder(uuid))
    pci = parse_pci_address(attributes.get("pci_bus_id", ""))
    instance_id = parse_index(attributes.get("GPU_I_ID", ""))
    if not (uuid or pci):
        return None
    return GpuDevice("", uuid=uuid, pci=pci, slice="" if instance_id is None else str(instance_id))


def collect_device_labels(profiles: Iterable[ExporterProfile]) -> set[str]:
    """Return the names of all attributes that `identify_device` or one of `profiles` can read."""
    return set(_COMMON_LABELS).union(*(profile.list_labels() for profile in profiles))


def identify_device(
    attributes: Mapping[str, str], profiles: Iterable[tuple[str, ExporterProfile]]
) -> GpuDevice | None:
    """Return the GPU that a point describes, or None. `profiles` must match the point's metric name."""
    if attributes.get("hw.type", "gpu") != "gpu":  # OpenTelemetry's hw.* metrics describe fans and disks too.
        return None
    for profile_name, profile in profiles:
        match_labels = profile.signs or (*profile.index, *profile.uuid, *profile.pci, *profile.file)
        if _get_first_value(attributes, match_labels):
            device = _parse_device(attributes, profile_name, profile)
            # With `joined`, the index is added later from the exporter's info series.
            if device.name or profile.joined:
                return device
    return _parse_hardware_id(attributes)
