"""The type, unit and meaning of each field of the reports and the log records."""

from typing import NamedTuple


class FieldDescription(NamedTuple):
    type_name: str
    meaning: str


_TIME = "number, Unix seconds"
_RATIO = "number, 0 to 1"
_QUANTITIES = {
    "utilization": (_RATIO, "utilization"),
    "power": ("number, watts", "power draw"),
    "clock": ("number, hertz", "compute clock"),
    "memory": ("number, bytes", "GPU memory use"),
    "sm_activity": (_RATIO, "share of active multiprocessors"),
    "tensor_activity": (_RATIO, "tensor core activity"),
}
_STATISTICS = {"min": "lowest", "mean": "mean", "max": "highest"}

_FIELDS = {
    "account": ("string", "The job's Slurm account."),
    "allocated": ("integer", "The number of listed GPUs that a job holds."),
    "array_job_id": ("string", "The id of the job's array."),
    "array_task_id": ("string", "The job's index in its array."),
    "check": ("string", "The name of the [check](health.md#checks)."),
    "checked": ("object", "The time of each node's last check, in Unix seconds."),
    "clock": ("number, hertz", "The latest compute clock."),
    "cluster": ("string", "The name of the Slurm cluster."),
    "co2_kg": ("number, kilograms", "The CO2 for that energy, at the configured rate."),
    "coordinated_accounts": ("list of strings", "The accounts that a restricted report includes in full."),
    "cost": ("number", "The cost at the configured prices, if all of the usage has a price."),
    "currency": ("string", "The currency of the cost."),
    "coverage": (_RATIO, "The share of the allocated time that has utilization samples."),
    "elapsed": ("number, seconds", "The length of the run so far."),
    "end": (_TIME, "The time at which the run ended."),
    "energy_coverage": (_RATIO, "The share of the allocated time that the energy covers."),
    "energy_is_estimate": ("boolean", "Whether a card's energy had to be split among slices or jobs."),
    "energy_kwh": ("number, kilowatt-hours", "The energy that the GPUs used."),
    "exit_code": ("string", "The exit code and the signal, as `sacct` prints them."),
    "finding": ("string", "The description of the health finding."),
    "gpu": ("string", "The exporter's index of the GPU. In a report, a slice follows a slash."),
    "gpu_hours": ("number, GPU-hours", "The time for which the GPUs were allocated."),
    "gpu_type": ("string", "Slurm's GRES type."),
    "gpus": ("integer", "The number of GPUs."),
    "heard": ("list of strings", "The nodes that send samples."),
    "idle": ("integer", "The number of those that are idle."),
    "idle_gpu_hours": ("number, GPU-hours", "The covered time in which the GPUs were idle."),
    "idle_seconds": ("number, seconds", "The time for which the job has been idle."),
    "is_complete": ("boolean", "False if the period overlaps a [gap](accounting.md#corrections-from-sacct)."),
    "is_end_unknown": ("boolean", "Whether the run ended while otelproc could not observe it."),
    "job": ("string", "The job's id as `squeue` shows it, such as `1234_5` for an array task."),
    "job_id": ("string", "Slurm's raw job id. Several are joined by commas."),
    "job_name": ("string", "The job's name."),
    "jobs": ("string", "The affected jobs, each with its user."),
    "level": ("string", "`ok`, `warning`, `critical` or `unknown`."),
    "mapping": ("string", "The status of the node's [device order](attribution.md#device-order)."),
    "mark": ("string", "A flag, such as `slowest`, on a GPU that stands out."),
    "memory_limit": ("number, bytes", "The GPU's total memory."),
    "memory_peak": ("number, bytes", "The highest memory use of any one GPU."),
    "memory_used": ("number, bytes", "The latest GPU memory use."),
    "model": ("string", "The GPU's model."),
    "name": ("string", "The job's name."),
    "node": ("string", "The Slurm node."),
    "nodes": ("string", "The job's nodes."),
    "num_nodes": ("string", "The number of nodes that the job has."),
    "partial": ("boolean", "Present if this otelproc receives samples from only some of the nodes."),
    "partition": ("string", "The job's Slurm partition."),
    "plot": ("string", "The utilization over time, as a sparkline."),
    "power": ("number, watts", "The latest power draw."),
    "previous_level": ("string", "The level before this change."),
    "qos": ("string", "The job's QOS."),
    "reason": ("string", "Why the job is not listed as idle."),
    "restart": ("integer", "The number of requeues before this run."),
    "restricted_to_user": ("string", "Present if the caller may not see every job."),
    "runs": ("integer", "The number of runs."),
    "since": (_TIME, "The start of the finding or of the reported period."),
    "slurm_cluster": ("string", "The name of the Slurm cluster."),
    "slurm_node": ("string", "The Slurm node."),
    "slurm_state": ("string", "Slurm's state of the run, such as `TIMEOUT`."),
    "sm_activity": (_RATIO, "The latest share of active multiprocessors."),
    "start": (_TIME, "The time at which the run started."),
    "state": ("string", "The state of the run."),
    "submit": (_TIME, "The time at which the job was submitted."),
    "temperature": ("number, degrees Celsius", "The latest temperature."),
    "tensor_activity": (_RATIO, "The latest tensor core activity."),
    "tres": ("string", "The allocated resources, as `sacct` prints them."),
    "unknown": ("object", "For each check that lacks its input, the number of such nodes."),
    "unknown_nodes": ("object", "For each such check, those nodes."),
    "unpriced_gpu_hours": ("number, GPU-hours", "The allocated time that has no price."),
    "until": (_TIME, "The end of the finding or of the reported period, if it has one."),
    "username": ("string", "The job's user."),
    "utilization": (_RATIO, "The mean utilization over the covered time."),
    **{
        f"{quantity}_{statistic}": (type_name, f"The {adjective} {noun} of one GPU.")
        for quantity, (type_name, noun) in _QUANTITIES.items()
        for statistic, adjective in _STATISTICS.items()
    },
}
_JOB_REPORT_FIELDS = {
    "cpu_efficiency": ("number", "The CPU time divided by the allocated CPU time."),
    "cpu_seconds": ("number, seconds", "The CPU time that the latest run used."),
    "cpus_requested": ("integer", "The number of CPUs on all nodes."),
    "cpus_used": ("number", "The mean number of CPUs that the run used on the node."),
    "elapsed": ("number, seconds", "The length of the latest run so far."),
    "gpus_requested": ("integer", "The number of whole GPUs or slices on all nodes."),
    "host_memory_bound": ("number, bytes", "The highest sum of the memory peaks of concurrent steps."),
    "host_memory_efficiency": ("number", "`host_memory_peak` divided by `host_memory_requested`."),
    "host_memory_peak": ("number, bytes", "The latest run's peak host memory."),
    "host_memory_requested": ("number, bytes", "The host memory on all nodes."),
    "host_usage_source": ("string", "`sacct` or `cgroup`."),
    "is_requeued": ("boolean", "Whether the latest run follows a requeue."),
    "is_resized": ("boolean", "Whether Slurm recorded a resize of the latest run."),
    "node_count": ("integer", "The number of nodes."),
    "run_start": (_TIME, "The time at which the latest run started."),
    "sbatch_options": ("string", "The [options](job-report.md#options-for-the-next-run) for the next run."),
    "time_limit": ("number, seconds", "The time limit, if the job has one."),
}
_FIELDS_BY_SOURCE = {
    **{("job", name): description for name, description in _JOB_REPORT_FIELDS.items()},
    ("gpus", "state"): ("string", "`allocated`, `shared`, `free` or `unknown`."),
    ("gpus", "utilization"): (_RATIO, "The latest utilization."),
    ("check", "nodes"): ("integer", "The number of checked nodes."),
    ("slurm.job.usage", "gpus"): (
        "list of objects",
        "`node`, `gpu`, `gpu_type` and these totals for each GPU.",
    ),
    ("slurm.job.finished", "state"): ("string", "Slurm's final state of the job."),
}
QUERY_PARAMETERS = {
    "since": FieldDescription(_TIME, "The start of the period."),
    "until": FieldDescription(_TIME, "The end of the period."),
    "cluster": FieldDescription("string", "Selects one cluster."),
    "username": FieldDescription("string", "Selects these users, joined by commas."),
    "account": FieldDescription("string", "Selects these accounts, joined by commas."),
    "partition": FieldDescription("string", "Selects these partitions, joined by commas."),
    "nodes": FieldDescription("hostlist", "Selects these nodes."),
    "job": FieldDescription("string", "Selects a job by its id, an array by its id, or a task as `1234_5`."),
    "idle_for": FieldDescription(
        "number, seconds", "Selects the running jobs that have been idle for this long."
    ),
    "for_action": FieldDescription(
        "boolean", "Applies the stricter [idle rule](accounting.md#idle-jobs) of `--ids`."
    ),
    "by": FieldDescription(
        "string", "Groups `usage` by these [keys](accounting.md#invoices), joined by commas."
    ),
    "qos": FieldDescription("string", "Selects these QOS, joined by commas."),
    "state": FieldDescription("string", "Selects the runs in these states, joined by commas."),
    "sort": FieldDescription("string", "Sorts `jobs` by these fields. A leading `-` reverses one."),
    "month_starts": FieldDescription(
        "Unix seconds, joined by commas",
        "The starts of the months of `by=month`. The default is the service's zone.",
    ),
    "limit": FieldDescription("integer", "Lists only this many of the latest runs. 0 lists all."),
    "timelines": FieldDescription(
        "boolean",
        "Adds the field `timeline` to each GPU row of `job`: its utilization, memory and power in equal "
        "steps. Each series is base64, with one byte for each step: a percentage of its scale, or 255 for "
        "no data.",
    ),
}


def describe_field(source: str, name: str) -> FieldDescription:
    """`source` is the name of a report or of a log record."""
    return FieldDescription(*(_FIELDS_BY_SOURCE.get((source, name)) or _FIELDS[name]))
