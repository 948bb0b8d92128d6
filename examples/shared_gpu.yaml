# Three models take turns on one 24 GB GPU:  beamsplit serve --config examples/shared_gpu.yaml
# Each sleeps until it is asked for. docs/operations.md describes who makes way, and when.
applications:
  - name: beamsplit
    import_path: graphs.app:build
    autoscaling_policy:
      policy_function: deployments.sharing.policy:GpuSharingPolicy
      policy_kwargs: {idle_s: 3, turn_s: 120}
    args:
      ingress:
        resources: {cpus: 0.5}
        # Long enough for a model to load.
        replica_wait_s: 300
      media:
        resources: {cpus: 0.5}
      models:
        - name: text
          source: Qwen/Qwen2.5-7B-Instruct
          engine_args: {max_model_len: 16384}
        - name: qwen2-vl
          source: Qwen/Qwen2-VL-2B-Instruct
          engine_args: {max_model_len: 32768}
        - name: llava
          source: llava-hf/llava-v1.6-mistral-7b-hf
          engine_args: {max_model_len: 16384}
    deployments:
      - name: text
        autoscaling_config: &sleeps
          min_replicas: 0
          max_replicas: 1
          target_ongoing_requests: 9
          downscale_delay_s: 3600
      - name: qwen2-vl
        autoscaling_config: *sleeps
      - name: llava
        autoscaling_config: *sleeps
