# This data source shows every job. Create the administrators' organization and set `orgId` to its ID before
# you copy this file to /etc/grafana/provisioning/datasources: Grafana does not start if the ID is unknown.
apiVersion: 1
datasources:
  - name: Prometheus
    orgId: 2
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    # A Prometheus that requires no password ignores these credentials.
    basicAuth: true
    basicAuthUser: grafana
    secureJsonData:
      basicAuthPassword: $PROMETHEUS_PASSWORD
    jsonData:
      timeInterval: 15s
