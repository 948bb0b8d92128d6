{{- with .Values.podMonitor }}{{ if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}
  labels: {{ toJson .labels }}
spec:
  selector:
    matchLabels: {beamsplit/release: {{ quote $.Release.Name }}}
  podMetricsEndpoints:
    - port: metrics
      authorization:
        credentials: {name: {{ quote $.Values.keys.secretName }}, key: auth_token}
{{- end }}{{ end }}

{{- with .Values.alerts }}{{ if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $.Release.Name }}
  labels: {{ toJson .labels }}
spec:
  {{- $.Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}{{ end }}

{{- with .Values.dashboards }}{{ if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-dashboards
  labels: {{ merge (deepCopy .labels) (dict "grafana_dashboard" "1") | toJson }}
data:
  {{- ($.Files.Glob "files/grafana/*.json").AsConfig | nindent 2 }}
{{- end }}{{ end }}
