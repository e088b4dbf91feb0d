"""The names and descriptions of the per-job metrics, shared by their writer and their readers."""

METRIC_PREFIX = "slurm_job_gpu_"
COUNTER_METRICS = {
    "allocated": (
        f"{METRIC_PREFIX}allocated_seconds_total",
        "Time for which the GPU was allocated to the run, multiplied by the run's share of the GPU.",
    ),
    "observed": (f"{METRIC_PREFIX}observed_seconds_total", "Allocated time that has utilization readings."),
    "busy": (f"{METRIC_PREFIX}busy_seconds_total", "Observed time multiplied by the utilization."),
    "idle": (f"{METRIC_PREFIX}idle_seconds_total", "Observed time with a utilization below 1%."),
    "metered": (f"{METRIC_PREFIX}metered_seconds_total", "Allocated time that has energy or power readings."),
    "energy": (f"{METRIC_PREFIX}energy_joules_total", "Energy consumed during the metered time."),
}
MEMORY_PEAK_METRIC = (f"{METRIC_PREFIX}memory_peak_bytes", "Maximum GPU memory in use during the run.")
IDLE_EVIDENCE_METRICS = (
    (
        "slurm_job_idle_duration_seconds",
        "Time for which all of the run's GPUs on the node have been observed to be idle.",
    ),
    (
        "slurm_job_verified_idle_duration_seconds",
        "Idle duration that remains valid even if the assumed device order is wrong.",
    ),
    (
        "slurm_job_idle_limit",
        "Event that preceded the idle duration: 0 activity or the start of the run, 1 missing data, "
        "2 a suspension, 3 a frozen exporter, 4 activity on a GPU with no job.",
    ),
)
"""In the order of the fields of IdleEvidence."""
START_TIME_METRIC = ("slurm_job_start_time_seconds", "Unix time at which the run started.")
END_TIME_METRIC = (
    "slurm_job_end_time_seconds",
    "Unix time at which the run ended on the node, or the current time while it is running.",
)
