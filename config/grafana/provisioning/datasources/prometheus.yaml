# Copy this file to /etc/grafana/provisioning/datasources. It replaces a data source of the same name.
# Every member of an organization can query all of its data sources, so organization 1 must have no other
# data source for this Prometheus.
apiVersion: 1
datasources:
  - name: Prometheus
    orgId: 1
    type: prometheus
    access: proxy
    # otelproc-query-filter.service. Do not use the port of prom-label-proxy, which some queries bypass.
    url: http://127.0.0.1:9466
    # A Prometheus that requires no password ignores these credentials.
    basicAuth: true
    basicAuthUser: grafana
    secureJsonData:
      basicAuthPassword: $PROMETHEUS_PASSWORD
    jsonData:
      timeInterval: 15s
