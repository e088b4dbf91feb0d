"""The options of the `health` processor. `otelproc check` and `otelproc bundle` read them too."""

from typing import Annotated

from pydantic import AfterValidator

from otelproc.component import EventConfig, PositiveDuration
from otelproc.extensions.cluster_config import Hostlist
from otelproc.health import gpu_rules, node_rules
from otelproc.health.thresholds import HealthThresholds
from otelproc.processors.health.commands import ActiveTestConfig, Argv, ExternalCommandConfig


def _validate_check_name(name: str) -> str:
    check_names = dict.fromkeys((*node_rules.CHECKS, *gpu_rules.CHECKS))
    if name not in check_names:
        raise ValueError(f"must be one of {', '.join(check_names)}")
    return name


class HealthConfig(HealthThresholds, EventConfig):
    nodes: Hostlist = ""
    """Only the nodes in this hostlist are checked, and they fail the `silent` check even if they have never
    sent a sample. By default, every node that sends samples is checked."""
    ignore_nodes: Hostlist = ""
    """The nodes in this hostlist are not checked."""
    skip: tuple[Annotated[str, AfterValidator(_validate_check_name)], ...] = ()
    """The checks with these names are disabled."""
    retention: PositiveDuration = 400 * 86400
    """A finding stays in the history for this duration after it has ended."""
    tests: dict[str, ActiveTestConfig] = {}
    """`otelproc check --local` runs these active tests. Each key is the name of a test in the report."""
    power_command: Argv | None = None
    """`otelproc check --reboot` runs this command to power-cycle an unreachable node. `{node}` is replaced by
    the node's name."""
    bundle: dict[str, ExternalCommandConfig] = {}
    """`otelproc bundle` runs these commands, and archives the output and the created files of each under its
    key."""
