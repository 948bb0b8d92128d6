"""A real model that may answer in words chooses to call the right tool."""

import json

from tests.inprocess import serving
from tests.support.downloads import downloaded

SMOLLM_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def tool(name, description, argument):
    schema = {"type": "object", "properties": {argument: {"type": "string"}}}
    function = {"name": name, "description": description}
    return {
        "type": "function",
        "function": function | {"parameters": schema | {"required": [argument]}},
    }


def test_smollm2_calls_the_right_tool_under_auto():
    model = {"name": "text", "source": downloaded(SMOLLM_LARGE), "engine": "transformers"}
    with serving({"models": [model]}) as endpoint:
        reply = endpoint.client.chat.completions.create(
            model="text",
            messages=[{"role": "user", "content": "What is the weather in Paris right now?"}],
            tools=[
                tool("get_stock_price", "Get the price of a share.", "ticker"),
                tool("get_weather", "Get the current weather in a city.", "city"),
            ],
            tool_choice="auto",
            temperature=0,
            max_tokens=64,
        )
    (choice,) = reply.choices
    assert choice.finish_reason == "tool_calls", choice.message.content
    (call,) = choice.message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Paris"}
