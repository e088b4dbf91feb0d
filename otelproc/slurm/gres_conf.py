"""Derive a node's device order from gres.conf, or from the output of `slurmd -G`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from otelproc.hardware.inventory import PhysicalGpu
from otelproc.settings.model import SetupError
from otelproc.slurm import hostlist
from otelproc.slurm.conf_files import read_conf_lines
from otelproc.slurm.gres import parse_node_gres
from otelproc.slurm.model import SlurmNode

_FIRST_VERSION_WITHOUT_MIG_LINKS = (23, 2, 7)

type GpuLine = tuple[str, list[str]]
"""A GPU's type and the names of its device files."""


class GresConf(NamedTuple):
    autodetect: str
    devices: list[GpuLine]
    """The GPUs, in the order of the lines of gres.conf."""


class UnknownGpuError(SetupError):
    """gres.conf names a device file that belongs to none of the detected GPUs."""


def _expand_file_names(text: str) -> list[str]:
    return [PurePath(path).name for path in hostlist.expand_hosts(text)]


def _parse_gpus(line: Mapping[str, str]) -> list[GpuLine]:
    if line.get("name", "").lower() != "gpu":
        return []
    gpu_type = line.get("type", "")
    if files_of_one_gpu := _expand_file_names(line.get("multiplefiles", "")):
        return [(gpu_type, files_of_one_gpu)]
    return [(gpu_type, [file]) for file in _expand_file_names(line.get("file") or line.get("files", ""))]


class GresConfFile:
    """A parsed gres.conf, indexed so that a gateway can look up each of its nodes."""

    def __init__(self, path: Path) -> None:
        self.lines = read_conf_lines(path)
        self._line_indices_by_node: dict[str | None, list[int]] = defaultdict(list)
        """The key None has the lines without NodeName, which apply to every node."""
        try:
            self._gpus_by_line = [_parse_gpus(line) for line in self.lines]
            for index, line in enumerate(self.lines):
                nodes = hostlist.expand_hosts(line["nodename"]) if "nodename" in line else [None]
                for node in nodes:
                    self._line_indices_by_node[node].append(index)
        except hostlist.HostlistError as error:
            raise SetupError(f"{path}: {error}") from None

    def get_node_conf(self, node: str) -> GresConf:
        indices = [*self._line_indices_by_node.get(None, ()), *self._line_indices_by_node.get(node, ())]
        modes = [mode for index in indices if (mode := self.lines[index].get("autodetect"))]
        autodetect = modes[-1].lower().replace("off", "") if modes else ""
        return GresConf(autodetect, [gpu for index in sorted(indices) for gpu in self._gpus_by_line[index]])


def parse_slurmd_devices(text: str) -> list[list[str]]:
    """Return each GPU's device files from the output of `slurmd -G`, which is in GRES order.

    The `Index=` field is ignored, because it is only the suffix of the file name.
    """
    devices = []
    for count, file_list in re.findall(r"Gres Name=gpu .*?Count=(\d+) .*?File=(\S+)", text):
        files = _expand_file_names(file_list)
        if count == "1":
            devices.append(files)
        else:
            devices.extend([file] for file in files)
    return devices


def _format_entry(gpu: PhysicalGpu, instance_id: str = "") -> str:
    """Format a GPU, or one of its MIG instances, as an entry of `device_order`."""
    identifiers = (str(gpu.index), gpu.pci_address, gpu.uuid, *gpu.device_files[1:2])
    entry = "=".join(filter(None, identifiers))
    return f"{entry}/{instance_id}" if instance_id else entry


def build_order_entries(
    devices: Sequence[Sequence[str]],
    gpus: Sequence[PhysicalGpu],
    capabilities: Mapping[str, tuple[int, str]],
) -> list[str]:
    """Convert the device files of each GRES index to an entry of `device_order`.

    The second element of each value of `capabilities` is the MIG instance id of that capability file.
    """
    gpus_by_file = {file: gpu for gpu in gpus for file in gpu.device_files}
    has_detected_gpu = any(file in gpus_by_file for files in devices for file in files)
    entries = []
    for files in devices:
        gpu = next(filter(None, map(gpus_by_file.get, files)), None)
        instance_ids = [
            capabilities.get(file, (0, "?"))[1] for file in files if file.startswith("nvidia-cap")
        ]
        if gpu is None and not instance_ids and has_detected_gpu:
            entries.append(files[0])  # A missing GPU keeps its index, so that the others are not shifted.
            continue
        if gpu is None or "?" in instance_ids:
            raise UnknownGpuError(
                f"cannot tell which GPU has the device files {','.join(files)}; "
                "check that the GPU driver is loaded"
            )
        entries.append(_format_entry(gpu, instance_ids[0] if instance_ids else ""))
    return entries


def sort_devices_by_gres_type(conf: GresConf, gpu_types: Sequence[str]) -> list[list[str]]:
    """Sort by `gpu_types`, the order of the node's Gres= in slurm.conf, and then by line in gres.conf."""
    ranks = {gpu_type: rank for rank, gpu_type in enumerate(dict.fromkeys(gpu_types))}
    return [files for _, files in sorted(conf.devices, key=lambda device: ranks.get(device[0], len(ranks)))]


def _sort_as_nvml_plugin(gpus: Sequence[PhysicalGpu], slurmd_version: str) -> list[str]:
    """Slurm sorts by device file, then by the position that it records in each device's Links."""
    version = tuple(map(int, re.findall(r"[0-9]{1,4}", slurmd_version)[:3]))
    has_mig_links = bool(version) and version < _FIRST_VERSION_WITHOUT_MIG_LINKS
    # A device with no Links sorts last.
    last_position = len(gpus) + max(gpu.index for gpu in gpus)
    keyed_entries = []
    for gpu in gpus:
        if not gpu.mig_instances:
            keyed_entries.append(((gpu.index, gpu.minor_number, 0), _format_entry(gpu)))
        for position, (instance_id, _) in enumerate(gpu.mig_instances):
            link_position = position if has_mig_links else last_position
            # The minor numbers of the capability files increase with the GPU instance id.
            sort_key = (link_position, gpu.minor_number, int(instance_id))
            keyed_entries.append((sort_key, _format_entry(gpu, instance_id)))
    return [entry for _, entry in sorted(keyed_entries)]


def _sort_by_minor_number(gpus: Sequence[PhysicalGpu]) -> list[str]:
    return [_format_entry(gpu) for gpu in sorted(gpus, key=lambda gpu: gpu.minor_number)]


def build_autodetected_entries(conf: GresConf, gpus: Sequence[PhysicalGpu], slurmd_version: str) -> list[str]:
    """Return the device order that AutoDetect produces. `slurmd_version` is "" if it is unknown."""
    if listed_files := {file for _, files in conf.devices for file in files}:
        gpus = [gpu for gpu in gpus if not listed_files.isdisjoint(gpu.device_files)]
    if not gpus:
        raise UnknownGpuError("no GPU was detected through NVML, /proc/driver/nvidia or KFD")
    if conf.autodetect == "nvidia":
        return _sort_by_minor_number(gpus)
    entries = _sort_as_nvml_plugin(gpus, slurmd_version)
    # `full` uses the nvml plugin if slurmd was built with it, and otherwise the nvidia plugin,
    # which does not support MIG.
    is_amd = any(file.startswith("renderD") for gpu in gpus for file in gpu.device_files)
    may_use_nvidia_plugin = conf.autodetect == "full" and not is_amd and len(entries) == len(gpus)
    if may_use_nvidia_plugin and entries != _sort_by_minor_number(gpus):
        raise SetupError("with AutoDetect=full the order depends on how slurmd was built; set device_order")
    return entries


def resolve_order_entries(
    conf: GresConf, node: SlurmNode, gpus: Sequence[PhysicalGpu], capabilities: Mapping[str, tuple[int, str]]
) -> list[str]:
    """Return the node's device order. Raise UnknownGpuError if `gpus` lacks a device that `conf` lists."""
    if conf.autodetect:
        return build_autodetected_entries(conf, gpus, node.slurmd_version)
    if not conf.devices:
        raise UnknownGpuError(f"gres.conf lists no GPU files for {node.name}")
    gpu_types = parse_node_gres(node.gres).gpu_types
    if not gpu_types and len({gpu_type for gpu_type, _ in conf.devices}) > 1:
        raise SetupError(
            "the node has several GPU types, and the controller has not reported their order yet"
        )
    return build_order_entries(sort_devices_by_gres_type(conf, gpu_types), gpus, capabilities)
