"""Tools and structured output through the official client. Needs `endpoint`."""

import json
import re
from typing import Annotated, Literal

import openai
import pytest
from pydantic import BaseModel, Field
from transformers import AutoTokenizer

from tests.pictures import asking, image_part, scene
from tests.support.downloads import SMOLLM

# Every field is bounded, so that even random weights finish.
Word = Annotated[str, Field(pattern=r"^[A-Za-z]{1,10}$")]


class Place(BaseModel):
    city: Word
    country: Literal["France", "Scotland"]


class Forecast(BaseModel):
    """Get the weather forecast for a place."""

    place: Place
    days: Annotated[int, Field(ge=1, le=7)]


class Branch(BaseModel):
    leaf: bool
    next: "Branch | None"


TOOL = openai.pydantic_function_tool(Forecast, name="forecast")
PING = {"type": "function", "function": {"name": "ping", "description": "Check the line."}}
WEATHER = [{"role": "user", "content": "What will the weather be in Paris for the next 3 days?"}]
GREEDY = {"model": "text", "temperature": 0, "max_tokens": 160}


def named(name):
    return {"type": "function", "function": {"name": name}}


class ToolContract:
    def test_parse_gives_a_nested_model(self, endpoint):
        reply = endpoint.client.chat.completions.parse(
            messages=WEATHER, response_format=Forecast, **GREEDY
        )
        assert isinstance(reply.choices[0].message.parsed.place, Place)

    def test_stream_gives_the_same_call_as_parse(self, endpoint):
        request = {"messages": WEATHER, "tools": [TOOL], "tool_choice": named("forecast"), **GREEDY}
        whole = endpoint.client.chat.completions.parse(**request).choices[0]
        with endpoint.client.chat.completions.stream(**request) as stream:
            pieces = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
            streamed = stream.get_final_completion().choices[0]
        (call,), (twin,) = whole.message.tool_calls, streamed.message.tool_calls
        assert isinstance(call.function.parsed_arguments, Forecast)
        assert twin.function.arguments == call.function.arguments
        assert whole.finish_reason == streamed.finish_reason == "tool_calls"
        assert len(pieces) > 3

    def test_a_two_turn_tool_loop(self, endpoint):
        chat = endpoint.client.chat.completions
        first = chat.create(
            messages=WEATHER,
            tools=[TOOL],
            tool_choice="required",
            parallel_tool_calls=False,
            **GREEDY,
        )
        message = first.choices[0].message
        (call,) = message.tool_calls
        Forecast.model_validate_json(call.function.arguments)
        result = {"role": "tool", "tool_call_id": call.id, "content": "Heavy snow all week."}
        second = chat.create(
            messages=[*WEATHER, message, result],
            tools=[TOOL],
            tool_choice="none",
            **GREEDY | {"max_tokens": 48},
        )
        assert "snow" in second.choices[0].message.content.lower()

    def test_a_forced_tool_is_called_for_an_off_topic_question(self, endpoint):
        reply = endpoint.client.chat.completions.create(
            messages=[{"role": "user", "content": "Who wrote Hamlet?"}],
            tools=[TOOL, PING],
            tool_choice=named("ping"),
            **GREEDY,
        )
        (call,) = reply.choices[0].message.tool_calls
        assert (call.function.name, call.function.arguments) == ("ping", "{}")

    def test_a_call_cut_short_says_length_and_works_as_history(self, endpoint):
        chat = endpoint.client.chat.completions
        request = {**GREEDY, "tools": [TOOL], "max_tokens": 24}
        cut = chat.create(messages=WEATHER, tool_choice="required", **request).choices[0]
        assert cut.finish_reason == "length"
        (call,) = cut.message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "Bad arguments."}
        again = chat.create(messages=[*WEATHER, cut.message, result], **request | {"max_tokens": 2})
        assert again.usage.completion_tokens > 0

    def test_a_recursive_schema_gives_a_valid_value(self, endpoint):
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
        reply = endpoint.client.chat.completions.parse(
            messages=[{"role": "user", "content": "One leaf; next is null."}],
            response_format=Branch,
            # Left alone, so small a model nests for ever.
            logit_bias={str(id_): 100 for id_ in tokenizer.encode("null null")},
            **GREEDY,
        )
        assert isinstance(reply.choices[0].message.parsed, Branch)

    def test_json_object_gives_an_object(self, endpoint):
        messages = [{"role": "user", "content": 'Repeat this JSON: {"city": "Oban"}'}]
        reply = endpoint.client.chat.completions.create(
            messages=messages, response_format={"type": "json_object"}, **GREEDY
        )
        assert isinstance(json.loads(reply.choices[0].message.content), dict)

    def test_regex_is_matched(self, endpoint):
        reply = endpoint.chat(messages=WEATHER, regex=r"\d{3}-(sun|rain)", **GREEDY).json
        assert re.fullmatch(r"\d{3}-(sun|rain)", reply["choices"][0]["message"]["content"])

    @pytest.mark.parametrize("model", ["qwen2-vl", "llava"])
    def test_a_forced_call_with_an_image_is_valid(self, endpoint, model):
        reply = endpoint.client.chat.completions.parse(
            messages=asking("Weather here?", image_part(scene(1))),
            tools=[TOOL],
            tool_choice=named("forecast"),
            **GREEDY | {"model": model, "max_tokens": 400},
        )
        (call,) = reply.choices[0].message.tool_calls
        assert isinstance(call.function.parsed_arguments, Forecast)

    @pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}])
    def test_a_call_with_no_content_and_an_image_in_its_result(self, endpoint, content):
        call = {"id": "c1", "type": "function", "function": {"name": "ping", "arguments": "{}"}}
        messages = [
            *WEATHER,
            {"role": "assistant", "tool_calls": [call], **content},
            {"role": "tool", "tool_call_id": "c1", "content": [image_part(scene(1, (448, 448)))]},
        ]
        reply = endpoint.chat(model="qwen2-vl", messages=messages, tools=[PING], max_tokens=2)
        assert reply.status == 200, reply.text
        assert reply.json["usage"]["prompt_tokens"] > 256
