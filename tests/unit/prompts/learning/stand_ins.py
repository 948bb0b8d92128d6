"""Weightless models for real chat templates, and what each template itself writes for a reply."""

import json
import re
from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from beamsplit.conversation import Tool
from beamsplit.engines.text import Detokenizer
from beamsplit.generation import Generation, Sampling
from tests.support.templates import real_templates
from tests.unit.prompts.models import Model, read, save_checkpoint

TEMPLATES = real_templates()
BAR = "\N{FULLWIDTH VERTICAL LINE}"
SPECIAL = re.compile(
    rf"<[|{BAR}][^<>\s{{}}']{{1,40}}>|<\w{{1,40}}\|>|\[/?[A-Z_]{{3,30}}\]"
    rf"|</?(?:s|assistant|\w+_of_\w+)>|{BAR}DSML{BAR}"
)
ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls)>")
QUESTION = {"role": "user", "content": "Tides?"}


def _described(schema):
    return schema | {"description": "A value"}


PLAN = Tool(
    "plan",
    "Plans a trip",
    {
        "type": "object",
        "properties": {
            "port": _described({"type": "string"}),
            "days": _described({"type": "integer"}),
            "depth": _described({"type": "number"}),
            "sail": _described({"type": "boolean"}),
            "crew": _described({"type": "array", "items": {"type": "string"}}),
            "boat": _described(
                {
                    "type": "object",
                    "properties": {
                        "name": _described({"type": "string"}),
                        "old": _described({"type": "boolean"}),
                    },
                }
            ),
        },
        "required": ["port"],
    },
)
PING = Tool("ping", "Checks the line")


def stand_in(name, template, plain_tags=False, **fields):
    """Its tokens are bytes and the template's markers. `plain_tags` leaves XML-like tags out."""
    vocabulary = {c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    text = template + json.dumps(fields, ensure_ascii=False)
    special = dict.fromkeys(["<s>", "</s>", *SPECIAL.findall(text)])
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    ordinary = dict.fromkeys([] if plain_tags else ORDINARY.findall(text))
    backend.add_tokens([AddedToken(token, normalized=False) for token in ordinary])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
        **fields,
    )
    return save_checkpoint(f"{name}-{plain_tags}", tokenizer, max_position_embeddings=65536)


@cache
def real(name, plain_tags=False, **settings):
    return Model(stand_in(name, TEMPLATES[name], plain_tags), **settings)


def rendered(source, turns, tools=(PLAN, PING), is_open=False, **options):
    definitions = [{"type": "function", "function": tool.definition} for tool in tools]
    return render_jinja_template(
        [turns],
        tools=definitions or None,
        chat_template=source,
        add_generation_prompt=is_open,
        bos_token="<s>",
        eos_token="</s>",
        **options,
    )[0][0]


def turn(text="", calls=(), reasoning=None):
    """An assistant's turn as a template takes it. `calls` are pairs of a name and arguments."""
    made = {"role": "assistant", "content": text}
    if calls:
        made["tool_calls"] = [
            {"id": f"abcdefgh{n}", "type": "function", "function": {"name": k, "arguments": v}}
            for n, (k, v) in enumerate(calls)
        ]
    return made | ({"reasoning_content": reasoning, "thinking": reasoning} if reasoning else {})


def own_reply(source, text="", calls=(), tools=(PLAN, PING)):
    """What the template writes after its own prompt, with reasoning wherever it takes some."""
    prompt = rendered(source, [QUESTION], tools, is_open=True)
    for reasoning in ("Hmm.", None):
        whole = rendered(source, [QUESTION, turn(text, calls, reasoning)], tools)
        if whole.startswith(prompt):
            return whole.removeprefix(prompt)
    return None


def _writes_calls(source):
    try:
        reply = own_reply(source, calls=[("plan", {"port": "Oban"})])
        return "Oban" in (reply or "") and "Plans a trip" in rendered(source, [QUESTION])
    except Exception:
        return False


@cache
def with_calls():
    """The names of the templates that list tools and write calls after their own prompt."""
    return [name for name, s in TEMPLATES.items() if "tool_calls" in s and _writes_calls(s)]


def generated(llm, prompt, reply):
    """The tokens of `reply` before its first stop token, and the text that an engine sends on."""
    ids = llm.ids(reply) if isinstance(reply, str) else reply
    stops = [at for at, token_id in enumerate(ids) if token_id in prompt.stop_token_ids]
    ids = ids[: min(stops, default=None)]
    generation = Generation("id", (), Sampling(10**6), visible_token_ids=prompt.visible_token_ids)
    return ids, Detokenizer(llm.tokenizer).start(generation).feed(ids).text


def parsed(prompt, *chunks):
    """Content, calls with their arguments decoded, and reasoning."""
    content, calls, reasoning = read(prompt, *chunks)
    return content, [(name, json.loads(arguments)) for name, arguments in calls], reasoning


def round_trip(llm, prompt, reply):
    """Checks that the grammar allows `reply` and that it parses alike whole and cut up."""
    ids, text = generated(llm, prompt, reply)
    assert prompt.grammar is None or llm.allows(prompt, ids), reply
    assert read(prompt, *text) == read(prompt, text)
    return parsed(prompt, text)


def random_reply(llm, prompt, rng, traps=()):
    """The tokens of a random walk through the grammar, or None if it went on for too long."""
    dialect = prompt.expected.dialect
    literals = [*dialect.reply_markers, *(text for f in dialect.forms for text in f.literals)]
    literals += [f.open + f.before for f in dialect.forms]
    phrases = [llm.ids(text) for text in sorted({*literals, *traps, *"\"']},"}) if text]
    matcher, ids = llm.matcher(prompt), []
    while len(ids) < 1500:
        allowed = [i for i, bias in enumerate(matcher.compute_logit_bias()) if bias]
        assert not matcher.is_error(), (llm.tokenizer.decode(ids), matcher.get_error())
        if prompt.stop_token_ids.intersection(allowed) and rng.random() < 0.2:
            return ids
        fitting = [p for p in phrases if p[0] in allowed and matcher.validate_tokens(p) == len(p)]
        step = rng.choice(fitting) if fitting and rng.random() < 0.7 else [rng.choice(allowed)]
        if step[0] in prompt.stop_token_ids:
            return ids
        assert matcher.consume_tokens(step)
        ids += step
    return None
