"""The heart of each recent vision family's contract. tests/slow runs all of it, on both engines."""

import pytest

from tests.suites.families import (
    Gemma3,
    Gemma4,
    InternVL,
    Llama4,
    Mistral3,
    Qwen3VL,
    Qwen35,
    SmolVLM2,
)
from tests.suites.vision import VideoContract, serving_tiny
from tests.tiny import tiny_checkpoint


@pytest.mark.parametrize(
    "family", [Qwen3VL, Qwen35, Gemma3, Gemma4, Mistral3, Llama4, InternVL, SmolVLM2]
)
def test_images_and_clips_give_transformers_own_tokens(family):
    contract, kind, source = family(), family.kind, tiny_checkpoint(family.kind)
    with serving_tiny(kind, engine="transformers") as endpoint:
        contract.test_prompt_and_greedy_tokens_are_transformers_own(endpoint, kind, source, 2)
        contract.test_each_image_gets_its_own_reply_even_at_the_same_time(endpoint, kind)
        if isinstance(contract, VideoContract):
            contract.test_video_gives_transformers_own_tokens(endpoint, kind, source, "frames")
