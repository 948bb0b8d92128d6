"""Finds the markers that a template writes around reasoning and before an answer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from beamsplit.prompts.learning.probe import (
    ANSWER,
    ARGUMENTS,
    FIRST_TOOL,
    QUESTION,
    RESULT,
    TAG,
    THOUGHT,
    CallStyle,
    Probe,
    find_between,
)
from beamsplit.prompts.template import Turn, make_reasoning_fields
from beamsplit.prompts.tools.dialects import Markers

FIELDS = make_reasoning_fields(THOUGHT)
IN_PARTS: Turn = {
    "role": "assistant",
    "content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}],
}
CLOSING_TAG = re.compile(r"</[\w:]*(?:think|thought|reasoning)\w*>|\[/THINK\w*\]")
THOUGHT_CHANNEL = Markers("<|channel>thought\n", "<channel|>")


@dataclass(frozen=True)
class EarlierReasoning:
    """How a template takes an earlier turn's reasoning, if not in fields of the message alone."""

    in_text: tuple[bool, bool] = (False, False)
    """Whether reasoning that came between markers may stay there, without calls and with them."""
    opener: str = ""
    """The opening marker, if the template finds such reasoning only where that is there too."""
    as_part: bool = False
    """It reads a part of the content, as Magistral's template does."""


def learn_earlier_reasoning(
    probe: Probe, markers: Markers, call: Turn, thinking_on: dict[str, Any]
) -> EarlierReasoning:
    """Learns how the template shows earlier reasoning. `call` is a turn with text and a call."""
    answer, later = probe.turn("assistant", ANSWER), probe.turn("user", RESULT)
    lone = probe.turn("assistant", THOUGHT + markers.close + ANSWER)
    tagged = probe.turn("assistant", markers.open + THOUGHT + markers.close + ANSWER)

    def prompts(turn: Turn) -> list[str]:
        return [probe.render([turn, *more], **thinking_on) for more in ([], [later])]

    apart = [prompts(turn | FIELDS) for turn in (answer, call)]
    inside = [prompts(turn | tagged) for turn in (answer, call)]
    reads_fields = [THOUGHT in "".join(each) for each in apart]
    without_calls, with_calls = (not reads_fields[n] or apart[n] == inside[n] for n in (0, 1))
    knows_reasoning = reads_fields[0] or THOUGHT not in inside[0][1]
    needs_opener = knows_reasoning and prompts(lone) != inside[0]
    as_part = not any(reads_fields) and _reads_part(probe) and THOUGHT in probe.render([IN_PARTS])
    return EarlierReasoning((without_calls, with_calls), markers.open * needs_opener, as_part)


def learn_reasoning(probe: Probe, thinking_on: dict[str, Any]) -> Markers | None:
    """Learns the markers that the template writes around an earlier turn's reasoning, if it keeps
    it."""
    found = []
    for plain, reasoned, landmark in _list_turns(probe):
        shared, reply = probe.reply(reasoned, **thinking_on)
        lead = probe.reply(plain, **thinking_on)[1].partition(landmark)[0]
        gap = find_between(reply, THOUGHT, landmark)
        if gap and gap.strip():
            found.append((_find_opener(shared, reply.partition(THOUGHT)[0], probe), gap, lead))
    if not found:
        return None
    opener, gap, lead = found[0]
    if lead.rstrip().endswith(gap.strip()):
        # An empty block of reasoning is written, so only what both kinds of reply share closes it.
        return Markers(opener, probe.shared_start(gap, found[-1][1]))
    return Markers(opener, gap.rstrip().removesuffix(lead.strip()))


def find_mentioned_reasoning(source: str) -> Markers | None:
    """Markers that a template only mentions, as when it strips reasoning from earlier turns."""
    for close in CLOSING_TAG.findall(source):
        if (opener := close.replace("/", "", 1)) in source or close == "</think>":
            return Markers(opener, close)
    if "<think>" in source:
        return Markers("<think>", "</think>")
    return THOUGHT_CHANNEL if THOUGHT_CHANNEL.close in source else None


def render_reply_after_reasoning(probe: Probe, turn: Turn, reasoning: Markers | None) -> str:
    """Renders what the model writes for a turn with no reasoning, without any empty block for
    it."""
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


def _list_turns(probe: Probe) -> Iterator[tuple[Turn, Turn, str]]:
    """Pairs of turns without reasoning and with it, and the word that follows the reasoning."""
    answer = probe.turn("assistant", ANSWER)
    yield answer, answer | FIELDS, ANSWER
    if _reads_part(probe):
        yield answer, IN_PARTS, ANSWER
    call = CallStyle().turn(probe, [ARGUMENTS])
    yield call, call | FIELDS, FIRST_TOOL


def _reads_part(probe: Probe) -> bool:
    """Whether the template reads reasoning from a content part.

    A template that takes only strings prints the list itself."""
    return '"thinking"' not in probe.render([IN_PARTS]).replace("'", '"')


def _find_opener(prompt: str, written: str, probe: Probe) -> str:
    """Finds the marker that opens reasoning.

    If the prompt has opened the reasoning already, the opener starts at its last marker."""
    if written.strip():
        return written
    words = probe.words(prompt + written)
    markers = [at for at, w in enumerate(words) if probe.tokens_in(w) or re.fullmatch(TAG, w)]
    return "".join(words[markers[-1] if markers else 0 :])
