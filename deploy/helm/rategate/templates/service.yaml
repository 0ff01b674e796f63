apiVersion: v1
kind: Service
metadata:
  {{- include "rategate.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "rategate.selector" . | nindent 4 }}
  # Istio takes the protocol from the start of a port's name.
  ports:
    - {name: grpc, port: {{ .Values.ports.grpc }}, targetPort: grpc}
    - {name: http-metrics, port: {{ .Values.ports.metrics }}, targetPort: metrics}
    {{- with .Values.ports.http }}
    - {name: http, port: {{ . }}, targetPort: http}
    {{- end }}
---
# Resolves to every ready pod, for an Envoy that balances with STRICT_DNS.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "rategate.name" . }}-headless
  namespace: {{ .Release.Namespace }}
spec:
  clusterIP: None
  selector:
    {{- include "rategate.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.ports.grpc }}, targetPort: grpc}
