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
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "4200"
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
      spare_gpu_wait_s: 20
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
