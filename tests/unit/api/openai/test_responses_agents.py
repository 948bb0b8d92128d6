"""What agents ask of the Responses API: more kinds of tool, replayed reasoning and keep-alives."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import ResponseItemList

from beamsplit.api.openai.responses.custom_input import InputReader
from beamsplit.api.openai.responses.request import ResponsesRequest
from tests.inprocess import serving
from tests.scripted import scripted_model
from tests.support.responses import THINKING_TEMPLATE, byte_model, call, check_event
from tests.unit.api.openai.test_responses import (
    NOTES,
    SEARCH,
    SHOUT,
    TOOLS,
    kinds,
    respond,
)

ASKED = {"role": "user", "content": "SAY(Done.)END"}


@pytest.fixture(scope="module")
def server():
    models = [scripted_model("text", chat_template=THINKING_TEMPLATE)]
    with serving({"models": models}) as endpoint:
        yield endpoint


def prompt_of(server, *items, **fields):
    answer = respond(server, input=[*items, ASKED], **fields)
    assert answer.status == 200, answer.text
    ids = server.backend.generations[-1].token_ids
    return server.backend.checkpoint("text").tokenizer.decode(list(ids))


def test_a_call_into_a_namespace_names_it_apart_and_goes_back_as_it_was_written(server):
    said = call("notes__clock")
    response = respond(server, said + call("clock"), tools=[NOTES, *TOOLS]).json
    inner, outer = response["output"]
    assert (inner["namespace"], inner["name"], outer["name"]) == ("notes", "clock", "clock")
    assert "namespace" not in outer
    assert [tool["name"] for tool in response["tools"][0]["tools"]] == ["weather", "clock"]
    result = {"type": "function_call_output", "call_id": inner["call_id"], "output": "noon"}
    prompt = prompt_of(server, inner, result, tools=[NOTES])
    assert '{"name": "notes__clock", "arguments": {}}' in prompt
    assert prompt.count(NOTES["description"]) == 1


@pytest.mark.parametrize(
    ("choice", "shown"),
    [
        ({"type": "function", "name": "clock"}, ["notes__clock"]),
        ({"type": "function", "name": "clock", "namespace": "notes"}, ["notes__clock"]),
        ({"type": "custom", "name": "shout"}, ["shout"]),
        (
            {"type": "allowed_tools", "tools": [{"type": "web_search"}, NOTES]},
            ["notes__weather", "notes__clock"],
        ),
    ],
)
def test_a_choice_reaches_every_kind_of_tool(server, choice, shown):
    prompt = prompt_of(server, tools=[NOTES, SHOUT], tool_choice=choice)
    assert [n for n in ("notes__weather", "notes__clock", "shout") if f'"{n}"' in prompt] == shown


def test_a_tool_that_the_model_cannot_call_is_left_out(server):
    hosted = [{"type": "web_search_preview"}, {"type": "mcp", "authorization": "secret"}]
    for_programs = {"name": "indirect", "allowed_callers": ["programmatic"]}
    assert prompt_of(server, tools=[*hosted, for_programs]) == prompt_of(server)
    echoed = respond(server, tools=[*hosted, *TOOLS]).json["tools"]
    assert [tool["name"] for tool in echoed] == ["weather", "clock"]


def test_tools_that_an_item_brings_can_be_called_on_every_later_turn(server):
    added = {"type": "additional_tools", "role": "developer", "tools": [SEARCH, SHOUT]}
    assert prompt_of(server, added) == prompt_of(server, tools=[SEARCH, SHOUT])
    said = call("tool_search", city="Oslo")
    first = respond(server, input=[added, {"role": "user", "content": f"SAY({said})END"}]).json
    (search,) = first["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"city": "Oslo"})
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [NOTES, SHOUT]}
    second = respond(server, input=[found, ASKED], previous_response_id=first["id"]).json
    assert "call: notes__weather, notes__clock" in prompt_of(
        server, previous_response_id=second["id"]
    )
    third = respond(server, call("notes__clock"), previous_response_id=second["id"]).json
    assert third["output"][0]["namespace"] == "notes"
    listed = server.send(f"/v1/responses/{third['id']}/input_items").text
    assert len(ResponseItemList.model_validate_json(listed).data) == 7


def test_a_custom_call_streams_its_text_and_goes_back_as_it_was_written(server):
    text = 'SAY "HI"\nTWICE'
    said = call("shout", input=text)
    events = respond(server, said, tools=[SHOUT], stream=True).events
    assert "[A-Z" in server.backend.generations[-1].grammar.llguidance
    assert kinds(events)[3:5] == ["custom_tool_call_input.delta", "custom_tool_call_input.done"]
    deltas = [event["delta"] for event in events if event.get("delta")]
    (item,) = events[-1]["response"]["output"]
    assert len(deltas) > 1
    assert (item["type"], item["input"], "".join(deltas)) == ("custom_tool_call", text, text)
    result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Heard."}
    prompt = prompt_of(server, item, result, tools=[SHOUT])
    written = json.dumps({"input": text})
    assert prompt.index("this regular expression") < prompt.index(written) < prompt.index("Heard.")


def test_a_custom_call_that_was_cut_short_needs_no_result(server):
    said = call("shout", input="ONE " * 50)
    (item,) = respond(server, said, tools=[SHOUT], max_output_tokens=30).json["output"]
    assert item["status"] == "incomplete"
    assert item["input"].startswith("ONE ONE")
    assert "ONE ONE" in prompt_of(server, item, tools=[SHOUT])


@given(st.text('a"\\\n\x01é🌍u'), st.booleans(), st.integers(1, 7))
def test_a_custom_input_is_the_same_however_its_json_is_cut(text, ensure_ascii, size):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=ensure_ascii), InputReader()
    pieces = [reader.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    assert "".join(pieces) + reader.finish() == text


@pytest.mark.parametrize(
    ("arguments", "text"), [('{"input": "\\ud83d!"}', "\ufffd!"), ('{"a": 1}', '{"a": 1}')]
)
def test_no_custom_input_is_lost_or_left_unencodable(arguments, text):
    reader = InputReader()
    assert reader.feed(arguments) + reader.finish() == text


def test_reasoning_is_replayed_from_encrypted_content_alone(server):
    thought, message = respond(server, "<think>Hm, é.</think>Yes.", store=False).json["output"]
    opaque = {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]}
    assert "<think>Hm, é.</think>Yes." in prompt_of(server, opaque, message)
    assert "Hm" not in prompt_of(server, opaque, message, reasoning={"context": "current_turn"})
    assert prompt_of(server, opaque | {"encrypted_content": "gAAAAB"}) == prompt_of(server)


def test_reasoning_is_its_own_summary_if_one_is_asked_for_and_can_be_left_out(server):
    said = "<think>Hm.</think>Yes."
    assert respond(server, said).json["output"][0]["summary"] == []
    summary = respond(server, said, reasoning={"summary": "auto"}).json["output"][0]["summary"]
    assert summary == [{"type": "summary_text", "text": "Hm."}]
    (message,) = respond(server, said, include_reasoning=False).json["output"]
    assert message["content"][0]["text"] == "Yes."


def test_the_model_is_told_the_verbosity_and_what_a_format_is_for(server):
    assert prompt_of(server, text={"verbosity": "medium"}) == prompt_of(server)
    described = {"type": "json_schema", "schema": {}, "description": "A receipt."}
    prompt = prompt_of(server, instructions="Hi.", text={"verbosity": "low", "format": described})
    assert prompt.index("Hi.") < prompt.index("answers short") < prompt.index("A receipt.")


@pytest.mark.parametrize(
    ("fields", "headers"), [({"client_metadata": {}}, {}), ({}, {"originator": "codex_exec"})]
)
def test_codex_hears_of_an_overflow_in_its_stream(server, fields, headers):
    body = {"input": "word " * 9000, "stream": True, **fields}
    events = server.send("/v1/responses", body, headers).events
    assert kinds(events) == ["created", "in_progress", "error", "failed"]
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"
    assert server.metrics["beamsplit_requests"][-1][1]["status"] == "400"
    assert server.send("/v1/responses", body | {"stream": False}, headers).status == 400


def test_a_silent_stream_says_that_it_is_in_progress():
    models = [byte_model(engine_args={"delay_s": 0.2})]
    with serving({"models": models, "ingress": {"keep_alive_s": 0.01}}) as server:
        answer = respond(server, "abc", stream=True)
        with server.client.responses.stream(model="auto", input="SAY(ab)END") as stream:
            assert stream.get_final_response().output_text == "ab"
    assert "\n:" not in f"\n{answer.text}"
    names = [event["type"].removeprefix("response.") for event in answer.events]
    assert (names[0], names.count("created"), names[-1]) == ("created", 1, "completed")
    assert "in_progress" in names[names.index("output_text.delta") :]
    for number, event in enumerate(answer.events):
        assert event["sequence_number"] == number
        check_event(event)


@pytest.mark.parametrize("status", ["in_progress", "incomplete"])
def test_a_last_message_that_is_unfinished_is_continued(server, status):
    start = {"role": "assistant", "content": "It is", "status": status}
    first = respond(server, input=[{"role": "user", "content": "SAY( high.)END"}, start]).json
    assert first["output"][0]["content"][0]["text"] == " high."
    assert server.backend.generations[-1].continues_prompt
    assert "It is high.\nuser:" in prompt_of(server, previous_response_id=first["id"])
    assert "It is\nuser:" in prompt_of(server, start)


def test_a_response_that_was_cut_short_goes_on_when_nothing_is_added(server):
    first = respond(server, "One two three", max_output_tokens=2).json
    server.send("/v1/responses", {"previous_response_id": first["id"]})
    ids = server.backend.generations[-1].token_ids
    assert server.backend.checkpoint("text").tokenizer.decode(list(ids)).endswith("One two")


def test_unfinished_reasoning_runs_on_into_the_next_and_is_continued():
    def thought(text, status):
        return {"type": "reasoning", "content": [{"text": text}], "status": status}

    items = [thought("So.", "completed"), thought("Hi", "incomplete"), thought("gh", "incomplete")]
    conversation = ResponsesRequest(input=[ASKED, *items]).conversation()
    assert conversation.messages[-1].reasoning == "So.\nHigh"
    assert conversation.continues_last_message
