"""Reasoning in each of its forms, through the HTTP application, on real chat templates."""

import json
import random

import pytest

from beamsplit.engines.text import Detokenizer
from tests.inprocess import serving
from tests.unit.prompts.learning.stand_ins import PLAN, TEMPLATES, real, stand_in

THOUGHT = "Question: why?"
FORMS = {
    "qwen3": (f"<think>\n{THOUGHT}\n</think>", "\n\n"),
    "qwen3_5_think": (f"{THOUGHT}\n</think>", "\n\n"),
    "gptoss": (
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
    "gemma4": (f"<|channel>thought\n{THOUGHT}\n<channel|>", ""),
    "gemma4_v2": (f"<|channel>thought\n{THOUGHT}\n<channel|>", ""),
    "mistral_medium_3_5": (f"[THINK]{THOUGHT}[/THINK]", ""),
    "deepseek_r1_distill": (f"{THOUGHT}</think>", "\n"),
}
"""For each template, a model's reasoning and what then leads to its answer."""
every_form = pytest.mark.parametrize("name", FORMS)
HELLO = [{"role": "user", "content": "Hi"}]


class Engine:
    """Writes `Engine.reply`, in chunks of uneven size."""

    reply = ""

    def __init__(self, checkpoint):
        self.tokenizer = checkpoint.tokenizer

    async def generate(self, generation):
        ids = self.tokenizer.encode(self.reply + "</s>", add_special_tokens=False)
        text, rng = Detokenizer(self.tokenizer).start(generation), random.Random(0)
        while True:
            size = rng.randint(1, 9)
            yield (delta := text.feed(ids[:size]))
            if delta.finish_reason:
                return
            ids = ids[size:]

    async def check_health(self):
        pass


@pytest.fixture(scope="module")
def server():
    names = [*FORMS, "muse_glimmer", "deepseekv3_v5", "smollm2"]
    models = [
        {"name": n, "source": stand_in(n, TEMPLATES[n]), "engine": f"{__name__}:Engine"}
        for n in names
    ]
    with serving({"models": models}) as endpoint:
        yield endpoint


def ask(server, name, reply, **fields):
    Engine.reply = reply
    answer = server.chat(model=name, messages=fields.pop("messages", HELLO), **fields)
    assert answer.status == 200, answer.text
    return answer


def prompt_of(server, name, **fields):
    ask(server, name, "Hi", **fields)
    return real(name).tokenizer.decode(list(server.backend.generations[-1].token_ids))


@every_form
def test_reasoning_arrives_apart_from_the_answer_and_is_counted(server, name):
    reply, tokens = "".join(FORMS[name]) + "Because.", len(real(name).ids(FORMS[name][0]))
    answer = ask(server, name, reply).json
    message = answer["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (THOUGHT, "Because.")
    assert answer["usage"]["completion_tokens_details"] == {"reasoning_tokens": tokens}
    usage = server.send("/v1/responses", {"model": name, "input": "Hi"}).json["usage"]
    assert usage["output_tokens_details"] == {"reasoning_tokens": tokens}


@every_form
def test_reasoning_that_runs_out_of_tokens_is_all_counted(server, name):
    count = len(real(name).ids(FORMS[name][0].partition("why")[0]))
    answer = ask(server, name, FORMS[name][0], max_tokens=count).json
    assert answer["choices"][0]["message"]["reasoning_content"] == "Question:"
    assert answer["usage"]["completion_tokens_details"] == {"reasoning_tokens": count}


@every_form
def test_stop_strings_apply_to_the_answer_alone(server, name):
    reply = "".join(FORMS[name]) + "Because.Question: and?"
    choice = ask(server, name, reply, stop=["Question:", "\n", "final"]).json["choices"][0]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == (
        THOUGHT,
        "Because.",
    )


@pytest.mark.parametrize(
    ("reply", "content"), [("<thin\nice", "<thin"), ("<thi", "<thi"), ("\na", "")]
)
def test_a_reply_with_no_reasoning_is_all_answer(server, reply, content):
    answer = ask(server, "qwen3", reply, stop="\n").json
    assert answer["choices"][0]["message"]["content"] == content
    assert answer["usage"]["completion_tokens_details"] == {"reasoning_tokens": 0}


@pytest.mark.parametrize(
    ("name", "effort", "text"),
    [
        ("gptoss", "low", "Reasoning: low"),
        ("gptoss", "none", "Reasoning: low"),
        ("gptoss", "xhigh", "Reasoning: high"),
        ("mistral_medium_3_5", "minimal", '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", "none", '"reasoning_effort": "none"'),
        ("muse_glimmer", "low", "Reasoning strength: low"),
        ("qwen3", "none", "<think>\n\n</think>"),
        ("gemma4", "high", "<|think|>"),
        ("deepseekv3_v5", "high", "<think>"),
        ("deepseekv3_v5", "none", "</think>"),
    ],
)
def test_an_effort_reaches_the_template_under_its_name_and_at_a_level_it_knows(
    server, name, effort, text
):
    assert text in prompt_of(server, name, reasoning_effort=effort)


def test_a_templates_own_option_wins_over_the_effort(server):
    fields = {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_strength": "medium"}}
    assert "Reasoning strength: medium" in prompt_of(server, "muse_glimmer", **fields)


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss", "gemma4"])
def test_reasoning_within_a_tool_loop_is_kept(server, name):
    function = {"name": "plan", "arguments": json.dumps({"port": "Oban"})}
    call = {"id": "a", "type": "function", "function": function}
    said = {"role": "assistant", "reasoning_content": THOUGHT, "tool_calls": [call]}
    messages = [*HELLO, said, {"role": "tool", "tool_call_id": "a", "content": "4 m"}]
    tools = [{"type": "function", "function": PLAN.definition}]
    assert THOUGHT in prompt_of(server, name, messages=messages, tools=tools)


def test_the_status_shows_what_was_learnt(server):
    models = server.send("/status").json["models"]
    assert models["gptoss"]["dialect"] == {
        "name": "learnt",
        "origin": "chat template",
        "problem": None,
        "call": 'to=functions.NAME<|channel|>commentary json<|message|>{"KEY": "VALUE"}',
        "parallel_calls": False,
        "reasoning": "<|channel|>analysis<|message|>…<|end|><|start|>assistant",
        "reasoning_efforts": ["low", "medium", "high"],
        "stop_tokens": ["</s>", "<|call|>", "<|return|>"],
    }
    assert models["smollm2"]["dialect"]["name"] == "generic"
