"""Find the jobs on this node without querying the controller.

The file system is read in a thread, so that a slow scan does not block the event loop.
"""

import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from otelproc.gpu.device import GpuDevice, normalize_uuid
from otelproc.gpu.device_order import DeviceOrder
from otelproc.hardware import inventory
from otelproc.hardware.sysfs import read_text_or_empty
from otelproc.runtime.logs import log
from otelproc.runtime.threads import run_in_daemon_thread
from otelproc.settings.model import SetupError
from otelproc.slurm.cgroups import JobCgroupFinder, has_extern_step, has_processes, is_frozen
from otelproc.slurm.clients.commands import run_slurm_command
from otelproc.slurm.model import JobSourceError
from otelproc.slurm.sources.job_files import JobFileReader, JobObservation, merge_observations

_FIRST_RENDER_MINOR = 128


def _scan_processes(listpids_output: str) -> dict[str, JobObservation]:
    processes = re.findall(r"^\s*(\d+)\s+(\d+)\s", listpids_output, re.MULTILINE)
    stopped_job_ids = {
        job_id for pid, job_id in processes if ") T " in read_text_or_empty(Path(f"/proc/{pid}/stat"))
    }
    return {
        job_id: JobObservation(has_processes=True, is_stopped=job_id in stopped_job_ids)
        for _, job_id in processes
    }


class LocalJobScanner:
    def __init__(
        self,
        node: str,
        get_order: Callable[[], DeviceOrder | None],
        job_directory: Path,
        root: Path,
        watermark_ns: int,
        *,
        files_only: bool,
    ) -> None:
        self._get_order = get_order
        self._root = root
        self._files_only = files_only
        self._file_reader = JobFileReader(job_directory, watermark_ns)
        self._cgroup_finder = JobCgroupFinder(node, root)

    async def scan_jobs(self) -> dict[str, JobObservation]:
        """Return the jobs by id or SLUID. Calls must not overlap."""
        try:
            if self._files_only:
                mapped_jobs = await self._scan_mapping_files()
                return mapped_jobs | await self._scan_hook_records()
            observations = await self._scan_running_jobs()
            for job_id, record in (await self._scan_hook_records()).items():
                observations[job_id] = merge_observations(record, observations.get(job_id))
            return observations
        except OSError as error:
            raise JobSourceError(f"cannot read {error.filename}: {error.strerror}") from None
        except SetupError as error:
            raise JobSourceError(str(error)) from None

    async def _scan_mapping_files(self) -> dict[str, JobObservation]:
        # `_get_order` accesses state that belongs to the event loop, so the thread must not call it.
        find_gres_indices = partial(self._find_gres_indices, self._get_order())
        return await run_in_daemon_thread(partial(self._file_reader.read_mapping_files, find_gres_indices))

    async def _scan_hook_records(self) -> dict[str, JobObservation]:
        records = await run_in_daemon_thread(self._file_reader.read_hook_records)
        for path in records.invalid_paths:
            log.warning("skipped an invalid prolog record", file=str(path))
        return records.observations

    async def _scan_running_jobs(self) -> dict[str, JobObservation]:
        observations = await run_in_daemon_thread(self._scan_cgroups)
        if observations is not None:
            return observations
        if not await run_in_daemon_thread(partial(shutil.which, "scontrol")):
            raise JobSourceError(
                "found neither Slurm's cgroups nor scontrol; check root_path, and "
                "that slurmd runs on this host"
            )
        output = await run_slurm_command(
            "scontrol", "listpids", timeout_seconds=10, ignored_error="No job steps"
        )
        return await run_in_daemon_thread(partial(_scan_processes, output.decode(errors="replace")))

    def _scan_cgroups(self) -> dict[str, JobObservation] | None:
        """Return None if Slurm has no cgroup hierarchy on this node."""
        directories_by_job = self._cgroup_finder.list_job_directories()
        if not directories_by_job and not self._cgroup_finder.list_hierarchies():
            return None
        observations = {}
        for name, directories in directories_by_job.items():
            with suppress(FileNotFoundError):
                if any(map(has_processes, directories)):
                    observations[name] = JobObservation(
                        run_marker=directories[0].stat().st_ino,
                        has_processes=True,
                        has_extern_step=has_extern_step(directories[0]),
                        is_stopped=is_frozen(directories[0]),
                    )
        return observations

    def _resolve_render_minor(self, minor_number: int) -> int:
        """Return the index of the AMD GPU with `minor_number`, or -1 if no detected GPU has it."""
        gpus = inventory.read_amd_gpus(self._root)
        if not gpus:
            return minor_number - _FIRST_RENDER_MINOR
        return next((gpu.index for gpu in gpus if gpu.minor_number == minor_number), -1)

    def _resolve_device(self, file_name: str) -> GpuDevice | None:
        """A mapping file is named after the exporter's index, INDEX.GPU_I_ID, a UUID or a render minor."""
        if match := re.fullmatch(r"([0-9]{1,4})(?:\.([0-9]{1,4}))?", file_name):
            index = int(match[1])
            if index >= _FIRST_RENDER_MINOR:
                index = self._resolve_render_minor(index)
            return GpuDevice("", index=index, slice=match[2] or "")
        if file_name.startswith(("GPU-", "MIG-")):
            return GpuDevice("", uuid=normalize_uuid(file_name))
        return None

    def _find_gres_indices(self, order: DeviceOrder | None, path: Path) -> list[int]:
        """Return the GRES indices that the file at `path` describes, or none if it is not a mapping file."""
        device = self._resolve_device(path.name)
        if device is None:
            return []
        gres_indices = []
        if order:
            gres_indices = order.find_gres_indices(device)
        elif device.index is not None and device.index >= 0 and not device.slice:
            gres_indices = [device.index]
        if not gres_indices:
            raise SetupError(f"cannot map the file {path} to a GPU; set device_order")
        return gres_indices
