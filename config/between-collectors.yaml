# otelproc as an external processor for a Collector. The Collector runs collector/round-trip.yaml: it sends
# metrics to otelproc, receives the processed metrics, and exports them with its own exporters.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:OTELPROC_ENDPOINT:-localhost:4317}

processors:
  slurm:
    metadata_source: slurmctld
  gpu:
  usage:
  health:

exporters:
  otlp:
    endpoint: ${env:RETURN_ENDPOINT:-localhost:14317}
    tls: {insecure: true}

service:
  pipelines:
    metrics:
      receivers: [otlp]
      processors: [slurm, gpu, usage, health]
      exporters: [otlp]
