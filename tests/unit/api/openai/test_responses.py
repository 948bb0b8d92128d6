"""The Responses API: the same prompts as chat makes, and OpenAI's items and events in reply."""

import itertools
import json

import openai
import pytest
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from beamsplit.api.openai.responses.request import ResponsesRequest
from beamsplit.errors import Overloaded
from tests.inprocess import LocalBackend, serving
from tests.pictures import data_url, disc, encoded
from tests.scripted import say, scripted_model
from tests.support.downloads import SMOLVLM
from tests.support.responses import THINKING_TEMPLATE, call, check_event, check_response

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Look at the sky.", "parameters": CITY}
TOOLS = [{"type": "function", **WEATHER}, {"type": "function", "name": "clock"}]
CHAT_TOOLS = [{"type": "function", "function": spec} for spec in (WEATHER, {"name": "clock"})]
NOTES = {"type": "namespace", "name": "notes", "description": "Kept for a day.", "tools": TOOLS}
SHOUT = {
    "type": "custom",
    "name": "shout",
    "format": {"type": "grammar", "syntax": "regex", "definition": r'[A-Z"\n]+'},
}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": CITY}
IMAGE = data_url(encoded(disc("red")))


class FaultyBackend(LocalBackend):
    async def generate(self, model, generation, **options):
        sent = 0
        async for delta in super().generate(model, generation, **options):
            if generation.sampling.seed == sent:
                raise Overloaded("The model is full.")
            sent += 1
            yield delta


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A request's `seed` is how many deltas it gets before the engine fails."""
    template = tmp_path_factory.mktemp("template") / "thinking.jinja"
    template.write_text(THINKING_TEMPLATE)
    models = [
        scripted_model("text"),
        scripted_model("thinker", chat_template=str(template), sampling={"temperature": 0.25}),
        scripted_model("vision", source=SMOLVLM),
    ]
    with serving({"models": models}, FaultyBackend) as endpoint:
        yield endpoint


def respond(server, said="Hi", **fields):
    return server.send("/v1/responses", {"input": f"SAY({said})END", **fields})


def generation_of(server, path, **body):
    answer = server.send(path, {"max_tokens": 1, **body})
    assert answer.status == 200, answer.text
    return server.backend.generations[-1]


def last_prompt(server):
    ids = server.backend.generations[-1].token_ids
    return server.backend.checkpoint("text").tokenizer.decode(list(ids))


def kinds(events):
    names = (event["type"].removeprefix("response.") for event in events)
    return [name for name, _ in itertools.groupby(names)]


def without_ids(node):
    if isinstance(node, list):
        return [without_ids(item) for item in node]
    if not isinstance(node, dict):
        return node
    varying = ("id", "call_id", "created_at", "completed_at")
    return {key: without_ids(value) for key, value in node.items() if key not in varying}


REPLIES = {
    "text": {"said": "Grüße, 世界 🌍", "instructions": "Be brief.", "metadata": {"run": "7"}},
    "nothing": {"said": ""},
    "cut": {"said": "one two three four", "max_output_tokens": 2},
    "everything": {
        "model": "thinker",
        "said": f"<think>Hm.</think>Wait.{call('weather', city='Köln')}{call('clock')}",
        "tools": TOOLS,
        "reasoning": {"effort": "low"},
    },
    "named": {
        "said": call("clock"),
        "tools": TOOLS,
        "tool_choice": {"type": "function", "name": "clock"},
    },
    "allowed": {
        "tools": TOOLS,
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "clock"}]},
    },
    "json": {"said": "{}", "text": {"format": {"type": "json_schema", "schema": CITY}}},
    "agent": {
        "model": "thinker",
        "said": f"<think>Hm.</think>{call('notes__clock')}{call('shout', input='HI')}",
        "tools": [NOTES, SHOUT, {"type": "web_search"}],
        "reasoning": {"summary": "auto"},
        "store": False,
    },
    "search": {"said": call("tool_search", city="Oslo"), "tools": [SEARCH]},
    "custom": {
        "said": call("shout", input="HI"),
        "tools": [SHOUT],
        "tool_choice": {"type": "custom", "name": "shout"},
    },
}


@pytest.mark.parametrize("fields", REPLIES.values(), ids=REPLIES)
def test_a_whole_response_is_what_its_stream_ends_with(server, fields):
    events = respond(server, stream=True, **fields).events
    assert without_ids(respond(server, **fields).json) == without_ids(events[-1]["response"])
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]


@pytest.mark.parametrize("fields", [*REPLIES.values(), {"seed": 1}], ids=[*REPLIES, "failed"])
def test_every_event_fits_openais_description(server, conforms, fields):
    events = respond(server, stream=True, **fields).events
    for event in {event["type"]: event for event in events}.values():
        conforms(event, "ResponseStreamEvent")


@pytest.mark.parametrize("fields", [*REPLIES.values(), {"seed": 1}], ids=[*REPLIES, "failed"])
def test_every_event_has_what_open_responses_and_the_sdks_types_require(server, fields):
    for event in respond(server, stream=True, **fields).events:
        check_event(event)


def test_a_response_has_the_sampling_that_was_used(server):
    for stated, used in [({}, (0.25, 1)), ({"temperature": 0, "top_p": 0.5}, (0, 0.5))]:
        check_response(response := respond(server, model="thinker", **stated).json)
        sampling = server.backend.generations[-1].sampling
        assert (response["temperature"], response["top_p"]) == used
        assert (sampling.temperature, sampling.top_p) == used


def test_events_come_in_openais_order_and_are_named_on_the_wire(server):
    answer = respond(server, stream=True, **REPLIES["everything"])

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(topic):
        return item("content_part.added", f"{topic}.delta", f"{topic}.done", "content_part.done")

    called = item("function_call_arguments.delta", "function_call_arguments.done")
    assert kinds(answer.events) == [
        *("created", "in_progress", *text("reasoning_text"), *text("output_text")),
        *(*called, *called, "completed"),
    ]
    names = [line[7:] for line in answer.text.split("\n") if line.startswith("event: ")]
    assert names == [event["type"] for event in answer.events]


def test_reasoning_text_and_calls_are_items_of_their_own(server):
    response = respond(server, **REPLIES["everything"]).json
    thought, message, first, second = response["output"]
    assert thought["content"] == [{"type": "reasoning_text", "text": "Hm."}]
    assert message["content"][0]["text"] == "Wait."
    assert (first["name"], json.loads(first["arguments"])) == ("weather", {"city": "Köln"})
    assert (second["name"], second["arguments"]) == ("clock", "{}")
    assert first["call_id"] != second["call_id"]
    usage = response["usage"]
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]
    assert usage["input_tokens"] == len(server.backend.generations[-1].token_ids)


def test_running_out_of_tokens_makes_it_incomplete(server):
    last = respond(server, stream=True, **REPLIES["cut"]).events[-1]
    response = last["response"]
    assert (last["type"], response["status"]) == ("response.incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert response["output"][0]["status"] == "incomplete"
    assert response["output"][0]["content"][0]["text"] == "one two"


def test_items_make_the_prompt_that_the_same_chat_makes(server):
    image = {"type": "input_image", "image_url": IMAGE, "detail": "low"}
    items = [
        {"role": "user", "content": [image, {"type": "input_text", "text": "Where?"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city":"X"}'},
        {"type": "function_call", "call_id": "b", "name": "clock", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "b", "output": "noon"},
        {"type": "function_call_output", "call_id": "a", "output": [image]},
    ]
    part = {"type": "image_url", "image_url": {"url": IMAGE, "detail": "low"}}
    calls = [{"id": item["call_id"], "function": item} for item in items[2:4]]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [part, {"type": "text", "text": "Where?"}]},
        {"role": "assistant", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": [part]},
        {"role": "tool", "tool_call_id": "b", "content": "noon"},
    ]
    ours = generation_of(
        server, "/v1/responses", instructions="Be brief.", input=items, tools=TOOLS
    )
    chat = generation_of(server, "/v1/chat/completions", messages=messages, tools=CHAT_TOOLS)
    assert (ours.token_ids, ours.grammar) == (chat.token_ids, chat.grammar)
    assert [item.digest for item in ours.media] == [item.digest for item in chat.media]
    assert len(ours.media) == 2


def test_the_sdks_output_objects_can_be_sent_back(server):
    options = {"model": "thinker", "tools": TOOLS}
    first = server.client.responses.create(
        input=f"SAY({REPLIES['everything']['said']})END", **options
    )
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": f"of {item.name}"}
        for item in first.output[2:]
    ]
    items = [{"role": "user", "content": "SAY(Sunny.)END"}, *first.output, *results]
    assert server.client.responses.create(input=items, **options).output_text == "Sunny."
    prompt = last_prompt(server)
    assert "<think>Hm.</think>Wait." in prompt
    assert prompt.index("Köln") < prompt.index("of weather") < prompt.index("of clock")


def test_formats_and_allowed_tools_constrain_as_they_do_in_chat(server):
    hello = [{"role": "user", "content": "Hello"}]
    schema = {"name": "city", "schema": CITY, "strict": True}
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    for ours, chats in [
        (
            {"text": {"format": {"type": "json_schema", **schema}}},
            {"response_format": {"type": "json_schema", "json_schema": schema}},
        ),
        (
            {"text": {"format": {"type": "json_object"}}},
            {"response_format": {"type": "json_object"}},
        ),
        (
            {"tools": TOOLS[1:], "tool_choice": "required"},
            {
                "tools": CHAT_TOOLS,
                "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
            },
        ),
    ]:
        response = generation_of(server, "/v1/responses", input=hello, **ours)
        chat = generation_of(server, "/v1/chat/completions", messages=hello, **chats)
        assert response.grammar is not None
        assert (response.token_ids, response.grammar) == (chat.token_ids, chat.grammar)


def test_only_allowed_tools_reach_the_model(server):
    respond(server, **REPLIES["allowed"])
    assert "clock" in last_prompt(server)
    assert "weather" not in last_prompt(server)


def test_no_effort_turns_a_templates_thinking_off(server):
    respond(server, model="thinker", reasoning={"effort": "none"})
    assert last_prompt(server).endswith("<think></think>")
    respond(server, model="thinker", reasoning={"effort": "high"})
    assert last_prompt(server).endswith("assistant:")


def test_a_failure_before_the_first_token_has_its_own_status(server):
    answer = respond(server, stream=True, seed=0)
    assert (answer.status, answer.error["type"]) == (429, "rate_limit_error")


def test_a_failure_midway_ends_the_stream_with_error_events(server):
    *_, error, failed = respond(server, "one two three", stream=True, seed=2).events
    assert (error["type"], error["message"]) == ("error", "The model is full.")
    assert failed["response"]["status"] == "failed"
    assert failed["response"]["output"][0]["content"][0]["text"] == "one two"
    with pytest.raises(openai.APIError, match="The model is full"):
        list(server.client.responses.create(input="Count.", stream=True, extra_body={"seed": 2}))


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


CALLED = {"type": "function_call", "call_id": "a", "name": "clock"}
REFUSALS = [
    ({"conversation": {"id": "conv_1"}}, "conversation", "again in input"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt", "send instructions"),
    ({"truncation": "middle"}, "truncation", "'auto' or 'disabled'"),
    ({"n": 2}, "n", "/v1/chat/completions"),
    ({"reasoning_effort": "low"}, "reasoning_effort", "send reasoning.effort"),
    ({"thinking": {"type": "disabled"}}, "thinking", "send reasoning.effort"),
    ({"system": "Be brief."}, "system", "send instructions"),
    ({"tools": [SHOUT] * 10_001}, "tools", "at most 10000"),
    ({"tools": [NOTES | {"tools": [SHOUT] * 6000}] * 2}, "tools", "12,000 tools; the limit"),
    ({"max_completion_tokens": 5}, "max_completion_tokens", "send max_output_tokens"),
    ({"reasoning": {"mode": "pro"}}, "reasoning.mode", "reasoning.effort"),
    ({"tools": [*TOOLS, {"type": "fucntion"}]}, "tools[2]", "function, custom, namespace"),
    ({"tools": [NOTES | {"tools": [NOTES]}]}, "tools[0].tools[0]", "function or custom"),
    ({"tools": [NOTES, {"name": "notes__clock"}]}, "tools[1]", "two tools are named"),
    (
        {"tools": [SHOUT | {"format": SHOUT["format"] | {"definition": "("}}]},
        "tools[0].format.definition",
        "cannot be enforced",
    ),
    ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "no tool"),
    ({"tools": [{"type": "function"}]}, "tools[0].name", "required"),
    ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "type 'function'"),
    ({"tool_choice": {"type": "function", "name": "x"}}, "tool_choice", "names 'x'"),
    ({"tool_choice": {"type": "allowed_tools", "tools": TOOLS}}, "tool_choice", "'weather'"),
    (
        {"tool_choice": {"type": "allowed_tools", "mode": "x", "tools": []}},
        "tool_choice.mode",
        "'auto'",
    ),
    ({"input": None}, "input", "required"),
    ({"input": []}, "input", "required"),
    ({"input": [{"type": "compaction_trigger"}]}, "input[0]", "writes no summaries"),
    ({"input": user({"type": "input_text"})}, "input[0].content[0].text", "required"),
    ({"input": user({"type": "input_file"})}, "input[0].content[0].file_data", "file_url"),
    (
        {"input": user({"type": "input_image", "file_id": "file_1"})},
        "input[0].content[0].file_id",
        "Upload it to /v1/files",
    ),
    (
        {"model": "text", "input": user({"type": "input_image", "image_url": IMAGE})},
        "input[0].content[0]",
        "takes no images",
    ),
    (
        {"input": [CALLED, {"type": "function_call_output", "call_id": "b", "output": ""}]},
        "input[1].call_id",
        "'b'",
    ),
    ({"input": "word " * 9000}, "input", "context length is 8192"),
    ({"max_output_tokens": 9000}, "max_output_tokens", "asks for 9,000"),
    (
        {"text": {"format": {"type": "json_schema", "schema": {"type": "x"}, "strict": True}}},
        "text.format",
        "text.format",
    ),
]


def test_tools_are_echoed_as_deep_as_a_body_can_nest(server):
    def offering(parameters):
        return respond(server, tools=[{"name": "x", "parameters": parameters}], tool_choice="none")

    assert offering(nested(190)).json["tools"][0]["parameters"] == nested(190)
    refused = offering(nested(300))
    assert (refused.status, "recursion limit" in refused.error["message"]) == (400, True)


@pytest.mark.parametrize(("fields", "param", "words"), REFUSALS, ids=[r[1] for r in REFUSALS])
def test_a_refusal_names_the_field_as_this_route_spells_it(server, fields, param, words):
    answer = respond(server, stream=True, **fields)
    assert (answer.status, answer.error["param"]) == (400, param)
    assert words in answer.error["message"]


def test_fields_that_change_nothing_are_accepted(server):
    harmless = {"n": 1.0, "background": False, "truncation": "disabled", "user": "u"}
    include = ["reasoning.encrypted_content"]
    answer = respond(server, previous_response_id=None, include=include, novel=1, **harmless)
    assert answer.json["status"] == "completed"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("modalities", ["text", "audio"]),
        ("web_search_options", {}),
        ("moderation", {}),
    ],
)
def test_chat_too_refuses_what_it_cannot_honour(server, field, value):
    answer = server.chat(messages=say("Hi"), **{"modalities": ["text"], field: value})
    assert (answer.status, answer.error["param"]) == (400, field)


def test_every_field_of_the_sdks_request_is_declared_or_known_to_change_nothing():
    declared = {field.alias or name for name, field in ResponsesRequest.model_fields.items()}
    assert ResponseCreateParamsStreaming.__annotations__.keys() - declared == {
        *("access_programs", "background_options", "prompt_cache_retention"),
        *("storage_routing", "user"),
    }
