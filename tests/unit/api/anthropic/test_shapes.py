"""A reply has every field of the SDK's types, which cannot tell a required null from an absence."""

import pytest
from anthropic import types
from anthropic.types import beta
from pydantic import BaseModel, TypeAdapter

from beamsplit.api.anthropic.shapes import MessageReply
from tests.scripted import say
from tests.unit.api.anthropic.test_messages import ADAPTIVE, TIDE, calling

# Anthropic sends these only with a feature that a request must ask for.
OPTIONAL = {"incomplete_content", "input_transformations", "incomplete", "replayed"}
BODY = {
    "model": "text",
    "max_tokens": 200,
    "messages": say(f"<think>\nHm.\n</think>\n\nSo.\n{calling('Oban')}"),
    "tools": [TIDE],
    "thinking": ADAPTIVE,
}


def missing(value):
    if isinstance(value, list):
        return set().union(*map(missing, value))
    if not isinstance(value, BaseModel):
        return set()
    absent = type(value).model_fields.keys() - value.model_fields_set - OPTIONAL
    return {f"{type(value).__name__}.{name}" for name in absent} | missing(
        list(vars(value).values())
    )


@pytest.mark.parametrize("shape", [types.Message, beta.BetaMessage, MessageReply])
def test_a_whole_message_has_every_field(agents, shape):
    message = shape.model_validate(agents.send("/v1/messages", BODY).json, strict=True)
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use"]
    assert missing(message) <= {"MessageReply.media_edits"}


@pytest.mark.parametrize("shape", [types.RawMessageStreamEvent, beta.BetaRawMessageStreamEvent])
def test_every_event_has_every_field(agents, shape):
    events = agents.send("/v1/messages", BODY | {"stream": True}).events
    assert events[-1]["type"] == "message_stop"
    assert missing(TypeAdapter(list[shape]).validate_python(events, strict=True)) == set()
