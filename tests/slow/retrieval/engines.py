"""The HTTP application on either engine, with no Ray. vLLM's runs in vLLM's own environment."""

import json
import re
import sys
import threading
from contextlib import contextmanager

from tests.inprocess import serving
from tests.servers import ROOT, VLLM_ON_CPU, Endpoint, started

SOURCES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "e5": "intfloat/e5-small-v2",
    "marco": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "siglip": "google/siglip-base-patch16-224",
}
ENGINES = ("transformers", "vllm")
ENGINE_ARGS = {
    "transformers": {"threads": 1},
    "vllm": {"dtype": "float32", "enforce_eager": True, "disable_log_stats": True},
}


@contextmanager
def served(engine, models):
    """A model's engine starts when it is first asked."""
    common = {"engine": engine, "resources": {"cpus": 0, "gpus": 0}}
    models = [
        {**model, **common, "engine_args": ENGINE_ARGS[engine] | model.get("engine_args", {})}
        for model in models
    ]
    if engine == "transformers":
        with serving({"models": models}) as endpoint:
            yield endpoint
        return
    command = [ROOT / ".venv-vllm/bin/python", "-m", __name__, json.dumps({"models": models})]
    with started(command, ROOT, **VLLM_ON_CPU, TORCHDYNAMO_DISABLE="1") as process:
        found = process.wait_until(lambda: re.search(r"Ready at (\S+)\n", process.output))
        try:
            yield Endpoint(found[1])
        finally:
            print(process.output)


if __name__ == "__main__":
    with serving(json.loads(sys.argv[1])) as server:
        print("Ready at", server.url)
        threading.Event().wait()
