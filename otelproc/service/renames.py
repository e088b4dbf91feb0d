"""Detect renamed pipelines and components, so that their queues and state migrate to the new ids."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from otelproc.runtime.logs import log
from otelproc.service.config import RootConfig, get_component_type, get_pipeline_signal
from otelproc.settings.model import SetupError
from otelproc.storage.checkpoint_store import CheckpointStore
from otelproc.storage.disk_queue import has_backlog

INGEST_QUEUE_ID = "inbox"
"""The component id of ingest queues. It is stored in directory names and checkpoints, and cannot change."""
_SCHEMA = "CREATE TABLE IF NOT EXISTS components (scope, id, is_receiver)"
_INSERT_STATEMENT = "INSERT INTO components VALUES (?, ?, ?)"


class StorageKey(NamedTuple):
    """The key under which a component's state is stored."""

    storage_scope: str
    """A pipeline id or a signal. It is empty for a receiver and for the shared state of a processor."""
    id: str
    is_receiver: bool = False

    @property
    def queue_name(self) -> str:
        return f"{self.id} {self.storage_scope}"

    @property
    def display_name(self) -> str:
        return self.queue_name.strip()


type Renames = dict[StorageKey, StorageKey]
"""The previous key of each renamed component, by its current key."""


def _iter_configured_keys(config: RootConfig) -> Iterator[StorageKey]:
    for pipeline_id, pipeline in config.service.pipelines.items():
        yield StorageKey(pipeline_id, INGEST_QUEUE_ID)
        for receiver_id in pipeline.receivers:
            yield StorageKey("", receiver_id, is_receiver=True)
        for processor_id in pipeline.processors:
            yield StorageKey(pipeline_id, processor_id)
            yield StorageKey("", processor_id)
        for exporter_id in pipeline.exporters:
            yield StorageKey(get_pipeline_signal(pipeline_id), exporter_id)


def _infer_stored_keys(store: CheckpointStore) -> Iterator[StorageKey]:
    """Infer keys from map and queue names, because format 1 has no `components` table."""
    for (map_name,) in store.database.execute("SELECT DISTINCT map FROM pages WHERE map LIKE '% % %'"):
        scope, component_id, _ = map_name.split(" ", 2)
        yield StorageKey(scope, component_id)
        if not scope:  # A map without a scope belongs to either a processor or a receiver.
            yield StorageKey(scope, component_id, is_receiver=True)
    for directory in store.directory.glob("queues/*/"):
        component_id, _, scope = unquote(directory.name).partition(" ")
        yield StorageKey(scope, component_id)


def _load_previous_keys(store: CheckpointStore) -> set[StorageKey]:
    store.database.execute(_SCHEMA)
    rows = store.database.execute("SELECT scope, id, is_receiver FROM components")
    keys = {StorageKey(scope, component_id, bool(is_receiver)) for scope, component_id, is_receiver in rows}
    if not keys:
        keys = set(_infer_stored_keys(store))
        # Commit immediately, so that a restart before the first checkpoint detects the same renames.
        store.database.executemany(_INSERT_STATEMENT, keys)
    return keys


def _get_category(key: StorageKey) -> tuple[str, str, bool]:
    """Return the signal, the component type and `is_receiver`. A rename cannot change any of them."""
    return get_pipeline_signal(key.storage_scope), get_component_type(key.id), key.is_receiver


def _get_queue_directory(store: CheckpointStore, key: StorageKey) -> Path:
    return store.directory / "queues" / quote(key.queue_name, safe="")


def _match_keys(removed_keys: set[StorageKey], added_keys: set[StorageKey]) -> Renames:
    """Map each added key to its removed key if the match is unambiguous, and remove both from the sets.

    Within a category, keys are matched first by id, then by scope, and then without a further condition.
    """
    group_functions: list[Callable[[StorageKey], object]] = [
        lambda key: key.id,
        lambda key: key.storage_scope,
        lambda key: None,
    ]
    renames = {}
    for get_group in group_functions:
        removed_by_group: dict[object, list[StorageKey]] = defaultdict(list)
        added_by_group: dict[object, list[StorageKey]] = defaultdict(list)
        for key in removed_keys:
            removed_by_group[_get_category(key), get_group(key)].append(key)
        for key in added_keys:
            added_by_group[_get_category(key), get_group(key)].append(key)
        for group, old_keys in removed_by_group.items():
            new_keys = added_by_group[group]
            if len(old_keys) == len(new_keys) == 1:
                removed_keys.remove(old_keys[0])
                added_keys.remove(new_keys[0])
                renames[new_keys[0]] = old_keys[0]
    return renames


def _reject_ambiguous_rename(
    store: CheckpointStore, old_key: StorageKey, added_keys: set[StorageKey]
) -> None:
    """Raise SetupError if the unmatched `old_key` has data that might belong to one of `added_keys`."""
    candidates = sorted(
        key.display_name for key in added_keys if _get_category(key) == _get_category(old_key)
    )
    if not candidates:
        return
    is_shared_processor_key = not old_key.storage_scope and not old_key.is_receiver
    has_shared_state = is_shared_processor_key and store.has_maps(f" {old_key.id} ")
    if has_shared_state or has_backlog(_get_queue_directory(store, old_key)):
        raise SetupError(
            f"{old_key.display_name} has data in {store.directory} but is no longer in the config, and may "
            f"have been renamed to {' or '.join(candidates)}; rename one id per start, or remove and add "
            "ids in separate starts"
        )


def _infer_renames(
    store: CheckpointStore, previous_keys: set[StorageKey], configured_keys: set[StorageKey]
) -> Renames:
    removed_keys = previous_keys - configured_keys
    added_keys = configured_keys - previous_keys
    if any(_get_queue_directory(store, key).is_dir() for key in removed_keys):
        # An added id that has its own backlog was restored to the config, so it is not a rename target.
        added_keys = {key for key in added_keys if not has_backlog(_get_queue_directory(store, key))}
    renames = _match_keys(removed_keys, added_keys)
    for old_key in removed_keys:
        _reject_ambiguous_rename(store, old_key, added_keys)
    return renames


def find_renames(config: RootConfig, store: CheckpointStore, known_renames: Renames | None = None) -> Renames:
    """Return `known_renames`, or infer the renames if it is None. The next checkpoint stores the keys."""
    previous_keys = _load_previous_keys(store)
    configured_keys = set(_iter_configured_keys(config))
    renames = (
        _infer_renames(store, previous_keys, configured_keys) if known_renames is None else known_renames
    )
    for new_key, old_key in renames.items():
        log.info("migrating the state of a renamed id", old=old_key.display_name, new=new_key.display_name)
    store.stage_statement("DELETE FROM components", [()])
    store.stage_statement(_INSERT_STATEMENT, list(configured_keys))
    return renames
