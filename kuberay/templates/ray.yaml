{{- $config := include "beamsplit.config" . | fromJson }}
{{- $args := include "beamsplit.args" $config | fromJson }}
{{- $cluster := include "beamsplit.cluster" (dict "Values" .Values "Release" .Release "Chart" .Chart "config" $config "args" $args) }}
apiVersion: ray.io/v1
kind: {{ .Values.kind }}
metadata:
  name: {{ .Release.Name }}
spec:
{{- if eq .Values.kind "RayService" }}
  # After an upgrade, the old cluster stays until its last stream has ended.
  rayClusterDeletionDelaySeconds: {{ include "beamsplit.drainSeconds" $args }}
  excludeHeadPodFromServeSvc: true
  serveConfigV2: |
    {{- toYaml $config | nindent 4 }}
  rayClusterConfig:
    {{- $cluster | nindent 4 }}
{{- else }}
  {{- $cluster | nindent 2 }}
---
# What to give to `serve deploy`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-serve-config
data:
  serve_config.yaml: |
    {{- toYaml $config | nindent 4 }}
---
# A RayService makes a service of this name itself. Here only the head is sure to have a proxy.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-serve-svc
spec:
  selector: {beamsplit/release: {{ quote .Release.Name }}, beamsplit/node: head}
  ports:
    - {name: serve, port: {{ $config.http_options.port }}}
{{- end }}
