"""Anthropic's own SDK against the HTTP application, with real chat templates."""

import base64
import json
from dataclasses import replace
from typing import get_type_hints

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming
from anthropic.types.shared import ErrorResponse

from beamsplit.api.anthropic.request import MessagesRequest
from beamsplit.api.anthropic.unsupported import REFUSED
from beamsplit.errors import Overloaded
from tests.inprocess import LocalBackend, serving
from tests.pictures import encoded, scene
from tests.scripted import say, scripted_model
from tests.servers import KEY
from tests.support.field_lists import HARMLESS, fields_in, source_of
from tests.support.templates import real_templates, save_byte_model
from tests.tiny import tiny_checkpoint

CACHED, CONTEXT = 5, 1500
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "Tide times", "input_schema": SCHEMA}
PING = {"name": "ping", "description": "Check the line", "input_schema": {"type": "object"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
ADAPTIVE = {"type": "adaptive"}
HI = [{"role": "user", "content": "Hi"}]
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


class Backend(LocalBackend):
    """It reports a hit in the prefix cache, and a full queue when the prompt says so."""

    async def generate(self, model, generation, **options):
        if "QUEUE FULL" in self.checkpoint(model).tokenizer.decode(list(generation.token_ids)):
            raise Overloaded("The queue is full.")
        async for delta in super().generate(model, generation, **options):
            yield replace(delta, cached_tokens=CACHED)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    templates, folder = real_templates(), tmp_path_factory.mktemp("messages")
    (folder / "keys").write_text(KEY)
    text = {
        name: save_byte_model(tmp_path_factory.mktemp(name), templates[name])
        for name in ("qwen3", "gptoss")
    }
    vision = {"source": str(tiny_checkpoint("qwen2.5-vl")), "chat_template": templates["qwen3_6"]}
    models = [
        scripted_model("qwen3", source=text["qwen3"], engine_args={"max_model_len": CONTEXT}),
        scripted_model("gptoss", source=text["gptoss"]),
        scripted_model("vision", **vision),
    ]
    args = {"models": models, "ingress": {"api_keys_file": folder / "keys"}}
    with serving(args, Backend) as endpoint:
        endpoint.sdk = anthropic.Anthropic(
            base_url=endpoint.url, api_key=KEY, max_retries=0, timeout=60
        )
        yield endpoint


def ask(server, messages, streamed=False, **fields):
    """The SDK does not validate replies, so this checks the message and every event strictly."""
    body = {"model": "qwen3", "max_tokens": 500, "messages": messages, **fields}
    if not streamed:
        response = server.sdk.messages.with_raw_response.create(**body)
        return Message.model_validate(json.loads(response.http_response.text), strict=True)
    with server.sdk.messages.stream(**body) as stream:
        return stream.get_final_message()


def post(server, **fields):
    return server.send("/v1/messages", {"model": "qwen3", "max_tokens": 1, "messages": HI} | fields)


def prompt_read(server, model="qwen3"):
    ids = server.backend.generations[-1].token_ids
    return server.backend.checkpoint(model).tokenizer.decode(list(ids))


def prompt_of(server, **fields):
    answer = post(server, **fields)
    assert answer.status == 200, answer.text
    return prompt_read(server, answer.json["model"])


def picture(seed):
    data = base64.b64encode(encoded(scene(seed, (56, 56)))).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def text(words):
    return {"type": "text", "text": words}


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


def use(name="tide", call_id="toolu_1"):
    return {"type": "tool_use", "id": call_id, "name": name, "input": {"port": "Oban"}}


def result(*blocks, call_id="toolu_1", **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": list(blocks), **fields}


def calling(*ports):
    calls = (json.dumps({"name": "tide", "arguments": {"port": port}}) for port in ports)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def without_ids(message):
    dumped = message.model_dump(exclude_none=True, exclude={"id"}, warnings=False)
    return dumped | {"content": [block | {"id": None} for block in dumped["content"]]}


@both_ways
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_with_images_and_thinking(server, streamed, display):
    call = "<tool_call>\n<function=tide>\n<parameter=port>\nOban\n</parameter>\n</function>\n"
    first = f"Ask the table.\n</think>\n\nOne moment.\n\n{call}</tool_call>"
    messages = [turn("user", picture(1), text(f"SAY({first})END"))]
    fields = {"model": "vision", "tools": [TIDE], "thinking": ADAPTIVE | {"display": display}}
    reply = ask(server, messages, streamed, system="Be brief.", **fields)
    thought, said, used = reply.content
    assert thought.thinking == ("" if display == "omitted" else "Ask the table.")
    assert (said.text, used.name, used.input) == ("One moment.", "tide", {"port": "Oban"})
    assert reply.stop_reason == "tool_use"
    assert 0 < reply.usage.output_tokens_details.thinking_tokens < reply.usage.output_tokens
    earlier = prompt_read(server, "vision")

    chart = result(text("SAY(Read it.\n</think>\n\nAt noon.)END"), picture(2), call_id=used.id)
    messages += [{"role": "assistant", "content": reply.content}, turn("user", chart)]
    reply = ask(server, messages, streamed, system="Be brief.", **fields)
    assert (reply.content[1].text, reply.stop_reason) == ("At noon.", "end_turn")
    assert prompt_read(server, "vision").startswith(earlier + first)
    assert len({image.digest for image in server.backend.generations[-1].media}) == 2


@pytest.mark.parametrize(
    ("said", "fields", "kinds", "reason"),
    [
        ('Tschüß "you"\0 🌊', {}, "text", "end_turn"),
        ("", {}, "", "end_turn"),
        ("one two END three", {"stop_sequences": ["zz", " END"]}, "text", "stop_sequence"),
        ("one two three", {"max_tokens": 5}, "text", "max_tokens"),
        ("one", {"max_tokens": 0}, "", "max_tokens"),
        ("<think>\nHm.\n</think>\n\nSo.", {"thinking": ADAPTIVE}, "thinking text", "end_turn"),
        ("<think>\nHm, hm.", {"thinking": ADAPTIVE, "max_tokens": 4}, "thinking", "max_tokens"),
        (f"So.\n{calling('Oban', 'Wick')}", {}, "text tool_use tool_use", "tool_use"),
        (calling(10**30), {}, "tool_use", "tool_use"),
        (calling("Oban"), {"max_tokens": 44}, "tool_use", "max_tokens"),
        (calling("Oban"), {"stop_sequences": ["ban"]}, "tool_use", "max_tokens"),
    ],
)
def test_the_sdk_rebuilds_the_whole_message_from_the_stream(server, said, fields, kinds, reason):
    whole, rebuilt = (ask(server, say(said), way, tools=[TIDE], **fields) for way in (False, True))
    assert without_ids(rebuilt) == without_ids(whole)
    assert ([block.type for block in whole.content], whole.stop_reason) == (kinds.split(), reason)
    assert whole.stop_sequence == (" END" if reason == "stop_sequence" else None)

    stream = post(
        server, messages=say(said), tools=[TIDE], stream=True, **{"max_tokens": 500} | fields
    )
    names = [line[7:] for line in stream.text.splitlines() if line.startswith("event: ")]
    assert names == [event["type"] for event in stream.events]
    assert (names[0], names[-2:]) == ("message_start", ["message_delta", "message_stop"])
    assert names.count("content_block_stop") == len(whole.content)
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(stream.events, strict=True)


@both_ways
def test_usage_counts_cache_reads_beside_the_input_and_agrees_with_count_tokens(server, streamed):
    fields = {"model": "vision", "system": "Be brief.", "tools": [TIDE]}
    messages = [turn("user", picture(1), text("SAY(Hi)END"))]
    usage = ask(server, messages, streamed, **fields).usage
    generations = len(server.backend.generations)
    count = server.sdk.messages.count_tokens(messages=messages, **fields).input_tokens
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (count - CACHED, CACHED)
    assert count == server.backend.generations[-1].prompt_tokens
    assert len(server.backend.generations) == generations


@both_ways
def test_a_last_assistant_message_is_continued(server, streamed):
    messages = [*say(" water."), turn("assistant", text("It is")), turn("assistant", text(" high"))]
    assert ask(server, messages, streamed).content[0].text == " water."
    assert prompt_read(server).endswith("<|im_start|>assistant\n<think>\n\n</think>\n\nIt is high")
    assert server.backend.generations[-1].continues_prompt


def test_a_limit_above_the_context_is_lowered_but_a_prompt_above_it_is_too_long(server):
    reply = ask(server, HI, max_tokens=64_000)
    assert reply.stop_reason == "model_context_window_exceeded"
    assert CACHED + reply.usage.input_tokens + reply.usage.output_tokens == CONTEXT
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long.*{CONTEXT}"):
        ask(server, say("a" * CONTEXT), streamed=True)


def test_a_count_may_be_above_the_context(server):
    counted = server.sdk.messages.count_tokens(model="qwen3", messages=say("a" * 20 * CONTEXT))
    assert counted.input_tokens > 20 * CONTEXT


def test_the_same_conversation_makes_the_same_generation_as_in_chat(server):
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "max_tokens": 3, "seed": 0}
    history = [*HI, turn("assistant", text("So."), use()), turn("user", result(text("4 m")))]
    post(server, system="Be brief.", messages=history, tools=[TIDE], thinking=ADAPTIVE, **sampling)
    function = {"name": "tide", "description": "Tide times", "parameters": SCHEMA}
    call = {"id": "a", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
    chat = [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant", "content": "So.", "tool_calls": [call]},
        {"role": "tool", "content": "4 m", "tool_call_id": "a"},
    ]
    server.chat(model="qwen3", messages=chat, tools=[{"function": function}], **sampling)
    ours, chats = server.backend.generations[-2:]
    assert ours == chats


@pytest.mark.parametrize(
    ("choice", "as_in_chat"),
    [
        ({"type": "none"}, {"tool_choice": "none"}),
        ({"type": "any"}, {"tool_choice": "required"}),
        ({"type": "tool", "name": "ping"}, {"tool_choice": {"function": {"name": "ping"}}}),
        ({"type": "auto", "disable_parallel_tool_use": True}, {"parallel_tool_calls": False}),
    ],
)
def test_a_tool_choice_means_what_it_does_in_chat(server, choice, as_in_chat):
    post(server, tools=[TIDE, SEARCH, PING], tool_choice=choice, thinking=ADAPTIVE)
    tools = [{"function": tool | {"parameters": tool["input_schema"]}} for tool in (TIDE, PING)]
    server.chat(model="qwen3", messages=HI, tools=tools, max_tokens=1, **as_in_chat)
    ours, chats = server.backend.generations[-2:]
    assert ours == chats


def test_the_sdks_parse_helper_gets_a_grammar_for_its_format(server):
    class Port(pydantic.BaseModel):
        harbour: str

    messages = say('{"harbour": "Oban"}')
    reply = server.sdk.messages.parse(
        model="qwen3", max_tokens=50, messages=messages, output_format=Port
    )
    assert reply.parsed_output == Port(harbour="Oban")
    assert "harbour" in server.backend.generations[-1].grammar.llguidance


@pytest.mark.parametrize(
    ("fields", "qwen_thinks", "level"),
    [
        ({}, False, "medium"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, False, "low"),
        ({"thinking": ADAPTIVE}, True, "medium"),
        ({"thinking": ADAPTIVE, "output_config": {"effort": "max"}}, True, "high"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True, "low"),
        ({"messages": [*HI, {"role": "system", "output_config": {"effort": "low"}}]}, True, "low"),
    ],
)
def test_thinking_and_effort_reach_the_template(server, fields, qwen_thinks, level):
    assert prompt_of(server, **fields).endswith("assistant\n") == qwen_thinks
    assert f"Reasoning: {level}" in prompt_of(server, model="gptoss", **fields)


def test_a_deferred_tool_is_described_where_it_is_loaded_and_can_then_be_called(server):
    fields = {"tools": [PING, TIDE | {"defer_loading": True}], "thinking": ADAPTIVE}
    messages = say(calling("Oban"))
    before = prompt_of(server, messages=messages, **fields)
    assert "Tide times" not in before
    assert "tide" not in server.backend.generations[-1].grammar.llguidance

    found = result({"type": "tool_reference", "tool_name": "tide"})
    messages += [turn("assistant", use("ping")), turn("user", found)]
    assert ask(server, messages, **fields).content[0].name == "tide"
    assert "Tide times" in prompt_read(server).removeprefix(before).partition("<tool_response>")[2]
    assert prompt_read(server).startswith(before)

    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert "Tide times" in prompt_of(server, tools=[search, *fields["tools"]])


def test_system_messages_add_and_withdraw_tools_and_may_expire(server):
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TIDE}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "ping"}}
    brief = {"role": "system", "content": "Only now.", "clear_at": "next_user_message"}
    messages = [*HI, turn("system", added, removed), brief]
    assert "Only now." in prompt_of(server, messages=messages, tools=[PING])
    prompt = prompt_of(
        server, messages=[*messages, turn("assistant", text("So.")), *HI], tools=[PING]
    )
    assert "Tide times" in prompt
    assert "Only now." not in prompt
    assert "ping" not in server.backend.generations[-1].grammar.llguidance


def test_every_other_kind_of_block_reaches_the_model(server):
    found = {
        "type": "search_result",
        "source": "tides.test",
        "title": "Oban",
        "content": [text("4 m")],
    }
    foreign = {"type": "thinking", "thinking": "Hm.", "signature": "EqQB"}
    redacted = {"type": "redacted_thinking", "data": "EqQB"}
    messages = [
        turn("user", found),
        turn("assistant", redacted, foreign, use()),
        turn("user", result(text("No such port"), is_error=True)),
    ]
    prompt = prompt_of(
        server, messages=messages, tools=[TIDE | {"input_examples": [{"port": "Ayr"}]}]
    )
    for words in ("Ayr", "Oban (tides.test)\n4 m", "<think>\nHm.\n", "an error.\nNo such port"):
        assert words in prompt


NOT_AN_IMAGE = {"type": "image", "source": {"type": "base64", "data": "bm8="}}
STORED_IMAGE = {"type": "image", "source": {"type": "file", "file_id": "file_1"}}
LOOKS_AHEAD = {"type": "json_schema", "schema": {"type": "string", "pattern": "^(?!a)"}}
BRACE = [*HI, turn("assistant", text("{"))]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages[0]"),
        ({"messages": [{"role": "system", "content": ""}]}, "messages"),
        ({"messages": [turn("user", use())]}, "messages[0].content[0]"),
        ({"messages": [turn("user", {"type": "text"})]}, "messages[0].content[0].text"),
        ({"messages": [turn("user", STORED_IMAGE)]}, "messages[0].content[0].source"),
        ({"messages": [turn("user", picture(1))]}, "messages[0].content[0]"),
        ({"messages": [turn("user", NOT_AN_IMAGE)], "model": "vision"}, "messages[0].content[0]"),
        ({"messages": [*HI, turn("assistant", use())]}, "messages[1] cannot be continued"),
        (
            {"messages": [*HI, turn("assistant", use()), turn("user", result(call_id="other"))]},
            "messages[2].content[0].tool_use_id",
        ),
        (
            {"messages": BRACE, "output_format": {"type": "json_schema", "schema": {}}},
            "output_format",
        ),
        ({"output_config": {"format": LOOKS_AHEAD}}, "cannot be enforced"),
        ({"tools": [TIDE, TIDE]}, "tools[1]"),
        ({"tools": [{"name": "tide"}]}, "tools[0].input_schema"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "tool_choice"),
        (
            {"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
            "runs no tools",
        ),
        ({"tools": [TIDE], "tool_choice": {"type": "tool", "name": "ping"}}, "tool_choice.name"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"structured_outputs": {"choice": ["a"]}}, "structured_outputs is not supported"),
        ({"stop": ["a"]}, "send stop_sequences"),
        ({"cache_salt": "team"}, "cache_salt is not supported by model"),
        ({"n": 2}, "n is not supported"),
        ({"min_tokens": 2}, "min_tokens is 2"),
        ({"tools": [PING] * 10_001}, "at most 10000"),
        ({"context_management": {"edits": [{"type": "clear_thinking_20251015"}] * 9}}, "at most 8"),
        ({"context_management": {"edits": [{"type": "forget_20300101"}]}}, "edits[0]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_400_that_names_the_field(server, fields, named):
    answer = post(server, stream=True, **fields)
    error = ErrorResponse.model_validate(answer.json).error
    assert (answer.status, error.type) == (400, "invalid_request_error")
    assert named in error.message


def test_every_field_in_the_sdks_types_is_honoured_refused_or_harmless():
    harmless = {
        *("betas", "billing_policy", "cache_control", "diagnostics", "fallback_credit_token"),
        *("fallbacks", "inference_geo", "metadata", "server_timeout_minutes", "service_tier"),
        *("speed", "user_profile_id", "workspace_id"),
    }
    known = {*MessagesRequest.model_fields, *REFUSED, *harmless}
    assert get_type_hints(MessageCreateParamsStreaming).keys() - known == set()


def test_every_field_that_vllm_adds_is_honoured_refused_or_harmless():
    path = source_of("vllm") / "entrypoints/anthropic/protocol.py"
    known = {*MessagesRequest.model_fields, *REFUSED, *HARMLESS, "metadata"}
    assert fields_in(path, "AnthropicMessagesRequest") - known == set()


def test_a_field_that_asks_for_nothing_is_accepted_and_a_count_refuses_what_a_reply_does(server):
    assert post(server, n=1, repetition_penalty=1.0, presence_penalty=0, stop=None).status == 200
    body = {"messages": HI, "mcp_servers": [{"name": "a"}]}
    assert server.send("/v1/messages/count_tokens", body).status == 400


@both_ways
def test_thinking_is_closed_at_its_budget(server, streamed):
    messages, thinking = say(f"<think>\n{'m' * 100}"), {"type": "enabled", "budget_tokens": 20}
    thought, answer = ask(server, messages, streamed, thinking=thinking).content
    assert 0 < len(thought.thinking) <= 20
    assert answer.type == "text"


def test_two_turns_of_a_user_do_not_run_together(server):
    messages = [turn("user", text("Stop")), turn("user", text("Go on"))]
    assert "Stop\nGo on" in prompt_of(server, model="vision", messages=messages)


def test_a_small_body_cannot_load_a_long_tool_without_end(server):
    ping = {"type": "tool_reference", "name": "ping"}
    blocks = [{"type": kind, "tool": ping} for kind in ("tool_removal", "tool_addition")]
    tools = [PING | {"description": "a" * 500_000}]
    answer = post(server, tools=tools, messages=[*HI, turn("system", *blocks * 500)])
    assert answer.status == 400
    assert answer.error["message"].startswith("messages[1].content[17].tool.name: the tools that")


@both_ways
@pytest.mark.parametrize(
    ("fields", "raised", "kind"),
    [
        ({"model": "absent"}, anthropic.NotFoundError, "not_found_error"),
        ({"system": "QUEUE FULL"}, anthropic.RateLimitError, "rate_limit_error"),
        ({"system": "POISON"}, anthropic.InternalServerError, "overloaded_error"),
        ({"system": "CRASH"}, anthropic.InternalServerError, "api_error"),
    ],
)
def test_a_failure_before_generation_has_its_status(server, streamed, fields, raised, kind):
    with pytest.raises(raised) as failure:
        ask(server, HI, streamed, **fields)
    assert ErrorResponse.model_validate(failure.value.body).error.type == kind


@pytest.mark.parametrize(
    ("bearer", "header", "status"),
    [(KEY, "", 200), ("", KEY, 200), ("wrong", KEY, 200), (KEY, "wrong", 200), ("", "wrong", 401)],
)
def test_the_key_may_be_in_either_header(server, bearer, header, status):
    headers = {"Authorization": f"Bearer {bearer}", "x-api-key": header}
    answer = server.send("/v1/messages/count_tokens?beta=true", {"messages": HI}, headers)
    assert answer.status == status
    assert status == 200 or answer.error["type"] == "authentication_error"
