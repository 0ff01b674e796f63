apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rategate.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "rategate.selector" . | nindent 6 }}
