# `gateway` runs one pod that receives OTLP from Collectors. `daemonset` runs a pod on each node, which scrapes
# that node's GPU exporter.
mode: gateway
# Build the image from config/container/Containerfile.
image: otelproc:0.1.0

slurm:
  endpoint: http://slurmrestd:6820
  user: otelproc
  # Name of a Secret with the key `token`, or `SLURM_JWT` as written by Slinky's Token resource.
  # A renewed token is reloaded automatically.
  tokenSecret: otelproc-slurm

remoteWrite: http://prometheus:9090/api/v1/write

gateway:
  # Name of a Secret whose key `token` is the bearer token that senders must present.
  senderSecret: otelproc-senders
  storage: 10Gi

daemonset:
  exporter: localhost:9400
  statePath: /var/lib/otelproc

# These values override the otelproc configuration that the chart generates.
config: {}
resources: {}
nodeSelector: {}
tolerations: []
