# Configuration for a Collector that sends GPU metrics to otelproc and exports the processed metrics.
# Run otelproc with between-collectors.yaml.
#
# The two directions require separate pipelines. If the receiver of otelproc's output shared a pipeline with the
# exporter to otelproc, the metrics would loop.
receivers:
  prometheus:
    config:
      scrape_configs:
        - job_name: gpus
          scrape_interval: ${env:SCRAPE_INTERVAL:-15s}
          static_configs:
            - targets: ["${env:GPU_EXPORTER:-localhost:9400}"]
  otlp/from_otelproc:
    protocols:
      grpc:
        endpoint: ${env:RETURN_ENDPOINT:-localhost:14317}

processors:
  batch:

exporters:
  otlp_grpc/to_otelproc:
    endpoint: ${env:OTELPROC_ENDPOINT:-localhost:4317}
    tls: {insecure: true}
    sending_queue: {num_consumers: 1}
    retry_on_failure: {max_elapsed_time: 0s}
  prometheus_remote_write:
    endpoint: ${env:REMOTE_WRITE_URL:-http://localhost:9090/api/v1/write}
    # These settings preserve the exporters' metric names and the order of each series' samples.
    translation_strategy: UnderscoreEscapingWithoutSuffixes
    max_batch_request_parallelism: 1
    retry_on_failure: {max_elapsed_time: 0s}

service:
  telemetry:
    metrics: {level: none}
  pipelines:
    metrics/to_otelproc:
      receivers: [prometheus]
      processors: [batch]
      exporters: [otlp_grpc/to_otelproc]
    metrics/from_otelproc:
      receivers: [otlp/from_otelproc]
      exporters: [prometheus_remote_write]
