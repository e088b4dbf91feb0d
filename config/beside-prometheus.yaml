# For a site whose Prometheus already scrapes dcgm-exporter. Run otelproc on the Prometheus host, and add
# localhost:9464 as a scrape target. Only slurm_* series are served, so existing queries are not affected.
receivers:
  prometheus:
    config:
      scrape_configs:
        - job_name: gpus
          scrape_interval: 15s
          static_configs:
            - targets: ["gpu001:9400", "gpu002:9400"]

processors:
  slurm:
    metadata_source: slurmctld
  gpu:
  usage:
  health:
  filter:
    include: ["slurm_*"]

exporters:
  prometheus:
    endpoint: localhost:9464

service:
  pipelines:
    metrics:
      receivers: [prometheus]
      processors: [slurm, gpu, usage, health, filter]
      exporters: [prometheus]
