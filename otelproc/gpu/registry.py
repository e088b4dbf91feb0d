"""The GPUs of one node, by hardware identity.

An exporter numbers the GPUs that it can access, so the loss of one shifts the indices of those after it.
Each GPU keeps the index with which it was registered, whichever index the exporter reports later.
"""

from collections import defaultdict
from collections.abc import Collection

import msgspec

from otelproc.gpu.device import GpuDevice

_ID_FIELDS = ("uuid", "pci", "serial", "file")
"""In order of precedence: the first field that is set in both records decides whether they are one GPU."""
_MAX_REGISTERED_GPUS = 1024


class RegisteredGpu(msgspec.Struct, array_like=True, eq=False, gc=False):
    """A physical GPU or an AMD partition. The fields are stored by position."""

    vendor: str
    partition: str
    index: int | None
    """The exporter's index at registration. None if there was none, or if it could not be trusted."""
    current_index: int | None
    uuid: str = ""
    pci: str = ""
    serial: str = ""
    file: str = ""

    @property
    def name(self) -> str:
        """The value of the `gpu` label, or "" if the exporter now reports another GPU at its index."""
        if self.current_index is not None:
            return str(self.current_index)
        return "" if self.index is not None else self.pci or self.uuid or self.file

    def has_same_vendor(self, vendor: str) -> bool:
        return self.vendor == vendor or not (self.vendor and vendor)


def _get_partition(device: GpuDevice) -> str:
    return device.slice if device.is_partition else ""


class GpuRegistry(msgspec.Struct, array_like=True, gc=False):
    gpus: list[RegisteredGpu] = []
    shared_ids: set[str] = set()
    """Identifiers that several GPUs report, such as the serial number of a board with two dies."""

    def _get_ids(self, device: GpuDevice) -> dict[str, str]:
        # The UUID of a MIG slice differs from that of its GPU, and minor numbers can change at a reboot.
        uuid = "" if device.uuid.startswith("mig-") else device.uuid
        file = device.file if device.index is None else ""
        ids = zip(_ID_FIELDS, (uuid, device.pci, device.serial, file), strict=True)
        return {field: value for field, value in ids if value and value not in self.shared_ids}

    def find_gpu(self, device: GpuDevice) -> RegisteredGpu | None:
        ids = self._get_ids(device).items()
        partition = _get_partition(device)
        same_index_gpu = None
        for gpu in self.gpus:
            for field, value in ids:
                if registered_value := getattr(gpu, field):
                    if registered_value == value and gpu.partition == partition:
                        return gpu
                    break
            else:
                has_same_index = device.index is not None and device.index == gpu.current_index
                if has_same_index and gpu.has_same_vendor(device.vendor):
                    same_index_gpu = gpu
        return same_index_gpu

    def get_members(self) -> list[RegisteredGpu]:
        """Return the indexed records, if any: the others are then duplicates from another exporter."""
        indexed_gpus = [gpu for gpu in self.gpus if gpu.index is not None or gpu.current_index is not None]
        return indexed_gpus or self.gpus

    def register_devices(self, devices: Collection[GpuDevice], expected_count: int) -> None:
        """Record the devices of one request. `expected_count` is the node's GPU count in Slurm, or 0."""
        self._detect_shared_ids(devices)
        reported_gpus: list[RegisteredGpu] = []
        new_devices = []
        # Devices with the most identifiers are registered first, so that the others match their records.
        for device in sorted(devices, key=lambda device: (-len(self._get_ids(device)), device.index or 0)):
            if gpu := self.find_gpu(device):
                self._update_gpu(gpu, device)
                reported_gpus.append(gpu)
            elif device.name:
                new_devices.append(device)
        is_renumbered = any(gpu.current_index not in (None, gpu.index) for gpu in self.gpus)
        for device in new_devices:
            gpu = self.find_gpu(device) or self._add_gpu(device, is_renumbered)
            self._update_gpu(gpu, device)
            reported_gpus.append(gpu)
        current_indices = {gpu.current_index for gpu in reported_gpus} - {None}
        is_complete_set = expected_count > 0 and current_indices == set(range(expected_count))
        if new_devices and is_complete_set:
            self._accept_current_indices(reported_gpus)
        del self.gpus[:-_MAX_REGISTERED_GPUS]

    def _detect_shared_ids(self, devices: Collection[GpuDevice]) -> None:
        indices_by_id: dict[tuple[str, str, str], set[int]] = defaultdict(set)
        for device in devices:
            if device.index is not None:
                for value in self._get_ids(device).values():
                    indices_by_id[value, device.profile_name, _get_partition(device)].add(device.index)
        shared_ids = {value for (value, _, _), indices in indices_by_id.items() if len(indices) > 1}
        if shared_ids:
            self.shared_ids = self.shared_ids | shared_ids
            self.gpus = [gpu for gpu in self.gpus if shared_ids.isdisjoint((gpu.uuid, gpu.pci, gpu.serial))]

    def _add_gpu(self, device: GpuDevice, is_renumbered: bool) -> RegisteredGpu:
        index = None if is_renumbered else device.index
        if index is not None:  # The device replaces the GPU that was registered at this index.
            self.gpus = [
                gpu for gpu in self.gpus if gpu.index != index or not gpu.has_same_vendor(device.vendor)
            ]
        self.gpus.append(RegisteredGpu(device.vendor, _get_partition(device), index, device.index))
        return self.gpus[-1]

    def _update_gpu(self, gpu: RegisteredGpu, device: GpuDevice) -> None:
        for field, value in self._get_ids(device).items():
            setattr(gpu, field, value)
        gpu.file = device.file or gpu.file
        gpu.partition = _get_partition(device)
        # The driver still lists a lost GPU, so the indices of an inventory can differ from the exporter's.
        if device.index is not None and device.has_readings:
            for other_gpu in self.gpus:
                if other_gpu.current_index == device.index and other_gpu.has_same_vendor(device.vendor):
                    other_gpu.current_index = None
            gpu.current_index = device.index

    def _accept_current_indices(self, reported_gpus: list[RegisteredGpu]) -> None:
        """Adopt the exporter's indices: a complete set with a new GPU is a new node configuration."""
        self.gpus = [
            gpu
            for gpu in self.gpus
            if gpu in reported_gpus or not gpu.has_same_vendor(reported_gpus[0].vendor)
        ]
        for gpu in reported_gpus:
            gpu.index = gpu.current_index
