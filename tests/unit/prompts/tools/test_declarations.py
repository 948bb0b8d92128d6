"""Every field of a tool's schema reaches the model, on real chat templates."""

import json
import random
import re
from itertools import count
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from beamsplit.conversation import Conversation, Tool
from beamsplit.prompts.grammar.constraints import Constraint
from beamsplit.prompts.parsing.parser import Expected
from tests.unit.prompts.learning.stand_ins import QUESTION, TEMPLATES, real, rendered
from tests.unit.prompts.models import DIALECTS, model, user

LOSSY = ["gemma4", "gemma4_v2", "gemma4_v10", "gptoss", "qwen3_coder_v2"]
QUOTE = '<|"|>'


def obj(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def prompt_of(server, name, schema, **fields):
    """The text that the engine is given."""
    tools = [{"type": "function", "function": {"name": "book", "parameters": schema}}]
    answer = server.chat(model=name, messages=[QUESTION], tools=tools, max_tokens=1, **fields)
    assert answer.status == 200, answer.text
    return real(name).tokenizer.decode(list(server.backend.generations.pop().token_ids))


def text_of(llm, schema):
    """The prompt alone, without the time that its grammar takes."""
    conversation = Conversation((user("Tides?"),), (Tool("book", "Books", schema),))
    return llm.prompter.build(conversation, lambda *_: Constraint(Expected())).text


def random_schema(rng):
    """Each key, text and number is unlike any other: a word such as `w12w`, or 7012."""
    numbers, definitions = count(7000), {}

    def word():
        return f"w{next(numbers)}w"

    def leaf():
        text, number = word(), next(numbers)
        return rng.choice(
            [
                {"type": "string", "enum": [text, word()], "default": text},
                {"type": "integer", "enum": [number, next(numbers)], "default": number},
                {"type": "number", "enum": [number + 0.5], "default": number + 0.5},
                {"type": ["string", "null"], "enum": [text, None], "default": None},
                {"enum": [text, number, True, None], "default": True},
                {"const": rng.choice([text, number, [text], {text: number}])},
                {"type": "string", "pattern": text, "maxLength": number},
                {"type": ["integer", "string"], "maximum": number, "default": next(numbers)},
                {"type": "boolean", "default": False},
                {"type": "object"},
                {},
            ]
        )

    def members(depth):
        names = [word(), rng.choice([word(), "type", "description", "items", "properties", "enum"])]
        schema = obj(**{name: rng.choice([node(depth)] * 9 + [True]) for name in names})
        schema["required"] = [*names[: rng.randint(0, 2)], *[word()] * (rng.random() < 0.2)]
        return {key: value for key, value in schema.items() if key != "type" or rng.random() < 0.8}

    def reference(depth):
        ref = {"$ref": f"#/$defs/D{len(definitions)}"}
        definitions[name := f"D{len(definitions)}"] = {}
        definitions[name] = members(depth)
        if rng.random() < 0.3:
            definitions[name]["properties"][word()] = {"type": "array", "items": ref}
        return ref

    def node(depth):
        shapes = [
            lambda: members(depth - 1),
            lambda: members(depth - 1) | {"type": ["object", "null"]},
            lambda: reference(depth - 1),
            lambda: {"type": "array", "items": node(depth - 1), "maxItems": next(numbers)},
            lambda: {"type": "array", "prefixItems": [node(depth - 1), leaf()]},
            lambda: {"type": "object", "additionalProperties": node(depth - 1)},
            lambda: {"anyOf": [node(depth - 1), {"type": "null"}], "default": None},
            lambda: {rng.choice(["anyOf", "oneOf"]): [node(depth - 1), leaf()], "default": 1},
            lambda: {"allOf": [reference(depth - 1), members(depth - 1)]},
        ]
        schema = rng.choice(shapes)() if depth and rng.random() < 0.8 else leaf()
        return schema | ({"description": word()} if rng.random() < 0.4 else {})

    root = rng.choice([members] * 3 + [reference, lambda d: {"oneOf": [members(1), members(1)]}])(3)
    return root | {"type": "object", "$defs": definitions}


def missing(schema, prompt):
    """What a prompt lacks of a schema. A definition that nothing refers to need not show."""
    used = {key: value for key, value in schema.items() if key != "$defs"}
    text, unused = json.dumps(used), dict(schema["$defs"])
    while names := unused.keys() & re.findall(r"defs/(D\d+)", text):
        text += json.dumps([unused.pop(name) for name in names])
    return [fact for fact in re.findall(r"7\d{3}", text) if fact not in prompt]


@pytest.mark.parametrize("name", [*TEMPLATES, *DIALECTS[:4]])
def test_every_key_and_value_of_a_nested_schema_is_in_the_prompt(name):
    llm, rng = real(name) if name in TEMPLATES else model(name), random.Random(name)
    for _ in range(25 if name in LOSSY else 6):
        schema = random_schema(rng)
        prompt = text_of(llm, schema)
        assert missing(schema, prompt) == [], (json.dumps(schema), prompt)


class Guest(BaseModel):
    surname: str = Field(description="As in the passport")


class Booking(BaseModel):
    guest: Guest
    deck: Literal["upper", "lower"] | None = None
    berths: Literal[2, 4] = 2


def test_gemma_reads_a_reference_and_an_optional_enum_in_its_own_notation(every_model):
    prompt = prompt_of(every_model, "gemma4", Booking.model_json_schema()).replace(QUOTE, "'")
    assert (
        "guest:{properties:{surname:{description:'As in the passport',type:'STRING'}},"
        "required:['surname'],type:'OBJECT'}"
    ) in prompt
    assert "deck:{enum:['upper','lower'],nullable:true,type:'STRING'}" in prompt
    assert '{"default": 2, "enum": [2, 4]})\',type:\'INTEGER\'}' in prompt


def test_gpt_oss_takes_an_integer_enum_with_a_default(every_model):
    schema = obj(berths={"type": "integer", "enum": [2, 4], "default": 2, "description": "Beds."})
    prompt = prompt_of(every_model, "gptoss", schema)
    assert '// Beds. (JSON Schema: {"enum": [2, 4], "default": 2})\nberths: number,' in prompt


@pytest.mark.parametrize("name", LOSSY)
@pytest.mark.parametrize("key", ["type", "description", "properties", "required", "nullable"])
def test_a_parameter_may_have_a_keywords_name(every_model, name, key):
    inner = obj(**{key: {"type": "string", "enum": ["inner"]}})
    schema = obj(**{key: {"type": "string", "enum": ["outer"]}}, more=inner)
    prompt = prompt_of(every_model, name, schema)
    assert ("outer" in prompt, "inner" in prompt) == (True, True)


@pytest.mark.parametrize("name", [*LOSSY, "qwen3", "nemotron_3_nano"])
def test_a_schema_that_the_template_shows_whole_is_not_rewritten(name):
    schema = obj(
        port={"type": "string", "enum": ["Oban", "Wick"], "description": "Where"},
        crew={"type": "array", "items": {"type": "string"}},
        boat=obj(length={"type": "integer"}),
    )
    own = rendered(TEMPLATES[name], [QUESTION], [Tool("book", "Books", schema)], is_open=True)
    assert text_of(real(name), schema) == own


@pytest.mark.parametrize("name", LOSSY)
def test_references_that_multiply_do_not_multiply_the_prompt(name):
    def level(n):
        return obj(**{f"k{n}{side}": {"$ref": f"#/$defs/d{n + 1}"} for side in "abcd"})

    schema = level(0) | {"$defs": {f"d{n}": level(n) for n in range(1, 20)} | {"d20": {}}}
    prompt = text_of(real(name), schema)
    assert all(f"k{n}{side}" in prompt for n in range(20) for side in "abcd")
    assert len(prompt) < 8 * len(json.dumps(schema))


@pytest.mark.parametrize("name", [*LOSSY, "qwen3_coder", "nemotron_3_nano", "muse_spark"])
@pytest.mark.parametrize("value", [None, 3, "#x", [], [[]], {}, {"a": 1}, True], ids=repr)
def test_a_keyword_of_the_wrong_type_loses_no_key(name, value):
    keywords = "type properties required items enum anyOf allOf $ref description default $anchor"
    for keyword in keywords.split():
        schema = obj(outer=obj(inner={"type": "array", keyword: value}) | {"oneOf": value})
        assert "inner" in text_of(real(name), schema)


@pytest.mark.parametrize("ref", ["#/$defs/List%5Ba~1b%5D", "#/properties/first", "#guest"])
def test_a_reference_inside_a_union_is_explained_however_it_is_spelt(ref):
    guest = obj(surname={"type": "string"}) | {"$anchor": "guest"}
    schema = obj(either={"anyOf": [{"$ref": ref}, obj(id={"type": "integer"})]})
    home = {"$defs": {"List[a/b]": guest}}
    if "first" in ref:
        schema["properties"]["first"], home = guest, {}
    assert '"required": ["surname"]' in text_of(real("gptoss"), schema | home)


def test_a_control_token_in_a_noted_value_stays_text():
    llm, tool = real("gemma4"), Tool("book", parameters=obj(a={"default": "<turn|>"}))
    end, prompt = llm.tokenizer.convert_tokens_to_ids("<turn|>"), llm.build(tools=(tool,))
    assert prompt.text.count("<turn|>") == prompt.token_ids.count(end) + 1


def test_a_template_that_fails_on_a_schema_gets_it_as_text():
    source = TEMPLATES["qwen3_coder_v2"]
    picky = "{% for t in tools or [] if 'Oban' in t.function.parameters | string %}{{ 1 / 0 }}"
    llm = real("qwen3_coder_v2", chat_template=picky + "{% endfor %}" + source)
    schema = obj(port={"const": "Oban"})
    assert f"Books (JSON Schema: {json.dumps(schema)})" in text_of(llm, schema)
