{{- if and .Values.networkPolicy.enabled (not .Values.monitoringOnly) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "sluicegate.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "sluicegate.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - {port: 8000, protocol: TCP}
      from:
        {{- toYaml .Values.networkPolicy.from | nindent 8 }}
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    {{- with .Values.networkPolicy.egress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
