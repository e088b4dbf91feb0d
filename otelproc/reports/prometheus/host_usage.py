"""Read a run's CPU time and peak host memory on each node from the per-job cgroup series in Prometheus."""

from otelproc.accounting.records import NodeHostUsage, RunRecord
from otelproc.reports.prometheus.client import PrometheusClient, build_selector
from otelproc.slurm.cgroup_metrics import CPU_SECONDS_METRIC, MEMORY_USED_METRIC


def fetch_host_usage(prometheus: PrometheusClient, record: RunRecord) -> dict[str, NodeHostUsage]:
    """Return the value for `record.host_usage_by_node`."""
    run = record.run
    # Allocations are half-open intervals, so a sample at the end time is not this run's.
    until_seconds = record.end_seconds if record.is_running else record.end_seconds - 0.001
    window_ms = round((until_seconds - run.start) * 1000)
    if window_ms <= 0:
        return {}
    conditions = [
        # The series have no cluster label if the receiver's process does not know its cluster.
        ("cluster", [run.cluster, ""]),
        ("job_id", [run.attributes.job_id]),
        ("slurm_node", sorted({gpu.node for gpu in record.gpus})),
    ]

    def fetch_values_by_node(vector: str) -> dict[str, float]:
        result = prometheus.query_instant(f"max by (slurm_node) ({vector})", until_seconds)
        return {labels.get("slurm_node", ""): value for labels, value in result}

    cpu_samples = f"{build_selector(CPU_SECONDS_METRIC, conditions)}[{window_ms}ms]"
    memory_samples = f"{build_selector(MEMORY_USED_METRIC, conditions)}[{window_ms}ms]"
    # `increase` extrapolates, so it is used only for a counter whose maximum is not its total.
    cpu_seconds = fetch_values_by_node(
        f"(increase({cpu_samples}) and resets({cpu_samples}) > 0) or max_over_time({cpu_samples})"
    )
    memory_peaks = fetch_values_by_node(f"max_over_time({memory_samples})")
    return {
        node: NodeHostUsage(cpu_seconds.get(node), memory_peaks.get(node))
        for node in cpu_seconds | memory_peaks
    }
