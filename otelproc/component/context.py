"""The services that a component receives: its id, storage, telemetry, the clock and its consumers."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.typing import DTypeLike

from otelproc.otlp.encoder import Payload
from otelproc.otlp.events import Event, encode_logs_request
from otelproc.otlp.validation import RequestSummary
from otelproc.runtime.clock import Clock
from otelproc.runtime.logs import log
from otelproc.settings.model import ConfigModel
from otelproc.storage.checkpoint_store import CheckpointStore
from otelproc.storage.persistent_map import PersistentMap
from otelproc.storage.persistent_table import PersistentTable
from otelproc.telemetry.losses import RecentLosses
from otelproc.telemetry.metrics import Telemetry


class EventConfig(ConfigModel):
    logs_to: str | None = None
    """The name of the logs pipeline that receives this component's log records. The default is the pipeline
    named `logs`; if that does not exist, no log records are emitted."""


class OverloadedError(Exception):
    """The request was not accepted because there is no capacity for it. The sender should retry."""


class RequestConsumer(Protocol):
    """The interface through which a receiver passes requests to its pipelines."""

    def check_capacity(self) -> None:
        """Raise OverloadedError if there is no capacity for another request."""

    def validate_request(self, request: bytes) -> RequestSummary:
        """Raise MalformedError or TooLargeError if the OTLP request `request` is invalid."""

    def enqueue_request(self, request: bytes, point_count: int, *, is_continuation: bool = False) -> None:
        """Write a valid OTLP request to disk. After this returns, the request may be acknowledged.

        Set `is_continuation` for each of several requests that follow one call of `check_capacity`; they
        are accepted even if the ingest queue has become full.
        """


@dataclass(frozen=True)
class ServiceResources:
    """The objects that all contexts of a service share. They exist before the first component is created."""

    checkpoint_store: CheckpointStore
    telemetry: Telemetry
    clock: Clock = field(default_factory=Clock)
    admins: Sequence[str] = ()
    """The value of `service.status.admins`."""
    renames: Mapping[Any, tuple[str, str, bool]] = field(default_factory=dict)
    """Maps the key (storage_scope, id, is_receiver) of each component that was renamed since the last start
    to its previous key."""
    internal_logs: Mapping[str, list[Payload]] = field(default_factory=dict)
    """The requests that components have emitted, by logs pipeline. Each pipeline consumes its requests
    before every checkpoint."""
    losses: RecentLosses = field(default_factory=RecentLosses)
    large_input_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while a large request or scrape is parsed in a thread, so that only one uses memory at a time."""
    readiness_changed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set this event when a processor may have become ready for a request in an ingest queue."""


@dataclass
class Context:
    resources: ServiceResources
    id: str
    """The component's id in the config, such as `otlp/backup`."""
    storage_scope: str = ""
    """The pipeline id for a processor, the signal for an exporter, and empty for a receiver."""
    consumers: dict[str, RequestConsumer] = field(default_factory=dict)
    """For a receiver, the consumer of each signal."""
    is_receiver: bool = False

    def __post_init__(self) -> None:
        self.checkpoint_store = self.resources.checkpoint_store
        self.telemetry = self.resources.telemetry
        self.clock = self.resources.clock
        self.log = log.bind(component=self.id)

    @property
    def signal(self) -> str:
        return self.storage_scope.partition("/")[0]

    def get_previous_key(self) -> tuple[str, str, bool] | None:
        """Return the previous (storage_scope, id, is_receiver) if renamed since the last start."""
        return self.resources.renames.get((self.storage_scope, self.id, self.is_receiver))

    def open_persistent_map(
        self, name: str, key_type: Any, value_type: Any, entries_per_page: int = 16
    ) -> PersistentMap[Any, Any]:
        """Open the component's checkpointed map `name`. The map is preserved if the component is renamed."""
        return self.checkpoint_store.open_persistent_map(
            self._resolve_map_name(name), key_type, value_type, entries_per_page
        )

    def open_persistent_table(self, name: str, dtype: DTypeLike) -> PersistentTable:
        """Open the component's checkpointed table `name`. Call its `retain_rows` before allocating a row."""
        return self.checkpoint_store.open_persistent_table(self._resolve_map_name(name), dtype)

    def _resolve_map_name(self, name: str) -> str:
        """Return the qualified name, after moving any pages that were stored under a previous id to it."""
        qualified_name = f"{self.storage_scope} {self.id} {name}"
        if previous_key := self.get_previous_key():
            previous_scope, previous_id, _ = previous_key
            self.checkpoint_store.rename_map(f"{previous_scope} {previous_id} {name}", qualified_name)
        return qualified_name

    def increment_counter(self, metric: str, amount: int = 1, **labels: str) -> None:
        """Add `amount` to the counter `otelproc_{metric}`, with the component's id as a label."""
        self.telemetry.increment_counter(metric, amount, component=self.id, **labels)

    def record_dropped_points(self, point_count: int, reason: str) -> None:
        self.increment_counter("dropped_points_total", point_count, reason=reason)
        self.resources.losses.record_loss(self.id, "points were dropped", reason, point_count)

    def record_added_points(self, point_count: int) -> None:
        self.increment_counter("added_points_total", point_count)

    def emit_events(self, config: EventConfig, events: Iterable[Event]) -> None:
        """Send `events` as log records to the pipeline that `config` selects, if that pipeline exists."""
        pending_requests = self.resources.internal_logs.get(config.logs_to or "logs")
        if pending_requests is not None:
            request = Payload(*encode_logs_request(events))
            pending_requests.append(request)
            self.record_added_points(request.point_count)
