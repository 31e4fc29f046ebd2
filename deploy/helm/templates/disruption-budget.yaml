apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "siamfast.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "siamfast.selector" . | nindent 6 }}
