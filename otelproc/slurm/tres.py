"""Parse TRES strings, such as `cpu=8,mem=64G,node=1,gres/gpu=2`."""

import re
from collections.abc import Mapping
from functools import lru_cache

_ENTRY_PATTERN = re.compile(r"(?:^|,)([^=,]+)=([0-9]{1,20}(?:\.[0-9]+)?)([KMGTP]?)(?=,|$)")
_SCALES_BY_SUFFIX = {suffix: 1024**exponent for exponent, suffix in enumerate(("", *"KMGTP"))}


@lru_cache(maxsize=1024)
def parse_tres(text: str) -> Mapping[str, float]:
    """Return each numeric entry, with memory in bytes. Slurm also abbreviates counts, such as 2K for 2048."""
    return {
        name: float(number) * _SCALES_BY_SUFFIX[suffix]
        for name, number, suffix in _ENTRY_PATTERN.findall(text)
    }


def count_gpus_by_type(text: str) -> dict[str, int]:
    """The key "" counts the GPUs whose type slurmdbd does not record."""
    entries = parse_tres(text)
    counts = {
        name.removeprefix("gres/gpu:"): round(count)
        for name, count in entries.items()
        if name.startswith("gres/gpu:") and count
    }
    untyped_count = round(entries.get("gres/gpu", 0)) - sum(counts.values())
    return counts | {"": untyped_count} if untyped_count > 0 else counts


def count_shared_units(text: str) -> dict[str, int]:
    """Return the nonzero counts of `shard` and `mps`."""
    entries = parse_tres(text)
    return {name: round(count) for name in ("shard", "mps") if (count := entries.get(f"gres/{name}"))}
