# One image for every node. It brings CUDA 13, so GPU hosts need only driver 580+.
# The full Python image has the compiler that vLLM's kernels need, and wget for KubeRay's probes.
FROM python:3.11-bookworm

# On Hopper and Blackwell, FlashInfer and DeepGEMM compile kernels with nvcc as a model starts.
COPY --from=nvidia/cuda:13.0.2-devel-ubuntu22.04 /usr/local/cuda-13.0 /usr/local/cuda
ENV CUDA_HOME=/usr/local/cuda PATH=$PATH:/usr/local/cuda/bin

ENV UV_SYSTEM_PYTHON=1 UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /opt/beamsplit

# The dependencies are many gigabytes, so they get a layer that an edit to the code leaves alone.
COPY pyproject.toml requirements/constraints.txt ./
RUN pip install uv && uv pip install -r pyproject.toml --extra vllm -c constraints.txt
# FlashInfer's ready-made kernels, which each pod would otherwise fetch or compile. A build has
# no GPU, and vLLM's command needs some device to start. The kernels still follow PyTorch's CUDA.
RUN VLLM_TARGET_DEVICE=cpu vllm download-kernels
COPY . .
RUN uv pip install --no-deps .

# Ray reads these as it is imported. docs/deployment.md explains each.
ENV RAY_SERVE_THROUGHPUT_OPTIMIZED=1 \
    RAY_SERVE_ENABLE_HA_PROXY=1 \
    RAY_SERVE_HAPROXY_BINARY_PATH=/opt/beamsplit/deployments/haproxy.py \
    RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S=4200 \
    RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=600 \
    RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1 \
    RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE=1 \
    RAY_SERVE_CONTROL_LOOP_INTERVAL_S=0.25 \
    RAY_SERVE_METRICS_EXPORT_INTERVAL_MS=1000 \
    RAY_worker_niceness=0 \
    RAY_USAGE_STATS_ENABLED=0 \
    VLLM_NO_USAGE_STATS=1

RUN useradd --create-home --uid 1000 ray && install -d -o ray /models /store
ENV HF_HOME=/models BEAMSPLIT_STORE_FOLDER=/store NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the host's driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 1000
WORKDIR /home/ray
CMD ["serve", "run", "/opt/beamsplit/serve_config.yaml"]
