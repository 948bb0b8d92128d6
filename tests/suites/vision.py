"""A vision family gives transformers' own tokens. Needs `endpoint`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests import oracle
from tests.pictures import asking, data_url, image_part, lossless_clip, scene
from tests.tiny import tiny_checkpoint

IMAGES = [scene(1, (500, 375)), scene(2, (230, 410))]
SLOT = {"type": "image"}


def greedy_text(endpoint, model, messages):
    reply = endpoint.client.chat.completions.create(
        model=model, messages=messages, temperature=0, max_tokens=oracle.TOKENS
    )
    return reply.choices[0].message.content


class TinyModel:
    kind = None
    """Which tiny checkpoint the model is."""
    name = None
    """What the server calls it, if not by its kind."""

    @pytest.fixture
    def model(self):
        return self.name or self.kind

    @pytest.fixture
    def source(self):
        return tiny_checkpoint(self.kind)


class VisionContract(TinyModel):
    @pytest.mark.parametrize("count", [0, 1, 2])
    def test_prompt_and_greedy_tokens_are_transformers_own(self, endpoint, model, source, count):
        images = IMAGES[:count]
        expected = oracle.greedy(
            source, asking("Describe.", *[SLOT] * count), images=[images] if images else None
        )
        messages = asking("Describe.", *map(image_part, images))
        oracle.assert_same_reply(endpoint, model, source, messages, expected)

    def test_a_second_image_later_in_the_chat_is_seen_in_order(self, endpoint, model, source):
        def chat(first, second):
            said = {"role": "assistant", "content": [{"type": "text", "text": "A lake."}]}
            return [*asking("What is this?", first), said, *asking("And this?", second)]

        expected = oracle.greedy(source, chat(SLOT, SLOT), images=[IMAGES])
        oracle.assert_same_reply(endpoint, model, source, chat(*map(image_part, IMAGES)), expected)

    def test_string_content_reaches_the_model(self, endpoint, model, source):
        expected = oracle.greedy(source, asking("Describe."))
        messages = [{"role": "user", "content": "Describe."}]
        oracle.assert_same_reply(endpoint, model, source, messages, expected)

    def test_each_image_gets_its_own_reply_even_at_the_same_time(self, endpoint, model):
        chats = [asking("Describe.", image_part(image)) for image in IMAGES]
        alone = [greedy_text(endpoint, model, chat) for chat in chats]
        with ThreadPoolExecutor(2) as pool:
            together = list(pool.map(lambda chat: greedy_text(endpoint, model, chat), chats))
        assert together == alone
        assert alone[0] != alone[1]

    def test_a_typed_placeholder_beside_a_real_image_is_text(self, endpoint, model):
        def usage(text):
            messages = asking(text, image_part(IMAGES[0]))
            return endpoint.chat(model=model, messages=messages, max_tokens=1).json["usage"]

        assert 4 < usage("<image><|image_pad|>")["prompt_tokens"] - usage("a")["prompt_tokens"] < 16

    @pytest.mark.parametrize("size", [(1, 1), (26, 28), (4096, 18), (690, 15420)])
    def test_odd_shapes_are_answered(self, endpoint, model, size):
        messages = asking("Describe.", image_part(scene(3, size), "JPEG"))
        reply = endpoint.chat(model=model, messages=messages, max_tokens=1)
        assert reply.status == 200, reply.text

    def test_temperature_works_whatever_the_checkpoint_says(self, endpoint, model):
        reply = endpoint.client.chat.completions.create(
            model=model, messages=asking("Describe."), temperature=1.5, n=3, seed=1, max_tokens=6
        )
        assert len({choice.message.content for choice in reply.choices}) == 3


class VideoContract(TinyModel):
    @pytest.mark.parametrize("form", ["clip", "frames"])
    def test_video_gives_transformers_own_tokens(self, endpoint, model, source, form):
        frames = [scene(seed, (392, 280)) for seed in range(4)]
        expected = oracle.greedy(
            source,
            asking("Describe.", {"type": "video"}),
            videos=[np.stack(frames)],
            video_metadata=[{"total_num_frames": 4, "fps": 2, "frames_indices": [0, 1, 2, 3]}],
            do_sample_frames=False,
        )
        if form == "clip":
            url = data_url(lossless_clip(frames, fps=2), "video/x-matroska")
            part = {"type": "video_url", "video_url": {"url": url}}
        else:
            part = {"type": "video", "video": [image_part(f)["image_url"]["url"] for f in frames]}
        oracle.assert_same_reply(endpoint, model, source, asking("Describe.", part), expected)
