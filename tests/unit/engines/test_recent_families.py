"""Recent vision families on the transformers engine, through HTTP."""

import pytest

from tests.suites import families
from tests.suites.vision import serving_tiny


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
