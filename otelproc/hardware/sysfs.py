"""Read network ports, PCIe links, GPU device files and file systems, mostly with node_exporter's names."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from otelproc.otlp.metrics_builder import ScrapedSample

_COUNTER_NAMES = {
    "port_rcv_data": "port_data_received_bytes",
    "port_xmit_data": "port_data_transmitted_bytes",
    "port_rcv_packets": "port_packets_received",
    "port_xmit_packets": "port_packets_transmitted",
    "port_rcv_errors": "port_errors_received",
    "port_xmit_discards": "port_discards_transmitted",
    "port_xmit_wait": "port_transmit_wait",
}
_WORD_COUNTERS = ("port_rcv_data", "port_xmit_data")
"""These counters are in units of four bytes."""
_PORT_FILES = {
    "state": ("state_id", 1),
    "phys_state": ("physical_state_id", 1),
    "rate": ("rate_bytes_per_second", 1.25e8),
}
_LINK_FILES = {
    "current_link_width": ("current_link_width", 1),
    "max_link_width": ("max_link_width", 1),
    "current_link_speed": ("current_link_transfers_per_second", 1e9),
    "max_link_speed": ("max_link_transfers_per_second", 1e9),
}
SYSTEM_MOUNTS = re.compile(r"/(proc|sys|dev|run|snap)(/|$)|/var/lib/(docker|kubelet|containers|containerd)/")
_PCI_CLASSES = ("0x03", "0x12", "0x0207", "0x0c06")
"""Display controllers, accelerators and InfiniBand adapters."""


def read_text_or_empty(path: Path) -> str:
    """Return the text of `path`, or "" if it cannot be read, which is common in sysfs."""
    try:
        return path.read_bytes().decode(errors="replace")
    except OSError:
        return ""


def read_number(path: Path) -> float | None:
    match = re.match(r"\d+(\.\d+)?", read_text_or_empty(path))
    return float(match[0]) if match else None


def _read_metric_files(
    directory: Path, metrics_by_file: dict[str, tuple[str, float]], prefix: str, labels: dict[str, str]
) -> Iterator[ScrapedSample]:
    """`metrics_by_file` maps a path in `directory` to a metric name without `prefix`, and a scale."""
    for relative_path, (name, scale) in metrics_by_file.items():
        if (value := read_number(directory / relative_path)) is not None:
            yield ScrapedSample(prefix + name, labels, value * scale, name.endswith("_total"))


def read_infiniband_ports(root: Path) -> Iterator[ScrapedSample]:
    for port in sorted(root.glob("sys/class/infiniband/*/ports/*")):
        counter_files = {
            f"{path.parent.name}/{path.name}": (
                f"{_COUNTER_NAMES.get(path.name, path.name.lower())}_total",
                4.0 if path.name in _WORD_COUNTERS else 1.0,
            )
            for path in sorted(port.glob("*counters/*"))
            if path.name != "lifespan"
        }
        labels = {"device": port.parents[1].name, "port": port.name}
        yield from _read_metric_files(port, {**_PORT_FILES, **counter_files}, "node_infiniband_", labels)


def read_pcie_links(root: Path) -> Iterator[ScrapedSample]:
    for device in sorted(root.glob("sys/bus/pci/devices/*")):
        if read_text_or_empty(device / "class").startswith(_PCI_CLASSES) or (device / "infiniband").is_dir():
            address_fields = re.split("[:.]", device.name)
            labels = dict(zip(("segment", "bus", "device", "function"), address_fields, strict=False))
            yield from _read_metric_files(device, {**_LINK_FILES}, "node_pcidevice_", labels)


def read_device_file_counts(root: Path) -> Iterator[ScrapedSample]:
    yield ScrapedSample("node_gpu_device_files", {"kind": "nvidia"}, len(list(root.glob("dev/nvidia[0-9]*"))))
    yield ScrapedSample("node_gpu_device_files", {"kind": "render"}, len(list(root.glob("dev/dri/renderD*"))))


def read_file_systems(root: Path) -> Iterator[ScrapedSample]:
    """Measure usage only on local disks, because statvfs blocks on an unresponsive network file system."""
    mount_entries = map(str.split, read_text_or_empty(root / "proc/mounts").splitlines())
    entries_by_mount_point = {entry[1]: entry for entry in mount_entries if len(entry) >= 4}
    for device, escaped_mount_point, file_system_type, options, *_ in entries_by_mount_point.values():
        mount_point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped_mount_point)
        if SYSTEM_MOUNTS.match(mount_point) or file_system_type == "autofs":
            continue
        values = {"device_error": 0, "readonly": int("ro" in options.split(","))}
        if device.startswith("/dev/") or mount_point in ("/", "/tmp"):
            try:
                statistics = os.statvfs(root / mount_point.lstrip("/"))
                values |= {
                    "size_bytes": statistics.f_blocks * statistics.f_frsize,
                    "avail_bytes": statistics.f_bavail * statistics.f_frsize,
                    "files": statistics.f_files,
                    "files_free": statistics.f_ffree,
                }
            except OSError as error:
                values["device_error"] = int(not isinstance(error, PermissionError))
        labels = {"mountpoint": mount_point, "fstype": file_system_type}
        for name, value in values.items():
            yield ScrapedSample(f"node_filesystem_{name}", labels, value)


def build_scrapers(root: Path) -> dict[str, Callable[[], Sequence[ScrapedSample]]]:
    return {
        "InfiniBand": lambda: list(read_infiniband_ports(root)),
        "PCIe": lambda: [*read_pcie_links(root), *read_device_file_counts(root)],
        "file systems": lambda: list(read_file_systems(root)),
    }
