"""Checkpoints of families that Beamsplit has no record of, on the transformers engine."""

import pytest

from tests.suites.vision import VideoContract, VisionContract, serving_tiny


@pytest.fixture(scope="class")
def endpoint(request):
    with serving_tiny(request.cls.kind, engine="transformers") as server:
        assert not server.backend.checkpoint(request.cls.kind).family.model_types
        yield server


class TestLfm2VL(VisionContract):
    kind = "lfm2-vl"


class TestCrossAttention(VisionContract):
    kind = "mllama"


class TestGlm4V(VisionContract, VideoContract):
    kind = "glm4v"
