# Install this file as /etc/otelproc/client.yaml on login nodes. It sets the data source of `otelproc job` and
# the other report commands.
endpoint: gateway.example.org:9465
# With node sidecars or replicas, query Prometheus instead. Anyone who can reach Prometheus can see all jobs.
# prometheus: http://prometheus.example.org:9090
