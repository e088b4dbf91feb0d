"""Typed caches for data that is derived from a batch's shared objects.

A cache lives exactly as long as the object that holds it, so a value must not refer back to that object.
Losing an entry may change speed only: state that affects the output belongs to the component.
"""

from typing import Protocol, cast


class CacheKey[Value]:
    """Identifies one cache entry, and declares its type. Keys are compared by identity."""

    __slots__ = ()


class DerivedCache(Protocol):
    def get[Value](self, key: CacheKey[Value], /) -> Value | None: ...

    def __setitem__[Value](self, key: CacheKey[Value], value: Value, /) -> None: ...


def create_cache() -> DerivedCache:
    """Return a plain dictionary, so that the types cost nothing at run time."""
    return cast(DerivedCache, {})
