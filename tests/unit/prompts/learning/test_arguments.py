"""Arguments in tags, Python calls and Gemma's notation keep to their schemas, and their types."""

import json

import pytest

from beamsplit.conversation import Tool, ToolCall
from beamsplit.errors import InvalidRequest
from beamsplit.prompts.parsing.events import CallArguments, CallStart
from tests.unit.prompts.learning.stand_ins import PLAN, generated, parsed, real, round_trip

every_notation = pytest.mark.parametrize(
    "name", ["qwen3_coder_v2", "glm5", "deepseekv4_1_flash", "gemma4", "lfm2_v2", "olmo3_instruct"]
)
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}


def forced(llm, parameters, strict=True):
    return llm.build(tools=(Tool("put", "", parameters, strict),), tool_choice="required")


def written(llm, arguments):
    return llm.prompter.learnt.dialect.form.write([ToolCall(None, "put", json.dumps(arguments))])


def comes_back(llm, prompt, arguments):
    """Whether the grammar allows these arguments and the parser returns them."""
    reasoning = "</think>" * (prompt.expected.thinking == "open")
    ids, text = generated(llm, prompt, reasoning + written(llm, arguments))
    return llm.allows(prompt, ids) and json.dumps(parsed(prompt, *text)[1]) == json.dumps(
        [["put", arguments]]
    )


@every_notation
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TEXT, ["", "3", "null", "\n  if a:\n\tb\n\n", 'it\'s "so" \\n', "</x>"], [3]),
        (INTEGER | {"minimum": 2}, [2, 40], [1, "a", 2.5]),
        ({"type": ["string", "null"]}, ["a", None, "nullable", ""], [3]),
        ({"type": ["string", "integer"]}, ["3 m", 3, "3.5"], [None]),
        ({"anyOf": [TEXT, INTEGER | {"maximum": 5}]}, ["a", 5], [6]),
        ({"anyOf": [TEXT, {"type": "array", "items": INTEGER}]}, ["a", [1]], [["a"]]),
        ({"enum": ["a", "a b", "", 1, True, [2]]}, ["a", "a b", "", 1, True, [2]], ["b", 2, [3]]),
        (TEXT | {"pattern": "^a|b$"}, ["ax", "xb"], ["xa", "bx"]),
        (TEXT | {"minLength": 2, "maxLength": 3}, ["ab", "äöü"], ["a", "abcd"]),
        (TEXT | {"format": "date"}, ["2030-01-31", "2028-02-29"], ["2030-02-30", "soon"]),
        ({"type": "array", "items": TEXT, "minItems": 1, "maxItems": 2}, [["a"]], [[], ["a"] * 3]),
        ({"type": "array", "prefixItems": [TEXT, INTEGER], "items": False}, [["a", 1]], [[1]]),
        ({"type": "object", "additionalProperties": INTEGER}, [{}, {"a": 1}], [{"a": "b"}]),
        ({"allOf": [INTEGER | {"minimum": 2}, {"maximum": 3}]}, [2, 3], [1, 4]),
        ({}, ["a", 1.5, None, False, [{"a": ["b"]}]], []),
    ],
)
def test_a_value_keeps_to_its_schema_and_comes_back_with_its_type(name, schema, good, bad):
    llm = real(name)
    prompt = forced(llm, {"type": "object", "properties": {"v": schema}, "required": ["v"]})
    assert [value for value in good if not comes_back(llm, prompt, {"v": value})] == []
    assert [value for value in bad if comes_back(llm, prompt, {"v": value})] == []


@every_notation
@pytest.mark.parametrize("required", [[], ["k1"]])
@pytest.mark.parametrize("width", [3, 70])
def test_required_keys_are_enforced_however_many_there_are(name, required, width):
    llm = real(name)
    properties = {f"k{n}": INTEGER for n in range(width)}
    prompt = forced(llm, {"type": "object", "properties": properties, "required": required})
    assert comes_back(llm, prompt, {"k1": 1, "k2": 2})
    assert comes_back(llm, prompt, {"k2": 2}) == comes_back(llm, prompt, {}) == (not required)
    assert comes_back(llm, prompt, {"k2": 2, "k1": 1}) == (width == 3)
    assert not comes_back(llm, prompt, {"k1": 1, "other": 2})


@every_notation
def test_a_key_may_hold_the_text_that_ends_a_key(name):
    llm, arguments = real(name), {"xml:lang": "a", "a=b": "b", "x>y": "c", "-n": "d"}
    prompt = forced(llm, {"type": "object", "properties": dict.fromkeys(arguments, TEXT)})
    assert comes_back(llm, prompt, arguments)


def test_strict_refuses_a_keyword_that_pairs_cannot_enforce():
    llm, schema = real("qwen3_coder"), {"type": "object", "patternProperties": {"^a": INTEGER}}
    with pytest.raises(InvalidRequest, match=r"'put' cannot be enforced \(patternProperties"):
        forced(llm, schema)
    assert comes_back(llm, forced(llm, schema, strict=False), {"a": 1})


def test_a_value_that_holds_its_own_closing_tag_is_refused_or_relaxed():
    llm = real("qwen3_coder")
    schema = {"type": "object", "properties": {"v": {"const": "</parameter>"}}, "required": ["v"]}
    with pytest.raises(InvalidRequest, match="holds '</parameter>'"):
        forced(llm, schema)
    assert comes_back(llm, forced(llm, schema, strict=False), {"v": "a"})


def test_pairs_stream_as_json_while_they_are_written():
    parser = real("qwen3_coder").build(tools=(PLAN,)).parser()

    def arguments(text):
        return "".join(event.text for event in parser.feed(text) if type(event) is CallArguments)

    assert CallStart(0, "plan") in parser.feed("<tool_call>\n<function=plan>")
    assert arguments("\n<parameter=port>\nOb").endswith('"port": "Ob')
    assert arguments('an "pier"\n') == 'an \\"pier\\"'
    assert arguments('</parameter>\n<parameter=crew>\n["A') == '", "crew": ["A'
    assert parser.mid_call
    assert arguments('nn"]\n</parameter>\n</function>') == 'nn"]}'
    assert not parser.mid_call


def test_python_escapes_are_undone():
    llm = real("lfm2_2_5_v3")
    reply = r"""<|tool_call_start|>[plan(port='it\'s "so"\n\\')]<|tool_call_end|>"""
    calls = round_trip(llm, llm.build(tools=(PLAN,)), f"Hmm.</think>{reply}")[1]
    assert calls == [("plan", {"port": 'it\'s "so"\n\\'})]
