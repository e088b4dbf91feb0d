"""Generate the dashboards in config/grafana/dashboards.

Queries join readings with slurm_gpu_allocation by GPU, so they require no job attributes on the readings.
Behind the label proxy, the Job and User dashboards can read only series that have `username`.
"""

from collections.abc import Callable
from pathlib import Path

from grafana import (
    build_graph,
    build_heatmap,
    build_label_stat,
    build_query_variable,
    build_stat,
    build_table,
    build_text_variable,
    render_dashboard,
)

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "config/grafana/dashboards"
GPU_LABELS = "slurm_node, gpu, slice"
RUN_LABELS = "slurm_cluster, job_id, job_name, username, restart"
GPU_LEGEND = "{{slurm_node}} {{gpu}} {{slice}}"
CLUSTER_MATCHER = 'slurm_cluster="$cluster"'
JOB_LINK = (
    "job_id",
    "/d/otelproc-job?var-datasource=${datasource}&var-cluster=${__data.fields.slurm_cluster}"
    "&var-job=${__data.fields.job_id}&from=${__data.fields.Start.numeric}&to=${__data.fields.End.numeric}",
)

type CounterQueryBuilder = Callable[[str, str, str], str]
"""Builds a query from a counter's name, label matchers and grouping labels."""


def build_cluster_variable(metric_name: str = "slurm_gpu_allocation") -> object:
    return build_query_variable(
        "cluster", f"label_values({metric_name}, slurm_cluster)", is_multi_value=False
    )


def select_job_readings(metric_name: str, matchers: str) -> str:
    """Select the readings of the GPUs that are allocated to the jobs in `matchers`."""
    readings = f"max by ({GPU_LABELS}) (slurm_gpu_{metric_name}{{{CLUSTER_MATCHER}}})"
    return f"{readings} and on ({GPU_LABELS}) slurm_gpu_allocation{{{matchers}}}"


def select_health_level(matchers: str) -> str:
    """Select the highest health level of each GPU of the jobs in `matchers`, ignoring 3 (unknown)."""
    levels = f"max by ({GPU_LABELS}) (slurm_gpu_health{{{CLUSTER_MATCHER}}} < 3)"
    return f"{levels} and on ({GPU_LABELS}) slurm_gpu_allocation{{{matchers}}}"


def select_cgroup_readings(original_query: str, recorded_query: str) -> str:
    """Fall back to the series of recording-rules.yaml, because the original series have no `username`."""
    return f"max by (slurm_node) ({original_query}) or max by (slurm_node) ({recorded_query})"


def sum_final_values(counter: str, matchers: str, group_by: str = "") -> str:
    """Sum the last values of `counter` in the dashboard's time range."""
    return f"sum by ({group_by}) (max_over_time(slurm_job_gpu_{counter}_total{{{matchers}}}[$__range]))"


def sum_increases(counter: str, matchers: str, group_by: str = "") -> str:
    """Sum the increase of `counter` in the dashboard's time range.

    PromQL's `increase` extrapolates. These counters start at 0 and never reset, so max - min is exact.
    """
    window = f"(slurm_job_gpu_{counter}_total{{{matchers}}}[$__range])"
    return f"sum by ({group_by}) (max_over_time{window} - min_over_time{window})"


def build_ratio_query(
    sum_counter: CounterQueryBuilder,
    numerator_name: str,
    denominator_name: str,
    matchers: str,
    group_by: str = "",
) -> str:
    """Allocated time advances in whole seconds and observed time does not, so the quotient can exceed 1."""
    numerator = sum_counter(f"{numerator_name}_seconds", matchers, group_by)
    denominator = sum_counter(f"{denominator_name}_seconds", matchers, group_by)
    return f"clamp_max({numerator} / ({denominator} > 0), 1)"


def build_energy_query(sum_counter: CounterQueryBuilder, matchers: str, group_by: str = "") -> str:
    """Return the energy in kWh. The result is empty, rather than 0, if there were no readings."""
    energy_joules = sum_counter("energy_joules", matchers, group_by)
    metered_seconds = sum_counter("metered_seconds", matchers, group_by)
    return f"({energy_joules} and {metered_seconds} > 0) / 3.6e6"


def build_job_table(title: str, matchers: str, row_limit: int) -> object:
    most_idle_jobs = f"topk({row_limit}, {sum_increases('idle_seconds', matchers, RUN_LABELS)})"
    end_times = f"max by ({RUN_LABELS}) (max_over_time(slurm_job_end_time_seconds{{{matchers}}}[$__range]))"
    start_times = (
        f"max by ({RUN_LABELS}) (max_over_time(slurm_job_start_time_seconds{{{matchers}}}[$__range]))"
    )
    columns = {
        "Idle GPU-hours": ("short", f"{sum_increases('idle_seconds', matchers, RUN_LABELS)} / 3600"),
        "GPU-hours": ("short", f"{sum_increases('allocated_seconds', matchers, RUN_LABELS)} / 3600"),
        "Utilization": (
            "percentunit",
            build_ratio_query(sum_increases, "busy", "observed", matchers, RUN_LABELS),
        ),
        "Coverage": (
            "percentunit",
            build_ratio_query(sum_increases, "observed", "allocated", matchers, RUN_LABELS),
        ),
        "Start": ("dateTimeAsIso", f"{start_times} * 1000"),
        "End": ("dateTimeAsIso", f"{end_times} * 1000 + 1000"),
    }
    filtered_columns = {
        heading: (unit, f"({query}) and {most_idle_jobs}") for heading, (unit, query) in columns.items()
    }
    return build_table(title, filtered_columns, link=JOB_LINK)


def build_top_usage_table(title: str, matchers: str, group_by: str) -> object:
    gpu_seconds = sum_increases("allocated_seconds", matchers, group_by)
    return build_table(title, {"GPU-hours": ("short", f"topk(20, {gpu_seconds} / 3600)")}, 12)


def render_job_dashboard() -> str:
    job_matchers = f'{CLUSTER_MATCHER}, job_id="$job"'
    matchers = f'{job_matchers}, slurm_node=~"$node", gpu=~"$gpu"'
    job_gpus = f"max_over_time(slurm_job_gpu_allocated_seconds_total{{{job_matchers}}}[$__range])"
    memory_peak = f"max_over_time(slurm_job_gpu_memory_peak_bytes{{{matchers}}}[$__range])"
    start_time = f"max by (restart) (max_over_time(slurm_job_start_time_seconds{{{job_matchers}}}[$__range]))"
    end_time = f"max by (restart) (max_over_time(slurm_job_end_time_seconds{{{job_matchers}}}[$__range]))"
    variables = [
        build_cluster_variable(),
        build_text_variable("job", "Job ID"),
        build_query_variable("node", f"label_values(slurm_gpu_allocation{{{job_matchers}}}, slurm_node)"),
        build_query_variable("gpu", f"label_values(slurm_gpu_allocation{{{job_matchers}}}, gpu)"),
    ]
    gpu_columns = {
        "Idle": (
            "percentunit",
            build_ratio_query(sum_final_values, "idle", "observed", matchers, GPU_LABELS),
        ),
        "Utilization": (
            "percentunit",
            build_ratio_query(sum_final_values, "busy", "observed", matchers, GPU_LABELS),
        ),
        "Coverage": (
            "percentunit",
            build_ratio_query(sum_final_values, "observed", "allocated", matchers, GPU_LABELS),
        ),
        "Peak memory": ("bytes", f"max by ({GPU_LABELS}) ({memory_peak})"),
        "Energy": ("kwatth", build_energy_query(sum_final_values, matchers, GPU_LABELS)),
    }
    # These series have no cluster label if the `node` receiver's process does not know its cluster.
    cgroup_matchers = 'slurm_cluster=~"$cluster|", job_id="$job", slurm_node=~"$node"'
    cpus_used = select_cgroup_readings(
        f"rate(slurm_job_cpu_seconds_total{{{cgroup_matchers}}}[$__rate_interval])",
        f"avg_over_time(job_node:slurm_job_cpu_seconds:irate5m{{{cgroup_matchers}}}[$__rate_interval])",
    )
    host_memory = {
        "{{slurm_node}} " + name: select_cgroup_readings(
            f"slurm_job_memory_{name}_bytes{{{cgroup_matchers}}}",
            f"job_node:slurm_job_memory_{name}_bytes:max{{{cgroup_matchers}}}",
        )
        for name in ("used", "limit")
    }
    panels = [
        build_label_stat("User", "username", job_gpus),
        build_label_stat("Account", "account", job_gpus),
        build_label_stat("Partition", "partition", job_gpus),
        build_stat("Nodes", "none", f"count(group by (slurm_node) ({job_gpus}))"),
        build_stat("GPUs", "none", f"count(group by ({GPU_LABELS}, slurm_index) ({job_gpus}))"),
        build_stat("Run time", "s", f"sum({end_time} - {start_time})"),
        build_stat(
            "Mean utilization",
            "percentunit",
            build_ratio_query(sum_final_values, "busy", "observed", matchers),
        ),
        build_stat(
            "Idle time", "percentunit", build_ratio_query(sum_final_values, "idle", "observed", matchers)
        ),
        build_stat(
            "Coverage", "percentunit", build_ratio_query(sum_final_values, "observed", "allocated", matchers)
        ),
        build_stat("Peak memory", "bytes", f"max({memory_peak})"),
        build_stat("Energy", "kwatth", build_energy_query(sum_final_values, matchers)),
        build_stat(
            "Energy coverage",
            "percentunit",
            build_ratio_query(sum_final_values, "metered", "allocated", matchers),
        ),
        build_heatmap("Utilization by GPU", GPU_LEGEND, select_job_readings("utilization_ratio", matchers)),
        build_table("Usage by GPU", gpu_columns, 12),
        build_graph("CPUs used", "short", {"{{slurm_node}}": cpus_used}),
        build_graph("Host memory", "bytes", host_memory),
        build_graph("Memory", "bytes", {GPU_LEGEND: select_job_readings("memory_used_bytes", matchers)}),
        build_graph("Power", "watt", {GPU_LEGEND: select_job_readings("power_watts", matchers)}),
        build_graph(
            "Temperature", "celsius", {GPU_LEGEND: select_job_readings("temperature_celsius", matchers)}
        ),
        build_graph("Clock", "hertz", {GPU_LEGEND: select_job_readings("clock_hertz", matchers)}),
    ]
    activity_panels = [
        build_graph(
            "SM activity", "percentunit", {GPU_LEGEND: select_job_readings("sm_activity_ratio", matchers)}
        ),
        build_graph(
            "Tensor activity",
            "percentunit",
            {GPU_LEGEND: select_job_readings("tensor_activity_ratio", matchers)},
        ),
        build_graph(
            "Highest health level (2 = critical)", "none", {GPU_LEGEND: select_health_level(matchers)}, 24
        ),
    ]
    return render_dashboard("job", "Job", "24h", variables, panels, {"Activity and errors": activity_panels})


def render_user_dashboard() -> str:
    matchers = f'{CLUSTER_MATCHER}, username=~"$user", account=~"$account"'
    variables = [
        build_cluster_variable(),
        build_query_variable("user", f"label_values(slurm_gpu_allocation{{{CLUSTER_MATCHER}}}, username)"),
        build_query_variable(
            "account", f'label_values(slurm_gpu_allocation{{{CLUSTER_MATCHER}, username=~"$user"}}, account)'
        ),
    ]
    panels = [
        build_stat("GPU-hours", "short", f"{sum_increases('allocated_seconds', matchers)} / 3600", 6),
        build_stat("Idle GPU-hours", "short", f"{sum_increases('idle_seconds', matchers)} / 3600", 5),
        build_stat("Energy", "kwatth", build_energy_query(sum_increases, matchers), 5),
        build_stat(
            "Mean utilization", "percentunit", build_ratio_query(sum_increases, "busy", "observed", matchers)
        ),
        build_stat(
            "Coverage", "percentunit", build_ratio_query(sum_increases, "observed", "allocated", matchers)
        ),
        build_graph(
            "Allocated GPUs",
            "short",
            {"{{username}}": f"sum by (username) (slurm_gpu_allocation{{{matchers}}})"},
            24,
        ),
        build_job_table("Jobs by idle GPU-hours", matchers, 200),
    ]
    return render_dashboard("user", "User", "7d", variables, panels)


def render_cluster_dashboard() -> str:
    matchers = f'{CLUSTER_MATCHER}, partition=~"$partition"'
    utilization = f"max by ({GPU_LABELS}) (slurm_gpu_utilization_ratio{{{CLUSTER_MATCHER}}})"
    job_utilization = select_job_readings("utilization_ratio", matchers)
    allocated_gpus = f"group by ({GPU_LABELS}, slurm_index) (slurm_gpu_allocation{{{matchers}}})"
    gpu_counts = {
        "Reporting": f"count({utilization})",
        "Allocated": f"count({allocated_gpus}) or vector(0)",
        "Allocated and active": f"count(({job_utilization}) >= 0.01) or vector(0)",
        "Allocated but idle": f"count(({job_utilization}) < 0.01) or vector(0)",
    }
    allocations = f"slurm_gpu_allocation{{{CLUSTER_MATCHER}}}"
    active_without_job = f"count({utilization} >= 0.01 unless on ({GPU_LABELS}) {allocations}) or vector(0)"
    power = f"sum(slurm_gpu_power_watts{{{CLUSTER_MATCHER}}})"
    variables = [
        build_cluster_variable(),
        build_query_variable(
            "partition", f"label_values(slurm_gpu_allocation{{{CLUSTER_MATCHER}}}, partition)"
        ),
    ]
    panels = [
        *(build_stat(title, "none", query) for title, query in gpu_counts.items()),
        build_stat("Power", "watt", power),
        build_stat(
            "Active without a job", "percentunit", f"({active_without_job}) / count({utilization} >= 0.01)"
        ),
        build_graph("GPUs", "short", gpu_counts),
        build_graph("Power over time", "watt", {"All GPUs": power}),
        build_heatmap("Utilization by node", "{{slurm_node}}", f"avg by (slurm_node) ({utilization})", 24),
        build_top_usage_table("Top users", matchers, "username"),
        build_top_usage_table("Top accounts", matchers, "account"),
        build_job_table("Least efficient jobs", matchers, 20),
        build_graph(
            "Findings by check",
            "short",
            {"{{check}}": f"count by (check) (slurm_gpu_health{{{CLUSTER_MATCHER}}} > 0 < 3)"},
            24,
        ),
    ]
    return render_dashboard("cluster", "Cluster", "24h", variables, panels)


def render_health_dashboard() -> str:
    matchers = f'{CLUSTER_MATCHER}, slurm_node=~"$node"'
    level = f"max by ({GPU_LABELS}, check) (slurm_gpu_health{{{matchers}}})"

    def count_nodes(condition: str) -> str:
        return f"count(group by (slurm_node) ({level} {condition})) or vector(0)"

    def sum_slurm_metric(metric_name: str, group_by: str, extra_matchers: str = "") -> str:
        # Each replica reports the whole cluster, so `max` removes the duplicates.
        selector = f"slurm_{metric_name}{{{CLUSTER_MATCHER}{extra_matchers}}}"
        return f"sum by ({group_by}) (max without (job, instance, replica) ({selector}))"

    nodes_without_data = f'count(slurm_gpu_health{{{matchers}, check="silent"}} > 0 < 3) or vector(0)'
    pending_matcher = ', state="pending"'
    affected_allocations = f"slurm_gpu_allocation{{{matchers}}} and on ({GPU_LABELS}) ({level} == 2)"
    variables = [
        build_cluster_variable("slurm_gpu_health"),
        build_query_variable("node", f"label_values(slurm_gpu_health{{{CLUSTER_MATCHER}}}, slurm_node)"),
    ]
    panels = [
        build_stat("Nodes checked", "none", count_nodes("< 3"), 6),
        build_stat("Nodes with a critical finding", "none", count_nodes("== 2"), 6),
        build_stat("Nodes with a warning", "none", count_nodes("== 1"), 6),
        build_stat("Nodes without data", "none", nodes_without_data, 6),
        build_table("Findings (2 = critical)", {"Level": ("none", f"{level} > 0 < 3")}, 12),
        build_table(
            "Running jobs on critical GPUs",
            {"GPUs": ("short", f"sum by ({RUN_LABELS}) ({affected_allocations})")},
            12,
        ),
        build_graph("Findings by check", "short", {"{{check}}": f"count by (check) ({level} > 0 < 3)"}),
        build_table(
            "Checks without input",
            {"Nodes": ("short", f"count by (check) (min by (slurm_node, check) ({level}) == 3)")},
            12,
        ),
    ]
    slurm_panels = [
        build_graph(
            "Nodes by state",
            "short",
            {"{{state}} {{reason}}": sum_slurm_metric("cluster_nodes", "state, reason")},
        ),
        build_graph("GPUs by state", "short", {"{{state}}": sum_slurm_metric("cluster_gpus", "state")}),
        build_graph(
            "Pending GPUs",
            "short",
            {"{{partition}}": sum_slurm_metric("queue_gpus", "partition", pending_matcher)},
        ),
        build_graph(
            "Longest wait",
            "s",
            {"{{partition}}": sum_slurm_metric("queue_longest_wait_seconds", "partition")},
        ),
    ]
    return render_dashboard("health", "Health", "24h", variables, panels, {"Slurm": slurm_panels})


def render_service_dashboard() -> str:
    def build_selector(name: str) -> str:
        return f'otelproc_{name}{{instance=~"$instance"}}'

    def sum_rates(name: str, group_by: str = "") -> str:
        return f"sum by ({group_by}) (rate({build_selector(f'{name}_total')}[$__rate_interval]))"

    queue_usage = f"{build_selector('queue_bytes')} / {build_selector('queue_capacity_bytes')}"
    panels = [
        build_stat(
            "Attribution coverage", "percentunit", f"min({build_selector('attribution_coverage_ratio')})", 6
        ),
        build_stat("Time since last successful poll", "s", f"max({build_selector('ledger_age_seconds')})", 6),
        build_stat("Highest queue usage", "percentunit", f"max({queue_usage})", 6),
        build_stat(
            "Token expires in",
            "s",
            f"min({build_selector('slurm_token_expiry_timestamp_seconds')}) - time()",
            6,
        ),
        build_graph(
            "Points", "cps", {stage: sum_rates(f"{stage}_points") for stage in ("accepted", "added", "sent")}
        ),
        build_graph("Dropped points", "cps", {"{{reason}}": sum_rates("dropped_points", "reason")}),
        build_graph(
            "GPU points by state", "cps", {"{{state}} {{reason}}": sum_rates("gpu_points", "state, reason")}
        ),
        build_graph("Slurm polls", "cps", {"{{result}}": sum_rates("slurm_polls", "result")}),
        build_graph("Queue usage", "percentunit", {"{{queue}}": f"max by (queue) ({queue_usage})"}),
        build_graph(
            "Oldest queued record",
            "s",
            {"{{queue}}": f"max by (queue) ({build_selector('queue_age_seconds')})"},
        ),
    ]
    variables = [build_query_variable("instance", "label_values(otelproc_queue_bytes, instance)")]
    return render_dashboard("itself", "otelproc", "6h", variables, panels)


DASHBOARDS = {
    "job": render_job_dashboard,
    "user": render_user_dashboard,
    "cluster": render_cluster_dashboard,
    "health": render_health_dashboard,
    "itself": render_service_dashboard,
}

if __name__ == "__main__":
    for name, render_json in DASHBOARDS.items():
        (OUTPUT_DIRECTORY / f"{name}.json").write_text(render_json())
