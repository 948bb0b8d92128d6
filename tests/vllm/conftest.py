"""serve_config.yaml on vLLM's CPU build, for what needs real arithmetic."""

import pytest

from tests.servers import VLLM_ON_CPU
from tests.support.downloads import SMOLLM, downloaded
from tests.support.shipped_graph import serve_run, small_config

ON_CPU = {"dtype": "float32", "enforce_eager": True, "skip_mm_profiling": True}


@pytest.fixture(scope="session")
def endpoint():
    config, models = small_config(downloaded(SMOLLM))
    for tier in ("ingress", "media"):
        config["applications"][0]["args"][tier]["resources"]["cpus"] = 0
    for model in models.values():
        model["resources"] = {"gpus": 0, "cpus": 0}
        model["engine_args"] |= {**ON_CPU, "max_model_len": 8192}
    # Even in eager mode vLLM would spend a minute compiling its sampler.
    with serve_run(config, **VLLM_ON_CPU, TORCHDYNAMO_DISABLE="1") as server:
        yield server
