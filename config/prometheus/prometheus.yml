# Configuration for a Prometheus server that stores otelproc's output. Start it with:
#
#   prometheus --config.file=prometheus.yml --web.enable-remote-write-receiver --web.listen-address=127.0.0.1:9090
#
# Whoever can query Prometheus sees every job. If users can reach its address, require a password with
# --web.config.file.
#
# Prometheus 3 also accepts OTLP, at /api/v1/otlp, with --web.enable-otlp-receiver.
storage:
  tsdb:
    # Without this setting, Prometheus rejects late samples and the backlog from an outage longer than an hour.
    out_of_order_time_window: 24h

rule_files: [alerts.yaml, recording-rules.yaml]

scrape_configs:
  - job_name: otelproc
    scrape_interval: 15s
    static_configs:
      - targets: ["localhost:9465"]
