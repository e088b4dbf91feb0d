# Copy this file to /etc/grafana/provisioning/dashboards, and job.json and user.json to the path below.
apiVersion: 1
providers:
  - name: otelproc
    orgId: 1
    folder: GPUs
    type: file
    options:
      path: /var/lib/grafana/dashboards/otelproc-users
