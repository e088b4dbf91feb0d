apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  config.yaml: |
    {{- mergeOverwrite (include "otelproc.config" . | fromYaml) .Values.config | toYaml | nindent 4 }}
