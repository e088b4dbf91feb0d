{{- if eq .Values.mode "gateway" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  selector: {app.kubernetes.io/name: otelproc, app.kubernetes.io/instance: {{ .Release.Name | quote }}}
  ports:
    - {name: otlp, port: 4317, appProtocol: grpc}
    - {name: status, port: 9465}
{{- end }}
