"""Weightless checkpoints for each dialect, and ways to read what a prompt allows.

The templates are written for these tests. Each has the habits of the family that it stands for.
"""

import json
import tempfile
from functools import cache
from pathlib import Path

import llguidance.hf
from llguidance import LLMatcher, grammar_from
from tokenizers import AddedToken
from transformers import AutoTokenizer

from beamsplit.checkpoint import Checkpoint
from beamsplit.conversation import Conversation, Message, Tool
from beamsplit.prompts.parsing.events import CallArguments, CallStart, Content, Reasoning
from beamsplit.prompts.prompter import Prompter
from beamsplit.settings import ModelSettings
from tests.tiny import TOKENIZER

SEP = "<|reserved_special_token_249|>"
SPECIAL = [
    *(SEP, "<|python_tag|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<|eom_id|>", "<|from|>", "<|recipient|>", "<|content|>", "<|stop|>", "<s>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[INST]", "[/INST]", "<|box_start|>"),
]
ORDINARY = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<table>"]

HERMES = """
{%- if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content + '' }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant\n"""
THINKER = HERMES + "{{ {true: '<think>\n', false: '<think></think>\n'}.get(enable_thinking, '') }}"
LLAMA = """
{{- bos_token }}{% if tools is not none %}{{ tools | tojson }}{% endif %}{# <|python_tag|> #}
{%- for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>
{%- if 'tool_calls' not in m %}{{ m.content | trim }}
{%- elif m.tool_calls | length != 1 %}{{ raise_exception('one call a turn') }}
{%- else %}{% set f = m.tool_calls[0].function %}
{{- {"name": f.name, "parameters": f.arguments} | tojson }}
{%- endif %}<|eot_id|>{% endfor %}<|start_header_id|>assistant<|end_header_id|>"""
MISTRAL = """
{%- set system = messages[0].content if messages[0].role == 'system' %}
{%- set turns = messages[1:] if system else messages %}
{%- for m in turns if m.role != 'tool' and not m.tool_calls %}
{%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}
{%- endfor %}{{ bos_token }}{{ tools | tojson if tools }}
{%- for m in turns %}
{%- if m.role == 'user' %}[INST]{{ system + '\n\n' if system and loop.last }}{{ m.content }}[/INST]
{%- elif m.role == 'tool' %}({{ m.tool_call_id }}={{ m.content }})
{%- else %}{{ m.content }}{% for c in m.tool_calls %}
{%- if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}
{{- '[TOOL_CALLS]' + c.id + c.function.arguments | tojson }}{% endfor %}{{ eos_token }}
{%- endif %}{% endfor %}"""

SETTINGS = {
    "functionary-v2": {},
    "functionary-v2.5": {},
    "functionary-v3": {},
    "functionary-v3.1": {},
    "hermes": {"chat_template": HERMES},
    "llama3": {"chat_template": LLAMA},
    "mistral": {"chat_template": MISTRAL},
    "generic": {"source": TOKENIZER},
}
DIALECTS = list(SETTINGS)

TIDE = Tool(
    "tide",
    "Tide times",
    {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]},
)
PING = Tool("ping", "Check the line")


@cache
def _scratch():
    return tempfile.TemporaryDirectory()


def save_checkpoint(name, tokenizer, **config):
    folder = Path(_scratch().name) / name
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    return str(folder)


@cache
def _with_every_marker():
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens([AddedToken(t, special=True, normalized=False) for t in SPECIAL], True)
    tokenizer.add_tokens([AddedToken(t, special=False, normalized=False) for t in ORDINARY])
    tokenizer.bos_token = "<s>"
    tokenizer.chat_template = None
    return save_checkpoint("markers", tokenizer)


@cache
def _tokenizer_of(source):
    return Checkpoint(ModelSettings(name="m", source=source)).tokenizer


@cache
def _grammar_tokenizer(source):
    # As vLLM builds it: it knows of no stop token but the tokenizer's EOS.
    return llguidance.hf.from_tokenizer(_tokenizer_of(source))


class Model:
    def __init__(self, source=None, **settings):
        self.source = source or _with_every_marker()
        self.checkpoint = Checkpoint(ModelSettings(name="m", source=self.source, **settings))
        self.tokenizer = self.checkpoint.tokenizer = _tokenizer_of(self.source)
        self.prompter = Prompter(self.checkpoint)

    def build(self, *messages, **fields):
        return self.prompter.build(Conversation(messages or (user("Hi"),), **fields))

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def matcher(self, prompt):
        grammar = grammar_from("grammar", prompt.grammar.llguidance)
        assert LLMatcher.validate_grammar(grammar) == ""
        return LLMatcher(_grammar_tokenizer(self.source), grammar, log_level=0)

    def allows(self, prompt, reply):
        """Whether the masks let a model write `reply` and then end with any of its stop tokens."""
        matcher = self.matcher(prompt)
        for token_id in self.ids(reply) if isinstance(reply, str) else reply:
            if not (matcher.compute_logit_bias()[token_id] and matcher.consume_token(token_id)):
                return False
        mask = matcher.compute_logit_bias()
        return not matcher.is_error() and all(mask[stop] for stop in prompt.stop_token_ids)


@cache
def model(dialect, **settings):
    return Model(**{"tool_format": dialect, **SETTINGS[dialect], **settings})


def user(*parts):
    return Message("user", parts)


def system(*parts):
    return Message("system", parts)


def assistant(*parts, calls=()):
    return Message("assistant", parts, tuple(calls))


def result(*parts, call_id=None):
    return Message("tool", parts, call_id=call_id, param="messages[2]")


def read(prompt, *chunks, is_cut=False):
    """Content, calls as (name, arguments), and reasoning."""
    parser = prompt.parser()
    content, calls, reasoning = "", [], ""
    for event in [e for chunk in chunks for e in parser.feed(chunk)] + parser.finish(is_cut):
        match event:
            case Content(text):
                assert text
                content += text
            case Reasoning(text):
                reasoning += text
            case CallStart(index, name):
                assert index == len(calls)
                calls.append((name, ""))
            case CallArguments(index, text):
                assert index == len(calls) - 1
                calls[index] = (calls[index][0], calls[index][1] + text)
    return content, calls, reasoning
