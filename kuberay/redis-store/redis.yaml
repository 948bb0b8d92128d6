# One Redis, which writes each record to its volume before it answers.
apiVersion: v1
kind: Service
metadata:
  name: beamsplit-store
spec:
  selector: {app: beamsplit-store}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: beamsplit-store
spec:
  serviceName: beamsplit-store
  selector:
    matchLabels: {app: beamsplit-store}
  template:
    metadata:
      labels: {app: beamsplit-store}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999}
      containers:
        - name: redis
          image: redis:7.4
          workingDir: /data
          command: [redis-server]
          # When it is full, the records that were used longest ago go first.
          args:
            - --requirepass
            - $(PASSWORD)
            - --maxmemory
            - 4gb
            - --maxmemory-policy
            - volatile-lru
            - --appendonly
            - "yes"
            - --appendfsync
            - always
            - --save
            - ""
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: beamsplit, key: store_password}
          resources:
            # Rewriting its file can take as much memory again as the records do.
            limits: {cpu: 1, memory: 8Gi}
          readinessProbe:
            tcpSocket: {port: 6379}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 16Gi}
