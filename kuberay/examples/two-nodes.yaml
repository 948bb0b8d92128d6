# A mixture of experts on two machines with eight H200s each. Each machine runs attention for its
# own requests, and the experts are spread over all 16 GPUs.
args:
  models:
    - name: deepseek
      source: deepseek-ai/DeepSeek-V3.2
      resources: {nodes: 2, accelerator_type: H200}
      engine_args: {tensor_parallel_size: 8, data_parallel_size: 2, enable_expert_parallel: true}
scaling:
  deepseek: {max_replicas: 1}
gpu:
  memoryGiPerGpu: 100
  accelerators:
    H200: {nvidia.com/gpu.product: NVIDIA-H200}
  # The name under which your cluster offers its fast network.
  networkDevices: {rdma/ib: 1}
modelCache: {size: 1Ti}
