{{- if not .Values.monitoringOnly }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "sluicegate.metadata" . | nindent 2 }}
data:
  config.toml: |
    {{- include "sluicegate.config" . | nindent 4 }}
{{- end }}
