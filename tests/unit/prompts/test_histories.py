"""Histories as clients send them, through the HTTP application, on real chat templates."""

import json
import random
import re
from itertools import count

import pytest

from tests.inprocess import serving
from tests.pictures import image_part, scene
from tests.scripted import scripted_model
from tests.support.templates import real_templates, save_byte_model
from tests.tiny import tiny_checkpoint

TEMPLATES = real_templates()
VISION = {"llava_next": "llava-next", "qwen2_5_vl": "qwen2.5-vl", "qwen3_5_think": "qwen2.5-vl"}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
TIDE = {"name": "tide", "description": "Tide times", "parameters": SCHEMA}
IMAGE = image_part(scene(1, (56, 56)))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    text = [
        scripted_model(name, source=save_byte_model(tmp_path_factory.mktemp("model"), template))
        for name, template in TEMPLATES.items()
    ]
    vision = [
        scripted_model(
            f"{name}.vl", source=str(tiny_checkpoint(kind)), chat_template=TEMPLATES[name]
        )
        for name, kind in VISION.items()
    ]
    with serving({"models": text + vision}) as endpoint:
        yield endpoint


def message(role, *parts, **fields):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    is_plain = len(parts) == 1 and isinstance(parts[0], str)
    return {"role": role, "content": parts[0] if is_plain else content or None, **fields}


def call(call_id, arguments='{"port": "Oban"}'):
    return {"id": call_id, "type": "function", "function": {"name": "tide", "arguments": arguments}}


def calling(*calls, **fields):
    return message("assistant", tool_calls=list(calls)) | fields


def result(call_id, *parts):
    return message("tool", *parts, tool_call_id=call_id)


def as_items(messages):
    """The same history for the Responses API."""
    for each in messages:
        content = each["content"] or []
        if isinstance(content, list):
            content = [
                {**part, "type": {"text": "input_text", "image_url": "input_image"}[part["type"]]}
                for part in content
            ]
        if thought := each.get("reasoning_content"):
            yield {"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]}
        if each["role"] == "tool":
            output = {"call_id": each["tool_call_id"], "output": content}
            yield {"type": "function_call_output", **output}
        else:
            yield {"role": each["role"], "content": content}
        for made in each.get("tool_calls", []):
            yield {"type": "function_call", "call_id": made["id"], **made["function"]}


def prompt_read(server, path, **body):
    """The text that the engine is given."""
    answer = server.send(path, body)
    assert answer.status == 200, (answer.text, body)
    ids = server.backend.generations.pop().token_ids
    return server.backend.checkpoint(body["model"]).tokenizer.decode(list(ids))


def prompt_of(server, model, messages, tools=True, route="chat"):
    if route == "chat":
        offered = [{"type": "function", "function": TIDE}] if tools else []
        body = {"messages": messages, "tools": offered, "max_tokens": 1}
        return prompt_read(server, "/v1/chat/completions", model=model, **body)
    offered = [{"type": "function", **TIDE}] if tools else []
    body = {"input": list(as_items(messages)), "tools": offered, "max_output_tokens": 1}
    return prompt_read(server, "/v1/responses", model=model, **body)


def in_order(text, *words):
    positions = [text.index(word) for word in words]
    return positions == sorted(positions)


both_routes = pytest.mark.parametrize("route", ["chat", "responses"])


def random_history(rng, images=False):
    """Messages of any role in any order. Each text is a word of its own, such as `w12w`."""
    words, ids = (f"w{n}w" for n in count()), (f"call_{n}" for n in count())

    def parts(least=1):
        drawn = [next(words) for _ in range(rng.randint(least, 2))]
        if images and drawn and rng.random() < 0.1:
            drawn.insert(rng.randint(0, len(drawn)), IMAGE)
        return drawn

    def arguments():
        return rng.choice(['{"port": "%s"}', '{"port": "%s', '["%s"]']) % next(words)

    def turn(kind):
        thought = rng.choice([{}, {"reasoning_content": "Hmm."}])
        if kind == "orphan":
            return [result(next(ids), *parts())]
        if kind == "assistant":
            return [message(kind, *parts(least=0), **thought)]
        if kind != "calls":
            return [message(kind, *parts())]
        calls = [call(next(ids), arguments()) for _ in range(rng.randint(1, 2))]
        later = [result(made["id"], *parts()) for made in calls]
        later += [message("user", *parts())] * (rng.random() < 0.2)
        rng.shuffle(later)
        return [message("assistant", *parts(least=0), tool_calls=calls, **thought), *later]

    kinds = ["system", "user", "assistant", "calls", "orphan"]
    drawn = rng.choices(kinds, weights=[2, 3, 2, 3, 1], k=rng.randint(1, 6))
    return [each for kind in drawn for each in turn(kind)]


@pytest.mark.parametrize("model", [*TEMPLATES, *(f"{name}.vl" for name in VISION)])
def test_no_text_of_any_message_is_lost(server, model):
    rng = random.Random(model)
    for route in ["chat", "responses"] * 6:
        history, tools = random_history(rng, images=model.endswith(".vl")), rng.random() < 0.6
        prompt = prompt_of(server, model, history, tools, route)
        words = re.findall(r'(?<=")w\d+w', json.dumps(history))
        assert [word for word in words if word not in prompt] == [], (history, prompt)
        assert ("Tide times" in prompt) == tools, (history, prompt)


@both_routes
@pytest.mark.parametrize("model", ["llava_next.vl", "qwen2_5_vl.vl", "qwen2_5"])
def test_a_shipped_model_reads_every_part_and_its_tools(server, model, route):
    history = [
        message("system", "Be brief.", "Use metres."),
        message("user", "Hi"),
        message("assistant", "Hello.", "Ask away."),
        message("user", "When is high water?"),
    ]
    prompt = prompt_of(server, model, history, route=route)
    assert in_order(prompt, "Be brief.", "Use metres.", "Tide times", "Hello.", "Ask away.")


@both_routes
@pytest.mark.parametrize("tools", [False, True])
@pytest.mark.parametrize("model", ["gemma3", "qwen3_5_think", "mistral", "llama3_1"])
def test_a_system_message_alone_reaches_the_model(server, model, tools, route):
    assert "Tell a joke." in prompt_of(
        server, model, [message("system", "Tell a joke.")], tools, route
    )


@pytest.mark.parametrize("model", ["qwen2_5", "llama3_1", "qwen3"])
@pytest.mark.parametrize("roles", ["system", "assistant user", "system user system user user"])
def test_a_history_that_the_template_takes_whole_is_not_reshaped(server, model, roles):
    history = [message(role, f"Text {n}") for n, role in enumerate(roles.split())]
    tokenizer = server.backend.checkpoint(model).tokenizer
    own = tokenizer.apply_chat_template(history, add_generation_prompt=True, tokenize=False)
    assert prompt_of(server, model, history, tools=False) == own


@both_routes
@pytest.mark.parametrize("model", [f"{name}.vl" for name in VISION])
def test_a_message_between_results_moves_after_them(server, model, route):
    history = [
        message("user", "Hi"),
        calling(call("a"), call("b")),
        result("a", "first"),
        message("user", "A screenshot", IMAGE),
        result("b", "second"),
    ]
    prompt = prompt_of(server, model, history, route=route)
    assert in_order(prompt.partition("Hi")[2], "first", "second", "A screenshot")


@both_routes
def test_results_follow_their_own_calls_however_late_they_come(server, route):
    history = [
        message("user", "Hi"),
        calling(call("a", '{"port": "Oban"}')),
        message("user", "And Wick?"),
        calling(call("b", '{"port": "Wick"}')),
        result("b", "3 m"),
        result("a", "4 m"),
        calling(call("a", '{"port": "Ayr"}')),
        result("a", "5 m"),
    ]
    prompt = prompt_of(server, "qwen2_5", history, route=route)
    assert in_order(prompt, "Oban", "4 m", "And Wick?", '"Wick"', "3 m", "Ayr", "5 m")


@both_routes
@pytest.mark.parametrize("model", ["qwen2_5", "gptoss", "mistral_large_4", "gemma3"])
def test_a_result_whose_call_was_trimmed_is_text(server, model, route):
    history = [message("system", "Be brief."), result("gone", "4 m"), message("user", "So?")]
    prompt = prompt_of(server, model, history, route=route)
    assert in_order(prompt, "result of an earlier call to a tool:\n4 m", "So?")


@both_routes
@pytest.mark.parametrize("model", ["qwen3_coder", "qwen3_5_think", "glm4moe", "lfm2_v2", "qwen2_5"])
@pytest.mark.parametrize("answered", [True, False])
def test_a_call_that_was_cut_short_can_be_sent_back(server, model, answered, route):
    history = [message("user", "Hi"), calling(call("a", '{"port": "Loch Sh'))]
    history += [result("a", "Bad JSON")] * answered + [message("user", "Again")]
    assert in_order(prompt_of(server, model, history, route=route), "Loch Sh", "Again")


@pytest.mark.parametrize("model", ["qwen3", "mistral_large_4", "gptoss", "muse_glimmer"])
@pytest.mark.parametrize("text", [None, "Checking."])
def test_reasoning_in_a_tool_loop_shows_once(server, model, text):
    turn = calling(call("a"), call("b"), content=text, reasoning_content="Two ports.")
    history = [message("user", "Hi"), turn, result("a", "4 m"), result("b", "3 m")]
    prompt = prompt_of(server, model, history)
    assert prompt.count("Two ports.") == 1


@both_routes
@pytest.mark.parametrize(
    ("sent", "read"),
    [
        ("cut \ud83d", "cut \ufffd"),
        ("\ude00 and \ud83d\ud83d\ude00\ude00", "\ufffd and \ufffd😀\ufffd"),
        ("C:\\ud83d \\\ud83d \\ud83d\ude00", "C:\\ud83d \\\ufffd \\ud83d\ufffd"),
    ],
    ids=["at the end", "beside a whole one", "after a backslash"],
)
def test_half_an_emoji_becomes_a_replacement_character(server, sent, read, route):
    arguments = json.dumps({"port": "Ayr \ud83d"})
    history = [message("user", sent), calling(call("a", arguments)), result("a", sent)]
    prompt = prompt_of(server, "qwen2_5", history, route=route)
    assert prompt.count(read) == 2
    assert '{"port": "Ayr \ufffd"}' in prompt


THOUGHT = "Ask the tide table."
THOUGHT_AS_TEXT = [{"type": "text", "text": THOUGHT}]
ENCRYPTED = {"type": "reasoning.encrypted", "data": "c2VjcmV0"}


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": THOUGHT},
        {"reasoning": THOUGHT, "reasoning_content": ""},
        {"reasoning": {"content": THOUGHT_AS_TEXT}},
        {"reasoning_text": THOUGHT},
        {"thinking": THOUGHT},
        {"thinking_blocks": [{"type": "thinking", "thinking": THOUGHT, "signature": "c2ln"}]},
        {"reasoning_details": [ENCRYPTED, {"type": "reasoning.text", "text": THOUGHT}]},
        {"reasoning": THOUGHT, "reasoning_details": [{"summary": THOUGHT}]},
        {"content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "redacted_thinking"}]},
        {"content": [{"type": "thinking", "thinking": THOUGHT_AS_TEXT}]},
        {"content": [{"type": "reasoning", "text": THOUGHT}]},
        {"content": [{"type": "reasoning", "reasoning": THOUGHT}]},
        {"content": [{"type": "reasoning", "summary": THOUGHT_AS_TEXT}]},
        {"content": [{"type": "reasoning_content", "reasoning_content": {"text": THOUGHT}}]},
    ],
    ids=str,
)
def test_reasoning_is_read_wherever_a_client_puts_it(server, fields):
    def history(**fields):
        return [message("user", "Hi"), calling(call("a"), **fields), result("a", "4 m")]

    expected = prompt_of(server, "qwen3", history(reasoning_content=THOUGHT))
    assert f"<think>\n{THOUGHT}\n</think>" in expected
    assert prompt_of(server, "qwen3", history(**fields)) == expected
    items = list(as_items(history()))
    items[1] |= fields
    body = {"input": items, "tools": [{"type": "function", **TIDE}], "max_output_tokens": 1}
    assert prompt_read(server, "/v1/responses", model="qwen3", **body) == expected


def test_only_an_assistant_has_reasoning(server):
    asked = message("user", {"type": "thinking", "thinking": THOUGHT})
    answer = server.chat(model="qwen3", messages=[asked])
    assert (answer.status, answer.error["param"]) == (400, "messages[0].content")
