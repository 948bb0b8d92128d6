"""Seeded properties of the dialect that is learnt from each real template that writes calls."""

import json
import random

import jsonschema
import pytest

from beamsplit.conversation import Message, OutputFormat, Tool, ToolCall
from beamsplit.prompts.tools.forms import split_pieces
from tests.unit.prompts.learning.stand_ins import (
    PING,
    PLAN,
    QUESTION,
    TEMPLATES,
    generated,
    own_reply,
    parsed,
    random_reply,
    real,
    rendered,
    round_trip,
    turn,
    with_calls,
)
from tests.unit.prompts.models import read, user

every_template = pytest.mark.parametrize("name", with_calls())
TEXTS = [
    "Oban",
    "two words",
    "12",
    "true",
    "ü 日本",
    "a<b>, c: {d}",
    "x)",
    "[1]",
    "  in  ",
    "a\nb\n",
]
OBAN = ("plan", {"port": "Oban"})
AWKWARD = Tool(
    "plan",
    parameters={
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "unit": {"enum": ["c", "f f", 3, None]},
            "code": {"type": "string", "pattern": "^[a-c]{2}$"},
            "size": {"type": "integer", "minimum": 2, "maximum": 40},
            "either": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
            "tree": {"$ref": "#/$defs/tree"},
            "any": {},
        },
        "required": ["unit", "size"],
        "additionalProperties": False,
        "$defs": {
            "tree": {
                "type": "object",
                "properties": {
                    "on": {"type": "boolean"},
                    "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1},
                },
                "required": ["on"],
            }
        },
    },
    strict=True,
)


def prompt_for(llm, tools=(PLAN, PING), **fields):
    return llm.build(user(QUESTION["content"]), tools=tools, **fields)


def random_calls(rng, llm):
    def call():
        values = {
            "days": rng.randint(-9, 99),
            "depth": rng.choice([0.5, -12.25]),
            "sail": rng.random() < 0.5,
            "crew": rng.sample(TEXTS[:8], rng.randint(0, 2)),
            "boat": {"name": rng.choice(TEXTS[:8]), "old": rng.random() < 0.5},
        }
        chosen = {key: value for key, value in values.items() if rng.random() < 0.7}
        return (
            ("plan", {"port": rng.choice(TEXTS), **chosen}) if rng.random() < 0.8 else ("ping", {})
        )

    is_parallel = "single tool-calls" not in llm.tokenizer.chat_template
    return [call() for _ in range(rng.randint(1, 3) if is_parallel and has_join(llm) else 1)]


def has_join(llm):
    return bool(llm.prompter.learnt.dialect.form.join)


def cut(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=6))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def test_every_template_that_writes_calls_is_learnt():
    assert len(with_calls()) >= 67
    assert {real(name).prompter.learnt.origin for name in with_calls()} == {"chat template"}


@every_template
@pytest.mark.parametrize("plain_tags", [False, True], ids=["tags as tokens", "tags as text"])
def test_the_templates_own_calls_are_allowed_and_come_back(name, plain_tags):
    llm, rng = real(name, plain_tags), random.Random(name)
    prompt = prompt_for(llm)
    for _ in range(4):
        calls = random_calls(rng, llm)
        reply = own_reply(TEMPLATES[name], calls=calls)
        assert round_trip(llm, prompt, reply) == ("", calls, "Hmm." * ("Hmm." in reply))


@every_template
@pytest.mark.parametrize("tools", [(PLAN, PING), ()], ids=["with tools", "without"])
def test_the_templates_own_answer_comes_back_apart_from_its_reasoning(name, tools):
    llm = real(name)
    reply = own_reply(TEMPLATES[name], "High water.", tools=tools)
    content, calls, reasoning = round_trip(llm, prompt_for(llm, tools), reply)
    assert (content.strip(), calls, reasoning) == ("High water.", [], "Hmm." * ("Hmm." in reply))


@every_template
def test_a_reply_sent_back_renders_as_the_template_would(name):
    llm, rng = real(name), random.Random(name)
    prompt = prompt_for(llm)
    for _ in range(2):
        calls = random_calls(rng, llm)
        text = generated(llm, prompt, own_reply(TEMPLATES[name], calls=calls))[1]
        _, written, reasoning = read(prompt, text)
        sent = tuple(ToolCall(f"abcdefgh{n}", *call) for n, call in enumerate(written))
        results = [Message("tool", ("4 m",), call_id=call.id) for call in sent]
        history = [user("Tides?"), Message("assistant", (), sent, reasoning=reasoning), *results]
        ours = llm.build(*history, tools=(PLAN, PING)).text

        # Some templates sort the keys, and the model then wrote them in that order.
        said = turn(calls=[(call.name, json.loads(call.arguments)) for call in sent])
        assert [call["function"]["arguments"] for call in said["tool_calls"]] == [
            c[1] for c in calls
        ]
        said |= turn(reasoning=reasoning)
        answers = [
            {"role": "tool", "content": "4 m", "tool_call_id": c.id, "name": c.name} for c in sent
        ]
        assert ours == rendered(TEMPLATES[name], [QUESTION, said, *answers], is_open=True)


@every_template
def test_any_chunking_of_any_output_parses_alike(name):
    llm, rng = real(name), random.Random(name)
    prompt, dialect = prompt_for(llm), llm.prompter.learnt.dialect
    literals = sorted({*dialect.reply_markers, *dialect.form.literals})
    words = [
        *literals,
        *(piece for text in literals for piece in split_pieces(text)),
        *"{}[]\"'\\ \n,:",
    ]
    words += ["plan", "port", "days", "12", "True", "\\u00fc", *[dialect.form.header("plan")] * 4]
    whole = generated(llm, prompt, own_reply(TEMPLATES[name], calls=random_calls(rng, llm)))[1]
    for _ in range(25):
        start = whole[: rng.randint(0, len(whole))] * (rng.random() < 0.6)
        text = start + "".join(rng.choices(words, k=rng.randint(0, 12)))
        assert read(prompt, text) == read(prompt, *text) == read(prompt, *cut(rng, text)), text


@every_template
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_whatever_the_grammar_allows_parses_to_valid_calls(name, choice):
    llm, rng = real(name, plain_tags=choice == "auto"), random.Random(name)
    is_parallel = rng.random() < 0.5
    prompt = prompt_for(llm, (AWKWARD, PING), tool_choice=choice, parallel_calls=is_parallel)
    schemas = {"plan": AWKWARD.parameters, "ping": {"maxProperties": 0}}
    traps = ["plan", "null", "None", "3", "\n", " ", "\\"]
    walks = [random_reply(llm, prompt, rng, traps) for _ in range(3)]
    assert any(ids is not None for ids in walks)
    for ids in filter(None, walks):
        text = generated(llm, prompt, ids)[1]
        content, calls, _ = parsed(prompt, *cut(rng, text))
        assert choice == "auto" or (calls and not content), text
        assert is_parallel or len(calls) <= 1, text
        for tool, arguments in calls:
            jsonschema.validate(arguments, schemas[tool])


@every_template
def test_the_grammar_refuses_what_the_request_rules_out(name):
    llm, source = real(name), TEMPLATES[name]

    def allows(prompt, text="", calls=()):
        return llm.allows(prompt, generated(llm, prompt, own_reply(source, text, calls))[0])

    auto, required = prompt_for(llm), prompt_for(llm, (PLAN,), tool_choice="required")
    for call in [("plan", {}), ("plan", {"port": "a", "days": "x"}), ("ping", {"port": "a"})]:
        assert not allows(auto, calls=[call])
    assert not allows(required, "High water.")
    assert not allows(required, calls=[("ping", {})])
    if "single tool-calls" not in source and has_join(llm):
        assert not allows(prompt_for(llm, parallel_calls=False), calls=[OBAN, OBAN])


@every_template
def test_a_format_applies_to_the_answer_and_not_to_the_reasoning(name):
    llm = real(name)
    prompt = prompt_for(llm, (), output=OutputFormat(schema=PLAN.parameters))
    reply = (
        own_reply(TEMPLATES[name], '{"port": "Oban"}', tools=()).replace("}\n", "}").lstrip("\n")
    )
    content, _, reasoning = round_trip(llm, prompt, reply)
    assert (json.loads(content), reasoning) == (OBAN[1], "Hmm." * ("Hmm." in reply))
    assert not llm.allows(prompt, generated(llm, prompt, reply.replace("port", "sort"))[0])
