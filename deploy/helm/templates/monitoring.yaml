{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "siamfast.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  # The alerts and the dashboard select job="siamfast".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "siamfast.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: 15s
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "siamfast.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "monitoring/alerts.yml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "siamfast.metadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  siamfast.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
