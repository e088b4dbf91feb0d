# One otelproc instance for the whole cluster. Run it and a Collector on a host that users cannot log in to.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "localhost:4317"}
      http: {endpoint: "localhost:4318"}
  slurm:  # Reports node, GPU and job queue counts.

processors:
  slurm:
    metadata_source: slurmctld
    # slurmrestd has less overhead if the job queue is long. To use it, replace the line above with:
    # endpoint: http://localhost:6820
    # user: otelproc
    # token_file: /run/otelproc-token/slurm.jwt  # renewed by otelproc-token.timer
  gpu:
  usage:
  health:

exporters:
  prometheusremotewrite:
    endpoint: http://localhost:9090/api/v1/write

service:
  pipelines:
    metrics:
      receivers: [otlp, slurm]
      processors: [slurm, gpu, usage, health]
      exporters: [prometheusremotewrite]
