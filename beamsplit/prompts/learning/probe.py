"""Renders probe conversations, and compares what the template writes for them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product, starmap
from typing import Any

from beamsplit.conversation import Tool
from beamsplit.prompts.template import Turn, make_named_id, measure_shared_length, render_chat

# No template holds these words, so each can be found again in a rendering.
QUESTION, ANSWER, THOUGHT, RESULT = "Zquestion", "Zanswer", "Zthought", "Zresult"
FIRST_TOOL, SECOND_TOOL = "zfirst", "zsecond"
FIRST_KEY, SECOND_KEY = "zkeya", "zkeyb"
NUMBER = 7351
ARGUMENTS = {FIRST_KEY: NUMBER}
CALL_IDS = ("Zcallidaa", "Zcallidbb")
"""Mistral's templates take only ids of nine letters and digits."""
PARAMETERS = {
    "type": "object",
    "properties": {FIRST_KEY: {"type": "string", "description": "A key"}},
    "required": [],
}
TOOLS = [Tool(name, "A tool", PARAMETERS).listing for name in (FIRST_TOOL, SECOND_TOOL)]
TAG = r"</?[^\s<>=]+>?|\[/?[A-Z_]+\]"

Arguments = Mapping[str, Any]


class UnreadableTemplate(Exception):
    """Says why a template's calls fit no record."""


class Probe:
    def __init__(self, source: str, variables: Mapping[str, Any], tokens: Iterable[str]) -> None:
        """`tokens` are the tokenizer's added tokens that can be markers."""
        self.source, self._variables = source, variables
        self._tokens = sorted(tokens, key=len, reverse=True)
        self._needs_parts = False
        self._needs_parts = QUESTION not in self.render()

    def turn(self, role: str, text: str, **fields: Any) -> Turn:
        content = [{"type": "text", "text": text}] if self._needs_parts else text
        return {"role": role, "content": content, **fields}

    def render(self, turns: Sequence[Turn] = (), is_open: bool = False, **options: Any) -> str:
        """Renders a question and then `turns`. Empty if the template refuses them."""
        turns = [self.turn("user", QUESTION), *turns]
        for tools in (TOOLS, None):
            with suppress(Exception):  # A template can fail in any way that Python can.
                return render_chat(self.source, turns, tools, is_open, **self._variables, **options)
        return ""

    def reply(self, turn: Turn, **options: Any) -> tuple[str, str]:
        """Cuts an assistant's turn into the part in the prompt and the part the model writes."""
        prompt = self.render(is_open=True, **options).rpartition(QUESTION)[2]
        whole = self.render([turn], **options).rpartition(QUESTION)[2]
        shared = self.shared_start(prompt, whole)
        return shared, whole.removeprefix(shared)

    def tokens_in(self, text: str) -> list[str]:
        return [word for word in self.words(text) if word in self._tokens]

    def words(self, text: str) -> list[str]:
        """Cuts text into added tokens, tags, words and single characters."""
        tokens = [re.escape(token) for token in self._tokens if token in text]
        return re.findall("|".join([*tokens, TAG, r"\w+", "."]), text, re.DOTALL)

    def shared_start(self, one: str, other: str) -> str:
        words = self.words(one)
        return "".join(words[: measure_shared_length(words, self.words(other))])

    def shared_end(self, one: str, other: str) -> str:
        words = self.words(one)
        return "".join(
            words[len(words) - measure_shared_length(words[::-1], self.words(other)[::-1]) :]
        )


@dataclass(frozen=True)
class CallStyle:
    """Templates differ in how they must be given a turn with calls."""

    named_ids: bool = False
    """The template writes only a call's id, which must then hold the tool's name."""
    json_arguments: bool = False
    null_content: bool = False

    def turn(self, probe: Probe, calls: Sequence[Arguments], text: str = "") -> Turn:
        tool_calls = []
        for number, values in enumerate(calls):
            name = (FIRST_TOOL, SECOND_TOOL)[number]
            call_id = make_named_id(name, number) if self.named_ids else CALL_IDS[number]
            arguments = json.dumps(values) if self.json_arguments else values
            function = {"name": name, "arguments": arguments}
            tool_calls.append({"id": call_id, "type": "function", "function": function})
        turn = probe.turn("assistant", text, tool_calls=tool_calls)
        return turn | {"content": None} if self.null_content and not text else turn


CALL_STYLES = tuple(starmap(CallStyle, product((False, True), (False, True), (True, False))))


def find_between(text: str, start: str, end: str) -> str | None:
    """Returns the text from the first `start` to the next `end`, if both are there."""
    inside, found, _ = text.partition(start)[2].partition(end)
    return inside if found else None
