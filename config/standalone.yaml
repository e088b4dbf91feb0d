# One otelproc instance that finds Slurm's GPU nodes, scrapes their exporters and serves the pages at
# http://localhost:9465/. It runs unmodified on any host that has Slurm's commands. No receiver listens on a
# port, and users see only their own jobs, so a login node is suitable.
receivers:
  prometheus:
    config:
      scrape_configs:
        - job_name: gpus
          scrape_interval: 15s
          slurm_sd_configs:
            - port: 9400  # dcgm-exporter
              fallback_ports: [5000]  # AMD's exporters
  slurm:  # Reports node, GPU and job queue counts.

processors:
  slurm:
    metadata_source: slurmctld
  gpu:
  usage:
  health:

exporters:
  prometheus:
    endpoint: localhost:9464
  prometheusremotewrite:  # It is unused until the pipeline lists it.
    endpoint: ${env:PROMETHEUS_URL:-http://localhost:9090}/api/v1/write

service:
  pipelines:
    metrics:
      receivers: [prometheus, slurm]
      processors: [slurm, gpu, usage, health]
      exporters:
        - prometheus
        # - prometheusremotewrite
