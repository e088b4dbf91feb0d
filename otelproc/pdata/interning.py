"""Deduplication of equal immutable values, which thousands of nodes would otherwise each hold a copy of."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Protocol, cast


class Interner(Protocol):
    def __call__[Value: Hashable](self, value: Value, /) -> Value: ...


def create_interner(max_size: int = 4096) -> Interner:
    """Return a function that maps equal values to one object, for the `max_size` most recently used values.

    Each interner has its own pool, so that one caller's values cannot evict another's.
    """
    return cast(Interner, lru_cache(maxsize=max_size)(lambda value: value))
