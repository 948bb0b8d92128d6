{{/* The RayCluster's spec. */}}
{{- define "beamsplit.cluster" -}}
rayVersion: {{ index .Chart.Annotations "beamsplit/ray-version" }}
authOptions: {mode: token, secretName: {{ quote .Values.keys.secretName }}}
enableInTreeAutoscaling: true
autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
{{- with .Values.faultTolerance }}{{ if .enabled }}
gcsFaultToleranceOptions:
  redisAddress: {{ .redisAddress | default (printf "%s-store:6379" $.Release.Name) | quote }}
  redisPassword:
    valueFrom:
      secretKeyRef:
        name: {{ quote $.Values.keys.secretName }}
        key: {{ ternary "store_password" "redis_password" (empty .redisAddress) }}
{{- end }}{{ end }}
headGroupSpec:
  {{- include "beamsplit.head" . | nindent 2 }}
workerGroupSpecs:
{{- range include "beamsplit.groups" . | fromJsonArray }}
  - {{ include "beamsplit.workers" (set (omit $ "group") "group" .) | indent 4 | trim }}
{{- end }}
{{- end }}

{{- define "beamsplit.head" -}}
{{- $owned := list -}}
{{- if .Values.modelCache.enabled }}{{ $owned = append $owned "models" }}{{ end -}}
{{- if .Values.store.enabled }}{{ $owned = append $owned "store" }}{{ end -}}
labels: {beamsplit/node: head}
# With no CPUs to offer, the head is given no replica.
rayStartParams: {num-cpus: "0"}
template:
  metadata:
    labels: {beamsplit/release: {{ quote .Release.Name }}, beamsplit/node: head}
    # The cluster ends with its head, so node autoscalers must not evict it to save a machine.
    annotations:
      cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
      karpenter.sh/do-not-disrupt: "true"
  spec:
    {{- include "beamsplit.pod" (set (omit . "group") "group" .Values.head) | nindent 4 }}
    {{- if .Values.store.enabled }}
      - name: store
        persistentVolumeClaim:
          claimName: {{ .Values.store.existingClaim | default (printf "%s-data" .Release.Name) | quote }}
    # An upgrade runs two heads at once. On one machine they can share the store's volume and locks.
    affinity:
      podAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          - topologyKey: kubernetes.io/hostname
            labelSelector:
              matchLabels: {beamsplit/release: {{ quote .Release.Name }}, beamsplit/node: head}
    {{- end }}
    {{- with $owned }}
    # Most ReadWriteMany volumes ignore fsGroup and belong to root. Workers wait for the head, so
    # this serves them too. A volume that refuses chown may be writable already.
    initContainers:
      {{- range . }}
      - name: own-{{ . }}
        image: {{ include "beamsplit.image" $ }}
        command:
          - sh
          - -c
          - chown 1000:1000 /{{ . }} || echo "Make sure that user 1000 can write /{{ . }}."
        securityContext:
          runAsNonRoot: false
          runAsUser: 0
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL], add: [CHOWN]}
        resources:
          limits: {cpu: 100m, memory: 64Mi}
        volumeMounts:
          - {name: {{ . }}, mountPath: /{{ . }}}
      {{- end }}
    {{- end }}
    containers:
      - name: ray
        resources:
          limits: {cpu: {{ .Values.head.cpus }}, memory: {{ .Values.head.memoryGi }}Gi}
        readinessProbe:
          {{- include "beamsplit.alive" . | nindent 10 }}
        # KubeRay gives the head's service these ports, and no others.
        ports:
          - {name: gcs, containerPort: 6379}
          - {name: dashboard, containerPort: 8265}
          - {name: serve, containerPort: {{ .config.http_options.port }}}
          - {name: metrics, containerPort: 8080}
        {{- include "beamsplit.container" . | nindent 8 }}
        {{- if .Values.store.enabled }}
          - {name: store, mountPath: /store}
        {{- end }}
{{- end }}

{{- define "beamsplit.workers" -}}
{{- $group := .group -}}
{{- $isService := eq .Values.kind "RayService" -}}
{{- $kind := ternary "gpu" "cpu" (gt $group.gpus 0.0) -}}
groupName: {{ $group.name }}
labels: {{ merge (dict "beamsplit/node" $kind) $group.labels | toJson }}
{{- with $group.accelerator }}
# The autoscaler cannot see the accelerator of a group that has no pod yet.
resources: {"accelerator_type:{{ . }}": "1"}
{{- end }}
# KubeRay writes the labels into this map, and the CRD gives it no default.
rayStartParams: {}
minReplicas: {{ $group.minPods }}
maxReplicas: {{ maxf $group.pods $group.minPods }}
template:
  metadata:
    labels: {beamsplit/release: {{ quote .Release.Name }}, beamsplit/node: {{ $kind }}}
  spec:
    {{- include "beamsplit.pod" . | nindent 4 }}
    # Ray needs a moment to stop after its drain, before Kubernetes kills the pod.
    terminationGracePeriodSeconds: {{ add (include "beamsplit.drainSeconds" .args) 30 }}
    {{- if and $isService $group.gpus }}
    # Nothing opens this gate, so no client connects through a GPU pod's proxy. A stream that did
    # would die with the pod instead of moving to another replica.
    readinessGates:
      - conditionType: beamsplit/takes-clients
    {{- end }}
    containers:
      - name: ray
        resources:
          limits:
            cpu: {{ $group.cpus }}
            memory: {{ $group.memoryGi }}Gi
            {{- with $group.gpus }}
            nvidia.com/gpu: {{ . }}
            {{- end }}
            {{- if and $group.spansNodes .Values.gpu.networkDevices }}
            {{- toYaml .Values.gpu.networkDevices | nindent 12 }}
            {{- end }}
        readinessProbe:
          {{- if and $isService (not $group.gpus) }}
          httpGet:
            path: /-/healthz
            port: {{ .config.http_options.port }}
            scheme: {{ ternary "HTTP" "HTTPS" (empty .config.http_options.ssl_certfile) }}
          periodSeconds: 5
          timeoutSeconds: 2
          failureThreshold: 1
          {{- else }}
          {{- include "beamsplit.alive" . | nindent 10 }}
          {{- end }}
        ports:
          - {name: metrics, containerPort: 8080}
        {{- include "beamsplit.container" . | nindent 8 }}
{{- end }}

{{/* What every Ray pod has. It ends with the list of volumes, which a caller may add to. */}}
{{- define "beamsplit.pod" -}}
restartPolicy: Never
securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
nodeSelector: {{ toJson .group.nodeSelector }}
tolerations: {{ toJson .group.tolerations }}
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
volumes:
  # Ray's object store may take 30% of the memory, and vLLM's ranks talk through the rest.
  - name: shared-memory
    emptyDir:
      medium: Memory
      sizeLimit: {{ addf (mulf .group.memoryGi 0.3) (mulf (.group.gpus | default 0) 4) 1 | ceil }}Gi
  - name: models
    {{- if .Values.modelCache.enabled }}
    persistentVolumeClaim:
      claimName: {{ .Values.modelCache.existingClaim | default (printf "%s-models" .Release.Name) | quote }}
    {{- else }}
    emptyDir: {}
    {{- end }}
  {{- if .Values.keys.asFile }}
  - name: keys
    secret:
      secretName: {{ quote .Values.keys.secretName }}
      items: [{key: api_keys, path: api_keys}]
  {{- end }}
  {{- with .Values.teams.secretName }}
  - name: teams
    secret:
      secretName: {{ quote . }}
      items: [{key: teams.yaml, path: teams.yaml}]
  {{- end }}
{{- end }}

{{/* What every Ray container has. It ends with the list of mounts, which a caller may add to. */}}
{{- define "beamsplit.container" -}}
{{- $secret := quote .Values.keys.secretName -}}
{{- $drain := include "beamsplit.drainSeconds" .args | quote -}}
{{- $ingress := .args.ingress | default dict -}}
image: {{ include "beamsplit.image" . }}
livenessProbe:
  {{- include "beamsplit.alive" . | nindent 2 }}
envFrom: {{ toJson .Values.envFrom }}
env:
  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: {{ $drain }}}
  - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: {{ include "beamsplit.hardStopSeconds" .args | quote }}}
  {{- if not .Values.keys.asFile }}
  - name: {{ $ingress.api_keys_env | default "BEAMSPLIT_API_KEYS" | quote }}
    valueFrom:
      secretKeyRef:
        name: {{ $secret }}
        key: api_keys
        optional: {{ or $ingress.allow_anonymous $ingress.teams_file | empty | not }}
  {{- end }}
  - name: HF_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ $secret }}, key: hf_token, optional: true}
  - name: BEAMSPLIT_STORE_PASSWORD
    valueFrom:
      secretKeyRef: {name: {{ $secret }}, key: store_password, optional: {{ not .Values.redis.enabled }}}
  {{- range .Values.env }}
  - {{ toJson . }}
  {{- end }}
volumeMounts:
  - {name: shared-memory, mountPath: /dev/shm}
  - {name: models, mountPath: /models}
  {{- if .Values.keys.asFile }}
  - {name: keys, mountPath: /etc/beamsplit/keys, readOnly: true}
  {{- end }}
  {{- if .Values.teams.secretName }}
  - {name: teams, mountPath: /etc/beamsplit/teams, readOnly: true}
  {{- end }}
{{- end }}

{{- define "beamsplit.image" -}}
{{ printf "%s:%s" .Values.image.repository (toString .Values.image.tag) | quote }}
{{- end }}

{{- define "beamsplit.alive" -}}
httpGet: {path: /api/healthz, port: 52365}
initialDelaySeconds: 30
timeoutSeconds: 5
failureThreshold: 30
{{- end }}
