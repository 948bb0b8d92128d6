{{/* The Serve config to run, as JSON: the given or shipped one, with the values laid over it. */}}
{{- define "beamsplit.config" -}}
  {{- $config := .Files.Get "files/serve_config.yaml" | fromYaml -}}
  {{- $isOwn := hasKey .Values "applications" -}}
  {{- if $isOwn -}}
    {{- $config = dict -}}
  {{- end -}}
  {{- $serveKeys := list "applications" "proxy_location" "http_options" "grpc_options" "logging_config" "controller_options" "target_capacity" "tracing_config" "config_id" -}}
  {{- range $key := $serveKeys -}}
    {{- if hasKey $.Values $key -}}
      {{- $config = mergeOverwrite $config (pick $.Values $key | deepCopy) -}}
    {{- end -}}
  {{- end -}}

  {{- $application := "" -}}
  {{- range $config.applications -}}
    {{- if eq .import_path "graphs.app:build" }}{{ $application = . }}{{ end -}}
  {{- end -}}
  {{- if not $application -}}
    {{- fail "`applications` must list one whose import_path is graphs.app:build" -}}
  {{- end -}}

  {{- $args := $application.args | default dict -}}
  {{- /* The cluster autoscales, so a changed model waits for a new GPU pod, and perhaps a node. */ -}}
  {{- $_ := set $args "spare_gpu_wait_s" (maxf 600 ($args.spare_gpu_wait_s | default 0)) -}}
  {{- $args = mergeOverwrite $args (deepCopy .Values.args) -}}
  {{- if not $args.models }}{{ fail "args.models must list a model" }}{{ end -}}
  {{- $args = merge $args (include "beamsplit.mountedArgs" . | fromJson) -}}
  {{- $_ := set $application "args" $args -}}
  {{- $scaling := dict "application" $application "Values" .Values "isOwn" $isOwn -}}
  {{- $_ := set $application "deployments" (include "beamsplit.deployments" $scaling | fromJsonArray) -}}

  {{- $flags := dig "controller_options" "runtime_env" "env_vars" dict $config -}}
  {{- $_ := set $flags "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S" (include "beamsplit.hardStopSeconds" $args) -}}
  {{- $_ := set $config "http_options" (merge ($config.http_options | default dict) (dict "host" "0.0.0.0" "port" 8000)) -}}
  {{- toJson $config -}}
{{- end -}}

{{/* The `args` of a config, as JSON. */}}
{{- define "beamsplit.args" -}}
  {{- range .applications -}}
    {{- if eq .import_path "graphs.app:build" }}{{ toJson .args }}{{ end -}}
  {{- end -}}
{{- end -}}

{{- define "beamsplit.drainSeconds" -}}
  {{- .longest_stream_s | default 600 | ceil | int -}}
{{- end -}}

{{/* HAProxy keeps a stream for as long as an old ingress does, which is an hour more. */}}
{{- define "beamsplit.hardStopSeconds" -}}
  {{- include "beamsplit.drainSeconds" . | add 3600 -}}
{{- end -}}

{{/* The settings that point at what the chart mounts and starts, as JSON. */}}
{{- define "beamsplit.mountedArgs" -}}
  {{- $ingress := dict -}}
  {{- if .Values.keys.asFile }}{{ $_ := set $ingress "api_keys_file" "/etc/beamsplit/keys/api_keys" }}{{ end -}}
  {{- if .Values.teams.secretName }}{{ $_ := set $ingress "teams_file" "/etc/beamsplit/teams/teams.yaml" }}{{ end -}}
  {{- /* The two clusters of an upgrade can share a store that is named, but not the default one. */ -}}
  {{- $store := ternary (dict "url" "sqlite:///store/store.db" "files_url" "/store/files") dict .Values.store.enabled -}}
  {{- if .Values.redis.enabled }}{{ $_ := set $store "url" (printf "redis://%s-store:6379" .Release.Name) }}{{ end -}}
  {{- toJson (dict "ingress" $ingress "store" $store) -}}
{{- end -}}

{{/*
The application's `deployments`, as JSON, with `scaling` applied. A model that `args` adds scales as
the shipped text model does. In a Serve config of the user's own, it keeps Serve's one replica.
*/}}
{{- define "beamsplit.deployments" -}}
  {{- $stated := dict -}}
  {{- range .application.deployments }}{{ $_ := set $stated .name . }}{{ end -}}
  {{- $names := list "ingress" "media" -}}
  {{- range .application.args.models }}{{ $names = append $names (toString .name) }}{{ end -}}
  {{- range $name, $_ := .Values.scaling -}}
    {{- if not (has $name $names) -}}
      {{- fail (printf "scaling: nothing is named %q; use one of: %s" $name (join ", " $names)) -}}
    {{- end -}}
  {{- end -}}
  {{- if .isOwn -}}
    {{- range $name, $_ := $stated -}}
      {{- if not (has $name $names) -}}
        {{- fail (printf "deployments: nothing is named %q; use one of: %s" $name (join ", " $names)) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}

  {{- $blocks := list -}}
  {{- range $name := $names -}}
    {{- $block := get $stated $name | default (ternary dict $stated.text $.isOwn) | deepCopy -}}
    {{- with get $.Values.scaling $name -}}
      {{- if not $block.autoscaling_config -}}
        {{- fail (printf "scaling.%s: give it an autoscaling_config under `deployments` instead" $name) -}}
      {{- end -}}
      {{- $scaling := mergeOverwrite $block.autoscaling_config . -}}
      {{- if gt (int $scaling.min_replicas) (int $scaling.max_replicas) -}}
        {{- fail (printf "scaling.%s: min_replicas is above max_replicas (%v); raise that too" $name $scaling.max_replicas) -}}
      {{- end -}}
    {{- end -}}
    {{- if $block }}{{ $blocks = append $blocks (set $block "name" $name) }}{{ end -}}
  {{- end -}}
  {{- toJson $blocks -}}
{{- end -}}
