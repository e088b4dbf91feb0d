"""The effect of `skip` on health state from an earlier run."""

from otelproc.health.results import CRITICAL, CheckResult
from otelproc.health.sample_times import SampleTimes
from otelproc.health.state import EntityHealth, NodeHealth
from otelproc.health.store import HealthStore
from otelproc.runtime.tracked_map import InMemoryMap


def test_skipping_a_check_deletes_its_checkpointed_finding():
    gpu = EntityHealth(name="0")
    for check_name in ("ecc", "memory_repair"):
        gpu.apply_result(check_name, CheckResult(CRITICAL, "Failed."), time_seconds=100)
    health_by_node = InMemoryMap({"node1": NodeHealth(gpus={("uuid", ""): gpu})})

    HealthStore(health_by_node, SampleTimes.create_in_memory(), skipped_checks=("ecc",))

    assert list(gpu.active_findings) == ["memory_repair"]
    assert gpu.levels == {"memory_repair": CRITICAL}
