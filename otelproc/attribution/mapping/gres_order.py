"""Find a node's device order from gres.conf: on the node, or at a gateway from the node's samples."""

import asyncio
import os
import re
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from otelproc.gpu.device_order import DeviceOrder
from otelproc.hardware import inventory
from otelproc.hardware.inventory import PhysicalGpu
from otelproc.settings.model import SetupError
from otelproc.slurm import gres_conf
from otelproc.slurm.clients.job_lookup import CommandLookupClient
from otelproc.slurm.conf_files import find_conf_file
from otelproc.slurm.gres import parse_node_gres
from otelproc.slurm.gres_conf import GresConfFile, UnknownGpuError
from otelproc.slurm.model import JobSourceError, SlurmNode

if TYPE_CHECKING:  # `gpus --device-order` must not load NumPy.
    from otelproc.attribution.mapping.mapper import GpuIndexMapper


class NoOrderSourceError(SetupError):
    """The order has no source, and nothing indicates that it differs from the exporter's order."""


def _parse_order(entries: Sequence[str]) -> DeviceOrder:
    try:
        return DeviceOrder(entries)
    except ValueError as error:
        raise SetupError(f"cannot build a device order from Slurm's devices: {error}") from None


def build_order_from_files(devices: Sequence[Sequence[str]], root: Path) -> DeviceOrder:
    gpus = inventory.discover_gpus(root)
    mig_capabilities = inventory.read_mig_capabilities(root)
    return _parse_order(gres_conf.build_order_entries(devices, gpus, mig_capabilities))


def discover_local_order(node: SlurmNode, root: Path) -> DeviceOrder:
    """Return this host's order. This needs no privileges, but blocks for as long as the GPU driver does."""
    path = find_conf_file(root, "gres.conf")
    if not path:
        raise NoOrderSourceError("gres.conf was not found in the directory of $SLURM_CONF or in /etc/slurm")
    conf = GresConfFile(path).get_node_conf(node.name)
    gpus = inventory.discover_gpus(root)
    try:
        mig_capabilities = inventory.read_mig_capabilities(root)
        return _parse_order(gres_conf.resolve_order_entries(conf, node, gpus, mig_capabilities))
    except UnknownGpuError as error:
        devices = gres_conf.sort_devices_by_gres_type(conf, parse_node_gres(node.gres).gpu_types)
        file_numbers = [int(re.sub(r"\D", "", files[0]) or 0) for files in devices]
        if (gpus and devices) or file_numbers != sorted(file_numbers):
            raise
        raise NoOrderSourceError(str(error)) from None


def apply_local_order(mapper: GpuIndexMapper, node: str, get_order: Callable[[], DeviceOrder]) -> str | None:
    """Pass the result of `discover_local_order` to `mapper`. Return the error message, if any."""
    try:
        mapper.set_discovered_order(node, get_order().entries)
    except NoOrderSourceError as error:
        return str(error)
    except SetupError as error:
        mapper.set_discovered_order(node, ())
        return str(error)
    return None


def resolve_remote_order(
    conf_file: GresConfFile, node: SlurmNode, gpus: Sequence[PhysicalGpu]
) -> Sequence[str] | None:
    """Return the order entries of `node` from a gateway's gres.conf.

    The result is None if `gpus` lacks the necessary information, and () if the order is ambiguous.
    """
    gres = parse_node_gres(node.gres)
    if (
        len(gpus) < len(gres.gpu_types)
        or not gres.gpu_types
        or gres.has_mig
        or not all(gpu.device_files for gpu in gpus)
    ):
        return None
    try:
        entries = gres_conf.resolve_order_entries(conf_file.get_node_conf(node.name), node, gpus, {})
        _parse_order(entries)
    except UnknownGpuError:
        return None
    except SetupError:
        return ()
    # A device file that matches no GPU shows that this gres.conf does not describe the node.
    has_all_gpus = all(entry[0].isdecimal() for entry in entries)
    return entries if has_all_gpus and len(entries) == len(gres.gpu_types) else None


def _fetch_slurmd_devices(node: str) -> list[list[str]]:
    """Return the device list of `slurmd -G`, which is authoritative, or [] if not running as root."""
    if os.geteuid() == 0:
        with suppress(OSError, subprocess.TimeoutExpired):
            process = subprocess.run(["slurmd", "-G", "-N", node], capture_output=True, timeout=120)
            output = (process.stdout + process.stderr).decode(errors="replace")
            return gres_conf.parse_slurmd_devices(output)
    return []


def discover_order_entries(node: str, root: Path = Path("/")) -> list[str]:
    if devices := _fetch_slurmd_devices(node):
        order = build_order_from_files(devices, root)
    else:
        slurm_node = SlurmNode(node)
        with suppress(JobSourceError):
            slurm_node = asyncio.run(CommandLookupClient(30).fetch_node(node))[0]
        order = discover_local_order(slurm_node, root)
    return [_remove_uuid(entry) for entry in order.entries]


def _remove_uuid(entry: str) -> str:
    """Keep only the index and the PCI address of `entry`, because UUIDs differ from node to node.

    Both are needed: some exporters report only an index, and others only an address.
    """
    identifiers, slash, instance_id = entry.partition("/")
    return "=".join(identifiers.split("=")[:2]) + slash + instance_id
