{{- $holdsRay := and .Values.faultTolerance.enabled (not .Values.faultTolerance.redisAddress) }}
{{- if or .Values.redis.enabled $holdsRay }}
{{- $name := printf "%s-store" .Release.Name }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: {app: {{ $name }}}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
spec:
  serviceName: {{ $name }}
  selector:
    matchLabels: {app: {{ $name }}}
  template:
    metadata:
      labels: {app: {{ $name }}}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          workingDir: /data
          command: [redis-server]
          args: {{ concat (list "--requirepass" "$(PASSWORD)") .Values.redis.args | toJson }}
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.keys.secretName }}, key: store_password}
          resources:
            limits: {cpu: 1, memory: {{ .Values.redis.memoryGi }}Gi}
          readinessProbe:
            tcpSocket: {port: 6379}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.redis.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.redis.size }}}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
spec:
  podSelector:
    matchLabels: {app: {{ $name }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels: {beamsplit/release: {{ quote .Release.Name }}}
{{- end }}
{{- end }}
