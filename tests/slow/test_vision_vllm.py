"""Recent vision families on real vLLM, one engine at a time. It runs in .venv-vllm."""

from types import MappingProxyType

import pytest

from tests.inprocess import serving
from tests.pictures import asking, image_part
from tests.servers import VLLM_ON_CPU
from tests.suites import families
from tests.suites.vision import IMAGES, frames_part
from tests.support.downloads import SMOLVLM2, downloaded
from tests.tiny import tiny_checkpoint

pytest.importorskip("vllm", reason="`make test-slow` runs this file in .venv-vllm")

ON_CPU = {"dtype": "float32", "enforce_eager": True, "skip_mm_profiling": True}
VARIABLES = {
    **VLLM_ON_CPU,
    # Even in eager mode vLLM would spend a minute compiling its sampler.
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


@pytest.fixture(scope="class")
def endpoint(request):
    kind = request.cls.kind
    source = downloaded(SMOLVLM2) if kind == "real" else str(tiny_checkpoint(kind))
    model = {
        "name": kind,
        "source": source,
        "resources": {"gpus": 0},
        "engine_args": {**ON_CPU, "max_model_len": 8192, "disable_log_stats": True},
    }
    if getattr(request.cls, "bfloat16", False):
        model["engine_args"]["dtype"] = "bfloat16"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in VARIABLES.items():
            patch.setenv(name, value)
        with serving({"models": [model]}) as server:
            started = server.chat(model=kind, messages=asking("Hi"), max_tokens=1)
            assert started.status == 200, started.text
            yield server
            server.backend.engines.pop(kind).shutdown()


class TestQwen3VL(families.Qwen3VL):
    pass


class TestQwen35(families.Qwen35):
    bfloat16 = True  # The CPU build's linear attention takes nothing else.


class TestGemma3(families.Gemma3):
    # vLLM's CPU kernels attend causally inside an image. Without token types, so does transformers.
    image_options = MappingProxyType({"return_mm_token_type_ids": False})


class TestGemma4(families.Gemma4):
    pass


class TestMistral3(families.Mistral3):
    pass


class TestLlama4(families.Llama4):
    # An image of a single tile fails in the CPU build's oneDNN kernel, and that ends the engine.
    @pytest.mark.parametrize("size", [(4096, 18), (690, 15420)])
    def test_odd_shapes_are_answered(self, endpoint, model, size):
        super().test_odd_shapes_are_answered(endpoint, model, size)


class TestInternVL(families.InternVL):
    pass


class TestSmolVLM2(families.SmolVLM2):
    def test_a_clip_beside_a_tiled_image_is_refused_with_the_remedy(self, endpoint, model):
        messages = asking("Describe.", frames_part(self.frames()), image_part(IMAGES[0]))
        reply = endpoint.chat(model=model, messages=messages, max_tokens=1)
        assert reply.status == 400 and "do_image_splitting" in reply.error["message"]


class TestRealSmolVLM2(families.RealSmolVLM2):
    kind = "real"
