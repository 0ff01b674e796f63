{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- if not .clients }}
{{- fail "networkPolicy.clients must say who may ask for decisions" }}
{{- end -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rategate.metadata" $ | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "rategate.selector" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .clients }}
      ports:
        - port: grpc
        {{- if $.Values.ports.http }}
        - port: http
        {{- end }}
    {{- with .scrapers }}
    - from: {{ toJson . }}
      ports:
        - port: metrics
    {{- end }}
{{- end }}
{{- end }}
