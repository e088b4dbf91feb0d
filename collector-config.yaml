# Configuration for an unmodified OpenTelemetry Collector (otelcol-contrib) that scrapes the GPU and node
# exporters and sends the metrics to otelproc:
#
#   otelcol-contrib --config collector-config.yaml
#
# Either run one Collector on otelproc's host and list every node under `targets`, or run one on each node.
receivers:
  prometheus:
    config:
      global:
        scrape_interval: ${env:SCRAPE_INTERVAL:-15s}
      scrape_configs:
        - job_name: gpus  # dcgm-exporter; AMD's exporters listen on port 5000
          static_configs:
            - targets: ["${env:GPU_EXPORTER:-localhost:9400}"]
        - job_name: nodes
          static_configs:
            - targets: ["${env:NODE_EXPORTER:-localhost:9100}"]

processors:
  memory_limiter: {check_interval: 1s, limit_mib: 1024}
  batch:

exporters:
  otlp_grpc:  # Collectors before 0.144 name this exporter `otlp`.
    endpoint: ${env:OTELPROC_ENDPOINT:-localhost:4317}
    # If otelproc is on another host, use ca_file, cert_file and key_file instead; see config/gateway-tls.yaml.
    tls: {insecure: true}
    # By default the Collector sends queued requests out of order, and drops them after five minutes.
    sending_queue: {num_consumers: 1}
    retry_on_failure: {max_elapsed_time: 0s}

service:
  telemetry:
    metrics: {level: none}
  pipelines:
    metrics:
      receivers: [prometheus]
      processors: [memory_limiter, batch]
      exporters: [otlp_grpc]
