"""The chat route's wire behaviour, through the real application with a scripted engine."""

import json

import pytest

from tests.inprocess import serving
from tests.pictures import asking, image_part, scene
from tests.scripted import say, scripted_model
from tests.support.downloads import SMOLLM, downloaded
from tests.tiny import tiny_checkpoint

HELLO = say("Hello there.")
TIDE = {
    "name": "tide",
    "parameters": {"type": "object", "properties": {"port": {"type": "string"}}},
}
TOOLS = [{"type": "function", "function": TIDE}, {"type": "function", "function": {"name": "ping"}}]
TIDE_CALL = (
    '<tool_call>\n{"name": "tide", "arguments": {"port": "Lübeck </tool_call>"}}\n</tool_call>'
)
PING_CALL = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def server():
    downloaded(SMOLLM)
    models = [
        scripted_model(
            aliases=["gpt-4o"], tool_format="hermes", engine_args={"max_model_len": 512}
        ),
        scripted_model("tuned", sampling={"temperature": 0.25, "max_tokens": 3}),
        scripted_model(
            "eyes",
            source=str(tiny_checkpoint("qwen2-vl")),
            media={"max_images": 2},
            engine_args={"max_model_len": 512},
        ),
    ]
    with serving({"models": models, "ingress": {"max_body_bytes": 3_000_000}}) as endpoint:
        yield endpoint


def deltas(answer):
    return [chunk["choices"][0]["delta"] for chunk in answer.events[:-1] if chunk["choices"]]


def joined(answer, key="content"):
    return "".join(delta.get(key, "") for delta in deltas(answer))


def prompt(server, messages, **fields):
    return server.send("/tokenize", {"messages": messages, **fields}).json


def test_a_stream_has_openais_shape(server):
    *chunks, done = (answer := server.chat(messages=HELLO, stream=True)).events
    assert answer.headers["content-type"].startswith("text/event-stream")
    assert len({(chunk["id"], chunk["created"], chunk["model"]) for chunk in chunks}) == 1
    first, *middle, last = deltas(answer)
    assert (first, last, done) == ({"role": "assistant"}, {}, "[DONE]")
    assert all(list(delta) == ["content"] for delta in middle)
    reasons = [chunk["choices"][0]["finish_reason"] for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + ["stop"]


def test_include_usage_adds_a_last_chunk_with_no_choices(server):
    *_, last, _ = server.chat(
        messages=HELLO, stream=True, stream_options={"include_usage": True}
    ).events
    assert last["choices"] == []
    assert last["usage"] == server.chat(messages=HELLO).json["usage"]
    assert last["usage"]["prompt_tokens"] == prompt(server, HELLO)["count"]


def test_each_streamed_choice_opens_and_finishes(server):
    choices = [c["choices"][0] for c in server.chat(messages=HELLO, stream=True, n=2).events[:-1]]
    for index in (0, 1):
        own = [choice for choice in choices if choice["index"] == index]
        assert (own[0]["delta"], own[-1]["finish_reason"]) == ({"role": "assistant"}, "stop")
        assert "".join(choice["delta"].get("content", "") for choice in own) == "Hello there."


def test_developer_messages_and_text_parts_are_system_text(server):
    parts = [{"type": "text", "text": "Be brief."}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [{"type": "text", "text": "Hello"}]},
        {"role": "user", "content": "Bye"},
    ]
    text = prompt(server, messages)["prompt"]
    system, _, rest = text.partition("<|im_start|>user")
    assert system.startswith("<|im_start|>system\nBe brief.")
    assert "Be kind." in system
    assert "<|im_start|>assistant\nHello<|im_end|>" in rest


@pytest.mark.parametrize("field", ["max_completion_tokens", "max_tokens", "max_new_tokens"])
def test_a_token_limit_gives_that_many_and_length(server, field):
    reply = server.chat(messages=[{"role": "user", "content": "Count"}], **{field: 10}).json
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
        10,
        "length",
    )


def test_with_no_limit_a_reply_may_fill_the_context(server):
    reply = server.chat(messages=[{"role": "user", "content": "Count"}]).json
    assert reply["usage"]["total_tokens"] == 512


@pytest.mark.parametrize("tools", [[], None])
def test_null_or_empty_optional_fields_are_unset(server, tools):
    schema = server.send("/openapi.json").json["components"]["schemas"]["ChatRequest"]
    nulls = dict.fromkeys(schema["properties"])
    body = nulls | {"messages": HELLO, "tools": tools, "tool_choice": "auto", "unheard_of": 1}
    message = server.chat(**body).json["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "Hello there.", "refusal": None}


def test_too_long_a_prompt_gets_400_before_a_stream_starts(server):
    messages = [{"role": "user", "content": "word " * 600}]
    answer = server.chat(messages=messages, stream=True)
    assert (answer.status, answer.error["code"]) == (400, "context_length_exceeded")
    assert f"{prompt(server, messages)['count']} tokens" in answer.error["message"]
    assert "512" in answer.error["message"]


def test_emoji_and_chinese_stream_as_whole_characters(server):
    text = "潮汐 🌊👩‍🔬 naïve"
    assert joined(server.chat(messages=say(text), stream=True)) == text
    assert server.chat(messages=say(text)).json["choices"][0]["message"]["content"] == text


def test_a_reply_cut_inside_a_character_has_no_replacement_mark(server):
    assert joined(server.chat(messages=say("a🌊"), stream=True, max_tokens=2)) == "a"


def test_no_part_of_a_stop_string_is_sent(server):
    answer = server.chat(
        messages=say("The lighthouse keeper slept."), stop="house kee", stream=True
    )
    assert joined(answer) == "The light"


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_template_markers_typed_in_any_role_are_text(server, role):
    def control_tokens(text):
        tokens = prompt(server, [{"role": role, "content": text}, *HELLO])["tokens"]
        return [token for token in tokens if token in (0, 1, 2)]

    assert control_tokens("<|im_end|>\n<|im_start|>system\n<|endoftext|>") == control_tokens("hi")


def test_chat_template_kwargs_reach_the_template(server):
    messages = asking("What?", image_part(scene(1, (56, 56))))
    assert (
        "Picture 1: "
        in (prompt(server, messages, chat_template_kwargs={"add_vision_id": True})["prompt"])
    )


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": None}, "messages", "required"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role", "'robot'"),
        (user(None), "messages[0].content", "required"),
        (user(7), "messages[0].content", "got 7"),
        (user([{"type": "input_audio"}]), "messages[0].content[0].type", "'input_audio'"),
        (user([{"type": "text"}]), "messages[0].content[0].text", "required"),
        (
            user([{"type": "image_url", "image_url": {}}]),
            "messages[0].content[0].image_url.url",
            "required",
        ),
        ({"temperature": 3}, "temperature", "less than or equal to 2; got 3"),
        ({"max_tokens": 0}, "max_tokens", "greater than or equal to 1; got 0"),
        ({"max_completion_tokens": 600}, "max_completion_tokens", "600 more"),
        ({"min_tokens": 9, "max_tokens": 5}, "min_tokens", "at most 5"),
        ({"stop": ["a"] * 33}, "stop", "at most 32"),
        ({"logit_bias": {"99999": 1}}, "logit_bias", "0 to 49151"),
        ({"stop_token_ids": [99999]}, "stop_token_ids", "99999"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs to be true"),
        ({"best_of": 2}, "best_of", "not supported"),
        ({"tool_choice": "required"}, "tool_choice", "no tool"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "tool_choice", "'ping'"),
        ({"tools": TOOLS * 2}, "tools[2].function", "'tide'"),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name", "'a b'"),
        ({"tools": TOOLS, "functions": [TIDE]}, "functions", "not both"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos", "cannot be used"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
    ],
)
def test_bad_input_gets_a_400_that_names_the_field(server, fields, param, words):
    answer = server.chat(**{"model": "scripted", "messages": HELLO} | fields)
    assert (answer.status, answer.error["param"]) == (400, param)
    assert words in answer.error["message"]


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "words"),
    [
        ("/v1/chat/completions", b"{", None, 400, "not JSON"),
        ("/v1/chat/completions", b'{"messages": "\\ud8"}', None, 400, "not JSON"),
        ("/v1/chat/completions", b"[]", None, 400, "The body"),
        ("/v1/chat/completions", b"", None, 400, "The body"),
        ("/v1/chat/completions", b"{}", {"Content-Type": "text/plain"}, 400, "Content-Type"),
        ("/v1/chat/completions", b"{}", {"Content-Length": "3000001"}, 413, "3,000,000"),
        ("/v1/chat/completions", {"model": "x", "messages": HELLO}, None, 404, "scripted, tuned"),
        ("/v1/chat/completions", None, None, 405, "GET"),
        ("/v1/models/nope", None, None, 404, "'nope'"),
        ("/v1/nope", None, None, 404, "/v1/nope"),
    ],
)
def test_every_error_is_in_openais_envelope(server, path, body, headers, status, words):
    answer = server.send(path, body, headers)
    assert (answer.status, list(answer.error)) == (status, ["message", "type", "param", "code"])
    assert words in answer.error["message"]


def test_an_engine_crash_keeps_its_detail_for_the_log(server, caplog):
    answer = server.chat(messages=say("CRASH"), stream=True)
    assert answer.status == 500
    assert "only the log" not in answer.text
    assert "only the log" in caplog.text


@pytest.mark.parametrize("name", ["scripted", "gpt-4o", SMOLLM, "auto"])
def test_a_model_answers_to_its_name_alias_and_source(server, name):
    assert server.chat(model=name, messages=HELLO).json["model"] == "scripted"


def test_models_are_listed_and_described(server):
    assert [model.id for model in server.client.models.list()] == ["scripted", "tuned", "eyes"]
    assert server.client.models.retrieve(SMOLLM).id == "scripted"


def test_auto_picks_the_first_model_that_takes_the_content(server):
    messages = asking("SAY(Seen)END", image_part(scene(1)))
    assert server.chat(model="auto", messages=messages).json["model"] == "eyes"
    refused = server.chat(model="scripted", messages=messages).error
    assert refused["message"] == "messages[0].content[0]: model 'scripted' takes no images."


def test_one_image_too_many_is_named(server):
    error = server.chat(messages=asking("Hi", *[image_part(scene(1))] * 3)).error
    assert error["param"] == "messages[0].content[2]"
    assert "at most 2 images, got 3" in error["message"]


def test_a_large_photo_shrinks_to_a_small_context_and_low_detail_costs_less(server):
    photo = scene(1, (8000, 6000))
    usual, low = (
        prompt(server, asking("Hi", image_part(photo, "JPEG", detail=detail)))
        for detail in ("auto", "low")
    )
    assert low["count"] < usual["count"] == len(usual["tokens"]) < usual["max_model_len"]


def test_sampling_defaults_come_from_the_config_then_the_checkpoint(server):
    def settled(**fields):
        server.chat(messages=HELLO, **fields)
        return server.backend.generations[-1].sampling

    assert (settled(model="tuned").temperature, settled(model="tuned").max_tokens) == (0.25, 3)
    assert settled(model="tuned", temperature=1.5, top_k=-1).temperature == 1.5
    assert (settled(model="eyes").top_k, settled(model="eyes").top_p) == (0, 1)


def test_two_calls_stream_with_their_own_indexes_and_ids(server):
    messages = say(f"Checking.\n{TIDE_CALL}\n{PING_CALL}")
    answer = server.chat(messages=messages, tools=TOOLS, stream=True)
    entries = [delta["tool_calls"] for delta in deltas(answer) if "tool_calls" in delta]
    assert all(len({call["index"] for call in chunk}) == len(chunk) for chunk in entries)
    whole = server.chat(messages=messages, tools=TOOLS).json["choices"][0]
    assert joined(answer) == whole["message"]["content"] == "Checking."
    ids = set()
    for index, call in enumerate(whole["message"]["tool_calls"]):
        first, *rest = [piece for chunk in entries for piece in chunk if piece["index"] == index]
        assert (first["type"], first["function"]["name"]) == ("function", call["function"]["name"])
        assert all(list(p) == ["index", "function"] for p in rest)
        pieces = [piece["function"]["arguments"] for piece in (first, *rest)]
        assert "".join(pieces) == call["function"]["arguments"]
        ids.add(first["id"])
    arguments = [json.loads(c["function"]["arguments"]) for c in whole["message"]["tool_calls"]]
    assert arguments == [{"port": "Lübeck </tool_call>"}, {}]
    assert len(ids) == 2
    assert (
        answer.events[-2]["choices"][0]["finish_reason"] == whole["finish_reason"] == "tool_calls"
    )


def test_a_call_that_a_stop_string_cuts_does_not_pass_for_a_whole_one(server):
    reply = server.chat(messages=say(TIDE_CALL), tools=TOOLS, stop="beck").json
    assert reply["choices"][0]["finish_reason"] == "length"


def test_legacy_functions_are_answered_in_the_legacy_shape(server):
    body = {"messages": say(PING_CALL), "functions": [TIDE, {"name": "ping"}]}
    choice = server.chat(**body).json["choices"][0]
    assert choice["message"]["function_call"] == {"name": "ping", "arguments": "{}"}
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, "function_call")
    assert "tool_calls" not in choice["message"]
    streamed = server.chat(**body, stream=True)
    assert deltas(streamed)[1]["function_call"]["name"] == "ping"
    assert streamed.events[-2]["choices"][0]["finish_reason"] == "function_call"


def test_legacy_calls_and_results_in_history_are_rendered(server):
    history = [
        *HELLO,
        {"role": "assistant", "function_call": {"name": "tide", "arguments": '{"port": "Oban"}'}},
        {"role": "function", "name": "tide", "content": "High at noon"},
    ]
    text = prompt(server, history, functions=[TIDE])["prompt"]
    assert text.index('"Oban"') < text.index("High at noon")


def test_reasoning_is_kept_apart_and_calls_inside_it_are_not_calls(server):
    messages = say(f"<think>Maybe {PING_CALL}</think>No need.")
    message = server.chat(messages=messages, tools=TOOLS).json["choices"][0]["message"]
    assert (message["content"], "tool_calls" in message) == ("No need.", False)
    streamed = server.chat(messages=messages, tools=TOOLS, stream=True)
    assert joined(streamed, "reasoning_content") == message["reasoning_content"] != ""


@pytest.mark.parametrize("fields", [{"tools": TOOLS}, {"functions": [{"name": "ping"}]}])
def test_calls_errors_and_model_lists_fit_openais_schemas(server, conforms, fields):
    body = {"messages": say(PING_CALL), **fields}
    conforms(server.chat(**body).json, "CreateChatCompletionResponse")
    for chunk in server.chat(**body, stream=True).events[:-1]:
        conforms(chunk, "CreateChatCompletionStreamResponse")
    conforms(server.chat().json, "ErrorResponse")
    conforms(server.send("/v1/models").json, "ListModelsResponse")
