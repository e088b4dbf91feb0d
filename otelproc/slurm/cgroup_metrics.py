"""The names of the per-job series that the `node` receiver reads from cgroups."""

CPU_SECONDS_METRIC = "slurm_job_cpu_seconds_total"
MEMORY_USED_METRIC = "slurm_job_memory_used_bytes"
MEMORY_LIMIT_METRIC = "slurm_job_memory_limit_bytes"
