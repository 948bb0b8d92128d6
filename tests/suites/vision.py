"""A vision family gives transformers' own tokens. Needs `endpoint`."""

from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import numpy as np
import pytest

from beamsplit.checkpoint import Checkpoint
from beamsplit.settings import ModelSettings
from tests.inprocess import serving
from tests.pictures import asking, data_url, image_part, lossless_clip, scene
from tests.support import oracle
from tests.tiny import tiny_checkpoint

IMAGES = [scene(1, (500, 375)), scene(2, (230, 410))]
SLOT, CLIP_SLOT = {"type": "image"}, {"type": "video"}


def serving_tiny(kind, **settings):
    return serving({"models": [{"name": kind, "source": str(tiny_checkpoint(kind)), **settings}]})


def frames_part(frames):
    return {"type": "video", "video": [image_part(frame)["image_url"]["url"] for frame in frames]}


def greedy_text(endpoint, model, messages, tokens=oracle.TOKENS):
    reply = endpoint.client.chat.completions.create(
        model=model, messages=messages, temperature=0, max_tokens=tokens
    )
    return reply.choices[0].message.content


class TinyModel:
    kind = None
    """Which tiny checkpoint the model is."""
    name = None
    """What the server calls it, if not by its kind."""
    bfloat16 = False
    """Whether the engine cannot run it in float32, as the oracle does."""

    def assert_same_reply(self, *arguments):
        oracle.assert_same_reply(*arguments, bfloat16=self.bfloat16)

    @pytest.fixture
    def model(self):
        return self.name or self.kind

    @pytest.fixture
    def source(self):
        return tiny_checkpoint(self.kind)


class VisionContract(TinyModel):
    image_options = MappingProxyType({})
    """What to tell transformers' processor, if the engine is known to differ from its default."""

    @pytest.mark.parametrize("count", [0, 1, 2])
    def test_prompt_and_greedy_tokens_are_transformers_own(self, endpoint, model, source, count):
        images = IMAGES[:count]
        given = {"images": [images], **self.image_options} if images else {}
        expected = oracle.greedy(source, asking("Describe.", *[SLOT] * count), **given)
        messages = asking("Describe.", *map(image_part, images))
        self.assert_same_reply(endpoint, model, source, messages, expected)

    def test_a_second_image_later_in_the_chat_is_seen_in_order(self, endpoint, model, source):
        def chat(first, second):
            said = {"role": "assistant", "content": [{"type": "text", "text": "A lake."}]}
            return [*asking("What is this?", first), said, *asking("And this?", second)]

        expected = oracle.greedy(source, chat(SLOT, SLOT), images=[IMAGES], **self.image_options)
        self.assert_same_reply(endpoint, model, source, chat(*map(image_part, IMAGES)), expected)

    def test_string_content_reaches_the_model(self, endpoint, model, source):
        expected = oracle.greedy(source, asking("Describe."))
        messages = [{"role": "user", "content": "Describe."}]
        self.assert_same_reply(endpoint, model, source, messages, expected)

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

    def test_the_familys_own_typed_placeholder_is_text(self, endpoint, model, source):
        checkpoint = Checkpoint(ModelSettings(name="m", source=str(source)))
        placeholder = checkpoint.placeholder_id("image")

        def count(text):
            body = {"model": model, "messages": asking(text, image_part(IMAGES[0]))}
            assert endpoint.chat(**body, max_tokens=1).status == 200
            return endpoint.send("/tokenize", body).json["tokens"].count(placeholder)

        assert count(checkpoint.tokenizer.convert_ids_to_tokens(placeholder)) == count("a")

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
    frame_size = (392, 280)
    """One that the family's processor scales as the media tier does, or not at all."""
    clip_options = MappingProxyType({})
    """What transformers' processor must be told to process a clip."""

    def frames(self, count=4, seed=0):
        return [scene(seed + index, self.frame_size) for index in range(count)]

    def expected(self, source, messages, clips, **images):
        metadata = [
            {"total_num_frames": len(clip), "fps": 2, "frames_indices": list(range(len(clip)))}
            for clip in clips
        ]
        videos = {"videos": [list(map(np.stack, clips))], "video_metadata": metadata}
        options = {"do_sample_frames": False, **self.clip_options}
        return oracle.greedy(source, messages, **videos, **images, **options)

    @pytest.mark.parametrize("form", ["clip", "frames"])
    def test_video_gives_transformers_own_tokens(self, endpoint, model, source, form):
        frames = self.frames()
        expected = self.expected(source, asking("Describe.", CLIP_SLOT), [frames])
        if form == "clip":
            url = data_url(lossless_clip(frames, fps=2), "video/x-matroska")
            part = {"type": "video_url", "video_url": {"url": url}}
        else:
            part = frames_part(frames)
        self.assert_same_reply(endpoint, model, source, asking("Describe.", part), expected)

    def test_each_of_two_clips_of_different_lengths_counts(self, endpoint, model):
        def first_logprob(*clips):
            messages = asking("Describe.", *map(frames_part, clips))
            reply = endpoint.client.chat.completions.create(
                model=model, messages=messages, temperature=0, max_tokens=1, logprobs=True
            )
            return round(reply.choices[0].logprobs.content[0].logprob, 3)

        long, short = self.frames(3), self.frames(1)
        pairs = [(long, short), (self.frames(3, seed=9), short), (long, self.frames(1, seed=9))]
        assert len({first_logprob(*pair) for pair in pairs}) == 3
