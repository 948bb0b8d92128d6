"""A custom tool's grammar holds in every notation. The oracle is llguidance on the bare grammar."""

import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from beamsplit.conversation import Tool, ToolCall
from beamsplit.errors import InvalidRequest
from beamsplit.prompts.grammar.custom.definitions import COMMON
from beamsplit.prompts.grammar.custom.escaping import escape_for_json
from beamsplit.prompts.grammar.schemas import BYTES
from tests.unit.prompts.learning.stand_ins import generated, parsed, random_reply, real
from tests.unit.prompts.models import model

PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?  // one or more edits
?edit: "file " /(.+)/ LF line* -> file
    | "drop"i " " "a".."c"~1..2 LF
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
SUMS = r"""
start: sum
sum: sum "+" term | term
term: INT | TEXT | "(" sum ")"
%import common.INT
%import common.ESCAPED_STRING -> TEXT
%import common (WS)
%ignore WS
"""
OUTLINE = r"""
start: block
block: "{" NOTE "\n" block* "}\n"
NOTE: /#.*/
"""
CASES = {
    "edits": (
        EDITS,
        ['BEGIN\nfile a "é"\\b\n+\tx = "\\n"\n-\nEND\n', "BEGIN\nDrOp ab\nEND"],
        ["BEGIN\nEND", "BEGIN\nfile \nEND", "BEGIN\ndrop abc\nEND", "BEGIN\\nfile a\\nEND"],
    ),
    "sums": (SUMS, ["1", '(1 +\n\t"a\\"b") + ( "")'], ["1 +", "(1", "1 2", '"a"b"']),
    "outline": (OUTLINE, ['{# "a"\t\n{#\\\n}\n}\n'], ["{#\n", "{a\n}\n"]),
}
NOTATIONS = ["qwen2_5", "qwen3_coder_v2", "glm5", "gemma4", "lfm2_v2"]


def forced(llm, grammar):
    tool = Tool("put", "", PARAMETERS, True, "tools[0]", grammar=grammar)
    return llm.build(tools=(tool,), tool_choice="required", parallel_calls=False)


def comes_back(llm, prompt, text):
    call = ToolCall(None, "put", json.dumps({"input": text}, ensure_ascii=False))
    reasoning = "</think>" * (prompt.expected.thinking == "open")
    ids, said = generated(llm, prompt, reasoning + llm.prompter.learnt.dialect.form.write([call]))
    return llm.allows(prompt, ids) and parsed(prompt, said)[1] == [("put", {"input": text})]


def matches(grammar, text):
    grammar = grammar.replace("~1..2", "{1,2}")  # llguidance 1.7 reads only the second.
    matcher, data = LLMatcher(BYTES, grammar, log_level=0), list(text.encode())
    assert not matcher.is_error(), matcher.get_error()
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(("grammar", "good", "bad"), CASES.values(), ids=CASES)
def test_only_the_grammars_texts_can_be_written(name, grammar, good, bad):
    assert [matches(grammar, text) for text in good + bad] == [t in good for t in good + bad]
    llm = real(name)
    prompt = forced(llm, grammar)
    assert [text for text in good + bad if comes_back(llm, prompt, text)] == good


@pytest.mark.parametrize("name", NOTATIONS[:2])
@pytest.mark.parametrize("grammar", [EDITS, OUTLINE], ids=["edits", "outline"])
def test_whatever_the_masks_allow_fits_the_grammar(name, grammar):
    llm, rng = real(name), random.Random(0)
    prompt = forced(llm, grammar)
    traps = ["\\n", "\n", '\\"', "\\\\", "END", "</parameter>"]
    replies = list(filter(None, (random_reply(llm, prompt, rng, traps) for _ in range(4))))
    assert replies
    for ids in replies:
        ((_, arguments),) = parsed(prompt, generated(llm, prompt, ids)[1])[1]
        assert matches(grammar, arguments["input"]), arguments


CHARACTERS = ["a", ".", '"', r"\\", r"\n", r"\s", r"\S", r"\W", "[^a]", '["-a]', r"[\t\]]", r"\x22"]
PATTERNS = st.recursive(
    st.sampled_from(CHARACTERS),
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("({}|{})".format, inner, inner),
        st.builds(
            "(?{}:{}){}".format,
            st.sampled_from(["", "s", "i", "-s"]),
            inner,
            st.sampled_from(["", "*", "?", "{1,2}"]),
        ),
    ),
    max_leaves=4,
)


@settings(max_examples=40)
@given(PATTERNS, st.data())
def test_a_rewritten_pattern_matches_the_json_of_the_same_texts(pattern, data):
    texts = st.text('aA"\\\n\t\x01]é', max_size=3)
    for text in data.draw(st.lists(texts, min_size=8, max_size=8)):
        spelt = json.dumps(text, ensure_ascii=False)[1:-1]
        assert matches(f"start: /{escape_for_json(pattern)}/", spelt) == bool(
            re.fullmatch(pattern, text)
        )


@pytest.mark.parametrize("name", COMMON)
def test_common_terminals_are_llguidances_own(name):
    texts = [*"7fGz \t\r\n_", "-12", "1.", ".5", "+1e-3", "-1.5", "ab", "_a1", "\r\n\n", " \n"]
    texts += ['"a\\"b"', '"a"b"', "# a", "// a", "-- a", "/* a * b **/", "/* */ */"]
    own, ours = f"start: {name}\n%import common.{name}", f"start: /{COMMON[name]}/"
    fitting = [text for text in texts if matches(own, text)]
    assert fitting and [text for text in texts if matches(ours, text)] == fitting


DOUBLING = "\n".join(f"A{n}: A{n + 1} A{n + 1}" for n in range(40))


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ("", "no rule named start"),
        ("start: missing", "'missing' is not defined"),
        ("start: <|im_end|>", "'<|im_end|>' is not supported"),
        ('start: %json {"type": "string"}', "is not supported"),
        ('start.2: "a"', "is not supported"),
        ("start[lazy]: /a+/", "name: expression"),
        ("start: /(?<=a)b/", "look-around"),
        ("start: /a b/x", "the flag 'x'"),
        ("start: A\n%import python.NAME -> A", "only these of common"),
        ('start: A\nA: "a" A', "refers to itself"),
        (f'start: A0\n{DOUBLING}\nA40: "a"', "over 50,000 parts"),
        ("start: /[bc]/ /(a{1000}){1000}/", "spells out a text"),
        ('start: /[bc]/ run~1000\nrun: "a"{1000}', "spells out a text"),
        ("start: " + "(" * 5000 + '"a"' + ")" * 5000, "cannot be enforced"),
        ('start: "a"' + " " * 20_000, "the limit is 16,384"),
    ],
    ids=lambda value: value[:24],
)
def test_a_grammar_that_cannot_be_enforced_is_refused_with_the_reason(grammar, words):
    with pytest.raises(InvalidRequest, match=re.escape(words)) as refusal:
        forced(model("generic"), grammar)
    assert refusal.value.param == "tools[0].format.definition"


def test_tgi_refuses_a_grammar():
    with pytest.raises(InvalidRequest, match="on TGI, the grammar of the tool 'put'"):
        forced(model("generic", engine="tgi"), EDITS)
