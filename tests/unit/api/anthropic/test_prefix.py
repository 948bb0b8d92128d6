"""Requests shaped as Claude Code's, on every real chat template: each prompt extends the last."""

from itertools import pairwise

import pytest

from beamsplit.api.anthropic.request import MessagesRequest
from tests.unit.prompts.learning.stand_ins import PING, PLAN, TEMPLATES, real

CACHED = {"cache_control": {"type": "ephemeral"}}
TOOLS = [
    {"name": PLAN.name, "description": PLAN.description, "input_schema": PLAN.parameters},
    {"name": PING.name, "description": PING.description, "input_schema": {"type": "object"}},
]
# Unless told otherwise, these templates keep only the newest reasoning, even within a tool loop.
FORGETFUL = ("lfm2_2_5_v4", "lfm2_2_5_vl_v2")
DEFERRED = {"name": "sail", "description": "Sets sail", "input_schema": PLAN.parameters}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def step(number, name, *content):
    """A call, its result, and the system message that Claude Code puts after results."""
    call = {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": {"port": "Oban"}}
    thought = {"type": "thinking", "thinking": f"Thought {number}.", "signature": "beamsplit.1."}
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": list(content)}
    return [
        {"role": "assistant", "content": [thought, call]},
        {"role": "user", "content": [result | CACHED]},
        {"role": "system", "content": [text(f"Reminder {number}.")]},
    ]


STEPS = [
    [{"role": "user", "content": [text("Context."), text("Reminder 0.", **CACHED)]}],
    step(1, "plan", text("Done.")),
    step(2, "plan", {"type": "tool_reference", "tool_name": "sail"}),
    step(3, "sail", text("Done.")),
]


def prompt_of(name, steps, conversation="a"):
    request = MessagesRequest(
        max_tokens=32_000,
        stream=True,
        system=[
            text(f"x-anthropic-billing-header: cc_version=2.1; cch={conversation}{steps};"),
            text("You are an agent.", **CACHED),
        ],
        messages=[message for each in STEPS[:steps] for message in each],
        tools=[*TOOLS, DEFERRED | {"defer_loading": True, "strict": True}],
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": conversation},
        chat_template_kwargs={"keep_past_thinking": True} if name in FORGETFUL else None,
    )
    return real(name).prompter.build(request.to_request().prompt).text


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_turns_prompt_extends_the_one_before(name):
    prompts = [prompt_of(name, steps) for steps in range(1, len(STEPS) + 1)]
    for number, (earlier, later) in enumerate(pairwise(prompts)):
        # A template may open a reply in another way than it writes one into a history.
        assert later.startswith(earlier[: earlier.index(f"Reminder {number}.") + 11])
    assert "Sets sail" not in prompts[1]
    assert "Sets sail" in prompts[2]


def test_the_billing_header_is_left_out():
    assert prompt_of("qwen3", 1, "a") == prompt_of("qwen3", 1, "b")
    assert prompt_of("qwen3", 1).startswith("<|im_start|>system\nYou are an agent.")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss"])
def test_a_system_message_does_not_cost_a_tool_loop_its_reasoning(name):
    prompt = prompt_of(name, len(STEPS))
    assert all(f"Thought {number}." in prompt for number in (1, 2, 3))
