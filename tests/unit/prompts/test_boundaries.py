"""No two of a client's texts run together, on real chat templates."""

import random
import re

import pytest

from beamsplit.conversation import Message, ToolCall
from beamsplit.generation import MediaPart
from tests.inprocess import serving
from tests.scripted import scripted_model
from tests.tiny import KINDS, tiny_checkpoint
from tests.unit.prompts.learning.stand_ins import PING, TEMPLATES, real
from tests.unit.prompts.models import DIALECTS, Model, assistant, model, result, user
from tests.unit.prompts.test_histories import call, calling, message, prompt_of, prompt_read
from tests.unit.prompts.test_histories import result as tool_message

VISION = [kind for kind in KINDS if kind != "text"]
RUN_TOGETHER = re.compile(r"w\d+ww\d+w")


def random_history(rng, media):
    words = (f"w{n}w" for n in range(1000))

    def parts():
        drawn = [next(words) for _ in range(rng.randint(1, 3))]
        if media and rng.random() < 0.4:
            drawn.insert(rng.randint(0, len(drawn)), MediaPart("image", "a"))
        return tuple(drawn)

    history = []
    for role in rng.choices(["system", "user", "assistant", "tool"], k=rng.randint(1, 7)):
        if role == "tool":
            calls = (ToolCall(None, "ping", "{}"),) * rng.randint(1, 2)
            history += [Message("assistant", parts(), calls), *(result(*parts()) for _ in calls)]
        else:
            reasoning = next(words) if role == "assistant" and rng.random() < 0.5 else None
            history.append(Message(role, parts(), reasoning=reasoning))
    return history


def check(llm, seed, media=False):
    rng = random.Random(seed)
    for _ in range(25):
        history = random_history(rng, media)
        text = llm.build(*history, tools=(PING,) * (rng.random() < 0.2)).text
        assert not RUN_TOGETHER.search(text), text


@pytest.mark.parametrize("name", [*TEMPLATES, *DIALECTS[:4]])
def test_blocks_and_messages_stay_apart(name):
    check(real(name) if name in TEMPLATES else model(name), name)


@pytest.mark.parametrize(
    ("kind", "template"),
    [
        *((kind, None) for kind in VISION),
        ("llava-next", "llava_next"),
        *(("qwen2.5-vl", name) for name in ("qwen2_5_vl", "qwen3_vl", "qwen3_5_think")),
    ],
)
def test_texts_stay_apart_around_images(kind, template):
    llm = Model(str(tiny_checkpoint(kind)), chat_template=TEMPLATES.get(template))
    check(llm, kind, media=True)


@pytest.mark.parametrize("template", [None, "qwen3_5_think"])
def test_a_vision_model_reads_a_result_of_two_blocks_as_two_lines(template):
    source, settings = str(tiny_checkpoint("qwen2-vl")), {"chat_template": TEMPLATES.get(template)}
    history = [message("user", "Hi"), calling(call("a")), tool_message("a", "12", "34")]
    blocks = [{"type": "text", "text": text} for text in ("12", "34")]
    turns = [
        message("user", "Hi"),
        message("assistant", {"type": "tool_use", "id": "a", "name": "tide", "input": {}}),
        message("user", {"type": "tool_result", "tool_use_id": "a", "content": blocks}),
    ]
    with serving({"models": [scripted_model("m", source=source, **settings)]}) as server:
        for route in ("chat", "responses"):
            assert "12\n34" in prompt_of(server, "m", history, route=route)
        body = {"model": "m", "messages": turns, "max_tokens": 1}
        assert "12\n34" in prompt_read(server, "/v1/messages", **body)


def test_a_continued_message_keeps_its_blocks_apart():
    prompt = real("qwen3").build(user("Hi"), assistant("12", "34"), continues_last_message=True)
    assert prompt.text.endswith("12\n34")
