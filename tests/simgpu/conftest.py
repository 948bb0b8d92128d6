"""The official vLLM on the simulated GPU, in this process and in those that it starts."""

import os

# vLLM chooses its platform when it is first imported, which is before any fixture runs.
os.environ |= {
    "SIMGPU": "1,0,inf",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
