{{- define "otelproc.config" -}}
{{- $gateway := eq .Values.mode "gateway" -}}
{{- if $gateway }}
extensions:
  bearertokenauth: {token: "${env:SENDER_TOKEN}"}
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317", auth: {authenticator: bearertokenauth}}
  slurm: {}
{{- else }}
receivers:
  prometheus:
    config:
      scrape_configs:
        - job_name: gpus
          scrape_interval: 15s
          static_configs:
            - targets: [{{ .Values.daemonset.exporter | quote }}]
              labels: {instance: "${env:NODE_NAME}"}
{{- end }}
processors:
  slurm:
    endpoint: {{ .Values.slurm.endpoint | quote }}
    user: {{ .Values.slurm.user | quote }}
    token_file: /run/slurm-token
    {{- if not $gateway }}
    metadata_source: slurmd
    node: ${env:NODE_NAME}
    root_path: /host
    {{- end }}
  gpu: {}
  usage: {}
  health: {}
exporters:
  prometheusremotewrite:
    endpoint: {{ .Values.remoteWrite | quote }}
service:
  state_dir: /var/lib/otelproc
  status:
    endpoint: {{ ternary "0.0.0.0:9465" "127.0.0.1:9465" $gateway | quote }}
  pipelines:
    metrics:
      receivers: {{ ternary "[otlp, slurm]" "[prometheus]" $gateway }}
      processors: [slurm, gpu, usage, health]
      exporters: [prometheusremotewrite]
{{- end }}
