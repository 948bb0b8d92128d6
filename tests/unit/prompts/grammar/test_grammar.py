import json
import random
from importlib.metadata import version

import jsonschema
import llguidance.hf
import numpy as np
import pytest
from llguidance import LLMatcher
from pydantic import BaseModel

from beamsplit.conversation import OutputFormat, Tool
from beamsplit.errors import InvalidRequest
from beamsplit.prompts.tools.dialects import DIALECTS as DESCRIPTIONS
from tests.unit.prompts.models import DIALECTS, PING, THINKER, TIDE, model, read
from tests.unit.prompts.parsing.test_parser import (
    OBAN,
    PING_CALL,
    TAGGED_PING,
    TAGGED_TIDE,
    TIDE_CALL,
    written,
)

every_dialect = pytest.mark.parametrize("dialect", DIALECTS)
PORT = OutputFormat(schema=TIDE.parameters)


class Branch(BaseModel):
    label: str
    branches: list["Branch"] = []


def said(dialect, text):
    return DESCRIPTIONS[dialect].text_header + text


def forced(*tools, dialect="generic", **fields):
    return model(dialect).build(tools=tools, tool_choice="required", **fields)


def takes(tool, arguments, *others):
    reply = written("generic", [(tool.name, json.dumps(arguments, ensure_ascii=False))])
    return model("generic").allows(forced(tool, *others), reply)


def tool_with(value, strict=False):
    schema = {"type": "object", "properties": {"v": value}, "required": ["v"]}
    return Tool("put", parameters=schema, strict=strict, param="tools[0]")


@every_dialect
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_only_declared_names_with_fitting_arguments_are_allowed(dialect, tool_choice):
    llm = model(dialect)
    prompt = llm.build(tools=(TIDE, PING), tool_choice=tool_choice)
    for form in DESCRIPTIONS[dialect].forms:
        assert llm.allows(prompt, written(dialect, [TIDE_CALL], form))
        assert llm.allows(prompt, written(dialect, [PING_CALL, TIDE_CALL], form))
        for call in [("pong", "{}"), ("tide", '{"port": 1}'), ("tide", "{}"), ("ping", OBAN)]:
            assert not llm.allows(prompt, written(dialect, [call], form))
            assert not llm.allows(prompt, written(dialect, [PING_CALL, call], form))


@every_dialect
def test_text_is_allowed_unless_a_call_is_required(dialect):
    llm = model(dialect)
    text = said(dialect, 'Try:\n>>> 1 < 2 [é] {"name": "Oban"} <tool')
    assert llm.allows(llm.build(tools=(TIDE,)), text)
    assert not llm.allows(forced(TIDE, dialect=dialect), text)
    assert not llm.allows(forced(TIDE, dialect=dialect), "")


@pytest.mark.parametrize("dialect", [d for d in DIALECTS if d != "llama3"])
def test_a_call_after_text_is_checked_too(dialect):
    llm, before = model(dialect), said(dialect, "Checking.\n") + DESCRIPTIONS[dialect].opened
    prompt = llm.build(tools=(TIDE,))
    assert llm.allows(prompt, before + written(dialect, [TIDE_CALL]))
    assert not llm.allows(prompt, before + written(dialect, [("tide", "{}")]))


@every_dialect
def test_parallel_calls_can_be_turned_off(dialect):
    prompt = forced(TIDE, dialect=dialect, parallel_calls=False)
    assert model(dialect).allows(prompt, written(dialect, [TIDE_CALL]))
    assert not model(dialect).allows(prompt, written(dialect, [TIDE_CALL] * 2))


@every_dialect
def test_a_reply_with_tools_and_a_format_is_a_call_or_fits_the_format(dialect):
    llm = model(dialect)
    prompt = llm.build(tools=(PING,), output=PORT)
    assert llm.allows(prompt, written(dialect, [PING_CALL]))
    assert llm.allows(prompt, said(dialect, OBAN))
    assert not llm.allows(prompt, said(dialect, "Oban"))
    assert read(prompt, *said(dialect, OBAN)) == (OBAN, [], "")
    assert read(prompt, *written(dialect, [PING_CALL])) == ("", [PING_CALL], "")


@every_dialect
def test_whatever_a_random_model_writes_under_required_parses_to_valid_calls(dialect):
    llm, rng = model(dialect), random.Random(0)
    tool = tool_with({"enum": ["a", "</tool_call>", 3, [None]]})
    prompt = forced(tool, PING, dialect=dialect)
    schemas = {"put": tool.parameters, "ping": {"maxProperties": 0}}
    for _ in range(5):
        matcher, ids = llm.matcher(prompt), []
        while not ids or ids[-1] not in prompt.stop_token_ids:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            ids.append(int(rng.choice(allowed)))
            matcher.consume_token(ids[-1])
        content, calls, _ = read(prompt, llm.tokenizer.decode(ids[:-1]))
        assert calls
        assert content == ""
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), schemas[name])


@pytest.mark.parametrize("dialect", DIALECTS[:4])
def test_the_code_interpreter_takes_raw_source(dialect):
    llm, code = model(dialect), "'''\n>>> f(1)\n'''\nprint({1: 2})"
    marker = DESCRIPTIONS[dialect].code_marker
    reply = marker + code if marker else written(dialect, [("python", code)])
    for fields in [{"tools": (TIDE,)}, {"tool_choice": "required"}]:
        prompt = llm.build(code_interpreter=True, **fields)
        assert llm.allows(prompt, reply)
        assert read(prompt, reply) == ("", [("python", code)], "")
    assert not llm.allows(llm.build(tools=(TIDE,)), reply)


def test_a_marker_cannot_be_spelt_out_to_dodge_the_grammar():
    llm = model("hermes")
    spelt = [*llm.ids("<tool_"), *llm.ids('call>\n{"name": "tide", "arguments": {}}')]
    assert not llm.allows(llm.build(tools=(TIDE,)), spelt)


def test_free_text_may_hold_grounding_markers_or_decline_to_call():
    assert model("hermes").allows(model("hermes").build(tools=(TIDE,)), "At <|box_start|>(1,2)")
    prompt = model("generic").build(tools=(TIDE,))
    assert model("generic").allows(prompt, "<tool_call>[]</tool_call>")
    assert not model("generic").allows(forced(TIDE), "<tool_call>[]</tool_call>")


def test_every_stop_token_ends_a_grammar_whose_tokenizer_knows_them_all():
    llm = model("llama3")
    prompt = llm.build(output=PORT)
    tokenizer = llguidance.hf.from_tokenizer(llm.tokenizer, eos_token=sorted(prompt.stop_token_ids))
    for stop in prompt.stop_token_ids:
        matcher = LLMatcher(tokenizer, prompt.grammar.llguidance)
        assert matcher.consume_tokens(llm.ids(OBAN))
        assert matcher.compute_logit_bias()[stop]
        assert matcher.consume_token(stop)


@pytest.mark.parametrize("dialect", ["hermes", "generic"], ids=["as tokens", "as text"])
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_reasoning_model_may_think_freely_before_its_call(dialect, tool_choice):
    llm = model(dialect, chat_template=THINKER)

    def allows(reply, **options):
        prompt = llm.build(tools=(TIDE,), tool_choice=tool_choice, template_kwargs=options)
        return llm.allows(prompt, reply)

    thought = f"\nNot {TAGGED_PING}\n</think>\n\n"
    assert allows(TAGGED_TIDE)
    assert allows(f"<think>{thought}{TAGGED_TIDE}")
    assert not allows(f"<think>{thought}{TAGGED_PING}")
    assert allows(thought + TAGGED_TIDE, enable_thinking=True)
    assert allows(TAGGED_TIDE, enable_thinking=True) == (tool_choice == "auto")
    assert not allows(f"<think>{thought}{TAGGED_TIDE}", enable_thinking=False)


def test_a_recursive_pydantic_schema_is_enforced_at_every_level():
    tool = Tool("grow", parameters=Branch.model_json_schema(), strict=True)
    assert takes(tool, {"label": "a", "branches": [{"label": "b", "branches": [{"label": "ü"}]}]})
    assert not takes(tool, {"label": "a", "branches": [{"label": "b", "branches": [{"label": 1}]}]})


def test_two_tools_may_give_one_name_to_different_definitions():
    def tool(name, kind):
        schema = {"properties": {"v": {"$ref": "#/$defs/V"}}, "$defs": {"V": {"type": kind}}}
        return Tool(name, parameters=schema)

    text, number = tool("text", "string"), tool("number", "integer")
    assert takes(text, {"v": "a"}, number)
    assert takes(number, {"v": 1}, text)
    assert not takes(number, {"v": "a"}, text)


def test_unlisted_keys_are_refused_unless_the_schema_leaves_room_for_them():
    assert not takes(TIDE, {"port": "Oban", "mood": 1})
    assert takes(tool_with({"type": "object"}), {"v": {"any": 1}})
    halves = [{"properties": {key: {"type": "integer"}}, "required": [key]} for key in "ab"]
    assert takes(tool_with({"allOf": halves}), {"v": {"a": 1, "b": 2}})


@pytest.mark.skipif(version("llguidance").startswith("1.7."), reason="1.7 has no such option")
def test_a_model_may_escape_any_character():
    reply = written("generic", [("tide", r'{"port": "Z\u00fcrich"}')])
    assert model("generic").allows(forced(TIDE), reply)


def test_white_space_cannot_go_on_for_ever():
    prompt = model("generic").build(output=OutputFormat(schema={"type": "object"}))
    assert model("generic").allows(prompt, '{"a":1, "b": [2]}')
    assert not model("generic").allows(prompt, '{"a":' + " " * 9 + "1}")
    assert not model("generic").allows(prompt, "[]")


@pytest.mark.parametrize(
    ("value", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)b"}, "pattern"),
        ({"type": "string", "format": "tartan"}, "format"),
        ({"$ref": "#/$defs/Missing"}, "Missing"),
        ({"properties": {f"k{n}": {} for n in range(600)}}, "properties has 600"),
    ],
)
def test_a_schema_that_does_not_compile_is_refused_only_when_strict(value, keyword):
    with pytest.raises(InvalidRequest, match=f"'put'.*{keyword}") as refusal:
        forced(tool_with(value, strict=True))
    assert refusal.value.param == "tools[0]"
    assert takes(tool_with(value), {"v": ["a"] if keyword == "uniqueItems" else "a"})
    assert not model("generic").allows(forced(tool_with(value)), written("generic", [("put", "{")]))


def test_a_loose_schema_keeps_the_keywords_that_can_be_enforced():
    assert not takes(tool_with({"type": "array", "uniqueItems": True}), {"v": 1})
    assert not takes(tool_with({"type": "float"}), {"v": "1"})


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"$ref": "http://127.0.0.1:9/schema.json"}, "never fetched"),
        ({"anyOf": [{"$dynamicRef": "other.json"}]}, "never fetched"),
        (nested(70), "limit of 64 levels"),
        ({"enum": list(range(60_000))}, "limit of 50000 values"),
        ({"description": "a" * 300_000}, "limit is 262144"),
        ({"maximum": float("inf")}, "number"),
        ({"title": "\ud800"}, "surrogate"),
    ],
)
def test_a_schema_out_of_bounds_is_refused(value, message):
    with pytest.raises(InvalidRequest, match=message):
        forced(tool_with(value))
    with pytest.raises(InvalidRequest, match=message):
        model("generic").build(output=OutputFormat(schema=value))


def test_a_url_that_is_only_data_is_not_a_remote_reference():
    assert takes(tool_with({"const": {"$ref": "a.json"}}), {"v": {"$ref": "a.json"}})


def test_as_many_tools_and_properties_as_the_limits_allow_can_be_called():
    wide = Tool("wide", parameters={"properties": {f"k{n}": {} for n in range(400)}})
    others = [Tool(f"t{n}") for n in range(511)]
    assert takes(wide, {"k0": 1, "k399": 2}, *others)
    with pytest.raises(InvalidRequest, match="513 tools; the limit is 512"):
        forced(wide, PING, *others)


def test_parameters_must_describe_an_object():
    with pytest.raises(InvalidRequest, match="must be an object"):
        forced(Tool("put", parameters={"type": "string"}))


def test_a_strict_schema_that_nothing_can_match_is_refused():
    with pytest.raises(InvalidRequest, match="cannot be enforced"):
        model("generic").build(output=OutputFormat(schema={"$ref": "#"}, strict=True))


@pytest.mark.parametrize("dialect", ["generic", "functionary-v3"])
def test_an_output_format_is_enforced_and_also_given_plainly(dialect):
    llm = model(dialect)
    prompt = llm.build(output=PORT)
    assert llm.allows(prompt, OBAN)
    assert not llm.allows(prompt, "{}")
    jsonschema.validate({"port": "Oban"}, json.loads(prompt.grammar.json_schema))
    prompt = llm.build(output=OutputFormat(regex=r"^\d{2}/\d|no$"))
    assert llm.allows(prompt, "12/3")
    assert not llm.allows(prompt, "12/")
    assert prompt.grammar.regex == r"^\d{2}/\d|no$"


@pytest.mark.parametrize("regex", ["(", "a)|(b", "(?=a)b", "a\\", "a" * 20_000, "\ud800"])
def test_a_bad_regex_is_refused(regex):
    with pytest.raises(InvalidRequest) as refusal:
        model("generic").build(output=OutputFormat(regex=regex, param="regex"))
    assert refusal.value.param == "regex"


def test_a_regex_cannot_add_to_the_grammar():
    prompt = model("generic").build(output=OutputFormat(regex='a/ "b"\nstart: /c'))
    assert model("generic").allows(prompt, 'a/ "b"\nstart: /c')
    assert not model("generic").allows(prompt, "c")


def test_every_bfcl_schema_compiles_without_loss(public_data):
    lines = (public_data / "bfcl" / "simple.jsonl").read_text().splitlines()
    assert len(lines) == 400
    for line in lines:
        [function] = json.loads(line)["function"]
        prompt = forced(Tool(function["name"], function["description"], function["parameters"]))
        assert not model("generic").matcher(prompt).is_error()
        for name in function["parameters"]["properties"]:
            assert json.dumps(name) in prompt.grammar.llguidance


@every_dialect
def test_on_tgi_one_tool_is_forced_by_a_prefix_and_its_schema(dialect):
    prompt = model(dialect, engine="tgi").build(tools=(TIDE,), tool_choice="required")
    header, _, _ = written(dialect, [TIDE_CALL]).partition(OBAN)
    assert prompt.text.endswith(header.rstrip(" "))
    assert json.loads(prompt.grammar.json_schema)["required"] == ["port"]
    assert read(prompt, *OBAN) == ("", [TIDE_CALL], "")


@pytest.mark.parametrize("dialect", ["generic", "functionary-v3"])
def test_on_tgi_several_tools_become_one_schema_that_ties_names_to_arguments(dialect):
    tools = (Tool("grow", parameters=Branch.model_json_schema()), TIDE)
    prompt = model(dialect, engine="tgi").build(tools=tools, tool_choice="required")
    validator = jsonschema.Draft202012Validator(json.loads(prompt.grammar.json_schema))
    tree = {"label": "a", "branches": [{"label": "b"}]}
    assert validator.is_valid({"call": {"name": "grow", "arguments": tree}})
    assert not validator.is_valid({"call": {"name": "tide", "arguments": tree}})
    reply = json.dumps({"call": {"name": "grow", "arguments": tree}}, indent=None)
    assert read(prompt, *reply) == ("", [("grow", json.dumps(tree))], "")


def test_on_tgi_auto_has_no_grammar_and_so_takes_no_format():
    llm = model("generic", engine="tgi")
    assert llm.build(tools=(TIDE,)).grammar is None
    with pytest.raises(InvalidRequest, match="cannot be combined"):
        llm.build(tools=(TIDE,), output=PORT)
