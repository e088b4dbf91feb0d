"""The interface through which packages without I/O keep state in the checkpoint."""

from abc import abstractmethod
from collections.abc import MutableMapping


class TrackedMap[Key, Value](MutableMapping[Key, Value]):
    """A mapping that is saved incrementally. It cannot detect that a value was modified in place."""

    @abstractmethod
    def mark_changed(self, key: Key) -> None:
        """Include the value of `key` in the next checkpoint. Do nothing if `key` is absent."""


class InMemoryMap[Key, Value](dict[Key, Value], TrackedMap[Key, Value]):
    """A TrackedMap for callers that have no checkpoint."""

    def mark_changed(self, key: Key) -> None:
        pass
