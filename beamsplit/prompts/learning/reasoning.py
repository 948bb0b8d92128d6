"""Finds the markers that a template writes around reasoning and before an answer."""

import re
from collections.abc import Iterator
from typing import Any

from beamsplit.prompts.learning.probe import (
    ANSWER,
    ARGUMENTS,
    FIRST_TOOL,
    QUESTION,
    TAG,
    THOUGHT,
    CallStyle,
    Probe,
    between,
)
from beamsplit.prompts.template import Turn, reasoning_fields
from beamsplit.prompts.tools.dialects import Markers

FIELDS = reasoning_fields(THOUGHT)
CLOSING_TAG = re.compile(r"</[\w:]*(?:think|thought|reasoning)\w*>|\[/THINK\w*\]")
THOUGHT_CHANNEL = Markers("<|channel>thought\n", "<channel|>")


def learn_reasoning(probe: Probe, thinking_on: dict[str, Any]) -> Markers | None:
    """The markers that the template writes around an earlier turn's reasoning, if it keeps it."""
    found = []
    for plain, reasoned, landmark in _turns(probe):
        shared, reply = probe.reply(reasoned, **thinking_on)
        lead = probe.reply(plain, **thinking_on)[1].partition(landmark)[0]
        gap = between(reply, THOUGHT, landmark)
        if gap and gap.strip():
            found.append((_opener(shared, reply.partition(THOUGHT)[0], probe), gap, lead))
    if not found:
        return None
    opener, gap, lead = found[0]
    if lead.rstrip().endswith(gap.strip()):
        # An empty block of reasoning is written, so only what both kinds of reply share closes it.
        return Markers(opener, probe.shared_start(gap, found[-1][1]))
    return Markers(opener, gap.rstrip().removesuffix(lead.strip()))


def mentioned_reasoning(source: str) -> Markers | None:
    """Markers that a template only mentions, as when it strips reasoning from earlier turns."""
    for close in CLOSING_TAG.findall(source):
        if (opener := close.replace("/", "", 1)) in source or close == "</think>":
            return Markers(opener, close)
    if "<think>" in source:
        return Markers("<think>", "</think>")
    return THOUGHT_CHANNEL if THOUGHT_CHANNEL.close in source else None


def reply_after_reasoning(probe: Probe, turn: Turn, reasoning: Markers | None) -> str:
    """What the model writes for a turn with no reasoning, without any empty block for it."""
    shared, reply = probe.reply(turn)
    unused = probe.render(is_open=True).rpartition(QUESTION)[2].removeprefix(shared)
    if reasoning:
        opener, close = (re.escape(text.strip()) for text in (reasoning.open, reasoning.close))
        block = re.compile(rf"\s*(?:{opener})?\s*{close}\n*|\s*{opener}\s*$")
        reply, unused = (t[m.end() :] if (m := block.match(t)) else t for t in (reply, unused))
    if unused.strip():
        # The prompt opens a turn differently from the history, so an answer shows where it starts.
        header = probe.reply(probe.turn("assistant", ANSWER))[1].partition(ANSWER)[0]
        return probe.reply(turn)[1].removeprefix(header)
    return reply


def _turns(probe: Probe) -> Iterator[tuple[Turn, Turn, str]]:
    """Pairs of turns without reasoning and with it, and the word that follows the reasoning."""
    answer = probe.turn("assistant", ANSWER)
    parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]
    yield answer, answer | FIELDS, ANSWER
    # A template that takes only strings prints the list itself.
    if '"thinking"' not in probe.render([answer | {"content": parts}]).replace("'", '"'):
        yield answer, answer | {"content": parts}, ANSWER
    call = CallStyle().turn(probe, [ARGUMENTS])
    yield call, call | FIELDS, FIRST_TOOL


def _opener(prompt: str, written: str, probe: Probe) -> str:
    """If the prompt has opened the reasoning already, the opener starts at its last marker."""
    if written.strip():
        return written
    words = probe.words(prompt + written)
    markers = [at for at, w in enumerate(words) if probe.tokens_in(w) or re.fullmatch(TAG, w)]
    return "".join(words[markers[-1] if markers else 0 :])
