"""Finds the reasoning that a client sent back inside an assistant's text, between markers."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from beamsplit.conversation import Conversation, Message
from beamsplit.generation import MediaPart
from beamsplit.prompts.grammar.patterns import loosen
from beamsplit.prompts.learning.reasoning import THOUGHT_CHANNEL
from beamsplit.prompts.parsing.mentions import LOOKAHEAD, Mentions, opens_quote
from beamsplit.prompts.tools.dialects import END_THINK, THINK, Dialect, Markers

FAMILIES = (
    (Markers(THINK, END_THINK), ""),
    (Markers("[THINK]", "[/THINK]"), ""),
    (Markers("<seed:think>", "</seed:think>"), ""),
    (Markers("◁think▷", "◁/think▷"), ""),
    (Markers("<|START_THINKING|>", "<|END_THINKING|>"), ""),
    (Markers("<|begin_of_thought|>", "<|end_of_thought|>"), ""),
    (THOUGHT_CHANNEL, ""),
    (
        Markers("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        "<|channel|>final<|message|>",
    ),
)
"""Other models' markers, each with the header of the answer. A conversation may change models.

Tags such as `<thinking>` are not here. Prompts ask for those as a part of the answer."""


class InlineReasoning:
    def __init__(self, dialect: Dialect) -> None:
        """A model that does not reason cannot show reasoning, so its texts stay whole."""
        own = (dialect.thought, dialect.answer.open)
        families = [own, *FAMILIES] if dialect.reasoning else []
        self._closers = [
            re.compile(loosen(markers.close) + (rf"(?:\s*{loosen(header)})?" if header else ""))
            for markers, header in families
        ]
        starts = [f"(?P<open{n}>{loosen(m.open)})" for n, (m, _) in enumerate(families)]
        # A template that opens the reasoning leaves only the closing marker for the reply.
        starts += [f"(?P<lone{n}>{loosen(m.close)})" for n, (m, h) in enumerate(families) if not h]
        self._start = re.compile("|".join(starts))
        self._signs = {text.strip() for m, _ in families for text in (m.open, m.close)}

    def lift(self, conversation: Conversation) -> Conversation:
        """Moves such reasoning from each message's text to its `reasoning`."""
        messages = list(conversation.messages)
        found = [at for at, m in enumerate(messages) if m.role == "assistant" and self._has_sign(m)]
        for at in found:
            messages[at] = self._lift_message(messages[at])
        return replace(conversation, messages=tuple(messages)) if found else conversation

    def _has_sign(self, message: Message) -> bool:
        texts = (part for part in message.parts if isinstance(part, str))
        return any(sign in text for text in texts for sign in self._signs)

    def _lift_message(self, message: Message) -> Message:
        parts: list[str | MediaPart] = []
        for is_text, run in groupby(message.parts, lambda part: isinstance(part, str)):
            if is_text:
                answer, message = self._lift_text("\n".join(map(str, run)), message)
                parts += filter(None, [answer])
            else:
                parts += run
        return replace(message, parts=tuple(parts))

    def _lift_text(self, text: str, message: Message) -> tuple[str, Message]:
        answers: list[str] = []
        at = 0
        thoughts = dict.fromkeys(filter(None, [message.reasoning and message.reasoning.strip()]))
        tags = message.reasoning_tags
        for start, thought, end, family in self._find_blocks(text, not message.reasoning):
            inner = text[thought]
            is_closed = thought.stop < end
            body = inner.strip() if is_closed else inner.lstrip()
            first = thought.stop - len(inner.lstrip())
            if tags is None and not answers:
                # Only the model's own markers may become tokens.
                own = text[start:first], text[first + len(body) : end]
                tags = own if family == 0 else None
            answers.append(text[at:start].strip("\n"))
            thoughts[body] = None
            at = end
        if not answers:
            return text, message
        answer = "\n".join(filter(str.strip, [*answers, text[at:]]))
        reasoning = "\n\n".join(filter(None, thoughts))
        return answer, replace(message, reasoning=reasoning, reasoning_tags=tags)

    def _find_blocks(self, text: str, may_be_open: bool) -> Iterator[tuple[int, slice, int, int]]:
        """Finds the blocks of reasoning in a text.

        Each comes as its start, its reasoning, the start of the next text, and its family."""
        mentions, at = Mentions(), 0
        while marker := self._start.search(text, at):
            kind, family = str(marker.lastgroup)[:4], int(str(marker.lastgroup)[4:])
            mentions.add(text[at : marker.start()])
            at = marker.end()
            is_mention = mentions.is_mention(text[at : at + LOOKAHEAD], kind == "open")
            if is_mention or (kind == "lone" and not may_be_open):
                mentions.add(marker[0])
                continue
            if kind == "lone":
                start, thought, mentions = 0, slice(0, marker.start()), Mentions()
            else:
                closers = self._closers[family].finditer(text, at)
                close = next((c for c in closers if not _is_quoted(c)), None)
                start, thought = marker.start(), slice(at, close.start() if close else len(text))
                at = close.end() if close else len(text)
            while text[at : at + 1].isspace():
                at += 1
            may_be_open = False
            yield start, thought, at, family


def _is_quoted(marker: re.Match[str]) -> bool:
    return opens_quote(marker.string[max(0, marker.start() - 3) : marker.start()])
