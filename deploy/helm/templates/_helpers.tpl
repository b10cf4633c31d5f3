{{/* Short enough for a suffix to fit in 63 characters. */}}
{{- define "sluicegate.name" -}}
{{- ternary .Release.Name (printf "%s-sluicegate" .Release.Name) (contains "sluicegate" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "sluicegate.selector" -}}
app.kubernetes.io/name: sluicegate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sluicegate.labels" -}}
{{ include "sluicegate.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "sluicegate.metadata" -}}
name: {{ include "sluicegate.name" . }}
labels:
  {{- include "sluicegate.labels" . | nindent 2 }}
{{- end }}

{{- define "sluicegate.config" -}}
{{- if not .Values.backends }}
{{- fail "set backends, as in --set backends={http://llamacpp:8080}" }}
{{- end }}
{{- $settings := .Values.settings }}
{{- if and .Values.secrets.backendApiKey.name (not (or .Values.secrets.apiKey.name $settings.api_key_file $settings.allow_anonymous)) }}
{{- fail "any client could use the backend's key: set secrets.apiKey.name, or settings.allow_anonymous" }}
{{- end -}}
backend = {{ toJson .Values.backends }}
shutdown_grace = {{ toJson .Values.shutdown.graceSeconds }}
{{- range $key, $value := $settings }}
{{ $key }} = {{ include "sluicegate.toml" $value }}
{{- end }}
{{- end }}

{{/* Helm's toToml would write 3 as 3.0, and a chat template would print it so. */}}
{{- define "sluicegate.toml" -}}
{{- $items := list }}
{{- if kindIs "map" . }}
{{- range $key, $value := . }}
{{- $items = append $items (printf "%s = %s" (toJson $key) (include "sluicegate.toml" $value)) }}
{{- end }}
{{- printf "{%s}" (join ", " $items) }}
{{- else if kindIs "slice" . }}
{{- range . }}
{{- $items = append $items (include "sluicegate.toml" .) }}
{{- end }}
{{- printf "[%s]" (join ", " $items) }}
{{- else }}
{{- toJson . }}
{{- end }}
{{- end }}
