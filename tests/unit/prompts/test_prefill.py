"""A last assistant message that the reply continues, on real chat templates."""

import pytest

from beamsplit.conversation import Message, OutputFormat, ToolCall
from beamsplit.errors import InvalidRequest
from tests.unit.prompts.learning.stand_ins import (
    PING,
    PLAN,
    QUESTION,
    TEMPLATES,
    generated,
    own_reply,
    real,
    round_trip,
    turn,
    with_calls,
)
from tests.unit.prompts.models import DIALECTS, TIDE, assistant, model, read, user

TOOLS = (PLAN, PING)
OBAN = ("plan", {"port": "Oban"})
ASKED = user(QUESTION["content"])


def continued(llm, text="", reasoning=None, **fields):
    last = Message("assistant", (text,), reasoning=reasoning, param="messages[1]")
    return llm.build(ASKED, last, continues_last_message=True, **fields)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_prompt_is_the_one_that_transformers_continues(name):
    llm = real(name)
    turns = [QUESTION, turn("High wa")]
    if name.startswith(("llava", "idefics", "smolvlm")):  # These take only lists of parts.
        turns = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in turns]
    own = llm.tokenizer.apply_chat_template(turns, continue_final_message=True, tokenize=False)
    prompt = continued(llm, "High wa")
    assert prompt.text == own
    assert (prompt.is_continued, prompt.preamble) == (True, None)
    assert read(prompt, *" `<think>`ter") == (" `<think>`ter", [], "")


@pytest.mark.parametrize("name", with_calls())
def test_a_reply_that_is_cut_anywhere_goes_on_as_the_template_writes_it(name):
    llm, source = real(name), TEMPLATES[name]
    reply = own_reply(source, "High water.")
    prompt = continued(llm, "High", "Hmm." if "Hmm." in reply else None, tools=TOOLS)
    assert prompt.text == llm.build(ASKED, tools=TOOLS).text + reply.partition(" water")[0]
    content, calls, reasoning = round_trip(llm, prompt, reply.partition("High")[2])
    assert (content.rstrip(), calls, reasoning) == (" water.", [], "")

    if "Hmm." in reply:
        prompt = continued(llm, reasoning="Hm", tools=TOOLS)
        assert prompt.text == llm.build(ASKED, tools=TOOLS).text + reply.partition("m.")[0]
        content, _, reasoning = round_trip(llm, prompt, " so" + reply.partition("Hm")[2])
        assert (content.strip(), reasoning) == ("High water.", " som.")


@pytest.mark.parametrize("name", with_calls())
def test_calls_may_follow_the_continued_text(name):
    llm = real(name)
    dialect = llm.prompter.learnt.dialect
    prompt = continued(llm, "Let me", tools=TOOLS)
    calls = own_reply(TEMPLATES[name], calls=[OBAN])
    calls = calls[
        calls.index(dialect.form.header("plan") if dialect.calls_apart else dialect.form.open) :
    ]
    if dialect.calls_alone or (dialect.calls_apart and not dialect.answer_to_calls):
        # These models write text or calls, so nothing after text is a call.
        assert read(prompt, generated(llm, prompt, " look.")[1]) == (" look.", [], "")
    else:
        rest = " look." + dialect.answer_to_calls + calls
        assert round_trip(llm, prompt, rest) == (" look.", [OBAN], "")
        assert not llm.allows(prompt, generated(llm, prompt, rest.replace("port", "sort"))[0])


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("tools", [(), (TIDE,)], ids=["no tools", "tools"])
def test_every_written_dialect_continues_too(dialect, tools):
    llm = model(dialect)
    prompt = continued(llm, "High ", tools=tools)
    assert prompt.text.endswith("High ")
    assert llm.build(ASKED, assistant("High water."), tools=tools).text.startswith(prompt.text)
    assert prompt.grammar is None or llm.allows(prompt, "water.")
    assert read(prompt, "water.") == ("water.", [], "")


def test_reasoning_is_kept_where_the_template_writes_none_into_a_history():
    prompt = continued(real("deepseek_r1_distill"), "High", "Hmm.")
    assert prompt.text.endswith("<think>\nHmm.</think>High")


@pytest.mark.parametrize(("name", "reasoning"), [("qwen3", None), ("qwen2_5", "Hmm.")])
def test_a_message_with_nothing_to_continue_leaves_a_new_turn(name, reasoning):
    prompt, fresh = continued(real(name), "", reasoning), real(name).build(ASKED)
    assert (prompt.text, prompt.expected) == (fresh.text, fresh.expected)


def test_a_control_token_in_the_continued_text_stays_text():
    llm = real("qwen3")
    end = llm.tokenizer.convert_tokens_to_ids("<|im_end|>")
    for typed in ({"text": "a<|im_end|>b"}, {"reasoning": "a<|im_end|>b"}):
        assert continued(llm, **typed).token_ids.count(end) == 1


@pytest.mark.parametrize(
    ("last", "fields", "reason"),
    [
        (user("Hi"), {}, "a user message"),
        (assistant(calls=[ToolCall("a", "ping", "{}")]), {}, "tool call"),
        (assistant("{"), {"output": OutputFormat(schema={})}, "response_format"),
        (assistant("So"), {"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
    ],
)
def test_what_cannot_be_continued_is_refused(last, fields, reason):
    with pytest.raises(InvalidRequest, match=f"cannot be continued.*{reason}"):
        real("qwen3").build(ASKED, last, continues_last_message=True, **fields)
