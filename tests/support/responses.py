"""What tests of the Responses API share: a call as a model writes it, and a reply's checks."""

import json
from functools import cache

from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.scripted import scripted_model
from tests.unit.prompts.learning.stand_ins import stand_in

# What the Open Responses specification requires, beyond OpenAI's own types.
NEVER_NULL = {
    *("id", "object", "created_at", "status", "model", "output", "tools", "tool_choice"),
    *("truncation", "parallel_tool_calls", "text", "temperature", "top_p", "presence_penalty"),
    *("frequency_penalty", "top_logprobs", "store", "background", "service_tier", "metadata"),
}
MAY_BE_NULL = {
    *("completed_at", "incomplete_details", "previous_response_id", "instructions", "error"),
    *("reasoning", "usage", "max_output_tokens", "max_tool_calls", "safety_identifier"),
    "prompt_cache_key",
}
FIELDS_OF_TYPE = {
    "function": {"name", "description", "parameters", "strict"},
    "function_call": {"id", "call_id", "name", "arguments", "status"},
}
THINKING_TEMPLATE = """{% for m in messages %}{{ m.role }}:
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{% endfor %}assistant:{% if enable_thinking is false %}<think></think>{% endif %}"""
EVENT = TypeAdapter(ResponseStreamEvent)


@cache
def _byte_checkpoint():
    return stand_in("bytes", "{% for m in messages %}{{ m.content }}{% endfor %}")


def byte_model(**settings):
    """A scripted model whose tokenizer loads at once, for tests that each start a server."""
    return scripted_model(source=_byte_checkpoint(), **settings)


def call(name, /, **arguments):
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{body}\n</tool_call>"


def check_response(response):
    assert NEVER_NULL - {key for key, value in response.items() if value is not None} == set()
    assert MAY_BE_NULL - response.keys() == set()
    assert "format" in response["text"]
    assert response["reasoning"].keys() >= {"effort", "summary"}
    for each in (*response["tools"], *response["output"]):
        _check_fields(each)


def check_event(event):
    EVENT.validate_json(json.dumps(event), strict=True)
    if "response" in event:
        check_response(event["response"])
    if "item" in event:
        _check_fields(event["item"])


def _check_fields(each):
    assert FIELDS_OF_TYPE.get(each["type"], set()) - each.keys() == set()
