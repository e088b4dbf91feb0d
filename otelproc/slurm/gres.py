"""Parse Slurm's GRES strings, which describe the GPUs of a node and those allocated to a job."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from otelproc.slurm.model import JobRecord

MAX_GPUS_PER_NODE = 1024
"""The limit includes MIG instances and other partitions of a GPU."""
_SHARED_GRES_NAMES = ("shard", "mps")
_ENTRY_PATTERN = re.compile(r"([^,()]++)(?:\(([^()]*+)\))?")
_COUNT_PATTERN = re.compile(r"[0-9]{1,9}")
_MIG_PROFILE_PATTERN = re.compile(r"\dg\.\d+gb")

type GpuShares = Mapping[int, float]
"""A job's share of each allocated GPU, by GRES index. The share is NaN if the shard size is unknown."""


class NodeGres(NamedTuple):
    gpu_types: tuple[str, ...] = ()
    """The type of each GPU, by GRES index."""
    shard_count: int = 0
    mps_count: int = 0
    shared_types: frozenset[str] = frozenset()
    """The GPU types that have shards or MPS, if the node's GRES names them."""

    @property
    def has_mig(self) -> bool:
        return any(map(_MIG_PROFILE_PATTERN.search, set(self.gpu_types)))


def _iter_entries(text: str) -> Iterator[tuple[str, str, int, str]]:
    """Yield the name, type, count and parenthesized detail of each gpu, shard and mps entry.

    Up to 25.11, Slurm prints the type of an untyped GPU with CPU affinity as `(null)`.
    """
    for specification, detail in _ENTRY_PATTERN.findall(text.replace(":(null)", "")):
        name, *fields = specification.strip().split(":")
        if name != "gpu" and name not in _SHARED_GRES_NAMES:
            continue
        count = 1
        if fields and _COUNT_PATTERN.fullmatch(fields[-1]):
            count = int(fields.pop())
        elif detail.startswith("CNT:") and _COUNT_PATTERN.fullmatch(detail[4:]):
            count = int(detail[4:])
        gpu_type = fields[0] if fields else ""
        yield name, gpu_type, count, detail


@lru_cache(maxsize=1024)
def parse_node_gres(text: str) -> NodeGres:
    gpu_types: list[str] = []
    shared_counts = dict.fromkeys(_SHARED_GRES_NAMES, 0)
    shared_types = set()
    for name, gpu_type, count, _ in _iter_entries(text):
        if name == "gpu":
            gpu_types += [gpu_type] * min(count, MAX_GPUS_PER_NODE - len(gpu_types))
        else:
            shared_counts[name] += count
            shared_types.add(gpu_type)
    return NodeGres(
        gpu_types=tuple(gpu_types),
        shard_count=shared_counts["shard"],
        mps_count=shared_counts["mps"],
        shared_types=frozenset(shared_types - {""}),
    )


@lru_cache(maxsize=4096)
def count_gres_units(text: str) -> int:
    """Return the total of GPUs, shards and MPS shares in a job's GRES detail or a node's `gres_used`."""
    return sum(count for _, _, count, _ in _iter_entries(text))


@lru_cache(maxsize=4096)
def count_gpus_by_type(text: str) -> Counter[str]:
    """Count whole GPUs, excluding shards. The result is cached, so callers must not modify it."""
    counts: Counter[str] = Counter()
    for name, gpu_type, count, _ in _iter_entries(text):
        if name == "gpu":
            counts[gpu_type] += count
    return counts


def _parse_indices(text: str) -> list[int]:
    indices: list[int] = []
    for range_text in text.split(","):
        low, _, high = range_text.partition("-")
        index_range = range(int(low), int(high or low) + 1)
        if not index_range or index_range.stop > MAX_GPUS_PER_NODE or len(indices) > MAX_GPUS_PER_NODE:
            raise ValueError(f"invalid GRES index range {range_text!r}")
        indices += index_range
    return indices


def _find_shard_indices(gpu_count: int, gpu_type: str, node: NodeGres) -> Sequence[int]:
    """Return the GRES indices of the `gpu_count` GPUs that a shard list describes."""
    for candidate_types in ({gpu_type}, node.shared_types):
        indices = [index for index, name in enumerate(node.gpu_types) if name in candidate_types]
        if len(indices) == gpu_count:
            return indices
    return range(gpu_count)


def _parse_shard_list(detail: str, gpu_type: str, node: NodeGres) -> GpuShares:
    """Parse `used/total` for each GPU that has shards. A node lists each type's GPUs separately.

    From 26.05 a node shows `-` as the used count of a GPU that is allocated whole.
    """
    fractions = [fraction.replace("-/", "0/").split("/") for fraction in detail.split(",")]
    indices = _find_shard_indices(len(fractions), gpu_type, node)
    return {
        index: min(int(used) / int(total), 1.0)
        for index, (used, total) in zip(indices, fractions, strict=True)
        if int(used) > 0
    }


def _compute_share(name: str, units_per_gpu: float, node: NodeGres) -> float:
    """Return the fraction of one GPU that `units_per_gpu` units of the GRES `name` represent."""
    if name == "gpu":
        return 1.0
    node_unit_count = node.shard_count if name == "shard" else node.mps_count
    if not (node_unit_count and node.gpu_types):
        return math.nan
    return min(units_per_gpu * len(node.gpu_types) / node_unit_count, 1.0)


@lru_cache(maxsize=4096)
def parse_gpu_shares(text: str, node: NodeGres) -> GpuShares | None:
    """Parse one entry of a job's `gres_detail`. Return None if it has GPUs but does not identify them."""
    shares: dict[int, float] = {}
    try:
        for name, gpu_type, count, detail in _iter_entries(text):
            if count == 0:
                continue
            if detail.startswith("IDX:"):
                indices = _parse_indices(detail[4:])
                shares |= dict.fromkeys(indices, _compute_share(name, count / len(indices), node))
            elif shard_shares := _parse_shard_list(detail, gpu_type, node):
                shares |= shard_shares
            else:
                return None
    except ValueError, ZeroDivisionError:
        return None
    return shares


def get_gres_by_host(job: JobRecord, hosts: Sequence[str]) -> dict[str, str] | None:
    """Pair `hosts`, the expansion of `job.nodes`, with `job.gres_detail`. Return None if that is ambiguous.

    Shrinking a job sorts `nodes` by name and leaves `gres_detail` in the order of allocation.
    """
    is_reordered = job.resize_seconds >= job.run.start and len(set(job.gres_detail)) > 1
    if is_reordered or len(job.gres_detail) != len(hosts):
        return None
    return dict(zip(hosts, job.gres_detail, strict=True))
