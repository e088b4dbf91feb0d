"""The thresholds, times and persistent state that a rule receives with its input values."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from otelproc.health.thresholds import HealthThresholds

WEEK_SECONDS = 7 * 86400


class RuleContext(NamedTuple):
    thresholds: HealthThresholds
    time_seconds: float
    previous_time_seconds: float
    """The time of the previous sample of this GPU or node, or 0 if this sample is the first."""
    rule_state: dict[str, float]
    """State that persists between samples. It is checkpointed, so its keys must not be renamed."""
    peer_rule_states: Sequence[Mapping[str, float]] = ()
    """The `rule_state` of each other GPU of the same model on the node."""
    boot_time_seconds: float = 0
    """The time of the node's last boot, according to Slurm."""

    def track_counter_increase(self, key: str, count: float) -> float:
        """Store `count` under `key`, and return its increase. The first value and a reset return 0."""
        previous_count = self.rule_state.get(key, count)
        self.rule_state[key] = count
        return max(0, count - previous_count)

    def track_weekly_maximum(self, key: str, value: float) -> float:
        """Return the maximum value of `key`. After a week below the maximum, `value` replaces it."""
        decrease_time_key = f"{key} fell"
        if (
            value >= self.rule_state.get(key, 0)
            or self.time_seconds - self.rule_state.setdefault(decrease_time_key, self.time_seconds)
            > WEEK_SECONDS
        ):
            self.rule_state[key] = float(value)
            self.rule_state.pop(decrease_time_key, None)
        return self.rule_state[key]
