"""Discover this node's GPUs and their identifiers: exporter index, UUID, PCI address and device file."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from otelproc.gpu.device import normalize_uuid, parse_pci_address
from otelproc.hardware.nvml_session import GpuLibraryError, list_mig_devices, open_session


@dataclass(frozen=True)
class PhysicalGpu:
    index: int
    pci_address: str
    uuid: str
    device_files: tuple[str, ...]
    minor_number: int
    mig_instances: tuple[tuple[str, str], ...] = ()
    """The GPU instance id and UUID of each MIG device, in NVML's order."""

    @classmethod
    def from_device_file(cls, index: int, pci_address: str, uuid: str, device_file: str) -> PhysicalGpu:
        """`device_file` is empty if it is unknown, and `minor_number` is then -1."""
        digits = re.search(r"[0-9]{1,6}$", device_file)
        minor_number = int(digits[0]) if digits else -1
        return cls(index, pci_address, uuid, (device_file,) if device_file else (), minor_number)


def _read_nvml_gpus() -> list[PhysicalGpu]:
    gpus = []
    with open_session() as library:
        for index in range(library.nvmlDeviceGetCount()):
            handle = library.nvmlDeviceGetHandleByIndex(index)
            minor_number = library.nvmlDeviceGetMinorNumber(handle)
            uuid = normalize_uuid(library.nvmlDeviceGetUUID(handle))
            mig_instances = tuple(
                (
                    str(library.nvmlDeviceGetGpuInstanceId(mig_handle)),
                    normalize_uuid(library.nvmlDeviceGetUUID(mig_handle)),
                )
                for mig_handle in list_mig_devices(library, handle)
            )
            pci_address = parse_pci_address(library.nvmlDeviceGetPciInfo(handle).busId)
            device_files = (f"nvidia{minor_number}",)
            gpus.append(PhysicalGpu(index, pci_address, uuid, device_files, minor_number, mig_instances))
    return gpus


def _read_procfs_gpus(root: Path) -> list[PhysicalGpu]:
    """Return NVIDIA GPUs in the order of their PCI addresses, which is how NVML assigns indices."""
    gpus: list[PhysicalGpu] = []
    for path in sorted(root.glob("proc/driver/nvidia/gpus/*/information")):
        text = path.read_text(errors="replace")
        properties = dict(re.findall(r"^([^:\n]+):[ \t]*(.*?)\s*$", text, re.MULTILINE))
        minor_number = properties.get("Device Minor", "")
        if properties.get("GPU Excluded") == "Yes" or not minor_number.isdigit():
            continue
        raw_uuid = properties.get("GPU UUID", "")
        uuid = "" if "?" in raw_uuid else normalize_uuid(raw_uuid)
        pci_address = parse_pci_address(path.parent.name)
        gpus.append(PhysicalGpu(len(gpus), pci_address, uuid, (f"nvidia{minor_number}",), int(minor_number)))
    return gpus


def _read_kfd_nodes(root: Path) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield the PCI address and the properties of each AMD GPU and partition."""
    for path in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        properties = {
            key: int(value) for key, value in re.findall(r"^(\w+) (\d+)$", path.read_text(), re.MULTILINE)
        }
        if properties.get("simd_count") and "drm_render_minor" in properties:
            domain = properties.get("domain", 0)
            location = properties.get("location_id", 0)
            yield f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.{location & 7}", properties


def read_rocr_ids(root: Path) -> dict[str, str]:
    """Return the ROCR_VISIBLE_DEVICES id for each PCI address, omitting ids that several devices share."""
    with suppress(OSError):
        unique_ids = {
            pci_address: properties.get("unique_id", 0) for pci_address, properties in _read_kfd_nodes(root)
        }
        device_counts = Counter(unique_ids.values())
        return {
            pci_address: f"GPU-{unique_id:016x}"
            for pci_address, unique_id in unique_ids.items()
            if unique_id and device_counts[unique_id] == 1
        }
    return {}


def _read_kfd_gpus(root: Path) -> list[PhysicalGpu]:
    """Return AMD GPUs and partitions in the order of their PCI addresses.

    AMD's tools assign indices in this order, which differs from the order of the KFD nodes.
    """
    devices = sorted(
        (pci_address, properties["drm_render_minor"]) for pci_address, properties in _read_kfd_nodes(root)
    )
    gpus = []
    for index, (pci_address, minor_number) in enumerate(devices):
        render_file = f"renderD{minor_number}"
        card_files = [path.name for path in root.glob(f"sys/class/drm/{render_file}/device/drm/card*")]
        gpus.append(PhysicalGpu(index, pci_address, "", (render_file, *card_files), minor_number))
    return gpus


def read_driver_gpus(root: Path) -> list[PhysicalGpu]:
    """Read the GPUs from procfs or KFD, without a vendor library."""
    with suppress(OSError):
        return _read_procfs_gpus(root) or _read_kfd_gpus(root)
    return []


def read_amd_gpus(root: Path) -> list[PhysicalGpu]:
    with suppress(OSError):
        return _read_kfd_gpus(root)
    return []


def discover_gpus(root: Path) -> list[PhysicalGpu]:
    """Return all GPUs, or an empty list if any cannot be read. This blocks for as long as the driver does."""
    with suppress(GpuLibraryError):
        if gpus := _read_nvml_gpus():
            return gpus
    return read_driver_gpus(root)


def read_mig_capabilities(root: Path) -> dict[str, tuple[int, str]]:
    """Map each MIG capability device file to the minor number of its GPU and its GPU instance id."""
    with suppress(OSError):
        text = (root / "proc/driver/nvidia-caps/mig-minors").read_text()
        entries = re.findall(r"^gpu(\d+)/gi(\d+)/(?:ci\d+/)?access (\d+)$", text, re.MULTILINE)
        return {
            f"nvidia-cap{capability}": (int(minor_number), instance_id)
            for minor_number, instance_id, capability in entries
        }
    return {}
