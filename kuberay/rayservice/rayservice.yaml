# Written by `make manifests`. Edit serve_config.yaml or ../raycluster/raycluster.yaml instead.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: beamsplit
spec:
  # After an upgrade, the old cluster stays until its last stream has ended.
  rayClusterDeletionDelaySeconds: 600
  excludeHeadPodFromServeSvc: true

  serveConfigV2: |
    # The GPU graph: three models, each on a 24 GB GPU of its own.
    #   serve run serve_config.yaml        on a machine or cluster with three GPUs
    #   serve deploy serve_config.yaml     to a running cluster
    # docs/configuration.md describes every key. Run `beamsplit check --config` after an edit.
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000

    # Serve's fast path. The proxies and replicas inherit these from the controller, which reads them
    # only when Serve starts. docs/deployment.md explains each.
    controller_options:
      runtime_env:
        env_vars:
          RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
          RAY_SERVE_ENABLE_HA_PROXY: "1"
          RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "600"
          # Serve writes this into HAProxy's config. With splicing on, hang-ups go unnoticed.
          RAY_SERVE_HAPROXY_RETRY_ON: |
            conn-failure
            no option splice-request
            no option splice-response
          RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
          RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE: "1"
          RAY_SERVE_LOG_TO_STDERR: "1"
          RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.25"
          RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "1000"
          RAY_worker_niceness: "0"

    applications:
      - name: beamsplit
        route_prefix: /
        import_path: graphs.app:build

        # A model whose min_replicas is 0 gives up its GPU when another model needs it.
        autoscaling_policy:
          policy_function: deployments.sharing.policy:GpuSharingPolicy
          policy_kwargs: {idle_s: 3, turn_s: 60}

        # A change under `args` restarts the ingress, and only those models whose settings changed.
        # `beamsplit check --config FILE --against OLD_FILE` says which.
        args:
          longest_stream_s: 600
          # How long a changed model waits for a spare GPU before its old replica makes way.
          # Where an autoscaler adds GPU nodes, give it time to.
          spare_gpu_wait_s: 600
          ingress:
            resources:
              cpus: 1
              # The cluster files label their GPU nodes. A node with no such label matches too.
              node_labels: {beamsplit/node: "!gpu"}
          media:
            resources:
              cpus: 1
              node_labels: {beamsplit/node: "!gpu"}
          models:
            - name: text
              source: Qwen/Qwen2.5-7B-Instruct
              engine: vllm
              resources: {gpus: 1, cpus: 2}
              engine_args: {max_model_len: 16384}
            - name: qwen2-vl
              source: Qwen/Qwen2-VL-2B-Instruct
              engine: vllm
              resources: {gpus: 1, cpus: 2}
              engine_args: {max_model_len: 32768}
            - name: llava
              source: llava-hf/llava-v1.6-mistral-7b-hf
              engine: vllm
              resources: {gpus: 1, cpus: 2}
              engine_args: {max_model_len: 16384}

        # A change here applies in place. Serve replaces an autoscaling block whole, so keep each
        # complete. min_replicas: 0 lets a model sleep. The policy grows a model when 60% of the slots
        # that vLLM chose for its GPU are in use, when its prompts queue up, or when its KV cache fills.
        # With a surge, an update starts a model's new replica before it stops the old.
        deployments:
          - name: ingress
            autoscaling_config:
              min_replicas: 2
              max_replicas: 8
              target_ongoing_requests: 128
              upscale_delay_s: 10
              downscale_delay_s: 600
          - name: media
            autoscaling_config:
              min_replicas: 1
              max_replicas: 16
              target_ongoing_requests: 2
              upscale_delay_s: 5
              downscale_delay_s: 300
          - name: text
            max_surge_percent: 25
            autoscaling_config:
              min_replicas: 1
              max_replicas: 4
              upscale_delay_s: 20
              downscale_delay_s: 600
              policy:
                policy_function: deployments.autoscaling:EngineLoadPolicy
                policy_kwargs:
                  target_slot_usage: 0.6
                  target_queued_tokens: 16384
                  target_kv_cache_usage: 0.8
          - name: qwen2-vl
            max_surge_percent: 25
            autoscaling_config:
              min_replicas: 1
              max_replicas: 2
              upscale_delay_s: 20
              downscale_delay_s: 600
              policy:
                policy_function: deployments.autoscaling:EngineLoadPolicy
                policy_kwargs:
                  target_slot_usage: 0.6
                  target_queued_tokens: 16384
                  target_kv_cache_usage: 0.8
          - name: llava
            max_surge_percent: 25
            autoscaling_config:
              min_replicas: 1
              max_replicas: 2
              upscale_delay_s: 20
              downscale_delay_s: 600
              policy:
                policy_function: deployments.autoscaling:EngineLoadPolicy
                policy_kwargs:
                  target_slot_usage: 0.6
                  target_queued_tokens: 16384
                  target_kv_cache_usage: 0.8

  rayClusterConfig:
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
