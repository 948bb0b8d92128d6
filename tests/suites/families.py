"""The contracts that each recent vision family meets, on any engine."""

import re
from types import MappingProxyType

import pytest

from tests.pictures import asking, data_url, disc, image_part, lossless_clip
from tests.suites.vision import (
    CLIP_SLOT,
    IMAGES,
    SLOT,
    VideoContract,
    VisionContract,
    frames_part,
    greedy_text,
)


class MixedContract(VisionContract, VideoContract):
    def test_a_clip_and_an_image_together_give_transformers_own_tokens(
        self, endpoint, model, source
    ):
        frames = self.frames()
        slots = asking("Describe.", CLIP_SLOT, SLOT)
        expected = self.expected(source, slots, [frames], images=[IMAGES[:1]])
        messages = asking("Describe.", frames_part(frames), image_part(IMAGES[0]))
        self.assert_same_reply(endpoint, model, source, messages, expected)


class Qwen3VL(MixedContract):
    kind, frame_size = "qwen3-vl", (384, 288)


class Qwen35(Qwen3VL):
    kind = "qwen3.5"


class Gemma3(VisionContract):
    kind = "gemma3"


class Gemma4(MixedContract):
    kind = "gemma4"


class Mistral3(VisionContract):
    kind = "mistral3"


class Llama4(VisionContract):
    kind = "llama4"


class InternVL(MixedContract):
    kind = "internvl"
    clip_options = MappingProxyType({"size": {"height": 448, "width": 448}})


class SmolVLM2(VisionContract, VideoContract):
    kind = "smolvlm2"

    def test_a_grammar_works_although_the_placeholder_is_outside_the_vocabulary(
        self, endpoint, model
    ):
        function = {"name": "ping", "parameters": {"type": "object", "properties": {}}}
        reply = endpoint.client.chat.completions.create(
            model=model,
            messages=asking("<video>", frames_part(self.frames(2))),
            tools=[{"type": "function", "function": function | {"strict": True}}],
            tool_choice="required",
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=100,
        )
        assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["ping"]


class RealSmolVLM2:
    """Needs an `endpoint` whose only model is the real SmolVLM2."""

    @pytest.mark.parametrize("colour", ["red", "blue"])
    def test_it_answers_a_question_about_a_clip(self, endpoint, colour):
        frames = [disc(colour).rotate(0, translate=(x, 0), fillcolor="white") for x in (-99, 99)]
        url = data_url(lossless_clip(frames, fps=1), "video/x-matroska")
        clip = {"type": "video_url", "video_url": {"url": url}}
        messages = asking("What color is the circle in this video?", clip)
        answer = greedy_text(endpoint, "auto", messages, tokens=16).lower()
        assert {"red", "blue"} & set(re.findall(r"\w+", answer)) == {colour}, answer
