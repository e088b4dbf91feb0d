"""The RPC rate limit that `rl_enable` sets for each user. All otelproc processes of a user share it."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from otelproc.slurm import hostlist
from otelproc.slurm.conf_files import get_setting, read_optional_conf

_ASSUMED_NODE_COUNT = 1000


class RateLimit(NamedTuple):
    """The defaults of `burst_size` and `requests_per_second` are those of Slurm."""

    burst_size: int = 30
    requests_per_second: float = 2
    node_count: int = _ASSUMED_NODE_COUNT
    """The number of sidecars that may share the limit."""


def read_rate_limit(root: Path) -> RateLimit | None:
    """Return None only if slurm.conf is readable and sets no limit."""
    lines = read_optional_conf(root, "slurm.conf")
    if lines is None:
        return RateLimit()
    parameters = get_setting(lines, "slurmctldparameters").lower()
    if "rl_enable" not in parameters:
        return None
    options = {name: int(value) for name, value in re.findall(r"rl_(\w+)=([1-9][0-9]{0,8})", parameters)}
    node_count = 0
    for line in lines:
        with suppress(hostlist.HostlistError):
            node_count += len(hostlist.expand_hosts(line.get("nodename", "")))
    max_node_count = get_setting(lines, "maxnodecount")
    if max_node_count.isdecimal():
        node_count = max(node_count, int(max_node_count))
    return RateLimit(
        burst_size=options.get("bucket_size", 30),
        requests_per_second=options.get("refill_rate", 2) / options.get("refill_period", 1),
        node_count=node_count or _ASSUMED_NODE_COUNT,
    )


class TokenBucket:
    """A client-side estimate of the controller's token bucket."""

    def __init__(self, limit: RateLimit) -> None:
        self._limit = limit
        self._tokens = float(limit.burst_size)
        self._last_refill_seconds = 0.0

    def get_available_tokens(self, now_seconds: float) -> float:
        new_tokens = max(0, now_seconds - self._last_refill_seconds) * self._limit.requests_per_second
        self._tokens = min(self._limit.burst_size, self._tokens + new_tokens)
        self._last_refill_seconds = now_seconds
        return self._tokens

    def record_requests(self, count: int) -> None:
        self._tokens = max(0, self._tokens - count)
