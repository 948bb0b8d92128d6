# A 70B model on four H100s in one machine. It is gated, so put hf_token in the secret.
args:
  models:
    - name: llama
      source: meta-llama/Llama-3.3-70B-Instruct
      resources: {accelerator_type: H100}
      engine_args: {tensor_parallel_size: 4}
scaling:
  llama: {max_replicas: 2}
gpu:
  accelerators:
    H100: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
modelCache: {size: 300Gi}
