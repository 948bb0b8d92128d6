"""Resumed replies on real vLLM, one engine at a time. It runs in .venv-vllm."""

import pytest

from tests.slow.test_vision_vllm import ON_CPU, VARIABLES
from tests.suites.pauses import PauseContract
from tests.suites.resume import ResumeContract, cutting
from tests.support.downloads import SMOLLM
from tests.tiny import tiny_checkpoint

pytest.importorskip("vllm", reason="`make test-slow` runs this file in .venv-vllm")


@pytest.fixture(scope="class")
def endpoint(request):
    model = {
        "source": str(tiny_checkpoint("qwen2-vl")) if request.cls.takes_images else SMOLLM,
        "resources": {"gpus": 0},
        "engine_args": {**ON_CPU, "max_model_len": 2048, "disable_log_stats": True},
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in VARIABLES.items():
            patch.setenv(name, value)
        with cutting(model) as server:
            yield server
            server.backend.engines.pop("text").shutdown()


class TestTinyQwen2VL(ResumeContract):
    takes_images, keeps_seeds, masks_logprobs = True, False, True


class TestSmolLM2(ResumeContract, PauseContract):
    keeps_seeds, masks_logprobs = False, True
