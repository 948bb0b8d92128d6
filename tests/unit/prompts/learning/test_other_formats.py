"""Formats that no real template here writes, and those that models use beside their template's."""

import logging
import random

import pytest

from beamsplit.conversation import Message, Tool, ToolCall
from beamsplit.errors import InvalidRequest
from tests.unit.prompts.learning.stand_ins import (
    PING,
    PLAN,
    TEMPLATES,
    generated,
    own_reply,
    parsed,
    random_reply,
    real,
    round_trip,
    stand_in,
)
from tests.unit.prompts.models import Model, read, user

OBAN = ("plan", {"port": "Oban"})
CALLS = [("plan", {"port": "Oban", "days": 3, "sail": True, "crew": ["Ann"]}), ("ping", {})]
OBAN_JSON = '{"port": "Oban"}'


def template(call, before="", between="", after="", text="{{ m.content }}", reasoning=""):
    """A template that writes each call `c`, whose function is `f`, as `call` says."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}<|body|>"
        f"{{% if m.reasoning_content %}}{reasoning}{{% endif %}}"
        f"{{% if m.tool_calls %}}{before}"
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}"
        f"{{% elif m.role == 'assistant' %}}{text}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        "<|done|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant<|body|>{% endif %}"
    )


def pairs(pair, separator=""):
    ending = f"{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"
    return "{% for k, v in f.arguments.items() %}" + pair + ending


NAME, ARGUMENTS = "{{ f.name }}", "{{ f.arguments | tojson }}"
RAW = "{{ v if v is string else v | tojson }}"
TYPE = "{{ 'text' if v is string else 'flag' if v is boolean else 'n' if v is number else 'json' }}"
FORMATS = {
    "id before the arguments": template(f"[CALL]{NAME}[CALL_ID]{{{{ c.id }}}}[WITH]{ARGUMENTS}"),
    "id after the arguments": template(
        f'{{"name": "{NAME}", "arguments": {ARGUMENTS}, "id": "{{{{ c.id }}}}"}}',
        *("[CALLS][", ", ", "]"),
    ),
    "numbered calls": template(
        f"<|call|>functions.{NAME}:{{{{ loop.index0 }}}}<|with|>{ARGUMENTS}<|called|>",
        *("<|calls|>", "", "<|calls_end|>"),
    ),
    "the name as a key": template(f'{{ "{NAME}": {ARGUMENTS} }}', "<|use|>[", ", ", "]<|used|>"),
    "markers around the answer": template(
        f'\n  {{"n": "{{{{ loop.index0 }}}}", "tool": "{NAME}", "input": {ARGUMENTS}}}',
        *("<|act|>[", ",", "\n]<|acted|>"),
        text="<|say|>{{ m.content }}<|said|>",
        reasoning="<|muse|>{{ m.reasoning_content }}<|mused|>",
    ),
    "calls inside the answer": template(
        f"<use>{NAME}\n```json\n{ARGUMENTS}\n```</use>",
        *("<reply>\n", "\n", "\n</reply>"),
        text="<reply>\n{{ m.content }}\n</reply>",
        reasoning="<my:think>{{ m.reasoning_content }}</my:think>\n",
    ),
    "a word as the marker": template(
        f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}', " water[", ", ", "]"
    ),
    "Python with no marker": template(
        f"{NAME}({pairs('{{ k }}={{ v | tojson }}', ', ')})", "[", ", ", "]"
    ),
    "a type in each tag": template(
        f'<|in|>call to="{NAME}"<|sep|>'
        + pairs(f'<|in|>arg key="{{{{ k }}}}" type="{TYPE}"<|sep|>{RAW}<|out|>arg<|sep|>')
        + "<|out|>call<|sep|>"
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_that_is_new_to_beamsplit_is_learnt(name):
    source, rng = FORMATS[name], random.Random(0)
    llm = Model(stand_in(name, source))
    assert (llm.prompter.summary.origin, llm.prompter.summary.problem) == ("chat template", None)
    prompt, thought = llm.build(tools=(PLAN, PING)), "Hmm." * ("m.reasoning_content }}" in source)
    assert round_trip(llm, prompt, own_reply(source, calls=CALLS)) == ("", CALLS, thought)
    content, calls, reasoning = round_trip(llm, prompt, own_reply(source, "High water."))
    assert (content.strip(), calls, reasoning) == ("High water.", [], thought)

    forced = llm.build(tools=(PING,), tool_choice="required")
    for _ in range(3):
        content, calls, _ = parsed(
            forced, generated(llm, forced, random_reply(llm, forced, rng))[1]
        )
        assert (content, calls[0]) == ("", ("ping", {}))


def test_a_template_that_writes_only_ids_gets_the_name_in_them():
    llm = Model(stand_in("ids", template(f"<|call|>{{{{ c.id }}}}<|with|>{ARGUMENTS}<|called|>")))
    reply = f"<|call|>functions.plan:0<|with|>{OBAN_JSON}<|called|>"
    assert round_trip(llm, llm.build(tools=(PLAN,)), reply) == ("", [OBAN], "")
    call = Message("assistant", (), (ToolCall("call_1", "plan", OBAN_JSON),))
    assert reply in llm.build(user("Hi"), call, Message("tool", ("4 m",)), tools=(PLAN,)).text


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (f"<use>{ARGUMENTS} for {NAME}</use>", "name does not come before"),
        (f"<use>{NAME}\n" + pairs("{{ k }}: {{ v }}\n") + "</use>", "nothing marks the end"),
        (f"<use>{NAME}|" + pairs("<a>{{ k }}={{ (v | string)[:5] }}</a>") + "</use>", "parse back"),
    ],
)
def test_a_format_that_cannot_be_learnt_falls_back_and_says_why(call, reason, caplog):
    with caplog.at_level(logging.WARNING):
        llm = Model(stand_in(reason, template(call)))
    assert reason in llm.prompter.summary.problem
    assert "'m' uses the generic tool format" in caplog.text
    assert reason in caplog.text
    prompt = llm.build(tools=(PLAN,))
    assert "You can call functions" in prompt.text
    reply = f'<tool_call>[{{"name": "plan", "arguments": {OBAN_JSON}}}]</tool_call>'
    assert round_trip(llm, prompt, reply) == ("", [OBAN], "")


@pytest.mark.parametrize(
    ("field", "reply"),
    [
        (
            {"open_pattern": r"\n?<\|use\|>", "close": "<|used|>", "content": "json"},
            f'<|use|>{{"name": "plan", "arguments": {OBAN_JSON}}}<|used|>',
        ),
        (
            {
                "open_pattern": r"<use>\s*<tool=(?P<name>[^\n>]+)>",
                "close_pattern": r"</use>\s*",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<arg=(?P<key>\w+)>(?P<value>.*?)</arg>"},
                "transform": {"name": "{name}", "arguments": "{content}"},
            },
            "<use><tool=plan><arg=port>Oban</arg></use>",
        ),
    ],
    ids=["json", "tags"],
)
def test_a_response_template_tells_what_the_chat_template_does_not_show(field, reply):
    thinking = {"open": "<|muse|>", "close_pattern": r"(?:<\|mused\|>|<\|over\|>)\s*"}
    stated = {
        "start_anchor": "<|body|>",
        "fields": {"thinking": thinking, "tool_calls": field | {"repeats": True}},
    }
    source = template("") + "{# <|use|> <|mused|> #}"
    llm = Model(stand_in(field["content"], source, response_template=stated))
    assert llm.prompter.summary.origin == "response_template"
    reply = f"<|muse|>Hmm.<|mused|>{reply}"
    assert round_trip(llm, llm.build(tools=(PLAN,)), reply) == ("", [OBAN], "Hmm.")
    theirs = llm.tokenizer.parse_response(reply, prefix="<|body|>")
    assert theirs == {"thinking": "Hmm.", "tool_calls": [{"name": "plan", "arguments": OBAN[1]}]}


@pytest.mark.parametrize("content_type", [" <|constrain|>json", " json", ""])
def test_gpt_oss_may_name_its_channel_before_its_tool(content_type):
    llm = Model(stand_in("harmony", TEMPLATES["gptoss"] + "{#- <|constrain|> #}"))
    reply = (
        "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.plan{content_type}<|message|>{OBAN_JSON}<|call|>"
    )
    for choice in ("auto", "required"):
        prompt = llm.build(tools=(PLAN,), tool_choice=choice)
        assert round_trip(llm, prompt, reply) == ("", [OBAN], "Hmm.")


@pytest.mark.parametrize("name", ["gemma4_v6", "gemma4_v10"])
def test_a_prompt_that_closes_an_empty_thought_goes_straight_to_the_call(name):
    llm, reply = real(name), '<|tool_call>call:plan{port:<|"|>Oban<|"|>}<tool_call|>'
    prompt = llm.build(tools=(PLAN,), tool_choice="required")
    assert round_trip(llm, prompt, reply) == ("", [OBAN], "")
    assert not llm.allows(prompt, f"<|channel>thought\nHmm.<channel|>{reply}")


@pytest.mark.parametrize("tag", ["", "<|python_tag|>"])
def test_llama_may_write_a_type_before_the_name(tag):
    llm = real("llama3_1")
    prompt = llm.build(tools=(PLAN,))
    reply = f'{tag}{{"type": "function", "name": "plan", "parameters": {OBAN_JSON}}}'
    assert round_trip(llm, prompt, reply) == ("", [OBAN], "")
    assert round_trip(llm, prompt, '{"type": "boat"}') == ('{"type": "boat"}', [], "")


def test_a_template_that_writes_calls_but_lists_no_tools_gets_them_in_its_own_format():
    llm = real("deepseekv3_v5")
    reply = llm.prompter.summary.call.replace("NAME", "plan").replace('{"KEY": "VALUE"}', OBAN_JSON)
    call = Message("assistant", (), (ToolCall("a", "plan", OBAN_JSON),))
    prompt = llm.build(user("Hi"), call, Message("tool", ("4 m",)), tools=(PLAN,))
    assert "Plans a trip" in prompt.text
    assert reply in prompt.text
    assert "<tool_response>" not in prompt.text
    assert round_trip(llm, prompt, reply) == ("", [OBAN], "")


def test_a_configured_format_keeps_the_models_own_reasoning_and_channels():
    llm = real("gptoss", tool_format="generic")
    reply = (
        "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|>"
        f'<tool_call>[{{"name": "plan", "arguments": {OBAN_JSON}}}]</tool_call><|return|>'
    )
    for choice in ("auto", "required"):
        prompt = llm.build(tools=(PLAN,), tool_choice=choice)
        assert round_trip(llm, prompt, reply) == ("", [OBAN], "Hmm.")


def test_a_tool_cannot_be_named_as_the_user_is_addressed():
    with pytest.raises(InvalidRequest, match="'user' is reserved"):
        real("muse_glimmer").build(tools=(Tool("user"),))


@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think", "gemma4", "inkling"])
def test_on_tgi_a_call_is_forced_as_json_in_any_dialect(name):
    prompt = real(name, engine="tgi").build(tools=(PLAN,), tool_choice="required")
    is_wrapped = '"call"' in prompt.grammar.json_schema
    reply = f'{{"call": {{"name": "plan", "arguments": {OBAN_JSON}}}}}' if is_wrapped else OBAN_JSON
    assert read(prompt, *reply) == ("", [("plan", OBAN_JSON)], "")
    assert not prompt.text.rstrip().endswith("<think>")
