"""The device order of a node: the GPU or slice that each of Slurm's GRES indices refers to.

An entry is an exporter's index, a UUID, a PCI address or the name of a device file, followed by `/ID` for a
MIG slice. Several identifiers of one device are joined by `=`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from otelproc.gpu.device import GpuDevice, normalize_uuid, parse_pci_address

_UUID_PATTERN = re.compile(r"(mig-)?[0-9a-f-]{8,}|(gpu|mig)-\S+")
_DEVICE_FILE_PATTERN = re.compile(r"(card|renderd|nvidia)\d+")


class _ParsedEntry(NamedTuple):
    identifiers: dict[str, str]
    """The identifiers by type: index, pci, file or uuid."""
    instance_id: str
    """The GPU instance ID of a MIG slice, or ""."""


def _parse_identifier(text: str) -> tuple[str, str]:
    """Return the type of the identifier in `text`, and its normalized value."""
    text = text.strip().lower()
    if re.fullmatch(r"[0-9]{1,6}", text):
        return "index", str(int(text))
    if address := parse_pci_address(text):
        return "pci", address
    if _DEVICE_FILE_PATTERN.fullmatch(text):
        return "file", text
    if _UUID_PATTERN.fullmatch(text):
        return "uuid", normalize_uuid(text)
    raise ValueError(f"{text[:50]!r} is not an index, INDEX/GPU_I_ID, a UUID or a PCI address")


def _parse_entry(entry: str) -> _ParsedEntry:
    identifiers, _, instance_id = entry.partition("/")
    instance_id = instance_id.strip()
    if not re.fullmatch(r"[0-9]{0,6}", instance_id):
        raise ValueError(f"{entry[:50]!r} must have a numeric GPU instance ID after the slash, as in '0/3'")
    return _ParsedEntry(dict(map(_parse_identifier, identifiers.split("="))), instance_id)


def _matches_identifiers(entry: _ParsedEntry, identifiers: Mapping[str, str]) -> bool:
    """Compare the first of `identifiers` that is not empty and whose type `entry` also has."""
    for identifier_type, value in identifiers.items():
        if value and identifier_type in entry.identifiers:
            return entry.identifiers[identifier_type] == value
    return False


class DeviceOrder:
    def __init__(self, entries: Sequence[str]) -> None:
        self.entries = tuple(entries)
        self._parsed_entries = [_parse_entry(entry) for entry in entries]
        used_keys = set()
        for entry, (identifiers, instance_id) in zip(entries, self._parsed_entries, strict=True):
            for identifier in identifiers.items():
                if (identifier, instance_id) in used_keys:
                    raise ValueError(f"the device {entry[:50]!r} is listed twice")
                used_keys.add((identifier, instance_id))

    def __len__(self) -> int:
        return len(self._parsed_entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceOrder) and self._parsed_entries == other._parsed_entries

    def __hash__(self) -> int:
        return len(self._parsed_entries)

    def find_gres_indices(self, device: GpuDevice) -> list[int]:
        """Return the GRES indices of `device`: none, one, or, for a card with slices, those of all slices."""
        index = "" if device.index is None else str(device.index)
        # An index can change at a reboot, so the other identifiers take precedence.
        identifiers = {"uuid": device.uuid, "pci": device.pci, "file": device.file.lower(), "index": index}
        if device.is_partition:
            identifiers = {"index": index, **identifiers}
        instance_ids = {
            gres_index: entry.instance_id
            for gres_index, entry in enumerate(self._parsed_entries)
            if _matches_identifiers(entry, identifiers)
        }
        if not device.slice:
            return list(instance_ids)
        slice_indices = [
            gres_index for gres_index, instance_id in instance_ids.items() if instance_id == device.slice
        ]
        if slice_indices:
            return slice_indices
        return [gres_index for gres_index, instance_id in instance_ids.items() if not instance_id]

    def get_instance_id(self, gres_index: int) -> str:
        return self._parsed_entries[gres_index].instance_id

    def get_exporter_name(self, gres_index: int) -> tuple[str, str] | None:
        """Return the exporter's index and the instance ID, or None if the order has no such index."""
        if gres_index >= len(self._parsed_entries):
            return None
        identifiers, instance_id = self._parsed_entries[gres_index]
        return (identifiers["index"], instance_id) if "index" in identifiers else None
