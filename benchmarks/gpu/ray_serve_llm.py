"""Runs Ray Serve LLM: `python -m benchmarks.gpu.ray_serve_llm PORT LLM_CONFIG`."""

import json
import signal
import sys

import ray
from ray import serve
from ray.serve.llm import build_openai_app

if __name__ == "__main__":
    port, config = sys.argv[1:]
    ray.init(address="local", include_dashboard=False, object_store_memory=2**30)
    serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
    serve.run(build_openai_app({"llm_configs": [json.loads(config)]}))
    print(f"Ready at {port}", flush=True)
    signal.pause()
