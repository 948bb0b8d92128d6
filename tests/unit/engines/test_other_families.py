"""The families that the shared graph does not hold, on the transformers engine, through HTTP."""

import openai
import pytest

from tests.inprocess import serving
from tests.suites.vision import VideoContract, VisionContract
from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="module")
def endpoint():
    models = [
        {"name": kind, "source": str(tiny_checkpoint(kind)), "engine": "transformers"}
        for kind in ("qwen2.5-vl", "llava", "llava-onevision")
    ]
    with serving({"models": models}) as server:
        yield server


class TestQwen25VL(VisionContract, VideoContract):
    kind = "qwen2.5-vl"


class TestLlava(VisionContract):
    kind = "llava"


class TestLlavaOneVision(VisionContract, VideoContract):
    kind = "llava-onevision"

    def test_each_of_two_clips_of_different_lengths_counts(self, endpoint, model):
        """transformers' OneVision cannot take them, and the client is told so."""
        with pytest.raises(openai.BadRequestError, match="give every clip as many frames"):
            super().test_each_of_two_clips_of_different_lengths_counts(endpoint, model)
