# A cluster to `serve deploy` to. `make manifests` copies its spec into the RayService.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: beamsplit
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: beamsplit}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}

  headGroupSpec:
    labels: {beamsplit/node: head}
    # With no CPUs to offer, the head is given no replica.
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        restartPolicy: Never
        securityContext: &user
          runAsNonRoot: true
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
        containers:
          - name: ray
            image: beamsplit
            resources:
              limits: {cpu: 2, memory: 8Gi}
            env: &secrets
              - name: BEAMSPLIT_API_KEYS
                valueFrom:
                  secretKeyRef: {name: beamsplit, key: api_keys}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: beamsplit, key: hf_token, optional: true}
            livenessProbe: &alive
              httpGet: {path: /api/healthz, port: 52365}
              initialDelaySeconds: 30
              timeoutSeconds: 5
              failureThreshold: 30
            readinessProbe: *alive
            volumeMounts: &mounts
              - {name: models, mountPath: /models}
              - {name: shared-memory, mountPath: /dev/shm}
        volumes: &volumes
          - name: models
            persistentVolumeClaim: {claimName: beamsplit-models}
          - name: shared-memory
            emptyDir: {medium: Memory}

  workerGroupSpecs:
    - groupName: cpu
      labels: {beamsplit/node: cpu}
      minReplicas: 2
      maxReplicas: 6
      template:
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 630
          securityContext: *user
          containers:
            - name: ray
              image: beamsplit
              resources:
                limits: {cpu: 8, memory: 24Gi}
              env: *secrets
              livenessProbe: *alive
              readinessProbe:
                httpGet: {path: /-/healthz, port: 8000}
                periodSeconds: 5
                timeoutSeconds: 2
                failureThreshold: 1
              volumeMounts: *mounts
          volumes: *volumes

    - groupName: gpu
      labels: {beamsplit/node: gpu}
      minReplicas: 0
      # Every model at its max_replicas, and one more of each during an update.
      maxReplicas: 11
      template:
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 630
          securityContext: *user
          # Nothing opens this gate, so no client connects through a GPU pod's proxy. A stream
          # that did would die with the pod instead of moving to another replica.
          readinessGates:
            - conditionType: beamsplit/takes-clients
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: beamsplit
              resources:
                limits: {cpu: 6, memory: 26Gi, nvidia.com/gpu: 1}
              env: *secrets
              livenessProbe: *alive
              readinessProbe: *alive
              volumeMounts: *mounts
          volumes: *volumes
