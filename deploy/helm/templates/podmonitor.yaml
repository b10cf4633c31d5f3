{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "sluicegate.name" . }}
  labels:
    {{- merge (include "sluicegate.labels" . | fromYaml) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    {{- if .Values.monitoringOnly }}
    matchExpressions:
      - {key: sluicegate/sidecar, operator: Exists}
    {{- else }}
    matchLabels:
      {{- include "sluicegate.selector" . | nindent 6 }}
    {{- end }}
  podMetricsEndpoints:
    - port: sluicegate
      path: /metrics
      interval: {{ .Values.podMonitor.interval }}
      {{- /* The job that the alerts and dashboards name. */}}
      relabelings:
        - {action: replace, targetLabel: job, replacement: sluicegate}
{{- end }}
