"""Schemas as clients write them, through the HTTP application, on real chat templates."""

import json
import random
from datetime import date
from functools import cache
from itertools import permutations
from typing import Annotated, Literal

import jsonschema
import llguidance.hf
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field, SecretStr

from beamsplit.prompts.grammar.schemas import make_enforceable
from tests.inprocess import serving
from tests.scripted import scripted_model
from tests.support.templates import real_templates, save_byte_model

MODELS = ["qwen2_5", "qwen3_coder"]
ASK = [{"role": "user", "content": "Go"}]
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
EMAIL = TEXT | {"pattern": r"^(?!\.)[a-z.]+$", "maxLength": 8}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folders = {m: save_byte_model(tmp_path_factory.mktemp(m), real_templates()[m]) for m in MODELS}
    with serving({"models": [scripted_model(m, source=f) for m, f in folders.items()]}) as endpoint:
        yield endpoint


@cache
def vocabulary(checkpoint):
    return llguidance.hf.from_tokenizer(checkpoint.tokenizer)


class Enforced:
    """The grammar that the engine is given for a schema, sent as a tool or as a format."""

    def __init__(self, server, way, schema, strict=False):
        route, use, self.model = way.split()
        self.is_tool = use == "tool"
        spec = {"name": "put", "strict": strict, "parameters" if self.is_tool else "schema": schema}
        if route == "chat":
            path, body = "/v1/chat/completions", {"messages": ASK, "max_tokens": 1}
            tool = {"type": "function", "function": spec}
            output = {"response_format": {"type": "json_schema", "json_schema": spec}}
        else:
            path, body = "/v1/responses", {"input": ASK, "max_output_tokens": 1}
            tool = {"type": "function", **spec}
            output = {"text": {"format": {"type": "json_schema", **spec}}}
        body |= {"tools": [tool], "tool_choice": "required"} if self.is_tool else output
        self.answer = server.send(path, {"model": self.model, **body})
        if self.answer.status == 200:
            self.checkpoint = server.backend.checkpoint(self.model)
            grammar = server.backend.generations.pop().grammar.llguidance
            self.matcher = LLMatcher(vocabulary(self.checkpoint), grammar, log_level=0)

    def allows(self, value):
        assert self.answer.status == 200, self.answer.text
        as_json = json.dumps(value, ensure_ascii=False)
        return self.allows_text(self._as_call(value) if self.is_tool else as_json)

    def allows_text(self, reply):
        matcher = self.matcher.deep_copy()
        ids = self.checkpoint.tokenizer.encode(reply, add_special_tokens=False)
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    def sample(self, rng):
        """What a model writes that picks any allowed byte, but likes to finish."""
        tokenizer, matcher, ids = self.checkpoint.tokenizer, self.matcher.deep_copy(), []
        endings = tokenizer.encode('"]},', add_special_tokens=False)
        while not matcher.is_stopped() and len(ids) < 3000:
            mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
            liked = [i for i in endings if mask[i]] if rng.random() < 0.4 else []
            ids.append(rng.choice(liked or np.flatnonzero(mask).tolist()))
            assert matcher.consume_token(ids[-1]), matcher.get_error()
        return tokenizer.decode(ids, skip_special_tokens=True) if matcher.is_stopped() else None

    def _as_call(self, arguments):
        """As the model's own template writes it."""
        call = {"type": "function", "function": {"name": "put", "arguments": arguments}}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        whole = self.checkpoint.tokenizer.apply_chat_template([*ASK, turn], tokenize=False)
        return whole.rpartition("assistant\n")[2].removesuffix("<|im_end|>\n")


@pytest.fixture(
    params=[
        *(f"chat tool {model}" for model in MODELS),
        *("responses tool qwen2_5", "chat format qwen2_5", "responses format qwen2_5"),
    ]
)
def enforced(request, server):
    return lambda schema, **options: Enforced(server, request.param, schema, **options)


def having(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


@pytest.mark.parametrize(
    ("faulty", "fits", "misfits"),
    [
        (EMAIL, ".a", "a" * 9),
        (TEXT | {"pattern": r"(a)\1", "minLength": 2}, "xy", "x"),
        (INTEGER | {"minimum": "3", "maximum": 5}, 1, 6),
        (INTEGER | {"required": True}, 1, "a"),
        (INTEGER | {"enum": []}, 1, "a"),
        (INTEGER | {"$ref": "#/$defs/Missing"}, 1, "a"),
        ({"type": "whole number", "enum": [1]}, 1, 2),
        ({"type": "array", "items": EMAIL, "maxItems": 1}, ["A"], ["a", "a"]),
        ({"type": "array", "items": INTEGER, "maxItems": 10**9}, [1], ["a"]),
        ({"type": "array", "items": "integer", "minItems": 1}, [1], []),
        (having(a=INTEGER) | {"patternProperties": {"^(?!a)": TEXT}}, {"b": "c"}, {"a": "c"}),
        ({"type": ["INT", "None"]}, None, "a"),
    ],
    ids=str,
)
def test_only_the_keyword_that_cannot_be_enforced_is_relaxed(enforced, faulty, fits, misfits):
    grammar = enforced(having(["status", "v"], status={"const": "zq"}, v=faulty))
    assert grammar.allows({"status": "zq", "v": fits})
    assert not grammar.allows({"status": "zq", "v": misfits})
    assert not grammar.allows({"status": "ok", "v": fits})
    assert not grammar.allows({"v": fits})


def test_many_faulty_keywords_cost_no_sound_one(enforced):
    faulty = {f"k{n}": TEXT | {"pattern": f"(?={n})"} for n in range(60)}
    grammar = enforced(having(["code"], **faulty, code=TEXT | {"pattern": "^[A-Z]+$"}))
    assert grammar.allows({"k59": "a", "code": "A"})
    assert not grammar.allows({"k59": "a", "code": "a"})


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "value",
    [
        INTEGER | {"nullable": True},
        INTEGER | {"x-nullable": True},
        INTEGER | {"enum": [1], "nullable": True},
        {"$ref": "#/properties/other", "nullable": True},
        {"allOf": [INTEGER], "nullable": True},
    ],
    ids=str,
)
def test_nullable_allows_null(enforced, value, strict):
    grammar = enforced(having(["v"], v=value, other=INTEGER | {"nullable": False}), strict=strict)
    assert grammar.allows({"v": None})
    assert grammar.allows({"v": 1})
    assert not grammar.allows({"v": "a"})
    assert not grammar.allows({"v": 1, "other": None})


def test_a_tools_arguments_are_never_null(server):
    schema = having(v=INTEGER) | {"nullable": True}
    assert not Enforced(server, "chat tool qwen2_5", schema).allows(None)


@pytest.mark.parametrize(
    ("value", "fits", "misfits"),
    [
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
        ({"type": "array", "uniqueItems": True, "maxItems": 1}, [1], [1, 2]),
        ({"type": "array", "minContains": 2, "maxItems": 2**31 - 1}, [], 1),
        ({"type": "object", "propertyNames": TEXT, "additionalProperties": INTEGER}, {"a": 1}, 1),
        ({"type": "object", "dependentRequired": {}, "unevaluatedProperties": True}, {"a": 1}, 1),
        (having(a=INTEGER) | {"unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
        (INTEGER | {"uniqueItems": True, "then": {"const": 1}, "enum": None}, 2, "a"),
        (INTEGER | {"$id": "#/properties/v", "$schema": "our-own"}, 2, "a"),
        ({"type": "number", "maximum": 1.7976931348623157e308}, 2.5, "a"),
        (TEXT | {"format": "password", "maxLength": 2.0}, "ab", "abc"),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, -(10**18), 2**63),
        ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, 2.5, "a"),
        (TEXT | {"format": "starts_with", "pattern": "^a.*"}, "ab", "ba"),
        ({"anyOf": [{"not": {}}, INTEGER]}, 1, "a"),
    ],
    ids=str,
)
def test_strict_accepts_a_keyword_that_constrains_nothing(enforced, value, fits, misfits):
    grammar = enforced(having(["v"], v=value), strict=True)
    assert grammar.allows({"v": fits})
    assert not grammar.allows({"v": misfits})


@pytest.mark.parametrize(
    ("value", "keyword"),
    [
        ({"type": "object", "propertyNames": {"maxLength": 2}}, "propertyNames"),
        ({"if": INTEGER, "then": {"const": 1}}, "if"),
        ({"type": "array", "maxItems": 10**9}, "maxItems is 1000000000"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
    ],
)
def test_strict_still_refuses_a_constraint_that_it_cannot_enforce(enforced, value, keyword):
    answer = enforced(having(v=value), strict=True).answer
    assert answer.status == 400
    assert keyword in answer.error["message"]


PAGE = having(["query"], query=TEXT, offset=INTEGER, limit=INTEGER)


def test_keys_may_come_in_any_order_unless_the_schema_is_strict(enforced):
    grammar = enforced(PAGE)
    for pairs in permutations([("query", "a"), ("offset", 1), ("limit", 2)]):
        assert grammar.allows(dict(pairs))
    assert not grammar.allows({"limit": 2, "offset": 1})
    assert not grammar.allows({"limit": "a", "query": "a"})
    assert not grammar.allows({"query": "a", "other": 1})


def test_a_strict_format_keeps_the_order_of_its_keys(server):
    grammar = Enforced(server, "chat format qwen2_5", PAGE, strict=True)
    assert grammar.allows({"query": "a", "limit": 2})
    assert not grammar.allows({"limit": 2, "query": "a"})


@pytest.mark.parametrize(
    ("value", "wrapped"),
    [
        (PAGE, lambda page: page),
        (PAGE | {"nullable": True}, lambda page: page),
        ({"type": "array", "items": {"$ref": "#/$defs/Page"}}, lambda page: [page, page]),
        ({"type": "object", "additionalProperties": PAGE}, lambda page: {"é (1): a": page}),
        ({"anyOf": [TEXT, having(["id"], id=INTEGER), PAGE]}, lambda page: page),
        ({"anyOf": [PAGE, {"$ref": "#"}]}, lambda page: {"v": {"v": page}}),
        ({"allOf": [having(offset=INTEGER), PAGE]}, lambda page: page),
    ],
    ids=["object", "nullable", "list", "map", "union", "recursive", "allOf"],
)
def test_keys_may_come_in_any_order_at_any_depth(enforced, value, wrapped):
    grammar = enforced(having(["v"], v=value) | {"$defs": {"Page": PAGE}})
    assert grammar.allows({"v": wrapped({"limit": 2, "offset": 1, "query": "a"})})
    assert not grammar.allows({"v": wrapped({"limit": 2, "offset": 1})})


@pytest.mark.parametrize("others", [False, True])
def test_a_listed_key_cannot_come_twice(server, others):
    grammar = Enforced(server, "chat format qwen2_5", PAGE | {"additionalProperties": others})
    assert grammar.allows({"other": 1, "query": "a"}) == others
    assert not grammar.allows_text('{"query": "a", "limit": 1, "limit": 2}')
    assert not grammar.allows_text('{"query": "a", "li\\u006dit": "b"}')


def test_a_wide_union_of_objects_does_not_overflow_the_parser(server):
    choices = [having([f"k{n}_0"], **{f"k{n}_{m}": INTEGER for m in range(40)}) for n in range(40)]
    grammar = Enforced(server, "chat format qwen2_5", having(v={"anyOf": choices}))
    assert grammar.allows({"v": {"k39_0": 1, "k39_39": 2}})


def test_a_reference_may_be_an_anchor_or_point_into_a_list(enforced):
    schema = having(
        a={"anyOf": [INTEGER | {"$anchor": "count"}, {"type": "boolean"}]},
        b={"$ref": "#count"},
        c={"$ref": "#/properties/a/anyOf/1"},
    )
    grammar = enforced(schema, strict=True)
    assert grammar.allows({"b": 1, "c": True})
    assert not grammar.allows({"b": True})
    assert not grammar.allows({"c": 1})


class Ferry(BaseModel):
    kind: Literal["ferry"]
    cars: int = Field(ge=0, le=90)


class Yacht(BaseModel):
    kind: Literal["yacht"]
    tender: "Yacht | None" = None


class Berth(BaseModel):
    boat: Annotated[Ferry | Yacht, Field(discriminator="kind")]
    day: date
    code: SecretStr
    fees: dict[str, int] = {}
    place: tuple[int, bool]


@pytest.mark.parametrize("strict", [False, True])
def test_whatever_the_grammar_allows_fits_a_pydantic_model(server, strict):
    schema, rng = Berth.model_json_schema(), random.Random(0)
    grammar = Enforced(server, "chat format qwen2_5", schema, strict)
    assert grammar.answer.status == 200, grammar.answer.text
    for _ in range(20):
        jsonschema.validate(json.loads(grammar.sample(rng)), schema)


def random_schema(rng, depth=0):
    """Real keywords with values of any type."""
    keywords = (
        "type properties required items prefixItems additionalProperties patternProperties enum "
        "const anyOf oneOf allOf not $ref $defs $id $anchor nullable pattern format minimum "
        "maxItems minLength discriminator uniqueItems propertyNames dependencies if then"
    )

    def value():
        plain = [None, True, -1, 2.5, "object", "string", "#", "#/$defs/a", "(", [], ["a"], [[]]]
        if depth > 2 or rng.random() < 0.5:
            return rng.choice(plain)
        inner = random_schema(rng, depth + 1)
        return rng.choice([inner, [inner], {"a": inner}])

    return {key: value() for key in rng.sample(keywords.split(), rng.randint(0, 4))}


def test_any_schema_that_is_not_strict_gets_a_grammar_that_works(enforced):
    rng = random.Random(0)
    for _ in range(60):
        schema = having(["n"], n=INTEGER, v=random_schema(rng))
        grammar = enforced(schema)
        if "never fetched" not in grammar.answer.text:
            assert grammar.allows({"n": 1}), schema
            assert not grammar.allows({"n": "a"}), schema


def test_openais_own_schema_for_a_chat_request_is_enforced(public_data):
    spec = json.loads((public_data / "specs" / "openai-openapi.json").read_text())
    root = {"$ref": "#/components/schemas/CreateChatCompletionRequest"}
    schema = make_enforceable(json.dumps(root | {"components": spec["components"]}), False)

    def allows(**request):
        matcher = LLMatcher(LLTokenizer("byte"), f"start: %json {schema}", log_level=0)
        return matcher.consume_tokens(list(json.dumps(request).encode())) and matcher.is_accepting()

    messages = [{"content": "Hi", "role": "user"}]
    assert allows(messages=messages, model="m", max_tokens=None)
    assert not allows(messages=messages)
    assert not allows(messages=[], model="m")
