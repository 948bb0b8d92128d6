"""Replies whose reasoning markers are missing, late or repeated, on real chat templates."""

import json
import random
import re

import pytest

from beamsplit.conversation import OutputFormat
from beamsplit.prompts.parsing.events import Content, Reasoning
from beamsplit.prompts.parsing.validation import fits
from tests.inprocess import serving
from tests.unit.prompts.learning.stand_ins import (
    PING,
    PLAN,
    QUESTION,
    TEMPLATES,
    generated,
    own_reply,
    parsed,
    real,
    round_trip,
    stand_in,
    with_calls,
)
from tests.unit.prompts.learning.test_reasoning import Engine
from tests.unit.prompts.models import read, user

REASONS = re.compile(r"</think>|\[THINK|<channel\|>|analysis<|to=self|content_thinking")
REASONERS = [name for name in with_calls() if REASONS.search(TEMPLATES[name])]
OBAN = ("plan", {"port": "Oban"})
CALL = '<tool_call>\n{"name": "plan", "arguments": {"port": "Oban"}}\n</tool_call>'
PING_CALL = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
UNFIT = CALL.replace('"Oban"', "3")
THINKING = {"enable_thinking": True, "reasoning_effort": "high"}
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
HARMONY_CALL = (
    '<|channel|>commentary to=functions.plan <|constrain|>json<|message|>{"port": "Oban"}'
)


def settled(prompt, reply):
    """What a reply parses to, which must be the same wherever it is cut."""
    whole = read(prompt, reply)
    assert read(prompt, *reply) == whole
    for cut in range(0, len(reply), 3):
        assert read(prompt, reply[:cut], reply[cut:]) == whole, cut
    return parsed(prompt, reply)


@pytest.mark.parametrize("plain_tags", [False, True], ids=["tags as tokens", "tags as text"])
@pytest.mark.parametrize("name", REASONERS)
def test_no_call_or_answer_is_lost_to_a_misplaced_marker(name, plain_tags):
    llm = real(name, plain_tags)
    dialect = llm.prompter.learnt.dialect
    prompt = llm.build(user("Tides?"), tools=(PLAN, PING), template_kwargs=THINKING)
    opener = "" if prompt.expected.thinking == "open" else dialect.thought.open
    close, header = dialect.thought.close, dialect.answer.open
    call = generated(llm, prompt, own_reply(TEMPLATES[name], calls=[OBAN]))[1]
    call = call[call.index(dialect.form.header("plan").strip()) :]
    thought = f"{opener}Hmm.\n"

    def both(reply):
        # Where each part is a message, the grammar leaves the model no way to misplace a header.
        return settled(prompt, reply) if header else round_trip(llm, prompt, reply)

    assert both(thought + call + close) == both(thought + call) == ("", [OBAN], "Hmm.")
    assert round_trip(llm, prompt, thought) == both(thought + close) == ("Hmm.", [], "Hmm.")
    assert both(thought + close + call) == ("", [OBAN], "Hmm.")
    for reply in [
        f"{opener}{dialect.thought.open}Hmm.{close}{header}Yes.",
        f"{thought}{close}{close}{header}Yes.",
        f"{thought}{close}{header}Yes.{close}",
    ]:
        content, calls, reasoning = both(reply)
        assert (content.strip(), calls, reasoning) == ("Yes.", [], "Hmm."), reply


@pytest.mark.parametrize("name", REASONERS)
def test_any_order_of_markers_parses_alike_and_leaves_none_in_the_content(name):
    llm, rng = real(name), random.Random(name)
    dialect = llm.prompter.learnt.dialect
    for tools in [(), (PLAN, PING)]:
        prompt = llm.build(tools=tools, template_kwargs=THINKING)
        markers = [dialect.thought.open, dialect.thought.close, dialect.answer.open]
        call = generated(llm, prompt, own_reply(TEMPLATES[name], calls=[OBAN]))[1]
        call = call[call.find(dialect.form.header("plan").strip()) :] if tools else "Three."
        for _ in range(15):
            reply = "".join(
                rng.choices([*markers, "One.", "Two\n", "\n", call], k=rng.randint(1, 7))
            )
            content, calls, _ = whole = read(prompt, reply)
            assert read(prompt, *reply) == whole, reply
            assert not any(m.strip() in content for m in markers if m), reply
            assert content.strip() or calls or not ("One." in reply or call in reply), reply


@pytest.mark.parametrize(
    ("reply", "content", "calls", "reasoning"),
    [
        (f"<think>A {CALL}\n{PING_CALL}</think>\n", "", [OBAN, ("ping", {})], "A"),
        (f"<think>A\n{CALL}\nB\n{PING_CALL}</think>", "", [OBAN, ("ping", {})], f"A\n{CALL}\nB"),
        (f"<think>A\n{CALL}\nThen wait.</think>", "", [OBAN], f"A\n{CALL}\nThen wait."),
        (f"<think>A\n{CALL}\n</think>\nChecking.", "Checking.", [OBAN], "A"),
        (f"<think>A\n{CALL}\n</think>\n{CALL}", "", [OBAN], f"A\n{CALL}"),
        (f"<think>A\n{PING_CALL}\n</think>B\n{CALL}", "B", [OBAN], f"A\n{PING_CALL}"),
        (f"<think>Maybe {CALL}</think>No.", "No.", [], f"Maybe {CALL}"),
        (f"<think>A\n{CALL}\nOr not.</think>No.", "No.", [], f"A\n{CALL}\nOr not."),
        (f"<think>Not {CALL} then.</think>", f"Not {CALL} then.", [], f"Not {CALL} then."),
        ("<think>No <tool_call> tags.</think>No.", "No.", [], "No <tool_call> tags."),
        (f"<think>A\n{UNFIT}</think>No.", "No.", [], f"A\n{UNFIT}"),
        (f"<think>{UNFIT}</think>", UNFIT, [], UNFIT),
        (f"A\n{CALL}\n</think>", "A", [OBAN], ""),
        (f"One.\n<think>A\n{CALL}", "One.", [OBAN], "A"),
    ],
)
def test_a_call_inside_reasoning_counts_if_the_model_meant_it(reply, content, calls, reasoning):
    prompt = real("qwen3").build(tools=(PLAN, PING))
    assert settled(prompt, reply) == (content, calls, reasoning)


@pytest.mark.parametrize("tools", [(), (PLAN,)], ids=["no tools", "tools"])
@pytest.mark.parametrize(
    ("reply", "content", "reasoning"),
    [
        ("\n</think>\n\nYes.", "Yes.", ""),
        ("Hmm.\n</think>\nYes.", "Hmm.\n\nYes.", ""),
        ("<think></think>\n<think>A</think>Yes.", "Yes.", "A"),
        ("<think>A</think>One.<think>B</think> Two.", "One. Two.", "A\nB"),
        ("<think>A</think>One.\n<think>Two.", "One.\nTwo.", "A\nTwo."),
        ("<think>A<think>B", "AB", "A<think>B"),
        ("<think>End with `</think>`.</think>Yes.", "Yes.", "End with `</think>`."),
        ("<think>A</think>Use `<think>` and `</think>`.", "Use `<think>` and `</think>`.", "A"),
        ("Put it in <think> and </think> tags.", "Put it in <think> and </think> tags.", ""),
        ("It writes <think>...</think> first.", "It writes <think>...</think> first.", ""),
        ('a.split("</think>")', 'a.split("</think>")', ""),
        ("```\n<think>\nA\n</think>\n```\n</think>", "```\n<think>\nA\n</think>\n```\n", ""),
        ("a < b </thin", "a < b </thin", ""),
    ],
)
def test_a_marker_is_content_only_where_the_text_mentions_it(reply, content, reasoning, tools):
    assert settled(real("qwen3").build(tools=tools), reply) == (content, [], reasoning)


@pytest.mark.parametrize(
    ("reply", "content", "calls"),
    [
        (f"{ANALYSIS}Hmm.{FINAL}Yes.", "Yes.", []),
        (f"{ANALYSIS}Hmm.{NEXT}Yes.", "Yes.", []),
        (f"{ANALYSIS}Hmm.{NEXT}{FINAL}Yes.<|end|>", "Yes.", []),
        (f"{ANALYSIS}Hmm.{NEXT}<|channel|>commentary<|message|>Yes.", "Yes.", []),
        (f"{ANALYSIS}Hmm.{NEXT}{FINAL}Checking.{NEXT}{HARMONY_CALL}", "Checking.", [OBAN]),
        (f"{ANALYSIS}Hmm.{HARMONY_CALL}", "", [OBAN]),
        (f"{ANALYSIS}Hmm.{NEXT}{HARMONY_CALL.replace('commentary', 'analysis')}", "", [OBAN]),
    ],
)
def test_gpt_oss_may_leave_out_or_mistake_a_header(reply, content, calls):
    assert settled(real("gptoss").build(tools=(PLAN,)), reply)[:2] == (content, calls)
    assert calls or settled(real("gptoss").build(), reply) == (content, [], "Hmm.")


def test_a_model_that_is_not_known_to_reason_may_start_with_a_closing_tag():
    assert settled(real("qwen3_instruct_2507").build(), "</think>\n\nYes.") == ("Yes.", [], "")


def test_a_format_or_a_forced_call_cannot_end_inside_reasoning():
    llm, output = real("qwen3_thinking_2507"), OutputFormat(schema={"type": "object"})
    formatted, forced = llm.build(output=output), llm.build(tools=(PLAN,), tool_choice="required")
    assert not llm.allows(formatted, "Hmm. {}")
    assert not llm.allows(forced, f"Hmm.\n{CALL}</think>")
    assert round_trip(llm, forced, f"Hmm.\n{CALL}</think>{CALL}")[1] == [OBAN]
    assert read(formatted, 'Hmm.</think>{"a": "b</think>"}')[0] == '{"a": "b</think>"}'


def test_only_one_call_counts_where_parallel_calls_are_off():
    prompt = real("qwen3").build(tools=(PLAN, PING), parallel_calls=False)
    assert settled(prompt, f"<think>{CALL}\n{PING_CALL}</think>")[1] == [OBAN]


def test_reasoning_and_answers_still_stream_as_they_are_written():
    parser = real("qwen3_thinking_2507").build(tools=(PLAN,)).parser()
    assert parser.feed("Hmm") == [Reasoning("Hmm")]
    assert parser.feed(f" {CALL}") == []
    assert parser.feed(" or") == [Reasoning(f" {CALL} o"), Reasoning("r")]
    assert parser.feed("</think>Yes") == [Content("Yes")]


def test_checking_a_call_gives_up_on_a_schema_that_takes_too_long():
    levels = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}
    assert not fits("{}", json.dumps({"$ref": "#/$defs/d0", "$defs": levels | {"d60": {}}}))
    assert not fits(json.dumps("a" * 200 + "b"), json.dumps({"pattern": "^(a|aa)+$"}))
    assert fits('"aa"', json.dumps({"pattern": "^(a|aa)+$"}))


OPENED = "qwen3_thinking_2507"
SCHEMA = {"name": "plan", "parameters": PLAN.parameters}
ROUTES = {
    "/v1/chat/completions": {
        "messages": [QUESTION],
        "tools": [{"type": "function", "function": SCHEMA}],
    },
    "/v1/responses": {"input": [QUESTION], "tools": [{"type": "function", **SCHEMA}]},
    "/v1/messages": {
        "messages": [QUESTION],
        "max_tokens": 500,
        "thinking": {"type": "adaptive"},
        "tools": [{"name": "plan", "input_schema": PLAN.parameters}],
    },
}


@pytest.fixture(scope="module")
def server():
    model = {"name": "m", "source": stand_in(OPENED, TEMPLATES[OPENED])}
    with serving({"models": [model | {"engine": f"{Engine.__module__}:Engine"}]}) as endpoint:
        yield endpoint


def chat(server, reply, **fields):
    """The content, the calls and the finish reason, which a stream must give too."""
    Engine.reply, body = reply, {"model": "m", **ROUTES["/v1/chat/completions"], **fields}
    choice = server.chat(**body).json["choices"][0]
    calls = [call["function"] for call in choice["message"].get("tool_calls", [])]
    lines = server.chat(**body, stream=True).text.split("data: ")[1:-1]
    chunks = [json.loads(line)["choices"][0] for line in lines]
    pieces = [call["function"] for c in chunks for call in c["delta"].get("tool_calls", [])]
    content = "".join(chunk["delta"].get("content", "") for chunk in chunks)
    assert (content, pieces) == (choice["message"]["content"] or "", calls)
    assert chunks[-1]["finish_reason"] == choice["finish_reason"]
    return (
        content,
        [(c["name"], json.loads(c["arguments"])) for c in calls],
        choice["finish_reason"],
    )


def test_a_call_before_the_closing_marker_is_the_reply(server):
    assert chat(server, f"Hmm.\n{CALL}\n</think>") == ("", [OBAN], "tool_calls")
    assert chat(server, "No <tool_call> here.</think>Yes.") == ("Yes.", [], "stop")


@pytest.mark.parametrize("fields", [{}, {"tools": []}], ids=["tools", "no tools"])
def test_text_that_ends_inside_the_opened_block_is_the_answer(server, fields):
    assert chat(server, "High water.", **fields) == ("High water.", [], "stop")
    assert chat(server, "High water.", stop=" wa", **fields) == ("High", [], "stop")


def test_reasoning_that_a_limit_or_a_stop_string_ends_is_no_answer(server):
    assert chat(server, "High water.", max_tokens=4) == ("", [], "length")
    assert chat(server, "Hmm.</think>Yes.", stop="Yes") == ("", [], "stop")


@pytest.mark.parametrize(
    ("path", "field", "kinds"),
    [
        ("/v1/responses", "output", ("reasoning", "function_call", "message")),
        ("/v1/messages", "content", ("thinking", "tool_use", "text")),
    ],
)
def test_the_other_protocols_get_the_call_and_the_answer_too(server, path, field, kinds):
    for reply, kind, text in [
        (f"Hmm.{CALL}</think>", kinds[1], "Oban"),
        ("Yes.", kinds[2], "Yes."),
    ]:
        Engine.reply = reply
        items = server.send(path, {"model": "m", **ROUTES[path]}).json[field]
        assert [item["type"] for item in items] == [kinds[0], kind]
        assert text in json.dumps(items[-1])
