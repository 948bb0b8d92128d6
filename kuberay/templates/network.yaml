{{- $config := include "beamsplit.config" . | fromJson }}
{{- $args := include "beamsplit.args" $config | fromJson }}
{{- $port := $config.http_options.port }}
{{- $service := printf "%s-serve-svc" .Release.Name }}

{{- with .Values.networkPolicy }}{{ if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}
spec:
  podSelector:
    matchLabels: {beamsplit/release: {{ quote $.Release.Name }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {beamsplit/release: {{ quote $.Release.Name }}}
    - ports: [{port: {{ $port }}}]
      from: {{ toJson .clients }}
    {{- /* An empty `from` would admit everyone, so an empty list gets no rule. */}}
    {{- with .operators }}
    - ports: [{port: 8265}, {port: {{ $port }}}]
      from: {{ toJson . }}
    {{- end }}
    {{- if and $.Values.podMonitor.enabled .scrapers }}
    - ports: [{port: 8080}]
      from: {{ toJson .scrapers }}
    {{- end }}
{{- end }}{{ end }}

{{- with .Values.ingress }}{{ if .enabled }}
{{- /* nginx would hold streams back, cut them at 60 s, and refuse a body over 1 MB. */}}
{{- $streaming := dict
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" (include "beamsplit.drainSeconds" $args)
  "nginx.ingress.kubernetes.io/proxy-body-size" "0" }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $.Release.Name }}
  annotations:
    {{- range $key, $value := mergeOverwrite $streaming .annotations }}
    {{ $key }}: {{ quote $value }}
    {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls:
    - {secretName: {{ quote .tlsSecretName }}, hosts: {{ compact (list .host) | toJson }}}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $service }}, port: {number: {{ $port }}}}
{{- end }}{{ end }}

{{- with .Values.httpRoute }}{{ if .enabled }}
{{- if not .parentRefs }}{{ fail "httpRoute.parentRefs must name a gateway, such as [{name: public}]" }}{{ end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $.Release.Name }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  hostnames: {{ toJson .hostnames }}
  rules:
    - backendRefs: [{name: {{ $service }}, port: {{ $port }}}]
      # Many gateways would cut a reply at 15 s.
      timeouts: {request: 0s}
{{- end }}{{ end }}
