"""Measure the CPU time of Slurm discovery: python benchmarks/discovery.py [NODE_COUNT].

No request is sent, because the scrape loops wait for a clock whose verification never ends.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

from otelproc import process
from otelproc.component import Context
from otelproc.component.context import ServiceResources
from otelproc.extensions.cluster_config import SlurmConfig
from otelproc.extensions.cluster_state import ClusterState
from otelproc.receivers.prometheus.receiver import PrometheusReceiver
from otelproc.runtime.clock import Clock
from otelproc.slurm.model import NodeStatus, PollResult, SlurmNode
from otelproc.storage.checkpoint_store import CheckpointStore
from otelproc.telemetry.metrics import Telemetry

PHASE_SECONDS = 3
SCRAPE_CONFIG = {"job_name": "gpus", "slurm_sd_configs": [{"port": 9400, "fallback_ports": [5000]}]}


class UnverifiedClock(Clock):
    async def wait_until_verified(self) -> None:
        await asyncio.Event().wait()


def apply_node_list(cluster: ClusterState, node_count: int) -> None:
    status = NodeStatus(states=frozenset(["IDLE"]), partitions=("batch",))
    statuses = {
        SlurmNode(
            f"n{index}", f"n{index}", f"127.1.{index // 256}.{index % 256}", "gpu:h100:8", is_described=True
        ): status
        for index in range(node_count)
    }
    now_ns = time.time_ns()
    cluster.poller.apply_poll(PollResult(now_ns, now_ns, [], statuses, cluster="bench"))
    cluster.poller.poll_counts["ok"] += 1


async def measure_discovery(store: CheckpointStore, node_count: int) -> None:
    resources = ServiceResources(store, Telemetry(), UnverifiedClock())
    cluster = ClusterState(SlurmConfig(metadata_source="slurmctld"), Context(resources, "slurm"))
    config = PrometheusReceiver.Config.model_validate({"config": {"scrape_configs": [SCRAPE_CONFIG]}})
    receiver = PrometheusReceiver(config, Context(resources, "prometheus", is_receiver=True), [cluster])
    task = asyncio.create_task(receiver.run())
    phases = {
        "the first node list": node_count,
        "an unchanged node list": node_count,
        "one added node": node_count + 1,
    }
    for description, listed_count in phases.items():
        apply_node_list(cluster, listed_count)
        start_seconds = time.process_time()
        await asyncio.sleep(PHASE_SECONDS)
        cpu_ms = (time.process_time() - start_seconds) * 1000
        if task.done():
            task.result()
        task_count = len(asyncio.all_tasks())
        print(f"{listed_count:,} nodes, {description}: {cpu_ms:.0f} ms of CPU, {task_count:,} tasks")
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    await receiver.stop()


def main(node_count: int) -> None:
    process._configure_memory_management()
    with tempfile.TemporaryDirectory() as directory:
        store = CheckpointStore(Path(directory))
        asyncio.run(measure_discovery(store, node_count))
        store.close()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 12_500)
