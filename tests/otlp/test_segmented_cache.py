"""Tests the memory bound of the decoder's segmented cache."""

import pytest

from otelproc.pdata import segmented_cache


def test_evict_idle_limits_the_number_of_evicted_hashes(monkeypatch: pytest.MonkeyPatch) -> None:
    max_hash_count = 10
    monkeypatch.setattr(segmented_cache, "_MAX_EVICTED_HASHES", max_hash_count)
    cache = segmented_cache.SegmentedCache[str](probation_bytes=100, protected_bytes=100)

    # Probation never overflows, so only `evict_idle` evicts these single-use keys.
    for key in range(3 * max_hash_count):
        cache.put(key, "value", size_bytes=1)
        cache.evict_idle()

    assert len(cache._evicted_hashes) <= max_hash_count
