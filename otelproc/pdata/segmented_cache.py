"""A scan-resistant cache for entries that are requested either in every scrape or only once.

An LRU cache handles both cases badly: single-use entries fill it, and a working set slightly above its
capacity always misses. Here a new entry starts in a small probation segment, and moves to the protected
segment when it is requested again. A full protected segment admits nothing until idle entries are evicted.
"""

from collections import OrderedDict
from collections.abc import Hashable

_MAX_EVICTED_HASHES = 200_000

type _Entry[Value] = tuple[Value, int]
"""A value and its size in bytes."""


class SegmentedCache[Value]:
    def __init__(self, probation_bytes: int, protected_bytes: int) -> None:
        self._probation_free_bytes = probation_bytes
        self._protected_free_bytes = protected_bytes
        self._probation: OrderedDict[Hashable, _Entry[Value]] = OrderedDict()
        self._evicted_hashes: set[int] = set()
        """The hashes of keys that were evicted from probation. Such a key skips probation when it recurs."""
        # The protected segment, divided by whether an entry was requested since the last `evict_idle`.
        self._active: dict[Hashable, _Entry[Value]] = {}
        self._idle: dict[Hashable, _Entry[Value]] = {}

    def get(self, key: Hashable) -> Value | None:
        entry = self._active.get(key)
        if entry is None:
            if entry := self._idle.pop(key, None):
                self._active[key] = entry
            elif entry := self._probation.pop(key, None):
                self._probation_free_bytes += entry[1]
                self._promote_entry(key, entry)
            else:
                return None
        return entry[0]

    def put(self, key: Hashable, value: Value, size_bytes: int, *, will_repeat: bool = False) -> None:
        """Store `value`. Call this only after `get(key)` returned None or an outdated value.

        If `will_repeat` is true, the entry skips probation.
        """
        if replaced_entry := self._active.pop(key, None):
            self._protected_free_bytes += replaced_entry[1]
        if will_repeat or hash(key) in self._evicted_hashes:
            self._promote_entry(key, (value, size_bytes))
            return
        self._probation[key] = (value, size_bytes)
        self._probation_free_bytes -= size_bytes
        while self._probation_free_bytes < 0:
            oldest_key, (_, freed_bytes) = self._probation.popitem(last=False)
            self._probation_free_bytes += freed_bytes
            self._record_eviction(oldest_key)

    def _record_eviction(self, key: Hashable) -> None:
        if len(self._evicted_hashes) >= _MAX_EVICTED_HASHES:
            self._evicted_hashes.clear()
        self._evicted_hashes.add(hash(key))

    def _promote_entry(self, key: Hashable, entry: _Entry[Value]) -> None:
        _, size_bytes = entry
        if size_bytes <= self._protected_free_bytes:
            self._protected_free_bytes -= size_bytes
            self._active[key] = entry

    def evict_idle(self) -> None:
        """Evict the entries that were not requested since the previous call, and all those in probation."""
        self._protected_free_bytes += sum(size_bytes for _, size_bytes in self._idle.values())
        self._idle = self._active
        self._active = {}
        for key, (_, size_bytes) in self._probation.items():
            self._probation_free_bytes += size_bytes
            self._record_eviction(key)
        self._probation.clear()
