"""The model is shown the keys that a format's grammar demands."""

import pytest

from beamsplit.conversation import OutputFormat
from tests.unit.prompts.learning.stand_ins import QUESTION, real
from tests.unit.prompts.models import assistant, system, user

TIDE = {"type": "object", "properties": {"height_m": {"type": "number"}}, "required": ["height_m"]}
SCHEMA = {"type": "object", "properties": {"tide": {"$ref": "#/$defs/T"}}, "$defs": {"T": TIDE}}
NAMED = {"name": "tide", "schema": SCHEMA}
BODIES = {
    "/v1/chat/completions": {
        "messages": [QUESTION],
        "max_tokens": 1,
        "response_format": {"type": "json_schema", "json_schema": NAMED},
    },
    "/v1/responses": {
        "input": [QUESTION],
        "max_output_tokens": 1,
        "text": {"format": {"type": "json_schema", **NAMED}},
    },
    "/v1/messages": {
        "messages": [QUESTION],
        "max_tokens": 1,
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
}


def text_of(*messages, schema=SCHEMA):
    return real("qwen2_5").build(*messages, output=OutputFormat(schema)).text


@pytest.mark.parametrize("path", BODIES)
def test_the_keys_end_the_last_user_message(every_model, path):
    assert every_model.send(path, {"model": "qwen2_5", **BODIES[path]}).status == 200
    prompt = real("qwen2_5").tokenizer.decode(list(every_model.backend.generations.pop().token_ids))
    assert 'Tides?\n\nAnswer in JSON with these keys: ["tide", "height_m"]<|im_end|>' in prompt


def test_nothing_is_added_where_the_messages_name_every_key_or_there_is_none():
    named = (system('Write {"tide": {"height_m": 4}}'), user("Oban?"))
    assert text_of(*named) == real("qwen2_5").build(*named).text
    assert text_of(user("Hi"), schema={"type": "object"}) == real("qwen2_5").build(user("Hi")).text
    assert "height_m" in text_of(user("The tide and its height?"))


def test_the_keys_are_shown_without_a_user_message_too():
    assert "height_m" in text_of(system("Report."), assistant("Ready."))


def test_an_enums_values_are_not_shown():
    ports = {"properties": {"port": {"enum": [f"port {n}" for n in range(2000)]}}}
    assert 'Hi\n\nAnswer in JSON with these keys: ["port"]<' in text_of(user("Hi"), schema=ports)
