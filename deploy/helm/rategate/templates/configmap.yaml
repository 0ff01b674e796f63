{{- with .Values.rules }}
{{- range $name, $_ := . }}
{{- if not (regexMatch "^[^.].*\\.ya?ml$" $name) }}
{{- fail (printf "rules.%s would not be read: its name must end in .yaml" $name) }}
{{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rategate.metadata" $ | nindent 2 }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
