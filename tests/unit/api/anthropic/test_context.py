"""`context_management` clears old tool results and thinking, and reports what it cleared."""

import pytest

from beamsplit.pipeline.preparation.clearing import CLEARED
from tests.unit.api.anthropic.test_messages import TIDE, picture, result, text, turn, use

TOOL_USES, THINKING = "clear_tool_uses_20250919", "clear_thinking_20251015"
TASK = turn("user", text("SAY(Done.)END"))


def tokens(value):
    return {"type": "input_tokens", "value": value}


def uses(value):
    return {"type": "tool_uses", "value": value}


def loop(count=6, content=lambda n: text(f"<result{n}>" + "~" * 300)):
    """The even rounds call `tide`, and the odd ones `wind`."""
    messages = [TASK]
    for n in range(count):
        call = use("wind" if n % 2 else "tide", f"id{n}") | {"input": {"port": f"<input{n}>"}}
        messages += [turn("assistant", call), turn("user", result(content(n), call_id=f"id{n}"))]
    return messages


def ask(agents, messages, *edits, model="text", streamed=False, **fields):
    body = {"model": model, "max_tokens": 9, "messages": messages, **fields}
    body["context_management"] = {"edits": edits}
    if not streamed:
        return agents.claude.beta.messages.create(**body)
    with agents.claude.beta.messages.stream(**body) as stream:
        return stream.get_final_message()


def shown(agents, label):
    return "".join(str(n) for n in range(6) if f"<{label}{n}>" in agents.prompt())


def test_a_short_request_is_answered_and_reports_no_edit(agents):
    reply = ask(agents, [TASK], {"type": TOOL_USES, "trigger": tokens(50_000)})
    assert (reply.content[0].text, reply.context_management.applied_edits) == ("Done.", [])


@pytest.mark.parametrize(
    ("options", "results", "inputs"),
    [
        ({}, "012345", "012345"),
        ({"trigger": tokens(1000)}, "345", "012345"),
        ({"trigger": uses(6)}, "012345", "012345"),
        ({"trigger": uses(5), "keep": uses(1)}, "5", "012345"),
        ({"trigger": uses(1), "keep": uses(0)}, "", "012345"),
        ({"trigger": uses(1), "keep": uses(9)}, "012345", "012345"),
        ({"trigger": uses(1), "clear_tool_inputs": True}, "345", "345"),
        ({"trigger": uses(1), "clear_tool_inputs": ["tide"]}, "345", "1345"),
        (
            {"trigger": uses(1), "exclude_tools": ["tide"], "clear_tool_inputs": True},
            "02345",
            "02345",
        ),
        ({"trigger": uses(1), "clear_at_least": tokens(500)}, "345", "012345"),
        ({"trigger": uses(1), "clear_at_least": tokens(900)}, "012345", "012345"),
    ],
)
def test_each_option_decides_what_is_cleared(agents, options, results, inputs):
    applied = ask(agents, loop(), {"type": TOOL_USES, **options}).context_management.applied_edits
    assert (shown(agents, "result"), shown(agents, "input")) == (results, inputs)
    cleared = sum(edit.cleared_tool_uses for edit in applied)
    assert cleared == 6 - len(results) == agents.prompt().count(CLEARED)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_and_a_count_agree_on_the_tokens_that_were_cleared(agents, streamed):
    edit, count = (
        {"type": TOOL_USES, "trigger": tokens(1000)},
        agents.claude.beta.messages.count_tokens,
    )
    whole = count(model="text", messages=loop())
    edited = count(model="text", messages=loop(), context_management={"edits": [edit]})
    assert whole.context_management is None
    assert edited.context_management.original_input_tokens == whole.input_tokens
    reply = ask(agents, loop(), edit, streamed=streamed)
    (applied,) = reply.context_management.applied_edits
    assert (applied.type, reply.usage.input_tokens) == (TOOL_USES, edited.input_tokens)
    assert applied.cleared_input_tokens == whole.input_tokens - edited.input_tokens > 0


def test_a_history_beyond_the_context_or_the_images_allowed_is_cleared_below_the_trigger(agents):
    for messages, model in ((loop(12), "short"), (loop(12, picture), "vision")):
        edits = ask(agents, messages, {"type": TOOL_USES}, model=model).context_management
        assert edits.applied_edits[0].cleared_tool_uses == 9
    assert len(agents.backend.generations[-1].media) == 3


def test_a_result_that_describes_a_deferred_tool_is_kept(agents):
    messages = loop(
        2, lambda n: text("4 m") if n else {"type": "tool_reference", "tool_name": "tide"}
    )
    edit = {"type": TOOL_USES, "trigger": uses(0), "keep": uses(0)}
    ask(
        agents,
        messages,
        edit,
        tools=[TIDE | {"name": "wind", "description": ""}, TIDE | {"defer_loading": True}],
    )
    assert ("Tide times" in agents.prompt(), "4 m" in agents.prompt()) == (True, False)


@pytest.mark.parametrize(
    ("keep", "kept", "turns"),
    [("all", "0123", 0), ({"type": "thinking_turns", "value": 2}, "123", 1), (None, "23", 2)],
)
def test_old_thinking_is_cleared_on_request(agents, keep, kept, turns):
    def thinking(n, block):
        return turn("assistant", {"type": "thinking", "thinking": f"<thought{n}>"}, block)

    messages = [TASK, thinking(0, text("So.")), TASK, thinking(1, text("So.")), TASK]
    messages += [thinking(2, use()), turn("user", result()), thinking(3, text("So.")), TASK]
    edit = {"type": THINKING} | ({"keep": keep} if keep else {})
    preserving = {"chat_template_kwargs": {"preserve_thinking": True}}
    reply = ask(agents, messages, edit, model="vision", extra_body=preserving)
    assert "".join(n for n in "0123" if f"<thought{n}>" in agents.prompt("vision")) == kept
    applied = reply.context_management.applied_edits
    assert sum(each.cleared_thinking_turns for each in applied) == turns
    assert all(each.type == THINKING and each.cleared_input_tokens > 0 for each in applied)
