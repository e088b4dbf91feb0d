# Set `orgId` to the ID of the administrators' organization, which must exist. Then copy this file to
# /etc/grafana/provisioning/dashboards, and all dashboards to the path below.
apiVersion: 1
providers:
  - name: otelproc-administrators
    orgId: 2
    folder: GPUs
    type: file
    options:
      path: /var/lib/grafana/dashboards/otelproc
