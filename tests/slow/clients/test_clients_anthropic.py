"""Anthropic's Python SDK, unmodified, against real models."""

import base64
from typing import Literal

import anthropic
import pydantic
import pytest

from tests.pictures import disc, encoded

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
TEXT = {"model": "text", "max_tokens": 40}


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Paris", "Rome"]


@pytest.fixture(scope="module")
def messages(endpoint):
    return anthropic.Anthropic(base_url=endpoint.url, api_key=endpoint.key, max_retries=0).messages


def test_a_tool_loop_is_the_same_streamed_and_reads_the_prefix_cache(messages):
    tool = {"name": "get_weather", "description": "Get the weather in a city."}
    tools = [tool | {"input_schema": Place.model_json_schema()}]
    history = [{"role": "user", "content": "What is the weather in Paris?"}]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    asked = messages.create(messages=history, tools=tools, tool_choice=choice, **TEXT)
    (call,) = asked.content
    assert (asked.stop_reason, call.input) == ("tool_use", {"city": "Paris"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "It is snowing."}
    history += [asked.to_param(), {"role": "user", "content": [result]}]
    # Offered the tool again, a model this small repeats its call.
    fields = {"messages": history, "model": "text", "tools": tools, "tool_choice": {"type": "none"}}
    whole = messages.create(max_tokens=40, **fields)
    with messages.stream(max_tokens=40, **fields) as stream:
        rebuilt = stream.get_final_message()
    assert "snow" in whole.content[0].text
    assert (rebuilt.content[0].text, rebuilt.stop_reason) == (whole.content[0].text, "end_turn")
    usage, count = rebuilt.usage, messages.count_tokens(**fields)
    assert usage.input_tokens < usage.cache_read_input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == count.input_tokens


def test_a_prefill_is_continued_up_to_a_stop_sequence(messages):
    prefill = {"role": "assistant", "content": "The capital of France is"}
    reply = messages.create(messages=[*CAPITAL, prefill], stop_sequences=["."], **TEXT)
    assert (reply.content[0].text, reply.stop_sequence) == (" Paris", ".")


def test_the_parse_helper_gives_the_model_it_was_given(messages):
    reply = messages.parse(messages=CAPITAL, output_format=Place, **TEXT)
    assert reply.parsed_output == Place(city="Paris")


def test_an_image_is_read_and_the_stream_is_pinged_meanwhile(messages):
    data = base64.b64encode(encoded(disc("green"))).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    parts = [image, {"type": "text", "text": "What colour is the circle?"}]
    body = {"model": "vision", "max_tokens": 20, "messages": [{"role": "user", "content": parts}]}
    with messages.with_streaming_response.create(stream=True, **body) as response:
        events = [line for line in response.iter_lines() if line.startswith("event: ")]
    assert events[:2] == ["event: message_start", "event: ping"]
    assert events[-1] == "event: message_stop"
    assert "green" in messages.create(**body).content[0].text.lower()
