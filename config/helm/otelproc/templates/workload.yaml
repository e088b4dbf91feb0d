{{- $gateway := eq .Values.mode "gateway" }}
{{- $labels := dict "app.kubernetes.io/name" "otelproc" "app.kubernetes.io/instance" .Release.Name | toJson }}
apiVersion: apps/v1
kind: {{ ternary "StatefulSet" "DaemonSet" $gateway }}
metadata:
  name: {{ .Release.Name }}
spec:
  selector:
    matchLabels: {{ $labels }}
  {{- if $gateway }}
  serviceName: {{ .Release.Name }}
  replicas: 1
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ .Values.gateway.storage }}}
  {{- end }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/configmap.yaml") . | sha256sum }}
    spec:
      automountServiceAccountToken: false
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      {{- if not $gateway }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      initContainers:
        - name: own-state
          image: {{ .Values.image | quote }}
          command: [chown, "10001:10001", /var/lib/otelproc]
          securityContext:
            runAsUser: 0
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/otelproc}
      {{- end }}
      containers:
        - name: otelproc
          image: {{ .Values.image | quote }}
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          env:
            {{- if $gateway }}
            - name: SENDER_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ .Values.gateway.senderSecret | quote }}, key: token}
            {{- else }}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- end }}
          {{- range $probe, $check := dict "startupProbe" (list "/healthz" 30) "livenessProbe" (list "/healthz" 3) "readinessProbe" (list "/readyz" 3) }}
          {{ $probe }}:
            httpGet: {path: {{ first $check }}, port: 9465{{ if not $gateway }}, host: 127.0.0.1{{ end }}}
            timeoutSeconds: 5
            failureThreshold: {{ last $check }}
          {{- end }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/otelproc}
            - {name: scratch, mountPath: /tmp}
            - {name: config, mountPath: /etc/otelproc, readOnly: true}
            - {name: slurm-token, mountPath: /run/slurm-token, readOnly: true}
            {{- if not $gateway }}
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: proc, mountPath: /host/proc, readOnly: true}
            - {name: slurm, mountPath: /host/etc/slurm, readOnly: true}
            {{- end }}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: config, configMap: {name: {{ .Release.Name | quote }}}}
        - {name: slurm-token, secret: {secretName: {{ .Values.slurm.tokenSecret | quote }}}}
        {{- if not $gateway }}
        - {name: state, hostPath: {path: {{ .Values.daemonset.statePath | quote }}, type: DirectoryOrCreate}}
        - {name: sys, hostPath: {path: /sys}}
        - {name: proc, hostPath: {path: /proc}}
        - {name: slurm, hostPath: {path: /etc/slurm}}
        {{- end }}
