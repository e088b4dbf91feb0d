# One otelproc instance on each NVIDIA node, with no other agent. It queries slurmctld only for the node's jobs.
# For AMD nodes, replace nvml with amdsmi. No receiver listens on a port, because any job on the node could
# send samples to it.
receivers:
  nvml:
  node:

processors:
  slurm:
    metadata_source: slurmd
  gpu:
  usage:
  health:

exporters:
  prometheusremotewrite:
    endpoint: http://prometheus.example.org:9090/api/v1/write

service:
  pipelines:
    metrics:
      receivers: [nvml, node]
      processors: [slurm, gpu, usage, health]
      exporters: [prometheusremotewrite]
