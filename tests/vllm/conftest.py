"""serve_config.yaml under the real `serve run`, on real vLLM, with small models on the CPU."""

import tempfile
from pathlib import Path

import pytest
import yaml

from tests.cluster.nodes import haproxy_on_loopback
from tests.downloads import SMOLLM, downloaded
from tests.servers import BIN, ROOT, VLLM_ON_CPU, Endpoint, free_port, started
from tests.tiny import tiny_checkpoint

ON_CPU = {"dtype": "float32", "enforce_eager": True, "skip_mm_profiling": True}


@pytest.fixture(scope="session")
def sockets():
    """pytest's own temporary folders are too deep for Unix sockets."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture(scope="session")
def endpoint(tmp_path_factory, sockets):
    sources = {
        "text": downloaded(SMOLLM),
        "qwen2-vl": tiny_checkpoint("qwen2-vl"),
        "llava": tiny_checkpoint("llava-next"),
    }
    config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    config["http_options"] = {"host": "127.0.0.1", "port": (port := free_port())}
    args = config["applications"][0]["args"]
    for tier in ("ingress", "media"):
        args[tier]["resources"]["cpus"] = 0
    for model in args["models"]:
        model["source"] = str(sources[model["name"]])
        model["resources"] = {"gpus": 0, "cpus": 0}
        model["engine_args"] |= {**ON_CPU, "max_model_len": 8192}
    text, qwen, _ = (model["engine_args"] for model in args["models"])
    # Left to vLLM, this would hold back every grammar that the tool tests rely on.
    text["reasoning_parser"] = "granite"
    # Memory for fewer tokens than the checkpoint's 16,384.
    qwen |= {"max_model_len": "auto", "block_size": 128, "num_gpu_blocks_override": 80}
    path = tmp_path_factory.mktemp("graph") / "serve_config.yaml"
    path.write_text(yaml.safe_dump(config))

    # Even in eager mode vLLM would spend a minute compiling its sampler.
    variables = {**VLLM_ON_CPU, "TORCHDYNAMO_DISABLE": "1"}
    variables |= haproxy_on_loopback(sockets, {})
    variables |= {
        f"RAY_SERVE_HAPROXY_{name}_PORT": str(free_port()) for name in ("STATS", "METRICS")
    }
    with started([BIN / "serve", "run", "--address", "local", path], **variables) as process:
        server = Endpoint(f"http://127.0.0.1:{port}")
        server.process = process

        def ready():
            states = [model["state"] for model in server.states().values()]
            assert "failed" not in states, server.states()
            return states == ["ready"] * 3

        process.wait_until(ready, 800)
        yield server
