"""The whole contract of each recent vision family, on the transformers engine."""

import pytest

from tests.inprocess import serving
from tests.suites import families
from tests.suites.vision import VideoContract, VisionContract, serving_tiny
from tests.support.downloads import SMOLVLM2, downloaded


@pytest.fixture(scope="class")
def endpoint(request):
    with serving_tiny(request.cls.kind, engine="transformers") as server:
        yield server


class TestQwen3VL(families.Qwen3VL):
    pass


class TestQwen35(families.Qwen35):
    pass


class TestGemma3(families.Gemma3):
    pass


class TestGemma4(families.Gemma4):
    pass


class TestMistral3(families.Mistral3):
    pass


class TestLlama4(families.Llama4):
    pass


class TestInternVL(families.InternVL):
    pass


class TestSmolVLM2(families.SmolVLM2):
    pass


class Unlisted(VisionContract):
    def test_beamsplit_has_no_record_of_it(self, endpoint, model):
        assert not endpoint.backend.checkpoint(model).family.model_types


class TestLfm2VL(Unlisted):
    kind = "lfm2-vl"


class TestCrossAttention(Unlisted):
    kind = "mllama"


class TestGlm4V(Unlisted, VideoContract):
    kind = "glm4v"


class TestRealSmolVLM2(families.RealSmolVLM2):
    @pytest.fixture(scope="class")
    @staticmethod
    def endpoint():
        model = {"name": "video", "source": downloaded(SMOLVLM2), "engine": "transformers"}
        with serving({"models": [model]}) as server:
            yield server
