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
      metadata:
        # The cluster ends with its head, so node autoscalers must not evict it to save a machine.
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
      spec:
        restartPolicy: Never
        securityContext: &user
          runAsNonRoot: true
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
        # Most ReadWriteMany volumes ignore fsGroup and belong to root. Workers wait for the head,
        # so this serves them too. A volume that refuses chown may be writable already.
        initContainers:
          - name: own-models
            image: beamsplit
            command:
              - sh
              - -c
              - chown 1000:1000 /models || echo "Make sure that user 1000 can write /models."
            securityContext:
              runAsNonRoot: false
              runAsUser: 0
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL], add: [CHOWN]}
            resources:
              limits: {cpu: 100m, memory: 64Mi}
            volumeMounts:
              - {name: models, mountPath: /models}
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
      # KubeRay writes the labels into this map, and the CRD gives it no default.
      rayStartParams: {}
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
      rayStartParams: {}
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
