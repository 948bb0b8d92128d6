import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beamsplit.conversation import OutputFormat, ToolCall
from beamsplit.prompts.parsing.events import CallArguments, CallStart, Content
from beamsplit.prompts.tools.dialects import DIALECTS as DESCRIPTIONS
from beamsplit.prompts.tools.dialects import split_pieces
from tests.unit.prompts.models import DIALECTS, PING, SEP, THINKER, TIDE, model, read

OBAN = '{"port": "Oban"}'
TIDE_CALL, PING_CALL, CODE_CALL = ("tide", OBAN), ("ping", "{}"), ("python", "print(6*7)")
TIDE_JSON = '{"name": "tide", "arguments": {"port": "Oban"}}'
PING_JSON = '{"name": "ping", "arguments": {}}'
TAGGED_TIDE, TAGGED_PING = (f"<tool_call>\n{c}\n</tool_call>" for c in (TIDE_JSON, PING_JSON))

EXAMPLES = {
    "functionary-v2": [
        (
            "all\n<|content|>Checking.\n<|from|>assistant\n<|recipient|>ping\n<|content|>{}",
            "Checking.",
            [PING_CALL],
        ),
        (
            " all\n<|content|> Checking.\n<|from|> assistant\n<|recipient|> ping\n<|content|> {}",
            "Checking.",
            [PING_CALL],
        ),
        ("python\n<|content|> print(6*7)", "", [CODE_CALL]),
    ],
    "functionary-v2.5": [
        ("It is sunny.", "It is sunny.", []),
        (f"{SEP}tide\n{OBAN}", "", [TIDE_CALL]),
        (f"{SEP}tide\n{OBAN}{SEP}ping\n{{}}", "", [TIDE_CALL, PING_CALL]),
        (f"Checking.{SEP}ping\n{{}}", "Checking.", [PING_CALL]),
        (f"{SEP}python\nprint(6*7)", "", [CODE_CALL]),
        (f"{SEP}python\nprint(6*7)\n{SEP}ping\n{{}}", "", [CODE_CALL, PING_CALL]),
        ("", "", []),
    ],
    "functionary-v3": [
        ("all\nIt is sunny.", "It is sunny.", []),
        (f"tide\n{OBAN}", "", [TIDE_CALL]),
        (f"tide\n{OBAN}>>>ping\n{{}}", "", [TIDE_CALL, PING_CALL]),
        ("all\nChecking.>>>ping\n{}", "Checking.", [PING_CALL]),
        ("python\nprint(6*7)", "", [CODE_CALL]),
        ("all\nTry:\n>>> 1 + 1\n2", "Try:\n>>> 1 + 1\n2", []),
        ("all\n>>> ping\n>>>pong\n>>>", ">>> ping\n>>>pong\n>>>", []),
        ('tide\n{"port": ">>>ping\\n"}', "", [("tide", '{"port": ">>>ping\\n"}')]),
        ("all\nOne. >>>ping\n{}>>>all\nTwo.", "One. Two.", [PING_CALL]),
        ("No recipient.", "No recipient.", []),
    ],
    "functionary-v3.1": [
        ("It is sunny.", "It is sunny.", []),
        (f"<function=tide>{OBAN}</function>", "", [TIDE_CALL]),
        (
            f"Checking.<function=tide>{OBAN}</function><function=ping>{{}}</function>",
            "Checking.",
            [TIDE_CALL, PING_CALL],
        ),
        ("<|python_tag|>print(6*7)", "", [CODE_CALL]),
        ("<|python_tag|> x\n", "", [("python", " x\n")]),
        (" One. <function=ping>{}</function>Two.", " One. Two.", [PING_CALL]),
        ("\n<function=ping>{}</function>\n", "", [PING_CALL]),
    ],
    "hermes": [
        ("It is sunny.", "It is sunny.", []),
        (TAGGED_TIDE, "", [TIDE_CALL]),
        (f"Checking.\n{TAGGED_PING}\n{TAGGED_TIDE}", "Checking.", [PING_CALL, TIDE_CALL]),
        ('<tool_call>{"name":"ping"}</tool_call>', "", [PING_CALL]),
        ('<tool_call>{"name": "ping", "arguments": null}</tool_call>', "", [("ping", "null")]),
        (TAGGED_PING.replace("ping", "pong"), TAGGED_PING.replace("ping", "pong"), []),
        ("a < b, and <tool\n", "a < b, and <tool\n", []),
    ],
    "llama3": [
        (f'{{"name": "tide", "parameters": {OBAN}}}', "", [TIDE_CALL]),
        (
            '<|python_tag|>{"name": "ping", "parameters": {}}; '
            f'{{"name": "tide", "parameters": {OBAN}}}',
            "",
            [PING_CALL, TIDE_CALL],
        ),
        (OBAN, OBAN, []),
        ('{"name": "Oban"}', '{"name": "Oban"}', []),
        (f"Write {PING_JSON}", f"Write {PING_JSON}", []),
        (f"\n{PING_JSON}", "", [PING_CALL]),
    ],
    "mistral": [
        (f"[TOOL_CALLS][{TIDE_JSON}, {PING_JSON}]", "", [TIDE_CALL, PING_CALL]),
        ("Checking.[TOOL_CALLS]ping[ARGS]{}", "Checking.", [PING_CALL]),
        ('[TOOL_CALLS] [{"name": "ping", "arguments": {}, "id": "abc123XYZ"}]', "", [PING_CALL]),
        (
            f"[TOOL_CALLS]ping[CALL_ID]abc123XYZ[ARGS]{{}}[TOOL_CALLS]tide[ARGS]{OBAN}",
            "",
            [PING_CALL, TIDE_CALL],
        ),
    ],
    "generic": [
        (f"<tool_call>[{TIDE_JSON}]</tool_call>", "", [TIDE_CALL]),
        (f"<tool_call>[\n{PING_JSON},\n{TIDE_JSON}\n]</tool_call>", "", [PING_CALL, TIDE_CALL]),
        ("<tool_call>[]</tool_call>", "", []),
        ("No tool fits.", "No tool fits.", []),
        (f"<tool_call>{TIDE_JSON}</tool_call>", "", [TIDE_CALL]),
    ],
}


@cache
def with_tools(dialect, tool_choice="auto"):
    code = dialect.startswith("functionary")
    return model(dialect).build(tools=(TIDE, PING), code_interpreter=code, tool_choice=tool_choice)


def written(dialect, calls, form=None):
    description = DESCRIPTIONS[dialect]
    text = (form or description.form).write(ToolCall(None, *call) for call in calls)
    return text.removeprefix(description.opened)


@pytest.mark.parametrize(
    ("dialect", "raw", "content", "calls"),
    [(dialect, *example) for dialect, examples in EXAMPLES.items() for example in examples],
)
def test_a_reply_parses_alike_wherever_it_is_cut(dialect, raw, content, calls):
    prompt = with_tools(dialect)
    assert read(prompt, *raw) == (content, calls, "")
    for cut in range(len(raw) + 1):
        assert read(prompt, raw[:cut], raw[cut:]) == (content, calls, "")


def outputs(dialect):
    forms = DESCRIPTIONS[dialect].forms
    literals = [text for f in forms for text in (f.open, f.before, f.middle, f.join, f.close)]
    words = [
        *literals,
        *(piece for literal in literals for piece in split_pieces(literal)),
        *(f.open + f.before + f.spell("tide") + f.middle for f in forms),
        *(raw for raw, _, _ in EXAMPLES[dialect]),
        *("<think>", "</think>", "all", "python", "ping", OBAN, *'{}"\\ \nü<>'),
    ]
    return st.lists(st.sampled_from(words), max_size=12).map("".join)


@pytest.mark.parametrize("dialect", DIALECTS)
@given(data=st.data())
def test_any_chunking_of_any_output_parses_alike(dialect, data):
    prompt = with_tools(dialect, data.draw(st.sampled_from(["auto", "required"])))
    raw = data.draw(outputs(dialect))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(raw)), max_size=6)))
    chunks = [raw[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert read(prompt, *chunks) == read(prompt, raw) == read(prompt, *raw)


TRAPS = ["ü", "</tool_call>", "</function>", ">>>ping\n", SEP, "[TOOL_CALLS]", *'{}"\\']
TEXTS = st.lists(st.sampled_from(TRAPS) | st.text(max_size=3), max_size=4).map("".join)
VALUES = st.recursive(
    TEXTS | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)
ARGUMENTS = st.dictionaries(TEXTS, VALUES, max_size=2).map(
    lambda value: json.dumps(value, ensure_ascii=False)
)
CALLS = st.lists(st.tuples(st.sampled_from(["tide", "ping"]), ARGUMENTS), min_size=1, max_size=3)


@pytest.mark.parametrize("dialect", DIALECTS)
@settings(max_examples=30)
@given(calls=CALLS)
def test_rendered_calls_parse_back_to_themselves(dialect, calls):
    for form in DESCRIPTIONS[dialect].forms:
        assert read(with_tools(dialect), *written(dialect, calls, form)) == ("", calls, "")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_forced_calls_that_run_out_of_tokens_show_no_markup(dialect):
    whole = [TIDE_CALL, PING_CALL]
    raw = written(dialect, whole)
    for cut in range(len(raw)):
        content, calls, _ = read(with_tools(dialect, "required"), raw[:cut])
        assert content == ""
        for (name, arguments), (whole_name, whole_arguments) in zip(calls, whole, strict=False):
            assert name == whole_name
            assert whole_arguments.startswith(arguments)


def test_a_call_cut_short_after_text_shows_no_markup():
    assert read(with_tools("hermes"), 'Checking.<tool_call>\n{"na') == ("Checking.", [], "")


def test_the_name_comes_whole_and_arguments_stream_as_they_are_written():
    parser = with_tools("hermes").parser()
    assert parser.feed('<tool_call>\n{"name": "ti') == []
    assert parser.feed('de", "arguments": {"po') == [CallStart(0, "tide"), CallArguments(0, '{"po')]
    assert parser.feed('rt": "O') == [CallArguments(0, 'rt": "O')]
    assert parser.feed('ban"}}\n</tool_call>') == [CallArguments(0, 'ban"}')]
    assert parser.finish() == []


@pytest.mark.parametrize("dialect", DIALECTS)
def test_without_tools_text_passes_through_at_once(dialect):
    parser = model(dialect).build().parser()
    for chunk in [" Hi ", "<tool_", TAGGED_PING, "<think>", ">>>", "\n"]:
        assert parser.feed(chunk) == [Content(chunk)]
    assert parser.finish() == []


@pytest.mark.parametrize("raw", ["", " ", "\n\n", "<", "<thin", " <thing>", " " * 20 + "<think>"])
def test_text_that_only_began_like_reasoning_is_kept(raw):
    assert read(model("generic").build(), *raw) == (raw, [], "")


def test_calls_inside_reasoning_are_not_calls():
    raw = f"<think>\nMaybe {TAGGED_PING}\n</think>\n\n{TAGGED_TIDE}"
    assert read(with_tools("hermes"), *raw) == ("", [TIDE_CALL], f"Maybe {TAGGED_PING}")


def test_reasoning_that_the_template_opened_is_reasoning():
    prompt = model("hermes", chat_template=THINKER).build(template_kwargs={"enable_thinking": True})
    assert read(prompt, *"Hm.\n</think>\n\nYes.\n") == ("Yes.\n", [], "Hm.")
    assert read(prompt, "Hm. </thi", is_cut=True) == ("", [], "Hm. </thi")


def test_a_formatted_answer_is_never_searched_for_markup():
    output = OutputFormat(schema={"type": "object"})
    raw = '{"a": "<function=ping>{}</function>"}'
    assert read(model("functionary-v3.1").build(tools=(PING,), output=output), *raw)[0] == raw
    raw = "<think>a</think>"
    assert read(model("generic").build(output=OutputFormat(regex=raw)), raw) == (raw, [], "")
