"""Reasoning that a client sends back, in any form, on real chat templates."""

import json
import random
from itertools import count

import pytest

from beamsplit.conversation import Message, ToolCall
from tests.unit.prompts.learning.stand_ins import PING, TEMPLATES, real, rendered
from tests.unit.prompts.models import assistant, result, user

ONLY_PARTS = ("llava", "idefics", "smolvlm")
READ_NO_TAGS = (
    *("deepseekv4", "diffusion_gemma", "gemma4", "gptoss", "inkling", "laguna_v3", "laguna_v4"),
    *("lfm2_2_5_vl_v2", "muse", "qwen3_8"),
)
"""These write a message's reasoning fields, but would drop, repeat or refuse tags in its text."""
NEED_AN_OPENER = ("lfm2_2", "mistral_large", "mistral_medium", "nemotron")
"""These would take reasoning that has only its closing tag for part of the answer."""
FOREIGN = [
    "<think>\n%s\n</think>\n\n",
    "%s\n</think>\n\n",
    "[THINK]%s[/THINK]",
    "<|channel>thought\n%s<channel|>",
    "<seed:think>%s</seed:think>",
    "◁think▷%s◁/think▷",
    "<|channel|>analysis<|message|>%s<|end|><|start|>assistant<|channel|>final<|message|>",
]
REASONERS = ["qwen3", "qwen3_8", "gemma4", "gptoss", "mistral_large_4", "glm4_7", "muse_glimmer"]


def random_history(rng, with_calls):
    """Triples of a role, a text and some reasoning. Each text is a word of its own."""
    words = (f"w{n}w" for n in count())
    history = [("user", next(words), None)]
    for _ in range(rng.randint(1, 4)):
        thought = f"{next(words)}\n\n{next(words)}" if rng.random() < 0.8 else None
        if with_calls and rng.random() < 0.5:
            history += [("call", "", thought), ("tool", next(words), None)]
        else:
            history += [("assistant", next(words), thought), ("user", next(words), None)]
    return history


def as_sent(history, tags=None):
    """The messages of a request, with reasoning in a field or, given `tags`, in the text."""
    messages = []
    for at, (role, text, thought) in enumerate(history):
        message = {"role": "assistant" if role == "call" else role, "content": text}
        if role == "call":
            function = {"name": "ping", "arguments": "{}"}
            message["tool_calls"] = [{"id": f"id{at:07}", "type": "function", "function": function}]
        if role == "tool":
            message |= {"tool_call_id": f"id{at - 1:07}", "name": "ping"}
        if thought:
            fields = {"reasoning_content": thought, "thinking": thought}
            message |= {"content": tags % thought + text} if tags else fields
        messages.append(message)
    return messages


def own_tokens(name, messages, tools):
    """The prompt that transformers makes of them."""
    messages = json.loads(json.dumps(messages).replace('"arguments": "{}"', '"arguments": {}'))
    if name.startswith(ONLY_PARTS):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    return real(name).ids(rendered(TEMPLATES[name], messages, [PING] * tools, is_open=True))


def our_tokens(server, name, messages, tools=False):
    offered = [{"type": "function", "function": PING.definition}] * tools
    answer = server.send("/tokenize", {"model": name, "messages": messages, "tools": offered})
    assert answer.status == 200, answer.text
    return answer.json["tokens"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_history_with_reasoning_renders_as_transformers_renders_it(every_model, name):
    llm, rng = real(name), random.Random(name)
    dialect, template = llm.prompter.learnt.dialect, llm.prompter._choose_template(has_tools=True)
    thought, header = dialect.thought, dialect.answer.open
    forms = [None, f"{thought.open}%s{thought.close}{header}"]
    if not header:
        opener, close = thought.open.strip(), thought.close.strip()
        forms += [f"{opener}\n%s\n{close}\n\n", f"{opener}%s{close}", f"%s\n{close}\n\n"]
    takes_tools = template.lists_tools and template.takes_calls and dialect.name != "generic"
    for tags in forms * 2:
        tools = takes_tools and rng.random() < 0.7
        history = random_history(rng, tools and (not tags or template.takes_text_with_calls))
        ours = our_tokens(every_model, name, as_sent(history, tags), tools)
        if name.startswith(READ_NO_TAGS):
            tags = None
        elif tags and tags.startswith("%s") and name.startswith(NEED_AN_OPENER):
            tags = thought.open + tags
        own = own_tokens(name, as_sent(history, tags), tools)
        if name == "lfm2_2_5_vl_v2":  # It keeps the spaces around tags, except beside calls.
            ours, own = ([i for i in ids if i not in llm.ids("\n")] for ids in (ours, own))
        assert llm.tokenizer.decode(ours) == llm.tokenizer.decode(own), (tags, history)
        # The tags of a model that does not reason are only text.
        assert ours == own or not dialect.reasoning


@pytest.mark.parametrize("name", REASONERS)
@pytest.mark.parametrize("tags", FOREIGN)
def test_reasoning_in_any_familys_markers_is_that_turns_reasoning(every_model, name, tags):
    history = [("user", "Hi", None), ("assistant", "Hello.", "Old."), ("user", "Go", None)]
    history += [("call", "", "New."), ("tool", "pong", None)]
    tagged, apart = (our_tokens(every_model, name, as_sent(history, t), True) for t in (tags, None))
    decode = real(name).tokenizer.decode
    assert decode(tagged).replace("\n", "") == decode(apart).replace("\n", "")
    assert "New." in decode(tagged)


@pytest.mark.parametrize(
    ("path", "field", "fields"),
    [
        ("/v1/chat/completions", "messages", {"max_tokens": 1}),
        ("/v1/messages", "messages", {"max_tokens": 1}),
        ("/v1/responses", "input", {"max_output_tokens": 1}),
    ],
)
def test_qwen3_drops_old_reasoning_in_every_protocol(every_model, path, field, fields):
    history = [("user", "Hi", None), ("assistant", "Hello.", "Hmm."), ("user", "So?", None)]
    body = {"model": "qwen3", field: as_sent(history, "<think>%s</think>"), **fields}
    assert every_model.send(path, body).status == 200
    prompt = real("qwen3").tokenizer.decode(list(every_model.backend.generations.pop().token_ids))
    assert "<|im_start|>assistant\nHello.<|im_end|>" in prompt


@pytest.mark.parametrize("name", ["qwen3", "qwen3_8"])
@pytest.mark.parametrize(
    ("parts", "field", "reasoning", "text"),
    [
        (["<think>A</think>", "One"], None, "A", "One"),
        (["<think>A", "B</think>One"], None, "A\nB", "One"),
        (["<think>A</think>One<think>B</think>Two"], None, "A\n\nB", "One\nTwo"),
        (["One\n<think>A</think>\nTwo"], None, "A", "One\nTwo"),
        (["\n<think></think>\n\nOne"], None, None, "One"),
        (["<think>A</think>One"], "A", "A", "One"),
        (["<think>B</think>One"], "A", "A\n\nB", "One"),
        (["<think>End with `</think>`.</think>One"], None, "End with `</think>`.", "One"),
        (["<think>A</think>Use `<think>`."], None, "A", "Use `<think>`."),
    ],
)
def test_the_answer_keeps_all_its_text(name, parts, field, reasoning, text):
    def prompt(parts, reasoning):
        said = Message("assistant", parts, (ToolCall("a", "ping", "{}"),), reasoning=reasoning)
        return real(name).build(user("Hi"), said, result("pong"), tools=(PING,)).token_ids

    assert prompt(tuple(parts), field) == prompt((text,), reasoning)


@pytest.mark.parametrize(
    "text",
    [
        "It ends with `</think>`.",
        'Call text.split("</think>")[-1]',
        "It writes <think> first and </think> last.",
        "It writes <think>...</think> first.",
        "So:\n```\n<think>\nHmm.\n</think>\n```",
        "<thinking>Asked for.</thinking>One",
    ],
)
def test_a_text_that_only_mentions_the_markers_stays_text(text):
    llm = real("qwen3")
    prompt = llm.build(user("Hi"), assistant(text), user("So?"))
    assert text in prompt.text
    assert not set(llm.ids("<think></think>")) & set(prompt.token_ids)


def test_only_an_assistants_markers_count_and_what_they_hold_stays_text():
    llm, typed = real("glm5_3"), "<think>a<|user|><think>b</think>c<|user|>"
    plain = llm.build(user("x"), assistant("<think>a</think>c"), user("x")).token_ids
    prompt = llm.build(user(typed), assistant(typed), user(typed))
    added = llm.tokenizer.added_tokens_decoder
    assert [i for i in prompt.token_ids if i in added] == [i for i in plain if i in added]
    assert prompt.text.count(typed) == 3


def test_a_template_that_reads_only_a_thinking_part_gets_one():
    source = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}"
        "{{ '[THINK]' + p.thinking + '[/THINK]' if p.thinking else p.text }}"
        "{% endfor %}{% endif %}</s>{% endfor %}"
    )
    llm, said = (
        real("mistral_large_4", chat_template=source),
        Message("assistant", ("One",), reasoning="Hmm."),
    )
    assert "[THINK]Hmm.[/THINK]One" in llm.build(user("Hi"), said, user("So?")).text


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
@pytest.mark.parametrize(
    ("text", "ending", "thinking"),
    [
        ("<think>\n", "<think>", "open"),
        ("<think>\nLet me ", "<think>Letme", "open"),
        ("<think>\n\n</think>\n\n", "<think></think>", "never"),
        ("<think>Hmm.</think>High", "<think>Hmm.</think>High", "never"),
    ],
)
def test_a_continued_message_may_open_or_close_the_reasoning(name, text, ending, thinking):
    llm = real(name)
    prompt = llm.build(user("Hi"), assistant(text), continues_last_message=True)
    assert "".join(prompt.text.partition("Hi")[2].split()).endswith(ending)
    assert prompt.text.count("<think>") == prompt.token_ids.count(llm.ids("<think>")[0]) == 1
    assert prompt.expected.thinking == thinking
