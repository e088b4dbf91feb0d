"""The base class of ingest queues and sending queues: a disk queue with checkpointed positions and gauges."""

import shutil
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from otelproc.component import Context, Lifecycle
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.storage.disk_queue import DiskQueue, QueueRecord
from otelproc.storage.map_names import MapName
from otelproc.storage.segment import QueuePosition


class CheckpointedQueue(Lifecycle):
    def __init__(self, name: str, max_bytes: int, context: Context) -> None:
        """`name` is a component id and a storage scope, separated by a space."""
        self.name = name
        self._context = context
        directory = context.checkpoint_store.directory / "queues" / quote(name, safe="")
        self._positions_by_queue = context.checkpoint_store.open_persistent_map(
            MapName.QUEUE_POSITIONS, str, tuple[QueuePosition, QueuePosition]
        )
        component_id, _, storage_scope = name.partition(" ")
        if previous_key := context.resources.renames.get((storage_scope, component_id, False)):
            previous_scope, previous_id, _ = previous_key
            self._migrate_renamed_queue(f"{previous_id} {previous_scope}", directory)
        self.queue = DiskQueue(directory, max_bytes, self._record_corruption)
        self.checkpointed_positions: tuple[QueuePosition, QueuePosition] | None = (
            self._positions_by_queue.get(name)
        )
        """The head and end positions in the latest checkpoint."""
        self._oldest_arrival_ns = 0
        self._register_gauge("queued_points", self.get_queued_point_count)
        self._register_gauge("queue_bytes", lambda: self.queue.size_bytes)
        self._register_gauge("queue_capacity_bytes", lambda: max_bytes)
        self._register_gauge("queue_age_seconds", self._get_age_seconds)

    def _migrate_renamed_queue(self, old_name: str, directory: Path) -> None:
        old_directory = directory.with_name(quote(old_name, safe=""))
        if old_directory.is_dir():
            # `find_renames` never selects a target that has a backlog, so this deletes no queued data.
            shutil.rmtree(directory, ignore_errors=True)
            old_directory.rename(directory)
            self._context.checkpoint_store.rename_rollbacks.append(lambda: directory.rename(old_directory))
        if old_name in self._positions_by_queue:
            self._positions_by_queue[self.name] = self._positions_by_queue.pop(old_name)

    def _register_gauge(self, metric: str, get_value: Callable[[], float]) -> None:
        self._context.telemetry.register_callback(metric, lambda: [({"queue": self.name}, get_value())])

    def _get_age_seconds(self) -> float:
        if not self._oldest_arrival_ns:
            return 0
        return max(0, self._context.clock.read_ns() - self._oldest_arrival_ns) / NS_PER_SECOND

    def _record_corruption(self, lost_point_count: int) -> None:
        self._context.increment_counter("damaged_files_total")
        self._context.record_dropped_points(lost_point_count, "damaged")

    def close(self) -> None:
        self.queue.close()

    def get_queued_point_count(self) -> int:
        return self.queue.point_count

    def _recover_queue(self, head: QueuePosition, end: QueuePosition, *, discard_after_end: bool) -> None:
        self.queue.recover_positions(head, end, discard_after_end=discard_after_end)
        self._context.telemetry.increment_counter(
            "recovered_points_total", self.queue.point_count, queue=self.name
        )

    def _peek_record(self, limit: QueuePosition) -> QueueRecord | None:
        try:
            record = self.queue.peek_record(limit)
        except OSError as error:
            self._context.log.error("cannot read a queue; its data stays on disk", error=str(error))
            return None
        self._oldest_arrival_ns = record.arrival_ns if record else 0
        return record

    def _stage_positions(self, head: QueuePosition) -> None:
        """Add `head` and the current end position to the next checkpoint."""
        positions = (head, self.queue.end)
        if positions != self.checkpointed_positions:
            self.checkpointed_positions = positions
            self._positions_by_queue[self.name] = positions
