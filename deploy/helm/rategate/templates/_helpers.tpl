{{- define "rategate.name" -}}
{{- ternary .Release.Name (printf "%s-rategate" .Release.Name) (contains "rategate" .Release.Name) | trunc 54 | trimSuffix "-" -}}
{{- end -}}

{{- define "rategate.selector" -}}
app.kubernetes.io/name: rategate
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end -}}

{{- define "rategate.metadata" -}}
name: {{ include "rategate.name" . }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "rategate.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}
