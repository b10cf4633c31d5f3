{{- if and .Values.podDisruptionBudget.enabled (not .Values.monitoringOnly) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "sluicegate.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  {{- /* With the backend down no pod is ready, which must not block a node's drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "sluicegate.selector" . | nindent 6 }}
{{- end }}
