"""An OpenTelemetry Collector processor that adds the allocated Slurm job to GPU metrics."""
