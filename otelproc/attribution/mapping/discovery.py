"""Read gres.conf periodically, off the event loop, and pass the resulting device orders to the mapper."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from otelproc.attribution.mapping import gres_order
from otelproc.attribution.mapping.mapper import GpuIndexMapper
from otelproc.attribution.mapping.node_mapping import MappingStatus
from otelproc.hardware.inventory import PhysicalGpu
from otelproc.runtime.logs import log
from otelproc.runtime.threads import run_in_daemon_thread
from otelproc.settings.model import SetupError
from otelproc.slurm.conf_files import find_conf_file
from otelproc.slurm.gres_conf import GresConfFile
from otelproc.slurm.model import SlurmNode
from otelproc.slurm.node_registry import NodeRegistry

_PERIOD_SECONDS = 60
_TIMEOUT_SECONDS = 10


class OrderDiscovery:
    def __init__(self, mapper: GpuIndexMapper, node_registry: NodeRegistry, root: Path) -> None:
        self._mapper = mapper
        self._node_registry = node_registry
        self._root = root
        self._pending_read: asyncio.Future[Any] | None = None
        self._next_refresh_seconds = 0.0
        self._local_node: SlurmNode | None = None
        self._conf_file: GresConfFile | None = None
        self.error: str | None = None

    async def refresh_order(self, local_node_name: str | None) -> None:
        """Read gres.conf if a refresh is due. `local_node_name` is None at a gateway."""
        node = None
        if local_node_name:
            node = self._node_registry.nodes.get(local_node_name, SlurmNode(local_node_name))
        is_due = time.monotonic() >= self._next_refresh_seconds or node != self._local_node
        if not is_due or (self._pending_read and not self._pending_read.done()):
            return
        self._next_refresh_seconds = time.monotonic() + _PERIOD_SECONDS
        self._local_node = node
        error = await (self._refresh_local_order(node) if node else self._refresh_conf_file())
        if error not in (None, self.error):
            log.warning("cannot determine the device order from gres.conf", error=error)
        self.error = error

    async def _run_in_thread[Result](self, read: Callable[[], Result]) -> Callable[[], Result]:
        """Run `read` with a timeout. Return a function that returns its result or raises its exception."""
        future = run_in_daemon_thread(read)
        self._pending_read = future
        await asyncio.wait([future], timeout=_TIMEOUT_SECONDS)

        def get_result() -> Result:
            if not future.done():
                raise SetupError(f"reading gres.conf and the GPUs timed out after {_TIMEOUT_SECONDS} s")
            return future.result()

        return get_result

    async def _refresh_local_order(self, node: SlurmNode) -> str | None:
        if (
            self._node_registry.is_unmanaged(node.name)
            or self._mapper.get_source(node.name) is MappingStatus.CONFIGURED
        ):
            return None
        get_order = await self._run_in_thread(partial(gres_order.discover_local_order, node, self._root))
        return gres_order.apply_local_order(self._mapper, node.name, get_order)

    def _read_conf_file(self) -> GresConfFile | None:
        path = find_conf_file(self._root, "gres.conf")
        return GresConfFile(path) if path else None

    async def _refresh_conf_file(self) -> str | None:
        try:
            get_conf_file = await self._run_in_thread(self._read_conf_file)
            conf_file = get_conf_file()
        except SetupError as error:
            return str(error)
        if conf_file and not (self._conf_file and self._conf_file.lines == conf_file.lines):
            self._conf_file = conf_file
            self._mapper.set_order_resolver(partial(self._resolve_order, conf_file))
        return None

    def _resolve_order(
        self, conf_file: GresConfFile, node_name: str, gpus: Sequence[PhysicalGpu]
    ) -> Sequence[str] | None:
        node = self._node_registry.nodes.get(node_name, SlurmNode(node_name))
        return gres_order.resolve_remote_order(conf_file, node, gpus)
