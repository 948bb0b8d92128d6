"""A real model and tokenizer, held to dialects that are learnt from other models' templates."""

import json

import jsonschema
import pytest

from tests.inprocess import serving
from tests.support.downloads import SMOLLM
from tests.support.templates import real_templates

NAMES = ["qwen3_coder", "olmo3_instruct"]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12, "description": "Where"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9, "description": "How long"},
        "unit": {"type": "string", "enum": ["celsius", "fahrenheit"], "description": "The scale"},
    },
    "required": ["city", "days", "unit"],
}
FUNCTION = {"name": "forecast", "description": "Weather", "parameters": SCHEMA, "strict": True}


@pytest.mark.parametrize("name", NAMES)
def test_a_forced_call_fits_its_schema(name):
    model = {"source": SMOLLM, "engine": "transformers", "chat_template": real_templates()[name]}
    with serving({"models": [{"name": "text", **model}]}) as server:
        answer = server.chat(
            model="text",
            messages=[{"role": "user", "content": "The weather in Oslo for 3 days, in celsius?"}],
            tools=[{"type": "function", "function": FUNCTION}],
            tool_choice="required",
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=150,
        )
        assert server.send("/status").json["models"]["text"]["dialect"]["name"] == "learnt"
    [choice] = answer.json["choices"]
    assert choice["finish_reason"] == "tool_calls"
    [call] = choice["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
